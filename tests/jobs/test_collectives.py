"""Collectives on the GPU with other numbers of ranks, and under each value of `GPUMPI_COLLECTIVES`."""

import json

import pytest

from tests import launching

EVERY_KIND = """
    size, rank, counts = comm.size, comm.rank, support.Counts()
    inputs = numpy.random.default_rng(0).normal(size=(size, size * 5000))
    totals = numpy.add.accumulate(inputs)
    source, target = support.device(inputs[rank]), support.blank(size * 5000, dtype=float)
    own = numpy.s_[5000 * rank : 5000 * (rank + 1)]
    for call, part, expected in [
        (comm.Allreduce, target, totals[-1]),
        (comm.Scan, target, totals[rank]),
        (comm.Reduce_scatter_block, target[own], totals[-1, own]),
        (comm.Alltoall, target, inputs[:, own]),
    ]:
        call(source, part)
        support.assert_holds(part, expected)
    report([sum(counts["collectives", way] for way in ways) for ways in (("staged", "aware"), ("mapped", "host"))])
"""


@pytest.mark.parametrize("ranks", range(1, 9))
def test_every_collective_on_every_route(launch, long, ranks):
    """Without --long, test_jobs.py runs these on two, three and four ranks."""
    if not long:
        pytest.skip("needs --long")
    files, env = ["test_on_gpu.py", *["test_votes.py"] * (ranks > 1)], {"EMULATOR_MPS": ranks % 2}
    launch.suite(files=files, ranks=ranks, timeout=1800, env=env, passes=50)


@pytest.mark.parametrize("ranks", [1, 5])
def test_sums_are_taken_in_rank_order(run, ranks):
    assert json.loads(run(EVERY_KIND, ranks=ranks).stdout) == [[0, 4]] * ranks


@pytest.mark.emulated
def test_more_peers_than_a_round_posts_receives_for(run, long):
    if not long:
        pytest.skip("needs --long")
    program = """
        size, rank, counts = comm.size, comm.rank, support.Counts()
        inputs = numpy.arange(size * size * 300).reshape(size, size, 300)
        source, target = support.device(inputs[rank]), support.blank((size, 300), dtype=int)
        for call, part, expected in [
            (comm.Alltoall, source, inputs[:, rank]),
            (comm.Allgather, source[0], inputs[:, 0]),
            (comm.Allreduce, source, inputs.sum(0)),
        ]:
            call(part, target)
            support.assert_holds(target, expected)
        report(counts["collectives", "exchange"] + counts["collectives", "shares"])
    """
    env = {"GPUMPI_PROTOCOLS": "eager,staged", "GPUMPI_COLLECTIVES": "gpu", "GPUMPI_STALL_WARNING": 0}
    assert json.loads(run(program, ranks=130, env=env, timeout=3000).stdout) == [3] * 130


def test_reduction_over_a_tree_of_three_levels(run, long):
    if not long:
        pytest.skip("needs --long")
    program = """
        from gpumpi._collectives.limits import limits
        from gpumpi._collectives.ordering import sequences
        sequences.node_of, limits.staged, limits.scratch = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0], 0, 1536
        comm, counts, values = comm.Dup(), support.Counts(), numpy.arange(11 * 500)
        source = support.device(values + comm.rank)
        total, own = support.blank(5500, dtype=int), support.blank(500, dtype=int)
        comm.Allreduce(source, total)
        comm.Reduce_scatter_block(source, own)
        comm.Reduce(source if comm.rank != 9 else MPI.IN_PLACE, source, root=9)
        for array in (total, source)[: 1 + (comm.rank == 9)]:
            support.assert_holds(array, 11 * values + 55)
        support.assert_holds(own, 11 * values.reshape(11, -1)[comm.rank] + 55)
        report(counts["collectives", "shares"])
    """
    assert json.loads(run(program, ranks=11, timeout=300).stdout) == [3] * 11


@pytest.mark.emulated
@pytest.mark.parametrize("fault", [{"EMULATOR_PEER_ACCESS": 0}, {"EMULATOR_LOSSY_PEERS": 2}, {}])
def test_gpus_whose_copies_cannot_be_trusted_are_not_mapped(run, fault):
    program = """
        array, counts = support.device(numpy.ones(9)), support.Counts()
        for _ in range(3):
            comm.Allreduce(MPI.IN_PLACE, array)
        report([support.fetch(array)[8], *(counts["collectives", way] for way in ("mapped", "shares", "host"))])
    """
    found = json.loads(run(program, env={"EMULATOR_OWN_GPUS": 1} | fault).stdout)
    assert found == [[8, 0, 1, 2] if fault else [8, 3, 0, 0]] * 2


@pytest.mark.emulated
@pytest.mark.parametrize("call", ["Allreduce", "Alltoall"])
def test_input_in_place_is_whole_if_one_rank_cannot_map_the_other(run, call):
    program = f"""
        import contextlib, emulated_driver
        exchange("p2p")
        inputs = numpy.arange(2 << 14).reshape(2, 2, -1)
        array, counts = support.device(inputs[comm.rank]), support.Counts()
        comm.Sendrecv(array, peer, 0, support.blank(array.nbytes), peer, 0)
        with emulated_driver.failing("cuIpcOpenMemHandle", lasting=True) if comm.rank else contextlib.nullcontext():
            comm.{call}(MPI.IN_PLACE, array)
        support.assert_holds(array, inputs.sum(axis=0) if "{call}" == "Allreduce" else inputs[:, comm.rank])
        report(counts["collectives", "shares"] + counts["collectives", "exchange"])
    """
    assert json.loads(run(program, env={"EMULATOR_OWN_GPUS": 1}).stdout) == [1, 1]


@pytest.mark.emulated
def test_first_of_the_ranks_that_take_turns_works_for_all(run):
    program = """
        source, target = support.device(numpy.ones(1 << 17)), support.blank(1 << 17, dtype=float)
        for _ in range(3):
            counts = support.Counts()
            comm.Alltoall(source, target)
            comm.Allreduce(source, target)
            comm.Allreduce(MPI.IN_PLACE, target[:9])
        report([support.fetch(target)[8], counts["copies", "kernel_launches"], counts["collectives", "host"]])
    """
    assert json.loads(run(program).stdout) == [[4, 2, 1], [4, 0, 1]]


def test_memory_does_not_grow_with_communicators_or_outstanding_calls(run):
    program = """
        def reserved():
            return sum(pool["reserved"] for pool in gpumpi.stats()["pools"].values())

        arrays, counts, before = [support.place("async", numpy.ones(9)) for _ in range(50)], support.Counts(), None
        for number in range(3100):  # more than a control block has lines
            duplicate = comm.Dup()
            if number % 1000 == 99:
                MPI.Request.Waitall([duplicate.Iallreduce(MPI.IN_PLACE, array) for array in arrays])
                before = before or reserved()
            duplicate.Free()
        report([support.fetch(arrays[-1])[0], counts["collectives", "staged"], reserved() - before <= 8 << 20])
    """
    assert json.loads(run(program).stdout) == [[16, 0, True]] * 2


def test_more_than_two_gibibytes(run, long):
    if not long:
        pytest.skip("needs --long")
    program = """
        array, counts = cupy.empty((1 << 31) + 4096, "u1"), support.Counts()
        array.fill(1 + comm.rank)
        for protocol in "staged", "p2p", "p2p":
            with forcing(protocol):
                comm.Allreduce(MPI.IN_PLACE, array)
        pools = gpumpi.stats()["pools"]
        ways = [counts["collectives", way] for way in ("shares", "chunked", "mapped")]
        report([int(array[-9:].get()[-1]), ways, pools["scratch"]["reserved"] <= 33 << 20, counts["spills",]])
    """
    job = run(program, env={"GPUMPI_MAPPED_LIMIT": "3GiB"}, timeout=600)
    assert json.loads(job.stdout) == [[12, [1, 1, 1], True, 0]] * 2


def test_one_rank_that_stages_takes_the_others_with_it(run):
    first = "import os; os.environ['GPUMPI_COLLECTIVES'] = 'gpu' if mpi4py.MPI.COMM_WORLD.rank else 'staged'\n"
    job = run(EVERY_KIND, first="import mpi4py.MPI\n" + first)
    assert json.loads(job.stdout) == [[4, 0]] * 2


def test_stall_warning_names_the_call_and_the_missing_rank(run):
    program = """
        array = support.device(numpy.ones(9))
        comm.Allreduce(MPI.IN_PLACE, array)
        time.sleep(comm.rank)
        comm.Allreduce(MPI.IN_PLACE, array)
        report(support.fetch(array).tolist())
    """
    job = run(program, env={"GPUMPI_STALL_WARNING": 0.2})
    assert json.loads(job.stdout) == [[4] * 9] * 2
    assert "rank 0 has waited 0.2 s in Allreduce for these ranks of its communicator: 1\n" in job.stderr


def test_call_that_is_interrupted_in_its_vote_can_be_repeated(run):
    program = """
        import signal
        array, counts = support.device(numpy.ones(9)), support.Counts()
        comm.Allreduce(MPI.IN_PLACE, array)
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                comm.Allreduce(MPI.IN_PLACE, array)
            except KeyboardInterrupt:
                pass
        comm.Barrier()
        comm.Allreduce(MPI.IN_PLACE, array)
        report([support.fetch(array).tolist(), counts["collectives", "mapped"] + counts["collectives", "host"]])
    """
    assert json.loads(run(program).stdout) == [[[4] * 9, 2]] * 2


def test_call_that_is_interrupted_after_its_vote_goes_on(run):
    program = """
        import signal
        support.warm_up(comm)
        array, interrupted = support.device(numpy.ones(9)), False
        for _ in range(2):
            comm.Allreduce(MPI.IN_PLACE, array)
        with support.Gate(support.side_stream()) as gate, gate.stream:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            try:
                comm.Allreduce(MPI.IN_PLACE, array)
            except KeyboardInterrupt:
                interrupted = True
        comm.Allreduce(MPI.IN_PLACE, array)
        report([support.fetch(array)[0], interrupted])
    """
    assert json.loads(run(program).stdout) == [[16, True]] * 2


@pytest.mark.emulated
@pytest.mark.parametrize("ranks, mps, engine_copies", [(3, 1, 0), (2, 1, 1), (3, 0, 1)])
def test_several_ranks_side_by_side_stage_a_small_array_by_kernel(run, ranks, mps, engine_copies):
    program = """
        array = support.device(numpy.ones(9))
        for _ in range(100):
            counts = support.Counts()
            comm.Reduce(array if comm.rank else MPI.IN_PLACE, None if comm.rank else array)
            comm.Barrier()
        report([support.fetch(array)[8], counts["collectives", "staged"], counts["copies", "engine_copies"]])
    """
    found = json.loads(run(program, ranks=ranks, env={"EMULATOR_MPS": mps, "GPUMPI_PROTOCOLS": "eager,staged"}).stdout)
    assert found[0][0] == 1 + 100 * (ranks - 1) and found[1] == [1, 1, engine_copies]


def test_broadcast_in_messages_is_staged_up_to_the_threshold(run):
    program = """
        found = []
        for size in (256 << 10, (256 << 10) + 1):
            array, counts = support.device(support.pattern(size, comm.rank)), support.Counts()
            comm.Bcast(array)
            support.assert_holds(array, support.pattern(size, 0))
            found.append([counts["collectives", way] for way in ("staged", "p2p")])
        report(found)
    """
    assert json.loads(run(program, env={"GPUMPI_PROTOCOLS": "eager,staged"}).stdout) == [[[1, 0], [0, 1]]] * 2


@pytest.mark.emulated
@pytest.mark.parametrize("fault, later", [(208, "mapped"), (801, "shares")], ids=["collision", "no-ipc"])
def test_region_that_collides_with_a_mapping_of_the_librarys_does_not_cost_later_calls(run, fault, later):
    """The first call goes through the outbox, and the later ones map the array itself."""
    program = """
        array, found = support.device(numpy.ones(200_000)), []
        for _ in range(3):
            counts = support.Counts()
            comm.Allreduce(MPI.IN_PLACE, array)
            found += [way for way in ("mapped", "shares") if counts["collectives", way]]
        support.assert_holds(array, numpy.full(array.size, 8.0))
        report(found)
    """
    env = {"EMULATOR_MPS": 1, "EMULATOR_FAIL": f"cuIpcOpenMemHandle={fault}"}
    assert json.loads(run(program, env=env).stdout) == [["shares", later, later]] * 2


@pytest.mark.parametrize("apart", [0, 1])
def test_ranks_on_one_gpu_may_be_treated_as_apart(run, side_by_side, apart):
    """Otherwise the first does the work of all. A broadcast's root has none, and no queue fills the GPU."""
    program = """
        array, kernels = support.device(numpy.ones(1 << 17)), []
        for call in [lambda: comm.Allreduce(MPI.IN_PLACE, array)] * 3 + [lambda: comm.Bcast(array, 0)]:
            counts = support.Counts()
            call()
            kernels.append([counts["collectives", "mapped"], counts["copies", "kernel_launches"] > 0])
        support.assert_holds(array, numpy.full(array.size, 27.0))
        queue = gpumpi.on_stream(comm)._queue
        report([*kernels[2:], 3 * queue.routes.geometry.lanes <= max(queue.gpu.hardware.multiprocessors, 6)])
    """
    found = json.loads(run(program, ranks=3, env={"GPUMPI_APART": apart, "EMULATOR_MPS": 1}).stdout)
    assert found == [[[1, apart or not rank], [1, (rank > 0) == apart], True] for rank in range(3)]


@pytest.mark.emulated
@pytest.mark.skipif(not launching.is_hydra(), reason="only MPICH pretends nodes")
def test_one_rank_of_each_node_votes_for_it(run):
    """Each rank in turn, whether it leads or follows, is against, differs, and is late."""
    program = """
        from gpumpi._collectives.ordering import sequences
        from gpumpi._p2p.peers import peers

        def crossings():
            return sum(peers.get(rank).messages_sent for rank in range(comm.size) if not peers.get(rank).same_node)

        for odd in range(comm.size):
            for kind, way in ("device", "shares"), ("host", "staged"):
                array, counts = support.place(kind if comm.rank == odd else "device", numpy.ones(10)), support.Counts()
                time.sleep(0.05 * (comm.rank == odd))
                comm.Allreduce(MPI.IN_PLACE, array)
                support.assert_holds(array, numpy.full(10, 7.0))
                assert counts["collectives", way] == (comm.rank != odd or kind == "device")
            with pytest.raises(ValueError, match="disagree"):
                comm.Allreduce(MPI.IN_PLACE, cupy.ones(10 + (comm.rank == odd)))
        comm.Barrier()
        time.sleep(0.5)
        before = crossings()
        assert all(sequences.get(comm).agrees("test", 1) for _ in range(10))
        report(crossings() - before)
    """
    env = launching.pretended_nodes(3) | {"GPUMPI_COLLECTIVES": "gpu"}
    assert json.loads(run(program, "import pytest", ranks=7, env=env).stdout) == [20, 20, 20, 0, 0, 0, 0]


@pytest.mark.emulated
@pytest.mark.skipif(not launching.is_hydra(), reason="only MPICH pretends nodes")
def test_blocks_of_an_alltoall_cross_sockets_eagerly_or_one_by_one(run):
    """The last rank has a fast network, and so sends all at once, behind tokens."""
    program = """
        from gpumpi._collectives.limits import limits
        from gpumpi._core.job import job

        def trace(kind, *details):
            sends.append(sends[-1] + (kind == "send"))
            return lambda: sends.append(sends[-1] - (kind == "send"))

        limits.has_fast_network, job.tracer, most = comm.rank == 3, trace, []
        for block in limits.own_message, limits.own_message + 1:
            values, sends, counts = support.pattern((4, 4, block)), [0], support.Counts()
            comm.Alltoall(support.device(values[comm.rank]), target := support.blank((4, block)))
            support.assert_holds(target, values[:, comm.rank])
            most += [max(sends), counts["sent", "eager", "messages"]]
        report(most)
    """
    assert json.loads(run(program, ranks=4, env=launching.pretended_nodes(2)).stdout) == [[3, 2, 1, 0]] * 3 + [
        [3, 0, 3, 0]
    ]


@pytest.mark.parametrize("protocols, way", [("^p2p", "fan_out"), ("eager,staged", "p2p")])
def test_a_large_broadcast_finishes_before_ctrl_c_raises(run, protocols, way):
    program = """
        import signal, threading
        support.warm_up(comm)
        array, counts, outcome = support.device(support.pattern(1 << 20, comm.rank)), support.Counts(), "returned"
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with support.Gate(support.side_stream()) as gate, gate.stream:
            comm.Barrier()
            threading.Timer(0 if comm.rank else 0.6, gate.open).start()
            signal.setitimer(signal.ITIMER_REAL, 0.3 * comm.rank)
            try:
                comm.Bcast(array)
                time.sleep(0.1)
            except KeyboardInterrupt:
                outcome = "interrupted"
        support.assert_holds(array, support.pattern(1 << 20))
        comm.Allreduce(MPI.IN_PLACE, array)
        report([outcome, counts["collectives", "WAY"]])
    """
    job = run(program.replace("WAY", way), env={"GPUMPI_PROTOCOLS": protocols, "EMULATOR_MPS": 1})
    assert json.loads(job.stdout) == [["returned", 1], ["interrupted", 1]]
