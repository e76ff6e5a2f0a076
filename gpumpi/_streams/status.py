# cython: language_level=3
"""What a queue's kernels tell the host: their faults and their waits."""

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import QueueStatus, StatusSegment
from cython.cimports.libc.stdlib import calloc
from mpi4py import MPI

from gpumpi._device.gpu import Gpu
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.regions import Region

CLOSED, RANK_FAILED, GIVEN_UP, OUT_OF_STEP = c_link.CLOSED, c_link.RANK_FAILED, c_link.GIVEN_UP, c_link.OUT_OF_STEP
# Stands in for the memory of a closed status, at which another thread may be looking just then.
_GONE: int = cython.cast(cython.longlong, calloc(1, cython.sizeof(StatusSegment)))
# A collective's tag holds its place in this list, and a digest of its root, element type, operation and sizes.
# The first are in the order of `signatures.ROLES`, and their number divides that of all tags.
COLLECTIVES = (
    *("Bcast", "Gather(v)", "Scatter(v)", "Allgather(v)", "Alltoall(v,w)", "Neighbor_allgather(v)"),
    *(
        "Neighbor_alltoall(v,w)",
        "Reduce",
        "Allreduce",
        "",
        "",
        "Reduce_scatter",
        "Reduce_scatter_block",
        "Barrier",
        "",
        "",
    ),
)
ABORTS = {
    c_link.CLOSED: "the queue has been freed",
    c_link.RANK_FAILED: "a rank of the queue has failed or has aborted it, so its calls have been abandoned",
    c_link.GIVEN_UP: "the queue has been aborted",
    c_link.PROXY_FAILED: "the MPI library has failed to carry the queue's messages",
    c_link.OUT_OF_STEP: "the ranks have disagreed on a collective, and may be out of step: free the queue",
}
ABORTS[c_link.DISAGREED] = ABORTS[c_link.OUT_OF_STEP]


class QueueError(MPI.Exception):
    """A call that was queued on a stream has gone wrong. Its `error_class` is that of the same fault in MPI."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(code)
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return QueueError, (self.error_code, self.text)


def name_of(tag: int) -> str:
    return COLLECTIVES[tag % len(COLLECTIVES)]


def describe_tag(tag: int) -> str:
    return "any tag" if tag == c_link.EVERY_TAG else f"tag {tag}"


class Status:
    region: Region | None
    address: int
    has_told: bool  # the program of the abort

    def __init__(self, handle: bytes | None) -> None:
        """With a handle it is another rank's."""
        size: int = cython.sizeof(StatusSegment)
        self.region = regions.shared_region(size) if handle is None else regions.open_segment(handle, size)
        self.address = self.region.address
        if handle is None:
            cython.cast(cython.pointer(QueueStatus), self.address).maps = True

    def handle(self) -> bytes:
        assert self.region is not None and self.region.handle is not None
        return self.region.handle

    def register(self, gpu: Gpu) -> None:
        assert self.region is not None
        self.region.register(gpu)

    def wake_word(self) -> int:
        return address_of(cython.cast(cython.pointer(QueueStatus), self.address).wake)

    def abort(self, reason: int) -> None:
        c_link.abort_queue(self.address, reason)

    def mark_released(self) -> None:
        cython.cast(cython.pointer(QueueStatus), self.address).maps = False

    def is_released(self) -> bool:
        return not cython.cast(cython.pointer(QueueStatus), self.address).maps

    def waits(self) -> list[tuple[int, int, bool, bool, int]]:
        """Of the lanes that have stood still for a moment: the peer, the tag, the kind of link, and a serial."""
        found = []
        for lane in range(c_link.MOST_LANES):
            wait = cython.cast(cython.pointer(QueueStatus), self.address).waits[lane]
            if wait.serial:
                found.append((wait.peer, wait.tag, wait.sends != 0, wait.collective != 0, wait.serial))
        return found

    def pulse(self) -> int:
        """It changes for as long as a waiting kernel is running."""
        lane: int
        times: int = 0
        for lane in range(c_link.MOST_LANES):
            times ^= cython.cast(cython.pointer(QueueStatus), self.address).waits[lane].time
        return times

    def is_woken(self) -> bool:
        return cython.cast(cython.pointer(QueueStatus), self.address).wake != 0

    def is_aborted(self) -> bool:
        return cython.cast(cython.pointer(QueueStatus), self.address).abort != 0

    def has_fault(self) -> bool:
        return cython.cast(cython.pointer(QueueStatus), self.address).fault != 0

    def has_disagreed(self) -> bool:
        return cython.cast(cython.pointer(QueueStatus), self.address).abort == c_link.DISAGREED

    def check(self, rank: int) -> None:
        """Raises a fault once, and an abort every time."""
        self.check_fault(rank)
        if reason := cython.cast(cython.pointer(QueueStatus), self.address).abort:
            self.has_told = True
            raise QueueError(MPI.ERR_OTHER, ABORTS[reason])

    def check_fault(self, rank: int) -> None:
        status = cython.cast(cython.pointer(QueueStatus), self.address)
        fault: int = status.fault
        # A kernel may have been writing its report while a peer, or another of its own threads, aborted the queue.
        if fault and not (fault == c_link.DISAGREEMENT and self.has_told):
            error = self._describe_fault(rank)
            if fault == c_link.DISAGREEMENT:  # the kernel may not have written that yet
                self.abort(c_link.DISAGREED)
                self.has_told = True
            status.fault = 0
            raise error

    def _describe_fault(self, rank: int) -> QueueError:
        c_link.acquire()
        status = cython.cast(cython.pointer(QueueStatus), self.address)
        sent = f"rank {status.peer} has sent {status.sent_length} bytes with tag {status.sent_tag} to rank {rank}"
        if status.fault == c_link.TOO_LONG:
            return QueueError(MPI.ERR_TRUNCATE, f"{sent}, whose receive has room for only {status.length}")
        if status.fault == c_link.WRONG_TAG:
            return QueueError(
                MPI.ERR_TAG,
                f"{sent}, whose next receive from it has {describe_tag(status.tag)}, so that message was dropped: on a "
                "queue, a peer's messages must be received in the order sent, except among the receives of one Waitall",
            )
        if status.fault == c_link.DISAGREEMENT:
            return QueueError(
                MPI.ERR_TRUNCATE,
                f"the ranks disagree on a collective's call, size, root, type or operation: in {name_of(status.tag)}, "
                f"rank {rank} has expected {status.length} bytes from rank {status.peer}, which has sent "
                f"{status.sent_length} in {name_of(status.sent_tag)}",
            )
        return QueueError(
            MPI.ERR_PENDING,
            f"a call of rank {rank}'s queue was skipped, since another was still unfinished: launch a graph only "
            "when none of the queue's requests is pending",
        )

    def close(self) -> None:
        region: Region | None = self.region
        self.region, self.address = None, _GONE
        if region is not None:
            disposal.regions.append(region)
