# cython: language_level=3
"""Turns the stages of `rails.py` into a schedule of messages: every reduction, and what spreads between nodes.

The data goes in rounds, each one stage behind the one before it, so that the network and the nodes' links work at once.
In a *tick*, the kernels combine what the last one has brought, and then every stage moves a round. So each stage that
combines needs just one set of rows and one total, in a scratch of fixed size.
"""

from __future__ import annotations

from cython.cimports.gpumpi._collectives import c_roles

from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.exchange import exchange
from gpumpi._collectives.algorithms.steps import Fence, ReduceStep, Scratch, TeamCall, detached
from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.plan import Plan
from gpumpi._collectives.rails import Link, Rails, Stage, reverse
from gpumpi._collectives.rounds import GRAIN, Round, rounds_of
from gpumpi._core.schedule import Schedule, Step
from gpumpi._core.team import Team

_limits: Limits = limits
_GRAIN: int = GRAIN
# A broadcast has so many rounds, unless a rail or a slot would get less of each than this.
_ROUNDS_OF_A_BROADCAST: int = 8
_SHORTEST_RAIL: int = 1 << 20
_SHORTEST_SLOT: int = 64 << 10


def _rails_of(team: Team, is_narrow: bool, without: int) -> Rails:
    """`without` is a node that is left out, or -1. Of those, only the latest is kept."""
    key = is_narrow, without >= 0
    if key not in team.rails or team.rails[key][0] != without:
        nodes = [node for node in team.nodes() if team.node_of[node[0]] != without]
        team.rails[key] = without, Rails(nodes, team.rank, max(team.size, 2), is_narrow)
    return team.rails[key][1]


class Store:
    """Where a stage's data lies: in an array's blocks, or else in the scratch."""

    blocks: list[Buffer] | None
    offset: int
    low: int  # the position there
    pitch: int  # from the copy for one round to that for the next, of two; or from one rank's result to the next


def _array(blocks: list[Buffer]) -> Store:
    store: Store = Store()
    store.blocks = blocks
    return store


class Pipeline:
    plan: Plan
    team: Team
    call: TeamCall
    schedule: Schedule
    is_scan: bool
    rails: Rails
    stages: list[Stage]
    rounds: list[Round]
    stores: list[Store]  # what each stage reads, and then the target
    rows: list[int]  # where those of each stage lie in the scratch
    scratch: Scratch
    needs: list[list[int]]  # for each round, the steps that have made what this rank has of it

    def __init__(self, plan: Plan, call: TeamCall, schedule: Schedule) -> None:
        self.plan, self.team, self.call, self.schedule = plan, plan.team, call, schedule
        self.is_scan = plan.signature.role == c_roles.SCAN or plan.signature.role == c_roles.EXSCAN

    def _plan_reduction(self) -> None:
        stage: Stage
        plan, team = self.plan, self.team
        role: int = plan.signature.role
        spans_nodes: bool = team.spans_nodes and not self.is_scan
        is_narrow: bool = spans_nodes and plan.sizes is None and plan.block <= _limits.narrow
        self.rails = rails = (
            Rails([team.everyone], team.rank, max(team.size, 2), False)
            if self.is_scan
            else _rails_of(team, is_narrow, -1)
        )
        source: Buffer = detached(plan.source.part(0))
        sources: list[Buffer] = [source]
        targets: list[Buffer] = [detached(plan.target.part(0)) if plan.target.nbytes else source] * team.size
        weight: int = 0
        if plan.sizes is not None:
            self.stages = rails.reduce_scatter()
            sources = [detached(part) for part in plan.source.parts] if plan.is_chunk else source.blocks(plan.sizes)
        elif role == c_roles.REDUCE and spans_nodes and not is_narrow:
            self.stages = rails.upwards + reverse(rails.scatter(plan.root, team.neighbours(plan.root)))
        elif role == c_roles.REDUCE:
            self.stages = rails.reduce_within_tree(plan.root)
        else:
            self.stages = rails.allreduce(spans_nodes and (is_narrow or rails.upwards[-1].rows == 2))
        for stage in self.stages:
            weight += stage.width * (stage.rows + self._results(stage))
        relays: int = len(self.stages) - len(rails.levels) - 1 if role == c_roles.REDUCE else 0
        unit: int = _limits.scratch // (weight + 2 * relays * rails.positions // rails.width)
        unit = max(unit // _GRAIN, 1) * _GRAIN
        self.rounds = rounds_of(rails, plan.block, plan.sizes, unit * (rails.positions if plan.sizes is None else 1))
        self._lay_out(_array(sources), _array(targets), relays)

    def _results(self, stage: Stage) -> int:
        return stage.rows if self.is_scan else 1

    def _lay_out(self, source: Store, target: Store, relays: int) -> None:
        """The first `relays` stages that only move data put it into the scratch, on its way to a root."""
        stage: Stage
        store: Store
        unit: int = self.rounds[0].unit
        used: int = 0
        self.stores, self.rows = [source], []
        for stage in self.stages:
            self.rows.append(used)
            store = Store() if stage.rows or relays else target
            self.stores.append(store)
            relays -= relays > 0 and not stage.rows
            if store is target or not stage.receives:
                continue
            store.low = min([link[1] for link in stage.receives])
            pitch: int = (max([link[2] for link in stage.receives]) - store.low) * unit
            store.offset = used + pitch * (len(stage.receives) if stage.rows else 0)
            store.pitch = pitch if self.is_scan or not stage.rows else 0
            used = store.offset + pitch * (self._results(stage) if stage.rows else 2)
        self.scratch = Scratch(self.plan.gpu, used, self.schedule)

    def _plan_broadcast(self) -> None:
        plan, team = self.plan, self.team
        home: int = team.node_of[plan.root]
        array: Store = _array([detached((plan.source if plan.root == team.rank else plan.target).part(0))])
        self.rails = rails = _rails_of(team, plan.block <= _limits.narrow, home)
        self.stages = rails.bcast_from_outside(plan.root, team.neighbours(plan.root))
        longest: int = max(plan.block // _ROUNDS_OF_A_BROADCAST + _GRAIN, rails.width * _SHORTEST_RAIL)
        longest = max(longest, len(rails.top) * _SHORTEST_SLOT)
        self.rounds = rounds_of(rails, plan.block, None, min(longest, _limits.scratch))
        self._lay_out(array, array, 0)

    def _plan_allgather(self) -> None:
        plan, team = self.plan, self.team
        own: Buffer = detached(plan.source.part(0))
        blocks: list[Buffer] = [block for _, block in plan.target.messages()]
        if plan.in_place:
            blocks.insert(team.rank, own)
        target: Store = _array(blocks)
        self.rails = _rails_of(team, False, -1)
        self.stages = reverse(self.rails.reduce_scatter())
        longest: int = max(_limits.scratch // team.size, 2 * _limits.own_message)
        self.rounds = rounds_of(self.rails, 0, [block.nbytes for block in blocks], longest)
        self._lay_out(target if plan.in_place else _array([own] * team.size), target, 0)

    def build(self) -> None:
        """Every rank lists the ticks and their stages in the same order, which is what matches their messages."""
        tick: int
        index: int
        if self.plan.signature.reduces:
            self._plan_reduction()
        elif self.plan.signature.role == c_roles.BCAST:
            self._plan_broadcast()
        else:
            self._plan_allgather()
        self.needs = [[] for _ in self.rounds]
        steps: list[Step] = self.schedule.steps
        awaited: int = len(steps)
        latest: int = awaited
        for tick in range(len(self.rounds) + len(self.stages) - 1):
            # What only moves data reuses no memory, so it may be a tick ahead.
            end: int = len(steps) if self.plan.signature.reduces else latest
            if end > awaited:
                self.schedule.add(Fence(), (), range(awaited, end))
            awaited, latest = end, len(steps)
            active = range(max(tick - len(self.rounds) + 1, 0), min(tick + 1, len(self.stages)))
            kernels: list[int] = []
            for index in active:
                kernels += self._combine(index - 1, tick - index) if index else ()
            for index in active:
                self._move(index, tick - index, kernels)

    def _combine(self, index: int, number: int) -> list[int]:
        stage: Stage = self.stages[index]
        store: Store = self.stores[index + 1]
        round: Round = self.rounds[number]
        if not stage.rows or not stage.receives or not round.size(store.low, store.low + stage.width):
            return []
        kernel: ReduceStep = ReduceStep()
        kernel.gpu, base = self.scratch.whole.gpu, self.scratch.whole.address
        kernel.task.element, kernel.task.operation = self.plan.element, self.plan.operation
        kernel.task.divisor = stage.divisor * self.plan.averages
        length: int = round.size(store.low, store.low + stage.width)
        rows: int = len(stage.receives)
        kernel.use_rows(base + self.rows[index], self._pitch(stage), rows, length, base + store.offset, self.is_scan)
        self.needs[number] = [self.schedule.add(kernel, self.needs[number])]
        return self.needs[number]

    def _pitch(self, stage: Stage) -> int:
        return stage.width * self.rounds[0].unit

    def _offset(self, store: Store, number: int, low: int, receiver: int) -> int:
        """In the scratch."""
        round: Round = self.rounds[number]
        copy: int = receiver - (self.plan.signature.role == c_roles.EXSCAN) if self.is_scan else number % 2
        return store.offset + copy * store.pitch + round.size(store.low, low)

    def _view(self, store: Store, number: int, low: int, high: int, receiver: int) -> Buffer:
        round: Round = self.rounds[number]
        if store.blocks is not None:
            return round.view(store.blocks, low, high)
        return self.scratch.part(self._offset(store, number, low, receiver), round.size(low, high))

    def _messages(self, index: int, round: Round, links: list[Link]) -> list[Link]:
        """Long blocks travel apart, since contiguous memory needs no packing."""
        has_blocks: bool = round.starts is not None and (index == 0 or not self.plan.signature.reduces)
        if has_blocks and round.length >= _limits.own_message:
            links = [(peer, at, at + 1) for peer, low, high in links for at in range(low, high)]
        return [link for link in links if round.size(link[1], link[2])]

    def _move(self, index: int, number: int, kernels: list[int]) -> None:
        peer: int
        low: int
        high: int
        row: int
        stage: Stage = self.stages[index]
        source: Store = self.stores[index]
        target: Store = self.stores[index + 1]
        round: Round = self.rounds[number]
        schedule, me, needs = self.schedule, self.team.rank, self.needs[number]
        without_result: int = 0 if index and self.plan.signature.role == c_roles.EXSCAN else -1
        made: list[int] = []
        for row in range(len(stage.receives) if me != without_result else 0):
            for peer, low, high in self._messages(index, round, stage.receives[row : row + 1]):
                if peer == me and source is target:
                    continue
                offset: int = self.rows[index] + row * self._pitch(stage) + round.size(target.low, low)
                place: Buffer = (
                    self.scratch.part(offset, round.size(low, high))
                    if stage.rows
                    else self._view(target, number, low, high, me)
                )
                if peer != me:
                    made.append(schedule.add(self.call.receive(place, peer), (), kernels))
                    continue
                own: Buffer = self._view(source, number, low, high, me)
                if stage.rows:
                    made.append(schedule.add(self.scratch.copy(offset, own, True), needs, kernels))
                elif source.blocks is None:
                    copy: Step = self.scratch.copy(self._offset(source, number, low, me), place, False)
                    made.append(schedule.add(copy, needs))
                else:
                    first: int = len(schedule.steps)
                    exchange(self.call, [(me, own)], [(me, place)], schedule)
                    made += range(first, len(schedule.steps))
        for peer, low, high in self._messages(index, round, stage.sends):
            if peer != me and peer != without_result:
                schedule.add(self.call.send(self._view(source, number, low, high, peer), peer), needs)
        self.needs[number] = made if stage.rows else needs + made
