"""What every benchmark shares: its description, one trial of it, and the running and validating of trials."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from statistics import fmean

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import gpumpi
from gpumpi.tools.bench.errors import BenchError, together
from gpumpi.tools.bench.links import Link, open_link
from gpumpi.tools.bench.memory import Array, Memory
from gpumpi.tools.bench.queued import Nccl, finishing, open_nccl, replayed
from gpumpi.tools.bench.timing import Loop, time_between_barriers, time_each, time_loop

LARGE_MESSAGE = 8192
FRESH_DATA_ROUNDS = 2
# A prime, so that a chunk which lands in another chunk's place is noticed.
PATTERN_PERIOD = 65521
NOT_IN_PATTERN = 255


@dataclass(frozen=True)
class Figure:
    """One number of the results. Without a percentile it comes from the mean time."""

    size: int
    series: str
    unit: str
    value: float
    percentile: float | None = None


@dataclass(frozen=True)
class Arrival:
    """An array that must come to hold a `part` of the array that `sender` has at `index` in `Trial.sent`."""

    array: Array
    sender: int | None  # None stands for the sum over all ranks
    index: int
    sent_shape: tuple[int, ...]
    part: tuple[slice, ...] = ()


@dataclass(frozen=True)
class Trial:
    """A loop to time, and the arrays that it moves."""

    loop: Loop
    sent: Sequence[Array]
    received: Sequence[Arrival]
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Benchmark:
    name: str
    summary: str
    measure: Callable[["Job", int], Iterator[Figure]]
    iterations: tuple[int, int]  # by default: up to LARGE_MESSAGE, and above
    size_range: tuple[int, int] = (1, 4 << 20)
    size_meaning: str = "bytes in a message"
    forms: Sequence[str] = ()
    itemsize: int = 1  # sizes and offsets are multiples of it
    is_collective: bool = False


class Job:
    """One rank's part in a run."""

    def __init__(self, options: Namespace, memory: Memory) -> None:
        self.options, self.memory = options, memory
        self.world = MPI.COMM_WORLD
        self.rank, self.ranks = self.world.Get_rank(), self.world.Get_size()
        self.links: list[str] = ["gpumpi", *options.baseline]
        self.queue = None if options.mode == "blocking" else gpumpi.on_stream(self.world)
        if "nccl" in options.baseline:
            open_nccl()

    def is_queued(self, series: str) -> bool:
        """The baselines that go through MPI block in every mode."""
        return self.queue is not None and series.split()[0] not in {*self.options.baseline} - {"nccl"}

    def link(self, name: str) -> Link:
        if name == "nccl":
            return Nccl(self.memory, self.is_queued(name))
        link = Link(self.queue, gpumpi.MPI.Request.Waitall) if self.is_queued(name) else open_link(name, self.memory)
        link.queued = self.is_queued(name)
        return link

    def buffers(self, count: int, nbytes: int) -> list[Array]:
        return [self.memory.allocate(nbytes, self.options.offset) for _ in range(count)]

    def counts(self, size: int) -> tuple[int, int]:
        """The numbers of timed and of warm-up iterations."""
        iterations = self.options.iterations or self.options.benchmark.iterations[size > LARGE_MESSAGE]
        warmup = self.options.warmup
        return iterations, max(2, iterations // 10) if warmup is None else warmup

    def time(self, series: str, size: int, build: Callable[[], Trial]) -> dict[float | None, float]:
        """Collective: seconds for an iteration, by percentile; the mean is under None."""
        with together():
            trial = build()
        if self.is_queued(series):
            loop = replayed(trial.loop, self.memory) if self.options.mode == "graph" else trial.loop
            trial = replace(trial, loop=finishing(loop, self.memory))
        iterations, warmup = self.counts(size)
        self._load(trial, seed=0)
        seconds: dict[float | None, float]
        percentiles, is_collective = self.options.percentiles, self.options.benchmark.is_collective
        if percentiles or (is_collective and not self.is_queued(series)):
            sample = time_between_barriers if is_collective else time_each
            samples = sample(self.world, trial.loop, iterations, warmup)
            seconds = {None: fmean(samples)} | {share: float(np.percentile(samples, share)) for share in percentiles}
        else:
            seconds = {None: time_loop(self.world, trial.loop, iterations, warmup)}
        if self.options.validate:
            self._check(trial, 0, series, size)
            # The timed loop sends the same bytes again and again, which would hide stale data.
            for seed in range(1, FRESH_DATA_ROUNDS + 1):
                self._load(trial, seed)
                trial.loop(1)
                self._check(trial, seed, series, size)
        trial.close()
        if self.queue is not None:
            self.queue.synchronize()
        return seconds

    def microseconds(self, series: str, size: int, build: Callable[[], Trial], legs: int = 1) -> Iterator[Figure]:
        """The time of each of an iteration's `legs` equal parts."""
        for percentile, seconds in self.time(series, size, build).items():
            yield Figure(size, series, "us", seconds / legs * 1e6, percentile)

    def _load(self, trial: Trial, seed: int) -> None:
        if self.options.validate:
            for index, array in enumerate(trial.sent):
                self.memory.write(array, _pattern(seed, self.rank, index, array.shape).astype(array.dtype))
            for arrival in trial.received:
                arrival.array.fill(NOT_IN_PATTERN)
        self.memory.synchronize()

    def _check(self, trial: Trial, seed: int, series: str, size: int) -> None:
        with together():
            for arrival in trial.received:
                senders = range(self.ranks) if arrival.sender is None else [arrival.sender]
                parts = (_pattern(seed, sender, arrival.index, arrival.sent_shape)[arrival.part] for sender in senders)
                # The patterns are small integers, so float32 sums them exactly in any order.
                expected = sum(part.astype(arrival.array.dtype) for part in parts)
                wrong = np.flatnonzero(self.memory.read(arrival.array) != expected)
                if len(wrong):
                    what = "the sum" if arrival.sender is None else f"the data from rank {arrival.sender}"
                    raise BenchError(
                        f"validation failed for {series} at size {size}: {what} "
                        f"has {len(wrong)} wrong elements, the first at {wrong[0]}"
                    )


def arrivals(sender: int, arrays: Sequence[Array]) -> list[Arrival]:
    """Each of `arrays` receives the whole of the sender's array in the same place."""
    return [Arrival(array, sender, index, array.shape) for index, array in enumerate(arrays)]


def _pattern(seed: int, sender: int, index: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    generator = np.random.default_rng([seed, sender, index])
    return np.resize(generator.integers(0, NOT_IN_PATTERN, min(prod(shape), PATTERN_PERIOD), np.uint8), shape)
