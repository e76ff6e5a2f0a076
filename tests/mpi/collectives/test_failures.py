"""CUDA fails on one rank before a staged call. Those that depend on it raise, and nobody is stranded."""

import contextlib
import functools

import mpi4py.MPI
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._collectives import persistent
from gpumpi._collectives.limits import limits
from gpumpi._core import background
from gpumpi._core.receipts import spoiled_calls
from tests.mpi.collectives.ways import on_nodes, ways
from tests.mpi.support import HAS_PERSISTENT_COLLECTIVES, Counts, DLPackOnly, assert_holds, blank, device, place, until

pytestmark = pytest.mark.usefixtures("own_collectives")
N, VICTIM = 40, 1
FAULTS = pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=pytest.mark.emulated) for name in ("cuPointerGetAttributes", "cuMemcpyAsync")]
)


@pytest.fixture(autouse=True)
def _notices_are_heard_soon(monkeypatch):
    monkeypatch.setattr(background, "CHORES_EVERY", 10_000_000)


@pytest.fixture
def comm(world, monkeypatch):
    """Its small calls are staged without a vote."""
    world.Allreduce(MPI.IN_PLACE, device(np.ones(N)))
    monkeypatch.setattr(limits, "staged", 1 << 20)
    comm = on_nodes(world, monkeypatch)
    yield comm
    array, counts = device(np.ones(N)), Counts()
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.full(N, float(comm.size)))
    assert ways(counts) == {"staged": 1}
    comm.Free()


@contextlib.contextmanager
def failing(comm, fault, dependents, victims=(VICTIM,)):
    import emulated_driver

    with contextlib.ExitStack() as stack:
        if comm.rank in victims:
            stack.enter_context(pytest.raises(gpumpi.DeviceError, match="failed with"))
            stack.enter_context(emulated_driver.failing(fault))
        elif comm.rank in dependents:
            stack.enter_context(pytest.raises(gpumpi.DeviceError, match=f"rank {victims[0]} gave this call no input"))
        yield


@FAULTS
@pytest.mark.parametrize("others", ["device", "host"])
def test_all_raise_in_an_allreduce(comm, fault, others):
    array = place("device" if comm.rank == VICTIM else others, np.ones(N))
    with failing(comm, fault, range(comm.size)):
        comm.Allreduce(MPI.IN_PLACE, array)
    if others == "device":
        assert_holds(array, np.ones(N))


@FAULTS
def test_all_ranks_fail_at_once(comm, fault):
    array = device(np.ones(N))
    with failing(comm, fault, (), range(comm.size)):
        comm.Allreduce(MPI.IN_PLACE, array)


@FAULTS
def test_only_the_dependents_raise(comm, fault):
    sources = [device(np.full(N, comm.rank)) for _ in range(4)]
    target = blank(N * comm.size, dtype=int)
    with failing(comm, fault, [0]):
        comm.Gather(sources[0], None if comm.rank else target)
    with failing(comm, fault, range(VICTIM, comm.size)):
        comm.Scan(sources[1], target[:N])
    with failing(comm, fault, range(comm.size)):
        comm.Bcast(sources[2], root=VICTIM)
    with failing(comm, "cuPointerGetAttributes", ()):
        comm.Bcast(sources[3], root=0)
    assert_holds(sources[3], np.full(N, VICTIM * (comm.rank == VICTIM)))


@FAULTS
def test_within_a_node_beside_a_host_rank(world, fault):
    world.Allreduce(MPI.IN_PLACE, device(np.ones(N)))
    array = place("device" if world.rank else "host", np.ones(N))
    with failing(world, fault, range(world.size)):
        world.Allreduce(MPI.IN_PLACE, array)
    array, counts = device(np.ones(1 << 16)), Counts()
    world.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.full(1 << 16, float(world.size)))
    assert "staged" not in ways(counts)


def test_array_whose_own_library_fails(comm):
    class Broken:
        def __init__(self, array):
            self.__cuda_array_interface__, self.array = array.__cuda_array_interface__, array

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, **_):
            raise gpumpi.DeviceError("the export failed with an error")

    array = device(np.ones(N))
    with pytest.raises(gpumpi.DeviceError, match="the export" if comm.rank == VICTIM else "gave this call no input"):
        comm.Allreduce(MPI.IN_PLACE, Broken(array) if comm.rank == VICTIM else array)
    assert_holds(array, np.ones(N))


@FAULTS
@pytest.mark.parametrize("length", [N, 40_000])
@pytest.mark.parametrize("others", ["device", "host"])
def test_nonblocking_call(comm, fault, length, others):
    """A long one is posted by a round. A host rank starts after the notice."""
    array = place("device" if comm.rank == VICTIM else others, np.ones(length))
    if comm.rank != VICTIM and others == "host":
        until(lambda: spoiled_calls)
    with failing(comm, fault, range(comm.size)):
        comm.Iallreduce(MPI.IN_PLACE, array).Wait()


def poll(test):
    return lambda request: until(lambda: test(request))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "finish",
    [
        MPI.Request.Wait,
        MPI.Request.wait,
        poll(MPI.Request.Test),
        poll(lambda request: request.test()[0]),
        poll(lambda request: MPI.Request.Testall([request])),
        lambda request: MPI.Request.Waitall([MPI.REQUEST_NULL, request]),
        lambda request: MPI.Request.Waitany([MPI.REQUEST_NULL, request]),
        lambda request: MPI.Request.Waitsome([MPI.REQUEST_NULL, request]),
        lambda request: [until(request.Get_status), request.Wait()],
    ],
)
def test_call_that_a_host_rank_has_begun_already(comm, finish):
    array = place("device" if comm.rank == VICTIM else "host", np.ones(N))
    request = None if comm.rank == VICTIM else comm.Iallreduce(MPI.IN_PLACE, array)
    MPI.COMM_WORLD.Barrier()
    with failing(comm, "cuPointerGetAttributes", range(comm.size)):
        finish(request or comm.Iallreduce(MPI.IN_PLACE, array))
    assert not request
    assert not spoiled_calls


@pytest.mark.emulated
def test_wait_in_plain_mpi4py_says_what_it_has_missed(comm, capfd):
    array = place("device" if comm.rank == VICTIM else "host", np.ones(N))
    request = None if comm.rank == VICTIM else comm.Ibcast(array, VICTIM)
    MPI.COMM_WORLD.Barrier()
    with failing(comm, "cuPointerGetAttributes", ()):
        mpi4py.MPI.Request.Wait(request or comm.Ibcast(array, VICTIM))
    assert ("result is worthless" in capfd.readouterr().err) == (comm.rank != VICTIM)
    assert not spoiled_calls


@pytest.fixture(params=["the library's", "before MPI 4"])
def _persistent_forms(request, monkeypatch):
    if request.param == "before MPI 4":
        monkeypatch.setattr(persistent.library, "has_persistent_forms", False)


@pytest.mark.emulated
@pytest.mark.usefixtures("_persistent_forms")
@pytest.mark.parametrize("way", ["within a node", "between nodes"])
def test_one_start_of_a_staged_request_fails(world, comm, way):
    comm = world if way == "within a node" else comm
    source, target = [place("device" if comm.rank else "host", np.ones(N)) for _ in range(2)]
    request, counts = comm.Allreduce_init(source, target), Counts()
    for fails in (False, True, False):
        with failing(comm, "cuMemcpyAsync", range(comm.size)) if fails else contextlib.nullcontext():
            request.Start()
            request.Wait()
        if not fails:
            assert_holds(target, np.full(N, float(comm.size)))
    request.Free()
    assert ways(counts) == ({"staged": 3} if comm.rank else {})


@pytest.mark.emulated
@pytest.mark.usefixtures("_persistent_forms")
@pytest.mark.parametrize("others", ["device", "host"])
def test_every_start_fails_if_the_making_has(comm, others):
    import emulated_driver

    array = place("device" if comm.rank == VICTIM else others, np.ones(N))
    with emulated_driver.failing("cuPointerGetAttributes") if comm.rank == VICTIM else contextlib.nullcontext():
        request = comm.Allreduce_init(MPI.IN_PLACE, array)
    for _ in range(2):
        request.Start()
        with pytest.raises(gpumpi.DeviceError, match="failed with" if comm.rank == VICTIM else "no input"):
            request.Wait()
    request.Free()


def test_one_start_on_the_gpu_fails(world):
    array = device(np.ones(N))
    exporter, counts = DLPackOnly(array), Counts()
    request = world.Allreduce_init(MPI.IN_PLACE, exporter)

    def fail(**_):
        raise gpumpi.DeviceError("the export failed with an error")

    if world.rank == VICTIM:
        exporter.__dlpack__ = fail
    request.Start()
    with pytest.raises(gpumpi.DeviceError, match="the export" if world.rank == VICTIM else "another rank"):
        request.Wait()
    exporter.__dlpack__ = array.__dlpack__
    array.set(np.ones(N))
    request.Start()
    request.Wait()
    request.Free()
    assert_holds(array, np.full(N, float(world.size)))
    assert "staged" not in ways(counts)


@pytest.mark.emulated
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("kind", ["DLPack", "Segments", "past its array", "BOTTOM"])
def test_any_kind_of_buffer(comm, kind, blocking):
    array = device(np.ones(2 * N))
    start = {"past its array": -8 * N, "BOTTOM": array.data.ptr}.get(kind, 0)
    datatype = MPI.DOUBLE.Create_hindexed([N // 2] * 2, [start, start + 8 * N]).Commit()
    spec = {
        "DLPack": DLPackOnly(array[:N]),
        "Segments": gpumpi.Segments([array[: N // 2], DLPackOnly(array[-N // 2 :])]),
        "past its array": [array[N:], 1, datatype],
        "BOTTOM": [MPI.BOTTOM, 1, datatype],
    }[kind]
    with failing(comm, "cuPointerGetAttributes", range(comm.size)):
        comm.Bcast(spec, VICTIM) if blocking else comm.Ibcast(spec, VICTIM).Wait()
    datatype.Free()
    assert_holds(array, np.ones(2 * N))


@pytest.mark.emulated
@pytest.mark.parametrize("form", ["Ibcast", "Bcast_init"] if HAS_PERSISTENT_COLLECTIVES else ["Ibcast"])
def test_request_of_plain_mpi4py_gets_no_blanks(comm, form):
    """It could not raise, so it waits until the rank that has failed repeats its call."""
    import emulated_driver

    if form == "Bcast_init" and persistent.library.has_faulty_forms:
        pytest.skip("the request is then gpumpi's own")
    array = place("device" if comm.rank == VICTIM else "host", np.full(N, comm.rank))
    make = functools.partial(getattr(comm if comm.rank == VICTIM else mpi4py.MPI.Intracomm(comm), form), array, VICTIM)
    request = make() if form == "Bcast_init" else None

    def start():
        return make() if request is None else request.Start() or request

    started = None if comm.rank == VICTIM else start()
    MPI.COMM_WORLD.Barrier()
    if comm.rank == VICTIM:
        fault = "cuPointerGetAttributes" if request is None else "cuMemcpyAsync"
        with pytest.raises(gpumpi.DeviceError), emulated_driver.failing(fault):
            start()
        started = start()
    started.Wait()
    started.free()
    assert_holds(array, np.full(N, VICTIM))


@FAULTS
@pytest.mark.parametrize("blocking", [True, False])
def test_only_neighbours_raise(comm, fault, blocking):
    line = comm.Create_cart([comm.size], [False])
    call = line.Neighbor_allgather if blocking else lambda *arrays: line.Ineighbor_allgather(*arrays).Wait()
    for _ in range(2):  # the next call is then staged without a vote
        call(np.ones(N), np.ones(2 * N))
    source, target = device(np.ones(N)), blank(2 * N, dtype=float)
    with failing(line, fault, [VICTIM - 1, VICTIM + 1]):
        call(source, target)
    line.Free()
