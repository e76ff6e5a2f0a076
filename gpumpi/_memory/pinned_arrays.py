"""NumPy arrays in pooled, pinned memory."""

import math
import operator
import os
import threading
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpumpi._device import cuda
from gpumpi._device.gpu import gpus
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.pool import Slab, Slot
from gpumpi._memory.pools import pools


class Lease:
    """Holds a slot for as long as an array refers to it."""

    def __init__(self, slot: Slot, nbytes: int) -> None:
        self.slot = slot
        self.__array_interface__ = {"version": 3, "data": (slot.address, False), "shape": (nbytes,), "typestr": "|u1"}

    def __del__(self) -> None:
        self.slot.release()


class Fork:
    """The arrays lie in shared memory, so a forked child gets a copy. The parent makes it, as it goes on first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # no array is made between the copy and the fork
        self.copies: list[tuple[regions.HostRegion, Slab]] = []

    def copy(self) -> None:
        self.lock.acquire()
        self.copies = [(regions.private_copy(slab.region), slab) for slab in list(pools.user.slabs) if slab.used]

    def drop_copies(self) -> None:
        while self.copies:
            self.copies.pop()[0].close()
        self.lock.release()

    def take_copies(self) -> None:
        self.lock = threading.RLock()
        for copy, slab in self.copies:
            if slab.used:  # or else another thread may have given it back since
                regions.move_over(copy, slab.region)
        self.copies = []
        pools.user.disown()
        pools.renew_user_pool()
        disposal.regions.clear()


fork = Fork()
os.register_at_fork(before=fork.copy, after_in_parent=fork.drop_copies, after_in_child=fork.take_copies)


def empty_pinned(shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """Like `numpy.empty`, in memory that the GPU copies to and from at full speed.

    Freed arrays are reused, so only the first of a size is slow to make. In a process that has not
    started to use a GPU, it is ordinary memory.
    """
    dtype = np.dtype(dtype)
    lengths = [operator.index(each) for each in (shape if isinstance(shape, Sequence) else [shape])]
    if min(lengths, default=0) < 0:
        raise ValueError(f"negative dimensions are not allowed: {shape}")
    if dtype.hasobject:
        raise TypeError("a pinned array cannot hold Python objects")
    nbytes = math.prod(lengths) * dtype.itemsize
    gpu = gpus.latest
    if gpu is None and (ordinal := cuda.current_ordinal()) is not None:
        gpu = gpus.get(ordinal)
    with fork.lock:
        slot = pools.user.acquire(nbytes, gpu)
    if slot is None:
        raise MemoryError(f"no memory for a pinned array of {nbytes} bytes; gpumpi.stats() has the reason")
    slot.region.pin(gpu)
    return np.ndarray(lengths, dtype, np.asarray(Lease(slot, nbytes)))
