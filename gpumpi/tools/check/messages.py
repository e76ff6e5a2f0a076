"""Trials of each protocol on each route."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import KIB, settings
from gpumpi.tools import trials
from gpumpi.tools.bench.timing import time_loop
from gpumpi.tools.check.findings import UNUSABLE, WORKS, WRONG_DATA, Outcome, Trial

TABLE = "Messages"
SMALL = 8 * KIB  # anything up to half of this is `eager`, whatever is asked for
REPEATS = 10
# Each form makes a buffer from the first bytes of some memory, and says which of those bytes it holds.
Form = Callable[[MPI.buffer, int], tuple[Any, slice]]


def whole(memory: MPI.buffer, nbytes: int) -> tuple[Any, slice]:
    return memory[:nbytes], np.s_[:nbytes]


def unaligned(memory: MPI.buffer, nbytes: int) -> tuple[Any, slice]:
    return memory[3:nbytes], np.s_[3:nbytes]


def in_two_parts(memory: MPI.buffer, nbytes: int) -> tuple[Any, slice]:
    return gpumpi.Segments([memory[: nbytes // 2], memory[nbytes // 2 : nbytes]]), np.s_[:nbytes]


def with_gaps(memory: MPI.buffer, nbytes: int) -> tuple[Any, slice]:
    return [memory, nbytes // 2, every_other_byte], np.s_[:nbytes:2]


every_other_byte = MPI.BYTE.Create_resized(0, 2)


@dataclass(frozen=True)
class Pair:
    comm: MPI.Intracomm
    ranks: list[int]  # in COMM_WORLD
    route: str
    device: trials.Device

    @property
    def other(self) -> int:
        return self.comm.size - 1 - self.comm.rank

    def delivers(self, exchange: Callable[[Any, Any], object], form: Form, nbytes: int) -> bool:
        """Whether new random bytes arrive both ways, and nothing between them is written."""
        seeds = self.comm.allgather(np.random.SeedSequence().entropy)
        mine, theirs = (
            np.frombuffer(np.random.default_rng(seeds[rank]).bytes(nbytes), np.uint8)
            for rank in (self.comm.rank, self.other)
        )
        (source, _), (target, written) = form(self.device.outgoing, nbytes), form(self.device.incoming, nbytes)
        expected = ~theirs
        self.device.gpu.copy_and_wait(self.device.incoming.address, expected.ctypes.data, nbytes)
        self.device.load(mine)
        exchange(source, target)
        expected[written] = theirs[written]
        return all(self.comm.allgather(self.device.holds(expected)))

    def outcome(self, exchange: Callable[[Any, Any], object], forms: tuple[Form, ...], largest: int) -> Outcome:
        """The first form is timed too."""
        for nbytes in (8, SMALL, largest):
            for form in forms:
                if not self.delivers(exchange, form, nbytes):
                    return Outcome(WRONG_DATA, f"{nbytes} bytes, {form.__name__.replace('_', ' ')}", [self.ranks])

        def seconds(nbytes: int) -> float:
            source, target = (forms[0](memory, nbytes)[0] for memory in (self.device.outgoing, self.device.incoming))
            return time_loop(self.comm, partial(repeat, partial(exchange, source, target)), REPEATS, warmup=1)

        carried = len(range(largest)[forms[0](self.device.outgoing, largest)[1]])
        return Outcome(WORKS, "", [self.ranks], "", seconds(SMALL) * 1e6, carried / seconds(largest) / 1e9)

    def exchange(self, source: Any, target: Any) -> None:
        MPI.Request.Waitall([self.comm.Irecv(target, self.other), self.comm.Isend(source, self.other)])

    def exchange_blocking(self, source: Any, target: Any) -> None:
        self.comm.Sendrecv(source, self.other, 0, target, self.other)


def repeat(step: Callable[[], object], count: int) -> None:
    for _ in range(count):
        step()


def try_protocol(pair: Pair, protocol: str, forms: tuple[Form, ...], direct: bool, largest: int) -> Outcome:
    obstacle = trials.obstacle(protocol, pair.route) or ("GPUMPI_DIRECT is off" if direct > settings.direct else None)
    if reason := next(filter(None, pair.comm.allgather(obstacle)), None):
        return Outcome(UNUSABLE, reason, [pair.ranks])
    with trials.trying(pair.comm, protocol) as traffic:
        if direct:  # only from an allocation's second send on
            pair.exchange(pair.device.outgoing[:SMALL], pair.device.incoming[:SMALL])
        before = gpumpi.stats()["p2p"]["direct"]
        outcome = pair.outcome(pair.exchange, forms, largest)
    went_direct = all(pair.comm.allgather(gpumpi.stats()["p2p"]["direct"] > before))
    if protocol != "eager" and traffic.nbytes["eager"] < largest:
        del traffic.nbytes["eager"]  # the smallest messages
    if outcome.status == WORKS and (detour := traffic.detour(protocol)):
        return Outcome(UNUSABLE, detour, [pair.ranks])
    if outcome.status == WORKS and direct and not went_direct:
        return Outcome(UNUSABLE, "; ".join(["the outbox carried the data", *traffic.fallbacks]), [pair.ranks])
    return outcome


def without(protocol: str) -> str:
    return f"GPUMPI_PROTOCOLS=^{protocol}"


# The protocol of each row, the forms that take that path, and the setting that avoids it.
ROWS: dict[str, tuple[str, tuple[Form, ...], str | None]] = {
    "eager": ("eager", (whole, unaligned), None),
    "staged": ("staged", (whole, unaligned), without("staged")),
    "shared": ("shared", (whole, unaligned), without("shared")),
    "p2p, outbox": ("p2p", (in_two_parts,), without("p2p")),
    "p2p, direct": ("p2p", (whole, unaligned), "GPUMPI_DIRECT=off"),
    "aware": ("aware", (whole, unaligned), without("aware")),
}


def message_trials(pairs: dict[str, list[Pair]], largest: int) -> Iterator[Trial]:
    """`pairs` has every route of the job, with those pairs that this rank belongs to."""
    every_other_byte.Commit()

    def trial(row: str, route: str, setting: str | None, attempt: Callable[[Pair], Outcome]) -> Trial:
        return Trial(TABLE, row, route, setting, lambda: map(attempt, pairs[route]), row not in ROWS)

    for row, (protocol, forms, setting) in ROWS.items():
        attempt = partial(try_protocol, protocol=protocol, forms=forms, direct="direct" in row, largest=largest)
        routes = [route for route in pairs if route != "network" or protocol not in ("shared", "p2p")]
        yield from (trial(row, route, setting, attempt) for route in routes)
    for route in pairs:
        yield trial("strided", route, None, lambda pair: pair.outcome(pair.exchange, (with_gaps,), largest // 8))
        yield trial(
            "blocking",
            route,
            "GPUMPI_STANDBY=off",
            lambda pair: pair.outcome(pair.exchange_blocking, (whole, with_gaps), largest),
        )
