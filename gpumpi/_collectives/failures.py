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
from gpumpi._collectives.staging import Staging
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._core.receipts import CallName, spoiled_calls
from gpumpi._core.team import Team
from gpumpi._device.cuda import DeviceError

# In place of the rank that has failed, in an answer.
_WILL_RAISE: int = -1
_CANNOT_RAISE: int = -2
# The answers that each warning still waits for; negative once a rank has said that it cannot raise.
_unanswered: dict[CallName, int] = {}


def _send(world_rank: int, call: CallName, word: int) -> None:
    """The notices have the tag that no team has."""
    notice = np.array([*call, word], np.int64)
    followed(job.team_comm.Isend(notice, world_rank, job.largest_tag), notice)


def _depending(method: Method, team: Team, comm: Any, root: object) -> list[int]:
    if method.along_edges:
        return list(set(comm.outedges) - {MPI.PROC_NULL})
    if method.role == c_roles.BCAST or method.role == c_roles.SCATTER:
        return team.everyone if team.rank == root else []
    if method.role == c_roles.GATHER or method.role == c_roles.REDUCE:
        return [rank for rank in team.everyone if rank == root]
    return team.everyone[team.rank :] if method.role == c_roles.SCAN or method.role == c_roles.EXSCAN else team.everyone


class Dependents:
    """The other ranks whose results depend on this rank's input."""

    rank: int
    world_ranks: list[int]

    def __init__(self, method: Method, team: Team, comm: Any, staging: Staging) -> None:
        ranks = _depending(method, team, comm, staging.arguments.get("root", 0))
        self.rank, self.world_ranks = team.rank, [team.world_ranks[rank] for rank in ranks if rank != team.rank]

    def ask(self, call: CallName) -> object:
        """With the engine locked. Whether all of them will raise, and None until that is known."""
        if call not in _unanswered:
            _unanswered[call] = len(self.world_ranks)
            for rank in self.world_ranks:
                _send(rank, call, self.rank)
        return None if _unanswered[call] > 0 else _unanswered.pop(call) == 0

    def warn(self, call: CallName) -> bool:
        """Returns whether this rank may join the call."""
        with progress:
            while (will_raise := self.ask(call)) is None:
                progress.step()
        return will_raise is True


def listen(can_raise: Any) -> None:
    """With the engine locked, between rounds."""
    status, notice = MPI.Status(), np.empty(4, np.int64)
    while (message := job.team_comm.Improbe(tag=job.largest_tag, status=status)) is not None:
        message.Recv(notice)
        name, number, start, word = notice.tolist()
        call = name, number, start
        if word < 0:
            if _unanswered.get(call, 0) > 0:
                _unanswered[call] = _unanswered[call] - 1 if word == _WILL_RAISE else -1
            continue
        if raises := can_raise(name, number):
            text = f"CUDA has failed on another rank's array: rank {word} gave this call no input"
            spoiled_calls.setdefault(call, DeviceError(text))
        with progress:
            _send(status.source, call, _WILL_RAISE if raises else _CANNOT_RAISE)
