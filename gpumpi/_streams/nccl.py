# cython: language_level=3
"""A queue's calls by NCCL. No vote precedes them, so a rank makes up for its own layouts and pending requests."""

from typing import Any

import cython
from cython.cimports.gpumpi._streams import c_link
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.nccl import Clique, NcclCall, cliques, group_of, limit_for
from gpumpi._collectives.limits import limits
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gpu import PieceList
from gpumpi._library.values import collect
from gpumpi._p2p.matching import communicators
from gpumpi._selector.profile import ANY_SIZE
from gpumpi._streams.sequencer import LaunchMemory, Sequencer
from gpumpi._streams.status import RANK_FAILED
from gpumpi._streams.table import Posting, new_posting


class QueueNccl:
    sequencer: Sequencer
    clique: Clique | None
    limit: int
    is_guarded: bool  # or else NCCL is forced, and then gets its calls as they come
    is_open: bool
    scratch: LaunchMemory
    lane_memory: int  # for a launch beside the queue's own

    def __init__(self, sequencer: Sequencer, comm: Any, is_allowed: bool) -> None:
        """Collective. NCCL needs all ranks to capture a call or none, which only the program can promise."""
        self.sequencer, self.scratch, self.is_guarded = (
            sequencer,
            LaunchMemory(sequencer.gpu),
            not limits.nccl_is_forced,
        )
        self.limit = limit_for(len(sequencer.routes.nodes) > 1, sequencer.size)
        if self.limit != ANY_SIZE:
            self.clique = self._join(comm, is_allowed or limits.nccl_is_forced)
        if self.clique is None:
            self.limit = ANY_SIZE
        else:
            cliques.owner = cython.cast(object, self).on_failure
        with cliques.starting:
            cliques.queues, self.is_open = cliques.queues + 1, True

    def _join(self, comm: Any, is_allowed: bool) -> Clique | None:
        world_ranks: list[int] = communicators.get(comm).world_ranks(None)
        is_allowed &= MPI.UNDEFINED not in world_ranks
        wish: int = cliques.wish(group_of(world_ranks), self.sequencer.gpu) if is_allowed else 0
        clique: Clique | None = cliques.by_group.get(group_of(world_ranks))
        try:
            if not self.is_guarded:
                self.lane_memory = self.sequencer.routes.zeroed(self.sequencer.routes.widest.lane_memory_bytes).address
        except DeviceError:
            wish = 0
        if set(collect(comm, wish)) != {wish} or not wish:
            return None
        return clique or cliques.start(comm, world_ranks, self.sequencer.gpu)

    def _move(self, buffer: Buffer, flat: int, gather: bool) -> None:
        pieces: PieceList = PieceList()
        buffer.append_to(pieces, 0, buffer.nbytes, flat, gather)
        self.sequencer.keep(buffer)
        counters.kernel_launches += self.sequencer.gpu.launch(pieces, self.sequencer.stream, 0, 0, 0)

    def _signal(self, sends: bool) -> None:
        signal: Posting = new_posting(
            self.sequencer.link(self.sequencer.rank, sends, True, False), None, 0, 0, c_link.AWAITED
        )
        self.sequencer.launch([signal], 0, 0)

    def _launch_beside_requests(self, clique: Clique, call: NcclCall, source: int, target: int) -> None:
        """A peer may need one of them before it makes this call. So a launch moves them until NCCL has finished."""
        sequencer: Sequencer = self.sequencer
        side: int = sequencer.side_stream
        usual = sequencer.stream, sequencer.lane_memory, sequencer.pending, sequencer.suspended
        sequencer.leave()
        sequencer.ordering.wait(side, sequencer.tail.event, False)
        clique.launch(call, source, target, side)
        sequencer.stream, sequencer.lane_memory, sequencer.pending, sequencer.suspended = side, self.lane_memory, [], 0
        try:
            self._signal(True)
            sequencer.ordering.record(sequencer.tail.event, side)
        finally:
            sequencer.stream, sequencer.lane_memory, sequencer.pending, sequencer.suspended = usual
        self._signal(False)
        sequencer.ordering.wait(sequencer.stream, sequencer.tail.event, False)
        sequencer.nudge()  # a graph's event follows one node, which must be behind both streams

    def _launch(self, clique: Clique, call: NcclCall) -> None:
        sequencer: Sequencer = self.sequencer
        source: int = 0 if call.source is None else call.source.address
        target: int = 0 if call.target is None else call.target.address
        if call.packs or call.unpacks:
            second: int = cython.cast(Buffer, call.source).nbytes + 255 & -256 if call.packs else 0
            flat: int = self.scratch.address(second + (cython.cast(Buffer, call.target).nbytes if call.unpacks else 0))
            source, target = flat if call.packs else source, flat + second if call.unpacks else target
        if call.packs:
            self._move(cython.cast(Buffer, call.source), source, True)
        clique.in_graphs |= sequencer.tail.capture != 0
        if sequencer.pending and not self.is_guarded:
            self._launch_beside_requests(clique, call, source, target)
        else:
            clique.launch(call, source, target, sequencer.stream)
        if call.unpacks:
            self._move(cython.cast(Buffer, call.target), target, False)
        if sequencer.tail.capture:
            sequencer.ordering.record_in_graph(sequencer.running.event, sequencer.stream)
        sequencer.ordering.capture.frontier = 0

    def launch(self, call: NcclCall) -> None:
        """Between the sequencer's `enter` and `leave`. A failed capture runs nothing, and so strands no peer."""
        try:
            self._launch(cython.cast(Clique, self.clique), call)
        except (DeviceError, MemoryError):
            self.sequencer.status.check(self.sequencer.rank)  # an abort may have taken NCCL away just then
            if not self.sequencer.tail.capture:
                self.sequencer.status.has_told = True
                self.sequencer.abort(RANK_FAILED)
            raise
        counters.queued_by_nccl += 1

    def on_failure(self, clique: Clique) -> None:
        """Before NCCL's kernels are ended, so that nobody takes what they leave for a result."""
        if clique is self.clique and not self.sequencer.status.is_aborted():
            self.sequencer.abort(RANK_FAILED)

    def follow_abort(self) -> None:
        if self.clique is not None and self.sequencer.status.is_aborted():
            cliques.drop(self.clique, "a queue has been aborted", True)

    def abandon_unguarded(self) -> bool:
        """The ranks have made different calls, and no kernel of gpumpi's would tell that NCCL's wait for ever."""
        if self.clique is None or self.is_guarded:
            return False
        self.sequencer.abort(RANK_FAILED)
        self.follow_abort()
        return True

    def close(self) -> None:
        if self.clique is not None:
            if self.sequencer.status.is_aborted() or not self.sequencer.is_idle():
                cliques.drop(self.clique, "a queue has been abandoned", True)
            self.clique = cliques.owner = None
        cliques.queues, self.is_open = cliques.queues - self.is_open, False
