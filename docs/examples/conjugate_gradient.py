"""Solves Poisson's equation by conjugate gradients, on a grid that is cut into one square for each rank.

mpiexec -n 2 python -m mpi4py conjugate_gradient.py --mode graph
"""

import argparse
import time
from typing import Any

import cupy as cp
import cupyx
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mode", choices=["by-hand", "blocking", "stream", "graph"], default="graph")
parser.add_argument("--size", type=int, default=256, help="cells along an edge of a rank's square")
parser.add_argument("--steps", type=int, default=800)
options = parser.parse_args()

# The starting point does not import gpumpi at all, so that its time is plain mpi4py's.
if options.mode == "by-hand":
    from mpi4py import MPI
else:
    import gpumpi
    from gpumpi import MPI  # type: ignore[no-redef]


class Solver:
    """`comm` is a communicator or a queue. The scalars stay on the GPU, so a step never needs the host."""

    def __init__(self, comm: Any, size: int) -> None:
        self.comm = comm
        self.left = comm.rank - 1 if comm.rank else MPI.PROC_NULL
        self.right = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
        self.solution, self.residual = cp.zeros((size, size)), cp.ones((size, size))
        self.direction = cp.pad(self.residual, 1)
        self.norm = self.dot(self.residual, self.residual)

    def dot(self, a: cp.ndarray, b: cp.ndarray) -> cp.ndarray:
        total = (a * b).sum(axis=1).sum(keepdims=True)
        self.comm.Allreduce(MPI.IN_PLACE, total)
        return total

    def laplacian(self, u: cp.ndarray) -> cp.ndarray:
        comm = self.comm
        requests = [comm.Irecv(u[1:-1, 0], self.left), comm.Irecv(u[1:-1, -1], self.right)]
        requests += [comm.Isend(u[1:-1, 1], self.left), comm.Isend(u[1:-1, -2], self.right)]
        vertical = 4 * u[1:-1, 1:-1] - u[:-2, 1:-1] - u[2:, 1:-1]  # this overlaps the exchange
        MPI.Request.Waitall(requests)
        return vertical - u[1:-1, :-2] - u[1:-1, 2:]

    def step(self) -> None:
        direction, product = self.direction[1:-1, 1:-1], self.laplacian(self.direction)
        length = self.norm / self.dot(direction, product)
        self.solution += length * direction
        self.residual -= length * product
        norm = self.dot(self.residual, self.residual)
        direction[...] = self.residual + norm / self.norm * direction
        self.norm[...] = norm

    def relative_residual(self) -> float:
        error = 1 - self.laplacian(cp.pad(self.solution, 1))
        return (self.dot(error, error).item() / (error.size * self.comm.size)) ** 0.5


class Side:
    """A neighbour, the columns that are exchanged with it, and the buffers through which they are staged."""

    def __init__(self, peer: int, edge: int, ghost: int, size: int) -> None:
        self.peer, self.edge, self.ghost = peer, edge, ghost
        self.outgoing, self.incoming = cupyx.empty_pinned(size), cupyx.empty_pinned(size)
        self.column = cp.empty(size)


class SolverByHand(Solver):
    """The same solver for plain mpi4py on an MPI without CUDA support. The scalars stay on the host."""

    def __init__(self, comm: Any, size: int) -> None:
        self.stream, self.copied = cp.cuda.get_current_stream(), cp.cuda.Event(disable_timing=True)
        self.total = cupyx.empty_pinned(1)
        super().__init__(comm, size)
        sides = [Side(self.left, 1, 0, size), Side(self.right, -2, -1, size)]
        self.sides = [side for side in sides if side.peer != MPI.PROC_NULL]

    def dot(self, a: cp.ndarray, b: cp.ndarray) -> np.ndarray:
        (a * b).sum(axis=1).sum(keepdims=True).get(out=self.total)  # waits for the GPU
        self.comm.Allreduce(MPI.IN_PLACE, self.total)
        return np.array(self.total[0])

    def laplacian(self, u: cp.ndarray) -> cp.ndarray:
        for side in self.sides:
            side.column[...] = u[1:-1, side.edge]  # pack
            side.column.get(out=side.outgoing, blocking=False)
        self.copied.record()
        vertical = 4 * u[1:-1, 1:-1] - u[:-2, 1:-1] - u[2:, 1:-1]  # this overlaps the exchange
        self.copied.synchronize()  # without this, MPI may send stale data
        requests = [self.comm.Irecv(side.incoming, side.peer) for side in self.sides]
        requests += [self.comm.Isend(side.outgoing, side.peer) for side in self.sides]
        MPI.Request.Waitall(requests)
        for side in self.sides:
            side.column.set(side.incoming, self.stream)
            u[1:-1, side.ghost] = side.column  # unpack
        return vertical - u[1:-1, :-2] - u[1:-1, 2:]


def make_solver(world: MPI.Intracomm) -> Solver:
    if options.mode == "by-hand":
        return SolverByHand(world, options.size)
    if options.mode == "blocking":
        return Solver(world, options.size)
    queue = gpumpi.on_stream(world)
    return Solver(queue, options.size)


def main() -> None:
    world = MPI.COMM_WORLD
    cp.cuda.Device(world.rank % cp.cuda.runtime.getDeviceCount()).use()
    with cp.cuda.Stream(non_blocking=True) as stream:
        solver = make_solver(world)
        step = solver.step
        step()  # CuPy compiles its kernels, and fills its memory pool
        if options.mode == "graph":
            stream.begin_capture()
            step()
            step = stream.end_capture().launch
        stream.synchronize()
        world.Barrier()
        start = time.perf_counter()
        for _ in range(options.steps):
            step()
        stream.synchronize()
        microseconds = (time.perf_counter() - start) / options.steps * 1e6
        residual = solver.relative_residual()
    if world.rank == 0:
        print(f"{options.mode}: {microseconds:.0f} µs a step, relative residual {residual:.1e}")


if __name__ == "__main__":
    main()
