"""Collectives on virtual memory, which the ranks map granule by granule."""

import os

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._collectives.ordering import sequences
from gpumpi._device.gpu import gpus
from gpumpi._memory.exports import exports
from gpumpi._memory.granules import Loan, granules_under, may_lend
from gpumpi._memory.regions import Region
from gpumpi._memory.remote import mappings
from tests.mpi.collectives.reference import Reference
from tests.mpi.collectives.test_collectives import CALLS, IN_PLACE
from tests.mpi.collectives.ways import ways
from tests.mpi.support import EMULATED, GRANULE, Counts, Segment, assert_holds, place, until

pytestmark = [pytest.mark.usefixtures("own_collectives"), pytest.mark.parametrize("route", ["mapped"], indirect=True)]
MOST_GRANULES = 128


@pytest.fixture
def team(without_outboxes):
    return without_outboxes


@pytest.fixture
def segments(team):
    made = []
    yield lambda *arguments: made.append(Segment(*arguments)) or made[-1]
    team.Barrier()
    for segment in made:
        segment.free()


def summed(comm, array):
    """Sums new numbers in place. Returns the way, and the number of tries."""
    values, node = np.arange(array.size), sequences.get(comm).node
    array.set(values + comm.rank)
    counts, runs = Counts(), node.run
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, comm.size * values + sum(range(comm.size)))
    return *ways(counts), node.run - runs


def straddling(segment, boundary=1):
    return segment.array(boundary * GRANULE - 4096, np.zeros(1024, int))


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("kinds", [["virtual"], ["virtual", "device"]], ids="-".join)
@pytest.mark.parametrize("calls, name", [(calls, name) for calls in (CALLS, IN_PLACE) for name in calls])
def test_every_collective(team, calls, name, kinds):
    reference, kind = Reference(team, calls, name), kinds[team.rank % len(kinds)]
    arrays = [place(kind, each) for each in reference.values]
    for form in (name, *reference.forms):
        arrays[1].set(reference.values[1])
        taken = reference.check(form, arrays)
    assert taken == {"mapped": 1} or calls is IN_PLACE, taken


def test_granules_are_lent_once_from_their_second_use(team, segments):
    array = straddling(segments(2))
    assert summed(team, array) == ("chunked", 2)
    before = open_descriptors()
    assert [summed(team, array) for _ in range(3)] == [("mapped", 2), ("mapped", 1), ("mapped", 1)]
    assert open_descriptors() <= before + 2 * (team.size - 1) * EMULATED  # whose mappings have one each


def test_arrays_that_share_a_granule_stay_mapped(team, segments):
    arrays = [straddling(segment, boundary) for segment in [segments(3)] for boundary in (1, 2)]
    assert [summed(team, array) for _ in range(3) for array in arrays][4:] == [("mapped", 1)] * 2
    until(lambda: not mappings.has_dead)
    assert [summed(team, array) for array in arrays] == [("mapped", 1)] * 2


@pytest.mark.parametrize("index", range(3))
def test_a_granule_that_is_replaced_is_mapped_anew(team, segments, index):
    segment = segments(3)
    array = segment.array(GRANULE - 8, np.zeros(GRANULE // 8 + 2, int))
    assert [summed(team, array) for _ in range(3)][-1] == ("mapped", 1)
    if team.rank == team.size - 1:
        segment.unmap(index)
        segment.map(index)
    assert ("mapped", 2) in [summed(team, array) for _ in range(2)]


def test_freed_granules_are_unmapped(team):
    segment = Segment(2)
    array, known = straddling(segment), set(mappings.by_index)
    assert [summed(team, array) for _ in range(2)][-1] == ("mapped", 2)
    new = {index for index, each in list(mappings.by_index.items()) if hasattr(each.region, "mapped")} - known
    assert team.allreduce(len(new))
    segment.free()
    until(lambda: not new & set(mappings.by_index))
    until(lambda: segment.start not in [span.address for span in list(exports.spans.values())])


@pytest.mark.parametrize("index", range(2))
def test_granules_that_cannot_be_exported_go_in_chunks(team, segments, index):
    segment = segments(2)
    if team.rank == team.size - 1:
        segment.unmap(index)
        segment.map(index, exportable=False)
    array, before = straddling(segment), open_descriptors()
    found = [summed(team, array) for _ in range(3)]
    assert {way for way, _ in found} == {"chunked"}
    assert open_descriptors() <= before + 4  # for the chunks' own memory


@pytest.mark.emulated
def test_a_rank_that_cannot_import_is_asked_ever_less_often(team, segments):
    """A call in one chunk takes two runs, and two more if it tries to map."""
    import emulated_driver

    array, hidden = straddling(segments(2)), [("chunked", 2)]
    with emulated_driver.failing("cuMemSetAccess" if team.rank == 0 else "none"):
        assert [summed(team, array) for _ in range(10)] == [*hidden, ("chunked", 4), *hidden * 7, ("chunked", 4)]
    assert [summed(team, array) for _ in range(16)] == [*hidden * 15, ("mapped", 2)]
    assert team.rank or any("cuMemSetAccess" in reason for reason in gpumpi.stats()["fallbacks"])


@pytest.mark.emulated
def test_a_failure_to_lend_passes(team, segments):
    import emulated_driver

    segment = segments(2)
    array = straddling(segment)
    summed(team, array)
    with emulated_driver.failing("cuMemExportToShareableHandle", nth=3):
        assert summed(team, array) == ("chunked", 3)
    until(lambda: segment.start not in [span.address for span in list(exports.spans.values())])
    assert summed(team, array) == ("mapped", 2)


def test_a_view_within_a_span_needs_no_other(team, segments):
    segment, known = segments(3), set(exports.exported)
    arrays = [segment.array(GRANULE - 8, np.zeros(GRANULE // 8 + 2, int)), straddling(segment), straddling(segment, 2)]
    assert [summed(team, arrays[0]) for _ in range(2)][-1] == ("mapped", 2)
    assert [summed(team, array) for _ in range(2) for array in arrays[1:]][2:] == [("mapped", 1)] * 2
    assert len(set(exports.exported) - known) == 1


def exchange_ends(comm, segment, granules):
    """Both sides of an `Alltoallv` span so many granules, and have a number for each rank. Returns it and a check."""
    size = (granules - 1) * GRANULE // 8 + comm.size
    layout = [1] * comm.size, [*range(comm.size - 1), size - 1]
    source, target = (cupy.ndarray(size, int, segment.pointer(offset, 8 * size)) for offset in (0, 8 * comm.size))
    request = comm.Alltoallv_init([source, layout], [target, layout])
    source[-1:].set(np.array([comm.rank + 1]))
    return request, lambda: comm.rank < comm.size - 1 or assert_holds(target[-1:], np.array([comm.size]))


@pytest.mark.parametrize("granules, way", [(MOST_GRANULES, "mapped"), (MOST_GRANULES + 1, "exchange")])
def test_most_granules_of_an_array(team, segments, granules, way):
    request, check = exchange_ends(team, segments(granules), granules)
    for _ in range(2):
        counts = Counts()
        request.Start()
        request.Wait()
    request.Free()
    check()
    assert ways(counts) == {way: 1}


@pytest.fixture
def loan(segments):
    segment, region = segments(1), Region()
    region.gpu = gpus.latest
    loan = Loan(region, granules_under(region.gpu, segment.start, segment.start + 1))
    yield loan
    loan.close()


def test_no_more_are_lent_at_once_than_for_one_call(loan):
    assert may_lend(2 * MOST_GRANULES - 1) and not may_lend(2 * MOST_GRANULES)
    loan.close()
    assert may_lend(2 * MOST_GRANULES)


@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_no_loan(loan):
    paths = [f"/proc/self/fd/{each}" for each in (loan.listing, *loan.descriptors)]
    if not (child := os.fork()):
        os._exit(sum(map(os.path.lexists, paths)))
    assert os.waitpid(child, 0)[1] == 0 and all(map(os.path.lexists, paths))
