# cython: language_level=3
"""With GDRCopy the library's CPU reads and writes device memory itself, sooner than any copy by the GPU can start.

So a short blocking message gives the library the array. Nonblocking ones gain more from their batches.
"""

from gpumpi._base.settings import ALWAYS_EAGER
from gpumpi._buffers.buffer import Buffer
from gpumpi._core.job import Job, job
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import Gate, gate
from gpumpi._p2p.neighbours import Neighbours, neighbours
from gpumpi._p2p.peers import Peer
from gpumpi._p2p.protocols.protocol import Protocol
from gpumpi._p2p.protocols.registry import PROTOCOLS

_gate: Gate = gate
_job: Job = job
_neighbours: Neighbours = neighbours
_aware: Protocol = next(each for each in PROTOCOLS if each.name == "aware")
_ALWAYS_EAGER: int = ALWAYS_EAGER


def library_takes(buffer: Buffer, receiver: Peer | None) -> bool:
    """Now, since the buffer's stream is idle. Beside a queue, a library that turned to CUDA after all might block."""
    if buffer.gpu is None or buffer.nbytes > _ALWAYS_EAGER or not buffer.contiguous or buffer.managed:
        return False
    # GDRCopy pins the same plain allocations that have an IPC handle.
    rank: int = receiver.rank if receiver is not None and receiver.same_node else _job.rank
    if not _aware.allowed or _gate.has_queues or not _neighbours.library_can_map(buffer, [rank]):
        return False
    try:
        buffer.gpu.adopt_thread()
        return buffer.stream == buffer.gpu.service_stream or buffer.gpu.is_idle(buffer.stream)
    except DeviceError:
        return False
