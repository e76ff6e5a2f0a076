"""Large collectives on arrays that cannot be mapped."""

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import settings
from gpumpi._collectives.limits import limits
from gpumpi._collectives.ordering import sequences
from gpumpi._device.gpu import gpus
from gpumpi._memory.pools import DevicePool, pools
from tests.mpi import plain as plain_mpi
from tests.mpi.collectives.reference import Reference
from tests.mpi.collectives.test_collectives import CALLS, IN_PLACE, N
from tests.mpi.collectives.ways import ways
from tests.mpi.support import Counts, assert_holds, device, fetch, pattern, place

pytestmark = [pytest.mark.usefixtures("own_collectives"), pytest.mark.parametrize("route", ["mapped"], indirect=True)]
DIVISIBLE = ["Bcast", "Allgather", "Reduce", "Allreduce", "Reduce_scatter_block", "Scan", "Exscan"]


@pytest.fixture
def team(without_outboxes, monkeypatch):
    """A block of `N` numbers takes several chunks."""
    monkeypatch.setattr(limits, "chunk", max(3 * N, 128 * without_outboxes.size))
    return without_outboxes


@pytest.mark.parametrize("kinds", [["async"], ["async", "device"], ["managed", "async"]], ids="-".join)
@pytest.mark.parametrize("calls, name", [(calls, name) for calls in (CALLS, IN_PLACE) for name in calls])
def test_every_collective(team, calls, name, kinds):
    reference, kind = Reference(team, calls, name), kinds[team.rank % len(kinds)]
    for form in reference.forms:
        taken = reference.check(form, [place(kind, each) for each in reference.values])
        if "device" not in kinds:
            assert (taken == {"chunked": 1}) == (name in DIVISIBLE), taken


def test_views_segments_and_averages(team):
    values = np.arange(4000.0).reshape(100, 40)
    source, target, counts = device(values * (team.rank + 1)), device(values), Counts()
    team.Allreduce(gpumpi.Segments([source[:9, 2:12], source[9:, 2:12]]), target[::-1, 10:20], gpumpi.AVG)
    values[::-1, 10:20] = values[:, 2:12] * (team.size + 1) / 2
    assert_holds(target, values)
    assert ways(counts) == {"chunked": 1}


def test_elements_of_six_bytes_in_eight_are_not_cut(team, monkeypatch):
    monkeypatch.setattr(limits, "chunk", 1001)
    pairs = np.zeros((team.size, 500), np.dtype([("value", "i2"), ("index", "i4")], align=True))
    pairs["value"], pairs["index"] = np.random.default_rng(0).integers(-2, 3, (2, *pairs.shape))
    array, counts = place("async", pairs[team.rank].view(np.uint8)), Counts()
    team.Allreduce(MPI.IN_PLACE, [array, 500, MPI.SHORT_INT], MPI.MINLOC)
    assert fetch(array).view(pairs.dtype).tolist() == [min(column) for column in pairs.T.tolist()]
    assert ways(counts) == {"chunked": 1}


@pytest.mark.parametrize("name", DIVISIBLE)
def test_messages_take_the_rest_once_a_rank_has_no_room(team, monkeypatch, name):
    plain, node, arguments = plain_mpi.like(team), sequences.get(team).node, IN_PLACE.get(name, CALLS[name])
    values = pattern(N * team.size, team.rank, np.int64) >> 8
    expected, arrays = values.copy(), [place("async", values) for _ in range(2)]
    getattr(plain, name)(*arguments(plain, values, expected))

    class Shrinking(DevicePool):
        def acquire(self, nbytes, gpu):
            return real.acquire(nbytes, gpu) if node.run < last else None

    real, last, counts = pools.chunks(gpus.latest), node.run + 2, Counts()
    monkeypatch.setitem(pools.chunk_pools, gpus.latest, Shrinking("chunks", 0, 0, 0))
    getattr(team, name)(*arguments(team, *arrays))
    valid = np.s_[:N] if "scatter" in name else np.s_[:]
    assert_holds(fetch(arrays[1])[valid], expected[valid])
    assert node.run == last + 1 and ways(counts) == {{"Bcast": "p2p", "Allgather": "exchange"}.get(name, "shares"): 1}


def test_calls_beyond_the_pool(route):
    """Each persistent request has a sequence of its own, and the pool has room for one call."""
    comm = route.comm
    if comm.size != 2 or settings.chunk_size:
        pytest.skip("two ranks are enough for so much data")
    arrays, counts = [place("async", np.full(600_000, comm.rank + each)) for each in range(3)], Counts()
    requests = [comm.Allreduce_init(MPI.IN_PLACE, array) for array in arrays]
    MPI.Prequest.Startall(requests[:: -1 if comm.rank else 1])
    MPI.Request.Waitall(requests)
    for each, array in enumerate(arrays):
        assert_holds(array, np.full(array.size, 2 * each + 1))
        requests[each].Free()
    assert counts["collectives", "chunked"] + counts["collectives", "shares"] == 3
    assert gpumpi.stats()["pools"]["chunks"]["reserved"] <= 32 << 20
