# cython: language_level=3
"""Starts sends and receives. Every method expects the engine's lock to be held."""

import cython
from mpi4py import MPI

from gpumpi._base.counters import Counters, counters
from gpumpi._base.recycling import Recycler
from gpumpi._base.settings import ALWAYS_EAGER
from gpumpi._buffers.buffer import Buffer, unreadable
from gpumpi._copying.copier import Copier
from gpumpi._copying.standby import Standby
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Operation
from gpumpi._core.progress import Progress, progress
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gpu import Gpu
from gpumpi._library.calls import BUFFERED, Mpi, mpi
from gpumpi._library.poller import Poller, receives
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.control import Control, control
from gpumpi._p2p.gdrcopy import library_takes
from gpumpi._p2p.host_copy import HostCopy
from gpumpi._p2p.matching import Communicator, Held
from gpumpi._p2p.neighbours import neighbours
from gpumpi._p2p.outgoing import Outgoing
from gpumpi._p2p.peers import Peer
from gpumpi._p2p.protocols.eager import EagerSend
from gpumpi._p2p.protocols.protocol import Choice
from gpumpi._p2p.receive import Receive
from gpumpi._p2p.selection import Selector, selector
from gpumpi._p2p.send import HostSend, ReleasedQueues, Send, SendQueue, released_queues
from gpumpi._p2p.states import Transfers, transfers

_copies: Copies = copies
_counters: Counters = counters
_mpi: Mpi = mpi
_job: Job = job
_progress: Progress = progress
_receives: Poller = receives
_selector: Selector = selector
_control: Control = control
_released: ReleasedQueues = released_queues
_transfers: Transfers = transfers
_host_sends: Recycler = Recycler(HostSend)
_eager_sends: Recycler = Recycler(EagerSend)
_transfer_sends: Recycler = Recycler(Outgoing)
_new_receives: Recycler = Recycler(Receive)
# In place of a send mode.
RECEIVE = -1
_RECEIVE: int = RECEIVE
_BUFFERED: int = BUFFERED
_ALWAYS_EAGER: int = ALWAYS_EAGER
# A send this large gains more from starting at once than from a batch.
_STARTS_AT_ONCE: int = 8 << 20
_LARGEST_BATCH: int = 32
_LARGEST_BATCH_OVER_PCIE: int = 2 << 20
# Until the next round each holds an event and a place in MPI's queue, and thousands of either are slow.
_MOST_UNPOLLED_RECEIVES: int = 128


class Poster:
    def _opened(self, buffer: Buffer) -> Buffer:
        """The buffer once its GPU is ready for copies, or a stand-in for it if CUDA fails."""
        try:
            _copies.copier_of(buffer)
        except DeviceError as error:
            return unreadable(error)
        return buffer

    def _select(self, queue: SendQueue, buffer: Buffer, mode: int) -> Send:
        peer: Peer | None = queue.peer
        choice: Choice
        if buffer.gpu is None:
            return cython.cast(Send, _host_sends.take())
        if buffer.nbytes <= _ALWAYS_EAGER or peer is None or mode == _BUFFERED or buffer.is_eager:
            return cython.cast(Send, _eager_sends.take())
        if peer.same_node and not peer.gpu:
            control_inbox.read_all()
        ranking: list[Choice] = _selector.ranking(buffer, peer, _transfers.sending.count)
        for level in range(len(ranking)):
            choice = ranking[level]
            if (
                choice.protocol.number
                and not peer.barred >> choice.protocol.number & 1
                and choice.protocol.suits(buffer, peer)
            ):
                send: Outgoing = cython.cast(Outgoing, _transfer_sends.take())
                send.peer, send.ranking, send.level = peer, ranking, level
                send.crosses_pcie = choice.protocol.crosses_pcie
                return send
        return cython.cast(Send, _eager_sends.take())

    def check_tag(self, communicator: Communicator, tag: int) -> None:
        if not 0 <= tag <= _job.largest_tag:
            communicator.raise_error(MPI.Exception(MPI.ERR_TAG))

    def send(
        self,
        communicator: Communicator,
        buffer: Buffer,
        array: object,
        dest: int,
        tag: int,
        mode: int,
        host_copy: HostCopy | None,
        blocking: bool,
    ) -> Send:
        """`array` is kept alive. `blocking`: the caller waits next, and for nothing else."""
        queue: SendQueue = communicator.queue(dest)
        self.check_tag(communicator, tag)
        if buffer.gpu is not None and (_copies.latest is None or _copies.latest.gpu is not buffer.gpu):
            buffer = self._opened(buffer)
        send: Send = self._select(queue, buffer, mode)
        _copies.prepare(send, buffer, _copies.copier_of(buffer))
        send.array, send.host_copy, send.queue, send.tag, send.mode = array, host_copy, queue, tag, mode
        send.start(blocking)
        _job.outstanding += 1
        if _job.tracer is not None and not send.done:
            send.trace = _job.tracer("send", buffer.nbytes, dest, tag)  # type: ignore[operator]
        return send

    def post(
        self,
        communicator: Communicator | None,
        held: Held | None,
        buffer: Buffer,
        array: object,
        peer: int,
        tag: int,
        mode: int,
        host_copy: HostCopy | None,
        blocking: bool,
    ) -> Operation:
        """Every send and receive of the user's comes through here."""
        if _counters.meter is not None and buffer.gpu is not None:
            _counters.note_device_bytes(buffer.nbytes)
        if mode == _RECEIVE:
            receive: Receive = self.receive(communicator, held, buffer, array, peer, tag, host_copy, blocking)
            if not blocking and receive.copier is not None:
                receive.copier.unpolled_receives += 1
                if receive.copier.unpolled_receives >= _MOST_UNPOLLED_RECEIVES:
                    _progress.poll()
            return receive
        assert communicator is not None
        send: Send = self.send(communicator, buffer, array, peer, tag, mode, host_copy, blocking)
        if not blocking:
            while not send.on_wire and not _job.threaded:
                _progress.step()
            if send.copier is not None:
                self._keep_moving(send, send.copier)
        return send

    def _keep_moving(self, send: Send, copier: Copier) -> None:
        """In a long row of sends, the GPU and the receiver can work on the first while the rest are being posted."""
        nbytes: int = send.buffer.nbytes
        copier.unpolled_sends += 1
        copier.unpolled_bytes += nbytes if send.crosses_pcie else 0
        if (
            nbytes >= _STARTS_AT_ONCE
            or copier.unpolled_sends >= _LARGEST_BATCH
            or copier.unpolled_bytes >= _LARGEST_BATCH_OVER_PCIE
        ):
            _progress.poll()
        elif copier.outbound.in_flight and not _progress.in_round and copier.outbound.has_news():
            # The part of a round that sends what has been copied out, and starts no batch of its own.
            _progress.in_round = True
            try:
                copier.outbound.poll()
                _released.poll()
                _control.flush()
            finally:
                _progress.in_round = False

    def receive(
        self,
        communicator: Communicator | None,
        held: Held | None,
        buffer: Buffer,
        array: object,
        source: int,
        tag: int,
        host_copy: HostCopy | None,
        blocking: bool,
    ) -> Receive:
        """On a communicator, or of a message that a probe has matched."""
        receive: Receive = cython.cast(Receive, _new_receives.take())
        if buffer.gpu is not None and (_copies.latest is None or _copies.latest.gpu is not buffer.gpu):
            buffer = self._opened(buffer)
        copier: Copier | None = _copies.copier_of(buffer)
        _copies.prepare(receive, buffer, copier)
        receive.array, receive.host_copy = array, host_copy
        receive.communicator = communicator if held is None else held.communicator
        receive.receiving, receive.stream_ready = True, copier is None
        if communicator is not None and communicator.held:
            held = communicator.find_held(source, tag)
        if held is not None:
            receive.post_held(held)
            if communicator is not None:  # only now, since there may have been no memory to receive it
                communicator.drop_held(held)
        elif communicator is not None:
            if blocking and _job.gdrcopy and host_copy is None and library_takes(buffer, None):
                receive.in_place = receive.stream_ready = True
                cython.cast(Copier, copier).received_into_idle, copier = True, None
            receive.post(communicator.handle, source, tag)
        _job.outstanding += 1
        if receive.done:
            return receive
        if _job.tracer is not None:
            receive.trace = _job.tracer("receive", receive.buffer.nbytes, source, tag)  # type: ignore[operator]
        if copier is not None and blocking:
            self._ask_stream(receive, copier)
        elif copier is not None:
            copier.fences.add(receive, buffer.stream)
        return receive

    def _ask_stream(self, receive: Receive, copier: Copier) -> None:
        """For a blocking receive. Its caller launches the standby kernel before it waits, if that is still to do."""
        buffer: Buffer = receive.buffer
        standby: Standby = copier.standby
        # Only if nothing else is going on: another thread's synchronisation would wait for the kernel.
        alone: bool = _job.outstanding == 1 and _mpi.is_alone()
        expected: bool = alone and (receive.watched or receive.transfer is not None) and standby.expect(buffer)
        # Data that needs no copy by its sender may be there before the kernel is, so that should not wait for us.
        if expected and copier.received_into_idle and buffer.contiguous and buffer.nbytes > _ALWAYS_EAGER:
            standby.launch_ahead()
        copier.received_into_idle = copier.fences.add_alone(receive, buffer.stream)
        if expected and not copier.received_into_idle:
            standby.dismiss()
        elif expected and receive.watched and not standby.running:
            _receives.test(receive)

    def flush(self, communicator: Communicator) -> None:
        """Until every send on the communicator is on the wire."""
        queue: SendQueue
        for queue in list(communicator.queues.values()):
            while queue.first_held is not None:
                _progress.step()


def greet(gpu: Gpu) -> None:
    neighbours.announce(gpu)
    _selector.check_hardware(gpu.hardware.name)


poster = Poster()
copies.at_first_use.append(greet)
