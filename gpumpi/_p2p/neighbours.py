# cython: language_level=3
"""The GPUs of the node: which rank uses which, whether copies between two can be trusted, and what to unmap."""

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
from gpumpi._memory.exports import exports
from gpumpi._memory.regions import Region
from gpumpi._p2p.control import Control, control
from gpumpi._p2p.peers import Peer, Peers, peers
from gpumpi._p2p.record import Record

_job: Job = job
_control: Control = control
_copiers: Copiers = copiers
_peers: Peers = peers
PATTERN_SIZE = 64 << 10
_ECHO_SIZE: int = 1024  # behind the pattern, each rank of the node has so many bytes to write
LOST_DATA = "copies between the two GPUs lose data, as under an IOMMU"


def pattern_of(gpu_identity: int) -> bytes:
    return hashlib.shake_128(gpu_identity.to_bytes(8)).digest(PATTERN_SIZE)


class Objection:
    reason: str
    lasts: bool

    def __init__(self, reason: str, lasts: bool) -> None:
        self.reason, self.lasts = reason, lasts


class Neighbours:
    patterns: list[Region]  # this rank's
    opened: list[Region]  # other ranks', until the end: closing one waits for the whole device
    verdicts: dict[tuple[int, int], Objection | None]  # by the identities of a source GPU and one of ours

    def __init__(self) -> None:
        self.patterns, self.opened, self.verdicts = [], [], {}

    def _new_pattern(self, gpu: Gpu) -> Region | None:
        """Known bytes on our GPU, which a rank on another GPU reads before it trusts any other copy from there."""
        if len(_job.node_ranks) < 2 or not ("p2p" in settings.protocols or _job.aware):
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

    def announce_withdrawals(self) -> None:
        """The rounds seldom run on a rank that is idle, so this also sends what is left over."""
        exports.sweep()
        while exports.withdrawn:
            _control.record.begin(c_wire.UNMAP, 0, 0)
            _control.record.fields.where = exports.withdrawn.pop()
            for rank in _job.node_ranks if _job.tokens else ():
                _control.post(_peers.get(rank))
        _control.flush()

    def objection(self, peer: Peer, source: int, gpu: Gpu) -> Objection | None:
        """Why `gpu` must not use memory on the peer's GPU `source`. A handle may open though the copies go astray."""
        pair = source, gpu.identity
        if pair not in self.verdicts:
            if source not in peer.patterns:
                return Objection("the sender's GPU has not been announced yet", False)
            handle: bytes | None = peer.patterns[source]
            if handle is None:
                return Objection("the sender's GPU has no test pattern", True)
            try:
                region: Region = regions.open_allocation(gpu, handle, regions.SMALLEST_EXPORT)
            except DeviceError as error:
                if isinstance(error, HeldBack):
                    return Objection(error.args[0], False)
                return self.verdicts.setdefault(pair, Objection(error.args[0], True))
            self.opened.append(region)
            try:
                self.verdicts[pair] = None if self._is_sound(region, source, gpu) else Objection(LOST_DATA, True)
            except (DeviceError, MemoryError) as error:
                return Objection(error.args[0], False)
        return self.verdicts[pair]

    def _is_sound(self, region: Region, source: int, gpu: Gpu) -> bool:
        """Messages read the other GPU's memory, and collectives write it too."""
        copier: Copier = cython.cast(Copier, _copiers.find(gpu))
        buffer: Buffer = Buffer()
        buffer.set_contiguous(region.address, PATTERN_SIZE)
        if copier.copy_both_ways(buffer, bytearray(PATTERN_SIZE), True) != pattern_of(source):
            return False
        place: int = _job.node_ranks.index(_job.rank) % ((region.size - PATTERN_SIZE) // _ECHO_SIZE)
        echo: bytearray = bytearray(pattern_of(gpu.identity)[:_ECHO_SIZE])
        buffer.set_contiguous(region.address + PATTERN_SIZE + place * _ECHO_SIZE, _ECHO_SIZE)
        copier.copy_both_ways(buffer, echo, False)
        return copier.copy_both_ways(buffer, bytearray(_ECHO_SIZE), True) == echo

    def library_can_map(self, buffer: Buffer, ranks: list[int]) -> bool:
        """Whether a CUDA-aware library may have a device buffer for those other ranks of the node.

        Some take CUDA IPC for granted there, and end the job if the memory has no handle or that does not open.
        """
        peer: Peer
        gpu: Gpu | None = buffer.gpu
        if gpu is None or not ranks:
            return True
        for rank in ranks:
            peer = _peers.get(rank)
            if peer.gpu != gpu.identity and self.objection(peer, peer.gpu, gpu) is not None:
                return False
        return buffer.allocation_id != 0 and (exports.find(buffer) or exports.add(buffer)).has_handle()


neighbours = Neighbours()
