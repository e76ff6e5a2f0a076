"""Show what gpumpi finds here: the MPI library, the GPUs, which protocols work, and which one each message gets.

Under mpiexec the protocols are tried between ranks 0 and 1; alone, from the process to itself.
"""

import argparse
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

import numpy as np

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import KIB, PARSERS, PROTOCOL_NAMES, Settings, settings
from gpumpi._collectives.limits import limits
from gpumpi._device import cuda
from gpumpi._library.awareness import cuda_support
from gpumpi._memory.pools import pools
from gpumpi._p2p.selection import selector
from gpumpi._selector.profile import ANY_SIZE, format_size
from gpumpi.tools import trials

PROGRAM = "gpumpi-info"
TRIAL_SIZE = 768 * KIB  # more than one chunk
HOST_POOLS = {"eager": pools.pinned, "staged": pools.pinned, "shared": pools.shared}
# An allocation's first send goes through the outbox, and later ones directly.
TRIAL_SENDS = 2
WRONG_DATA = "FAILED: the data arrived wrong"
THREAD_LEVELS = {
    getattr(MPI, f"THREAD_{name}"): f"MPI_THREAD_{name}" for name in ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
}

Rows = Iterable[tuple[str, str]]


@dataclass
class Findings:
    heading: str
    verdicts: dict[str, str] = field(default_factory=dict)
    route: str | None = None
    collectives: dict[str, str] = field(default_factory=dict)


def verdict(pair: MPI.Comm, device: trials.Device, protocol: str, route: str) -> str:
    if reason := next(filter(None, pair.allgather(trials.obstacle(protocol, route))), None):
        return f"not usable: {reason}"
    with trials.trying(pair, protocol) as traffic:
        intact = [trials.exchange_fresh_data(pair, device, TRIAL_SIZE) for _ in range(TRIAL_SENDS)]
    if not all(intact):
        return WRONG_DATA
    if detour := traffic.detour(protocol):
        return f"not usable: {detour}"
    notes = list(traffic.fallbacks)
    if protocol in HOST_POOLS and not all(slab.region.pinned for slab in HOST_POOLS[protocol].slabs):
        notes.append("its buffers are not pinned")
    if pair.Get_size() == 1 and protocol in ("p2p", "shared"):
        notes.append("IPC was not tried" if protocol == "p2p" else "no other process opened the segment")
    return f"works ({'; '.join(notes)})" if notes else "works"


def try_collective(pair: MPI.Comm, device: trials.Device, name: str) -> str:
    inputs = np.random.default_rng(0).integers(256, size=(pair.size, TRIAL_SIZE), dtype=np.uint8)
    device.load(inputs[pair.rank])
    source, target, before = (device.outgoing, MPI.BYTE), (device.incoming, MPI.BYTE), gpumpi.stats()
    if name == "Allreduce":
        pair.Allreduce(source, target, MPI.BXOR)
        expected = np.bitwise_xor.reduce(inputs)
    else:
        pair.Alltoall(source, target)
        expected = inputs.reshape(pair.size, pair.size, -1)[:, pair.rank].ravel()
    if not pair.allreduce(device.holds(expected), MPI.LAND):
        return WRONG_DATA
    after = gpumpi.stats()
    return ": ".join(
        text for key in ("collectives", "left_to_library") for text in Counter(after[key]) - Counter(before[key])
    )


def try_protocols() -> Findings:
    """Collective. The findings are rank 0's."""
    world, local_rank = MPI.COMM_WORLD, trials.local_rank()
    device, problem = None, None
    if world.rank < 2:
        try:
            device = trials.Device(local_rank, TRIAL_SIZE)
        except cuda.DeviceError as error:
            problem = str(error)
    problems = world.allgather(problem)
    pair = world.Split(0 if device else MPI.UNDEFINED) if problems[0] is None else None
    if device is None or not pair:
        reasons = {name: trials.obstacle(name, None) for name in PROTOCOL_NAMES}
        verdicts = {name: f"not usable: {reason}" if reason else "not tried" for name, reason in reasons.items()}
        return Findings(f"Protocols (none was tried: {problems[0]}; host arrays need none)", verdicts)
    route = trials.find_route(pair, device)
    verdicts = {name: verdict(pair, device, name, route) for name in PROTOCOL_NAMES}
    collectives = {name: try_collective(pair, device, name) for name in ("Allreduce", "Alltoall")}
    paired = pair.Get_size() == 2
    pair.Free()
    if paired:
        heading = f"Protocols (tried between ranks 0 and 1: {trials.ROUTE_MEANINGS[route]})"
        return Findings(heading, verdicts, route, collectives)
    why = f"on rank 1, {problems[1]}" if world.size > 1 else f"`mpiexec -n 2 {PROGRAM}` tries two processes"
    return Findings(f"Protocols (tried from this process to itself; {why})", verdicts, None, collectives)


def versions() -> Rows:
    yield "gpumpi", gpumpi.__version__
    yield "Python", platform.python_version()
    for package in ("mpi4py", "numpy", "cuda-bindings"):
        yield package, version(package)


def library() -> Rows:
    support = cuda_support()
    yield "library", " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split())
    yield "ranks", str(MPI.COMM_WORLD.size)
    yield "thread level", THREAD_LEVELS[MPI.Query_thread()]
    yield "CUDA-aware", f"{'yes' if support.aware else 'no'}: {support.reason}"


def devices() -> Rows:
    if reason := cuda.missing_driver():
        yield "driver", reason
        return
    major, minor = divmod(cuda.call("cuDriverGetVersion"), 1000)
    count = cuda.device_count()
    yield "driver", f"for CUDA {major}.{minor // 10}" + ("" if count else "; it sees no GPU")
    for ordinal in range(count):
        gpu = cuda.describe(ordinal)
        yield f"GPU {ordinal}", f"{gpu.name}, sm_{gpu.architecture}, {'under' if gpu.under_mps else 'no'} MPS"


def changed_settings() -> Rows:
    for name, text in sorted(os.environ.items()):
        attribute = name.lower().removeprefix("gpumpi_")
        if name.upper() in PARSERS and getattr(settings, attribute) != getattr(Settings(), attribute):
            yield name.upper(), text.strip()


def profile_in_use() -> Rows:
    if any(reason.startswith("profile: ") for reason in gpumpi.stats()["fallbacks"]):
        yield "file", f"{selector.path} is for other hardware, so the built-in one applies"
    elif selector.path is None:
        yield "file", "none, so the built-in one applies; gpumpi-tune makes one"
    else:
        yield "file", str(selector.path)
        yield "tuned for", ", ".join(selector.profile.hardware.values()) or "any hardware"
        yield "routes", ", ".join(selector.profile.routes) or "none"


def fallbacks() -> Rows:
    """Collective."""
    by_rank = MPI.COMM_WORLD.allgather(gpumpi.stats()["fallbacks"])
    return [(f"rank {rank}", reason) for rank, reasons in enumerate(by_rank) for reason in reasons]


def selection(route: str) -> Iterator[tuple[str, str]]:
    for row in selector.table[route]:
        ranking = ", ".join(f"{name}/{format_size(chunk_size)}" for name, chunk_size in row.ranking)
        yield "any size" if row.up_to == ANY_SIZE else f"up to {format_size(row.up_to)}", ranking or "eager"


def thresholds() -> Rows:
    yield "in turns", f"{format_size(limits.host_in_turns)} in shared memory, also without P2P"
    yield "side by side", f"{format_size(limits.host_side_by_side)} in shared memory"
    yield "between nodes", f"{format_size(limits.staged)} through the library"


def section(heading: str, rows: Rows, indent: str = "") -> str:
    lines = [f"  {label:16} {text}" for label, text in rows] or ["  none"]
    return "\n".join(indent + line for line in [heading, *lines])


def report(findings: Findings, reasons: Rows) -> str:
    routes = [
        section(f"{route}: {meaning}" + " (ranks 0 and 1)" * (route == findings.route), selection(route), "  ")
        for route, meaning in trials.ROUTE_MEANINGS.items()
    ]
    sections = [
        section("Versions", versions()),
        section("MPI", library()),
        section("CUDA", devices()),
        section("Settings that differ from the defaults", changed_settings()),
        section("Profile", profile_in_use()),
        section(findings.heading, findings.verdicts.items()),
        section(
            f"Collectives (the way that those ranks took for {format_size(TRIAL_SIZE)})", findings.collectives.items()
        ),
        section("Thresholds (up to which a collective goes through the host)", thresholds()),
        section("Fallbacks", reasons),
        "\n".join(["Selection (protocol/chunk size; a message takes the first usable one of its row)", *routes]),
    ]
    return "\n\n".join(sections)


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status: 1 if a protocol or a collective delivered wrong data."""
    argparse.ArgumentParser(PROGRAM, description=__doc__).parse_args(arguments)
    with trials.ending_the_job_on_errors(PROGRAM):
        findings = try_protocols()
        reasons = fallbacks()
        if MPI.COMM_WORLD.rank == 0:
            print(report(findings, reasons), flush=True)
        # A launcher may end the whole job at the first rank that fails.
        MPI.COMM_WORLD.Barrier()
    return int(WRONG_DATA in [*findings.verdicts.values(), *findings.collectives.values()])


if __name__ == "__main__":
    sys.exit(main())
