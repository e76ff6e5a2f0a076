"""Runs tests/mpi under mpiexec, once for each layout of GPUs and each setting that changes a message's path."""

import pytest

emulated = pytest.mark.emulated
CORE = ["test_conformance.py", "test_ordering.py"]
LAYOUTS = ["test_strided.py", "test_datatypes.py", "test_pieces.py"]


def test_whole_suite(launch):
    assert " passed" in launch.suite(env={"EMULATOR_MPS": 1}).stdout


@pytest.mark.parametrize(
    "ranks, env",
    [(3, {"EMULATOR_SEED": 3}), (4, {"EMULATOR_OWN_GPUS": 1, "GPUMPI_PROTOCOLS": "^p2p,aware"})],
    ids=["three", "four-without-p2p"],
)
def test_more_ranks(launch, ranks, env):
    assert " passed" in launch.suite("-m", "many_ranks", ranks=ranks, env=env).stdout


@emulated
def test_ranks_that_take_turns_on_one_gpu(launch):
    assert " passed" in launch.suite(files=CORE + LAYOUTS, env={"EMULATOR_SEED": 1}).stdout


def test_p2p_by_the_outbox_alone_between_gpus(launch):
    env = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_SEED": 2, "GPUMPI_DIRECT": "off"}
    assert " passed" in launch.suite("-k", "p2p", env=env).stdout


@emulated
def test_cuda_aware_library(launch):
    env = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes"}
    assert " passed" in launch.suite("-k", "aware or test_collectives", env=env).stdout


def test_pageable_bounce_buffers(launch):
    env = {"GPUMPI_REGISTER": "off", "GPUMPI_PROTOCOLS": "eager,staged"}
    assert " passed" in launch.suite(files=["test_conformance.py", "test_strided.py"], env=env).stdout
