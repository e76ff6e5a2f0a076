# cython: language_level=3
"""Carries records between ranks: those of one round to one peer as one control message.

Within a node they travel through each rank's ring, and between nodes on a private communicator. An MPI
receive may search all unmatched messages, so one for each record would make a backlog cost its square.
"""

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._p2p import c_wire
from cython.cimports.gpumpi._p2p.c_wire import Records, WireRecord
from mpi4py import MPI

from gpumpi._base.task import Task
from gpumpi._core.job import Job, job
from gpumpi._core.progress import SEND, Source, progress
from gpumpi._library.calls import Mpi, mpi
from gpumpi._library.poller import Poller, transfers
from gpumpi._library.values import collect
from gpumpi._memory import regions
from gpumpi._p2p.peers import Peer, Peers, peers
from gpumpi._p2p.record import Record

_mpi: Mpi = mpi
_job: Job = job
_peers: Peers = peers
_poller: Poller = transfers
_ANY_SOURCE: int = MPI.ANY_SOURCE
_TAG: int = 0
_LOOKS_BETWEEN_PULSES: int = 8


@cython.no_gc
@cython.cclass
class ControlMessage(Task):
    body: Records
    size: int

    def on_message(self, code: int) -> None:
        if code:
            raise MPI.Exception(code)


class Control(Source):
    """As a source of progress, it sends what has been posted."""

    record: Record  # filled in, and then posted
    arrival: Record  # the record that `next_arrival` found
    sender: Peer  # and whose it is
    addressed: list[Peer]  # those with unsent messages
    inbox: ControlMessage
    read: int
    messages_received: int
    ring: int
    expected_over_mpi: int  # transfers and votes under way with peers that have no ring
    listener: ControlMessage  # for messages that come through MPI
    listening: bool
    pulse: ControlMessage  # a receive that never matches
    looks: int

    def __init__(self) -> None:
        self.record, self.arrival, self.addressed = Record(), Record(), []
        self.inbox, self.listener, self.pulse = ControlMessage(), ControlMessage(), ControlMessage()

    def open_rings(self, node: MPI.Intracomm) -> None:
        """Collective. Either all ranks of the node get rings, or none does."""
        try:
            own = regions.shared_region(c_wire.RING_SEGMENT_SIZE)
        except OSError:
            own = None
        handles, opened = collect(node, None if own is None else own.handle), []
        try:
            for handle in handles if all(handles) else ():
                opened.append(regions.open_segment(handle, c_wire.RING_SEGMENT_SIZE))
        except OSError:
            pass
        if not all(collect(node, len(opened) == node.size)):
            for region in filter(None, [own, *opened]):
                region.close()
            return
        for rank, region in zip(_job.node_ranks, opened, strict=True):
            _peers.get(rank).ring = region.address
        self.ring = _peers.get(_job.rank).ring
        _mpi.use_bytes(self.pulse, address_of(self.pulse.body), 0)
        _mpi.irecv(self.pulse, _job.rank, _TAG, _job.comm)

    def post(self, peer: Peer) -> None:
        """Adds `record` to what leaves for the peer at the next `flush`."""
        message: ControlMessage | None = cython.cast(ControlMessage, peer.unsent.last)
        if message is None or message.size + cython.sizeof(WireRecord) > c_wire.CONTROL_SIZE:
            if message is None:
                self.addressed.append(peer)
                self.resting = False
            else:
                self._send(peer)
            message = ControlMessage.__new__(ControlMessage)
            peer.unsent.append(message)
            peer.messages_sent += 1
        body = cython.address(message.body)
        message.size = c_wire.write_record(body, message.size, cython.address(self.record.fields))

    def _send(self, peer: Peer) -> bool:
        """Returns whether all have left."""
        message: ControlMessage | None
        while (message := cython.cast(ControlMessage, peer.unsent.first)) is not None:
            if peer.ring and not c_wire.ring_put(peer.ring, _job.rank, cython.address(message.body), message.size):
                return False
            peer.unsent.pop()
            if not peer.ring:
                _mpi.use_bytes(message, address_of(message.body), message.size)
                _poller.follow(message, _mpi.isend(message, 0, peer.rank, _TAG, _job.comm, True))
        return True

    def flush(self) -> None:
        index: int = len(self.addressed)
        while index:
            index -= 1
            if self._send(self.addressed[index]):
                self.addressed[index] = self.addressed[-1]
                self.addressed.pop()

    def poll(self) -> bool:
        self.flush()
        self.resting = not self.addressed
        return False

    def has_work(self) -> bool:
        return len(self.addressed) > 0

    def next_arrival(self) -> bool:
        """False at the end of each message too, so that its records are acted on before we listen again."""
        if not self.inbox.size:
            if not self._receive_through_ring() and not self._receive_through_mpi():
                return False
            self.messages_received += 1
        if self.read == self.inbox.size:
            self.read = self.inbox.size = 0
            return False
        self.read = c_wire.read_record(cython.address(self.inbox.body), self.read, cython.address(self.arrival.fields))
        return True

    def _receive_through_ring(self) -> bool:
        sender = cython.declare(cython.int, 0)
        if self.ring:
            self.inbox.size = c_wire.ring_take(self.ring, cython.address(sender), cython.address(self.inbox.body))
        if self.inbox.size:
            self.sender = _peers.get(sender)
        return self.inbox.size > 0

    def _listen(self) -> int:
        listener: ControlMessage = self.listener
        _mpi.use_bytes(listener, address_of(listener.body), cython.sizeof(Records))
        # MPICH over UCX loses a message from another node that arrived before its wildcard receive was posted.
        if not _job.spans_nodes:
            code = _mpi.irecv(listener, _ANY_SOURCE, _TAG, _job.comm)
        elif message := _mpi.improbe(listener, _ANY_SOURCE, _TAG, _job.comm):
            code = _mpi.imrecv(listener, message)
        else:
            return -1
        self.listening = code < 0
        return code

    def _receive_through_mpi(self) -> bool:
        listener: ControlMessage = self.listener
        code: int = -1
        if self.ring and not self.expected_over_mpi:
            # The library must still get its turn: the peer may first be waiting for a plain message from us.
            self.looks += 1
            if not self.looks % _LOOKS_BETWEEN_PULSES or not _mpi.is_alone():
                _mpi.test(self.pulse)
            return False
        if not self.listening:
            code = self._listen()
        if self.listening:
            code = _mpi.test(listener)
        if code < 0:
            return False
        self.listening = False
        if code:
            raise MPI.Exception(code)
        listener.size = _mpi.count(listener.status())
        self.sender = _peers.get(_mpi.source(listener.status()))
        self.inbox, self.listener = listener, self.inbox
        return True

    def _cancel(self, receive: ControlMessage) -> None:
        _mpi.cancel(receive)
        while _mpi.test(receive) < 0:
            pass

    def stop_listening(self) -> None:
        if self.listening:
            self._cancel(self.listener)
        if self.ring:
            self._cancel(self.pulse)
        self.listening, self.ring = False, 0


control = Control()
progress.register(control, SEND + 1, True)
