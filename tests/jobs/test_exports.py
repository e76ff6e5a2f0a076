"""What other ranks may map of a program's memory: gpumpi's peers, and a CUDA-aware library."""

import json

import pytest

pytestmark = pytest.mark.emulated
AWARE = {"EMULATOR_OWN_GPUS": 1, "EMULATOR_TOUCHABLE": 1, "GPUMPI_CUDA_AWARE": "yes"}
SEND = """
        from gpumpi._core import background
        background.CHORES_EVERY //= 25

        def is_direct(array):
            counts = support.Counts()
            for _ in range(3):
                comm.Sendrecv(array[: support.LARGE], peer, 0, target, peer)
            return counts["p2p", "direct"] > 0

        def open_mappings():
            return gpumpi.stats()["mappings"]["open"]

        target = support.blank(support.LARGE)
"""


def test_mapped_allocations_fit_beside_themselves_and_stay_open_until_freed(run):
    source = """
        import emulated_driver
        # An eighth of the GPU is the most.
        fitting, large = support.unpooled(128 << 20), support.unpooled((128 << 20) + 1)
        assert not is_direct(large) and is_direct(fitting)
        opened, mapped = gpumpi.stats()["mappings"]["opened"], open_mappings()
        time.sleep(0.5)
        assert is_direct(fitting) and gpumpi.stats()["mappings"]["opened"] == opened
        comm.Barrier()
        del fitting
        support.until(lambda: open_mappings() == mapped - 1 and emulated_driver.calls("cuIpcCloseMemHandle"))
        comm.Barrier()
        # So is what is free.
        array = support.unpooled(8 << 20)
        with emulated_driver.memory_left((8 << 20) - 1):
            assert not is_direct(array)
        with emulated_driver.memory_left(8 << 20):
            support.until(lambda: comm.allreduce(is_direct(array)) == 2)
        report([why for why in gpumpi.stats()["fallbacks"] if "GPUMPI_MAPPED_LIMIT" in why])
    """
    job = run(SEND + source, env={"EMULATOR_MEMORY": 1 << 30, "GPUMPI_PROTOCOLS": "p2p"})
    assert [len(reasons) for reasons in json.loads(job.stdout)] == [1, 1]


def test_an_idle_allocation_makes_way_under_the_limit(run):
    source = """
        first, second, third = (support.unpooled(4 << 20) for _ in range(3))
        assert is_direct(first) and is_direct(second)
        mapped = open_mappings()
        assert not is_direct(third)
        support.until(lambda: is_direct(second) and comm.allreduce(is_direct(third)) == 2)
        support.until(lambda: open_mappings() == mapped)
        report(is_direct(first))
    """
    job = run(SEND + source, env={"GPUMPI_MAPPED_LIMIT": "8MiB", "GPUMPI_PROTOCOLS": "p2p"})
    assert json.loads(job.stdout) == [False] * 2


def test_a_live_graph_makes_neither_slabs_nor_mappings_pile_up(run):
    source = """
        import emulated_driver
        from gpumpi._memory.disposal import disposal
        queue, stream, array = gpumpi.on_stream(comm), support.side_stream(), support.unpooled(1 << 20)
        stream.begin_capture()
        queue.Barrier(stream=stream)
        graph, allocations = stream.end_capture(), []
        for _ in range(3):
            with forcing("staged"):
                comm.Allreduce(MPI.IN_PLACE, array)
            allocations.append(emulated_driver.calls("cuMemAlloc"))
            time.sleep(0.15)
        assert gpumpi.stats()["pools"]["scratch"]["reserved"] and len(set(allocations)) == 1
        with forcing("p2p"):
            assert is_direct(array := support.unpooled(1 << 20))
        comm.Barrier()
        del array
        support.until(lambda: disposal.overdue)
        closed = emulated_driver.calls("cuIpcCloseMemHandle")
        comm.Sendrecv_replace(target[:8], peer)
        report(emulated_driver.calls("cuIpcCloseMemHandle") - closed)
    """
    assert json.loads(run(SEND + source, env={"EMULATOR_MPS": 1}).stdout) == [1, 1]


def test_views_with_gaps_are_reduced_on_a_full_gpu_without_pinned_buffers(run):
    source = """
        import emulated_driver
        array = support.device(numpy.ones((8, 100_000)))
        with emulated_driver.memory_left(0), forcing("staged"):
            MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, array[row, ::2]) for row in range(8)])
        support.assert_holds(array, numpy.tile([2.0, 1.0], (8, 50_000)))
        report(gpumpi.stats()["spills"] > 0)
    """
    assert json.loads(run(source, env={"GPUMPI_PINNED_LIMIT": "64KiB"}).stdout) == [True] * 2


@pytest.mark.parametrize("peer_access", [1, 0])
def test_the_library_gets_only_what_it_can_export_and_open(run, peer_access):
    source = """
        from gpumpi._core.job import job
        from gpumpi._collectives.ordering import sequences
        exchange("shared")
        # As between nodes, where a whole collective goes to the library.
        job.spans_nodes, sequences.node_of = True, [0, 1]
        comm, found = comm.Dup(), []
        for kind in ("device", "async"):
            source, target = support.place(kind, support.pattern(1 << 20, comm.rank)), support.blank(2 << 20, kind)
            for call in (lambda: comm.Allgather(source, target), lambda: comm.Sendrecv(source, peer, 0, target, peer)):
                counts = support.Counts()
                with forcing("aware"):
                    call()
                found.append(not counts["copies", "bytes_to_host"] and not counts["sent", "p2p", "bytes"])
            support.assert_holds(target, numpy.r_[support.pattern(1 << 20, peer), support.pattern(1 << 20, 1)])
        report(found)
    """
    job = run(source, env=AWARE | {"EMULATOR_PEER_ACCESS": peer_access})
    assert json.loads(job.stdout) == [[bool(peer_access)] * 2 + [False] * 2] * 2


@pytest.mark.parametrize("denied", [[], [1], [0, 1]], ids=str)
def test_virtual_memory_goes_in_chunks_where_a_container_forbids_copying_descriptors(run, denied):
    first = f"""
        import ctypes, errno, struct, mpi4py.MPI
        if mpi4py.MPI.COMM_WORLD.rank in {denied}:
            # A seccomp filter: load the call's number; if it is pidfd_getfd, fail; or else allow it.
            steps = (0x20, 0, 0, 0), (0x15, 0, 1, 438), (6, 0, 0, 0x50000 | errno.EPERM), (6, 0, 0, 0x7FFF0000)
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
            prctl, no_new_privs, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
            assert prctl(no_new_privs, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
            assert prctl(set_seccomp, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    """
    source = """
        values = numpy.arange(3 * support.GRANULE // 8)
        array, descriptors = support.Segment(3).array(0, values), []
        for _ in range(12):
            array.set(values + comm.rank)
            counts = support.Counts()
            comm.Allreduce(MPI.IN_PLACE, array)
            support.assert_holds(array, 2 * values + 1)
            descriptors.append(len(os.listdir("/proc/self/fd")))
        assert descriptors[-1] <= descriptors[2], descriptors
        is_named = any("pidfd_getfd" in reason for reason in gpumpi.stats()["fallbacks"])
        report([counts["collectives", "chunked"], counts["collectives", "mapped"], is_named])
    """
    found = json.loads(run(source, first, env={"EMULATOR_OWN_GPUS": 1}).stdout)
    assert found == [[bool(denied), not denied, rank in denied] for rank in range(2)]


@pytest.mark.parametrize(
    "call", ["queue.Allgather(own, both, stream=stream), stream.synchronize()", "comm.Allgather(own, both)"]
)
def test_beside_a_live_graph_any_call_closes_mappings_though_a_receive_stays_posted(run, call):
    source = f"""
        import emulated_driver
        queue, stream, array = gpumpi.on_stream(comm), support.side_stream(), support.unpooled(1 << 20)
        stream.begin_capture()
        queue.Barrier(stream=stream)
        graph, request = stream.end_capture(), comm.Irecv(support.blank(1 << 20), peer, 99)
        with forcing("p2p"):
            assert is_direct(array)
        closed = emulated_driver.calls("cuIpcCloseMemHandle")

        def count_on_both():
            own, both = support.device([emulated_driver.calls("cuIpcCloseMemHandle") - closed]), support.device([0, 0])
            cupy.cuda.Device().synchronize()
            {call}
            return support.fetch(both).min()

        assert count_on_both() == 0
        del array
        report(int(support.until(count_on_both)))
        comm.Send(target[:8], peer, 99), request.Wait()
    """
    assert json.loads(run(SEND + source, env={"EMULATOR_MPS": 1}).stdout) == [1, 1]


def test_a_call_that_leaves_operations_behind_gives_back_only_after_a_second_round_of_chores(run):
    source = """
        from gpumpi._memory.disposal import disposal
        background.Background.do_chores = lambda self: None
        comm.Sendrecv_replace(target[:8], 0)
        time.sleep(0.1)
        request, found = comm.Irecv(support.blank(1 << 20), 0, 99), []
        for disposal.overdue in (1, 2):
            disposal.chores.append(lambda: None)
            comm.Sendrecv_replace(target[:8], 0, 0, 0, 0)
            found.append(len(disposal.chores))
        report(found)
        comm.Send(target[:8], 0, 99), request.Wait()
    """
    assert json.loads(run(SEND + source, ranks=1).stdout) == [[1, 0]]


def test_a_freed_queue_leaves_no_array_mapped(run):
    """Its ranks may have mapped one after its owner's last word about it."""
    source = """
        queue, array, both = gpumpi.on_stream(comm), support.unpooled(1 << 20), support.blank(2 << 20)
        before = open_mappings()
        for _ in range(3):
            queue.Allgather(array, both), queue.synchronize(), comm.Barrier()
        borrowed = open_mappings() - before
        queue.Free()
        support.until(lambda: open_mappings() == before)
        report(borrowed)
    """
    assert json.loads(run(SEND + source, env={"EMULATOR_MPS": 1}).stdout) == [1, 1]


def test_news_of_a_freed_array_that_comes_late_does_not_cost_the_next_one_its_mapping(run):
    """Three arrays follow each other at one address of rank 0. Rank 1 hears of the second, by another queue, last."""
    source = """
        first, second = gpumpi.on_stream(comm), gpumpi.on_stream(comm)
        size, stream = (1 << 20) - 4000, support.side_stream()
        own, both = support.blank(size), support.blank(2 * size)

        def new(growth):
            return own if comm.rank else support.unpooled(size + growth)

        def use(queue, array, late=None):
            time.sleep(0.005 * (comm.rank == late))
            with stream:
                queue.Allgather(array[:size], both)
            stream.synchronize()

        def goes_direct(array):
            use(second, array), first.synchronize(), second.synchronize()
            counts = support.Counts()
            support.transfer(comm, array, both)
            return comm.bcast(counts["p2p", "direct"])

        for queue in [first, second] * 3:
            use(queue, own)
        for _ in range(3):
            array = new(0)
            for _ in range(3):
                use(second, array)
            del array
            use(first, new(256), late=0)
            use(second, array := new(512), late=1)
            time.sleep(0.005), second.synchronize()
            use(first, own)
            support.until(lambda: all([goes_direct(array) for _ in range(5)]))
            del array
        report(comm.allreduce(sum("ALREADY_MAPPED" in why for why in gpumpi.stats()["fallbacks"])) > 0)
    """
    job = run(source, env={"EMULATOR_OWN_GPUS": 1, "EMULATOR_SHARED_BLOCKS": 1})
    assert json.loads(job.stdout) == [True, True]
