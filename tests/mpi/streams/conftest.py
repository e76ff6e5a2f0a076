import pytest


@pytest.fixture(autouse=True)
def _kernels_wait(no_collections):
    pass


@pytest.fixture(scope="module")
def _module_queue():
    """Making one takes long on a real GPU, so a module's tests share it."""
    import gpumpi
    from gpumpi import MPI

    ring = MPI.COMM_WORLD.Create_cart([MPI.COMM_WORLD.size], [True])
    queue = gpumpi.on_stream(ring)
    ring.Free()
    yield queue
    queue.Free()


@pytest.fixture
def circle(world):
    """A communicator with the queue's topology."""
    circle = world.Create_cart([world.size], [True])
    yield circle
    circle.Free()


@pytest.fixture
def queue(_module_queue, world):
    """A queue of all ranks, on a ring. The test runs with a current stream that can be captured."""
    from tests.mpi import support

    with support.side_stream("queue"):
        yield _module_queue
        _module_queue.synchronize()
