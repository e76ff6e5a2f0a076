# cython: language_level=3
"""Large pieces of host or device memory, and what another rank needs in order to map one."""

import itertools
import mmap
import os
import struct

import cython
from cython.cimports.gpumpi._memory import c_files
from cython.cimports.libc.errno import errno
from cython.cimports.libc.string import memcpy
from cython.cimports.posix import mman

from gpumpi._base.counters import counters
from gpumpi._base.settings import settings
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack
from gpumpi._device.gpu import Gpu

HUGE_PAGE = 2 << 20
SEGMENT_HANDLE = struct.Struct("<qqq32s8x")  # process id, descriptor, offset, name
# Negative, to stay apart from the driver's allocation ids.
identities = itertools.count(-1, -1)


def checked(result: int, action: str) -> int:
    if result < 0:
        raise OSError(errno, f"{action}: {os.strerror(errno)}")
    return result


def map_memory(size: int, flags: int, descriptor: int, offset: int) -> int:
    # Python's mmap would keep a descriptor open for each mapping, and there are many for each peer.
    address = mman.mmap(cython.NULL, size, mman.PROT_READ | mman.PROT_WRITE, flags, descriptor, offset)
    if address == mman.MAP_FAILED:
        raise OSError(errno, f"mapping {size} bytes: {os.strerror(errno)}")
    return cython.cast(cython.longlong, address)


def advise(address: int, size: int, advice: int) -> None:
    mman.madvise(cython.cast(cython.p_void, address), size, advice)


class SegmentFile:
    """Holds all segments of a process, so that they take one descriptor. No offset is used twice.

    It has no path: nothing outlives a killed job, and the size of /dev/shm is no limit.
    """

    name: bytes
    descriptor: int
    process: int
    size: int

    def __init__(self) -> None:
        self.name, self.process = f"gpumpi-{os.urandom(12).hex()}".encode(), os.getpid()
        self.descriptor = checked(c_files.create_memory_file(self.name), "memfd_create")
        os.fchmod(self.descriptor, 0o600)

    def extend(self, size: int) -> int:
        """Returns the offset of the new bytes. The GIL is kept, since `empty_pinned` takes no lock."""
        offset: int = self.size
        self.size += size + -size % mmap.PAGESIZE
        checked(c_files.ftruncate(self.descriptor, self.size), "growing the file of segments")
        return offset

    def release(self, offset: int, size: int) -> None:
        if os.getpid() == self.process:  # a forked child's copy is still its parent's memory
            c_files.punch_hole(self.descriptor, offset, size)


_segment_files: dict[int, SegmentFile] = {}  # by process, since a forked child needs its own


class Region:
    address: int
    size: int
    identity: int
    handle: bytes | None  # 64 bytes, if another process can map it
    lasting: bool  # it belongs to a pool with a limit, so no other limit counts its mappings
    is_virtual: bool  # its handle is one of `granules.py`
    gpu: Gpu | None  # whose memory it is; None for the host's
    pinned: bool
    refused_by: set[int] | None  # the ranks that could not map it

    def pin(self, gpu: Gpu | None) -> None:
        """Registers host memory with CUDA. If that is refused, it stays usable as pageable memory."""

    def register(self, gpu: Gpu) -> None:
        """For host memory that is of no use unless a kernel can reach it."""
        raise NotImplementedError

    def close(self) -> None:
        """Gives the memory back. With CUDA involved, this may wait for the whole device."""


class HostRegion(Region):
    registrar: Gpu | None
    refused: bool
    mapped_at: int
    mapped_size: int
    file: SegmentFile | None  # if it is a segment of this process
    offset: int

    def pin(self, gpu: Gpu | None) -> None:
        if gpu is None or self.pinned or self.refused or not settings.register:
            return
        try:
            self.register(gpu)
        except DeviceError as error:
            self.refused = not isinstance(error, HeldBack)
            counters.fall_back("registration", error)

    def register(self, gpu: Gpu) -> None:
        gpu.register(self.address, self.size)
        self.pinned, self.registrar = True, gpu

    def close(self) -> None:
        if self.registrar is not None:
            try:
                self.registrar.unregister(self.address)
            except DeviceError:  # CUDA may be gone already
                pass
        mman.munmap(cython.cast(cython.p_void, self.mapped_at), self.mapped_size)
        if self.file is not None:
            self.file.release(self.offset, self.size)


class DeviceRegion(Region):
    imported: bool

    def close(self) -> None:
        assert self.gpu is not None
        try:
            if self.imported:
                self.gpu.close(self.address)
            else:
                self.gpu.free(self.address)
        except DeviceError:
            pass


def _host_region(size: int, flags: int, descriptor: int, offset: int) -> HostRegion:
    region = HostRegion()
    region.address = region.mapped_at = map_memory(size, flags, descriptor, offset)
    region.size = region.mapped_size = size
    region.identity = next(identities)
    return region


def pageable_region(size: int) -> HostRegion:
    """Address space that costs memory only where it is written."""
    region = _host_region(size, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS | mman.MAP_NORESERVE, -1, 0)
    advise(region.address, size, mmap.MADV_NOHUGEPAGE)
    return region


def private_copy(region: Region) -> HostRegion:
    copy = pageable_region(region.size)
    memcpy(cython.cast(cython.p_void, copy.address), cython.cast(cython.p_void, region.address), region.size)
    return copy


def move_over(copy: HostRegion, region: Region) -> None:
    """The copy's pages take the place of the region's."""
    if c_files.move_pages(copy.address, region.address, region.size):
        raise OSError(errno, f"mremap: {os.strerror(errno)}")


def private_region(size: int) -> HostRegion:
    """On huge pages where the system allows: they are quicker to register, and for MPI to copy from."""
    region = _host_region(size + HUGE_PAGE, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
    region.address, region.size = region.address + -region.address % HUGE_PAGE, size
    advise(region.address, size, mmap.MADV_HUGEPAGE)
    return region


def shared_region(size: int) -> HostRegion:
    """A segment, which the other processes of the node can map."""
    file: SegmentFile = _segment_files.get(os.getpid()) or _segment_files.setdefault(os.getpid(), SegmentFile())
    offset: int = file.extend(size)
    region = _host_region(size, mman.MAP_SHARED | mman.MAP_POPULATE, file.descriptor, offset)
    region.file, region.offset = file, offset
    region.handle = SEGMENT_HANDLE.pack(file.process, file.descriptor, offset, file.name)
    return region


def open_segment(handle: bytes, size: int) -> HostRegion:
    # As C integers: formatting one of Python's would run signal handlers.
    process: int
    number: int
    process, number, offset, name = SEGMENT_HANDLE.unpack(handle)
    path = f"/proc/{process}/fd/{number}"
    # In another container that process id may belong to a stranger.
    if not os.readlink(path).startswith("/memfd:" + name.rstrip(b"\0").decode()):
        raise OSError(0, "the peer's process id means another process here")
    descriptor = os.open(path, os.O_RDWR)
    try:
        return _host_region(size, mman.MAP_SHARED | mman.MAP_POPULATE, descriptor, offset)
    finally:
        os.close(descriptor)


# A smaller allocation would share its block with the user's, and a peer would map those with it.
SMALLEST_EXPORT = 2 << 20


def device_region(gpu: Gpu, size: int) -> DeviceRegion:
    region = DeviceRegion()
    region.address, region.size, region.gpu, region.identity = gpu.allocate(size), size, gpu, next(identities)
    return region


def open_allocation(gpu: Gpu, handle: bytes, size: int) -> DeviceRegion:
    region = DeviceRegion()
    region.address, region.size, region.gpu, region.imported = gpu.open(handle), size, gpu, True
    return region
