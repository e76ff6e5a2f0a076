# cython: language_level=3
"""Other ranks' memory: the key that names a region, the check of a pair of GPUs, and the cache of mappings.

A region is opened once, and closed when its owner says so.
"""

import hashlib

import cython
from cython.cimports.gpumpi._base.c_task import address_of
from cython.cimports.gpumpi._device import c_pieces
from cython.cimports.gpumpi._device.c_pieces import Piece
from cython.cimports.gpumpi._memory.c_key import RegionKey
from cython.cimports.libc.string import memcpy, memset

from gpumpi._base.counters import Counters, counters
from gpumpi._base.settings import settings
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack, gate
from gpumpi._device.gpu import Gpu, PieceList, identity_of
from gpumpi._device.topology import beyond_host_bridge
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.exports import exports
from gpumpi._memory.granules import open_granules
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import pools
from gpumpi._memory.regions import Region

KEY_SIZE = cython.sizeof(RegionKey)
_MOST_MAPPINGS: int = 1024
# After so many sweeps without a use, a mapping makes way for others.
_IDLE_SWEEPS: int = 8
_PATTERN_SIZE: int = 64 << 10
_ECHO_SIZE: int = 1024  # behind the pattern, each rank of the node has so many bytes to write
_LOST_DATA: str = "copies between the two GPUs lose data, as under an IOMMU"
_HOST_BRIDGE: str = "the two GPUs have no NVLink and no common PCIe switch, so host memory is quicker"
_counters: Counters = counters


def write_key(region: Region, address: int) -> None:
    assert region.handle is not None
    key = cython.cast(cython.pointer(RegionKey), address)
    key.identity, key.address, key.size, key.lasting = region.identity, region.address, region.size, region.lasting
    key.gpu, key.is_virtual = 0 if region.gpu is None else region.gpu.identity, region.is_virtual
    memcpy(key.handle, cython.cast(cython.p_char, region.handle), cython.sizeof(key.handle))


def key_of(region: Region) -> bytes:
    """For a key that travels in a message of MPI's."""
    key = cython.declare(RegionKey)
    write_key(region, address_of(key))
    return cython.cast(cython.p_char, cython.address(key))[: cython.sizeof(RegionKey)]


def start_of(data: bytes | bytearray) -> int:
    return cython.cast(cython.longlong, cython.cast(cython.p_char, data))


def open_region(address: int, gpu: Gpu | None) -> Region:
    """By the key at that address, for a caller that has to choose when it is closed. It bypasses the cache."""
    key = cython.cast(cython.pointer(RegionKey), address)
    handle: bytes = key.handle[: cython.sizeof(key.handle)]
    if not key.gpu:
        return regions.open_segment(handle, key.size)
    assert gpu is not None
    return open_granules(gpu, handle, key.size) if key.is_virtual else regions.open_allocation(gpu, handle, key.size)


def _pattern_of(gpu_identity: int) -> bytes:
    return hashlib.shake_128(gpu_identity.to_bytes(8)).digest(_PATTERN_SIZE)


def _copy_both_ways(gpu: Gpu, to: int, source: int, length: int) -> None:
    """Half by a copy engine, and half by the kernel."""
    piece = cython.declare(Piece)
    pieces: PieceList = PieceList()
    by_engine: int = length // 2 if gpu.missing_kernel is None else length
    gpu.copy_and_wait(to, source, by_engine)
    if by_engine < length:
        memset(cython.address(piece), 0, cython.sizeof(Piece))
        piece.base, piece.block = source, length
        pieces.reserve(1)
        rest: int = length - by_engine
        c_pieces.append_range(cython.address(pieces.pieces), cython.address(piece), by_engine, rest, to + by_engine, 1)
        gpu.launch(pieces, gpu.service_stream, 0, 0, 0)
        gpu.synchronize(gpu.service_stream)


def _holds(gpu: Gpu, address: int, expected: bytes, scratch: int) -> bool:
    found: bytearray = bytearray(len(expected))
    _copy_both_ways(gpu, scratch, address, len(expected))
    gpu.copy_and_wait(start_of(found), scratch, len(expected))
    return found == expected


class Objection:
    reason: str
    lasts: bool

    def __init__(self, reason: str, lasts: bool) -> None:
        self.reason, self.lasts = reason, lasts


class Pairs:
    """A handle may open though the copies go astray. So a GPU reads known bytes on another before it trusts that."""

    patterns: dict[Gpu, Region]  # this rank's
    keys: dict[tuple[int, int], bytes | None]  # of other ranks' patterns, by the rank and the identity of its GPU
    opened: list[Region]  # those, until the end: closing one waits for the whole device
    verdicts: dict[tuple[int, int], Objection | None]  # by the identities of a source GPU and one of ours
    place: int  # this rank's on its node

    def __init__(self) -> None:
        self.patterns, self.keys, self.opened, self.verdicts = {}, {}, [], {}

    def pattern_on(self, gpu: Gpu) -> Region:
        if gpu not in self.patterns:
            for uuid in beyond_host_bridge(gpu.hardware.uuid) if "shared" in settings.protocols else ():
                self.verdicts[identity_of(uuid), gpu.identity] = Objection(_HOST_BRIDGE, True)
            self.patterns[gpu] = regions.device_region(gpu, regions.SMALLEST_EXPORT)
        region: Region = self.patterns[gpu]
        if region.handle is None:
            data: bytes = _pattern_of(gpu.identity)
            gpu.copy_and_wait(region.address, start_of(data), len(data))
            region.handle = gpu.export(region.address)
        return region

    def learn(self, rank: int, address: int, place: int) -> None:
        """The key at that address names a rank's pattern, or only its GPU."""
        key = cython.cast(cython.pointer(RegionKey), address)
        self.keys[rank, key.gpu] = cython.cast(cython.p_char, key)[: cython.sizeof(RegionKey)] if key.size else None
        self.place = place

    def objection(self, rank: int, source: int, gpu: Gpu) -> Objection | None:
        """Why `gpu` must not use memory on that rank's GPU `source`."""
        if source == gpu.identity:
            return None
        pair = source, gpu.identity
        if pair not in self.verdicts:
            if (rank, source) not in self.keys:
                return Objection("the sender's GPU has not been announced yet", False)
            key: bytes | None = self.keys[rank, source]
            if key is None:
                return Objection("the sender's GPU has no test pattern", True)
            try:
                region: Region = open_region(start_of(key), gpu)
            except DeviceError as error:
                if isinstance(error, HeldBack):
                    return Objection(error.args[0], False)
                return self.verdicts.setdefault(pair, Objection(error.args[0], True))
            self.opened.append(region)
            try:
                self.verdicts[pair] = None if self._is_sound(region, source, gpu) else Objection(_LOST_DATA, True)
            except (DeviceError, MemoryError) as error:
                return Objection(error.args[0], False)
        return self.verdicts[pair]

    def _is_sound(self, region: Region, source: int, gpu: Gpu) -> bool:
        """Messages read the other GPU's memory, and collectives and queues write it too."""
        echo: bytes = _pattern_of(gpu.identity)[:_ECHO_SIZE]
        address: int = region.address + _PATTERN_SIZE + self.place * _ECHO_SIZE % (region.size - _PATTERN_SIZE)
        scratch: Slot = pools.for_kernel(_PATTERN_SIZE, gpu)
        try:
            if not _holds(gpu, region.address, _pattern_of(source), scratch.address):
                return False
            gpu.copy_and_wait(scratch.address, start_of(echo), _ECHO_SIZE)
            _copy_both_ways(gpu, address, scratch.address, _ECHO_SIZE)
            return _holds(gpu, address, echo, scratch.address + _ECHO_SIZE)
        finally:
            scratch.release()


pairs = Pairs()


class Mapping:
    """One region of one peer. It is opened only when a chunk in it is really read."""

    key: RegionKey
    rank: int
    dead: bool
    local: bool  # the peer is this very process
    region: Region | None
    failure: str | None
    refused: bool  # that failure will not pass
    distrusted: bool  # since it is that of the pair of GPUs
    users: int
    idle_sweeps: int

    def bars_others(self) -> bool:
        """Whether its refusal holds for the peer's other regions too.

        One of the user's allocations may fail to open where the next does not. So may any region at whose address the
        MPI library still has freed memory mapped.
        """
        return self.distrusted or (self.refused and self.key.lasting != 0 and not self.has_collided())

    def has_collided(self) -> bool:
        return "ALREADY_MAPPED" in str(self.failure)

    def release(self) -> None:
        self.users -= 1
        self.idle_sweeps = 0


def _index_of(rank: int, identity: int) -> int:
    return (identity << 24) + rank


def _dead_bytes() -> int:
    return sum([region.size for region in disposal.regions if region.gpu is not None])


class Mappings:
    by_index: dict[int, Mapping]
    transient: int  # how many are not lasting
    open_count: int
    has_dead: bool  # that should not wait for the next sweep

    def __init__(self) -> None:
        self.by_index = {}

    def use(self, rank: int, address: int) -> Mapping:
        """The entry for the peer's region whose key is at that address, to be released."""
        key = cython.cast(cython.pointer(RegionKey), address)
        mapping: Mapping | None = self.by_index.get(_index_of(rank, key.identity))
        if mapping is None:
            mapping = Mapping()
            mapping.key, mapping.rank = key[0], rank
            if key.gpu and not key.lasting and not key.is_virtual:  # whose regions may share granules
                self._bury_overlapped(mapping)
            self.by_index[_index_of(rank, key.identity)] = mapping
            self.transient += not key.lasting
        elif key.is_virtual:  # its handle holds for one call
            mapping.key = key[0]
        mapping.users += 1
        return mapping

    def bury(self, rank: int, identity: int) -> None:
        mapping: Mapping | None = self.by_index.get(_index_of(rank, identity))
        if mapping is not None:
            mapping.dead = True

    def _bury_overlapped(self, new: Mapping) -> None:
        """Of two allocations in one place, the peer has freed the earlier. A queue may tell of that one last."""
        old: Mapping
        for old in self.by_index.values():
            if old.rank == new.rank and -old.key.size < old.key.address - new.key.address < new.key.size:
                earlier: Mapping = old if old.key.identity < new.key.identity else new
                earlier.dead = self.has_dead = True

    def open(self, mapping: Mapping, gpu: Gpu | None) -> Region | None:
        """The region as `gpu` (or the CPU alone) can reach it, or None, with the reason in `failure`."""
        if mapping.region is None and not mapping.refused:
            self._map(mapping, gpu)
        elif mapping.region is not None and mapping.key.gpu and mapping.region.gpu is not gpu:
            mapping.failure = "the memory is mapped for another GPU of this rank"
            return None
        else:
            _counters.mapping_hits += not mapping.refused
        if mapping.region is not None:
            mapping.region.pin(gpu)
        return mapping.region

    def _map(self, mapping: Mapping, gpu: Gpu | None) -> None:
        objection: Objection | None
        if gpu is not None and mapping.key.gpu and (objection := pairs.objection(mapping.rank, mapping.key.gpu, gpu)):
            mapping.failure, mapping.refused, mapping.distrusted = objection.reason, objection.lasts, objection.lasts
            return
        if not mapping.key.lasting and self.transient > _MOST_MAPPINGS:
            mapping.failure = f"more than {_MOST_MAPPINGS} allocations are mapped"
            return
        if gpu is not None and not mapping.key.lasting and _dead_bytes() > exports.budget_of(gpu).limit:
            mapping.failure = "freed allocations are still mapped, since this rank's GPU has not been idle"
            return
        # A small allocation collides with the mapping of a freed one in its place, but only until that is closed.
        may_pass: bool = self._has_some_to_close()
        try:
            if mapping.local and mapping.key.gpu:  # CUDA does not open a process's own handles
                mapping.region = Region()
                mapping.region.address, mapping.region.gpu = mapping.key.address, gpu
            else:
                mapping.region = open_region(address_of(mapping.key), gpu)
        except (DeviceError, OSError) as error:
            # Without the path, which would make every failure a reason of its own.
            kind: str = "granules" if mapping.key.is_virtual else "segment"
            mapping.failure = f"{kind} not opened: {error.strerror}" if isinstance(error, OSError) else error.args[0]
            passes: bool = isinstance(error, HeldBack) or (may_pass and mapping.has_collided())
            mapping.refused = not passes and not mapping.key.is_virtual
            return
        self.open_count += 1
        _counters.mappings_opened += 1

    def _has_some_to_close(self) -> bool:
        mapping: Mapping
        for mapping in self.by_index.values():
            if mapping.dead and mapping.region is not None:
                return True
        return bool(disposal.regions or gate.waiters)

    def _forget(self, mapping: Mapping) -> None:
        del self.by_index[_index_of(mapping.rank, mapping.key.identity)]
        self.transient -= not mapping.key.lasting
        if mapping.region is not None:
            disposal.regions.append(mapping.region)
            self.open_count -= 1

    def sweep(self, ages: bool) -> None:
        """Leaves the unused ones to the disposal that are dead, or else idle and too many."""
        mapping: Mapping
        self.has_dead = False
        for mapping in list(self.by_index.values()):
            mapping.idle_sweeps += ages and not mapping.users and not mapping.key.lasting
            makes_way: bool = mapping.idle_sweeps > _IDLE_SWEEPS and self.transient > _MOST_MAPPINGS
            if not mapping.users and (mapping.dead or makes_way):
                self._forget(mapping)

    def discard_all(self) -> None:
        mapping: Mapping
        for mapping in list(self.by_index.values()):
            if not mapping.users:
                self._forget(mapping)


mappings = Mappings()
