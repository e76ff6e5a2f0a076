"""The launcher's switches, on stand-ins that read them where the libraries do.

scripts/application_tests.py runs the libraries themselves.
"""

import json
import textwrap

import pytest

STAND_INS = {
    "heat/core/_config.py": """
        import warnings
        from mpi4py import MPI
        TORCH_CUDA_IS_AVAILABLE, GPU_AWARE_MPI = True, False
        warnings.warn("Heat has CUDA GPU-support, but ...")
        """,
    "heat/core/communication.py": "from ._config import GPU_AWARE_MPI",
    "pylops_mpi/utils/deps.py": "import os; is_on = os.getenv('PYLOPS_MPI_CUDA_AWARE') == '1'",
    "serinv/__init__.py": "import os; is_on = os.getenv('MPI_CUDA_AWARE') == '1'",
    "fbpic/boundaries/boundary_communicator.py": """
        gpudirect_enabled = False

        class BoundaryCommunicator:
            def exchange_fields(self, interp, fldtype, method):
                return gpudirect_enabled
        """,
    "pyfr/inifile.py": """
        class Inifile(dict):
            def hasopt(self, *key):
                return key in self

            def get(self, section, option, default):
                return self.setdefault((section, option), default)
        """,
    "pyfr/backends/cuda/types.py": """
        from types import SimpleNamespace
        from mpi4py import MPI

        class CUDAXchgMatrix(SimpleNamespace):
            def sendreq(self, peer):
                return MPI.COMM_WORLD.Send_init(self.address, peer)

            def recvreq(self, peer):
                return MPI.COMM_WORLD.Recv_init(self.address, peer)

        class CUDAGraph(SimpleNamespace):
            def run(self, stream):
                stream.extend(self.mpi_root_reqs)
                for event, request in self.mpi_events:
                    stream.append(event), request.Start()
        """,
    "mpi4jax/_src/xla_bridge.py": """
        from types import SimpleNamespace
        from mpi4py import MPI
        copies = []
        mpi_xla_bridge_cuda = SimpleNamespace(set_copy_to_host=copies.append)
        """,
    "mpi4jax/_src/decorators.py": """
        import os
        from .xla_bridge import mpi_xla_bridge_cuda

        def setup_cuda_mpi():
            mpi_xla_bridge_cuda.set_copy_to_host(os.getenv("MPI4JAX_USE_CUDA_MPI") != "1")
        """,
    "mpi4jax/_src/collective_ops/bcast.py": """
        mpi_bcast_p = {}

        def register_lowering(primitive, rule, platform):
            primitive[platform] = rule

        mpi_bcast_xla_encode_cuda = mpi_bcast_p["cuda"] = lambda value: value
        """,
}
PROGRAM = """
import json, os, types
import mpi4py
mpi4py.rc.initialize = False
from pylops_mpi.utils import deps
from mpi4py import MPI
MPI.Init_thread()

import serinv
from fbpic.boundaries.boundary_communicator import BoundaryCommunicator
from heat.core.communication import GPU_AWARE_MPI
from mpi4jax._src import decorators, xla_bridge
from mpi4jax._src.collective_ops import bcast
from pyfr.inifile import Inifile

def fbpic(use_cuda):
    return BoundaryCommunicator().exchange_fields([types.SimpleNamespace(use_cuda=use_cuda)], "E", "add")

key, config = ("backend-cuda", "mpi-type"), Inifile()
decorators.setup_cuda_mpi()
assert bcast.mpi_bcast_p["cuda"](7) == 7
found = {
    "heat": GPU_AWARE_MPI,
    "pylops": deps.is_on,
    "serinv": serinv.is_on,
    "fbpic": [fbpic(True), fbpic(False), fbpic(True)],
    "pyfr": [config.get(*key, "standard"), config.hasopt(*key), Inifile({key: "standard"}).get(*key, None)],
    "mpi4jax": xla_bridge.copies,
    "variables": [name for name in os.environ if name.endswith(("CUDA_AWARE", "CUDA_MPI", "GPUDIRECT"))],
}
assert MPI.COMM_WORLD.allgather(found) == [found] * 2
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps(found), flush=True)
"""
PYFR = """
import cupy, support
from pyfr.backends.cuda.types import CUDAGraph, CUDAXchgMatrix

class Stream(list):
    def synchronize(self):
        self.append("idle")

class Send(str):
    Start, Startall = lambda self: stream.append(self), lambda self, requests: stream.extend(requests)

def order(mpitype, *sends):
    events = [("event", Send(each)) for each in sends]
    graph = CUDAGraph(backend=types.SimpleNamespace(mpitype=mpitype), mpi_root_reqs=["recv"], mpi_events=events)
    stream.clear(), graph.run(stream), graph.run(stream)
    return stream

stream = Stream()
assert order("cuda-aware", "left", "right") == ["event", "recv", "left", "event", "right"] * 2
assert order("cuda-aware") == ["idle", "recv"] * 2
assert order("standard", "left") == ["recv", "event", "left"] * 2

comm = MPI.COMM_WORLD
support.warm_up(comm)
arrays = support.device(support.pattern(support.LARGE, comm.rank)), support.blank(support.LARGE)
source, target = (CUDAXchgMatrix(address=MPI.buffer.fromaddress(each.data.ptr, each.nbytes)) for each in arrays)
requests = [target.recvreq(1 - comm.rank), source.sendreq(1 - comm.rank)]
cupy.cuda.Device().synchronize()
for _ in range(3):
    MPI.Prequest.Startall(requests), MPI.Request.Waitall(requests)
with support.Gate(cupy.cuda.Stream.null):
    MPI.Prequest.Startall(requests)
    support.until(lambda: MPI.Request.Testall(requests))
support.assert_holds(arrays[1], support.pattern(support.LARGE, 1 - comm.rank))
for request in requests:
    request.fromhandle(request.handle).free()
"""
UNTOUCHED = {"heat": False, "pylops": False, "serinv": False, "fbpic": [False] * 3, "mpi4jax": [True], "variables": []}
UNTOUCHED["pyfr"] = ["standard", True, "standard"]


@pytest.fixture
def under_launcher(launch, with_support):
    def run(more="", changed=None, **env):
        for name, source in (STAND_INS | (changed or {})).items():
            (launch.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (launch.folder / name).write_text(textwrap.dedent(source))
        job = launch.script(PROGRAM + more + "MPI.Finalize()", before=["-m", "gpumpi"], env=with_support | env)
        told = [line for line in job.stderr.splitlines() if line.startswith("gpumpi: ")]
        return json.loads(job.stdout), told, job.stderr

    return run


def test_switches_are_set_and_told_once(under_launcher):
    found, told, stderr = under_launcher(PYFR)
    assert found == {
        **dict.fromkeys(["heat", "pylops", "serinv"], True),
        "fbpic": [True, False, True],
        "pyfr": ["cuda-aware", False, "standard"],
        "mpi4jax": [False, True],
        "variables": [],
    }
    names = ["pylops-mpi", "Serinv", "Heat", "mpi4jax", "bcast", "FBPIC", "PyFR"]
    assert len(told) == len(names) and all(name in line for name, line in zip(names, told, strict=True)), told
    assert "CUDA GPU-support" not in stderr


def test_a_setting_turns_them_off(under_launcher):
    found, told, stderr = under_launcher(GPUMPI_SWITCHES="off")
    assert found == UNTOUCHED and not told and "CUDA GPU-support" in stderr


def test_the_users_choice_wins_and_an_unknown_release_is_left_alone(under_launcher):
    chosen = ["PYLOPS_MPI_CUDA_AWARE", "MPI_CUDA_AWARE", "FBPIC_ENABLE_GPUDIRECT", "MPI4JAX_USE_CUDA_MPI"]
    renamed = {"heat/core/_config.py": "GPU_AWARE_MPI = False"}
    found, told, _ = under_launcher(changed=renamed, **dict.fromkeys(chosen, "0"))
    assert sorted(found["variables"]) == sorted(chosen)
    assert found | {"variables": [], "pyfr": UNTOUCHED["pyfr"]} == UNTOUCHED
    assert len(told) == 2 and "left heat.core._config as it is" in told[0] and "PyFR" in told[1]
