# cython: language_level=3
"""Point-to-point calls, from their arguments to the engine's operations and back."""

from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._api.completion import Completion, Persistent, completion
from gpumpi._api.requests import Prequest, Request
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.spec import Specs, specs
from gpumpi._counters import counters
from gpumpi._device.cuda import DeviceError
from gpumpi._engine.channel import Channel, Channels, Held, channels
from gpumpi._engine.posting import Poster, poster
from gpumpi._engine.progress import Progress, progress
from gpumpi._library.calls import Mpi, mpi
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import pools
from gpumpi._memory.regions import Region
from gpumpi._protocols.job import Job, job
from gpumpi._protocols.operation import Operation, Pair
from gpumpi._protocols.send import Posted
from gpumpi._runtime import runtime

_mpi: Mpi = mpi
_job: Job = job
_specs: Specs = specs
_channels: Channels = channels
_poster: Poster = poster
_progress: Progress = progress
_completion: Completion = completion
_Request: Any = Request
_PROC_NULL: int = MPI.PROC_NULL
# In place of a send mode.
RECEIVE = -1
_RECEIVE: int = RECEIVE


class Plan(Persistent):
    """A send or receive whose buffer has been described: all that a persistent request keeps between starts."""

    channel: Channel
    buffer: Buffer | None  # None for `MPI.PROC_NULL`
    host_copy: Buffer | None
    peer: int
    tag: int
    mode: int
    follows_library: bool  # the user named no stream

    def post(self, blocking: bool, same_call: bool) -> Operation:
        """With the engine locked."""
        if self.buffer is None:
            return self._nothing()
        if self.mode == _RECEIVE:
            return _poster.receive(self.channel, self.buffer, self.peer, self.tag, self.host_copy, same_call)
        return _poster.send(
            self.channel, self.buffer, self.peer, self.tag, self.mode, self.host_copy, blocking, same_call
        )

    def _nothing(self) -> Operation:
        operation: Operation = Operation()
        status = MPI.Status()
        status.source = _PROC_NULL
        _mpi.copy_status(operation.status(), _mpi.status_of(status))
        operation.done = True
        return operation

    def start(self, same_call: bool) -> None:
        if self.channel.freed:
            raise MPI.Exception(MPI.ERR_COMM)
        shares_event = same_call
        if self.follows_library and self.buffer is not None:
            _specs.renew_stream(self.buffer)
            # Exporting through DLPack may itself have queued a wait.
            shares_event = same_call and self.buffer.export is None and self.buffer.parts is None
        self.active = self.post(False, shares_event)


class Exchange:
    def channel(self, comm: Any) -> Channel:
        channel: Channel | None = _channels.find(comm)
        if channel is not None:
            return channel
        runtime.start()  # if MPI was initialised through plain mpi4py, after the import
        return _channels.open(comm)

    def plan(
        self, comm: object, spec: object, peer: int, tag: int, mode: int, stream: object, host_copy: object
    ) -> Plan:
        plan: Plan = Plan.__new__(Plan)
        plan.channel, plan.peer, plan.tag, plan.mode = self.channel(comm), peer, tag, mode
        if peer == _PROC_NULL:
            return plan
        try:
            plan.buffer = _specs.describe(spec, mode == _RECEIVE, stream)
            if host_copy is not None:
                plan.host_copy = _specs.describe_host_copy(host_copy, plan.buffer)
        except DeviceError:
            self._let_peer_go_on(plan)
            raise
        plan.follows_library = stream is None
        return plan

    def _let_peer_go_on(self, plan: Plan) -> None:
        with _progress:
            if plan.mode == _RECEIVE:
                _poster.discard(plan.channel, plan.peer, plan.tag)
            else:
                _poster.send_failure_notice(plan.channel, plan.peer, plan.tag)

    def run(self, plan: Plan, status: object) -> None:
        """A blocking call."""
        operation: Operation
        report_to: int = 0 if status is None else _mpi.status_of(status)
        _progress.enter()
        try:
            operation = plan.post(True, False)
            self._await(operation)
        finally:
            _progress.leave()
        self._report(operation, report_to)

    def _await(self, operation: Operation) -> None:
        try:
            _progress.wait(operation)
        except BaseException:  # Ctrl-C: nobody is left to wait for a receive that has not matched
            operation.cancel()
            raise

    def _report(self, operation: Operation, status: int) -> None:
        if status:
            _mpi.copy_status(status, operation.status())
        if operation.error is not None:
            raise operation.error

    def conclude(self, operation: Operation, status: object) -> None:
        _progress.enter()
        try:
            self._await(operation)
        finally:
            _progress.leave()
        self._report(operation, 0 if status is None else _mpi.status_of(status))

    def request_for(self, operation: Operation) -> Any:
        request = _Request.__new__(_Request)
        _completion.attach(request, operation)
        return request

    def begin(self, plan: Plan) -> Any:
        """A nonblocking call."""
        operation: Operation
        if not _job.tokens and (request := self._begin_plain(plan)) is not None:
            return request
        _progress.enter()
        try:
            operation = plan.post(False, False)
        finally:
            _progress.leave()
        return self.request_for(operation)

    def _begin_plain(self, plan: Plan) -> Any:
        """Where no token can come, a host message needs no operation: its request is the library's own."""
        buffer: Buffer | None = plan.buffer
        posted: Posted = Posted.__new__(Posted)
        if buffer is None:
            return None
        if plan.mode != _RECEIVE and not _job.threaded and (buffer.gpu is not None or not buffer.is_whole_piece()):
            buffer = self._packed(plan)
        elif plan.host_copy is not None or plan.channel.holds_back(plan.peer):
            return self.refuse_if_unattended(plan.channel) if plan.mode == _RECEIVE else None
        if buffer.gpu is not None or not posted.use_in_place(buffer, True):
            return self.refuse_if_unattended(plan.channel) if plan.mode == _RECEIVE else None
        address, count, datatype, comm = posted.wire_address, posted.wire_count, posted.wire_type, plan.channel.handle
        if plan.mode == _RECEIVE:
            code = _mpi.irecv(posted, address, count, datatype, plan.peer, plan.tag, comm)
        else:
            code = _mpi.isend(posted, plan.mode, address, count, datatype, plan.peer, plan.tag, comm, False)
        if code > 0:
            raise MPI.Exception(code)
        request = _Request.__new__(_Request)
        _mpi.set_handle(request, posted.request)
        _mpi.set_payload(request, buffer)
        return request

    def refuse_if_unattended(self, channel: Channel) -> Any:
        if channel.has_twin and not _job.threaded:
            raise RuntimeError(
                "without MPI_THREAD_MULTIPLE nothing would finish this nonblocking receive while plain mpi4py "
                "waits for it: use the blocking call, or `from gpumpi import MPI` in place of gpumpi.wrap"
            )

    def _packed(self, plan: Plan) -> Buffer:
        """Without a progress thread, a send copies before it returns."""
        assert plan.buffer is not None
        packed: Buffer = _specs.describe(np.empty(plan.buffer.nbytes, np.uint8), True, None)
        self._pack(plan.buffer, Region(), packed.address)
        if plan.host_copy is not None:
            packed.move_on_host(0, packed.nbytes, plan.host_copy.address, True)
        if plan.buffer.gpu is not None:
            counters.sent["eager"].messages += 1
            counters.sent["eager"].nbytes += packed.nbytes
        return packed

    def _pack(self, buffer: Buffer, flat: Region, address: int) -> None:
        with _progress:
            _poster.await_stream(buffer)
            _poster.complete(_poster.copy(buffer, 0, buffer.nbytes, flat, address, True))

    def persist(self, plan: Plan) -> Any:
        if plan.buffer is not None and plan.mode != _RECEIVE:
            plan.channel.outlet(plan.peer)
            _poster.check_tag(plan.channel, plan.tag)
        request = Prequest()
        _completion.attach_refusing_handle(request)
        _mpi.set_payload(request, plan)
        return request

    def both(self, send: Plan, receive: Plan, pair: Pair) -> Pair:
        """The send goes first: MPI could reject it, and a receive cannot always be taken back."""
        sending: Operation
        if receive.buffer is not None and receive.peer != MPI.ANY_SOURCE:
            receive.channel.outlet(receive.peer)
        _progress.enter()
        try:
            sending = send.post(False, False)
            pair.join(sending, receive.post(False, send.buffer is not None and send.buffer.gpu is not None))
        finally:
            _progress.leave()
        return pair

    def replacing(self, send: Plan, receive: Plan) -> Pair:
        """The peer may read the outgoing data long after the incoming has been written."""
        pair: Pair = Pair()
        buffer: Buffer | None = send.buffer
        if buffer is not None and receive.buffer is not None and buffer.nbytes:
            slot: Slot | None = (
                None if buffer.gpu is None else pools.outbox(buffer.gpu).acquire(buffer.nbytes, buffer.gpu)
            )
            slot = slot or pools.bounce(buffer.nbytes, buffer.gpu)
            pair.occupy(slot)
            send.buffer = Buffer()
            send.buffer.set_contiguous(slot.address, buffer.nbytes)
            send.buffer.gpu, send.buffer.stream = slot.region.gpu, buffer.stream
            try:
                self._pack(buffer, slot.region, slot.address)
            except DeviceError:
                slot.release()
                self._let_peer_go_on(send)
                self._let_peer_go_on(receive)
                raise
        return self.both(send, receive, pair)

    def receive_held(self, held: Held, spec: object, stream: object, host_copy: object) -> Operation:
        buffer: Buffer = _specs.describe(spec, True, stream)
        copy: Buffer | None = None if host_copy is None else _specs.describe_host_copy(host_copy, buffer)
        with _progress:
            return _poster.receive_held(held, buffer, copy)

    def flush(self, comm: object) -> None:
        channel: Channel | None = _channels.find(comm)
        if channel is not None:
            with _progress:
                _poster.flush(channel)


exchange = Exchange()
