# cython: language_level=3
"""The table of an irregular element's stretches, in the form that the kernel searches."""

import numpy as np
from numpy.typing import NDArray

from gpumpi._device.gpu import Gpu
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import pools


class RunTable:
    rows: NDArray[np.int64]  # (offset, length)
    count: int
    alignment: int
    table: NDArray[np.int64]  # the `Run`s of piece.h
    host_address: int
    copies: dict[Gpu, Slot]

    def __init__(self, rows: NDArray[np.int64]) -> None:
        self.copies = {}
        self.rows, self.count = rows, len(rows)
        bits = int(np.bitwise_or.reduce(rows, axis=None)) | 16
        self.alignment = bits & -bits
        self.table = np.zeros((len(rows) + 1, 2), np.int64)
        self.table[1:, 0], self.table[:-1, 1] = np.cumsum(rows[:, 1]), rows[:, 0]
        self.host_address = self.table.ctypes.data

    def address_for(self, gpu: Gpu | None) -> int:
        if gpu is None:
            return self.host_address
        slot: Slot | None = self.copies.get(gpu)
        if slot is None:
            slot = pools.for_kernel(self.table.nbytes, gpu)
            try:
                gpu.copy_and_wait(slot.address, self.host_address, self.table.nbytes)
            except BaseException:
                slot.release()
                raise
            self.copies[gpu] = slot
        return slot.address

    def __del__(self) -> None:
        for slot in self.copies.values():
            slot.release()
