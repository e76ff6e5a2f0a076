# cython: language_level=3
"""Within a node, the ranks of a team vote and keep in step on the lines of their control blocks."""

import cython
from cython.cimports.gpumpi._collectives.agreement import c_block
from cython.cimports.gpumpi._core import c_registry
from cython.cimports.libc.stdlib import calloc

from gpumpi._collectives.agreement.base import Agreement
from gpumpi._core.job import job
from gpumpi._core.registry import Registry, registry
from gpumpi._core.team import Team
from gpumpi._p2p.peers import peers

_registry: Registry = registry
_FIRST_PAUSE: int = 16


def open_lines() -> None:
    """In private memory if the node's ranks have no shared one. The wrappers may use them until the process ends."""
    ring: int = peers.get(job.rank).ring
    size: int = cython.sizeof(c_registry.VoteLine)
    private: int = 0 if ring else cython.cast(cython.longlong, calloc(c_registry.LINES + 1, size))
    if not ring and not private:
        raise MemoryError
    _registry.tables.lines = c_block.lines_of(ring) if ring else (private + size - 1) // size * size


class NodeAgreement(Agreement):
    rings: list[int]
    lines: list[int]  # each rank's, or 0 if it has none
    introduced: bool
    run: int  # the calls so far that were agreed on and have begun
    stage: int  # of that run
    out_of_reach: bool  # some rank cannot map another's device memory
    # Since a rank has failed to map another's virtual memory, that is hidden up to this run, for so many in all.
    hidden_until: int
    pause: int

    def __init__(self, team: Team, line: int) -> None:
        """Every rank has claimed its line before any has the communicator, so one that is missing will not come."""
        Agreement.__init__(self, team, line)
        self.rings = [peers.get(rank).ring for rank in team.world_ranks]
        self.lines = [c_registry.find_line(c_block.lines_of(ring), self.name) for ring in self.rings]
        self.is_possible &= 0 not in self.lines

    def _vote_of(self, line: int) -> int:
        return c_block.read_vote(line, self.name, self.number, self.vote) if line else c_block.DECLINED

    def outcome(self) -> int:
        worst: int = c_block.AGREED
        complete: bool = True
        for line in self.lines:
            vote: int = self._vote_of(line)
            worst, complete = max(worst, vote), complete and vote != c_block.UNDECIDED
        if worst == c_block.DECLINED or not complete:
            return worst if worst == c_block.DECLINED else c_block.UNDECIDED
        c_block.record_outcome(self.line, self.number, worst)
        if not self.introduced:
            self.team.numbers, self.introduced = [c_block.team_on(line) for line in self.lines], True
        return worst

    def awaits_rank_in_barrier(self) -> bool:
        """Whether a rank has entered this rank's next barrier without casting the vote that is open."""
        following: int = (c_block.barriers_on(self.line) + 1) % c_registry.BARRIERS
        for line in self.lines:
            if line and c_block.barriers_on(line) == following and self._vote_of(line) == c_block.UNDECIDED:
                return True
        return False

    def reach(self, stage: int, error_flags: int, descriptor: int) -> None:
        self.run += stage == c_block.READY_STAGE
        self.stage = stage
        c_block.reach_stage(self.line, self.run, stage, error_flags, descriptor)

    def hide_granules(self) -> None:
        """For ever longer, since a try is slow, and the cause may last or pass."""
        self.pause = max(2 * self.pause, _FIRST_PAUSE)
        self.hidden_until = self.run + self.pause

    def error_flags(self) -> int:
        """That of all ranks together, or a negative number until all have reached this rank's stage."""
        error_flags: int = 0
        for line in self.lines:
            error_flags |= c_block.error_flags_at(line, self.name, self.run, self.stage)
        return error_flags

    def absentees(self) -> list[int]:
        ranks = range(self.team.size)
        late = [
            rank
            for rank in ranks
            if self.run and c_block.error_flags_at(self.lines[rank], self.name, self.run, self.stage) < 0
        ]
        return late or [rank for rank in ranks if self._vote_of(self.lines[rank]) == c_block.UNDECIDED]
