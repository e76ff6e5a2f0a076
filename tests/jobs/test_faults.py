"""Faults that take a job of their own. With `--gpu` this file is all of the fault tests that a real GPU can run."""

import importlib.util
import json
import os
from pathlib import Path

import pytest

emulated = pytest.mark.emulated


def protocols_in(stats):
    return {name for name, tally in stats["sent"].items() if tally["messages"]}


@pytest.mark.gpu
def test_load_and_bad_input(launch):
    env = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], "expandable_segments:True")
    launch.suite(files=["test_load.py", "test_bad_input.py"], env=env, passes=5)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax(launch):
    launch.suite("-k", "jax", files=["test_libraries.py"], env={"TEST_WITH_JAX": 1}, passes=1)


def test_tiny_pools(launch):
    env = {"GPUMPI_PINNED_LIMIT": "64KiB", "GPUMPI_OUTBOX_LIMIT": "32KiB"}
    launch.suite("-k", "hundreds", files=["test_load.py"], env=env, passes=1)


@emulated
@pytest.mark.parametrize("peer_access", [0, 1])
def test_two_gpus_in_each_rank(launch, peer_access):
    env = {"EMULATOR_GPUS": 2, "EMULATOR_PEER_ACCESS": peer_access}
    launch.suite("-k", "two_gpus", files=["test_load.py"], env=env, passes=4)


OTHER_CONTAINER = (
    "import os\nos.readlink = lambda path, real=os.readlink: '/dev/null' if '/fd/' in str(path) else real(path)"
)
NO_PEERS = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_PEER_ACCESS": 0}
REFUSALS = {
    "ipc-open": ("", NO_PEERS, "p2p", "shared", "PEER_ACCESS_UNSUPPORTED"),
    "ipc-export": ("", {"EMULATOR_FAIL": "cuIpcGetMemHandle+=801"}, "p2p", "shared", "NOT_SUPPORTED"),
    "device-memory": ("", {"EMULATOR_FAIL": "cuMemAlloc+=2", "GPUMPI_DIRECT": "off"}, "p2p", "shared", "OUT_OF_MEMORY"),
    "pinned-memory": (
        "",
        {"EMULATOR_FAIL": "cuMemHostRegister+=2,cuMemHostAlloc+=2"},
        "shared",
        "shared",
        "registration",
    ),
    "containers": (OTHER_CONTAINER, NO_PEERS, "p2p", "staged", "segment not opened"),
}


@emulated
@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_leads_to_another_path_and_a_reason(run, case):
    first, env, wanted, used, reason = REFUSALS[case]
    source = f"""
        exchange({wanted!r})
        exchange({wanted!r}, step=3)
        report(gpumpi.stats())
    """
    for stats in json.loads(run(source, first, env).stdout):
        assert protocols_in(stats) == {used}
        assert any(reason in text for text in stats["fallbacks"]), stats["fallbacks"]


@emulated
def test_python_without_memfd_create_still_shares_segments(run):
    job = run("exchange('shared')\nreport(gpumpi.stats())", first="import os\nvars(os).pop('memfd_create', None)")
    assert [protocols_in(stats) for stats in json.loads(job.stdout)] == [{"shared"}] * 2


@emulated
def test_gpu_chosen_after_import(run):
    source = """
        import emulated_driver
        comm.Sendrecv_replace(numpy.zeros(1000), peer)
        assert not emulated_driver.calls("cuDevicePrimaryCtxRetain")
        cupy.cuda.Device(1 + comm.rank).use()
        exchange("p2p")
        from cuda.bindings import driver
        assert gpumpi.stats()["sent"]["p2p"]["messages"] == 2
        report([gpu for gpu in range(3) if driver.cuDevicePrimaryCtxGetState(gpu)[2]])
    """
    assert json.loads(run(source, env={"EMULATOR_GPUS": 3}).stdout) == [[1], [2]]


@emulated
def test_first_use_of_the_gpu_is_a_pinned_receive_buffer(run):
    source = """
        cupy.cuda.Device(0).use()
        values = support.pattern(support.LARGE)
        array = gpumpi.empty_pinned(values.size, values.dtype) if comm.rank else support.device(values)
        with forcing("p2p"):
            support.transfer(comm, array, array)
        report(bool((support.fetch(array) == values).all()))
    """
    assert json.loads(run(source, timeout=20).stdout) == [True, True]


def test_every_order_of_ending_is_silent(run):
    first = """
        import atexit
        last_words = []
        atexit.register(lambda: [call() for call in last_words])
    """
    source = """
        import gc
        from cuda.bindings import driver

        def tear_cuda_down():
            if support.EMULATED:
                import emulated_driver
                emulated_driver.call("emulatorFail", b"*+=4")
            else:
                support.side_stream.cache_clear()
                gc.collect()
                cupy.get_default_memory_pool().free_all_blocks()
                cupy.get_default_pinned_memory_pool().free_all_blocks()
                assert not driver.cuDevicePrimaryCtxReset(0)[0]

        for protocol in ("staged", "shared", "p2p"):
            exchange(protocol)
        pinned = gpumpi.empty_pinned(100)
        if comm.rank == 3:
            never_matched = comm.Irecv(support.blank(support.LARGE), 0, 5)
        report(sorted(name for name, tally in gpumpi.stats()["sent"].items() if tally["messages"]))
        comm.Barrier()
        if comm.rank == 0:
            tear_cuda_down()
            MPI.Finalize()
        elif comm.rank == 1:
            MPI.Finalize()
            tear_cuda_down()
        elif comm.rank == 2:
            tear_cuda_down()
            sys.exit(0)
        else:
            last_words.append(MPI.Finalize)
    """
    job = run(source, first, ranks=4, before=[])
    assert json.loads(job.stdout) == [["p2p", "shared", "staged"]] * 4
    assert job.stderr == ""


@emulated
def test_uncaught_exception_with_transfers_pending_ends_the_job(run):
    source = """
        if comm.rank == 0:
            comm.Recv(support.blank(support.LARGE), 1, 1)
        request = comm.Isend(support.blank(support.LARGE), 0, 2)
        raise KeyError("the cause")
    """
    assert run(source, check=False, timeout=20).returncode != 0


def test_forked_child_and_then_a_killed_rank(run):
    """One job for both, since starting on a real GPU is slow."""
    first = "import mpi4py\nmpi4py.rc.finalize = False  # or mpi4py would finalize MPI in the child"
    source = """
        import signal
        exchange("shared")
        exchange("p2p")
        request = comm.Irecv(target := support.blank(8), peer, 1)
        if not (child := os.fork()):
            sys.exit(0)
        status = os.waitpid(child, 0)[1]
        comm.Send(support.device(support.pattern(8)), peer, 1)
        request.Wait()
        support.assert_holds(target, support.pattern(8))
        exchange("shared")
        exchange("p2p")
        with open("/proc/self/maps") as maps:
            shared = {line.split(maxsplit=5)[-1].strip() for line in maps if " rw-s " in line}
        segments = [name for name in shared if "gpumpi-" in name.rpartition("/")[2]]
        report({"child": status, "pid": os.getpid(), "segments": segments, "stats": gpumpi.stats()})
        comm.Barrier()
        if comm.rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.Recv(target, 1)
    """
    job = run(source, first, check=False, before=[], timeout=30)
    assert job.returncode != 0
    assert job.stdout.startswith("["), job.stderr
    for rank in json.loads(job.stdout.splitlines()[0]):
        assert rank["child"] == 0
        assert protocols_in(rank["stats"]) == {"eager", "shared", "p2p"}
        assert len(rank["segments"]) >= 2
        for segment in rank["segments"]:
            assert segment.startswith("/memfd:") and segment.endswith("(deleted)")
            assert not list(Path("/dev/shm").glob(f"*{segment.removeprefix('/memfd:').split()[0]}*"))


@emulated
def test_forked_child_has_its_own_copy_of_pinned_arrays(run):
    source = """
        cupy.cuda.Device(0).use()
        earlier = gpumpi.empty_pinned(100)
        earlier[:] = 3
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)
            is_unchanged = (earlier == 3).all()
            gpumpi.empty_pinned(100)[:] = earlier[:] = 5
            del earlier
            os._exit(not is_unchanged)
        later = gpumpi.empty_pinned(100)
        later[:], earlier[:] = 1, 4
        os.write(writer, b"!")
        report([os.waitpid(child, 0)[1], later.max(), earlier.min(), earlier.max()])
    """
    assert json.loads(run(source, ranks=1, timeout=20).stdout) == [[0, 1, 4, 4]]


@emulated
def test_no_pinned_array_is_made_between_the_copy_and_the_fork(run):
    first = """
        import os, threading
        # This hook runs after gpumpi's own.
        os.register_at_fork(before=lambda: (maker.start(), maker.join(0.1)))
    """
    source = """
        made, earlier = [], gpumpi.empty_pinned(100)
        maker = threading.Thread(target=lambda: made.append(gpumpi.empty_pinned(100)))
        if not (child := os.fork()):
            os._exit(len(made))
        maker.join()
        report([os.waitpid(child, 0)[1], len(made)])
    """
    assert json.loads(run(source, first, ranks=1, timeout=20).stdout) == [[0, 1]]


@emulated
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_open_a_segment(run):
    source = """
        import pathlib, subprocess
        exchange("shared")
        links = [path for path in pathlib.Path(f"/proc/{os.getpid()}/fd").iterdir() if path.exists()]
        segment = next(path for path in links if os.readlink(path).startswith("/memfd:gpumpi-"))
        readers = [{}, {"user": 65534, "group": 65534, "extra_groups": []}]
        codes = [subprocess.run(["head", "-c1", segment], capture_output=True, **who).returncode for who in readers]
        report([segment.stat().st_mode & 0o777, *codes])
    """
    assert json.loads(run(source).stdout) == [[0o600, 0, 1]] * 2


@emulated
def test_stall_is_reported_once(run):
    source = """
        if comm.rank == 0:
            request = comm.Isend(support.blank(support.LARGE), 1, 42)
            request.Wait()
        else:
            time.sleep(1.3)
            comm.Recv(support.blank(support.LARGE, "host"), 0)
    """
    (warning,) = [
        line for line in run(source, env={"GPUMPI_STALL_WARNING": 0.2}).stderr.splitlines() if "gpumpi" in line
    ]
    for words in ("to rank 1", "tag 42", "no receive"):
        assert words in warning


@emulated
def test_another_wire_version_is_refused_at_the_start(launch):
    source = """
        import numpy
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            # All that a future version is bound to do.
            MPI.COMM_WORLD.Dup().Allreduce(MPI.IN_PLACE, numpy.array([1000, -1000]), MPI.MIN)
        else:
            try:
                import gpumpi
            except ImportError as error:
                print(error)
    """
    message = launch.script(source).stdout
    assert "wire versions" in message
    assert "1000" in message


@emulated
def test_one_rank_without_thread_multiple(run):
    first = """
        import mpi4py, os
        if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "0":
            mpi4py.rc.thread_level = "funneled"
    """
    source = """
        exchange("p2p")
        exchange("staged", step=2)
        size = 1 << 20
        if comm.rank == 0:
            comm.Isend(support.device(support.pattern(size)), 1).Free()
            # These would get the memory of the send's copy, if it had been freed.
            successors = [numpy.ones(size, numpy.uint8) for _ in range(4)]
            comm.Barrier()
        else:
            comm.Barrier()
            comm.Recv(target := support.blank(size), 0)
            support.assert_holds(target, support.pattern(size))
        comm.Barrier()
        report(gpumpi.stats())
    """
    job = run(source, first)
    for stats in json.loads(job.stdout):
        assert protocols_in(stats) == {"eager"}
        assert stats["fallbacks"]["every quick path: a rank lacks MPI_THREAD_MULTIPLE"] == 1
    assert job.stderr.count("mpi4py.rc.threads") == job.stderr.count("MV2_ENABLE_AFFINITY=0") == 2


@emulated
def test_nvtx_ranges_open_and_close(run):
    first = """
        import nvtx
        ranges, start, end = [], nvtx.start_range, nvtx.end_range
        nvtx.start_range = lambda text, **options: ranges.append(text) or start(text, **options)
        nvtx.end_range = lambda opened: ranges.append("end") or end(opened)
    """
    source = """
        exchange("shared", 100_000)
        report(ranges)
    """
    ranges = json.loads(run(source, first, {"GPUMPI_NVTX": "on"}).stdout)[0]
    assert sorted(ranges) == sorted(
        ["send 100000 B, peer 1, tag 0", "receive 100000 B, peer 1, tag 0", "end", "end"] * 2
    )
