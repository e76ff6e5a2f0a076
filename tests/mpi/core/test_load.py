"""Memory that comes and goes, crowds of transfers, threads and interruptions."""

import concurrent.futures
import gc
import os
import random
import signal
import threading
import time

import cupy
import numpy as np
import pytest
from cuda.bindings import driver

import gpumpi
from gpumpi import MPI
from gpumpi._memory.disposal import disposal
from gpumpi._runtime import forcing
from tests.mpi.support import (
    EMULATED,
    LARGE,
    SMALL,
    Counts,
    Gate,
    assert_holds,
    assert_stays_false,
    blank,
    carried,
    device,
    fetch,
    one_way,
    pattern,
    place,
    side_stream,
    transfer,
    unpooled,
    until,
    warm_up,
)

MIB = 1 << 20


def assert_pools_are_idle_and_within_limits():
    for name in ("pinned", "shared", "outbox"):
        until(lambda name=name: not gpumpi.stats()["pools"][name]["in_use"])
        pool = gpumpi.stats()["pools"][name]
        assert pool["reserved"] <= pool["limit"], name


@pytest.mark.parametrize("size", [LARGE, 2 * MIB])
def test_memory_allocated_again_at_the_same_address(comm, p2p, size):
    target, addresses = blank(size), []
    with one_way(comm, "p2p", size, messages=12):
        for turn in range(6):
            source = unpooled(size)
            addresses.append(source.data.ptr)
            for seed in (2 * turn, 2 * turn + 1):
                source.set(pattern(size, seed))
                if transfer(comm, source, target):
                    assert_holds(target, pattern(size, seed))
            del source
    # A receiver's addresses also go to its mappings.
    assert comm.rank or len(set(addresses)) < len(addresses)


def test_arrays_at_offsets_in_one_allocation(comm, p2p):
    values, target = pattern(8 * LARGE), blank(LARGE)
    block = unpooled(values.size)
    block.set(values)
    offsets = [5 * LARGE, 512, 0, 7 * LARGE, LARGE + 1]
    with one_way(comm, "p2p", messages=len(offsets)):
        for offset in offsets:
            if transfer(comm, cupy.ndarray(LARGE, np.uint8, block.data + offset), target):
                assert_holds(target, values[offset : offset + LARGE])


def test_freed_device_memory_comes_back(comm, p2p):
    size, rounds = MIB // 4 if EMULATED else 32 * MIB, 200
    values = pattern(size + rounds)
    template, target = device(values), blank(size)

    def send_a_new_array(turn):
        source = unpooled(size)
        source[...] = template[turn : turn + size]
        for _ in range(2):
            transfer(comm, source, target)
        if comm.rank == 1:
            assert_holds(target[-SMALL:], values[turn + size - SMALL : turn + size])

    send_a_new_array(0)
    comm.Barrier()
    free, mapped = cupy.cuda.runtime.memGetInfo()[0], gpumpi.stats()["mappings"]["open"]
    with one_way(comm, "p2p", size, messages=2 * rounds):
        for turn in range(rounds):
            send_a_new_array(turn)
    # The sender's outbox, at most 16 slabs, stays.
    until(lambda: gpumpi.stats()["mappings"]["open"] <= mapped + 16)
    until(lambda: cupy.cuda.runtime.memGetInfo()[0] >= free - 128 * MIB)


def open_mappings():
    return gpumpi.stats()["mappings"]["open"]


def map_an_array(comm):
    warm_up(comm)
    source, target = unpooled(LARGE), blank(LARGE)
    source.set(pattern(LARGE))
    for _ in range(2):
        transfer(comm, source, target)
    return source, target


@pytest.mark.parametrize("stream_is", ["awaited", "the default"])
def test_no_mapping_is_closed_behind_a_busy_stream(comm, p2p, stream_is):
    source, target = map_an_array(comm)
    if comm.rank == 0:
        comm.Send(source[:SMALL], 1)
        comm.Barrier()
        del source
        return
    stream = side_stream() if stream_is == "awaited" else cupy.cuda.Stream.null
    with Gate(stream, holds_back_frees=False), stream:
        request, mapped = comm.Irecv(target if stream_is == "awaited" else bytearray(SMALL), 0), open_mappings()
        comm.Barrier()
        until(lambda: open_mappings() < mapped)
        assert_stays_false(lambda: not disposal.regions, seconds=0.3)
    request.Wait()
    until(lambda: not disposal.regions)


def test_nor_is_one_whose_place_a_new_array_has_taken(comm, p2p):
    """That one is closed without waiting for word from its owner."""
    source, target = map_an_array(comm)
    stream = side_stream()
    if comm.rank == 0:
        comm.Barrier()
        del source
        source = unpooled(LARGE)
        for _ in range(2):
            comm.Send(source, 1)
        comm.Barrier()
        return
    with Gate(cupy.cuda.Stream.null, holds_back_frees=False):
        comm.Barrier()
        for _ in range(2):
            comm.Recv(target, 0, stream=stream)
        until(lambda: disposal.regions)
        assert_stays_false(lambda: not disposal.regions, seconds=0.3)
    comm.Barrier()
    until(lambda: not disposal.regions)


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_progress_thread_does_not_spoil_a_capture(comm, p2p, non_blocking):
    source, target = map_an_array(comm)
    stream, scratch = cupy.cuda.Stream(non_blocking=non_blocking), blank(64)
    if comm.rank == 0:
        comm.Send(source, 1)
        del source  # its mapping is to be closed during the capture
        return
    scratch.fill(1)
    gc.collect()  # Freeing what other tests have left, during the capture, would spoil it too.
    cupy.cuda.Device().synchronize()
    request = comm.Irecv(target, 0, stream=side_stream())
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        scratch.fill(2)
        time.sleep(1.2)
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    request.Wait()
    assert (fetch(scratch) == 2).all()
    assert_holds(target, pattern(LARGE))


@pytest.mark.gpu
@pytest.mark.skipif("expandable" not in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""), reason="needs a job of its own")
def test_expandable_segments_of_pytorch_stay_on_p2p(comm, p2p):
    torch = pytest.importorskip("torch")
    size = 48 * MIB  # more than one of the pieces that such a segment is mapped in
    source, target = (torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    with one_way(comm, "p2p", size, messages=3):
        for seed in range(3):
            values = pattern(size, seed)
            source.copy_(torch.from_numpy(values))
            if transfer(comm, source, target):
                assert_holds(target.cpu().numpy(), values)


@pytest.mark.gpu
@pytest.mark.skipif("expandable" not in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""), reason="needs a job of its own")
def test_collectives_map_expandable_segments_anew_once_the_cache_is_emptied(comm, p2p):
    torch = pytest.importorskip("torch")
    for turn in range(3):
        tensor = torch.empty(12 * MIB, device="cuda")
        for value in range(3):
            tensor.fill_(turn + value + comm.rank)
            counts = Counts()
            comm.Allreduce(MPI.IN_PLACE, tensor)
            assert tensor.unique().tolist() == [2 * (turn + value) + 1]
        assert counts["collectives", "mapped"] == 1
        del tensor
        torch.cuda.empty_cache()


def test_hundreds_of_transfers_both_ways_in_any_order(comm, protocol):
    count, tags, peer, dice = 240, 16, 1 - comm.rank, random.Random(1)
    sizes = [dice.choice([8, SMALL, SMALL + 1, 3 * SMALL]) + dice.randrange(2) for _ in range(count)]
    starts = np.cumsum([0, *sizes]).tolist()
    parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    source, target, counts = device(pattern(starts[-1], comm.rank)), blank(starts[-1]), Counts()
    # Tags come in any order, but within a tag MPI's order decides which part gets which message.
    order = [index % tags for index in range(count)]
    random.Random(comm.rank).shuffle(order)
    parts_of = {tag: iter(parts[tag::tags]) for tag in range(tags)}
    with forcing(protocol, chunk_size=2048):
        requests = [comm.Isend(source[part], peer, index % tags) for index, part in enumerate(parts)]
        for tag in order:
            requests.append(comm.Irecv(target[next(parts_of[tag])], peer, tag))
            if dice.random() < 0.1:
                requests[-1].Wait()
        MPI.Request.Waitall(requests)
    assert_holds(target, pattern(starts[-1], peer))
    assert counts.total("sent") == counts.total("received") == count
    assert counts["sent", protocol, "bytes"]
    assert_pools_are_idle_and_within_limits()


@pytest.mark.parametrize("kind", ["device", "host"])
def test_more_operations_end_at_once_than_are_kept_for_reuse(comm, kind):
    count, values = 1500, pattern((1500, 8))
    array = blank(values.shape, kind) if comm.rank else place(kind, values)
    post = comm.Irecv if comm.rank else comm.Isend
    MPI.Request.Waitall([post(array[row], 1 - comm.rank) for row in range(count)])
    assert_holds(array, values)


def test_request_and_array_dropped_in_flight(comm, protocol):
    with one_way(comm, protocol) as counts:
        if comm.rank == 0:
            comm.Isend(device(pattern(LARGE)), 1)
            gc.collect()
            # These would get the array's memory, if it had been freed.
            successors = [blank(LARGE) for _ in range(4)]
            comm.Barrier()
            until(lambda: counts.total("sent"))
            del successors
        else:
            comm.Barrier()
            comm.Recv(target := blank(LARGE), 0)
            assert_holds(target, pattern(LARGE))


def in_threads(function, count):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_threads_communicate_at_once(comm, protocol):
    peer, gpu, threads, turns = 1 - comm.rank, cupy.cuda.Device().id, 4, 6

    def converse(tag):
        with cupy.cuda.Device(gpu):
            for turn in range(turns):
                seed = 2 * (tag * turns + turn)
                source, target = device(pattern(LARGE, seed + comm.rank)), blank(LARGE)
                if turn % 2:
                    comm.Sendrecv(source, peer, tag, target, peer, tag)
                else:
                    request, status = comm.Isend(source, peer, tag), MPI.Status()
                    comm.Probe(peer, tag, status)
                    comm.Recv(target[: status.count], peer, tag)
                    request.Wait()
                assert_holds(target, pattern(LARGE, seed + peer))

    with carried(protocol, sent=threads * turns, received=threads * turns):
        in_threads(converse, threads)


def test_threads_share_one_tag_by_matched_probes(comm, protocol):
    sizes, gpu = [size + extra for size in (8, SMALL, LARGE) for extra in range(4)], cupy.cuda.Device().id

    def take_three(_):
        with cupy.cuda.Device(gpu):
            for _ in range(3):
                message = comm.Mprobe(status=(status := MPI.Status()))
                message.Recv(target := blank(status.count))
                assert_holds(target, pattern(status.count, status.count))
                seen.append(status.count)

    seen = []
    requests = [comm.Isend(device(pattern(size, size)), 1 - comm.rank) for size in sizes]
    in_threads(take_three, 4)
    MPI.Request.Waitall(requests)
    assert sorted(seen) == sizes


def test_thread_without_a_context(comm, protocol):
    source, target = device(pattern(2 * LARGE)), blank(LARGE)

    def work(_):
        assert not int(driver.cuCtxGetCurrent()[1])
        return transfer(comm, source[::2], target)

    with one_way(comm, protocol):
        if in_threads(work, 1)[0]:
            assert_holds(target, pattern(2 * LARGE)[::2])


def test_a_rank_uses_two_gpus(comm, protocol):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    current, counts = cupy.cuda.Device().id, Counts()
    for seed, (sender, receiver) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)] * 2):
        with cupy.cuda.Device(sender):
            source = device(pattern(2 * LARGE, seed))[:: 1 + seed // 4][:LARGE]
        with cupy.cuda.Device(receiver):
            target = blank(LARGE)
        for peer in (1 - comm.rank, comm.rank):
            comm.Sendrecv(source, peer, 0, target, peer, 0)
            assert cupy.cuda.Device().id == current
            with cupy.cuda.Device(receiver):
                assert_holds(target.get(), pattern(2 * LARGE, seed)[:: 1 + seed // 4][:LARGE])
                target.set(np.zeros(LARGE, np.uint8))
    assert counts["sent", protocol, "bytes"]


@pytest.mark.parametrize("first", ["proc_null", "host", "other_stream"])
def test_startall_sees_work_queued_since_an_earlier_call(comm, first):
    warm_up(comm)
    stream, peer = side_stream(), 1 - comm.rank
    fresh, source, target, earlier = device(pattern(64)), blank(64), blank(64), blank(64)
    buffer, dest = blank(8, "host" if first == "host" else "device"), MPI.PROC_NULL if first == "proc_null" else peer
    other = comm.Send_init(buffer, dest, 2, stream=side_stream("other"))
    send = comm.Send_init(source, peer, 1, stream=stream)
    arrival = comm.Irecv(target, peer, 1, stream=side_stream("other"))
    before, after = Gate(stream), Gate(stream)
    with stream, before:
        waiting = comm.Irecv(earlier, peer, 3)
        with after:
            source[...] = fresh
            MPI.Prequest.Startall([other, send])
            before.open()
            assert_stays_false(send.Test)
            comm.Barrier()
    if dest == peer:
        comm.Recv(blank(8, "host"), peer, 2)
    waiting.Cancel()
    MPI.Request.Waitall([other, send, arrival, waiting])
    assert_holds(target, pattern(64))
    other.Free()
    send.Free()


def test_persistent_request_keeps_its_stream_alive(comm):
    source, target = device(pattern(64)), blank(64)
    make = comm.Recv_init if comm.rank else comm.Send_init
    request = make(target if comm.rank else source, 1 - comm.rank, stream=cupy.cuda.Stream(non_blocking=True))
    gc.collect()
    request.Start()
    request.Wait()
    request.Free()
    assert_holds(target if comm.rank else source, pattern(64))


@pytest.mark.parametrize("named_by", ["keyword", "interface"])
def test_send_of_a_pinned_host_buffer_waits_for_its_stream(comm, named_by):
    stream, source, target, values = side_stream(), blank(64, "pinned"), blank(64, "host"), device(pattern(64))
    interface = source.__array_interface__ | {"stream": stream.ptr}
    mapped = type("Mapped", (), {"__cuda_array_interface__": interface})()
    buffer, keywords = (source, {"stream": stream}) if named_by == "keyword" else (mapped, {})
    with Gate(stream) as gate:
        values.get(stream, out=source, blocking=False)
        threading.Timer(0.05, gate.open).start()
        request = comm.Isend(buffer, 1 - comm.rank, **keywords)
        comm.Recv(target, 1 - comm.rank)
        request.Wait()
    assert_holds(target, pattern(64))


def test_reversed_host_bytes(comm, protocol):
    """Open MPI mistakes a datatype's stride of -1 byte for none given."""
    values, middle = pattern(3 * LARGE), np.s_[LARGE : 2 * LARGE]
    for source in (device(values[middle][::-1]), values[middle][::-1]):
        target = np.zeros_like(values)
        if transfer(comm, source, target[middle][::-1]):
            assert_holds(target, np.pad(values[middle], LARGE))


WAITS = {
    "Recv": lambda comm, target: comm.Recv(target, 0, 1),
    "Probe": lambda comm, target: comm.Probe(0, 1),
    "Mprobe": lambda comm, target: comm.Mprobe(0, 1),
    "Sendrecv": lambda comm, target: comm.Sendrecv(None, MPI.PROC_NULL, 0, target, 0, 1),
}


def interrupt(wait):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        wait()
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("call", WAITS)
def test_ctrl_c_interrupts_a_call_which_then_takes_no_message(comm, call):
    warm_up(comm)
    abandoned, target = blank(LARGE), blank(LARGE)
    if comm.rank == 1:
        interrupt(lambda: WAITS[call](comm, abandoned))
    comm.Barrier()
    if comm.rank == 0:
        comm.Send(device(pattern(LARGE)), 1, 1)
    else:
        comm.Recv(target, 0, 1)
        assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("call", ["Wait", "Waitall", "Waitany", "Waitsome"])
def test_ctrl_c_interrupts_a_wait_which_can_be_resumed(comm, call):
    warm_up(comm)
    source, target, peer = device(pattern(LARGE)), blank(LARGE), 1 - comm.rank
    request = comm.Irecv(target, peer, 1)
    interrupt(lambda: getattr(MPI.Request, call)(request if call == "Wait" else [request]))
    comm.Barrier()
    comm.Send(source, peer, 1)
    request.Wait()
    assert_holds(target, pattern(LARGE))
