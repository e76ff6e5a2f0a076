"""Fixtures for tests that run on every rank. gpumpi is imported late, so that collecting starts no MPI."""

import gc
import os

import pytest

PROTOCOLS = ["eager", "staged", "shared", "p2p", "aware"]


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    from tests.mpi import support

    support.choose_gpu()


@pytest.fixture(autouse=True)
def _in_step():
    """Neither a rank nor a transfer may run on into the next test, where it would fail or be counted.

    A freed send, or that of an object's arrays, finishes after the last call that the test makes for it.
    """
    from mpi4py import MPI

    from gpumpi._core.job import job
    from tests.mpi.support import until

    yield
    until(lambda: not job.outstanding)
    MPI.COMM_WORLD.Barrier()


@pytest.fixture
def no_collections():
    """The collector would free earlier tests' arrays at any moment, and so wait for a kernel that waits for a peer."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def world():
    """A fresh communicator of all ranks."""
    from gpumpi import MPI

    duplicate = MPI.COMM_WORLD.Dup()
    yield duplicate
    duplicate.Free()


@pytest.fixture
def comm():
    """A fresh communicator of two ranks. A larger job runs in pairs."""
    from gpumpi import MPI

    if MPI.COMM_WORLD.size % 2:
        pytest.skip("needs an even number of ranks")
    pair = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // 2)
    yield pair
    pair.Free()


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    """Forces each protocol in turn, with small chunks, and gives its name."""
    from gpumpi._runtime import forcing
    from tests.mpi import support

    if not support.usable(request.param):
        pytest.skip(f"{request.param} is not allowed, or the library is not CUDA-aware")
    with forcing(request.param, chunk_size=support.CHUNK):
        yield request.param


@pytest.fixture
def nccl(world, monkeypatch, no_collections):
    """Forces NCCL, which has then started on all ranks."""
    import gpumpi
    from gpumpi._collectives.limits import limits
    from gpumpi._collectives.ordering import sequences
    from tests.mpi import support

    if not sequences.active or world.size == 1:
        pytest.skip("needs several ranks that vote")
    for name, value in {"nccl_between_nodes": 0, "nccl_within_node": 0, "nccl_is_forced": True}.items():
        monkeypatch.setattr(limits, name, value)
    counts = support.Counts()
    world.Bcast(support.blank(16))
    if not counts["collectives", "nccl"]:
        assert not support.EMULATED or "EMULATOR_FAIL" in os.environ, gpumpi.stats()["fallbacks"]
        pytest.skip(f"NCCL has not started: {gpumpi.stats()['fallbacks']}")


@pytest.fixture
def p2p():
    """Forces `p2p`, with its own chunk size."""
    from gpumpi._runtime import forcing
    from tests.mpi import support

    if not support.usable("p2p"):
        pytest.skip("p2p is not allowed")
    with forcing("p2p"):
        yield
