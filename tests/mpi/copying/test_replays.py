"""A batch of the same pieces as an earlier one launches that one's graph again."""

import numpy as np

from gpumpi._copying.replays import GRAPHS
from tests.mpi.support import Counts, Gate, assert_holds, blank, device, pattern, side_stream, warm_up

SHAPE = (6, 7, 40)


def check_transfer(comm, array, select, seed):
    """New values travel from rank 0's `select(array)` to rank 1's, and nothing else is written."""
    values, expected = pattern(SHAPE, seed, np.int32), blank(SHAPE, "host", np.int32)
    array.set(expected if comm.rank else values)
    select(expected)[...] = select(values)
    # A blocking receive might use the standby kernel.
    (comm.Irecv if comm.rank else comm.Isend)(select(array), 1 - comm.rank).Wait()
    assert_holds(array, expected if comm.rank else values)


def test_repeated_message_is_replayed_with_new_values(comm):
    array, counts = blank(SHAPE, dtype=np.int32), Counts()
    for seed in range(5):
        check_transfer(comm, array, lambda a: a[1:, 1:, 3], seed)
    assert counts["copies", "kernel_launches"] == 5
    assert counts["copies", "replayed_launches"] >= 4


def test_views_that_differ_only_in_their_strides_or_start_are_told_apart(comm):
    array, counts = blank(SHAPE, dtype=np.int32), Counts()
    views = [lambda a: a[:3, :3, 0], lambda a: a[:3, :6:2, 0], lambda a: a[::2, :3, 0], lambda a: a[:3, :3, 1]]
    for seed, select in enumerate(2 * views):
        check_transfer(comm, array, select, seed)
    assert counts["copies", "replayed_launches"] >= len(views)


def test_more_messages_in_turn_than_there_are_graphs(comm):
    array = blank(SHAPE, dtype=np.int32)
    for _ in range(2):
        counts = Counts()
        for column in range(GRAPHS + 1):
            check_transfer(comm, array, lambda a, column=column: a[1:, 1:, column], column)
    assert (counts["copies", "kernel_launches"], counts["copies", "replayed_launches"]) == (GRAPHS + 1, 0)


def test_graphs_do_not_wait_for_other_streams(comm):
    warm_up(comm)
    values = pattern(SHAPE, 0, np.int32)
    array = blank(SHAPE, dtype=np.int32) if comm.rank else device(values)
    with Gate(side_stream()):
        for column in [*range(GRAPHS + 2), GRAPHS]:
            (comm.Irecv if comm.rank else comm.Isend)(array[1:, 1:, column], 1 - comm.rank).Wait()
    assert np.array_equal(array.get()[1:, 1:, : GRAPHS + 2], values[1:, 1:, : GRAPHS + 2])
