# cython: language_level=3, boundscheck=False, wraparound=False
"""What a request stands for: something that finishes, with a status or an error."""

from __future__ import annotations

from typing import Any

import cython
from cython.cimports.gpumpi._base.c_task import replace_item
from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._copying.copier import Copier, Copy
from gpumpi._core.job import Job, job
from gpumpi._library import poller
from gpumpi._library.calls import Generalized, Mpi, mpi

_mpi: Mpi = mpi
_job: Job = job
# The head of a chain of generalized requests that were collected through gpumpi, and so never completed.
# They serve again as they are.
_pending: Generalized = Generalized.__new__(Generalized)


@cython.no_gc
@cython.cclass
class Operation(Copy):
    done: bool
    error: BaseException | None
    buffer: Buffer
    array: object  # the user's, if the buffer does not keep it alive
    copier: Copier | None  # None for a host buffer
    receiving: bool
    rejected: bool  # MPI would not post it, so its error belongs to the call and not to the wait
    parent: Operation | None
    generalized: Generalized | None  # the MPI request that stands for it
    place: int  # among the unannounced
    trace: Any

    def begin(self) -> None:
        _job.outstanding += 1

    def fail(self, failure: BaseException | None) -> None:
        """Keeps the first error. The operation still runs to its end, so that the peer is not stranded."""
        if self.error is None:
            self.error = failure

    def error_code(self) -> int:
        if self.error is None:
            return 0
        return self.error.error_code if isinstance(self.error, MPI.Exception) else MPI.ERR_OTHER

    def cancel(self) -> None:
        """Only a receive that has not matched can be cancelled."""

    def on_copied(self, failure: Exception | None) -> None:
        if failure is not None:
            self.fail(failure)
        self.finish()

    def abandon(self, error: BaseException) -> None:
        self.fail(error)
        if not self.done:
            self.finish()

    def on_child_finished(self, child: Operation) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        if self.slot is not None:
            self.vacate()
        self.done = True
        _job.outstanding -= 1
        if self.generalized is not None and not self.generalized.completed:
            self.announce() if self.generalized.exported else _unannounced.add(self)
        if self.trace is not None:
            self.trace()
        parent: Operation | None = self.parent
        if parent is not None:
            self.parent = None
            parent.on_child_finished(self)

    def announce(self) -> None:
        """Completes its generalized request, for a caller who waits in the library."""
        generalized: Generalized | None = self.generalized
        assert generalized is not None
        generalized.complete(self.status(), self.error_code())

    def take_request(self) -> int:
        """Returns the handle of a generalized request that stands for it from now on."""
        generalized: Generalized | None = _pending.next_spare
        if generalized is None:
            generalized = Generalized()
        else:
            _pending.next_spare, generalized.next_spare = generalized.next_spare, None
        self.generalized = generalized
        return generalized.handle

    def drop_request(self) -> None:
        generalized: Generalized | None = self.generalized
        if generalized is None:
            return
        self.generalized = None
        if generalized.completed:
            generalized.free()
            return
        if self.done:
            _unannounced.withdraw(self)
        generalized.exported = False
        generalized.next_spare, _pending.next_spare = _pending.next_spare, generalized


def free_pending_requests() -> None:
    generalized: Generalized | None
    while (generalized := _pending.next_spare) is not None:
        _pending.next_spare, generalized.next_spare = generalized.next_spare, None
        generalized.free()


class Unannounced:
    """Finished operations whose requests MPI still takes for pending.

    Nearly all are collected through gpumpi a moment later, and then their handles can be used
    again as they are. The rest are announced when the caller is away, or has been busy for long.
    """

    operations: list[Operation | None]  # only the first `used`: a list that shrinks and grows is reallocated
    used: int
    count: int

    def __init__(self) -> None:
        self.operations = []

    def add(self, operation: Operation) -> None:
        operation.place = self.used
        if self.used == len(self.operations):
            self.operations.append(operation)
        else:
            replace_item(self.operations, self.used, operation)
        self.used += 1
        self.count += 1

    def withdraw(self, operation: Operation) -> None:
        replace_item(self.operations, operation.place, None)
        self.count -= 1
        if not self.count:
            self.used = 0

    def announce(self) -> None:
        while self.count:
            self.used -= 1
            operation: Operation | None = cython.cast(Operation, self.operations[self.used])
            if operation is not None:
                self.withdraw(operation)
                operation.announce()


unannounced = Unannounced()
_unannounced: Unannounced = unannounced


@cython.no_gc
@cython.cclass
class Group(Operation):
    """Finishes when it has been sealed and all of its members have finished, with the first error among them."""

    waiting: int
    sealed: bool

    def adopt(self, member: Operation) -> None:
        if member.done:
            self.fail(member.error)
        else:
            member.parent = self
            self.waiting += 1

    def begin_with(self, request: object) -> None:
        """`on_message` is called when that request of the library's completes."""
        self.begin()
        self.request = _mpi.handle(request)
        poller.transfers.follow(self, -1)

    def seal(self) -> None:
        """From now on, only members that are still running bring new ones."""
        self.sealed = True
        if not self.waiting:
            self.conclude()

    def on_child_finished(self, child: Operation) -> None:
        self.fail(child.error)
        self.waiting -= 1
        if self.sealed and not self.waiting:
            self.conclude()

    def abandon(self, error: BaseException) -> None:
        self.fail(error)
        if not self.done:
            self.seal()

    def conclude(self) -> None:
        self.finish()


@cython.no_gc
@cython.cclass
class Pair(Group):
    """A send and a receive that finish as one, with the receive's status."""

    receive: Operation

    def join(self, send: Operation, receive: Operation) -> None:
        self.receive, self.copier = receive, receive.copier
        self.begin()
        self.adopt(receive)
        self.adopt(send)
        self.seal()

    def cancel(self) -> None:
        self.receive.cancel()

    def conclude(self) -> None:
        _mpi.copy_status(self.status(), self.receive.status())
        self.finish()


@cython.no_gc
@cython.cclass
class StreamWait(Operation):
    """Finishes when the work that was queued on its buffer's stream has."""

    def on_stream_ready(self, failure: Exception | None) -> None:
        self.on_copied(failure)
