# cython: language_level=3
"""Waiting for and testing any mix of gpumpi's, mpi4py's and null requests.

A gpumpi request is an mpi4py request with a generalized handle, whose payload is an operation.
"""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from gpumpi._engine.progress import Progress, progress
from gpumpi._library.calls import Mpi, mpi
from gpumpi._protocols.job import Job, job
from gpumpi._protocols.operation import Operation

_mpi: Mpi = mpi
_job: Job = job
_progress: Progress = progress
_Request: type = MPI.Request


class Persistent:
    """The payload of a persistent request."""

    active: Operation | None

    def start(self, same_call: bool) -> None:
        raise NotImplementedError


class Style:
    """A family of mpi4py's calls, for the requests that are mpi4py's own."""

    pickled: bool
    collects: bool  # or else it only looks
    test: Any
    wait: Any
    test_any: Any
    test_all: Any
    test_some: Any

    def __init__(self, test: str, wait: str, joint: str) -> None:
        self.pickled, self.collects = test == "test", bool(wait)
        self.test, self.wait = getattr(MPI.Request, test), getattr(MPI.Request, wait, None)
        self.test_any, self.test_all, self.test_some = [
            getattr(MPI.Request, test + joint + form) for form in ("any", "all", "some")
        ]


BUFFER, PICKLE, PEEK = Style("Test", "Wait", ""), Style("test", "wait", ""), Style("Get_status", "", "_")


class Completion:
    def attach(self, request: object, operation: Operation) -> None:
        """Raises at once what MPI refused at once."""
        if operation.rejected and operation.error is not None:
            raise operation.error
        _mpi.set_payload(request, operation)
        if not _job.threaded and not operation.done:
            self.attach_refusing_handle(request)
            return
        operation.outcome = _mpi.start_generalized(request)
        operation.handle = _mpi.handle(request)
        if operation.done:
            operation.announce()

    def attach_refusing_handle(self, request: object) -> None:
        """Plain mpi4py raises for it, where it could otherwise only hang or return early."""
        outcome: int = _mpi.start_generalized(request)
        _mpi.complete_generalized(_mpi.handle(request), outcome, _mpi.status_of(_mpi.empty_status), MPI.ERR_REQUEST)

    def is_ours(self, request: object) -> bool:
        if not isinstance(request, _Request):
            raise TypeError(f"expected an MPI.Request, got {type(request).__name__}")
        payload = _mpi.payload(request)
        return isinstance(payload, (Operation, Persistent)) and _mpi.handle(request) != _mpi.request_null

    def operation_of(self, request: object) -> Operation | None:
        """Of one of ours. None if it is inactive."""
        payload = _mpi.payload(request)
        if isinstance(payload, Persistent):
            persistent: Persistent = payload
            return persistent.active
        return payload  # type: ignore[return-value]

    def _collect(self, request: object, operation: Operation | None, status: object, style: Style) -> object:
        """Returns its error."""
        if status is not None:
            source: int = _mpi.status_of(_mpi.empty_status) if operation is None else operation.status()
            _mpi.copy_status(_mpi.status_of(status), source)
        if operation is None:
            return None
        if style.collects:
            payload = _mpi.payload(request)
            if payload is operation:
                self.free(request)
            else:
                persistent: Persistent = payload  # type: ignore[assignment]
                persistent.active = None
        return operation.error

    def free(self, request: object) -> None:
        """An operation that is still running goes on, and keeps its array alive."""
        operation: Operation | None = self.operation_of(request)
        if operation is not None and operation.outcome:
            operation.abandoned = True
        else:
            _mpi.free_request(_mpi.handle(request))
        _mpi.set_handle(request, _mpi.request_null)
        _mpi.set_payload(request, None)

    def wait_for(self, operation: Operation) -> None:
        if not operation.done:
            _progress.enter()
            try:
                _progress.wait(operation)
            finally:
                _progress.leave()

    def advance(self, operation: Operation | None) -> None:
        """One round, for a call that tests."""
        if _job.outstanding:
            _progress.enter()
            try:
                _progress.step()
                if operation is not None:
                    _progress.look_at(operation)
            finally:
                _progress.leave()

    def wait(self, request: object, status: object, style: Style) -> Any:
        if not self.is_ours(request):
            while _job.outstanding and not MPI.Request.Get_status(request):  # type: ignore[arg-type]
                self.advance(None)
            return style.wait(request, status)
        operation: Operation | None = self.operation_of(request)
        if operation is not None:
            self.wait_for(operation)
        self._raise(self._collect(request, operation, status, style))
        return None if style.pickled else True

    def test(self, request: object, status: object, style: Style) -> Any:
        ours = self.is_ours(request)
        operation: Operation | None = self.operation_of(request) if ours else None
        if operation is None or not operation.done:
            self.advance(operation)
        if not ours:
            return style.test(request, status)
        done: bool = operation is None or operation.done
        if done:
            self._raise(self._collect(request, operation, status, style))
        return (done, None) if style.pickled else done

    def _raise(self, error: Any) -> None:
        if error is not None:
            raise error

    def _theirs(self, requests: Sequence[Any]) -> list[Any]:
        """The list as mpi4py may see it."""
        return [MPI.REQUEST_NULL if self.is_ours(request) else request for request in requests]

    def _status_at(self, statuses: Any, index: int) -> object:
        if statuses is None:
            return None
        while len(statuses) <= index:
            statuses.append(MPI.Status())
        return statuses[index]

    def _raise_in_status(self, errors: list[Any], statuses: Any) -> None:
        """`errors` has an entry for each status."""
        failures = [error for error in errors if error is not None]
        if not failures:
            return
        for status, error in zip(statuses or (), errors, strict=False):
            status.error = 0 if error is None else getattr(error, "error_code", MPI.ERR_OTHER)
        if isinstance(failures[0], MPI.Exception):
            raise MPI.Exception(MPI.ERR_IN_STATUS) from failures[0]
        raise failures[0]

    def wait_all(self, requests: Sequence[Any], statuses: Any, style: Style) -> Any:
        operation: Operation | None
        only_ours = True
        for request in requests:
            if self.is_ours(request):
                operation = self.operation_of(request)
                if operation is not None:
                    self.wait_for(operation)
            elif request:
                only_ours = False
                while _job.outstanding and not MPI.Request.Get_status(request):
                    self.advance(None)
        if only_ours and not style.pickled:
            self._collect_all(requests, statuses, style, None)
            return True
        wait_all = MPI.Request.waitall if style.pickled else MPI.Request.Waitall
        return self._finish_all(wait_all, requests, statuses, style)

    def test_all(self, requests: Sequence[Any], statuses: Any, style: Style) -> Any:
        operation: Operation | None
        self.advance(None)
        for request in requests:
            operation = self.operation_of(request) if self.is_ours(request) else None
            if operation is not None and not operation.done:
                return (False, None) if style.pickled else False
        return self._finish_all(style.test_all, requests, statuses, style)

    def _finish_all(self, call: Any, requests: Sequence[Any], statuses: Any, style: Style) -> Any:
        """All of ours are done, and are collected if mpi4py finds the same of its own."""
        theirs = self._theirs(requests)
        result = call(theirs, statuses)
        if result is not False and not (isinstance(result, tuple) and not result[0]):
            self._collect_all(requests, statuses, style, theirs)
        return result

    def _collect_all(self, requests: Sequence[Any], statuses: Any, style: Style, theirs: list[Any] | None) -> None:
        errors: list[Any] | None = None
        index: int
        for index, request in enumerate(requests):
            if theirs is None or theirs[index] is not request:
                operation = self.operation_of(request) if self.is_ours(request) else None
                error = self._collect(request, operation, self._status_at(statuses, index), style)
                if error is not None:
                    errors = errors or [None] * len(requests)
                    errors[index] = error
        if errors is not None:
            self._raise_in_status(errors, statuses)

    def _done_among(self, requests: Sequence[Any], most: int) -> list[int] | None:
        """The indices of those of ours that are done; None if none of ours is active."""
        operation: Operation | None
        found: list[int] | None = None
        index: int
        for index, request in enumerate(requests):
            operation = self.operation_of(request) if self.is_ours(request) else None
            if operation is not None:
                found = found or []
                if operation.done:
                    found.append(index)
                    if len(found) == most:
                        break
        return found

    def test_any(self, requests: Sequence[Any], status: object, style: Style) -> tuple[Any, ...]:
        """(index, flag), and for pickles the object too."""
        self.advance(None)
        ours = self._done_among(requests, 1)
        if ours:
            request = requests[ours[0]]
            self._raise(self._collect(request, self.operation_of(request), status, style))
            return (ours[0], True, None) if style.pickled else (ours[0], True)
        result = style.test_any(self._theirs(requests), status)
        return (result[0], False, *result[2:]) if ours is not None and result[0] == MPI.UNDEFINED else result

    def test_some(self, requests: Sequence[Any], statuses: Any, style: Style) -> tuple[Any, Any]:
        """(indices, objects), both None if no request is active."""
        self.advance(None)
        ours = self._done_among(requests, -1)
        result = style.test_some(self._theirs(requests), statuses)
        indices, objects = result if style.pickled else (result, None)
        if ours is None:
            return indices, objects
        indices = indices or []
        errors: list[Any] = [None] * len(indices)
        for index in ours:
            request = requests[index]
            status = self._status_at(statuses, len(errors))
            errors.append(self._collect(request, self.operation_of(request), status, style))
        self._raise_in_status(errors, statuses)
        return indices + ours, (objects or []) + [None] * len(ours)


completion = Completion()
