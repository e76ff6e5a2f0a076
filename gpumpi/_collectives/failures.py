# cython: language_level=3
"""Tells the ranks that are in a call of the library's that one rank's input to it is worthless.

The library has no way to say so, and they may be waiting in it. So their progress threads take a notice and answer it,
and only then does the rank that has failed join the call.
"""

from typing import Any

import numpy as np
from cython.cimports.gpumpi._collectives import c_roles
from mpi4py import MPI

from gpumpi._collectives.agreement import followed
from gpumpi._collectives.methods import Method
from gpumpi._collectives.staging import spoiled_calls
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._core.team import Team
from gpumpi._device.cuda import DeviceError

# In place of the rank that has failed, in an answer.
_WILL_RAISE: int = -1
_CANNOT_RAISE: int = -2


def _dependents(method: Method, team: Team, comm: Any, root: object) -> list[int]:
    """The ranks whose results depend on this rank's input."""
    if method.along_edges:
        return list(set(comm.outedges) - {MPI.PROC_NULL})
    if method.role == c_roles.BCAST or method.role == c_roles.SCATTER:
        return team.everyone if team.rank == root else []
    if method.role == c_roles.GATHER or method.role == c_roles.REDUCE:
        return [rank for rank in team.everyone if rank == root]
    return team.everyone[team.rank :] if method.role == c_roles.SCAN or method.role == c_roles.EXSCAN else team.everyone


class Failures:
    """A call is known by its communicator's name and its number there. The notices have the tag that no team has."""

    heard: dict[object, DeviceError]
    unanswered: dict[tuple[int, int], int]  # negative once a rank has said that it cannot raise

    def __init__(self) -> None:
        self.heard, self.unanswered = spoiled_calls, {}

    def _send(self, world_rank: int, call: tuple[int, int], word: int) -> None:
        notice = np.array([*call, word], np.int64)
        followed(job.team_comm.Isend(notice, world_rank, job.largest_tag), notice)

    def tell(self, call: tuple[int, int], method: Method, team: Team, comm: Any, root: object) -> None:
        """With the engine locked. The rank may join the call once `unanswered` is 0 for it."""
        ranks = [team.world_ranks[rank] for rank in _dependents(method, team, comm, root) if rank != team.rank]
        self.unanswered[call] = len(ranks)
        for rank in ranks:
            self._send(rank, call, team.rank)

    def listen(self, can_raise: Any) -> None:
        """With the engine locked, between rounds."""
        status, notice = MPI.Status(), np.empty(3, np.int64)
        while (message := job.team_comm.Improbe(tag=job.largest_tag, status=status)) is not None:
            message.Recv(notice)
            name, number, word = notice.tolist()
            call = name, number
            if word < 0:
                if self.unanswered.get(call, 0) > 0:
                    self.unanswered[call] = self.unanswered[call] - 1 if word == _WILL_RAISE else -1
                continue
            if raises := can_raise(name, number):
                text = f"CUDA has failed on another rank's array: rank {word} gave this call no input"
                self.heard.setdefault(call, DeviceError(text))
            with progress:
                self._send(status.source, call, _WILL_RAISE if raises else _CANNOT_RAISE)


failures = Failures()
