"""A stand-in for CuPy on the emulated device. What is not defined here is NumPy's, by a trip through the host."""

import types

import numpy as np

from cupy import cuda
from cupy._array import ndarray, through_numpy, to_device, to_host

__version__ = "14.0.0+emulated"


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    array = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, order)
    array.fill(fill_value)
    return array


def zeros(shape, dtype=float, order="C"):
    array = empty(shape, dtype, order)
    array[...] = np.zeros(shape, dtype)
    return array


def empty_like(a, dtype=None):
    return empty(a.shape, dtype or a.dtype, "F" if a.flags.fnc else "C")


def zeros_like(a, dtype=None):
    return zeros(a.shape, dtype or a.dtype, "F" if a.flags.fnc else "C")


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray) and dtype in (None, a.dtype) and order is None:
        return a
    return to_device(np.asarray(to_host(a), dtype, order))


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()


def asnumpy(a, stream=None, order="C", out=None):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def array_equal(a1, a2):
    return to_device(np.bool_(np.array_equal(to_host(a1), to_host(a2))))


def copyto(dst, src):
    dst[...] = src


def get_default_memory_pool():
    return cuda.default_pool


class _OnDevice:
    """An object of NumPy's whose functions take and give device arrays."""

    def __init__(self, original):
        self._original = original

    def __getattr__(self, name):
        value = getattr(self._original, name)
        return through_numpy(value) if callable(value) and not isinstance(value, type) else value


random = types.SimpleNamespace(default_rng=lambda seed=None: _OnDevice(np.random.default_rng(seed)))
testing = _OnDevice(np.testing)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_OnDevice(np), name)
