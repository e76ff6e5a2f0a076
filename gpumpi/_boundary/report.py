"""The report at the end of a job: what all ranks did, and what to change."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from mpi4py import MPI
from tabulate import tabulate

from gpumpi._boundary import timing
from gpumpi._copying.copier import copiers
from gpumpi._device import cuda
from gpumpi._library.values import collect
from gpumpi._stats import stats

Rank = dict[str, Any]
NO_ARRAY = (
    "The job used a GPU, but gave gpumpi no device array. If it copies its arrays to the host for MPI, pass them as "
    "they are. A library may need a switch for that: see docs/libraries.md."
)
# By a part of a fallback's reason.
CURES = {
    "take turns": "Start MPS, or give each rank a GPU of its own.",
    "pinned pool was full": "Raise GPUMPI_PINNED_LIMIT.",
    "GPUMPI_MAPPED_LIMIT": "Raise GPUMPI_MAPPED_LIMIT, if the program never frees those allocations.",
    "MPI_THREAD_MULTIPLE": "Leave mpi4py.rc at its defaults, and import gpumpi before any package that starts MPI.",
    "no IPC handle": "Allocate with cudaMalloc, and not from a cudaMallocAsync pool or expandable segments.",
    "granules not opened": "Allow pidfd_getfd between the ranks, or do without expandable segments.",
    "has declined": "Give a collective device arrays on all of its ranks.",
    "has no name": "Import gpumpi before making communicators, or call gpumpi.wrap(comm, exclusive=True).",
    "kernel: ": "Run gpumpi-info, which says why a kernel cannot be used.",
}


def this_rank() -> Rank:
    rank = stats()
    rank.update(calls=timing.totals, had_arrays=bool(copiers.all), used_gpu=False)
    with suppress(cuda.DeviceError):  # the other ranks are waiting for this one
        rank["used_gpu"] = bool(cuda.active_ordinals())
    rank["fallbacks"] |= {f"collective: {reason}": count for reason, count in rank["left_to_library"].items()}
    rank["fallbacks"]["buffer: the pinned pool was full"] = rank["spills"]
    gpus = [copier.gpu for copier in copiers.all]
    rank["fallbacks"]["GPU: ranks take turns on it"] = sum(gpu.contested for gpu in gpus if gpu.sharers)
    return rank


def summed(counts: Iterable[dict[str, int]]) -> Counter[str]:
    """Without the zeros."""
    return sum(map(Counter, counts), Counter[str]())


def calls(ranks: list[Rank]) -> list[Sequence[Any]]:
    by_call = defaultdict(list)
    for rank in ranks:
        for key, total in rank["calls"].items():
            by_call[key].append(total)
    rows = []
    for key, totals in by_call.items():
        counts, nanoseconds, nbytes = zip(*totals, strict=True)
        rows.append((*key, sum(counts), sum(nanoseconds) / 1e9, max(nanoseconds) / 1e9, sum(nbytes)))
    return sorted(rows, key=lambda row: -row[3])


def paths(ranks: list[Rank]) -> list[Sequence[Any]]:
    sent = {name: summed(rank["sent"][name] for rank in ranks) for name in ranks[0]["sent"]}
    others = {f"{way} collectives": count for way, count in summed(rank["collectives"] for rank in ranks).items()}
    others["queue launches"] = sum(rank["queues"]["launches"] for rank in ranks)
    others["arrays in pickles"] = sum(rank["objects"]["in_pickle"] for rank in ranks)
    rows: list[Sequence[Any]]
    rows = [(f"{name} messages", total["messages"], total["bytes"]) for name, total in sent.items() if total]
    return rows + [(path, count, None) for path, count in others.items() if count]


def advice(ranks: list[Rank], fallbacks: Counter[str]) -> list[Sequence[Any]]:
    lines = [cure for cause, cure in CURES.items() if any(cause in reason for reason in fallbacks)]
    had_arrays = any(rank["had_arrays"] or any(nbytes for *_, nbytes in rank["calls"].values()) for rank in ranks)
    if any(rank["used_gpu"] for rank in ranks) and not had_arrays:
        lines.append(NO_ARRAY)
    if any(rank["objects"]["sent"] or rank["objects"]["in_pickle"] for rank in ranks):
        lines.append("Pass device arrays to the uppercase calls, which need no pickle and no snapshot.")
    return [[line] for line in lines]


def tables(ranks: list[Rank]) -> list[str]:
    fallbacks = summed(rank["fallbacks"] for rank in ranks)
    titled: dict[tuple[str, ...], Sequence[Sequence[Any]]] = {
        ("Call", "Path", "Calls", "Seconds", "Slowest rank", "Device bytes"): calls(ranks),
        ("Path", "Count", "Bytes sent"): paths(ranks),
        ("Fallback", "Count"): fallbacks.most_common(),
        ("What to change",): advice(ranks, fallbacks),
    }
    return [tabulate(rows, titles, floatfmt=".4f", intfmt=",") for titles, rows in titled.items() if rows]


class Report:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.start = comm, time.monotonic()
        timing.install()

    def finish(self) -> None:
        """Collective. It frees the communicator."""
        ranks = collect(self.comm, this_rank(), 0)
        self.comm.Free()
        if ranks:
            title = f"gpumpi's report on {len(ranks)} of {MPI.COMM_WORLD.size} ranks"
            title += f", after {time.monotonic() - self.start:.2f} s"
            print("\n\n".join([title, *tables(ranks)]), file=sys.stderr, flush=True)
