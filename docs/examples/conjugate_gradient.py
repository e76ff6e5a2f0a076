"""Solves Poisson's equation by conjugate gradients, on a grid that is cut into one square for each rank.

mpiexec -n 2 python -m mpi4py conjugate_gradient.py --mode graph
"""

import argparse
import time
from typing import Any

import cupy as cp

import gpumpi
from gpumpi import MPI


class Solver:
    """`comm` is a communicator or a queue. The scalars stay on the GPU, so a step never needs the host."""

    def __init__(self, comm: Any, size: int) -> None:
        self.comm = comm
        self.left = comm.rank - 1 if comm.rank else MPI.PROC_NULL
        self.right = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
        self.solution, self.residual = cp.zeros((size, size)), cp.ones((size, size))
        self.direction = cp.pad(self.residual, 1)
        self.norm = cp.zeros(1)
        self.norm[...] = self.dot(self.residual, self.residual)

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["blocking", "stream", "graph"], default="graph")
    parser.add_argument("--size", type=int, default=256, help="cells along an edge of a rank's square")
    parser.add_argument("--steps", type=int, default=800)
    options = parser.parse_args()

    world = MPI.COMM_WORLD
    cp.cuda.Device(world.rank % cp.cuda.runtime.getDeviceCount()).use()
    with cp.cuda.Stream(non_blocking=True) as stream:
        solver = Solver(world if options.mode == "blocking" else gpumpi.on_stream(world), options.size)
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
