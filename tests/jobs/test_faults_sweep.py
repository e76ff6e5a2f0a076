"""A failure or Ctrl-C at each driver call in turn: see programs/sweep.py. `--long` tries more protocols and calls."""

import json

import pytest

from tests.launching import ROOT

pytestmark = pytest.mark.emulated
PROTOCOLS = ["eager", "staged", "shared", "p2p"]
# Small pools are quick to set up anew for each run.
SETTINGS = {"GPUMPI_PINNED_LIMIT": "4MiB", "GPUMPI_OUTBOX_LIMIT": "1MiB", "EMULATOR_MPS": 1, "EMULATOR_LATENESS_US": 0}
# Each run leaves the 2 MiB that a rank keeps for the check of peer copies, and they are never touched again.
SETTINGS["EMULATOR_MEMORY"] = 32 << 30
FIRST_USE = {"cuDevicePrimaryCtxRetain", "cuStreamCreateWithPriority", "cuModuleLoadData"}
MEMORY = {"cuMemHostRegister", "cuMemAlloc", "cuIpcGetMemHandle", "cuIpcOpenMemHandle"}
CASES = {
    "point_to_point": ["blocking:p2p", "nonblocking:staged", "host_copy:shared"],
    "compound_calls": ["sendrecv:staged", "replace:p2p", "matched_probe:shared", "persistent:p2p"],
    "orders_and_interrupts": ["ordered:shared", "interrupted:p2p", "into_library:shared", "from_c:p2p"],
    "objects": ["objects:p2p", "small_objects:p2p", "interrupted_objects:p2p"],
    "collectives": [
        "bcast:p2p",
        "bcast:shared",
        "allreduce:p2p",
        "allreduce:staged",
        "chunks:p2p",
        "granules:p2p",
        "average:p2p",
        "alltoall:shared",
        "iallgather:p2p",
        "beside_host:staged",
        "interrupted_collectives:p2p",
    ],
}
ONLY_WHEN_LONG = {"average:p2p", "host_copy:shared", "sendrecv:staged", "matched_probe:shared", "ordered:shared"}
ONLY_WHEN_LONG |= {"bcast:p2p", "allreduce:staged", "iallgather:p2p", "interrupted_collectives:p2p", "replace:p2p"}
ONLY_WHEN_LONG |= {"small_objects:p2p"}


@pytest.mark.parametrize("group", CASES)
def test_every_call_fails_in_turn(launch, with_support, long, group):
    cases = [case for case in CASES[group] if long or case not in ONLY_WHEN_LONG]
    if long and group != "collectives":
        cases = [f"{case.partition(':')[0]}:{protocol}" for case in cases for protocol in PROTOCOLS]
    cases = [*dict.fromkeys(cases), *["--long"] * long]
    program = ROOT / "tests" / "programs" / "sweep.py"
    job = launch.python("-m", "mpi4py", program, *cases, env=SETTINGS | with_support, timeout=3600, check=False)
    assert job.returncode == 0, job.stderr[job.stderr.rfind("Run: ") :]
    report = json.loads(job.stdout)
    assert set(report["failed_calls"]) >= MEMORY | (set() if group == "collectives" else FIRST_USE)
    assert set(report["outcomes"]) == {"raised", "delivered"}
