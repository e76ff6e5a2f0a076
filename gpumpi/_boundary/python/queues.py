# cython: language_level=3, binding=True
"""`gpumpi.on_stream`: a communicator's calls, queued on a CUDA stream."""

from collections.abc import Callable
from typing import Any, NoReturn

import cython
from mpi4py import MPI
from mpi4py.MPI import ANY_SOURCE, PROC_NULL, SUM

from gpumpi._collectives.signatures import FAMILIES, Signature
from gpumpi._core.job import job
from gpumpi._memory.disposal import disposal
from gpumpi._streams.collectives import Collectives
from gpumpi._streams.lifetime import Queue, queues, run_together
from gpumpi._streams.messages import Messages, refuse_status

_PROC_NULL: int = PROC_NULL
_SIGNATURES: dict[str, Signature] = {
    name: Signature(owner, name, name) for owner, families in FAMILIES.items() for name in families.split()
}


def _messages(queue: Any) -> Messages:
    return cython.cast(Messages, queue._messages)


def _collectives(queue: Any) -> Collectives:
    return cython.cast(Collectives, queue._collectives)


def _run(queue: Any, name: str, values: list[Any], stream: object) -> None:
    _collectives(queue).run(_SIGNATURES[name], values, stream)


def _give_back() -> None:
    queues.release_retired()
    disposal.run()


class StreamQueue(object):  # noqa: UP004  (the base keeps it from becoming an extension type, which takes no attributes)
    """Each call returns once it is queued on the current stream, or on `stream`, and may be captured in a CUDA graph.

    A receive that names no tag takes its source's next message.
    """

    __slots__ = ("__weakref__", "_collectives", "_messages", "_queue", "rank", "size")

    def __init__(self, queue: Queue, edges: Any = None) -> None:
        self._queue, self.rank, self.size = queue, queue.sequencer.rank, queue.sequencer.size
        self._messages = Messages(queue.call, self.size)
        self._collectives = Collectives(queue.call, queue.sequencer, queue.nccl, edges)

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def route(self, rank: int) -> str:
        """How data travels to that rank: by "p2p", "shared" or "proxy", or "self"."""
        return self._queue.routes.route_to(range(self.size).index(rank))

    def Send(self, buf: Any, dest: int, tag: int = 0, *, stream: Any = None) -> None:
        _messages(self).exchange(buf, dest, tag, None, _PROC_NULL, None, stream)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int | None = None, status: None = None, *, stream: Any = None
    ) -> None:
        refuse_status(status)
        _messages(self).exchange(None, _PROC_NULL, None, buf, source, tag, stream)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int | None = None,
        status: None = None,
        *,
        stream: Any = None,
    ) -> None:
        refuse_status(status)
        _messages(self).exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag, stream)

    def Isend(self, buf: Any, dest: int, tag: int = 0, *, stream: Any = None) -> Any:
        return _messages(self).request(buf, dest, tag, True, False, stream)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int | None = None, *, stream: Any = None) -> Any:
        return _messages(self).request(buf, source, tag, False, False, stream)

    def Send_init(self, buf: Any, dest: int, tag: int = 0, *, stream: Any = None) -> Any:
        return _messages(self).request(buf, dest, tag, True, True, stream)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int | None = None, *, stream: Any = None) -> Any:
        return _messages(self).request(buf, source, tag, False, True, stream)

    def Barrier(self, *, stream: Any = None) -> None:
        _collectives(self).barrier(stream)

    def Bcast(self, buf: Any, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Bcast", [buf, root], stream)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = SUM, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Reduce", [sendbuf, recvbuf, op, root], stream)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = SUM, *, stream: Any = None) -> None:
        _run(self, "Allreduce", [sendbuf, recvbuf, op], stream)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: MPI.Op = SUM, *, stream: Any = None) -> None:
        _run(self, "Reduce_scatter_block", [sendbuf, recvbuf, op], stream)

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: MPI.Op = SUM, *, stream: Any = None
    ) -> None:
        _run(self, "Reduce_scatter", [sendbuf, recvbuf, recvcounts, op], stream)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Gather", [sendbuf, recvbuf, root], stream)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Gatherv", [sendbuf, recvbuf, root], stream)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Scatter", [sendbuf, recvbuf, root], stream)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, stream: Any = None) -> None:
        _run(self, "Scatterv", [sendbuf, recvbuf, root], stream)

    def Allgather(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Allgather", [sendbuf, recvbuf], stream)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Allgatherv", [sendbuf, recvbuf], stream)

    def Alltoall(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Alltoall", [sendbuf, recvbuf], stream)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Alltoallv", [sendbuf, recvbuf], stream)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Alltoallw", [sendbuf, recvbuf], stream)

    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Neighbor_allgather", [sendbuf, recvbuf], stream)

    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Neighbor_allgatherv", [sendbuf, recvbuf], stream)

    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Neighbor_alltoall", [sendbuf, recvbuf], stream)

    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Neighbor_alltoallv", [sendbuf, recvbuf], stream)

    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, stream: Any = None) -> None:
        _run(self, "Neighbor_alltoallw", [sendbuf, recvbuf], stream)

    def synchronize(self, *, stream: Any = None) -> None:
        """Waits for the queue's calls and for the current stream, and raises what has gone wrong in them."""
        self._queue.synchronize(stream)

    def abort(self) -> None:
        """Local, and for any thread. It ends this rank's waiting kernels, and the queue then raises on all ranks."""
        self._queue.abort()
        queues.await_aborts([self._queue])

    def Free(self) -> None:
        """Collective. It waits for the queue's calls, and raises if it has to abandon one that no rank has matched."""
        if self._queue not in queues.live:
            raise RuntimeError("the queue has been freed")
        run_together([self._queue.close()])
        _give_back()
        if self._queue.failure is not None:
            raise self._queue.failure

    def free(self) -> None:
        if self._queue in queues.live:
            self.Free()


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"a queue has no {name}: call that on the communicator, after queue.synchronize()")

    return refuse


for name in dir(MPI.Intracomm):
    if callable(getattr(MPI.Intracomm, name)) and not name.startswith("_") and not hasattr(StreamQueue, name):
        setattr(StreamQueue, name, refusal(name))
StreamQueue.__module__ = "gpumpi"


def on_stream(comm: MPI.Intracomm, *, stream: Any = None, nccl: bool = False) -> StreamQueue:
    """Collective. A queue for the current GPU, whose calls match only its own. `stream` is their default stream.

    With `nccl` on all ranks, NCCL may make its large collectives. The ranks must then capture and replay them alike.
    """
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(f"on_stream takes an intracommunicator, not {type(comm).__name__}")
    job.start()
    job.engaged = True
    _give_back()
    edges = (*comm.inoutedges, comm.topology == MPI.CART) if isinstance(comm, MPI.Topocomm) and comm.is_topo else None
    return StreamQueue(Queue(comm, stream, allows_nccl=bool(nccl)), edges)
