# cython: language_level=3
"""The engine's lock and its round of progress, which every waiting thread and the progress thread run."""

from collections.abc import Callable

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.gpumpi._base.c_task import nanoseconds
from cython.cimports.gpumpi._core import c_presence
from cython.cimports.gpumpi._core.c_presence import Presence

from gpumpi._copying.fences import Epoch, epoch
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Operation, Unannounced, unannounced
from gpumpi._device.gate import Gate, gate
from gpumpi._device.gpu import Gpus, gpus
from gpumpi._library.calls import Mpi, mpi
from gpumpi._library.poller import Poller, receives
from gpumpi._memory.disposal import Disposal, disposal
from gpumpi._memory.remote import Mappings, mappings

_mpi: Mpi = mpi
_disposal: Disposal = disposal
_epoch: Epoch = epoch
_mappings: Mappings = mappings
_gate: Gate = gate
_gpus: Gpus = gpus
_job: Job = job
_unannounced: Unannounced = unannounced
_receives: Poller = receives

# After this long a waiting rank lets others have its core: there may be more ranks than cores.
_SPIN_NANOSECONDS: int = 100_000
_ROUNDS_BETWEEN_CHECKS: int = 32
_ROUNDS_BETWEEN_ANNOUNCEMENTS: int = 4096

# The phases of a round. What other ranks wait for goes first: a rank that is behind finds its peers'
# messages there already, and they would stand idle while it worked through those.
GATHER, RECEIVE, COLLECT, SEND, SCATTER = range(0, 500, 100)


class Source:
    """Something that each round polls. It runs no interpreted code, in which a signal handler could interrupt it."""

    phase: int  # sources are polled in this order; add a little to a phase to come later within it
    resting: bool  # it has said that it has nothing to do, so rounds pass it by

    def poll(self) -> bool:
        """Returns whether anything happened."""
        raise NotImplementedError

    def has_work(self) -> bool:
        """Whether it needs rounds though no operation is outstanding. Asked only if it was registered so."""
        return False


class Progress:
    sources: list[Source]
    lasting_sources: list[Source]
    chores: list[Callable[[], None]]  # the progress thread does each a few times a second, without the lock
    presence: Presence
    # A ticket lock, whose counters the GIL guards: fair to other threads, and free when there are none.
    next_ticket: int
    serving: int
    owner: int
    depth: int
    capture_mode: int  # the owner's own, while it is relaxed
    thread: int  # the progress thread
    departures_seen: int  # by it
    in_round: bool
    rounds: int
    idle_rounds: int
    idle_since: int

    def __init__(self) -> None:
        self.sources, self.lasting_sources, self.chores = [], [], []

    def register(self, source: Source, phase: int, outlasts_operations: bool = False) -> None:
        source.phase = phase
        self.sources.insert(len([other for other in self.sources if other.phase <= phase]), source)
        if outlasts_operations:
            self.lasting_sources.append(source)

    def has_work(self) -> bool:
        if _job.outstanding or _unannounced.count:
            return True
        for source in self.lasting_sources:
            if not cython.cast(Source, source).resting and cython.cast(Source, source).has_work():
                return True
        return False

    def lock(self) -> None:
        me: int = PyThread_get_thread_ident()
        if self.depth and self.owner == me:  # a finaliser or a signal handler
            self.depth += 1
            return
        ticket: int = self.next_ticket
        self.next_ticket += 1
        while self.serving != ticket:
            with cython.nogil:
                c_presence.sched_yield()
        self.owner, self.depth = me, 1
        self.capture_mode = _gpus.relax_thread() if _job.aware else -1
        _mpi.count_threads(0 if me == self.thread else 1 + (self.thread != 0))

    def unlock(self) -> None:
        self.depth -= 1
        if not self.depth:
            if self.capture_mode >= 0:
                _gpus.restore_thread(self.capture_mode)
            self.serving += 1

    def enter(self) -> None:
        self.presence.inside += 1
        _epoch.serial += 1
        self.lock()

    def leave(self) -> None:
        self.presence.inside -= 1
        if self.has_work():
            c_presence.note_departure(cython.address(self.presence))
        else:
            self.presence.busy = False
        if _mappings.has_dead:
            self.presence.wanted = True
            c_presence.unpark(cython.address(self.presence))
        self.unlock()
        # A call that leaves nothing outstanding is the better moment, but a receive may stay posted for good.
        if _disposal.overdue > (_job.outstanding > 0) and not self.depth:
            _disposal.run()

    def __enter__(self) -> None:
        """For calls that are not made for each message."""
        self.enter()

    def __exit__(self, *exception: object) -> None:
        self.leave()

    def poll(self) -> bool:
        """One round, with the lock held. Returns whether anything happened.

        A source is in the middle of its step when it calls out, so within a round this does nothing.
        """
        progressed: bool = False
        if self.in_round:
            return False
        if _gate.has_one_connection and not _gate.locked:
            _gate.look_for_obstacles(False)
        self.rounds += 1
        self.in_round = True
        try:
            for source in self.sources:
                if not cython.cast(Source, source).resting:
                    progressed |= cython.cast(Source, source).poll()
        finally:
            self.in_round = _gate.locked = _gate.may_lock = False
        if _unannounced.count and not self.rounds % _ROUNDS_BETWEEN_ANNOUNCEMENTS:  # another thread may be waiting
            _unannounced.announce()
        return progressed

    def step(self) -> None:
        """One round of a wait. Other threads and Ctrl-C get their chance between rounds."""
        if self.in_round:
            raise RuntimeError(
                "a finaliser or a callback that runs during gpumpi's progress cannot wait for a transfer: "
                "wait for it before its array or its owner is dropped"
            )
        if self.poll():
            self.idle_rounds = 0
        else:
            self.idle_rounds += 1
        if self.depth > 1 or (self.next_ticket == self.serving + 1 and self.idle_rounds < _ROUNDS_BETWEEN_CHECKS):
            return
        self.unlock()
        try:
            if self.idle_rounds == _ROUNDS_BETWEEN_CHECKS:
                self.idle_since = nanoseconds()
            elif self.idle_rounds > _ROUNDS_BETWEEN_CHECKS and nanoseconds() - self.idle_since > _SPIN_NANOSECONDS:
                with cython.nogil:
                    c_presence.sched_yield()
            if not self.presence.deaf:
                PyErr_CheckSignals()
        finally:
            self.lock()

    def wait(self, operation: Operation) -> None:
        """With the lock held."""
        self.idle_rounds = 0
        while not operation.done:
            self.step()
            self.look_at(operation)

    def look_at(self, operation: Operation) -> None:
        """Behind thousands of idle receives, the round would be slow to reach this one."""
        if operation.watched and operation.receiving and _receives.first is not operation:
            _receives.test(operation)

    def await_absence(self, pause: int, longest: int) -> bool:
        """For the progress thread. False once it has to stop."""
        with cython.nogil:
            self.departures_seen = c_presence.await_absence(
                cython.address(self.presence), self.departures_seen, pause, longest
            )
        self.presence.wanted = False
        return not self.presence.stopping

    def take_over(self) -> bool:
        """For the progress thread: rounds until nothing more happens, or the caller is back."""
        progressed = False
        self.lock()
        try:
            # The caller may have come and gone while this thread waited for the GIL.
            while c_presence.is_unattended(cython.address(self.presence), self.departures_seen):
                _gate.look_for_obstacles(True)
                moved = self.poll()
                _unannounced.announce()
                if not moved:
                    break
                progressed = True
            self.presence.busy = self.has_work()
        finally:
            self.unlock()
        return progressed

    def prepare_thread(self) -> None:
        self.thread = PyThread_get_thread_ident()
        c_presence.sharpen_timers()

    def stop_thread(self) -> None:
        self.presence.stopping, self.thread = True, 0
        c_presence.unpark(cython.address(self.presence))


progress = Progress()
