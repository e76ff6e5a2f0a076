# cython: language_level=3
"""Keeps the collectives of each communicator in the program's order, though a nonblocking one waits for its vote."""

from __future__ import annotations

import sys
import time

import cython
import numpy as np
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.gpumpi._collectives.agreement import c_block
from cython.cimports.gpumpi._core import c_registry
from mpi4py import MPI

from gpumpi._base.settings import settings
from gpumpi._collectives.agreement.base import Agreement
from gpumpi._collectives.agreement.network import NetworkAgreement
from gpumpi._collectives.agreement.node import NodeAgreement, open_lines
from gpumpi._collectives.limits import limits
from gpumpi._collectives.signatures import name_from
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._core.progress import COLLECT, Progress, Source, progress
from gpumpi._core.registry import Registry, registry
from gpumpi._core.team import Team
from gpumpi._device.gate import Gate, gate
from gpumpi._library.calls import mpi
from gpumpi._p2p.matching import Communicator, Communicators, communicators
from gpumpi._p2p.peers import peers

_gate: Gate = gate
_job: Job = job
_progress: Progress = progress
_registry: Registry = registry
_communicators: Communicators = communicators


class Entry(Group):
    """A call in one of a sequence's queues. Only the first of each queue is asked to go on."""

    name: str
    state: int

    def decide(self) -> bool:
        """Returns whether it has been agreed on, or else posted to the library."""
        raise NotImplementedError

    def proceed(self) -> bool:
        """Returns whether it has run to its end."""
        raise NotImplementedError


class Sequence:
    entry: int  # its communicator's; 0 for a persistent request
    line: int  # 0 if it has none, and then it does not vote
    team: Team
    agreement: Agreement | None
    node: NodeAgreement | None  # that, if the ranks share a node
    direct: object  # the algorithm that works on that control block, once it has run
    undecided: list[Entry]  # the library must get no later call before these
    running: list[Entry]  # they run one after the other, so that they need the memory of one
    voting: str | None  # the blocking call that waits for its vote
    interrupted: bool  # in that wait, so the same call must come next
    group: int  # names its ranks, once NCCL has asked
    wish: int  # for a way that needs all ranks' consent, in the latest vote; 0 if they have differed in it
    without_wish: int  # the open vote, until it has been cast again
    listed: bool
    retired: bool
    moves: int
    moves_seen: int  # by the watch for stalls
    stalled_since: float

    def __init__(self, entry: int) -> None:
        self.entry, self.undecided, self.running = entry, [], []

    def enrol(self, line: int, team: Team) -> None:
        self.line, self.team = line, team
        if not team.spans_nodes and peers.get(_job.rank).ring:
            self.agreement = self.node = NodeAgreement(team, line)
        else:
            self.agreement = NetworkAgreement(team, line)

    def cast(self, vote: int, wish: int = 0) -> bool:
        """For the oldest undecided call. False if that is declined already."""
        self.moves += 1
        if self.interrupted:
            self.interrupted = False
        elif c_registry.line_at(self.line).prepaid:
            return False
        else:
            self.wish, self.without_wish = wish, vote
            cython.cast(Agreement, self.agreement).cast(
                c_registry.mixed(vote, wish) + c_registry.LEAST_DIGEST if wish else vote
            )
        return True

    def outcome(self) -> int:
        """A declined call goes to the library next, whose wrapper must not count it again."""
        outcome: int = cython.cast(Agreement, self.agreement).outcome()
        if outcome == c_block.MISMATCHED and self.without_wish:  # perhaps only in their wishes, which any may have had
            cython.cast(Agreement, self.agreement).cast(self.without_wish)
            self.wish = self.without_wish = 0
            return c_block.UNDECIDED
        c_registry.line_at(self.line).prepaid = outcome == c_block.DECLINED
        return outcome

    def vote(self, name: str, vote: int, wish: int = 0) -> int:
        """For a blocking call, with the engine locked."""
        outcome: int
        while self.undecided:  # not by `settle`: under a lock that is taken twice, no other thread gets its turn
            _progress.step()
        if not self.cast(vote, wish):
            return c_block.DECLINED
        self.voting, _progress.idle_rounds = name, 0
        try:
            while (outcome := self.outcome()) == c_block.UNDECIDED:
                _sequences.attend(self)
                _progress.step()
        except BaseException:
            self.interrupted = True
            raise
        finally:
            self.voting = None
        return outcome

    def count_as_declined(self) -> None:
        """A call that the library does not get."""
        line = c_registry.line_at(self.line)
        self.settle(False)
        if not line.prepaid:
            c_registry.cast_vote(line, c_registry.AGAINST)
        line.prepaid = False

    def agrees(self, name: str, choice: int) -> bool:
        """Within a call that all ranks are in: whether all have made the same choice."""
        outcome: int = c_block.DECLINED
        with _progress:
            outcome = self.vote(name, c_registry.LEAST_DIGEST + choice)
            c_registry.line_at(self.line).prepaid = False
        return outcome == c_block.AGREED

    def settle(self, wholly: bool) -> None:
        """Waits until the library may be given the next call, or else until every call has finished."""
        with _progress:
            while self.undecided or (wholly and self.running):
                _progress.step()

    def await_barrier(self) -> None:
        """Against MPI's rules, libraries let one rank start a collective before a barrier and another after it."""
        with _progress:
            while self.undecided and not (self.node is not None and self.node.awaits_rank_in_barrier()):
                _progress.step()

    def _count_undecided(self, change: int) -> None:
        _job.undecided += change
        if not self.retired:
            c_registry.adjust(cython.address(c_registry.entry_at(self.entry).undecided), change)

    def enqueue(self, entry: Entry, queue: list[Entry]) -> None:
        """With the engine locked."""
        self.moves += not queue
        queue.append(entry)
        if queue is self.undecided:
            self._count_undecided(1)
        _sequences.attend(self)

    def _decide(self, entry: Entry) -> bool:
        _registry.tables.in_turn = PyThread_get_thread_ident()
        try:
            if not entry.decide():
                return False
        finally:
            _registry.tables.in_turn = 0
        self._count_undecided(-1)
        return True

    def _advance(self, queue: list[Entry]) -> None:
        while queue:
            entry: Entry = cython.cast(Entry, queue[0])
            before: int = entry.state
            left: bool = entry.proceed() if queue is self.running else self._decide(entry)
            self.moves += left or entry.state != before
            if not left:
                return
            del queue[0]

    def advance(self) -> bool:
        """For a round."""
        before: int = self.moves
        if self.undecided:
            self._advance(self.undecided)
        self._advance(self.running)
        return self.moves != before

    def advance_at_once(self) -> None:
        """For a new call, which need not wait for the next round. It counts as one, so that none starts within it."""
        if _progress.in_round:
            return
        _progress.in_round = True
        try:
            self.advance()
        finally:
            _progress.in_round = False

    def is_idle(self) -> bool:
        return not (self.undecided or self.running or self.voting is not None)

    def retire(self) -> None:
        """Its communicator has been freed. Calls that are still running keep the team."""
        self.retired = True
        if self.is_idle() and self.team is not None:
            self.team.free()
            _registry.release_line(self.line)
            self.team = self.agreement = self.node = self.direct = None  # type: ignore[assignment]

    def warn_if_stalled(self) -> None:
        entries, now = self.running + self.undecided, time.monotonic()
        name = entries[0].name if entries else self.voting
        if self.moves != self.moves_seen:
            self.moves_seen, self.stalled_since = self.moves, now
        elif name and self.agreement is not None and 0 < settings.stall_warning <= now - self.stalled_since:
            absent = self.agreement.absentees()
            if not absent and (self.node is not None or self.running):
                return
            self.stalled_since = float("inf")
            ranks = f"these ranks of its communicator: {str(absent)[1:-1]}" if absent else "the other ranks' votes"
            text = f"gpumpi: rank {_job.rank} has waited {settings.stall_warning:g} s in {name} for {ranks}"
            print(text, file=sys.stderr, flush=True)


class Sequences(Source):
    active: bool  # some rank may want to run a collective on the GPU, so every call is counted
    node_of: list[int]  # for each rank of the job
    busy: list[Sequence]

    def __init__(self) -> None:
        self.busy, self.resting = [], True

    def open(self, private: MPI.Comm) -> None:
        """Collective, at the start."""
        nodes = np.empty(private.size, np.int64)
        private.Allgather(np.array([_job.node_ranks[0]], np.int64), nodes)
        staging = [settings.collectives == "staged", limits.staged * (settings.collectives != "gpu")]
        facts = np.array([*staging, settings.nccl is True, *[-size for size in limits.wanted_for_nccl()]], np.int64)
        private.Allreduce(MPI.IN_PLACE, facts, MPI.MIN)
        self.node_of, self.active, limits.staged = nodes.tolist(), not facts[0], int(facts[1])
        limits.nccl_is_forced = bool(facts[2])
        limits.nccl_between_nodes, limits.nccl_within_node = -int(facts[3]), -int(facts[4])
        if self.active:
            open_lines()
            _registry.tables.is_asked = _job.spans_nodes or not peers.get(_job.rank).ring
            _registry.give_name(mpi.handle(MPI.COMM_WORLD), name_from("world"))
            _registry.give_name(mpi.handle(MPI.COMM_SELF), name_from("self"))
            private.Barrier()

    def close(self) -> None:
        """Once all ranks have reached their end. What is still pending has been interrupted on some rank."""
        self.busy, self.active = [], False

    def get(self, comm: object) -> Sequence:
        return self.of(_communicators.get(comm))

    def of(self, communicator: Communicator) -> Sequence:
        if communicator.collectives is None:
            communicator.collectives = Sequence(communicator.entry)
        sequence: Sequence = cython.cast(Sequence, communicator.collectives)
        if not sequence.line and (line := c_registry.entry_at(communicator.entry).line):
            ranks: list[int] = communicator.world_ranks(None)
            sequence.enrol(line, Team(communicator.rank, ranks, [self.node_of[rank] for rank in ranks]))
        return sequence

    def attend(self, sequence: Sequence) -> None:
        if not sequence.listed:
            self.busy.append(sequence)
            sequence.listed, self.resting = True, False

    def poll(self) -> bool:
        progressed: bool = False
        index: int = 0 if _gate.locked else len(self.busy)
        while index:
            index -= 1
            sequence: Sequence = cython.cast(Sequence, self.busy[index])
            progressed |= sequence.advance()
            if sequence.is_idle():
                del self.busy[index]
                sequence.listed = False
                if sequence.retired:
                    sequence.retire()
        self.resting = not self.busy
        return progressed

    def warn_of_stalls(self) -> None:
        for sequence in self.busy[:]:
            sequence.warn_if_stalled()


sequences = Sequences()
_sequences: Sequences = sequences
progress.register(sequences, COLLECT + 1)
progress.chores.append(sequences.warn_of_stalls)
