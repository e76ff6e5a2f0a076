# cython: language_level=3
"""The program's allocations that other ranks may map, and the regions that they have to unmap.

A mapping keeps memory alive after its owner has freed it, and the owner's library does not wait for that before it
allocates again. So the mapped allocations together are no larger than what is free beside them.
"""

from gpumpi._base.counters import Counters, counters
from gpumpi._base.settings import settings
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack
from gpumpi._device.gpu import Gpu, Place, gpus
from gpumpi._memory.granules import HANDLE, Granule, Loan, granules_under, is_lent, may_lend, try_export
from gpumpi._memory.regions import Region, identities

_counters: Counters = counters
_MOST_UNEXPORTED: int = 16384
_SHARE_OF_GPU: int = 8
# After so many sweeps without a use, an allocation makes way for one that has found no room.
_IDLE_SWEEPS: int = 8
_NO_HANDLE: str = "an allocation has no IPC handle, so it is not mapped"


class Allocation(Region):
    """One of the program's. Its identity is the driver's."""

    is_mappable: bool  # it is within its GPU's budget
    lacks_handle: bool  # as stream-ordered pools and virtual memory do
    has_descriptor: bool
    lacks_descriptor: bool
    is_freed: bool
    idle_sweeps: int

    def has_handle(self) -> bool:
        assert self.gpu is not None
        if self.handle is None and not self.lacks_handle:
            try:
                self.handle = self.gpu.export(self.address)
            except DeviceError:
                self.lacks_handle = True
                _counters.fall_back("p2p", _NO_HANDLE)
        return self.handle is not None

    def is_granule(self, address: int) -> bool:
        """Whether it is one that can be exported. Its own address is that of the reserved range, which may be empty."""
        assert self.gpu is not None
        if not self.has_descriptor and not self.lacks_descriptor:
            try:
                try_export(self.gpu, address)
                self.has_descriptor = True
            except HeldBack:
                return False
            except DeviceError:
                self.lacks_descriptor = True
                _counters.fall_back("p2p", _NO_HANDLE)
        return self.has_descriptor

    def look_whether_freed(self) -> bool:
        place: Place = Place()
        try:
            gpus.locate(self.address, place)
            self.is_freed = place.allocation_id != self.identity
        except DeviceError:
            pass
        except BufferError:  # another context's memory lies there now
            self.is_freed = True
        return self.is_freed


class Span(Allocation):
    """The granules under an array of virtual memory, which another rank maps as one region."""

    granules: tuple[Granule, ...]

    def __init__(self, gpu: Gpu, granules: tuple[Granule, ...]) -> None:
        self.gpu, self.granules, self.identity, self.is_virtual = gpu, granules, next(identities), True
        self.address, self.size = granules[0][0], granules[-1][0] + granules[-1][1] - granules[0][0]
        self.handle = HANDLE.pack(0, -1)

    def covers(self, granules: tuple[Granule, ...]) -> bool:
        return self.address <= granules[0][0] < self.address + self.size and set(granules).issubset(self.granules)

    def lend(self) -> Region | None:
        if not may_lend(len(self.granules)):
            return None
        try:
            return Loan(self, self.granules)
        except (DeviceError, OSError) as error:
            self.lacks_handle = True  # until the next sweep, since the cause may pass
            _counters.fall_back("mapped collective", error)
            return None

    def look_whether_freed(self) -> bool:
        """One that has been withdrawn or has failed counts as freed too, since a program may have very many."""
        assert self.gpu is not None
        if is_lent(self.identity):  # a peer may yet map it
            return False
        is_useless: bool = self.lacks_handle or not self.is_mappable
        return is_useless or granules_under(self.gpu, self.address, self.address + self.size) != self.granules


class Budget:
    gpu: Gpu
    used: int
    limit: int
    wanted: int  # by the largest allocation that might have fitted, since the last sweep

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.measure()

    def measure(self) -> None:
        if settings.mapped_limit is not None:
            self.limit = settings.mapped_limit
            return
        try:
            free, total = self.gpu.memory()
            self.limit = min(free, total // _SHARE_OF_GPU)
        except DeviceError:
            pass


class Exports:
    """The engine's lock guards it."""

    unexported: dict[int, Allocation]  # by identity
    exported: dict[int, Allocation]  # until they are freed, since a message on its way may have one mapped again
    spans: dict[tuple[Granule, ...], Span]  # those of the exported, by the granules of the arrays in them
    budgets: dict[Gpu, Budget]
    withdrawn: list[int]  # the identities of which the node's ranks have yet to be told

    def __init__(self) -> None:
        self.unexported, self.exported, self.spans, self.budgets, self.withdrawn = {}, {}, {}, {}, []

    def find(self, place: Place) -> Allocation | None:
        return self.exported.get(place.allocation_id) or self.unexported.get(place.allocation_id)

    def add(self, place: Place) -> Allocation:
        allocation: Allocation = Allocation()
        allocation.address, allocation.size = place.allocation_base, place.allocation_size
        allocation.identity, allocation.gpu = place.allocation_id, place.gpu
        if len(self.unexported) >= _MOST_UNEXPORTED:
            self.unexported.clear()
        self.unexported[place.allocation_id] = allocation
        return allocation

    def span_under(self, first: Place, low: int, high: int, address: int) -> Span | None:
        """If other ranks may map it now. As with an allocation, that is from the second use of a granule on."""
        assert first.gpu is not None
        granule: Allocation | None = self.find(first)
        if granule is None:
            self.add(first)
        if granule is None or not granule.is_granule(address):
            return None
        if not (granules := granules_under(first.gpu, low, high)):
            _counters.fall_back("mapped collective", "an array of virtual memory has too many granules, or has holes")
            return None
        span: Span = self.spans.get(granules) or self._span_for(first.gpu, granules)
        if span.lacks_handle or not self.admit(span):
            return None
        self.spans[granules] = span
        return span

    def _span_for(self, gpu: Gpu, granules: tuple[Granule, ...]) -> Span:
        """Views of one buffer, as of changing lengths, would otherwise each be mapped and counted."""
        span: Span
        for span in self.spans.values():
            if span.is_mappable and span.covers(granules):
                return span
        return Span(gpu, granules)

    def budget_of(self, gpu: Gpu) -> Budget:
        return self.budgets.get(gpu) or self.budgets.setdefault(gpu, Budget(gpu))

    def admit(self, allocation: Allocation) -> bool:
        """Whether other ranks may map it now."""
        allocation.idle_sweeps = 0
        if allocation.is_mappable or not allocation.has_handle():
            return allocation.is_mappable
        assert allocation.gpu is not None
        budget: Budget = self.budget_of(allocation.gpu)
        if budget.used + allocation.size <= budget.limit:
            budget.measure()
        if budget.used + allocation.size > budget.limit:
            budget.wanted = max(budget.wanted, allocation.size if allocation.size <= budget.limit else 0)
            _counters.fall_back("p2p", "an allocation is not mapped, since GPUMPI_MAPPED_LIMIT has no room for it")
        elif self.exported.get(allocation.identity, allocation) is allocation:
            self.unexported.pop(allocation.identity, None)
            self.exported[allocation.identity], allocation.is_mappable = allocation, True
            budget.used += allocation.size
        return allocation.is_mappable

    def _withdraw(self, allocation: Allocation, budget: Budget) -> None:
        budget.used -= allocation.size * allocation.is_mappable
        allocation.is_mappable = False
        self.withdrawn.append(allocation.identity)

    def sweep(self) -> None:
        allocation: Allocation
        budget: Budget
        for allocation in list(self.exported.values()):
            allocation.idle_sweeps += 1
            if allocation.look_whether_freed():
                self._withdraw(self.exported.pop(allocation.identity), self.budgets[allocation.gpu])  # type: ignore[index]
        if self.withdrawn:
            self.spans = {granules: span for granules, span in self.spans.items() if span.identity in self.exported}
        for budget in self.budgets.values():
            budget.measure()
            if budget.used + budget.wanted > budget.limit:
                self._make_room(budget)
            budget.wanted = 0

    def _make_room(self, budget: Budget) -> None:
        allocation: Allocation
        candidates = [each for each in self.exported.values() if each.is_mappable and each.gpu is budget.gpu]
        for _, identity in sorted([(-each.idle_sweeps, each.identity) for each in candidates]):
            allocation = self.exported[identity]
            if budget.used + budget.wanted * (allocation.idle_sweeps > _IDLE_SWEEPS) > budget.limit:
                self._withdraw(allocation, budget)


exports = Exports()
