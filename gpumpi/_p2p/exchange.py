# cython: language_level=3
"""Point-to-point calls, from their arguments to the engine's operations and back."""

from typing import Any

import cython
from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer, unreadable
from gpumpi._buffers.cache import BufferCache, buffer_cache
from gpumpi._buffers.spec import Specs, specs
from gpumpi._copying.copier import Copier
from gpumpi._core.completion import Completion, completion
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Operation, Pair
from gpumpi._core.progress import Progress, progress
from gpumpi._core.registry import Registry, registry
from gpumpi._device.cuda import DeviceError
from gpumpi._library.calls import Mpi, mpi
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import pools
from gpumpi._p2p.matching import Communicator, Communicators, Held, communicators
from gpumpi._p2p.plan import MessagePlan
from gpumpi._p2p.posting import RECEIVE, Poster, poster
from gpumpi._p2p.truncation import truncation

_mpi: Mpi = mpi
_job: Job = job
_communicators: Communicators = communicators
_copies: Copies = copies
_poster: Poster = poster
_progress: Progress = progress
_completion: Completion = completion
_registry: Registry = registry
_buffer_cache: BufferCache = buffer_cache
_specs: Specs = specs
_RECEIVE: int = RECEIVE
_PROC_NULL: int = MPI.PROC_NULL
_ANY_SOURCE: int = MPI.ANY_SOURCE
_ANY_TAG: int = MPI.ANY_TAG


def _check_ints(peer: int, tag: int) -> None:
    if peer != cython.cast(cython.int, peer) or tag != cython.cast(cython.int, tag):
        raise OverflowError(f"the rank {peer} or the tag {tag} is too large to convert to int")


class Exchange:
    def leaves(self, spec: object, writes: bool) -> bool:
        """Whether mpi4py makes the call as it is. Once the engine has had work it makes all that it can, to go on."""
        if type(_specs.array_of(spec)) is _buffer_cache.kind or (_job.engaged and not _specs.is_too_intricate(spec)):
            return False
        return _specs.is_plain_host(spec, writes)

    def is_posted_on(self, spec: object) -> bool:
        """For a host array. The library's second receive into it would overwrite a token of the first."""
        latest: int = _registry.tables.latest_address
        return (
            latest != 0 and not _specs.is_too_intricate(spec) and _specs.describe(spec, False, None).address == latest
        )

    def plan(
        self,
        comm: object,
        spec: object,
        peer: int,
        tag: int,
        mode: int,
        stream: object,
        host_copy: object,
        lasting: bool = False,
    ) -> MessagePlan:
        _check_ints(peer, tag)
        plan: MessagePlan = MessagePlan.__new__(MessagePlan)
        plan.communicator, plan.peer, plan.tag, plan.mode = _communicators.get(comm), peer, tag, mode
        if peer != _PROC_NULL:
            plan.describe(spec, stream, host_copy, lasting)
        return plan

    def plan_matched(self, held: Held, spec: object, stream: object, host_copy: object) -> MessagePlan:
        plan: MessagePlan = MessagePlan()
        plan.held, plan.mode = held, RECEIVE
        plan.peer, plan.tag = _mpi.source(held.status()), _mpi.tag(held.status())
        plan.describe(spec, stream, host_copy, False)
        return plan

    def _post_at_once(self, comm: object, spec: object, peer: int, tag: int, mode: int, blocking: bool) -> Operation:
        """A call without keywords makes no plan, with which a window of 8-byte messages takes 10% longer."""
        _check_ints(peer, tag)
        communicator: Communicator = _communicators.get(comm)
        array = _specs.array_of(spec)
        buffer: Buffer = _buffer_cache.describe(spec, array, mode == _RECEIVE)
        if buffer.gpu is not None:
            buffer.gpu.refuse_capture(buffer.stream)
        _progress.enter()
        try:
            operation: Operation = _poster.post(communicator, None, buffer, array, peer, tag, mode, None, blocking)
            if blocking:
                self._await(operation)
        finally:
            _progress.leave()
        return operation

    def call(
        self,
        comm: object,
        spec: object,
        peer: int,
        tag: int,
        mode: int,
        status: object,
        stream: object,
        host_copy: object,
    ) -> None:
        """A blocking call."""
        if stream is not None or host_copy is not None or peer == _PROC_NULL:
            self.run(self.plan(comm, spec, peer, tag, mode, stream, host_copy), status)
        else:
            report_to: int = 0 if status is None else _mpi.status_of(status)
            self._report(self._post_at_once(comm, spec, peer, tag, mode, True), report_to)

    def start(
        self, comm: object, spec: object, peer: int, tag: int, mode: int, stream: object, host_copy: object
    ) -> Any:
        """A nonblocking call."""
        if stream is not None or host_copy is not None or peer == _PROC_NULL:
            return self.begin(self.plan(comm, spec, peer, tag, mode, stream, host_copy))
        return _completion.request_for(self._post_at_once(comm, spec, peer, tag, mode, False))

    def run(self, plan: MessagePlan, status: object) -> None:
        operation: Operation
        report_to: int = 0 if status is None else _mpi.status_of(status)
        _progress.enter()
        try:
            operation = plan.post(True)
            self._await(operation)
        finally:
            _progress.leave()
        self._report(operation, report_to)

    def _await(self, operation: Operation) -> None:
        try:
            if operation.copier is not None and not operation.done:
                operation.copier.standby.launch_ahead()
            _progress.wait(operation)
        except BaseException:  # Ctrl-C: nobody is left to wait for a receive that has not matched
            operation.cancel()
            raise
        finally:
            if operation.copier is not None:
                operation.copier.standby.dismiss()

    def _report(self, operation: Operation, status: int) -> None:
        if status:
            _mpi.copy_status(status, operation.status())
        if operation.error is not None:
            truncation.look_for_cut_tokens()  # the program may end before the progress thread has
            raise operation.error

    def begin(self, plan: MessagePlan) -> Any:
        operation: Operation
        _progress.enter()
        try:
            operation = plan.post(False)
        finally:
            _progress.leave()
        return _completion.request_for(operation)

    def _check_peer(self, plan: MessagePlan) -> None:
        """What MPI would reject only once the message is posted."""
        if plan.buffer is None or plan.communicator is None:
            return
        if plan.mode != _RECEIVE or plan.peer != _ANY_SOURCE:
            plan.communicator.queue(plan.peer)
        if plan.mode != _RECEIVE or plan.tag != _ANY_TAG:
            _poster.check_tag(plan.communicator, plan.tag)

    def persist(
        self, comm: object, spec: object, peer: int, tag: int, mode: int, stream: object, host_copy: object
    ) -> Any:
        plan: MessagePlan = self.plan(comm, spec, peer, tag, mode, stream, host_copy, True)
        if plan.buffer is not None and plan.buffer.failure is not None:
            raise plan.buffer.failure
        self._check_peer(plan)
        plan.receives = mode == _RECEIVE
        return _completion.persistent_request(plan)

    def pair(self, send: MessagePlan, receive: MessagePlan, replace: bool, blocking: bool, status: object) -> Any:
        """Posts both or neither. Returns a request, unless it is `blocking`."""
        pair: Pair = Pair.__new__(Pair)
        report_to: int = 0 if status is None else _mpi.status_of(status)
        self._check_peer(send)
        self._check_peer(receive)
        if replace and receive.buffer is not None:
            self._send_from_copy(send, pair)
        _progress.enter()
        try:
            self._post_both(send, receive, pair, blocking)
            if blocking:
                self._await(pair)
        finally:
            _progress.leave()
        if not blocking:
            return _completion.request_for(pair)
        self._report(pair, report_to)
        return None

    def _post_both(self, send: MessagePlan, receive: MessagePlan, pair: Pair, blocking: bool) -> None:
        """The receive goes first, since a blocking send may queue its copy on the stream that both wait for."""
        receiving: Operation = receive.post(blocking)
        copier: Copier | None = receiving.copier
        if blocking and copier is not None and send.buffer is not None and send.buffer.gpu is copier.gpu:
            asked: Buffer = cython.cast(Buffer, receive.buffer)
            copier.fences.known_idle = (
                not receiving.done and copier.received_into_idle and asked.stream == send.buffer.stream
            )
        try:
            pair.join(send.post(blocking), receiving)
        except BaseException:
            receiving.cancel()
            if copier is not None:
                copier.standby.dismiss()
            raise
        finally:
            if copier is not None:
                copier.fences.known_idle = False

    def send_half(self, send: MessagePlan, replace: bool, pair: Pair) -> Operation:
        """Of an exchange whose caller posts the receive."""
        if replace:
            self._send_from_copy(send, pair)
        return send.post(False)

    def _send_from_copy(self, send: MessagePlan, pair: Pair) -> None:
        """The peer may read the outgoing data long after the incoming has been written."""
        buffer: Buffer | None = send.buffer
        if buffer is not None and buffer.nbytes:
            slot: Slot | None = (
                None if buffer.gpu is None else pools.outbox(buffer.gpu).acquire(buffer.nbytes, buffer.gpu)
            )
            slot = slot or pools.bounce(buffer.nbytes, buffer.gpu)
            pair.occupy(slot)
            send.buffer = Buffer()
            send.buffer.set_contiguous(slot.address, buffer.nbytes)
            send.buffer.gpu, send.buffer.stream = slot.region.gpu, buffer.stream
            try:
                _copies.copy_whole(buffer, slot.region, slot.address, True, None)
            except DeviceError as error:
                send.buffer = unreadable(error)

    def flush(self, comm: object) -> None:
        communicator: Communicator | None = _communicators.find(comm)
        if communicator is not None:
            with _progress:
                _poster.flush(communicator)


exchange = Exchange()
