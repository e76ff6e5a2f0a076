"""Send checked data along every path that a job could take here, and say which settings avoid those that fail.

Start it as you would start your program: under mpiexec or srun, on any number of ranks and nodes.
"""

import argparse
import faulthandler
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import KIB, MIB
from gpumpi._device.cuda import DeviceError
from gpumpi._p2p.peers import peers
from gpumpi.tools import info, trials
from gpumpi.tools.bench.options import byte_count
from gpumpi.tools.check import report
from gpumpi.tools.check.collectives import collective_trials
from gpumpi.tools.check.findings import NOT_RUN, Outcome, Trial, worst
from gpumpi.tools.check.layout import Place, pairings
from gpumpi.tools.check.messages import TABLE, Pair, message_trials
from gpumpi.tools.check.queues import queue_trials
from gpumpi.tools.check.watchdog import Watchdog

PROGRAM = "gpumpi-check"
SMALLEST, LONGEST_LIMIT = 128 * KIB, 86400
PARTS = ("messages", "collectives", "queues")
WORLD = MPI.COMM_WORLD


class CannotStart(Exception):
    """Every rank raises it."""


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(PROGRAM, description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpumpi-check.json"), help="the report (default: %(default)s)")
    add("-t", "--time-limit", type=float, default=30, metavar="SECONDS", help="for each trial (default: 30)")
    add("-m", "--size", type=byte_count, default=8 * MIB, help="of the largest message (default: 8M)")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    options = parser.parse_args(arguments)
    if not 0 < options.time_limit <= LONGEST_LIMIT:
        parser.error(f"the time limit must be above 0, and at most {LONGEST_LIMIT}")
    if options.size < SMALLEST:
        parser.error("the size must be at least 128K")
    options.size -= options.size % KIB
    return options


def refuse_if_any(problem: str | None) -> None:
    """Collective."""
    problems = {rank: text for rank, text in enumerate(WORLD.allgather(problem)) if text}
    if problems:
        first = min(problems)
        raise CannotStart(f"rank {first}{f' and {len(problems) - 1} more' * (len(problems) > 1)}: {problems[first]}")


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.facts = options, report.context()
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

    def open_device(self) -> trials.Device:
        local_rank, problem = trials.local_rank(), None
        try:
            if WORLD.rank == 0:
                self.save(self.current)
            device = trials.Device(local_rank, max(self.options.size, 4 * WORLD.size))
        except (DeviceError, OSError) as error:
            problem = str(error)
        refuse_if_any(problem)
        return device

    def set_up(self) -> None:
        device, node = self.open_device(), MPI.Intracomm(WORLD.Split_type(MPI.COMM_TYPE_SHARED))
        hardware, first = device.hardware, node.bcast(WORLD.rank)
        places = WORLD.allgather(
            Place(MPI.Get_processor_name(), first, device.identity, hardware.name, hardware.under_mps)
        )
        self.facts |= {"cuda": dict(info.devices()), "ranks": places}
        nodes, gpus = len({place.node for place in places}), len({(place.node, place.gpu) for place in places})
        if WORLD.rank == 0:
            library = self.facts["library"]["library"]
            print(
                f"{PROGRAM}: ranks {WORLD.size}, nodes {nodes}, GPUs {gpus} ({hardware.name}); {library}\n", flush=True
            )
        pairs: dict[str, list[Pair]] = {}
        for route, rounds in pairings(places).items():
            pairs[route] = []
            for each in rounds:
                ranks = next((sorted(set(pair)) for pair in each if WORLD.rank in pair), None)
                comm = WORLD.Split(MPI.UNDEFINED if ranks is None else ranks[0])
                if ranks is not None:
                    pairs[route].append(Pair(MPI.Intracomm(comm), ranks, route, device))
        # The ranks tell each other this by themselves, but only once they have sent or received device data.
        for rank, place in enumerate(places):
            if place.node == first:
                peers.get(rank).gpu, peers.get(rank).under_mps = place.gpu, place.under_mps
        groups = {"of all ranks": WORLD.Dup()}
        if 1 < nodes < WORLD.size:
            groups["within each node"] = node
        size = self.options.size
        parts = (
            message_trials(pairs, size),
            collective_trials(groups, device, size),
            queue_trials(pairs, device, size),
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
        except CannotStart as error:
            if WORLD.rank == 0:
                print(f"{PROGRAM}: error: {error}", file=sys.stderr, flush=True)
            return 2
        except Exception as error:
            self.watchdog.fail(error)
        finally:
            self.watchdog.stop()
        if WORLD.rank == 0:
            self.conclude()
        return int(any(trial.has_failed() for trial in self.trials))


def main(arguments: Sequence[str] | None = None) -> int:
    """Collective. Returns the exit status: 1 if a trial has failed, and 2 if none could be run."""
    options = parse(arguments)
    faulthandler.enable()
    with trials.ending_the_job_on_errors(PROGRAM):
        status = Check(options).run()
        # A launcher may end the whole job at the first rank that fails.
        WORLD.Barrier()
    return status
