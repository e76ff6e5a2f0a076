# cython: language_level=3
"""Host memory that the library gets in place of an array. It keeps the user's datatype, and is copied by ranges."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.libc.string import memcmp
from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import TypePlan, TypePlans, type_plans
from gpumpi._buffers.spec import Specs, specs
from gpumpi._collectives import halves
from gpumpi._collectives.mirror import Mirror, Part, Use
from gpumpi._core.operation import Group
from gpumpi._core.progress import progress
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import Pools, pools
from gpumpi._p2p.posting import Poster, poster

_specs: Specs = specs
_plans: TypePlans = type_plans
_poster: Poster = poster
_pools: Pools = pools
# Room on both sides of a spread-out item: it stays aligned, and the library may touch the padding of a pair type.
_MARGIN: int = 64


class StandIn:
    """Ranges are in bytes of the packed message. Copies start with the engine locked."""

    buffer: Buffer
    datatype: Any
    plan: TypePlan
    first: int  # it stands for the message's bytes from here
    nbytes: int
    loads: bool  # it is filled from the array before the call
    delivers: bool  # it is copied to the array after the call
    bare: bool  # the call takes memory, and not a spec
    blocks: int  # the count in its spec is that of one among so many
    whole: Buffer  # the array, in which the items start at `skip`
    skip: int
    absolute: bool
    base: int
    packed: Slot | None
    # A datatype with gaps crosses PCIe packed, and the CPU spreads it out for the library.
    spread: Slot | None
    layout: Buffer | None
    lender: StandIn | None  # whose memory it uses, having the same bytes
    users: int  # of its own memory

    def __init__(self, buffer: Buffer, datatype: Any, plan: TypePlan, loads: bool, delivers: bool) -> None:
        self.buffer, self.datatype, self.plan, self.nbytes = buffer, datatype, plan, buffer.nbytes
        self.loads, self.delivers, self.blocks = loads, delivers, 1

    def count(self) -> int:
        return self.nbytes // self.plan.size if self.nbytes else 0

    def section(self, first: int, nbytes: int) -> StandIn:
        """A stand-in of its own for some whole items."""
        section: StandIn = StandIn(self.buffer, self.datatype, self.plan, self.loads, self.delivers)
        section.first, section.nbytes = first, min(nbytes, self.nbytes - first)
        return section

    def renew(self) -> Buffer:
        """For a persistent request: the array as it is now, with the stream that is current now."""
        if self.nbytes:
            self.whole = _specs.renew(self.whole, False)
            self.buffer = _specs.describe_part(self.whole, self.skip, self.count(), self.plan, self.absolute)
        return self.buffer

    def allocate(self) -> None:
        # Some calls reject a null address even for no items.
        self.packed = _pools.bounce(max(self.nbytes, 1), self.buffer.gpu)
        self.base, self.users = self.packed.address, 1
        if self.nbytes and not self.plan.dense:
            low: int = self.plan.lowest(self.count()) // _MARGIN * _MARGIN
            self.spread = _pools.bounce(self.plan.highest(self.count()) - low + _MARGIN, None)
            self.base, self.layout = self.spread.address - low, Buffer()
            self.plan.lay_over(self.layout, self.base, self.count())
            self.layout.place_runs()

    def argument(self) -> object:
        """What mpi4py gets."""
        memory = MPI.buffer.fromaddress(self.base, max(0, self.count() * self.plan.extent))
        return memory if self.bare else [memory, self.count() // self.blocks, self.datatype]

    def _copy(self, offset: int, length: int, gather: bool, group: Group) -> None:
        packed: Slot | None = self.packed
        if packed is not None and length > 0:
            address: int = packed.address + offset
            group.adopt(_poster.copy(self.buffer, self.first + offset, length, packed.region, address, gather))

    def _rearrange(self, offset: int, length: int, pack: bool) -> None:
        if self.layout is not None and self.packed is not None and length > 0:
            self.layout.move_on_host(offset, length, self.packed.address + offset, pack)

    def start_gather(self, offset: int, length: int, group: Group) -> None:
        self._copy(offset, length, True, group)

    def finish_gather(self, offset: int, length: int) -> None:
        self._rearrange(offset, length, False)

    def start_scatter(self, offset: int, length: int, group: Group) -> None:
        self._rearrange(offset, length, True)
        self._copy(offset, length, False, group)

    def borrow_if_equal(self, other: StandIn) -> bool:
        """Once both are loaded, for calls that only read them. With the engine locked."""
        if self.packed is None or other.packed is None or self.nbytes != other.nbytes or self.plan is not other.plan:
            return False
        ours, theirs = cython.cast(cython.p_void, self.packed.address), cython.cast(cython.p_void, other.packed.address)
        if memcmp(ours, theirs, self.nbytes):
            return False
        self.release()
        self.lender, self.base = other, other.base
        other.users += 1
        return True

    def forget_array(self) -> None:
        """Once it is loaded, if it is not delivered."""
        self.whole = self.buffer = None  # type: ignore[assignment]

    def release(self) -> None:
        owner: StandIn = self.lender or self
        self.lender = None
        owner.users -= 1
        if owner.users > 0:
            return
        if owner.packed is not None:
            owner.packed.release()
        if owner.spread is not None:
            owner.spread.release()
        owner.packed = owner.spread = None


def _check_whole_items(mirror: Mirror, plan: TypePlan, blocks: int) -> None:
    nbytes: int = mirror.whole.nbytes - (mirror.displacements or 0) * plan.extent
    if mirror.counts is None and nbytes and (nbytes < 0 or plan.extent <= 0 or nbytes % (plan.extent * blocks)):
        raise ValueError(
            f"message: cannot infer count, {nbytes} bytes are not {blocks} equal row(s) of {plan.extent}-byte items"
        )


def stand_in_for(spec: Any, delivers: bool, reduces: bool = False, partitions: int = 0) -> StandIn | None:
    """None if the library can use the spec as it is. The array's stream has then been awaited."""
    if _specs.is_plain_host(spec):
        return None
    blocks: int = partitions or 1
    mirror: Mirror = Mirror(spec, Use("", not delivers, delivers, blocks), reduces, None)
    # A window takes no operation of gpumpi's, so the library would combine the elements as integers.
    if reduces and (half := halves.half_of(mirror.datatype)) in halves.stand_ins:
        raise TypeError(f"this MPI library has no datatype for elements of the type {half!r}: name one")
    plan: TypePlan = _plans.get(mirror.datatype)
    _check_whole_items(mirror, plan, blocks)
    part: Part | None = mirror.parts[0] if mirror.parts else None
    buffer: Buffer = Buffer() if part is None else part.buffer
    # The host can use managed memory once the kernels are done with it, but those of a partition are yet to come.
    reachable: bool = buffer.gpu is None or (buffer.managed and not partitions)
    if reachable and mirror.whole.contiguous and (mirror.absolute or (part and _specs.is_readable(mirror.whole))):
        with progress:
            _poster.await_stream(buffer)
        return None
    stand_in: StandIn = StandIn(buffer, mirror.datatype, plan, not delivers, delivers)
    stand_in.whole, stand_in.absolute, stand_in.blocks = mirror.whole, mirror.absolute, blocks
    stand_in.skip = 0 if part is None else part.first - plan.one.address
    return stand_in
