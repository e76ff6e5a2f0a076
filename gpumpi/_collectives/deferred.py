# cython: language_level=3
"""A nonblocking call, which returns before its vote is in. If that is declined, a round posts the library's call."""

from typing import Any

from cython.cimports.gpumpi._collectives import c_board
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._collectives.execution import Execution, failure_of
from gpumpi._collectives.failures import Dependents
from gpumpi._collectives.methods import Method
from gpumpi._collectives.sequence import Sequence
from gpumpi._collectives.staging import Staging
from gpumpi._library.calls import mpi
from gpumpi._p2p.matching import Claim, communicators

_UNCAST: int = 0
_VOTING: int = 1
_AWAITING_STREAMS: int = 2
_GATHERING: int = 3


class Deferred(Execution):
    """Its first members wait for the streams as they were at the call."""

    method: Method | None  # None for a call without buffers, which is not counted
    call: Any
    comm: object
    claim: Claim | None  # the library must not free the communicator before it has got the call
    staging: Staging | None  # None if no blanks can stand for arrays that could not be read
    stance: int
    weight: int
    phase: int
    dependents: Dependents | None  # once it has failed

    def __init__(self, sequence: Sequence, comm: Any, name: str, call: Any, staging: Staging | None) -> None:
        self.sequence, self.name, self.call, self.staging = sequence, name, call, staging
        self.comm = MPI.Comm.fromhandle(comm.handle)  # the program's own object may be cleared
        self.watched_streams = True
        mpi.clear_status(self.status())

    def queue(self) -> None:
        """With the engine locked."""
        self.claim = Claim(communicators.get(self.comm))
        self.begin()
        self.sequence.enqueue(self, self.sequence.undecided)
        self.sequence.advance_at_once()

    def decide(self) -> bool:
        if not self._go_on():
            return False
        self.claim = None
        return True

    def _go_on(self) -> bool:
        try:
            if self.phase == _UNCAST:
                is_open: bool = self.method is not None and self.sequence.cast(self.method, self.stance, self.weight)
                if self.method is not None and self.staging is not None:
                    self.staging.call = self.sequence.latest_call()
                self.phase = _VOTING if is_open else _AWAITING_STREAMS
            if self.phase == _VOTING and self._count():
                return True
            return self.phase != _VOTING and self._post()
        except Exception as error:
            self._give_up(error)
            return True

    def _count(self) -> bool:
        assert self.sequence.ballot is not None
        outcome: int = self.sequence.ballot.outcome()
        if outcome == c_board.AGREED:
            self.sequence.enqueue(self, self.sequence.running)
            self._drop_staging()
        elif outcome >= c_board.GIVEN_UP:
            counters.leave_to_library("another rank has declined")
            self.phase = _AWAITING_STREAMS
        elif outcome != c_board.UNDECIDED:
            self._give_up(failure_of(outcome, self.name))
        return c_board.UNDECIDED < outcome < c_board.GIVEN_UP

    def _post(self) -> bool:
        staging: Staging | None = self.staging
        if self.waiting:
            return False
        if staging is None:
            self._give_up(self.error)
            return True
        if self.phase == _AWAITING_STREAMS:
            self.phase = _GATHERING
            self.sequence.moves += 1
            staging.fail(self.error)
            staging.gather(True)
        if staging.waiting:
            return False
        if staging.error is not None and not self._has_warned(staging):
            return False
        staging.finish_gathering()
        staging.post(self.call, self.comm)
        self.adopt(staging)
        self.seal()
        return True

    def _has_warned(self, staging: Staging) -> bool:
        """Whether it may join the call though its input is worthless. Raises its failure if it never may."""
        assert staging.error is not None and staging.call is not None and self.method is not None
        if self.sequence.ballot is None:
            raise staging.error
        if self.dependents is None:
            self.dependents = Dependents(self.method, self.sequence.team, self.comm, staging)
        if (will_raise := self.dependents.ask(staging.call)) is False:
            self.sequence.expect_repeat()
            raise staging.error
        return will_raise is True

    def _drop_staging(self) -> None:
        """Copies may still be running, so it releases its memory when it has finished."""
        if self.staging is not None:
            self.staging.begin()
            self.staging.seal()

    def _give_up(self, error: BaseException | None) -> None:
        self.fail(error)
        self._drop_staging()
        self.seal()
