"""What the tests of queues share. Each rank sends to the right, and receives from the left."""

import cupy

from gpumpi import MPI
from tests.mpi import support

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def ring_bytes(queue):
    """What a link holds."""
    geometry = queue._queue.routes.geometry
    return geometry.lanes * geometry.slot_size * 32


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
