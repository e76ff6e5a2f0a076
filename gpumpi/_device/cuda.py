"""The CUDA driver calls that set a GPU up, through NVIDIA's bindings.

This is interpreted code, in which a signal handler may run at any line. So no round of progress calls it.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver

Attribute = driver.CUdevice_attribute
RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
SECONDS_FOR_AN_IDLE_STREAM = 0.005


class DeviceError(RuntimeError):
    """A CUDA call failed."""


def call(name: str, *arguments: object) -> Any:
    code, *results = getattr(driver, name)(*arguments)
    if code:
        raise DeviceError(f"{name} failed with {code.name}")
    return results[0] if len(results) == 1 else results


@cache
def missing_driver() -> str | None:
    """Why CUDA cannot be used in this process, if it cannot. Asking does not initialise it."""
    try:
        version = call("cuDriverGetVersion")
    except (RuntimeError, OSError):
        return "no CUDA driver was found"
    return None if version >= 12000 else f"the driver is for CUDA {version // 1000}, and gpumpi needs 12 or later"


def query_cuda_support() -> bool:
    """Whether MPI's calls take CUDA memory in this process, which they do wherever it has a driver."""
    return missing_driver() is None


def function_address(name: str, version: int) -> int:
    """The entry point with the signature that it had in that version of CUDA, or 0."""
    if missing_driver() or call("cuDriverGetVersion") < version:
        return 0
    legacy_stream = int(driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    return int(call("cuGetProcAddress", name.encode(), version, legacy_stream)[0] or 0)


@dataclass(frozen=True)
class Hardware:
    name: str
    uuid: bytes
    architecture: int
    under_mps: bool
    multiprocessors: int


def device_count() -> int:
    """Initialises the driver, but creates no context."""
    if missing_driver() or driver.cuInit(0)[0]:
        return 0
    return call("cuDeviceGetCount")


def uuid_of(ordinal: int) -> bytes:
    """The function's first version, which the bindings for CUDA 12 call, gives all MIG slices of a GPU one UUID."""
    uuid, signature = ctypes.create_string_buffer(16), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    if code := signature(function_address("cuDeviceGetUuid", 12000))(uuid, ordinal):
        raise DeviceError(f"cuDeviceGetUuid failed with {driver.CUresult(code).name}")
    return uuid.raw


def describe(ordinal: int) -> Hardware:
    major = call("cuDeviceGetAttribute", Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
    minor = call("cuDeviceGetAttribute", Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
    # Drivers before 12.3 cannot tell.
    unknown, under_mps = driver.cuDeviceGetAttribute(Attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, ordinal)
    name = call("cuDeviceGetName", 128, ordinal).partition(b"\0")[0].decode()
    multiprocessors = call("cuDeviceGetAttribute", Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal)
    return Hardware(name, uuid_of(ordinal), 10 * major + minor, not unknown and bool(under_mps), multiprocessors)


def active_ordinals() -> list[int]:
    """The GPUs that this process has in use."""
    code, count = (1, 0) if missing_driver() else driver.cuDeviceGetCount()
    return [each for each in range(0 if code else count) if call("cuDevicePrimaryCtxGetState", each)[1]]


def current_ordinal() -> int | None:
    """The GPU of the calling thread's context, or else the first one that this process has in use."""
    if missing_driver():
        return None
    code, device = driver.cuCtxGetDevice()
    return next(iter(active_ordinals()), None) if code else int(device)


class Context:
    """A GPU's primary context: the one that CuPy, PyTorch, Numba and JAX use."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = int(call("cuDevicePrimaryCtxRetain", ordinal))

    @contextmanager
    def current(self) -> Iterator[None]:
        """In the relaxed mode, where a call leaves alone the graphs that the program is capturing."""
        call("cuCtxPushCurrent", self.handle)
        refused, mode = driver.cuThreadExchangeStreamCaptureMode(RELAXED)
        try:
            yield
        finally:
            if not refused:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def call(self, name: str, *arguments: object) -> Any:
        with self.current():
            return call(name, *arguments)

    def default_stream_is_busy(self) -> bool:
        """Seen from a stream that waits for it. Asking it directly would spoil a capture that began just then."""
        with self.current(), ExitStack() as stack:
            stack.callback(driver.cuStreamDestroy, stream := call("cuStreamCreate", 0))
            stack.callback(driver.cuEventDestroy, event := call("cuEventCreate", 0))
            call("cuEventRecord", event, stream)
            deadline = time.monotonic() + SECONDS_FOR_AN_IDLE_STREAM
            while driver.cuEventQuery(event)[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
                if time.monotonic() > deadline:
                    return True
                time.sleep(SECONDS_FOR_AN_IDLE_STREAM / 50)
            return False

    def new_stream(self) -> int:
        # The highest priority lets a copy in between the blocks of a user's long kernel.
        _, highest = self.call("cuCtxGetStreamPriorityRange")
        return int(self.call("cuStreamCreateWithPriority", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), highest))

    def reaches_registered_memory(self) -> bool:
        """At the address that it has on the host."""
        same_address = Attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        return bool(call("cuDeviceGetAttribute", same_address, self.ordinal))

    def load(self, image: bytes, *names: str) -> list[int]:
        module = self.call("cuModuleLoadData", image)
        return [int(self.call("cuModuleGetFunction", module, name.encode())) for name in names]

    def new_graph(self, kernel: int, blocks: int, threads: int, argument: bytes) -> tuple[int, int]:
        """An executable graph of one kernel with one argument, and that kernel's node."""
        arguments = ctypes.pointer(ctypes.create_string_buffer(argument))
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = kernel, ctypes.addressof(arguments)
        parameters.gridDimX, parameters.blockDimX = blocks, threads
        parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
        with self.current():
            graph = call("cuGraphCreate", 0)  # never destroyed: the node is part of it
            node = call("cuGraphAddKernelNode", graph, None, 0, parameters)
            return int(call("cuGraphInstantiate", graph, 0)), int(node)
