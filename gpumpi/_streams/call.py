# cython: language_level=3
"""The arrays of a queued call, and the streams that the call is ordered with."""

import sys
from typing import Any

import cython
from cython.cimports.gpumpi._device import c_ordering

from gpumpi._buffers.arrays import Interchange, Libraries, Library, libraries
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.cache import BufferCache, buffer_cache
from gpumpi._buffers.interchange import stream_handle
from gpumpi._buffers.spec import Specs, specs
from gpumpi._device.gate import Gate, gate
from gpumpi._device.gpu import Gpu
from gpumpi._memory.disposal import Disposal, disposal
from gpumpi._streams.sequencer import Sequencer
from gpumpi._streams.waiting import WaitingKernels, waiting_kernels

_gate: Gate = gate
_disposal: Disposal = disposal
_waiting: WaitingKernels = waiting_kernels
_libraries: Libraries = libraries
_buffer_cache: BufferCache = buffer_cache
_specs: Specs = specs
_NO_STREAM: int = -1


class ByInterface:
    """Hides an array's DLPack export, which does not tell its stream."""

    array: Any

    def __init__(self, array: object) -> None:
        self.array = array

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.array.__cuda_array_interface__


def with_known_stream(spec: Any) -> Any:
    array = _specs.array_of(spec)
    if array is None or type(_libraries.of(array)) is not Interchange or not hasattr(array, "__dlpack__"):
        return spec
    if not hasattr(array, "__cuda_array_interface__"):
        return spec
    return ByInterface(array) if array is spec else [ByInterface(array), *spec[1:]]


class QueueCall:
    """One call at a time: `begin`, `admit` for each buffer, `enter`, the launches, `leave`, and in any case `end`."""

    sequencer: Sequencer | None  # None once the queue has been freed
    gpu: Gpu
    default: object  # the queue's own `stream`
    named: object
    stream: int
    others: list[int]  # further streams, if its arrays name several
    busy: bool
    latest_stream: int  # of an array that names its own
    latest_allocation: int
    earlier_allocation: int  # most calls have two arrays

    def __init__(self, sequencer: Sequencer, default: object) -> None:
        self.sequencer, self.gpu, self.default, self.others = sequencer, sequencer.gpu, default, []
        self.latest_allocation = self.earlier_allocation = -1

    def begin(self, stream: object) -> Sequencer:
        if _disposal.overdue:  # the program may make no other calls
            _disposal.run()
        if self.sequencer is None:
            raise RuntimeError("the queue has been freed")
        if self.busy:
            raise RuntimeError("a queue takes the calls of one thread at a time: make a queue for each thread")
        self.named = self.default if stream is None else stream
        self.stream = _NO_STREAM if self.named is None else stream_handle(self.named)
        if self.others:
            self.others = []
        self.busy = self.sequencer.in_call = True
        while _gate.waiters:  # or else such a call would come to wait for this one's kernel
            with cython.nogil:
                c_ordering.sched_yield()
        return self.sequencer

    def end(self) -> None:
        self.busy, self.named = False, None
        if self.sequencer is not None:
            self.sequencer.in_call = False

    def describe(self, spec: object, writable: bool) -> Buffer:
        array = _specs.array_of(spec)
        if type(array) is not _buffer_cache.kind:
            spec = with_known_stream(spec)
            array = _specs.array_of(spec)
        return self.admit(_buffer_cache.describe(spec, array, writable), array)

    def admit(self, buffer: Buffer, array: object) -> Buffer:
        """A buffer from the cache does not hold its `array`."""
        if buffer.failure is not None:
            raise buffer.failure
        if buffer.nbytes and buffer.gpu is None:
            raise TypeError("a queue takes only device arrays: send a host array with the communicator's own call")
        if buffer.gpu is not None and buffer.gpu is not self.gpu:
            raise ValueError(
                f"the array is on GPU {buffer.gpu.ordinal}, but the queue was made while GPU {self.gpu.ordinal} was "
                "current: make a queue for each GPU"
            )
        if buffer.gpu is not None and buffer.allocation_id not in (self.latest_allocation, self.earlier_allocation):
            self._note_memory(buffer, array if buffer.array is None else buffer.array)
        if buffer.gpu is not None and self.named is None:
            if buffer.stream == self.gpu.handoff_stream:
                raise TypeError("this array does not tell on which stream it is in use: name that with `stream=`")
            # A queued call needs a stream of the program's, even within `synchronized`.
            self.add_stream(0 if buffer.stream == self.gpu.service_stream else buffer.stream)
            library: Library | None = buffer.library  # type: ignore[assignment]
            if library is not None and library.per_array_stream:
                self.latest_stream = buffer.stream
        return buffer

    def _note_memory(self, buffer: Buffer, array: object) -> None:
        library: Library | None = buffer.library  # type: ignore[assignment]
        self.earlier_allocation, self.latest_allocation = self.latest_allocation, buffer.allocation_id
        if self.sequencer is not None and not self.sequencer.may_free:
            self.sequencer.may_free = library is not None and not library.is_pooled(array)

    def add_stream(self, stream: int) -> None:
        if self.stream == _NO_STREAM:
            self.stream = stream
        elif stream != self.stream and stream not in self.others:
            self.others.append(stream)

    def current_stream(self) -> int:
        """For a call without arrays: that of whichever library is not on its default stream."""
        if self.stream != _NO_STREAM:
            return self.stream
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        stream: int = 0 if cupy is None else cupy.cuda.get_current_stream(self.gpu.ordinal).ptr
        if not stream and torch is not None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(self.gpu.ordinal).cuda_stream
        return stream or self.latest_stream

    def enter(self, sequencer: Sequencer) -> None:
        self.stream = self.current_stream()
        for stream in self.others:
            sequencer.order_with(stream)
        sequencer.enter(self.stream)
        _waiting.forget_finished(sequencer)

    def leave(self, sequencer: Sequencer, arrays: object) -> None:
        """A memory pool knows only of an array's use on the current stream, so on any other the queue keeps it."""
        if arrays is not None and (self.named is not None or self.others or sequencer.tail.capture):
            sequencer.keep(arrays)
        sequencer.leave()
        for stream in self.others:
            sequencer.order_with(stream)
