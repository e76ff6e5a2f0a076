# cython: language_level=3
"""The thread that carries a queue's links over MPI. `proxy.h` is all that it runs."""

import threading

import cython
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import Carrier
from mpi4py import MPI

from gpumpi._device.cuda import DeviceError, function_address
from gpumpi._device.gpu import Gpu, gpus
from gpumpi._library.calls import find_symbol, mpi
from gpumpi._streams.table import Link

PROXY_LANES = c_link.PROXY_LANES
# Beyond those of the links.
_ABORT_TAG: int = 1000
_FAREWELL_TAG: int = 1001


class Proxy:
    carrier: Carrier
    comm: MPI.Comm
    gpu: Gpu
    notices: list[MPI.Request] | None  # of an abort, once they have been sent or can no longer be
    receivers: set[int]  # that have yet to get a farewell
    barrier: MPI.Request | None
    thread: threading.Thread  # one of Python's, since the engine counts those to know whether it is alone in MPI

    def __init__(self, comm: MPI.Comm, gpu: Gpu, status: int, wakes: bool) -> None:
        self.carrier.isend, self.carrier.issend = find_symbol("MPI_Isend"), find_symbol("MPI_Issend")
        self.carrier.irecv, self.receivers = find_symbol("MPI_Irecv"), set()
        self.carrier.test_some, self.carrier.cancel = find_symbol("MPI_Testsome"), find_symbol("MPI_Cancel")
        self.comm, self.carrier.comm, self.carrier.byte = comm, mpi.handle(comm), mpi.byte
        self.gpu, self.carrier.status, self.carrier.wakes = gpu, status, wakes
        self.carrier.flush_writes = function_address("cuFlushGPUDirectRDMAWrites", 12000)
        self.carrier.handle_size = MPI._sizeof(MPI.Request)
        self.thread = threading.Thread(target=self.run, name="gpumpi proxy", daemon=True)
        self.thread.start()

    def run(self) -> None:
        try:
            self.gpu.adopt_thread()
            gpus.relax_thread()
        except DeviceError:  # most libraries need no context
            pass
        with cython.nogil:
            c_link.carry(cython.address(self.carrier))

    def add(self, link: Link, is_on_device: bool) -> None:
        tag: int = 2 * link.end.collective
        if not c_link.add_link(cython.address(self.carrier), cython.address(link.end), tag, is_on_device):
            raise MemoryError
        if link.end.sends:
            self.receivers.add(link.end.peer)

    def rouse(self) -> None:
        c_link.rouse(cython.address(self.carrier))

    def quit(self) -> None:
        """For a job that is about to be aborted."""
        c_link.stop_carrying(cython.address(self.carrier), False)
        self.thread.join()

    def tell_of_abort(self, ranks: list[int], reason: int) -> None:
        """The reason is the length of the notice, so that a probe finds it."""
        if self.notices is None:
            self.notices = []
            self.notices += [self.comm.Issend(bytes(reason), rank, _ABORT_TAG) for rank in ranks]

    def heard_abort(self) -> int:
        """Its reason, or 0."""
        status = MPI.Status()
        return status.Get_count() if self.notices is None and self.comm.Iprobe(tag=_ABORT_TAG, status=status) else 0

    def finish(self) -> bool:
        """Collective, until it returns True.

        A farewell is over only once it has been received, and so all before it. So the barrier leaves none behind.
        """
        c_link.stop_carrying(cython.address(self.carrier), True)
        self.notices, status = self.notices or [], MPI.Status()
        while (message := self.comm.Improbe(status=status)) is not None:
            message.Recv(bytearray(status.Get_count()))
        if self.barrier is None and not self.thread.is_alive():
            while self.receivers:
                self.notices.append(self.comm.Issend(b"", self.receivers.pop(), _FAREWELL_TAG))
            if MPI.Request.Testall(self.notices):
                self.barrier = self.comm.Ibarrier()
        return self.barrier is not None and self.barrier.Test()
