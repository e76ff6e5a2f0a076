# cython: language_level=3
"""Other ranks' memory as this process has mapped it: opened once, and closed when its owner says so."""

from gpumpi._base.counters import Counters, counters
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack
from gpumpi._device.gpu import Gpu
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.exports import exports
from gpumpi._memory.regions import Region

_MOST_MAPPINGS: int = 1024
# After so many sweeps without a use, a mapping makes way for others.
_IDLE_SWEEPS: int = 8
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
    has_dead: bool  # that should not wait for the next sweep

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

    def bury(self, rank: int, identity: int) -> None:
        mapping: Mapping | None = self.by_key.get((identity << 24) + rank)
        if mapping is not None:
            mapping.dead = True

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

    def _dead_bytes(self) -> int:
        return sum([region.size for region in disposal.regions if region.gpu is not None])

    def _map(self, mapping: Mapping, gpu: Gpu | None) -> None:
        if not mapping.lasting and self.transient > _MOST_MAPPINGS:
            mapping.failure = f"more than {_MOST_MAPPINGS} allocations are mapped"
            return
        if gpu is not None and not mapping.lasting and self._dead_bytes() > exports.budget_of(gpu).limit:
            mapping.failure = "freed allocations are still mapped, since this rank's GPU has not been idle"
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

    def _forget(self, mapping: Mapping) -> None:
        del self.by_key[mapping.key]
        self.transient -= not mapping.lasting
        if mapping.region is not None:
            disposal.regions.append(mapping.region)
            self.open_count -= 1

    def sweep(self, ages: bool) -> None:
        """Leaves the unused ones to the disposal that are dead, or else idle and too many."""
        mapping: Mapping
        self.has_dead = False
        for mapping in list(self.by_key.values()):
            mapping.idle_sweeps += ages and not mapping.users and not mapping.lasting
            makes_way: bool = mapping.idle_sweeps > _IDLE_SWEEPS and self.transient > _MOST_MAPPINGS
            if not mapping.users and (mapping.dead or makes_way):
                self._forget(mapping)

    def discard_all(self) -> None:
        mapping: Mapping
        for mapping in list(self.by_key.values()):
            if not mapping.users:
                self._forget(mapping)


mappings = Mappings()
