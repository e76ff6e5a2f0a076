# cython: language_level=3
"""Other ranks' memory as this process has mapped it: opened once, and closed when it has gone idle."""

from gpumpi._base.counters import Counters, counters
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack
from gpumpi._device.gpu import Gpu
from gpumpi._memory import regions
from gpumpi._memory.regions import Region

_MOST_MAPPINGS: int = 1024
# A mapping keeps memory alive that its owner has freed, so it is closed once this many sweeps found it unused.
_IDLE_SWEEPS: int = 2
_counters: Counters = counters


class Mapping:
    """One region of one peer. It is opened only when a chunk in it is really read."""

    key: object
    rank: int
    dead: bool
    handle: bytes
    size: int
    lasting: bool
    local: bool  # the peer is this very process
    remote_address: int
    source_gpu: int  # the identity of the GPU that it lies on; 0 for a host segment
    region: Region | None
    failure: str | None
    refused: bool  # that failure will not pass
    users: int
    idle_sweeps: int

    def bars_others(self) -> bool:
        """Whether its refusal holds for the peer's other regions too.

        One of the user's allocations may fail to open where the next does not. So may any region at whose address the
        MPI library still has freed memory mapped.
        """
        return self.refused and self.lasting and "ALREADY_MAPPED" not in str(self.failure)

    def release(self) -> None:
        self.users -= 1
        self.idle_sweeps = 0


class Mappings:
    by_key: dict[object, Mapping]
    transient: int  # how many are not lasting
    open_count: int
    has_dead: bool

    def __init__(self) -> None:
        self.by_key = {}

    def use(self, rank: int, identity: int) -> Mapping:
        """The entry for a peer's region, to be released. A new one has no handle yet."""
        key: object = (identity << 24) + rank
        mapping: Mapping | None = self.by_key.get(key)
        if mapping is None:
            mapping = self.by_key[key] = Mapping()
            mapping.key, mapping.rank = key, rank
        mapping.users += 1
        return mapping

    def fill(self, mapping: Mapping, handle: bytes, address: int, size: int, source_gpu: int, lasting: bool) -> None:
        mapping.handle, mapping.remote_address, mapping.size = handle, address, size
        mapping.source_gpu, mapping.lasting = source_gpu, lasting
        self.transient += not lasting
        if source_gpu and not lasting:
            self._bury_overlapped(mapping)

    def _bury_overlapped(self, new: Mapping) -> None:
        """The peer has freed whatever lay where its new allocation lies."""
        old: Mapping
        for old in self.by_key.values():
            if (
                old is not new
                and old.rank == new.rank
                and -old.size < old.remote_address - new.remote_address < new.size
            ):
                old.dead = self.has_dead = True

    def open(self, mapping: Mapping, gpu: Gpu | None) -> Region | None:
        """The region as `gpu` (or the CPU alone) can reach it, or None, with the reason in `failure`."""
        if mapping.region is not None:
            _counters.mapping_hits += 1
        elif not mapping.refused:
            self._map(mapping, gpu)
        if mapping.region is not None:
            mapping.region.pin(gpu)
        return mapping.region

    def _map(self, mapping: Mapping, gpu: Gpu | None) -> None:
        if not mapping.lasting and self.transient > _MOST_MAPPINGS:
            mapping.failure = f"more than {_MOST_MAPPINGS} allocations are mapped"
            return
        try:
            if not mapping.source_gpu:
                mapping.region = regions.open_segment(mapping.handle, mapping.size)
            elif mapping.local:  # CUDA does not open a process's own handles
                mapping.region = Region()
                mapping.region.address, mapping.region.gpu = mapping.remote_address, gpu
            else:
                assert gpu is not None
                mapping.region = regions.open_allocation(gpu, mapping.handle, mapping.size)
        except (DeviceError, OSError) as error:
            # Without the path, which would make every failure a reason of its own.
            mapping.failure = f"segment not opened: {error.strerror}" if isinstance(error, OSError) else error.args[0]
            mapping.refused = not isinstance(error, HeldBack)
            return
        self.open_count += 1
        _counters.mappings_opened += 1

    def _forget(self, doomed: list[Mapping]) -> list[Region]:
        """The caller closes the regions."""
        mapping: Mapping
        regions = []
        for mapping in doomed:
            del self.by_key[mapping.key]
            self.transient -= not mapping.lasting
            if mapping.region is not None:
                regions.append(mapping.region)
        self.open_count -= len(regions)
        return regions

    def _unused(self) -> list[Mapping]:
        return [mapping for mapping in self.by_key.values() if not mapping.users]

    def take_dead(self) -> list[Region]:
        return self._forget([mapping for mapping in self._unused() if mapping.dead])

    def _idle(self) -> list[Mapping]:
        return [mapping for mapping in self._unused() if mapping.idle_sweeps > _IDLE_SWEEPS]

    def age(self) -> bool:
        """Counts a sweep. Returns whether any mapping has gone idle."""
        for mapping in self._unused():
            mapping.idle_sweeps += not mapping.lasting
        return bool(self._idle())

    def take_idle(self) -> list[Region]:
        return self._forget(self._idle())

    def take_all(self) -> list[Region]:
        return self._forget(self._unused())


mappings = Mappings()
