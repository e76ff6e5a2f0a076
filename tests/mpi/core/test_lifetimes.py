"""MPI lets a program free a communicator or datatype that a pending operation still uses."""

import threading
import time

import numpy as np
import pytest

from gpumpi import MPI
from gpumpi._core.job import job
from tests.mpi.support import LARGE, Counts, assert_holds, blank, device, one_way, pattern, until


def test_receive_outlives_its_communicator(comm, protocol):
    own, target = comm.Dup(), blank(LARGE)
    with one_way(comm, protocol):
        if comm.rank == 1:
            request = own.Irecv(target, 0)
            own.Free()
            comm.Barrier()
            request.Wait()
            assert_holds(target, pattern(LARGE))
        else:
            comm.Barrier()
            own.Send(device(pattern(LARGE)), 1)
            own.Free()


def test_matched_message_outlives_its_communicator(comm, protocol):
    own, target = comm.Dup(), blank(LARGE)
    with one_way(comm, protocol):
        if comm.rank == 1:
            message = own.Mprobe(0)
            own.Free()
            message.Recv(target)
            assert_holds(target, pattern(LARGE))
        else:
            own.Send(device(pattern(LARGE)), 1)
            own.Free()


def test_persistent_request_outlives_its_datatype(comm, protocol):
    evens = MPI.BYTE.Create_vector(LARGE, 1, 2).Commit()
    target, expected = blank(2 * LARGE), blank(2 * LARGE, "host")
    source = device(pattern(2 * LARGE))
    request = comm.Recv_init([target, 1, evens], 0) if comm.rank else comm.Send_init([source, 1, evens], 1)
    evens.Free()
    with one_way(comm, protocol, messages=2):
        for _ in range(2):
            request.Start()
            request.Wait()
    request.Free()
    if comm.rank == 1:
        expected[::2] = pattern(2 * LARGE)[::2]
    assert_holds(target, expected)


@pytest.mark.parametrize("size", [8, LARGE])
def test_collective_outlives_its_communicator_and_datatype(comm, size):
    own, evens, counts = comm.Dup(), MPI.BYTE.Create_vector(size, 1, 2).Commit(), Counts()
    array = blank(2 * size) if comm.rank else device(pattern(2 * size))
    expected = blank(2 * size, "host") if comm.rank else pattern(2 * size)
    expected[::2] = pattern(2 * size)[::2]
    if comm.rank == 0:
        comm.Recv(bytearray(), 1)
    request = own.Ibcast([array, 1, evens])
    evens.Free()
    own.Free()
    if comm.rank == 1:
        comm.Send(b"", 0)
    request.Wait()
    assert_holds(array, expected)
    assert sum(counts["collectives", way] for way in counts.before["collectives"]) == 1


def test_reduction_outlives_its_datatype(comm):
    def add(source, target, datatype):
        np.frombuffer(target, np.int32)[:] += np.frombuffer(source, np.int32)

    triple, operator = MPI.INT32_T.Create_contiguous(3).Commit(), MPI.Op.Create(add, commute=True)
    values, target = np.arange(30, dtype=np.int32), blank(30, dtype=np.int32)
    if comm.rank == 0:
        comm.Recv(bytearray(), 1)
    request = comm.Iallreduce([device(values), triple], [target, triple], operator)
    triple.Free()
    if comm.rank == 1:
        comm.Send(b"", 0)
    request.Wait()
    operator.Free()
    assert_holds(target, 2 * values)


@pytest.mark.parametrize("action", ["make", "free", "drop"])
def test_requests_come_and_go_while_the_progress_thread_deletes_a_communicator(comm, action):
    """MPICH deletes it with its last request, and holds a lock while the attributes' callbacks wait for the GIL."""
    if MPI.get_vendor()[0] != "MPICH" or not job.threaded:
        pytest.skip("needs MPICH and the progress thread")
    own, target, threads, requests = comm.Dup(), blank(8), [], [comm.Recv_init(bytearray(8))]

    def on_delete(*_):
        threads.append(threading.current_thread().name)
        time.sleep(0.05)

    if comm.rank == 0:
        comm.Barrier()
        own.Send(device(pattern(8)), 1)
        own.Free()
        return
    keyval = MPI.Comm.Create_keyval(delete_fn=on_delete)
    own.Set_attr(keyval, None)
    receive = own.Irecv(target, 0)
    own.Free()
    comm.Barrier()
    assert until(lambda: threads) == ["gpumpi progress"]
    if action == "make":
        requests.append(comm.Recv_init(bytearray(8)))
    elif action == "free":
        requests[0].Free()
    else:
        requests.clear()
    receive.Wait()
    assert_holds(target, pattern(8))
    MPI.Comm.Free_keyval(keyval)
