# cython: language_level=3
"""Virtual memory, as in PyTorch's expandable segments: a range of addresses with granules of device memory behind it.

It has no IPC handle. Each granule is exported as a file descriptor, which the other process copies with `pidfd_getfd`.
An open descriptor keeps freed memory alive, and a process may have few. So they are only lent,
for one call.
"""

import os
import struct
import threading

from cython.cimports.gpumpi._memory import c_files
from cython.cimports.posix import unistd

from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import HeldBack, gate
from gpumpi._device.gpu import Gpu, Place, gpus
from gpumpi._memory.regions import Region, checked

Granule = tuple[int, int, int]  # its address, its size, and the driver's identity, which is never reused
HANDLE = struct.Struct("<qq48x")  # process id, and the descriptor of a file of entries, or -1
ENTRY = struct.Struct("<qq")  # a granule's descriptor and size
NOT_LENT = "the granules' descriptors were not lent"
_MOST_GRANULES: int = 128
# A fork waits for it, so that the child has no descriptor but those of the loans, which it closes.
fork_lock = threading.RLock()


def granules_under(gpu: Gpu, low: int, high: int) -> tuple[Granule, ...]:
    """None at all, if they are too many or not all that GPU's."""
    size: int
    found: list[Granule] = []
    place: Place = Place()
    try:
        while low < high:
            gpus.locate(low, place)
            if place.gpu is not gpu or len(found) == _MOST_GRANULES:
                return ()
            low, size = gpu.range_at(low)
            found.append((low, size, place.allocation_id))
            low += size
    except (DeviceError, BufferError):
        return ()
    return tuple(found)


class Loan(Region):
    """The same memory as another region, with a handle that holds until it is closed."""

    descriptors: list[int]
    listing: int

    def __init__(self, region: Region, granules: tuple[Granule, ...]) -> None:
        assert region.gpu is not None
        self.address, self.size, self.identity, self.gpu = region.address, region.size, region.identity, region.gpu
        self.is_virtual, self.descriptors, entries = True, [], b""
        self.listing = checked(c_files.create_memory_file(b"gpumpi-granules"), "memfd_create")
        _loans.append(self)
        try:
            for address, size, _ in granules:
                with fork_lock:
                    self.descriptors.append(region.gpu.export_granule(address))
                entries += ENTRY.pack(self.descriptors[-1], size)
            os.write(self.listing, entries)
        except BaseException:
            self.close()
            raise
        self.handle = HANDLE.pack(os.getpid(), self.listing)

    def close(self) -> None:
        if self in _loans:
            _loans.remove(self)
            for descriptor in (self.listing, *self.descriptors):
                unistd.close(descriptor)  # which keeps the GIL, so that no thread forks in between


_loans: list[Loan] = []


def close_loans() -> None:
    fork_lock.release()
    while _loans:
        _loans[-1].close()


os.register_at_fork(before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=close_loans)


def try_export(gpu: Gpu, address: int) -> None:
    with fork_lock:
        os.close(gpu.export_granule(address))


def may_lend(count: int) -> bool:
    """All loans together have no more descriptors than the two arrays of one call may."""
    return count + sum([len(loan.descriptors) for loan in _loans]) <= 2 * _MOST_GRANULES


def is_lent(identity: int) -> bool:
    return identity in [loan.identity for loan in _loans]


class Imported(Region):
    mapped: int  # so many of its bytes

    def close(self) -> None:
        assert self.gpu is not None
        try:
            self.gpu.unreserve(self.address, self.size, self.mapped)
        except DeviceError:
            pass


def _map_all(region: Imported, process: int, listing: int) -> None:
    assert region.gpu is not None
    descriptor: int = checked(c_files.copy_descriptor(process, listing), "pidfd_getfd")
    try:
        entries: bytes = os.pread(descriptor, _MOST_GRANULES * ENTRY.size, 0)
    finally:
        os.close(descriptor)
    for theirs, size in ENTRY.iter_unpack(entries):
        descriptor = checked(c_files.copy_descriptor(process, theirs), "pidfd_getfd")
        try:
            region.gpu.map_granule(descriptor, region.address + region.mapped, size)
            region.mapped += size
        finally:
            os.close(descriptor)
    region.gpu.allow_access(region.address, region.size)


def open_granules(gpu: Gpu, handle: bytes, size: int) -> Region:
    """The peer's control block has been opened by the same process id, so that is no stranger's."""
    process_id, listing = HANDLE.unpack(handle)
    gate.pass_through("cuMemImportFromShareableHandle")
    if listing < 0:
        raise HeldBack(NOT_LENT)
    region: Imported = Imported()
    region.gpu, region.size = gpu, size
    process: int = checked(c_files.open_process(process_id), "pidfd_open")
    try:
        region.address = gpu.reserve(size)
        with fork_lock:
            _map_all(region, process, listing)
    except BaseException:
        if region.address:
            region.close()
        raise
    finally:
        os.close(process)
    return region
