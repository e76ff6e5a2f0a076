"""After a fault or a refusal, the job goes on. Each test has a job of its own."""

import json
import subprocess
import sys

import pytest

emulated = pytest.mark.emulated
OWN_GPUS = {"EMULATOR_OWN_GPUS": 1}


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_memory_error_in_the_progress_thread_fails_one_operation(run, victim):
    source = f"""
        from gpumpi._core.completion import completion
        from gpumpi._memory import regions
        from gpumpi._memory.pools import pools

        def exhausted(size):
            raise OSError(12, "no memory")

        size = 5 << 20
        # Its chunks need bounce buffers, but the receive itself needs no landing buffer that could serve as one.
        array = numpy.zeros((size >> 10, 2048), "u1")[:, :1024] if comm.rank else support.blank(size)
        exchange("staged")
        pools.pinned.drop_idle(0)
        pools.pinned.limit = 0
        real, outcome = regions.pageable_region, None
        if comm.rank == 1:
            request = comm.Irecv(array, 0)
        if comm.rank == {victim}:
            regions.pageable_region = exhausted
            pools.pageable.drop_idle(0)
        comm.Barrier()
        if comm.rank == 0:
            request = comm.Isend(array, 1)
        # Only the progress thread runs rounds.
        support.until(lambda: completion.operation_of(request).done)
        try:
            request.Wait()
        except (MemoryError, gpumpi.DeviceError) as error:
            outcome = type(error).__name__
        regions.pageable_region = real
        comm.Barrier()
        source, target = support.device(support.pattern(size)), support.blank(size)
        mpi4py.MPI.Request.Waitall([comm.Irecv(target, peer), comm.Isend(source, peer)])
        support.assert_holds(target, support.pattern(size))
        report(outcome)
    """
    job = run(source, env={"GPUMPI_PROTOCOLS": "staged", "GPUMPI_PINNED_LIMIT": "4MiB"})
    assert json.loads(job.stdout) == [["MemoryError", "DeviceError"], [None, "MemoryError"]][victim]


@emulated
def test_exception_that_belongs_to_no_operation_does_not_end_the_progress_thread(run):
    source = """
        import threading
        from gpumpi._core.progress import Source, progress

        class Faulty(Source):
            left = 3

            def poll(self):
                if self.left and threading.current_thread() is not threading.main_thread():
                    self.left -= 1
                    raise MemoryError("passing")
                return False

        progress.register(faulty := Faulty(), 0)
        source, target = support.device(support.pattern(support.LARGE)), support.blank(support.LARGE)
        pending = comm.Irecv(target, peer)
        support.until(lambda: not faulty.left)
        comm.Send(source, peer)
        pending.Wait()
        support.assert_holds(target, support.pattern(support.LARGE))
        report(faulty.left)
    """
    job = run(source)
    assert json.loads(job.stdout) == [0, 0] and job.stderr.count("goes on after MemoryError('passing')") == 2


@emulated
@pytest.mark.parametrize("lossy", [0, 1, 2], ids=["sound", "loses-reads", "loses-writes"])
def test_each_pair_of_gpus_is_checked_once_with_real_bytes(run, lossy):
    source = """
        for size in (support.LARGE, 20_000, support.LARGE):
            exchange("p2p", size)
        from gpumpi._memory.remote import pairs
        report([gpumpi.stats(), len(pairs.opened)])
    """
    for stats, checks in json.loads(run(source, env=OWN_GPUS | {"EMULATOR_LOSSY_PEERS": lossy}).stdout):
        assert (checks, stats["sent"]["shared" if lossy else "p2p"]["messages"]) == (1, 6)
        assert any("lose data" in reason for reason in stats["fallbacks"]) == bool(lossy)


@emulated
@pytest.mark.parametrize("lossy", [0, 1], ids=["sound", "lossy"])
def test_queues_and_messages_share_the_check_of_a_pair(run, lossy):
    source = """
        routes = [gpumpi.on_stream(comm).route(peer) for _ in range(2)]
        exchange("p2p", support.LARGE)
        from gpumpi._memory.remote import pairs
        report([routes, len(pairs.opened), gpumpi.stats()["received"]["p2p"]["messages"] > 0])
    """
    found = json.loads(run(source, env=OWN_GPUS | {"EMULATOR_LOSSY_PEERS": lossy}).stdout)
    assert found == [[["shared" if lossy else "p2p"] * 2, 1, not lossy]] * 2


@emulated
@pytest.mark.parametrize(
    "env",
    [OWN_GPUS | {"EMULATOR_PEER_ACCESS": 0}, {"EMULATOR_FAIL": "cuIpcOpenMemHandle+=801"}],
    ids=["no-peer-access", "no-ipc"],
)
@pytest.mark.parametrize("outbox", ["64MiB", "0"])
def test_a_refusal_is_remembered(run, env, outbox):
    source = """
        array = support.blank(support.LARGE)
        with forcing("p2p"):
            for _ in range(50):
                support.transfer(comm, array, array)
        stats = gpumpi.stats()
        report([stats["sent"]["shared"]["messages"], sum(n for why, n in stats["fallbacks"].items() if "cuIpc" in why)])
    """
    (carried, refusals), _ = json.loads(run(source, env=env | {"GPUMPI_OUTBOX_LIMIT": outbox}).stdout)
    assert (carried, refusals) == (50, 1)


@emulated
def test_flags_are_set_another_way_where_stream_writes_are_refused(run):
    source = """
        for protocol in ("eager", "shared", "staged"):
            exchange(protocol)
        import emulated_driver
        report([emulated_driver.calls(name) for name in ("cuStreamWriteValue32", "cuMemsetD32Async")])
    """
    for refused, fills in json.loads(run(source, env={"EMULATOR_FAIL": "cuStreamWriteValue32+=801"}).stdout):
        assert refused == 1 and fills >= 6


@emulated
def test_mig_slices_are_different_gpus(run):
    first = "from cuda.bindings import driver\ndriver.cuDeviceGetUuid = None  # in CUDA 12's bindings, the old one"
    source = """
        from gpumpi._device.gpu import gpus
        exchange("shared")
        report([gpus.latest.identity, gpus.latest.contested])
    """
    one, other = json.loads(run(source, first, OWN_GPUS | {"EMULATOR_MIG": 1}).stdout)
    assert one[0] != other[0] and not one[1] and not other[1]


def test_import_is_refused_without_the_gil(launch):
    job = launch.script("import sys\nsys._is_gil_enabled = lambda: False\nimport gpumpi", ranks=None, check=False)
    assert "ImportError: gpumpi needs the GIL" in job.stderr


@emulated
def test_first_use_of_the_gpu_during_a_capture_leaves_it_valid(run):
    source = """
        array, stream = support.blank(64), cupy.cuda.Stream()
        with stream:
            stream.begin_capture()
            try:
                comm.Send(array, peer)
            except RuntimeError as error:
                report("on_stream" in str(error))
            stream.end_capture()
    """
    assert json.loads(run(source).stdout) == [True, True]


@emulated
def test_a_user_namespace_for_each_rank_leaves_staged(launch, run):
    if subprocess.run(["unshare", "--user", "--map-root-user", "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    again = f"import os, sys; os.execvp('unshare', ['unshare', '-Ur', {sys.executable!r}, '-m', 'mpi4py', sys.argv[1]])"
    source = """
        exchange("shared")
        from gpumpi._p2p.control import control
        report([gpumpi.stats()["sent"]["staged"]["messages"], control.ring])
    """
    env = {"GPUMPI_PROTOCOLS": "^p2p", "MPIR_CVAR_CH4_CMA_ENABLE": 0, "OMPI_MCA_smsc": "^cma", "UCX_TLS": "tcp,self"}
    assert json.loads(run(source, env=env, before=["-c", again]).stdout) == [[2, 0]] * 2


@emulated
def test_the_very_first_message_between_two_gpus_is_checked_and_not_refused(run):
    source = """
        from gpumpi._core.progress import progress
        array = support.device(support.pattern(support.LARGE, comm.rank))
        with forcing("p2p"), progress:  # which keeps the progress thread from reading the HELLO sooner
            if comm.rank == 0:
                for _ in range(2):  # from here on the array goes direct, and its READY could ride in the token
                    comm.Sendrecv(array, 0, 0, support.blank(support.LARGE), 0)
            comm.Barrier()
            support.transfer(comm, array, array)
        support.assert_holds(array, support.pattern(support.LARGE))
        report(gpumpi.stats()["fallbacks"])
    """
    assert json.loads(run(source, env=OWN_GPUS).stdout) == [{}, {}]


@emulated
def test_the_progress_thread_never_queries_the_default_stream(run):
    """A capture may begin between any two of its calls, and such a query would then spoil it."""
    source = """
        import emulated_driver
        array = support.unpooled(support.LARGE)
        with forcing("p2p"):
            for _ in range(2):
                comm.Sendrecv(array, peer, 0, support.blank(array.size), peer)
        queries, mapped = emulated_driver.calls("cuStreamQuery"), gpumpi.stats()["mappings"]["open"]
        comm.Barrier()
        del array
        support.until(lambda: gpumpi.stats()["mappings"]["open"] < mapped)
        report(emulated_driver.calls("cuStreamQuery") - queries)
    """
    assert json.loads(run(source).stdout) == [0, 0]


@emulated
def test_an_outbox_that_collides_with_a_mapping_of_the_librarys_does_not_cost_p2p(run):
    source = """
        array = support.blank(support.LARGE)
        with forcing("p2p"):
            for part in (array[::2], array[::2], array, array):
                support.transfer(comm, part, part)
        stats = gpumpi.stats()
        report([stats["p2p"], sum(n for why, n in stats["fallbacks"].items() if "ALREADY_MAPPED" in why)])
    """
    sender, _ = json.loads(run(source, env={"EMULATOR_FAIL": "cuIpcOpenMemHandle=208"}).stdout)
    assert sender[0]["direct"] and sender[1] == 1


# Each call, and what shows that it has mapped the array.
MAPPING_CALLS = {
    "message": ("comm.Sendrecv(array, peer, 0, target[peer], peer)", "counts['p2p', 'direct']"),
    "collective": ("comm.Allgather(array, target)", "counts['collectives', 'mapped']"),
    "queue": ("queue.Allgather(array, target), queue.synchronize()", "gpumpi.stats()['queues']['borrowed'] > borrowed"),
}


@pytest.mark.parametrize("call", MAPPING_CALLS)
@pytest.mark.parametrize("growth", [0, 512], ids=["same-size", "larger"])
def test_array_in_the_place_of_a_freed_one_is_mapped_once_that_is_closed(request, run, call, growth):
    """CUDA refuses a small allocation's handle while the peer still has a freed one of another size open there."""
    if call == "queue":
        request.getfixturevalue("side_by_side")
    source = f"""
        queue, size, borrowed = gpumpi.on_stream(comm), (1 << 20) - 4000, 0
        targets = support.blank(4 << 20)

        def use(array, seed):
            array[...] = support.device(support.pattern(array.size, seed + comm.rank))
            target = targets[: 2 * array.size].reshape(2, -1)
            with forcing("p2p"):
                {MAPPING_CALLS[call][0]}
            support.assert_holds(target[peer], support.pattern(array.size, seed + peer))

        def collisions():
            return comm.allreduce(sum(n for why, n in gpumpi.stats()["fallbacks"].items() if "ALREADY_MAPPED" in why))

        def is_used_in_place(array):
            counts, before = support.Counts(), collisions()
            use(array, 7)
            return comm.allreduce(bool({MAPPING_CALLS[call][1]}), MPI.LAND) and collisions() == before

        neighbour = support.unpooled(size)  # which keeps the block alive
        support.until(lambda: is_used_in_place(neighbour))
        # The progress thread may close the old mapping before the new array is used, and then nothing collides.
        for attempt in range(20):
            old = support.unpooled(size)
            for seed in range(3):
                use(old, seed)
            address, borrowed = old.data.ptr, gpumpi.stats()["queues"]["borrowed"]
            del old
            new = support.unpooled(size + {growth})
            is_in_its_place = comm.allreduce(new.data.ptr == address, MPI.LAND)
            use(new, 3)
            support.until(lambda: is_used_in_place(new))
            time.sleep(0.1)  # for the old mapping to be closed, which the new one must survive
            use(new, 9)
            del new
            if is_in_its_place and (collisions() or not {growth}):
                break
        report([is_in_its_place, collisions() > 0])
    """
    job = run(source, env=OWN_GPUS | {"EMULATOR_SHARED_BLOCKS": 1})
    assert json.loads(job.stdout) == [[True, growth > 0]] * 2
