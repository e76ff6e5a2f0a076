"""gpumpi-info, as users start it."""

import re

import pytest

from tests.unit.test_profile import SAMPLE

emulated = pytest.mark.emulated


def info(launch, **options):
    """Each section's rows, under the first word of its heading."""
    output = launch.python("-m", "gpumpi.tools.info", **options).stdout
    assert output.count("Versions") == 1
    sections = {}
    for heading, *lines in (block.splitlines() for block in output.split("\n\n")):
        rows = dict(re.findall(r"^  (\S.*?)  +(.*)", "\n".join(lines), re.MULTILINE))
        sections[heading.split()[0]] = rows | {"heading": heading, "text": "\n".join(lines)}
    return sections


def test_between_two_of_three_ranks(launch):
    env = {"EMULATOR_MPS": 1, "GPUMPI_PROTOCOLS": "^aware", "GPUMPI_CHUNK_SIZE": "64K", "GPUMPI_DIRECT": "on"}
    found = info(launch, ranks=3, env=env)
    assert found["MPI"]["ranks"] == "3" and found["MPI"]["thread level"] == "MPI_THREAD_MULTIPLE"
    assert re.fullmatch(r"(yes|no): .+", found["MPI"]["CUDA-aware"])
    changed = dict(line.split() for line in found["Settings"]["text"].splitlines())
    assert changed == {"GPUMPI_CHUNK_SIZE": "64K", "GPUMPI_PROFILE": "none", "GPUMPI_PROTOCOLS": "^aware"}
    assert "between ranks 0 and 1" in found["Protocols"]["heading"]
    assert [found["Protocols"][name] for name in ("eager", "staged", "shared", "p2p")] == ["works"] * 4
    assert found["Protocols"]["aware"] == "not usable: GPUMPI_PROTOCOLS leaves it out"
    assert (found["Collectives"]["Allreduce"], found["Collectives"]["Alltoall"]) == ("mapped", "mapped")
    assert "p2p/64KiB" in found["Selection"]["text"] and "aware" not in found["Selection"]["text"]
    if not launch.on_gpu:
        assert found["CUDA"]["GPU 0"].endswith("under MPS")
        assert re.search(r"side: .*\(ranks 0 and 1\)", found["Selection"]["text"])


@emulated
def test_alone_on_an_aware_library_with_a_profile_for_other_hardware(launch):
    found = info(launch, ranks=None, env={"GPUMPI_PROFILE": SAMPLE, "EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": 1})
    assert "to itself" in found["Protocols"]["heading"]
    assert found["Protocols"]["p2p"] == "works (IPC was not tried)" and found["Protocols"]["aware"] == "works"
    assert found["Protocols"]["eager"] == "works"
    assert "is for other hardware" in found["Profile"]["file"]
    assert "tuned for NVIDIA H200" in found["Fallbacks"]["text"] and "up to 24KiB" not in found["Selection"]["text"]


@emulated
def test_it_says_why_a_path_failed(launch):
    failures = "cuIpcOpenMemHandle+=400,cuMemHostRegister+=801,cuModuleLoadData+=209"
    found = info(launch, env={"EMULATOR_OWN_GPUS": 1, "EMULATOR_FAIL": failures})
    assert "two GPUs of one node" in found["Protocols"]["heading"]
    assert re.match("not usable: shared carried the data; .*cuIpcOpenMemHandle failed", found["Protocols"]["p2p"])
    assert all("its buffers are not pinned" in found["Protocols"][name] for name in ("eager", "staged", "shared"))
    assert "registration: cuMemHostRegister failed" in found["Fallbacks"]["text"]
    assert "kernel: cuModuleLoadData failed" in found["Fallbacks"]["text"]


@emulated
def test_when_only_rank_0_has_a_gpu(launch):
    found = info(launch, env={"EMULATOR_FAIL": "cuInit+=100", "EMULATOR_FAIL_RANK": 1})
    assert "to itself; on rank 1, cuInit failed with CUDA_ERROR_NO_DEVICE" in found["Protocols"]["heading"]
    assert found["Protocols"]["staged"] == "works"


@emulated
def test_without_a_usable_driver(launch):
    found = info(launch, env={"EMULATOR_DRIVER_VERSION": 11080, "GPUMPI_PROFILE": SAMPLE})
    assert "needs 12 or later" in found["CUDA"]["driver"] and "none was tried" in found["Protocols"]["heading"]
    assert found["Protocols"]["p2p"] == "not usable: no rank has a CUDA driver"
    assert found["Profile"]["tuned for"] == "NVIDIA H200, MPICH" and "up to 24KiB" in found["Selection"]["text"]


@emulated
def test_it_tries_nccl_though_a_job_would_not_take_it(launch):
    found = info(launch, env={"EMULATOR_OWN_GPUS": 1, "NCCL_NET_PLUGIN": "any"})
    rows = [found["NCCL"][name] for name in ("version", "trial", "fast network", "between nodes", "within a node")]
    assert (
        rows == ["2.32.7", "works", "yes", "calls above 1MiB", "never"] and found["Collectives"]["Allreduce"] != "nccl"
    )
    found = info(launch, env={"EMULATOR_OWN_GPUS": 1, "GPUMPI_NCCL": "off"})
    assert found["NCCL"]["trial"] == "not usable: GPUMPI_NCCL is off" and found["NCCL"]["between nodes"] == "never"
