"""Arrays in each kind of memory, differences of `stats()`, and a gate that holds a stream back.

Device arrays are only ever set and fetched whole, so that on a real GPU CuPy has no kernels to compile.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import operator
import struct
import time
import weakref

import cupy
import cupyx
import numpy as np

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import settings
from gpumpi._core.job import job
from gpumpi._device.gate import Holder, gate
from gpumpi._library.awareness import cuda_support

EMULATED = importlib.util.find_spec("emulated_driver") is not None
HAS_PERSISTENT_COLLECTIVES = MPI.Get_version() >= (4, 0) or MPI.get_vendor() >= ("Open MPI", (5,))
TOKEN = 224
SMALL = 4096
CHUNK = 16384
LARGE = 5 * CHUNK + 24
BLANK = 0xEE
HOST_KINDS = ["host", "pinned"]
DEVICE_KINDS = ["device", "async", "managed", "virtual"]
GRANULE = 2 << 20
GATE_SECONDS = 5


def choose_gpu():
    cupy.cuda.Device(MPI.COMM_WORLD.rank % cupy.cuda.runtime.getDeviceCount()).use()


@functools.cache
def usable(protocol):
    if job.spans_nodes and protocol in ("shared", "p2p"):
        return False
    return protocol in settings.protocols and (protocol != "aware" or cuda_support().aware)


@functools.cache
def side_stream(name="side"):
    """Streams are few and shared: CUDA has eight hardware queues, and a gate would block a stream that shared one."""
    return cupy.cuda.Stream(non_blocking=True)


def pattern(size, seed=0, dtype=np.uint8):
    """Seeded random bytes, as `size` elements (or that shape) of `dtype`."""
    nbytes = int(np.prod(size)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), dtype).reshape(size).copy()


spare_segments = collections.defaultdict(list)


def driver(name, *arguments):
    if EMULATED:  # so that the call is neither counted nor made to fail
        import emulated_driver

        return emulated_driver.call(name, *arguments)
    words = [ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments]
    assert not getattr(ctypes.CDLL("libcuda.so.1"), name)(*words), name


class Segment:
    """Virtual memory, as in PyTorch's expandable segments: a reserved range, with a granule at each place."""

    def __init__(self, granules, exportable=True):
        cupy.cuda.get_current_stream().synchronize()  # which makes the context current
        self.device, self.granules, start = cupy.cuda.Device().id, granules, ctypes.c_uint64()
        driver("cuMemAddressReserve", ctypes.byref(start), granules * GRANULE, 0, 0, 0)
        self.start = start.value
        for index in range(granules):
            self.map(index, exportable)

    def map(self, index, exportable=True):
        handle, address = ctypes.c_uint64(), self.start + index * GRANULE
        driver("cuMemCreate", ctypes.byref(handle), GRANULE, struct.pack("4i16x", 1, exportable, 1, self.device), 0)
        driver("cuMemMap", address, GRANULE, 0, handle, 0)
        driver("cuMemSetAccess", address, GRANULE, struct.pack("3i", 1, self.device, 3), 1)
        driver("cuMemRelease", handle)

    def unmap(self, index):
        driver("cuMemUnmap", self.start + index * GRANULE, GRANULE)

    def free(self):
        cupy.cuda.Device().synchronize()
        for index in range(self.granules):
            self.unmap(index)
        driver("cuMemAddressFree", self.start, self.granules * GRANULE)

    def pointer(self, offset, size, owner=None):
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(self.start + offset, size, owner, self.device), 0)

    def array(self, offset, values):
        array = cupy.ndarray(values.shape, values.dtype, self.pointer(offset, values.nbytes))
        array.set(values)
        cupy.cuda.get_current_stream().synchronize()
        return array


def allocate_virtual(size):
    """Across the end of a granule, if it is large enough. Segments are used again, and never freed."""
    offset, lease = GRANULE - min(size // 2, GRANULE) // 256 * 256, set()
    granules = -(-(offset + size) // GRANULE)
    segments = spare_segments[cupy.cuda.Device().id, granules]
    segment = segments.pop() if segments else Segment(granules)
    weakref.finalize(lease, segments.append, segment)
    return segment.pointer(offset, size, lease)


ALLOCATORS = {"device": cupy.cuda.alloc, "async": cupy.cuda.malloc_async, "managed": cupy.cuda.malloc_managed}
ALLOCATORS["virtual"] = allocate_virtual


def place(kind, values):
    """A C-ordered copy of a NumPy array in that kind of memory, complete on return."""
    values = np.array(values, order="C")
    if kind == "host":
        return values
    if kind == "pinned":
        array = cupyx.empty_pinned(values.shape, values.dtype)
        array[...] = values
        return array
    array = cupy.ndarray(values.shape, values.dtype, ALLOCATORS[kind](max(values.nbytes, 1)))
    if values.size:
        array.set(values)
    cupy.cuda.get_current_stream().synchronize()
    return array


def device(values):
    return place("device", values)


def blank(size, kind="device", dtype=np.uint8):
    """`size` elements (or that shape) whose every byte is BLANK."""
    nbytes = int(np.prod(size)) * np.dtype(dtype).itemsize
    return place(kind, np.full(nbytes, BLANK, np.uint8).view(dtype).reshape(size))


def unpooled(size):
    """An array whose memory goes back to the driver when it is dropped."""
    return cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0))


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class InterfaceOnly:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class MappedArray(np.ndarray):
    """A host array that also names the stream which was current when it was made, as Numba's mapped arrays do."""

    def __array_finalize__(self, original):
        self.stream = cupy.cuda.get_current_stream().ptr

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__ | {"stream": self.stream}


def in_system_memory(array):
    """A CuPy array over a NumPy array's memory, as CuPy makes them on Grace Hopper."""
    memory = cupy.cuda.UnownedMemory(array.ctypes.data, array.nbytes, array, cupy.cuda.Device().id)
    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)


def fetch(array):
    """Reads on a stream that waits for no other, since a completed receive must be visible to all."""
    if isinstance(array, np.ndarray):
        return array
    with side_stream("reader"):
        return array.get()


def assert_holds(array, expected):
    """Equal byte for byte, which also serves for NaNs."""
    got, wanted = (np.frombuffer(fetch(each).tobytes(), np.uint8) for each in (array, expected))
    assert got.size == wanted.size
    wrong = np.flatnonzero(got != wanted)
    if wrong.size:
        at = wrong[0]
        raise AssertionError(
            f"{wrong.size} of {got.size} bytes differ, from {at} to {wrong[-1]}: "
            f"{got[at : at + 8]} should be {wanted[at : at + 8]}"
        )


def padded(values, size, offset=0):
    """What a blank buffer of `size` bytes holds once `values` has arrived at `offset`."""
    expected = np.full(size, BLANK, np.uint8)
    expected[offset : offset + values.nbytes] = values.reshape(-1).view(np.uint8)
    return expected


def until(condition, seconds=10):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        # `sched_yield` would take the GIL back before the progress thread has woken, again and again.
        time.sleep(1e-5)
    return value


def assert_stays_false(condition, seconds=0.02):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert not condition()
        time.sleep(0.001)


class Counts:
    """What `stats()` has counted since this was made: `counts["sent", "p2p", "bytes"]`."""

    def __init__(self):
        self.before = gpumpi.stats()

    def __getitem__(self, path):
        now, before = (functools.reduce(operator.getitem, path, stats) for stats in (gpumpi.stats(), self.before))
        return now - before

    def messages(self, direction):
        """Messages "sent" or "received", by each protocol that had any."""
        return {name: count for name in self.before[direction] if (count := self[direction, name, "messages"])}

    def total(self, direction):
        return sum(self.messages(direction).values())


@contextlib.contextmanager
def carried(protocol, *, sent=0, received=0, size=LARGE):
    """Asserts that the block's device messages, of `size` bytes each, all went by this protocol."""
    counts = Counts()
    yield counts
    name = protocol if size > SMALL else "eager"
    for direction, count in [("sent", sent), ("received", received)]:
        assert counts.messages(direction) == ({name: count} if count else {}), gpumpi.stats()["fallbacks"]
        assert counts[direction, name, "bytes"] == count * size


def one_way(comm, protocol, size=LARGE, messages=1):
    """`carried`, for messages from rank 0 to rank 1."""
    return carried(protocol, size=size, **{"received" if comm.rank else "sent": messages})


def transfer(comm, source, target):
    """Rank 0 sends `source`, and rank 1 receives into `target`. Returns the bytes received, or None."""
    if comm.rank == 0:
        return comm.Send(source, 1, 7)
    status = MPI.Status()
    comm.Recv(target, 0, 7, status)
    assert (status.source, status.tag) == (0, 7)
    return status.Get_elements(MPI.BYTE)


def warm_up(comm):
    """Do all that a first use may wait on the device for: load kernels, grow pools, map the peer's memory."""
    for size in (64, LARGE):
        source, target = device(pattern(2 * size)), blank(2 * size)
        target[...] = source
        for part in (np.s_[:size], np.s_[:size], np.s_[::2]):
            comm.Sendrecv(source[part], 1 - comm.rank, 999, target[part], 1 - comm.rank, 999)
        fetch(target)
    with Gate(side_stream()):
        pass
    cupy.cuda.Device().synchronize()
    comm.Barrier()


_GATE_SOURCE = r"""
extern "C" __global__ void gate(volatile unsigned *words, unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (!words[0] && now - start < nanoseconds);
    words[1] = !words[0];
}
"""


@functools.cache
def _gate_kernel():
    return cupy.RawKernel(_GATE_SOURCE, "gate")


class PuttingOff(Holder):
    def gives_way(self, urgent):
        return urgent


class Gate:
    """Holds back later work on a stream (the current one by default) until `open()` or the end of the block.

    After GATE_SECONDS it gives way, so that it cannot hang a GPU, and the test fails.
    """

    def __init__(self, stream=None, holds_back_frees=True):
        self.stream = stream or cupy.cuda.get_current_stream()
        # Giving memory back would wait for the gate, and hold up the CUDA calls that come before it opens.
        self.holder = PuttingOff() if holds_back_frees else Holder()
        self.words = cupyx.zeros_pinned(2, np.uint32)

    def __enter__(self):
        gate.holders.append(self.holder)
        until(lambda: not gate.waiters)
        address = self.words.ctypes.data
        if EMULATED:
            import emulated_driver

            emulated_driver.close_gate(address, GATE_SECONDS, self.stream.ptr)
        else:
            with self.stream:
                _gate_kernel()((1,), (1,), (np.uint64(address), np.uint64(GATE_SECONDS * 10**9)))
        return self

    def open(self):
        self.words[0] = 1

    def __exit__(self, *exception):
        self.open()
        self.stream.synchronize()
        gate.holders.remove(self.holder)
        assert not self.words[1], "something waited for the gated stream, until the gate gave way"
