# cython: language_level=3
"""Gives back memory that CUDA knows of, at a moment when the wait for the whole device holds up no other rank."""

from collections import deque
from collections.abc import Callable

from gpumpi._device.gate import Gate, gate
from gpumpi._memory.regions import Region

_gate: Gate = gate


class Disposal:
    regions: deque[Region]
    chores: deque[Callable[[], None]]  # which give back other things
    overdue: int  # rounds of chores that were not admitted, as none is while a queue has graphs; a caller then tries

    def __init__(self) -> None:
        self.regions, self.chores = deque(), deque()

    def run(self) -> None:
        """As far as the gate allows. Without the engine's lock."""
        region: Region
        self.overdue = 0
        while self.chores and _gate.admits(False):
            self.chores.popleft()()
        while self.regions and _gate.admits(False):
            region = self.regions.popleft()
            _gate.waiters += 1
            try:
                region.close()
            finally:
                _gate.waiters -= 1

    def finish(self) -> None:
        """At the end of the job."""
        while self.regions:
            self.regions.popleft().close()


disposal = Disposal()
