"""The GPUMPI_* variables, as people type them."""

import dataclasses
import sys

import pytest

from gpumpi._base.settings import PARSERS, SettingError, Settings, read_settings

MIB = 1 << 20


@pytest.mark.parametrize(
    "text", ["67108864", "64M", "64m", "64MB", "64MiB", "64 mib", " 64 Mi ", "64M\r\n", "65536K", "0.0625G", "'64M'"]
)
def test_sizes(text):
    assert read_settings({"GPUMPI_OUTBOX_LIMIT": text, "GPUMPI_PINNED_LIMIT": text}) == Settings(
        outbox_limit=64 * MIB, pinned_limit=64 * MIB
    )


@pytest.mark.parametrize(
    "text, allowed",
    [
        ("eager", "eager"),
        ("staged", "eager staged"),
        (" Staged , P2P\r", "eager staged p2p"),
        ("shared;aware p2p,", "eager shared aware p2p"),
        ("^p2p,shared", "eager staged aware"),
        ('"^ P2P"', "eager staged shared aware"),
        ("^eager,aware", "eager staged shared p2p"),
    ],
)
def test_protocols(text, allowed):
    assert read_settings({"GPUMPI_PROTOCOLS": text}).protocols == set(allowed.split())


@pytest.mark.parametrize(
    "name, text, value",
    [
        *[("direct", text, False) for text in ("off", "OFF", "0", "No", "false\r")],
        *[("nvtx", text, True) for text in ("on", "1", " YES ", "True")],
        ("cuda_aware", "Auto", None),
        ("cuda_aware", "yes", True),
        ("cuda_aware", "no", False),
        ("stall_warning", "2.5", 2.5),
        ("stall_warning", "90 S", 90),
        ("stall_warning", "0", 0),
        ("eager_limit", "4k", 4096),
        ("chunk_size", "1_000", 992),
        ("profile", " /Some Folder/Mine.toml\r\n", "/Some Folder/Mine.toml"),
    ],
)
def test_values(name, text, value):
    assert read_settings({f"GPUMPI_{name.upper()}": text}) == Settings(**{name: value})


def test_names_in_lower_case():
    assert read_settings({"gpumpi_register": "off"}) == Settings(register=False)


def test_empty_and_unrelated_variables_leave_the_defaults():
    assert read_settings({"GPUMPI_CHUNK_SIZE": " ", "GPUMPI_ROOT": "/opt", "DIRECT": "off"}) == Settings()


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("GPUMPI_PINNED_LIMIT", "lots", "expected a size"),
        ("GPUMPI_PINNED_LIMIT", "-1", "expected a size"),
        ("GPUMPI_PINNED_LIMIT", "1.5", "expected a size"),
        ("GPUMPI_PINNED_LIMIT", "1,5G", "expected a size"),
        ("GPUMPI_PINNED_LIMIT", "9" * 400, "at most"),
        ("GPUMPI_EAGER_LIMIT", "1K", "at least 4096"),
        ("GPUMPI_CHUNK_SIZE", "0", "at least 256"),
        ("GPUMPI_CHUNK_SIZE", "2G", "at most"),
        ("GPUMPI_PROTOCOLS", "staged,nvlink", "eager, staged, shared, p2p, aware"),
        ("GPUMPI_PROTOCOLS", "staged,^p2p", "names to leave out"),
        ("GPUMPI_PROTOCOLS", "^", "names to leave out"),
        ("GPUMPI_DIRECT", "maybe", "on or off"),
        ("GPUMPI_CUDA_AWARE", "perhaps", "auto"),
        *[("GPUMPI_STALL_WARNING", text, "number of seconds") for text in ("-1", "nan", "inf", "soon")],
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_value_is_named_with_its_cause(name, text, cause):
    with pytest.raises(SettingError, match=cause) as error:
        read_settings({name: text})
    assert f"{name}={text!r}" in str(error.value)


@pytest.mark.parametrize("name, meant", [("GPUMPI_PROTOCOL", "GPUMPI_PROTOCOLS"), ("GPUMPI_CHUNKSIZE", "_CHUNK_SIZE")])
def test_a_misspelt_name_is_refused(name, meant):
    with pytest.raises(SettingError, match=f"{name} is not a setting; did you mean .*{meant}"):
        read_settings({name: "1"})


def test_every_field_has_its_variable():
    assert {f"GPUMPI_{field.name.upper()}" for field in dataclasses.fields(Settings)} == set(PARSERS)


@pytest.mark.parametrize(
    "tool, env, cause",
    [
        ("bench", {"GPUMPI_CHUNK_SIZE": "big"}, "GPUMPI_CHUNK_SIZE='big': expected a size"),
        ("info", {"GPUMPI_PROFILE": "missing.toml"}, "the profile missing.toml cannot be used"),
        ("tune", {"GPUMPI_PROTOCOL": "p2p"}, "did you mean GPUMPI_PROTOCOLS?"),
        ("check", {"GPUMPI_COLLECTIVES": "cpu"}, "GPUMPI_COLLECTIVES='cpu'"),
    ],
    ids=["bench", "info", "tune", "check"],
)
def test_tools_report_it_in_one_line(launch, tool, env, cause):
    # As the installed command does it.
    (launch.folder / f"gpumpi-{tool}").write_text(f"from gpumpi.tools.{tool} import main")
    command = ["-m", "gpumpi.tools.bench"] if tool == "bench" else [f"gpumpi-{tool}"]
    job = launch.python(*command, ranks=None, env=env, check=False)
    [line] = job.stderr.splitlines()
    assert job.returncode == 1 and line.startswith(f"gpumpi-{tool}: error: ") and cause in line


def test_a_tool_ends_when_only_one_rank_has_a_wrong_setting(launch):
    command = ["-m", "gpumpi.tools.info"]
    wrong_rank = [":", "-n", "1", "env", "GPUMPI_NVTX=loud", sys.executable, *command]
    job = launch.python(*command, *wrong_rank, ranks=1, check=False, timeout=20)
    assert job.returncode and job.stderr.count("gpumpi-info: error: GPUMPI_NVTX='loud'") == 1
