"""Collectives on a queue, with one launch for all ranks and with the trees that larger jobs take."""

import functools

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi import support
from tests.mpi.streams.ring import RANK, SIZE, captured, check, ring_bytes
from tests.mpi.support import blank, device, pattern


@pytest.fixture(params=[16, 2], ids=["flat", "tree"])
def queue(queue, request):
    if request.param == 2 and SIZE <= 2:
        pytest.skip("a tree needs more ranks")
    queue._collectives.algorithms.fan = request.param
    return queue


def integers(count, dtype="i4"):
    return [np.random.default_rng(rank).integers(0, 4, count).astype(dtype) for rank in range(SIZE)]


@pytest.mark.parametrize("in_place", [False, True])
def test_reductions_of_every_length(queue, in_place):
    for count in (0, 1, 97, 30_001, ring_bytes(queue) // 3 + 1):
        inputs = integers(count * SIZE)
        total, own = sum(inputs), np.s_[count * RANK : count * (RANK + 1)]
        for call, receives, expected in [
            (queue.Allreduce, True, total),
            (functools.partial(queue.Reduce, root=SIZE - 1), RANK == SIZE - 1, total),
            (queue.Reduce_scatter_block, True, total[own]),
        ]:
            source, target = device(inputs[RANK]), blank(expected.size, dtype="i4")
            call(MPI.IN_PLACE, source) if in_place and receives else call(source, target if receives else None)
            if receives:
                check(queue, source[: expected.size] if in_place else target, expected)


@pytest.mark.parametrize("pieces", [1, 1.01, 3.5])
def test_a_tree_reduces_in_pieces(queue, monkeypatch, pieces):
    monkeypatch.setattr(queue._collectives.algorithms, "piece", 384 * SIZE)
    inputs = integers(int(96 * pieces) * SIZE)
    total, arrays = sum(inputs), [device(inputs[RANK]) for _ in range(3)]
    queue.Allreduce(MPI.IN_PLACE, arrays[0])
    queue.Reduce_scatter_block(MPI.IN_PLACE, arrays[1])
    queue.Reduce(MPI.IN_PLACE if RANK == SIZE - 1 else arrays[2], arrays[2], root=SIZE - 1)
    check(queue, arrays[0], total)
    check(queue, arrays[1][: total.size // SIZE], total.reshape(SIZE, -1)[RANK])
    check(queue, arrays[2], total if RANK == SIZE - 1 else inputs[RANK])


def test_sum_is_taken_in_rank_order(queue):
    if queue._collectives.algorithms.fan < SIZE:
        pytest.skip("a tree sums by groups")
    for count in (5, 400_000):
        inputs, target = np.random.default_rng(0).normal(size=(SIZE, count)).astype("f4"), blank(count, dtype="f4")
        queue.Allreduce(device(inputs[RANK]), target)
        check(queue, target, np.add.accumulate(inputs)[-1])


@pytest.mark.parametrize(
    "dtype, op, function",
    [
        *[(dtype, MPI.SUM, np.add) for dtype in ("i1", "u2", "i8", "f2", "f8", "c8", "c16")],
        ("f4", MPI.MAX, np.maximum),
        ("u1", MPI.BXOR, np.bitwise_xor),
        ("?", MPI.LAND, np.logical_and),
    ],
)
def test_types_and_operations_into_a_view(queue, dtype, op, function):
    inputs, expected = integers(1001, dtype), np.zeros((1001, 2), dtype)
    target, unaligned = device(expected), blank(1002, dtype=dtype)[1:]
    queue.Allreduce(device(inputs[RANK]), target[:, 1], op)
    queue.Allreduce(device(inputs[RANK]), unaligned, op)
    expected[:, 1] = functools.reduce(function, inputs)
    check(queue, target, expected)
    check(queue, unaligned, expected[:, 1])


def test_maxloc(queue):
    pairs = np.zeros((SIZE, 500), np.dtype([("value", "f8"), ("index", "i4")], align=True))
    pairs["value"], pairs["index"] = integers(500), np.arange(SIZE)[:, None]
    array = device(pairs[RANK].view("u1"))
    queue.Allreduce(MPI.IN_PLACE, [array, MPI.DOUBLE_INT], MPI.MAXLOC)
    queue.synchronize()
    result = array.get().view(pairs.dtype)
    assert (result["value"] == pairs["value"].max(0)).all() and (result["index"] == pairs["value"].argmax(0)).all()


def test_segments_reduce_as_their_type(queue):
    parts = [device(np.full(count, 200, "i4")) for count in (3, 1000)]
    queue.Allreduce(MPI.IN_PLACE, gpumpi.Segments(parts))
    check(queue, parts[1], np.full(1000, 200 * SIZE, "i4"))


def test_bcast_from_every_root(queue):
    for root in range(SIZE):
        size = 10 + root % 2 * ring_bytes(queue)
        array = device(pattern(size, RANK))
        queue.Bcast(array, root)
        check(queue, array, pattern(size, root))


@pytest.mark.parametrize("in_place", [False, True])
def test_allgather_and_alltoall(queue, in_place):
    for count in (0, 3, ring_bytes(queue) + 7):
        blocks = pattern((SIZE, SIZE, count))
        array = device(blocks[RANK])
        queue.Allgather(MPI.IN_PLACE if in_place else device(blocks[RANK, RANK]), array)
        check(queue, array, blocks[range(SIZE), range(SIZE)])
        array = device(blocks[RANK])
        queue.Alltoall(MPI.IN_PLACE if in_place else device(blocks[RANK]), array)
        check(queue, array, blocks[:, RANK])


def test_forms_with_counts(queue, world):
    table = np.random.default_rng(1).integers(0, 3, (SIZE, SIZE)) * 700
    places, source = [2000 * rank for rank in reversed(range(SIZE))], pattern(2000 * SIZE, RANK, "i2")

    def call(comm, put):
        gathered, exchanged = put(np.zeros_like(source)), put(np.zeros_like(source))
        comm.Allgatherv(put(source)[: table[0, RANK]], [gathered, table[0], places, MPI.SHORT])
        comm.Alltoallv([put(source), table[RANK]], [exchanged, (table[:, RANK], places)])
        return gathered, exchanged

    for result, expected in zip(call(queue, device), call(world, np.array), strict=True):
        check(queue, result, expected)


def test_barrier_holds_back_every_stream(queue, world):
    queue.Barrier()
    queue.synchronize()
    if RANK == SIZE - 1:
        with support.Gate():
            queue.Barrier()
            world.Barrier()
    else:
        queue.Barrier()
        support.assert_stays_false(lambda: support.side_stream("queue").done)
        world.Barrier()


def test_collectives_in_a_graph(queue):
    total, gathered = blank(3, dtype="i8"), blank((SIZE, 3), dtype="i8")

    def step():
        queue.Allreduce(MPI.IN_PLACE, total)
        queue.Barrier()
        queue.Allgather(total, gathered)

    graph = captured(step)
    total.set(np.arange(3))
    for _ in range(5):
        graph.launch()
    check(queue, gathered, np.tile(np.arange(3) * SIZE**5, SIZE))
