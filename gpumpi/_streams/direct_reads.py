# cython: language_level=3
"""Lets the ranks of a node read a collective's messages from each other's arrays, which spares the copy into a ring.

The owner lists an allocation in its status, and each peer maps it when it next looks and writes back where. Direct
reads begin with the owner's first call that finds this answer. The kernel cannot look for it: each block's read would
take 0.6 µs, and they would take turns.
"""

import time

import cython
from cython.cimports.gpumpi._base.c_task import address_of, nanoseconds
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import StatusSegment

from gpumpi._base.counters import Counters, counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._core.progress import Progress, progress
from gpumpi._device.gate import gate
from gpumpi._device.gpu import Gpu
from gpumpi._memory.exports import Allocation, exports
from gpumpi._memory.regions import Region
from gpumpi._memory.remote import Mapping, Mappings, mappings, write_key
from gpumpi._streams.routes import Member, Routes
from gpumpi._streams.status import Status

_counters: Counters = counters
_mappings: Mappings = mappings
_progress: Progress = progress
# For a lane. With fewer bytes, the wait for the reader costs more than the copy.
_SMALLEST_STRIPE: int = 4096
# A graph keeps the way that it was captured with, so a capture waits so long for answers: two rounds of chores.
_TIMEOUT_NS: int = 500_000_000
_PAUSE = 1e-4


class Owner:
    """Another rank of the node, and what this one has mapped of its allocations."""

    status: int
    world_rank: int
    reader: int  # this rank's index on the node
    held: list[Mapping | None]

    def __init__(self, member: Member, status: Status, reader: int) -> None:
        self.status, self.world_rank = status.address, member.world_rank
        self.reader, self.held = reader, [None] * c_link.MOST_LISTINGS

    def has_news(self) -> bool:
        status = cython.cast(cython.pointer(StatusSegment), self.status)
        return status.revision != status.seen[self.reader]

    def follow(self, gpu: Gpu) -> None:
        """An entry gets another allocation only once every rank has seen it free."""
        entry: int
        status = cython.cast(cython.pointer(StatusSegment), self.status)
        revision: int = status.revision
        settled: bool = True
        c_link.acquire()
        for entry in range(c_link.MOST_LISTINGS):
            if not status.listings[entry].identity:
                self.give_back(entry)
        for entry in range(c_link.MOST_LISTINGS):
            if status.listings[entry].identity and not status.listings[entry].mapped_at[self.reader]:
                settled &= self._map(entry, gpu)
        c_link.release()
        if settled:
            status.seen[self.reader] = revision

    def _map(self, entry: int, gpu: Gpu) -> bool:
        """False if it is worth another try."""
        listing = cython.cast(cython.pointer(StatusSegment), self.status).listings + entry
        identity: int = listing.identity
        mapping: Mapping | None = self.held[entry]
        c_link.acquire()
        if not identity or (mapping is not None and mapping.refused):
            return True
        if mapping is None:
            mapping = self.held[entry] = _mappings.use(self.world_rank, address_of(listing.key))
        region: Region | None = _mappings.open(mapping, gpu)
        if region is None:
            _counters.fall_back("loan", mapping.failure)
            return mapping.refused or mapping.region is not None
        listing.mapped_at[self.reader] = region.address
        _counters.borrowed_allocations += 1
        return True

    def give_back(self, entry: int) -> None:
        """Its mapping is closed in any case, since the owner's `UNMAP` may have come before it was opened."""
        mapping: Mapping | None = self.held[entry]
        if mapping is not None:
            cython.cast(cython.pointer(StatusSegment), self.status).listings[entry].mapped_at[self.reader] = 0
            self.held[entry] = None
            mapping.release()
            mapping.dead = _mappings.has_dead = True


class DirectReads:
    """This rank's side of both roles. The engine's lock guards every change."""

    gpu: Gpu
    status: Status
    smallest: int
    owners: list[Owner]
    readers: dict[int, int]  # by rank, the index on the node
    entries: dict[int, int]  # by allocation
    freed_in: list[int]  # for each entry, the revision
    allocations: list[Allocation | None]  # of each entry
    capture: int  # the last that has waited
    deadline: int  # for that one

    def __init__(self, routes: Routes) -> None:
        self.gpu, self.status = routes.gpu, routes.status
        self.smallest = max(_SMALLEST_STRIPE * routes.geometry.lanes, routes.geometry.packet_limit + 1)
        self.entries, self.freed_in, self.allocations = {}, [0] * c_link.MOST_LISTINGS, [None] * c_link.MOST_LISTINGS
        is_direct: bool = routes.reads_directly and len(routes.members) <= c_link.MOST_DIRECT_READERS
        others = [member for member in routes.members if is_direct and member.rank != routes.rank]
        self.owners = [Owner(member, routes.statuses[member.rank], routes.index[routes.rank]) for member in others]
        self.readers = {member.rank: routes.index[member.rank] for member in others}

    def offer(self, buffer: Buffer, peer: int, capture: int) -> int:
        """Where the peer has mapped it, or 0."""
        if buffer.managed or not buffer.allocation_id or peer not in self.readers:
            return 0
        if buffer.allocation_id not in self.entries:
            if len(self.entries) == c_link.MOST_LISTINGS:
                return 0
            with progress:
                self._list(buffer)
        entry: int = self.entries.get(buffer.allocation_id, -1)
        reader: int = self.readers[peer]
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        if entry < 0:
            return 0
        cython.cast(Allocation, self.allocations[entry]).idle_sweeps = 0
        if capture and not status.listings[entry].mapped_at[reader]:
            self._await_answer(reader, capture)
        base: int = status.listings[entry].mapped_at[reader]
        return base + buffer.address - buffer.allocation_base if base else 0

    def _await_answer(self, reader: int, capture: int) -> None:
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        if capture != self.capture:
            self.capture, self.deadline = capture, nanoseconds() + _TIMEOUT_NS
        while status.seen[reader] != status.revision and nanoseconds() < self.deadline:
            self.map_listed()
            time.sleep(_PAUSE)
        c_link.acquire()

    def _free_entry(self) -> int:
        entry: int
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        seen: int = min([status.seen[reader] for reader in self.readers.values()])
        c_link.acquire()
        for entry in range(c_link.MOST_LISTINGS):
            if not status.listings[entry].identity and self.freed_in[entry] <= seen:
                return entry
        return -1

    def _list(self, buffer: Buffer) -> None:
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        allocation: Allocation = exports.find(buffer) or exports.add(buffer)
        if not exports.admit(allocation):
            _counters.fall_back("loan", "an allocation cannot be mapped, so it goes through the rings")
            return
        self._strike(False)
        entry: int = self._free_entry()
        if entry < 0:
            return
        self.allocations[entry] = allocation
        listing = status.listings + entry
        write_key(allocation, address_of(listing.key))
        c_link.release()
        listing.identity, self.entries[buffer.allocation_id] = buffer.allocation_id, entry
        self._revise()

    def _revise(self) -> int:
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        c_link.release()
        status.revision += 1
        return status.revision

    def _strike(self, is_quiet: bool) -> None:
        """Those that are freed, and if no launch or graph can be using them, those that have no room any more."""
        entry: int
        allocation: Allocation
        status = cython.cast(cython.pointer(StatusSegment), self.status.address)
        for identity, entry in list(self.entries.items()) if self.entries and not self.status.waits() else []:
            allocation = cython.cast(Allocation, self.allocations[entry])
            if allocation.look_whether_freed() or (is_quiet and not allocation.is_mappable):
                del self.entries[identity]
                status.listings[entry].identity = 0
                self.freed_in[entry] = self._revise()

    def _follow(self) -> None:
        owner: Owner
        for owner in self.owners:
            if owner.has_news():
                owner.follow(self.gpu)

    def map_listed(self) -> None:
        owner: Owner
        for owner in self.owners:
            if owner.has_news():
                with progress:
                    self._follow()

    def sweep(self) -> None:
        """For the progress thread, since a program that replays a graph makes no calls."""
        _progress.lock()
        try:
            if any(owner.has_news() for owner in self.owners):
                gate.look_for_obstacles(True)
                self._follow()
            if self.entries:
                self._strike(gate.admits(False))
        finally:
            gate.locked = False
            _progress.unlock()

    def close(self) -> None:
        owner: Owner
        entry: int
        with progress:
            for owner in self.owners:
                for entry in range(c_link.MOST_LISTINGS):
                    owner.give_back(entry)
            self.owners, self.readers, self.entries = [], {}, {}
