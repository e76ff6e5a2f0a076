# cython: language_level=3
"""Runs a collective on the GPU if all ranks vote for that, and otherwise through the library."""

from typing import Any

import cython
import numpy as np
from cython.cimports.gpumpi._collectives import c_board, c_roles
from mpi4py import MPI

from gpumpi._base.counters import Counters, counters
from gpumpi._base.settings import settings
from gpumpi._collectives import broadcast
from gpumpi._collectives.bare import Bare
from gpumpi._collectives.deferred import Deferred
from gpumpi._collectives.execution import Execution, failure_of
from gpumpi._collectives.exposure import Exposer, exposer
from gpumpi._collectives.limits import PATIENCE, Limits, limits
from gpumpi._collectives.methods import Method
from gpumpi._collectives.mirror import Mirror, Use, is_in_place
from gpumpi._collectives.persistent import OnMirrors, PersistentOnGpu, Repeated, StagedPersistent, library
from gpumpi._collectives.plan import Plan, Unsuited
from gpumpi._collectives.proposals import Proposal
from gpumpi._collectives.sequence import MerelyLate, Sequence, Sequences, sequences
from gpumpi._collectives.staging import Staging
from gpumpi._core.completion import completion
from gpumpi._core.job import Job, job
from gpumpi._core.progress import Progress, progress
from gpumpi._core.receipts import spoiled_calls
from gpumpi._core.team import Team
from gpumpi._library.calls import Mpi, mpi
from gpumpi._p2p.library_requests import refuse_if_unattended
from gpumpi._p2p.matching import communicators
from gpumpi._p2p.posting import Poster, poster

_counters: Counters = counters
_exposer: Exposer = exposer
_job: Job = job
_limits: Limits = limits
_mpi: Mpi = mpi
_poster: Poster = poster
_progress: Progress = progress
_sequences: Sequences = sequences
_spoiled_calls: dict[object, Exception] = spoiled_calls
_ndarray: object = np.ndarray
_ALWAYS_STAGED: bool = settings.collectives == "staged"
_MAY_HAND_OVER: bool = settings.collectives != "gpu"
_SHORTEST_BROADCAST: int = broadcast.SMALLEST
# A nonblocking call that is sure to be staged waits for a copy of this size, if its stream is idle.
_COPIED_AT_ONCE: int = 256 << 10
# A call waits so much longer for an absent rank, so that staging it takes a small part of the wait.
_PATIENCE_FOR_A_BYTE: int = 10  # nanoseconds
_USUAL_PATIENCE: int = PATIENCE
_BAD_ARGUMENTS = (TypeError, ValueError, LookupError, BufferError, OverflowError, NotImplementedError)
_ARGUMENT_CLASSES = (MPI.ERR_ROOT, MPI.ERR_OP, MPI.ERR_TYPE, MPI.ERR_COUNT, MPI.ERR_BUFFER, MPI.ERR_ARG)


def _after_error(sequence: Sequence, error: BaseException, entered: bool) -> None:
    """Of a declined call. Unless it has taken part in the library's, the other ranks are still waiting for that."""
    sequence.voting, sequence.roll_call = None, 0
    if isinstance(error, MPI.Exception):
        entered = entered and error.Get_error_class() not in _ARGUMENT_CLASSES
    if not entered or isinstance(error, _BAD_ARGUMENTS):
        sequence.expect_repeat()


def _bytes_in(spec: Any, blocks: int) -> int:
    if type(spec) is _ndarray:
        return spec.nbytes
    mirror: Mirror = Mirror(spec, Use("", True, False, blocks), False, None)
    return sum([count * plan.size for _, count, plan in mirror.blocks])


def weigh(method: Method, sequence: Sequence, send: object, receive: object) -> int:
    """The size of the larger array on any rank, if that can matter to the way of the call."""
    if sequence.ballot is None or not method.equal_blocks or (sequence.board is not None and _exposer.has_ways()):
        return 0
    size: int = sequence.team.size
    role: int = method.role
    try:
        if role == c_roles.BCAST:
            return _bytes_in(send, 1)
        if method.reduces:
            return _bytes_in(
                receive if is_in_place(send) else send, size if role == c_roles.REDUCE_SCATTER_BLOCK else 1
            )
        one, many = (receive, send) if role == c_roles.SCATTER else (send, receive)
        return _bytes_in(many, size) if role >= c_roles.ALLGATHER or is_in_place(one) else _bytes_in(one, 1) * size
    except _BAD_ARGUMENTS:  # mpi4py will raise
        return 0


def _broadcasts(method: Method, comm: Any, spec: object, root: object, stream: object) -> bool:
    """A large blocking `Bcast` has ways of its own, which every rank takes, wherever its array lies."""
    if method.role != c_roles.BCAST or not method.blocking:
        return False
    if type(spec) is _ndarray and cython.cast(object, spec).nbytes < _SHORTEST_BROADCAST:
        return False
    if not broadcast.broadcast(comm, spec, root, stream):
        return False
    _sequences.get(comm).leave_library()
    return True


def on_host(
    method: Method, comm: Any, send: object, receive: object, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """A call that mpi4py makes as it is. The rank votes against the GPU, and goes on."""
    sequence: Sequence | None = _sequences.find(comm) if _sequences.active else None
    if sequence is not None:
        sequence.decline(method, 0 if sequence.board is not None else weigh(method, sequence, send, receive))
    try:
        if method.role == c_roles.BCAST and send is not None:
            root: object = positional[1] if len(positional) > 1 else keywords.get("root", 0)
            if _broadcasts(method, comm, send, root, None):
                return None
        request: object = _mpi.call_method(method.plain, comm, positional, keywords)
        if sequence is not None and method.blocking:
            sequence.leave_library()
        elif sequence is not None:
            sequence.add_receipt(request)
        return request
    except BaseException as error:
        if sequence is not None:
            _after_error(sequence, error, True)
        raise


def must_queue(method: Method, comm: object) -> bool:
    """Whether a nonblocking call has to wait behind others, or may have to raise, even if it needs nothing else."""
    if method.blocking:
        return False
    if _spoiled_calls or method.persistent or not _sequences.busy:
        return len(_spoiled_calls) > 0
    sequence: Sequence | None = _sequences.find(comm)
    return sequence is not None and len(sequence.undecided) > 0


def leave_unwatched(comm: object) -> None:
    """Before a call whose request is the library's own, and is meant for plain mpi4py."""
    sequence: Sequence | None = _sequences.find(comm)
    if sequence is not None:
        sequence.unwatched = sequence.calls + len(sequence.undecided) + 1


def _obstacle(method: Method, sequence: Sequence, weight: int) -> str | None:
    if _ALWAYS_STAGED:
        return "GPUMPI_COLLECTIVES is staged"
    if sequence.ballot is None or not _sequences.active:
        return _job.no_tokens_reason or "the communicator has no name that its ranks share"
    in_messages: bool = sequence.board is None or not _exposer.has_ways()
    if in_messages and method.equal_blocks and not method.persistent and weight <= _limits.staged and _limits.staged:
        return "the call is small"
    return None


def _hands_over(method: Method, sequence: Sequence) -> bool:
    """A CUDA-aware library may have a quicker way between nodes. Within one, it has none."""
    return (
        _MAY_HAND_OVER
        and _job.aware_collectives
        and method.may_hand_over
        and method.blocking
        and sequence.board is None
    )


def _vote(sequence: Sequence, plan: Plan, weight: int) -> str | None:
    """Returns why the call is not agreed on, if it is not."""
    patience: int = _limits.patience
    patience += _PATIENCE_FOR_A_BYTE * plan.larger_side() if patience else 0
    outcome: int = sequence.vote(plan.method, plan.digest(), weight, patience)
    if outcome == c_board.GIVEN_UP:
        sequence.voting = plan.method
        sequence.roll_call = (patience or _USUAL_PATIENCE) if plan.synchronises() else 0
        return "a rank was absent for long"
    if outcome == c_board.DECLINED:
        return "another rank has declined" if sequence.has_cast else "no vote was due"
    if outcome != c_board.AGREED:
        raise failure_of(outcome, plan.method.name)
    return None


def _run(sequence: Sequence, plan: Plan, weight: int, agreed: bool) -> str | None:
    """Returns why the call has not been made, if it has not."""
    execution: Execution = Execution.__new__(Execution)
    execution.prepare(sequence, plan)
    execution.left_to_caller = plan.method.role == c_roles.BCAST and not _sequences.in_messages
    _progress.enter()
    try:
        if not agreed and (reason := _vote(sequence, plan, weight)) is not None:
            return reason
        execution.begin()
        if sequence.running or plan.has_per_thread_stream():
            execution.watch_streams()
        sequence.enqueue(execution, sequence.running)
        sequence.advance_at_once()
        _poster.complete(execution)
    finally:
        _progress.leave()
    return None if execution.worked else "the call is small"


def run_bare(bare: Bare, comm: Any, sequence: Sequence) -> bool:
    """False if the call is left to the mirrors, and has not been counted."""
    plan: Plan
    method: Method = bare.method
    weight: int = bare.weight()
    if _hands_over(method, sequence):
        return False
    try:
        plan = bare.plan(sequence.team)
    except Unsuited:
        return False
    reason: str | None = _obstacle(method, sequence, weight)
    if reason is not None:
        sequence.decline(method, weight)
    elif (reason := _run(sequence, plan, weight, False)) is None:
        return True
    entered: bool = True
    try:
        if weight < _SHORTEST_BROADCAST or not _broadcasts(method, comm, bare.arrays[0], bare.root, None):
            entered = False
            _counters.leave_to_library(reason)
            bare.stage(comm, sequence)
    except MerelyLate:
        _run(sequence, plan, weight, True)
    except BaseException as error:
        _after_error(sequence, error, entered or bare.entered)
        raise
    return True


def report_unreadable(method: Method, comm: Any) -> None:
    """CUDA has failed on this rank's array. Within a node the vote tells the others, who would otherwise wait."""
    sequence: Sequence | None = _sequences.find(comm) if _sequences.active else None
    if sequence is None:
        return
    sequence.owes_call = True
    if sequence.board is not None and (method.blocking or method.persistent):
        with _progress:
            if sequence.vote(method, c_board.UNREADABLE, 0, 0) >= c_board.GIVEN_UP:
                sequence.expect_repeat()


def start_behind(sequence: Sequence, comm: Any, call: Any) -> Any:
    """A nonblocking call without buffers."""
    deferred: Deferred = Deferred(sequence, comm, call.__name__, call, Staging([], {}, False, None))
    with _progress:
        deferred.queue()
    return completion.request_for(deferred)


class Choice:
    """The way of one call whose arguments have been read into mirrors."""

    method: Method
    comm: Any
    staging: Staging
    sequence: Sequence
    weight: int
    reason: str | None  # why it does not run on the GPU
    proposal: Proposal
    plan: Plan

    def __init__(self, method: Method, comm: Any, staging: Staging, send: object, receive: object) -> None:
        self.method, self.comm, self.staging, self.sequence = method, comm, staging, _sequences.get(comm)
        self.weight = weigh(method, self.sequence, send, receive)
        self.reason = _obstacle(method, self.sequence, self.weight)
        if self.reason is None and _hands_over(method, self.sequence) and self.staging.suits_library(comm):
            self.reason = "the library is CUDA-aware"
        if self.reason is None:
            try:
                self.proposal = Proposal(method, comm, staging)
                self.plan = self.proposal.plan(self.sequence.team)
            except Unsuited as unsuited:
                self.reason = unsuited.args[0]
        staging.refuse_capture()

    def _decline(self) -> None:
        if _sequences.active:
            self.sequence.decline(self.method, self.weight)

    def _count_reason(self) -> None:
        if self.staging.on_gpu:
            _counters.leave_to_library(self.reason)

    def run(self, send: object, stream: object) -> None:
        if self.reason is not None:
            self._decline()
        else:
            self.reason = _run(self.sequence, self.plan, self.weight, False)
            if self.reason is None:
                return
        entered: bool = True
        try:
            if not _broadcasts(self.method, self.comm, send, self.staging.arguments.get("root", 0), stream):
                entered = False
                self._count_reason()
                # Without the cast, Cython wraps the method in a C function of the wrong type, which GCC 14 refuses.
                leave = cython.cast(object, self.sequence).leave_library
                self.staging.run(self.method.plain, self.comm, self.method.may_hand_over, leave)
        except MerelyLate:
            _run(self.sequence, self.plan, self.weight, True)
        except BaseException as error:
            _after_error(self.sequence, error, entered or self.staging.entered)
            raise

    def start(self) -> Any:
        if _sequences.active and not _ALWAYS_STAGED and self.reason != Unsuited.ARGUMENTS:
            deferred: Deferred = Deferred(self.sequence, self.comm, self.method.name, self.method.plain, self.staging)
            with _progress:
                self.staging.watch_streams(deferred)
                is_quick: bool = not self.staging.on_gpu or self.staging.longest() <= _COPIED_AT_ONCE
                if self.reason is None or self.sequence.undecided or deferred.waiting or not is_quick:
                    self._defer(deferred)
                    return completion.request_for(deferred)
        self._decline()
        self._count_reason()
        try:
            self.staging.call = self.sequence.latest_call()
            if not self.staging.is_needed() and not _spoiled_calls:
                return self._leave_to_library()
            refuse_if_unattended(communicators.get(self.comm))
            return self.staging.start(self.method.plain, self.comm)
        except BaseException as error:
            _after_error(self.sequence, error, self.staging.entered)
            raise

    def _leave_to_library(self) -> Any:
        if communicators.get(self.comm).has_twin:
            self.sequence.unwatched = self.sequence.calls
        request = self.staging.enter(self.method.plain, self.comm)
        self.sequence.add_receipt(request)
        return request

    def _defer(self, deferred: Deferred) -> None:
        self.staging.freeze()
        deferred.method, deferred.weight = self.method, self.weight
        if self.reason is None:
            deferred.prepare(self.sequence, self.plan)
            deferred.stance = self.plan.digest()
        else:
            self._count_reason()
        deferred.queue()

    def _agree_once(self) -> Sequence | None:
        """The second vote, on the request's own sequence, finds its lines and the numbers of its teams."""
        team: Team = self.sequence.team
        with _progress:
            outcome: int = self.sequence.vote(self.method, self.plan.digest(), 0, 0)
            if outcome == c_board.AGREED:
                own: Sequence = Sequence()
                own.enrol(
                    self.sequence.name_child("request"), self.comm, Team(team.rank, team.world_ranks, team.node_of)
                )
                if own.vote(self.method, c_board.LEAST_DIGEST, 0, 0) == c_board.AGREED:
                    return own
                own.retire()
            elif outcome < c_board.GIVEN_UP:
                raise failure_of(outcome, self.method.name)
        self.reason = "another rank has declined"
        return None

    def make_request(self, doom: Exception | None) -> Any:
        """`doom` is the failure for which it is made on blanks."""
        own: Sequence | None
        staged: OnMirrors
        if self.reason is not None:
            self._decline()
        elif (own := self._agree_once()) is not None:
            return completion.persistent_request(PersistentOnGpu(own, self.proposal, self.plan))
        self._count_reason()
        try:
            is_staged: bool = self.staging.is_needed() or doom is not None
            is_refused: bool = self.reason == Unsuited.ARGUMENTS and not library.has_persistent_forms
            if not is_refused and library.needs_repeats(self.comm, is_staged):
                staged = Repeated(self.staging, self.method, self.comm, self.sequence)
            elif is_staged or _spoiled_calls or self.staging.has_counted_writes():
                staged = StagedPersistent(self.staging, self.method, self.comm, self.sequence)
            else:
                return self._leave_to_library()
            staged.doom = doom
            return completion.persistent_request(staged)
        except BaseException as error:
            _after_error(self.sequence, error, False)
            raise
