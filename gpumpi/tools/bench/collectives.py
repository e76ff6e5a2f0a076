"""The latency of blocking collectives, with the meanings that OSU gives to their sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import numpy as np

from gpumpi.tools.bench.job import Arrival, Benchmark, Figure, Job, Trial, arrivals
from gpumpi.tools.bench.links import Call, Link
from gpumpi.tools.bench.memory import Array
from gpumpi.tools.bench.timing import Loop

SUMMED_TYPE = np.dtype(np.float32)


def _repeating(call: Call) -> Loop:
    def loop(iterations: int) -> None:
        for _ in repeat(None, iterations):
            call()

    return loop


def _vector(job: Job, length: int) -> Array:
    return job.memory.allocate(length * SUMMED_TYPE.itemsize, job.options.offset).view(SUMMED_TYPE)


def _blocks(job: Job, size: int) -> tuple[Array, list[Array]]:
    """A buffer with `size` bytes for each rank, and the views of those."""
    (whole,) = job.buffers(1, job.ranks * size)
    return whole, [whole[rank * size : (rank + 1) * size] for rank in range(job.ranks)]


def _allreduce(job: Job, link: Link, size: int) -> Trial:
    length = size // SUMMED_TYPE.itemsize
    outgoing, incoming = _vector(job, length), _vector(job, length)
    loop = _repeating(link.collective("Allreduce", [outgoing], [incoming]))
    return Trial(loop, [outgoing], [Arrival(incoming, None, 0, outgoing.shape)])


def _reduce_scatter(job: Job, link: Link, size: int) -> Trial:
    length = size // SUMMED_TYPE.itemsize
    each, left_over = divmod(length, job.ranks)
    counts = [each + (rank < left_over) for rank in range(job.ranks)]
    outgoing, incoming = _vector(job, length), _vector(job, counts[job.rank])
    share = slice(sum(counts[: job.rank]), sum(counts[: job.rank + 1]))
    if job.options.equal_blocks:
        loop = _repeating(link.collective("Reduce_scatter_block", [outgoing], [incoming]))
    else:
        loop = _repeating(link.collective("Reduce_scatter", [outgoing], [incoming], counts))
    return Trial(loop, [outgoing], [Arrival(incoming, None, 0, outgoing.shape, (share,))])


def _allgather(job: Job, link: Link, size: int) -> Trial:
    outgoing, (incoming, blocks) = job.buffers(1, size), _blocks(job, size)
    loop = _repeating(link.collective("Allgather", outgoing, [incoming]))
    return Trial(loop, outgoing, [Arrival(block, sender, 0, (size,)) for sender, block in enumerate(blocks)])


def _alltoall(job: Job, link: Link, size: int) -> Trial:
    (outgoing, sent), (incoming, blocks) = _blocks(job, size), _blocks(job, size)
    loop = _repeating(link.collective("Alltoall", [outgoing], [incoming]))
    return Trial(loop, sent, [Arrival(block, sender, job.rank, (size,)) for sender, block in enumerate(blocks)])


def _bcast(job: Job, link: Link, size: int) -> Trial:
    is_root = job.rank == 0
    outgoing, incoming = job.buffers(int(is_root), size), job.buffers(int(not is_root), size)
    return Trial(_repeating(link.collective("Bcast", outgoing, incoming)), outgoing, arrivals(0, incoming))


def _benchmark(name: str, trial: Callable[[Job, Link, int], Trial], size_meaning: str, itemsize: int = 1) -> Benchmark:
    def measure(job: Job, size: int) -> Iterator[Figure]:
        for link in job.links:
            yield from job.microseconds(link, size, partial(trial, job, job.link(link), size))

    summary = f"the latency of {name.capitalize()}, averaged over the ranks"
    return Benchmark(
        name, summary, measure, (1000, 100), (itemsize, 1 << 20), size_meaning, itemsize=itemsize, is_collective=True
    )


COLLECTIVES = (
    _benchmark("allreduce", _allreduce, "bytes of float32 from each rank", SUMMED_TYPE.itemsize),
    _benchmark("reduce_scatter", _reduce_scatter, "bytes of float32 from each rank", SUMMED_TYPE.itemsize),
    _benchmark("allgather", _allgather, "bytes from each rank"),
    _benchmark("alltoall", _alltoall, "bytes from each rank to each rank"),
    _benchmark("bcast", _bcast, "bytes from rank 0"),
)
