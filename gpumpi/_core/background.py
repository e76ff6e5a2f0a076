"""The progress thread: stands in for a caller who is elsewhere, and gives back what has gone idle."""

import sys
import threading
import time
from contextlib import suppress

from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import gate
from gpumpi._device.gpu import gpus
from gpumpi._memory.disposal import disposal
from gpumpi._memory.pools import pools
from gpumpi._memory.remote import mappings

# In nanoseconds. It polls hard while things move, and ever more seldom while they do not.
SHORTEST_PAUSE, LONGEST_PAUSE = 10_000, 40_000_000
CHORES_EVERY = 250_000_000
# Memory that is to be given back is kept for at most so many sweeps for the sake of the user's kernels.
MOST_PUT_OFF = 20


class Background(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="gpumpi progress", daemon=True)
        self.put_off = self.chores_at = self.departures = 0
        self.reported: set[type] = set()

    def run(self) -> None:
        progress.prepare_thread()
        pause = SHORTEST_PAUSE
        while progress.await_absence(pause, CHORES_EVERY):
            try:
                lively = self.take_turn()
            except Exception as error:  # one that belongs to an operation has failed that, and does not come here
                lively = False
                self.report(error)
            pause = SHORTEST_PAUSE if lively else min(pause + pause // 4, LONGEST_PAUSE)

    def take_turn(self) -> bool:
        if gpus.latest is not None:
            with suppress(DeviceError):
                gpus.latest.adopt_thread()
        lively = progress.take_over() or self.departures != progress.departures_seen
        self.departures = progress.departures_seen
        if mappings.has_dead:
            self.sweep(False)
            if disposal.regions and gate.admits(False) and not self.default_stream_is_busy():
                disposal.run()
        if time.monotonic_ns() >= self.chores_at:
            self.chores_at = time.monotonic_ns() + CHORES_EVERY
            self.do_chores()
        return lively

    def report(self, error: Exception) -> None:
        with suppress(Exception):  # memory may still be short
            if type(error) not in self.reported:
                print(f"gpumpi: rank {job.rank}'s progress thread goes on after {error!r}", file=sys.stderr, flush=True)
                self.reported.add(type(error))

    def sweep(self, ages: bool) -> None:
        progress.lock()
        try:
            mappings.sweep(ages)
            if ages:
                pools.sweep()
        finally:
            progress.unlock()

    def default_stream_is_busy(self) -> bool:
        with suppress(DeviceError):
            return any(gpu.context.default_stream_is_busy() for gpu in list(gpus.by_ordinal.values()))
        return False

    def do_chores(self) -> None:
        for chore in progress.chores:
            chore()
        self.sweep(True)
        # At a moment when waiting for the device holds nothing up, as far as the default stream can tell.
        is_held_back = bool(disposal.regions or disposal.chores) and not gate.admits(False)
        disposal.overdue = disposal.overdue + 1 if is_held_back else 0
        if disposal.regions and not is_held_back:
            self.put_off = self.put_off + 1 if self.put_off < MOST_PUT_OFF and self.default_stream_is_busy() else 0
            if not self.put_off:
                disposal.run()

    def stop(self) -> None:
        progress.stop_thread()
        self.join()
