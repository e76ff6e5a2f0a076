# cython: language_level=3
"""A receive, from its posting until it has either the payload or a token."""

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._core import c_registry
from cython.cimports.gpumpi._device import c_pieces
from cython.cimports.gpumpi._p2p import c_wire
from cython.cimports.gpumpi._p2p.c_wire import Token
from mpi4py import MPI

from gpumpi._base.counters import Tally, counters
from gpumpi._base.settings import ALWAYS_EAGER
from gpumpi._buffers.buffer import Buffer
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Operation
from gpumpi._core.registry import Registry, registry
from gpumpi._library.calls import Mpi, mpi
from gpumpi._library.poller import Poller, receives
from gpumpi._memory.pools import Pools, pools
from gpumpi._p2p.host_copy import HostCopy
from gpumpi._p2p.incoming import Incoming, Receivers, receivers, sender_failed
from gpumpi._p2p.matching import Communicator, Held
from gpumpi._p2p.mpi_memory import MpiMemory, mpi_memory
from gpumpi._p2p.peers import Peer, Peers, peers
from gpumpi._p2p.record import Record

_mpi: Mpi = mpi
_job: Job = job
_memory: MpiMemory = mpi_memory
_peers: Peers = peers
_pools: Pools = pools
_poller: Poller = receives
_registry: Registry = registry
_receivers: Receivers = receivers
_first_record: Record = Record()
_eager: Tally = counters.received["eager"]
_in_place: Tally = counters.received["aware"]
# The addresses on which a receive is posted. A second one there would overwrite the first one's token.
_posted_on: set[int] = set()
# A larger receive will most likely get a token, and is not worth pinned memory.
_LARGEST_PINNED_LANDING: int = 32 << 10
_ALWAYS_EAGER: int = ALWAYS_EAGER


def payload_size(data: bytearray) -> int:
    """Of a message that has the length of a token."""
    token = cython.declare(Token)
    c_pieces.move_stretch(
        cython.cast(cython.longlong, cython.cast(cython.p_char, data)), address_of(token), len(data), True
    )
    return token.size if token.key[0] == _job.key_low and token.key[1] == _job.key_high else len(data)


@cython.no_gc
@cython.cclass
class Receive(Operation):
    """MPI receives into the user's host buffer if it can, or else into a landing buffer.

    It goes on once it is `matched` and its stream is ready, which may happen in either order.
    """

    communicator: Communicator | None
    host_copy: HostCopy | None
    claimed: object  # its entry in `_posted_on`
    stream_ready: bool
    in_place: bool  # the library writes the device array itself
    broken: bool  # its stream has failed, so nothing may be written
    matched: bool
    size: int  # of the message, which a token only stands for
    transfer: Incoming | None  # from the token until it has been accepted
    early: Operation | None  # has fetched the data into its `array` before the token came

    def post(self, comm: int, source: int, tag: int) -> None:
        if self.in_place:
            _memory.use_flat(self, self.buffer.address, self.buffer.nbytes)
        else:
            self._choose_memory(False, c_wire.TOKEN_SIZE)
        code: int = _mpi.irecv(self, source, tag, comm)
        self.rejected = code > 0
        _poller.follow(self, code)

    def post_held(self, held: Held) -> None:
        # What a matched probe has left with the library is no token, and only that knows whose error it would be.
        # MPICH 5 over libfabric crashes if that probe was for any source, and the datatype has gaps.
        self._choose_memory(held.data is not None or not self.buffer.contiguous, c_wire.TOKEN_SIZE if held.size else 1)
        if held.data is None:
            _poller.follow(self, _mpi.imrecv(self, held.message))
            return
        data: int = cython.cast(cython.longlong, cython.cast(cython.p_char, held.data))
        c_pieces.move_stretch(data, self.address, len(held.data), True)
        _mpi.copy_status(self.status(), held.status())
        self.notify_message(0)

    def _choose_memory(self, land: bool, least: int) -> None:
        buffer: Buffer = self.buffer
        if not land and buffer.gpu is None and self.error is None:
            if not _job.tokens and _memory.use_in_place(self, buffer, True):
                return
            # A token that was cut short would strand its sender.
            if _job.tokens and buffer.nbytes >= c_wire.TOKEN_SIZE and not self._shares_memory():
                address: object = buffer.address
                if address not in _posted_on and _memory.use_in_place(self, buffer, False):
                    _posted_on.add(address)  # type: ignore[arg-type]
                    self.claimed = address
                    return
        self._use_landing(max(buffer.nbytes, least))

    def _shares_memory(self) -> bool:
        """With a pending receive of the library's. MPI forbids that, but benchmarks of bandwidth do it."""
        return self.buffer.address == _registry.tables.latest_address != 0

    def _use_landing(self, nbytes: int) -> None:
        room: int = nbytes + 2 if _job.fenced_landings else nbytes
        plentiful = nbytes <= _LARGEST_PINNED_LANDING and _pools.pinned.in_use < _pools.pinned.limit // 4
        if nbytes <= _ALWAYS_EAGER or plentiful or (self.copier is not None and not _job.tokens):
            self.occupy(_pools.bounce(room, self.buffer.gpu))
        else:
            self.occupy(_pools.address_space(room))
        assert self.slot is not None
        if _job.fenced_landings:
            _memory.use_fenced(self, self.address, self.slot.size)
        else:
            _memory.use_flat(self, self.address, nbytes)

    def cancel(self) -> None:
        if self.watched and not self.cancelling:
            _mpi.cancel(self)

    def on_message(self, code: int) -> None:
        if self.claimed is not None:
            _posted_on.remove(self.claimed)  # type: ignore[arg-type]
        if code:
            self.fail(MPI.Exception(code))
            _registry.tables.has_cut_tokens |= self.in_place and not self.rejected
        if code or (size := _mpi.received(self)) < 0:
            self.finish()
            return
        self.size, self.matched = size, True
        if size == c_wire.TOKEN_SIZE and _job.tokens:
            self._read_token()
        if self.size > self.buffer.nbytes:
            self._truncate()
        if self.stream_ready:
            self._proceed()

    def _read_token(self) -> None:
        token = cython.declare(Token)
        if self.in_place and self.buffer.gpu is not None:
            self.buffer.gpu.copy_and_wait(address_of(token), self.buffer.address, c_wire.TOKEN_SIZE)
        elif self.slot is None:
            self.buffer.move_on_host(0, c_wire.TOKEN_SIZE, address_of(token), True)
        else:
            c_pieces.move_stretch(self.address, address_of(token), c_wire.TOKEN_SIZE, True)
        if token.key[0] != _job.key_low or token.key[1] != _job.key_high:
            return
        self.vacate()
        _job.engaged, self.size = True, token.size
        _mpi.set_count(self.status(), self.size)
        if token.failed:
            self.fail(sender_failed(token.sender))
            return
        sender: Peer = _peers.get(token.sender)
        if not sender.is_new(token.transfer, token.serial):
            self.early = _receivers.early.pop((token.sender, token.serial))
            return
        sender.note_token(token.transfer, token.serial)
        self.transfer = _receivers.end_of(sender, token.transfer)
        self.transfer.on_token(token.size, token.wants_accept)
        if token.first.length:
            _first_record.fields = token.first
            self.transfer.on_ready(_first_record)

    def _truncate(self) -> None:
        _mpi.set_count(self.status(), self.buffer.nbytes)
        if self.error is None:
            error = self.error = MPI.Exception(MPI.ERR_TRUNCATE)
            error.add_note(f"a message of {self.size} bytes came for a buffer of {self.buffer.nbytes}")
            if self.communicator is not None and not self.communicator.freed:
                self.communicator.plain.Call_errhandler(MPI.ERR_TRUNCATE)

    def on_stream_ready(self, failure: Exception | None) -> None:
        if self.done:
            return
        if failure is not None:
            self.fail(failure)
            self.broken = True
        self.stream_ready = True
        if self.matched:
            self._proceed()

    def abandon(self, error: BaseException) -> None:
        if self.transfer is None:
            Operation.abandon(self, error)
        else:  # its sender must still be answered
            self.fail(error)
            self.broken = self.stream_ready = True
            self.matched = False
            self._proceed()

    def _proceed(self) -> None:
        transfer: Incoming | None = self.transfer
        if self._shares_memory():  # that receive keeps a copy of its token, which is about to be overwritten
            c_registry.find_tokens(cython.address(_registry.tables), cython.NULL, 0)
        if self.early is not None and not self.early.done:
            self.early.parent = self
        elif self.early is not None:
            self.on_child_finished(self.early)
        elif transfer is not None:
            self.transfer = None
            transfer.accept(self, self.host_copy, self.broken)
        elif self.slot is None or not self.size or self.error is not None:
            if self.in_place and self.error is None:
                _in_place.messages += 1
                _in_place.nbytes += self.size
            self.on_copied(None)
        else:
            self._deliver_payload()

    def on_child_finished(self, child: Operation) -> None:
        self.early = None
        self.fail(child.error)
        self.occupy(_pools.address_space(self.size))
        c_pieces.move_stretch(child.buffer.address, self.address, self.size, True)
        self._proceed()

    def _deliver_payload(self) -> None:
        assert self.slot is not None
        self.slot.touched = max(self.slot.touched, self.size)
        if self.copier is None:
            self.buffer.move_on_host(0, self.size, self.address, False)
            self.on_copied(None)
            return
        self.copier.scatter(self, self.buffer, 0, self.size)
        _eager.messages += 1
        _eager.nbytes += self.size

    def on_copied(self, failure: Exception | None) -> None:
        if failure is not None:
            self.fail(failure)
        if self.host_copy is not None:
            self.host_copy.take(self, None if self.slot is None else self, 0, self.size)
        self.finish()
