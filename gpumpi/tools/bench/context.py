"""What a run's figures depend on: the hardware, the libraries, the settings, and the protocols that were used."""

import os
import platform
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np
from cuda.bindings import driver
from mpi4py import MPI

import gpumpi
from gpumpi._library.awareness import cuda_support
from gpumpi.tools.bench.job import Job
from gpumpi.tools.bench.memory import Memory

RECORDED_VARIABLES = ("GPUMPI_", "UCX_", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_")
RECORDED_PROPERTIES = ("pciDomainID", "pciBusID", "pciDeviceID", "totalGlobalMem", "major", "minor")
RECORDED_OPTIONS = ("memory", "iterations", "warmup", "window", "pieces", "offset", "validate", "protocol")


def describe(job: Job, command: Sequence[str]) -> dict[str, Any]:
    """Collective."""
    support = cuda_support()
    return {
        "benchmark": job.options.benchmark.name,
        "command": shlex.join(command),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "options": {name: value for name, value in vars(job.options).items() if name in RECORDED_OPTIONS},
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(RECORDED_VARIABLES)},
        "library": {
            "version": " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split()),
            "cuda_aware": support.aware,
            "reason": support.reason,
        },
        "versions": {"python": platform.python_version()}
        | {package.__name__: package.__version__ for package in (gpumpi, mpi4py, np)},
        "hardware": job.world.allgather(describe_hardware(job.memory)),
    }


def describe_hardware(memory: Memory) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    hardware = {
        "host": MPI.Get_processor_name(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": memory.name,
        "gpu": None,
    }
    if cupy := memory.cupy:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        hardware["gpu"] = {name: value for name, value in properties.items() if name in RECORDED_PROPERTIES} | {
            "name": properties["name"].decode(),
            "cuda_driver": driver.cuDriverGetVersion()[1],
            "cupy": cupy.__version__,
        }
    return hardware


def traffic() -> tuple[Counter[str], Counter[str]]:
    """Collective: the device messages sent so far by protocol, and the fallbacks by reason, over all ranks."""
    messages: Counter[str] = Counter()
    fallbacks: Counter[str] = Counter()
    for stats in MPI.COMM_WORLD.allgather(gpumpi.stats()):
        messages.update({protocol: sent["messages"] for protocol, sent in stats["sent"].items()})
        fallbacks.update(stats["fallbacks"])
    return +messages, +fallbacks


def collective_calls() -> Counter[str]:
    """Collective: gpumpi's collective calls so far by the way that they went, over all ranks."""
    return sum(map(Counter, MPI.COMM_WORLD.allgather(gpumpi.stats()["collectives"])), Counter[str]())
