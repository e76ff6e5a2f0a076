# cython: language_level=3
"""The GPUs of the node: which rank uses which, and whether copies between two of them can be trusted."""

import hashlib

import cython
from cython.cimports.gpumpi._p2p import c_wire

from gpumpi._base.counters import counters
from gpumpi._base.settings import settings
from gpumpi._buffers.buffer import Buffer
from gpumpi._copying.copier import Copier, Copiers, copiers
from gpumpi._core.job import Job, job
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack
from gpumpi._device.gpu import Gpu
from gpumpi._memory import regions
from gpumpi._memory.regions import Region
from gpumpi._p2p.control import Control, control
from gpumpi._p2p.peers import Peer, Peers, peers
from gpumpi._p2p.protocols.protocol import Chunk
from gpumpi._p2p.record import Record

_job: Job = job
_control: Control = control
_copiers: Copiers = copiers
_peers: Peers = peers
PATTERN_SIZE = 64 << 10
LOST_DATA = "copies between the two GPUs lose data, as under an IOMMU"


def pattern_of(gpu_identity: int) -> bytes:
    return hashlib.shake_128(gpu_identity.to_bytes(8)).digest(PATTERN_SIZE)


class Neighbours:
    patterns: list[Region]  # this rank's
    opened: list[Region]  # other ranks', until the end: closing one waits for the whole device
    verdicts: dict[tuple[int, int], str | None]  # by the identities of a source GPU and one of ours

    def __init__(self) -> None:
        self.patterns, self.opened, self.verdicts = [], [], {}

    def _new_pattern(self, gpu: Gpu) -> Region | None:
        """Known bytes on our GPU, which a rank on another GPU reads before it trusts any other copy from there."""
        if len(_job.node_ranks) < 2 or "p2p" not in settings.protocols:
            return None
        data: bytes = pattern_of(gpu.identity)
        try:
            region: Region = regions.device_region(gpu, regions.SMALLEST_EXPORT)
            self.patterns.append(region)
            gpu.copy_and_wait(region.address, cython.cast(cython.longlong, cython.cast(cython.p_char, data)), len(data))
            region.handle = gpu.export(region.address)
        except DeviceError as error:
            counters.fall_back("test pattern", error)
            return None
        return region

    def announce(self, gpu: Gpu) -> None:
        """The GPU may be chosen long after the start, so the node's ranks hear of it only now."""
        peer: Peer
        record: Record = _control.record
        pattern: Region | None = self._new_pattern(gpu)
        # Unable to ask, assume the worse case, which costs little if it is wrong.
        gpu.contested = not _job.tokens and not gpu.hardware.under_mps
        for rank in _job.node_ranks:
            peer = _peers.get(rank)
            self._compare(peer, gpu)
            if rank == _job.rank:
                peer.gpu, peer.under_mps = gpu.identity, gpu.hardware.under_mps
                continue
            record.begin(c_wire.HELLO, 0, 0)
            if pattern is not None:
                record.put_region(pattern, pattern.address)
            record.fields.has_region, record.fields.region.gpu = True, gpu.identity
            record.fields.flag = gpu.hardware.under_mps
            _control.post(peer)
            peer.may_lack_hello = True
        _control.flush()

    def on_hello(self, record: Record, peer: Peer) -> None:
        peer.gpu, peer.under_mps = record.fields.region.gpu, record.fields.flag
        peer.patterns[peer.gpu] = record.fields.region.handle[:64] if record.fields.region.size else None
        for copier in _copiers.all:
            self._compare(peer, cython.cast(Copier, copier).gpu)

    def _compare(self, peer: Peer, gpu: Gpu) -> None:
        if peer.gpu == gpu.identity and peer.rank != _job.rank:
            gpu.contested |= not (peer.under_mps and gpu.hardware.under_mps)
            gpu.sharers += 1

    def objection(self, chunk: Chunk, gpu: Gpu) -> str | None:
        """Why `gpu` must not read a chunk that lies on another GPU. A handle may open though the copies go astray."""
        assert chunk.mapping is not None
        source: int = chunk.mapping.source_gpu
        pair = source, gpu.identity
        if pair not in self.verdicts:
            if source not in chunk.peer.patterns:
                return "the sender's GPU has not been announced yet"
            handle: bytes | None = chunk.peer.patterns[source]
            if handle is None:
                chunk.unreachable = True
                return "the sender's GPU has no test pattern"
            try:
                region: Region = regions.open_allocation(gpu, handle, regions.SMALLEST_EXPORT)
            except DeviceError as error:
                chunk.unreachable = not isinstance(error, HeldBack)
                return error.args[0]
            self.opened.append(region)
            try:
                self.verdicts[pair] = None if self._read(region, gpu) == pattern_of(source) else LOST_DATA
            except (DeviceError, MemoryError) as error:
                return error.args[0]
        chunk.unreachable = self.verdicts[pair] is not None
        return self.verdicts[pair]

    def _read(self, region: Region, gpu: Gpu) -> bytes:
        buffer: Buffer = Buffer()
        buffer.set_contiguous(region.address, PATTERN_SIZE)
        return cython.cast(Copier, _copiers.find(gpu)).read_both_ways(buffer)


neighbours = Neighbours()
