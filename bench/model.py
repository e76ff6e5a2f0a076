"""Count what the busiest rank sends in a collective on many nodes, from the schedules that the call would run.

python bench/model.py --layouts 2x4,16x8,128x8 --sizes 16M,256M

It needs no GPU and no launcher. A predicted time is that on the busier kind of link, plus a cost for each tick.
"""

from argparse import ArgumentParser
from typing import NamedTuple

from tabulate import tabulate

from gpumpi import MPI
from gpumpi._base.settings import MIB, parse_size
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.exchange import exchange_in_turns
from gpumpi._collectives.algorithms.pipeline import Pipeline
from gpumpi._collectives.algorithms.steps import Message, SendStep, TeamCall
from gpumpi._collectives.limits import limits
from gpumpi._collectives.plan import Plan, Side, plan_for, side_of
from gpumpi._collectives.signatures import Signature
from gpumpi._core.job import job
from gpumpi._core.schedule import Schedule
from gpumpi._core.team import Team

CALLS = "Allreduce", "Reduce_scatter_block", "Allgather", "Bcast", "Reduce", "Alltoall"


class Counts(NamedTuple):
    to_other_nodes: int  # bytes
    from_other_nodes: int
    within_node: int  # the greater direction
    messages: int  # sent
    ticks: int
    scratch: int


def side(nbytes: int, peers: list[int]) -> Side:
    """Its memory is never touched."""
    buffer = Buffer()
    buffer.set_contiguous(1 << 40, nbytes)
    made = side_of([buffer])
    made.lead_to(peers, False)
    return made


def plan_of(name: str, nbytes: int, team: Team) -> Plan:
    """`nbytes` is the size of a rank's larger array. The root is rank 0."""
    plan, block = plan_for(Signature(MPI.Intracomm, name, name), team, None, 0), nbytes // team.size
    plan.block, plan.sizes = nbytes, [block] * team.size if name == "Reduce_scatter_block" else None
    plan.source = side(block if name == "Allgather" else nbytes, team.everyone if name == "Alltoall" else [0])
    plan.target = side(block if plan.sizes else nbytes, team.everyone if name in ("Allgather", "Alltoall") else [0])
    return plan


def schedule_of(name: str, nbytes: int, rank: int, node_of: list[int]) -> tuple[Schedule, int, int]:
    """With its ticks and its bytes of scratch."""
    job.team_comm = job.team_comm or MPI.COMM_SELF
    team, schedule = Team(rank, list(range(len(node_of))), node_of), Schedule()
    plan = plan_of(name, nbytes, team)
    if name == "Alltoall":
        exchange_in_turns(TeamCall(team), plan.source.messages(), plan.target.messages(), limits.turns, schedule)
        ticks, scratch = -(-team.size // limits.turns), 0
    else:
        (pipeline := Pipeline(plan, TeamCall(team), schedule)).build()
        ticks, scratch = len(pipeline.rounds) + len(pipeline.stages) - 1, pipeline.scratch.whole.nbytes
    team.free()
    return schedule, ticks, scratch


def counts_of(name: str, nbytes: int, rank: int, node_of: list[int]) -> Counts:
    schedule, ticks, scratch = schedule_of(name, nbytes, rank, node_of)
    totals = {(sends, is_remote): 0 for sends in (False, True) for is_remote in (False, True)}
    for step in schedule.steps:
        if isinstance(step, Message):
            totals[isinstance(step, SendStep), node_of[step.peer] != node_of[rank]] += step.buffer.nbytes
    messages = sum(isinstance(step, SendStep) for step in schedule.steps)
    within = max(totals[True, False], totals[False, False])
    return Counts(totals[True, True], totals[False, True], within, messages, ticks, scratch)


def busiest(name: str, nbytes: int, nodes: int, width: int) -> Counts:
    """The most of each count, among the first and last ranks of the first and last nodes, and of some others."""
    node_of = [rank // width for rank in range(nodes * width)]
    ranks = {node * width + place for node in (0, 1, nodes // 2, nodes - 2, nodes - 1) for place in (0, width - 1)}
    return Counts(*map(max, zip(*(counts_of(name, nbytes, rank, node_of) for rank in ranks), strict=True)))


def ideal(name: str, nbytes: int, nodes: int, width: int) -> float:
    """The bytes that a rank has to send to other nodes, if all rails carry equally much."""
    remote = nbytes * (nodes - 1) / nodes
    known = {"Allreduce": 2 * remote / width, "Bcast": nbytes / width, "Reduce": nbytes / width, "Alltoall": remote}
    return known.get(name, remote / width)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", default="2x4,16x8,128x8", help="nodes x ranks on each (default: %(default)s)")
    parser.add_argument("--sizes", default="256M", help="of a rank's larger array (default: %(default)s)")
    parser.add_argument("--network", type=float, default=25, help="GB/s for each rank (default: %(default)s)")
    parser.add_argument("--node", type=float, default=200, help="GB/s within a node (default: %(default)s)")
    parser.add_argument("--tick", type=float, default=60, help="microseconds (default: %(default)s)")
    options, rows = parser.parse_args(), []
    for layout in options.layouts.split(","):
        nodes, width = map(int, layout.split("x"))
        for size, name in ((size, name) for size in options.sizes.split(",") for name in CALLS):
            counts = busiest(name, nbytes := parse_size(size), nodes, width)
            remote = max(counts.to_other_nodes, counts.from_other_nodes)
            nanoseconds = max(remote / options.network, counts.within_node / options.node)
            ms = nanoseconds / 1e6 + counts.ticks * options.tick / 1e3
            ratio = counts.to_other_nodes / ideal(name, nbytes, nodes, width)
            rows.append([layout, size, name, counts.to_other_nodes / MIB, ratio, counts.messages, counts.ticks, ms])
    titles = "Layout", "Size", "Call", "MiB to other nodes", "Of the ideal", "Messages", "Ticks", "Predicted ms"
    print(tabulate(rows, titles, floatfmt=".2f"))


if __name__ == "__main__":
    main()
