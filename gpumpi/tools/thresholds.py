"""For gpumpi-tune: up to which size an `Allreduce` is quicker through the host than on the GPU."""

import time
from dataclasses import dataclass, field
from statistics import median

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import KIB, MIB
from gpumpi._collectives.exposure import exposer
from gpumpi._collectives.limits import limits
from gpumpi._selector.profile import BUILT_IN, format_size
from gpumpi.tools import trials

SIZES = [KIB << 2 * step for step in range(7)]
HOST_WAYS, GPU_WAYS = {"host", "staged"}, {"mapped", "shares"}
CALLS = 20


@dataclass
class Crossing:
    name: str  # of the threshold
    seconds: dict[int, tuple[float, float]] = field(default_factory=dict)  # through the host, and on the GPU

    def limit(self) -> int:
        """Halfway to the first size at which the GPU wins. If it never does, what is built in may reach further."""
        first = next((size for size, (host, gpu) in self.seconds.items() if gpu < host), None)
        if first is None:
            return max(*self.seconds, BUILT_IN.collectives[self.name])
        return 0 if first == min(self.seconds) else first // 2

    def summary(self) -> str:
        rows = [
            f"{format_size(size):>8}{host * 1e6:>20.1f}{gpu * 1e6:>20.1f}" for size, (host, gpu) in self.seconds.items()
        ]
        heading = f"{'size':>8}{'through the host':>20}{'on the GPU':>20}"
        return "\n".join(["Allreduce in microseconds:", heading, *rows, f"{self.name}: {format_size(self.limit())}"])


def time_calls(pair: MPI.Comm, device: trials.Device, size: int, in_turns: bool) -> tuple[float, set[str]]:
    """The slower rank's seconds for one call, and the ways that the calls took."""
    source, target = ((memory[:size], MPI.FLOAT) for memory in (device.outgoing, device.incoming))
    before, seconds = gpumpi.stats()["collectives"], []
    for _ in range(CALLS):
        if in_turns:  # as after a program's own kernel, which leaves the GPU's cores to another rank
            device.gpu.copy_and_wait(device.incoming.address, device.outgoing.address, 4)
            pair.Barrier()
        start = time.perf_counter()
        pair.Allreduce(source, target, MPI.MAX)
        seconds.append(time.perf_counter() - start)
    ways = {way for way, count in gpumpi.stats()["collectives"].items() if count != before[way]}
    everyones = pair.allgather((median(seconds), ways))
    return max(each for each, _ in everyones), set().union(*(each for _, each in everyones))


def measure(pair: MPI.Comm, device: trials.Device, route: str, largest: int, rounds: int) -> Crossing | None:
    """Collective. None if only one of the two ways can be taken."""
    in_messages = route == "network" or not all(pair.allgather(exposer.has_ways()))
    crossing = Crossing("staged" if in_messages else "host_in_turns" if route == "turns" else "host_side_by_side")
    usual = getattr(limits, crossing.name)
    try:
        for size in (each for each in SIZES if each <= largest):
            best = []
            for limit, expected in ((64 * MIB, HOST_WAYS), (0, GPU_WAYS)):
                setattr(limits, crossing.name, limit)
                runs = [time_calls(pair, device, size, route == "turns") for _ in range(rounds)]
                best += [min(seconds for seconds, _ in runs)] * all(ways <= expected for _, ways in runs)
            if len(best) == 2:
                crossing.seconds[size] = best[0], best[1]
    finally:
        setattr(limits, crossing.name, usual)
    return crossing if crossing.seconds else None
