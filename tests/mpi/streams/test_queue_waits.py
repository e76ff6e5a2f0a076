"""Queues whose peers are late or never come: what the wait holds up, and how it ends."""

import concurrent.futures
import ctypes
import functools
import threading
import time
import types

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._streams import lifetime
from tests.mpi import support
from tests.mpi.streams.ring import LEFT, RANK, RIGHT, SIZE, captured, check
from tests.mpi.support import assert_holds, blank, device, pattern, side_stream, until

pytestmark = pytest.mark.skipif(SIZE == 1, reason="needs a peer")


@pytest.fixture
def impatient(monkeypatch):
    """`Free` gives a call up after about 50 ms."""
    monkeypatch.setattr(lifetime, "QUIET_PAUSES", 5)


def test_free_raises_where_it_abandons_a_call(world, impatient):
    queue = gpumpi.on_stream(world)
    with side_stream("queue") as stream:
        queue.Send(blank(8), RIGHT, 1)
        if RANK == 0:
            queue.Recv(blank(8), RANK, 2)
            with pytest.raises(gpumpi.QueueError, match=r"abandoned a queued receive from rank 0 .* tag 2"):
                queue.Free()
        else:
            queue.Free()
        assert stream.done
    with pytest.raises(RuntimeError, match="freed"):
        queue.Barrier()


def test_free_waits_for_calls_that_stand_behind_another_queues_late_peer(queue, world, impatient):
    other, total, message = gpumpi.on_stream(world), device(np.ones(5000)), device(pattern(9, RANK))
    if RANK == 0:
        queue.Recv(message, 1)
    other.Allreduce(MPI.IN_PLACE, total, stream=side_stream("queue" if RANK == 0 else "other"))
    late = threading.Timer(0.4, queue.Send, (message, 0))
    if RANK == 1:
        late.start()
    other.Free()
    assert_holds(total, np.full(5000, float(SIZE)))
    if RANK == 1:
        late.join()
    check(queue, message, pattern(9, max(RANK, 1)))


def test_free_finishes_requests_that_were_never_waited_for(world):
    queue, target = gpumpi.on_stream(world), blank(9000)
    queue.Isend(source := device(pattern(9000, RANK)), RIGHT)
    queue.Irecv(target, LEFT)
    queue.Free()
    del source
    assert_holds(target, pattern(9000, LEFT))


def test_abort_gives_the_gpu_back_and_raises_on_every_rank(world):
    queue, array = gpumpi.on_stream(world), blank(8)
    with side_stream("queue") as stream:
        for _ in range(3):
            queue.Recv(array, LEFT)
        world.Barrier()
        if RANK == 0:
            assert not stream.done
            queue.abort()
        until(lambda: stream.done)
        for call in (queue.synchronize, queue.Barrier):
            with pytest.raises(gpumpi.QueueError, match="has aborted it" if RANK else "has been aborted"):
                call()
    queue.Free()
    queue.abort()


def test_free_raises_after_another_threads_abort(world):
    queue, array = gpumpi.on_stream(world), blank(8)
    queue.Recv(array, LEFT, stream=side_stream("queue"))
    world.Barrier()
    watchdog = threading.Timer(0.02, queue.abort if RANK == 0 else int)
    watchdog.start()
    with pytest.raises(gpumpi.QueueError, match="aborted"):
        queue.Free()
    watchdog.join()


def test_threads_make_use_and_free_their_own_queues(world):
    comms, gpu = [world.Dup() for _ in range(3)], cupy.cuda.Device().id

    def work(index):
        with cupy.cuda.Device(gpu), side_stream(f"thread {index}"):
            for _ in range(2):
                queue = gpumpi.on_stream(comms[index])
                queue.Allreduce(MPI.IN_PLACE, totals[index])
                queue.Free()

    totals = [device(np.full(9, index)) for index in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    for index, comm in enumerate(comms):
        assert_holds(totals[index], np.full(9, index * SIZE**2))
        comm.Free()


@pytest.mark.parametrize("handed_on_from", [0, 1 << 40], ids=["handed-on", "kept"])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_long_wait_keeps_one_lane_running(queue, world, monkeypatch, handed_on_from, in_graph):
    sequencer, size = queue._queue.sequencer, 300_000
    if sequencer.takes_turns:
        pytest.skip("such a rank waits on its stream")
    monkeypatch.setattr(sequencer, "handed_on_from", handed_on_from)
    monkeypatch.setattr(sequencer, "timeout", 50 if support.EMULATED else sequencer.timeout)
    total, routes = blank(size, dtype="i4"), queue._queue.routes
    # A rank may wait in a stage within its node or in one between nodes.
    lanes = [routes.geometry.lanes] + [routes.geometries["proxy"].lanes] * routes.spans_nodes

    def step():
        queue.Allreduce(MPI.IN_PLACE, total)

    run = captured(step).launch if in_graph else step
    for late in (0, SIZE - 1):
        total.set(np.arange(size, dtype="i4"))
        if late != RANK:
            run()
            until(lambda: parked_lanes(queue) in [*lanes, *(each - 1 for each in lanes)])
        world.Barrier()
        if late == RANK:
            run()
        check(queue, total, np.arange(size, dtype="i4") * SIZE)
        assert parked_lanes(queue) == 0


# Two of its blocks take all threads of a multiprocessor, or one does on a GPU that has fewer.
CROWD = """
extern "C" __global__ void __launch_bounds__(1024) crowd(unsigned *counts) {
    if (threadIdx.x == 0) atomicMax(counts + 1, atomicAdd(counts, 1) + 1);
    for (long long start = clock64(); clock64() - start < 500000;) {}
    __syncthreads();
    if (threadIdx.x == 0) atomicSub(counts, 1);
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 4 << 20, 64 << 20])
def test_a_long_wait_leaves_the_gpu_to_other_kernels(queue, world, size):
    if queue._queue.sequencer.takes_turns or SIZE != 2:
        pytest.skip("needs two ranks that run side by side")
    kernel, counts, array = cupy.RawKernel(CROWD, "crowd"), blank(2, dtype="u4"), device(pattern(size, RANK))

    def blocks_at_once():
        with side_stream("other"):
            counts.set(np.zeros(2, "u4"))
            kernel((2 * queue._queue.gpu.hardware.multiprocessors,), (1024,), (counts,))
            return int(counts.get()[1])

    world.Barrier()
    if RANK == 0:
        alone = blocks_at_once()
        queue.Recv(array, 1)
        time.sleep(0.05)
        beside = blocks_at_once()
    world.Barrier()
    if RANK == 1:
        queue.Send(array, 0)
    check(queue, array, pattern(size, 1))
    assert RANK or alone - 1 <= beside <= alone


def parked_lanes(queue):
    """The third word of the first lane's memory counts them."""
    word, inner = np.zeros(1, np.uint32), queue._queue
    inner.gpu.copy_and_wait(word.ctypes.data, inner.routes.lane_memory + 8, 4)
    return int(word[0])


def test_graphs_and_calls_on_different_streams_run_in_turn(queue, world):
    total = blank(3, dtype="i8")
    graphs = [captured(lambda op=op: queue.Allreduce(MPI.IN_PLACE, total, op)) for op in (MPI.SUM, MPI.PROD)]
    total.set(np.ones(3, "i8"))
    queue.synchronize()
    with support.Gate() as gate:
        graphs[0].launch()
        graphs[1].launch(side_stream("other"))
        queue.Allreduce(MPI.IN_PLACE, total, stream=side_stream())
        time.sleep(0.02)
        gate.open()
    check(queue, total, np.full(3, SIZE) ** (SIZE + 1))


@pytest.mark.parametrize("protocol", ["staged", "shared", "p2p"], indirect=True)
@pytest.mark.parametrize("by_a_thread", [False, True])
def test_a_transfer_goes_on_while_a_free_waits_for_the_queues_kernel(queue, comm, protocol, by_a_thread):
    if SIZE != 2:
        pytest.skip("needs two ranks")
    support.warm_up(comm)
    array, word, junk = device(pattern(support.LARGE, RANK)), blank(8), [support.unpooled(1 << 20)]
    if RANK == 0:
        request = comm.Irecv(array, 1)
        queue.Recv(word, 1)
        comm.send(None, 1)
        (threading.Thread(target=junk.clear).start if by_a_thread else junk.clear)()
        request.Wait()
    else:
        comm.recv(source=0)
        time.sleep(0.1)
        request = comm.Isend(array, 0)
        try:
            until(request.Test)
        finally:
            queue.Send(word, 0)
    check(queue, array, pattern(support.LARGE, 1))


@pytest.mark.emulated
def test_probes_do_not_fill_a_stream_that_stands_still(queue):
    probe = queue._queue.ordering.probe
    stream = types.SimpleNamespace(ptr=ctypes.c_int64.from_address(probe.trial + 16).value)
    stream.synchronize = lambda: until(lambda: not ctypes.c_uint32.from_address(probe.trial + 4).value)
    stream.synchronize()
    with support.Gate(stream):
        for count in range(1, 260):
            if probe.is_driver_locked():  # its thread was slow
                until(lambda: not ctypes.c_uint32.from_address(probe.trial).value)
            assert probe.unfinished == min(count, 256)
    probe.is_driver_locked()
    assert probe.unfinished == 1


@pytest.mark.parametrize("calls, pooled, kept", [(64, False, 64), (65, False, 64), (3, True, 0)])
def test_a_busy_queue_with_graphs_keeps_few_arrays(world, calls, pooled, kept):
    queue, stream = gpumpi.on_stream(world), side_stream("reader")
    sequencer, word, array = queue._queue.sequencer, blank(8), blank(8) if pooled else support.unpooled(8)
    with side_stream("queue"):
        graph = captured(queue.Barrier)
    with support.Gate(stream):
        for _ in range(calls):
            queue.Bcast(array, stream=stream)
        assert len(sequencer.used) == calls
    stream.synchronize()
    with support.Gate(side_stream()) as gate, gate.stream:
        graph.launch()
        queue.Bcast(word)
        assert len(sequencer.used) == kept
    queue.synchronize()
    assert not sequencer.used
    queue.Free()


@pytest.mark.parametrize("kind, kept", [("async", 70), ("device", 1)])
def test_nothing_is_freed_in_a_capture(world, kind, kept):
    queue = gpumpi.on_stream(world)
    sequencer = queue._queue.sequencer
    with side_stream("queue") as stream:
        for _ in range(70):
            array = support.place(kind, np.ones(9))
            graph = captured(functools.partial(queue.Allreduce, MPI.IN_PLACE, array))
            graph.launch(), graph.launch(), stream.synchronize()
            assert_holds(array, np.full(9, float(SIZE**2)))
            del graph, array
            until(lambda: sequencer.ended_graphs() == len(sequencer.graphs))
        assert len(sequencer.graphs) == kept
        queue.synchronize()
    assert not sequencer.graphs
    queue.Free()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_queue_that_is_freed_beside_a_busy_one_with_a_graph_is_released(queue, world, pooled):
    graph, stream, word = captured(queue.Barrier), side_stream("reader"), blank(8)
    other, array = gpumpi.on_stream(world), blank(8) if pooled else support.unpooled(8)
    inner = other._queue
    with support.Gate():
        graph.launch()
        other.Bcast(array, stream=stream)
        other.Free()
        assert len(inner.sequencer.used) == (not pooled)
    until(lambda: MPI.COMM_SELF.Bcast(word) or (inner.status.is_released() and not inner.sequencer.used))
