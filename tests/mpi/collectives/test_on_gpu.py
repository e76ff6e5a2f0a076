"""The collectives that gpumpi runs itself give what the library gives on NumPy arrays."""

import functools
import time
from collections import Counter

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import settings
from gpumpi._collectives import persistent
from gpumpi._collectives.limits import limits
from gpumpi._runtime import forcing
from tests.mpi import plain as plain_mpi
from tests.mpi.collectives.test_collectives import CALLS, IN_PLACE, NEIGHBOURS, N
from tests.mpi.collectives.ways import on_nodes, reasons, ways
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

pytestmark = pytest.mark.usefixtures("own_collectives")
LONG = 20_000


def check(route, comm, name, arguments):
    """In each form on the GPU, and then through the library, since one rank has host arrays."""
    plain = plain_mpi.like(comm)
    values = [pattern((N + 9) * max(comm.size, 2), (comm.rank, end), np.int64) >> 8 for end in range(2)]
    expected = [each.copy() for each in values]
    getattr(plain, name)(*arguments(plain, *expected))
    for kind in ("device", "device" if comm.rank < comm.size - 1 else "host"):
        arrays = [place(kind, each) for each in values]
        is_mixed = plain.allreduce(kind == "host")
        # An allocation is mapped from its second use on.
        forms = 3 - persistent.library_forms.are_faulty if is_mixed else 4
        for form in (name, f"I{name.lower()}", f"{name}_init", name)[:forms]:
            for array, each in zip(arrays, values, strict=True):
                array.set(each) if kind == "device" else np.copyto(array, each)
            counts, request = Counts(), getattr(comm, form)(*arguments(comm, *arrays))
            if form.endswith("_init"):
                request.Start()
            if request is not None:
                request.Wait()
                request.free()
            valid = np.s_[:]
            if name.startswith("Reduce_scatter") and arguments is IN_PLACE[name]:  # MPI leaves the rest undefined
                valid = np.s_[: N - 7 * comm.rank * (name == "Reduce_scatter")]
            assert_holds(fetch(arrays[1])[valid], expected[1][valid])
            assert_holds(fetch(arrays[0])[:N], values[0][:N])
            way = "staged" if is_mixed else route.way_of(form)
            assert ways(counts) == ({} if kind == "host" else {way: 1}) or comm.size == 1, (form, reasons(counts))


@pytest.mark.parametrize("name", CALLS)
def test_collective(route, name):
    check(route, route.comm, name, CALLS[name])


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(route, name):
    check(route, route.comm, name, IN_PLACE[name])


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours(route, name):
    line = route.comm.Create_cart([route.comm.size], [False])
    check(route, line, name, NEIGHBOURS[name])
    line.Free()


@pytest.mark.parametrize("route", ["messages"], indirect=True)
def test_broadcast_in_several_pieces(route):
    size, root, counts = (1 << 20) + 77, route.comm.size // 2, Counts()
    array = device(pattern(size, route.comm.rank))
    route.comm.Ibcast(array, root).Wait()
    assert_holds(array, pattern(size, root))
    assert ways(counts) == {"p2p": 1}


@pytest.mark.parametrize("route", ["mapped"], indirect=True)
@pytest.mark.parametrize("size", [(2 << 20) + 16, (2 << 20) + 3])
def test_long_block_for_several_ranks(route, size):
    comm, root = route.comm, route.comm.size // 2
    own, gathered = device(pattern(size, comm.rank)), blank(size * comm.size)
    for _ in range(2):
        counts = Counts()
        gathered.fill(0)
        comm.Allgather(own, gathered)
    assert_holds(gathered, np.array([pattern(size, rank) for rank in range(comm.size)]))
    comm.Bcast(own, root)
    assert_holds(own, pattern(size, root))
    # A lone rank's `Bcast` has nothing to map.
    assert ways(counts) == ({"mapped": 2} if comm.size > 1 else {"mapped": 1, "host": 1})


def test_ring_whose_neighbours_may_be_one_rank(route):
    ring = route.comm.Create_cart([route.comm.size], [True])
    target, counts, (below, above) = blank(2, dtype=np.int64), Counts(), ring.Shift(0, 1)
    ring.Neighbor_alltoall(device(np.arange(2) + 10 * ring.rank), target)
    assert (fetch(target).tolist(), ways(counts)) == ([10 * below + 1, 10 * above], {route.moving: 1})
    ring.Free()


@pytest.mark.parametrize("depth", [5, 50_000])
def test_transpose_by_subarrays_and_back(route, depth):
    """Blocks with gaps that fit no slot are pushed in one direction, and pulled in the other."""
    comm, size, rank = route.comm, route.comm.size, route.comm.rank
    if depth > 5 and (route.name != "mapped" or size > 3):
        pytest.skip("only mapped arrays have this case")
    whole = pattern((2 * size, 3 * size, depth), 1, np.complex128)
    rows, columns = device(whole[2 * rank : 2 * rank + 2]), blank((2 * size, 3, depth), dtype=complex)
    again, block, create = blank(rows.shape, dtype=complex), (2, 3, depth), MPI.C_DOUBLE_COMPLEX.Create_subarray
    of_rows = [create(rows.shape, block, (0, 3 * at, 0)).Commit() for at in range(size)]
    of_columns = [create(columns.shape, block, (2 * at, 0, 0)).Commit() for at in range(size)]
    for _ in range(1 + (depth > 5)):
        counts = Counts()
        comm.Alltoallw([rows, of_rows], [columns, of_columns])
        comm.Alltoallw([columns, of_columns], [again, of_rows])
        assert_holds(columns, whole[:, 3 * rank : 3 * rank + 3])
        assert_holds(again, rows)
    assert ways(counts) == {route.moving: 2}
    for datatype in of_rows + of_columns:
        datatype.Free()


def test_views_segments_and_empty_blocks(route):
    comm, size, rank, values = route.comm, route.comm.size, route.comm.rank, np.arange(1200).reshape(40, 30)
    if size == 1:
        pytest.skip("needs a rank with data")
    source, target, counts = device(values * (rank + 1)), device(values), Counts()
    comm.Allreduce(gpumpi.Segments([source[:9, 2:12], source[9:, 2:12]]), target[::-1, 10:20])
    values[::-1, 10:20] = values[:, 2:12] * sum(range(size + 1))
    assert_holds(target, values)
    own = blank(N * bool(rank), dtype=np.int64)
    comm.Reduce_scatter(device(np.ones(N * (size - 1), np.int64)), own, [0] + [N] * (size - 1))
    assert_holds(own, np.full(own.size, size))
    gathered = blank(N * (size - 1), dtype=np.int64)
    comm.Allgatherv(own, [gathered, [0] + [N] * (size - 1)])
    assert_holds(gathered, np.full(gathered.size, size))
    assert ways(counts) == Counter([route.reducing, route.reducing, route.way_of("Allgatherv")])


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_sums_of_views_that_start_anywhere(route, dtype):
    """Long enough for a share on each rank. On one node, the bits are those of rank order."""
    comm, length = route.comm, 13_001 * route.comm.size // np.dtype(dtype).itemsize
    inputs = (np.random.default_rng(0).random((comm.size, length)) * 99).astype(dtype)
    totals, start = np.add.accumulate(inputs, dtype=dtype), comm.rank % 3
    source, target = device(np.pad(inputs[comm.rank], (start, 0)))[start:], blank(length + 2, dtype=dtype)
    for call, row in [(comm.Allreduce, -1), (comm.Scan, comm.rank), (comm.Allreduce, -1)]:
        counts = Counts()
        call(source, target[1:-1])
        assert ways(counts) == {route.reducing: 1}
        if route.name == "nodes":
            np.testing.assert_allclose(fetch(target)[1:-1], totals[row], rtol=1e-5)
        else:
            assert_holds(fetch(target)[1:-1], totals[row])
        assert_holds(fetch(target)[[0, -1]], blank(2, "host", dtype))
    assert len(set(comm.allgather(fetch(target).tobytes()))) == 1


@pytest.mark.parametrize("route", ["mapped"], indirect=True)
def test_arrays_are_used_in_place_from_their_second_call_on(route):
    # A smaller allocation could collide with the mapping of one that an earlier test has freed.
    comm, source, target = route.comm, device(np.ones(1 << 18))[:LONG], blank(1 << 18, dtype=float)[:LONG]
    comm.Allreduce(source, target)
    counts = Counts()
    comm.Allreduce(source, target)
    assert_holds(target, np.full(LONG, float(comm.size)))
    assert (counts["copies", "batches"], counts.total("sent")) == (0, 0) or not settings.direct
    assert comm.allreduce(counts["copies", "kernel_launches"]) >= 1


@pytest.mark.parametrize("kind", ["async", "managed"])
def test_arrays_without_ipc_handles(route, kind):
    array, counts = place(kind, np.arange(N)), Counts()
    for _ in range(3):
        route.comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.arange(N) * route.comm.size**3)
    assert ways(counts) == {route.reducing: 3}


def test_one_array_as_both_arguments(route):
    """MPI forbids it, but staging has always put up with it."""
    comm, size = route.comm, route.comm.size
    array, counts = device(np.arange(size) + size * comm.rank), Counts()
    for _ in range(3):
        comm.Alltoall(array, array)
    assert_holds(array, size * np.arange(size) + comm.rank)
    comm.Allreduce(array, array)
    assert_holds(array, size * size * np.arange(size) + sum(range(size)))
    assert ways(counts) == {"staged": 3, route.reducing: 1}


INTEGER_OPERATIONS = {
    **{"SUM": np.add, "PROD": np.multiply, "MIN": np.minimum, "MAX": np.maximum},
    **{"LAND": np.logical_and, "LOR": np.logical_or, "LXOR": np.logical_xor},
    **{"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor},
}
OPERATIONS = {"i": list(INTEGER_OPERATIONS), "b": ["LAND", "LOR", "LXOR"], "c": ["SUM", "PROD"]}
OPERATIONS |= {"u": OPERATIONS["i"], "f": OPERATIONS["i"][:4]}


@pytest.mark.parametrize("route", ["mapped", "host"], indirect=True)
def test_every_operation_on_every_type(route):
    """In rank order, so the bits are NumPy's."""
    comm, counts, calls = route.comm, Counts(), 0
    for dtype in map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]):
        dice = np.random.default_rng(1)
        if dtype.kind in "iu":
            inputs = pattern((comm.size, 37), 2, dtype) * (dice.random((comm.size, 37)) < 0.8)
        else:  # small whole parts for complex numbers, whose products a GPU rounds differently
            real, imaginary = dice.normal(size=(2, comm.size, 37))
            kinds = {"b": real > 0, "f": real, "c": np.rint(2 * real) + 0.5 + 1j * (np.rint(imaginary) + 0.25)}
            inputs = kinds[dtype.kind].astype(dtype)
        source, target = device(inputs[comm.rank]), blank(37, dtype=dtype)
        for name in OPERATIONS[dtype.kind]:
            comm.Allreduce(source, target, getattr(MPI, name))
            assert (fetch(target) == functools.reduce(INTEGER_OPERATIONS[name], inputs)).all(), (dtype, name)
            calls += 1
    assert ways(counts) == {route.reducing: calls}


@pytest.mark.parametrize(
    "name, value", [("SHORT", "i2"), ("INT", "i4"), ("LONG", "i8"), ("FLOAT", "f4"), ("DOUBLE", "f8")]
)
def test_minloc_and_maxloc(route, name, value):
    pairs = np.zeros((route.comm.size, 150), np.dtype([("value", value), ("index", "i4")], align=True))
    pairs["value"], pairs["index"] = np.random.default_rng(0).integers(-2, 3, (2, *pairs.shape))
    datatype, counts = getattr(MPI, f"{name}_INT"), Counts()
    for op, sign in [(MPI.MINLOC, 1), (MPI.MAXLOC, -1)]:
        array = device(pairs[route.comm.rank].view(np.uint8))
        route.comm.Allreduce(MPI.IN_PLACE, [array, 150, datatype], op)
        expected = [min(column, key=lambda pair: (sign * pair[0], pair[1])) for column in pairs.T.tolist()]
        assert fetch(array).view(pairs.dtype).tolist() == expected
    assert ways(counts) == {route.reducing: 2}


def half_type(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("route", ["mapped", "host"], indirect=True)
def test_every_half_is_summed_in_float32(route, name):
    dtype, counts = half_type(name), Counts()
    comm = route.comm
    every = np.arange(1 << 16, dtype=np.uint16)
    inputs = np.array([np.roll(every, 1237 * rank) for rank in range(comm.size)]).view(dtype)
    array = device(inputs[comm.rank])
    comm.Allreduce(MPI.IN_PLACE, array)
    with np.errstate(all="ignore"):
        expected = functools.reduce(np.add, inputs.astype(np.float32)).astype(dtype)
        np.testing.assert_array_equal(fetch(array).astype(np.float32), expected.astype(np.float32))
    assert ways(counts) == {route.reducing: 1}


def test_bfloat16_through_the_library(world, monkeypatch):
    if world.size == 1:
        pytest.skip("needs two nodes")
    world = on_nodes(world, monkeypatch)
    dtype, counts = half_type("bfloat16"), Counts()
    total, largest = (device(np.arange(9).astype(dtype) * dtype.type(world.rank + 1)) for _ in range(2))
    world.Allreduce(MPI.IN_PLACE, total)
    world.Iallreduce(MPI.IN_PLACE, largest, MPI.MAX).Wait()
    assert_holds(total, (np.arange(9) * sum(range(world.size + 1))).astype(dtype))
    assert_holds(largest, (np.arange(9) * world.size).astype(dtype))
    MPI.MIN.Reduce_local(largest, total)
    assert_holds(total, largest)
    assert ways(counts) == {"staged": 3}
    if not MPI.BFLOAT16_T:
        with pytest.raises(TypeError, match="only with MPI"):
            world.Allreduce(MPI.IN_PLACE, total, MPI.BXOR)
    world.Free()


def test_scratch_is_bounded(comm, long):
    if not long:
        pytest.skip("needs --long")
    array, counts = place("async", np.full(5 * limits.scratch // 16, comm.rank + 1)), Counts()
    with forcing("staged"):
        comm.Allreduce(MPI.IN_PLACE, array)
    array[array.size // 2 :] = 7 * comm.rank
    comm.Alltoall(MPI.IN_PLACE, array)
    assert_holds(array, np.repeat([0, 7] if comm.rank else [3, 3], array.size // 2))
    assert ways(counts) == {"shares": 1, "exchange": 1}
    assert counts["pools", "scratch", "reserved"] <= limits.scratch


@pytest.mark.parametrize("form", ["Iallreduce", "Allreduce_init", "mixed"])
def test_returns_at_once_and_sees_work_queued_before_it(route, form):
    comm, is_host = route.comm, form == "mixed" and route.comm.rank == 0
    if comm.size != 2:
        pytest.skip("needs two ranks")
    warm_up(comm)
    source, produced, target = blank(N, dtype=np.int64), device(np.arange(N)), blank(N, dtype=np.int64)
    if is_host:
        source, target = np.arange(N), fetch(target)
    request, counts = comm.Allreduce_init(source, target) if form == "Allreduce_init" else None, Counts()

    def start():
        return comm.Iallreduce(source, target) if request is None else request.Start() or request

    for _ in range(2):  # the first calls may wait for the device
        start().Wait()
    with Gate(side_stream()) as gate, gate.stream:
        if not is_host:
            source[...] = produced
        started = start()
        assert is_host or not started.Test()
        if form != "mixed":
            comm.Barrier()
    if request is None:  # only the progress thread can finish it
        until(lambda: plain_mpi.Request.Get_status(started))
    started.Wait()
    started.free()
    assert_holds(target, 2 * np.arange(N))
    assert ways(counts) == ({} if is_host else {"staged" if form == "mixed" else route.reducing: 3})


def test_outstanding_calls_keep_their_order_among_all_others(route):
    """Some are declined after later ones have been made, and their lists and datatypes are gone by then."""
    comm, size, rank, counts = route.comm, route.comm.size, route.comm.rank, Counts()
    plain, checks, requests = plain_mpi.Intracomm(comm), [], []
    time.sleep(0.05 * (rank == 0))
    for number in range(6):
        kind = "host" if number % 2 and rank == 0 else "device"
        total, gathered = place(kind, np.arange(N) + number), blank(2 * size, kind, np.int64)
        pair, pairs = MPI.INT64_T.Create_contiguous(2).Commit(), [1] * size
        on_host = np.array([number])
        requests += [
            comm.Iallreduce(MPI.IN_PLACE, total),
            comm.Iallgatherv(place(kind, np.full(2, rank + number)), [gathered, pairs, pair]),
            (plain if rank % 2 else comm).Iallreduce(MPI.IN_PLACE, on_host),
            (plain if number % 2 else comm).Ibarrier(),
        ]
        pair.Free()
        pairs.clear()
        checks += [(total, size * (np.arange(N) + number)), (gathered, np.repeat(np.arange(size) + number, 2))]
        checks += [(on_host, np.array([size * number]))]
    assert plain.allreduce(1) == size
    for request in requests[:: -1 if rank % 2 else 1]:
        request.Wait()
    for array, expected in checks:
        assert_holds(array, expected)
    assert ways(counts) == Counter([route.reducing, route.way_of("Iallgatherv")] * 3 + ["staged"] * 6 * (rank > 0))


def test_calls_on_two_communicators_start_in_any_order_and_outlive_them(route):
    comms, counts = [route.comm.Dup(), route.comm.Dup()], Counts()
    arrays = [device(np.full(N, start)) for start in (1, 5)]
    order = (0, 1) if route.comm.rank % 2 else (1, 0)
    requests = [comms[index].Iallreduce(MPI.IN_PLACE, arrays[index]) for index in order]
    for comm in comms:
        comm.Free()
    MPI.Request.Waitall(requests)
    for array, start in zip(arrays, (1, 5), strict=True):
        assert_holds(array, np.full(N, start * route.comm.size))
    assert ways(counts) == {route.reducing: 2}


@pytest.mark.parametrize("how", ["on the GPU", "mixed", "mixed, before MPI 4"])
def test_persistent_requests_start_in_any_order(route, monkeypatch, how):
    comm, counts, is_host = route.comm, Counts(), how != "on the GPU" and route.comm.rank == 0
    if how.endswith("MPI 4"):
        monkeypatch.setattr(persistent.library_forms, "exist", False)
    arrays = [place("host" if is_host else "device", np.full(2 * N, start)) for start in (1, 5)]
    requests = [comm.Allreduce_init(MPI.IN_PLACE, each[::2]) for each in arrays]
    for _ in range(2):
        MPI.Prequest.Startall(requests[:: -1 if comm.rank % 2 else 1])
        MPI.Request.Waitall(requests)
    for request, array, start in zip(requests, arrays, (1, 5), strict=True):
        assert_holds(array, np.tile([start * comm.size**2, start], N))
        request.Free()
    assert ways(counts) == ({} if is_host else {route.reducing if how == "on the GPU" else "staged": 4})
    assert [counts["pools", name, "in_use"] for name in ("pinned", "shared", "outbox", "scratch")] == [0] * 4
