"""The kinds of memory that a rank's buffers can be in."""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import gpumpi
from gpumpi.tools.bench.errors import BenchError, together

Array = Any  # NumPy's or CuPy's


class Memory:
    """Pageable host memory, and the interface of the other kinds."""

    name = "host"
    on_device = False
    cupy: Any = None

    def allocate(self, nbytes: int, offset: int = 0) -> Array:
        """`nbytes` bytes that start `offset` bytes into an allocation of their own."""
        array = self._empty(max(1, offset + nbytes))
        array.fill(1)  # Pages that were never written are quicker to read than real data.
        return array[offset : offset + nbytes]

    def write(self, array: Array, values: NDArray[Any]) -> None:
        array[...] = values

    def read(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        """Wait for the work that this rank has queued on its arrays."""

    def use_own_stream(self) -> None:
        """The default stream cannot be captured."""

    def _empty(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)


class PinnedMemory(Memory):
    name = "pinned"

    def __init__(self, local_rank: int) -> None:
        self.cupy = _use_gpu(local_rank, self.name)

    def _empty(self, nbytes: int) -> Array:
        return gpumpi.empty_pinned(nbytes, np.uint8)


class DeviceMemory(Memory):
    name = "device"
    on_device = True

    def __init__(self, local_rank: int) -> None:
        self.cupy = _use_gpu(local_rank, self.name)
        self._stream = self.cupy.cuda.get_current_stream()

    def use_own_stream(self) -> None:
        self._stream = self.cupy.cuda.Stream(non_blocking=True).use()

    def write(self, array: Array, values: NDArray[Any]) -> None:
        # By way of the device, so that managed pages stay there.
        array[...] = self.cupy.asarray(values)

    def read(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.copy().get())

    def synchronize(self) -> None:
        self._stream.synchronize()

    def _empty(self, nbytes: int) -> Array:
        return self.cupy.empty(nbytes, np.uint8)


class ManagedMemory(DeviceMemory):
    name = "managed"

    def _empty(self, nbytes: int) -> Array:
        return self.cupy.ndarray((nbytes,), np.uint8, self.cupy.cuda.malloc_managed(nbytes))


KINDS: dict[str, type[Memory]] = {"H": Memory, "D": DeviceMemory, "M": ManagedMemory, "P": PinnedMemory}


def open_memory(letter: str) -> Memory:
    """Collective: the memory named by a key of KINDS, on the GPU that this rank's place on its node selects."""
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    local_rank = node.Get_rank()
    node.Free()
    kind = KINDS[letter]
    with together():
        return kind(local_rank) if issubclass(kind, DeviceMemory | PinnedMemory) else kind()


def _use_gpu(local_rank: int, purpose: str) -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BenchError(
            f"{purpose} buffers need a GPU and CuPy: install gpumpi[cuda12] or gpumpi[cuda13], or use H H ({error})"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
        if count == 0:
            raise RuntimeError("CUDA sees no device")
        cupy.cuda.Device(local_rank % count).use()
    except RuntimeError as error:
        raise BenchError(f"{purpose} buffers need a GPU, and none is usable; H H needs none ({error})") from error
    return cupy
