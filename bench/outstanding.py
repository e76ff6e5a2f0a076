"""The cost of a message as more requests are outstanding, beside plain mpi4py with host arrays.

The last column is gpumpi's cost, less the growth of the MPI library's own, over gpumpi's cost in the first row.
"""

import argparse

from common import WORLD, at_least, begin, byte_count, check, end, list_of, median_us, print_row

from gpumpi.tools.bench.links import open_link
from gpumpi.tools.bench.memory import Memory

MESSAGES_TIMED = 20_000


def cost_per_message(link_name: str, memory: Memory, size: int, requests: int, messages_timed: int) -> float:
    link = open_link(link_name, memory)
    # A gap between the rows keeps them from passing for one array.
    rows = memory.allocate(requests * (size + 256)).reshape(requests, -1)[:, :size]
    rows.fill(0 if WORLD.rank else 7)
    memory.synchronize()
    messages = [(rows[index], 1 - WORLD.rank, 0) for index in range(requests)]
    sends, receives = ([], messages) if WORLD.rank else (messages, [])
    microseconds = median_us(lambda: link.finish(link.start(sends, receives)), max(3, messages_timed // requests))
    check(rows, 7)
    return microseconds / requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=list_of(byte_count), default="8,16K")
    parser.add_argument("--requests", type=list_of(at_least(1)), default="64,200,640,2000,6400")
    parser.add_argument("--messages", type=at_least(1), default=MESSAGES_TIMED, help="timed for each figure")
    args = parser.parse_args()
    memory = begin(parser)
    for size in args.sizes:
        print_row(f"# Requests of {size} bytes", "gpumpi (us)", "mpi4py (us)", "growth", "net growth")
        first = None
        for requests in args.requests:
            ours = cost_per_message("gpumpi", memory, size, requests, args.messages)
            plain = cost_per_message("mpi4py", Memory(), size, requests, args.messages)
            first = first or (ours, plain)
            print_row(requests, ours, plain, ours / first[0], (ours - max(0, plain - first[1])) / first[0])
    end()


if __name__ == "__main__":
    main()
