"""What a queue refuses, and what it reports."""

import ctypes
import functools
import time

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._streams.status import OUT_OF_STEP
from tests.mpi import plain as plain_mpi
from tests.mpi import support
from tests.mpi.streams.ring import LEFT, RANK, RIGHT, SIZE, captured, check, ring_bytes
from tests.mpi.support import blank, device, padded, pattern


def still_works(queue):
    target = blank(9000)
    queue.Sendrecv(device(pattern(9000, RANK)), RIGHT, 0, target, LEFT, 0)
    check(queue, target, pattern(9000, LEFT))


def fault_of(queue):
    cupy.cuda.get_current_stream().synchronize()
    with pytest.raises(gpumpi.QueueError) as caught:
        queue.synchronize()
    return caught.value


def test_refusals_say_what_to_use(queue):
    array, counts = blank(8, dtype="f4"), support.Counts()
    operation = MPI.Op.Create(lambda *_: None)
    for error, text, call in [
        (ValueError, "name the source", lambda: queue.Recv(array)),
        (ValueError, "name the tag", lambda: queue.Irecv(array, LEFT, MPI.ANY_TAG)),
        (ValueError, "no status", lambda: queue.Sendrecv(array, RIGHT, 0, array, LEFT, 0, MPI.Status())),
        (NotImplementedError, "on the communicator", lambda: queue.Probe(LEFT)),
        (NotImplementedError, "on the communicator", lambda: queue.send(1, RIGHT)),
        (TypeError, "only device arrays", lambda: queue.Sendrecv(array, RIGHT, 0, np.zeros(8), LEFT)),
        (TypeError, "only device arrays", lambda: queue.Allreduce(np.zeros(8, "f4"), array)),
        (ValueError, "predefined operations", lambda: queue.Allreduce(MPI.IN_PLACE, array, operation)),
        (ValueError, "predefined operations", lambda: queue.Allreduce(MPI.IN_PLACE, array, MPI.BAND)),
        (ValueError, "element types", lambda: queue.Allreduce(array, blank(8, dtype="i4"))),
        (ValueError, "do not fit", lambda: queue.Allreduce(array, array[1:])),
        (ValueError, "do not fit", lambda: queue.Allgather(array, blank(SIZE, dtype="f4"))),
        (MPI.Exception, "(?i)rank", lambda: queue.Send(array, SIZE)),
        (MPI.Exception, "(?i)tag", lambda: queue.Send(array, RIGHT, -7)),
        (MPI.Exception, "(?i)root", lambda: queue.Bcast(array, SIZE)),
        (TypeError, "intracommunicator", lambda: gpumpi.on_stream(queue)),
    ]:
        with pytest.raises(error, match=text):
            call()
    operation.Free()
    assert not counts["queues", "launches"]
    still_works(queue)


def test_request_can_only_be_waited_for(queue):
    requests = [queue.Isend(blank(8), RIGHT), queue.Irecv(blank(8), LEFT)]
    for error, call in [
        (NotImplementedError, requests[0].Test),
        (NotImplementedError, requests[1].Cancel),
        (TypeError, lambda: MPI.Request.Waitany(requests)),
        (TypeError, lambda: MPI.Request.Testall(requests)),
        (ValueError, lambda: MPI.Request.Waitall(requests, [])),
    ]:
        with pytest.raises(error, match="communicator's own call"):
            call()
    with pytest.raises(TypeError):
        plain_mpi.Request.Waitall(requests)
    MPI.Request.Waitall(requests)


def test_long_message_fills_its_buffer_and_no_more(queue):
    size, target = 2 * ring_bytes(queue), blank(1000)
    queue.Sendrecv(device(pattern(size, RANK)), RIGHT, 3, target[:501], LEFT, 3)
    error = fault_of(queue)
    assert error.error_class == MPI.ERR_TRUNCATE
    assert f"rank {LEFT} has sent {size} bytes with tag 3 to rank {RANK}" in str(error) and "501" in str(error)
    check(queue, target, padded(pattern(size, LEFT)[:501], 1000))
    still_works(queue)


def test_a_buffer_is_full_when_its_truncation_is_raised(queue, world):
    """The sender is late, so the lanes have reported that they wait."""
    if SIZE == 1:
        pytest.skip("needs a peer")
    source = device(pattern(200_000))
    for _ in range(10):
        target = blank(150_000)
        world.Barrier()
        if RANK == 0:
            time.sleep(0.05)
            queue.Send(source, 1)
            queue.synchronize()
        elif RANK == 1:
            queue.Recv(target, 0)
            with pytest.raises(gpumpi.QueueError, match="has room for only"):
                queue.synchronize()
            assert queue._queue.sequencer.is_idle()
            check(queue, target, pattern(200_000)[:150_000])


def test_message_out_of_order_is_reported_at_the_next_call(queue):
    target = blank(2 * ring_bytes(queue))
    queue.Sendrecv(device(pattern(target.size)), RIGHT, 1, target, LEFT, 2)
    cupy.cuda.get_current_stream().synchronize()
    with pytest.raises(gpumpi.QueueError, match=f"rank {LEFT} .* tag 1 to rank {RANK}.* has tag 2"):
        queue.Barrier()
    check(queue, target, blank(target.size, "host"))
    still_works(queue)


@pytest.mark.parametrize("fan", [16, 2])
@pytest.mark.parametrize("difference", ["size", "operation"])
def test_ranks_that_disagree_on_a_collective(world, difference, fan):
    """With levels, some ranks have no link to the one that differs."""
    if SIZE == 1 or fan == SIZE == 2:
        pytest.skip("needs more ranks")
    count = 300 if RANK or difference != "size" else 10
    queue, array = gpumpi.on_stream(world), blank(4000, dtype="i4")
    queue._collectives.algorithms.fan = fan
    with pytest.raises(gpumpi.QueueError, match="disagree"):  # a late rank has heard before its own call
        queue.Allreduce(MPI.IN_PLACE, array[:count], MPI.SUM if RANK or difference == "size" else MPI.MAX)
        queue.synchronize()
    support.assert_holds(array[count:], blank(4000 - count, "host", "i4"))
    with pytest.raises(gpumpi.QueueError, match="free the queue"):
        queue.Barrier()
    queue.Free()


@pytest.mark.parametrize("first", ["abort", "report"])
@pytest.mark.parametrize("calls", [0, 1])
def test_disagreement_is_described_once_however_late_a_kernel_reports_it(first, calls):
    """A peer's abort can overtake this rank's report, and two threads of a kernel can each write one."""
    queue = gpumpi.on_stream(MPI.COMM_SELF)
    status = queue._queue.status
    fault, disagreement = ctypes.c_int.from_address(status.address + 12), 3  # as in link.h
    status.abort(OUT_OF_STEP)
    fault.value = disagreement * (first == "report")
    with pytest.raises(gpumpi.QueueError, match="has expected" if first == "report" else "free the queue"):
        queue.synchronize()
    fault.value = disagreement
    for _ in range(calls):
        with pytest.raises(gpumpi.QueueError, match="free the queue"):
            queue.Barrier()
    queue.Free()


def test_counts_that_differ_only_within_a_range_that_travels_whole(world):
    if SIZE < 4:
        pytest.skip("needs more ranks")
    queue, counts = gpumpi.on_stream(world), [1, 3] + [2] * (SIZE - 2) if RANK == SIZE - 1 else [2] * SIZE
    queue._collectives.algorithms.fan = 2
    with pytest.raises(gpumpi.QueueError, match="disagree"):
        queue.Allgatherv(blank(2), [blank(2 * SIZE), counts])
        support.until(queue.synchronize)
    queue.Free()


def test_free_finds_a_disagreement_that_no_kernel_has_met(world):
    queue = gpumpi.on_stream(world)
    if SIZE == 1 or SIZE > 16 or queue._queue.routes.spans_nodes:
        queue.Free()
        pytest.skip("needs several ranks, of which a root only sends")
    queue.Bcast(blank(4), RANK)
    queue.synchronize()
    with pytest.raises(gpumpi.QueueError, match="disagreed on the number"):
        queue.Free()


@pytest.mark.usefixtures("queue")  # for its stream
def test_one_rank_replays_what_the_others_call(world):
    queue, total = gpumpi.on_stream(world), device(np.ones(1))
    call = functools.partial(queue.Allreduce, MPI.IN_PLACE, total)
    step = call if RANK else captured(call).launch
    for _ in range(3):
        step()
    check(queue, total, np.full(1, SIZE**3.0))
    queue.Free()


def test_request_stays_on_its_side_of_a_capture(queue):
    source, target = blank(8), blank(8)
    requests = [queue.Isend(source, RIGHT), queue.Irecv(target, LEFT)]
    with pytest.raises(RuntimeError, match="before capturing"):
        captured(lambda: MPI.Request.Waitall(requests))
    MPI.Request.Waitall(requests)
    captured(lambda: queue.Isend(source, RIGHT))
    with pytest.raises(RuntimeError, match="in that capture"):
        queue.Barrier()
    still_works(queue)


def test_graph_is_skipped_while_a_request_is_half_done(queue):
    source, target = device(pattern(8, RANK)), blank(8)
    graph, receive = captured(queue.Barrier), queue.Irecv(target, LEFT)
    queue.Send(source, RIGHT)
    graph.launch()
    assert "still unfinished" in str(fault_of(queue))
    receive.Wait()
    check(queue, target, pattern(8, LEFT))


def test_too_many_pending_requests(queue):
    array = blank(1)
    requests = [queue.Isend(array[:0], RIGHT) for _ in range(512)] + [queue.Irecv(array, LEFT) for _ in range(511)]
    last, surplus = (queue.Recv_init(array, LEFT) for _ in range(2))
    with pytest.raises(RuntimeError, match="1024 pending"):
        MPI.Prequest.Startall([last, surplus])
    last.Start()
    requests.append(last)
    with pytest.raises(RuntimeError, match="1024 pending"):
        queue.Irecv(array, LEFT)
    MPI.Request.Waitall(requests)
    still_works(queue)
