"""The kernel that waits for a blocking receive's data."""

import signal
import threading
import time

import cupy
import numpy as np
import pytest

from gpumpi import MPI
from gpumpi._base.settings import settings
from gpumpi._copying.copier import copiers
from tests.mpi.support import (
    LARGE,
    Counts,
    Gate,
    InterfaceOnly,
    assert_holds,
    blank,
    device,
    fetch,
    padded,
    pattern,
    side_stream,
    usable,
    warm_up,
)

ROUNDS = 60


@pytest.fixture
def standby(comm):
    warm_up(comm)
    kernel = copiers.all[0].standby
    if not (settings.standby and settings.register and usable("p2p")) or kernel.gpu.contested:
        pytest.skip("needs ranks that run side by side, and the default settings")
    return kernel


def ping_pong(comm, size, offset=0):
    """Every round has new bytes, in memory that the one before used too."""
    target = blank(size + offset + 3)
    sources = [device(pattern(size, seed)) for seed in range(4)]
    for turn in range(ROUNDS if size <= LARGE else 8):
        for sender in (0, 1):
            if comm.rank == sender:
                comm.Send(sources[turn % 4], 1 - sender)
            else:
                comm.Recv(target[offset:], sender)
        assert_holds(target, padded(pattern(size, turn % 4), target.size, offset))


@pytest.mark.parametrize("size, offset", [(1, 0), (1001, 5), (40_000, 0), (LARGE, 3), ((1 << 20) + 7, 16)])
def test_it_copies_messages_of_every_width(comm, standby, size, offset):
    counts = Counts()
    ping_pong(comm, size, offset)
    assert comm.allreduce(counts["copies", "standby_copies"])


VIEWS = {
    "row": np.s_[3, 1:-1],
    "column": np.s_[1:-1, 2],
    "short column": np.s_[:50, 2],
    "block": np.s_[::-2, 1:8:2],
}


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("view", VIEWS)
def test_it_serves_sendrecv_and_views_with_gaps(comm, standby, view, dtype):
    shape, peer, cut, counts = (700, 700), 1 - comm.rank, VIEWS[view], Counts()
    target, expected = blank(shape, dtype=dtype), blank(shape, "host", dtype)
    sources = [device(pattern(shape, seed + comm.rank, dtype)) for seed in (0, 2)]
    for turn in range(ROUNDS):
        comm.Sendrecv(sources[turn % 2][cut], peer, 0, target[cut], peer, 0)
        assert standby.graph is None
    expected[cut] = pattern(shape, 2 + peer, dtype)[cut]
    assert_holds(target, expected)
    assert comm.allreduce(counts["copies", "standby_copies"])


@pytest.mark.parametrize("size", [3, 5001])
def test_a_short_message_fills_the_start_of_a_view(comm, standby, size):
    target, expected, counts = blank((1000, 3), dtype=np.int64), blank((1000, 24), "host"), Counts()
    source = device(pattern(size + 1))
    for _ in range(ROUNDS):
        comm.Sendrecv(source[1:], 1 - comm.rank, 0, [target[:, 1], MPI.BYTE], 1 - comm.rank, 0)
    expected[:, 8:16] = padded(pattern(size + 1)[1:], 8000).reshape(1000, 8)
    assert_holds(target, expected)
    assert comm.allreduce(counts["copies", "standby_copies"])


def test_it_serves_the_receive_of_a_probed_message(comm, standby):
    source, status, counts = device(pattern(LARGE)), MPI.Status(), Counts()
    for _ in range(ROUNDS):
        if comm.rank == 0:
            comm.Send(source, 1)
        else:
            comm.Probe(0, 0, status)
            comm.Recv(target := blank(status.count), 0)
            assert_holds(target, pattern(LARGE))
    assert comm.allreduce(counts["copies", "standby_copies"])


@pytest.mark.parametrize("busy", ["send", "receive"])
def test_sendrecv_waits_for_a_stream_that_was_idle_before(comm, standby, busy):
    """The two arrays are on different streams, and only one of those is held back."""
    source, target, values = blank(LARGE), blank(LARGE), device(pattern(LARGE))
    late, peer = side_stream(), 1 - comm.rank
    specs = [
        InterfaceOnly(each, stream=late.ptr) if name == busy else each
        for name, each in [("send", source), ("receive", target)]
    ]
    for _ in range(3):
        comm.Sendrecv(specs[0], peer, 0, specs[1], peer, 0)
    previous = signal.getsignal(signal.SIGALRM)
    if busy == "receive":
        source.set(pattern(LARGE))
        values = blank(LARGE)
    with Gate(late) as gate:
        with late:
            (source if busy == "send" else target)[...] = values
        signal.signal(signal.SIGALRM, lambda *_: gate.open())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        comm.Sendrecv(specs[0], peer, 0, specs[1], peer, 0)
        assert gate.words[0]
    signal.signal(signal.SIGALRM, previous)
    assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("size", [64, LARGE])
def test_a_message_that_comes_after_it_gave_up_arrives(comm, standby, size):
    target = blank(size)
    if comm.rank == 0:
        time.sleep(0.05)
        comm.Send(device(pattern(size)), 1)
    else:
        comm.Recv(target, 0)
        assert_holds(target, pattern(size))


def test_it_has_no_order_to_wait_for_once_the_call_has_returned(comm, standby):
    target = blank(64)
    for _ in range(ROUNDS):
        comm.Barrier()
        if comm.rank == 0:
            comm.Send([None, MPI.BYTE], 1)
        else:
            comm.Recv(target, 0)
            assert standby.graph is None
    cupy.cuda.Device().synchronize()
    assert_holds(target, fetch(blank(64)))


def test_it_stays_away_while_another_thread_runs(comm, standby):
    done = threading.Event()
    other = threading.Thread(target=done.wait)
    other.start()
    counts = Counts()
    try:
        ping_pong(comm, LARGE)
    finally:
        done.set()
        other.join()
    assert counts["copies", "standby_copies"] == 0


def test_it_does_not_wait_for_other_streams(comm, standby):
    counts = Counts()
    with Gate(side_stream()) as gate:
        source, target = cupy.empty(LARGE, "u1"), cupy.empty(LARGE, "u1")
        for _ in range(ROUNDS):
            comm.Recv(target, 0) if comm.rank else comm.Send(source, 1)
        assert not gate.words[0]
    assert comm.allreduce(counts["copies", "standby_copies"])
