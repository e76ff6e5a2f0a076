# cython: language_level=3
"""Hands out slots from large slabs, because allocating or registering one takes milliseconds."""

from __future__ import annotations

from gpumpi._counters import counters
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gpu import Gpu
from gpumpi._memory.regions import Region

_SMALLEST_SLOT: int = 256


class Slab:
    """A region that is cut into slots of one size, as they are needed."""

    region: Region
    slot_size: int
    carved: int
    used: int


class Slot:
    address: int
    size: int
    region: Region
    slab: Slab
    pool: Pool
    spares: list[Slot]  # where it goes when released
    touched: int  # bytes written to it, where that costs memory

    def release(self) -> None:
        self.pool.take_back(self)


class Pool:
    """Grows on demand up to its limit, and from then on cuts idle slabs anew. It never waits.

    It needs no lock: its state is whole at each point where the GIL can change hands.
    """

    name: str
    limit: int
    slab_size: int
    reserved: int
    in_use: int
    slabs: list[Slab]
    spares: dict[int, list[Slot]]
    latest_size: int
    latest_spares: list[Slot]
    carving: dict[int, Slab]

    def __init__(self, name: str, limit: int, slab_size: int) -> None:
        self.name, self.limit = name, limit
        # Several sizes must fit under a small limit too.
        self.slab_size = max(4096, min(1 << (slab_size - 1).bit_length(), 1 << max(0, limit.bit_length() - 4)))
        self.slabs, self.spares, self.carving = [], {}, {}

    def new_region(self, size: int, gpu: Gpu | None) -> Region:
        raise NotImplementedError

    def slot_size(self, nbytes: int) -> int:
        size: int = _SMALLEST_SLOT
        while size < nbytes:
            size *= 2
        if size <= self.slab_size:
            return size
        step = max(self.slab_size, size // 16)
        return (nbytes + step - 1) // step * step

    def acquire(self, nbytes: int, gpu: Gpu | None) -> Slot | None:
        size = self.slot_size(nbytes)
        if size != self.latest_size:
            self.latest_spares, self.latest_size = self.spares.setdefault(size, []), size
        slot: Slot | None = self.latest_spares.pop() if self.latest_spares else self._carve(size, gpu)
        if slot is not None:
            slot.slab.used += 1
            self.in_use += size
        return slot

    def take_back(self, slot: Slot) -> None:
        slot.slab.used -= 1
        self.in_use -= slot.size
        slot.spares.append(slot)

    def _carve(self, size: int, gpu: Gpu | None) -> Slot | None:
        slot: Slot = Slot.__new__(Slot)
        slot.size, slot.pool, slot.spares = size, self, self.latest_spares
        slab: Slab | None = self.carving.get(size)
        if slab is None or slab.carved + size > slab.region.size:
            slab = self._grow(max(size, self.slab_size), gpu) or self._idle_slab(size)
            if slab is None:
                return None
            slab.slot_size, slab.carved = size, 0
            self.carving[size] = slab
        slot.address, slot.region, slot.slab = slab.region.address + slab.carved, slab.region, slab
        slab.carved += size
        return slot

    def _grow(self, size: int, gpu: Gpu | None) -> Slab | None:
        if self.reserved + size > self.limit:
            return None
        slab: Slab = Slab()
        self.reserved += size
        try:
            slab.region = self.new_region(size, gpu)
        except (DeviceError, OSError) as error:
            self.reserved -= size
            counters.fall_back(f"{self.name} pool", error)
            return None
        self.slabs.append(slab)
        return slab

    def _idle_slab(self, size: int) -> Slab | None:
        slab: Slab
        for slab in self.slabs:
            if not slab.used and slab.region.size >= size:
                self._withdraw(slab)
                return slab
        return None

    def _withdraw(self, slab: Slab) -> None:
        slot: Slot
        spares: list[Slot] = self.spares[slab.slot_size]
        kept = 0
        for slot in spares:
            if slot.slab is not slab:
                spares[kept] = slot
                kept += 1
        del spares[kept:]
        if self.carving.get(slab.slot_size) is slab:
            del self.carving[slab.slot_size]

    def region_of(self, address: int) -> Region | None:
        slab: Slab
        for slab in self.slabs:
            if 0 <= address - slab.region.address < slab.region.size:
                return slab.region
        return None

    def drop(self, slab: Slab) -> None:
        """Gives an idle slab's memory back."""
        self._withdraw(slab)
        self.slabs.remove(slab)
        self.reserved -= slab.region.size
        slab.region.close()

    def drop_idle(self) -> None:
        slab: Slab
        for slab in list(self.slabs):
            if not slab.used:
                self.drop(slab)
