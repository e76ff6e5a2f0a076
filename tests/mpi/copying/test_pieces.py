"""Many small buffers, `Segments`, `host_copy` and pinned arrays."""

import itertools

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._base.settings import settings
from gpumpi._core.progress import progress
from gpumpi._runtime import forcing
from tests.mpi.support import (
    HOST_KINDS,
    LARGE,
    Counts,
    assert_holds,
    blank,
    device,
    fetch,
    one_way,
    padded,
    pattern,
    place,
    transfer,
    usable,
)


def device_calls(counts):
    return sum(counts["copies", kind] for kind in ["kernel_launches", "engine_copies", "pitched_copies"])


def split(array, seed, pieces):
    """The array as irregular consecutive pieces."""
    cuts = np.sort(np.random.default_rng(seed).integers(0, array.size, pieces - 1)).tolist()
    return [array[low:high] for low, high in itertools.pairwise([0, *cuts, array.size])]


@pytest.mark.parametrize("kind", ["device", "managed"])
@pytest.mark.parametrize("persistent", [False, True])
def test_operations_posted_together_share_launches(comm, kind, persistent):
    values = pattern((64, 16, 8), dtype=np.int64)
    array = blank(values.shape, kind, np.int64) if comm.rank else place(kind, values)
    views, calls = [array[tag, :, 0] for tag in range(64)], []
    post = getattr(comm, [["Isend", "Irecv"], ["Send_init", "Recv_init"]][persistent][comm.rank])
    for _ in range(6):
        if comm.rank == 1:
            comm.Barrier()
        with one_way(comm, "eager", 128, messages=64) as counts:
            # Only those whose events have fired can share a batch, and the emulated stream fires them one by one.
            # So no round runs but the posts' own until all have: neither Waitall's, nor the progress thread's.
            with progress:
                requests = [post(view, 1 - comm.rank, tag) for tag, view in enumerate(views)]
                cupy.cuda.get_current_stream().synchronize()
            if persistent:
                MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
        if comm.rank == 0:
            comm.Barrier()
        calls.append(device_calls(counts))
        for request in requests:
            request.free()
    # Messages that MPI hands over with pauses between them make several batches: hence the best round.
    assert 1 <= min(calls) <= 8
    assert np.array_equal(fetch(array)[:, :, 0], values[:, :, 0])


@pytest.mark.parametrize("pieces, size", [(3, 100), (40, LARGE), (1500, LARGE)])
def test_segments_with_another_split_or_one_array(comm, protocol, pieces, size):
    values = pattern(size)
    source = gpumpi.Segments(split(device(values), 1, pieces)[::-1])
    expected = np.concatenate(split(values, 1, pieces)[::-1])
    whole, scattered, from_whole = blank(size), blank(size), blank(size)
    with one_way(comm, protocol, size, messages=3):
        transfer(comm, source, whole)
        transfer(comm, source, gpumpi.Segments(split(scattered, 2, pieces + 5)))
        transfer(comm, device(expected), gpumpi.Segments(split(from_whole, 3, pieces)))
    for target in [whole, scattered, from_whole] * comm.rank:
        assert_holds(target, expected)


def test_segments_of_unrelated_arrays_and_views(comm, protocol):
    values = [pattern(700, 1, np.float64), pattern((30, 30), 2, np.int16), pattern(0), pattern(5, 3)]

    def pieces(arrays):
        return gpumpi.Segments([arrays[0][::-1], arrays[1][:, 3:9], *arrays[2:]])

    targets = [blank(each.shape, dtype=each.dtype) for each in values]
    with one_way(comm, protocol, 5600 + 360 + 5):
        transfer(comm, pieces([device(each) for each in values]), pieces(targets))
    if comm.rank == 1:
        values[1][:, :3] = values[1][:, 9:] = np.uint16(0xEEEE).view(np.int16)
        for target, expected in zip(targets, values, strict=True):
            assert_holds(target, expected)


@pytest.mark.parametrize("shorts", [1, 7, 300])
@pytest.mark.parametrize("step", [1, 2])
def test_short_and_long_pieces_share_a_launch(comm, p2p, shorts, step):
    lengths = [8193, *[1 + 37 * index % 8192 for index in range(shorts)], 200_000, 8192, 40_000]
    edges = [step * edge for edge in itertools.accumulate(lengths, initial=0)]
    values, expected = pattern(edges[-1]), blank(edges[-1], "host")
    array = blank(values.size) if comm.rank else device(values)
    pieces = gpumpi.Segments([array[low:high:step] for low, high in itertools.pairwise(edges)][::-1])
    with one_way(comm, "p2p", sum(lengths)) as counts:
        transfer(comm, pieces, pieces)
    assert (counts["copies", "kernel_launches"], device_calls(counts)) == (1, 1)
    expected[::step] = values[::step]
    assert_holds(array, expected if comm.rank else values)


def test_segments_move_in_one_launch(comm):
    # Between ranks that take turns on a GPU, up to 256 pieces go by the copy engines to spare a context switch.
    values = pattern((500, 32))
    array, counts = blank(values.shape) if comm.rank else device(values), Counts()
    transfer(comm, *[gpumpi.Segments([array[row, : 1 + row % 13] for row in range(500)])] * 2)
    assert (counts["copies", "kernel_launches"], device_calls(counts)) == (1, 1)
    assert np.array_equal(fetch(array)[:, 0], values[:, 0])


@pytest.mark.parametrize("kind", HOST_KINDS)
@pytest.mark.parametrize("step", [1, 2])
def test_host_copy(comm, protocol, kind, step):
    for size in (64, LARGE):
        values, copy = pattern(size * step), blank(size, kind)
        array = blank(size * step) if comm.rank else device(values)
        with one_way(comm, protocol, size) as counts:
            (comm.Recv if comm.rank else comm.Send)(array[::step], 1 - comm.rank, host_copy=copy)
        assert_holds(copy, values[::step])
        assert_holds(fetch(array)[::step], values[::step])
        if protocol in ("eager", "staged", "shared"):
            trips = counts["copies", "bytes_to_host"], counts["copies", "bytes_from_host"]
            assert trips == ((0, size) if comm.rank else (size, 0))


@pytest.mark.parametrize("step", [1, 2])
def test_large_chunks_reach_a_foreign_pinned_host_copy_from_the_gpu(comm, step):
    if not usable("shared"):
        pytest.skip("shared is not allowed")
    size = 3 * (128 << 10) + 512
    values, copy = pattern(size * step), blank(size, "pinned")
    array = blank(size * step) if comm.rank else device(values)
    with forcing("shared", chunk_size=160 << 10), one_way(comm, "shared", size) as counts:
        (comm.Recv if comm.rank else comm.Send)(array[::step], 1 - comm.rank, host_copy=copy)
    assert_holds(copy, values[::step])
    assert_holds(fetch(array)[::step], values[::step])
    assert counts["copies", "bytes_to_host"] == (size if comm.rank else 2 * size)
    if step == 1:
        copies = counts["copies", "engine_copies"] + counts["copies", "standby_copies"]
        assert copies == 2 * 3, "each of the three chunks should be copied on its own"


def test_host_copy_of_a_host_senders_short_message(comm):
    if comm.rank == 0:
        comm.Send(pattern(LARGE - 9), 1)
        return
    target, copy = blank(LARGE), blank(LARGE, "host")
    comm.Irecv(target, 0, host_copy=copy).Wait()
    assert_holds(target, padded(pattern(LARGE - 9), LARGE))
    assert_holds(copy, padded(pattern(LARGE - 9), LARGE))


def test_empty_pinned_is_pooled_pinned_memory(comm):
    from cuda.bindings import driver

    counts = Counts()
    array = gpumpi.empty_pinned((300, 50), np.float32)
    assert (type(array), array.shape, array.dtype, array.flags.writeable) == (np.ndarray, (300, 50), np.float32, True)
    assert counts["pools", "user", "in_use"] >= array.nbytes
    if settings.register:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        assert driver.cuPointerGetAttribute(attribute, array.ctypes.data) == (0, driver.CUmemorytype.CU_MEMORYTYPE_HOST)
    transfer(comm, device(pattern(array.nbytes)), array)
    if comm.rank == 1:
        assert_holds(array, pattern(array.nbytes))
    row = array[3]
    del array
    assert counts["pools", "user", "in_use"] > 0
    del row
    assert counts["pools", "user", "in_use"] == 0
    counts = Counts()
    for _ in range(50):
        gpumpi.empty_pinned((300, 50), np.float32)
    assert counts["pools", "user", "reserved"] == 0


@pytest.mark.emulated
@pytest.mark.parametrize("chunk, flags", [(128 << 10, 8), (512 << 10, 0)])
def test_long_chunks_through_the_host_end_in_an_event_and_not_in_a_flag(comm, chunk, flags):
    import emulated_driver

    if not usable("shared") or not settings.register:
        pytest.skip("needs registered segments")
    values = pattern(1 << 20)
    source, target, before = device(values), blank(values.size), emulated_driver.calls("cuStreamWriteValue32")
    with forcing("shared", chunk), one_way(comm, "shared", values.size):
        transfer(comm, source, target)
    if comm.rank:
        assert_holds(target, values)
    elif MPI.COMM_WORLD.size == 2:
        assert emulated_driver.calls("cuStreamWriteValue32") - before == flags


@pytest.mark.emulated
def test_failure_behind_a_long_chunk_reaches_both_ends(comm):
    import emulated_driver

    source, target = device(pattern(2 << 20)), blank(2 << 20)
    cupy.cuda.Device().synchronize()
    with forcing("staged", 512 << 10), pytest.raises(gpumpi.DeviceError):
        if comm.rank:
            comm.Recv(target, 0)
        else:
            with emulated_driver.failing("cuEventQuery"):
                comm.Send(source, 1)
