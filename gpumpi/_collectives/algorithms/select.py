# cython: language_level=3
"""Chooses the algorithm for a call that all ranks have agreed on, and that `direct.py` has not taken."""

from cython.cimports.gpumpi._collectives import c_roles

from gpumpi._base.counters import counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.exchange import exchange, exchange_in_turns, swap
from gpumpi._collectives.algorithms.fan_out import FanOut
from gpumpi._collectives.algorithms.pipeline import Pipeline
from gpumpi._collectives.algorithms.steps import TeamCall, detached, run
from gpumpi._collectives.algorithms.tree import tree_broadcast
from gpumpi._collectives.limits import limits
from gpumpi._collectives.ordering import Sequence
from gpumpi._collectives.plan import Plan
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._core.schedule import Schedule
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.peers import Peer, peers
from gpumpi._p2p.selection import selector

LARGE_BROADCAST = 256 << 10
# The ways of such a broadcast, beside a fan-out, which goes by its chunk size.
_WHOLE_TREE: int = 0
_TREE_IN_PIECES: int = 1


def _broadcast_buffer(plan: Plan) -> Buffer:
    return detached((plan.source if plan.root == plan.team.rank else plan.target).part(0))


def _alltoall(plan: Plan, call: TeamCall, schedule: Schedule) -> None:
    """Ranks may differ in these choices.

    Over sockets, a token and its answer cost more than they save a short block, and long blocks slow each other down.
    """
    block: Buffer
    team, outgoing, at_once = plan.team, plan.source.messages(), limits.turns
    if team.spans_nodes and not job.aware and not limits.has_fast_network:
        at_once = 1 if plan.block > limits.own_message else at_once
        for rank, block in outgoing:
            block.is_eager = block.nbytes <= limits.own_message and team.node_of[rank] != team.node_of[team.rank]
    if team.size > at_once:
        exchange_in_turns(call, outgoing, plan.target.messages(), at_once, schedule)
    else:
        exchange(call, outgoing, plan.target.messages(), schedule)


def schedule_for(plan: Plan, failure: BaseException | None) -> Schedule:
    schedule: Schedule = Schedule()
    call: TeamCall = TeamCall(plan.team)
    schedule.failure, way = failure, "exchange"
    role: int = plan.signature.role
    if plan.signature.reduces or ((role == c_roles.BCAST or role == c_roles.ALLGATHER) and plan.team.spans_nodes):
        Pipeline(plan, call, schedule).build()
        way = "shares" if plan.signature.reduces else "rails"
    elif role == c_roles.BCAST:
        if plan.larger_side():
            tree_broadcast(call, _broadcast_buffer(plan), plan.root, True, schedule)
        way = "p2p"
    elif plan.overwrites:
        swap(call, plan.target.messages(), plan.gpu, schedule)
    elif role == c_roles.ALLTOALL:
        _alltoall(plan, call, schedule)
    else:
        exchange(call, plan.source.messages(), plan.target.messages(), schedule)
    counters.collectives[way] += 1
    return schedule


def _takes_p2p(buffer: Buffer, peer: Peer) -> bool:
    usable = [each for each in selector.ranking(buffer, peer, 0) if not peer.barred >> each.protocol.number & 1]
    return peer.same_node and len(usable) > 0 and usable[0].protocol.name == "p2p"


def _preferred_way(plan: Plan, buffer: Buffer) -> int:
    with progress:
        control_inbox.read_all()
    # A rank that is alone on its node chooses as it would with a neighbour like itself.
    ranks = [rank for rank in plan.team.neighbours(plan.team.rank) if rank != plan.team.rank] or [plan.team.rank]
    if False not in [_takes_p2p(buffer, peers.get(plan.team.world_ranks[rank])) for rank in ranks]:
        return _WHOLE_TREE
    ranking = selector.ranking(buffer, peers.get(job.rank), 0)
    return [*[each.chunk_size for each in ranking if each.protocol.name == "shared"], _TREE_IN_PIECES][0]


def _fan_out(sequence: Sequence, algorithm: FanOut) -> bool:
    is_open: bool = False
    try:
        run(algorithm.offering())
        with progress:
            is_open = algorithm.open_ring()
        if sequence.agrees("Bcast", is_open) and is_open:
            run(algorithm.schedule())
            return True
        counters.fall_back("broadcast", "a node's shared chunks could not be made or mapped")
        return False
    finally:
        algorithm.release()


def run_large_broadcast(sequence: Sequence, plan: Plan, failure: BaseException | None) -> None:
    """A blocking one, whose streams have been awaited. Without P2P, its one trip over PCIe serves a whole node."""
    buffer: Buffer = _broadcast_buffer(plan)
    way: int = _TREE_IN_PIECES if failure is not None else _preferred_way(plan, buffer)
    if not sequence.agrees("Bcast", way):
        way = _TREE_IN_PIECES
    if way > _TREE_IN_PIECES and _fan_out(sequence, FanOut(TeamCall(plan.team), buffer, plan.root, way)):
        counters.collectives["fan_out"] += 1
        return
    if plan.team.spans_nodes:
        run(schedule_for(plan, failure))
        return
    schedule: Schedule = Schedule()
    schedule.failure = failure
    tree_broadcast(TeamCall(plan.team), buffer, plan.root, way != _WHOLE_TREE, schedule)
    counters.collectives["p2p"] += 1
    run(schedule)
