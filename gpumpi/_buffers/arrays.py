# cython: language_level=3
"""How each kind of array tells its memory, its element type and its library's current stream."""

import sys
import threading
from typing import Any

import cython
import numpy as np
from cython.cimports.gpumpi._buffers import c_views
from mpi4py import MPI

from gpumpi._buffers import interchange
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.cache_table import CacheEntry, CacheTable
from gpumpi._buffers.float16 import TYPECODES
from gpumpi._buffers.order import ambiguous_order, warn_of_order
from gpumpi._buffers.readiness import synchronized_threads
from gpumpi._device import cuda
from gpumpi._device.gpu import Gpus, gpus

_gpus: Gpus = gpus
_ndarray: Any = np.ndarray
_typecodes: dict[object, str] = {}  # by dtype


def _typecode(dtype: Any) -> str:
    """Of NumPy's or PyTorch's. Elements that gpumpi can only move are void."""
    if dtype not in _typecodes:
        name: str = str(dtype).removeprefix("torch.")
        known: Any = dtype if isinstance(dtype, np.dtype) else np.dtype(name) if name in np.sctypeDict else None
        is_numpys: bool = known is not None and known.type.__module__ == "numpy"
        _typecodes[dtype] = known.str[1:] if is_numpys else TYPECODES.get(name, f"V{dtype.itemsize}")
    return _typecodes[dtype]


def _is_of_ml_dtypes(array: Any) -> bool:
    """The buffer protocol has no format for those."""
    return isinstance(array, _ndarray) and c_views.has_added_dtype(array) and array.dtype.type.__module__ == "ml_dtypes"


class Library:
    has_kernels: bool  # its arrays may be in use by a stream, even those in host memory
    per_array_stream: bool  # or else all its arrays on a GPU share the current one
    counts_writes: bool

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        """Sets the layout. `typed` says that the caller gave a datatype, so the array's own does not matter."""
        raise NotImplementedError

    def locate(self, buffer: Buffer, array: Any) -> None:
        _gpus.locate(buffer.address, buffer)
        if buffer.gpu is None and not buffer.pinned:
            self._locate_in_capture(buffer, array)

    def _locate_in_capture(self, buffer: Buffer, array: Any) -> None:
        """The driver knows nothing of memory that a graph allocates until that is launched, and nor of the host's."""
        ordinal: int = self.ordinal_of(array)
        if ordinal >= 0 and ordinal in cuda.active_ordinals():
            buffer.gpu = _gpus.get(ordinal)
            if not buffer.gpu.is_capturing(self.stream(buffer, array, False)):
                buffer.gpu = None

    def read_member(self, buffer: Buffer, array: Any) -> bool:
        """Reads and locates the next of many arrays. `buffer` may still hold the place of the one before.

        Returns whether what it has read holds for as long as the array lives.
        """
        self.read(buffer, array, False)
        if buffer.nbytes:
            self.locate(buffer, array)
        return False

    def read_element(self, buffer: Buffer, array: Any) -> None:
        """Sets `itemsize` and `typecode`, unless `read` did."""

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        """`again`: time has passed since `read`."""
        return 0

    def await_kernels(self, buffer: Buffer, array: Any, again: bool) -> None:
        """For an array in host memory, which travels without the GPU: waits for the streams that may be using it."""
        await_current_gpu(self.stream(buffer, array, again))

    def renew(self, buffer: Buffer) -> Buffer:
        """The buffer for the next start of a persistent request."""
        return buffer

    def base_of(self, array: Any) -> Any:
        """The array that this one is a view of, if that is known."""
        return None

    def is_pooled(self, array: Any) -> bool:
        """Whether dropping it is known to give no memory back to CUDA."""
        return False

    def _is_transposed(self, array: Any) -> bool:
        base = self.base_of(array)
        return base is not None and not (base.flags.f_contiguous and not base.flags.c_contiguous)

    def check_order(self, buffer: Buffer, array: Any) -> None:
        """For a buffer whose axes are in Fortran order. A Fortran array of its own is silent, as in mpi4py."""
        if not buffer.contiguous:
            raise ambiguous_order()
        if self._is_transposed(array):
            warn_of_order()

    def note_write(self, buffer: Buffer, array: Any) -> None:
        """The array is about to be received into."""

    def ordinal_of(self, array: Any) -> int:
        """The GPU on which the array says that it lies, or a negative number."""
        return -1

    def is_on_device(self, array: Any) -> bool:
        """As far as a glance shows."""
        return False


def await_current_gpu(stream: int) -> None:
    ordinal = cuda.current_ordinal()
    if ordinal is not None:
        _gpus.await_stream(ordinal, stream)


def stream_of_address(buffer: Buffer) -> int:
    """The default stream is behind all of the program's blocking streams."""
    if buffer.gpu is not None and (threads := synchronized_threads.get()) and threading.get_ident() in threads:
        return buffer.gpu.service_stream
    return 0


class BufferProtocol(Library):
    """Host arrays, and device addresses dressed as such."""

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        view = cython.address(buffer.view)
        typed = typed or _is_of_ml_dtypes(array)
        c_views.get_view(array, view, c_views.PyBUF_STRIDES | (0 if typed else c_views.PyBUF_FORMAT))
        if view.readonly:
            buffer.refusal = "it is read-only"
        # Nearly every format is one letter of a number; only the others need a look.
        if not typed and view.format and (view.format[1] or view.format[0] == 79):
            self._check_format(view.format.decode())
        address = cython.cast(cython.longlong, view.buf)
        if buffer.order is None and c_views.is_contiguous(view, 67):  # "C"
            buffer.set_contiguous(address, view.len)
        else:
            strided = array if isinstance(array, np.ndarray) else memoryview(array)
            buffer.set_view(address, strided.shape or (), strided.strides or (), view.itemsize)

    def read_member(self, buffer: Buffer, array: Any) -> bool:
        """An export keeps the memory in its place."""
        Library.read_member(self, buffer, array)
        return not buffer.axes_in_fortran_order

    def base_of(self, array: Any) -> Any:
        return array.base if isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray) else None

    def _check_format(self, text: str) -> None:
        if text[0] in ">!":
            raise BufferError(f"format string {text!r} with non-native byte order")
        if text.lstrip("@<") not in MPI._typedict:
            raise KeyError(f"cannot map {text!r} to MPI datatype")

    def locate(self, buffer: Buffer, array: Any) -> None:
        # Asking the driver takes a quarter of a small host message's time.
        if (type(array) is _ndarray and c_views.owns_memory(array)) or type(array) is bytes or type(array) is bytearray:
            buffer.gpu = None
            buffer.pinned = buffer.managed = False
        else:
            _gpus.locate(buffer.address, buffer)

    def read_element(self, buffer: Buffer, array: Any) -> None:
        buffer.itemsize = buffer.view.itemsize
        if buffer.view.format:
            buffer.typecode = buffer.view.format.decode().lstrip("@<")
            if buffer.typecode == "e":  # so that a library without float16 gets the substitute
                buffer.typecode = "f2"
        else:
            buffer.typecode = _typecode(array.dtype) if _is_of_ml_dtypes(array) else "B"

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        return buffer.stream if again else stream_of_address(buffer)


class Mapped(BufferProtocol):
    """Host arrays that name a stream too, as Numba's mapped and managed arrays do."""

    def __init__(self) -> None:
        self.has_kernels = self.per_array_stream = True

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0


class CuPy(Library):
    stream_function: int  # CuPy's own C function, which is several times quicker; 0 if it has none
    stream_object: Any
    unowned: Any
    members: CacheTable  # asking CuPy is most of making `Segments`

    def __init__(self) -> None:
        module = sys.modules["cupy"].cuda
        self.stream_object, self.unowned, self.has_kernels = module.get_current_stream, module.UnownedMemory, True
        self.members = CacheTable()
        exported = getattr(sys.modules.get("cupy_backends.cuda.stream"), "__pyx_capi__", {}).get("get_stream_ptr")
        if c_views.is_capsule(exported, b"intptr_t (int)"):
            self.stream_function = c_views.capsule_address(exported, b"intptr_t (int)")

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        if array._c_contiguous and buffer.order is None:
            buffer.set_contiguous(array.data.ptr, array.nbytes)
        else:
            buffer.set_view(array.data.ptr, array.shape, array.strides, array.itemsize)

    def _has_settled_order(self, buffer: Buffer, array: Any) -> bool:
        """Setting `shape` changes the order of the bytes only by making or unmaking Fortran order."""
        return array._c_contiguous or not (buffer.contiguous or buffer.is_transposed() or array._f_contiguous)

    def is_settled(self, buffer: Buffer, array: Any) -> bool:
        """Whether the buffer holds for as long as the array lives. Another's memory may be freed and allocated anew."""
        is_owned: bool = buffer.allocation_id != 0 and not isinstance(array.data.mem, self.unowned)
        return is_owned and self._has_settled_order(buffer, array)

    def read_member(self, buffer: Buffer, array: Any) -> bool:
        ordinal: int
        settled: bool = True
        entry: CacheEntry | None = self.members.find(array, 0, 0) if buffer.order is None else None
        if entry is not None and entry.buffer is not None:
            buffer.set_like(entry.buffer, 0)
            ordinal = entry.ordinal
        else:
            self.read(buffer, array, False)
            ordinal = array.data.device_id
            settled = buffer.runs is None and buffer.order is None and self._has_settled_order(buffer, array)
            if settled and self.members.wants_more():
                entry = self.members.claim(array, 0, 0)
                entry.buffer, entry.ordinal = entry.buffer or Buffer(), ordinal
                entry.buffer.set_like(buffer, 0)
        if buffer.nbytes and (buffer.gpu is None or ordinal != buffer.gpu.ordinal):
            self.locate(buffer, array)
        return settled

    def base_of(self, array: Any) -> Any:
        return array.base

    def is_pooled(self, array: Any) -> bool:
        return type(array.data.mem).__name__ == "PooledMemory"

    def ordinal_of(self, array: Any) -> int:
        return array.data.device_id

    def is_on_device(self, array: Any) -> bool:
        return True

    def read_element(self, buffer: Buffer, array: Any) -> None:
        buffer.itemsize, buffer.typecode = array.itemsize, _typecode(array.dtype)

    def current_stream(self, ordinal: int) -> int:
        if self.stream_function:
            return c_views.call_for_stream(self.stream_function, ordinal)
        return self.stream_object(ordinal).ptr

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        return self.current_stream(-1 if buffer.gpu is None else buffer.gpu.ordinal)


def _has_channels_last(strides: tuple[int, ...]) -> bool:
    """With axes of length 1 such a tensor passes for a Fortran array, and only their strides tell it from one."""
    outwards: list[int] = [*strides[1:2], *strides[:1:-1], *strides[:1]]
    return len(strides) in (4, 5) and outwards == sorted(outwards)


class Torch(Library):
    """Reads the tensor itself, since neither interchange protocol exports one that requires gradients."""

    torch: Any
    current_stream: Any
    increment_version: Any

    def __init__(self, tensor: Any) -> None:
        self.torch, self.has_kernels, self.counts_writes = sys.modules["torch"], True, True
        self.increment_version = self.torch.autograd.graph.increment_version
        if type(tensor).__torch_dispatch__ is not self.torch.Tensor.__torch_dispatch__:
            raise BufferError(
                f"{type(tensor).__name__} has its own __torch_dispatch__, so its memory need not hold its values: "
                "pass the plain tensor that it wraps, as DTensor.to_local() gives it"
            )
        self.current_stream = getattr(self.torch._C, "_cuda_getCurrentRawStream", None)  # absent from CPU builds

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        if array.is_conj() or array.is_neg():
            raise BufferError("the tensor's memory does not hold its values: call resolve_conj() or resolve_neg()")
        if buffer.order is None and array.is_contiguous():
            buffer.set_contiguous(array.data_ptr(), array.nbytes)
        else:
            itemsize = array.element_size()
            strides = tuple([stride * itemsize for stride in array.stride()])
            buffer.set_view(array.data_ptr(), tuple(array.shape), strides, itemsize)
            if buffer.axes_in_fortran_order and _has_channels_last(strides):
                buffer.order = "C"
                buffer.set_view(array.data_ptr(), tuple(array.shape), strides, itemsize)
        if buffer.nbytes and not buffer.address:
            raise BufferError(f"a tensor on the device {array.device} has no memory to send or receive")
        # Assigning to `data` gives the tensor another storage, and would free this one.
        storage = array.untyped_storage()
        buffer.export = (storage, storage.data_ptr())

    def renew(self, buffer: Buffer) -> Buffer:
        export: Any = buffer.export
        if export[0].data_ptr() != export[1]:
            raise BufferError("the tensor's storage was resized after its persistent request was made: make a new one")
        return buffer

    def note_write(self, buffer: Buffer, array: Any) -> None:
        """As an in-place operation does, so that autograd raises if it has saved the old values."""
        if not array.is_inference():
            self.increment_version(array)

    def is_pooled(self, array: Any) -> bool:
        return True

    def ordinal_of(self, array: Any) -> int:
        return array.get_device()

    def is_on_device(self, array: Any) -> bool:
        return array.is_cuda

    def _is_transposed(self, array: Any) -> bool:
        base = array._base
        return base is not None and (base.is_contiguous() or base.stride(0) != 1)

    def read_element(self, buffer: Buffer, array: Any) -> None:
        buffer.itemsize, buffer.typecode = array.element_size(), _typecode(array.dtype)

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        assert buffer.gpu is not None
        return self.current_stream(buffer.gpu.ordinal) if array.is_cuda else 0

    def await_kernels(self, buffer: Buffer, array: Any, again: bool) -> None:
        """A pinned tensor does not say which GPU is copying to it."""
        if (buffer.pinned or array.is_cuda) and self.current_stream is not None and self.torch.cuda.is_initialized():
            for ordinal in cuda.active_ordinals():
                _gpus.await_stream(ordinal, self.current_stream(ordinal))


class Interchange(Library):
    """Anything else: DLPack if it has that, else the CUDA Array Interface."""

    immutable: bool

    def __init__(self, immutable: bool) -> None:
        self.immutable, self.per_array_stream, self.has_kernels = immutable, True, True

    def _export(self, array: Any) -> interchange.Export:
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            return interchange.read_dlpack(array)
        if hasattr(array, "__cuda_array_interface__"):
            return interchange.read_cuda_array_interface(array)
        raise TypeError(f"message: expecting a buffer, a GPU array or a list/tuple, got {type(array).__name__}")

    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        export = buffer.export = self._export(array)
        if export.strides is None and buffer.order is None:
            buffer.set_contiguous(export.address, export.nbytes)
        else:
            buffer.set_view(export.address, export.shape, export.strides or export.c_strides, export.itemsize)
        buffer.itemsize, buffer.typecode, buffer.stream = export.itemsize, export.typecode, export.stream
        if self.immutable or export.readonly:
            buffer.refusal = "JAX arrays are immutable" if self.immutable else "it is read-only"

    def ordinal_of(self, array: Any) -> int:
        return (cuda.current_ordinal() or 0) if hasattr(array, "__cuda_array_interface__") else -1

    def stream(self, buffer: Buffer, array: Any, again: bool) -> int:
        return self._export(array).stream if again else buffer.stream

    def await_kernels(self, buffer: Buffer, array: Any, again: bool) -> None:
        stream: int = self.stream(buffer, array, again)
        if stream or buffer.pinned:  # DLPack gives an array that is the CPU's own no stream
            await_current_gpu(stream)


class Libraries:
    by_type: dict[type, Library]
    latest_type: object
    latest: Library
    buffer_protocol: Library

    def __init__(self) -> None:
        self.by_type = {}
        self.buffer_protocol = BufferProtocol()

    def of(self, array: object) -> Library:
        if type(array) is not self.latest_type:
            library: Library = self.by_type.get(type(array)) or self._recognise(array)
            self.by_type[type(array)] = library
            self.latest, self.latest_type = library, type(array)
        return self.latest

    def _recognise(self, array: object) -> Library:
        if self._is_a(array, "cupy", "ndarray"):
            return CuPy()
        if self._is_a(array, "torch", "Tensor"):
            return Torch(array)
        if self._is_a(array, "jax", "Array"):
            return Interchange(True)
        if not c_views.has_view(array):
            return Interchange(False)
        return Mapped() if hasattr(type(array), "__cuda_array_interface__") else self.buffer_protocol

    def _is_a(self, array: object, module: str, name: str) -> bool:
        return isinstance(array, getattr(sys.modules.get(module), name, ()))


libraries = Libraries()
