"""Send checked data along every path that a job could take here, and say which settings avoid those that fail.

Start it as you would start your program: under mpiexec or srun, on any number of ranks and nodes.
"""

import argparse
import faulthandler
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gpumpi
from gpumpi import MPI
from gpumpi.tools.check import report
from gpumpi.tools.check.collectives import collective_trials, nccl_trials
from gpumpi.tools.check.findings import NOT_RUN, Outcome, Trial, worst
from gpumpi.tools.check.layout import Place, pairings
from gpumpi.tools.check.messages import TABLE, message_trials
from gpumpi.tools.check.queues import queue_trials
from gpumpi.tools.check.watchdog import Watchdog
from gpumpi.tools.harness import facts
from gpumpi.tools.harness.arguments import Parser, byte_count
from gpumpi.tools.harness.internals import KIB
from gpumpi.tools.harness.memory import Device
from gpumpi.tools.harness.nccl import using_nccl
from gpumpi.tools.harness.pairs import Pair, introduce
from gpumpi.tools.harness.ranks import WORLD, Refusal, exit_status, local_rank, say, together

PROGRAM = "gpumpi-check"
SMALLEST, LONGEST_LIMIT = 128 * KIB, 86400
PARTS = ("messages", "collectives", "queues", "nccl")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(PROGRAM, description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpumpi-check.json"), help="the report (default: %(default)s)")
    add("-t", "--time-limit", type=float, default=30, metavar="SECONDS", help="for each trial (default: 30)")
    add(
        "-m",
        "--size",
        type=partial(byte_count, least=SMALLEST),
        default="8M",
        help="of the largest message (default: 8M)",
    )
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    options = parser.parse_args(arguments)
    if not 0 < options.time_limit <= LONGEST_LIMIT:
        parser.error(f"the time limit must be above 0, and at most {LONGEST_LIMIT}")
    options.size -= options.size % KIB
    return options


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.facts = facts.date_and_settings() | {"versions": facts.versions(), "library": facts.library()}
        self.current = Trial("Setting up", "GPUs and communicators", "all ranks", None, list)
        self.trials = [self.current]
        self.watchdog = Watchdog(options.time_limit, self.end_early)

    def save(self, under_way: Trial | None = None) -> None:
        report.write(self.options.output, self.facts, self.trials, under_way)

    def conclude(self) -> None:
        print(report.text(self.trials, self.facts.get("fallbacks", ())), flush=True)
        self.save()
        print(f"The report is in {self.options.output}. Please attach it if you report a fault.", flush=True)

    def end_early(self, outcome: Outcome) -> None:
        self.current.outcome = outcome
        self.conclude()

    def set_up(self) -> None:
        size, place, node = self.options.size, local_rank(), WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        with together():
            if WORLD.rank == 0:
                self.save(self.current)
            device = Device(place, max(size, 4 * WORLD.size))
        introduce(node, device)
        gpu, library = device.hardware, self.facts["library"]["library"]
        here = Place(MPI.Get_processor_name(), node.bcast(WORLD.rank), device.gpu.identity, gpu.name, gpu.under_mps)
        places = WORLD.allgather(here)
        self.facts |= {"cuda": facts.devices(), "ranks": places}
        nodes, gpus = len({each.node for each in places}), len({(each.node, each.gpu) for each in places})
        say(f"{PROGRAM}: ranks {WORLD.size}, nodes {nodes}, GPUs {gpus} ({gpu.name}); {library}\n")
        pairs: dict[str, list[Pair]] = {}
        for route, rounds in pairings(places).items():
            pairs[route] = []
            for each in rounds:
                first = next((min(pair) for pair in each if WORLD.rank in pair), MPI.UNDEFINED)
                if comm := WORLD.Split(first):
                    pairs[route].append(Pair(comm, route, device))
        groups: dict[str, MPI.Comm] = {"of all ranks": WORLD.Dup()}
        if 1 < nodes < WORLD.size:
            groups["within each node"] = node
        parts = (
            message_trials(pairs, size),
            collective_trials(groups, device, size),
            queue_trials(pairs, device, size),
            nccl_trials(device, size),
        )
        chosen = [part for name, part in zip(PARTS, parts, strict=True) if name in self.options.only]
        self.trials = [trial for part in chosen for trial in part]

    def attempt(self, trial: Trial) -> None:
        if trial.builds_on_messages and any(each.has_failed() for each in self.trials if each.table == TABLE):
            trial.outcome = Outcome(NOT_RUN, "it builds on a path that has failed")
            return
        self.current = trial
        self.watchdog.arm()
        if WORLD.rank == 0:
            self.save(trial)
        WORLD.Barrier()
        with using_nccl(False):  # it has trials of its own, and would hide the ways that the others are to try
            outcomes = list(trial.run())
        self.watchdog.finished = True
        gathered = WORLD.gather(outcomes)
        trial.outcome = WORLD.bcast(gathered and worst([outcome for each in gathered for outcome in each]))

    def run(self) -> int:
        self.watchdog.start()
        try:
            self.set_up()
            for trial in self.trials:
                self.attempt(trial)
            self.facts["fallbacks"] = dict(WORLD.reduce(Counter(gpumpi.stats()["fallbacks"])) or {})
        except Refusal:
            raise
        except Exception as error:
            self.watchdog.fail(error)
        finally:
            self.watchdog.stop()
        if WORLD.rank == 0:
            self.conclude()
        return int(any(trial.has_failed() for trial in self.trials))


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status: 1 if a trial has failed, and 2 if none could be run."""
    faulthandler.enable()
    return exit_status(PROGRAM, lambda: Check(parse(arguments)).run())
