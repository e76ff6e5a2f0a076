# cython: language_level=3
"""Runs a collective on the GPU if all ranks vote for that, and otherwise through the library."""

from typing import Any

from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.gpumpi._collectives.agreement import c_block
from cython.cimports.gpumpi._core import c_registry
from mpi4py import MPI

from gpumpi._base.counters import Counters, counters
from gpumpi._base.settings import settings
from gpumpi._buffers.argument import Argument
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms import select
from gpumpi._collectives.algorithms.exports import Exporter, exporter
from gpumpi._collectives.algorithms.nccl import Cliques, NcclCall, cliques, group_of, limit_for, nccl_call
from gpumpi._collectives.arguments import Arguments, new_arguments
from gpumpi._collectives.deferred import Deferred
from gpumpi._collectives.execution import Execution, failure_of, note_absence
from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.ordering import Sequence, Sequences, sequences
from gpumpi._collectives.persistent import PersistentOnGpu, Repeated, StagedPersistent, library_forms
from gpumpi._collectives.plan import Plan, Unsuited
from gpumpi._collectives.signatures import Signature
from gpumpi._core.completion import Completion, completion
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import Job, job
from gpumpi._core.progress import Progress, progress
from gpumpi._core.registry import registry
from gpumpi._core.team import Team
from gpumpi._device.cuda import DeviceError
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.matching import Communicator, Communicators, communicators
from gpumpi._p2p.neighbours import neighbours
from gpumpi._staging.call import StagedCall

_cliques: Cliques = cliques
_communicators: Communicators = communicators
_completion: Completion = completion
_counters: Counters = counters
_exporter: Exporter = exporter
_job: Job = job
_limits: Limits = limits
_copies: Copies = copies
_progress: Progress = progress
_sequences: Sequences = sequences
_ALWAYS_STAGED: bool = settings.collectives == "staged"
_MAY_HAND_OVER: bool = settings.collectives != "gpu"
_LARGE_BROADCAST: int = select.LARGE_BROADCAST
# A nonblocking call that is sure to be staged waits for a copy of this size, if its stream is idle.
_COPIED_AT_ONCE: int = 256 << 10
_DECLINED: str = "another rank has declined"


def _suits_library(argument: Argument | None, communicator: Communicator) -> bool:
    """A CUDA-aware library is sure to take plain blocks, where it only has to send them."""
    if argument is None or not argument.needs_staging():
        return True
    if not argument.is_dense() or (argument.reads and argument.writes):
        return False
    with _progress:
        control_inbox.read_all()
        if argument.gpu is not None:
            _copies.copier_for(argument.gpu)
        return neighbours.library_can_map(argument.whole, communicator.node_ranks())


class Dispatch:
    """The way of one call."""

    comm: Any
    communicator: Communicator
    sequence: Sequence
    signature: Signature
    arguments: Arguments
    plan: Plan
    reason: str | None  # why it does not run on the GPU
    nccl: NcclCall | None
    wish: int  # for NCCL, if this rank can give it the call
    staged: StagedCall | None
    has_agreed: bool  # or has told the others of its failure

    def _read(self, values: list[Any], stream: object) -> None:
        communicator: Communicator = self.communicator
        self.arguments = new_arguments(self.signature, values, communicator.local_size)
        if self.signature.along_edges:
            self.arguments.edges = (*self.comm.inoutedges, self.comm.topology == MPI.CART)
        try:
            self.arguments.read(communicator.rank, communicator.size, communicator.is_inter, stream)
            self.arguments.refuse_capture()
        except DeviceError:
            self._report_unreadable()
            raise
        self.reason = self._obstacle()
        if self.reason is None:
            try:
                self.plan = self.arguments.plan(self.sequence.team)
            except Unsuited as unsuited:
                self.reason = unsuited.args[0]

    def _report_unreadable(self) -> None:
        """Within a node the vote tells the other ranks with device arrays, who would otherwise wait."""
        if (
            self.sequence.node is not None
            and _sequences.active
            and (self.signature.blocking or self.signature.persistent)
        ):
            with _progress:
                self.has_agreed = self.sequence.vote(self.signature.name, c_registry.UNREADABLE) != c_block.DECLINED

    def _hands_over(self) -> bool:
        return (
            _job.aware_collectives
            and self.signature.may_hand_over
            and _suits_library(self.arguments.sent, self.communicator)
            and _suits_library(self.arguments.received, self.communicator)
        )

    def _wishes_for_nccl(self) -> bool:
        """MPI promises no order of nonblocking calls between communicators, so NCCL gets none."""
        sequence: Sequence = self.sequence
        team: Team = sequence.team
        self.nccl = nccl_call(self.arguments, team.rank, limit_for(team.spans_nodes, team.size))
        if self.nccl is not None and not self.nccl.packs and not self.nccl.unpacks:
            sequence.group = sequence.group or group_of(team.world_ranks)
            self.wish = _cliques.wish(sequence.group, self.nccl.either().gpu)
        return self.wish != 0

    def _await_stream(self, buffer: Buffer | None) -> None:
        """Before the vote, so that no kernel of NCCL's has to wait for a rank's other work."""
        try:
            if buffer is not None:
                _copies.complete(_copies.watch_stream(buffer))
        except (DeviceError, MemoryError):  # gpumpi's own ways tell all ranks of that
            self.wish = 0

    def _obstacle(self) -> str | None:
        if _ALWAYS_STAGED:
            return "GPUMPI_COLLECTIVES is staged"
        if self.communicator.is_inter:
            return "the communicator is an intercommunicator"
        if self.sequence.agreement is None or not _sequences.active:
            return _job.no_tokens_reason or "the communicator has no name that its ranks share"
        if self.signature.blocking and self._wishes_for_nccl():
            return None
        if self.sequence.node is not None and _exporter.has_ways():
            return None
        if (
            self.signature.equal_blocks
            and not self.signature.persistent
            and self.arguments.weight() <= _limits.staged > 0
        ):
            return "the call is small"
        # Such a library may have a quicker way between nodes. Within one, it has none.
        return (
            "the library is CUDA-aware"
            if self.sequence.node is None and _MAY_HAND_OVER and self._hands_over()
            else None
        )

    def _vote(self, vote: int) -> bool:
        """With the engine locked."""
        outcome: int = self.sequence.vote(self.signature.name, vote, self.wish)
        self.has_agreed = outcome != c_block.DECLINED
        if outcome == c_block.DECLINED:
            self.reason = _DECLINED
        elif outcome != c_block.AGREED:
            raise failure_of(outcome, self.signature.name)
        return outcome == c_block.AGREED

    def _staged_call(self) -> StagedCall:
        staged: StagedCall = self.arguments.staged_call()
        self.staged, self.has_agreed = staged, False
        staged.hands_over = len(staged.buffers) > 0 and self._hands_over()
        if self.arguments.on_gpu():
            _counters.leave_to_library(self.reason)
            _counters.collectives["aware" if staged.hands_over else "staged"] += not self.signature.persistent
        return staged

    def _run_by_nccl(self) -> bool:
        """It is called with the engine locked, and other threads get their turns meanwhile."""
        _progress.leave()
        try:
            return self.nccl is not None and _cliques.run(self.nccl, self.sequence.group, self.sequence.wish, self.plan)
        finally:
            _progress.enter()

    def _run_on_gpu(self) -> bool:
        """False if the vote is declined."""
        sequence: Sequence = self.sequence
        execution: Execution = Execution.__new__(Execution)
        execution.prepare(sequence, self.plan)
        execution.left_to_caller = (
            self.signature.role == c_roles.BCAST and self.plan.block >= _LARGE_BROADCAST and self.plan.team.size > 1
        )
        interruption: BaseException | None = None
        _progress.enter()
        try:
            if self.wish and self.nccl is not None:
                self._await_stream(self.nccl.source)
                if self.nccl.target is not None and (
                    self.nccl.source is None or self.nccl.source.stream != self.nccl.target.stream
                ):
                    self._await_stream(self.nccl.target)
            if not self._vote(self.plan.digest()):
                return False
            if sequence.wish and self._run_by_nccl():
                return True
            execution.begin()
            if sequence.running or self.plan.has_per_thread_stream():
                execution.watch_streams()
            sequence.enqueue(execution, sequence.running)
            sequence.advance_at_once()
            try:
                _progress.wait(execution)
            except BaseException as error:
                if not execution.left_to_caller:
                    raise
                interruption = error  # the call may not be able to go on without this thread
                _progress.wait(execution)
        finally:
            _progress.leave()
        if execution.needs_caller:
            _progress.presence.deaf += 1
            try:
                select.run_large_broadcast(sequence, self.plan, execution.error)
            finally:
                _progress.presence.deaf -= 1
        if interruption is not None:
            raise interruption
        if execution.error is not None:
            raise execution.error
        return True

    def _run(self) -> None:
        if self.reason is not None or not self._run_on_gpu():
            self._staged_call().run(self.signature.original, self.comm, self.arguments.by_name())

    def _start(self) -> Any:
        deferred: Deferred = Deferred.__new__(Deferred)
        if _sequences.active and not _ALWAYS_STAGED and self.reason != Unsuited.ARGUMENTS:
            _progress.enter()
            try:
                deferred.watch(self.sequence, self.arguments)
                if self.reason is None:
                    deferred.prepare(self.sequence, self.plan)
                is_slow: bool = self.arguments.on_gpu() and self.arguments.longest() > _COPIED_AT_ONCE
                if self.reason is None or self.sequence.undecided or deferred.waiting or is_slow:
                    if self.reason is not None and self.arguments.on_gpu():
                        _counters.leave_to_library(self.reason)
                    deferred.queue(self.comm, self.communicator)
                    return _completion.request_for(deferred)
            finally:
                _progress.leave()
        staged: StagedCall = self._staged_call()
        if not staged.buffers:
            return staged.enter(self.signature.original, self.comm, self.arguments.by_name())
        return staged.invoke_nonblocking(self.signature.original, self.comm, self.arguments.by_name())

    def _agree_once(self) -> Sequence | None:
        """The request's own line is claimed first, so a second vote on that finds all. It brings the teams' numbers."""
        team: Team = self.sequence.team
        own: Sequence = Sequence(0)
        self.sequence.settle(False)
        parent = c_registry.line_at(self.sequence.line)
        line: int = registry.claim_line(
            c_registry.child_name(parent.name, 2, parent.number - self.sequence.interrupted)
        )
        try:
            with _progress:
                if self._vote(self.plan.digest()) and line:
                    own.enrol(line, Team(team.rank, team.world_ranks, team.node_of))
            if own.line and own.agrees(self.signature.name, 0):
                return own
        except BaseException:
            own.retire() if own.line else registry.release_line(line)
            raise
        own.retire() if own.line else registry.release_line(line)
        self.reason = _DECLINED
        return None

    def _all_can_repeat(self) -> bool:
        """A rank with host arrays makes the library's faulty request, which nothing else can match."""
        if self.sequence.agreement is None or not _sequences.active:
            return False
        with _progress:
            return self.sequence.vote(self.signature.name, c_registry.LEAST_DIGEST) == c_block.AGREED

    def _persist(self) -> Any:
        own: Sequence | None
        received: Argument | None = self.arguments.received
        is_staged: bool = self.arguments.is_staged(self.arguments.sent) or self.arguments.is_staged(received)
        is_refused: bool = self.reason == Unsuited.ARGUMENTS and not library_forms.exist
        repeats: bool = not library_forms.exist and not is_refused
        if library_forms.are_faulty and (is_staged or self.reason is None):
            repeats = self._all_can_repeat()
            if not repeats and is_staged:
                raise NotImplementedError(
                    "this MPI library's persistent collectives are faulty, and gpumpi can go round them only if all "
                    "ranks have device arrays and vote: use the nonblocking form, or MPICH 5"
                )
        if self.reason is None and (own := self._agree_once()) is not None:
            return _completion.persistent_request(PersistentOnGpu(own, self.arguments, self.plan))
        if repeats:
            self.arguments.freeze(True)
            if self.sequence.line:  # no wrapper is going to count this call
                self.sequence.count_as_declined()
        staged: StagedCall = self._staged_call()
        if not repeats and not staged.buffers and not (received is not None and received.whole.written):
            return staged.enter(self.signature.original, self.comm, self.arguments.by_name())
        return _completion.persistent_request(
            (Repeated if repeats else StagedPersistent)(self.arguments, staged, self.comm)
        )


def dispatch(signature: Signature, comm: object, values: list[Any], stream: object) -> Any:
    call: Dispatch = Dispatch.__new__(Dispatch)
    call.comm, call.communicator, call.signature = comm, _communicators.get(comm), signature
    call.sequence = _sequences.of(call.communicator)
    try:
        call._read(values, stream)
        if signature.blocking:
            return call._run()
        return call._persist() if signature.persistent else call._start()
    except Exception as error:
        if not call.has_agreed and (call.staged is None or not call.staged.entered):
            note_absence(error)
        raise
