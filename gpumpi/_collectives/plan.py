# cython: language_level=3
"""What this rank gives and gets in one call, whichever algorithm runs it. Making a plan is local and starts nothing."""

from __future__ import annotations

import cython
from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.gpumpi._core import c_registry

from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.steps import detached
from gpumpi._collectives.signatures import Signature
from gpumpi._core.team import Team
from gpumpi._device.gpu import Gpu
from gpumpi._memory.pool import Slot
from gpumpi._memory.regions import Region

_MOST_RANKS_IN_A_SCAN: int = 4096  # each owner holds a row of every rank
_PER_THREAD_STREAM: int = 2
_WIDEST_WORD: int = 16  # of the kernels
_NOBODY: list[int] = []
_ONE_EDGE: list[int] = [0]


class Unsuited(Exception):
    """The call is left to the library, for this reason. If its arguments are wrong, mpi4py then says how."""

    ARGUMENTS = "only the library takes these arguments"


def require(condition: bool) -> None:
    if not condition:
        raise Unsuited(Unsuited.ARGUMENTS)


class Side:
    """The blocks that a rank reads, or those that it writes. Each lies on an edge, which leads to a peer."""

    # One for each edge, or one that is cut into equal blocks. A reduce-scatter's chunk has one for each rank.
    parts: list[Buffer]
    peers: list[int]
    repeats: bool  # the one part is the block of every edge
    nbytes: int
    # Where other ranks find the blocks, if they can: in the array's own allocation, or packed in a slot.
    region: Region | None
    slot: Slot | None

    def lead_to(self, peers: list[int], repeats: bool) -> None:
        self.peers, self.repeats, self.nbytes = peers, repeats, 0
        if not peers:
            self.parts = []
        for part in self.parts:
            self.nbytes += cython.cast(Buffer, part).nbytes

    def part(self, edge: int) -> Buffer:
        return cython.cast(Buffer, self.parts[edge if len(self.parts) > 1 else 0])

    def length(self, edge: int) -> int:
        return self.part(edge).nbytes if self.repeats or len(self.parts) > 1 else self.nbytes // len(self.peers)

    def start(self, edge: int) -> int:
        """Within its part."""
        return 0 if self.repeats or len(self.parts) > 1 else edge * self.length(edge)

    def block(self, edge: int) -> Buffer:
        return self.part(edge).slice(self.start(edge), self.length(edge))

    def keep(self, edges: list[int]) -> None:
        self.parts = [self.block(edge) for edge in edges]
        self.lead_to([self.peers[edge] for edge in edges], False)

    def narrowed(self, offset: int, length: int) -> Side:
        """The same range of each of its blocks."""
        edges: int = min(len(self.peers), 1) if self.repeats else len(self.peers)
        side: Side = side_of([self.block(edge).slice(offset, length) for edge in range(edges)])
        side.lead_to(self.peers, self.repeats)
        return side

    def messages(self) -> list[tuple[int, Buffer]]:
        """Each block with its peer, once the streams have been awaited."""
        return [(self.peers[edge], detached(self.block(edge))) for edge in range(len(self.peers))]


def side_of(parts: list[Buffer]) -> Side:
    side: Side = Side.__new__(Side)
    side.parts, side.peers = parts, _NOBODY
    return side


_NOTHING: Side = side_of([])


class Plan:
    signature: Signature
    team: Team
    arrays: object  # kept alive
    gpu: Gpu | None  # None if this rank's part touches no memory
    source: Side
    target: Side
    root: int
    in_place: bool
    block: int  # the bytes in each, or in each input of a reduction; 0 if they may differ
    lengths: list[int] | None  # of the blocks of an `Allgatherv` between nodes
    overwrites: bool  # its target is the memory of its source
    is_chunk: bool  # of a larger call
    shows_granules: bool  # this try exports its virtual memory
    lends: bool  # and the descriptors with which to map that
    element_size: int  # 0 unless it reduces
    # Of a reduction, with the kernel's numbers.
    element: int
    operation: int
    averages: bool
    sizes: list[int] | None  # of each rank's result, if it is scattered

    def move(self, sent: Side | None, received: Side | None) -> None:
        """For all but reductions and the neighbour forms. A side is None where it is in place or ignored."""
        team: Team = self.team
        role: int = self.signature.role
        is_root: bool = self.root == team.rank
        require(0 <= self.root < team.size)
        if role == c_roles.BCAST:
            require((sent if is_root else received) is not None)
            self.block = cython.cast(Side, sent if is_root else received).part(0).nbytes
            self._connect(sent, team.others, True, received, [self.root])
            return
        one: Side | None = received if role == c_roles.SCATTER else sent
        many: Side | None = sent if role == c_roles.SCATTER else received
        rooted: bool = role == c_roles.GATHER or role == c_roles.SCATTER
        require((one if rooted and not is_root else many) is not None)
        if role == c_roles.SCATTER:
            self._connect(sent, team.everyone, False, received, [self.root])
        else:
            self._connect(
                sent, [self.root] if rooted else team.everyone, role == c_roles.ALLGATHER, many, team.everyone
            )
        if self.signature.equal_blocks:
            self.block = cython.cast(Side, one if many is None else many).length(0)
            require(one is None or one.length(0) == self.block)
        elif role == c_roles.ALLGATHER and team.spans_nodes:
            # Ranks then pass on each other's blocks, so they must agree on all.
            self.lengths = [self.target.length(rank) for rank in team.everyone]
            require(one is None or one.length(0) == self.lengths[team.rank])
        if one is None:
            self._stay_in_place(cython.cast(Side, many))
        elif many is not None and self._overlap():
            require(role != c_roles.ALLTOALL and one.part(0).address == many.block(team.rank).address)

    def _connect(
        self, sent: Side | None, readers: list[int], repeats: bool, received: Side | None, writers: list[int]
    ) -> None:
        self.source, self.target = _NOTHING if sent is None else sent, _NOTHING if received is None else received
        if sent is not None:
            sent.lead_to(readers, repeats)
            self._find_gpu(sent)
        if received is not None:
            received.lead_to(writers, False)
            self._find_gpu(received)

    def _find_gpu(self, side: Side) -> None:
        part: Buffer
        for part in side.parts:
            if part.nbytes:
                if part.gpu is None or (self.gpu is not None and self.gpu is not part.gpu):
                    raise Unsuited("this rank's arrays are not all on one GPU")
                self.gpu = part.gpu

    def _stay_in_place(self, many: Side) -> None:
        own: Buffer = many.block(self.team.rank)
        many.keep(self.team.others)
        self.in_place, self.overwrites = True, self.signature.role == c_roles.ALLTOALL
        if self.signature.role == c_roles.ALLGATHER or self.overwrites:
            self.source = side_of(many.parts if self.overwrites else [own])
            self.source.lead_to(self.team.others, not self.overwrites)

    def _overlap(self) -> bool:
        """As far as a glance shows. MPI forbids it, but a staged call puts up with it."""
        if not self.source.nbytes or not self.target.nbytes:
            return False
        source: Buffer = self.source.part(0)
        target: Buffer = self.target.part(0)
        if source.contiguous and target.contiguous:
            return -source.nbytes < source.address - target.address < target.nbytes and source.nbytes > 0
        return source.address == target.address and source.parts is None

    def along_edges(
        self, sent: Side, received: Side, sources: list[int], destinations: list[int], is_grid: bool
    ) -> None:
        self._connect(sent, destinations, self.signature.role == c_roles.NEIGHBOR_ALLGATHER, received, sources)
        sent.keep([edge for edge in range(len(destinations)) if destinations[edge] >= 0])
        # Where both neighbours on a grid are one rank, what it sends down arrives from above.
        received.keep([edge ^ is_grid for edge in range(len(sources)) if sources[edge ^ is_grid] >= 0])

    def reduce(self, source: Buffer, target: Buffer | None, element_size: int, counts: list[int] | None) -> None:
        """In place, both are the receive buffer. `target` is None where the rank gets no result."""
        team: Team = self.team
        self.block, self.element_size = source.nbytes, element_size
        require(0 <= self.root < team.size)
        if team.size > _MOST_RANKS_IN_A_SCAN and self.signature.role in (c_roles.SCAN, c_roles.EXSCAN):
            raise Unsuited("the scan has too many ranks")
        if self.signature.role >= c_roles.REDUCE_SCATTER:
            assert target is not None
            if counts is None:
                self.sizes = [self.block // element_size // team.size * element_size] * team.size
            else:
                self.sizes = [count * element_size for count in counts]
            require(len(self.sizes) == team.size and min(self.sizes) >= 0 and sum(self.sizes) == self.block)
            if self.in_place:
                target = source.slice(0, self.sizes[team.rank])
            require(target.nbytes == self.sizes[team.rank])
        else:
            require(target is None or target.nbytes == self.block)
        self._connect(side_of([source]), _ONE_EDGE, False, None if target is None else side_of([target]), _ONE_EDGE)
        self.overwrites = self.in_place or self._overlap()
        if self.overwrites and not self.in_place:
            require(self.sizes is None and source.contiguous and self.target.part(0).contiguous)
            require(source.address == self.target.part(0).address)
        if self.gpu is not None and self.gpu.missing_kernel is not None:
            raise Unsuited("no kernel does this reduction")

    def divisible_length(self) -> int:
        """That of the blocks, if the call may run in chunks, and otherwise 0. Every rank finds the same.

        The other calls read each byte once, and so gain nothing over messages.
        """
        role: int = self.signature.role
        if self.sizes is not None:
            return self.sizes[0] if min(self.sizes) == max(self.sizes) else 0
        return self.block if self.signature.reduces or role == c_roles.BCAST or role == c_roles.ALLGATHER else 0

    def chunk(self, offset: int, most: int) -> Plan:
        """The same call on each block's range from `offset` on, with at most so many bytes in its source."""
        chunk: Plan = plan_for(self.signature, self.team, self.arrays, self.root)
        blocks: int = 1 if self.sizes is None else len(self.sizes)
        grain: int = _WIDEST_WORD * max(self.element_size, 1)
        length: int = min(self.divisible_length() - offset, most // blocks // grain * grain)
        chunk.gpu, chunk.in_place, chunk.overwrites, chunk.is_chunk = self.gpu, self.in_place, self.overwrites, True
        chunk.element, chunk.operation, chunk.averages = self.element, self.operation, self.averages
        chunk.block, chunk.target = blocks * length, self.target.narrowed(offset, length)
        if self.sizes is None:
            chunk.source = self.source.narrowed(offset, length)
        else:
            chunk.sizes = [length] * blocks
            chunk.source = side_of([block.slice(offset, length) for block in self.source.part(0).blocks(self.sizes)])
            chunk.source.lead_to(_ONE_EDGE, False)
        return chunk

    def has_one_stream(self) -> bool:
        """For a source of one part."""
        return len(self.target.parts) <= 1 and (
            not self.target.nbytes or self.target.part(0).stream == self.source.part(0).stream
        )

    def has_per_thread_stream(self) -> bool:
        """Only the calling thread can ask about that one."""
        for side in (self.source, self.target):
            for part in cython.cast(Side, side).parts:
                if cython.cast(Buffer, part).stream == _PER_THREAD_STREAM:
                    return True
        return False

    def larger_side(self) -> int:
        return max(self.source.nbytes, self.target.nbytes)

    def digest(self) -> int:
        """Of what every rank's call must have in common."""
        digest: int = c_registry.mixed(
            c_registry.mixed(self.signature.kind, self.block), (self.root * 32 + self.element) * 16 + self.operation
        )
        if self.signature.role == c_roles.ALLTOALL:
            digest = c_registry.mixed(digest, self.in_place)
        if self.averages:
            digest = c_registry.mixed(digest, 1)
        for size in self.sizes or self.lengths or ():
            digest = c_registry.mixed(digest, size)
        return digest + c_registry.LEAST_DIGEST


def plan_for(signature: Signature, team: Team, arrays: object, root: int) -> Plan:
    plan: Plan = Plan.__new__(Plan)
    plan.signature, plan.team, plan.arrays, plan.root = signature, team, arrays, root
    return plan
