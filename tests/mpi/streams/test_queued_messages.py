"""Sends and receives on a queue."""

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi import support
from tests.mpi.streams.ring import LEFT, RANK, RIGHT, SIZE, captured, check, geometries, ring_bytes
from tests.mpi.support import Counts, Gate, blank, device, padded, pattern


def test_sizes_around_every_boundary(queue):
    sizes, counts = {0, 1, 8, 383, 385}, Counts()
    for geometry in geometries(queue):
        row = geometry.lanes * geometry.slot_size
        sizes |= {384 * geometry.lanes + 1, row - 1, row, row + 1, 32 * row, 70 * row + 5}
    for size in sorted(sizes):
        source, target = device(pattern(size + 3, RANK)), blank(size + 20)
        queue.Sendrecv(source[3:], RIGHT, 5, target[1:], LEFT, 5)
        check(queue, target, padded(pattern(size + 3, LEFT)[3:], size + 20, 1))
    assert counts["queues", "launches"] >= len(sizes) and not counts.total("sent")


def test_blocking_calls_go_round_the_ring_many_times(queue):
    token = device(pattern(100, RANK))
    for _ in range(70 if SIZE > 1 else 0):
        if RANK:
            queue.Recv(token, LEFT)
        queue.Send(token, RIGHT, 9)
        if not RANK:
            queue.Recv(token, LEFT)
    check(queue, token, pattern(100, 0))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
def test_strided_views(queue, dtype):
    shape, sent, received = (30, 41, 50), np.s_[1:-1:2, ::-1, 3], np.s_[2:16, :, 7]
    target, expected = blank(shape, dtype=dtype), support.blank(shape, "host", dtype)
    queue.Sendrecv(device(pattern(shape, RANK, dtype))[sent], RIGHT, 0, target[received], LEFT)
    expected[received] = pattern(shape, LEFT, dtype)[sent]
    check(queue, target, expected)


def test_short_message_into_a_view(queue):
    target, expected = blank((900, 2), dtype="f8"), blank((900, 2), "host", "f8")
    queue.Sendrecv(device(pattern(5003, RANK)), RIGHT, 0, target[:, 1], LEFT)
    expected[:, 1] = padded(pattern(5003, LEFT), 7200).view("f8")
    check(queue, target, expected)


def test_datatype_to_segments(queue):
    datatype = MPI.SHORT.Create_indexed([3, 1, 6], [0, 5, 9]).Commit()
    source, parts = device(pattern((400, 15), RANK, "i2")), [blank(size) for size in [1, 999, *[35] * 200]]
    queue.Sendrecv([source, 400, datatype], RIGHT, 0, gpumpi.Segments(parts), LEFT)
    datatype.Free()
    queue.synchronize()
    expected = pattern((400, 15), LEFT, "i2")[:, [0, 1, 2, 5, *range(9, 15)]]
    support.assert_holds(np.concatenate([part.get() for part in parts]), expected)


def test_own_rank_and_null_as_peers(queue):
    size = 2 * ring_bytes(queue)
    source, target = device(pattern(size)), blank(size)
    queue.Sendrecv(source, MPI.PROC_NULL, 0, target, MPI.PROC_NULL)
    MPI.Request.Waitall([queue.Isend(source, MPI.PROC_NULL), queue.Irecv(target, MPI.PROC_NULL), MPI.REQUEST_NULL])
    check(queue, target, blank(size, "host"))
    queue.Sendrecv(source, RANK, 0, target, RANK)
    check(queue, target, pattern(size))
    assert queue.route(RANK) == "self"


@pytest.mark.parametrize(
    "tags", [range(40), [7] * 40, [1, 2, 2, 1, 3] * 8, range(500)], ids=["own", "one", "few", "500"]
)
def test_receives_of_one_waitall_match_in_any_order(queue, tags):
    sources, targets = device(pattern((len(tags), 700), RANK)), blank((len(tags), 700))
    order = sorted(range(len(tags)), key=lambda index: -tags[index])
    requests = [queue.Irecv(targets[index], LEFT, tags[index]) for index in order]
    requests += [queue.Isend(sources[index], RIGHT, tag) for index, tag in enumerate(tags)]
    assert all(requests) and MPI.Request.Waitall(requests) and not any(requests)
    check(queue, targets, pattern((len(tags), 700), LEFT))


def test_first_receive_that_accepts_a_message_gets_it(queue):
    sources, targets = device(pattern((4, 10), RANK)), blank((4, 10))
    requests = [queue.Irecv(targets[index], LEFT, tag) for index, tag in enumerate([2, None, 1, None])]
    requests += [queue.Isend(sources[index], RIGHT, tag) for index, tag in enumerate([1, 1, 2, 2])]
    MPI.Request.Waitall(requests)
    check(queue, targets, pattern((4, 10), LEFT)[[2, 0, 1, 3]])


@pytest.mark.parametrize("graph", [False, True])
def test_pending_requests_advance_during_other_calls(queue, graph):
    size = 2 * ring_bytes(queue) + 9
    source, first, second, total = device(pattern(size, RANK)), blank(size), blank(size), device(np.ones(1))

    def step():
        receive = queue.Irecv(first, LEFT, 1)
        queue.Allreduce(MPI.IN_PLACE, total, MPI.MAX)
        queue.Send(source, RIGHT, 1)
        send = queue.Isend(source, RIGHT, 2)
        receive.Wait()
        queue.Barrier()
        queue.Recv(second, LEFT, 2)
        send.Wait()

    run = captured(step).launch if graph else step
    run()
    run()
    check(queue, first, pattern(size, LEFT))
    check(queue, second, pattern(size, LEFT))


def test_lane_that_has_finished_still_serves_pending_sends(queue):
    """Lanes overtake each other, so a rank's receive is over in one lane while its send is not."""
    size = 2 * ring_bytes(queue) + 9
    source, target = device(pattern(size, RANK)), blank(size)
    for _ in range(200 if support.EMULATED else 5):
        send = queue.Isend(source, RIGHT)
        queue.Recv(target, LEFT)
        send.Wait()
    check(queue, target, pattern(size, LEFT))


def test_persistent_requests(queue):
    source, target = blank(5000), blank(5000)
    requests = [queue.Recv_init(target, LEFT, 4), queue.Send_init(source, RIGHT, 4)]
    for turn in range(3):
        source.set(pattern(5000, RANK + turn))
        MPI.Prequest.Startall(requests) if turn else [request.Start() for request in requests]
        with pytest.raises(MPI.Exception):
            requests[0].Start()
        MPI.Request.Waitall(requests)
        check(queue, target, pattern(5000, LEFT + turn))
    requests[0].Free()
    assert [bool(request) for request in requests] == [False, True]


def test_call_returns_at_once_and_is_ordered_on_its_stream(queue):
    values, source, target, after = device(pattern(999, RANK)), blank(999), blank(999), blank(999)
    after[...] = source
    queue.Sendrecv(source, RIGHT, 0, target, LEFT)
    queue.synchronize()
    with Gate():
        source[...] = values
        queue.Sendrecv(source, RIGHT, 0, target, LEFT)
        after[...] = target
    check(queue, after, pattern(999, LEFT))


def test_calls_on_different_streams_keep_their_order(queue):
    sources, targets = device(pattern((2, 64), RANK)), blank((2, 64))
    with Gate(support.side_stream()) as gate:
        queue.Sendrecv(sources[0], RIGHT, 0, targets[0], LEFT, 0, stream=gate.stream)
        queue.Sendrecv(sources[1], RIGHT, 1, targets[1], LEFT, 1)
    check(queue, targets, pattern((2, 64), LEFT))


def test_transfer_overlaps_what_is_queued_before_its_wait(queue):
    source, target = device(pattern(50_000, RANK)), blank(50_000)
    queue.Sendrecv(source, RIGHT, 0, blank(50_000), LEFT)
    queue.synchronize()
    counts, requests = Counts(), [queue.Isend(source, RIGHT), queue.Irecv(target, LEFT)]
    with Gate():
        MPI.Request.Waitall(requests)
        support.until(lambda: (support.fetch(target) == pattern(50_000, LEFT)).all(), 4)
    assert counts["queues", "overlapped"] == 1


def test_graph_replays_between_uncaptured_calls(queue):
    field, other = blank((40, 40), dtype="f8"), blank(8)

    def step():
        requests = [queue.Irecv(field[index, -1:], LEFT, index) for index in range(40)]
        requests += [queue.Isend(field[index, :1], RIGHT, index) for index in range(40)]
        field[0, 1:3] = field[1, 1:3]
        MPI.Request.Waitall(requests)

    cupy.copyto(field[0, 1:3], field[1, 1:3])
    counts, graph = Counts(), captured(step)
    assert counts["queues", "overlapped"] == 1
    for turn in range(4):
        field.set(pattern((40, 40), RANK + turn, "f8"))
        # Only some ranks replay.
        graph.launch() if turn % 2 == RANK % 2 else step()
        queue.Sendrecv(device(pattern(8, turn)), RIGHT, 0, other, LEFT)
        check(queue, other, pattern(8, turn))
        support.assert_holds(field.get()[:, -1], pattern((40, 40), LEFT + turn, "f8")[:, 0])


def test_graph_owns_its_arrays(queue):
    import weakref

    source, target = device(pattern(64, RANK)), blank(64)
    graph, alive = captured(lambda array=source: queue.Sendrecv(array, RIGHT, 0, target, LEFT)), weakref.ref(source)
    del source
    graph.launch()
    check(queue, target, pattern(64, LEFT))
    assert alive() is not None
    del graph
    support.until(lambda: queue.synchronize() or alive() is None)


def test_other_array_kinds(queue):
    source, target = device(pattern(64, RANK)), blank(64)
    queue.Sendrecv(support.InterfaceOnly(source), RIGHT, 0, [support.InterfaceOnly(target), MPI.BYTE], LEFT)
    check(queue, target, pattern(64, LEFT))
    with pytest.raises(TypeError, match="stream="):
        queue.Send(support.DLPackOnly(source), RIGHT)
    queue.Sendrecv(
        support.DLPackOnly(target), LEFT, 0, target[::-1].copy(), RIGHT, stream=cupy.cuda.get_current_stream()
    )


def test_two_queues_on_two_streams_beside_ordinary_calls(queue, world):
    second, streams = gpumpi.on_stream(world), [cupy.cuda.get_current_stream(), support.side_stream()]
    sources, targets = device(pattern((3, 9000), RANK)), blank((3, 9000))
    world.Sendrecv(sources[2], RIGHT, 0, targets[2], LEFT)
    for index in [0, 1] if RANK % 2 else [1, 0]:
        [queue, second][index].Sendrecv(sources[index], RIGHT, 0, targets[index], LEFT, stream=streams[index])
        world.Sendrecv(sources[2], RIGHT, 0, targets[2], LEFT, stream=support.side_stream("reader"))
    second.Free()
    check(queue, targets, pattern((3, 9000), LEFT))
