"""What findings and figures depend on: the libraries, the settings and the hardware."""

import os
import platform
import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gpumpi
from gpumpi import MPI
from gpumpi.tools.harness.internals import cuda, cuda_support, job
from gpumpi.tools.harness.memory import Memory

RECORDED_VARIABLES = ("GPUMPI_", "UCX_", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_")
RECORDED_PROPERTIES = ("pciDomainID", "pciBusID", "pciDeviceID", "totalGlobalMem", "major", "minor")
THREAD_LEVELS = {getattr(MPI, f"THREAD_{name}"): name for name in ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")}


def date_and_settings() -> dict[str, Any]:
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(RECORDED_VARIABLES)},
    }


def versions() -> dict[str, str]:
    packages = {package: version(package) for package in ("mpi4py", "numpy", "cuda-bindings")}
    return {"gpumpi": gpumpi.__version__, "Python": platform.python_version(), **packages}


def library() -> dict[str, str]:
    support = cuda_support()
    return {
        "library": " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split()),
        "ranks": str(MPI.COMM_WORLD.size),
        "thread level": f"MPI_THREAD_{THREAD_LEVELS[MPI.Query_thread()]}",
        "CUDA-aware": f"{'yes' if support.aware else 'no'}: {support.reason}" + ", with GDRCopy" * job.gdrcopy,
    }


def devices() -> dict[str, str]:
    if reason := cuda.missing_driver():
        return {"driver": reason}
    major, minor = divmod(cuda.call("cuDriverGetVersion"), 1000)
    gpus = {
        f"GPU {ordinal}": f"{gpu.name}, sm_{gpu.architecture}, {'under' if gpu.under_mps else 'no'} MPS"
        for ordinal, gpu in enumerate(map(cuda.describe, range(cuda.device_count())))
    }
    return {"driver": f"for CUDA {major}.{minor // 10}" + ("" if gpus else "; it sees no GPU"), **gpus}


def hardware(memory: Memory) -> dict[str, Any]:
    gpu, model = None, re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    if cupy := memory.cupy:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        gpu = {name: value for name, value in properties.items() if name in RECORDED_PROPERTIES}
        gpu.update(name=properties["name"].decode(), cuda_driver=cuda.call("cuDriverGetVersion"), cupy=cupy.__version__)
    cpu, cores = model[1] if model else platform.machine(), len(os.sched_getaffinity(0))
    return {"host": MPI.Get_processor_name(), "cpu": cpu, "cores": cores, "memory": memory.name, "gpu": gpu}
