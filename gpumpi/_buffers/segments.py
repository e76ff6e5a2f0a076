# cython: language_level=3
"""Many unrelated arrays as one message."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpumpi._buffers.arrays import Libraries, Library, libraries
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.order import Ordered
from gpumpi._device.gpu import PieceList

MAX_SEGMENTS = 2**20
_libraries: Libraries = libraries
_Ordered: object = Ordered


class Members:
    """The arrays of a `Segments` as they were at one time. It keeps that memory alive."""

    whole: Buffer
    kept: list[object]  # exports, and the members that hold a view or a run table
    stream_sources: list[Buffer]  # a member for each stream that may be using one
    counting: list[tuple[Library, object]]  # the arrays whose libraries count writes
    settled: bool  # none of the arrays can come to lie elsewhere

    def read(self, arrays: tuple[Any, ...]) -> Members:
        whole: Buffer = Buffer()
        member: Buffer = Buffer.__new__(Buffer)
        library: Library | None = None
        parts: PieceList = PieceList.__new__(PieceList)
        kind: object = None
        self.whole, self.kept, self.stream_sources, self.counting, self.settled = whole, [], [], [], True
        parts.reserve(len(arrays))
        for array in arrays:
            member.order, member.axes_in_fortran_order = None, False
            if type(array) is _Ordered:
                array, member.order = array.array, array.order
            if library is None or type(array) is not kind:
                library, kind = _libraries.of(array), type(array)
            self.settled &= library.read_member(member, array)
            if member.nbytes:
                self._check(member, library, array)
                member.append_to(parts, 0, member.nbytes, whole.nbytes, False)
                whole.nbytes += member.nbytes
            # For CuPy and PyTorch one descriptor does for all members, which is much of the speed.
            if member.runs is not None or library.per_array_stream or library is _libraries.buffer_protocol:
                self.kept.append(member)
                member = Buffer.__new__(Buffer)
            elif member.export is not None:
                self.kept.append(member.export)
                member.export = None
        whole.parts, whole.contiguous = (parts, False) if whole.nbytes else (None, True)
        return self

    def _check(self, member: Buffer, library: Library, array: object) -> None:
        whole: Buffer = self.whole
        source: Buffer
        if not whole.nbytes:
            whole.gpu = member.gpu
        elif member.gpu is not whole.gpu:
            raise ValueError("the arrays of Segments must lie all on one GPU or all on the host")
        whole.managed |= member.managed
        if library.counts_writes:
            self.counting.append((library, array))
        if member.axes_in_fortran_order:
            library.check_order(member, array)
        if not member.contiguous:
            member.place_runs()
            if member.overlaps_itself():
                whole.refusal = "the elements of one of its arrays overlap"
        if member.refusal is not None:
            whole.refusal = member.refusal
        another: bool = library.per_array_stream or library is not whole.library or member.pinned != whole.pinned
        if another and (member.gpu is not None or library.has_kernels):
            source = Buffer()
            source.gpu, source.pinned, source.array, source.library = member.gpu, member.pinned, array, library
            source.export = member.export
            whole.library, whole.pinned = library, member.pinned
            self.stream_sources.append(source)


class Segments:
    """`Segments([a, b, c])` is a buffer of these arrays' bytes, one after another.

    They may have any types and strides, but lie all on one GPU or all on the host. The other end
    may use one array, or another split. It can be used again and again, and each use takes the
    arrays as they are then.
    """

    arrays: tuple[Any, ...]
    settled: Members | None  # or else they are read for each use

    def __init__(self, arrays: Iterable[Any]) -> None:
        if hasattr(arrays, "shape") or isinstance(arrays, bytes | str):
            raise TypeError("Segments takes a list of arrays, not one array")
        self.arrays, self.settled = tuple(arrays), None
        if len(self.arrays) > MAX_SEGMENTS:
            raise ValueError(f"Segments takes at most {MAX_SEGMENTS} arrays, got {len(self.arrays)}")
        members: Members = self._members()
        if members.settled:
            self.settled = members

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def nbytes(self) -> int:
        return self._members().whole.nbytes

    def _members(self) -> Members:
        return Members().read(self.arrays) if self.settled is None else self.settled


class SegmentsLibrary(Library):
    """A buffer's `export` is the `Members` that it was read from."""

    def __init__(self) -> None:
        self.has_kernels = self.per_array_stream = self.counts_writes = True

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        segments: Segments = array
        members: Members = segments._members()
        buffer.set_like(members.whole, 0)
        buffer.export, buffer.refusal, buffer.itemsize, buffer.typecode = members, members.whole.refusal, 1, "B"

    def locate(self, buffer: Buffer, array: Any) -> None:
        members: Members = buffer.export  # type: ignore[assignment]
        buffer.gpu, buffer.managed = members.whole.gpu, members.whole.managed

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        members: Members = buffer.export  # type: ignore[assignment]
        source: Buffer
        library: Library
        streams: set[int] = set()
        for source in members.stream_sources:
            library = source.library  # type: ignore[assignment]
            streams.add(library.stream(source, source.array, True))
        assert buffer.gpu is not None
        return streams.pop() if len(streams) == 1 else buffer.gpu.join(streams)

    def is_pooled(self, array: Any) -> bool:
        return False not in [_libraries.of(each).is_pooled(each) for each in array.arrays]

    def note_write(self, buffer: Buffer, array: Any) -> None:
        members: Members = buffer.export  # type: ignore[assignment]
        library: Library
        for library, member in members.counting:
            library.note_write(buffer, member)

    def await_kernels(self, buffer: Buffer, array: Any, again: bool) -> None:
        members: Members = buffer.export  # type: ignore[assignment]
        source: Buffer
        library: Library
        for source in members.stream_sources:
            library = source.library  # type: ignore[assignment]
            library.await_kernels(source, source.array, True)

    def renew(self, buffer: Buffer) -> Buffer:
        before: Members = buffer.export  # type: ignore[assignment]
        if before.settled or not buffer.nbytes:
            return buffer
        renewed: Buffer = Buffer()
        self.read(renewed, buffer.array, False)
        if renewed.nbytes != before.whole.nbytes:
            raise ValueError(
                f"the arrays of Segments had {before.whole.nbytes} bytes when the persistent request was made, "
                f"and have {renewed.nbytes} now"
            )
        self.locate(renewed, buffer.array)
        renewed.narrow(buffer.skip, buffer.nbytes)
        renewed.array, renewed.library, renewed.stream = buffer.array, self, buffer.stream
        renewed.written = buffer.written
        return renewed


libraries.by_type[Segments] = SegmentsLibrary()
