# cython: language_level=3
"""Puts the two sides of a call where the node's other ranks can get at them."""

import cython
from cython.cimports.gpumpi._collectives import c_roles

from gpumpi._base.settings import settings
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.plan import Plan, Side
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._device.gpu import Gpu
from gpumpi._memory.exports import Exports, Span, exports
from gpumpi._memory.granules import Loan
from gpumpi._memory.pool import Pool, Slot
from gpumpi._memory.pools import CHUNK_SLOT, Pools, pools
from gpumpi._memory.regions import Region
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.peers import Peers, peers
from gpumpi._p2p.protocols.p2p import DirectSend, Outbox
from gpumpi._p2p.protocols.registry import PROTOCOLS
from gpumpi._p2p.selection import Selector, selector

_job: Job = job
_exports: Exports = exports
_limits: Limits = limits
_peers: Peers = peers
_pools: Pools = pools
_copies: Copies = copies
_selector: Selector = selector
_direct: DirectSend = cython.cast(DirectSend, next(each for each in PROTOCOLS if type(each) is DirectSend))
_outbox: Outbox = cython.cast(Outbox, next(each for each in PROTOCOLS if type(each) is Outbox))
# Each size of slot takes a slab of its own, which all ranks then map.
_LEAST_SLOT: int = 256 << 10


class Exporter:
    shares: bool  # `shared` is allowed

    def __init__(self) -> None:
        self.shares = "shared" in settings.protocols

    def has_ways(self) -> bool:
        """Whether data can pass between the ranks of a node without the library."""
        return self.shares or _outbox.allowed

    def export(self, plan: Plan, in_reach: bool) -> bool:
        """False if the call must travel in messages. Even so, a large side that cannot be mapped stays hidden."""
        gpu: Gpu | None = plan.gpu
        if gpu is None:
            return True
        _copies.copier_for(gpu)
        if _limits.profile is not _selector.profile:
            _limits.load()
        first: str | None = _selector.first
        maps: bool = in_reach and _outbox.allowed and (first is None or first == "p2p")
        if self.shares and (first is None or first == "shared") and not plan.is_chunk:
            if not gpu.contested and plan.larger_side() <= _limits.host_in_turns:
                self._hear_of_neighbours(plan)
            if plan.larger_side() <= (
                _limits.host_side_by_side if maps and not gpu.contested else _limits.host_in_turns
            ):
                shared: Pool = _pools.shared
                if self._pack(plan.source, shared, gpu, False) and self._pack(plan.target, shared, gpu, False):
                    return True
                self.withdraw(plan)
        if not maps:
            return False
        # Only where each element of the result comes from the same place in the inputs can it replace one.
        needs_copy: bool = plan.overwrites and (plan.sizes is not None or plan.signature.role == c_roles.ALLTOALL)
        pool: Pool = _pools.chunks(gpu) if plan.is_chunk else _pools.outbox(gpu)
        may_share: bool = not needs_copy and not (plan.is_chunk and plan.sizes is not None)
        is_shared: bool = may_share and self._share(plan.source, plan)
        if not is_shared and not self._pack(plan.source, pool, gpu, plan.is_chunk) and needs_copy:
            return True
        # A rank pulls a chunk that only moves straight into its array.
        if not self._share(plan.target, plan) and (plan.signature.reduces or not plan.is_chunk):
            self._pack(plan.target, pool, gpu, plan.is_chunk)
        return True

    def _hear_of_neighbours(self, plan: Plan) -> None:
        """A round seldom looks for control messages while no transfer is under way."""
        if not _peers.get(plan.team.world_ranks[(plan.team.rank + 1) % plan.team.size]).gpu:
            control_inbox.read_all()

    def _share(self, side: Side, plan: Plan) -> bool:
        """The array itself, if its blocks are contiguous and lie in an allocation that has an IPC handle."""
        part: Buffer
        region: Region | None = None
        for part in side.parts:
            if not part.nbytes or (region is not None and part.contiguous and part.allocation_id == region.identity):
                continue
            if region is None and part.lacks_context:
                return plan.shows_granules and self._share_span(side, part, plan.lends)
            if region is not None or not _direct.allowed or not _direct.suits(part, _peers.get(_job.rank)):
                return False
            region = part.allocation
        side.region = region
        return True

    def _share_span(self, side: Side, first: Buffer, lends: bool) -> bool:
        part: Buffer
        low: int = first.address
        high: int = low
        for part in side.parts:
            if part.nbytes and not part.contiguous:
                return False
            if part.nbytes:
                low, high = min(low, part.address), max(high, part.address + part.nbytes)
        span: Span | None = _exports.span_under(first, low, high, first.address) if _direct.allowed else None
        side.region = span.lend() if span is not None and lends else span
        return side.region is not None

    def _pack(self, side: Side, pool: Pool, gpu: Gpu, is_chunk: bool) -> bool:
        largest: int = CHUNK_SLOT if is_chunk else pool.slab_size
        if not side.nbytes:
            return True
        if side.nbytes > largest or (pool is not _pools.shared and _outbox.refusal is not None):
            return False
        slot: Slot | None = pool.acquire(
            largest if is_chunk or side.nbytes > _LEAST_SLOT else min(_LEAST_SLOT, largest), gpu
        )
        if slot is None:
            return False
        slot.region.pin(gpu)
        if not _outbox.export(slot.region, gpu):
            slot.release()
            return False
        side.slot, side.region = slot, slot.region
        return True

    def withdraw(self, plan: Plan) -> None:
        self._withdraw(plan.source)
        self._withdraw(plan.target)

    def _withdraw(self, side: Side) -> None:
        if side.slot is not None:
            side.slot.release()
        elif isinstance(side.region, Loan):
            side.region.close()
        side.slot = side.region = None


exporter = Exporter()


def copy_side(side: Side, gather: bool, group: Group) -> None:
    """Between its parts and its slot, if it has one. The streams have been awaited."""
    part: Buffer
    if side.slot is None:
        return
    address: int = side.slot.address
    for part in side.parts:
        if part.nbytes:
            group.adopt(_copies.copy(part, 0, part.nbytes, side.slot.region, address, gather))
            address += part.nbytes
