"""One run of gpumpi-bench, from the arguments to the files."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

from mpi4py import MPI

from gpumpi._library.awareness import cuda_support
from gpumpi._runtime import forcing
from gpumpi.tools.bench import report
from gpumpi.tools.bench.context import collective_calls, describe, traffic
from gpumpi.tools.bench.errors import BenchError, together
from gpumpi.tools.bench.job import Figure, Job
from gpumpi.tools.bench.memory import open_memory
from gpumpi.tools.bench.options import PROGRAM, parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status, which is the same on every rank."""
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except BenchError as error:
        sys.stderr.write(f"{PROGRAM}: error: {error}\n")
        sys.stderr.flush()
        # A launcher may end the whole job at the first rank that fails.
        MPI.COMM_WORLD.Barrier()
        return 2
    except Exception:
        # This rank may be the only one to know, and the others would wait for it for ever.
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)
    return 0


def _check_library(job: Job) -> None:
    support = cuda_support()
    need_awareness = {
        "the mpi4py baseline": "mpi4py" in job.options.baseline,
        "--protocol aware": job.options.protocol == "aware",
    }
    for feature, wanted in need_awareness.items():
        if wanted and job.memory.on_device and not support.aware:
            raise BenchError(f"{feature} needs a CUDA-aware MPI library: {support.reason}")


def _run(arguments: Sequence[str]) -> None:
    rank, ranks = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    with together():
        options = parse(arguments, ranks)
        if rank == 0:
            report.check_outputs(options)
    memory = open_memory(options.memory[2 * rank >= ranks])
    if options.mode != "blocking":
        memory.use_own_stream()
    job = Job(options, memory)
    context = describe(job, [PROGRAM, *arguments])
    with together():
        _check_library(job)
    if rank == 0:
        report.print_heading(options.benchmark, context)
    with forcing(options.protocol) if options.protocol else nullcontext():
        figures: list[Figure] = []
        protocols, ways = {}, {}
        messages, fallbacks = traffic()
        for size in options.sizes:
            earlier_calls = collective_calls()
            row = list(options.benchmark.measure(job, size))
            if rank == 0:
                report.print_row(row, with_titles=not figures)
            figures += row
            earlier, (messages, fallbacks) = messages, traffic()
            protocols[size] = messages - earlier
            ways[size] = collective_calls() - earlier_calls
    with together():
        if rank == 0:
            if job.queue is not None:
                context["mode"], context["routes"] = options.mode, [job.queue.route(peer) for peer in range(ranks)]
                print(f"# Mode {options.mode}; rank 0's routes: {', '.join(dict.fromkeys(context['routes']))}")
            elif options.benchmark.is_collective:
                report.print_ways(ways)
                context["collectives"] = ways
            report.print_closing(messages, fallbacks, options.validate)
            report.write_files(options, context | {"protocols": protocols, "fallbacks": fallbacks}, figures)
