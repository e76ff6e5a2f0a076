import pytest


@pytest.fixture(scope="module")
def _module_queue():
    """Making one takes long on a real GPU, so a module's tests share it."""
    import gpumpi
    from gpumpi import MPI

    queue = gpumpi.on_stream(MPI.COMM_WORLD)
    yield queue
    queue.Free()


@pytest.fixture
def queue(_module_queue, world):
    """A queue of all ranks. The test runs with a current stream that can be captured."""
    from tests.mpi import support

    with support.side_stream("queue"):
        yield _module_queue
        _module_queue.synchronize()
