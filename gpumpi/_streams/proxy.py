# cython: language_level=3
"""The thread that carries a queue's links over MPI. `proxy.h` is all that it runs."""

import threading

import cython
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import Carrier
from mpi4py import MPI

from gpumpi._library.calls import find_symbol, mpi
from gpumpi._streams.table import Link


class Proxy:
    carrier: Carrier
    comm: MPI.Comm
    thread: threading.Thread  # one of Python's, since the engine counts those to know whether it is alone in MPI

    def __init__(self, comm: MPI.Comm, status: int, lanes: int, slot_size: int, wakes: bool) -> None:
        self.carrier.isend, self.carrier.irecv = find_symbol("MPI_Issend"), find_symbol("MPI_Irecv")
        self.carrier.test, self.carrier.cancel = find_symbol("MPI_Test"), find_symbol("MPI_Cancel")
        self.comm, self.carrier.comm, self.carrier.byte = comm, mpi.handle(comm), mpi.byte
        self.carrier.status, self.carrier.wakes = status, wakes
        self.carrier.lanes, self.carrier.slot_size = lanes, slot_size
        self.thread = threading.Thread(target=self.run, name="gpumpi proxy", daemon=True)
        self.thread.start()

    def run(self) -> None:
        with cython.nogil:
            c_link.carry(cython.address(self.carrier))

    def add(self, link: Link) -> None:
        tag: int = link.end.collective * self.carrier.lanes
        if not c_link.add_link(cython.address(self.carrier), cython.address(link.end), tag):
            raise MemoryError

    def rouse(self) -> None:
        c_link.rouse(cython.address(self.carrier))

    def quit(self) -> None:
        """For a job that is about to be aborted."""
        c_link.stop_carrying(cython.address(self.carrier), False)
        self.thread.join()

    def finish(self) -> None:
        """Collective. A synchronous send is over only once it has been received, so the barrier leaves none behind."""
        c_link.stop_carrying(cython.address(self.carrier), True)
        status, barrier = MPI.Status(), None
        while barrier is None or not barrier.Test():
            if (message := self.comm.Improbe(status=status)) is not None:
                message.Recv(bytearray(status.Get_count()))
            self.thread.join(0.001)
            if barrier is None and not self.thread.is_alive():
                barrier = self.comm.Ibarrier()
