# cython: language_level=3
"""The requests of C's calls on device memory.

C holds a generalized request, which its own wait completes once the engine's request has finished. So the library
fills in the indices and statuses, also beside requests of its own. An error goes past it, in the watch, since it
would call the handler of another communicator.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import cython
from cython.cimports.gpumpi._core import c_registry
from mpi4py import MPI

from gpumpi._buffers.typemap import TooIntricate
from gpumpi._core.completion import BUFFER, Completion, Style, completion
from gpumpi._core.operation import Operation
from gpumpi._library.calls import Generalized, Mpi, mpi
from gpumpi._library.originals import original
from gpumpi._p2p.matching import Communicator, communicators

_completion: Completion = completion
_mpi: Mpi = mpi
_BUFFER: Style = BUFFER
_Status: Any = MPI.Status
_Recv_init: Any = original(MPI.Comm, "Recv_init")
CLASSES = {
    MemoryError: MPI.ERR_NO_MEM,
    BufferError: MPI.ERR_BUFFER,
    TooIntricate: MPI.ERR_TYPE,
    TypeError: MPI.ERR_TYPE,
    ValueError: MPI.ERR_ARG,
}
# MPI has room for only so many codes, and never takes one back.
MOST_CODES = 256


@functools.cache
def _code_with_text(kind: int, text: str) -> int:
    code, text = MPI.Add_error_code(kind), f"gpumpi: {text}"
    MPI.Add_error_string(code, text[: MPI.MAX_ERROR_STRING - 1])
    if MPI.Get_error_string(code).startswith("gpumpi"):
        return code
    # MPICH 4 gives an added code of a predefined class the text of some other error.
    print(text, file=sys.stderr, flush=True)
    return kind


def report(error: Exception, communicator: Communicator | None) -> int:
    """Returns its code, whose string names the cause. An error of MPI's has been to the handler where it was found."""
    if isinstance(error, MPI.Exception):
        return error.error_code
    code = next((kind for cls, kind in CLASSES.items() if isinstance(error, cls)), MPI.ERR_OTHER)
    if _code_with_text.cache_info().currsize < MOST_CODES:
        code = _code_with_text(code, ascii(str(error))[1:-1])
    (MPI.COMM_SELF if communicator is None or communicator.freed else communicator.plain).Call_errhandler(code)
    return code


class Request:
    inner: Any  # as Python's call has returned it
    communicator: Communicator | None
    is_persistent: bool
    generalized: Generalized | None  # while it runs

    def begin(self) -> int:
        self.generalized = Generalized()
        self.generalized.exported = True
        return self.generalized.handle


class Requests:
    by_handle: dict[int, Request]

    def __init__(self) -> None:
        self.by_handle = {}

    def add(self, inner: object, comm: Any, is_persistent: bool) -> int:
        """Returns the handle for C. That of a persistent one is a request of the library's which is never started."""
        request: Request = Request.__new__(Request)
        request.inner, request.is_persistent = inner, is_persistent
        request.communicator = None if comm is None else communicators.find(comm)
        handle: int = _mpi.handle(_Recv_init(comm, None, MPI.PROC_NULL)) if is_persistent else request.begin()
        self.by_handle[handle] = request
        return handle

    def start(self, address: int) -> int:
        """Returns its error."""
        watch = cython.cast(cython.pointer(c_registry.Watch), address)
        request: Request = self.by_handle[watch.request]
        try:
            if watch.substitute:
                cython.cast(Communicator, request.communicator).raise_error(MPI.Exception(MPI.ERR_REQUEST))
            _completion.start_all((request.inner,))
        except Exception as error:
            return report(error, request.communicator)
        watch.substitute, watch.running = request.begin(), True
        return 0

    def _conclude(self, address: int, status: int) -> None:
        watch = cython.cast(cython.pointer(c_registry.Watch), address)
        request: Request = self.by_handle[watch.request]
        generalized: Generalized | None = request.generalized
        request.generalized, watch.running = None, False
        if not request.is_persistent:
            del self.by_handle[watch.request]
        if generalized is not None:
            generalized.complete(status, 0)

    def advance(self, first: int, count: int, waits: bool) -> int:
        """For a row of watches, of which some are null. Returns how many of gpumpi's are still running."""
        request: Request
        operation: Operation | None
        running: int = 0
        has_stepped: bool = waits
        status = _Status()
        for at in range(count):
            address: int = cython.cast(cython.p_longlong, first)[at]
            watch = cython.cast(cython.pointer(c_registry.Watch), address)
            if not address or not watch.running:
                continue
            request = self.by_handle[watch.request]
            operation = _completion.operation_of(request.inner)
            if not has_stepped:
                has_stepped = True
                _completion.advance(operation)
            try:
                if waits:
                    _completion.wait(request.inner, status, _BUFFER)
                elif not ((operation is None or operation.done) and _completion.test(request.inner, status, _BUFFER)):
                    running += 1
                    continue
            except Exception as error:
                watch.code = report(error, request.communicator)
            self._conclude(address, _mpi.status_of(status))
        return running

    def cancel(self, handle: int) -> None:
        request: Request | None = self.by_handle.get(handle)
        if request is not None:  # another thread's wait may have ended it meanwhile
            _completion.cancel(request.inner)

    def free(self, address: int) -> None:
        """What is running goes on."""
        watch = cython.cast(cython.pointer(c_registry.Watch), address)
        request: Request | None = self.by_handle.get(watch.request)
        if request is not None:
            _completion.free(request.inner)
            request.is_persistent = False
            self._conclude(address, 0)


requests = Requests()
