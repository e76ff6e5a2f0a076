"""Views with gaps travel in their C order, and the gaps stay as they were."""

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._runtime import forcing
from tests.mpi.support import (
    CHUNK,
    DEVICE_KINDS,
    SMALL,
    Counts,
    assert_holds,
    blank,
    device,
    one_way,
    padded,
    pattern,
    place,
    transfer,
)

SHAPE = (12, 30, 40)
VIEWS = {
    "column": lambda a: a[:, 3, 5],
    "face": lambda a: a[1:-1, 1:-1, -2],
    "rows": lambda a: a[:, 4:20],
    "interior": lambda a: a[1:-1, 1:-1, 1:-1],
    "reversed": lambda a: a[::-1, ::-2, ::-1],
    "permuted": lambda a: a.transpose(1, 0, 2)[:, :, 1:],
    "six axes": lambda a: a.reshape(3, 4, 5, 6, 5, 8)[::2, 1:, ::2, 1:, 1:, ::3],
}


def in_message_order(view):
    """As in mpi4py, an array that is Fortran-contiguous travels in memory order."""
    return view.T if view.flags.f_contiguous and not view.flags.c_contiguous else view


def named_if_ambiguous(view):
    steps = [abs(stride) for length, stride in zip(view.shape, view.strides, strict=True) if length > 1]
    is_ambiguous = len(steps) > 1 and steps == sorted(set(steps)) and not view.flags.f_contiguous
    return gpumpi.Ordered(view, "C") if is_ambiguous else view


def check_both_ways(comm, select, shape, dtype, kind, protocol):
    """Sends a view to a flat array, and a flat array to the view."""
    values = pattern(shape, dtype=dtype)
    packed = np.ascontiguousarray(in_message_order(select(values)))
    flat, target = blank(packed.size, dtype=dtype), blank(shape, kind, dtype)
    counts = Counts()
    transfer(comm, named_if_ambiguous(select(place(kind, values))), flat)
    transfer(comm, device(packed), named_if_ambiguous(select(target)))
    if kind in DEVICE_KINDS:
        assert counts.messages("received" if comm.rank else "sent") == {
            protocol if packed.nbytes > SMALL else "eager": 2
        }
    if comm.rank == 1:
        expected = blank(shape, "host", dtype)
        in_message_order(select(expected))[...] = packed.reshape(in_message_order(select(expected)).shape)
        assert_holds(flat, packed)
        assert_holds(target, expected)


@pytest.mark.parametrize("kind", ["device", "managed", "host", "pinned"])
def test_views(comm, protocol, kind):
    for select in VIEWS.values():
        check_both_ways(comm, select, SHAPE, np.int64, kind, protocol)


def random_view(rng):
    axes = int(rng.integers(1, 6))
    shape = tuple(rng.integers(1, [9000, 150, 36, 16, 10][axes - 1], axes).tolist())
    index = []
    for length in shape:
        low = int(rng.integers(length // 3 + 1))
        high = length - int(rng.integers(length // 3 + 1))
        step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
        index.append(slice(low, high, step) if step > 0 else slice(high - 1, low - 1 if low else None, step))
    order = [int(axis) for axis in rng.permutation(len(shape))] if rng.random() < 0.3 else range(len(shape))
    return shape, lambda array: array[tuple(index)].transpose(*order)


def test_random_views(comm, protocol):
    for seed in range(30):
        rng = np.random.default_rng([seed, *protocol.encode()])
        shape, select = random_view(rng)
        dtype, kind = rng.choice(["u1", "i2", "i4", "i8", "c16"]), rng.choice(["device", "device", "device", "host"])
        # Odd chunks cut through elements.
        with forcing(protocol, chunk_size=int(rng.choice([1000, 4096, CHUNK]))):
            try:
                check_both_ways(comm, select, shape, str(dtype), str(kind), protocol)
            except Exception as error:
                error.add_note(f"seed {seed}: {kind} {dtype} {shape}")
                raise


def test_both_ends_strided_differently(comm, protocol):
    values, target = pattern((100, 120), dtype=np.int32), blank((200, 61), dtype=np.int32)
    with one_way(comm, protocol, 24000):
        transfer(comm, device(values)[:, ::2], target[::-2, 1:])
    if comm.rank == 1:
        expected = blank((200, 61), "host", np.int32)
        expected[::-2, 1:] = values[:, ::2]
        assert_holds(target, expected)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_short_message_fills_the_start_of_a_view(comm, protocol, kind):
    for size in (30, 9001):
        target = blank((200, 100), kind)
        count = transfer(comm, device(pattern(size)), target[:, 10:90])
        if comm.rank == 1:
            expected = blank((200, 100), "host")
            expected[:, 10:90] = padded(pattern(size), 16000).reshape(200, 80)
            assert count == size
            assert_holds(target, expected)


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize("strides", [(0, 1), (3, 1)], ids=["broadcast", "sliding"])
def test_overlapping_view_is_sent_but_not_received_into(comm, kind, strides):
    values, target = pattern(64), blank(40)
    expected = np.ndarray((5, 8), np.uint8, values, strides=strides)
    view = cupy.ndarray((5, 8), np.uint8, device(values).data, strides) if kind == "device" else expected
    with pytest.raises((ValueError, BufferError), match="overlap"):
        comm.Irecv(view, 1 - comm.rank)
    comm.Sendrecv(view, 1 - comm.rank, 0, target)
    assert_holds(target, expected)


@pytest.mark.parametrize("kind", ["device", "host"])
def test_persistent_halo_and_replace(comm, kind):
    peer, values = 1 - comm.rank, [pattern((50, 50), rank, np.int64) for rank in range(2)]
    field = place(kind, values[comm.rank])
    requests = [comm.Recv_init(field[:, 0], peer), comm.Send_init(field[:, -2], peer)]
    for _ in range(2):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        comm.Sendrecv_replace(field[:, -2], peer, 1, peer, 1)
    for request in requests:
        request.Free()
    expected = values[comm.rank]
    expected[:, 0] = expected[:, -2]
    assert_holds(field, expected)
