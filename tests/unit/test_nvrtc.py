"""Choosing among the NVRTCs that are installed."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gpumpi._device.cuda import DeviceError
from gpumpi._device.kernels import compiler, nvrtc

VERSIONS = {12: ("12.9", {70, 90}), 13: ("13.0", {75, 90})}


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(*majors):
        def load(major):
            if major not in majors:
                raise OSError("not found")
            version, architectures = VERSIONS[major]
            return SimpleNamespace(version=version, architectures=architectures, compile=lambda *_: version.encode())

        monkeypatch.setattr(nvrtc, "Nvrtc", load)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "places", lambda major: [major])
    monkeypatch.setattr(compiler, "find_nvrtc", nvrtc.find_nvrtc.__wrapped__)
    return install


@pytest.mark.parametrize(
    "architecture, driver, expected", [(90, 13000, b"13.0"), (90, 12080, b"12.9"), (70, 13000, b"12.9")]
)
def test_with_both_installed_the_driver_and_the_gpu_decide(install, architecture, driver, expected):
    install(12, 13)
    assert compiler.image_of("copy.cu", architecture, driver) == expected


def test_one_nvrtcs_image_is_not_taken_for_anothers(install):
    for major in (12, 13, 12):
        install(major)
        assert compiler.image_of("copy.cu", 90, 13000) == VERSIONS[major][0].encode()


@pytest.mark.parametrize(
    "architecture, driver, message",
    [(70, 13000, r"13.0 cannot compile for sm_70: install gpumpi\[cuda12"), (90, 12080, r"loaded: install .*cuda12")],
)
def test_the_error_names_the_extra_that_would_do(install, architecture, driver, message):
    install(13)
    with pytest.raises(DeviceError, match=message):
        compiler.image_of("copy.cu", architecture, driver)


def test_the_builtins_beside_a_wheels_library_are_loaded_before_it(monkeypatch, tmp_path):
    loaded, builtins = [], tmp_path / "libnvrtc-builtins.so.13.0"
    builtins.touch()
    monkeypatch.setattr(nvrtc.ctypes, "CDLL", lambda path: loaded.append(str(path)) or Mock())
    monkeypatch.setattr(nvrtc.Nvrtc, "call", Mock())
    nvrtc.Nvrtc(str(tmp_path / "libnvrtc.so.13"))
    assert loaded == [str(builtins), str(tmp_path / "libnvrtc.so.13")]


def test_a_failed_compilation_gives_the_compilers_log():
    with pytest.raises(DeviceError, match=r'(?s)faulty.cu\(1\).*"nowhere" is undefined'):
        nvrtc.find_nvrtc(90, 13000).compile("faulty.cu", b"__global__ void f() { nowhere(); }", {}, 90)
