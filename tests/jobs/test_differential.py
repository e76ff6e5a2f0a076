"""Runs the random programs where the other jobs do not: with scarce resources."""

import pytest

from tests import launching

SCARCE = {"GPUMPI_PINNED_LIMIT": "256KiB", "GPUMPI_OUTBOX_LIMIT": "128KiB", "EMULATOR_SEED": 5}
AWARE = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes", "EMULATOR_SEED": 6}
REFUSED = {"EMULATOR_FAIL": "cuMemHostRegister+,cuIpcOpenMemHandle+", "EMULATOR_FAIL_RANK": 1, "EMULATOR_SEED": 7}
emulated = pytest.mark.emulated


@pytest.mark.parametrize(
    "ranks, env",
    [
        pytest.param(3, SCARCE, id="tiny-pools"),
        pytest.param(4, AWARE, id="aware", marks=emulated),
        pytest.param(3, AWARE | launching.pretended_nodes(2), id="aware-between-nodes", marks=emulated),
        pytest.param(3, AWARE | {"GPUMPI_GDRCOPY": "yes"}, id="gdrcopy", marks=emulated),
        pytest.param(3, REFUSED, id="refusals", marks=emulated),
        pytest.param(3, {"GPUMPI_PROTOCOLS": "eager"}, id="no-tokens"),
    ],
)
def test_random_programs(launch, long, ranks, env):
    launch.suite(
        "-m",
        "many_ranks",
        *(["--long"] if long else ["--every", 2, "--first", ranks % 2]),
        files=["test_differential.py"],
        ranks=ranks,
        env=env,
        timeout=1800,
        passes=3,
    )
