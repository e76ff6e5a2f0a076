"""Show what gpumpi finds here: the MPI library, the GPUs, which protocols work, and which one each message gets.

Under mpiexec the protocols are tried between ranks 0 and 1; alone, from the process to itself.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import indent

import gpumpi
from gpumpi import MPI
from gpumpi.tools.harness import facts, internals
from gpumpi.tools.harness.arguments import Parser
from gpumpi.tools.harness.collectives import checked_call
from gpumpi.tools.harness.counting import counting
from gpumpi.tools.harness.internals import ANY_SIZE, KIB, PROTOCOL_NAMES, format_size, limits, pools, selector
from gpumpi.tools.harness.memory import Device
from gpumpi.tools.harness.nccl import nccl_obstacle, using_nccl
from gpumpi.tools.harness.pairs import ROUTE_MEANINGS, Pair, Unusable, WrongData, first_pair, obstacle
from gpumpi.tools.harness.ranks import WORLD, exit_status, local_rank, say
from gpumpi.tools.harness.tables import Rows, section

PROGRAM = "gpumpi-info"
TRIAL_SIZE = 768 * KIB  # more than one chunk
HOST_POOLS = {"eager": pools.pinned, "staged": pools.pinned, "shared": pools.shared}
# An allocation's first send goes through the outbox, and later ones directly.
TRIAL_SENDS = 2
WRONG_DATA = "FAILED: the data arrived wrong"


@dataclass
class Findings:
    where: str
    verdicts: dict[str, str]
    route: str | None = None
    collectives: dict[str, str] = field(default_factory=dict)
    nccl: str = "not tried"


def verdict(pair: Pair, protocol: str) -> str:
    try:
        with pair.only_by(protocol) as counts:
            for _ in range(TRIAL_SENDS):
                pair.verify(pair.exchange_blocking, TRIAL_SIZE)
    except WrongData:
        return WRONG_DATA
    except Unusable as reason:
        return f"not usable: {reason}"
    notes = list(counts["fallbacks"])
    if protocol in HOST_POOLS and not all(slab.region.pinned for slab in HOST_POOLS[protocol].slabs):
        notes.append("its buffers are not pinned")
    if pair.comm.size == 1 and protocol in ("p2p", "shared"):
        notes.append("IPC was not tried" if protocol == "p2p" else "no other process opened the segment")
    return f"works ({'; '.join(notes)})" if notes else "works"


def try_collective(pair: Pair, name: str) -> str:
    call, is_right = checked_call(pair.comm, pair.device, name, TRIAL_SIZE, pair.comm)
    with counting() as counts:
        call()
    intact = all(pair.comm.allgather(is_right()))
    return ": ".join([*counts["collectives"], *counts["left_to_library"]]) if intact else WRONG_DATA


def try_nccl(pair: Pair) -> str:
    if reason := nccl_obstacle(pair.comm, pair.device):
        return f"not usable: {reason}"
    with using_nccl(True):
        way = try_collective(pair, "Allreduce")
    return "works" if way == "nccl" else way


def try_protocols() -> Findings:
    """Collective. The findings are rank 0's."""
    place, device, problem = local_rank(), None, None
    try:
        device = Device(place, TRIAL_SIZE) if WORLD.rank < 2 else None
    except gpumpi.DeviceError as error:
        problem = str(error)
    problems = WORLD.allgather(problem)
    comm = WORLD.Split(0 if device else MPI.UNDEFINED) if problems[0] is None else None
    if device is None or not comm:
        reasons = {name: obstacle(name, None) for name in PROTOCOL_NAMES}
        verdicts = {name: f"not usable: {reason}" if reason else "not tried" for name, reason in reasons.items()}
        return Findings(f"none was tried: {problems[0]}; host arrays need none", verdicts)
    pair, paired = first_pair(comm, device), comm.size == 2
    verdicts = {name: verdict(pair, name) for name in PROTOCOL_NAMES}
    collectives = {name: try_collective(pair, name) for name in ("Allreduce", "Alltoall")}
    nccl = try_nccl(pair)
    comm.Free()
    if paired:
        return Findings(
            f"tried between ranks 0 and 1: {ROUTE_MEANINGS[pair.route]}", verdicts, pair.route, collectives, nccl
        )
    why = f"on rank 1, {problems[1]}" if WORLD.size > 1 else f"`mpiexec -n 2 {PROGRAM}` tries two processes"
    return Findings(f"tried from this process to itself; {why}", verdicts, None, collectives, nccl)


def changed_settings() -> Rows:
    settings, defaults = internals.settings, internals.Settings()
    for name, text in sorted(os.environ.items()):
        attribute = name.lower().removeprefix("gpumpi_")
        if name.upper() in internals.PARSERS and getattr(settings, attribute) != getattr(defaults, attribute):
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
    by_rank = WORLD.allgather(gpumpi.stats()["fallbacks"])
    return [(f"rank {rank}", reason) for rank, reasons in enumerate(by_rank) for reason in reasons]


def selection(route: str) -> Rows:
    for row in selector.table[route]:
        ranking = ", ".join(f"{name}/{format_size(chunk_size)}" for name, chunk_size in row.ranking)
        yield "any size" if row.up_to == ANY_SIZE else f"up to {format_size(row.up_to)}", ranking or "eager"


def thresholds() -> Rows:
    yield "in turns", f"{format_size(limits.host_in_turns)} in shared memory, also without P2P"
    yield "side by side", f"{format_size(limits.host_side_by_side)} in shared memory"
    yield "between nodes", f"{format_size(limits.staged)} through the library"


def nccl_rows(found: Findings) -> Rows:
    try:
        yield "version", internals.nccl.load().version
    except gpumpi.DeviceError as error:
        yield "version", f"none: {error}"
    yield "trial", found.nccl
    yield "fast network", "yes" if internals.nccl.has_fast_network() else "no RDMA device or plug-in was found"
    for where, limit in {"between nodes": limits.nccl_between_nodes, "within a node": limits.nccl_within_node}.items():
        yield where, "never" if limit == ANY_SIZE else f"calls above {format_size(limit)}"


def report(arguments: Sequence[str] | None) -> int:
    Parser(PROGRAM, description=__doc__).parse_args(arguments)
    found = try_protocols()
    reasons = fallbacks()
    if WORLD.rank == 0:
        sections = {
            "Versions": facts.versions().items(),
            "MPI": facts.library().items(),
            "CUDA": facts.devices().items(),
            "Settings that differ from the defaults": changed_settings(),
            "Profile": profile_in_use(),
            f"Protocols ({found.where})": found.verdicts.items(),
            f"Collectives (the way that those ranks took for {format_size(TRIAL_SIZE)})": found.collectives.items(),
            "Thresholds (up to which a collective goes through the host)": thresholds(),
            "NCCL": nccl_rows(found),
            "Fallbacks": reasons,
        }
        for heading, rows in sections.items():
            say(section(heading, rows) + "\n")
        say("Selection (protocol/chunk size; a message takes the first usable one of its row)")
        for route, meaning in ROUTE_MEANINGS.items():
            heading = f"{route}: {meaning}" + " (ranks 0 and 1)" * (route == found.route)
            say(indent(section(heading, selection(route)), "  "))
    return int(WRONG_DATA in [*found.verdicts.values(), *found.collectives.values(), found.nccl])


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status: 1 if a protocol or a collective delivered wrong data."""
    return exit_status(PROGRAM, lambda: report(arguments))


if __name__ == "__main__":
    sys.exit(main())
