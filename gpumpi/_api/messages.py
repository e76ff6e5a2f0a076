"""Probes, and `MPI.Message`."""

from typing import Any, Self, TypeVar

from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from gpumpi._api.requests import Request
from gpumpi._api.substitution import Mixin, Predefined, Replacing, adopt, adopt_results, constant_name
from gpumpi._library.calls import mpi
from gpumpi._p2p.exchange import exchange
from gpumpi._p2p.matching import Held
from gpumpi._p2p.probes import probe

Status = MPI.Status | None
T = TypeVar("T")


def unpickle(held: Held, status: Status) -> Any:
    data = bytearray(held.size)
    exchange.run(exchange.plan_matched(held, data, None, None), status)
    return MPI.pickle.loads(data) if data else None


def unpickle_into_request(held: Held) -> Request:
    """It has been matched, so receiving it waits for no other call of the sender."""
    received = MPI.Status()
    value = unpickle(held, received)
    request = MPI.Grequest.Start(lambda status: mpi.copy_status(mpi.status_of(status), mpi.status_of(received)))
    request.complete(value)
    return Request(request)


class Message(Predefined, MPI.Message, metaclass=Replacing):
    """One that gpumpi probed has a `Held` as its payload. If that has been received, its handle is a stand-in."""

    __slots__ = ()

    @classmethod
    def _probe(cls, comm: MPI.Comm, source: int, tag: int, status: Status, wait: bool) -> Any:
        if source == MPI.PROC_NULL:
            return cls(MPI.Message.Probe(comm, source, tag, status))
        held = probe(comm, source, tag, status, wait, True)
        if held is None:
            return None
        message = cls(MPI.MESSAGE_NO_PROC)
        if held.message:
            mpi.set_handle(message, held.message)
        mpi.set_payload(message, held)
        return message

    @classmethod
    def Probe(cls, comm: MPI.Comm, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Self:
        return cls._probe(comm, source, tag, status, True)

    @classmethod
    def Iprobe(cls, comm: MPI.Comm, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Self | None:
        return cls._probe(comm, source, tag, status, False)

    probe, iprobe = Probe, Iprobe

    def _held(self) -> Held | None:
        payload = mpi.payload(self)
        if isinstance(payload, Held):
            return payload
        if not self or self == MPI.MESSAGE_NO_PROC:
            return None
        held = Held()
        held.message = mpi.handle(self)
        return held

    def _consume(self, result: T) -> T:
        mpi.set_handle(self, mpi.handle(MPI.MESSAGE_NULL))
        mpi.set_payload(self, None)
        return result

    def _plain(self, name: str, *arguments: Any) -> Any:
        """mpi4py spares only its own `MESSAGE_NO_PROC` from being nulled."""
        constant = constant_name(self)
        return adopt(getattr(MPI.Message, name)(getattr(MPI, constant) if constant else self, *arguments))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, MPI.Message) and any(isinstance(mpi.payload(each), Held) for each in (self, other)):
            return mpi.payload(self) is mpi.payload(other)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    __hash__ = None  # type: ignore[assignment]

    def Recv(self, buf: Any, status: Status = None, *, stream: Any = None, host_copy: Any = None) -> None:
        if (held := self._held()) is None:
            return self._plain("Recv", buf, status)
        exchange.run(self._consume(exchange.plan_matched(held, buf, stream, host_copy)), status)

    def Irecv(self, buf: Any, *, stream: Any = None, host_copy: Any = None) -> Request:
        if (held := self._held()) is None:
            return self._plain("Irecv", buf)
        return exchange.begin(self._consume(exchange.plan_matched(held, buf, stream, host_copy)))

    def recv(self, status: Status = None) -> Any:
        held = mpi.payload(self)
        return unpickle(self._consume(held), status) if isinstance(held, Held) else self._plain("recv", status)

    def irecv(self) -> Request:
        held = mpi.payload(self)
        return unpickle_into_request(self._consume(held)) if isinstance(held, Held) else self._plain("irecv")


adopt_results(Message, "fromhandle", "fromint", "f2py")


class Probes(Mixin):
    __slots__ = ()

    def Probe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Any:
        return probe(self, source, tag, status, True, False) is not None

    def Iprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> bool:
        return probe(self, source, tag, status, False, False) is not None

    def Mprobe(self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe
