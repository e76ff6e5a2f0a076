"""Whether the MPI library takes device pointers. A false yes is a segfault, so unknown means no."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpi4py import MPI

from gpumpi._base.settings import settings
from gpumpi._library.calls import find_symbol

# Libraries that are built with CUDA support but use it only if a variable says so.
SWITCHES = {"CRAY MPICH": "MPICH_GPU_SUPPORT_ENABLED", "MVAPICH2": "MV2_USE_CUDA", "Intel(R) MPI": "I_MPI_OFFLOAD"}

MPICH_CUDA = 0  # MPIX_GPU_SUPPORT_CUDA
GDRCOPY_DEVICE = "/dev/gdrdrv"


@dataclass(frozen=True)
class CudaSupport:
    aware: bool
    reason: str


def ucx_copies_device_memory(transports: str) -> bool:
    """By `UCX_TLS`. Of the transports that `cuda` stands for, only `cuda_copy` is needed."""
    names = {name.removeprefix("\\") for name in transports.removeprefix("^").split(",")}
    return names.isdisjoint({"all", "cuda", "cuda_copy"}) == transports.startswith("^")


def open_mpi_support() -> CudaSupport:
    """Its query reports how it was built, not what the transport in use can do."""
    switch = find_symbol("opal_cuda_support")
    if switch and not ctypes.c_bool.from_address(switch).value:
        return CudaSupport(False, "Open MPI's opal_cuda_support is off")
    loaded = Path("/proc/self/maps").read_text()
    may_use_ucx = os.environ.get("OMPI_MCA_pml") != "ob1" and "libucp." in loaded  # noqa: SIM112
    if may_use_ucx and not ("libuct_cuda" in loaded and ucx_copies_device_memory(os.environ.get("UCX_TLS") or "all")):
        return CudaSupport(False, "Open MPI may be using UCX, which has no CUDA transport loaded")
    return CudaSupport(True, "Open MPI reports CUDA support")


def ask_library() -> int | None:
    """MPICH's own query comes first: 3.4 aborts in the other one, and its library for the MPI 5 ABI lacks that."""
    if query := find_symbol("MPIX_GPU_query_support"):
        answer = ctypes.c_int()
        code = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(query)(MPICH_CUDA, ctypes.byref(answer))
        return 0 if code else answer.value
    query = find_symbol("MPIX_Query_cuda_support")
    return ctypes.CFUNCTYPE(ctypes.c_int)(query)() if query else None


def mixes_memory_in_collectives() -> bool:
    """Whether one rank may give a collective device memory while another gives it host memory.

    MVAPICH, UCC and HCOLL choose their algorithm by the kind of memory, each rank for itself. The last two load
    their transports only if the library has switched them on.
    """
    if "MVAPICH" in MPI.Get_library_version():
        return False
    loaded = Path("/proc/self/maps").read_text()
    return "libucc_tl_" not in loaded and "hmca_bcol_" not in loaded


def uses_gdrcopy() -> bool:
    """A library that does keeps its device open."""
    if settings.gdrcopy is not None:
        return settings.gdrcopy
    return any(os.path.realpath(path) == GDRCOPY_DEVICE for path in Path("/proc/self/fd").iterdir())


@cache
def cuda_support() -> CudaSupport:
    if settings.cuda_aware is not None:
        return CudaSupport(settings.cuda_aware, "set by GPUMPI_CUDA_AWARE")
    version = MPI.Get_library_version()
    for vendor, variable in SWITCHES.items():
        if vendor in version and os.environ.get(variable, "0") == "0":
            return CudaSupport(False, f"{variable} is not set")
    answer = ask_library()
    if answer is None:
        return CudaSupport(False, "the library has no MPIX_Query_cuda_support, and no MPIX_GPU_query_support")
    if answer != 1:
        return CudaSupport(False, "the library reports no CUDA support")
    return open_mpi_support() if "Open MPI" in version else CudaSupport(True, "the library reports CUDA support")
