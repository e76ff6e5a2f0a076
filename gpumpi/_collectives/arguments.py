# cython: language_level=3
"""Reads any collective's arguments, in any of its forms and on a queue too, and makes its plan."""

from __future__ import annotations

import operator
from typing import Any

import cython
from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.gpumpi._core import c_registry
from mpi4py import MPI

from gpumpi._buffers import float16
from gpumpi._buffers.argument import Argument, copied, is_in_place, new_argument
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.spec import refuse_counts_on_device
from gpumpi._collectives.average import AVG
from gpumpi._collectives.conversion import Conversion, conversion_for, host_buffer_for
from gpumpi._collectives.elements import kernel_codes
from gpumpi._collectives.plan import Plan, Side, Unsuited, plan_for, require, side_of
from gpumpi._collectives.signatures import Signature
from gpumpi._core.registry import Registry, registry
from gpumpi._core.team import Team
from gpumpi._staging.call import StagedCall
from gpumpi._staging.host_buffer import HostBuffer

_registry: Registry = registry
_Op: type = MPI.Op
_AVG: object = AVG
_ROOT: int = MPI.ROOT
_PROC_NULL: int = MPI.PROC_NULL
_NO_ROOT: int = -1 << 40
_index: Any = operator.index


def _side(argument: Argument | None) -> Side | None:
    if argument is None:
        return None
    is_one_row: bool = not argument.form and not argument.absent and argument.number > 0
    return side_of([argument.all_blocks()] if is_one_row else argument.block_buffers())


class Arguments:
    """A persistent request asks for a plan at each start, so what the program may free or change is read only once."""

    signature: Signature
    values: list[Any]
    size: int  # of this rank's own group
    root: int
    sent: Argument | None  # None where it is in place, or ignored on this rank
    received: Argument | None
    codes: tuple[int, int] | None  # of a reduction that the kernel can do
    averages: bool
    conversion: Conversion | None
    edges: tuple[
        list[int], list[int], bool
    ]  # of a neighbour call: the sources, the destinations, and whether on a grid
    duplicates: dict[int, Any] | None  # of datatypes by their handles, once it is frozen
    holds_frees: bool

    def read(self, rank: int, peers: int, is_inter: bool, stream: object) -> None:
        signature: Signature = self.signature
        role: int = signature.role
        self.root = 0 if signature.root_at < 0 else self._root()
        is_root: bool = self.root == (_ROOT if is_inter else rank)
        is_member: bool = not is_inter or (self.root != _ROOT and self.root != _PROC_NULL)
        if role == c_roles.BCAST:
            if is_root:
                self.sent = self._read(0, True, False, 1, 0, stream)
            elif is_member:
                self.received = self._read(0, False, True, 1, 0, stream)
            else:  # mpi4py reads it even on a rank that takes no part
                self.values[0] = None
            return
        in_place: bool = is_in_place(self.values[0])
        to_root: bool = role == c_roles.GATHER or role == c_roles.REDUCE
        if not in_place and (is_root if role == c_roles.SCATTER else is_member):
            if role == c_roles.SCATTER or role == c_roles.ALLTOALL or role == c_roles.NEIGHBOR_ALLTOALL:
                self.sent = self._read(0, True, False, peers, signature.form, stream)
            else:
                self.sent = self._read(
                    0, True, False, self.size if role == c_roles.REDUCE_SCATTER_BLOCK else 1, 0, stream
                )
        if is_root if to_root else is_member:
            # In an `Exscan`, rank 0 gets no result, but mpi4py and the library may still want a buffer for it.
            writes: bool = role != c_roles.EXSCAN or rank > 0
            if role != c_roles.SCATTER and not signature.reduces:
                self.received = self._read(1, in_place, True, peers, signature.form, stream)
            else:
                blocks: int = self.size if in_place and role == c_roles.REDUCE_SCATTER_BLOCK else 1
                self.received = self._read(1, in_place and role != c_roles.SCATTER, writes, blocks, 0, stream)
        if signature.reduces:
            self._read_reduction(rank + 1 if role == c_roles.SCAN else rank if role == c_roles.EXSCAN else peers)

    def _root(self) -> int:
        try:
            return _index(self.values[self.signature.root_at])
        except (TypeError, OverflowError):  # mpi4py will say so
            return _NO_ROOT

    def _read(self, at: int, reads: bool, writes: bool, blocks: int, form: int, stream: object) -> Argument | None:
        if is_in_place(self.values[at]):
            return None
        argument: Argument = new_argument(reads, writes, self.signature.reduces, blocks, form)
        if self.signature.along_edges and (at or self.signature.role == c_roles.NEIGHBOR_ALLTOALL):
            neighbours: list[int] = self.edges[0] if at else self.edges[1]
            argument.number = len(neighbours)
            argument.absent = [index for index in range(len(neighbours)) if neighbours[index] == _PROC_NULL]
        argument.read(self.values[at], stream, self.signature.persistent)
        return argument

    def _read_reduction(self, inputs: int) -> None:
        """So many `inputs` make up this rank's result."""
        first: Argument | None = self.sent or self.received
        op: object = self.values[self.signature.op_at]
        if op is _AVG:
            self.averages = True
            self.values[self.signature.op_at] = op = MPI.SUM
        if first is None or not isinstance(op, _Op):
            return
        if self.averages or not first.plan.predefined:
            self.conversion = conversion_for(first, op, max(inputs, 1) * self.averages)
        if self.received is None or self.received.plan is first.plan:
            self.codes = kernel_codes(first.datatype, first.plan, op)
        elif self.conversion is not None:
            raise ValueError("the send and the receive buffer of a reduction have different element types")

    def on_gpu(self) -> bool:
        return (self.sent is not None and self.sent.gpu is not None) or (
            self.received is not None and self.received.gpu is not None
        )

    def weight(self) -> int:
        """For equal blocks: the size of the larger array on any rank."""
        sent: int = 0 if self.sent is None else self.sent.all_blocks().nbytes
        received: int = 0 if self.received is None else self.received.all_blocks().nbytes
        if self.signature.role == c_roles.GATHER and self.sent is not None:
            return sent * self.size
        if self.signature.role == c_roles.SCATTER and self.received is not None:
            return received * self.size
        return max(sent, received)

    def longest(self) -> int:
        """The bytes in the larger array."""
        each: Argument | None
        longest: int = 0
        for each in self.sent, self.received:
            if each is not None:
                longest = max(longest, each.whole.nbytes or each.all_blocks().nbytes)
        return longest

    def refuse_capture(self) -> None:
        if self.sent is not None:
            self.sent.all_blocks().refuse_capture()
        if self.received is not None:
            self.received.all_blocks().refuse_capture()

    def renew(self) -> None:
        if self.sent is not None:
            self.sent.renew()
        if self.received is not None:
            self.received.renew()

    def has_leftover(self) -> bool:
        return (self.sent is not None and self.sent.has_leftover()) or (
            self.received is not None and self.received.has_leftover()
        )

    def plan(self, team: Team) -> Plan:
        """Raises `Unsuited`."""
        plan: Plan = plan_for(self.signature, team, self, self.root)
        require(not self.has_leftover())
        if self.signature.reduces:
            self._reduce(plan)
        elif self.signature.along_edges:
            require(self.sent is not None and self.received is not None)
            plan.along_edges(_side(self.sent), _side(self.received), self.edges[0], self.edges[1], self.edges[2])  # type: ignore[arg-type]
        else:
            plan.move(_side(self.sent), _side(self.received))
        return plan

    def _reduce(self, plan: Plan) -> None:
        role: int = self.signature.role
        rank: int = plan.team.rank
        counts: list[int] | None = None
        first: Argument | None = self.sent or self.received
        gets_result: bool = rank == self.root if role == c_roles.REDUCE else role != c_roles.EXSCAN or rank > 0
        require(first is not None and (self.received is not None or not gets_result))
        assert first is not None
        if self.codes is None:
            require(isinstance(self.values[self.signature.op_at], _Op))
            require(self.received is None or self.received.plan is first.plan)
            raise Unsuited("no kernel does this reduction")
        target: Buffer | None = None if self.received is None else self.received.all_blocks()
        require(gets_result or target is None or target.nbytes == first.all_blocks().nbytes)
        if role == c_roles.REDUCE_SCATTER:
            try:
                self.values[2] = counts = [_index(count) for count in self.values[2]]
            except (TypeError, OverflowError):
                require(False)
        plan.element, plan.operation = self.codes
        plan.in_place, plan.averages = self.sent is None, self.averages
        plan.reduce(first.all_blocks(), target if gets_result else None, first.plan.size, counts)

    def freeze(self, lasting: bool) -> None:
        """For a call that is posted after it has returned. Unless it is `lasting`, with the engine locked."""
        first: Argument | None = self.sent if self.received is None else self.received
        self.duplicates = {}
        if not lasting and self.signature.reduces and first is not None and self.codes is None:
            # A user's operation must be given the caller's own datatype, so the wrappers put off freeing either.
            self.duplicates[first.datatype.handle], self.holds_frees = MPI.Datatype(first.datatype), True
            c_registry.adjust(cython.address(_registry.tables.behind), 1)
        if self.sent is not None:
            self.sent.freeze(self.duplicates)
        if self.received is not None:
            self.received.freeze(self.duplicates)
        if self.signature.role == c_roles.REDUCE_SCATTER:
            self.values[2] = copied(self.values[2])
        if self.signature.root_at >= 0:
            self.values[self.signature.root_at] = copied(self.values[self.signature.root_at])

    def free_duplicates(self) -> None:
        if self.holds_frees:
            self.duplicates, self.holds_frees = {}, False
            c_registry.adjust(cython.address(_registry.tables.behind), -1)
        while self.duplicates:
            self.duplicates.popitem()[1].Free()

    def is_staged(self, argument: Argument | None) -> bool:
        """Whether the library would get a host buffer in its place."""
        if argument is None or argument.needs_staging():
            return argument is not None
        return self.conversion is not None and (self.conversion.narrow != 0 or argument.writes)

    def _stage(self, argument: Argument | None, at: int, buffers: dict[str, HostBuffer]) -> None:
        if argument is None:
            return
        if self.is_staged(argument):
            buffers[self.signature.names[at]] = host_buffer_for(argument, self.conversion)
        elif argument.absolute and self.duplicates is None:
            return
        elif (
            self.duplicates is not None
            or argument.whole.gpu is not None
            or float16.substitutes
            or not argument.is_readable()
        ):
            self.values[at] = argument.spec_at(argument.whole.address)

    def staged_call(self) -> StagedCall:
        """Then `by_name` gives mpi4py's arguments, apart from those for which that has host buffers."""
        buffers: dict[str, HostBuffer] = {}
        self._stage(self.sent, 0, buffers)
        self._stage(self.received, self.signature.role != c_roles.BCAST, buffers)
        return StagedCall(buffers)

    def by_name(self) -> dict[str, Any]:
        return self.signature.by_name(self.values)


def name_counts_on_device(arguments: dict[str, Any]) -> None:
    """After a `TypeError`, which neither mpi4py nor `operator.index` would have put down to this."""
    for name, value in arguments.items():
        if name == "recvcounts":
            refuse_counts_on_device(value)
        elif name.endswith("buf") and isinstance(value, list | tuple):
            refuse_counts_on_device(value[1:])


def new_arguments(signature: Signature, values: list[Any], size: int) -> Arguments:
    arguments: Arguments = Arguments.__new__(Arguments)
    arguments.signature, arguments.values, arguments.size = signature, values, size
    return arguments
