# cython: language_level=3
"""The lowercase sends and receives.

They are mpi4py's own, unless one may hold device arrays, overtake a device send or miss a probed message.
"""

import math
from collections.abc import Callable
from typing import Any

from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, ANY_TAG

from gpumpi._api.guards import host_only
from gpumpi._api.messages import Status, unpickle, unpickle_into_request
from gpumpi._api.requests import Request
from gpumpi._api.substitution import Mixin
from gpumpi._core.completion import BUFFER, completion
from gpumpi._core.job import job
from gpumpi._objects.glance import is_simple
from gpumpi._objects.hook import is_hooked
from gpumpi._objects.packing import Packer
from gpumpi._objects.parcels import Shipment, parcels
from gpumpi._p2p.matching import Held, communicators


def send_methods(blocking: str, nonblocking: str) -> tuple[Callable[..., None], Callable[..., Request]]:
    plain_send, plain_isend = getattr(MPI.Comm, blocking), getattr(MPI.Comm, nonblocking)
    send_bytes, isend_bytes = getattr(MPI.Comm, blocking.capitalize()), nonblocking.capitalize()

    def pack(comm: Any, obj: Any, dest: int) -> tuple[bytes, Shipment | None]:
        """The pickle, and its shipment if that must hold the send back, as MPI lets a standard send do."""
        packer = Packer(comm, lambda: (dest,), MPI.pickle.PROTOCOL)
        packer.cannot_wait = blocking == "bsend"
        data = packer.dumps(obj)
        is_crowded = packer.shipment is not None and packer.shipment.crowded and blocking == "send"
        return data, packer.shipment if is_crowded else None

    def post(comm: Any, data: bytes, synchronous: bool, dest: int, tag: int) -> Request:
        name = "Issend" if synchronous else isend_bytes
        if holds_back(comm, dest):
            return getattr(comm, name)(data, dest, tag)
        return Request(getattr(MPI.Comm, name)(comm, data, dest, tag))

    def isend(self: Any, obj: Any, dest: int, tag: int = 0) -> Request:
        if may_hold_arrays(obj, dest):
            data, crowded = pack(self, obj, dest)
            return post(self, data, crowded is not None, dest, tag)
        if holds_back(self, dest):
            return post(self, MPI.pickle.dumps(obj), False, dest, tag)
        return Request(plain_isend(self, obj, dest, tag))

    def send(self: Any, obj: Any, dest: int, tag: int = 0) -> None:
        if may_hold_arrays(obj, dest):
            data, crowded = pack(self, obj, dest)
            if crowded is not None:  # a receive that is posted ends the wait too, as MPI requires
                request, crowded.pickle = post(self, data, True, dest, tag), data
                parcels.await_room(crowded, math.inf, request.Test)
                request.free()
            elif job.outstanding:
                completion.wait(post(self, data, False, dest, tag), None, BUFFER)
            else:
                send_bytes(self, data, dest, tag)
        elif job.outstanding:
            completion.wait(isend(self, obj, dest, tag), None, BUFFER)
        else:
            plain_send(self, obj, dest, tag)

    return send, isend


def may_hold_arrays(obj: Any, dest: int) -> bool:
    return not is_simple(obj) and dest != MPI.PROC_NULL and is_hooked(MPI.pickle)


def holds_back(comm: object, dest: int) -> bool:
    communicator = communicators.find(comm)
    return communicator is not None and communicator.holds_back(dest)


def take_held(comm: object, source: int, tag: int) -> Held | None:
    communicator = communicators.find(comm)
    return communicator.find_held(source, tag, True) if communicator is not None and communicator.held else None


class Pickled(Mixin):
    __slots__ = ()

    send, isend = send_methods("send", "isend")
    ssend, issend = send_methods("ssend", "issend")
    bsend, ibsend = send_methods("bsend", "ibsend")

    def recv(self: Any, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status = None) -> Any:
        if (held := take_held(self, source, tag)) is not None:
            return unpickle(held, status)
        if job.outstanding and buf is None:  # so that the wait makes progress
            return self.mprobe(source, tag).recv(status)
        return MPI.Comm.recv(self, host_only(buf, "recv"), source, tag, status)

    def irecv(self: Any, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if (held := take_held(self, source, tag)) is not None:
            return unpickle_into_request(held)
        return Request(MPI.Comm.irecv(self, host_only(buf, "irecv"), source, tag))

    def sendrecv(
        self: Any,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status = None,
    ) -> Any:
        request = self.isend(sendobj, dest, sendtag)
        received = self.recv(recvbuf, source, recvtag, status)
        request.Wait()
        return received
