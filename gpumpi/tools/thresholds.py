"""For gpumpi-tune: at which sizes an `Allreduce` is quickest through the host, on the GPU, or by NCCL."""

from dataclasses import dataclass, field
from statistics import median

from gpumpi import MPI
from gpumpi.tools.harness.counting import counting
from gpumpi.tools.harness.internals import ANY_SIZE, BUILT_IN, KIB, MIB, exporter, format_size, format_threshold, limits
from gpumpi.tools.harness.nccl import using_nccl
from gpumpi.tools.harness.pairs import Pair
from gpumpi.tools.harness.tables import section
from gpumpi.tools.harness.timing import samples

SIZES = [KIB << 2 * step for step in range(7)]
HOST_WAYS, GPU_WAYS = {"host", "staged"}, {"mapped", "chunked", "shares"}
NCCL_SIZES = [KIB << 2 * step for step in range(9)]
CALLS = 20
MARGIN = 0.05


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
        rows = [[format_size(size), *(f"{each * 1e6:.1f}" for each in both)] for size, both in self.seconds.items()]
        table = section("Allreduce in microseconds:", rows, ["size", "through the host", "on the GPU"], "right")
        return f"{table}\n{self.name}: {format_size(self.limit())}"


class NcclCrossing(Crossing):
    """Its seconds are without NCCL, and with it."""

    def limit(self) -> int:
        """Halfway to the size from which NCCL always wins clearly."""
        lost = [size for size, (own, nccl) in self.seconds.items() if nccl > (1 - MARGIN) * own]
        return ANY_SIZE if max(self.seconds) in lost else 2 * max(lost, default=0)

    def is_conclusive(self) -> bool:
        """That NCCL loses at small sizes says nothing of large ones."""
        return self.limit() != ANY_SIZE or max(self.seconds) > BUILT_IN.collectives["nccl_between_nodes"]

    def summary(self) -> str:
        rows = [[format_size(size), *(f"{each * 1e6:.1f}" for each in both)] for size, both in self.seconds.items()]
        table = section("Sums in microseconds:", rows, ["size", "without NCCL", "by NCCL"], "right")
        verdict = format_threshold(self.limit()) if self.is_conclusive() else "left as it is, for lack of large sizes"
        return f"{table}\n{self.name}: {verdict}"


def time_calls(pair: Pair, size: int, op: MPI.Op = MPI.MAX) -> float:
    """The slower rank's seconds for one call."""
    comm, device = pair.comm, pair.device
    source, target = ((memory[:size], MPI.FLOAT) for memory in (device.outgoing, device.incoming))

    def take_a_turn() -> None:
        """As a program's own kernel does, which leaves the GPU's cores to another rank."""
        device.gpu.copy_and_wait(device.incoming.address, device.outgoing.address, 4)
        comm.Barrier()

    before_each = take_a_turn if pair.route == "turns" else None
    return max(comm.allgather(median(samples(lambda _: comm.Allreduce(source, target, op), CALLS, before_each))))


def measure(pair: Pair, largest: int, rounds: int) -> Crossing | None:
    """Collective. None if only one of the two ways can be taken."""
    route = pair.route
    in_messages = route == "network" or not all(pair.comm.allgather(exporter.has_ways()))
    crossing = Crossing("staged" if in_messages else "host_in_turns" if route == "turns" else "host_side_by_side")
    usual = getattr(limits, crossing.name)
    try:
        for size in (each for each in SIZES if each <= largest):
            best = []
            for limit, expected in ((64 * MIB, HOST_WAYS), (0, GPU_WAYS)):
                setattr(limits, crossing.name, limit)
                with using_nccl(False), counting(pair.comm) as counts:
                    seconds = min(time_calls(pair, size) for _ in range(rounds))
                best += [seconds] * expected.issuperset(counts["collectives"])
            if len(best) == 2:
                crossing.seconds[size] = best[0], best[1]
    finally:
        setattr(limits, crossing.name, usual)
    return crossing if crossing.seconds else None


def measure_nccl(pair: Pair, largest: int, rounds: int) -> NcclCrossing:
    """Collective, once NCCL has started. In turns, so that a slow spell of the machine hits both alike."""
    crossing = NcclCrossing("nccl_between_nodes" if pair.route == "network" else "nccl_within_node")

    def seconds(size: int, by_nccl: bool) -> float:
        with using_nccl(by_nccl):
            return time_calls(pair, size, MPI.SUM)

    for size in (each for each in NCCL_SIZES if each <= largest):
        own, nccl = zip(*[(seconds(size, False), seconds(size, True)) for _ in range(rounds)], strict=True)
        crossing.seconds[size] = min(own), min(nccl)
    return crossing
