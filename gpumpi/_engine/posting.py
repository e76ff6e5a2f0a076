# cython: language_level=3
"""Starts sends, receives and local copies. Every method expects the engine's lock to be held."""

from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._device.cuda import DeviceError
from gpumpi._engine.channel import Channel, Held
from gpumpi._engine.progress import Progress, progress
from gpumpi._engine.receive import Receive
from gpumpi._library.calls import BUFFERED, Mpi, mpi
from gpumpi._memory.regions import Region
from gpumpi._protocols.eager import EagerSend
from gpumpi._protocols.job import Job, Peer, job
from gpumpi._protocols.operation import Operation, StreamWait
from gpumpi._protocols.outgoing import Outgoing, Senders, senders
from gpumpi._protocols.protocol import Step
from gpumpi._protocols.send import Outlet, Send
from gpumpi._selector.selector import Selector, selector

_mpi: Mpi = mpi
_job: Job = job
_progress: Progress = progress
_selector: Selector = selector
_senders: Senders = senders
_BUFFERED: int = BUFFERED
# A send this large gains more from starting at once than from a batch.
_STARTS_AT_ONCE: int = 8 << 20


class Poster:
    """`blocking`: the caller waits next, for nothing else. `same_call`: it queued no GPU work since the last post."""

    def _prepare(self, operation: Operation, buffer: Buffer, host_copy: Buffer | None) -> None:
        operation.buffer, operation.host_copy = buffer, host_copy
        _mpi.clear_status(operation.status())
        if buffer.gpu is not None:
            operation.copier = _progress.copier_for(buffer.gpu)

    def _select(self, outlet: Outlet, buffer: Buffer, mode: int) -> Send:
        peer: Peer | None = outlet.peer
        step: Step
        if buffer.gpu is None:
            return Send.__new__(Send)
        if peer is None or mode == _BUFFERED:
            return EagerSend.__new__(EagerSend)
        _progress.copier_for(buffer.gpu)
        if peer.same_node and not peer.gpu:
            _progress.read_mail()
        ranking: list[Step] = _selector.ranking(buffer, peer, len(_senders.transfers))
        for level in range(len(ranking)):
            step = ranking[level]
            if (
                step.protocol.number
                and not peer.barred >> step.protocol.number & 1
                and step.protocol.suits(buffer, peer)
            ):
                send: Outgoing = Outgoing.__new__(Outgoing)
                send.peer, send.ranking, send.level = peer, ranking, level
                return send
        return EagerSend.__new__(EagerSend)

    def check_tag(self, channel: Channel, tag: int) -> None:
        if not 0 <= tag <= _job.largest_tag:
            channel.raise_error(MPI.Exception(MPI.ERR_TAG))

    def send(
        self,
        channel: Channel,
        buffer: Buffer,
        dest: int,
        tag: int,
        mode: int,
        host_copy: Buffer | None,
        blocking: bool,
        same_call: bool,
    ) -> Send:
        outlet: Outlet = channel.outlet(dest)
        self.check_tag(channel, tag)
        try:
            send: Send = self._select(outlet, buffer, mode)
            self._prepare(send, buffer, host_copy)
        except DeviceError:
            self.send_failure_notice(channel, dest, tag)
            raise
        send.outlet, send.tag, send.mode = outlet, tag, mode
        send.start(blocking, same_call)
        send.begin()
        if _job.tracer is not None and not send.done:
            send.trace = _job.tracer("send", buffer.nbytes, dest, tag)  # type: ignore[operator]
        if blocking:
            return send
        if channel.has_twin or not _job.threaded:
            while not send.on_wire:
                _progress.step()
        if buffer.nbytes >= _STARTS_AT_ONCE and send.copier is not None:
            _progress.poll()
        return send

    def send_failure_notice(self, channel: Channel, dest: int, tag: int) -> None:
        """For a send that CUDA did not even let start."""
        send: Send = Send()
        self._prepare(send, Buffer(), None)
        send.outlet, send.tag = channel.outlet(dest), tag
        send.use_failure_notice()
        send.begin()
        send.outlet.enter(send)

    def receive(
        self, channel: Channel, buffer: Buffer, source: int, tag: int, host_copy: Buffer | None, same_call: bool
    ) -> Receive:
        try:
            receive: Receive = self._new_receive(buffer, host_copy)
        except DeviceError:
            self.discard(channel, source, tag)
            raise
        receive.channel = channel
        held: Held | None = channel.find_held(source, tag, True) if channel.held else None
        if held is None:
            receive.post(channel.handle, source, tag)
        else:
            receive.post_held(held)
        return self._begin_receive(receive, source, tag, same_call)

    def receive_held(self, held: Held, buffer: Buffer, host_copy: Buffer | None) -> Receive:
        receive: Receive = self._new_receive(buffer, host_copy)
        receive.post_held(held)
        return self._begin_receive(receive, _mpi.source(held.status()), _mpi.tag(held.status()), False)

    def discard(self, channel: Channel, source: int, tag: int) -> None:
        """For a receive that CUDA did not even let start: takes its message, so that the sender finishes."""
        nothing: Buffer = Buffer()
        nothing.set_contiguous(0, 0)
        self.receive(channel, nothing, source, tag, None, False).channel = None

    def _new_receive(self, buffer: Buffer, host_copy: Buffer | None) -> Receive:
        receive: Receive = Receive.__new__(Receive)
        self._prepare(receive, buffer, host_copy)
        receive.receiving, receive.stream_ready = True, buffer.gpu is None
        return receive

    def _begin_receive(self, receive: Receive, source: int, tag: int, same_call: bool) -> Receive:
        receive.begin()
        if receive.done:
            return receive
        if _job.tracer is not None:
            receive.trace = _job.tracer("receive", receive.buffer.nbytes, source, tag)  # type: ignore[operator]
        if receive.copier is not None:
            receive.copier.fences.add(receive, receive.buffer.stream, same_call)
        return receive

    def await_stream(self, buffer: Buffer) -> None:
        """Waits for the work that is queued on a device buffer's stream."""
        wait: StreamWait = StreamWait.__new__(StreamWait)
        self._prepare(wait, buffer, None)
        if wait.copier is not None:
            wait.begin()
            wait.copier.fences.add_alone(wait, buffer.stream)
            self.complete(wait)

    def copy(self, buffer: Buffer, offset: int, length: int, flat: Region, address: int, gather: bool) -> Operation:
        """Between a range of a buffer, whose stream has been awaited, and flat memory at an address in a region."""
        copy: Operation = Operation.__new__(Operation)
        self._prepare(copy, buffer, None)
        copy.address, copy.pinned, copy.on_device = address, flat.pinned, flat.gpu is not None
        copy.begin()
        if copy.copier is None:
            buffer.move_on_host(offset, length, address, gather)
            copy.finish()
        elif gather:
            copy.copier.gather(copy, buffer, offset, length)
        else:
            copy.copier.scatter(copy, buffer, offset, length)
        return copy

    def complete(self, operation: Operation) -> None:
        _progress.wait(operation)
        if operation.error is not None:
            raise operation.error

    def flush(self, channel: Channel) -> None:
        """Until every send on the communicator is on the wire."""
        outlet: Outlet
        for outlet in list(channel.outlets.values()):
            while outlet.held:
                _progress.step()


poster = Poster()
