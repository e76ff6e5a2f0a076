# cython: language_level=3
"""A broadcast that crosses PCIe once at the root, into shared chunks that all ranks of a node read.

On each node one rank owns a ring of chunks: the root on its own node, and the first rank elsewhere.
The owners pass each chunk down a tree. An owner signals its readers when a chunk is there, and they
signal back when they are done with it.

It is compiled so that no signal handler runs between its steps, which would strand the other ranks.
"""

import struct
from typing import Any

import numpy as np

from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.steps import CopyStep, StreamStep, TeamCall, host_bytes
from gpumpi._collectives.algorithms.tree import parent_and_children
from gpumpi._core.schedule import Schedule
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import pools
from gpumpi._memory.regions import Region
from gpumpi._memory.remote import KEY_SIZE, Mapping, key_of, mappings, start_of

DEPTH = 3
CHUNK_OFFER = struct.Struct(f"<{KEY_SIZE}sq")  # a segment's key, and the chunk's offset in it


class FanOut:
    """First run `offering()`, then `open_ring()`. If that succeeded on every rank, run `schedule()`."""

    call: TeamCall
    buffer: Buffer
    root: int
    chunk_size: int
    owners: list[int]
    owner: int
    owns: bool
    readers: list[int]
    offer: Any
    held: list[Slot | Mapping]
    ring: list[tuple[Region, int]]

    def __init__(self, call: TeamCall, buffer: Buffer, root: int, chunk_size: int) -> None:
        team = call.team
        self.call, self.buffer, self.root, self.chunk_size = call, buffer, root, chunk_size
        owners = {node: rank for rank, node in reversed(list(enumerate(team.node_of)))} | {team.node_of[root]: root}
        self.owners, self.owner = sorted(owners.values()), owners[team.node_of[team.rank]]
        self.owns = self.owner == team.rank
        self.readers = [rank for rank in team.neighbours(team.rank) if rank != self.owner]
        self.offer = np.zeros(DEPTH * CHUNK_OFFER.size, np.uint8)
        self.held, self.ring = [], []

    def offering(self) -> Schedule:
        """Tells the readers where the ring is. An owner that got too little memory sends zeros."""
        schedule, offer = Schedule(), host_bytes(self.offer.ctypes.data, self.offer.size)
        offer.array = self.offer
        if not self.owns:
            schedule.add(self.call.receive(offer, self.owner))
            return schedule
        for index in range(DEPTH):
            if (slot := pools.shared.acquire(self.chunk_size, self.buffer.gpu)) is not None:
                region, place = slot.region, index * CHUNK_OFFER.size
                self.held.append(slot)
                self.ring.append((region, slot.address))
                region.pin(self.buffer.gpu)
                CHUNK_OFFER.pack_into(self.offer.data, place, key_of(region), slot.address - region.address)
        for reader in self.readers:
            schedule.add(self.call.send(offer, reader))
        return schedule

    def open_ring(self) -> bool:
        for key, offset in () if self.owns else CHUNK_OFFER.iter_unpack(self.offer.data):
            if not any(key):
                break
            self.held.append(mapping := mappings.use(self.call.team.world_ranks[self.owner], start_of(key)))
            if (region := mappings.open(mapping, self.buffer.gpu)) is not None:
                self.ring.append((region, region.address + offset))
        return len(self.ring) == DEPTH

    def release(self) -> None:
        while self.held:
            self.held.pop().release()

    def schedule(self) -> Schedule:
        """It takes over the ring, and releases that at its end."""
        schedule = Schedule()
        stream = schedule.add(StreamStep(self.buffer))
        (self.add_owner if self.owns else self.add_reader)(schedule, stream)
        schedule.at_end, self.held = [each.release for each in self.held], []
        return schedule

    def chunk(self, index: int) -> tuple[int, int, Region, int]:
        offset = index * self.chunk_size
        return offset, min(self.chunk_size, self.buffer.nbytes - offset), *self.ring[index % DEPTH]

    def chunk_count(self) -> int:
        return -(-self.buffer.nbytes // self.chunk_size)

    def add_reader(self, schedule: Schedule, stream: int) -> None:
        for index in range(self.chunk_count()):
            there = schedule.add(self.call.wait(self.owner))
            copy = schedule.add(CopyStep(self.buffer, *self.chunk(index), False), [stream, there])
            schedule.add(self.call.signal(self.owner), (), [copy, there])

    def add_owner(self, schedule: Schedule, stream: int) -> None:
        """Each chunk is asked for before the one ahead of it is passed on, so that the two overlap."""
        call, count = self.call, self.chunk_count()
        parent, children = parent_and_children(self.owners, self.owner, self.root)
        fills: list[int] = []
        uses: list[list[int]] = []

        def in_host_memory(index: int) -> Buffer:
            _, length, _, address = self.chunk(index)
            return host_bytes(address, length)

        def fill(index: int) -> None:
            free = uses[index - DEPTH] if index >= DEPTH else []
            if parent is None:
                fills.append(schedule.add(CopyStep(self.buffer, *self.chunk(index), True), [stream], free))
            else:
                fills.append(schedule.add(call.receive(in_host_memory(index), parent), (), free))

        def pass_on(index: int) -> None:
            filled = [fills[index]]
            for reader in self.readers:
                schedule.add(call.signal(reader), filled)
            steps = [schedule.add(call.send(in_host_memory(index), child), filled) for child in children]
            steps += [schedule.add(call.wait(reader)) for reader in self.readers]
            if parent is not None:
                steps.append(schedule.add(CopyStep(self.buffer, *self.chunk(index), False), [stream, *filled]))
            uses.append(steps + filled)

        fill(0)
        for index in range(count):
            if index + 1 < count:
                fill(index + 1)
            pass_on(index)
