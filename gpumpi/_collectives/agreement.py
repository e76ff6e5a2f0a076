# cython: language_level=3
"""The vote that opens a collective: a rank cannot see where its peers' arrays lie."""

from __future__ import annotations

from typing import Any

import numpy as np
from cython.cimports.gpumpi._collectives import c_board, c_roles
from mpi4py import MPI

from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.methods import Method
from gpumpi._core.operation import Group
from gpumpi._core.progress import progress
from gpumpi._core.team import MOST_TEAMS, Team

_limits: Limits = limits
# mpi4py's own, which are not counted.
_Iallgather: Any = MPI.Comm.Iallgather
_Iallreduce: Any = MPI.Comm.Iallreduce
_LONGEST_PAUSE: int = 64


class Ballot:
    """One rank's part in the votes of one team. It casts a vote only when it knows the outcome of the one before."""

    team: Team
    stance: int
    weighs: bool  # `is_due` needs the size of a call
    repeated: bool  # the latest call has raised before it took part, so the next stands for it

    def is_due(self, method: Method, weight: int) -> bool:
        """Whether the next call is voted on. `weight` is the size of its larger array, if every rank knows that."""
        return True

    def expect_repeat(self, has_cast: bool) -> None:
        self.repeated = has_cast

    def cast(self, stance: int) -> None:
        """Does not wait."""
        raise NotImplementedError

    def outcome(self) -> int:
        """With the engine locked."""
        raise NotImplementedError

    def absentees(self) -> list[int]:
        """The ranks that it is known to be waiting for."""
        return []


class Exchange(Group):
    """A nonblocking call of the library's, which nobody need wait for."""

    kept: object

    def on_message(self, code: int) -> None:
        self.fail(MPI.Exception(code) if code else None)
        self.seal()


def followed(request: MPI.Request, array: object) -> Exchange:
    exchange: Exchange = Exchange()
    exchange.kept = request, array
    exchange.begin_with(request)
    return exchange


class LibraryBallot(Ballot):
    """Between nodes, a vote is a small reduction of the library's. Small calls are staged without one.

    Nobody knows the size of a call with counts. So that a program's calls on host arrays do not pay for a vote each,
    every vote against such a method is followed by a longer pause, in which its calls are staged.
    """

    comm: MPI.Comm
    votes: Any
    numbers: Any
    introduction: Exchange | None
    introduced: bool
    exchange: Exchange
    method: Method  # of the latest call
    pauses: dict[Method, list[int]]  # the calls that are left of the pause, and its length

    def __init__(self, team: Team, comm: MPI.Comm) -> None:
        self.team, self.comm, self.weighs, self.pauses = team, comm, True, {}

    def is_due(self, method: Method, weight: int) -> bool:
        self.method = method
        if method.blocking and method.role == c_roles.BCAST:  # its root tells the others the way
            return False
        if method.persistent or not _limits.staged:
            return True
        if method.equal_blocks:
            return weight > _limits.staged
        pause: list[int] = self.pauses.setdefault(method, [0, 0])
        pause[0] -= 1
        return pause[0] < 0

    def expect_repeat(self, has_cast: bool) -> None:
        self.repeated = has_cast
        if not has_cast and self.method in self.pauses:
            self.pauses[self.method][0] += 1

    def cast(self, stance: int) -> None:
        self.stance = stance if self.team.number < MOST_TEAMS else c_board.AGAINST
        self.votes = np.array([self.stance, -self.stance], np.int64)
        with progress:
            if self.introduction is None:
                self.numbers = np.zeros(self.team.size, np.int64)
                self.numbers[self.team.rank] = self.team.number
                self.introduction = followed(_Iallgather(self.comm, MPI.IN_PLACE, self.numbers), self.numbers)
            self.exchange = followed(_Iallreduce(self.comm, MPI.IN_PLACE, self.votes, MPI.MIN), self.votes)
        if self.stance == c_board.AGAINST:
            self._pause(True)

    def _pause(self, longer: bool) -> None:
        if (pause := self.pauses.get(self.method)) is not None:
            pause[0], pause[1] = pause[1] * longer, min(2 * pause[1] + 1, _LONGEST_PAUSE) * longer

    def outcome(self) -> int:
        assert self.introduction is not None
        if self.stance == c_board.AGAINST:
            return c_board.DECLINED
        if not (self.exchange.done and self.introduction.done):
            return c_board.UNDECIDED
        if not self.introduced:
            self.team.numbers, self.introduced = self.numbers.tolist(), True
        least: int = self.votes[0]
        self._pause(least == c_board.AGAINST)
        if least == c_board.AGAINST or self.exchange.error is not None:
            return c_board.DECLINED
        if least == c_board.UNREADABLE:
            return c_board.SPOILED
        return c_board.AGREED if least == -self.votes[1] else c_board.MISMATCHED
