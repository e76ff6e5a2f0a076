"""Bcast of a device array, against staging it by hand through a pinned and a pageable host array."""

import argparse
from functools import partial

import numpy as np
from common import WORLD, at_least, begin, byte_count, check, end, list_of, median_us, print_row

import gpumpi
from gpumpi import MPI
from gpumpi.tools.bench.memory import Array, Memory


def by_hand(memory: Memory, array: Array, host: Array) -> None:
    if WORLD.rank == 0:
        array.get(out=host)
    WORLD.Bcast(host)
    if WORLD.rank != 0:
        array.set(host)
        memory.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=list_of(byte_count), default="1K,64K,1M,16M,64M")
    parser.add_argument("-i", "--iterations", type=at_least(1), default=20)
    args = parser.parse_args()
    memory = begin(parser, only_a_pair=False)
    import cupyx

    print_row("# Size", "gpumpi (us)", "pinned (us)", "pageable (us)", "speed-up")
    for size in args.sizes:
        array = memory.allocate(size)
        steps = [partial(MPI.COMM_WORLD.Bcast, array)]
        steps += [partial(by_hand, memory, array, empty(size, np.uint8)) for empty in (cupyx.empty_pinned, np.empty)]
        times = []
        for value, step in enumerate(steps, start=1):
            array.fill(0 if WORLD.rank else value)
            times.append(median_us(step, args.iterations))
            check(array, value)
        print_row(size, *times, min(times[1:]) / times[0])
    if WORLD.rank == 0:
        paths = gpumpi.stats()["collectives"]
        print("# Broadcasts by path:", ", ".join(f"{path} {count}" for path, count in paths.items() if count))
    end()


if __name__ == "__main__":
    main()
