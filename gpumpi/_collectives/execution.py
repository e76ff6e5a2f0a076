# cython: language_level=3
"""Runs a call that all ranks have agreed on. The rounds of progress take it from state to state."""

from __future__ import annotations

import cython
from cython.cimports.gpumpi._collectives.agreement import c_block

from gpumpi._base.counters import Counters, counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.agreement.node import NodeAgreement
from gpumpi._collectives.algorithms.direct import Direct
from gpumpi._collectives.algorithms.exports import copy_side
from gpumpi._collectives.algorithms.select import schedule_for
from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.ordering import Entry, Sequence
from gpumpi._collectives.plan import Plan, Side
from gpumpi._core.copies import Copies, copies
from gpumpi._device.cuda import DeviceError
from gpumpi._library.calls import Mpi, mpi
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import UNBOUNDED

_counters: Counters = counters
_limits: Limits = limits
_mpi: Mpi = mpi
_copies: Copies = copies

# Each state is left once the members that it has started are done, and from `_READY` to `_DONE` all ranks too.
_QUEUED: int = 0
_AWAITING_STREAMS: int = 1
_GATHERING: int = 2
_WORKING: int = 3
_READY: int = 4
_MAPPED: int = 5
_DONE: int = 6
_SCATTERING: int = 7
_FINISHING: int = 8


def note_absence(error: BaseException) -> None:
    if isinstance(error, (DeviceError, MemoryError)):
        error.add_note("This rank has not taken part in the collective, and the others wait until it calls again.")


def failure_of(outcome: int, name: str) -> Exception:
    if outcome == c_block.SPOILED:
        return DeviceError(f"CUDA has failed on another rank's array in {name}")
    return ValueError(f"the ranks disagree on this {name}: their calls, sizes, roots, types or operations differ")


class Execution(Entry):
    """After a failure it goes on through its states, so that no other rank is stranded."""

    sequence: Sequence
    plan: Plan  # the call, or the chunk of it that is running
    whole: Plan | None  # the call, once it runs in chunks
    offset: int  # of the running chunk in each block
    direct: Direct
    watched_streams: bool
    error_flags: int
    lends: bool  # a rank has asked for the descriptors of virtual memory
    worked: bool
    left_to_caller: bool  # a large blocking `Bcast` has ways of its own, which a round cannot take
    needs_caller: bool

    def prepare(self, sequence: Sequence, plan: Plan) -> None:
        self.sequence, self.plan, self.name = sequence, plan, plan.signature.name
        _mpi.clear_status(self.status())
        if sequence.node is not None and sequence.direct is None:
            sequence.direct = Direct(sequence.node)
        self.direct = cython.cast(Direct, sequence.direct)

    def watch_streams(self) -> None:
        """From the thread that has made the call, or while that waits."""
        seen: list[int] = []
        self.watched_streams = True
        self._watch(self.plan.source, seen)
        self._watch(self.plan.target, seen)

    def _watch(self, side: Side, seen: list[int]) -> None:
        part: Buffer
        for part in side.parts:
            if part.nbytes and part.stream not in seen:
                seen.append(part.stream)
                try:
                    self.adopt(_copies.watch_stream(part))
                except (DeviceError, MemoryError) as error:
                    self.fail(error)

    def proceed(self) -> bool:
        while not self.waiting:
            if self.state == _FINISHING:
                self.seal()
                return True
            if _READY <= self.state <= _DONE:
                error_flags: int = cython.cast(NodeAgreement, self.sequence.node).error_flags()
                if error_flags < 0:
                    return False
                self.error_flags |= error_flags
            try:
                self._step()
            except Exception as error:
                self.fail(error)
        return False

    def _step(self) -> None:
        """It enters the next state before it does what may fail."""
        state: int = self.state
        if state == _QUEUED:
            self._begin()
        elif self.sequence.node is None:
            self._run_schedule()
        elif state == _AWAITING_STREAMS:
            self.state = _GATHERING
            if self.error is None:
                copy_side(self.plan.source, True, self)
                self._flush()
        elif state == _GATHERING:
            self.direct.publish()
            self._reach(_READY, c_block.READY_STAGE)
        elif state in (_READY, _MAPPED):
            self._work()
        elif state == _WORKING:
            self._reach(_DONE, c_block.DONE_STAGE)
        elif state == _DONE:
            self._deliver()
        else:
            self.state = _FINISHING
            self.direct.end()
            if self.whole is not None and not self.error_flags:
                self._begin_chunk(self.offset + self.plan.divisible_length())

    def _begin_chunk(self, offset: int) -> None:
        assert self.whole is not None
        if offset == self.whole.divisible_length():
            _counters.collectives["chunked"] += 1
            return
        self.plan, self.offset = self.whole.chunk(offset, _limits.chunk), offset
        self._begin_again()

    def _begin_again(self) -> None:
        self.state, self.error_flags, self.worked, self.watched_streams = _QUEUED, 0, False, True

    def _begin(self) -> None:
        self.state = _AWAITING_STREAMS
        if self.direct is not None:
            self.direct.begin(self.plan, self.lends)
        if self.watched_streams:
            return
        source: Side = self.plan.source
        is_simple: bool = len(source.parts) == 1 and self.plan.has_one_stream()
        slot: Slot | None = source.slot if is_simple else None
        if slot is not None and _copies.gather_in_stream_order(source.part(0), slot.region, slot.address, self):
            self.state = _GATHERING
        else:
            self.watch_streams()

    def _flush(self) -> None:
        if self.waiting and self.plan.gpu is not None:
            _copies.copier_for(self.plan.gpu).outbound.flush()
            _copies.copier_for(self.plan.gpu).inbound.flush()

    def _reach(self, state: int, stage: int) -> None:
        self.state = state
        self.error_flags |= c_block.FAILED * (self.error is not None)
        cython.cast(NodeAgreement, self.sequence.node).reach(stage, self.error_flags, self.direct.descriptor)

    def _work(self) -> None:
        state: int = self.state
        self.state = _WORKING
        if self.error_flags or (state == _READY and not self.direct.survey()):
            return
        if state == _READY and self.direct.overwrites:
            # Once a rank has overwritten input, the call could not start again another way.
            self.error_flags |= self.direct.work(None)
            self._reach(_MAPPED, c_block.MAPPED_STAGE)
            return
        self.worked = True
        self.error_flags |= self.direct.work(self)
        self._flush()

    def _deliver(self) -> None:
        self.state = _SCATTERING
        if self.error_flags & c_block.NEVER_IN_REACH:
            cython.cast(NodeAgreement, self.sequence.node).out_of_reach = True
        if self.error_flags & c_block.NO_GRANULES:
            cython.cast(NodeAgreement, self.sequence.node).hide_granules()
        if self.error_flags & c_block.FAILED:
            self.fail(failure_of(c_block.SPOILED, self.name))
        elif self.error_flags & c_block.TOO_LONG:
            self.fail(ValueError(f"the ranks disagree on this {self.name}: a block is longer than its place"))
        elif self.error_flags or not self.worked:
            self.direct.end()
            self._try_another_way()
        else:
            _counters.collectives["host" if self.direct.on_host else "mapped"] += self.whole is None
            copy_side(self.plan.target, False, self)
            self._flush()

    def _try_another_way(self) -> None:
        """Virtual memory is lent, and then hidden. Chunks serve hidden arrays, and messages take what is left."""
        if self.error_flags & (c_block.WANTS_LOAN | c_block.NO_GRANULES):
            self.lends = True
            self._begin_again()
            return
        if self.whole is not None:
            self.plan, self.whole = self.whole.chunk(self.offset, UNBOUNDED), None
        elif not self.error_flags and self.direct.all_described and self.plan.divisible_length():
            self.whole = self.plan
            self._begin_chunk(0)
            return
        self._run_schedule()

    def _run_schedule(self) -> None:
        self.state = _FINISHING
        self.needs_caller = self.left_to_caller
        if not self.needs_caller:
            self.adopt(schedule_for(self.plan, self.error).start())
