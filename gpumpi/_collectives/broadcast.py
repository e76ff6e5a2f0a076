"""A large `Bcast` from a device array: a tree of P2P copies, or else one trip over PCIe that a whole node shares.

Only the root knows where its array lies, so it first tells the others which way the data will come.
"""

from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._base.settings import KIB
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.spec import specs
from gpumpi._collectives.algorithms.fan_out import FanOut
from gpumpi._collectives.algorithms.tree import tree_broadcast
from gpumpi._collectives.limits import limits
from gpumpi._collectives.sequence import sequences
from gpumpi._collectives.steps import Call, run
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._core.schedule import Schedule
from gpumpi._core.team import MOST_TEAMS, Team
from gpumpi._device.cuda import DeviceError
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.matching import Communicator, communicators
from gpumpi._p2p.peers import peers
from gpumpi._p2p.posting import poster
from gpumpi._p2p.selection import selector

SMALLEST = 256 * KIB
# The root's word: one of these, or the chunk size of a fan-out.
ORDINARY, TREE, TREE_IN_PIECES = 0, -1, -2
# mpi4py's own, which are not counted.
Allgather, Allreduce, Bcast = MPI.Comm.Allgather, MPI.Comm.Allreduce, MPI.Comm.Bcast


def choose(communicator: Communicator, buffer: Buffer) -> int:
    if buffer.gpu is None:
        return ORDINARY
    with progress:
        poster.copier_for(buffer.gpu)
        control_inbox.read_all()

    def takes_p2p(rank: int) -> bool:
        peer = peers.get(rank)
        usable = [each for each in selector.ranking(buffer, peer, 0) if not peer.barred >> each.protocol.number & 1]
        return peer.same_node and bool(usable) and usable[0].protocol.name == "p2p"

    if all(takes_p2p(rank) for rank in communicator.world_ranks(None) if rank != job.rank):
        return TREE
    own = selector.ranking(buffer, peers.get(job.rank), 0)
    return next(
        (each.chunk_size for each in own if each.protocol.name == "shared"),
        TREE_IN_PIECES if sequences.active and buffer.nbytes > limits.staged else ORDINARY,
    )


def introduced_team(comm: MPI.Comm) -> Team:
    """Its ranks need not have voted, which is how they otherwise learn each other's numbers."""
    sequence, team = sequences.get(comm), sequences.team_of(comm)
    sequence.settle(True)
    if not sequence.introduced:
        numbers = np.empty(team.size, np.int64)
        Allgather(comm, np.array([team.number], np.int64), numbers)
        if numbers.max() >= MOST_TEAMS:
            raise MemoryError(f"a rank has made device collectives on more than {MOST_TEAMS} live communicators")
        team.numbers, sequence.introduced = numbers.tolist(), True
    return team


def fan_out(comm: MPI.Comm, algorithm: FanOut) -> bool:
    try:
        run(algorithm.offering())
        with progress:
            opened = np.array([algorithm.open_ring()])
        Allreduce(comm, MPI.IN_PLACE, opened, MPI.LAND)
        if opened[0]:
            run(algorithm.schedule())
        else:
            counters.fall_back("broadcast", "a node's shared chunks could not be made or mapped")
        return bool(opened[0])
    finally:
        algorithm.release()


def broadcast(comm: MPI.Comm, spec: Any, root: Any, stream: object) -> bool:
    """False if it is left to the ordinary mechanism."""
    if not job.tokens or comm.Is_inter() or comm.size < 2 or root not in range(comm.size):
        return False
    communicator = communicators.get(comm)
    try:
        buffer = specs.describe(spec, comm.rank != root, stream)
        if buffer.nbytes < SMALLEST or not communicator.is_within_world():
            return False
        buffer.refuse_capture()
        way = np.array([choose(communicator, buffer) if comm.rank == root else 0])
    except DeviceError:
        sequences.get(comm).expect_repeat()
        raise
    Bcast(comm, way, root)
    if way[0] == ORDINARY:
        return False
    call = Call(introduced_team(comm))
    if way[0] < 0:
        tree_broadcast(call, buffer, root, way[0] == TREE_IN_PIECES, schedule := Schedule())
        run(schedule)
    elif not fan_out(communicator.plain, FanOut(call, buffer, root, int(way[0]))):
        return False
    counters.collectives["p2p" if way[0] < 0 else "fan_out"] += 1
    return True
