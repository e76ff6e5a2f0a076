# cython: language_level=3
"""Host memory that the library gets in place of one argument's array.

It has the array's own offsets, so the counts, displacements and datatypes stay the user's, and other
ranks may pass host arrays. Only the bytes that those name are copied: the rest of the array may be
in use by a kernel or by another call.
"""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.libc.string import memcmp
from mpi4py import MPI

from gpumpi._buffers import float16
from gpumpi._buffers.argument import EQUAL, Argument, new_argument
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import TypePlan
from gpumpi._buffers.spec import Specs, specs
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import job
from gpumpi._core.operation import Group
from gpumpi._core.progress import progress
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import Pools, pools

_specs: Specs = specs
_copies: Copies = copies
_pools: Pools = pools
# Its items stay aligned, and the library may touch the padding of a pair type.
_MARGIN: int = 64
# What mpi4py gets: the user's spec on other memory; one row of items with its count; or that row's bare memory.
AS_GIVEN, AS_ROW, AS_MEMORY = range(3)


class HostBuffer:
    """Ranges are in bytes of the packed message. Copies start with the engine locked."""

    argument: Argument
    shape: int
    loads: bool  # it is filled from the array before the call
    delivers: bool  # it is copied to the array after the call
    nbytes: int
    base: int  # where the array's offset 0 is
    slot: Slot | None
    # A datatype with gaps crosses PCIe packed, and the CPU spreads it out.
    packed: Slot | None
    layouts: list[Buffer | None]  # of each part in the slot, if it has gaps
    places: list[int]  # where each part's packed bytes are
    element: Any  # if it is not None, the library gets the packed bytes themselves, as items of this datatype
    lender: HostBuffer | None  # whose memory it uses, having the same bytes
    users: int  # of its own memory

    def __init__(self, argument: Argument, shape: int) -> None:
        self.argument, self.shape = argument, shape
        self._measure()

    def _measure(self) -> None:
        part: Buffer
        self.argument.lay_out()
        self.loads, self.delivers, self.base = self.argument.reads, self.argument.writes, self.argument.whole.address
        for part in self.argument.parts:
            self.nbytes += part.nbytes

    def section(self, first: int, nbytes: int) -> HostBuffer:
        """One of its own for some whole items of a row."""
        size: int = self.argument.plan.size
        section = HostBuffer(self.argument.section(first // size, min(nbytes, self.nbytes - first) // size), self.shape)
        section.loads = self.loads
        return section

    def allocate(self) -> None:
        argument: Argument = self.argument
        offset: int
        count: int
        plan: TypePlan
        part: Buffer
        low: int = 1 << 62 if argument.rows else 0
        high: int = -low
        gappy: int = 0
        self.users, job.engaged = 1, True
        if self.element is not None:
            self.slot = _pools.bounce(self.nbytes, argument.gpu)
            self.base, self.layouts, self.places = self.slot.address - argument.rows[0][0], [None], [self.slot.address]
            return
        for index in range(len(argument.rows)):
            offset, count, plan = argument.rows[index]
            part = argument.parts[index]
            low, high = min(low, offset + plan.lowest(count)), max(high, offset + plan.highest(count))
            # A user's operation is handed whole extents, and may write their padding.
            if argument.reduces and not argument.absolute:
                low, high = min(low, offset), max(high, offset + count * plan.extent)
            gappy += part.nbytes if argument.whole.contiguous and not part.contiguous else 0
        low = low // _MARGIN * _MARGIN
        # Some calls reject a null address even for no items.
        length: int = (
            high - low + (_MARGIN if gappy or high == low or not argument.plan or not argument.plan.dense else 0)
        )
        self.slot = _pools.bounce(length, argument.gpu if gappy < self.nbytes else None)
        self.base = self.slot.address - low
        if gappy:
            self.packed = _pools.bounce(gappy, argument.gpu)
        self._place_parts()

    def _place_parts(self) -> None:
        argument: Argument = self.argument
        plan: TypePlan
        part: Buffer
        layout: Buffer | None
        packed: int = 0 if self.packed is None else self.packed.address
        self.layouts, self.places = [], []
        for index in range(len(argument.rows)):
            part, plan, layout = argument.parts[index], argument.rows[index][2], None
            if argument.whole.contiguous and not part.contiguous:
                layout = Buffer()
                layout.set_like(part, self.base - argument.whole.address)
                layout.place_runs()
                self.places.append(packed)
                packed += part.nbytes
            else:  # not always the lowest offset: MPICH's true bounds take in a datatype's empty members
                self.places.append(self.base + argument.rows[index][0] + plan.one.address)
            self.layouts.append(layout)

    def spec(self) -> object:
        """On the array's own memory, unless any has been allocated."""
        argument: Argument = self.argument
        if self.shape == AS_GIVEN:
            return argument.spec_at(self.base)
        offset, count, _ = argument.rows[0] if argument.rows else (0, 0, None)
        if self.element is not None:
            return [MPI.buffer.fromaddress(self.base + offset, self.nbytes), self.element]
        memory = MPI.buffer.fromaddress(self.base + offset, max(0, count * argument.plan.extent))
        return memory if self.shape == AS_MEMORY else [memory, count // argument.number, argument.datatype]

    def _move(self, first: int, nbytes: int, gather: bool, group: Group | None) -> None:
        """Starts the copies if it has a group, and does the CPU's part of a scatter. Else does that of a gather."""
        part: Buffer
        layout: Buffer | None
        for index in range(len(self.places)):
            part, layout = self.argument.parts[index], self.layouts[index]
            offset: int = max(first, 0)
            length: int = min(first + nbytes, part.nbytes) - offset
            address: int = self.places[index] + offset
            first -= part.nbytes
            if length > 0 and layout is not None and gather == (group is None):
                layout.move_on_host(offset, length, address, not gather)
            if length > 0 and group is not None:
                slot: Slot = cython.cast(Slot, self.slot if layout is None else self.packed)
                group.adopt(_copies.copy(part, offset, length, slot.region, address, gather))

    def start_gather(self, first: int, nbytes: int, group: Group) -> None:
        self._move(first, nbytes, True, group)

    def finish_gather(self, first: int, nbytes: int) -> None:
        if self.packed is not None:
            self._move(first, nbytes, True, None)

    def start_scatter(self, first: int, nbytes: int, group: Group) -> None:
        self._move(first, nbytes, False, group)

    def gather_in_stream_order(self, group: Group) -> bool:
        """Of all of it, without waiting for the stream first. False if that cannot be done."""
        slot: Slot = cython.cast(Slot, self.packed or self.slot)
        parts: list[Buffer] = self.argument.parts
        return len(parts) == 1 and _copies.gather_in_stream_order(parts[0], slot.region, self.places[0], group)

    def borrow_if_equal(self, other: HostBuffer) -> bool:
        """Once both rows are loaded, for calls that only read them. With the engine locked."""
        if other.slot is None or not 0 < self.nbytes == other.nbytes or self.argument.plan is not other.argument.plan:
            return False
        ours: int = self.places[0]
        theirs: int = other.places[0]
        if self.element != other.element or memcmp(
            cython.cast(cython.p_void, ours), cython.cast(cython.p_void, theirs), self.nbytes
        ):
            return False
        self.release()
        self.lender, self.base = other, other.base + other.argument.rows[0][0] - self.argument.rows[0][0]
        other.users += 1
        return True

    def held_bytes(self) -> int:
        return (0 if self.slot is None else self.slot.size) + (0 if self.packed is None else self.packed.size)

    def forget_array(self) -> None:
        """Once a row is loaded, if it is not delivered."""
        self.argument.array = self.argument.whole = self.argument.parts = None  # type: ignore[assignment]

    def release(self) -> None:
        owner: HostBuffer = self.lender or self
        self.lender = None
        owner.users -= 1
        if owner.users > 0:
            return
        if owner.slot is not None:
            owner.slot.release()
        if owner.packed is not None:
            owner.packed.release()
        owner.slot = owner.packed = None


def _check_whole_items(argument: Argument) -> None:
    extent: int = argument.plan.extent
    nbytes: int = argument.whole.nbytes - (argument.displacements or 0) * extent
    if argument.counts is None and nbytes and (nbytes < 0 or extent <= 0 or nbytes % (extent * argument.number)):
        raise ValueError(
            f"message: cannot infer count, {nbytes} bytes are not {argument.number} equal row(s) of {extent}-byte items"
        )


def row_for(spec: Any, delivers: bool, reduces: bool = False, partitions: int = 0) -> HostBuffer | None:
    """None if the library can use the spec as it is. The array's stream has then been awaited."""
    if _specs.is_plain_host(spec, delivers):
        return None
    argument: Argument = new_argument(not delivers, delivers, reduces, partitions or 1, EQUAL)
    argument.read(spec, None, partitions > 0)
    # A window takes no operation of gpumpi's, so the library would combine the elements as integers.
    if reduces and (kind := float16.kind_of(argument.datatype)) in float16.substitutes:
        raise TypeError(f"this MPI library has no datatype for elements of the type {kind!r}: name one")
    _check_whole_items(argument)
    buffer: Buffer = argument.all_blocks()
    # The host can use managed memory once the kernels are done with it, but those of a partition are yet to come.
    reachable: bool = buffer.gpu is None or (buffer.managed and not partitions)
    if reachable and argument.whole.contiguous and (argument.absolute or (buffer.nbytes and argument.is_readable())):
        with progress:
            _copies.await_stream(buffer)
        return None
    return HostBuffer(argument, AS_ROW)
