"""Which stream and context an array belongs to, wherever its memory lies."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cuda.bindings import driver

import gpumpi
from gpumpi import MPI
from tests.mpi.support import (
    EMULATED,
    LARGE,
    Gate,
    InterfaceOnly,
    MappedArray,
    assert_holds,
    assert_stays_false,
    blank,
    device,
    in_system_memory,
    pattern,
    side_stream,
    warm_up,
)

DRESSES = {
    "cupy": in_system_memory,
    "interface": lambda array: InterfaceOnly(in_system_memory(array)),
    "mapped": lambda array: array.view(MappedArray),
    "segments": lambda array: gpumpi.Segments([np.zeros(0, np.uint8), array[:8], in_system_memory(array[8:])]),
}


def send_persistently(spec, target):
    request = MPI.COMM_SELF.Send_init(spec, 0)
    yield
    request.Start()
    MPI.COMM_SELF.Recv(target)
    request.Wait()
    request.Free()


def send(spec, target):
    yield
    MPI.COMM_SELF.Sendrecv(spec, 0, 0, target)


def gather(spec, target):
    yield
    MPI.COMM_SELF.Gather(spec, target)


@pytest.mark.parametrize("call", [send, send_persistently, gather])
@pytest.mark.parametrize("dress", DRESSES)
def test_array_in_system_memory_is_ordered_after_its_stream(comm, dress, call):
    def finish_the_work():
        array[:] = pattern(64)
        gate.open()

    warm_up(comm)
    array, target = blank(64, "host"), blank(64, "host")
    with side_stream():
        steps = call(DRESSES[dress](array), target)
        next(steps)
        with Gate() as gate:
            threading.Timer(0.03, finish_the_work).start()
            next(steps, None)
    assert_holds(target, pattern(64))


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: gpumpi.Segments([tensor])])
def test_pinned_pytorch_tensor_is_ordered_after_its_copy(wrap):
    torch = pytest.importorskip("torch")
    pinned, target = torch.zeros(1000, pin_memory=True), np.zeros(1000, np.float32)
    spec = wrap(pinned)
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 6):
            on_gpu = torch.full((1000,), float(value), device="cuda")
            torch.cuda._sleep(10_000_000)
            pinned.copy_(on_gpu, non_blocking=True)
            MPI.COMM_SELF.Sendrecv(spec, 0, 0, target)
            assert (target == value).all()


def test_stream_0_in_the_interface_is_the_default_stream(comm):
    warm_up(comm)
    array, produced, target = blank(64), device(pattern(64)), blank(64, "host")
    with Gate(cupy.cuda.Stream.null) as gate:
        array[...] = produced
        threading.Timer(0.03, gate.open).start()
        MPI.COMM_SELF.Sendrecv(InterfaceOnly(array, stream=0), 0, 0, target)
    assert_holds(target, pattern(64))


def test_array_of_another_context_is_refused():
    template, ordinal = blank(8), cupy.cuda.Device().id
    if EMULATED:
        import emulated_driver

        driver.cuCtxPushCurrent(emulated_driver.fetch("emulatorCreateContext", ordinal))
    else:
        context = driver.cuCtxCreate(*[None][: driver.CUDA_VERSION >= 13000], 0, ordinal)[1]
    address = int(driver.cuMemAlloc(8)[1])
    driver.cuCtxPopCurrent()
    with pytest.raises(BufferError, match=r"not its GPU's primary.*autoprimaryctx"):
        MPI.COMM_SELF.Isend(InterfaceOnly(template, data=(address, False)), 0)
    if not EMULATED:
        driver.cuCtxDestroy(context)


def bare(array):
    return [MPI.buffer.fromaddress(array.data.ptr, array.nbytes), MPI.BYTE]


def exchange_bare(comm, source, target):
    comm.Sendrecv(bare(source), 1 - comm.rank, 0, bare(target))


def exchange_at_bottom(comm, source, target):
    types = [MPI.BYTE.Create_hindexed([each.nbytes], [each.data.ptr]).Commit() for each in (source, target)]
    request = comm.Isend([MPI.BOTTOM, 1, types[0]], 1 - comm.rank)
    MPI.Request.Waitall([request, comm.Irecv([MPI.BOTTOM, 1, types[1]])])
    for each in types:
        each.Free()


def exchange_by_neighbours(comm, source, target):
    blocks = [0, source.nbytes][:: 1 - 2 * comm.rank]
    comm.Alltoallv([bare(source)[0], blocks, [0, 0], MPI.BYTE], [bare(target)[0], blocks, [0, 0], MPI.BYTE])


@pytest.mark.parametrize("size", [64, LARGE])
@pytest.mark.parametrize("call", [exchange_bare, exchange_at_bottom, exchange_by_neighbours])
def test_synchronized_addresses_pass_a_busy_default_stream(comm, protocol, call, size):
    source, target = device(pattern(size, comm.rank)), blank(size)
    call(comm, source, blank(size))
    with Gate(cupy.cuda.Stream.null), gpumpi.synchronized():
        call(comm, source, target)
    assert_holds(target, pattern(size, 1 - comm.rank))


@pytest.mark.parametrize("made_within", [True, False])
def test_persistent_request_keeps_the_choice_under_which_it_was_made(comm, made_within):
    def make():
        return [comm.Send_init(bare(source), 1 - comm.rank), comm.Recv_init(bare(target))]

    source, target = device(pattern(LARGE, comm.rank)), blank(LARGE)
    exchange_bare(comm, source, blank(LARGE))
    requests = gpumpi.synchronized()(make)() if made_within else make()
    with Gate(cupy.cuda.Stream.null):
        if made_within:
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
        else:
            gpumpi.synchronized()(MPI.Prequest.Startall)(requests)
            assert_stays_false(lambda: any(each.Get_status() for each in requests))
    MPI.Request.Waitall(requests)
    assert_holds(target, pattern(LARGE, 1 - comm.rank))
    for each in requests:
        each.Free()


def test_synchronized_is_not_inherited_with_the_context(comm):
    """As asyncio's tasks and `to_thread` copy it."""
    warm_up(comm)
    source, targets = device(pattern(64)), [blank(64, "host"), blank(64, "host")]
    with Gate(cupy.cuda.Stream.null), ThreadPoolExecutor(1) as pool:
        with gpumpi.synchronized():
            context = contextvars.copy_context()
            requests = [pool.submit(context.run, MPI.COMM_SELF.Isend, bare(source), 0).result()]
        requests.append(context.run(comm.Isend, bare(source), comm.rank))
        requests += [MPI.COMM_SELF.Irecv(targets[0]), comm.Irecv(targets[1], comm.rank)]
        assert_stays_false(lambda: any(each.Get_status() for each in requests))
    MPI.Request.Waitall(requests)
    assert_holds(np.array(targets), np.array([pattern(64)] * 2))


def test_synchronized_leaves_arrays_and_other_threads_waiting(comm):
    warm_up(comm)
    source, targets = device(pattern(64)), [blank(64, "host"), blank(64, "host")]
    with Gate(cupy.cuda.Stream.null), gpumpi.synchronized(), ThreadPoolExecutor(1) as pool:
        requests = [MPI.COMM_SELF.Isend(source, 0), pool.submit(comm.Isend, bare(source), comm.rank).result()]
        requests += [MPI.COMM_SELF.Irecv(targets[0]), comm.Irecv(targets[1], comm.rank)]
        assert_stays_false(lambda: any(each.Get_status() for each in requests))
    MPI.Request.Waitall(requests)
    assert_holds(np.array(targets), np.array([pattern(64)] * 2))
