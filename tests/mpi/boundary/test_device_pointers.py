"""Errors and requests of C's calls on device memory. tests/programs/device_pointers.py compares the calls' results."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._boundary.c import requests
from gpumpi._core.job import job
from gpumpi._core.registry import registry
from tests.mpi.boundary.test_c_callers import LOOKS, WAITS, every_other_byte
from tests.mpi.from_c import BYTE, IGNORE, Caller, at, handles_of, row
from tests.mpi.support import (
    LARGE,
    Counts,
    Gate,
    assert_holds,
    assert_stays_false,
    blank,
    device,
    one_way,
    padded,
    pattern,
    place,
    unpooled,
    until,
    warm_up,
)

c = Caller()


@pytest.fixture
def handled(comm):
    """The classes of the errors that the communicator's handler has been given."""
    classes = []
    handler = MPI.Comm.Create_errhandler(lambda _, code: classes.append(MPI.Get_error_class(code)))
    comm.Set_errhandler(handler)
    yield classes
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    handler.Free()


def error_of(function, *arguments):
    with pytest.raises(MPI.Exception) as caught:
        function(*arguments)
    return caught.value


def cause_of(capsys, array, count, datatype, comm):
    """Of a send's error. Where the library loses the string of a code, it is printed."""
    text, (vendor, version) = error_of(c.Send, array, count, datatype, 0, 0, comm).Get_error_string(), MPI.get_vendor()
    keeps_strings = vendor == "Open MPI" or (vendor == "MPICH" and version >= (5,))
    return text if keeps_strings else text + capsys.readouterr().err


@pytest.mark.parametrize("keeps_gil", [False, True])
def test_pointers_travel_by_each_protocol(comm, protocol, keeps_gil):
    caller, array = Caller(keeps_gil), blank(LARGE + 8) if comm.rank else device(pattern(LARGE))
    with one_way(comm, protocol):
        caller.Recv(*row(array), 0, 7, comm, IGNORE) if comm.rank else caller.Send(*row(array), 1, 7, comm)
    assert_holds(array, padded(pattern(LARGE), array.size))


def test_bad_arguments_get_the_librarys_classes_through_the_handler(comm, handled):
    for kind in "host", "device":
        array, target = blank(64, kind), blank(64, kind)
        calls = [
            (MPI.ERR_RANK, c.Send, *row(array), 5, 0, comm),
            (MPI.ERR_TAG, c.Send, *row(array), 0, -7, comm),
            (MPI.ERR_RANK, c.Recv, *row(array), 5, 0, comm, IGNORE),
            (MPI.ERR_COUNT, c.Isend, array, -1, BYTE, 0, 0, comm, at(request := MPI.Request())),
            (MPI.ERR_TYPE, c.Send, array, 1, MPI.DATATYPE_NULL, 0, 0, comm),
            (MPI.ERR_ROOT, c.Bcast, *row(array), 5, comm),
            (MPI.ERR_COUNT, c.Bcast, array, -1, BYTE, 0, comm),
            (MPI.ERR_OP, c.Allreduce, array, target, 8, BYTE, MPI.OP_NULL, comm),
        ]
        for expected, *call in calls:
            with contextlib.suppress(MPI.Exception):  # MPICH takes an error for dealt with once a handler has had it
                call[0](*call[1:])
            handler = comm.Get_errhandler()
            comm.Set_errhandler(MPI.ERRORS_RETURN)
            assert [error_of(*call).Get_error_class()] == handled == [expected], (kind, call)
            comm.Set_errhandler(handler), handler.Free(), handled.clear()
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    assert error_of(c.Irecv, *row(array), 5, 0, comm, at(request)).Get_error_class() == MPI.ERR_RANK and not request
    c.Allreduce(device(np.ones(64, "u1")), target, 64, BYTE, MPI.SUM, comm)
    assert_holds(target, np.full(64, 2, "u1"))


def test_gpumpis_own_errors_name_their_cause(comm, handled, monkeypatch, capsys):
    array, deep = unpooled(2 * LARGE), every_other_byte(70)
    assert cause_of(capsys, array, 1 << 30, BYTE, comm).count("of a device array") == 1 and handled == [MPI.ERR_ARG]
    if not job.aware:
        assert "levels deep" in cause_of(capsys, array, 1, deep, comm)
        assert handled[1:] == [MPI.ERR_TYPE]
    deep.Free()
    monkeypatch.setattr(requests, "MOST_CODES", 0)
    assert error_of(c.Send, array, 1 << 29, BYTE, 0, 0, comm).Get_error_code() == MPI.ERR_ARG


@pytest.mark.parametrize("how", ["Recv", "Wait", "Waitall"])
@pytest.mark.parametrize("size", [1000, LARGE])
def test_truncation_fails_that_receive_alone(comm, how, size):
    if comm.rank == 0:
        MPI.Request.Waitall([comm.Isend(device(pattern(size, tag)), 1, tag) for tag in (0, 1)])
        return
    short, whole = blank(size), blank(size)
    posted = [c.request("Irecv", *row(whole), 0, 1, comm)]
    if how == "Recv":
        error = error_of(c.Recv, short, size - 1, BYTE, 0, 0, comm, IGNORE)
    else:
        posted.append(c.request("Irecv", short, size - 1, BYTE, 0, 0, comm))
    if how == "Wait":
        error = error_of(c.Wait, at(posted[1]), IGNORE)
    if how == "Waitall":
        room, error = np.zeros((2, MPI._sizeof(MPI.Status)), "u1"), MPI.Status()
        assert error_of(c.Waitall, 2, handles_of(posted), room).Get_error_class() == MPI.ERR_IN_STATUS
        ctypes.memmove(at(error), room[1].ctypes.data, room[1].size)
        error = MPI.Exception(error.error)
    else:
        c.Wait(at(posted[0]), IGNORE)
    assert error.Get_error_class() == MPI.ERR_TRUNCATE
    assert_holds(whole, pattern(size, 1))
    assert_holds(short[-1:], blank(1, "host"))


@pytest.mark.parametrize("size", [1000, LARGE])
def test_error_of_a_request_reaches_the_handler_once(comm, handled, size):
    if comm.rank == 0:
        comm.Send(device(pattern(size)), 1)
        return
    short = blank(size - 1)
    with contextlib.suppress(MPI.Exception):
        c.Wait(at(request := c.request("Irecv", *row(short), 0, 0, comm)), IGNORE)
    assert handled == [MPI.ERR_TRUNCATE] and not request


@pytest.mark.parametrize("how", WAITS + LOOKS)
def test_hundreds_of_requests_of_three_kinds_in_one_call(comm, how):
    if not c.has(how):
        pytest.skip(f"the library lacks {how}")
    peer, kinds, counts = 1 - comm.rank, ["device", "host", "device"] * 70, Counts()
    sources = [place(kind, pattern(5000, tag + comm.rank)) for tag, kind in enumerate(kinds)]
    targets = [blank(5000, kind) for kind in kinds]
    posted = [
        comm.Irecv(each, peer, tag) if tag % 3 == 2 else c.request("Irecv", *row(each), peer, tag, comm)
        for tag, each in enumerate(targets)
    ]
    posted += [c.request("Isend", *row(each), peer, tag, comm) for tag, each in enumerate(sources)]
    statuses = c.finish(how, posted)
    MPI.Request.Waitall(posted)
    for tag, target in enumerate(targets):
        assert (statuses[tag].tag, statuses[tag].count) == (tag, 5000)
        assert_holds(target, pattern(5000, tag + peer))
    assert counts.total("sent") == 140 and not requests.requests.by_handle


def test_waitany_returns_a_host_request_while_a_device_request_is_pending(comm):
    targets = [blank(8), blank(8, "host")]
    posted = [c.request("Irecv", *row(each), comm.rank, tag, comm) for tag, each in enumerate(targets)]
    for tag in 1, 0:
        sending, index, handles = comm.Isend(pattern(8, tag), comm.rank, tag), np.zeros(1, "i4"), handles_of(posted)
        c.Waitany(2, handles, index, IGNORE)
        assert index[0] == tag
        assert_holds(targets[tag], pattern(8, tag))
        posted[tag] = MPI.Request()
        sending.Wait()


@pytest.mark.parametrize("name", ["Irecv", "Recv_init"])
def test_cancel(comm, name):
    target, status = blank(LARGE), MPI.Status()
    request = c.request(name, *row(target), 0, 5, comm)
    for _ in range(1 + (name == "Recv_init")):
        if name == "Recv_init":
            c.Start(at(request))
        c.Cancel(at(request))
        c.Wait(at(request), status)
        assert status.Is_cancelled()
    if request:
        c.Request_free(at(request))
    assert_holds(target, blank(LARGE, "host"))
    assert not requests.requests.by_handle


@pytest.mark.parametrize("name", ["Irecv", "Recv_init"])
def test_cancel_ends_another_threads_wait(comm, name):
    target, status = blank(LARGE), MPI.Status()
    request = c.request(name, *row(target), 0, 5, comm)
    if name == "Recv_init":
        c.Start(at(request))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(c.Wait, at(request), status)
        assert_stays_false(waiting.done)
        c.Cancel(at(request))
    assert status.Is_cancelled()
    if request:
        c.Request_free(at(request))


def test_persistent_requests_leave_no_watch_behind(comm):
    array, before = blank(LARGE), registry.count_watches()
    for name in ["Send_init", "Recv_init"] * 3:
        c.Request_free(at(request := c.request(name, *row(array), 0, 0, comm)))
        assert not request
    assert registry.count_watches() == before


def test_pointer_within_a_callback_of_the_library(comm):
    source, target, seen = device(pattern(LARGE)), blank(LARGE), []

    def query(status):
        seen.append(c.request("Isend", *row(source), comm.rank, 0, comm))

    if job.aware:
        pytest.skip("the library takes the pointer itself")
    request = MPI.Grequest.Start(query)
    request.Complete()
    request.Wait()
    comm.Recv(target, comm.rank, 0)
    c.Wait(at(seen[0]), IGNORE)
    assert_holds(target, pattern(LARGE))


def test_datatype_with_host_and_device_addresses_is_refused(comm, capsys):
    here, there = blank(8, "host"), blank(8)
    datatype = MPI.BYTE.Create_hindexed([8, 8], [here.ctypes.data, there.data.ptr]).Commit()
    assert "all on one GPU" in cause_of(capsys, None, 1, datatype, comm)
    datatype.Free()


@pytest.mark.parametrize("names", [("Isend", "Irecv"), ("Send_init", "Recv_init")])
def test_requests_that_are_freed_while_they_run(comm, names):
    array = blank(LARGE) if comm.rank else device(pattern(LARGE))
    request = c.request(names[comm.rank], *row(array), 1 - comm.rank, 0, comm)
    if names[0] == "Send_init":
        c.Start(at(request))
    c.Request_free(at(request))
    assert not request and not requests.requests.by_handle
    until(lambda: (array.get() == pattern(LARGE)).all())
    comm.Barrier()


def test_persistent_request_outlives_its_communicator_and_refuses_a_second_start(comm):
    twin, array, status = comm.Dup(), blank(LARGE) if comm.rank else device(pattern(LARGE)), MPI.Status()
    request = c.request("Recv_init" if comm.rank else "Send_init", *row(array), 1 - comm.rank, 0, twin)
    c.Comm_free(at(twin))
    c.Start(at(request))
    assert error_of(c.Start, at(request)).Get_error_class() == MPI.ERR_REQUEST
    for count in LARGE, 0:
        c.Wait(at(request), status)
        assert comm.rank == 0 or status.count == count
    c.Request_free(at(request))
    assert_holds(array, pattern(LARGE))


def test_operation_that_is_freed_before_the_library_has_the_call(comm):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int)] * 3, ctypes.c_void_p)
    def add(incoming, totals, count, _):
        for index in range(count[0]):
            totals[index] += incoming[index]

    warm_up(comm)
    array, op = device(np.arange(8, dtype="i4")), MPI.Op()
    c.Op_create(add, 1, at(op))
    with Gate(cupy.cuda.Stream.null):
        request = c.request("Iallreduce", MPI.IN_PLACE, array, 8, MPI.INT, op, comm)
        c.Op_free(at(op))
    c.Wait(at(request), IGNORE)
    assert_holds(array, 2 * np.arange(8, dtype="i4"))


def test_null_peers_and_empty_messages(comm):
    array, status, message = blank(8), MPI.Status(), MPI.Message()
    c.Sendrecv(*row(array), MPI.PROC_NULL, 0, *row(array), MPI.PROC_NULL, 0, comm, status)
    assert (status.source, status.count) == (MPI.PROC_NULL, 0)
    c.Sendrecv(array, 0, BYTE, 1 - comm.rank, 3, *row(array), 1 - comm.rank, 3, comm, status)
    assert (status.tag, status.count) == (3, 0)
    c.Mprobe(MPI.PROC_NULL, 0, comm, at(message), IGNORE)
    c.Mrecv(*row(array), at(message), status)
    assert not message and status.source == MPI.PROC_NULL
    c.Allreduce(MPI.IN_PLACE, array, 0, BYTE, MPI.SUM, comm)
    assert_holds(array, blank(8, "host"))


def test_pointer_waits_for_the_default_stream_unless_it_is_synchronized(comm):
    warm_up(comm)
    source, targets = device(pattern(LARGE, comm.rank)), [blank(LARGE, "host") for _ in range(3)]
    c.Sendrecv(*row(source), 1 - comm.rank, 0, *row(targets[0]), 1 - comm.rank, 0, comm, IGNORE)
    with Gate(cupy.cuda.Stream.null):
        request = c.request("Isend", *row(source), 1 - comm.rank, 1, comm)
        receiving = comm.Irecv(targets[1], 1 - comm.rank, 1)
        with gpumpi.synchronized():
            c.Sendrecv(*row(source), 1 - comm.rank, 2, *row(targets[2]), 1 - comm.rank, 2, comm, IGNORE)
        assert_stays_false(request.Test)
    MPI.Request.Waitall([request, receiving])
    assert_holds(np.array(targets), np.array([pattern(LARGE, 1 - comm.rank)] * 3))


def test_libraries_can_find_out(comm):
    from_c = MPI.Info()
    c.Comm_get_info(comm, at(from_c))
    for info in from_c, comm.Get_info():
        kinds = info["mpi_memory_alloc_kinds"].split(",")
        assert {"mpi", "system"} < set(kinds) and kinds.count("cuda") == 1
        info.Free()
    assert gpumpi.query_cuda_support()
