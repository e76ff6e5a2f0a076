"""Trials of the collectives, at sizes that take each of their algorithms."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import KIB
from gpumpi._selector.profile import format_size
from gpumpi.tools import trials
from gpumpi.tools.bench.timing import time_loop
from gpumpi.tools.check.findings import WORKS, WRONG_DATA, Outcome, Trial
from gpumpi.tools.check.messages import repeat

CALLS = ("Allreduce", "Reduce_scatter_block", "Allgather", "Alltoall", "Bcast")
REPEATS = 3
Words = NDArray[np.uint32]
# By the way that a call took. The library's own call is the last resort, so nothing avoids that.
SETTINGS = {
    "staged": None,
    "aware": "GPUMPI_CUDA_AWARE=no",
    "fan_out": "GPUMPI_PROTOCOLS=^shared",
    "p2p": "GPUMPI_PROTOCOLS=^p2p",
}
ON_THE_HOST = "GPUMPI_COLLECTIVES=staged"


def input_and_result(name: str, rank: int, size: int, nbytes: int, seed: int) -> tuple[Words, Words]:
    """Rank r gives `a + r * b`, so that no rank has to make the others' inputs. All of it wraps around."""
    block = max(nbytes // 4 // size, 1)
    a, b = np.random.default_rng(seed).integers(1 << 32, size=(2, size, block), dtype=np.uint32)
    ranks = np.arange(size, dtype=np.uint32)[:, None]
    mine, total = a + ranks[rank] * b, a * np.uint32(size) + b * ranks.sum(dtype=np.uint32)
    return {
        "Allreduce": (mine, total),
        "Reduce_scatter_block": (mine, total[rank]),
        "Allgather": (mine[0], a[0] + ranks * b[0]),
        "Alltoall": (mine, a[rank] + ranks * b[rank]),
        "Bcast": (mine, a + ranks[-1] * b),
    }[name]


def checked_call(
    comm: Any, device: trials.Device, name: str, nbytes: int, caller: Any
) -> tuple[Callable[[], object], Callable[[], bool]]:
    """Loads new data. Returns the call on `caller`, a communicator or a queue, and the test of this rank's result."""
    given, wanted = input_and_result(name, comm.rank, comm.size, nbytes, comm.bcast(np.random.SeedSequence().entropy))
    source, target = [device.outgoing[: given.nbytes], MPI.UINT32_T], [device.incoming[: wanted.nbytes], MPI.UINT32_T]
    device.load(given.view(np.uint8))
    holds = partial(device.holds, wanted.view(np.uint8))
    if name != "Bcast":
        return partial(getattr(caller, name), source, target), holds
    is_root = comm.rank == comm.size - 1
    return partial(caller.Bcast, source if is_root else target, comm.size - 1), lambda: is_root or holds()


def try_collective(comm: MPI.Intracomm, device: trials.Device, name: str, nbytes: int) -> Iterator[Outcome]:
    before, intact = Counter(gpumpi.stats()["collectives"]), True
    for _ in range(2):  # an array may be mapped only from its second use on
        call, holds = checked_call(comm, device, name, nbytes, comm)
        call()
        intact &= holds()
    seconds = time_loop(comm, partial(repeat, call), REPEATS)
    ways = list(Counter(gpumpi.stats()["collectives"]) - before)
    outcome = Outcome(WORKS, "", [], " and ".join(ways), seconds * 1e6)
    setting = SETTINGS.get(ways[-1], ON_THE_HOST) if ways else None
    yield (
        outcome if intact else replace(outcome, status=WRONG_DATA, ranks=[[MPI.COMM_WORLD.rank]], setting=setting or "")
    )


def collective_trials(groups: dict[str, MPI.Intracomm], device: trials.Device, largest: int) -> Iterator[Trial]:
    for group, comm in groups.items():
        for name in CALLS:
            for nbytes in sorted({KIB, min(64 * KIB, largest), min(1024 * KIB, largest), largest}):
                attempt = partial(try_collective, comm, device, name, nbytes)
                yield Trial(f"Collectives {group}", name, format_size(nbytes), ON_THE_HOST, attempt, True)
