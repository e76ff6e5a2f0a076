"""Finds the NVRTC that suits the driver and the GPU. NVIDIA's bindings take the first that they come across."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from gpumpi._device.cuda import DeviceError

OLDEST_MAJOR = 12


class Nvrtc:
    def __init__(self, path: str) -> None:
        # NVRTC asks for these by name at its first compilation, and some of NVIDIA's wheels do not look beside it.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*") if "/" in path else ():
            ctypes.CDLL(str(builtins))
        self.library = ctypes.CDLL(path)
        self.library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self.call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self.call("nvrtcGetSupportedArchs", architectures)
        self.version, self.architectures = f"{major.value}.{minor.value}", set(architectures)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            raise DeviceError(f"NVRTC failed with {self.library.nvrtcGetErrorString(code).decode()}")

    def log_of(self, program: ctypes.c_void_p) -> str:
        size = ctypes.c_size_t()
        self.call("nvrtcGetProgramLogSize", program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        self.call("nvrtcGetProgramLog", program, log)
        return log.value.decode(errors="replace").strip()

    def compile(self, name: str, source: bytes, headers: Mapping[str, bytes], architecture: int) -> bytes:
        program, size, strings = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_char_p * len(headers)
        texts, names = strings(*headers.values()), strings(*map(str.encode, headers))
        self.call("nvrtcCreateProgram", ctypes.byref(program), source, name.encode(), len(headers), texts, names)
        try:
            option = ctypes.c_char_p(f"--gpu-architecture=sm_{architecture}".encode())
            try:
                self.call("nvrtcCompileProgram", program, 1, ctypes.byref(option))
            except DeviceError as error:
                raise DeviceError(f"{error} on {name}:\n{self.log_of(program)}") from None
            self.call("nvrtcGetCUBINSize", program, ctypes.byref(size))
            image = ctypes.create_string_buffer(size.value)
            self.call("nvrtcGetCUBIN", program, image)
        finally:
            self.library.nvrtcDestroyProgram(ctypes.byref(program))
        return image.raw


def places(major: int) -> Iterator[str]:
    name = f"libnvrtc.so.{major}"
    for distribution in ("nvidia-cuda-nvrtc", f"nvidia-cuda-nvrtc-cu{major}"):
        with suppress(metadata.PackageNotFoundError):
            yield from (str(file.locate()) for file in metadata.files(distribution) or () if file.name == name)
    # The bindings search conda's and CUDA's own folders. What they have loaded is then found by its name.
    with suppress(RuntimeError, OSError):
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    yield name


@cache
def find_nvrtc(architecture: int, driver_version: int) -> Nvrtc:
    """A driver loads no code from a later major version, and each such version drops old GPUs."""
    unsuitable = set()
    for major in range(driver_version // 1000, OLDEST_MAJOR - 1, -1):
        for path in places(major):
            with suppress(OSError):
                found = Nvrtc(path)
                if architecture in found.architectures:
                    return found
                unsuitable.add(found.version)
    cause = f"NVRTC {' and '.join(sorted(unsuitable))} cannot compile for sm_{architecture}"
    extra = "cuda13" if driver_version >= 13000 and architecture >= 75 else "cuda12"
    raise DeviceError(f"{cause if unsuitable else 'NVRTC could not be loaded'}: install gpumpi[{extra}]")
