"""Code of the program's that runs within a round of progress, as a finaliser does, never starts another."""

import pytest

from gpumpi import MPI
from gpumpi._core.progress import Source, progress
from tests.mpi.support import LARGE, assert_holds, blank, device, pattern, until, warm_up


class Intruder(Source):
    """Calls a function in the middle of a round, and notes whether a round begins within that."""

    function = None
    entered = nested = False

    def poll(self):
        self.nested |= self.entered
        function, self.function = self.function, None
        if function is not None:
            self.entered = True
            function()
            self.entered = False
        return False

    def run(self, function):
        with progress:
            self.function = function
            progress.poll()
        assert self.function is None and not self.nested


@pytest.fixture
def intruder():
    source = Intruder()
    with progress:
        progress.register(source, 0)
    yield source
    with progress:
        progress.sources.remove(source)


@pytest.mark.parametrize("count", [127, 128, 300])
def test_posting_and_testing(comm, intruder, count):
    warm_up(comm)
    peer, requests = 1 - comm.rank, []
    source, target = device(pattern((count, 5000), comm.rank)), blank((count, 5000))

    def post():
        requests.extend(comm.Irecv(target[row], peer) for row in range(count))
        requests.extend(comm.Isend(source[row], peer) for row in range(count))
        assert not requests[0].Test()

    intruder.run(post)
    MPI.Request.Waitall(requests)
    assert_holds(target, pattern(target.shape, peer))


def test_starting_a_collective(comm, intruder):
    array, requests = device(pattern(LARGE, comm.rank)), []
    comm.Bcast(blank(8))
    intruder.run(lambda: requests.append(comm.Ibcast(array)))
    until(requests[0].Test)
    assert_holds(array, pattern(LARGE, 0))


def test_waiting_is_refused_and_loses_nothing(comm, intruder):
    target = blank(LARGE)
    request = comm.Irecv(target, 1 - comm.rank)

    def wait():
        with pytest.raises(RuntimeError, match="a finaliser or a callback"):
            request.Wait()

    intruder.run(wait)
    comm.Barrier()
    comm.Send(device(pattern(LARGE)), 1 - comm.rank)
    request.Wait()
    assert_holds(target, pattern(LARGE))
