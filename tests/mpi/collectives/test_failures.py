"""CUDA fails on one rank before a staged call. Those that depend on it raise, and nobody is stranded."""

import contextlib

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.failures import failures
from gpumpi._collectives.limits import limits
from gpumpi._core import background
from tests.mpi.collectives.ways import on_nodes, ways
from tests.mpi.support import Counts, assert_holds, blank, device, place, until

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
    """A long one is posted by a round. A host rank can raise since it starts after the notice."""
    array = place("device" if comm.rank == VICTIM else others, np.ones(length))
    if comm.rank != VICTIM and others == "host":
        until(lambda: failures.heard)
    with failing(comm, fault, range(comm.size)):
        comm.Iallreduce(MPI.IN_PLACE, array).Wait()


@pytest.mark.emulated
def test_request_of_the_librarys_own_gets_no_blanks(comm):
    """It could not raise, so it waits until the rank that has failed repeats its call."""
    import emulated_driver

    array, root = place("device" if comm.rank == VICTIM else "host", np.full(N, comm.rank)), VICTIM
    request = None if comm.rank == VICTIM else comm.Ibcast(array, root)
    MPI.COMM_WORLD.Barrier()
    if comm.rank == VICTIM:
        with pytest.raises(gpumpi.DeviceError), emulated_driver.failing("cuPointerGetAttributes"):
            comm.Ibcast(array, root)
        request = comm.Ibcast(array, root)
    request.Wait()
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
