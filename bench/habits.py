"""Calls as programs usually make them: Sendrecv of new views, Probe before Recv, and pickled arrays.

With --plain they go through mpi4py itself, which needs a CUDA-aware library, packs by hand and uses pkl5.
"""

import inspect
from argparse import ArgumentParser
from functools import partial

import cupy as cp
from common import MIB, MPI, PEER, WORLD, Array, Call, Table, begin, byte_count, check, end, median_us, plain
from mpi4py.util import pkl5

REPEATS = 10

parser = ArgumentParser(description=__doc__)
parser.add_argument("--plain", action="store_true", help="time mpi4py instead of gpumpi")
parser.add_argument("--large", type=byte_count, default="64M", help="bytes of the large object (default: 64M)")
options, memory = begin(parser, iterations=50)
comm, status = (plain(WORLD), plain(MPI.Status)()) if options.plain else (WORLD, MPI.Status())
objects = pkl5.Intracomm(comm) if options.plain else WORLD
# gpumpi has wrapped pkl5's method too.
send_object = partial(inspect.unwrap(pkl5.Comm.send), objects) if options.plain else WORLD.send


def swap_packed(send: Array, receive: Array) -> None:
    landing = receive if receive.flags.c_contiguous else cp.empty_like(receive)
    send = cp.ascontiguousarray(send)
    memory.synchronize()
    comm.Sendrecv(send, PEER, 0, landing, PEER, 0)
    if landing is not receive:
        receive[...] = landing


def swap_views(send: Array, receive: Array) -> None:
    comm.Sendrecv(send, PEER, 0, receive, PEER, 0)


def edges(transposed: bool) -> float:
    """Both edges of a block of 1024 x 1024 doubles."""
    field, swap = cp.full((1026, 1026), float(WORLD.rank)), swap_packed if options.plain else swap_views
    grid = field.T if transposed else field

    def step() -> None:
        for _ in range(REPEATS):
            swap(grid[1, 1:-1], grid[-1, 1:-1])
            swap(grid[-2, 1:-1], grid[0, 1:-1])

    time = median_us(step, options.iterations) / REPEATS
    check(grid[0, 1:-1], PEER)
    return time


def one_way(send: Call, receive: Call, repeats: int = REPEATS, iterations: int = options.iterations) -> float:
    calls = ((receive, send) if WORLD.rank else (send, receive)) * repeats

    def step() -> None:
        for call in calls:
            call()

    return median_us(step, iterations) / len(calls)


def probed(nbytes: int) -> float:
    """A new array, whose length the receiver learns by `Probe`."""
    received, value, must_wait = [None], WORLD.rank + 1, options.plain

    def send() -> None:
        array = cp.empty(nbytes, "u1")
        array.fill(value)
        if must_wait:
            memory.synchronize()
        comm.Send(array, PEER)

    def receive() -> None:
        comm.Probe(PEER, 0, status)
        received[0] = array = cp.empty(status.Get_count(), "u1")
        comm.Recv(array, PEER)

    time = one_way(send, receive)
    check(received[0], PEER + 1)
    return time


def pickled(count: int, nbytes: int, iterations: int) -> float:
    send = partial(send_object, {key: cp.full(nbytes, WORLD.rank + 1, "u1") for key in range(count)}, PEER)
    received: dict[int, Array] = {}
    time = one_way(send, lambda: received.update(objects.recv(source=PEER)), 1, iterations)
    check(received[count - 1], PEER + 1)
    return time


table = Table("Case", "mpi4py (us)" if options.plain else "gpumpi (us)")
table.add("two Sendrecv of rows", edges(transposed=False))
table.add("two Sendrecv of columns", edges(transposed=True))
table.add("Probe and Recv, 16 KiB", probed(16 << 10))
table.add("Probe and Recv, 1 MiB", probed(MIB))
table.add("object, 100 arrays of 4 KiB", pickled(100, 4096, options.iterations))
table.add(f"object, one of {options.large / MIB:g} MiB", pickled(1, options.large, min(options.iterations, 20)))
message = {"step": 1, "sizes": [(1, 2), (3, 4)]}
table.add("object without arrays", one_way(partial(comm.send, message, PEER), partial(comm.recv, source=PEER)))
end()
