"""Finds and loads NCCL. It needs no bindings, since the few functions in use have had one form in all of version 2."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpumpi._device.cuda import DeviceError

NAME = "libnccl.so.2"
NOT_INSTALLED = "NCCL is not installed"
RDMA_DEVICES = Path("/sys/class/infiniband")


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def has_fast_network() -> bool:
    """Over plain sockets, NCCL has no advantage that would pay for its start and its memory."""
    plugin, folders = os.environ.get("NCCL_NET_PLUGIN"), os.environ.get("LD_LIBRARY_PATH", "").split(":")
    if plugin != "none" and (plugin or any(os.path.exists(f"{each}/libnccl-net.so") for each in folders if each)):
        return True
    with suppress(OSError):
        return os.environ.get("NCCL_IB_DISABLE") != "1" and any(RDMA_DEVICES.iterdir())
    return False


def open_library() -> ctypes.CDLL:
    """A process can have only one. The wheel's comes before the system's, since a later PyTorch expects that one."""
    with suppress(OSError):
        return ctypes.CDLL(NAME, os.RTLD_NOLOAD)
    wheel = next(filter(os.path.exists, (Path(folder, "nvidia/nccl/lib", NAME) for folder in sys.path)), None)
    try:
        return ctypes.CDLL(str(wheel or NAME))
    except OSError as error:
        raise DeviceError(NOT_INSTALLED if str(error).startswith(NAME) else str(error)) from None


class Nccl:
    def __init__(self) -> None:
        self.library, version = open_library(), ctypes.c_int()
        self.library.ncclGetErrorString.restype = ctypes.c_char_p
        self.check(self.library.ncclGetVersion(ctypes.byref(version)), "ncclGetVersion")
        self.version = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"

    def address(self, name: str) -> int:
        return ctypes.cast(self.library[name], ctypes.c_void_p).value or 0

    def check(self, code: int, action: str) -> None:
        if code:
            raise DeviceError(f"{action} failed with {self.library.ncclGetErrorString(code).decode()}")

    def unique_id(self) -> bytes:
        unique = UniqueId()
        self.check(self.library.ncclGetUniqueId(ctypes.byref(unique)), "ncclGetUniqueId")
        return bytes(unique)

    def connect(self, unique_id: bytes, rank: int, size: int) -> int:
        """On the current GPU. It returns once all ranks have come."""
        handle, unique = ctypes.c_void_p(), UniqueId.from_buffer_copy(unique_id)
        self.check(self.library.ncclCommInitRank(ctypes.byref(handle), size, unique, rank), "ncclCommInitRank")
        return handle.value or 0

    def check_health(self, handle: int) -> None:
        code = ctypes.c_int()
        self.check(
            self.library.ncclCommGetAsyncError(ctypes.c_void_p(handle), ctypes.byref(code)) or code.value, "NCCL"
        )

    def abort(self, handle: int, seconds: int) -> None:
        """It ends the kernels at once, but returns only when no graph holds one. So it is given up after `seconds`.

        Python would start no thread at its exit.
        """
        libc, thread, function = ctypes.CDLL(None), ctypes.c_ulong(), self.library.ncclCommAbort
        if libc.pthread_create(ctypes.byref(thread), None, function, ctypes.c_void_p(handle)):
            return
        if libc.pthread_timedjoin_np(
            thread, None, (ctypes.c_long * 2)(*divmod(time.time_ns() + seconds * 10**9, 10**9))
        ):
            libc.pthread_detach(thread)


@cache
def load() -> Nccl:
    return Nccl()
