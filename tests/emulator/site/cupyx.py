"""A stand-in for CuPy's pinned NumPy arrays."""

import numpy as np
from cupy import cuda


def empty_pinned(shape, dtype=float, order="C"):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, cuda.alloc_pinned_memory(nbytes), order=order)


def zeros_pinned(shape, dtype=float, order="C"):
    array = empty_pinned(shape, dtype, order)
    array.fill(0)
    return array
