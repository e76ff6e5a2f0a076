# cython: language_level=3
"""A queue's sends and receives, and their requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cython
from cython.cimports.gpumpi._streams import c_link
from mpi4py import MPI

from gpumpi._base.counters import Counters, counters
from gpumpi._buffers.arrays import Library
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.interchange import stream_handle
from gpumpi._buffers.spec import Specs, specs
from gpumpi._core.job import Job, job
from gpumpi._streams.call import QueueCall, with_known_stream
from gpumpi._streams.sequencer import Sequencer
from gpumpi._streams.table import Posting

_counters: Counters = counters
_specs: Specs = specs
_job: Job = job
_PROC_NULL: int = MPI.PROC_NULL
_ANY_SOURCE: int = MPI.ANY_SOURCE
_ANY_TAG: int = MPI.ANY_TAG
_ON_HOST: str = "since the host does not learn how a queued call went: use the communicator's own call for that"


def refuse_status(status: object) -> None:
    if status is not None:
        raise ValueError(f"a queue gives no status, {_ON_HOST}")


class QueueRequest(Posting):
    """Waiting for it holds back the stream, and not the host."""

    messages: Messages
    named: object  # its `stream`
    stream: int  # on which it was started
    persistent: bool

    def __bool__(self) -> bool:
        return self.pending or self.persistent

    @property
    def advice(self) -> str:
        """For the error of a call that does not take it."""
        return f": that can only be given to Waitall and Startall, {_ON_HOST}"

    def Wait(self, status: object = None, *, stream: Any = None) -> bool:
        refuse_status(status)
        self.messages.wait([self], stream)
        return True

    def Start(self, *, stream: Any = None) -> None:
        self.messages.start([self], stream)

    def Free(self, *, stream: Any = None) -> None:
        """It first queues the wait for a request that is pending, since nothing else would finish that."""
        self.messages.wait([self], stream)
        self.persistent = False

    def Test(self, *arguments: Any) -> bool:
        raise NotImplementedError(f"a queue's request can only be waited for, {_ON_HOST}")

    def Cancel(self, *arguments: Any) -> None:
        self.Test()


class Messages:
    call: QueueCall
    size: int

    def __init__(self, call: QueueCall, size: int) -> None:
        self.call, self.size = call, size

    def _tag(self, tag: Any, sends: bool) -> int:
        if tag is None and not sends:
            return c_link.EVERY_TAG
        number: int = tag
        if number == _ANY_TAG and not sends:
            raise ValueError("a queue has no wildcards: name the tag, or leave it out to take the peer's next message")
        if not 0 <= number <= _job.largest_tag:
            raise MPI.Exception(MPI.ERR_TAG)
        return number

    def _describe(self, posting: Posting, spec: object, peer: int, tag: object, sends: bool, lasting: bool) -> None:
        """Its link stays None for `MPI.PROC_NULL`."""
        if peer == _PROC_NULL:
            return
        if peer == _ANY_SOURCE and not sends:
            raise ValueError("a queue has no wildcards: name the source, or receive with the communicator's own call")
        if not 0 <= peer < self.size:
            raise MPI.Exception(MPI.ERR_RANK)
        posting.tag, posting.array, posting.place = self._tag(tag, sends), spec, -1
        if lasting:
            posting.buffer = self.call.admit(_specs.describe(with_known_stream(spec), not sends, None), None)
        else:
            posting.buffer = self.call.describe(spec, not sends)
            _counters.note_device_bytes(posting.buffer.nbytes)
        posting.nbytes = posting.buffer.nbytes
        posting.link = cython.cast(Sequencer, self.call.sequencer).link(peer, sends, False, False)

    def _add(self, postings: list[Posting], spec: object, peer: int, tag: object, sends: bool) -> None:
        posting: Posting = Posting.__new__(Posting)
        self._describe(posting, spec, peer, tag, sends, False)
        if posting.link is not None:
            posting.roles = c_link.AWAITED
            postings.append(posting)

    def exchange(
        self, sendbuf: object, dest: int, sendtag: object, recvbuf: object, source: int, recvtag: object, stream: object
    ) -> None:
        postings: list[Posting] = []
        sequencer: Sequencer = self.call.begin(stream)
        try:
            self._add(postings, sendbuf, dest, sendtag, True)
            self._add(postings, recvbuf, source, recvtag, False)
            if postings:
                self.call.enter(sequencer)
                sequencer.launch(postings, 0, 0)
                self.call.leave(sequencer, postings)
        finally:
            self.call.end()

    def request(self, spec: object, peer: int, tag: object, sends: bool, persistent: bool, stream: object) -> object:
        request: QueueRequest = QueueRequest.__new__(QueueRequest)
        sequencer: Sequencer = self.call.begin(stream)
        try:
            request.messages, request.named, request.persistent = self, self.call.named, persistent
            self._describe(request, spec, peer, tag, sends, persistent)
            if request.link is not None and not persistent:
                self.call.enter(sequencer)
                sequencer.post(request)
                request.stream = self.call.stream
                self.call.leave(sequencer, None)
        finally:
            self.call.end()
        return request

    def start(self, requests: list[QueueRequest], stream: object) -> None:
        request: QueueRequest
        sequencer: Sequencer = self.call.begin(stream)
        try:
            for request in requests:
                if not request.persistent or request.pending:
                    raise MPI.Exception(MPI.ERR_REQUEST)
                if request.buffer is not None:
                    request.buffer = _specs.renew(request.buffer, True)
                    _counters.note_device_bytes(request.nbytes)
            self._add_streams(requests)
            self.call.enter(sequencer)
            earlier: int = len(sequencer.pending)
            try:
                for request in requests:
                    if request.pending:  # it is in the list twice
                        raise MPI.Exception(MPI.ERR_REQUEST)
                    if request.link is not None:
                        sequencer.post(request)
                        request.stream = self.call.stream
            except BaseException:
                while len(sequencer.pending) > earlier:
                    sequencer.pending.pop().pending = False
                raise
            self.call.leave(sequencer, None)
        finally:
            self.call.end()

    def _add_streams(self, requests: list[QueueRequest]) -> None:
        """The streams that their arrays are on now, unless the call has named one."""
        request: QueueRequest
        library: Library | None
        asked: Library | None = None
        if self.call.named is not None:
            return
        for request in requests:
            buffer: Buffer | None = request.buffer
            if request.named is not None:
                self.call.add_stream(stream_handle(request.named))
            elif buffer is not None and buffer.gpu is not None:
                library = buffer.library  # type: ignore[assignment]
                if library is not None and (library is not asked or library.per_array_stream):
                    self.call.add_stream(library.stream(buffer, buffer.array, True))
                    asked = library

    def wait(self, requests: list[QueueRequest], stream: object) -> None:
        request: QueueRequest
        pending: list[QueueRequest] = [request for request in requests if request.pending]
        if not pending:
            return
        elsewhere: bool = False
        sequencer: Sequencer = self.call.begin(stream)
        try:
            self._add_streams(pending)
            self.call.enter(sequencer)
            for request in pending:
                request.roles = c_link.AWAITED
                elsewhere |= request.named is not None or request.stream != self.call.stream
            if sequencer.is_overtaken():
                sequencer.launch_beside()
            else:
                sequencer.launch([], 0, 0)
            if elsewhere or self.call.others:
                sequencer.keep([(request.buffer, request.array, request.named) for request in pending])
            self.call.leave(sequencer, None)
            for request in pending:
                if not request.persistent:
                    request.buffer = request.array = None
        finally:
            self.call.end()


def _by_queue(requests: Sequence[Any]) -> dict[Messages, list[QueueRequest]]:
    groups: dict[Messages, list[QueueRequest]] = {}
    latest: Messages | None = None
    group: list[QueueRequest] = []
    for request in requests:
        if type(request) is QueueRequest:
            if cython.cast(QueueRequest, request).messages is not latest:
                latest = cython.cast(QueueRequest, request).messages
                group = groups.setdefault(latest, [])
            group.append(request)
    return groups


def _serve_queued(requests: Sequence[Any], starts: bool, statuses: object) -> Sequence[Any]:
    """Returns the other requests."""
    messages: Messages
    groups = _by_queue(requests) if isinstance(requests, (list, tuple)) else None
    if not groups:
        return requests
    refuse_status(statuses)
    for messages, group in groups.items():
        if starts:
            messages.start(group, None)
        else:
            messages.wait(group, None)
    return [request for request in requests if type(request) is not QueueRequest]


def wait_for_queued(requests: Sequence[Any], statuses: object) -> Sequence[Any]:
    return _serve_queued(requests, False, statuses)


def start_queued(requests: Sequence[Any]) -> Sequence[Any]:
    return _serve_queued(requests, True, None)
