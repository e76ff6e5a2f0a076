"""gpumpi-check, on jobs whose paths have been broken."""

import itertools
import json
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import launching

emulated = pytest.mark.emulated
TWO_GPUS = {"EMULATOR_OWN_GPUS": 1}
# As if copies between the GPUs went astray only after gpumpi's own test of them had passed.
TRUSTING = """
from unittest.mock import Mock
from gpumpi._memory import remote
remote.hashlib = Mock(shake_128=lambda _: Mock(digest=bytes))
"""
# No test looks at the times, or has a second rank that fails later than the first.
QUICK = """
import sys
from gpumpi.tools.check import cli, collectives, main, messages, watchdog
collectives.REPEATS = messages.REPEATS = 1
watchdog.GRACE_SECONDS = 0.4
"""


class Result:
    def __init__(self, launch, *arguments, first="", **options):
        source = f"{QUICK}{first}\nsys.exit(main({['-m128K', *arguments]}))"
        job = launch.script(source, check=False, **options)
        self.status, self.text, self.errors = job.returncode, job.stdout, job.stderr
        path = launch.folder / "gpumpi-check.json"
        self.report = json.loads(path.read_text()) if path.exists() else {"trials": []}

    def trials(self, **wanted):
        return [each for each in self.report["trials"] if wanted.items() <= each.items()]

    def rows(self, **wanted):
        return {each["row"] for each in self.trials(**wanted)}


def test_a_sound_job_passes(launch):
    result = Result(launch, ranks=3, env={"EMULATOR_MPS": 1, "GPUMPI_PROTOCOLS": "^aware"})
    assert result.status == 0, result.text + result.errors
    assert result.text.count("Verdict: every usable path delivered the right data") == 1
    assert result.rows(table="Messages", status="not usable") == {"aware"}
    for trial in result.trials(table="Messages", status="works"):
        assert trial["ranks"] and trial["microseconds"] > 0 < trial["gigabytes_per_second"]
    assert {"eager", "staged", "shared", "p2p, outbox", "p2p, direct"} < result.rows(status="works")
    assert {trial["way"] for trial in result.trials(row="Allreduce")} - {"staged", ""}
    routes = {"p2p", "shared", "proxy"}
    assert result.rows(table="Queues", status="works") == routes | {f"{route}, in a graph" for route in routes}
    assert len(result.report["ranks"]) == 3 and result.report["under_way"] is None and not result.report["advice"]


@emulated
def test_two_nodes_whose_peer_copies_lose_data(launch, long):
    if not launching.is_hydra():
        pytest.skip("only MPICH can pretend to have several nodes")
    first = "" if long else "from gpumpi.tools.check import queues; collectives.CALLS = queues.CALLS = ['Allreduce']"
    result = Result(launch, first=first, ranks=4, env=launching.pretended_nodes(2) | {"EMULATOR_LOSSY_PEERS": 1})
    assert result.status == 0, result.text + result.errors
    (between_gpus,) = result.trials(row="p2p, outbox", column="node")
    assert between_gpus["status"] == "not usable" and "lose data" in between_gpus["detail"]
    assert result.rows(table="Messages", column="network", status="works") == {"eager", "staged", "strided", "blocking"}
    assert "lose data" in result.trials(table="Queues", row="p2p", status="not usable")[0]["detail"]
    assert result.trials(table="Collectives within each node", status="works")


@emulated
def test_silently_wrong_peer_copies_are_found_and_the_advice_avoids_them(launch):
    broken = TWO_GPUS | {"EMULATOR_LOSSY_PEERS": 1}
    result = Result(launch, first=TRUSTING, env=broken)
    assert result.status == 1 and result.rows(status="WRONG DATA") == {"p2p, outbox", "p2p, direct"}
    assert "p2p, outbox, node: WRONG DATA on ranks 0-1" in result.text
    assert "Allreduce" in result.rows(status="not run")
    assert result.report["advice"] == ["GPUMPI_PROTOCOLS=^p2p"]
    assert Result(launch, "--only", "messages", first=TRUSTING, env=broken | {"GPUMPI_PROTOCOLS": "^p2p"}).status == 0


@emulated
def test_a_queue_whose_stores_go_astray_is_found(launch):
    first = """
set_up = cli.Check.set_up
def set_up_and_shorten_the_limit(check):
    set_up(check)
    check.watchdog.seconds = 1
cli.Check.set_up = set_up_and_shorten_the_limit
"""
    result = Result(launch, "--only", "queues", first=TRUSTING + first, env=TWO_GPUS | {"EMULATOR_LOSSY_PEERS": 1})
    assert result.status and result.rows(status="HUNG") == {"p2p"}, result.text + result.errors
    assert result.report["advice"] == ["GPUMPI_PROTOCOLS=^p2p"]


@emulated
@pytest.mark.parametrize("rank", [1, 0])
def test_a_rank_that_stands_still_is_a_finding(launch, long, rank):
    if not long:
        pytest.skip("needs --long")
    stopping = {"EMULATOR_FAIL": f"cuIpcOpenMemHandle=-{signal.SIGSTOP:d}", "EMULATOR_FAIL_RANK": rank}
    result = Result(launch, "-t5", env=stopping | {"GPUMPI_PROTOCOLS": "^aware"})
    assert result.status and result.rows(status="HUNG") == {"p2p, outbox"}, result.text + result.errors
    assert "shared" in result.rows(status="works") and "p2p, direct" in result.rows(status="not run")
    assert "and then your programs, with: GPUMPI_PROTOCOLS=^p2p,aware" in result.text


def test_a_collective_that_is_wrong_or_raises_on_one_rank(launch):
    first = """
from types import SimpleNamespace
from gpumpi import MPI
checked_call = collectives.checked_call
def with_faults(comm, device, name, nbytes, caller):
    def wrong(source, target):
        comm.Allgather(source, target)
        if comm.rank == 1:
            MPI.COMM_SELF.Sendrecv(bytes(4), 0, 0, target)
    def raising(source, target):
        if comm.rank == 1:
            raise RuntimeError("broken on purpose")
    faulty = SimpleNamespace(Allgather=wrong, Alltoall=raising)
    return checked_call(comm, device, name, nbytes, faulty if hasattr(faulty, name) else caller)
collectives.checked_call = with_faults
"""
    result = Result(launch, "--only", "collectives", first=first, env={"GPUMPI_COLLECTIVES": "gpu"})
    assert result.status and result.rows(status="WRONG DATA") == {"Allgather"}, result.text + result.errors
    (raised,) = result.trials(status="ERROR")
    assert (raised["row"], raised["ranks"], raised["detail"]) == ("Alltoall", [[1]], "RuntimeError: broken on purpose")
    assert result.report["advice"] == ["GPUMPI_COLLECTIVES=staged"]


@emulated
def test_after_a_crash_the_report_names_the_trial(launch):
    result = Result(launch, env={"EMULATOR_FAIL": f"cuIpcOpenMemHandle=-{signal.SIGKILL:d}"})
    assert result.status and "Verdict" not in result.text
    assert result.report["under_way"] == {"trial": "Messages: p2p, outbox, turns", "setting": "GPUMPI_PROTOCOLS=^p2p"}


@emulated
def test_it_says_why_it_cannot_start(launch):
    first = """
import emulated_driver
assert main(["-t", "nan"]) == main(["-m128K", "-o", "absent/report.json"]) == 2
if cli.WORLD.rank == 1:
    failure = emulated_driver.failing("cuInit", error=100)
    failure.__enter__()
"""
    result = Result(launch, first=first)
    causes = ["the time limit must be above 0", "error: rank 0: [Errno 2] No such file", "error: rank 1: cuInit failed"]
    assert result.status == 2 and all(cause in result.errors for cause in causes), result.errors


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=2, max_size=40))
def test_the_pairs_cover_every_route(where):
    from gpumpi.tools.check.layout import Place, pairings

    routes = pairings([Place("", node, gpu, "", node % 2 == 0) for node, gpu in where])
    for pairs in itertools.chain(*routes.values()):
        assert len(set(itertools.chain(*pairs))) == 2 * len(pairs)
    tried = {
        route: {frozenset(where[rank] for rank in pair) for each in rounds for pair in each}
        for route, rounds in routes.items()
    }
    shared = {place for place in where if where.count(place) > 1}
    assert tried.get("side", set()) == {frozenset([place]) for place in shared if place[0] % 2 == 0}
    assert tried.get("turns", set()) == {frozenset([place]) for place in shared if place[0] % 2}
    assert tried.get("node", set()) == {frozenset([a, b]) for a in where for b in where if a[0] == b[0] and a != b}
    nodes = {node for node, _ in where}
    assert {node for pair in tried.get("network", ()) for node, _ in pair} == (nodes if len(nodes) > 1 else set())
    assert all(len({node for node, _ in pair}) == 2 for pair in tried.get("network", ()))


@emulated
def test_nccl_has_trials_of_its_own(launch):
    result = Result(launch, "--only", "collectives", "nccl", env=TWO_GPUS | {"GPUMPI_NCCL": "on"})
    assert result.status == 0 and result.rows(way="nccl", status="works") == {"blocking", "on a queue"}
    result = Result(launch, "--only", "nccl", env=TWO_GPUS | {"EMULATOR_FAIL": "ncclCommInitRank"})
    assert result.status == 0 and len(result.trials(status="not usable")) == 2 and "ncclCommInitRank" in result.text


@emulated
def test_wrong_sums_of_nccl_are_found(launch):
    first = "from gpumpi._collectives.algorithms import nccl; nccl._NAMES[8] = 'ncclBroadcast'"
    result = Result(launch, "--only", "nccl", first=first, env=TWO_GPUS)
    assert result.status == 1 and len(result.trials(status="WRONG DATA")) == 2
    assert result.report["advice"] == ["GPUMPI_NCCL=off"]
