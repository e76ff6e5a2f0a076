# cython: language_level=3
"""`MPI.Request` and its kin."""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from gpumpi._api.substitution import Predefined, Replacing, adopt_results
from gpumpi._core.completion import BUFFER, PEEK, PICKLE, Completion, Style, completion
from gpumpi._library.calls import mpi
from gpumpi._streams.messages import start_queued, wait_for_queued

_completion: Completion = completion
_BUFFER: Style = BUFFER
_PICKLE: Style = PICKLE
_PEEK: Style = PEEK

Requests = Sequence[MPI.Request]
Statuses = list[MPI.Status] | None


def _wait_any(requests: Requests, status: object, style: Style) -> tuple[Any, ...]:
    while not (result := _completion.test_any(requests, status, style))[1]:
        pass
    return result


def _wait_some(requests: Requests, statuses: object, style: Style) -> tuple[Any, Any]:
    while (result := _completion.test_some(requests, statuses, style))[0] == []:
        pass
    return result


class Request(Predefined, MPI.Request, metaclass=Replacing):
    __slots__ = ()

    def Wait(self, status: MPI.Status | None = None) -> Any:
        return _completion.wait(self, status, _BUFFER)

    def wait(self, status: MPI.Status | None = None) -> Any:
        return _completion.wait(self, status, _PICKLE)

    def Test(self, status: MPI.Status | None = None) -> Any:
        return _completion.test(self, status, _BUFFER)

    def test(self, status: MPI.Status | None = None) -> Any:
        return _completion.test(self, status, _PICKLE)

    def Get_status(self, status: MPI.Status | None = None) -> Any:
        return _completion.test(self, status, _PEEK)

    get_status = Get_status

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.wait_all(wait_for_queued(requests, statuses), statuses, _BUFFER)

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.wait_all(requests, statuses, _PICKLE)

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_all(requests, statuses, _BUFFER)

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_all(requests, statuses, _PICKLE)

    @classmethod
    def Get_status_all(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_all(requests, statuses, _PEEK)

    get_status_all = Get_status_all

    @classmethod
    def Waitany(cls, requests: Requests, status: MPI.Status | None = None) -> Any:
        return _wait_any(requests, status, _BUFFER)[0]

    @classmethod
    def waitany(cls, requests: Requests, status: MPI.Status | None = None) -> Any:
        return _wait_any(requests, status, _PICKLE)[::2]

    @classmethod
    def Testany(cls, requests: Requests, status: MPI.Status | None = None) -> Any:
        return _completion.test_any(requests, status, _BUFFER)

    @classmethod
    def testany(cls, requests: Requests, status: MPI.Status | None = None) -> Any:
        return _completion.test_any(requests, status, _PICKLE)

    @classmethod
    def Get_status_any(cls, requests: Requests, status: MPI.Status | None = None) -> Any:
        return _completion.test_any(requests, status, _PEEK)

    get_status_any = Get_status_any

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _wait_some(requests, statuses, _BUFFER)[0]

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _wait_some(requests, statuses, _PICKLE)

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_some(requests, statuses, _BUFFER)[0]

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_some(requests, statuses, _PICKLE)

    @classmethod
    def Get_status_some(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _completion.test_some(requests, statuses, _PEEK)[0]

    get_status_some = Get_status_some

    def Cancel(self) -> None:
        _completion.cancel(self)

    cancel = Cancel

    def Free(self) -> None:
        _completion.free(self)

    # A program that takes the bare handle may drop the object, and wait for the handle elsewhere.

    @property
    def handle(self) -> int:  # type: ignore[override]
        _completion.export(self)
        return super().handle

    def py2f(self) -> int:
        _completion.export(self)
        return super().py2f()

    def toint(self) -> int:
        _completion.export(self)
        return super().toint()


class Prequest(Request, MPI.Prequest):
    def Start(self) -> None:
        _completion.start_all((self,))

    @classmethod
    def Startall(cls, requests: Sequence[MPI.Prequest]) -> None:
        _completion.start_all(start_queued(requests))


class Grequest(Request, MPI.Grequest):
    __slots__ = ()

    @classmethod
    def Start(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls(MPI.Grequest.Start(*arguments, **keywords))


completion.request_class, completion.persistent_class = Request, Prequest
mpi.use_request_class(Request)
adopt_results(Request, "fromhandle", "fromint", "f2py")
