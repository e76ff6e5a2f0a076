"""One run of gpumpi-bench, from the arguments to the files."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext

from gpumpi.tools.bench import report
from gpumpi.tools.bench.job import Figure, Job
from gpumpi.tools.bench.options import PROGRAM, parse
from gpumpi.tools.harness.counting import closing_line, counted, counting
from gpumpi.tools.harness.internals import cuda_support, forcing
from gpumpi.tools.harness.memory import open_memory
from gpumpi.tools.harness.ranks import WORLD, Refusal, exit_status, say, together
from gpumpi.tools.harness.tables import Table


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status, which is the same on every rank."""
    words = sys.argv[1:] if arguments is None else arguments
    return exit_status(PROGRAM, lambda: _run(words), every_rank_complains=True)


def _run(arguments: Sequence[str]) -> None:
    with together():
        options = parse(arguments, WORLD.size)
        if WORLD.rank == 0:
            report.check_outputs(options)
    # The default stream cannot be captured.
    memory = open_memory(options.memory[2 * WORLD.rank >= WORLD.size], own_stream=options.mode != "blocking")
    job, record = Job(options, memory), report.describe(options, memory, [PROGRAM, *arguments])
    with together():
        if ("mpi4py" in options.baseline or options.protocol == "aware") and memory.on_device:
            feature = "the mpi4py baseline" if "mpi4py" in options.baseline else "--protocol aware"
            if not cuda_support().aware:
                raise Refusal(f"{feature} needs a CUDA-aware MPI library: {cuda_support().reason}")
    report.print_heading(options.benchmark, record)
    figures: list[Figure] = []
    protocols, ways = {}, {}
    with forcing(options.protocol) if options.protocol else nullcontext():
        for size in options.sizes:
            with counting(WORLD) as counts:
                row = list(options.benchmark.measure(job, size))
            if not figures:
                table = Table("Size", *(f"{figure.title()} ({figure.unit})" for figure in row), label_width=8)
            table.add(size, *(figure.value for figure in row))
            figures += row
            protocols[size], ways[size] = counts["messages"], counts["collectives"]
    if job.queue is not None:
        record["mode"], record["routes"] = options.mode, [job.queue.route(peer) for peer in range(WORLD.size)]
        job.queue.Free()
        say(f"# Mode {options.mode}; rank 0's routes: {', '.join(dict.fromkeys(record['routes']))}")
    elif options.benchmark.is_collective:
        report.print_ways(ways)
        record["collectives"] = ways
    record["protocols"], record["fallbacks"] = protocols, counted(WORLD)["fallbacks"]
    if options.validate:
        say("# Validation passed")
    say(closing_line(sum(protocols.values(), Counter[str]()), record["fallbacks"]))
    with together():
        if WORLD.rank == 0:
            report.write_files(options, record, figures)
