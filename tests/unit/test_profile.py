"""Reading and writing profiles."""

from pathlib import Path

import pytest

from gpumpi._base.settings import KIB, MIB, SettingError
from gpumpi._selector import profile
from gpumpi._selector.profile import ANY_SIZE, BUILT_IN, ROUTES, Profile

SAMPLE = Path(__file__).parents[1] / "data" / "profile-version-1.toml"
TEXT = SAMPLE.read_text()
EXPECTED = Profile(
    routes={"side": ((24 * KIB, ("eager",)), (1536 * KIB, ("shared", "p2p")), (ANY_SIZE, ("p2p", "shared")))},
    chunks={"shared": ((MIB, 128 * KIB), (ANY_SIZE, 2 * MIB)), "staged": ((ANY_SIZE, 512 * KIB),)},
    hardware={"gpu": "NVIDIA H200", "mpi": "MPICH"},
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.toml"


def test_version_1_stays_readable():
    assert profile.load(SAMPLE) == EXPECTED


@pytest.mark.parametrize(
    "original", [EXPECTED, BUILT_IN, Profile(), Profile(chunks={"p2p": ((1001, 272), (ANY_SIZE, 1 << 30))})]
)
def test_round_trip(original, path):
    profile.save(original, path)
    assert profile.load(path) == original
    assert list(path.parent.iterdir()) == [path]


def test_any_name_of_a_gpu_survives(path):
    original = Profile(hardware={"gpu": 'Tesla "Ü" \\ \N{ROCKET}'})
    profile.save(original, path)
    assert profile.load(path) == original


def test_an_empty_name_matches_any_hardware():
    assert profile.parse(TEXT.replace("NVIDIA H200", "")).hardware == {"mpi": "MPICH"}


def test_saving_follows_a_link(path, tmp_path):
    path.symlink_to(tmp_path / "site" / "shared.toml")
    profile.save(EXPECTED, path)
    assert path.is_symlink() and profile.load(tmp_path / "site" / "shared.toml") == EXPECTED


def test_the_built_in_profile_is_complete():
    assert set(BUILT_IN.routes) == set(ROUTES) and set(BUILT_IN.chunks) == {"staged", "shared", "p2p", "aware"}


@pytest.mark.parametrize(
    "old, new",
    [
        ("\n", "\r\n"),
        (" ", "\N{NO-BREAK SPACE}"),
        ("version", "\N{BYTE ORDER MARK}Version"),
        ("version = 1", 'version = "1"  # mine'),
        ("routes.side", "Routes.Side"),
        ('"p2p"', '" P2P "'),
        ('"1536KiB"', '"1.5 m"'),
        ('"24KiB"', "24576"),
        ('"any"', '"Any"'),
        ('up_to = "any"\n', ""),
        ('["eager"]', '"eager"'),
        ('["shared", "p2p"]', '"shared, p2p"'),
    ],
)
def test_as_people_type_and_save_it(old, new, path):
    assert old in TEXT
    path.write_bytes(TEXT.replace(old, new).encode())
    assert profile.load(path) == EXPECTED


@pytest.mark.parametrize(
    "old, new, cause",
    [
        (TEXT, "", "version is missing"),
        ("version = 1", "version = 2", "version is 2, and this gpumpi reads version 1"),
        ('"512KiB"]]', '"512', "end of document|line 21"),
        ("[chunks]", "[chunk]", "'chunk' is none of version, hardware, routes, chunks, collectives"),
        ("[chunks]", "[packets]\nproxy = '1KiB'\n[chunks]", "packets: 'proxy' is none of p2p, shared"),
        ("[chunks]", "[collectives]\nstaged = 'much'\n[chunks]", "collectives.staged: 'much': expected a size"),
        ("routes.side", "routes.sideways", "'sideways' is none of turns, side"),
        ('"eager"', '"nvlink"', "routes.side: 'nvlink' is none of eager"),
        ('["eager"]', "[]", "routes.side.protocols is empty"),
        ('protocols = ["eager"]', "", "routes.side.protocols must be a list"),
        ("up_to", "upto", "'upto' is none of up_to, protocols"),
        ('"24KiB"', '"24 apples"', "routes.side: '24 apples': expected a size"),
        ('"24KiB"', '"2MiB"', "routes.side: the sizes must rise"),
        ('up_to = "any"', 'up_to = "1GiB"', "the last entry must be for any size"),
        ('"128KiB"', "0", "chunks.shared .* at least 256"),
        ('[["any", "512KiB"]]', '["512KiB"]', "chunks.staged must hold pairs"),
        ('"MPICH"', "5", "hardware.mpi must be a str"),
        ('mpi = "MPICH"', 'GPU = "other"', "hardware: 'gpu' is there twice"),
        ("version = 1", "version = 1\nx = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_named_with_the_file(old, new, cause, path):
    assert old in TEXT
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(SettingError, match=cause) as error:
        profile.load(path)
    assert str(path) in str(error.value) and "\n" not in str(error.value)


def test_files_that_are_no_text(path):
    with pytest.raises(SettingError, match="No such file"):
        profile.load(path)
    with pytest.raises(SettingError, match="Is a directory"):
        profile.load(path.parent)
    path.write_text(TEXT, "utf-16")
    with pytest.raises(SettingError, match="UTF-8"):
        profile.load(path)


def test_which_file_is_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", "/home/me")
    assert profile.chosen_path(None) is None
    profile.save(EXPECTED, tmp_path / "gpumpi" / "profile.toml")
    assert profile.chosen_path(None) == tmp_path / "gpumpi" / "profile.toml"
    assert profile.chosen_path("None") is None
    assert profile.chosen_path("~/mine.toml") == Path("/home/me/mine.toml")


def test_never_means_that_a_way_is_not_taken():
    parsed = profile.parse("version = 1\n[collectives]\nnccl_within_node = 'never'\n[packets]\np2p = 'Never'")
    assert (parsed.collectives, parsed.packets) == ({"nccl_within_node": ANY_SIZE}, {"p2p": 0})
