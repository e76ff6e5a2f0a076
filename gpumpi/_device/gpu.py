# cython: language_level=3
"""A GPU that this process uses, and the driver calls that are made for each message."""

from __future__ import annotations

import hashlib
import os
import struct
import threading

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._device import c_driver, c_pieces
from cython.cimports.gpumpi._device.c_driver import Pointer
from cython.cimports.gpumpi._device.c_pieces import Pieces
from cython.cimports.libc.string import memset

from gpumpi._base.containers import Stack
from gpumpi._base.counters import counters
from gpumpi._base.settings import settings
from gpumpi._device import cuda
from gpumpi._device.gate import Gate, gate

# In the order of driver.h's table.
FUNCTIONS = (
    *("cuPointerGetAttributes", "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuEventRecord"),
    *("cuEventQuery", "cuStreamQuery", "cuStreamWriteValue32", "cuMemcpyAsync", "cuMemcpy2DAsync", "cuLaunchKernel"),
    *("cuGraphLaunch", "cuGraphExecKernelNodeSetParams", "cuMemsetD32Async", "cuStreamIsCapturing"),
    *("cuThreadExchangeStreamCaptureMode", "cuIpcOpenMemHandle", "cuCtxSetCurrent", "cuGetErrorName"),
)
# Those that are seldom called, by name.
_seldom: dict[str, int] = {
    name: cuda.function_address(name, 12000)
    for name in (
        *("cuEventCreate", "cuStreamSynchronize", "cuStreamWaitEvent", "cuIpcGetMemHandle", "cuIpcCloseMemHandle"),
        *("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemHostRegister", "cuMemHostUnregister"),
        *("cuMemGetInfo", "cuFlushGPUDirectRDMAWrites", "cuMemGetAddressRange", "cuMemRetainAllocationHandle"),
        *("cuMemRelease", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemAddressReserve"),
        *("cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemAddressFree"),
    )
}
_gate: Gate = gate
# Before cuInit, after the driver's teardown, and in a forked child, no pointer is a device pointer.
NOT_INITIALIZED, DEINITIALIZED = 3, 4
DISABLE_TIMING, PORTABLE, DEVICE_MAP = 2, 1, 2
IPC_HANDLE_SIZE = 64
FILE_DESCRIPTOR, ON_DEVICE, READ_WRITE = 1, 1, 3


def check(code: int, action: str) -> None:
    if code:
        raise cuda.DeviceError(f"{action} failed with {c_driver.error_name(code).decode()}")


@cython.no_gc
@cython.cclass
class PieceList:
    """Ranges of arrays, each paired with flat memory."""

    pieces: Pieces

    def __dealloc__(self) -> None:
        c_pieces.free_pieces(cython.address(self.pieces))

    def first(self) -> int:
        return cython.cast(cython.longlong, self.pieces.items)

    def reserve(self, count: int) -> None:
        if not c_pieces.reserve_pieces(cython.address(self.pieces), count):
            raise MemoryError

    def clear(self) -> None:
        c_pieces.clear_pieces(cython.address(self.pieces))

    def equals(self, other: PieceList) -> bool:
        return c_pieces.same_pieces(cython.address(self.pieces), cython.address(other.pieces))

    def pitched_rows(self) -> int:
        return c_driver.pitched_rows(self.pieces.items) if self.pieces.count == 1 else 0

    def table_bytes(self) -> int:
        return c_driver.table_bytes(cython.address(self.pieces))


def identity_of(uuid: bytes) -> int:
    return int.from_bytes(hashlib.sha256(uuid).digest()[:7]) + 1


class Gpu:
    ordinal: int
    identity: int  # the same in every process, whatever the ordinal there
    hardware: cuda.Hardware
    context: cuda.Context
    handle: int
    contested: bool  # another process takes turns with this one on the GPU's cores
    sharers: int  # the other ranks that use it
    service_stream: int  # for setting up; never behind a user's work
    handoff_stream: int  # made to wait for a user's work, where the user's own stream is not known
    kernels: dict[str, int]
    few_kernel: int  # two of those, which each batch needs
    many_kernel: int
    missing_kernel: str | None
    reaches_registered_memory: bool
    fills_flags: bool  # the driver has refused to write one
    spare_events: Stack

    def __init__(self, ordinal: int) -> None:
        # Only a process that uses a GPU pays for importing what finds NVRTC.
        from gpumpi._device.kernels.registry import SOURCES, load_kernels

        self.ordinal = ordinal
        self.hardware = cuda.describe(ordinal)
        self.identity = identity_of(self.hardware.uuid + (b"%d" % os.getpid() if settings.apart else b""))
        self.context = cuda.Context(ordinal)
        self.handle = self.context.handle
        self.service_stream, self.handoff_stream = self.context.new_stream(), self.context.new_stream()
        self.reaches_registered_memory = self.context.reaches_registered_memory()
        self.spare_events, self.kernels = Stack(), {}
        _gate.pass_through("loading the kernels")
        try:
            self.kernels = load_kernels(self.context, self.hardware.architecture, SOURCES)
            self.few_kernel, self.many_kernel = self.kernels["move_few"], self.kernels["move_many"]
        except cuda.DeviceError as error:
            self.missing_kernel = str(error)
            counters.fall_back("kernel", error)

    def _call(self, name: str, first: int, second: int, third: int, fourth: int = 0) -> None:
        function: int = _seldom[name]
        with cython.nogil:
            code = c_driver.invoke(self.handle, function, first, second, third, fourth)
        check(code, name)

    def _call_through_gate(self, name: str, first: int, second: int, third: int) -> None:
        _gate.pass_through(name)
        self._call(name, first, second, third)

    def allocate(self, size: int) -> int:
        address: int = 0
        self._call_through_gate("cuMemAlloc", address_of(address), size, 0)
        return address

    def free(self, address: int) -> None:
        self._call("cuMemFree", address, 0, 0)

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and all."""
        free: int = 0
        total: int = 0
        self._call("cuMemGetInfo", address_of(free), address_of(total), 0)
        return free, total

    def allocate_flags(self, size: int) -> int:
        address: int = 0
        self._call_through_gate("cuMemHostAlloc", address_of(address), size, DEVICE_MAP)
        memset(cython.cast(cython.p_void, address), 0, size)
        return address

    def register(self, address: int, size: int) -> None:
        if not self.reaches_registered_memory:
            raise cuda.DeviceError("this GPU cannot reach registered memory at its host address")
        self._call_through_gate("cuMemHostRegister", address, size, PORTABLE | DEVICE_MAP)

    def unregister(self, address: int) -> None:
        self._call("cuMemHostUnregister", address, 0, 0)

    def export(self, address: int) -> bytes:
        handle = bytearray(IPC_HANDLE_SIZE)
        self._call("cuIpcGetMemHandle", cython.cast(cython.longlong, cython.cast(cython.p_char, handle)), address, 0)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        address: int = 0
        text = cython.cast(cython.p_char, handle)
        _gate.pass_through("cuIpcOpenMemHandle")
        with cython.nogil:
            code = c_driver.open_handle(self.handle, address_of(address), text)
        check(code, "cuIpcOpenMemHandle")
        return address

    def close(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address, 0, 0)

    def range_at(self, address: int) -> tuple[int, int]:
        """The start and size of an allocation, or in virtual memory of a granule."""
        start: int = 0
        size: int = 0
        self._call("cuMemGetAddressRange", address_of(start), address_of(size), address)
        return start, size

    def _release(self, granule: int) -> None:
        """Its failure would hide that of the call before, or a descriptor that has to be closed."""
        c_driver.invoke(self.handle, _seldom["cuMemRelease"], granule, 0, 0, 0)

    def export_granule(self, address: int) -> int:
        granule: int = 0
        descriptor = cython.declare(cython.int, -1)
        self._call("cuMemRetainAllocationHandle", address_of(granule), address, 0)
        try:
            self._call_through_gate("cuMemExportToShareableHandle", address_of(descriptor), granule, FILE_DESCRIPTOR)
        finally:
            self._release(granule)
        return descriptor

    def reserve(self, size: int) -> int:
        address: int = 0
        self._call("cuMemAddressReserve", address_of(address), size, 0)
        return address

    def map_granule(self, descriptor: int, address: int, size: int) -> None:
        granule: int = 0
        self._call("cuMemImportFromShareableHandle", address_of(granule), descriptor, FILE_DESCRIPTOR)
        try:
            self._call("cuMemMap", address, size, 0, granule)
        finally:
            self._release(granule)

    def allow_access(self, address: int, size: int) -> None:
        access: bytes = struct.pack("3i", ON_DEVICE, self.ordinal, READ_WRITE)
        self._call("cuMemSetAccess", address, size, cython.cast(cython.longlong, cython.cast(cython.p_char, access)), 1)

    def unreserve(self, address: int, size: int, mapped: int) -> None:
        if mapped:
            self._call("cuMemUnmap", address, mapped, 0)
        self._call("cuMemAddressFree", address, size, 0)

    def flush_remote_writes(self) -> None:
        """Those of a network card, for this GPU's own kernels."""
        self._call("cuFlushGPUDirectRDMAWrites", 0, 100, 0)

    def adopt_thread(self) -> None:
        """A CUDA-aware MPI expects a context on whichever thread makes its progress."""
        check(c_driver.adopt_thread(self.handle), "cuCtxSetCurrent")

    def is_capturing(self, stream: int) -> bool:
        return c_driver.is_capturing(self.handle, stream)

    def refuse_capture(self, stream: int) -> None:
        """Comes before any other use of a user's stream, which would spoil the capture."""
        if self.is_capturing(stream):
            raise RuntimeError(
                "the array's stream is capturing a CUDA graph, and a graph cannot replay a call that the host takes "
                "part in: make this call outside the capture. Only the calls of gpumpi.on_stream can be captured"
            )

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream, 0, 0)

    def record(self, stream: int) -> int:
        """An event after all that is queued on the stream. Give it back to `spare_events`."""
        event: int = 0
        if self.spare_events.count:
            event = self.spare_events.pop()
        else:
            self._call("cuEventCreate", address_of(event), DISABLE_TIMING, 0)
        if _gate.has_queues and not _gate.may_lock:  # nobody has just asked, so it may block until a thread aborts one
            with cython.nogil:
                code = c_driver.record_event(self.handle, event, stream)
        else:
            code = c_driver.record_event(self.handle, event, stream)
        check(code, "recording an event on the array's stream")
        return event

    def has_fired(self, event: int) -> bool:
        return self._is_ready(c_driver.query_event(self.handle, event))

    def is_idle(self, stream: int) -> bool:
        return self._is_ready(c_driver.query_stream(self.handle, stream))

    def _is_ready(self, code: int) -> bool:
        if code == c_driver.NOT_READY:
            return False
        check(code, "work on the GPU")
        return True

    def join(self, streams: set[int]) -> int:
        """One stream that is behind all that is queued on these."""
        for stream in streams:
            self.refuse_capture(stream)
        for stream in streams - {self.handoff_stream}:
            event = self.record(stream)
            self._call("cuStreamWaitEvent", self.handoff_stream, event, 0)
            self.spare_events.push(event)
        return self.handoff_stream

    def new_graph(self, name: str) -> tuple[int, int]:
        """A graph and its node, for `record_pieces` or `record_kernel`."""
        return self.context.new_graph(self.kernels[name], 1, 1, bytes(c_driver.LARGEST_ARGUMENT))

    def record_pieces(self, batch: PieceList, graph: int, node: int, flag: int, counter: int) -> None:
        pieces = cython.address(batch.pieces)
        code = c_driver.record_pieces(self.handle, graph, node, self.many_kernel, pieces, flag, counter)
        check(code, "cuGraphExecKernelNodeSetParams")

    def record_kernel(self, name: str, blocks: int, threads: int, argument: bytes, graph: int, node: int) -> None:
        fields = cython.cast(cython.p_char, argument)
        code = c_driver.record_kernel(self.handle, graph, node, self.kernels[name], blocks, threads, fields)
        check(code, "cuGraphExecKernelNodeSetParams")

    def launch_graph(self, graph: int, stream: int) -> None:
        check(c_driver.launch_graph(self.handle, graph, stream), "cuGraphLaunch")

    def write_flag(self, stream: int, flag: int) -> None:
        """Sets a pinned word behind the stream's work. Some virtual GPUs have no stream memory operations."""
        if not self.fills_flags and c_driver.write_flag(self.handle, stream, flag):
            self.fills_flags = True
            counters.fall_back("completion flags", "cuStreamWriteValue32 was refused, so a memset writes them")
        if self.fills_flags:
            check(c_driver.fill_flag(self.handle, stream, flag), "cuMemsetD32Async")

    def is_set(self, flag: int) -> bool:
        return c_driver.read_flag(flag) != 0

    def clear_flag(self, flag: int) -> None:
        c_driver.clear_flag(flag)

    def copy_and_wait(self, to: int, source: int, length: int) -> None:
        """Either end may be pageable."""
        with cython.nogil:
            code = c_driver.copy_flat(self.handle, to, source, length, self.service_stream)
        check(code, "cuMemcpyAsync")
        self.synchronize(self.service_stream)

    def copy(self, batch: PieceList, stream: int, two_rows_below: int) -> None:
        check(c_driver.copy_pieces(self.handle, cython.address(batch.pieces), stream, two_rows_below), "a copy")

    def copy_pitched(self, batch: PieceList, stream: int) -> None:
        check(c_driver.copy_pitched(self.handle, batch.pieces.items, stream), "cuMemcpy2DAsync")

    def launch(self, batch: PieceList, stream: int, table: int, flag: int, counter: int) -> int:
        """Returns the number of launches: one, unless a long batch has no table."""
        if self.missing_kernel is not None:
            raise cuda.DeviceError(f"strided device data needs gpumpi's kernel, but {self.missing_kernel}")
        pieces = cython.address(batch.pieces)
        code = c_driver.launch_pieces(
            self.handle, self.few_kernel, self.many_kernel, pieces, table, flag, counter, stream
        )
        check(code, "cuLaunchKernel")
        return -(-batch.pieces.count // c_driver.rows_per_launch(pieces, table))

    def launch_kernel(self, name: str, blocks: int, threads: int, argument: bytes, stream: int) -> None:
        fields = cython.cast(cython.p_char, argument)
        code = c_driver.launch_kernel(self.handle, self.kernels[name], blocks, threads, fields, stream)
        check(code, "cuLaunchKernel")


@cython.no_gc
@cython.cclass
class Place:
    """Where an address lies, according to the driver."""

    gpu: Gpu | None  # None for host memory
    managed: bool
    pinned: bool
    lacks_context: bool  # as the memory of stream-ordered pools does, and virtual memory
    allocation_id: int  # never reused, though the address may be
    allocation_base: int
    allocation_size: int


class Gpus:
    """The GPUs in use, each opened when an array on it is first seen."""

    by_ordinal: dict[int, Gpu]
    latest: Gpu | None
    opening: threading.Lock

    def __init__(self) -> None:
        self.by_ordinal = {}
        self.opening = threading.Lock()
        for index, name in enumerate(FUNCTIONS):
            c_driver.bind(index, cuda.function_address(name, 12000))
        c_driver.bind(len(FUNCTIONS), cuda.function_address("cuMemcpyBatchAsync", 13000))

    def get(self, ordinal: int) -> Gpu:
        if self.latest is None or self.latest.ordinal != ordinal:
            with self.opening:
                if ordinal not in self.by_ordinal:
                    self.by_ordinal[ordinal] = Gpu(ordinal)
                self.latest = self.by_ordinal[ordinal]
        return self.latest

    def relax_thread(self) -> int:
        """So that a CUDA-aware library's own calls spoil no capture. Returns the mode for `restore_thread`."""
        return c_driver.relax()

    def restore_thread(self, mode: int) -> None:
        c_driver.restore(mode, 0)

    def await_stream(self, ordinal: int, stream: int) -> None:
        gpu: Gpu = self.get(ordinal)
        gpu.refuse_capture(stream)
        gpu.synchronize(stream)

    def locate(self, address: int, place: Place) -> None:
        pointer = cython.declare(Pointer)
        code = c_driver.describe_pointer(address, cython.address(pointer))
        if code and code not in (NOT_INITIALIZED, DEINITIALIZED):
            check(code, "cuPointerGetAttributes")
        place.managed = pointer.managed != 0
        on_device = place.managed or pointer.memory_type == c_driver.MEMORY_DEVICE
        place.gpu = self.get(pointer.ordinal) if on_device else None
        place.lacks_context = not pointer.context
        if place.gpu is not None and pointer.context and pointer.context != place.gpu.handle:
            raise BufferError(
                "the array belongs to a CUDA context that is not its GPU's primary one, whose streams gpumpi cannot "
                "wait for: with PyCUDA, import pycuda.autoprimaryctx in place of pycuda.autoinit"
            )
        place.pinned = not on_device and pointer.memory_type == c_driver.MEMORY_HOST
        place.allocation_id, place.allocation_base, place.allocation_size = pointer.identity, pointer.base, pointer.size


gpus = Gpus()
