"""Failures that end every rank together, so that none is left waiting for another."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI


class BenchError(Exception):
    """The benchmark cannot go on. Raise it on all ranks at once, or inside `together`."""


@contextmanager
def together() -> Iterator[None]:
    """Collective: if the block fails on any rank, all ranks raise. The block itself must not communicate."""
    problem = None
    try:
        yield
    except BenchError as error:
        problem = str(error)
    except MemoryError as error:
        problem = f"not enough memory for the buffers: {error}"
    problems = MPI.COMM_WORLD.allgather(problem)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise BenchError(problem if len(set(problems)) == 1 else f"rank {rank}: {problem}")
