# cython: language_level=3
"""Within a node, ranks work straight on each other's memory, in one step and without messages.

Each rank exports what it reads and writes, in a descriptor on its control block: the array's own allocation, or else a
packed copy in its outbox or in shared host memory. If all of that is on the host, the CPUs do the work, and otherwise
one kernel on each rank. Of the ranks that share a GPU, the first works for all, which saves launches and switches.

Where the arrays can be neither mapped nor packed whole, `execution.py` runs the call in chunks, each of them this way.
"""

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._collectives import c_combine, c_roles
from cython.cimports.gpumpi._collectives.agreement import c_block
from cython.cimports.gpumpi._collectives.agreement.c_block import Descriptor
from cython.cimports.gpumpi._device import c_pieces

from gpumpi._base.containers import Stack
from gpumpi._base.counters import Counters, counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.agreement.node import NodeAgreement
from gpumpi._collectives.algorithms.exports import Exporter, exporter
from gpumpi._collectives.algorithms.steps import ReduceStep
from gpumpi._collectives.plan import Plan, Side
from gpumpi._copying.batcher import Batcher
from gpumpi._copying.copier import Copier
from gpumpi._core.copies import Copies, copies
from gpumpi._core.operation import Group, Operation
from gpumpi._core.team import Team
from gpumpi._device.gpu import Gpu
from gpumpi._memory.granules import NOT_LENT
from gpumpi._memory.regions import Region
from gpumpi._memory.remote import Mapping, Mappings, mappings, write_key
from gpumpi._p2p.arrivals import control_inbox

_counters: Counters = counters
_exporter: Exporter = exporter
_mappings: Mappings = mappings
_copies: Copies = copies
_SOURCE: int = 0
_TARGET: int = 1
# Whole elements of every type, and shares that start on the kernel's widest words. A smaller one is not worth a rank.
_GRAIN: int = 768 * 16
# From this size on, a block that goes to several ranks is read only once.
_WORTH_SPREADING: int = 2 << 20


class OwnDescriptors:
    draft: Descriptor
    spare: Stack

    def __init__(self) -> None:
        self.spare = Stack()
        for index in range(c_block.DESCRIPTORS):
            self.spare.push(index)


_descriptors: OwnDescriptors = OwnDescriptors()
_kernel: ReduceStep = ReduceStep()
_span: Buffer = Buffer()


class OutOfReach(Exception):
    """Its argument is the error flags."""


class Direct:
    """A team has one, for the call that is running."""

    node: NodeAgreement
    team: Team
    plan: Plan  # None between calls
    descriptor: int  # this rank's; negative if it has none
    held: list[Mapping]
    copy: Operation  # the latest
    # For each rank: the address of its descriptor, and where this rank has mapped its two sides.
    descriptors: Stack
    bases: Stack
    on_host: bool
    overwrites: bool  # on some rank
    all_described: bool
    all_sources: bool  # are exported
    all_targets: bool

    def __init__(self, node: NodeAgreement) -> None:
        self.node, self.team, self.held, self.descriptors, self.bases = node, node.team, [], Stack(), Stack()
        for _ in range(2 * self.team.size):
            self.descriptors.push(0)
            self.bases.push(0)

    def begin(self, plan: Plan, lends: bool) -> None:
        """Finds memory for the sides. Those that get a slot must be gathered into it and scattered from it."""
        self.plan, self.descriptor = plan, -1
        plan.shows_granules, plan.lends = not plan.is_chunk and self.node.run >= self.node.hidden_until, lends
        edges: int = max(self.team.size, len(plan.source.peers), len(plan.target.peers))
        if (
            edges <= c_block.MOST_EDGES
            and _descriptors.spare.count
            and _exporter.export(plan, not self.node.out_of_reach)
        ):
            self.descriptor = _descriptors.spare.pop()

    def publish(self) -> None:
        plan: Plan = self.plan
        if self.descriptor >= 0:
            _descriptors.draft.gpu = 0 if plan.gpu is None else plan.gpu.identity
            _descriptors.draft.has_kernels = plan.gpu is not None and plan.gpu.missing_kernel is None
            _descriptors.draft.overwrites = plan.overwrites and plan.target.slot is None
            self._describe(plan.source, _SOURCE)
            self._describe(plan.target, _TARGET)
            own = c_block.descriptor_at(self.node.rings[self.team.rank], self.descriptor)
            c_block.publish(own, cython.address(_descriptors.draft))

    def _describe(self, side: Side, which: int) -> None:
        edge: int
        packed: int = 0
        region: Region | None = side.region
        export = cython.address(_descriptors.draft.sides[which])
        export.in_region, export.count = region is not None or not side.nbytes, len(side.peers)
        export.region.size = export.region.gpu = 0
        if region is not None:
            write_key(region, address_of(export.region))
        for edge in range(len(side.peers)):
            address: int = (
                side.part(edge).address + side.start(edge) if side.slot is None else side.slot.address + packed
            )
            export.edges[edge].peer, export.edges[edge].length = side.peers[edge], side.length(edge)
            export.edges[edge].offset = 0 if region is None else address - region.address
            packed += 0 if side.repeats else export.edges[edge].length

    def survey(self) -> bool:
        """Once all ranks are ready: whether the call can run this way. Every rank finds the same."""
        rank: int
        self.on_host = self.all_sources = self.all_targets = True
        self.overwrites = self.all_described = False
        for rank in range(self.team.size):
            index: int = c_block.descriptor_on(self.node.lines[rank])
            if index < 0:
                return False
            descriptor = c_block.descriptor_at(self.node.rings[rank], index)
            self.descriptors.words.items[rank] = cython.cast(cython.longlong, descriptor)
            self.bases.words.items[2 * rank + _SOURCE] = self.bases.words.items[2 * rank + _TARGET] = 0
            self.all_sources &= descriptor.sides[_SOURCE].in_region
            self.all_targets &= descriptor.sides[_TARGET].in_region
            self.on_host &= not descriptor.sides[_SOURCE].region.gpu and not descriptor.sides[_TARGET].region.gpu
            self.overwrites |= descriptor.overwrites
        self.on_host &= self.all_sources and self.all_targets
        self.all_described = True
        if self.plan.signature.reduces:
            return self.all_sources and self.all_targets
        return self.all_sources or self.all_targets

    def _worker(self, rank: int) -> int:
        """The rank that does this one's work."""
        other: int
        descriptor = cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank])
        if self.all_sources and self.all_targets and not self.on_host:
            for other in range(rank):
                earlier = cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[other])
                if earlier.gpu == descriptor.gpu:
                    return other
        return rank

    def _base(self, rank: int, which: int) -> int:
        """The address here of that rank's region."""
        place: int = 2 * rank + which
        if not self.bases.words.items[place]:
            side: Side = self.plan.target if which == _TARGET else self.plan.source
            region: Region | None = side.region if rank == self.team.rank else self._open(rank, which)
            assert region is not None
            if region.gpu is None and not region.pinned and not self.on_host:
                raise OutOfReach(c_block.OUT_OF_REACH)
            self.bases.words.items[place] = region.address
        return self.bases.words.items[place]

    def _open(self, rank: int, which: int) -> Region:
        descriptor = cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank])
        mapping: Mapping = _mappings.use(self.team.world_ranks[rank], address_of(descriptor.sides[which].region))
        self.held.append(mapping)
        gpu: Gpu | None = None if self.on_host else self.plan.gpu
        if mapping.region is None and gpu is not None and mapping.key.gpu not in (0, gpu.identity):
            control_inbox.read_all()  # for the news of that GPU's test pattern
        region: Region | None = _mappings.open(mapping, gpu)
        if region is None and mapping.failure == NOT_LENT:
            raise OutOfReach(c_block.WANTS_LOAN)
        if region is None:
            _counters.fall_back("mapped collective", mapping.failure)
            if mapping.key.is_virtual and not mapping.distrusted:
                raise OutOfReach(c_block.NO_GRANULES)
            for_good: bool = mapping.key.gpu != 0 and mapping.bars_others()
            raise OutOfReach(c_block.OUT_OF_REACH | c_block.NEVER_IN_REACH * for_good)
        return region

    def _address(self, rank: int, which: int, edge: int) -> int:
        descriptor = cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank])
        return self._base(rank, which) + descriptor.sides[which].edges[edge].offset

    def work(self, group: Group | None) -> int:
        """Starts this rank's part, as members of the group; without one, only maps the memory. Returns error flags."""
        rank: int
        error_flags: int = 0
        try:
            if self.plan.sizes is not None:
                self._reduce_blocks(group)
            elif self.plan.signature.reduces or (self.plan.signature.role == c_roles.BCAST and self._spreads()):
                self._work_on_share(group)
            else:
                spreads: bool = self.plan.signature.role == c_roles.ALLGATHER and self._spreads()
                for rank in range(self.team.size):
                    if self._works_for(rank) and spreads:
                        self._spread(rank, 0, self.plan.block, group)
                    elif self._works_for(rank):
                        error_flags |= self._move(rank, _TARGET if self.all_sources else _SOURCE, group)
        except OutOfReach as error:
            error_flags |= error.args[0]
        return error_flags

    def _move(self, rank: int, near: int, group: Group | None) -> int:
        """Pulls the blocks of that rank's target, or pushes those of its source."""
        turn: int
        edge: int
        own: Side = self.plan.target if near == _TARGET else self.plan.source
        export = cython.address(cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank]).sides[near])
        for turn in range(export.count):
            edge = (rank + turn) % export.count  # each rank starts at another peer, so that no link serves all at once
            peer: int = export.edges[edge].peer
            far = cython.address(
                cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[peer]).sides[1 - near]
            )
            end = c_block.other_end(export, edge, rank, far)
            if end == cython.NULL:
                return c_block.TOO_LONG
            length: int = end.length if near == _TARGET else export.edges[edge].length
            if length > (export.edges[edge].length if near == _TARGET else end.length):
                return c_block.TOO_LONG
            if not length:
                continue
            flat: int = self._base(peer, 1 - near) + end.offset
            address: int = self._address(rank, near, edge) if export.in_region else 0
            if group is None:
                continue
            if self.on_host:
                c_pieces.move_stretch(address, flat, length, False)
            elif export.in_region:
                _span.set_contiguous(address, length)
                self._copy(_span, 0, length, flat, near, group)
            else:
                self._copy(own.part(edge), own.start(edge), length, flat, near, group)
        return 0

    def _copy(self, buffer: Buffer, offset: int, length: int, flat: int, near: int, group: Group) -> None:
        assert self.plan.gpu is not None
        copier: Copier = _copies.copier_for(self.plan.gpu)
        batcher: Batcher = copier.inbound if near == _TARGET else copier.outbound
        if batcher.open is not None and batcher.open.tasks.last is self.copy:  # which then stands for this one too
            buffer.append_to(batcher.pieces, offset, length, flat, batcher.gather)
            return
        self.copy = Operation.__new__(Operation)
        batcher.add(self.copy, buffer, offset, length, flat, False)
        self.copy.begin()
        group.adopt(self.copy)

    def _work_on_share(self, group: Group | None) -> None:
        rank: int
        workers: int = 0
        before: int = 0
        # A share that a broadcast's root spread would leave its GPU once for each rank, and any other leaves it once.
        idle: int = -1 if self.plan.signature.reduces else self._worker(self.plan.root)
        for rank in range(self.team.size):
            before = workers if rank == self.team.rank else before
            workers += self._worker(rank) == rank != idle
        if not workers:
            workers, idle = 1, -1
        if self._worker(self.team.rank) != self.team.rank or self.team.rank == idle:
            return
        share: int = (self.plan.block + workers * _GRAIN - 1) // (workers * _GRAIN) * _GRAIN
        length: int = min(share, self.plan.block - before * share)
        if self.plan.signature.reduces:
            self._reduce(before * share, length, -1, 1, group)
        elif length > 0:
            self._spread(self.plan.root, before * share, length, group)

    def _spreads(self) -> bool:
        """Whether the blocks are long, and start on the reduction kernel's widest words."""
        rank: int
        which: int
        edge: int
        if self.on_host or not (self.all_sources and self.all_targets) or self.plan.block < _WORTH_SPREADING:
            return False
        for rank in range(self.team.size):
            descriptor = cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank])
            for which in range(2):
                for edge in range(descriptor.sides[which].count):
                    if descriptor.sides[which].edges[edge].offset % 16 or not descriptor.has_kernels:
                        return False
        return True

    def _spread(self, rank: int, offset: int, length: int, group: Group | None) -> None:
        """A range of that rank's one block, to all that get it: a reduction of one row."""
        edge: int
        export = cython.address(
            cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[rank]).sides[_SOURCE]
        )
        task = cython.address(_kernel.task)
        task.length, task.rows, task.results, task.prefixes, task.parts = length, 1, export.count, False, 1
        task.element, task.divisor = c_combine.OF_F8, 0
        for edge in range(export.count):
            peer: int = export.edges[edge].peer
            far = cython.address(
                cython.cast(cython.pointer(Descriptor), self.descriptors.words.items[peer]).sides[_TARGET]
            )
            task.outputs[edge] = self._base(peer, _TARGET) + c_block.other_end(export, edge, rank, far).offset + offset
        if export.count and group is not None:
            task.inputs[0] = self._address(rank, _SOURCE, 0) + offset
            self._launch(group)

    def _reduce_blocks(self, group: Group | None) -> None:
        """Equal blocks that follow each other take one launch."""
        parts: int
        rank: int = 0
        offset: int = 0
        assert self.plan.sizes is not None
        sizes: list[int] = self.plan.sizes
        while rank < self.team.size:
            length: int = sizes[rank]
            parts = 1
            if self._works_for(rank):
                while self._works_for(rank + parts) and sizes[rank + parts] == length:
                    parts += 1
                self._reduce(offset, length, rank, parts, group)
            rank, offset = rank + parts, offset + parts * length

    def _works_for(self, rank: int) -> bool:
        return rank < self.team.size and self._worker(rank) == self.team.rank

    def _launch(self, group: Group) -> None:
        assert self.plan.gpu is not None
        _kernel.gpu = self.plan.gpu
        group.adopt(cython.cast(Operation, _kernel.start(None)))

    def _reduce(self, offset: int, length: int, owner: int, parts: int, group: Group | None) -> None:
        """A range of every input. Unless `owner` is negative, its parts are the targets of the ranks from there on."""
        rank: int
        plan: Plan = self.plan
        role: int = plan.signature.role
        task = cython.address(_kernel.task)
        task.length, task.element, task.operation, task.results = length, plan.element, plan.operation, 0
        task.rows, task.parts = self.team.size - (role == c_roles.EXSCAN), parts
        task.divisor = self.team.size * plan.averages
        task.prefixes = role == c_roles.SCAN or role == c_roles.EXSCAN
        if length <= 0 or not task.rows:
            return
        for rank in range(task.rows):
            task.inputs[rank] = self._address(rank, _SOURCE, 0) + offset
        for rank in range(role == c_roles.EXSCAN, self.team.size):
            if owner <= rank < owner + parts if owner >= 0 else role != c_roles.REDUCE or rank == plan.root:
                task.outputs[task.results] = self._address(rank, _TARGET, 0) + (offset if owner < 0 else 0)
                task.results += 1
        if group is not None and self.on_host:
            c_combine.combine_on_host(task)
        elif group is not None:
            self._launch(group)

    def end(self) -> None:
        """Once no rank is working any more, and the target has been scattered."""
        mapping: Mapping
        for mapping in self.held:
            mapping.release()
        del self.held[:]
        if self.descriptor >= 0:
            _descriptors.spare.push(self.descriptor)
        if self.plan is not None:
            _exporter.withdraw(self.plan)
        self.plan, self.descriptor = None, -1  # type: ignore[assignment]
