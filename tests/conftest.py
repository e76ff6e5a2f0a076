"""Two kinds of run share this file: plain `pytest`, and the ranks of `mpiexec ... pytest --with-mpi tests/mpi`."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from tests import launching

pytest.register_assert_rewrite("tests.mpi.support")
MPI_TESTS = launching.ROOT / "tests" / "mpi"


class InstalledPackageFinder:
    """pytest puts the checkout first on the path, where an unbuilt gpumpi would hide the installed one."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "gpumpi":
            return None
        elsewhere = [entry for entry in sys.path if Path(entry).resolve() != launching.ROOT]
        return importlib.machinery.PathFinder.find_spec(name, elsewhere)


if not launching.BUILT_IN_PLACE:
    sys.meta_path.insert(0, InstalledPackageFinder)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="test on the real GPU, not on the emulated one")
    parser.addoption("--long", action="store_true", help="run many more random programs, failures and messages")
    parser.addoption("--every", type=int, default=1, metavar="N", help="on the ranks, run only every Nth test")
    parser.addoption("--first", type=int, default=0, metavar="K", help="and begin with the Kth")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "emulated: needs the emulated device")
    config.addinivalue_line("markers", "many_ranks: uses every rank of the job; set on the users of `world`")
    config.addinivalue_line("markers", "every_protocol: runs once for each protocol; set on the users of `protocol`")
    if config.getoption("--with-mpi"):
        if config.getoption("--gpu") == bool(importlib.util.find_spec("emulated_driver")):
            raise pytest.UsageError("give either --gpu, or `python -m tests.emulator` in front of mpiexec")
        from tests.ranks import Rank

        config.pluginmanager.register(Rank())


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_") and collection_path.suffix == ".py":
        return collection_path.is_relative_to(MPI_TESTS) != config.getoption("--with-mpi") or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    absent, reason = ("emulated", "needs the emulator") if config.getoption("--gpu") else ("gpu", "needs --gpu")
    for item in items:
        if item.get_closest_marker(absent):
            item.add_marker(pytest.mark.skip(reason=reason))
        for fixture, marker in [("world", "many_ranks"), ("protocol", "every_protocol")]:
            if fixture in item.fixturenames:
                item.add_marker(marker)


def pytest_collection_finish(session):
    session.items[:] = session.items[session.config.getoption("--first") :: session.config.getoption("--every")]


@pytest.fixture(scope="session")
def _compiled_kernels(request, tmp_path_factory):
    """Or else every rank of the first job would compile them, within that job's time limit."""
    program = "import gpumpi; gpumpi.on_stream(gpumpi.MPI.COMM_SELF).Free()"
    launcher = launching.Launcher(request.config.getoption("--gpu"), tmp_path_factory.mktemp("kernels"))
    launcher.python("-c", program, ranks=None, timeout=300)


@pytest.fixture(scope="session")
def side_by_side(request, tmp_path_factory):
    """For a job whose ranks must not take turns. The emulator is told so by a variable, but a real GPU needs MPS."""
    if request.config.getoption("--gpu"):
        launcher = launching.Launcher(True, tmp_path_factory.mktemp("mps"))
        if ", no MPS" in launcher.python("-m", "gpumpi.tools.info", ranks=None, timeout=300).stdout:
            pytest.skip("needs MPS")


@pytest.fixture
def launch(request, tmp_path, _compiled_kernels):
    return launching.Launcher(request.config.getoption("--gpu"), tmp_path)


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def with_support(launch):
    """Variables that let a job's program `import support`, the helpers of tests/mpi."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [launch.environment({}).get("PYTHONPATH"), str(MPI_TESTS)]))}
