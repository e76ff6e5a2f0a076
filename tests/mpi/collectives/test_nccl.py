"""NCCL gives what the library gives on NumPy arrays, and gets only the calls that it can take safely."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.algorithms.nccl import cliques
from gpumpi._collectives.limits import limits
from gpumpi._collectives.ordering import sequences
from gpumpi._core.job import job
from tests.mpi import plain as plain_mpi
from tests.mpi import random_runner
from tests.mpi.collectives.ways import on_nodes, ways
from tests.mpi.streams.ring import captured, ring_bytes
from tests.mpi.streams.test_queued_programs import Program
from tests.mpi.support import (
    Counts,
    Gate,
    assert_holds,
    blank,
    device,
    fetch,
    pattern,
    place,
    side_stream,
    until,
    warm_up,
)

pytestmark = pytest.mark.usefixtures("nccl")
RANK, SIZE, N = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, 1001
LAST = SIZE - 1
# The blocks that a rank sends and receives.
CALLS = {
    **{"Bcast": (1, 1), "Reduce": (1, 1), "Allreduce": (1, 1)},
    **{"Allgather": (1, SIZE), "Alltoall": (SIZE, SIZE), "Reduce_scatter_block": (SIZE, 1)},
}


@contextlib.contextmanager
def by_nccl(blocking=0, queued=0):
    counts = Counts()
    yield counts
    assert (counts["collectives", "nccl"], counts["queues", "nccl"]) == (blocking, queued), gpumpi.stats()["fallbacks"]


@pytest.fixture(params=["guarded", "forced"])
def queue(request, world, nccl, monkeypatch):
    monkeypatch.setattr(limits, "nccl_is_forced", request.param == "forced")
    queue = gpumpi.on_stream(world, nccl=True)
    with side_stream("queue"):
        yield queue
    queue.free()


def call(caller, name, source, target, in_place=False, op=MPI.SUM):
    if name == "Bcast":
        return caller.Bcast(source if RANK == LAST else target, LAST)
    if name == "Reduce":
        return caller.Reduce(MPI.IN_PLACE if in_place and RANK == LAST else source, target, op, LAST)
    return getattr(caller, name)(MPI.IN_PLACE if in_place else source, target, *[op] * ("educe" in name))


def compare(world, caller, name, *, in_place=False, step=1, kind="device", dtype=np.int32, op=MPI.SUM, run=None):
    """With whole numbers, whose sums are the same in any order."""
    sent, received = CALLS[name]
    blocks = sent, max(sent, received) if in_place else received
    values = [(pattern(N * count * step, (RANK, end)) % 5 + 1).astype(dtype) for end, count in enumerate(blocks)]
    arrays, expected = [place(kind, each) for each in values], [each[::step].copy() for each in values]
    call(plain_mpi.like(world), name, *expected, in_place, op)
    (run or (lambda function: function()))(lambda: call(caller, name, *[each[::step] for each in arrays], in_place, op))
    cupy.cuda.get_current_stream().synchronize()
    valid = N * received * step  # MPI leaves the rest of a reduce-scatter in place undefined
    values[1][:valid:step] = expected[1][: N * received]
    assert_holds(arrays[0], values[0])
    assert_holds(fetch(arrays[1])[:valid], values[1][:valid])


def replayed(function):
    captured(function).launch()


@pytest.mark.parametrize("name", CALLS)
def test_blocking_call(world, name):
    with by_nccl(1):
        compare(world, world, name)
    with by_nccl(name not in ("Alltoall", "Reduce_scatter_block")):
        compare(world, world, name, in_place=True)


@pytest.mark.parametrize("name", CALLS)
def test_queued_call_in_any_layout(world, queue, name):
    for options in ({}, {"step": 1 + RANK % 2}, {"step": 2}, {"kind": "managed" if RANK else "device"}):
        for in_place in (False, True):
            with by_nccl(queued=2):
                compare(world, queue, name, in_place=in_place, **options)
                compare(world, queue, name, in_place=in_place, run=replayed if RANK else None, **options)


def test_a_queue_realigns_elements(queue):
    memory, values = blank(8 * N + 1), np.arange(N) + RANK
    odd = memory[RANK % 2 :][: 8 * N]
    odd.set(values.view(np.uint8))
    with by_nccl(queued=1):
        queue.Allreduce(MPI.IN_PLACE, [odd, MPI.INT64_T])
    queue.synchronize()
    assert_holds(odd, np.arange(N) * SIZE + sum(range(SIZE)))


@pytest.mark.parametrize("dtype", "i1 u1 i2 i4 u4 i8 u8 f4 f8 c8 c16".split())  # noqa: SIM905
def test_types_and_operations(world, dtype):
    operations = [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.BXOR][: {"c": 2, "f": 4}.get(dtype[0], 5)]
    taken = 0 if dtype == "i2" else {"c": 1, "f": 2}.get(dtype[0], 4)
    for index, op in enumerate(operations):
        with by_nccl(index < taken):
            compare(world, world, "Allreduce", dtype=dtype, op=op)


def test_what_nccl_would_compute_differently_is_left_to_gpumpi(world, monkeypatch):
    monkeypatch.setattr(limits, "staged", 0)
    with by_nccl(0):
        world.Allreduce(MPI.IN_PLACE, largest := device(np.full(N, RANK or np.nan, "f4")), MPI.MAX)
        world.Allreduce(MPI.IN_PLACE, average := device(np.full(N, 7, "f4")), gpumpi.AVG)
        world.Allreduce(MPI.IN_PLACE, narrow := device(np.ones(N, "f2")))
    assert np.isnan(fetch(largest)).all() and (fetch(average) == 7).all() and (fetch(narrow) == SIZE).all()


@pytest.mark.parametrize("where", ["nccl_within_node", "nccl_between_nodes"])
def test_both_sides_of_the_limit(world, monkeypatch, where):
    if (where == "nccl_within_node") == (len(set(sequences.node_of)) > 1):
        comm = on_nodes(world, monkeypatch) if where == "nccl_between_nodes" else pytest.skip("needs one node")
    else:
        comm = world.Dup()
    for limit, taken in ((4 * N * SIZE, 0), (4 * N * SIZE - 1, 1)):
        monkeypatch.setattr(limits, where, limit)
        with by_nccl(taken):
            compare(world, comm, "Allgather")
    comm.Free()


@pytest.mark.parametrize("oddity", [{"step": 2}, {"kind": "managed"}, {"kind": "host"}, {"run": "thread"}], ids=str)
def test_one_rank_keeps_a_blocking_call_from_nccl(world, monkeypatch, oddity):
    monkeypatch.setattr(limits, "staged", 0)
    with ThreadPoolExecutor(1) as thread, by_nccl(0) as counts:
        options = {"run": lambda function: thread.submit(function).result()} if "run" in oddity else oddity
        compare(world, world, "Allreduce", **options if RANK == LAST else {})
    assert ("staged" in ways(counts)) == (oddity == {"kind": "host"} and RANK != LAST)
    with by_nccl(1):
        compare(world, world, "Allreduce")


def test_nonblocking_and_persistent_calls_run_beside_it(world):
    arrays = [device(np.full(100_000, RANK)) for _ in range(2)]
    with by_nccl(1):
        persistent = world.Allreduce_init(MPI.IN_PLACE, arrays[0])
        persistent.Start()
        request = world.Iallreduce(MPI.IN_PLACE, arrays[1])
        compare(world, world, "Alltoall")
        MPI.Request.Waitall([persistent, request])
    persistent.Free()
    for array in arrays:
        assert_holds(array, np.full(100_000, sum(range(SIZE))))


@pytest.mark.parametrize("other", ["size", "type", "form"])
def test_mismatched_blocking_calls_raise(world, monkeypatch, other):
    monkeypatch.setattr(limits, "staged", 0)
    values = np.ones(N + (other == "size" and not RANK), "i4" if other == "type" and not RANK else "f4")
    with by_nccl(0), pytest.raises(ValueError, match="disagree"):
        array = device(values)
        world.Iallreduce(MPI.IN_PLACE, array).Wait() if other == "form" and not RANK else world.Allreduce(
            MPI.IN_PLACE, array
        )
    assert_holds(array, values)
    with by_nccl(1):
        compare(world, world, "Allreduce")


def test_a_blocking_call_waits_for_its_stream_before_any_kernel_of_nccl_runs(world):
    """Else the other ranks' kernels would hold up freeing, and whatever stands behind that."""
    array, later = device(np.zeros(N)), device(np.ones(N))
    array[...] = array
    with side_stream(), ThreadPoolExecutor(1) as thread, Gate() as gate, by_nccl(1):
        array[...] = later
        plain_mpi.like(world).Barrier()

        def open_later():
            until(lambda: job.outstanding)
            assert all(clique.gpu.is_idle(clique.stream) for clique in cliques.by_group.values())
            gate.open()

        opened = thread.submit(open_later)
        world.Allreduce(MPI.IN_PLACE, array)
        opened.result()
    assert_holds(array, np.full(N, float(SIZE)))


def test_messages_move_while_a_rank_is_in_a_call(world):
    values, target = pattern(3 << 20), blank(3 << 20)
    request = world.Irecv(target, 1) if RANK == 0 else MPI.REQUEST_NULL
    if RANK == 1:
        world.Ssend(device(values), 0)
    with by_nccl(1):
        compare(world, world, "Allreduce")
    request.Wait()
    assert RANK or (fetch(target) == values).all()


@pytest.mark.parametrize("captures", [False, True])
def test_requests_move_during_a_queued_call(queue, captures):
    """Rank 1 comes to the collective only when rank 0's request has taken more than a ring holds."""
    size = 2 * ring_bytes(queue) + 5
    message, total = device(pattern(size)) if RANK else blank(size), device(np.ones(N))

    def step():
        request = queue.Irecv(message, 1) if RANK == 0 else None
        if RANK == 1:
            queue.Send(message, 0)
        queue.Allreduce(MPI.IN_PLACE, total)
        if request is not None:
            request.Wait()

    with by_nccl(queued=1 if captures else 3):
        launch = captured(step).launch if captures else step
        for _ in range(3):
            launch()
    queue.synchronize()
    assert_holds(message, pattern(size))
    assert_holds(total, np.full(N, float(SIZE**3)))


@pytest.mark.parametrize("name", CALLS)
def test_a_queued_call_does_not_wait_for_the_peers(world, queue, name):
    """Not even at a size or a type that it has not had before."""
    for count, dtype in ((3, "f8"), (3000, "f4"), (300_000, "i4")):
        source, target = (device(np.ones(count * blocks, dtype)) for blocks in CALLS[name])
        if RANK:
            world.recv(source=RANK - 1)
        with by_nccl(queued=1):
            call(queue, name, source, target)
        if RANK < LAST:
            world.send(None, RANK + 1)
        queue.synchronize()


def test_one_caller_has_it_at_a_time(world):
    first, second = gpumpi.on_stream(world, nccl=True), gpumpi.on_stream(world, nccl=True)
    with side_stream("queue"):
        for caller, queued in ((first, 1), (second, 0), (world, 0)):
            with by_nccl(0, queued):
                compare(world, caller, "Allreduce")
        first.Free()
        with by_nccl(0):
            compare(world, world, "Allreduce")
            compare(world, second, "Allreduce")
        second.Free()
        with by_nccl(1):
            compare(world, world, "Allreduce")


def test_communicators_of_the_same_ranks_share_one_up_to_a_limit(world, monkeypatch):
    """It does not start beside a queue, whose kernel may be waiting."""
    duplicate, turned = world.Dup(), world.Split(0, -RANK)
    before, array = dict(cliques.by_group), device(np.ones(N))
    with by_nccl(1):
        duplicate.Bcast(array)
    assert cliques.by_group == before
    with by_nccl(0):
        queue = gpumpi.on_stream(MPI.COMM_SELF) if RANK == LAST else None
        turned.Bcast(array)
        if queue is not None:
            queue.Free()
        monkeypatch.setattr(cliques, "most", len(before))
        turned.Bcast(array)
    monkeypatch.setattr(cliques, "most", len(before) + 1)
    with by_nccl(1):
        turned.Bcast(array)
    world.Barrier()
    (made,) = cliques.by_group.keys() - before.keys()
    cliques.drop(cliques.by_group[made], "the test has ended", False)
    duplicate.Free(), turned.Free()


@pytest.mark.parametrize("with_queue", [False, True])
def test_threads_messages_and_queues_together(world, with_queue):
    """Each rank's threads drift apart, so the ranks see their calls in different orders."""
    warm_up(pair := world.Split(RANK // 2) if not SIZE % 2 else pytest.skip("needs pairs"))
    comms, rounds = [world.Dup() for _ in range(4)], 12
    third = gpumpi.on_stream(world, nccl=True) if with_queue else world
    streams = [side_stream(name) for name in ("side", "queue", "reader")]
    arrays = [[device(np.full(70_000, RANK + index)), blank(70_000, dtype=np.int64)] for index in range(4)]

    def reduce(index, callers, stream):
        with stream:
            for caller in callers * rounds:
                caller.Allreduce(*arrays[index])
            stream.synchronize()

    def swap():
        for _ in range(rounds):
            comms[3].Sendrecv(arrays[3][0], RANK ^ 1, 0, arrays[3][1], RANK ^ 1)

    with by_nccl(*(0, rounds) if with_queue else (2 * rounds, 0)), ThreadPoolExecutor(3) as threads:
        tasks = [(reduce, 1, [comms[1]], streams[0]), (reduce, 2, [third], streams[1]), (swap,)]
        others = [threads.submit(*task) for task in (tasks[::-1] if RANK % 2 else tasks)]
        reduce(0, [comms[0], comms[2]], streams[2])
        [each.result() for each in others]
    for index, (_, target) in enumerate(arrays):
        assert_holds(target, np.full(70_000, sum(range(SIZE)) + index * SIZE if index < 3 else (RANK ^ 1) + 3))
    for each in (*[third] * with_queue, pair, *comms):
        each.Free()


def test_random_programs(long, monkeypatch):
    if SIZE > 2:
        pytest.skip("more ranks seldom all draw plain device arrays")
    monkeypatch.setattr("tests.mpi.random_programs.KINDS", ["host", *["device", "async", "virtual"] * 5])
    counts = Counts()
    for seed in range(100):
        if long or counts["collectives", "nccl"] < 3:
            random_runner.compare(seed)
    assert counts["collectives", "nccl"]


@pytest.mark.filterwarnings("ignore::gpumpi.LayoutWarning")
@pytest.mark.parametrize("forced", [False, True])
def test_random_programs_of_a_queue(world, monkeypatch, long, forced):
    """While the queue has NCCL, the communicator takes gpumpi's own ways."""
    monkeypatch.setattr(Program, "operations", (MPI.SUM, MPI.MAX))
    monkeypatch.setattr(limits, "nccl_is_forced", forced)
    monkeypatch.setattr(limits, "staged", 0)
    circle, counts = world.Create_cart([SIZE], [True]), Counts()
    queue = gpumpi.on_stream(circle, nccl=True)
    with side_stream("queue"):
        for seed in range(100 if long else 3):
            assert Program(queue, seed, 1 << 20).run(True) == Program(circle, seed, 1 << 20).run(False)
    assert counts["queues", "nccl"] and not counts["collectives", "nccl"]
    queue.Free(), circle.Free()


def test_mismatched_queued_calls_raise(world, queue, monkeypatch):
    array, counts = device(np.ones(N * (1 + (RANK == LAST)))), Counts()
    with pytest.raises(gpumpi.QueueError, match=r"disagree|failed"):
        queue.Allreduce(MPI.IN_PLACE, array)
        queue.Free() if limits.nccl_is_forced else queue.synchronize()
    assert world.allreduce(counts["queues", "nccl"])  # a late rank may have heard of it before its call
    with contextlib.suppress(gpumpi.QueueError):
        queue.free()
    until(lambda: side_stream("queue").done)
    monkeypatch.setattr(limits, "nccl_is_forced", True)  # ranks may share a GPU
    with by_nccl(1):
        compare(world, world, "Allreduce")


def test_an_abort_ends_its_kernels_and_it_starts_again(world, queue, monkeypatch):
    array = device(np.ones(N))
    if RANK:
        queue.Allreduce(MPI.IN_PLACE, array)
    world.Barrier()
    if not RANK:
        queue.abort()
    with pytest.raises(gpumpi.QueueError, match="aborted"):
        queue.synchronize()
    queue.Free()
    until(lambda: side_stream("queue").done)
    monkeypatch.setattr(limits, "nccl_is_forced", True)
    with by_nccl(1):
        compare(world, world, "Allreduce")


def test_a_queue_has_it_only_if_all_ranks_allow_that(world, monkeypatch):
    monkeypatch.setattr(limits, "nccl_is_forced", False)
    for keywords, queued in ({}, 0), ({"nccl": RANK != LAST}, 0), ({"nccl": True}, 1):
        queue = gpumpi.on_stream(world, **keywords)
        with side_stream("queue"), by_nccl(0, queued):
            compare(world, queue, "Allreduce")
        queue.Free()
