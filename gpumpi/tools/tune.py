"""Measure the protocols, chunk sizes and collectives between two ranks, and write the best into gpumpi's profile.

Run it as `mpiexec -n 2 gpumpi-tune`, once for each placement of ranks that matters: a run tunes the route between
its two ranks, and keeps what the profile says about the others.
"""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

from tqdm import tqdm

from gpumpi import DeviceError, SettingError
from gpumpi.tools import thresholds
from gpumpi.tools.harness import internals
from gpumpi.tools.harness.arguments import Parser, at_least, byte_count
from gpumpi.tools.harness.internals import ANY_SIZE, BUILT_IN, KIB, MIB, Profile, format_size, profile, value_at
from gpumpi.tools.harness.memory import Device
from gpumpi.tools.harness.nccl import nccl_obstacle
from gpumpi.tools.harness.pairs import ROUTE_MEANINGS, Pair, Unusable, WrongData, first_pair
from gpumpi.tools.harness.ranks import WORLD, Refusal, exit_status, local_rank, refusing, say, together
from gpumpi.tools.harness.tables import section
from gpumpi.tools.harness.timing import ping_pong_latency

PROGRAM = "gpumpi-tune"
SMALLEST_SIZE, LARGEST_SIZE = 2 * internals.ALWAYS_EAGER, 64 * MIB
# A larger eager message lands in pageable memory. A ping-pong, which reuses one warm landing, hides what that costs.
LARGEST_EAGER = 32 * KIB
SMALLEST_CHUNK = 32 * KIB
ROUND_SECONDS = 0.008
# Once the best message takes this long, the pipeline is full, and larger ones would only cost time.
SLOW_SECONDS = 0.02
MARGIN = 0.05
T = TypeVar("T")


class Choice(NamedTuple):
    protocol: str
    chunk_size: int | None = None


# For one message size: each choice's one-way seconds in each round.
Timings = Mapping[Choice, Sequence[float]]


def wins_clearly(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Noise only ever adds time, so the challenger's usual round must beat the holder's best."""
    return median(challenger) < (1 - MARGIN) * min(holder)


def built_in_chunk(protocol: str, size: int) -> int | None:
    return value_at(BUILT_IN.chunks[protocol], size) if protocol in BUILT_IN.chunks else None


def choices(protocol: str, size: int) -> list[Choice]:
    """The built-in chunk size, and those near it that cut this message differently."""
    usual = built_in_chunk(protocol, size)
    if usual is None:
        return [Choice(protocol)] if size <= LARGEST_EAGER else []
    largest = min(size, max(each.largest_chunk for each in internals.PROTOCOLS if each.name == protocol))
    near = {min(int(usual * factor), largest) for factor in (0.25, 0.5, 2, 4)} - {min(usual, largest)}
    return [Choice(protocol, chunk) for chunk in (usual, *sorted(near)) if chunk >= SMALLEST_CHUNK]


def best_choices(size: int, timings: Timings) -> dict[str, Choice]:
    """For each protocol that was measured."""
    best = {}
    for protocol in dict.fromkeys(choice.protocol for choice in timings):
        quickest = min((each for each in timings if each.protocol == protocol), key=lambda each: median(timings[each]))
        usual = Choice(protocol, built_in_chunk(protocol, size))
        best[protocol] = quickest if usual not in timings or wins_clearly(timings[quickest], timings[usual]) else usual
    return best


def ranking(route: str, size: int, timings: Timings) -> tuple[str, ...]:
    """The built-in order, in which measured protocols trade places where one wins clearly."""
    seconds = {protocol: timings[choice] for protocol, choice in best_choices(size, timings).items()}
    rows = BUILT_IN.routes[route]
    usual = list(dict.fromkeys([*value_at(rows, size), *value_at(rows, ANY_SIZE), "eager"]))
    left, order = [name for name in usual if name in seconds], []
    while left:
        quickest = min(left, key=lambda name: median(seconds[name]))
        order.append(next(name for name in left if not wins_clearly(seconds[quickest], seconds[name])))
        left.remove(order[-1])
    # What could not be measured this time keeps its place: another job may be able to use it.
    places = iter(order)
    names = [next(places) if name in seconds else name for name in usual]
    return tuple(name for name in names if name != "eager" or order[:1] == ["eager"])


def stands_for_larger(size: int, timings: Timings) -> bool:
    return size >= LARGEST_SIZE or (size >= MIB and min(map(min, timings.values())) > SLOW_SECONDS)


def spread(measured: Mapping[int, T], beyond: profile.BySize[T], results: Mapping[int, Timings]) -> profile.BySize[T]:
    """Each value holds up to halfway to the next size. Past a ladder that was cut short, `beyond` does."""
    rows = [(size if size == LARGEST_EAGER else size * 3 // 2, value) for size, value in measured.items()]
    if stands_for_larger(max(measured), results[max(measured)]):
        rows[-1] = (ANY_SIZE, rows[-1][1])
    rows += [row for row in beyond if row[0] > rows[-1][0]]
    return tuple(row for row, after in zip(rows, [*rows[1:], None], strict=True) if not after or after[1] != row[1])


def tuned(base: Profile, route: str, results: Mapping[int, Timings]) -> Profile:
    """`base`, with what was measured on this route."""
    rankings = {size: ranking(route, size, timings) for size, timings in results.items()}
    routes = base.routes | {route: spread(rankings, (BUILT_IN.routes | base.routes)[route], results)}
    best = {size: best_choices(size, timings) for size, timings in results.items()}
    chunks = dict(base.chunks)
    for protocol, rows in (BUILT_IN.chunks | base.chunks).items():
        # All routes share a protocol's chunk sizes, and these two matter most between nodes.
        if protocol in ("staged", "aware") and route != "network" and "network" in base.routes:
            continue
        if found := {size: each[protocol].chunk_size or 0 for size, each in best.items() if protocol in each}:
            chunks[protocol] = spread(found, rows, results)
    return dataclasses.replace(base, routes=routes, chunks=chunks)


class Meter:
    """Every method is collective, and gives the same on both ranks."""

    def __init__(self, pair: Pair, rounds: int) -> None:
        self.pair, self.rounds = pair, rounds
        self.left_out: dict[str, str] = {}
        for protocol in internals.PROTOCOL_NAMES:
            try:
                with refusing(f"{protocol} delivered wrong data", WrongData), pair.only_by(protocol):
                    pair.verify(pair.exchange_blocking, SMALLEST_SIZE)
            except Unusable as reason:
                self.left_out[protocol] = str(reason)
        self.protocols = [protocol for protocol in internals.PROTOCOL_NAMES if protocol not in self.left_out]
        if self.protocols == ["eager"]:
            reasons = "; ".join(f"{protocol}: {reason}" for protocol, reason in self.left_out.items())
            raise Refusal(f"only eager is usable, so there is nothing to choose ({reasons})")

    def time(self, choice: Choice, size: int, iterations: int) -> float | None:
        """None if another protocol carried any of the data."""
        outgoing, incoming = self.pair.device.outgoing[:size], self.pair.device.incoming[:size]
        try:
            with self.pair.only_by(*choice):
                return ping_pong_latency(self.pair.comm, outgoing, incoming, iterations, warmup=1)
        except Unusable as reason:
            self.left_out.setdefault(choice.protocol, f"at {format_size(size)}, {reason}")
            return None

    def measure(self, size: int) -> Timings:
        # The first run also grows the pools, so it only sets the number of iterations.
        first = {each: self.time(each, size, 2) for name in self.protocols for each in choices(name, size)}
        iterations = {each: math.ceil(ROUND_SECONDS / (2 * seconds)) for each, seconds in first.items() if seconds}
        timings: dict[Choice, list[float]] = {choice: [] for choice in iterations}
        # In turns, so that a slow spell of the machine hits all choices alike.
        for _ in range(self.rounds):
            for choice in list(timings):
                if seconds := self.time(choice, size, iterations[choice]):
                    timings[choice].append(seconds)
                else:
                    del timings[choice]
        return timings

    def climb(self, sizes: Iterable[int]) -> dict[int, Timings]:
        results, finished = {}, False
        for size in sizes:
            if not finished and (timings := self.measure(size)):
                results[size], finished = timings, stands_for_larger(size, timings)
        if not results:
            raise Refusal("no protocol carried its data; gpumpi-info says why")
        return results


def summary(route: str, results: Mapping[int, Timings], protocols: Sequence[str]) -> str:
    rows = []
    for size, timings in results.items():
        best = best_choices(size, timings)
        cells = dict.fromkeys(protocols, "-")
        for name, choice in best.items():
            chunked = f"({format_size(choice.chunk_size)}) " if choice.chunk_size and choice.chunk_size < size else ""
            cells[name] = f"{chunked}{median(timings[choice]) * 1e6:.1f}"
        selected = next(name for name in ranking(route, size, timings) if name in best)
        rows.append([format_size(size), *cells.values(), selected])
    heading = "One-way latency in microseconds, after the chunk size where there are several chunks:"
    return section(heading, rows, ["size", *protocols, "selected"], "right")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    loaded = profile.chosen_path(internals.settings.profile) or profile.default_path()
    parser, size = Parser(PROGRAM, description=__doc__), partial(byte_count, least=SMALLEST_SIZE, most=LARGEST_SIZE)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=loaded, metavar="PATH", help="the profile (default: %(default)s)")
    add("-m", "--max-size", type=size, default=LARGEST_SIZE, metavar="SIZE", help="largest message (default: 64M)")
    add("-r", "--rounds", type=at_least(1), default=5, metavar="N", help="timings of each choice (default: 5)")
    return parser.parse_args(arguments)


def base_profile(path: Path, hardware: dict[str, str]) -> Profile:
    """What is kept of the file that is there."""
    try:
        existing = profile.read(path)
    except FileNotFoundError:
        return Profile(hardware=hardware)
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} is no profile ({error}), and was left alone: move it, or use -o") from None
    if all(value.casefold() == hardware[key].casefold() for key, value in existing.hardware.items()):
        return dataclasses.replace(existing, hardware=hardware)
    return Profile(hardware=hardware)


def check_output(path: Path, hardware: dict[str, str]) -> None:
    base_profile(path, hardware)
    folder = next(each for each in path.resolve().parents if each.exists())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Refusal(f"cannot write {path}: {folder} is not writable")


def run(options: argparse.Namespace) -> None:
    if WORLD.size != 2:
        raise Refusal(f"it needs 2 ranks, not {WORLD.size}: run `mpiexec -n 2 {PROGRAM}`")
    leads, place, path = WORLD.rank == 0, local_rank(), options.output.expanduser()
    with together(), refusing("it needs a GPU for each rank", DeviceError):
        device = Device(place, options.max_size)
    hardware = internals.hardware_of(device.hardware.name)
    with together(name_ranks=False):
        if leads:
            check_output(path, hardware)
    pair = first_pair(WORLD, device)
    meter = Meter(pair, options.rounds)
    sizes = [SMALLEST_SIZE << step for step in range((options.max_size // SMALLEST_SIZE).bit_length())]
    say(f"Route {pair.route} ({ROUTE_MEANINGS[pair.route]}) on {', '.join(hardware.values())}")
    with tqdm(sizes, desc="measuring", unit="size", disable=not leads) as progress:
        results = meter.climb(progress)
    crossing = thresholds.measure(pair, options.max_size, options.rounds)
    obstacle = nccl_obstacle(pair.comm, device)
    nccl = None if obstacle else thresholds.measure_nccl(pair, options.max_size, options.rounds)
    say(summary(pair.route, results, meter.protocols))
    for protocol, reason in meter.left_out.items():
        say(f"Left out {protocol}: {reason}")
    say(crossing.summary() if crossing else "Left out the collectives: they have only one way here")
    say(nccl.summary() if nccl else f"Left out NCCL: {obstacle}")
    with together(name_ranks=False), refusing(f"cannot write {path}", OSError, SettingError):
        if leads:
            # Read anew: a run on another route may have written it meanwhile.
            result = tuned(base_profile(path, hardware), pair.route, results)
            found_limits = {
                each.name: each.limit() for each in (crossing, nccl if nccl and nccl.is_conclusive() else None) if each
            }
            profile.save(dataclasses.replace(result, collectives=result.collectives | found_limits), path)
    found = path.resolve() == profile.default_path().resolve() and internals.settings.profile is None
    say(f"Wrote {path}" + ("" if found else f"; it applies with GPUMPI_PROFILE={path}"))


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status, which is the same on every rank."""
    return exit_status(PROGRAM, lambda: run(parse(arguments)))


if __name__ == "__main__":
    sys.exit(main())
