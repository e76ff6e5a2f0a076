# cython: language_level=3
"""From the arguments of a queue's collectives to the buffers that their algorithms take."""

from typing import Any

from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import type_plans
from gpumpi._collectives.elements import ELEMENTS, kernel_codes
from gpumpi._collectives.mirror import Mirror, Use, is_in_place
from gpumpi._library.calls import Mpi, mpi
from gpumpi._streams.algorithms import Algorithms, part_of
from gpumpi._streams.call import Call, with_known_stream
from gpumpi._streams.sequencer import Sequencer

_mpi: Mpi = mpi
_Op: type = MPI.Op
# In the order of status.py's names.
BARRIER, BCAST, REDUCE, ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL = range(7)
_BARRIER: int = BARRIER
_BCAST: int = BCAST
_REDUCE: int = REDUCE
_ALLREDUCE: int = ALLREDUCE
_REDUCE_SCATTER: int = REDUCE_SCATTER
_ALLGATHER: int = ALLGATHER
_NO_REDUCTION: tuple[int, int] = (ELEMENTS.index("i4"), 0)  # a barrier sums none of these
_codes: dict[object, tuple[int, int]] = {}  # by an array's `dtype` and the operation


def _mirror(spec: object, writable: bool, blocks: int, form: Any, reduces: bool) -> Mirror:
    mirror: Mirror = Mirror(with_known_stream(spec), Use("", True, writable, blocks, form), reduces, None)
    if mirror.has_leftover():
        raise ValueError(f"message: cannot infer count, the array is not {blocks} equal blocks of its datatype")
    return mirror


def _codes_for(mirror: Mirror, op: Any) -> tuple[int, int]:
    datatype = type_plans.from_code(mirror.datatype) if isinstance(mirror.datatype, str) else mirror.datatype
    codes = kernel_codes(datatype, op)
    if codes is None:
        raise ValueError(
            "a queue reduces on the GPU, which has only the predefined operations, on the predefined datatypes that "
            "MPI defines them for: use the communicator's own call for any other"
        )
    return codes


def _require_bytes(buffer: Buffer, nbytes: int) -> None:
    if buffer.nbytes != nbytes:
        raise ValueError(f"the send and the receive buffer do not fit each other: {buffer.nbytes} bytes for {nbytes}")


class Collectives:
    call: Call
    algorithms: Algorithms
    rank: int
    size: int
    codes: tuple[int, int] | None  # of the call's operands so far

    def __init__(self, call: Call, sequencer: Sequencer) -> None:
        self.call, self.algorithms, self.rank, self.size = call, Algorithms(sequencer), sequencer.rank, sequencer.size

    def _blocks(self, spec: Any, writable: bool, count: int, varying: bool) -> list[Buffer]:
        if not varying and not isinstance(spec, (list, tuple)):
            whole: Buffer = self.call.describe(spec, writable)
            if count == 1:
                return [whole]
            if getattr(spec, "itemsize", 0) and whole.nbytes % (count * spec.itemsize) == 0:
                length: int = whole.nbytes // count
                return [part_of(whole, index * length, length) for index in range(count)]
        mirror: Mirror = _mirror(spec, writable, count, "v" if varying else "", False)
        return [self.call.admit(block) for block in mirror.block_buffers()]

    def _operand(self, spec: Any, writable: bool, blocks: int, op: object) -> Buffer:
        buffer: Buffer
        if not isinstance(op, _Op):
            raise TypeError(f"op must be an MPI.Op, not {type(op).__name__}")
        key = getattr(spec, "dtype", None), _mpi.handle(op)
        codes: tuple[int, int] | None = _codes.get(key)
        if codes is None or (blocks > 1 and not hasattr(spec, "itemsize")):
            mirror: Mirror = _mirror(spec, writable, blocks, "", True)
            buffer, codes = self.call.admit(mirror.all_blocks()), _codes_for(mirror, op)
            if key[0] is not None:
                _codes[key] = codes
        else:
            buffer = self.call.describe(spec, writable)
            if blocks > 1 and buffer.nbytes % (blocks * spec.itemsize):
                _mirror(spec, writable, blocks, "", True)
        if self.codes is not None and self.codes != codes:
            raise ValueError("the send and the receive buffer of a reduction have different element types")
        self.codes = codes
        return buffer

    def _enter(self, sequencer: Sequencer, kind: int, root: int, in_place: bool) -> None:
        codes: tuple[int, int] = self.codes or _NO_REDUCTION
        self.algorithms.begin(kind, root, codes[0], codes[1], in_place)
        self.call.enter(sequencer)

    def _reduce(self, sequencer: Sequencer, kind: int, sendbuf: object, recvbuf: object, op: object, root: int) -> None:
        in_place: bool = is_in_place(sendbuf)
        blocks: int = self.size if kind == _REDUCE_SCATTER else 1
        target: Buffer | None = None
        if kind != _REDUCE or self.rank == root:
            target = self._operand(recvbuf, True, blocks if in_place else 1, op)
        elif in_place:
            raise ValueError("only the root of a Reduce can pass MPI.IN_PLACE")
        source: Buffer = target if in_place and target is not None else self._operand(sendbuf, False, blocks, op)
        if target is not None and in_place:
            target = part_of(target, 0, target.nbytes // blocks)
        if target is not None:
            _require_bytes(source, target.nbytes * blocks)
            in_place |= source.address == target.address
        self._enter(sequencer, kind, root, in_place)
        if kind == _REDUCE or target is None:
            self.algorithms.reduce(source, target, root)
        elif kind == _ALLREDUCE:
            self.algorithms.allreduce(source, target)
        else:
            self.algorithms.reduce_scatter(source, target)

    def _exchange(self, sequencer: Sequencer, kind: int, sendbuf: object, recvbuf: object, varying: bool) -> None:
        outgoing: list[Buffer]
        in_place: bool = is_in_place(sendbuf)
        incoming: list[Buffer] = self._blocks(recvbuf, True, self.size, varying)
        if kind == _ALLGATHER:
            outgoing = [incoming[self.rank] if in_place else self._blocks(sendbuf, False, 1, False)[0]] * self.size
        else:
            outgoing = incoming if in_place else self._blocks(sendbuf, False, self.size, varying)
        _require_bytes(outgoing[self.rank], incoming[self.rank].nbytes)
        in_place |= outgoing[self.rank].address == incoming[self.rank].address
        self._enter(sequencer, kind, 0, in_place and kind != _ALLGATHER)
        self.algorithms.exchange(outgoing, incoming)

    def run(
        self, kind: int, sendbuf: object, recvbuf: object, op: object, root: int, varying: bool, stream: object
    ) -> None:
        """A reduction has an `op`."""
        buffer: Buffer
        sequencer: Sequencer = self.call.begin(stream)
        try:
            self.codes = None
            if not 0 <= root < self.size:
                raise MPI.Exception(MPI.ERR_ROOT)
            if kind == _BARRIER:
                buffer = self.call.describe([None, MPI.BYTE], False)
                self._enter(sequencer, kind, 0, False)
                self.algorithms.allreduce(buffer, buffer)
            elif kind == _BCAST:
                buffer = self.call.describe(sendbuf, self.rank != root)
                self._enter(sequencer, kind, root, False)
                self.algorithms.bcast(buffer, root)
            elif kind < _ALLGATHER:
                self._reduce(sequencer, kind, sendbuf, recvbuf, op, root)
            else:
                self._exchange(sequencer, kind, sendbuf, recvbuf, varying)
            self.call.leave(sequencer, (sendbuf, recvbuf))
        finally:
            self.call.end()
