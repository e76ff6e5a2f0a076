"""Devices, streams, events and memory, as in ``cupy.cuda``."""

import collections
import contextlib
import ctypes
import functools
import threading
import types

from emulated_driver import NOT_READY, DriverError, call, fetch, memory_info, status_of


class _ThreadState(threading.local):
    def __init__(self):
        self.streams = {}
        self.allocator = None


_thread = _ThreadState()


@functools.cache
def _primary_context(device):
    call("cuInit", 0)
    return fetch("cuDevicePrimaryCtxRetain", device)


def _current_device():
    device = ctypes.c_int(0)
    status_of("cuCtxGetDevice", ctypes.byref(device))
    return device.value


def activate():
    """Like CUDA's runtime, bind a context to this thread at the first call that needs one."""
    device = _current_device()
    call("cuCtxSetCurrent", _primary_context(device))
    return device


def _device_count():
    call("cuInit", 0)
    return fetch("cuDeviceGetCount")


def _memory_info():
    activate()
    return memory_info()


def _is_done(query, handle):
    activate()
    return status_of(query, handle) != NOT_READY


class Device:
    def __init__(self, device=None):
        self.id = _current_device() if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        self._outer.append(Device())
        return self.use()

    def __exit__(self, *exception):
        self._outer.pop().use()

    def use(self):
        call("cuCtxSetCurrent", _primary_context(self.id))
        return self

    def synchronize(self):
        with self:
            call("cuCtxSynchronize")

    @property
    def mem_info(self):
        return _memory_info()


class Event:
    def __init__(self, block=False, disable_timing=False):
        activate()
        self.ptr = fetch("cuEventCreate", 0)

    def __del__(self, status_of=status_of):
        status_of("cuEventDestroy", self.ptr)

    def record(self, stream=None):
        call("cuEventRecord", self.ptr, (stream or get_current_stream()).ptr)

    def synchronize(self):
        call("cuEventSynchronize", self.ptr)

    @property
    def done(self):
        return _is_done("cuEventQuery", self.ptr)


class Graph:
    def __init__(self, graph):
        self.graph, self.graphExec = graph, fetch("cuGraphInstantiateWithFlags", graph, 0)

    def __del__(self, status_of=status_of):
        status_of("cuGraphDestroy", self.graph)
        status_of("cuGraphExecDestroy", self.graphExec)

    def launch(self, stream=None):
        activate()
        call("cuGraphLaunch", self.graphExec, (stream or get_current_stream()).ptr)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self._outer = []
        self.device_id = -1 if null or ptds else activate()
        self.ptr = 0 if null else 2 if ptds else fetch("cuStreamCreate", int(non_blocking))

    def __del__(self, status_of=status_of):
        if self.ptr > 2:
            status_of("cuStreamDestroy", self.ptr)

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        self._outer.append(get_current_stream())
        return self.use()

    def __exit__(self, *exception):
        self._outer.pop().use()

    def use(self):
        _thread.streams[_current_device()] = self
        return self

    def synchronize(self):
        activate()
        call("cuStreamSynchronize", self.ptr)

    def begin_capture(self, mode=None):
        call("cuStreamBeginCapture", self.ptr, 0)

    def end_capture(self):
        graph = ctypes.c_int64()
        call("cuStreamEndCapture", self.ptr, ctypes.byref(graph))
        return Graph(graph.value)

    def is_capturing(self):
        status = ctypes.c_int()
        call("cuStreamIsCapturing", self.ptr, ctypes.byref(status))
        return bool(status.value)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.ptr, event.ptr, 0)

    @property
    def done(self):
        return _is_done("cuStreamQuery", self.ptr)


Stream.null = Stream(null=True)
Stream.ptds = Stream(ptds=True)


def get_current_stream(device_id=-1):
    return _thread.streams.get(_current_device() if device_id == -1 else device_id, Stream.null)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = _current_device() if device_id == -1 else device_id


class _OwnedMemory:
    def __init__(self, size, allocate, release):
        self.ptr, self.size, self._release = 0, size, release
        self.device_id = activate()
        if size:
            self.ptr = allocate()

    def __del__(self):
        if self.ptr:
            self._release(self.ptr)


class Memory(_OwnedMemory):
    def __init__(self, size):
        super().__init__(size, lambda: fetch("cuMemAlloc", size), functools.partial(status_of, "cuMemFree"))


class PooledMemory(_OwnedMemory):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @property
    def device(self):
        return Device(self.device_id)


def malloc_managed(size):
    release = functools.partial(status_of, "cuMemFree")
    return MemoryPointer(_OwnedMemory(size, lambda: fetch("cuMemAllocManaged", size, 1), release), 0)


def malloc_async(size):
    stream = get_current_stream()

    def release(ptr, status_of=status_of):
        status_of("cuMemFreeAsync", ptr, stream.ptr)

    return MemoryPointer(_OwnedMemory(size, lambda: fetch("cuMemAllocAsync", size, stream.ptr), release), 0)


class MemoryPool:
    """Keeps freed blocks for the stream that allocated them, so that dropping an array never waits for the device."""

    def __init__(self, allocator=None):
        self._allocator = allocator or (lambda size: MemoryPointer(Memory(size), 0))
        self._free = collections.defaultdict(list)

    def malloc(self, size):
        if not size:
            return MemoryPointer(Memory(0), 0)
        rounded = -(-size // 512) * 512
        free = self._free[activate(), get_current_stream(), rounded]
        try:
            block = free.pop()
        except IndexError:
            block = self._allocator(rounded)
        return MemoryPointer(PooledMemory(rounded, lambda: block.ptr, lambda ptr: free.append(block)), 0)

    def free_all_blocks(self):
        for free in list(self._free.values()):
            free.clear()


default_pool = MemoryPool()
_process = types.SimpleNamespace(allocator=default_pool.malloc)


def alloc(size):
    return (_thread.allocator or _process.allocator)(size)


def set_allocator(allocator=None):
    _process.allocator = allocator or (lambda size: MemoryPointer(Memory(size), 0))


@contextlib.contextmanager
def using_allocator(allocator=None):
    outer, _thread.allocator = _thread.allocator, allocator or (lambda size: MemoryPointer(Memory(size), 0))
    try:
        yield
    finally:
        _thread.allocator = outer


_free_pinned = collections.defaultdict(list)


def alloc_pinned_memory(size):
    """A buffer of pinned memory, from a pool as in CuPy."""
    size = max(size, 1)
    free = _free_pinned[size]
    memory = _OwnedMemory(size, lambda: free.pop() if free else fetch("cuMemHostAlloc", size, 0), free.append)
    buffer = (ctypes.c_char * size).from_address(memory.ptr)
    buffer.mem, buffer.ptr = memory, memory.ptr
    return buffer


def is_available():
    return status_of("cuInit", 0) == 0


runtime = types.SimpleNamespace(
    is_hip=False,
    streamCaptureModeGlobal=0,
    CUDARuntimeError=DriverError,
    deviceSynchronize=lambda: Device().synchronize(),
    getDevice=_current_device,
    getDeviceCount=_device_count,
    getDeviceProperties=lambda device: {"name": b"Emulated GPU"},
    memGetInfo=_memory_info,
    setDevice=lambda device: Device(device).use(),
)
