"""One message with host_copy= on one side, against the same message and then a separate copy to the host."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
from common import MIB, WORLD, at_least, begin, byte_count, check, end, median_us, print_row

import gpumpi
from gpumpi import MPI
from gpumpi.tools.bench.memory import Array


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=byte_count, default=64 * MIB)
    parser.add_argument("-i", "--iterations", type=at_least(1), default=20)
    args = parser.parse_args()
    memory = begin(parser)
    import cupyx

    array = memory.allocate(args.size)
    transfer = partial(MPI.COMM_WORLD.Recv if WORLD.rank else MPI.COMM_WORLD.Send, array, 1 - WORLD.rank)
    print_row(f"# {args.size} bytes", "no copy (us)", "host_copy (us)", "separate (us)", "speed-up")
    for copier, side in enumerate(("send", "receive")):
        for library in (gpumpi, cupyx):
            host = library.empty_pinned(args.size, np.uint8)

            def transfer_then_copy(host: Array = host) -> None:
                transfer()
                array.get(out=host)

            steps: list[Callable[[], None]] = [transfer, partial(transfer, host_copy=host), transfer_then_copy]
            times = []
            for value, step in enumerate(steps, start=1):
                host.fill(0)
                array.fill(0 if WORLD.rank else value)
                times.append(median_us(step if WORLD.rank == copier else transfer, args.iterations))
                check(array, value)
                if WORLD.rank == copier and step is not transfer:
                    check(host, value)
            print_row(f"{side}, {library.__name__}.empty_pinned", *times, times[2] / times[1])
    end()


if __name__ == "__main__":
    main()
