"""Queues on every route, and how jobs with queues end."""

import json
import re

import pytest

from tests.launching import ROOT, is_hydra

emulated = pytest.mark.emulated
FILES = ["test_queued_messages.py", "test_queued_collectives.py", "test_queue_faults.py", "test_queue_waits.py"]
PROXY = {"GPUMPI_PROTOCOLS": "eager,staged"}
GPUDIRECT = {"MPIR_CVAR_NUM_CLIQUES": 2, "EMULATOR_OWN_GPUS": 1, "EMULATOR_TOUCHABLE": 1}
GPUDIRECT |= {"GPUMPI_CUDA_AWARE": "yes", "GPUMPI_GPUDIRECT": "on"}
EXCHANGE = """
    queue = gpumpi.on_stream(comm)
    target = support.blank(50_000)
    queue.Sendrecv(support.device(support.pattern(50_000, comm.rank)), peer, 0, target, peer)
    queue.synchronize()
    support.assert_holds(target, support.pattern(50_000, peer))
"""


def test_suite_through_the_proxy(launch, long):
    env = PROXY | {"EMULATOR_OWN_GPUS": 1}
    launch.suite(files=FILES + ["test_queued_programs.py"] * long, env=env, passes=60)


@pytest.mark.skipif(not is_hydra(), reason="only MPICH can divide a node")
def test_nodes_of_unequal_size(run, launch, long):
    env = {"MPIR_CVAR_NUM_CLIQUES": 2, "EMULATOR_OWN_GPUS": 1}
    program = """
        queue, total = gpumpi.on_stream(comm), support.device(numpy.ones(100_000))
        # The proxy's links are made in the capture.
        with support.side_stream() as stream:
            stream.begin_capture()
            queue.Allreduce(MPI.IN_PLACE, total)
            stream.end_capture().launch()
            queue.synchronize()
        report([[queue.route(rank) for rank in range(3)], total.get().sum()])
    """
    routes = [["self", "proxy", "p2p"], ["proxy", "self", "proxy"], ["p2p", "proxy", "self"]]
    assert json.loads(run(program, ranks=3, env=env).stdout) == [[each, 300_000] for each in routes]
    if long:
        launch.suite(files=[*FILES, "test_queued_programs.py"], ranks=5, env=env, passes=40)


@emulated
@pytest.mark.parametrize(
    "env, ranks, lanes",
    [
        ({"EMULATOR_PEER_ACCESS": 2}, 3, {"self": [16, 16], "p2p": [32, 16], "shared": [16, 16]}),
        pytest.param(
            {"MPIR_CVAR_NUM_CLIQUES": 2, "MPIR_CVAR_CLIQUES_BY_BLOCK": 1},
            7,
            {"self": [32, 32], "p2p": [32, 32], "proxy": [4, 4]},
            marks=pytest.mark.skipif(not is_hydra(), reason="only MPICH can divide a node"),
        ),
    ],
)
def test_links_keep_the_lanes_of_their_routes(run, env, ranks, lanes):
    """One launch has messages on all routes. With a fan of 3, a reduction between nodes has two ranks of one node."""
    program = """
        queue, inputs = gpumpi.on_stream(comm), numpy.arange(comm.size**2 * 60_000).reshape(comm.size, comm.size, -1)
        for count in (1, 60_000):
            source, target = support.device(inputs[comm.rank]), support.blank(inputs.shape[1:], dtype=int)
            for spare in (0, 1):
                requests = [queue.Irecv(target[rank, : count + spare], rank) for rank in range(comm.size)]
                requests += [queue.Isend(source[rank, :count], rank) for rank in range(comm.size)]
                if spare:
                    queue.Barrier()
                MPI.Request.Waitall(requests)
                queue.synchronize()
                support.assert_holds(target[:, :count], inputs[:, comm.rank, :count])
            queue.Alltoall(MPI.IN_PLACE, source)
            queue.Allreduce(source[0, :count], target[0, :count])
            queue.synchronize()
            support.assert_holds(source, inputs[:, comm.rank])
            support.assert_holds(target[0, :count], inputs[0, :, :count].sum(0))
        links, lanes = queue._queue.sequencer.links, {}
        for key in sorted(key for key in links if key % 8 in (0, 2)):
            lanes.setdefault(queue.route(key // 8), [0, 0])[key % 8 // 2] = links[key].geometry.lanes
        queue._collectives.algorithms.fan = 3
        queue.Allreduce(MPI.IN_PLACE, target := support.device(inputs[comm.rank]))
        queue.synchronize()
        support.assert_holds(target, inputs.sum(0))
        report([lanes, sorted({queue.route(key // 8) for key in links if key & 4})])
    """
    env = env | {"EMULATOR_OWN_GPUS": 1, "EMULATOR_MULTIPROCESSORS": 32}
    found = json.loads(run(program, ranks=ranks, env=env).stdout)
    assert found[0][0] == lanes
    assert {route for _, routes in found for route in routes} == ({"self", "p2p"} if "proxy" in lanes else set())


@pytest.mark.parametrize(
    "env, route",
    [
        ({}, "p2p"),
        ({"GPUMPI_PROTOCOLS": "^p2p"}, "shared"),
        ({"GPUMPI_PROTOCOLS": "eager"}, "proxy"),
        pytest.param({"EMULATOR_OWN_GPUS": 1, "EMULATOR_PEER_ACCESS": 0}, "shared", marks=emulated),
        pytest.param({"EMULATOR_OWN_GPUS": 1, "EMULATOR_LOSSY_PEERS": 1}, "shared", marks=emulated),
        pytest.param({"EMULATOR_OWN_GPUS": 1, "EMULATOR_LOSSY_PEERS": 2}, "shared", marks=emulated),
        pytest.param({"EMULATOR_FAIL": "cuStreamWaitValue32+"}, "p2p", marks=emulated),
    ],
)
def test_route(run, env, route):
    job = run(EXCHANGE + f"    report([queue.route(peer), gpumpi.stats()['queues']['links']['{route}']])", env=env)
    assert json.loads(job.stdout) == [[route, 2]] * 2


@emulated
@pytest.mark.parametrize("protocols, rest", [("^aware", "shared"), ("^shared", "proxy")])
def test_each_pair_has_its_own_route(run, launch, long, protocols, rest):
    env = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_PEER_ACCESS": 2, "GPUMPI_PROTOCOLS": protocols}
    program = """
        queue, inputs = gpumpi.on_stream(comm), numpy.arange(9 * 50_000).reshape(3, 3, -1)
        source, target = support.device(inputs[comm.rank]), support.blank((3, 50_000), dtype=int)
        for call, expected in [(queue.Alltoall, inputs[:, comm.rank]), (queue.Allreduce, inputs.sum(0))]:
            call(source, target)
            queue.synchronize()
            support.assert_holds(target, expected)
        report([[queue.route(rank) for rank in range(3)], gpumpi.stats()["queues"]["links"]["p2p"]])
    """
    routes = [[["self", "p2p", rest], 2], [["p2p", "self", rest], 2], [[rest, rest, "self"], 0]]
    assert json.loads(run(program, ranks=3, env=env).stdout) == routes
    if long:
        launch.suite(files=[*FILES, "test_queued_programs.py"], ranks=5, env=env, passes=40)


@emulated
def test_proxy_with_more_requests_than_it_tests_at_once(run):
    """Each of a rank's four receiving links and four sending ones may have twenty."""
    program = """
        queue, values = gpumpi.on_stream(comm), support.pattern((5, 5, 1_000_000))
        source, target = support.device(values[comm.rank]), support.blank(values.shape[1:])
        queue.Alltoall(source, target)
        queue.synchronize()
        support.assert_holds(target, values[:, comm.rank])
        report(gpumpi.stats()["queues"]["links"]["proxy"])
    """
    assert json.loads(run(program, ranks=5, env=PROXY | {"EMULATOR_OWN_GPUS": 1}).stdout) == [8] * 5


def test_proxy_encloses_only_short_messages_in_its_manifests(run):
    """More of them than a ring holds are sent before the first is received."""
    program = """
        queue, sizes = gpumpi.on_stream(comm), [0, 1, 5000, 16383, 16384, 16385, 61440, 61441, 8, 8, 500_000] * 5
        values = [support.pattern(size, index) for index, size in enumerate(sizes)]
        arrays = [support.blank(each.size) if comm.rank else support.device(each) for each in values]
        time.sleep(0.3 * comm.rank)
        for array in arrays:
            queue.Recv(array, 0) if comm.rank else queue.Send(array, 1)
        queue.synchronize()
        for array, each in zip(arrays, values):
            support.assert_holds(array, each)
        report(queue.route(peer))
    """
    assert json.loads(run(program, env=PROXY).stdout) == ["proxy"] * 2


@emulated
@pytest.mark.skipif(not is_hydra(), reason="only MPICH can divide a node")
@pytest.mark.parametrize("without, flushes", [(None, True), ("setting", False), ("flush", False)])
def test_slots_of_the_proxy_lie_on_the_device_if_all_ranks_have_gpudirect(run, without, flushes):
    first = f"""
        import os, mpi4py.MPI
        os.environ["GPUMPI_GPUDIRECT"] = "off" if mpi4py.MPI.COMM_WORLD.rank and {without == "setting"} else "on"
    """
    program = EXCHANGE + "    import emulated_driver; calls = emulated_driver.calls('cuFlushGPUDirectRDMAWrites')\n"
    program += (
        "    report([calls > 1, any(each.size > 1 << 20 and not each.gpu for each in queue._queue.routes.owned)])"
    )
    env = GPUDIRECT | ({"EMULATOR_FAIL": "cuFlushGPUDirectRDMAWrites+"} if without == "flush" else {})
    assert json.loads(run(program, first, env=env).stdout) == [[flushes, not flushes]] * 2


@emulated
@pytest.mark.skipif(not is_hydra(), reason="only MPICH can divide a node")
def test_suite_through_the_proxy_with_gpudirect(launch, long):
    launch.suite(
        "--every", 1 if long else 3, files=FILES + ["test_queued_programs.py"] * long, env=GPUDIRECT, passes=20
    )


@emulated
@pytest.mark.parametrize("ranks, passes", [(2, 20), (3, 21)])
def test_packets_with_all_threads_of_a_block(launch, long, ranks, passes):
    """Only so does a group keep its stripe in registers."""
    files = ["test_queued_packets.py"] + [*FILES[:3], "test_queued_programs.py"] * long
    env = {"EMULATOR_WHOLE_BLOCKS": 1, "EMULATOR_OWN_GPUS": 1}
    launch.suite(files=files, ranks=ranks, env=env, passes=passes, timeout=3000)


def test_packets_through_the_registered_segment(launch, side_by_side):
    launch.suite(files=["test_queued_packets.py"], env={"GPUMPI_PROTOCOLS": "^p2p", "EMULATOR_MPS": 1}, passes=20)


@emulated
@pytest.mark.parametrize("protocols, route", [("^aware", "p2p"), ("^p2p", "shared")])
@pytest.mark.parametrize("limit, as_packets", [("0B", [0, 0, 0]), ("1000B", [1, 1, 0]), (None, [1, 1, 1])])
def test_one_ranks_profile_limits_the_packets_of_all(run, tmp_path, protocols, route, limit, as_packets):
    path = tmp_path / "profile.toml"
    path.write_text("version = 1\n" + (f'[packets]\n{route} = "{limit}"' if limit else ""))
    first = "import os; from mpi4py import MPI\n"
    first += f"os.environ['GPUMPI_PROFILE'] = ['{path}', 'none'][MPI.COMM_WORLD.rank]\n"
    program = """
        queue, found = gpumpi.on_stream(comm), []
        for size in (0, 1000, 1001):
            counts, target = support.Counts(), support.blank(size)
            queue.Sendrecv(support.device(support.pattern(size, comm.rank)), peer, 0, target, peer)
            queue.synchronize()
            support.assert_holds(target, support.pattern(size, peer))
            found.append(counts["queues", "packets"])
        report(found)
    """
    env = {"GPUMPI_PROTOCOLS": protocols, "EMULATOR_MPS": 1}
    assert json.loads(run(program, first=first, env=env).stdout) == [as_packets] * 2


@emulated
@pytest.mark.parametrize("mps", [0, 1])
def test_only_ranks_that_take_turns_wait_on_their_streams(run, mps):
    program = EXCHANGE + "    import emulated_driver; report(emulated_driver.calls('cuStreamWaitValue32') > 1)"
    assert json.loads(run(program, env={"EMULATOR_MPS": mps}).stdout) == [not mps] * 2


@emulated
@pytest.mark.parametrize(
    "failing, env, borrowed",
    [("none", {}, 1), ("cuIpcGetMemHandle", {}, 0), ("cuIpcOpenMemHandle", {}, 0), ("none", {"GPUMPI_DIRECT": 0}, 0)],
)
def test_array_that_cannot_be_mapped_goes_through_the_rings(run, failing, env, borrowed):
    program = f"""
        import emulated_driver
        queue, target = gpumpi.on_stream(comm), support.blank((2, 1 << 20))
        source = support.device(support.pattern(1 << 20, comm.rank))
        with emulated_driver.failing("{failing}"):
            for _ in range(3):
                queue.Allgather(source, target)
                queue.synchronize()
                support.assert_holds(target[peer], support.pattern(1 << 20, peer))
        report([gpumpi.stats()["queues"]["borrowed"], "loan" in str(gpumpi.stats()["fallbacks"])])
    """
    assert json.loads(run(program, env=env | {"EMULATOR_OWN_GPUS": 1}).stdout) == [[borrowed, failing != "none"]] * 2


@pytest.mark.parametrize("env", [{}, PROXY], ids=["on-node", "proxy"])
def test_without_threads(run, env):
    first = "import mpi4py; mpi4py.rc.thread_level = 'single'\n"
    job = run(EXCHANGE, first=first, env=env, check=not env)
    assert not env or (job.returncode and "MPI.THREAD_MULTIPLE" in job.stderr)


@pytest.mark.parametrize("env", [{"EMULATOR_MPS": 1}, PROXY], ids=["on-node", "proxy"])
def test_peer_that_never_comes(run, env):
    program = """
        import signal
        queue = gpumpi.on_stream(comm)
        if comm.rank == 0:
            queue.Send(support.blank(9), 1, 3)
            queue.Recv(support.blank(9), 1, 7)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 1.2)
            try:
                queue.synchronize()
            except KeyboardInterrupt:
                print("interrupted")
    """
    job = run(program, env=env | {"GPUMPI_STALL_WARNING": 0.2})
    assert job.stdout == "interrupted\n"
    wait = "a queued receive from rank 1 of its queue, with tag 7"
    assert job.stderr.splitlines() == [
        f"gpumpi: rank 0 has waited 0.2 s on {wait}",
        f"gpumpi: rank 0 has abandoned {wait}, which never made the matching call",
    ]


@pytest.mark.parametrize("connections", [None, 1])
def test_stall_warning_names_a_local_cause_and_abort_ends_the_wait(run, connections):
    program = """
        import threading
        queue, junk, array = gpumpi.on_stream(comm), support.unpooled(1 << 20), support.blank(support.LARGE)
        support.warm_up(comm)
        if comm.rank == 0:
            request = comm.Irecv(array, 1)
            queue.Recv(support.blank(9), 1, stream=support.side_stream())
            threading.Timer(1.2, queue.abort).start()
            if "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ:
                del junk
            request.Wait()
            support.assert_holds(array, support.pattern(array.size))
        else:
            time.sleep(1)
            comm.Send(support.device(support.pattern(array.size)), 0)
        try:
            support.until(lambda: queue.synchronize())
        except gpumpi.QueueError as error:
            report("aborted" in str(error))
    """
    env = {"GPUMPI_STALL_WARNING": 0.2, "EMULATOR_MPS": 1} | ({"CUDA_DEVICE_MAX_CONNECTIONS": 1} if connections else {})
    job = run(program, env=env)
    assert json.loads(job.stdout) == [True] * 2
    assert ("raise CUDA_DEVICE_MAX_CONNECTIONS" if connections else "CUDA_MODULE_LOADING=EAGER") in job.stderr


@pytest.mark.parametrize("protocols", ["^aware", "staged"])
def test_first_transfer_beside_a_thread_whose_free_waits_for_a_queue(run, protocols):
    program = """
        import threading
        queue, junk, word = gpumpi.on_stream(comm), [support.unpooled(1 << 20)], support.blank(9)
        array = support.device(support.pattern(3 << 20, comm.rank))
        comm.Sendrecv_replace(word, peer)
        if comm.rank == 0:
            request = comm.Irecv(array, 1)
            queue.Recv(word, 1, stream=support.side_stream())
            threading.Thread(target=junk.clear).start()
            comm.send(None, 1)
            request.Wait()
        else:
            time.sleep(comm.recv(source=0) or 0.1)
            comm.Send(array, 0)
            queue.Send(word, 0)
        queue.Free()
        support.assert_holds(array, support.pattern(array.size, 1))
        report(any("held back" in reason for reason in gpumpi.stats()["fallbacks"]))
    """
    assert json.loads(run(program, env={"GPUMPI_PROTOCOLS": protocols, "EMULATOR_MPS": 1}).stdout)[0]


def test_queues_that_threads_made_in_different_orders_end_with_the_job(run):
    program = """
        from gpumpi._streams.lifetime import queues
        arrays = [support.device(numpy.ones(9)) for _ in range(3)]
        for array in arrays:
            gpumpi.on_stream(comm).Allreduce(MPI.IN_PLACE, array)
        if comm.rank:
            queues.live.reverse()
        else:
            gpumpi.on_stream(MPI.COMM_SELF).Recv(support.blank(9), 0, 5)
        try:
            MPI.Finalize()
        except gpumpi.QueueError as error:
            assert "tag 5" in str(error)
            print("raised")
        assert all((array.get() == 2).all() for array in arrays)
    """
    assert run(program).stdout == "raised\n"


@emulated
def test_proxy_thread_has_a_context(run):
    program = """
        import threading, emulated_driver
        contexts, run = [], threading.Thread.run

        def run_and_look(thread):
            run(thread)
            contexts.append(emulated_driver.fetch("cuCtxGetCurrent"))

        threading.Thread.run = run_and_look
        gpumpi.on_stream(comm).Free()
        report(len(contexts) == 1 and contexts[0] != 0)
    """
    assert json.loads(run(program, env=PROXY).stdout) == [True] * 2


@pytest.mark.gpu
def test_array_that_pytorch_allocates_in_a_capture_from_cudas_pool(run):
    pytest.importorskip("torch")
    program = """
        import torch
        queue, result, graph = gpumpi.on_stream(comm), torch.ones(5000, device="cuda"), torch.cuda.CUDAGraph()
        result.copy_(result * 2), torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            queue.Allreduce(MPI.IN_PLACE, doubled := result * 2)
            result.copy_(doubled)
            del doubled
        for _ in range(2):
            graph.replay()
        report(result.unique().tolist())
    """
    job = run(program, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert json.loads(job.stdout) == [[32]] * 2


def test_exception_on_one_rank_ends_the_waits_of_its_node(run):
    program = """
        queue = gpumpi.on_stream(comm)
        queue.Recv(support.blank(9), peer)
        if comm.rank:
            raise OSError("the disk is full")
        queue.synchronize()
    """
    job = run(program, before=[], check=False, timeout=30)
    assert job.returncode and "the disk is full" in job.stderr and "a rank of the queue has failed" in job.stderr


def test_queued_work_finishes_before_the_job_ends(run):
    program = """
        queue, array = gpumpi.on_stream(comm), support.device(support.pattern(3_000_000, comm.rank))
        time.sleep(comm.rank * 1.5)
        queue.Bcast(array)
        if comm.rank:
            queue.synchronize()
            support.assert_holds(array, support.pattern(array.size, 0))
    """
    assert run(program, env=PROXY).stderr == ""


@emulated
def test_queue_is_released_after_its_peer_has_given_back_its_own_memory(run):
    program = """
        from gpumpi._streams.lifetime import queues
        queue, stream = gpumpi.on_stream(comm), support.side_stream()
        stream.begin_capture()
        queue.Barrier(stream=stream)
        graph = stream.end_capture()
        queue.Free()
        del graph
        if comm.rank:
            support.until(queues.retired[0].close_mappings)
        for rank in range(2):
            comm.Barrier()
            if comm.rank == rank:
                support.until(lambda: queues.release_retired() or not queues.retired)
        report(len(queues.retired))
    """
    assert json.loads(run(program).stdout) == [0, 0]


def test_freed_queues_give_their_memory_back(run):
    program = """
        def free_memory_after(queues):
            for _ in range(queues):
                queue, stream = gpumpi.on_stream(comm), support.side_stream()
                stream.begin_capture()
                queue.Barrier(stream=stream)
                graph = stream.end_capture()
                graph.launch(stream)
                queue.Free()
            from gpumpi._streams.lifetime import queues
            # CUDA reports the end of a graph on a thread of its own, some time later.
            del graph
            support.until(lambda: stream.synchronize() or queues.release_retired() or len(queues.retired) <= 1)
            return len(queues.retired), cupy.cuda.runtime.memGetInfo()[0]

        (_, before), (retired, after) = free_memory_after(4), free_memory_after(12)
        report(retired <= 1 and (not support.EMULATED or before - after < 8 << 20))
    """
    assert json.loads(run(program).stdout) == [True] * 2


@emulated
@pytest.mark.parametrize(
    "env", [{}, {"EMULATOR_MPS": 1}, PROXY | {"EMULATOR_MPS": 1}], ids=["turns", "direct", "proxy"]
)
def test_every_call_fails_in_turn(launch, with_support, long, env):
    if env and not long:
        pytest.skip("needs --long")
    program = ROOT / "tests" / "programs" / "queue_sweep.py"
    job = launch.python("-m", "mpi4py", program, env=with_support | env | {"EMULATOR_LATENESS_US": 0}, timeout=200)
    outcomes = json.loads(job.stdout)
    assert outcomes["raised"] > 15 and (env or outcomes["delivered"] > 2)


@pytest.mark.gpu
@pytest.mark.parametrize("protocols", ["p2p", "shared", "staged"])
def test_replays(launch, long, protocols):
    arguments = [ROOT / "tests" / "programs" / "replays.py", "--replays", 1_000_000 if long else 200]
    job = launch.python("-m", "mpi4py", *arguments, env={"GPUMPI_PROTOCOLS": protocols}, timeout=3600)
    assert f"by {protocols.replace('staged', 'proxy')} in" in job.stdout and "none wrong" in job.stdout


@pytest.mark.parametrize("mode", ["blocking", "stream", pytest.param("graph", marks=pytest.mark.gpu)])
def test_conjugate_gradient_example(launch, mode):
    arguments = [ROOT / "docs" / "examples" / "conjugate_gradient.py", "--mode", mode, "--size", 6, "--steps", 30]
    job = launch.python("-m", "mpi4py", *arguments, ranks=3)
    assert float(re.search(r"relative residual (\S+)", job.stdout)[1]) < 1e-6


def test_free_reports_an_abandoned_send_that_a_quicker_rank_discards(run):
    program = """
        from gpumpi._streams import lifetime
        queue, array, settle = gpumpi.on_stream(comm), support.blank(8), lifetime.Queue.settle

        def settle_slowly(self):
            yield from settle(self)
            time.sleep(0.5)

        if comm.rank == 0:
            lifetime.Queue.settle = settle_slowly
            for _ in range(100):
                queue.Send(array, 1)
        try:
            queue.Free()
            report("")
        except gpumpi.QueueError as error:
            report(str(error))
    """
    sender, receiver = json.loads(run(program, env=PROXY | {"EMULATOR_OWN_GPUS": 1}).stdout)
    assert "has abandoned a queued send" in sender and not receiver


@pytest.mark.parametrize("holder", ["queue", "other", "freed"])
@pytest.mark.parametrize("wait", ["call", "graph"])
def test_an_array_that_was_dropped_in_a_pause_is_not_freed_under_a_waiting_kernel(run, holder, wait):
    program = f"""
        stream, word = support.side_stream(), support.blank(8)
        queue, junk = gpumpi.on_stream(comm, stream=stream), support.unpooled(64)
        holder = queue if {holder == "queue"} else gpumpi.on_stream(comm, stream=stream)
        support.warm_up(comm)
        step = lambda: queue.Send(word, 0) if comm.rank else queue.Recv(word, 1)
        if {wait == "graph"}:
            stream.begin_capture()
            step()
            graph = stream.end_capture()
            step = lambda: graph.launch(stream)
        if {holder == "freed"}:
            stream.begin_capture()
            holder.Bcast(junk)
            old = stream.end_capture()
            holder.Free()
            del old
        else:
            holder.Bcast(junk)
        stream.synchronize()
        del junk
        if comm.rank:
            comm.Recv(support.blank(9), 0)
        step()
        queue.Barrier()
        if {holder != "freed"}:
            holder.Barrier()
        if not comm.rank:
            time.sleep(0.6)  # for the progress thread's chores
            comm.Send(word[:8], 1, stream=support.side_stream("reader"))
        queue.synchronize()
        report(queue.route(peer))
    """
    assert json.loads(run(program, env={"EMULATOR_MPS": 1}, timeout=20).stdout) == ["p2p"] * 2
