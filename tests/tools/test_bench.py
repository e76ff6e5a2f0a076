"""gpumpi-bench and the programs in bench/, as users start them. No figure is held to a speed."""

import csv
import json
import re
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
from cuda.bindings import nvrtc

from gpumpi.tools.bench.halo import DIRECTIONS, neighbour
from gpumpi.tools.bench.job import Job
from gpumpi.tools.bench.options import parse
from gpumpi.tools.bench.overlap import KERNEL_SOURCE, hidden_share
from gpumpi.tools.bench.report import print_ways
from gpumpi.tools.harness.memory import Memory
from gpumpi.tools.harness.ranks import Refusal
from gpumpi.tools.harness.tables import Table
from tests.launching import ROOT, Launcher
from tests.tools.batches import batch

QUICK = "-i 2 -x 1 -c"
COLLECTIVES = ["allreduce", "reduce_scatter", "allgather", "alltoall", "bcast"]
PROTOCOLS = ["eager", "staged", "shared", "p2p"]
MEMORIES = ["H H", "D D", "M P", "D H"]
TABLE = "latency D D -m 4"
FILES = "bw -m 2 -W 3 -i 5 --baseline mpi4py --percentiles 50,99 --json a.json --csv a.csv --plot a.svg"
CHOSEN = [f"latency D D --sizes 4K,256K --protocol {protocol}" for protocol in PROTOCOLS]
CLOCKED = [f"{name} --sizes 1000" for name in ("latency", "bw -W 5", "bibw -W 5", "mbw_mr -W 5", "pieces -N 2")]
# Among three ranks, reduce_scatter leaves two with nothing at 4 bytes, and divides 70,000 unevenly.
VARIANTS = {
    "H H --sizes 4 --baseline mpi4py": ["gpumpi", "mpi4py"],
    "D D --sizes 4,70000 --offset 4 --baseline pinned": ["gpumpi", "pinned"],
    "M H --sizes 0,40 --baseline pageable": ["gpumpi", "pageable"],
}
ROWS_OF_PROGRAMS = {
    2: {
        "footprint.py --sizes 64K,1M --pair-sizes 1K,64K": 3,
        "host_copy.py --size 300K -i 1": 4,
        "outstanding.py --requests 2,5 --messages 1": 4,
        "idle.py --seconds 0.02": 5,
        "backlog.py --messages 3,30": 2,
        "habits.py --large 1M -i 1": 7,
        "staging.py --sizes 16K -i 1": 6,
    },
    3: {
        "footprint.py --pair-sizes 64K": 1,
        "bcast.py --sizes 1K,300K -i 1": 2,
        "collectives.py --edge 6 --sizes 1K -i 1": 8,
    },
}
PING_PONG = """
    import cupy, gpumpi
    from gpumpi.tools.harness.timing import ping_pong_latency

    comm, incoming = gpumpi.MPI.COMM_WORLD, cupy.zeros(8)
    before = gpumpi.stats()["sent"]["eager"]["messages"]
    seconds = ping_pong_latency(comm, cupy.full(8, comm.rank + 1.0), incoming, iterations=3, warmup=1)
    found = comm.gather([seconds, incoming.get().tolist(), gpumpi.stats()["sent"]["eager"]["messages"] - before])
    if found:
        print(found)
"""


def columns_of_benchmarks(memory):
    baselines = ["mpi4py"] if memory == "H H" else ["pageable", "pinned"]
    links = ["gpumpi", *baselines]
    edges = "1,24" if memory in ("H H", "D D") else "24"  # at 24 the faces are too large for `eager`
    columns = {
        "latency --sizes 0,1,70001 --offset 3": links,
        "bw --sizes 8,70001 -W 3": links,
        "bibw --sizes 8,70001 -W 3": links,
        "overlap --sizes 70001 --forms host": [link + form for link in links for form in ("", " host")],
        f"halo --sizes {edges}": ["views", "persistent", "subarray", "packed", *baselines],
        "pieces --sizes 1001 -N 9": ["segments", "reused", "contiguous", "isends", *baselines],
    }
    return {f"{key.replace(' ', f' {memory} ', 1)} --baseline {','.join(baselines)}": columns[key] for key in columns}


def bench(launch, command, **options):
    return launch.python("-m", "gpumpi.tools.bench", *command.split(), **options)


def running(arguments):
    return f"from gpumpi.tools.bench import main; assert main({arguments!r}) == 0"


def quickly(*commands):
    """Steps of a batch. Each leaves its record in a file that is named after it."""
    return {each: running([*each.split(), *QUICK.split(), "--json", f"{each}.json"]) for each in commands}


def programs(ranks):
    """Steps of a batch. They skip the warm-up, which would be two thirds of their time."""
    source = f"""
        import runpy, sys
        from gpumpi.tools.harness.timing import time_each
        sys.path.insert(0, {str(ROOT / "bench")!r})
        import common

        common.time_each = lambda *arguments, warmup: time_each(*arguments)
        sys.argv = COMMAND.split()
        runpy.run_module(sys.argv[0].removesuffix(".py"), run_name="__main__")
    """
    return {command: source.replace("COMMAND", repr(command)) for command in ROWS_OF_PROGRAMS[ranks]}


def clock(step):
    """A step of a batch, after which each reading of the clock advances it by that much."""
    imports = "import itertools, gpumpi.tools.harness.timing as t"
    return {"clock": f"{imports}; t.perf_counter = itertools.count(step={step}).__next__"}


class Runs:
    def __init__(self, launch, steps, **options):
        self.folder, self.printed = launch.folder, batch(launch, steps, **options)

    def records(self, commands):
        return [json.loads((self.folder / f"{command}.json").read_text()) for command in commands]


@pytest.fixture(scope="module")
def shared_runs(request, tmp_path_factory, _compiled_kernels):
    on_gpu = request.config.getoption("--gpu")
    return lambda steps, **options: Runs(Launcher(on_gpu, tmp_path_factory.mktemp("bench")), steps, **options)


@pytest.fixture(scope="module")
def on_2_ranks(shared_runs):
    benchmarks = [command for memory in MEMORIES for command in columns_of_benchmarks(memory)]
    steps = quickly(TABLE, *benchmarks, *CHOSEN) | {FILES: running(FILES.split()), "ping-pong": PING_PONG}
    return shared_runs(steps | programs(2) | clock(1) | quickly(*CLOCKED), env={"GPUMPI_CHUNK_SIZE": "64K"})


@pytest.fixture(scope="module")
def on_3_ranks(shared_runs):
    return shared_runs(quickly(*map(" ".join, product(COLLECTIVES, VARIANTS))) | programs(3), ranks=3)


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
    with pytest.raises(Refusal, match=cause):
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
    job.rank, job.ranks, job.link = rank, 3, lambda name: SimpleNamespace(collective=collective, queued=False)
    list(job.options.benchmark.measure(job, 40))
    assert calls == [[method, sent, received, rest]] * 3


def test_ways_are_listed_with_their_sizes(capsys):
    print_ways({1: Counter(by_land=2), 2: Counter(by_land=3), 4: Counter(by_land=1, by_sea=4)})
    print_ways({1: Counter()})
    assert capsys.readouterr().out.splitlines() == [
        "# Device collectives by way: by_land 6 (sizes 1 to 4), by_sea 4 (size 4)",
        "# Device collectives by way: none",
    ]


def test_rows_appear_one_by_one_under_their_titles(capsys):
    table = Table("Size", "short", "a title that needs more than its column", label_width=8)
    table.add(1, 0.5, 2.0)
    titles, first = capsys.readouterr().out.splitlines()
    table.add(4 << 20, 123456789.125, float("inf"))
    (second,) = capsys.readouterr().out.splitlines()
    assert titles.startswith("# Size") and len(titles) == len(first) == len(second)
    assert (first.split(), second.split()) == (["1", "0.50", "2.00"], ["4194304", "123456789.12", "inf"])


def test_hidden_share():
    assert [hidden_share(4, 5, both) for both in (4, 5, 6, 9, 10)] == [100, 100, 75, 0, 0]


def test_the_overlap_kernel_compiles():
    _, program = nvrtc.nvrtcCreateProgram(KERNEL_SOURCE.encode(), b"busy.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (nvrtc.nvrtcResult.NVRTC_SUCCESS,)
    nvrtc.nvrtcDestroyProgram(program)


def test_the_table_is_like_osus(on_2_ranks):
    lines = on_2_ranks.printed[TABLE].splitlines()
    rows = [line for line in lines if not line.startswith("#")]
    assert rows == ["%-10d%20.2f" % (size, float(row[10:])) for size, row in zip([1, 2, 4], rows, strict=True)]  # noqa: UP031
    # 3 sizes, 2 ranks, and 1 + 2 + 2 iterations to warm up, time and validate.
    assert lines[-2:] == ["# Validation passed", "# Device sends by protocol: eager 30; fallbacks: none"]


def test_the_files_hold_the_table_and_its_context(on_2_ranks):
    printed = on_2_ranks.printed[FILES].splitlines()
    record = json.loads((on_2_ranks.folder / "a.json").read_text())
    results = record.pop("results")
    assert (record["format_version"], record["command"]) == (1, f"gpumpi-bench {FILES}")
    assert record["settings"]["GPUMPI_CHUNK_SIZE"] == "64K" and record["options"]["window"] == 3
    assert "MPI" in record["library"]["version"]
    assert [(bool(rank["cpu"]), rank["gpu"]) for rank in record["hardware"]] == [(True, None)] * 2
    keys = [(result["size"], result["series"], result["percentile"]) for result in results]
    assert keys == list(product([1, 2], ["gpumpi", "mpi4py"], [None, 50, 99]))
    cells = [cell for line in printed if not line.startswith("#") for cell in line.split()[1:]]
    assert cells == [f"{result['value']:.2f}" for result in results]

    lines = (on_2_ranks.folder / "a.csv").read_text().splitlines()
    comments = [line[2:].split(": ", 1) for line in lines if line.startswith("#")]
    assert {name: json.loads(value) for name, value in comments} == record
    assert [float(row["value"]) for row in csv.DictReader(lines[len(comments) :])] == [r["value"] for r in results]
    assert "mpi4py p99" in (on_2_ranks.folder / "a.svg").read_text()


def test_figures_follow_from_the_clock(on_2_ranks):
    """With a clock on which every timed loop takes 1 s, and so each of its 2 iterations 0.5 s."""
    found = [[result["value"] for result in record["results"]] for record in on_2_ranks.records(CLOCKED)]
    assert found == [[250_000], [0.01], [0.02], [0.01, 10], [250_000] * 4]


def test_on_four_ranks(launch):
    """Whatever is timed takes 0.25 s on rank 0, 0.5 s on rank 1 and so on: 1 s on the slowest, 0.625 s on average."""
    commands = ["mbw_mr D D --sizes 1000 -W 5", "halo D D --sizes 3 --forms views", "bcast -m 1 --percentiles 50"]
    steps = clock("(t.MPI.COMM_WORLD.rank + 1) / 4") | quickly(*commands)
    two_pairs, halo, bcast = Runs(launch, steps, ranks=4).records(commands)
    assert [result["value"] for result in two_pairs["results"]] == [0.02, 20]
    assert two_pairs["protocols"] == {"1000": {"eager": 2 * 5 * 5}}
    assert halo["protocols"] == {"3": {"eager": 4 * 26 * 5}}
    assert [(result["percentile"], result["value"]) for result in bcast["results"]] == [(None, 625_000), (50, 625_000)]


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_benchmark_delivers_its_data(on_2_ranks, memory):
    expected = columns_of_benchmarks(memory)
    for record, columns in zip(on_2_ranks.records(expected), expected.values(), strict=True):
        assert series(record) == columns
        assert any(record["protocols"].values()) == (memory != "H H")
        assert "collectives" not in record


def test_every_collective_delivers_its_data(on_3_ranks):
    cases = list(product(COLLECTIVES, VARIANTS))
    found = on_3_ranks.records(map(" ".join, cases))
    for (name, variant), record in zip(cases, found, strict=True):
        assert (record["benchmark"], series(record)) == (name, VARIANTS[variant])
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
    command = "overlap D D --sizes 1M"
    (record,) = Runs(launch, quickly(command)).records([command])
    assert series(record) == ["gpumpi", "gpumpi kernel", "gpumpi host"]


def test_a_chosen_protocol_carries_the_data(on_2_ranks):
    found = on_2_ranks.records(CHOSEN)
    assert [record["protocols"] for record in found] == [{"4096": {"eager": 10}, "262144": {p: 10}} for p in PROTOCOLS]


@pytest.mark.emulated
def test_the_last_line_shows_a_fallback(launch):
    refused = {"EMULATOR_FAIL": "cuIpcOpenMemHandle+"}
    closing = bench(launch, f"latency D D --sizes 256K --protocol p2p {QUICK}", env=refused).stdout.splitlines()[-1]
    assert re.fullmatch(r"# Device sends by protocol: (shared|staged) 10; fallbacks: p2p: .+", closing)


@pytest.mark.emulated
def test_the_mpi4py_baseline_runs_on_a_cuda_aware_library(launch):
    aware = {"EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes"}
    command = "bw D D --sizes 64K -W 2 --baseline mpi4py --protocol aware"
    (record,) = Runs(launch, quickly(command), env=aware).records([command])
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


def test_ping_pong_latency_for_other_tools(on_2_ranks):
    seconds, incoming, messages = zip(*json.loads(on_2_ranks.printed["ping-pong"]), strict=True)
    assert seconds[0] == seconds[1] > 0 and incoming == ([2] * 8, [1] * 8) and messages == (4, 4)


@pytest.mark.emulated
def test_the_plain_habits_leave_gpumpi_out(launch):
    command = "-m", "mpi4py", ROOT / "bench" / "habits.py", "--plain", "--large", "1M", "-i", 1
    assert "Device sends by protocol: none;" in launch.python(*command, env={"EMULATOR_TOUCHABLE": 1}).stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    "allocator, way", [("expandable_segments:True", "mapped"), ("backend:cudaMallocAsync", "chunked")]
)
def test_program_for_the_allocators_of_pytorch(launch, allocator, way):
    pytest.importorskip("torch")
    command = "-m", "mpi4py", ROOT / "bench" / "allocators.py", "--sizes", "32M", "-i", 5
    job = launch.python(*command, env=dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], allocator))
    assert f"Allreduce {32 << 20} {way}" in " ".join(job.stdout.split()) and "Validation passed" in job.stdout


@pytest.mark.parametrize("ranks", ROWS_OF_PROGRAMS)
def test_programs_print_a_validated_table(request, ranks):
    runs = request.getfixturevalue(f"on_{ranks}_ranks")
    for command, rows in ROWS_OF_PROGRAMS[ranks].items():
        printed, rest = re.split(r"# Validation passed\n#.*\n", runs.printed[command])
        table = [line for line in printed.splitlines() if not line.startswith("#")]
        assert not rest and len(table) == rows and all(re.search(r"\d\.\d\d$", row) for row in table), command


def test_queued_modes(launch):
    modes = {"latency": "stream", "halo": "graph", "reduce_scatter": "graph", "bcast": "stream"}
    common = "--sizes 12 -i 12 -x 1 -c --baseline pinned"
    steps = {name: running(f"{name} D D --mode {mode} {common}".split()) for name, mode in modes.items()}
    for name, printed in batch(launch, steps, env={"EMULATOR_MPS": 1}).items():
        assert f"# Mode {modes[name]}; rank 0's routes: self, p2p" in printed and "# Validation passed" in printed
        assert "Device sends by protocol: none" in printed
