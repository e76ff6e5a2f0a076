"""Trials of the collectives, at sizes that take each of their algorithms, and through a queue."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import gpumpi
from gpumpi import MPI
from gpumpi.tools.check.findings import UNUSABLE, WORKS, WRONG_DATA, Outcome, Trial, without
from gpumpi.tools.harness.collectives import CALLS, checked_call
from gpumpi.tools.harness.counting import counting
from gpumpi.tools.harness.internals import KIB, format_size
from gpumpi.tools.harness.memory import Device
from gpumpi.tools.harness.nccl import nccl_obstacle, using_nccl
from gpumpi.tools.harness.ranks import WORLD
from gpumpi.tools.harness.timing import repeating, time_loop

REPEATS = 3
# By the way that a call took. The library's own call is the last resort, so nothing avoids that.
SETTINGS = {"staged": "", "aware": "GPUMPI_CUDA_AWARE=no", "fan_out": without("shared"), "p2p": without("p2p")}
ON_THE_HOST, WITHOUT_NCCL = "GPUMPI_COLLECTIVES=staged", "GPUMPI_NCCL=off"


def try_calls(comm: MPI.Comm, device: Device, name: str, sizes: Sequence[int], queue: Any = None) -> tuple[bool, float]:
    """Whether this rank's result was right at each size, and the microseconds of a call at the last."""

    def finish() -> None:
        call()
        if queue is not None:
            queue.synchronize()

    intact = True
    for nbytes in sizes:
        call, is_right = checked_call(comm, device, name, nbytes, comm if queue is None else queue)
        finish()
        intact &= is_right()
    return intact, time_loop(comm, repeating(call if queue is None else finish), REPEATS) * 1e6


def finding(intact: bool, microseconds: float, ways: Sequence[str], setting: str) -> Outcome:
    if intact:
        return Outcome(WORKS, "", [], " and ".join(ways), microseconds)
    return Outcome(WRONG_DATA, "", [[WORLD.rank]], " and ".join(ways), microseconds, setting=setting)


def try_blocking(comm: MPI.Comm, device: Device, name: str, nbytes: int) -> Iterator[Outcome]:
    with counting() as counts:
        result = try_calls(comm, device, name, [nbytes] * 2)  # an array may be mapped only from its second use on
    ways = list(counts["collectives"])
    yield finding(*result, ways, SETTINGS.get(ways[-1], ON_THE_HOST) if ways else "")


def try_queued(device: Device, name: str, stream: int, largest: int) -> Iterator[Outcome]:
    queue = gpumpi.on_stream(WORLD, stream=stream)
    # By the third call, the peers have mapped the arrays.
    result = try_calls(WORLD, device, name, [largest] * 3 + [KIB], queue)
    routes = sorted({queue.route(rank) for rank in range(WORLD.size)} - {"self"})
    queue.Free()
    yield finding(*result, routes, next((without(route) for route in ("shared", "p2p") if route in routes), ""))


def try_nccl(device: Device, stream: int | None, largest: int) -> Iterator[Outcome]:
    """Every call, through a queue if there is a stream. The time is that of the largest `Allreduce`."""
    if reason := nccl_obstacle(WORLD, device):
        yield Outcome(UNUSABLE, reason)
        return
    before = gpumpi.stats()
    with using_nccl(True):
        queue = None if stream is None else gpumpi.on_stream(WORLD, stream=stream, nccl=True)
        results = [try_calls(WORLD, device, name, [KIB, largest], queue) for name in CALLS]
        if queue is not None:
            queue.Free()
    key = "collectives" if stream is None else "queues"
    if gpumpi.stats()[key]["nccl"] == before[key]["nccl"]:
        yield Outcome(UNUSABLE, "another way took the calls")
    else:
        yield finding(all(intact for intact, _ in results), results[0][1], ["nccl"], WITHOUT_NCCL)


def nccl_trials(device: Device, largest: int) -> Iterator[Trial]:
    for row, stream in {"blocking": None, "on a queue": device.gpu.context.new_stream()}.items():
        yield Trial("NCCL", row, format_size(largest), WITHOUT_NCCL, partial(try_nccl, device, stream, largest), True)


def collective_trials(groups: dict[str, MPI.Comm], device: Device, largest: int) -> Iterator[Trial]:
    for group, comm in groups.items():
        for name in CALLS:
            for nbytes in sorted({KIB, min(64 * KIB, largest), min(1024 * KIB, largest), largest}):
                attempt = partial(try_blocking, comm, device, name, nbytes)
                yield Trial(f"Collectives {group}", name, format_size(nbytes), ON_THE_HOST, attempt, True)
