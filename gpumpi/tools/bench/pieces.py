"""Many unrelated arrays as one message, beside one array of the same total and beside a message for each."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import repeat

import gpumpi
from gpumpi.tools.bench.job import Benchmark, Figure, Job, Trial, arrivals
from gpumpi.tools.bench.links import Link
from gpumpi.tools.bench.memory import Array
from gpumpi.tools.bench.messages import ping_pong, ping_pong_trial
from gpumpi.tools.bench.timing import Loop


def _segments(link: Link, outgoing: list[Array], incoming: list[Array]) -> Loop:
    send, recv, segments = link.send, link.recv, gpumpi.Segments
    link.send = lambda pieces, peer: send(segments(pieces), peer)
    link.recv = lambda pieces, peer: recv(segments(pieces), peer)
    return ping_pong(link, outgoing, incoming)


def _reused(link: Link, outgoing: list[Array], incoming: list[Array]) -> Loop:
    return ping_pong(link, gpumpi.Segments(outgoing), gpumpi.Segments(incoming))


def _isends(link: Link, outgoing: list[Array], incoming: list[Array]) -> Loop:
    peer = 1 - link.comm.Get_rank()
    sends, receives = ([(piece, peer, 0) for piece in pieces] for pieces in (outgoing, incoming))
    there, back = (sends, ()), ((), receives)
    first, second = (there, back) if peer else (back, there)
    start, finish = link.start, link.finish

    def loop(iterations: int) -> None:
        for _ in repeat(None, iterations):
            finish(start(*first))
            finish(start(*second))

    return loop


SCATTERED_FORMS = {"segments": _segments, "reused": _reused, "isends": _isends}


def _trial(job: Job, form: str, link_name: str, size: int) -> Trial:
    count = job.options.pieces
    if form == "contiguous":
        return ping_pong_trial(job, link_name, count * size)
    # An allocator hands out neighbours at even spacing, which would make the pieces one array in all but name.
    pieces = [array[:size] for array in job.buffers(2 * count, size + 1)]
    random.Random(0).shuffle(pieces)
    outgoing, incoming = pieces[:count], pieces[count:]
    loop = SCATTERED_FORMS[form](job.link(link_name), outgoing, incoming)
    return Trial(loop, outgoing, arrivals(1 - job.rank, incoming))


def _measure(job: Job, size: int) -> Iterator[Figure]:
    for form in job.options.forms:
        yield from job.microseconds(form, size, partial(_trial, job, form, "gpumpi", size), legs=2)
    for baseline in job.options.baseline:
        yield from job.microseconds(baseline, size, partial(_trial, job, "isends", baseline, size), legs=2)


PIECES = Benchmark(
    "pieces",
    "half the round trip of many separate arrays",
    _measure,
    (100, 20),
    size_range=(16, 16 << 10),
    size_meaning="bytes in a piece",
    forms=("segments", "reused", "contiguous", "isends"),
)
