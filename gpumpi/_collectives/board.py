# cython: language_level=3
"""Within a node, the ranks of a team vote and keep in step on lines of shared memory, which board.h lays out."""

from __future__ import annotations

from collections import deque

from cython.cimports.gpumpi._collectives import c_board

from gpumpi._collectives.agreement import Ballot
from gpumpi._core.team import MOST_TEAMS, Team
from gpumpi._p2p.peers import peers


class OwnLines:
    """A line serves again only once all ranks have found it, since one that looked later would wait for it for ever."""

    taken: set[int]
    retired: deque[Board]  # whose lines are still taken
    following: int
    full: bool

    def __init__(self) -> None:
        self.taken, self.retired = set(), deque()

    def reclaim(self, most: int) -> None:
        board: Board
        for _ in range(min(most, len(self.retired))):
            board = self.retired.popleft()
            if board.is_known_to_all():
                self.taken.remove(board.index)
            else:
                self.retired.append(board)

    def has_room(self) -> bool:
        self.reclaim(c_board.BOARD_LINES if len(self.taken) == c_board.BOARD_LINES else 2)
        return len(self.taken) < c_board.BOARD_LINES

    def take(self) -> int:
        while self.following in self.taken:
            self.following = (self.following + 1) % c_board.BOARD_LINES
        index: int = self.following
        self.taken.add(index)
        self.following = (index + 1) % c_board.BOARD_LINES
        return index


_own_lines: OwnLines = OwnLines()


class Board(Ballot):
    name: int  # the same on each rank
    rings: list[int]
    lines: list[int]  # each rank's: 0 until it has been found, and negative if it has none
    index: int  # of this rank's line
    own: int  # 0 if it has none
    number: int  # of the latest vote
    run: int  # the calls so far that were agreed on and have begun
    stage: int  # of that run
    has_stopped: bool  # voting, for good
    out_of_reach: bool  # some rank cannot map another's device memory

    def __init__(self, team: Team, name: int) -> None:
        self.team, self.name, self.lines = team, name, [0] * team.size
        self.rings = [peers.get(rank).ring for rank in team.world_ranks]
        _own_lines.full |= not _own_lines.has_room() or team.number >= MOST_TEAMS
        if _own_lines.full:
            c_board.mark_full(self.rings[team.rank])
        else:
            self.index = _own_lines.take()
            self.own = c_board.claim_line(self.rings[team.rank], self.index, name, team.number)

    def cast(self, stance: int) -> None:
        self.number += 1
        self.stance = stance
        if self.own and not self.has_stopped:
            c_board.cast_vote(self.own, self.number, stance)

    def _line_of(self, rank: int) -> int:
        line: int = self.lines[rank]
        if not line:
            self.lines[rank] = line = c_board.find_line(self.rings[rank], self.name)
            if line > 0:
                self.team.numbers[rank] = c_board.team_on(line)
            if line > 0 and self.own:
                c_board.count_finder(line)
        return line

    def _vote_of(self, rank: int) -> int:
        line: int = self._line_of(rank)
        if line > 0:
            return c_board.read_vote(line, self.name, self.number, self.stance)
        return c_board.DECLINED if line else c_board.UNDECIDED

    def _tally(self) -> int:
        rank: int
        worst: int = c_board.AGREED
        complete: bool = True
        for rank in range(self.team.size):
            vote: int = self._vote_of(rank)
            worst, complete = max(worst, vote), complete and vote != c_board.UNDECIDED
        return worst if complete or worst >= c_board.GIVEN_UP else c_board.UNDECIDED

    def outcome(self) -> int:
        outcome: int = self._tally()
        if c_board.UNDECIDED < outcome < c_board.GIVEN_UP:
            # A rank that was read first may have withdrawn before the last one voted.
            c_board.order_store_before_loads()
            outcome = self._tally()
        if c_board.UNDECIDED < outcome < c_board.GIVEN_UP:
            c_board.record_outcome(self.own, self.number, outcome)
        return outcome

    def common_marks(self) -> int:
        """Those that every rank has on its stance; or a negative number, unless all have voted."""
        rank: int
        common: int = c_board.RETURNED | c_board.ATTENDS
        for rank in range(self.team.size):
            self._line_of(rank)
            marks: int = c_board.marks_on(self.lines[rank], self.name, self.number) if self.lines[rank] > 0 else -2
            if marks < 0:
                return marks
            common &= marks
        return common

    def withdraw(self) -> None:
        """Gives up on the ranks that have not voted, unless they do so at this very moment."""
        c_board.toggle_marks(self.own, c_board.WITHDRAWING)
        c_board.order_store_before_loads()
        c_board.toggle_marks(self.own, c_board.WITHDRAWING | c_board.WITHDRAWN * (self.common_marks() < 0))

    def mark_return(self, attends: bool) -> None:
        if self.own:
            c_board.toggle_marks(self.own, c_board.RETURNED | c_board.ATTENDS * attends)

    def stop(self) -> None:
        self.has_stopped = True
        c_board.cast_last_vote(self.own)

    def awaits_rank_in_barrier(self) -> bool:
        """Whether a rank has entered this rank's next barrier without casting the vote that is open."""
        rank: int
        for rank in range(self.team.size if self.own else 0):
            line: int = self._line_of(rank)
            following: int = (c_board.barriers_on(self.own) + 1) % c_board.BARRIERS
            if line > 0 and c_board.barriers_on(line) == following and self._vote_of(rank) == c_board.UNDECIDED:
                return True
        return False

    def enter_barrier(self) -> None:
        if self.own:
            c_board.enter_barrier(self.own)

    def reach(self, stage: int, trouble: int, notice: int) -> None:
        self.run += stage == c_board.READY_STAGE
        self.stage = stage
        c_board.reach_stage(self.own, self.run, stage, trouble, notice)

    def trouble(self) -> int:
        """That of all ranks together, or a negative number until all have reached this rank's stage."""
        trouble: int = 0
        for line in self.lines:
            trouble |= c_board.trouble_at(line, self.name, self.run, self.stage)
        return trouble

    def ranks_with(self, trouble: int) -> list[int]:
        return [
            rank
            for rank in range(self.team.size)
            if c_board.trouble_at(self.lines[rank], self.name, self.run, self.stage) & trouble
        ]

    def absentees(self) -> list[int]:
        absent = [rank for rank in range(self.team.size) if self._vote_of(rank) == c_board.UNDECIDED]
        # Only the highest bit tells a negative number from a trouble.
        return (self.ranks_with(1 << 30) if self.run else []) or absent

    def is_known_to_all(self) -> bool:
        """Whether the ranks that have lines have all found this rank's, and it has found theirs."""
        lines: list[int] = [self._line_of(rank) for rank in range(self.team.size)]
        return 0 not in lines and c_board.finders_of(self.own) == len([line for line in lines if line > 0])

    def retire(self) -> None:
        if self.own:
            _own_lines.retired.appendleft(self)
            _own_lines.reclaim(1)
