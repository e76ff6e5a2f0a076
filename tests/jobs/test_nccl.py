"""When a job takes NCCL, and what it does if NCCL is missing or fails."""

import json

import pytest

from tests import launching

emulated = pytest.mark.emulated
FORCED = {"GPUMPI_NCCL": "on", "EMULATOR_MPS": 1}
PLUGIN, NO_NETWORK = {"NCCL_NET_PLUGIN": "any"}, {"NCCL_NET_PLUGIN": "none", "NCCL_IB_DISABLE": 1}
# Whether NCCL takes a blocking and a queued sum of 1 MiB, and of just more. Then the fallbacks.
SUMS = """
    taken = []
    for make in (lambda: comm, lambda: gpumpi.on_stream(comm, nccl=True)):
        caller = make()
        for count in (1 << 18, (1 << 18) + 1):
            array, counts = support.device(numpy.ones(count, "f4")), support.Counts()
            caller.Allreduce(MPI.IN_PLACE, array)
            assert (array.get() == comm.size).all()
            taken.append(counts["collectives", "nccl"] + counts["queues", "nccl"])
    report([taken, [reason for reason in gpumpi.stats()["fallbacks"] if "NCCL" in reason]])
"""
ALL, LARGE, NONE = [1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]
ON_RANK_1 = "import os, sys\nif os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK')) == '1':\n    "
UNINSTALL = "sys.path[:] = [each for each in sys.path if '.emulator_cache' not in each]"


@pytest.fixture
def nodes():
    if not launching.is_hydra():
        pytest.skip("only MPICH can pretend to have several nodes")
    return launching.pretended_nodes(2)


@emulated
@pytest.mark.parametrize(
    "env, first, taken",
    [
        pytest.param(PLUGIN, "", LARGE, id="fast-network"),
        pytest.param(NO_NETWORK, "", NONE, id="slow-network"),
        pytest.param(PLUGIN, ON_RANK_1 + "os.environ['GPUMPI_NCCL'] = 'off'", NONE, id="one-forbids"),
        pytest.param(PLUGIN, ON_RANK_1 + "os.environ['GPUMPI_NCCL'] = 'on'", LARGE, id="one-forces"),
        pytest.param(PLUGIN, f"import sys; {UNINSTALL}", NONE, id="not-installed"),
        pytest.param(NO_NETWORK | FORCED, "", ALL, id="forced"),
    ],
)
def test_choice_between_nodes(run, nodes, env, first, taken):
    assert json.loads(run(SUMS, first, env=nodes | env).stdout) == [[taken, []]] * 2


@emulated
@pytest.mark.parametrize(
    "limit, own_gpus, expected",
    [(None, 1, [NONE, []]), ("1MiB", 1, [LARGE, []]), ("1MiB", 0, [NONE, ["NCCL: ranks share a GPU"]])],
)
def test_choice_within_a_node(run, launch, limit, own_gpus, expected):
    (launch.folder / "p.toml").write_text(f"version = 1\n[collectives]\nnccl_within_node = '{limit or 'never'}'")
    env = PLUGIN | {"GPUMPI_PROFILE": "p.toml", "EMULATOR_OWN_GPUS": own_gpus, "EMULATOR_MPS": 1}
    assert json.loads(run(SUMS, env=env).stdout) == [expected] * 2


@emulated
@pytest.mark.parametrize(
    "first, reason",
    [
        (UNINSTALL, "NCCL is not installed"),
        ("os.environ['EMULATOR_NCCL_VERSION'] = '22703'", "the ranks have different versions"),
        ("os.environ['EMULATOR_FAIL'] = 'ncclCommInitRank'", "ncclCommInitRank failed with an emulated error"),
        ("os.environ['STUCK'] = '1'", "NCCL has not started within 0.5 s"),
    ],
    ids=["missing", "version", "failing", "stuck"],
)
def test_no_rank_hangs_when_one_cannot_start_it(run, first, reason):
    stuck = """
    from gpumpi._collectives.algorithms.nccl import cliques, nccl
    if "STUCK" in os.environ:
        nccl.Nccl.connect, cliques.longest_start = lambda *_: time.sleep(1000), 0.5
    """
    assert json.loads(run(stuck + SUMS, ON_RANK_1 + first, env=FORCED).stdout) == [[NONE, [f"NCCL: {reason}"]]] * 2


@emulated
def test_a_fault_of_the_network_raises_on_all_ranks(run):
    """Rank 1's kernel never runs, and NCCL says why."""
    source = """
    import emulated_driver
    array = support.blank(64)
    comm.Bcast(array)
    queue = gpumpi.on_stream(comm, nccl=True)
    with emulated_driver.failing("ncclCommGetAsyncError" if comm.rank else "none"):
        if not comm.rank:
            queue.Bcast(array, 1)
        try:
            while True:
                queue.synchronize()
        except gpumpi.QueueError as error:
            queue.Free()
            report(str(error))
    """
    assert ["has failed" in each for each in json.loads(run(source, env=FORCED).stdout)] == [True] * 2


@emulated
def test_every_call_fails_in_turn(launch, with_support):
    program = launching.ROOT / "tests" / "programs" / "nccl_sweep.py"
    outcomes = json.loads(launch.python("-m", "mpi4py", program, env=with_support | FORCED, timeout=200).stdout)
    assert outcomes["cold, delivered"] == 12 and outcomes["warm, raised"] > 10 and outcomes["warm, delivered"]


def test_sums_repeat_from_run_to_run_and_the_job_ends_with_a_graph_alive(run):
    source = """
    import hashlib
    time.sleep(numpy.random.default_rng().random() / 20)
    values, digest = numpy.random.default_rng(comm.rank).normal(size=300_000).astype("f4"), hashlib.sha256()
    arrays = [support.device(values[:count]) for count in (100, 300_000) * 2]
    for array in arrays[:2]:
        comm.Allreduce(MPI.IN_PLACE, array)
    queue = gpumpi.on_stream(comm, nccl=True)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for array in arrays[2:]:
            queue.Allreduce(MPI.IN_PLACE, array)
        graph = stream.end_capture()
        graph.launch()
        queue.synchronize()
    for array in arrays:
        digest.update(array.get().tobytes())
    report([digest.hexdigest(), gpumpi.stats()["collectives"]["nccl"], gpumpi.stats()["queues"]["nccl"]])
    """
    first, second = (json.loads(run(source, ranks=3, env=FORCED | {"EMULATOR_SEED": n}).stdout) for n in (1, 2))
    if not first[0][1] and run("report(support.EMULATED)").stdout.startswith("[false"):
        pytest.skip("NCCL has not started")
    assert first == second == [[first[0][0], 2, 2]] * 3


@emulated
def test_an_uncaught_exception_ends_a_job_whose_kernel_waits(run):
    source = """
    queue = gpumpi.on_stream(comm, nccl=True)
    if not comm.rank:
        queue.Allreduce(MPI.IN_PLACE, support.blank(8, dtype="f4"))
        raise KeyError(gpumpi.stats()["queues"]["nccl"])
    comm.Barrier()
    """
    job = run(source, env=FORCED, check=False, timeout=30)
    assert job.returncode and "KeyError: 1" in job.stderr


@emulated
def test_ctrl_c_during_its_start_leaves_the_call_to_go_on(run):
    source = """
    import signal, threading
    from gpumpi._collectives.algorithms.nccl import nccl
    def connect(*_):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(1000)
    if comm.rank:
        nccl.Nccl.connect = connect
    array, interrupted = support.device(numpy.ones(100_000)), False
    try:
        comm.Allreduce(MPI.IN_PLACE, array)
        comm.Get_rank()
    except KeyboardInterrupt:
        interrupted = True
    support.until(lambda: (array.get() == 2).all())
    report([interrupted, [*gpumpi.stats()["fallbacks"]]])
    """
    reasons = ["NCCL: Ctrl-C has interrupted its start"]
    assert json.loads(run(source, env=FORCED).stdout) == [[False, reasons], [True, reasons]]


@emulated
def test_c_on_one_rank_and_python_on_the_other_start_it_together(run):
    source = """
    import from_c
    array = support.device(numpy.ones(100))
    for _ in range(2):
        if comm.rank:
            from_c.Caller().Allreduce(MPI.IN_PLACE, array, 100, MPI.DOUBLE, MPI.SUM, comm)
        else:
            comm.Allreduce(MPI.IN_PLACE, array)
    report([array.get().sum(), gpumpi.stats()["collectives"]["nccl"]])
    """
    assert json.loads(run(source, env=FORCED).stdout) == [[400, 2]] * 2


@emulated
def test_it_does_not_start_beside_a_queue_that_a_thread_has_made_during_the_vote(run):
    program = """
        import threading
        pair, side = comm.Split(comm.rank == 2), comm.Split(comm.rank == 1)
        array, word, counts = support.device(numpy.ones(1000)), support.blank(8), support.Counts()
        gpumpi.on_stream(MPI.COMM_SELF).Free()
        pair.Iallreduce(MPI.IN_PLACE, array).Wait()

        def beside():
            time.sleep(0.3)
            queue = gpumpi.on_stream(side, stream=support.side_stream())
            if comm.rank == 0:
                queue.Recv(word, 1)
                comm.send(None, 1)
            else:
                comm.recv(source=0)
                queue.Send(word, 0)
            queue.Free()

        thread = threading.Thread(target=(lambda: comm.recv(source=0)) if comm.rank == 1 else beside)
        thread.start()
        if comm.rank == 1:
            thread.join()
        if comm.rank < 2:
            pair.Allreduce(MPI.IN_PLACE, array)
        if comm.rank == 0:
            comm.send(None, 2)
        thread.join()
        before = counts["collectives", "nccl"]
        pair.Allreduce(MPI.IN_PLACE, array)
        report([array.get()[0], before, counts["collectives", "nccl"]])
    """
    assert json.loads(run(program, ranks=3, env=FORCED).stdout) == [[8, 0, 1], [8, 0, 1], [1, 0, 0]]


@emulated
def test_it_does_not_start_without_a_free_communicator(run, nodes):
    program = """
        import contextlib
        held, array = [], support.device(numpy.ones(1000))
        with contextlib.suppress(MPI.Exception):
            while True:
                held.append(MPI.COMM_SELF.Dup())
        comm.Allreduce(MPI.IN_PLACE, array)
        [each.Free() for each in held]
        report([array.get()[0], [*gpumpi.stats()["fallbacks"]]])
    """
    reason = "NCCL: the MPI library has no communicator left for its start"
    assert json.loads(run(program, env=nodes | FORCED).stdout) == [[2, [reason]]] * 2
