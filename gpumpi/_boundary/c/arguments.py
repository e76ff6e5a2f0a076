# cython: language_level=3
"""Makes a call of C's with device memory as the same call from Python would be made."""

from __future__ import annotations

import ctypes
from typing import Any

import cython
from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.libc.string import memcpy
from mpi4py import MPI

from gpumpi._boundary.c import table
from gpumpi._boundary.python.point_to_point import receive_matched, start_matched
from gpumpi._buffers.argument import EQUAL, TYPED
from gpumpi._buffers.spec import Specs, specs
from gpumpi._collectives.dispatch import dispatch
from gpumpi._collectives.signatures import FAMILIES, Signature
from gpumpi._library.calls import BUFFERED, STANDARD, SYNCHRONOUS, Mpi, mpi
from gpumpi._p2p.exchange import Exchange, exchange
from gpumpi._p2p.matching import Communicator, Communicators, communicators
from gpumpi._p2p.plan import MessagePlan
from gpumpi._p2p.posting import RECEIVE

_communicators: Communicators = communicators
_exchange: Exchange = exchange
_mpi: Mpi = mpi
_specs: Specs = specs
_memory_at: Any = MPI.buffer.fromaddress
_datatype_of: Any = MPI.Datatype.fromhandle
_HANDLE_SIZE: int = MPI._sizeof(MPI.Comm)
_IN_PLACE: int = ctypes.c_longlong(int(MPI.IN_PLACE)).value
_NULL_DATATYPE: int = mpi.handle(MPI.DATATYPE_NULL)


class LeftToLibrary(Exception):
    """The call has no device memory after all, or an argument that the library refuses before it touches any."""


def _as_handle(word: int) -> int:
    return cython.cast(cython.uint, word) if _HANDLE_SIZE == 4 else word


def _handle_at(address: int) -> int:
    handle: int = 0
    memcpy(cython.address(handle), cython.cast(cython.p_void, address), _HANDLE_SIZE)
    return handle


def _array(address: int) -> object:
    return _memory_at(address, 0) if address else MPI.BOTTOM


def _datatype(handle: int, is_used: bool) -> object:
    if is_used and (handle == _NULL_DATATYPE or not handle):
        raise LeftToLibrary
    return _datatype_of(handle) if handle and handle != _NULL_DATATYPE else MPI.BYTE


def _spec(address: int, count: int, datatype: int) -> list[Any]:
    if count < 0:
        raise LeftToLibrary
    return [_array(address), count, _datatype(datatype, count > 0)]


def _numbers(address: int, length: int, is_wide: bool) -> list[int]:
    if length and not address:
        raise LeftToLibrary
    if is_wide:
        return [cython.cast(cython.p_longlong, address)[at] for at in range(length)]
    return [cython.cast(cython.p_int, address)[at] for at in range(length)]


class Words:
    """One call's arguments, which are taken in their order."""

    address: int
    is_wide: bool
    is_sure: bool  # or else all of its buffers may lie on the host

    def at(self, position: int) -> int:
        return cython.cast(cython.p_longlong, self.address)[position]

    def take(self) -> int:
        self.address += 8
        return self.at(-1)

    def integer(self) -> int:
        return cython.cast(cython.int, self.take())

    def count(self) -> int:
        return self.take() if self.is_wide else self.integer()

    def handle(self) -> int:
        return _as_handle(self.take())

    def spec(self) -> list[Any]:
        address: int = self.take()
        count: int = self.count()
        return _spec(address, count, self.handle())

    def require_device(self, first: object, second: object) -> None:
        if not self.is_sure and _specs.is_plain_host(first, False) and _specs.is_plain_host(second, False):
            raise LeftToLibrary


class Function:
    name: str  # mpi4py's
    comm_at: int
    last: int  # the position of its request or status
    is_wide: bool
    blocking: bool
    persistent: bool
    has_status: bool

    def __init__(self, name: str, shape: Any) -> None:
        self.name, self.comm_at, self.last = name, shape.comm, shape.last
        self.is_wide, self.persistent = shape.flags & table.WIDE != 0, shape.flags & table.LASTING != 0
        self.blocking = not self.persistent and not shape.flags & table.NONBLOCKING
        self.has_status = self.blocking and shape.buffer >= 0

    def comm(self, words: Words) -> Any:
        handle: int = _as_handle(words.at(self.comm_at))
        known: Communicator | None = _communicators.by_handle.get(handle)
        return MPI.Comm.fromhandle(handle) if known is None else known.plain

    def call(self, comm: Any, words: Words, status: object) -> Any:
        """Returns the request, if it makes one."""
        raise NotImplementedError


class Message(Function):
    mode: int

    def __init__(self, name: str, shape: Any) -> None:
        Function.__init__(self, name, shape)
        modes = {"ssend": SYNCHRONOUS, "bsend": BUFFERED, "recv": RECEIVE}
        self.mode = modes.get(name.lower().removeprefix("i").removesuffix("_init"), STANDARD)

    def call(self, comm: Any, words: Words, status: object) -> Any:
        spec: list[Any] = words.spec()
        peer: int = words.integer()
        tag: int = words.integer()
        words.require_device(spec, None)
        if self.blocking:
            return _exchange.call(comm, spec, peer, tag, self.mode, status, None, None)
        if self.persistent:
            return _exchange.persist(comm, spec, peer, tag, self.mode, None, None)
        return _exchange.start(comm, spec, peer, tag, self.mode, None, None)


class SendAndReceive(Function):
    def call(self, comm: Any, words: Words, status: object) -> Any:
        replace: bool = self.name.endswith("replace")
        sent, dest, send_tag = words.spec(), words.integer(), words.integer()
        received, source, tag = sent if replace else words.spec(), words.integer(), words.integer()
        words.require_device(sent, received)
        send: MessagePlan = _exchange.plan(comm, sent, dest, send_tag, STANDARD, None, None)
        receive: MessagePlan = _exchange.plan(comm, received, source, tag, RECEIVE, None, None)
        return _exchange.pair(send, receive, replace, self.blocking, status)


class MatchedReceive(Function):
    def comm(self, words: Words) -> Any:
        return None

    def call(self, comm: Any, words: Words, status: Any) -> Any:
        spec, at = words.spec(), words.take()
        message = MPI.Message.fromhandle(_handle_at(at))
        if not message or message == MPI.MESSAGE_NO_PROC:
            raise LeftToLibrary
        words.require_device(spec, None)
        try:
            return receive_matched(message, spec, status) if self.blocking else start_matched(message, spec)
        finally:
            handle: int = _mpi.handle(message)
            memcpy(cython.cast(cython.p_void, at), cython.address(handle), _HANDLE_SIZE)


class Collective(Function):
    """An argument that this rank's part ignores may be anything, so it is not read."""

    signature: Signature

    def __init__(self, name: str, shape: Any) -> None:
        Function.__init__(self, name, shape)
        family = (name if self.blocking else name.removesuffix("_init") if self.persistent else name[1:]).capitalize()
        (owner,) = [owner for owner, families in FAMILIES.items() if family in families.split()]
        self.signature = Signature(owner, family, name)

    def comm(self, words: Words) -> Any:
        return MPI.Comm.fromhandle(_as_handle(words.at(self.comm_at)))

    def _blocks(self, words: Words, form: int, number: int, is_used: bool) -> Any:
        address, counts_at = words.take(), words.count() if form == EQUAL else words.take()
        places_at, types_at = 0 if form == EQUAL else words.take(), words.take() if form == TYPED else words.handle()
        if not is_used or address == _IN_PLACE:
            return MPI.IN_PLACE if is_used else None
        if form == EQUAL:
            return _spec(address, counts_at, types_at)
        counts: list[int] = _numbers(counts_at, number, self.is_wide)
        places: list[int] = _numbers(places_at, number, self.is_wide or (form == TYPED and self.signature.along_edges))
        if min(counts, default=0) < 0:
            raise LeftToLibrary
        if form != TYPED:
            return [_array(address), counts, places, _datatype(types_at, any(counts))]
        handles = [_handle_at(types_at + at * _HANDLE_SIZE) if counts[at] else 0 for at in range(number)]
        return [_array(address), counts, places, [_datatype(handles[at], counts[at] > 0) for at in range(number)]]

    def _reduction(self, words: Words, communicator: Communicator, sends: bool, receives: bool) -> list[Any]:
        source: int = words.take()
        target: int = words.take()
        counts: list[Any] = []
        if self.signature.role == c_roles.REDUCE_SCATTER:
            counts = [_numbers(words.take(), communicator.local_size, self.is_wide)]
        given: int = sum(counts[0]) if counts else words.count()
        taken: int = counts[0][communicator.rank] if counts and source != _IN_PLACE else given
        datatype: int = words.handle()
        sent = None if not sends else MPI.IN_PLACE if source == _IN_PLACE else _spec(source, given, datatype)
        if receives and target == _IN_PLACE:
            raise LeftToLibrary
        return [sent, _spec(target, taken, datatype) if receives else None, *counts, MPI.Op.fromhandle(words.handle())]

    def call(self, comm: Any, words: Words, status: object) -> Any:
        values: list[Any]
        signature: Signature = self.signature
        communicator: Communicator = _communicators.get(comm)
        role: int = signature.role
        root: int = 0 if signature.root_at < 0 else cython.cast(cython.int, words.at(self.comm_at - 1))
        if root == MPI.PROC_NULL:  # no memory is touched, but MPICH numbers its calls by this rank's count too
            raise LeftToLibrary
        is_root: bool = root == (MPI.ROOT if communicator.is_inter else communicator.rank)
        is_member: bool = not (communicator.is_inter and is_root)
        sends: bool = is_root if role == c_roles.SCATTER else is_member
        receives: bool = is_root if role == c_roles.GATHER or role == c_roles.REDUCE else is_member
        if signature.along_edges and not isinstance(comm, MPI.Topocomm):
            raise LeftToLibrary
        sources, destinations = comm.degrees if signature.along_edges else (communicator.size, communicator.size)
        if role == c_roles.BCAST:
            values = [self._blocks(words, EQUAL, 1, True)]
        elif signature.reduces:
            values = self._reduction(words, communicator, sends, receives)
        else:
            gathers: bool = role in (c_roles.GATHER, c_roles.ALLGATHER, c_roles.NEIGHBOR_ALLGATHER)
            values = [self._blocks(words, EQUAL if gathers else signature.form, destinations, sends)]
            values.append(self._blocks(words, EQUAL if role == c_roles.SCATTER else signature.form, sources, receives))
        words.require_device(values[0], values[role != c_roles.BCAST])
        if signature.root_at >= 0:
            values.append(words.integer())
        if self.persistent:
            values.append(MPI.Info.fromhandle(_as_handle(words.at(1))))
        return dispatch(signature, comm, values, None)


def function_for(symbol: str, shape: Any) -> Function:
    name = symbol.partition("_")[2].removesuffix("_c")
    if shape.kind == table.COLLECTIVE:
        return Collective(name, shape)
    if shape.kind == table.MATCHED_RECEIVE:
        return MatchedReceive(name, shape)
    return SendAndReceive(name, shape) if "sendrecv" in name.lower() else Message(name, shape)
