"""Calls that reach the library as those of a C program do, on host memory, beside device arrays from Python.

Rank 0 has the device arrays and rank 1 calls from C, unless a test says otherwise.
"""

import ctypes
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpumpi import MPI
from gpumpi._collectives.limits import limits
from gpumpi._collectives.ordering import sequences
from gpumpi._runtime import forcing
from tests.mpi.collectives.ways import on_nodes, ways
from tests.mpi.from_c import BYTE, IGNORE, Caller, at, handles_of, row
from tests.mpi.support import (
    CHUNK,
    LARGE,
    SMALL,
    TOKEN,
    Counts,
    Gate,
    assert_holds,
    blank,
    carried,
    device,
    one_way,
    padded,
    pattern,
    place,
    side_stream,
    until,
    usable,
    warm_up,
)

SIZE = SMALL + 8  # enough for a token to stand in
N = 300
WAITS = [verb + form for verb in ("Wait", "Test") for form in ("", "all", "any", "some")]
LOOKS = [f"Request_get_status{form}" for form in ("", "_all", "_any", "_some")]
RECEIVES = ["Recv", "Irecv", "Start", "Startall", "Sendrecv", "Mrecv", "Imrecv"]
with_and_without_status = pytest.mark.parametrize("ignoring", [False, True], ids=["status", "ignored"])
with_and_without_gil = pytest.mark.parametrize("c", [False, True], ids=["no-gil", "gil"], indirect=True)


@pytest.fixture
def c(request):
    return Caller(keeps_gil=getattr(request, "param", False))


@pytest.fixture
def pair(comm):
    """Its large device messages have tokens."""
    if not usable("staged"):
        pytest.skip("staged is not allowed")
    with forcing("staged", chunk_size=CHUNK):
        yield comm


def need(c, name):
    if not c.has(name):
        pytest.skip(f"the library lacks {name}")


def receive(c, how, comm, spec, tag=MPI.ANY_TAG, posted=lambda: None):
    """From rank 0; returns the status. `posted` is called once C has no more use for the datatype."""
    status, message = MPI.Status(), MPI.Message()
    if how in ("Mrecv", "Imrecv"):
        c.Mprobe(0, tag, comm, at(message), IGNORE)
    if how in ("Recv", "Sendrecv", "Mrecv"):
        nothing = [None, 0, BYTE, MPI.PROC_NULL, 0] * (how == "Sendrecv")
        getattr(c, how)(*nothing, *spec, *([at(message)] if message else [0, tag, comm]), status)
        posted()
        return status
    name = "Recv_init" if how.startswith("Start") else how
    request = c.request(name, *spec, *([at(message)] if message else [0, tag, comm]))
    posted()
    if name == "Recv_init":
        getattr(c, how)(*[1] * (how == "Startall"), at(request))
    try:
        c.Wait(at(request), status)
    finally:
        if request:
            c.Request_free(at(request))
    return status


def envelope(status):
    return status.source, status.tag, status.count


@pytest.mark.parametrize("prefix", ["MPI_", "PMPI_"])
def test_recv_by_each_protocol(comm, protocol, prefix):
    """No GPU reaches the receiver's memory, and the library receives an eager message by itself."""
    c, status = Caller(prefix=prefix), MPI.Status()
    taken = "shared" if protocol == "p2p" and usable("shared") else "staged" if protocol == "p2p" else protocol
    with one_way(comm, taken, messages=0 if (protocol, comm.rank) == ("eager", 1) else 2):
        for seed, given in enumerate([IGNORE, status]):
            if comm.rank == 0:
                comm.Send(device(pattern(LARGE, seed)), 1, 7)
                continue
            target = blank(LARGE + 100, "host")
            c.Recv(*row(target), MPI.ANY_SOURCE, MPI.ANY_TAG, comm, given)
            assert_holds(target, padded(pattern(LARGE, seed), target.size))
    assert comm.rank == 0 or envelope(status) == (0, 7, LARGE)


@with_and_without_gil
@pytest.mark.parametrize("how", RECEIVES)
def test_each_kind_of_receive(pair, c, how):
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE)), 1, 7)
        target = blank(LARGE + 100, "host")
        assert envelope(receive(c, how, pair, row(target))) == (0, 7, LARGE)
        assert_holds(target, padded(pattern(LARGE), target.size))


def test_receive_with_a_count_of_64_bits(pair, c):
    need(c, "Recv_c")
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE)), 1)
        target = blank(LARGE, "host")
        c.Recv_c(target, ctypes.c_longlong(2**32 + 1), BYTE, 0, 0, pair, IGNORE)
        assert_holds(target, pattern(LARGE))


def complete_many(comm, c, how, count, ignoring):
    """Every third message comes from the host, with a token's length or too short for a token to be looked for."""
    need(c, how)
    sizes = [SIZE if tag % 3 != 1 else TOKEN if tag % 2 else 8 for tag in range(count)]
    with one_way(comm, "staged", SIZE, sizes.count(SIZE)):
        if comm.rank == 0:
            arrays = [place("device" if size == SIZE else "host", pattern(size, tag)) for tag, size in enumerate(sizes)]
            MPI.Request.Waitall([comm.Isend(arrays[tag], 1, tag) for tag in reversed(range(count))])
            return
        targets = [blank(size, "host") for size in sizes]
        requests = [c.request("Irecv", *row(target), 0, tag, comm) for tag, target in enumerate(targets)]
        reports = [c.finish(how, requests, ignoring)]
        for tag, target in enumerate(targets):
            assert_holds(target, pattern(target.size, tag))
            target[:] = 0
        if how in LOOKS:
            reports.append(c.finish("Waitall", requests, ignoring))
    assert not any(requests) and not any(target.any() for target in targets)
    for statuses in [] if ignoring else reports:
        assert [envelope(status) for status in statuses] == [(0, tag, size) for tag, size in enumerate(sizes)]


@with_and_without_status
@pytest.mark.parametrize("how", WAITS + LOOKS)
def test_each_way_to_complete(pair, c, how, ignoring):
    for count in 1, 16, 17:
        complete_many(pair, c, how, count, ignoring)


@pytest.mark.parametrize("how, ignoring", [("Waitall", True), ("Waitany", False), ("Testsome", False)])
def test_hundreds_of_requests(pair, c, how, ignoring):
    complete_many(pair, c, how, 300, ignoring)


def test_python_and_c_complete_each_others_requests(pair, c):
    with one_way(pair, "staged", messages=3):
        if pair.rank == 0:
            requests = [pair.Isend(device(pattern(LARGE, tag)), 1, tag) for tag in range(3)]
            c.finish("Waitall", requests)
            return
        targets, status = [blank(LARGE, kind) for kind in ("host", "host", "device")], MPI.Status()
        c.request("Irecv", *row(targets[0]), 0, 0, pair).Wait(status)
        statuses = [status, *c.finish("Waitall", [pair.Irecv(targets[tag], 0, tag) for tag in (1, 2)])]
    for tag, target in enumerate(targets):
        assert envelope(statuses[tag]) == (0, tag, LARGE)
        assert_holds(target, pattern(LARGE, tag))


@pytest.mark.parametrize("how", ["Wait", "Testall", "Waitany", "Waitsome"])
def test_persistent_receives_get_device_and_host_messages_in_turn(pair, c, how):
    messages = [("device", LARGE), ("host", TOKEN), ("device", LARGE), ("host", 8), ("host", LARGE), ("device", LARGE)]
    with one_way(pair, "staged", messages=6):
        if pair.rank == 0:
            for seed, (kind, size) in enumerate(messages):
                MPI.Request.Waitall([pair.Isend(place(kind, pattern(size, seed + tag)), 1, tag) for tag in (0, 1)])
            return
        targets = [blank(LARGE, "host") for _ in range(2)]
        requests = [c.request("Recv_init", *row(target), 0, tag, pair) for tag, target in enumerate(targets)]
        for seed, (_, size) in enumerate(messages):
            c.Startall(2, handles_of(requests))
            for tag, status in enumerate(c.finish(how, requests)):
                assert envelope(status) == (0, tag, size)
                assert_holds(targets[tag], padded(pattern(size, seed + tag), LARGE))
                targets[tag][:] = blank(LARGE, "host")
        assert [status.count for status in c.finish("Waitall", requests)] == [0, 0]
        for request, target in zip(requests, targets, strict=True):
            c.Request_free(at(request))
            assert_holds(target, blank(LARGE, "host"))


@with_and_without_gil
@pytest.mark.parametrize("name", ["Sendrecv", "Sendrecv_replace", "Isendrecv", "Isendrecv_replace"])
def test_exchange_with_a_rank_that_first_sends_and_then_receives(pair, c, name):
    need(c, name)
    size, status = 1 << 18, MPI.Status()
    mine, counts = pattern(size, pair.rank), Counts()
    target = mine if name.endswith("replace") else blank(size, "host")
    arguments = [*row(mine), 0, 1, *row(target) * (target is not mine), 0, 2, pair]
    if pair.rank == 0:
        pair.Send(device(mine), 1, 2)
        pair.Recv(target, 1, 1)
    elif name.startswith("I"):
        c.finish("Wait", [c.request(name, *arguments)])
    else:
        getattr(c, name)(*arguments, status)
        assert envelope(status) == (0, 2, size)
    assert_holds(target, pattern(size, 1 - pair.rank))
    assert counts.messages("received" if pair.rank else "sent") == {"staged": 1}


@pytest.mark.parametrize("name", ["Probe", "Iprobe", "Mprobe", "Improbe"])
@pytest.mark.parametrize("kind, size", [("device", LARGE), ("host", TOKEN)])
def test_probe_tells_the_true_size(pair, c, name, kind, size):
    with one_way(pair, "staged", messages=kind == "device"):
        if pair.rank == 0:
            return pair.Send(place(kind, pattern(size)), 1, 7)
        status, message, flag = MPI.Status(), MPI.Message(), np.ones(1, "i4")
        results = [flag] * name.startswith("I") + [at(message)] * ("mprobe" in name.lower())
        until(lambda: getattr(c, name)(MPI.ANY_SOURCE, MPI.ANY_TAG, pair, *results, status) or flag[0])
        assert envelope(status) == (0, 7, size)
        assert pair.Iprobe() == (not message)
        target = blank(size, "host")
        c.Mrecv(*row(target), at(message), status) if message else c.Recv(*row(target), 0, 7, pair, status)
    assert envelope(status) == (0, 7, size) and not message and not pair.Iprobe()
    assert_holds(target, pattern(size))


def test_message_that_c_has_matched_is_received_into_a_device_array(pair, c):
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE)), 1)
        message, target = MPI.Message(), blank(LARGE)
        c.Mprobe(0, 0, pair, at(message), IGNORE)
        message.Recv(target)
    assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("how", RECEIVES)
def test_messages_that_a_probe_has_held_keep_their_order(pair, c, how):
    messages = [("host", 8), ("host", TOKEN), ("device", LARGE), ("host", LARGE), ("device", LARGE), ("host", 0)]
    with one_way(pair, "staged", messages=2):
        if pair.rank == 0:
            arrays = [place(kind, pattern(size, tag)) for tag, (kind, size) in enumerate(messages)]
            MPI.Request.Waitall([pair.Isend(array, 1, tag) for tag, array in enumerate(arrays)])
            return
        status = MPI.Status()
        c.Probe(0, 4, pair, status)
        assert status.count == LARGE
        for tag, (_, size) in enumerate(messages):
            target = blank(LARGE, "host")
            assert envelope(receive(c, how, pair, row(target))) == (0, tag, size)
            assert_holds(target, padded(pattern(size, tag), LARGE))
    assert not pair.Iprobe()


@pytest.mark.parametrize("name", ["Sendrecv", "Sendrecv_replace", "Isendrecv", "Isendrecv_replace"])
def test_exchange_that_meets_a_held_message_sends_too(pair, c, name):
    need(c, name)
    mine, counts = pattern(LARGE, pair.rank), Counts()
    target = mine if name.endswith("replace") else blank(LARGE, "host")
    arguments = [*row(mine), 0, 1, *row(target) * (target is not mine), 0, 2, pair]
    if pair.rank == 0:
        pair.Send(device(mine), 1, 2)
        pair.Recv(target, 1, 1)
    else:
        c.Probe(0, 2, pair, MPI.Status())
        c.finish("Wait", [c.request(name, *arguments)]) if name[0] == "I" else getattr(c, name)(*arguments, IGNORE)
    assert_holds(target, pattern(LARGE, 1 - pair.rank))
    assert counts.messages("received" if pair.rank else "sent") == {"staged": 1}


def test_cancel_comes_too_late_for_a_persistent_receive_of_a_held_message(pair, c):
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE)), 1)
        target = blank(LARGE, "host")
        c.Probe(0, 0, pair, MPI.Status())
        request = c.request("Recv_init", *row(target), 0, 0, pair)
        c.Start(at(request))
        c.Cancel(at(request))
        (status,) = c.finish("Wait", [request])
    c.Request_free(at(request))
    assert not status.Is_cancelled() and status.count == LARGE
    assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("how", ["Recv", "Irecv", "Mrecv"])
def test_threads_receive_at_the_same_time(pair, c, how):
    tags, rounds = range(3), range(8)

    def receive_all(tag):
        for seed in rounds:
            c.Probe(0, tag, pair, status := MPI.Status())
            target = blank(status.count, "host")
            assert envelope(receive(c, how, pair, row(target), tag)) == (0, tag, SIZE)
            assert_holds(target, pattern(SIZE, [tag, seed]))

    with one_way(pair, "staged", SIZE, len(tags) * len(rounds)), ThreadPoolExecutor(len(tags)) as pool:
        if pair.rank == 1:
            list(pool.map(receive_all, tags))
            return
        for seed in rounds:
            MPI.Request.Waitall([pair.Isend(device(pattern(SIZE, [tag, seed])), 1, tag) for tag in tags])


def test_intercommunicator_that_c_makes_and_frees_under_a_pending_receive(pair, c):
    bridge, target = MPI.Intercomm(), blank(LARGE, "host")
    c.Intercomm_create(MPI.COMM_SELF, 0, pair, 1 - pair.rank, 0, at(bridge))
    with one_way(pair, "staged"):
        if pair.rank == 0:
            request = bridge.Isend(device(pattern(LARGE)), 0, 7)
        else:
            request = c.request("Irecv", *row(target), 0, 7, bridge)
        pair.Barrier()
        c.Comm_free(at(bridge))
        (status,) = c.finish("Wait", [request])
    if pair.rank == 1:
        assert envelope(status) == (0, 7, LARGE)
        assert_holds(target, pattern(LARGE))


# Intel MPI itself crashes on the deep one.
DEPTHS = [0] if MPI.get_vendor()[0] == "Intel MPI" else [0, 70]


def every_other_byte(depth):
    """Of 2 * SIZE, under so many more levels that no constructor can be left out."""
    datatype = BYTE.Create_vector(SIZE, 1, 2)
    for _ in range(depth):
        inner, datatype = datatype, MPI.Datatype.Create_struct([1], [0], [datatype])
        inner.Free()
    return datatype.Commit()


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("how", RECEIVES)
def test_derived_datatype_that_is_freed_as_early_as_can_be(pair, c, how, depth):
    with one_way(pair, "staged", SIZE):
        if pair.rank == 0:
            return pair.Send(device(pattern(SIZE)), 1)
        datatype, target, others = every_other_byte(depth), blank(2 * SIZE, "host"), []

        def free():
            c.Type_free(at(datatype))
            others.append(BYTE.Create_contiguous(3).Commit())  # which may get the same handle

        assert receive(c, how, pair, (target, 1, datatype), posted=free).count == SIZE
    others[0].Free()
    expected = blank(2 * SIZE, "host")
    expected[::2] = pattern(SIZE)
    assert_holds(target, expected)


def test_datatype_of_absolute_addresses_in_falling_order(pair, c):
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE)), 1)
        target = blank(LARGE, "host")
        datatype = BYTE.Create_hindexed([100, LARGE - 100], [target[-100:].ctypes.data, target.ctypes.data]).Commit()
        assert receive(c, "Irecv", pair, (None, 1, datatype), posted=pair.Iprobe).count == LARGE
    datatype.Free()
    assert_holds(target, np.roll(pattern(LARGE), -100))


@pytest.mark.parametrize(
    "how, room", [("Mrecv", 8), *itertools.product(["Recv", "Irecv", "Start", "Mrecv"], [TOKEN, LARGE - 1])]
)
def test_buffer_that_is_too_short_fails_and_lets_the_sender_go_on(pair, c, how, room):
    if pair.rank == 0:
        request = pair.Isend(device(pattern(LARGE)), 1, 1)
        until(request.Test, 5)
    else:
        target = blank(LARGE, "host")
        with pytest.raises(MPI.Exception) as caught:
            receive(c, how, pair, row(target[:room]), 1)
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
        assert_holds(target[room:], blank(LARGE - room, "host"))
    with one_way(pair, "staged"):
        if pair.rank == 0:
            return pair.Send(device(pattern(LARGE, 2)), 1, 2)
        assert envelope(receive(c, how, pair, row(target))) == (0, 2, LARGE)
    assert_holds(target, pattern(LARGE, 2))


def test_buffer_that_is_too_short_for_data_that_was_fetched_early(pair, c):
    if pair.rank == 0:
        pair.Send(device(pattern(LARGE)), 1)
        return pair.Barrier()
    target = blank(LARGE, "host")
    request = c.request("Irecv", *row(target[:SIZE]), 0, 0, pair)
    c.Barrier(pair)
    with pytest.raises(MPI.Exception) as caught:
        c.Wait(at(request), IGNORE)
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
    assert_holds(target[SIZE:], blank(LARGE - SIZE, "host"))


def test_one_short_buffer_in_a_waitall_spares_the_others(pair, c):
    if pair.rank == 0:
        MPI.Request.Waitall([pair.Isend(device(pattern(LARGE, tag)), 1, tag) for tag in range(3)])
        return
    targets, counts = [blank(size, "host") for size in (LARGE, SIZE, LARGE)], Counts()
    requests = [c.request("Irecv", *row(target), 0, tag, pair) for tag, target in enumerate(targets)]
    handles = handles_of(requests)
    room, status = np.full((3, MPI._sizeof(MPI.Status)), 0x7F, "u1"), MPI.Status()
    with pytest.raises(MPI.Exception) as caught:
        c.Waitall(3, handles, room)
    assert caught.value.Get_error_class() == MPI.ERR_IN_STATUS
    for tag, error in enumerate([MPI.SUCCESS, MPI.ERR_TRUNCATE, MPI.SUCCESS]):
        ctypes.memmove(at(status), room[tag].ctypes.data, room[tag].size)
        assert MPI.Get_error_class(status.error) == error
    for tag in 0, 2:
        assert_holds(targets[tag], pattern(LARGE, tag))
    assert counts["received", "staged", "messages"] >= 2


@pytest.mark.parametrize("name", ["Irecv", "Recv_init"])
@pytest.mark.parametrize("is_late", [False, True], ids=["in-time", "too-late"])
def test_cancel(pair, c, name, is_late):
    with one_way(pair, "staged"):
        if pair.rank == 0:
            pair.Barrier()
            pair.Send(device(pattern(LARGE)), 1)
            return pair.Barrier()
        target = blank(LARGE, "host")
        request = c.request(name, *row(target), 0, 0, pair)
        if name == "Recv_init":
            c.Start(at(request))
        for _ in range(2 * is_late):
            c.Barrier(pair)
        c.Cancel(at(request))
        (status,) = c.finish("Wait", [request])
        assert status.Is_cancelled() != is_late
        if not is_late:
            assert_holds(target, blank(LARGE, "host"))
            c.Barrier(pair)
            status = receive(c, "Irecv", pair, row(target))
            c.Barrier(pair)
    if request:
        c.Request_free(at(request))
    assert status.count == LARGE
    assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("name", ["Irecv", "Recv_init"])
@pytest.mark.parametrize("depth, is_late", list(itertools.product(DEPTHS, [False, True])))
def test_receive_that_is_freed_without_a_wait(pair, c, name, depth, is_late):
    """The program learns from the barrier after a synchronous send that the message has been matched."""
    with one_way(pair, "staged", SIZE):
        if pair.rank == 0:
            pair.Barrier()
            until(pair.Issend(device(pattern(SIZE)), 1).Test, 5)
            return pair.Barrier()
        datatype, target = every_other_byte(depth), blank(2 * SIZE, "host")
        request = c.request(name, target, 1, datatype, 0, 0, pair)
        c.Type_free(at(datatype))
        if name == "Recv_init":
            c.Start(at(request))
        for step in range(3):
            c.Request_free(at(request)) if step == 2 * is_late else c.Barrier(pair)
        assert not request
        until(lambda: (target[::2] == pattern(SIZE)).all())


@with_and_without_gil
def test_blocking_sends_into_one_waitall(pair, c):
    with one_way(pair, "staged", messages=2):
        if pair.rank == 0:
            for tag in 1, 0:
                pair.Send(device(pattern(LARGE, tag)), 1, tag)
            return
        targets = [blank(LARGE, "host") for _ in range(2)]
        c.finish("Waitall", [c.request("Irecv", *row(targets[tag]), 0, tag, pair) for tag in (0, 1)])
    for tag, target in enumerate(targets):
        assert_holds(target, pattern(LARGE, tag))


@with_and_without_gil
@pytest.mark.parametrize("depth", [None, *DEPTHS])
def test_blocking_send_finishes_while_its_receiver_is_in_a_barrier(pair, c, depth):
    with one_way(pair, "staged", SIZE):
        if pair.rank == 0:
            pair.Send(device(pattern(SIZE)), 1)
            return pair.Barrier()
        target = blank(2 * SIZE, "host")
        datatype = BYTE.Create_contiguous(SIZE).Commit() if depth is None else every_other_byte(depth)
        request = c.request("Irecv", target, 1, datatype, 0, 0, pair)
        c.Type_free(at(datatype))
        c.Barrier(pair)
        assert c.finish("Wait", [request])[0].count == SIZE
    assert_holds(target[:SIZE] if depth is None else target[::2], pattern(SIZE))


@pytest.mark.parametrize("waiting", ["Barrier", "Recv", "Probe", "Ssend", "Allreduce", "Comm_dup"])
def test_device_receive_moves_while_c_waits_with_the_gil(pair, waiting):
    c, word, peer, made = Caller(keeps_gil=True), np.zeros(1, "u1"), 1 - pair.rank, MPI.Intracomm()
    with one_way(pair, "staged"):
        if pair.rank == 0:
            pair.Send(device(pattern(LARGE)), 1, 1)
        else:
            request = pair.Irecv(target := blank(LARGE), 0, 1)
        if waiting == "Barrier":
            c.Barrier(pair)
        elif waiting == "Allreduce":
            c.Allreduce(MPI.IN_PLACE, *row(word), MPI.SUM, pair)
        elif waiting == "Comm_dup":
            c.Comm_dup(pair, at(made))
            c.Comm_free(at(made))
        elif pair.rank == (waiting == "Ssend"):
            c.Ssend(*row(word), peer, 2, pair)
        else:
            if waiting == "Probe":
                c.Probe(peer, 2, pair, IGNORE)
            c.Recv(*row(word), peer, 2, pair, IGNORE)
        if pair.rank == 1:
            request.Wait()
            assert_holds(target, pattern(LARGE))


@pytest.mark.parametrize("following", ["nothing", "host", "device", "echo"])
@pytest.mark.parametrize("name", ["Irecv", "Isendrecv"])
def test_token_from_an_earlier_message_is_only_data(pair, c, name, following):
    need(c, name)
    target = blank(LARGE, "host")
    with one_way(pair, "staged"):
        request = c.request("Irecv", *row(target), 0, 0, pair) if pair.rank else pair.Send(device(pattern(LARGE)), 1)
        pair.Barrier()
        token = pair.bcast(target[:TOKEN].copy(), 1)
        if pair.rank == 1:
            c.finish("Wait", [request])
    assert (token != pattern(LARGE)[:TOKEN]).any() and (token != blank(TOKEN, "host")).any()
    values = {"nothing": token[:0], "host": pattern(TOKEN, 1), "device": pattern(LARGE, 1), "echo": token}[following]
    with one_way(pair, "staged", messages=following == "device"):
        if pair.rank == 0:
            pair.Barrier()
            time.sleep(0.005)  # for the receiver to search its memory
            pair.Send(device(values) if following == "device" else values, 1)
            return None if name == "Irecv" else pair.Recv(bytearray(), 1, 1)
        target[:TOKEN] = token
        expected = np.concatenate([values, target[values.size :]])
        request = c.request(name, *[None, 0, BYTE, 0, 1] * (name == "Isendrecv"), *row(target), 0, 0, pair)
        c.Barrier(pair)
        assert c.finish("Wait", [request])[0].count == values.size or name == "Isendrecv"
    assert_holds(target, expected)


@pytest.mark.parametrize("how", RECEIVES)
@pytest.mark.parametrize("kind", ["host", "device"])
def test_real_message_of_a_tokens_length(pair, c, how, kind):
    with carried("eager", size=TOKEN, sent=pair.rank == 0 and kind == "device"):
        if pair.rank == 0:
            return pair.Send(place(kind, pattern(TOKEN)), 1, 7)
        target = blank(LARGE, "host")
        assert envelope(receive(c, how, pair, row(target))) == (0, 7, TOKEN)
    assert_holds(target, padded(pattern(TOKEN), LARGE))


@with_and_without_gil
@pytest.mark.parametrize("name", ["Send", "Ssend", "Isend", "Send_init", "Sendrecv"])
def test_send_stays_behind_a_device_send_that_waits_for_its_stream(pair, c, name):
    """Rank 0 makes both sends."""
    warm_up(pair)
    if pair.rank == 1:
        targets, statuses = [blank(64, "host") for _ in range(2)], [MPI.Status(), MPI.Status()]
        MPI.Request.Waitall([pair.Irecv(target, 0) for target in targets], statuses)
        for tag, target in enumerate(targets):
            assert statuses[tag].tag == tag
            assert_holds(target, pattern(64, tag))
        return
    first, second = device(pattern(64, 0)), pattern(64, 1)
    arguments = [*row(second), 1, 1, pair]
    with carried("eager", size=64, sent=1), Gate(side_stream()) as gate:
        requests = [pair.Isend(first, 1, 0, stream=side_stream())]
        assert not requests[0].Test()
        threading.Timer(0.01, gate.open).start()
        if name == "Sendrecv":
            c.Sendrecv(*arguments[:-1], None, 0, BYTE, MPI.PROC_NULL, 0, pair, IGNORE)
        elif name in ("Send", "Ssend"):
            getattr(c, name)(*arguments)
        else:
            requests.append(c.request(name, *arguments))
        if name == "Send_init":
            c.Start(at(requests[1]))
        c.finish("Waitall", requests)
    if name == "Send_init":
        c.Request_free(at(requests[1]))


@pytest.fixture(params=["one-node", "nodes"])
def team(request, world, monkeypatch):
    """Its ranks vote on their collectives, in shared memory or by messages."""
    if not sequences.active or world.size == 1:
        pytest.skip("needs gpumpi's own collectives, and several ranks")
    monkeypatch.setattr(limits, "staged", 0)
    comm = on_nodes(world, monkeypatch) if request.param == "nodes" else world.Dup()
    yield comm
    comm.Free()


def assert_votes(comm):
    """The ranks still count alike, or else a device call would hang or be left to the library."""
    array, counts = device(np.full(N, comm.rank + 1.0)), Counts()
    comm.Allreduce(MPI.IN_PLACE, array)
    assert_holds(array, np.full(array.size, comm.size * (comm.size + 1) / 2))
    assert len(ways(counts)) == 1 and "staged" not in ways(counts)


def behind_an_open_vote(comm, others, start):
    """Rank 0 makes its calls before any other rank has begun the `Iallreduce`, for which those have that memory."""
    array, counts = place(others if comm.rank else "device", np.ones(N)), Counts()
    if comm.rank:
        comm.recv(source=0)
    first = comm.Iallreduce(MPI.IN_PLACE, array)
    requests = start()
    for rank in range(1, comm.size) if comm.rank == 0 else ():
        comm.send(None, rank)
    Caller().finish("Waitall", requests)
    first.Wait()
    assert_holds(array, np.full(N, float(comm.size)))
    assert sum(ways(counts).values()) == (comm.rank == 0 or others == "device")
    assert others == "device" or set(ways(counts)) <= {"staged"}


agreed_and_declined = pytest.mark.parametrize("others", ["device", "host"])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int), ctypes.c_void_p)
def add_pairs(source, target, count, datatype):
    arrays = [np.frombuffer(MPI.buffer.fromaddress(each, 16 * count[0])) for each in (source, target)]
    arrays[1] += arrays[0]


@with_and_without_gil
@agreed_and_declined
def test_nonblocking_collectives_wait_their_turn_and_keep_what_is_freed(team, c, others):
    total, news, gathered = np.full(N, 10.0), np.full(N, team.rank + 5.0), np.zeros(team.size)
    mine, decoys = np.array([team.rank + 1.0]), []

    def start():
        datatype, op = MPI.DOUBLE.Create_contiguous(2).Commit(), MPI.Op()
        c.Op_create(add_pairs, 1, at(op))
        requests = [
            c.request("Iallreduce", MPI.IN_PLACE, total, N // 2, datatype, op, team),
            c.request("Ibarrier", team),
            c.request("Ibcast", news, N // 2, datatype, 0, team),
            c.request("Iallgather", mine, 1, MPI.DOUBLE, gathered, 1, MPI.DOUBLE, team),
        ]
        c.Type_free(at(datatype))
        c.Op_free(at(op))
        assert not datatype and not op
        decoys.extend([BYTE.Create_contiguous(3).Commit(), MPI.Op.Create(lambda *_: None)])
        return requests

    behind_an_open_vote(team, others, start)
    for decoy in decoys:
        decoy.Free()
    assert (total == 10 * team.size).all() and (news == 5).all() and (gathered == np.arange(team.size) + 1).all()
    assert_votes(team)


@agreed_and_declined
@pytest.mark.parametrize("name", ["Comm_idup", "Comm_idup_with_info", "Python"])
def test_idup_returns_though_a_vote_is_open(team, c, others, name):
    need(c, "Comm_idup" if name == "Python" else name)
    made = [MPI.Intracomm()]

    def start():
        if name == "Python":
            made[0], request = team.Idup()
            return [request]
        info = MPI.Info.Create({"mpi_assert_no_any_source": "true"})
        request = c.request(name, team, *[info] * name.endswith("info"), at(made[0]))
        c.Info_free(at(info))
        assert not info
        return [request]

    behind_an_open_vote(team, others, start)
    assert made[0].Compare(team) == MPI.CONGRUENT
    for comm in made[0], team:
        assert_votes(comm)
    c.Comm_free(at(made[0]))


@agreed_and_declined
@pytest.mark.skipif(MPI.get_vendor()[0] == "Open MPI", reason="the library crashes on that, also without gpumpi")
def test_communicator_that_is_freed_while_its_calls_wait_their_turn(team, c, others):
    twin, total = team.Dup(), np.ones(N)
    array = place(others if team.rank else "device", np.ones(N))
    if team.rank:
        team.recv(source=0)
    requests = [twin.Iallreduce(MPI.IN_PLACE, array)]
    requests.append(c.request("Iallreduce", MPI.IN_PLACE, total, N, MPI.DOUBLE, MPI.SUM, twin))
    for rank in range(1, team.size) if team.rank == 0 else ():
        team.send(None, rank)
    c.Comm_free(at(twin))
    c.finish("Waitall", requests)
    for each in array, total:
        assert_holds(each, np.full(N, float(team.size)))
    assert not twin
    assert_votes(team)


@agreed_and_declined
def test_create_group_does_not_wait_for_a_vote_of_its_parent(team, c, others):
    made, group = MPI.Intracomm(), team.group.Incl([team.rank])

    def start():
        c.Comm_create_group(team, group, team.rank, at(made))
        return []

    behind_an_open_vote(team, others, start)
    assert made.size == 1
    c.Comm_free(at(made))
    group.Free()
    c.Comm_create_group(team, team.group, 0, at(made))
    for comm in made, team:
        assert_votes(comm)
    c.Comm_free(at(made))


@with_and_without_gil
@agreed_and_declined
def test_blocking_collective_waits_for_an_open_vote(team, c, others):
    first, second = place(others if team.rank else "device", np.ones(N)), np.full(N, 10.0)
    time.sleep(0.01 * (team.rank > 0))
    request = team.Iallreduce(MPI.IN_PLACE, first)
    c.Allreduce(MPI.IN_PLACE, second, N, MPI.DOUBLE, MPI.SUM, team)
    request.Wait()
    assert_holds(first, np.full(N, 1.0 * team.size))
    assert_holds(second, np.full(N, 10.0 * team.size))
    assert_votes(team)


@with_and_without_gil
@pytest.mark.parametrize("name", ["Bcast", "Gather", "Allreduce", "Iallreduce"])
def test_collective_from_c_is_not_taken_for_the_next_one_from_python(team, c, name):
    """Rank 1 leaves a `Bcast` as its root, and a `Gather`, before the others have come."""
    first, second, gathered = np.full(N, team.rank + 1.0), device(np.full(N, team.rank + 11.0)), np.zeros(N * team.size)
    total, counts, block = team.size * (team.size + 1) / 2, Counts(), (N, MPI.DOUBLE)
    if team.rank != 1:
        first, gathered = device(first), device(gathered)
    if name == "Bcast":
        c.Bcast(first, *block, 1, team) if team.rank == 1 else team.Bcast(first, 1)
        team.Bcast(second, 1)
        expected = 2.0, 12.0
    elif name == "Gather":
        c.Gather(first, *block, None, *block, 0, team) if team.rank == 1 else team.Gather(first, gathered)
        team.Gather(second, later := device(np.zeros(gathered.size)))
        for array, least in [(gathered, 1.0), (later, 11.0)] * (team.rank == 0):
            assert_holds(array, np.repeat(np.arange(team.size) + least, N))
        expected = team.rank + 1.0, team.rank + 11.0
    else:
        if team.rank != 1:
            request = getattr(team, name)(MPI.IN_PLACE, first)
        else:
            arguments = MPI.IN_PLACE, first, *block, MPI.SUM, team
            request = c.request(name, *arguments) if name[0] == "I" else c.Allreduce(*arguments)
        c.finish("Wait", [request] if request else [])
        team.Allreduce(MPI.IN_PLACE, second)
        expected = total, total + 10 * team.size
    for array, value in zip((first, second), expected, strict=True):
        assert_holds(array, np.full(N, value))
    assert sum(ways(counts).values()) == 2 - (team.rank == 1)
    assert_votes(team)


def test_communicators_made_and_freed_from_c_on_one_rank_only(team, c):
    for _ in range(3):
        made = MPI.Intracomm() if team.rank == 1 else team.Dup()
        if team.rank == 1:
            c.Comm_dup(team, at(made))
        later = team.Dup()
        for comm in later, made:
            assert_votes(comm)
            c.Comm_free(at(comm)) if team.rank == 1 else comm.Free()
            assert not comm
