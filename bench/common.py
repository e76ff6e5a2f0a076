"""What the programs in this folder share. Start them with `python -m mpi4py`, so that a failure ends every rank."""

import argparse
import statistics
import sys
from collections.abc import Callable
from itertools import repeat

from mpi4py import MPI

from gpumpi.tools.bench.context import describe_hardware, traffic
from gpumpi.tools.bench.errors import BenchError
from gpumpi.tools.bench.memory import Array, Memory, open_memory
from gpumpi.tools.bench.options import at_least, byte_count, list_of
from gpumpi.tools.bench.report import print_closing
from gpumpi.tools.bench.timing import time_each

__all__ = ["MIB", "WORLD", "at_least", "begin", "byte_count", "check", "end", "list_of", "median_us", "print_row"]

MIB = 1 << 20
WORLD = MPI.COMM_WORLD


def begin(parser: argparse.ArgumentParser, only_a_pair: bool = True) -> Memory:
    """Collective: check the number of ranks, choose this rank's GPU and print the heading."""
    if WORLD.size < 2 or (only_a_pair and WORLD.size > 2):
        parser.error(f"needs {'exactly' if only_a_pair else 'at least'} 2 ranks, not {WORLD.size}")
    try:
        memory = open_memory("D")
    except BenchError as error:
        parser.error(str(error))
    if WORLD.rank == 0:
        print(f"# {str(parser.description).splitlines()[0]}")
        print(f"# {WORLD.size} ranks, {describe_hardware(memory)['gpu']['name']}, {MPI.get_vendor()[0]}")
    return memory


def end() -> None:
    """Collective."""
    messages, fallbacks = traffic()
    if WORLD.rank == 0:
        print_closing(messages, fallbacks, validated=True)


def print_row(first: object, *others: float | str) -> None:
    if WORLD.rank == 0:
        cells = (f"{cell:>16}" if isinstance(cell, str) else f"{cell:16.2f}" for cell in others)
        print(f"{first!s:32}", *cells, flush=True)


def median_us(step: Callable[[], object], iterations: int) -> float:
    """Collective: the median microseconds until every rank has finished `step`."""

    def loop(count: int) -> None:
        for _ in repeat(None, count):
            step()
            WORLD.Barrier()

    return statistics.median(time_each(WORLD, loop, iterations, warmup=2)) * 1e6


def check(array: Array, value: int) -> None:
    """By reductions, which take no large temporary; and in parts, since CuPy's quick ones stop at 2**31 elements."""
    for start in range(0, len(array), 1024 * MIB):
        part = array[start : start + 1024 * MIB]
        if part.size and not int(part.min()) == int(part.max()) == value:
            sys.exit(f"rank {WORLD.rank}: validation failed: an array of {array.nbytes} bytes is not all {value}")
