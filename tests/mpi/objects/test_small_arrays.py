"""Device arrays that are small enough to travel in their object's pickle."""

import contextlib
import pickle
import threading

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._objects.packing import LARGEST_IN_PICKLE
from tests.mpi.support import (
    DEVICE_KINDS,
    Counts,
    Gate,
    assert_holds,
    device,
    pattern,
    place,
    side_stream,
    warm_up,
)

SELF = MPI.COMM_SELF
# A lone array takes a shorter way than one inside an object.
FORMS = pytest.mark.parametrize("boxed", [False, True])


def through_pickle(array, boxed):
    counts = Counts()
    received = SELF.sendrecv([array] if boxed else array, 0)
    assert (counts["objects", "in_pickle"], counts.total("sent")) == (1, 0)
    return received[0] if boxed else received


@contextlib.contextmanager
def held_back(stream=None):
    """The stream stands still for a moment, and the block must wait for it."""
    with Gate(stream) as gate:
        opener = threading.Timer(0.05, gate.open)
        opener.start()
        yield
        assert gate.words[0]
    opener.join()


@pytest.mark.parametrize("parts", [0, 1, 3])
@pytest.mark.parametrize("size, is_small", [(LARGEST_IN_PICKLE, True), (LARGEST_IN_PICKLE + 1, False)])
def test_the_size_decides_the_way(comm, size, is_small, parts):
    """It is that of all arrays together, whatever else the object holds."""
    values, counts = np.array_split(pattern(size), parts or 1), Counts()
    obj = [*map(device, values), bytes(2000)] if parts else device(values[0])
    received = comm.sendrecv(obj, 1 - comm.rank)
    for array, expected in zip(received[:-1] if parts else [received], values, strict=True):
        assert_holds(array, expected)
    ways = [counts["objects", key] for key in ("in_pickle", "sent", "received")]
    assert ways == ([len(values), 0, 0] if is_small else [0, len(values), len(values)])
    assert counts.total("received") == (not is_small)


@FORMS
def test_it_takes_one_copy_each_way(boxed):
    array = device(pattern(8))
    through_pickle(array, boxed)
    counts = Counts()
    received = through_pickle(array, boxed)
    assert [counts["copies", key] for key in ("batches", "bytes_to_host", "bytes_from_host")] == [2, 8, 8]
    assert_holds(received, pattern(8))


@pytest.mark.parametrize("dtype", ["?", "b", "H", "l", "q", "e", "f", "d", "D"])
def test_a_number_keeps_its_type(dtype):
    received = through_pickle(device(np.ones(1, dtype)).reshape(()), False)
    assert (type(received), received.shape, received.dtype) == (cupy.ndarray, (), np.dtype(dtype))
    assert received.get() == 1


@pytest.mark.parametrize("kind", DEVICE_KINDS)
def test_kinds_of_memory(kind):
    assert_holds(through_pickle(place(kind, pattern(100)), False), pattern(100))


def test_a_sum_of_single_numbers(world):
    counts = Counts()
    total = world.allreduce(device([world.rank + 1.0]).reshape(()))
    assert isinstance(total, cupy.ndarray) and total.get() == world.size * (world.size + 1) / 2
    assert (counts["objects", "in_pickle"], counts.total("sent")) == (1 + max(world.rank.bit_count(), 1), 0)


def test_every_partial_sum_of_long_arrays_has_a_known_reader(world):
    before = gpumpi.stats()["fallbacks"]
    assert_holds(world.allreduce(device(np.ones(10_000))), np.full(10_000, float(world.size)))
    assert [reason for reason in gpumpi.stats()["fallbacks"].items() - before.items() if "objects" in reason[0]] == []


@FORMS
def test_an_array_may_change_once_isend_returns(boxed):
    array, counts = device(pattern(100)), Counts()
    request = SELF.isend([array] if boxed else array, 0)
    array.set(pattern(100, 1))
    cupy.cuda.Device().synchronize()
    received = SELF.recv()
    request.wait()
    assert_holds(received[0] if boxed else received, pattern(100))
    assert counts["objects", "in_pickle"] == 1


@FORMS
@pytest.mark.parametrize("per_thread", [False, True])
def test_it_follows_the_current_stream_and_no_other(comm, boxed, per_thread):
    warm_up(comm)
    array, values = device(pattern(100)), device(pattern(100, 1))
    with cupy.cuda.Stream.ptds if per_thread else side_stream("writer"):
        through_pickle(array, boxed)
        with held_back():
            array[...] = values
            assert_holds(through_pickle(array, boxed), pattern(100, 1))
        with Gate(side_stream()):
            assert_holds(through_pickle(array, boxed), pattern(100, 1))


def test_it_arrives_behind_the_last_use_of_its_memory(comm):
    """The library's pool hands out memory that its stream is still going to write."""
    warm_up(comm)
    array, values = device(pattern(100)), device(pattern(100, 1))
    with side_stream("writer"):
        through_pickle(array, False)
        request, dropped = SELF.isend(array, 0), cupy.empty(100, np.uint8)
        dropped[...] = values
        with held_back():
            dropped[...] = values
            del dropped
            received = SELF.recv()
    request.wait()
    assert_holds(received, pattern(100))


@FORMS
def test_any_rank_can_load_the_pickle_again(comm, boxed):
    array, data, counts = device(pattern(100)), bytearray(1000), Counts()
    comm.send([array] if boxed else array, 1) if comm.rank == 0 else comm.Recv(data, 0)
    data = comm.bcast(data, 1)
    for loaded in pickle.loads(data), pickle.loads(data):
        assert_holds(loaded[0] if boxed else loaded, pattern(100))
    assert counts["copies", "bytes_from_host"] == 200 and not counts["objects", "sent"]


@pytest.mark.gpu
@FORMS
def test_a_tensor_follows_torchs_current_stream(boxed):
    torch = pytest.importorskip("torch")
    tensor, values = torch.zeros(10, device="cuda"), torch.arange(10.0).cuda()
    torch.cuda.synchronize()
    stream = side_stream("writer")
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        through_pickle(tensor, boxed)
        with held_back(stream):
            tensor.copy_(values)
            received = through_pickle(tensor, boxed)
    assert received.is_cuda and received.tolist() == list(range(10))
