"""gpumpi-tune: how it decides, the file that it writes, and that jobs then follow that file."""

import json

import pytest

from gpumpi._base.settings import KIB, MIB
from gpumpi._selector import profile
from gpumpi._selector.profile import ANY_SIZE, BUILT_IN, Profile
from gpumpi._selector.table import value_at
from gpumpi.tools import thresholds, tune
from gpumpi.tools.tune import Choice

emulated = pytest.mark.emulated
QUICK = ["-m", "gpumpi.tools.tune", "--max-size", "64K", "--rounds", "1", "-o", "tuned.toml"]
SIDE_BY_SIDE = {"EMULATOR_MPS": 1}
NETWORK = ((ANY_SIZE, ("staged",)),)

# Each rank sends each size to the other, and prints which protocols carried its own sends.
EXCHANGE = """
    import json, os, sys
    from mpi4py import MPI as plain
    os.environ["GPUMPI_PROFILE"] = {profiles!r}[plain.COMM_WORLD.rank]
    import cupy, numpy, gpumpi

    comm, carriers = gpumpi.MPI.COMM_WORLD, []
    other = 1 - comm.rank
    for size in [8, *{sizes!r}]:
        values = [numpy.random.default_rng([size, rank]).integers(0, 256, size, "u1") for rank in (0, 1)]
        received, before = cupy.zeros(size, "u1"), gpumpi.stats()["sent"]
        comm.Sendrecv(cupy.asarray(values[comm.rank]), other, recvbuf=received)
        assert (received.get() == values[other]).all()
        carriers += [name for name, sent in gpumpi.stats()["sent"].items() if sent != before[name]]
        comm.Barrier()
    results = comm.gather(carriers[1:])
    if comm.rank == 0:
        print(json.dumps(results))
"""


def timings(size, **seconds):
    return {Choice(name, tune.built_in_chunk(name, size)): rounds for name, rounds in seconds.items()}


def usual(route, size):
    return list(value_at(BUILT_IN.routes[route], size))


def test_a_narrow_or_unsteady_win_leaves_the_built_in_order():
    first, second, *_ = order = usual("side", MIB)
    for holder, challenger in [([10, 10, 10], [9.8, 9.8, 9.8]), ([10, 30, 30], [12, 12, 12]), ([10] * 3, [5, 11, 11])]:
        assert list(tune.ranking("side", MIB, timings(MIB, **{first: holder, second: challenger}))) == order


def test_a_clear_winner_moves_up_and_the_unmeasured_keep_their_places():
    first, second, third, fourth = usual("side", MIB)
    measured = timings(MIB, **{second: [10, 11, 10], fourth: [8, 8, 20]})
    assert tune.ranking("side", MIB, measured) == (first, fourth, third, second)


def test_chunk_sizes_change_only_for_a_clear_win():
    built_in, smaller, *_ = tune.choices("shared", 16 * MIB)
    assert tune.best_choices(16 * MIB, {built_in: [10], smaller: [9.9]}) == {"shared": built_in}
    assert tune.best_choices(16 * MIB, {built_in: [10], smaller: [8]}) == {"shared": smaller}


def test_eager_ends_at_32_kib_and_unmeasured_sizes_stay_as_they_were():
    assert tune.choices("eager", 32 * KIB) and not tune.choices("eager", 64 * KIB)
    results = {size: timings(size, eager=[1], p2p=[5], shared=[9]) for size in (16 * KIB, 32 * KIB)}
    results[64 * KIB] = timings(64 * KIB, p2p=[5], shared=[2])
    base = Profile(routes={"side": ((ANY_SIZE, ("staged",)),)})
    rows = tune.tuned(base, "side", results).routes["side"]
    assert [(size, names[0]) for size, names in rows] == [
        (32 * KIB, "eager"),
        (96 * KIB, "shared"),
        (ANY_SIZE, "staged"),
    ]


@pytest.mark.parametrize("seconds, beyond", [(1e-4, "aware"), (0.1, "staged")])
def test_on_a_slow_route_the_last_size_stands_for_all_larger_ones(seconds, beyond):
    base = Profile(routes={"network": ((ANY_SIZE, ("aware",)),)})
    results = {4 * MIB: timings(4 * MIB, staged=[seconds], aware=[2 * seconds])}
    rows = tune.tuned(base, "network", results).routes["network"]
    assert (value_at(rows, 4 * MIB)[0], value_at(rows, 64 * MIB)[0]) == ("staged", beyond)


def test_a_run_within_a_node_keeps_the_chunks_that_were_tuned_between_nodes():
    base = Profile(routes={"network": NETWORK}, chunks={"staged": ((ANY_SIZE, 48 * KIB),)})
    results = {64 * MIB: {Choice("staged", 2 * MIB): [1], Choice("shared", MIB): [1]}}
    assert tune.tuned(base, "node", results).chunks == base.chunks | {"shared": ((ANY_SIZE, MIB),)}
    assert tune.tuned(base, "network", results).chunks["staged"] == ((ANY_SIZE, 2 * MIB),)


@pytest.mark.parametrize("gpu, limit", [([1, 1, 1], 0), ([3, 3, 1], 8 * KIB), ([3, 3, 3], 256 * KIB)])
def test_a_threshold_lies_below_the_first_size_at_which_the_gpu_wins(gpu, limit):
    seconds = {size: (2, each) for size, each in zip(thresholds.SIZES, gpu, strict=False)}
    assert thresholds.Crossing("staged", seconds).limit() == limit


def test_what_is_kept_of_an_existing_file(tmp_path):
    path, here = tmp_path / "profile.toml", {"gpu": "A", "mpi": "M"}
    assert tune.base_profile(path, here) == Profile(hardware=here)
    for hardware, kept in [({"gpu": "a", "mpi": "M"}, True), ({}, True), ({"gpu": "B", "mpi": "M"}, False)]:
        profile.save(Profile({"network": NETWORK}, hardware=hardware), path)
        assert tune.base_profile(path, here) == Profile({"network": NETWORK} if kept else {}, hardware=here)


def test_the_selector_follows_what_was_measured(launch):
    path, env = launch.folder / "tuned.toml", SIDE_BY_SIDE | {"GPUMPI_PROTOCOLS": "^aware"}
    profile.save(Profile({"network": NETWORK}), path)
    job = launch.python(*QUICK, env=env)
    assert "100%" in job.stderr and "GPUMPI_PROFILE=tuned.toml" in job.stdout
    written = profile.load(path)
    assert written.routes.pop("network") == NETWORK and set(written.hardware) == {"gpu", "mpi"}
    [rows] = written.routes.values()
    sizes = [8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB]
    messages, collectives = job.stdout.split("Allreduce in microseconds")
    [(name, limit)] = written.collectives.items()
    assert f"{name}: {profile.format_size(limit)}" in collectives and collectives.count("KiB") >= 4
    selected = [line.split()[-1] for line in messages.splitlines() if line.split()[0].endswith("KiB")]
    assert selected == [next(name for name in value_at(rows, size) if name != "aware") for size in sizes]
    job = launch.script(EXCHANGE.format(profiles=[str(path)] * 2, sizes=sizes), env=env)
    assert json.loads(job.stdout) == [selected] * 2 and "gpumpi:" not in job.stderr


def test_ranks_with_different_profiles_agree_on_every_transfer(launch):
    orders = [["eager", "staged", "shared", "p2p"], ["p2p", "shared", "eager", "staged"]]
    sizes = [5000, 20_000, 100_001, 700_000]
    for rank, order in enumerate(orders):
        rows = tuple(zip([*sizes[:-1], ANY_SIZE], [(name,) for name in order], strict=True))
        chunks = dict.fromkeys(("staged", "shared", "p2p"), ((ANY_SIZE, 8 * KIB << 3 * rank),))
        profile.save(Profile(dict.fromkeys(profile.ROUTES, rows), chunks), launch.folder / f"{rank}.toml")
    job = launch.script(EXCHANGE.format(profiles=["0.toml", "1.toml"], sizes=sizes))
    assert json.loads(job.stdout) == orders


def test_a_profile_for_other_hardware_is_noticed_and_ignored(launch):
    routes = dict.fromkeys(profile.ROUTES, ((ANY_SIZE, ("eager",)),))
    profile.save(Profile(routes, hardware={"gpu": "Voodoo 2"}), launch.folder / "other.toml")
    profile.save(Profile(routes), launch.folder / "any.toml")
    job = launch.script(EXCHANGE.format(profiles=["other.toml", "any.toml"], sizes=[MIB]))
    ignoring, following = json.loads(job.stdout)
    assert ignoring != ["eager"] and following == ["eager"]
    assert job.stderr.count("other.toml was tuned for Voodoo 2") == 1


@emulated
def test_a_protocol_that_falls_back_is_not_timed(launch):
    env = SIDE_BY_SIDE | {"EMULATOR_FAIL": "cuIpcOpenMemHandle+=400"}
    output = launch.python(*QUICK, "--max-size", "8K", env=env).stdout
    assert "Left out p2p: shared carried the data; cuIpcOpenMemHandle failed" in output
    assert next(line for line in output.splitlines() if "selected" in line).split()[1:-1] == [
        "eager",
        "staged",
        "shared",
    ]


@pytest.mark.parametrize(
    "ranks, env, cause",
    [
        (2, {}, "tuned.toml is no profile"),
        (None, {}, "it needs 2 ranks, not 1"),
        pytest.param(2, {"EMULATOR_FAIL": "cuInit+=100"}, "it needs a GPU for each rank", marks=emulated),
    ],
    ids=["unreadable-file", "one-rank", "no-gpu"],
)
def test_refusals_leave_the_file_alone(launch, ranks, env, cause):
    (launch.folder / "tuned.toml").write_text("my notes")
    job = launch.python(*QUICK, ranks=ranks, env=env, check=False)
    assert job.returncode == 2 and job.stderr.count(f"gpumpi-tune: error: {cause}") == 1, job.stderr
    assert "Traceback" not in job.stderr and (launch.folder / "tuned.toml").read_text() == "my notes"


@pytest.mark.parametrize(
    "nccl, limit",
    [([1] * 7, 0), ([1, 3, 1, 1, 1, 1, 1], 8 * KIB), ([1] * 6 + [1.95], ANY_SIZE), ([3] * 6, None)],
    ids=["always", "from-a-size", "narrowly", "unmeasured"],
)
def test_nccl_gets_the_sizes_from_which_it_always_wins_clearly(nccl, limit):
    seconds = {size: (2, each) for size, each in zip(thresholds.NCCL_SIZES, nccl, strict=False)}
    crossing = thresholds.NcclCrossing("nccl_between_nodes", seconds)
    assert (crossing.limit() if crossing.is_conclusive() else None) == limit


@emulated
def test_it_measures_nccl_and_writes_the_winner(launch):
    source = f"""
        import sys, gpumpi
        from gpumpi.tools import thresholds, tune

        measure = thresholds.time_calls
        # The emulator's times mean nothing.
        def rigged(pair, size, *op):
            measure(pair, size, *op)
            return 1e-3 if thresholds.limits.nccl_within_node == 0 else size * 1e-7
        thresholds.time_calls = rigged
        status = tune.main({QUICK[2:]})
        assert gpumpi.stats()["collectives"]["nccl"] > 4 * thresholds.CALLS
        sys.exit(status)
    """
    output = launch.script(source, env={"EMULATOR_OWN_GPUS": 1}).stdout
    limit = profile.load(launch.folder / "tuned.toml").collectives["nccl_within_node"]
    table = output.partition("by NCCL")[2]
    assert limit == 8 * KIB and "nccl_within_node: 8KiB" in table and table.count("KiB") >= 4
