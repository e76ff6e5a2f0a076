# cython: language_level=3
"""`aware`: both ends hand their device pointers to a CUDA-aware library, on the private communicator.

Such a library takes host memory at either end just as well, so an end that is strided or managed, or that it could not
map within a node, goes through a bounce buffer, as in `staged`.
"""

from gpumpi._buffers.buffer import Buffer
from gpumpi._core.job import Job, job
from gpumpi._device.gate import Gate, gate
from gpumpi._p2p.neighbours import neighbours
from gpumpi._p2p.peers import Peer
from gpumpi._p2p.protocols.protocol import Chunk
from gpumpi._p2p.protocols.staged import Staged

_gate: Gate = gate
_job: Job = job


class Aware(Staged):
    def suits(self, buffer: Buffer, peer: Peer) -> bool:
        return _job.aware

    def _takes_pointer(self, chunk: Chunk) -> bool:
        buffer: Buffer = chunk.buffer
        if chunk.peer.rank == _job.rank:  # Open MPI's ob1 would give the device pointer to memcpy
            return False
        if buffer.gpu is not None:
            buffer.gpu.adopt_thread()
        if not buffer.contiguous or buffer.managed or chunk.host_copy is not None or _gate.locked or _gate.cores_held:
            return False
        return not chunk.peer.same_node or neighbours.library_can_map(buffer, [chunk.peer.rank])

    def reserve(self, chunk: Chunk) -> bool:
        if not self._takes_pointer(chunk):
            return Staged.reserve(self, chunk)
        chunk.use_buffer()
        return True

    def receives_in_place(self, chunk: Chunk) -> bool:
        return self._takes_pointer(chunk)
