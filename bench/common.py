"""What the programs in this folder share. Start them with `python -m mpi4py`, so that a failure ends every rank."""

# ruff: noqa: F401  (the programs take the harness from here)
import statistics
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from itertools import repeat

from gpumpi import MPI
from gpumpi.tools.harness.arguments import at_least, byte_count, list_of
from gpumpi.tools.harness.counting import closing_line, counted, counting
from gpumpi.tools.harness.facts import hardware
from gpumpi.tools.harness.memory import Array, Memory, open_memory
from gpumpi.tools.harness.ranks import WORLD, Refusal, plain, say
from gpumpi.tools.harness.tables import Table
from gpumpi.tools.harness.timing import Call, time_each

MIB, PEER = 1 << 20, 1 - WORLD.rank
byte_counts, counts = list_of(byte_count), list_of(at_least(1))


def begin(parser: ArgumentParser, iterations: int = 0, only_a_pair: bool = True) -> tuple[Namespace, Memory]:
    """Collective: read the options, check the number of ranks, choose this rank's GPU and print the heading."""
    if iterations:
        parser.add_argument("-i", "--iterations", type=at_least(1), default=iterations)
    options = parser.parse_args()
    if WORLD.size < 2 or (only_a_pair and WORLD.size > 2):
        parser.error(f"needs {'exactly' if only_a_pair else 'at least'} 2 ranks, not {WORLD.size}")
    try:
        memory = open_memory("D")
    except Refusal as refusal:
        parser.error(str(refusal))
    say(f"# {str(parser.description).splitlines()[0]}")
    say(f"# {WORLD.size} ranks, {hardware(memory)['gpu']['name']}, {MPI.get_vendor()[0]}")
    return options, memory


def end() -> None:
    """Collective."""
    totals = counted(WORLD)
    say(f"# Validation passed\n{closing_line(totals['messages'], totals['fallbacks'])}")


def median_us(step: Call, iterations: int) -> float:
    """Collective: the median microseconds until every rank has finished `step`."""

    def loop(count: int) -> None:
        for _ in repeat(None, count):
            step()
            WORLD.Barrier()

    return statistics.median(time_each(WORLD, loop, iterations, warmup=2)) * 1e6


def by_hand(memory: Memory, call: Callable[[Array], object], array: Array, host: Array, writes: bool) -> None:
    """Makes the call on `host` in place of the device array, which it either reads or writes."""
    call(host if writes else array.get(out=host))
    if writes:
        array.set(host)
        memory.synchronize()


def check(array: Array, value: int) -> None:
    """By reductions, which take no large temporary; and in parts, since CuPy's quick ones stop at 2**31 elements."""
    for start in range(0, len(array), 1024 * MIB):
        part = array[start : start + 1024 * MIB]
        if len(part) and not int(part.min()) == int(part.max()) == value:
            sys.exit(f"rank {WORLD.rank}: validation failed: an array of {array.nbytes} bytes is not all {value}")
