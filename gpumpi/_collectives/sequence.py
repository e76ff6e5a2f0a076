# cython: language_level=3
"""Keeps the collectives of each communicator in the program's order, though a nonblocking one waits for its vote."""

from __future__ import annotations

import sys
import time
from typing import Any

import cython
import numpy as np
from cython.cimports.gpumpi._base.c_task import nanoseconds
from cython.cimports.gpumpi._collectives import c_board
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._base.settings import settings
from gpumpi._collectives.agreement import Ballot, LibraryBallot
from gpumpi._collectives.board import Board
from gpumpi._collectives.failures import listen
from gpumpi._collectives.limits import limits
from gpumpi._collectives.methods import Method, name_from
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._core.progress import COLLECT, Progress, Source, progress
from gpumpi._core.receipts import CallName, Receipt, spoiled_calls
from gpumpi._core.team import Team
from gpumpi._device.gate import Gate, gate
from gpumpi._library.calls import Mpi, mpi
from gpumpi._p2p.matching import Communicator, Communicators, communicators
from gpumpi._p2p.peers import peers

_spoiled_calls: dict[object, Exception] = spoiled_calls
_gate: Gate = gate
_job: Job = job
_mpi: Mpi = mpi
_progress: Progress = progress
_communicators: Communicators = communicators


class MerelyLate(Exception):
    """The ranks that were given up on have come, and all have agreed to make the call again on the GPU."""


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
    name: int  # the same on each rank; 0 if the communicator has none, and then it does not vote
    children: dict[object, int]  # how many communicators each kind of call has made from it
    team: Team
    ballot: Ballot | None
    board: Board | None  # the ballot, if the ranks share a node
    direct: object  # the algorithm that works on that board, once it has run
    undecided: list[Entry]  # the library must get no later call before these
    running: list[Entry]  # they run one after the other, so that they need the memory of one
    calls: int  # that have taken part
    unwatched: int  # the latest of those whose request is left to plain mpi4py, through which gpumpi cannot raise
    owes_call: bool  # the latest has raised before it took part
    # A blocking call that waits for its vote, or in the library for ranks that it has given up on.
    voting: Method | None
    roll_call: int  # the nanoseconds that it then waits for them to return; 0 if they need not have entered by then
    interrupted: bool  # in that wait, so the same call must come next
    has_cast: bool  # for the latest call
    listed: bool
    retired: bool
    introduced: bool  # the ranks have told each other their teams' numbers without a vote
    moves: int
    moves_seen: int  # by the watch for stalls
    stalled_since: float

    def __init__(self) -> None:
        self.children, self.undecided, self.running = {}, [], []

    def enrol(self, name: int, comm: MPI.Comm, team: Team) -> None:
        self.name, self.team = name, team
        if min(team.node_of) == max(team.node_of) and peers.get(_job.rank).ring:
            self.ballot = self.board = Board(team, name)
        else:
            self.ballot = LibraryBallot(team, comm)

    def name_child(self, kind: object) -> int:
        """After a call that all ranks of the child have made on this communicator. It needs no message."""
        self.children[kind] = self.children.get(kind, 0) + 1
        return name_from(self.name, kind, self.children[kind])

    def cast(self, method: Method, stance: int, weight: int) -> bool:
        """For the oldest undecided call. False if that is declined already."""
        ballot: Ballot | None = self.ballot
        self.moves += 1
        if self.interrupted:
            self.interrupted = False
            return True
        self.calls, self.owes_call = self.calls + 1, False
        if ballot is not None and ballot.repeated:
            ballot.repeated = False
            return False
        self.has_cast = ballot is not None and (not ballot.weighs or ballot.is_due(method, weight))
        if not self.has_cast:
            return False
        assert ballot is not None
        ballot.cast(stance)
        return stance != c_board.AGAINST

    def decline(self, method: Method, weight: int) -> None:
        """Before a call goes straight to the library."""
        if self.undecided:
            self.settle(False)
        self.cast(method, c_board.AGAINST, weight)

    def latest_call(self) -> CallName:
        return self.name, self.calls, 0

    def add_receipt(self, request: object) -> None:
        """To the library's own request for the latest call."""
        receipt: Receipt = Receipt.__new__(Receipt)
        receipt.kept, receipt.name, receipt.number = _mpi.payload(request), self.name, self.calls
        _mpi.set_payload(request, receipt)

    def expect_repeat(self) -> None:
        """The declined call has raised before it took part. The others may be in the library, waiting for it."""
        self.calls, self.owes_call = self.calls - 1, True
        if self.ballot is not None:
            self.ballot.expect_repeat(self.has_cast)

    def vote(self, method: Method, stance: int, weight: int, patience: int) -> int:
        """For a blocking call, with the engine locked. Within a node, it gives up after `patience` unless that is 0."""
        while self.undecided:  # not by `settle`: under a lock that is taken twice, no other thread gets its turn
            _progress.step()
        if not self.cast(method, stance, weight):
            return c_board.DECLINED
        self.voting = method
        try:
            return self._await_outcome(patience if self.board is not None else 0)
        except BaseException:
            self.interrupted = True
            raise
        finally:
            self.voting = None

    def _await_outcome(self, patience: int) -> int:
        outcome: int
        deadline: int = nanoseconds() + patience
        assert self.ballot is not None
        _progress.idle_rounds = 0
        while (outcome := self.ballot.outcome()) == c_board.UNDECIDED:
            _sequences.attend(self)
            _progress.step()
            if patience and nanoseconds() > deadline:
                cython.cast(Board, self.board).withdraw()
        return outcome

    def leave_library(self) -> None:
        """After a blocking call of the library's, and before its result is delivered."""
        patience: int = self.roll_call
        self.voting, self.roll_call = None, 0
        if _spoiled_calls and self.latest_call() in _spoiled_calls:
            raise _spoiled_calls.pop(self.latest_call())
        if self.board is not None:
            self.board.mark_return(patience > 0)
            if patience and self._calls_roll(self.board, patience):
                raise MerelyLate

    def _calls_roll(self, board: Board, patience: int) -> bool:
        """Every rank has entered the call. One that does not return from it here has made it without being counted."""
        marks: int
        deadline: int = nanoseconds() + patience
        in_step: bool = False
        _progress.enter()
        try:
            while (marks := board.common_marks()) <= 0 and nanoseconds() < deadline:
                _progress.step()
            if marks <= 0 or not marks & c_board.ATTENDS:
                in_step = marks > 0
                return False
            board.cast(board.stance)
            outcome: int = self._await_outcome(patience)
            in_step = outcome < c_board.GIVEN_UP
            return outcome == c_board.AGREED
        finally:
            if not in_step:
                board.stop()
                counters.fall_back("collectives", "a rank has made a call that was not counted, as from C")
            _progress.leave()

    def settle(self, wholly: bool) -> None:
        """Waits until the library may be given the next call, or else until every call has finished."""
        with _progress:
            while self.undecided or (wholly and self.running):
                _progress.step()

    def enter_barrier(self) -> None:
        """Against MPI's rules, libraries let one rank start a collective before a barrier and another after it."""
        if self.undecided:
            with _progress:
                while self.undecided and not (self.board is not None and self.board.awaits_rank_in_barrier()):
                    _progress.step()
        if self.board is not None:
            self.board.enter_barrier()

    def enqueue(self, entry: Entry, queue: list[Entry]) -> None:
        """With the engine locked."""
        queue.append(entry)
        _sequences.attend(self)

    def _advance(self, queue: list[Entry]) -> None:
        while queue:
            entry: Entry = cython.cast(Entry, queue[0])
            before: int = entry.state
            left: bool = entry.proceed() if queue is self.running else entry.decide()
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
            if self.board is not None:
                self.board.retire()
            self.team = self.ballot = self.board = self.direct = None  # type: ignore[assignment]

    def warn_if_stalled(self) -> None:
        entries, method, now = self.running + self.undecided, self.voting, time.monotonic()
        if self.moves != self.moves_seen:
            self.moves_seen, self.stalled_since = self.moves, now
        elif (entries or method) and self.ballot is not None and 0 < settings.stall_warning <= now - self.stalled_since:
            absent = self.ballot.absentees()
            if not absent and (self.board is not None or self.running):
                return
            self.stalled_since = float("inf")
            ranks = f"these ranks of its communicator: {str(absent)[1:-1]}" if absent else "the other ranks' votes"
            text = f"{settings.stall_warning:g} s in {(entries[0] if entries else method).name} for {ranks}"  # type: ignore[union-attr]
            cure = "If a rank makes this call from C, set GPUMPI_COLLECTIVES=staged"
            print(f"gpumpi: rank {_job.rank} has waited {text}\ngpumpi: {cure}", file=sys.stderr, flush=True)


class Sequences(Source):
    """Communicators are named after their lineage."""

    active: bool  # some rank may want to run a collective on the GPU, so every call is counted
    in_messages: bool  # no rank allows `p2p` or `shared`
    node_of: list[int]  # for each rank of the job
    busy: list[Sequence]
    unborn: dict[int, int]  # by their handles, the names of communicators that may not be complete yet

    def __init__(self) -> None:
        self.busy, self.unborn, self.resting = [], {}, True

    def open(self, private: MPI.Comm) -> None:
        """Collective, at the start."""
        nodes = np.empty(private.size, np.int64)
        private.Allgather(np.array([_job.node_ranks[0]], np.int64), nodes)
        staged, in_messages = (
            limits.staged * (settings.collectives != "gpu"),
            not {"p2p", "shared"} & settings.protocols,
        )
        facts = np.array([settings.collectives == "staged", staged, in_messages], np.int64)
        private.Allreduce(MPI.IN_PLACE, facts, MPI.MIN)
        self.node_of, self.active = nodes.tolist(), not facts[0]
        limits.staged, self.in_messages = int(facts[1]), bool(facts[2])
        self.enrol(MPI.COMM_WORLD, name_from("world"))
        self.enrol(MPI.COMM_SELF, name_from("self"))

    def close(self) -> None:
        """Once all ranks have reached their end. What is still pending has been interrupted on some rank."""
        self.busy = []
        self.active = False

    def find(self, comm: object) -> Sequence | None:
        communicator: Communicator | None = _communicators.find(comm)
        if communicator is not None and communicator.collectives is not None:
            return cython.cast(Sequence, communicator.collectives)
        if self.unborn and _mpi.handle(comm) in self.unborn:
            return self.enrol(comm, self.unborn.pop(_mpi.handle(comm)))
        return None

    def get(self, comm: object) -> Sequence:
        sequence: Sequence | None = self.find(comm)
        if sequence is None:
            _communicators.get(comm).collectives = sequence = Sequence()
        return sequence

    def enrol(self, comm: Any, lineage: int) -> Sequence:
        """For an intracommunicator within `COMM_WORLD`."""
        sequence: Sequence = self.get(comm)
        team: Team = self.team_of(comm)
        sequence.enrol(name_from(lineage, team.world_ranks[0]), _communicators.get(comm).plain, team)
        return sequence

    def team_of(self, comm: Any) -> Team:
        sequence: Sequence = self.get(comm)
        if sequence.team is None:
            ranks: list[int] = _communicators.get(comm).world_ranks(None)
            sequence.team = Team(comm.rank, ranks, [self.node_of[rank] for rank in ranks])
        return sequence.team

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

    def can_raise(self, name: int, call: int) -> bool:
        communicator: Communicator
        for communicator in list(_communicators.by_handle.values()):
            sequence: Sequence | None = cython.cast(Sequence, communicator.collectives)
            if sequence is not None and sequence.name == name:
                return sequence.unwatched < call
        return True

    def hear_of_failures(self) -> None:
        _progress.lock()
        try:
            if self.active:
                listen(self.can_raise)
        finally:
            _progress.unlock()

    def warn_of_stalls(self) -> None:
        for sequence in self.busy[:]:
            sequence.warn_if_stalled()


sequences = Sequences()
_sequences: Sequences = sequences
progress.register(sequences, COLLECT + 1)
progress.chores += [sequences.hear_of_failures, sequences.warn_of_stalls]
