# cython: language_level=3
"""Tells the ranks that are in a call of the library's that one rank's input to it is worthless.

The library has no way to say so, and they are waiting in it. So their progress threads take a notice, and only then
does the rank that has failed join the call.
"""

from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._device.cuda import DeviceError


class Failures:
    """The notices have the one tag that no team has."""

    heard: list[Any]  # each holds the name of a communicator, the number of a call, and the rank that has failed

    def __init__(self) -> None:
        self.heard = []

    def tell(self, world_ranks: list[int], name: int, call: int, rank: int) -> None:
        """Returns when all of them know."""
        notice = np.array([name, call, rank], np.int64)
        MPI.Request.Waitall([job.team_comm.Issend(notice, each, job.largest_tag) for each in world_ranks])

    def listen(self) -> None:
        """A notice is listed before its sender can go on, and is filled in before the lock is free again."""
        if not job.tokens:
            return
        progress.lock()
        try:
            while (message := job.team_comm.Improbe(tag=job.largest_tag)) is not None:
                self.heard.append(np.zeros(3, np.int64))
                message.Recv(self.heard[-1])
        finally:
            progress.unlock()

    def check(self, name: int, call: int) -> None:
        with progress:
            ranks = [int(each[2]) for each in self.heard if each[0] == name and each[1] == call]
            self.heard = [each for each in self.heard if each[0] != name or each[1] > call]
        if ranks:
            raise DeviceError(f"CUDA has failed on another rank's array: rank {min(ranks)} gave this call no input")


failures = Failures()
progress.chores.append(failures.listen)
