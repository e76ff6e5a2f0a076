"""Ranks that stay away from a vote: late ones, and those whose calls gpumpi cannot count, such as calls from C."""

import functools
import inspect
import random
import time

import mpi4py.MPI
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.limits import limits
from tests.mpi.collectives.ways import reasons, ways
from tests.mpi.support import Counts, assert_holds, blank, device, place

pytestmark = [
    pytest.mark.usefixtures("own_collectives"),
    pytest.mark.parametrize("route", ["mapped"], indirect=True),
]
N, PATIENCE = 300, 0.4
ABSENT = "a rank was absent for long"


@pytest.fixture
def comm(route, monkeypatch, long):
    if route.comm.size > (4 if long else 2):
        pytest.skip("more ranks than cores are late by themselves")
    route.comm.Allreduce(MPI.IN_PLACE, device(np.ones(N)))
    monkeypatch.setattr(limits, "patience", int(PATIENCE * 1e9))
    return route.comm


def uncounted(name):
    """As a call from C."""
    return inspect.unwrap(getattr(mpi4py.MPI.Intracomm, name))


def be_late(comm):
    comm.Barrier()
    time.sleep(1.5 * PATIENCE * (comm.rank == 1))


def is_back_on_gpu(comm):
    array, counts = device(np.ones(N)), Counts()
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.full(N, float(comm.size)))
    return "staged" not in ways(counts)


@pytest.mark.parametrize("keywords", [{}, {"stream": 1}], ids=["bare", "mirrored"])
def test_sum_with_a_rank_that_was_merely_late_is_made_again_in_rank_order(comm, route, keywords):
    inputs, counts = np.random.default_rng(0).normal(size=(comm.size, N)), Counts()
    array = device(inputs[comm.rank])
    be_late(comm)
    comm.Allreduce(MPI.IN_PLACE, array, **keywords)
    assert_holds(array, functools.reduce(np.add, inputs))
    assert (ways(counts), reasons(counts)) == ({"staged": 1, route.reducing: 1}, [ABSENT])
    assert is_back_on_gpu(comm)


def test_late_rank_with_a_host_array(comm):
    array, counts = place("host" if comm.rank == 1 else "device", np.ones(N)), Counts()
    be_late(comm)
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.full(N, float(comm.size)))
    assert reasons(counts) == [ABSENT] * (comm.rank != 1) and is_back_on_gpu(comm)


def test_root_that_runs_ahead_of_a_late_rank(comm):
    arrays, counts = [device(np.full(2, number + comm.rank)) for number in range(3)], Counts()
    be_late(comm)
    for number, array in enumerate(arrays):
        comm.Bcast(array)
        assert_holds(array, np.full(2, number))
    comm.Barrier()
    assert counts["collectives", "staged"] and is_back_on_gpu(comm)


def test_rank_is_never_given_up_on_without_patience(comm, monkeypatch):
    monkeypatch.setattr(limits, "patience", 0)
    be_late(comm)
    assert is_back_on_gpu(comm)


@pytest.mark.parametrize(
    "calls, kinds", [((0, 1, 2, 3), "dddd"), ((1,), "dddd"), ((0,), "hddd"), ((0,), "dhdd")], ids=str
)
def test_rank_that_calls_from_c(comm, calls, kinds):
    """The calls look alike, so only their results show whether the right ones were paired."""
    counts = Counts()
    for number, kind in enumerate(kinds):
        from_c = comm.rank == 1 and number in calls
        array = place("host" if from_c or kind == "h" else "device", np.full(N, number + comm.rank))
        (uncounted("Allreduce") if from_c else type(comm).Allreduce)(comm, MPI.IN_PLACE, array)
        assert_holds(array, np.full(N, comm.size * number + sum(range(comm.size))))
    assert counts["collectives", "staged"] or comm.rank == 1
    assert comm.allreduce("from C" in str(gpumpi.stats()["fallbacks"]), MPI.LOR)
    assert not is_back_on_gpu(comm)


def test_communicator_that_one_rank_makes_from_c(comm):
    child = MPI.Intracomm(uncounted("Dup")(comm)) if comm.rank == 1 else comm.Dup()
    target = blank(comm.size, dtype=int)
    for _ in range(2):
        child.Allgather(device(np.array([comm.rank])), target)
        assert_holds(target, np.arange(comm.size))
    assert not is_back_on_gpu(child) and is_back_on_gpu(comm)
    child.Free()


def test_ranks_that_come_just_as_they_are_given_up_on(comm, monkeypatch, long):
    """Whichever way each call takes, and even if the votes stop, all ranks must take the same one."""
    shared, own, counts = random.Random(0), random.Random(comm.rank), Counts()
    for _ in range(100 if long else 12):
        child = comm.Dup()
        monkeypatch.setattr(limits, "patience", shared.choice([1000, 300_000, 2_000_000]))
        for number in range(10):
            name, total = shared.choice(["Allreduce", "Bcast", "Scan"]), sum(range(comm.size))
            array = place("host" if own.random() < 0.1 else "device", np.full(4, number + comm.rank))
            time.sleep(own.random() * limits.patience * 2e-9)
            getattr(child, name)(*[MPI.IN_PLACE] * (name != "Bcast"), array)
            prefix = (comm.rank + 1) * number + sum(range(comm.rank + 1))
            assert_holds(array, np.full(4, {"Allreduce": comm.size * number + total, "Scan": prefix}.get(name, number)))
        child.Free()
    assert comm.allreduce(ABSENT in reasons(counts)) and comm.allreduce(counts["collectives", "mapped"])
