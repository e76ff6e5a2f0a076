# cython: language_level=3
"""`eager`: device to a bounce buffer, and from there as a plain MPI message.

The receiver cannot tell it from a host message, so it needs nothing of gpumpi. Its other half is
the landing buffer that every device receive posts.
"""

import cython

from gpumpi._base.counters import Tally, counters
from gpumpi._core.job import Job, job
from gpumpi._library.calls import BUFFERED
from gpumpi._memory.pools import Pools, pools
from gpumpi._p2p.gdrcopy import library_takes
from gpumpi._p2p.mpi_memory import MpiMemory, mpi_memory
from gpumpi._p2p.peers import Peer
from gpumpi._p2p.send import Send

_job: Job = job
_memory: MpiMemory = mpi_memory
_pools: Pools = pools
_sent: Tally = counters.sent["eager"]
_sent_in_place: Tally = counters.sent["aware"]
_BUFFERED: int = BUFFERED


@cython.no_gc
@cython.cclass
class EagerSend(Send):
    def start(self, blocking: bool) -> None:
        assert self.copier is not None
        if blocking and _job.gdrcopy and self._suits_library():
            self._leave(self.buffer.address, _sent_in_place)
            self.queue.enter(self)
            return
        if self.host_copy is not None and self.host_copy.target.pinned:
            self.host_copy.lend(self, 0)
        else:
            self.occupy(_pools.bounce(self.buffer.nbytes, self.buffer.gpu))
        if blocking and self.pinned:
            self.copier.gather_in_stream_order(self, self.buffer)
            self.queue.enter(self)
        else:
            self.queue.enter(self)
            self.copier.fences.add(self, self.buffer.stream)

    def _suits_library(self) -> bool:
        peer: Peer | None = self.queue.peer
        return (
            peer is not None and self.host_copy is None and self.mode != _BUFFERED and library_takes(self.buffer, peer)
        )

    def _leave(self, address: int, sent: Tally) -> None:
        _memory.use_flat(self, address, self.buffer.nbytes)
        sent.messages += 1
        sent.nbytes += self.buffer.nbytes
        self.sendable = True

    def on_stream_ready(self, failure: Exception | None) -> None:
        assert self.copier is not None
        if failure is None:
            self.copier.gather(self, self.buffer, 0, self.buffer.nbytes)
        else:
            self.abandon(failure)

    def on_copied(self, failure: Exception | None) -> None:
        if failure is not None:
            self.abandon(failure)
            return
        if self.host_copy is not None:
            self.host_copy.take(self, self, 0, self.buffer.nbytes)
        self._leave(self.address, _sent)
        self.queue.release()

    def abandon(self, error: BaseException) -> None:
        if self.on_wire:
            Send.abandon(self, error)
        else:
            self.fail(error)
            self.use_failure_notice()
            self.queue.release()
