# cython: language_level=3
"""Tells the gate of the queues' kernels, any of which may be about to wait for a peer."""

from cython.cimports.cpython.pythread import PyThread_get_thread_ident

from gpumpi._core.progress import Progress, progress
from gpumpi._device.gate import Gate, Holder, gate
from gpumpi._library.calls import Mpi, mpi
from gpumpi._streams.sequencer import Sequencer

_gate: Gate = gate
_mpi: Mpi = mpi
_progress: Progress = progress
# The calls, and the graphs, whose arrays a queue may keep for a better moment, if they are from no pool.
_SPARED: int = 64


class WaitingKernels(Holder):
    sequencers: list[Sequencer]

    def __init__(self) -> None:
        self.sequencers = []

    def add(self, sequencer: Sequencer) -> None:
        self.sequencers.append(sequencer)
        _gate.has_queues = True

    def remove(self, sequencer: Sequencer) -> None:
        self.sequencers.remove(sequencer)
        _gate.has_queues = len(self.sequencers) > 0

    def gives_way(self, urgent: bool) -> bool:
        """An urgent call is let through: allocating, registering and opening do not wait for a running kernel.

        The program launches its graphs unseen, so while it has any, only its own threads may wait for the device.
        """
        sequencer: Sequencer
        thread: int = PyThread_get_thread_ident()
        if urgent:  # but it would block behind another thread's call that does, and a round must not
            return not (_progress.in_round and _progress.owner == thread and _gate.is_locked())
        for sequencer in self.sequencers:
            if sequencer.in_call or not sequencer.is_idle() or (thread == _progress.thread and sequencer.has_graphs()):
                return False
        return True

    def forget_finished(self, own: Sequencer) -> None:
        """Before a call's launches, or after a wait for them.

        To let go of an array may free it, which waits for every kernel, and spoils a capture. If the program has
        dropped it while no queue was busy, the next call of any queue finds them so, unless a graph has been launched.
        """
        sequencer: Sequencer
        is_due: bool = False
        has_graphs: bool = False
        for sequencer in self.sequencers:
            has_graphs |= len(sequencer.graphs) > 0
            is_due |= len(sequencer.used) > 0 or sequencer.ended_graphs() > 0
        if not is_due:
            return
        if (has_graphs or len(self.sequencers) > 1) and not own.tail.capture and self._are_idle(own):
            for sequencer in self.sequencers[:]:
                sequencer.forget_finished(0)
        elif not own.may_free:
            own.forget_finished(0)
        elif not own.tail.capture:
            own.forget_finished(_SPARED * has_graphs)

    def _are_idle(self, own: Sequencer) -> bool:
        sequencer: Sequencer
        for sequencer in self.sequencers:
            if (sequencer.in_call and sequencer is not own) or not sequencer.is_idle():
                return False
        return True

    def look_for_obstacles(self, asks_driver: bool) -> None:
        sequencer: Sequencer
        for sequencer in self.sequencers[:]:
            if not sequencer.is_idle():
                _gate.cores_held = _gate.has_one_connection
                _gate.may_lock = asks_driver and not _mpi.is_alone()
                _gate.locked = _gate.may_lock and sequencer.ordering.probe.is_driver_locked()
                return


waiting_kernels = WaitingKernels()
gate.holders.append(waiting_kernels)
