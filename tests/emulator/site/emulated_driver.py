"""The emulated driver from Python. Calls made here are neither counted nor made to fail."""

import contextlib
import ctypes
import functools

NOT_READY = 600
OUT_OF_MEMORY = 2

_library = ctypes.CDLL("libcuda.so.1")
_library.emulatorEntry.restype = ctypes.c_void_p


class DriverError(RuntimeError):
    def __init__(self, name, status):
        super().__init__(f"{name} failed with CUresult {status}")
        self.status = status


@functools.cache
def _entry(name):
    return ctypes.CFUNCTYPE(ctypes.c_int)(_library.emulatorEntry(name.encode()))


def status_of(name, *arguments):
    return _entry(name)(*[ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments])


def call(name, *arguments):
    if status := status_of(name, *arguments):
        raise DriverError(name, status)


def fetch(name, *arguments):
    """Call a function whose first parameter receives its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def calls(name="*"):
    """How often the product has called this driver function, or any."""
    return fetch("emulatorCalls", name.encode())


def injected():
    """How many calls have been made to fail so far."""
    return fetch("emulatorInjected")


@contextlib.contextmanager
def failing(name="*", *, nth=1, lasting=True, error=999):
    """Make the product's `nth` call of `name` from now on fail, and if `lasting` every later one. Does not nest."""
    call("emulatorFail", f"{name}@{nth}{'+' if lasting else ''}={error}".encode())
    try:
        yield
    finally:
        call("emulatorFail", b"")


def memory_info():
    """Free and total bytes of device memory."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


@contextlib.contextmanager
def memory_left(nbytes):
    """Let only `nbytes` more of device memory be allocated."""
    free, total = memory_info()
    call("emulatorLimitMemory", total - free + nbytes)
    try:
        yield
    finally:
        call("emulatorLimitMemory", total)


def close_gate(words, seconds, stream):
    """Hold `stream` until the 32-bit word at address `words` is set; after `seconds`, set the next word instead."""
    call("emulatorGate", words, ctypes.c_double(seconds), stream)
