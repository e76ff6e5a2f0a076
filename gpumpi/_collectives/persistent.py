# cython: language_level=3
"""Persistent collectives. Their ranks agree once, and each start follows the arrays and streams as they are then."""

from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._collectives.execution import Execution
from gpumpi._collectives.failures import Dependents
from gpumpi._collectives.methods import Method
from gpumpi._collectives.plan import Plan
from gpumpi._collectives.proposals import Proposal
from gpumpi._collectives.sequence import Sequence
from gpumpi._collectives.staging import Staging
from gpumpi._core.completion import Persistent
from gpumpi._core.job import job
from gpumpi._core.operation import Operation
from gpumpi._device.cuda import DeviceError
from gpumpi._library.calls import find_symbol

# mpi4py's own, without gpumpi's hooks.
_Allreduce: Any = MPI.Comm.Allreduce
_Dup: Any = MPI.Comm.Dup
_Free: Any = MPI.Comm.Free


class Library:
    has_persistent_forms: bool
    # Before MPICH 5, and in its descendants, some read their buffers when they are made, or fail at a second start.
    has_faulty_forms: bool

    def __init__(self) -> None:
        vendor, version = MPI.get_vendor()
        self.has_persistent_forms = find_symbol("MPI_Allreduce_init") != 0
        is_faulty: bool = vendor in ("Intel MPI", "MVAPICH") or (vendor == "MPICH" and version < (5,))
        self.has_faulty_forms = self.has_persistent_forms and is_faulty

    def needs_repeats(self, comm: object, is_staged: bool) -> bool:
        """Collective. Whether a persistent call is made as nonblocking ones. One on host arrays is left alone."""
        if not self.has_faulty_forms:
            return not self.has_persistent_forms
        if not job.all_use_gpumpi:
            if is_staged:
                raise NotImplementedError(
                    "this MPI library's persistent collectives are faulty, and with GPUMPI_PROTOCOLS=eager gpumpi "
                    "cannot have the other ranks go round them: use the nonblocking form, or MPICH 5"
                )
            return False
        votes = np.array([is_staged, 0], np.int64)
        for _ in range(2):  # on an intercommunicator, a result is that of the other group
            _Allreduce(comm, votes[:1], votes[1:], MPI.MAX)
            votes[0] = votes.max()
        return votes[0] != 0


library = Library()


class PersistentOnGpu(Persistent):
    """It has a sequence of its own, since requests may be started in another order on each rank."""

    sequence: Sequence
    proposal: Proposal
    plan: Plan  # of the coming start, or else of the latest that could be planned
    failure: Exception | None

    def __init__(self, sequence: Sequence, proposal: Proposal, plan: Plan) -> None:
        self.sequence, self.proposal, self.plan = sequence, proposal, plan

    def prepare(self, previous: Persistent | None) -> None:
        try:
            self.proposal.staging.renew()
            self.plan, self.failure = self.proposal.plan(self.sequence.team), None
            self.plan.refuse_capture()
        except DeviceError as error:
            self.failure = error

    def start(self) -> Operation:
        execution: Execution = Execution()
        execution.prepare(self.sequence, self.plan)
        execution.begin()
        execution.fail(self.failure)
        execution.watch_streams()
        self.sequence.enqueue(execution, self.sequence.running)
        return execution

    def __del__(self) -> None:
        self.sequence.retire()


class OnMirrors(Persistent):
    """The library makes each start on mirrors that stay. After a failure the rank warns the others, and takes part."""

    first: Staging
    coming: Staging | None
    name: int  # with `number`, the call that has made it
    number: int
    starts: int
    dependents: Dependents | None  # None if the communicator has no name
    doom: Exception | None  # the failure for which the request was made on blanks

    def __init__(self, staging: Staging, method: Method, comm: Any, sequence: Sequence) -> None:
        self.first, self.name, self.number = staging, sequence.name, sequence.calls
        if sequence.ballot is not None:
            self.dependents = Dependents(method, sequence.team, comm, staging)
        self.first.keep_stand_ins()

    def prepare(self, previous: Persistent | None) -> None:
        if self.coming is not None and self.coming.error is not None:  # the others have been warned of that start
            return
        coming: Staging = self.first.again()
        call = coming.call = self.name, self.number, self.starts + 1
        try:
            try:
                if self.doom is not None:
                    raise self.doom.with_traceback(None)
                self.first.renew()
                coming.prepare(True)
            except (DeviceError, MemoryError) as error:
                if self.dependents is None or not self.dependents.warn(call):
                    raise
                coming.fail(error)
        except BaseException:
            coming.give_up()
            raise
        self.coming = coming

    def post(self, staging: Staging) -> None:
        raise NotImplementedError

    def start(self) -> Operation:
        assert self.coming is not None
        started: Staging = self.coming
        self.coming = None
        self.post(started)
        self.starts += 1
        started.inner = started.inner, self  # which thus outlives a request that is freed while it is active
        return started

    def __del__(self) -> None:
        if self.first is not None and not MPI.Is_finalized():
            self.free()
            self.first.release()

    def free(self) -> None:
        raise NotImplementedError


class StagedPersistent(OnMirrors):
    """The library's own persistent request, so other ranks may use plain mpi4py."""

    inner: Any

    def __init__(self, staging: Staging, method: Method, comm: Any, sequence: Sequence) -> None:
        OnMirrors.__init__(self, staging, method, comm, sequence)
        self.inner = self.first.enter(method.plain, comm)

    def post(self, staging: Staging) -> None:
        MPI.Prequest.Start(self.inner)
        staging.begin_with(self.inner)

    def free(self) -> None:
        if self.inner is not None:
            self.inner.Free()


class Repeated(OnMirrors):
    """For a library without persistent collectives: each start is a nonblocking call on a duplicate communicator."""

    call: Any
    comm: Any

    def __init__(self, staging: Staging, method: Method, comm: Any, sequence: Sequence) -> None:
        staging.arguments.pop("info", None)
        OnMirrors.__init__(self, staging, method, comm, sequence)
        self.first.freeze()
        self.call, self.comm = method.nonblocking, _Dup(MPI.Comm(comm))

    def post(self, staging: Staging) -> None:
        staging.post(self.call, self.comm)

    def free(self) -> None:
        if self.comm is not None:
            _Free(self.comm)
