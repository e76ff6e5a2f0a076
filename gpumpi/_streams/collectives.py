# cython: language_level=3
"""From the arguments of a queue's collectives to the buffers that their algorithms take."""

import operator
from typing import Any

import cython
from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.gpumpi._core import c_registry
from cython.cimports.gpumpi._device.c_pieces import Piece
from mpi4py import MPI

from gpumpi._buffers.argument import Argument
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.nccl import NcclCall, nccl_call
from gpumpi._collectives.arguments import Arguments, name_counts_on_device, new_arguments
from gpumpi._collectives.elements import ELEMENTS
from gpumpi._collectives.signatures import Signature
from gpumpi._streams.algorithms import Algorithms, Meeting, meetings_along
from gpumpi._streams.call import QueueCall, with_known_stream
from gpumpi._streams.nccl import QueueNccl
from gpumpi._streams.sequencer import Sequencer
from gpumpi._streams.status import COLLECTIVES

_Op: type = MPI.Op
_BARRIER: int = COLLECTIVES.index("Barrier")
_NO_REDUCTION: tuple[int, int] = (ELEMENTS.index("i4"), 0)  # a barrier sums none of these


def _require_bytes(buffer: Buffer, nbytes: int) -> None:
    if buffer.nbytes != nbytes:
        raise ValueError(f"the send and the receive buffer do not fit each other: {buffer.nbytes} bytes for {nbytes}")


def _given(argument: Argument | None) -> Argument:
    if argument is None:
        raise ValueError("this buffer cannot be MPI.IN_PLACE or None, in this call and on this rank")
    return argument


def _start_of(buffer: Buffer) -> int:
    """`Segments` have no address of their own, so any two pass for one. Most calls then only take needless care."""
    return buffer.address if buffer.parts is None else cython.cast(cython.pointer(Piece), buffer.parts.first()).base


def _codes(arguments: Arguments) -> tuple[int, int]:
    if arguments.codes is not None:
        return arguments.codes
    op: object = arguments.values[arguments.signature.op_at]
    if not isinstance(op, _Op):
        raise TypeError(f"op must be an MPI.Op, not {type(op).__name__}")
    if (
        arguments.sent is not None
        and arguments.received is not None
        and arguments.sent.plan is not arguments.received.plan
    ):
        raise ValueError("the send and the receive buffer of a reduction have different element types")
    raise ValueError(
        "a queue reduces on the GPU, which has only the predefined operations, on the predefined datatypes that "
        "MPI defines them for: use the communicator's own call for any other"
    )


class Collectives:
    call: QueueCall
    algorithms: Algorithms
    nccl: QueueNccl
    rank: int
    size: int
    edges: Any  # as in `Arguments`, or None without a topology
    neighbours: list[Meeting]

    def __init__(self, call: QueueCall, sequencer: Sequencer, nccl: QueueNccl, edges: Any) -> None:
        self.call, self.algorithms, self.rank, self.size = call, Algorithms(sequencer), sequencer.rank, sequencer.size
        self.nccl, self.edges = nccl, edges
        if edges is not None:
            self.neighbours = meetings_along(self.rank, self.size, edges[0], edges[1], edges[2])

    def _admit(self, argument: Argument | None) -> None:
        if argument is not None:
            if argument.has_leftover():
                raise ValueError(
                    f"message: cannot infer count, the array is not {argument.number} equal blocks of its datatype"
                )
            for part in argument.parts if argument.absolute else ():
                self.call.admit(part, None)
            self.call.admit(argument.whole, argument.array)

    def _enter(self, sequencer: Sequencer, arguments: Arguments, in_place: bool) -> None:
        codes: tuple[int, int] = _codes(arguments) if arguments.signature.reduces else _NO_REDUCTION
        self.algorithms.begin(
            arguments.signature.role, arguments.root, codes[0], codes[1], arguments.averages, in_place
        )
        self.call.enter(sequencer)

    def _leave(self, sequencer: Sequencer, arrays: object) -> None:
        is_known: bool = sequencer.history >= 0 and not sequencer.tail.capture
        sequencer.history = c_registry.mixed(sequencer.history, self.algorithms.tag) if is_known else -1
        self.call.leave(sequencer, arrays)

    def _by_nccl(self, sequencer: Sequencer, call: NcclCall) -> None:
        """A barrier comes first, as a vote does. It finds mismatches, moves pending requests, and reports a stall."""
        self.algorithms.begin(call.role, call.digest(), _NO_REDUCTION[0], _NO_REDUCTION[1], False, False)
        self.call.enter(sequencer)
        if self.nccl.is_guarded:
            nothing: Buffer = self.call.describe([None, MPI.BYTE], False)
            self.algorithms.allreduce(nothing, nothing)
        self.nccl.launch(call)

    def _reduce(self, sequencer: Sequencer, arguments: Arguments) -> None:
        role: int = arguments.signature.role
        source: Buffer = _given(arguments.sent or arguments.received).all_blocks()
        target: Buffer | None = None
        if role != c_roles.REDUCE or self.rank == arguments.root:
            target = _given(arguments.received).all_blocks()
            _require_bytes(source, target.nbytes)
        self._enter(sequencer, arguments, target is not None and source.address == target.address)
        if role == c_roles.REDUCE or target is None:
            self.algorithms.reduce(source, target, arguments.root)
        else:
            self.algorithms.allreduce(source, target)

    def _reduce_scatter(self, sequencer: Sequencer, arguments: Arguments) -> None:
        received: Argument = _given(arguments.received)
        source: Buffer = _given(arguments.sent or received).all_blocks()
        sizes: list[int] = [source.nbytes // self.size] * self.size
        if arguments.signature.role == c_roles.REDUCE_SCATTER:
            if arguments.values[2] is None:
                raise TypeError("on a queue, Reduce_scatter needs recvcounts: the host cannot wait to collect them")
            sizes = [operator.index(count) * received.plan.size for count in arguments.values[2]]
            if len(sizes) != self.size or min(sizes) < 0:
                raise ValueError(f"recvcounts must be {self.size} numbers, of which none is negative")
        _require_bytes(source, sum(sizes))
        target: Buffer = source.slice(0, sizes[self.rank]) if arguments.sent is None else received.all_blocks()
        _require_bytes(target, sizes[self.rank])
        self._enter(sequencer, arguments, target.nbytes > 0 and _start_of(source) == _start_of(target))
        self.algorithms.reduce_scatter(source, target, sizes)

    def _exchange(self, sequencer: Sequencer, arguments: Arguments) -> None:
        outgoing: list[Buffer]
        sent: Argument | None = arguments.sent
        gathers: bool = arguments.signature.role == c_roles.ALLGATHER
        incoming: list[Buffer] = _given(arguments.received).block_buffers()
        if gathers:
            outgoing = [incoming[self.rank] if sent is None else sent.all_blocks()] * self.size
        else:
            outgoing = incoming if sent is None else sent.block_buffers()
        own: Buffer = outgoing[self.rank]
        _require_bytes(own, cython.cast(Buffer, incoming[self.rank]).nbytes)
        in_place: bool = not gathers and own.address == cython.cast(Buffer, incoming[self.rank]).address
        self._enter(sequencer, arguments, in_place)
        if gathers:
            self.algorithms.allgather(own, incoming)
        else:
            self.algorithms.exchange(self.algorithms.everyone, outgoing, incoming)

    def _with_root(self, sequencer: Sequencer, arguments: Arguments) -> None:
        gathers: bool = arguments.signature.role == c_roles.GATHER
        one: Argument | None = arguments.sent if gathers else arguments.received
        own: Buffer | None = None if one is None and self.rank == arguments.root else _given(one).all_blocks()
        many: list[Buffer] | None = None
        if self.rank == arguments.root:
            many = _given(arguments.received if gathers else arguments.sent).block_buffers()
            if own is not None:
                _require_bytes(own, cython.cast(Buffer, many[self.rank]).nbytes)
        self._enter(sequencer, arguments, False)
        self.algorithms.with_root(gathers, own, many, arguments.root)

    def _along_edges(self, sequencer: Sequencer, arguments: Arguments) -> None:
        """A side without neighbours needs no buffer."""
        outgoing: list[Buffer] = []
        incoming: list[Buffer] = []
        if max(self.edges[0], default=-1) >= 0:
            incoming = _given(arguments.received).block_buffers()
        if max(self.edges[1], default=-1) >= 0:
            sent: Argument = _given(arguments.sent)
            gathers: bool = arguments.signature.role == c_roles.NEIGHBOR_ALLGATHER
            outgoing = [sent.all_blocks()] * len(self.edges[1]) if gathers else sent.block_buffers()
        self._enter(sequencer, arguments, False)
        self.algorithms.exchange(self.neighbours, outgoing, incoming)

    def barrier(self, stream: object) -> None:
        sequencer: Sequencer = self.call.begin(stream)
        try:
            buffer: Buffer = self.call.describe([None, MPI.BYTE], False)
            self.algorithms.begin(_BARRIER, 0, _NO_REDUCTION[0], _NO_REDUCTION[1], False, False)
            self.call.enter(sequencer)
            self.algorithms.allreduce(buffer, buffer)
            self._leave(sequencer, None)
        finally:
            self.call.end()

    def run(self, signature: Signature, values: list[Any], stream: object) -> None:
        sequencer: Sequencer = self.call.begin(stream)
        try:
            for index in range(signature.required):
                values[index] = with_known_stream(values[index])
            if signature.root_at >= 0 and not 0 <= values[signature.root_at] < self.size:
                raise MPI.Exception(MPI.ERR_ROOT)
            arguments: Arguments = new_arguments(signature, values, self.size)
            if signature.along_edges:
                if self.edges is None:
                    raise TypeError(f"{signature.name} needs a queue that was made from a communicator with a topology")
                arguments.edges = self.edges
            arguments.read(self.rank, self.size, False, None)
            self._admit(arguments.received)
            self._admit(arguments.sent)
            by_nccl: NcclCall | None = nccl_call(arguments, self.rank, self.nccl.limit)
            if by_nccl is not None:
                self._by_nccl(sequencer, by_nccl)
            elif signature.role == c_roles.BCAST:
                buffer: Buffer = _given(arguments.sent or arguments.received).all_blocks()
                self._enter(sequencer, arguments, False)
                self.algorithms.bcast(buffer, arguments.root)
            elif signature.role >= c_roles.REDUCE_SCATTER:
                self._reduce_scatter(sequencer, arguments)
            elif signature.reduces:
                self._reduce(sequencer, arguments)
            elif signature.root_at >= 0:
                self._with_root(sequencer, arguments)
            elif signature.along_edges:
                self._along_edges(sequencer, arguments)
            else:
                self._exchange(sequencer, arguments)
            self._leave(sequencer, values)
        except TypeError:
            name_counts_on_device(signature.by_name(values))
            raise
        finally:
            self.call.end()
