"""gpumpi-bench and the programs in bench/, as users start them. No figure is held to a speed."""

import csv
import json
import re
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
from cuda.bindings import nvrtc

from gpumpi.tools.bench.errors import BenchError
from gpumpi.tools.bench.halo import DIRECTIONS, neighbour
from gpumpi.tools.bench.job import Job
from gpumpi.tools.bench.memory import Memory
from gpumpi.tools.bench.options import parse
from gpumpi.tools.bench.overlap import KERNEL_SOURCE, hidden_share
from gpumpi.tools.bench.report import print_ways
from tests.launching import ROOT

QUICK = "-i 2 -x 1 -c"
COLLECTIVES = ["allreduce", "reduce_scatter", "allgather", "alltoall", "bcast"]


def bench(launch, command, **options):
    return launch.python("-m", "gpumpi.tools.bench", *command.split(), **options)


def records(launch, commands, prelude="", **options):
    """The JSON record of each command. They share one job, since starting it takes longer than they do."""
    program = f"""
        from gpumpi.tools.bench import main
        {prelude}
        for number, command in enumerate({commands!r}):
            assert main([*command.split(), *{QUICK!r}.split(), "--json", f"{{number}}.json"]) == 0, command
    """
    launch.script(program, before=["-m", "mpi4py"], **options)
    return [json.loads((launch.folder / f"{number}.json").read_text()) for number in range(len(commands))]


def series(record):
    return list(dict.fromkeys(result["series"] for result in record["results"]))


@pytest.mark.parametrize(
    ("command", "sizes"),
    [
        ("latency", [2**power for power in range(23)]),
        ("latency -m 4", [1, 2, 4]),
        ("latency -m 0:2", [0, 1, 2]),
        ("latency -m 3:20", [3, 6, 12]),
        ("bw -m 2MiB:", [2 << 20, 4 << 20]),
        ("bw -m 64M:", [64 << 20]),
        ("bw --sizes 4095,4k,4097", [4095, 4096, 4097]),
        ("halo -m 4", [4]),
        ("allreduce", [2**power for power in range(2, 21)]),
        ("reduce_scatter -m 0:8", [0, 4, 8]),
        ("alltoall -m 2", [1, 2]),
    ],
)
def test_sizes(command, sizes):
    assert parse(command.split(), ranks=2).sizes == sizes


@pytest.mark.parametrize(
    ("command", "ranks", "cause"),
    [
        ("", 2, "required"),
        ("speed", 2, "invalid choice"),
        ("latency D", 2, "each of the two ends"),
        ("latency D X", 2, "each of the two ends"),
        ("latency -m 8:4", 2, "MIN is above MAX"),
        ("latency -m :", 2, "expected a size"),
        ("latency -m lots", 2, "expected a size"),
        ("latency -m 2T", 2, "at most"),
        ("latency -m 8 --sizes 8", 2, "not allowed with"),
        ("latency -i 0", 2, "at least 1"),
        ("latency -x -1", 2, "at least 0"),
        ("latency --percentiles 101", 2, "0 to 100"),
        ("latency --protocol shared", 2, "needs D or M"),
        ("latency --baseline pinned P P", 2, "needs D or M"),
        ("latency --baseline osu", 2, "not one of"),
        ("overlap --forms kernel", 2, "needs D or M"),
        ("halo --sizes 0", 2, "from 1 to"),
        ("latency", 3, "exactly 2 ranks"),
        ("mbw_mr", 3, "even number"),
        ("halo", 1, "at least 2 ranks"),
        ("allreduce --sizes 4,6", 3, "multiples of its 4-byte elements"),
        ("allreduce -m 1:2", 3, "multiples of its 4-byte elements"),
        ("reduce_scatter --offset 2", 3, "multiples of its 4-byte elements"),
        ("allgather H H -W 8", 3, "allgather does not take -W 8"),
        ("alltoall --forms views", 3, "alltoall does not take --forms"),
        ("bcast D D --protocol p2p", 3, "bcast does not take --protocol"),
    ],
)
def test_bad_arguments_name_their_cause(command, ranks, cause):
    with pytest.raises(BenchError, match=cause):
        parse(command.split(), ranks)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 12])
def test_every_halo_piece_goes_to_another_rank_that_expects_it(ranks):
    for rank, direction in product(range(ranks), DIRECTIONS):
        other = neighbour(rank, ranks, direction)
        assert other != rank
        assert neighbour(other, ranks, tuple(-step for step in direction)) == rank


@pytest.mark.parametrize(
    ("name", "rank", "method", "sent", "received", "rest"),
    [
        ("allreduce", 0, "Allreduce", [(10, "float32")], [(10, "float32")], []),
        ("reduce_scatter", 0, "Reduce_scatter", [(10, "float32")], [(4, "float32")], [[4, 3, 3]]),
        ("allgather", 0, "Allgather", [(40, "uint8")], [(120, "uint8")], []),
        ("alltoall", 0, "Alltoall", [(120, "uint8")], [(120, "uint8")], []),
        ("bcast", 0, "Bcast", [(40, "uint8")], [], []),
        ("bcast", 2, "Bcast", [], [(40, "uint8")], []),
    ],
)
def test_what_40_bytes_mean_on_three_ranks(name, rank, method, sent, received, rest):
    calls = []

    def collective(method, sent, received, *rest):
        shapes = [[(array.size, array.dtype.name) for array in arrays] for arrays in (sent, received)]
        return lambda: calls.append([method, *shapes, list(rest)])

    job = Job(parse([name, "-i", "2", "-x", "1"], ranks=3), Memory())
    job.rank, job.ranks, job.link = rank, 3, lambda name: SimpleNamespace(collective=collective)
    list(job.options.benchmark.measure(job, 40))
    assert calls == [[method, sent, received, rest]] * 3


def test_ways_are_listed_with_their_sizes(capsys):
    print_ways({1: Counter(by_land=2), 2: Counter(by_land=3), 4: Counter(by_land=1, by_sea=4)})
    print_ways({1: Counter()})
    assert capsys.readouterr().out.splitlines() == [
        "# Device collectives by way: by_land 6 (sizes 1 to 4), by_sea 4 (size 4)",
        "# Device collectives by way: none",
    ]


def test_hidden_share():
    assert [hidden_share(4, 5, both) for both in (4, 5, 6, 9, 10)] == [100, 100, 75, 0, 0]


def test_the_overlap_kernel_compiles():
    _, program = nvrtc.nvrtcCreateProgram(KERNEL_SOURCE.encode(), b"busy.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (nvrtc.nvrtcResult.NVRTC_SUCCESS,)
    nvrtc.nvrtcDestroyProgram(program)


def test_the_table_is_like_osus(launch):
    lines = bench(launch, f"latency D D -m 4 {QUICK}").stdout.splitlines()
    rows = [line for line in lines if not line.startswith("#")]
    assert rows == ["%-10d%20.2f" % (size, float(row[10:])) for size, row in zip([1, 2, 4], rows, strict=True)]  # noqa: UP031
    # 3 sizes, 2 ranks, and 1 + 2 + 2 iterations to warm up, time and validate.
    assert lines[-2:] == ["# Validation passed", "# Device sends by protocol: eager 30; fallbacks: none"]


def test_the_files_hold_the_table_and_its_context(launch):
    command = "bw -m 2 -W 3 -i 5 --baseline mpi4py --percentiles 50,99 --json a.json --csv a.csv --plot a.svg"
    printed = bench(launch, command, env={"GPUMPI_CHUNK_SIZE": "64K"}).stdout.splitlines()
    record = json.loads((launch.folder / "a.json").read_text())
    results = record.pop("results")
    assert (record["format_version"], record["command"]) == (1, f"gpumpi-bench {command}")
    assert record["settings"]["GPUMPI_CHUNK_SIZE"] == "64K" and record["options"]["window"] == 3
    assert "MPI" in record["library"]["version"]
    assert [(bool(rank["cpu"]), rank["gpu"]) for rank in record["hardware"]] == [(True, None)] * 2
    keys = [(result["size"], result["series"], result["percentile"]) for result in results]
    assert keys == list(product([1, 2], ["gpumpi", "mpi4py"], [None, 50, 99]))
    cells = [cell for line in printed if not line.startswith("#") for cell in line.split()[1:]]
    assert cells == [f"{result['value']:.2f}" for result in results]

    lines = (launch.folder / "a.csv").read_text().splitlines()
    comments = [line[2:].split(": ", 1) for line in lines if line.startswith("#")]
    assert {name: json.loads(value) for name, value in comments} == record
    assert [float(row["value"]) for row in csv.DictReader(lines[len(comments) :])] == [r["value"] for r in results]
    assert "mpi4py p99" in (launch.folder / "a.svg").read_text()


def test_figures_follow_from_the_clock(launch):
    """With a clock on which every timed loop takes 1 s, and so each of its 2 iterations 0.5 s."""
    clock = "import itertools, gpumpi.tools.bench.timing as t; t.perf_counter = itertools.count().__next__"
    commands = [f"{name} --sizes 1000" for name in ("latency", "bw -W 5", "bibw -W 5", "mbw_mr -W 5", "pieces -N 2")]
    found = [[result["value"] for result in record["results"]] for record in records(launch, commands, clock)]
    assert found == [[250_000], [0.01], [0.02], [0.01, 10], [250_000] * 4]


def test_on_four_ranks(launch):
    """Whatever is timed takes 0.25 s on rank 0, 0.5 s on rank 1 and so on: 1 s on the slowest, 0.625 s on average."""
    clock = (
        "import itertools, gpumpi.tools.bench.timing as t; "
        "t.perf_counter = itertools.count(step=(t.MPI.COMM_WORLD.rank + 1) / 4).__next__"
    )
    commands = ["mbw_mr D D --sizes 1000 -W 5", "halo D D --sizes 3 --forms views", "bcast -m 1 --percentiles 50"]
    two_pairs, halo, bcast = records(launch, commands, clock, ranks=4)
    assert [result["value"] for result in two_pairs["results"]] == [0.02, 20]
    assert two_pairs["protocols"] == {"1000": {"eager": 2 * 5 * 5}}
    assert halo["protocols"] == {"3": {"eager": 4 * 26 * 5}}
    assert [(result["percentile"], result["value"]) for result in bcast["results"]] == [(None, 625_000), (50, 625_000)]


@pytest.mark.parametrize("memory", ["H H", "D D", "M P", "D H"])
def test_every_benchmark_delivers_its_data(launch, memory):
    on_device = memory != "H H"
    baselines = ["pageable", "pinned"] if on_device else ["mpi4py"]
    expected = {
        "latency --sizes 0,1,70001 --offset 3": ["gpumpi", *baselines],
        "bw --sizes 8,70001 -W 3": ["gpumpi", *baselines],
        "bibw --sizes 8,70001 -W 3": ["gpumpi", *baselines],
        "overlap --sizes 70001 --forms host": [
            link + form for link in ["gpumpi", *baselines] for form in ("", " host")
        ],
        "halo --sizes 1,24": ["views", "persistent", "subarray", "packed", *baselines],
        "pieces --sizes 1001 -N 9": ["segments", "reused", "contiguous", "isends", *baselines],
    }
    commands = [command.replace(" ", f" {memory} ", 1) + " --baseline " + ",".join(baselines) for command in expected]
    for record, columns in zip(records(launch, commands), expected.values(), strict=True):
        assert series(record) == columns
        assert any(record["protocols"].values()) == on_device
        assert "collectives" not in record


def test_every_collective_delivers_its_data(launch):
    # Among three ranks, reduce_scatter leaves two with nothing at 4 bytes, and divides 70,000 unevenly.
    variants = {
        "H H --sizes 4 --baseline mpi4py": ["gpumpi", "mpi4py"],
        "D D --sizes 4,70000 --offset 4 --baseline pinned": ["gpumpi", "pinned"],
        "M H --sizes 0,40 --baseline pageable": ["gpumpi", "pageable"],
    }
    cases = list(product(COLLECTIVES, variants))
    found = records(launch, [" ".join(case) for case in cases], ranks=3)
    for (name, variant), record in zip(cases, found, strict=True):
        assert (record["benchmark"], series(record)) == (name, variants[variant])
        calls = {size: sum(ways.values()) for size, ways in record["collectives"].items()}
        if variant.startswith("D D"):
            assert calls == {"4": 3 * 5, "70000": 3 * 5}, name
        assert any(calls.values()) != variant.startswith("H H"), name


def test_a_collective_on_one_rank_shows_the_way_that_it_went(launch):
    lines = bench(launch, f"allreduce D D -m 8 {QUICK} --csv a.csv", ranks=None).stdout.splitlines()
    assert [line.split()[0] for line in lines if not line.startswith("#")] == ["4", "8"]
    way = re.fullmatch(r"# Device collectives by way: (\w+) 10 \(sizes 4 to 8\)", lines[-3])[1]
    assert f"# collectives: {json.dumps({4: {way: 5}, 8: {way: 5}})}\n" in (launch.folder / "a.csv").read_text()


@pytest.mark.gpu
def test_overlap_with_a_kernel(launch):
    (record,) = records(launch, ["overlap D D --sizes 1M"])
    assert series(record) == ["gpumpi", "gpumpi kernel", "gpumpi host"]


def test_a_chosen_protocol_carries_the_data(launch):
    protocols = ["eager", "staged", "shared", "p2p"]
    found = records(launch, [f"latency D D --sizes 4K,256K --protocol {protocol}" for protocol in protocols])
    assert [record["protocols"] for record in found] == [{"4096": {"eager": 10}, "262144": {p: 10}} for p in protocols]


@pytest.mark.emulated
def test_the_last_line_shows_a_fallback(launch):
    refused = {"EMULATOR_FAIL": "cuIpcOpenMemHandle+"}
    closing = bench(launch, f"latency D D --sizes 256K --protocol p2p {QUICK}", env=refused).stdout.splitlines()[-1]
    assert re.fullmatch(r"# Device sends by protocol: (shared|staged) 10; fallbacks: p2p: .+", closing)


@pytest.mark.emulated
def test_the_mpi4py_baseline_runs_on_a_cuda_aware_library(launch):
    aware = {"EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes"}
    (record,) = records(launch, ["bw D D --sizes 64K -W 2 --baseline mpi4py --protocol aware"], env=aware)
    assert series(record) == ["gpumpi", "mpi4py"]
    assert record["protocols"] == {"65536": {"aware": 2 * 5}}


def test_a_refusal_ends_the_job_with_status_2(launch):
    job = bench(launch, "latency H D", env={"EMULATOR_GPUS": 0, "CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert job.returncode == 2 and "Traceback" not in job.stderr, job.stderr
    assert job.stderr.count("gpumpi-bench: error: rank 1: device buffers need a GPU") == 2, job.stderr


def test_every_rank_refuses(launch):
    program = """
        import contextlib, io, re, sys
        from unittest.mock import patch
        from gpumpi.tools.bench import main
        from gpumpi.tools.bench.links import Link

        def assert_refused(command, cause):
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                status = main(command.split())
            said = stderr.getvalue()
            assert status == 2 and re.fullmatch(f"gpumpi-bench: error: .*{cause}.*\\n", said), (command, said)

        with patch.dict(sys.modules, cupy=None):
            assert_refused("latency D D", "need a GPU and CuPy")
        assert_refused("bw -W 0", "at least 1")
        assert_refused("latency --json missing/a.json", "rank 0: cannot write")
        assert_refused("latency --plot a.txt", "image format")
        assert_refused("latency D D --baseline mpi4py", "needs a CUDA-aware MPI")
        assert_refused("latency D D --protocol aware", "needs a CUDA-aware MPI")
        assert_refused("latency D D --protocol p2p", "not allowed by GPUMPI_PROTOCOLS")

        def stale_link(link, comm, waitall, first={}):
            link.comm, link.recv = comm, comm.Recv
            link.send = lambda array, peer: comm.Send(first.setdefault(id(array), array.copy()), peer)

        with patch.object(Link, "__init__", stale_link):
            assert_refused("latency --sizes 64 -i 1 -c", "validation failed for gpumpi at size 64")

        def stale_collective(link, method, sent, received, *rest):
            first = []

            def call():
                first[:] = first or [array.copy() for array in sent]
                getattr(link.comm, method)(*first, *received, *rest)

            return call

        with patch.object(Link, "collective", stale_collective):
            for name in ("allreduce", "reduce_scatter", "allgather", "alltoall", "bcast"):
                what = "the sum" if "reduce" in name else "the data from rank"
                assert_refused(f"{name} --sizes 64 -i 1 -c", f"validation failed for gpumpi at size 64: {what}")
    """
    launch.script(program, before=["-m", "mpi4py"], env={"GPUMPI_CUDA_AWARE": "no", "GPUMPI_PROTOCOLS": "^p2p"})


def test_ping_pong_latency_for_other_tools(launch):
    program = """
        import cupy, gpumpi
        from gpumpi import MPI
        from gpumpi.tools.bench import ping_pong_latency

        comm = MPI.COMM_WORLD
        incoming = cupy.zeros(8)
        seconds = ping_pong_latency(comm, cupy.full(8, comm.rank + 1.0), incoming, iterations=3, warmup=1)
        assert seconds > 0 and comm.allgather(seconds) == [seconds] * 2
        assert incoming.get().tolist() == [2 - comm.rank] * 8
        assert gpumpi.stats()["sent"]["eager"]["messages"] == 4
    """
    launch.script(program, before=["-m", "mpi4py"])


ROWS_OF_PROGRAMS = {
    2: {
        "footprint.py --sizes 64K,1M --pair-sizes 1K,64K": 3,
        "host_copy.py --size 300K -i 1": 4,
        "outstanding.py --requests 2,5 --messages 1": 4,
        "idle.py --seconds 0.02": 5,
        "backlog.py --messages 3,30": 2,
        "habits.py --large 1M -i 1": 7,
        "stand_ins.py --sizes 16K -i 1": 6,
    },
    3: {
        "footprint.py --pair-sizes 64K": 1,
        "bcast.py --sizes 1K,300K -i 1": 2,
        "collectives.py --edge 6 --sizes 1K -i 1": 8,
    },
}


@pytest.mark.parametrize("ranks", ROWS_OF_PROGRAMS)
def test_programs_print_a_validated_table(launch, ranks):
    expected = ROWS_OF_PROGRAMS[ranks]
    program = f"""
        import runpy, sys
        sys.path.insert(0, {str(ROOT / "bench")!r})
        for command in {list(expected)!r}:
            sys.argv = command.split()
            runpy.run_module(sys.argv[0].removesuffix(".py"), run_name="__main__")
    """
    output = launch.script(program, before=["-m", "mpi4py"], ranks=ranks).stdout
    *outputs, rest = re.split(r"# Validation passed\n#.*\n", output)
    assert not rest
    for (command, rows), printed in zip(expected.items(), outputs, strict=True):
        table = [line for line in printed.splitlines() if not line.startswith("#")]
        assert len(table) == rows and all(re.search(r"\d\.\d\d$", row) for row in table), command


@pytest.mark.parametrize(
    "name, mode", [("latency", "stream"), ("halo", "graph"), ("reduce_scatter", "graph"), ("bcast", "stream")]
)
def test_queued_modes(launch, name, mode):
    arguments = [name, "D", "D", "--mode", mode, "--sizes", "12", "-i", 12, "-c", "--baseline", "pinned"]
    job = launch.python("-m", "gpumpi.tools.bench", *arguments, env={"EMULATOR_MPS": 1})
    assert f"# Mode {mode}; rank 0's routes: self, p2p" in job.stdout and "# Validation passed" in job.stdout
    assert "Device sends by protocol: none" in job.stdout
