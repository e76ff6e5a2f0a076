# cython: language_level=3
"""Many unrelated arrays as one message."""

from collections.abc import Iterable
from typing import Any

from gpumpi._buffers.arrays import Libraries, Library, libraries
from gpumpi._buffers.buffer import Buffer
from gpumpi._device.gpu import PieceList

MAX_SEGMENTS = 2**20
_libraries: Libraries = libraries


class Segments:
    """`Segments([a, b, c])` is a buffer of these arrays' bytes, one after another.

    They may have any types and strides, but lie all on one GPU or all on the host. The other end
    may use one array, or another split. It can be used again and again.
    """

    arrays: tuple[Any, ...]
    whole: Buffer
    kept: list[Buffer]  # members that hold an export or a run table
    stream_sources: list[Buffer]

    def __init__(self, arrays: Iterable[Any]) -> None:
        if hasattr(arrays, "shape") or isinstance(arrays, bytes | str):
            raise TypeError("Segments takes a list of arrays, not one array")
        self.arrays = tuple(arrays)
        if len(self.arrays) > MAX_SEGMENTS:
            raise ValueError(f"Segments takes at most {MAX_SEGMENTS} arrays, got {len(self.arrays)}")
        self.whole, self.kept, self.stream_sources = Buffer(), [], []
        self._read()

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes

    def _read(self) -> None:
        whole: Buffer = self.whole
        member: Buffer = Buffer.__new__(Buffer)
        library: Library | None = None
        parts: PieceList = PieceList.__new__(PieceList)
        kind: object = None
        parts.reserve(len(self.arrays))
        for array in self.arrays:
            if library is None or type(array) is not kind:
                library, kind = _libraries.of(array), type(array)
            library.read_member(member, array)
            if member.nbytes:
                self._check(member, library, array)
                member.append_to(parts, 0, member.nbytes, whole.nbytes, False)
                whole.nbytes += member.nbytes
            # For CuPy and PyTorch one descriptor does for all members, which is much of the speed.
            if member.runs is not None or library.per_array_stream or library is _libraries.buffer_protocol:
                self.kept.append(member)
                member = Buffer.__new__(Buffer)
        whole.parts, whole.contiguous = (parts, False) if whole.nbytes else (None, True)

    def _check(self, member: Buffer, library: Library, array: object) -> None:
        whole: Buffer = self.whole
        source: Buffer
        if not whole.nbytes:
            whole.gpu = member.gpu
        elif member.gpu is not whole.gpu:
            raise ValueError("the arrays of Segments must lie all on one GPU or all on the host")
        whole.managed |= member.managed
        if not member.contiguous:
            member.place_runs()
            if member.overlaps_itself():
                whole.refusal = "the elements of one of its arrays overlap"
        if member.refusal is not None:
            whole.refusal = member.refusal
        if member.gpu is not None and (library.per_array_stream or library is not whole.library):
            source = Buffer()
            source.gpu, source.array, source.library, whole.library = member.gpu, array, library, library
            self.stream_sources.append(source)


class SegmentsLibrary(Library):
    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        segments: Segments = array
        buffer.set_like(segments.whole, 0)
        buffer.refusal, buffer.itemsize, buffer.typecode = segments.whole.refusal, 1, "B"

    def locate(self, buffer: Buffer, array: Any) -> None:
        segments: Segments = array
        buffer.gpu, buffer.managed = segments.whole.gpu, segments.whole.managed

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        segments: Segments = array
        source: Buffer
        library: Library
        streams: set[int] = set()
        for source in segments.stream_sources:
            library = source.library  # type: ignore[assignment]
            streams.add(library.stream(source, source.array, True))
        assert buffer.gpu is not None
        return streams.pop() if len(streams) == 1 else buffer.gpu.join(streams)


libraries.by_type[Segments] = SegmentsLibrary()
