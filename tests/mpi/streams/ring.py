"""What the tests of queues share. Each rank sends to the right, and receives from the left."""

import cupy

from gpumpi import MPI
from tests.mpi import support

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def geometries(queue):
    """All that any rank's links may have."""
    routes = queue._queue.routes
    return [*routes.geometries.values()] if routes.spans_nodes else [routes.widest, routes.geometry]


def ring_bytes(queue):
    """What the largest link holds."""
    return max(geometry.lanes * geometry.slot_size * 32 for geometry in geometries(queue))


def captured(step):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        step()
    finally:
        graph = stream.end_capture()
    return graph


def check(queue, array, expected):
    queue.synchronize()
    support.assert_holds(array, expected)
