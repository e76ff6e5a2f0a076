"""Collectives as programs make them: a slab transpose, counts, views, halves, and the other forms of a call."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from common import WORLD, at_least, begin, byte_count, check, end, list_of, median_us, print_row

import gpumpi
from gpumpi import MPI
from gpumpi.tools.bench.memory import Array, Memory

COMM, SIZE = MPI.COMM_WORLD, WORLD.size
# A row's name, its call, the array that the call fills, and the value of each byte there.
Case = tuple[str, Callable[[], object], Array, int]


def filled(memory: Memory, nbytes: int, value: int) -> Array:
    array = memory.allocate(nbytes)
    array.fill(value)
    return array


def transposes(memory: Memory, edge: int) -> Iterator[Case]:
    """A cube of complex doubles, from slabs along its first axis to slabs along its second, and back."""
    thin = edge // SIZE
    edge, block, create = thin * SIZE, (thin, thin, thin * SIZE), MPI.C_DOUBLE_COMPLEX.Create_subarray
    of_rows = [create((thin, edge, edge), block, (0, thin * rank, 0)).Commit() for rank in range(SIZE)]
    of_columns = [create((edge, thin, edge), block, (thin * rank, 0, 0)).Commit() for rank in range(SIZE)]
    rows, columns = filled(memory, 16 * thin * edge**2, 1), filled(memory, 16 * thin * edge**2, 0)
    yield f"Alltoallw {edge}^3", partial(COMM.Alltoallw, [rows, of_rows], [columns, of_columns]), columns, 1
    rows.fill(0)
    yield f"Alltoallw {edge}^3, back", partial(COMM.Alltoallw, [columns, of_columns], [rows, of_rows]), rows, 1
    for datatype in of_rows + of_columns:
        datatype.Free()


def variants(memory: Memory, size: int) -> Iterator[Case]:
    size -= size % (4 * SIZE)
    source, target = filled(memory, 2 * size, 1), filled(memory, size, 0)
    packed, counts = source[:size], [size // SIZE] * SIZE
    floats, halves = ((packed.view(dtype), target.view(dtype)) for dtype in ("f4", "f2"))
    request = COMM.Allreduce_init(*floats, MPI.MAX)

    def restart() -> None:
        request.Start()
        request.Wait()

    calls: dict[str, Callable[[], object]] = {
        "Allreduce": partial(COMM.Allreduce, *floats, MPI.MAX),
        "Iallreduce": lambda: COMM.Iallreduce(*floats, MPI.MAX).Wait(),
        "Allreduce_init": restart,
        "Allreduce float16": partial(COMM.Allreduce, *halves, MPI.MAX),
        "Allreduce strided": partial(COMM.Allreduce, source.view("f4")[::2], floats[1], MPI.MAX),
        "Alltoallv": partial(COMM.Alltoallv, [packed, counts], [target, counts]),
    }
    for name, call in calls.items():
        target.fill(0)
        yield f"{name} {size}", call, target, 1
    request.Free()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edge", type=at_least(SIZE), default=256, help="of the cube that is transposed")
    parser.add_argument("--sizes", type=list_of(byte_count), default="1K,4M,64M")
    parser.add_argument("-i", "--iterations", type=at_least(1), default=50)
    args = parser.parse_args()
    memory = begin(parser, only_a_pair=False)
    print_row("# Call and bytes", "way", "time (us)")
    for cases in (transposes(memory, args.edge), *(variants(memory, max(size, 4 * SIZE)) for size in args.sizes)):
        for name, call, result, value in cases:
            before = Counter(gpumpi.stats()["collectives"])
            microseconds = median_us(call, args.iterations)
            check(result, value)
            print_row(name, (Counter(gpumpi.stats()["collectives"]) - before).most_common(1)[0][0], microseconds)
    end()


if __name__ == "__main__":
    main()
