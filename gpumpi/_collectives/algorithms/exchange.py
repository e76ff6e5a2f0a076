# cython: language_level=3
"""Collectives that only move blocks: a rank's transfers all at once, so that their copies leave in batches."""

from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.algorithms.steps import Scratch, TeamCall, local_copy
from gpumpi._collectives.limits import limits
from gpumpi._core.schedule import Schedule
from gpumpi._device.gpu import Gpu


def exchange(
    call: TeamCall, outgoing: list[tuple[int, Buffer]], incoming: list[tuple[int, Buffer]], schedule: Schedule
) -> None:
    """Each block comes with its peer. An empty one travels too, so that ranks which disagree on it do not hang."""
    me: int = call.team.rank
    sources, targets = (
        [block for rank, block in outgoing if rank == me],
        [block for rank, block in incoming if rank == me],
    )
    copy = local_copy(sources[0], targets[0]) if len(sources) == len(targets) == 1 else None
    for rank, block in incoming:
        if rank != me or copy is None:
            schedule.add(call.receive(block, rank))
    # Each rank starts with another peer. The blocks for one peer keep their order.
    for later in (True, False):
        for rank, block in outgoing:
            if (rank > me) == later and (rank != me or copy is None):
                schedule.add(call.send(block, rank))
    if copy is not None:
        schedule.add(copy)


def exchange_in_turns(
    call: TeamCall,
    outgoing: list[tuple[int, Buffer]],
    incoming: list[tuple[int, Buffer]],
    at_once: int,
    schedule: Schedule,
) -> None:
    """An `Alltoall`. In each turn every rank sends equally far, and only some turns are under way."""
    turn: int
    me, size = call.team.rank, call.team.size
    exchange(call, outgoing[me : me + 1], incoming[me : me + 1], schedule)
    turns: list[list[int]] = [[]] * at_once
    for turn in range(1, size):
        (source, target), (destination, block) = incoming[(me + size - turn) % size], outgoing[(me + turn) % size]
        arrived: int = schedule.add(call.receive(target, source), (), turns[turn - 1])
        turns.append([arrived, schedule.add(call.send(block, destination))])


def swap(call: TeamCall, incoming: list[tuple[int, Buffer]], gpu: Gpu | None, schedule: Schedule) -> None:
    """An `Alltoall` in place: a piece waits in one half of a scratch until the one that it replaces has left."""
    blocks = dict(incoming)
    longest: int = min(max([block.nbytes for block in blocks.values()], default=0), limits.scratch // 2)
    scratch: Scratch = Scratch(gpu, 2 * longest, schedule)
    free: list[list[int]] = [[], []]
    half: int = 0
    for turn in range(call.team.size):
        rank = (turn - call.team.rank) % call.team.size  # whose partner in this turn is this rank
        for offset in range(0, blocks[rank].nbytes if rank in blocks else 0, limits.scratch // 2):
            piece = blocks[rank].slice(offset, min(longest, blocks[rank].nbytes - offset))
            arrived = schedule.add(call.receive(scratch.part(half * longest, piece.nbytes), rank), (), free[half])
            left = schedule.add(call.send(piece, rank))
            free[half] = [schedule.add(scratch.copy(half * longest, piece, False), [arrived], [left])]
            half = 1 - half
