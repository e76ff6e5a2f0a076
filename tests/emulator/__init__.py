"""An emulated GPU: stand-ins for ``libcuda.so.1``, NCCL and CuPy, on which the unchanged product runs.

``python -m tests.emulator mpiexec -n 2 python app.py`` runs a command on it. These variables shape it:

=========================  =======  ===========================================================================
EMULATOR_GPUS              1        GPUs that each process sees
EMULATOR_OWN_GPUS          0        1: each rank's GPUs have UUIDs of their own; 0: all ranks share the GPUs
EMULATOR_MPS               0        the MPS_ENABLED attribute
EMULATOR_PEER_ACCESS       1        0: no peer access, and no IPC, between different GPUs; N > 1: with
                                    EMULATOR_OWN_GPUS, IPC only within each N consecutive ranks
EMULATOR_LOSSY_PEERS       0        1: a handle from another GPU opens, but its memory reads as zeros; 2: it can be
                                    read, but what is written there is lost
EMULATOR_SHARED_BLOCKS     0        1: the handle of an allocation of up to 1 MiB does not open while one of another
                                    size is mapped, which its owner had at that address
EMULATOR_MIG               0        1: with EMULATOR_OWN_GPUS, the GPUs are slices that cuDeviceGetUuid confuses
EMULATOR_TOUCHABLE         0        1: the host can touch device memory, so any MPI passes for a CUDA-aware one
EMULATOR_MULTIPROCESSORS   4        of each GPU. With more, a queue's routes differ in their lanes.
EMULATOR_WHOLE_BLOCKS      0        1: the link kernel's blocks have all of their threads, and not one. That is slow.
EMULATOR_MEMORY            8 GiB    bytes of device memory
EMULATOR_DRIVER_VERSION    13000    what cuDriverGetVersion says
EMULATOR_NCCL_VERSION      23207    what ncclGetVersion says
EMULATOR_SEED              0        seeds the order in which streams advance
EMULATOR_LATENESS_US       40       the longest pause that the worker takes before it runs queued work
EMULATOR_STANDBY_US        2000     how long the standby kernel waits; if negative, it also misses every order
EMULATOR_FAIL                       a list of NAME[@N][+][=ERROR]: the N-th call of NAME (or of any, for ``*``)
                                    fails with that CUresult, and with ``+`` so does every later one; with a
                                    negative ERROR it succeeds, and the process gets that signal
EMULATOR_FAIL_RANK         all      the one rank to which EMULATOR_FAIL applies
=========================  =======  ===========================================================================

Inside an emulated process, the module ``emulated_driver`` injects failures and counts calls.
"""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
KERNEL_FOLDER = ROOT / "gpumpi" / "_device" / "kernels"
COMPILE = ["c++", "-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]
LINK = ["-fvisibility=hidden", "-Wl,-soname,libcuda.so.1", "-Wl,-z,nodelete"]


def build():
    """Return the folder that holds the library, compiling it if its sources have changed."""
    sources = [*sorted((HERE / "native").iterdir()), *sorted(KERNEL_FOLDER.glob("*.[ch]*"))]
    digest = hashlib.sha256(repr(COMPILE + LINK).encode() + b"".join(path.read_bytes() for path in sources))
    folder = ROOT / ".emulator_cache" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so.1").exists():
            partial = folder / "partial"
            main = HERE / "native" / "driver.cpp"
            subprocess.run([*COMPILE, *LINK, "-I", KERNEL_FOLDER, main, "-o", partial], check=True)
            (wheel := folder / "nvidia" / "nccl" / "lib").mkdir(parents=True, exist_ok=True)
            (wheel / "libnccl.so.2").unlink(missing_ok=True)
            (wheel / "libnccl.so.2").symlink_to("../../../libcuda.so.1")
            partial.rename(folder / "libcuda.so.1")
    return folder


def environment():
    """The variables that put a new process on the emulated device."""
    folder = build()
    first = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": f"{HERE / 'site'}{os.pathsep}{folder}"}
    return {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in first.items()}
