# cython: language_level=3
"""Between nodes, a vote is a dissemination of control records, in which each step reaches twice as far.

Only the first rank of each node takes part in that, for its *followers*: it asks them before, and tells them after.
The team's first vote carries every rank's number for it, and there each rank stands for itself.

A rank that gives its call to the library sends nothing, so that a program without device arrays pays nothing. Its
progress thread vetoes the records that come for a call which it has counted. A rank that gets a veto passes it to those
that send to it. Every row of ranks that are in favour ends at one that is not, so the veto reaches them all.
"""

from __future__ import annotations

from cython.cimports.gpumpi._collectives.agreement import c_block
from cython.cimports.gpumpi._core import c_registry
from cython.cimports.gpumpi._p2p import c_wire

from gpumpi._collectives.agreement.base import Agreement
from gpumpi._core.progress import RECEIVE, Source, progress
from gpumpi._core.registry import Registry, registry
from gpumpi._core.team import Team
from gpumpi._p2p.arrivals import ControlInbox, Listener, control_inbox
from gpumpi._p2p.control import Control, control
from gpumpi._p2p.peers import Peer, peers
from gpumpi._p2p.record import Record

_control: Control = control
_inbox: ControlInbox = control_inbox
_registry: Registry = registry
# The steps of a vote, beside those of the dissemination, which go by their reach.
_WITHIN_NODE: int = 0
_OUTCOME: int = -1


def _post(kind: int, name: int, number: int, peer: Peer, where: int, offset: int, length: int) -> None:
    record: Record = _control.record
    record.begin(kind, name, number)
    record.fields.where, record.fields.offset, record.fields.length = where, offset, length
    _control.post(peer)


class Mail:
    """What has come for one call."""

    line: int  # this rank's; 0 if it has none
    steps: dict[int, list[int]]  # the least and the greatest vote of each record
    members: dict[int, int]
    senders: list[Peer]
    is_vetoed: bool
    agreement: NetworkAgreement | None  # once this rank has voted too

    def __init__(self, line: int) -> None:
        self.line, self.steps, self.members, self.senders = line, {}, {}, []


class NetworkAgreement(Agreement):
    leaders: list[int]
    place: int  # among those, of this rank or its leader
    followers: list[int]
    reach: int  # the step whose records it waits for
    least: int
    most: int
    result: int
    introduced: bool  # until then, a vote carries the teams' numbers too

    def __init__(self, team: Team, line: int) -> None:
        Agreement.__init__(self, team, line)
        self.leaders, self.place, self.followers = team.everyone, team.rank, []

    def cast(self, vote: int) -> None:
        Agreement.cast(self, vote)
        self.least, self.most, self.result = self.vote, self.vote, c_block.DECLINED
        if self.is_possible:
            mail: Mail = _votes.mail_for(self.name, self.number, self.line)
            mail.agreement, mail.members[self.team.rank], self.result = (self, self.team.number, c_block.UNDECIDED)
            leads: bool = self.leaders[self.place] == self.team.rank
            self.reach = _WITHIN_NODE if leads else _OUTCOME
            self._tell(c_wire.VOTE, self.followers if leads else [self.leaders[self.place]], _WITHIN_NODE)
            if leads and not self.followers:
                self._step(mail)
            _control.flush()

    def _tell(self, kind: int, ranks: list[int], step: int) -> None:
        for rank in ranks:
            _post(kind, self.name, self.number, peers.get(self.team.world_ranks[rank]), step, self.least, self.most)

    def _leader(self, distance: int) -> int:
        return self.leaders[(self.place + distance) % len(self.leaders)]

    def _step(self, mail: Mail) -> None:
        self.reach = max(2 * self.reach, 1)
        if self.reach >= len(self.leaders):
            return
        peer: Peer = peers.get(self.team.world_ranks[self._leader(self.reach)])
        for behind in range(0 if self.introduced else min(self.reach, self.team.size - self.reach)):
            rank = self._leader(-behind)
            _post(c_wire.MEMBER, self.name, self.number, peer, rank, mail.members[rank], 0)
        _post(c_wire.VOTE, self.name, self.number, peer, self.reach, self.least, self.most)

    def _pass_veto_on(self) -> None:
        distance: int = 1
        self._tell(c_wire.VETO, self.followers, 0)
        while self.reach != _OUTCOME and distance < len(self.leaders):
            self._tell(c_wire.VETO, [self._leader(-distance)], 0)
            distance *= 2

    def _introduce(self, mail: Mail) -> None:
        team: Team = self.team
        node: list[int] = team.neighbours(team.rank)
        team.numbers, self.introduced = [mail.members[rank] for rank in team.everyone], True
        self.leaders = [each[0] for each in team.nodes()]
        self.place, self.followers = self.leaders.index(node[0]), node[1:] if node[0] == team.rank else []

    def advance(self, mail: Mail) -> bool:
        """Returns whether the vote is over."""
        if mail.is_vetoed:
            self._pass_veto_on()
            self.result = c_block.DECLINED
            return True
        while self.reach < len(self.leaders):
            votes: list[int] | None = mail.steps.get(self.reach)
            if votes is None or (self.reach == _WITHIN_NODE and len(votes) < 2 * len(self.followers)):
                return False
            self.least, self.most = min(self.least, min(votes)), max(self.most, max(votes))
            if self.reach == _OUTCOME:
                break
            self._step(mail)
        self._tell(c_wire.VOTE, self.followers, _OUTCOME)
        if not self.introduced:
            self._introduce(mail)
        self.result = c_block.AGREED if self.least == self.most else c_block.MISMATCHED
        return True

    def outcome(self) -> int:
        return self.result


class Votes(Source):
    mail: dict[tuple[int, int], Mail]  # by the communicator's name and the call's number
    is_attentive: bool  # it has vetoed, so the program mixes host and device arrays, and will again

    def __init__(self) -> None:
        self.mail, self.resting = {}, True

    def mail_for(self, name: int, number: int, line: int) -> Mail:
        mail: Mail | None = self.mail.get((name, number))
        if mail is None:
            self.mail[name, number] = mail = Mail(line or c_registry.find_line(_registry.tables.lines, name))
            _control.expected_over_mpi += self.resting
            self.resting = False
        return mail

    def _has_passed(self, mail: Mail, name: int, number: int) -> bool:
        line = c_registry.line_at(mail.line)
        return not mail.line or line.name != name or line.number >= number

    def poll(self) -> bool:
        mail: Mail
        sender: Peer
        over: list[tuple[int, int]] = []
        if self.mail or progress.owner == progress.thread:
            _inbox.read_all()
        for key, mail in self.mail.items():
            if mail.agreement is not None:
                if mail.agreement.advance(mail):
                    over.append(key)
            elif self._has_passed(mail, key[0], key[1]):
                over.append(key)
                for sender in mail.senders:
                    _post(c_wire.VETO, key[0], key[1], sender, 0, 0, 0)
                    self.is_attentive = _registry.tables.lively = True
        for key in over:
            del self.mail[key]
        _control.flush()
        self.resting = not self.mail and not self.is_attentive
        _control.expected_over_mpi -= self.resting
        return len(over) > 0

    def has_work(self) -> bool:
        return True

    def close(self) -> None:
        self.resting, _registry.tables.is_asked = True, False

    def look_for_questions(self) -> None:
        """A few times a second, until one has come."""
        if self.resting and _registry.tables.is_asked:
            progress.lock()
            _control.expected_over_mpi += 1
            try:
                _inbox.read_all()
            finally:
                _control.expected_over_mpi -= 1
                progress.unlock()
        if self.mail:
            with progress:
                progress.poll()


class Inbox(Listener):
    def on_record(self, record: Record, sender: Peer) -> None:
        mail: Mail = _votes.mail_for(record.fields.transfer, record.fields.chunk, 0)
        if record.fields.kind == c_wire.VETO:
            mail.is_vetoed = True
        elif record.fields.kind == c_wire.MEMBER:
            mail.members[record.fields.where] = record.fields.offset
        else:
            mail.steps.setdefault(record.fields.where, []).extend((record.fields.offset, record.fields.length))
            mail.senders.append(sender)


votes = Votes()
_votes: Votes = votes
control_inbox.voter = Inbox()
progress.register(votes, RECEIVE + 4, True)
progress.chores.append(votes.look_for_questions)
