# cython: language_level=3
"""The communicator's methods that send and receive buffers, with mpi4py's signatures."""

from typing import Any

from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from gpumpi._api.substitution import Mixin
from gpumpi._library.calls import BUFFERED, STANDARD, SYNCHRONOUS
from gpumpi._p2p.exchange import Exchange, exchange
from gpumpi._p2p.plan import Plan
from gpumpi._p2p.posting import RECEIVE

_exchange: Exchange = exchange
_STANDARD: int = STANDARD
_RECEIVE: int = RECEIVE

Status = MPI.Status | None


def send_methods(mode: int) -> tuple[Any, Any, Any]:
    """The blocking, nonblocking and persistent form of a send mode."""

    def Send(self: Any, buf: Any, dest: int, tag: int = 0, *, stream: Any = None, host_copy: Any = None) -> None:
        _exchange.call(self, buf, dest, tag, mode, None, stream, host_copy)

    def Isend(self: Any, buf: Any, dest: int, tag: int = 0, *, stream: Any = None, host_copy: Any = None) -> Any:
        return _exchange.start(self, buf, dest, tag, mode, stream, host_copy)

    def Send_init(self: Any, buf: Any, dest: int, tag: int = 0, *, stream: Any = None, host_copy: Any = None) -> Any:
        return _exchange.persist(self, buf, dest, tag, mode, stream, host_copy)

    return Send, Isend, Send_init


def _pair(
    comm: object,
    sendbuf: object,
    dest: int,
    sendtag: int,
    recvbuf: object,
    source: int,
    recvtag: int,
    stream: object,
    host_copy: object,
    replace: bool,
    blocking: bool,
    status: object,
) -> Any:
    send: Plan = _exchange.plan(comm, sendbuf, dest, sendtag, _STANDARD, stream, None)
    receive: Plan = _exchange.plan(comm, recvbuf, source, recvtag, _RECEIVE, stream, host_copy)
    return _exchange.pair(send, receive, replace, blocking, status)


class PointToPoint(Mixin):
    """`stream` is the stream to order the call after. `host_copy` gets the data too; in an exchange, what arrives."""

    __slots__ = ()

    Send, Isend, Send_init = send_methods(STANDARD)
    Ssend, Issend, Ssend_init = send_methods(SYNCHRONOUS)
    Bsend, Ibsend, Bsend_init = send_methods(BUFFERED)
    # A correct ready send behaves as a standard one.
    Rsend, Irsend, Rsend_init = send_methods(STANDARD)

    def Recv(
        self,
        buf: Any,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status = None,
        *,
        stream: Any = None,
        host_copy: Any = None,
    ) -> None:
        _exchange.call(self, buf, source, tag, _RECEIVE, status, stream, host_copy)

    def Irecv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, stream: Any = None, host_copy: Any = None
    ) -> Any:
        return _exchange.start(self, buf, source, tag, _RECEIVE, stream, host_copy)

    def Recv_init(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, stream: Any = None, host_copy: Any = None
    ) -> Any:
        return _exchange.persist(self, buf, source, tag, _RECEIVE, stream, host_copy)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status = None,
        *,
        stream: Any = None,
        host_copy: Any = None,
    ) -> None:
        _pair(self, sendbuf, dest, sendtag, recvbuf, source, recvtag, stream, host_copy, False, True, status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        *,
        stream: Any = None,
        host_copy: Any = None,
    ) -> Any:
        return _pair(self, sendbuf, dest, sendtag, recvbuf, source, recvtag, stream, host_copy, False, False, None)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status = None,
        *,
        stream: Any = None,
        host_copy: Any = None,
    ) -> None:
        _pair(self, buf, dest, sendtag, buf, source, recvtag, stream, host_copy, True, True, status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        *,
        stream: Any = None,
        host_copy: Any = None,
    ) -> Any:
        return _pair(self, buf, dest, sendtag, buf, source, recvtag, stream, host_copy, True, False, None)
