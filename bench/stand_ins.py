"""Files, packing and windows with device arrays, beside the same calls staged by hand through a pinned array."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cupy as cp
import cupyx
from common import at_least, begin, byte_count, check, end, list_of, median_us, print_row

from gpumpi import MPI
from gpumpi.tools.bench.memory import Array

Call = Callable[[Array], object]


def calls(file: MPI.File, window: MPI.Win, packed: bytearray) -> dict[str, tuple[Call, bool]]:
    """Each with whether it writes to its array."""
    peer = 1 - MPI.COMM_WORLD.rank

    def fenced(call: Callable[[Array, int], None], array: Array) -> None:
        call(array, peer)
        window.Fence()

    return {
        "Write_at": (lambda array: file.Write_at(0, array), False),
        "Read_at": (lambda array: file.Read_at(0, array), True),
        "Pack": (lambda array: MPI.BYTE.Pack(array, packed, 0, MPI.COMM_SELF), False),
        "Unpack": (lambda array: MPI.BYTE.Unpack(packed, 0, array, MPI.COMM_SELF), True),
        "Put and Fence": (partial(fenced, window.Put), False),
        "Get and Fence": (partial(fenced, window.Get), True),
    }


def compare(call: Call, writes: bool, size: int, iterations: int) -> tuple[float, float]:
    array, host = cp.full(size, 0 if writes else 7, "u1"), cupyx.empty_pinned(size, "u1")

    def by_hand() -> None:
        call(host if writes else array.get(out=host))
        if writes:
            array.set(host)
            cp.cuda.get_current_stream().synchronize()

    ours = median_us(lambda: call(array), iterations)
    check(array, 7)
    return ours, median_us(by_hand, iterations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=list_of(byte_count), default=[16 << 10, 64 << 20])
    parser.add_argument("--folder", type=Path, help="where the file is written (default: the temporary folder)")
    parser.add_argument("-i", "--iterations", type=at_least(1), default=10)
    options = parser.parse_args()
    begin(parser)
    print_row("# Call, bytes", "gpumpi (us)", "by hand (us)")
    for size in options.sizes:
        with tempfile.NamedTemporaryFile(dir=options.folder) as scratch:
            file, window = (
                MPI.File.Open(MPI.COMM_SELF, scratch.name, MPI.MODE_RDWR),
                MPI.Win.Allocate(size, comm=MPI.COMM_WORLD),
            )
            window.Fence()
            for name, (call, writes) in calls(file, window, bytearray(size)).items():
                print_row(f"{name}, {size}", *compare(call, writes, size, options.iterations))
            window.Free()
            file.Close()
    end()


if __name__ == "__main__":
    main()
