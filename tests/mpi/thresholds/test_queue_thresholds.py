"""Both sides of each size and count at which a queue's launch takes another form."""

import contextlib
import dataclasses
import itertools

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._device.gpu import gpus
from gpumpi._streams import routes
from gpumpi._streams.table import GRAIN, SLOTS, Link
from tests.mpi.streams.ring import LEFT, RANK, RIGHT, SIZE, check
from tests.mpi.streams.test_queued_direct_reads import await_mappings, direct_reads_of, mappable
from tests.mpi.support import Counts, blank, device, pattern, side_stream


@contextlib.contextmanager
def queue_of(comm, monkeypatch, shape=None, **hardware):
    """With at most those lanes and slots, and on a GPU that is said to be like that."""
    comm.Sendrecv_replace(blank(8), comm.rank, source=comm.rank)
    with monkeypatch.context() as patch:
        patch.setattr(routes, "SHAPES", dict.fromkeys(routes.SHAPES, shape) if shape else routes.SHAPES)
        patch.setattr(gpus.latest, "hardware", dataclasses.replace(gpus.latest.hardware, **hardware))
        made = gpumpi.on_stream(comm)
    with side_stream("queue"):
        yield made
        made.Free()


def exchange(queue, count, size, step=1, seed=0):
    """So many messages to the right, in one launch. Returns its table."""
    left, right = (queue.rank - 1) % queue.size, (queue.rank + 1) % queue.size
    shape = (count, size // 4, 4 * step) if step > 1 else (count, 1, size)
    source, target, expected = device(pattern(shape, seed + queue.rank)), blank(shape), blank(shape, "host")
    used = np.s_[:, : shape[2] // step]
    requests = [queue.Irecv(target[row][used], left) for row in range(count)]
    MPI.Request.Waitall(requests + [queue.Isend(source[row][used], right) for row in range(count)])
    expected[:, *used] = pattern(shape, seed + left)[:, *used]
    check(queue, target, expected)
    return queue._queue.sequencer.table


def test_transfers_in_a_launch(queue):
    """A warp for each; the table in the argument; a ring's slots; one upload; and the table in shared memory."""
    exchange(queue, 1, 8)
    one, two = (exchange(queue, count, 8).nbytes for count in (1, 2))
    fitting = [(nbytes - one) // (two - one) + 1 for nbytes in (8 * 232, 16 << 10)]
    for count in [8, SLOTS // 2, SLOTS, *fitting]:
        for each in (count, count + 1):
            assert exchange(queue, each, 8, seed=each).nbytes == one + (each - 1) * (two - one)
    tables = {count: exchange(queue, count, 8).shared_bytes for count in range(279, 286)}
    assert max(tables.values()) <= 48 << 10 and sorted(tables.values()) != list(tables.values()), tables


def test_stripes_around_what_a_warp_takes(queue):
    geometry = queue._queue.routes.geometry
    for step, word in [(1, 16), (2, 4)]:
        longest = min(4 * 32 * word, geometry.slot_size) // GRAIN * GRAIN * geometry.lanes
        assert [exchange(queue, 1, size, step).all_are_short for size in (longest, longest + word)] == [True, False]
        for stripe, extra in itertools.product([GRAIN, 2 * GRAIN, 4 * GRAIN, 8 * GRAIN], [-word, 0, word]):
            exchange(queue, 1, stripe * geometry.lanes + extra, step)


@pytest.mark.parametrize(
    "shape, strides", [((2**31 - 1,), (0,)), ((2**31,), (0,)), ((3, 3), (64, 16)), ((2, 2, 3), (136, 64, 16))]
)
def test_regular_views_have_two_axes_and_small_numbers(queue, shape, strides):
    values = pattern(40, LEFT, np.int64)
    view, target = cupy.ndarray(shape, np.int64, device(pattern(40, RANK, np.int64)).data, strides), blank(72)
    queue.Sendrecv([view, 72, MPI.BYTE], RIGHT, 0, target, LEFT)
    check(queue, target, np.lib.stride_tricks.as_strided(values, shape, strides).flat[:9])
    assert queue._queue.sequencer.table.all_are_short == (len(shape) <= 2 and shape[0] < 2**31)


def test_allreduce_in_one_launch_or_two(queue, monkeypatch):
    algorithms, launches = queue._collectives.algorithms, []
    if algorithms.one_launch_up_to > 1 << 20:
        monkeypatch.setattr(algorithms, "one_launch_up_to", 5000)
    monkeypatch.setattr(algorithms.sequencer, "takes_turns", False)
    for size in (algorithms.one_launch_up_to, algorithms.one_launch_up_to + 1):
        array, counts = device(pattern(size)), Counts()
        queue.Allreduce(MPI.IN_PLACE, array)
        check(queue, array, pattern(size) * np.uint8(SIZE))
        launches.append(counts["queues", "launches"])
    assert launches == [1, 2] or not 1 < SIZE <= algorithms.fan or len(algorithms.nodes) > 1


def test_a_wait_right_after_its_start_launches_on_the_same_stream(queue):
    for age, overlapped in [(-(10**10), 0), (10**10, 1)]:
        source, target, counts = device(pattern(9, RANK)), blank(9), Counts()
        requests = [queue.Irecv(target, LEFT), queue.Isend(source, RIGHT)]
        queue._queue.sequencer.tail.time -= age
        MPI.Request.Waitall(requests)
        check(queue, target, pattern(9, LEFT))
        assert counts["queues", "overlapped"] == overlapped


def test_numbers_of_launches_wrap_around(queue):
    """A launch that leaves a request pending gives its number to the lanes."""
    table, source, target = queue._queue.sequencer.table, device(pattern(9, RANK)), blank(9)
    receive, table.serial = queue.Irecv(target, LEFT), 2**31 - 3
    for _ in range(4):
        queue.Barrier()
    queue.Send(source, RIGHT)
    receive.Wait()
    check(queue, target, pattern(9, LEFT))
    assert table.serial > 2**31


def test_smallest_direct_read_and_most_listings(comm, monkeypatch):
    with queue_of(comm, monkeypatch, (2, 16 * GRAIN)) as queue:
        direct_reads, arrays = direct_reads_of(queue), []
        if not direct_reads.readers:
            queue.Free()
            pytest.skip("needs ranks that run side by side, and P2P")
        for index, size in enumerate([2 * 4096 - 16, *[2 * 4096] * 129]):
            arrays.append(mappable(pattern(size, 2 * index + comm.rank)))
            queue.Allgather(arrays[-1], blank(2 * size))
            queue.synchronize()
            assert len(direct_reads.entries) == min(index, 128)
        await_mappings(queue, comm)
        for index in (0, 1, 128, 129):
            queue.Allgather(arrays[index], target := blank((2, arrays[index].size)))
            check(queue, target, np.array([pattern(target.shape[1], 2 * index + rank) for rank in range(2)]))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "multiprocessors, budget, lanes, slot_size",
    [
        (1, 0, 2, GRAIN),
        (63, 1 << 20, 32, 2 * GRAIN),
        (64, 12 << 20, 64, 16 * GRAIN),
        (128, (12 << 20) - 1, 64, 15 * GRAIN),
    ],
)
def test_lanes_and_slots(monkeypatch, multiprocessors, budget, lanes, slot_size):
    monkeypatch.setattr(routes, "RING_BUDGET", budget)
    with queue_of(MPI.COMM_SELF, monkeypatch, multiprocessors=multiprocessors, under_mps=False) as queue:
        assert (queue._queue.routes.geometry.lanes, queue._queue.routes.geometry.slot_size) == (lanes, slot_size)
        for size in (1, lanes * slot_size, lanes * slot_size + 1):
            exchange(queue, 2, size)


@pytest.mark.parametrize("fillings", [256, 257])
def test_most_tries_and_laps_of_a_ring(comm, monkeypatch, fillings):
    """A lap's number has eight bits, and ranks that take turns try once for each filling, up to as many."""
    with queue_of(comm, monkeypatch, (2, GRAIN), under_mps=False) as queue:
        counts = Counts()
        exchange(queue, 1, fillings * SLOTS * 2 * GRAIN)
        assert counts["queues", "launches"] == 1 + 256 * queue._queue.sequencer.takes_turns
        exchange(queue, SLOTS + 1, 8)


def test_links_in_a_launch(monkeypatch):
    """The queue is told of 65 peers, to each of which a ring of this rank's own leads."""
    with queue_of(MPI.COMM_SELF, monkeypatch, (2, GRAIN)) as queue:
        sequencer, geometry = queue._queue.sequencer, queue._queue.routes.geometry
        pitch, queue._messages.size = geometry.link_bytes + 256, 65
        memory = queue._queue.routes.zeroed(65 * pitch).address
        for peer, sends in itertools.product(range(1, 65), [False, True]):
            ring = memory + peer * pitch
            counts = ring + geometry.link_bytes + 128 * sends
            link = sequencer.links[8 * peer + sends] = Link(0, sends, False, geometry, counts)
            link.place(ring, ring + geometry.header_bytes, ring + geometry.ring_bytes, 0)
        # Up to 16 links have whole windows, and 128 links with 1024 requests fill a block's shared memory.
        for peers, each, size in [(8, 20, 800), (9, 20, 800), (64, 1, 8), (64, 8, 800)]:
            source, target, total = device(pattern((each, peers, size))), blank((each, peers, size)), device(np.ones(9))
            places = list(itertools.product(range(each), range(peers)))
            requests = [queue.Irecv(target[place], place[1]) for place in places]
            requests += [queue.Isend(source[place], place[1]) for place in places]
            if len(requests) == 128:
                with pytest.raises(RuntimeError, match="128 destinations and sources"):
                    queue.Isend(total, 64)
            queue.Allreduce(MPI.IN_PLACE, total)
            assert sequencer.table.link_count == 2 * peers + 2 and sequencer.table.shared_bytes <= 48 << 10
            MPI.Request.Waitall(requests)
            check(queue, target, pattern(target.shape))
            check(queue, total, np.ones(9))
