# cython: language_level=3
"""The pools of this process: which kind of memory each holds, and what stands in when one is full."""

import mmap

from gpumpi._base.counters import Counters, counters
from gpumpi._base.settings import MIB, settings
from gpumpi._device.gate import gate
from gpumpi._device.gpu import Gpu
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.pool import Pool, Slab, Slot
from gpumpi._memory.regions import Region

SLAB_SIZE = max(4 * MIB, settings.chunk_size or 0)
UNBOUNDED = 1 << 60
SCRATCH_LIMIT = 64 * MIB
CHUNK_SLOT = 16 * MIB
CHUNKS_LIMIT = 2 * CHUNK_SLOT
_counters: Counters = counters
_KEPT_WHEN_FREE: int = 256 * MIB
_WORTH_RETURNING: int = 64 << 10
# In sweeps, of which there are four a second. A slab that is registered, or that other ranks map, is slow to replace.
_SHORT_TIMEOUT: int = 6
_LONG_TIMEOUT: int = 120


class PinnedPool(Pool):
    def new_region(self, size: int, gpu: Gpu | None) -> Region:
        region: Region = regions.private_region(size)
        region.pin(gpu)
        return region


class SharedPool(Pool):
    def new_region(self, size: int, gpu: Gpu | None) -> Region:
        region: Region = regions.shared_region(size)
        region.lasting = self.limit != UNBOUNDED
        region.pin(gpu)
        return region


class UserPool(SharedPool):
    """Backs `empty_pinned`. Its slabs are segments, so that a peer can use a `host_copy` in place."""

    def take_back(self, slot: Slot) -> None:
        SharedPool.take_back(self, slot)
        is_surplus: bool = not slot.slab.used and self.reserved - self.in_use > _KEPT_WHEN_FREE
        if is_surplus and slot.slab in self.slabs and gate.admits(False):
            self.drop(slot.slab)
            disposal.run()

    def disown(self) -> None:
        """In a forked child, whose slabs stand for its parent's."""
        self.slabs = []


class DevicePool(Pool):
    def new_region(self, size: int, gpu: Gpu | None) -> Region:
        assert gpu is not None
        region: Region = regions.device_region(gpu, size)
        region.lasting = True
        return region


class PageablePool(Pool):
    """Mostly address space: a large receive's landing usually gets no more than a token.

    Address space has a limit too (`ulimit -v`), so it reserves no more than twice what has lately been in use at once.
    Within that it keeps its addresses. Some networks register a receive's memory when it is posted, which is
    slow unless they have seen those addresses before.
    """

    resident: int  # written bytes in free slots
    peak: int  # the most that has been in use since it had less reserved than that

    def new_region(self, size: int, gpu: Gpu | None) -> Region:
        return regions.pageable_region(size)

    def acquire(self, nbytes: int, gpu: Gpu | None) -> Slot | None:
        slot: Slot | None = Pool.acquire(self, nbytes, gpu)
        if slot is not None:
            self.resident -= slot.touched
        return slot

    def take_back(self, slot: Slot) -> None:
        if slot.touched >= _WORTH_RETURNING and self.resident + slot.touched > _KEPT_WHEN_FREE:
            regions.advise(slot.address, slot.size, mmap.MADV_DONTNEED)
            slot.touched = 0
        self.resident += slot.touched
        Pool.take_back(self, slot)

    def slab_for(self, size: int, gpu: Gpu | None) -> Slab | None:
        slab: Slab | None
        if size == self.slab_size:  # a slab for each small size is little, and they would only take it from each other
            return self.grow(size, gpu) or self.idle_slab(size, self.limit)
        if (slab := self.idle_slab(size, 2 * size)) is not None:
            return slab
        self.peak = max(min(self.peak, self.reserved), self.in_use + size)
        for slab in list(self.slabs):
            if not slab.used and self.reserved + size > 2 * self.peak:
                self.drop(slab)
        return self.grow(size, gpu)

    def withdraw(self, slab: Slab) -> None:
        slot: Slot
        for slot in slab.shelf.slots:
            if slot.slab is slab and slot.touched:
                regions.advise(slot.address, slot.size, mmap.MADV_DONTNEED)
                self.resident -= slot.touched
        Pool.withdraw(self, slab)

    def discard(self, region: Region) -> None:
        region.close()


class Pools:
    pinned: Pool
    shared: Pool
    pageable: PageablePool
    user: UserPool
    outboxes: dict[Gpu, Pool]
    scratches: dict[Gpu, Pool]
    chunk_pools: dict[Gpu, Pool]
    tables: dict[Gpu, Pool]
    host_tables: Pool  # apart from the bounce buffers, which may all be taken just when a copy needs this

    def __init__(self) -> None:
        # Each of the two has its own half, so that neither can starve the other.
        self.pinned = PinnedPool("pinned", settings.pinned_limit // 2, SLAB_SIZE, _LONG_TIMEOUT)
        self.shared = SharedPool("shared", settings.pinned_limit // 2, SLAB_SIZE, _LONG_TIMEOUT)
        self.pageable = PageablePool("pageable", UNBOUNDED, 4 * MIB, _SHORT_TIMEOUT)
        self.host_tables = PinnedPool("tables", UNBOUNDED, MIB, _SHORT_TIMEOUT)
        self.outboxes, self.scratches, self.chunk_pools, self.tables = {}, {}, {}, {}
        self.renew_user_pool()

    def expect_network(self) -> None:
        """The library may register pageable memory, which is then as slow to replace as pinned memory."""
        self.pageable.timeout = _LONG_TIMEOUT

    def renew_user_pool(self) -> None:
        self.user = UserPool("user", UNBOUNDED, 4 * MIB, _LONG_TIMEOUT)

    def outbox(self, gpu: Gpu) -> Pool:
        return self.outboxes.get(gpu) or self.outboxes.setdefault(
            gpu, DevicePool("outbox", settings.outbox_limit, SLAB_SIZE, _LONG_TIMEOUT)
        )

    def scratch(self, gpu: Gpu) -> Pool:
        """For the reductions that travel in messages."""
        return self.scratches.get(gpu) or self.scratches.setdefault(
            gpu, DevicePool("scratch", SCRATCH_LIMIT, MIB, _SHORT_TIMEOUT)
        )

    def chunks(self, gpu: Gpu) -> Pool:
        """For one collective's source and target. The outbox's slabs are too small, and messages may take them all."""
        return self.chunk_pools.get(gpu) or self.chunk_pools.setdefault(
            gpu, DevicePool("chunks", CHUNKS_LIMIT, MIB, _LONG_TIMEOUT)
        )

    def address_space(self, nbytes: int) -> Slot:
        """Pageable memory. Whoever fills it says so in `touched`."""
        slot: Slot | None = self.pageable.acquire(nbytes, None)
        if slot is None:
            raise MemoryError(f"no host memory for a buffer of {nbytes} bytes")
        return slot

    def bounce(self, nbytes: int, gpu: Gpu | None) -> Slot:
        """Host memory for data on its way to or from a GPU: pinned while that lasts."""
        slot: Slot | None = None if gpu is None else self.pinned.acquire(nbytes, gpu)
        if slot is None:
            _counters.spills += gpu is not None
            slot = self.address_space(nbytes)
            slot.touched = max(slot.touched, nbytes)
        return slot

    def for_kernel(self, nbytes: int, gpu: Gpu) -> Slot:
        """What a datatype, a queue or a copy cannot do without: device memory, or pinned if there is none left."""
        pool: Pool = self.tables.get(gpu) or self.tables.setdefault(
            gpu, DevicePool("tables", UNBOUNDED, MIB, _SHORT_TIMEOUT)
        )
        slot: Slot | None = pool.acquire(nbytes, gpu) or self.host_tables.acquire(nbytes, gpu)
        if slot is not None and (slot.region.pinned or slot.region.gpu is not None):
            return slot
        if slot is not None:
            slot.release()
        raise MemoryError(f"neither device nor pinned memory is left for {nbytes} bytes of scratch space")

    def _own(self) -> list[Pool]:
        on_devices = self.outboxes, self.scratches, self.chunk_pools, self.tables
        return [self.pinned, self.shared, self.host_tables, *[pool for each in on_devices for pool in each.values()]]

    def sweep(self) -> None:
        """A slab that could not be given back now stays in its pool, where it counts and can serve again."""
        self.pageable.sweep()
        for pool in (*self._own(), self.user) if not disposal.regions and gate.admits(False) else ():
            pool.sweep()

    def close(self) -> None:
        for pool in self._own():
            pool.drop_idle(0)
        disposal.finish()


pools = Pools()
