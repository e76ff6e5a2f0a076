# cython: language_level=3
"""Persistent collectives. Their ranks agree once, and each start follows the arrays and streams as they are then."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpumpi._collectives.execution import Execution
from gpumpi._collectives.plan import Plan
from gpumpi._collectives.proposals import Proposal
from gpumpi._collectives.sequence import Sequence
from gpumpi._collectives.staging import Staging
from gpumpi._core.completion import Persistent
from gpumpi._core.operation import Operation
from gpumpi._library.calls import find_symbol

# mpi4py's own, without gpumpi's hooks.
_Dup: Any = MPI.Comm.Dup
_Free: Any = MPI.Comm.Free


class Library:
    has_persistent_forms: bool

    def __init__(self) -> None:
        self.has_persistent_forms = find_symbol("MPI_Allreduce_init") != 0


library = Library()


class StagedPersistent(Persistent):
    """The library's own persistent request on mirrors that stay, so other ranks may use plain mpi4py."""

    first: Staging
    staging: Staging  # of the coming start
    inner: Any

    def __init__(self, staging: Staging, call: Callable[..., MPI.Prequest], owner: object) -> None:
        self.first = staging
        self.inner = self.first.make_persistent(call, owner)

    def prepare(self, previous: Persistent | None) -> None:
        self.staging = self.first.again()

    def start(self) -> Operation:
        MPI.Prequest.Start(self.inner)
        self.staging.inner = self  # which thus outlives a request that is freed while it is active
        self.staging.begin_with(self.inner)
        started: Staging = self.staging
        self.staging = self.first
        return started

    def __del__(self) -> None:
        if not MPI.Is_finalized():
            if self.inner is not None:
                self.inner.Free()
            self.first.release()


class PersistentOnGpu(Persistent):
    """It has a sequence of its own, since requests may be started in another order on each rank."""

    sequence: Sequence
    proposal: Proposal
    plan: Plan | None  # of the coming start

    def __init__(self, sequence: Sequence, proposal: Proposal) -> None:
        self.sequence, self.proposal = sequence, proposal

    def prepare(self, previous: Persistent | None) -> None:
        self.proposal.staging.renew()
        self.plan = self.proposal.plan(self.sequence.team)
        self.plan.refuse_capture()

    def start(self) -> Operation:
        assert self.plan is not None
        execution: Execution = Execution()
        execution.prepare(self.sequence, self.plan)
        execution.begin()
        execution.watch_streams()
        self.sequence.enqueue(execution, self.sequence.running)
        return execution

    def __del__(self) -> None:
        self.sequence.retire()


class Repeated(Persistent):
    """For a library without persistent collectives: each start is a nonblocking call on a duplicate communicator."""

    call: Any
    comm: Any
    first: Staging
    staging: Staging  # of the coming start

    def __init__(self, staging: Staging, call: Callable[..., MPI.Request], comm: Any) -> None:
        self.first, self.call, self.comm = staging, call, _Dup(MPI.Comm(comm))
        staging.arguments.pop("info", None)
        self.first.freeze()
        self.first.keep_stand_ins()

    def prepare(self, previous: Persistent | None) -> None:
        self.staging = self.first.again()

    def start(self) -> Operation:
        started: Staging = self.staging
        self.staging = self.first
        started.arguments, started.library_op = self.first.arguments, self.first.library_op
        started.post(self.call, self.comm)
        started.inner = started.inner, self  # which thus outlives a request that is freed while it is active
        return started

    def __del__(self) -> None:
        if self.comm is not None and not MPI.Is_finalized():
            _Free(self.comm)
            self.first.release()
