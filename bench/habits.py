"""Calls as programs usually make them: Sendrecv of new views, Probe before Recv, and pickled arrays.

With --plain they go through mpi4py itself, which needs a CUDA-aware library, packs by hand and uses pkl5.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy as cp
from common import MIB, WORLD, at_least, begin, byte_count, check, end, median_us, print_row

from gpumpi.tools.bench.memory import Array

REPEATS = 10


def swap_packed(comm: Any, send: Array, receive: Array, peer: int) -> None:
    landing = receive if receive.flags.c_contiguous else cp.empty_like(receive)
    send = cp.ascontiguousarray(send)
    cp.cuda.get_current_stream().synchronize()
    comm.Sendrecv(send, peer, 0, landing, peer, 0)
    if landing is not receive:
        receive[...] = landing


def swap_views(comm: Any, send: Array, receive: Array, peer: int) -> None:
    comm.Sendrecv(send, peer, 0, receive, peer, 0)


def edges(comm: Any, swap: Callable[..., None], transposed: bool, iterations: int) -> float:
    """Both edges of a block of 1024 x 1024 doubles."""
    field, peer = cp.full((1026, 1026), float(comm.rank)), 1 - comm.rank
    grid = field.T if transposed else field

    def step() -> None:
        for _ in range(REPEATS):
            swap(comm, grid[1, 1:-1], grid[-1, 1:-1], peer)
            swap(comm, grid[-2, 1:-1], grid[0, 1:-1], peer)

    time = median_us(step, iterations) / REPEATS
    check(grid[0, 1:-1], peer)
    return time


def one_way(comm: Any, send: Callable[[], None], receive: Callable[[], None], iterations: int, repeats: int) -> float:
    def step() -> None:
        for _ in range(repeats):
            for call in (receive, send) if comm.rank else (send, receive):
                call()

    return median_us(step, iterations) / 2 / repeats


def probed(comm: Any, status: Any, nbytes: int, plain: bool, iterations: int) -> float:
    """A new array, whose length the receiver learns by `Probe`."""
    stream, peer, received = cp.cuda.get_current_stream(), 1 - comm.rank, [None]

    def send() -> None:
        array = cp.empty(nbytes, "u1")
        array.fill(comm.rank + 1)
        if plain:
            stream.synchronize()
        comm.Send(array, peer)

    def receive() -> None:
        comm.Probe(peer, 0, status)
        received[0] = cp.empty(status.Get_count(), "u1")
        comm.Recv(received[0], peer)

    time = one_way(comm, send, receive, iterations, REPEATS)
    check(received[0], peer + 1)
    return time


def pickled(comm: Any, count: int, nbytes: int, iterations: int) -> float:
    arrays, peer = {key: cp.full(nbytes, comm.rank + 1, "u1") for key in range(count)}, 1 - comm.rank
    received: dict[int, Array] = {}
    time = one_way(
        comm, partial(comm.send, arrays, peer), lambda: received.update(comm.recv(source=peer)), iterations, 1
    )
    check(received[count - 1], peer + 1)
    return time


def without_arrays(comm: Any, iterations: int) -> float:
    message, peer = {"step": 1, "sizes": [(1, 2), (3, 4)]}, 1 - comm.rank
    return one_way(comm, partial(comm.send, message, peer), partial(comm.recv, source=peer), iterations, REPEATS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="time mpi4py instead of gpumpi")
    parser.add_argument("--large", type=byte_count, default=64 * MIB, help="bytes of the large object (default: 64M)")
    parser.add_argument("-i", "--iterations", type=at_least(1), default=50)
    options = parser.parse_args()
    begin(parser)
    package, iterations = "mpi4py" if options.plain else "gpumpi", options.iterations
    MPI = importlib.import_module(f"{package}.MPI")
    comm, swap = MPI.COMM_WORLD, swap_packed if options.plain else swap_views
    objects = importlib.import_module("mpi4py.util.pkl5").Intracomm(WORLD) if options.plain else comm
    print_row("# Case", f"{package} (us)")
    print_row("two Sendrecv of rows", edges(comm, swap, False, iterations))
    print_row("two Sendrecv of columns", edges(comm, swap, True, iterations))
    for name, nbytes in (("16 KiB", 16 << 10), ("1 MiB", MIB)):
        print_row(f"Probe and Recv, {name}", probed(comm, MPI.Status(), nbytes, options.plain, iterations))
    print_row("object, 100 arrays of 4 KiB", pickled(objects, 100, 4096, iterations))
    print_row(f"object, one of {options.large / MIB:g} MiB", pickled(objects, 1, options.large, min(iterations, 20)))
    print_row("object without arrays", without_arrays(comm, iterations))
    end()


if __name__ == "__main__":
    main()
