# cython: language_level=3
"""The one descriptor of a message's memory, whatever array, view, datatype or list it came from."""

from __future__ import annotations

import cython
import numpy as np
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._buffers import c_views
from cython.cimports.gpumpi._buffers.c_views import View
from cython.cimports.gpumpi._device import c_pieces
from cython.cimports.gpumpi._device.c_pieces import Piece

from gpumpi._buffers.runs import RunTable
from gpumpi._buffers.typemap import MAX_RUNS, TypeMap, fold
from gpumpi._device.gpu import PieceList, Place
from gpumpi._memory.exports import Allocation


@cython.no_gc
@cython.cclass
class Buffer(Place):
    """Bytes in packing order: one piece, or a row of them for `Segments`."""

    piece: Piece
    parts: PieceList | None
    runs: RunTable | None
    skip: int  # the message starts this far into the pieces
    nbytes: int
    contiguous: bool
    address: int  # of the first element
    stream: int
    failure: BaseException | None  # CUDA would not say what it is; it then has no bytes
    refusal: str | None  # why it cannot be received into
    is_eager: bool  # whatever its size, as when a receive with its datatype could not take a token
    written: bool  # it is received into, and its library counts that
    export: object  # what else must live while the memory is in use; released first, as its producer may expect
    array: object
    library: object  # what read the array
    allocation: Allocation | None  # once the sender has found it among its exports
    view: View
    itemsize: int  # with `typecode`, known only once the library has been asked for the element
    typecode: str | None
    order: str | None  # "C" or "F", if the user has named one
    axes_in_fortran_order: bool  # and has named none

    def __dealloc__(self) -> None:
        c_views.release_view(cython.address(self.view))
        # Here Cython has set aside an exception that is on its way, which a producer's deleter might swallow.
        self.export = None

    def set_contiguous(self, address: int, nbytes: int) -> None:
        self.address = self.piece.base = address
        self.nbytes = self.piece.length = self.piece.block = nbytes
        self.piece.axes = self.piece.runs = 0
        self.runs, self.contiguous = None, True

    def repeat(self, count: int, stride: int) -> bool:
        """Repeats all that it holds along a new outermost axis. False if the kernel has no axis left."""
        last: int = self.piece.axes - 1
        if count == 1:
            return True
        if self.contiguous and stride == self.piece.block:
            self.piece.block *= count
        elif last >= 0 and stride == self.piece.shape[last] * self.piece.strides[last]:
            self.piece.shape[last] *= count
        elif self.piece.axes == c_pieces.MAX_AXES:
            return False
        else:
            self.piece.shape[last + 1], self.piece.strides[last + 1] = count, stride
            self.piece.axes += 1
            self.contiguous = False
        self.nbytes = self.piece.length = self.nbytes * count
        return True

    def set_view(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> None:
        """In the order named. Else in C order, but a Fortran-contiguous array in memory order, as in mpi4py."""
        axis: int
        count: int
        stride: int
        shorter: int = 0
        rising: int = 0  # axes so far, or far below 0 once a stride was no longer than the one before
        nbytes: int = itemsize
        fortran: bool = self.order is None
        if self.order is not None and self.order == "F":
            shape, strides = shape[::-1], strides[::-1]
        for axis in range(len(shape)):
            count = shape[axis]
            if count > 1:
                stride = strides[axis]
                fortran = fortran and stride == nbytes
                rising += 1 if abs(stride) > shorter else -len(shape)
                shorter = abs(stride)
            nbytes *= count
        self.axes_in_fortran_order = rising > 1 and nbytes > 0 and self.order is None
        if fortran or not nbytes:
            self.set_contiguous(address, nbytes)
            return
        self.set_contiguous(address, itemsize)
        for axis in range(len(shape) - 1, -1, -1):
            if not self.repeat(shape[axis], strides[axis]):
                whole = TypeMap(0, tuple(zip(shape, strides, strict=True)), itemsize, None)
                self.set_map(address, fold(whole, c_pieces.MAX_AXES))
                return

    def set_map(self, address: int, typemap: TypeMap) -> None:
        self.set_contiguous(address + typemap.offset, typemap.block)
        if typemap.runs is not None:
            self.runs, self.contiguous = RunTable(typemap.runs), False
        for count, stride in reversed(typemap.axes):
            self.repeat(count, stride)

    def set_like(self, other: Buffer, shift: int) -> None:
        """The same layout, `shift` bytes further on."""
        self.piece, self.parts, self.runs, self.skip = other.piece, other.parts, other.runs, other.skip
        self.nbytes, self.contiguous = other.nbytes, other.contiguous
        self.address = self.piece.base = other.address + shift

    def alias(self) -> Buffer:
        """One of the same bytes, which may then be narrowed."""
        other: Buffer = Buffer.__new__(Buffer)
        other.set_like(self, 0)
        other.gpu, other.managed, other.stream, other.export = self.gpu, self.managed, self.stream, self
        other.allocation_base, other.allocation_size = self.allocation_base, self.allocation_size
        other.allocation_id, other.lacks_context = self.allocation_id, self.lacks_context
        return other

    def slice(self, offset: int, length: int) -> Buffer:
        """A range of its packed bytes. An empty one lies nowhere, as an empty array does."""
        part: Buffer = self.alias()
        part.narrow(offset, length)
        if not length:
            part.set_contiguous(0, 0)
            part.gpu, part.parts, part.skip = None, None, 0
        return part

    def blocks(self, sizes: list[int]) -> list[Buffer]:
        """Consecutive ranges from its start."""
        size: int
        offset: int = 0
        blocks: list[Buffer] = []
        for size in sizes:
            blocks.append(self.slice(offset, size))
            offset += size
        return blocks

    def place_runs(self) -> None:
        """Once it is known where the memory lies: puts the run table where the mover can read it."""
        if self.runs is not None:
            self.piece.runs = self.runs.address_for(self.gpu)
            self.piece.run_count, self.piece.word = self.runs.count, self.runs.alignment

    def refuse_capture(self) -> None:
        """For a device buffer, before anything is posted."""
        if self.gpu is not None:
            self.gpu.refuse_capture(self.stream)

    def narrow(self, skip: int, nbytes: int) -> None:
        if self.contiguous:
            self.set_contiguous(self.address + skip, nbytes)
        else:
            self.skip, self.nbytes = self.skip + skip, nbytes

    def axes(self) -> list[tuple[int, int]]:
        """(count, stride), innermost first."""
        return [(self.piece.shape[axis], self.piece.strides[axis]) for axis in range(self.piece.axes)]

    def is_whole_piece(self) -> bool:
        return self.parts is None and self.nbytes == self.piece.length

    def is_transposed(self) -> bool:
        return self.piece.axes > 1 and self.piece.strides[self.piece.axes - 1] < self.piece.strides[0]

    def block(self) -> int:
        return self.piece.block

    def overlaps_itself(self) -> bool:
        """Views made by slicing have each stride at least as long as all the shorter ones reach together."""
        axis: int
        other: int
        reach: int
        if self.runs is not None:
            return self._has_overlapping_elements()
        for axis in range(self.piece.axes):
            reach = self.piece.block
            for other in range(self.piece.axes):
                if other != axis and abs(self.piece.strides[other]) <= abs(self.piece.strides[axis]):
                    reach += (self.piece.shape[other] - 1) * abs(self.piece.strides[other])
            if abs(self.piece.strides[axis]) < reach:
                return not self.piece.strides[axis] or self._has_overlapping_elements()
        return False

    def _has_overlapping_elements(self) -> bool:
        starts, lengths = np.array([[0], [self.piece.block]]) if self.runs is None else self.runs.rows.T
        if self.piece.length // self.piece.block * len(starts) > MAX_RUNS:
            raise ValueError(f"cannot rule out overlap in an interleaved view of more than {MAX_RUNS} stretches")
        for count, stride in self.axes():
            starts, lengths = np.add.outer(np.arange(count) * stride, starts).ravel(), np.tile(lengths, count)
        order = np.argsort(starts)
        return bool((np.diff(starts[order]) < lengths[order][:-1]).any())

    def append_to(self, batch: PieceList, offset: int, length: int, flat: int, gather: bool) -> None:
        first: int = address_of(self.piece) if self.parts is None else self.parts.first()
        count: int = 1 if self.parts is None else self.parts.pieces.count
        start: int = self.skip + offset
        if not c_pieces.append_message(cython.address(batch.pieces), first, count, start, length, flat, gather):
            raise MemoryError

    def move_on_host(self, offset: int, length: int, flat: int, gather: bool) -> None:
        """Copies a range of a host buffer to flat memory if `gather`, or else from it."""
        first: int = address_of(self.piece) if self.parts is None else self.parts.first()
        count: int = 1 if self.parts is None else self.parts.pieces.count
        start: int = self.skip + offset
        if length < 65536:
            c_pieces.move_message_on_host(first, count, start, length, flat, gather)
        else:
            with cython.nogil:
                c_pieces.move_message_on_host(first, count, start, length, flat, gather)


def unreadable(failure: BaseException) -> Buffer:
    """Stands in for an array that CUDA failed on. Its operation still runs, so that the peer is not stranded."""
    buffer: Buffer = Buffer()
    buffer.set_contiguous(0, 0)
    buffer.failure = failure
    return buffer
