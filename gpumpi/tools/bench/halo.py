"""One exchange of the 26 faces, edges and corners of a cube of float64, written in several ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product, repeat

import numpy as np
from mpi4py import MPI

import gpumpi.MPI
from gpumpi.tools.bench.job import Arrival, Benchmark, Figure, Job, Trial
from gpumpi.tools.bench.links import Link, Message
from gpumpi.tools.bench.memory import Array
from gpumpi.tools.bench.timing import Loop

Direction = tuple[int, ...]
Region = tuple[slice, ...]

DIRECTIONS: list[Direction] = [direction for direction in product((-1, 0, 1), repeat=3) if any(direction)]


def neighbour(rank: int, ranks: int, direction: Direction) -> int:
    """On a periodic grid. Where that is the rank itself, the next or previous one stands in, so every piece travels."""
    grid = MPI.Compute_dims(ranks, 3)
    place = np.add(np.unravel_index(rank, grid), direction)
    other = int(np.ravel_multi_index(tuple(place), grid, mode="wrap"))
    return other if other != rank else (rank + (1 if direction > (0, 0, 0) else -1)) % ranks


@dataclass(frozen=True)
class Halo:
    """A block with one layer of ghost cells, and its (region, peer, tag) to send and to receive."""

    field: Array
    edges: list[tuple[Region, int, int]]
    ghosts: list[tuple[Region, int, int]]

    def messages(self, buffer: Callable[[Region], Array]) -> tuple[list[Message], list[Message]]:
        sends = [(buffer(region), peer, tag) for region, peer, tag in self.edges]
        return sends, [(buffer(region), peer, tag) for region, peer, tag in self.ghosts]

    def views(self) -> tuple[list[Message], list[Message]]:
        return self.messages(self.field.__getitem__)


def _halo(job: Job, n: int) -> Halo:
    field = job.memory.allocate(8 * (n + 2) ** 3).view(np.float64).reshape((n + 2,) * 3)
    edge = {-1: slice(1, 2), 0: slice(1, n + 1), 1: slice(n, n + 1)}
    ghost = {-1: slice(0, 1), 0: slice(1, n + 1), 1: slice(n + 1, n + 2)}
    halo = Halo(field, [], [])
    for tag, direction in enumerate(DIRECTIONS):
        opposite = tuple(-step for step in direction)
        halo.edges.append((tuple(edge[step] for step in direction), neighbour(job.rank, job.ranks, direction), tag))
        halo.ghosts.append((tuple(ghost[step] for step in opposite), neighbour(job.rank, job.ranks, opposite), tag))
    return halo


Exchange = tuple[Loop, list[MPI.Prequest] | list[MPI.Datatype]]  # the loop, and the handles to free after it


def _posted_anew(link: Link, sends: list[Message], receives: list[Message]) -> Loop:
    start, finish = link.start, link.finish

    def loop(iterations: int) -> None:
        for _ in repeat(None, iterations):
            finish(start(sends, receives))

    return loop


def _views(job: Job, link: Link, halo: Halo) -> Exchange:
    return _posted_anew(link, *halo.views()), []


def _persistent(job: Job, link: Link, halo: Halo) -> Exchange:
    sends, receives = halo.views()
    requests = [link.comm.Recv_init(*message) for message in receives]
    requests += [link.comm.Send_init(*message) for message in sends]
    start, finish = gpumpi.MPI.Prequest.Startall, link.finish

    def loop(iterations: int) -> None:
        for _ in repeat(None, iterations):
            start(requests)
            finish(requests)

    return loop, requests


def _subarray(job: Job, link: Link, halo: Halo) -> Exchange:
    datatypes = []

    def described(region: Region) -> Array:
        subsizes, starts = [part.stop - part.start for part in region], [part.start for part in region]
        datatypes.append(MPI.DOUBLE.Create_subarray(halo.field.shape, subsizes, starts).Commit())
        return [halo.field, 1, datatypes[-1]]

    return _posted_anew(link, *halo.messages(described)), datatypes


def _packed(job: Job, link: Link, halo: Halo) -> Exchange:
    def contiguous_twin(region: Region) -> Array:
        view = halo.field[region]
        return job.memory.allocate(view.nbytes).view(np.float64).reshape(view.shape)

    sends, receives = halo.messages(contiguous_twin)
    edges, ghosts = halo.views()
    packing = [(twin[0], view[0]) for twin, view in zip(sends, edges, strict=True)]
    unpacking = [(view[0], twin[0]) for twin, view in zip(receives, ghosts, strict=True)]
    start, finish, synchronize = link.start, link.finish, job.memory.synchronize

    def copy(pairs: list[tuple[Array, Array]]) -> None:
        for target, source in pairs:
            target[...] = source
        if not link.queued:
            synchronize()

    def loop(iterations: int) -> None:
        for _ in repeat(None, iterations):
            copy(packing)
            finish(start(sends, receives))
            copy(unpacking)

    return loop, []


FORMS = {"views": _views, "persistent": _persistent, "subarray": _subarray, "packed": _packed}


def _trial(job: Job, form: str, link_name: str, n: int) -> Trial:
    halo = _halo(job, n)
    loop, handles = FORMS[form](job, job.link(link_name), halo)

    def close() -> None:
        for handle in handles:
            handle.Free()

    # Faces, edges and corners share cells, so the whole block is filled, and each ghost is checked against a part.
    block = halo.field[1:-1, 1:-1, 1:-1]
    received = [
        Arrival(halo.field[ghost], peer, 0, block.shape, tuple(slice(part.start - 1, part.stop - 1) for part in edge))
        for (ghost, peer, _), (edge, _, _) in zip(halo.ghosts, halo.edges, strict=True)
    ]
    return Trial(loop, [block], received, close)


def _measure(job: Job, n: int) -> Iterator[Figure]:
    for form in job.options.forms:
        yield from job.microseconds(form, n, partial(_trial, job, form, "gpumpi", n))
    for baseline in job.options.baseline:
        yield from job.microseconds(baseline, n, partial(_trial, job, "packed", baseline, n))


HALO = Benchmark(
    "halo",
    "one exchange with the 26 neighbours of a cube of float64",
    _measure,
    (100, 100),
    size_range=(8, 256),
    size_meaning="cells along an edge of the cube",
    forms=tuple(FORMS),
)
