"""Telling whether a library is CUDA-aware, on mocked libraries. A false yes would be a segfault."""

import ctypes
from types import SimpleNamespace

import pytest

from gpumpi._base.settings import Settings
from gpumpi._library import awareness

OPEN_MPI, MPICH = "Open MPI v5.0.3, package: Open MPI", "MPICH Version: 4.3.0"
CRAY = "MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)"
MVAPICH, INTEL = "MVAPICH2 Version      :\t2.3.7", "Intel(R) MPI Library 2021.11 for Linux* OS"
UCX = "7f00-7f10 r-xp 0 08:01 1 /usr/lib/libucp.so.0.0.0\n"
UCX_WITH_CUDA = UCX + "7f20-7f30 r-xp 0 08:01 2 /usr/lib/ucx/libuct_cuda.so.0.0.0\n"


@pytest.fixture
def detect(monkeypatch):
    def detect(version, query=None, opal=None, maps="", setting=None, gpu_query=None, **variables):
        symbols = {}
        if gpu_query is not None:
            own = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int))(gpu_query)
            symbols["MPIX_GPU_query_support"] = ctypes.cast(own, ctypes.c_void_p).value
        if query is not None:
            function = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: query)
            symbols["MPIX_Query_cuda_support"] = ctypes.cast(function, ctypes.c_void_p).value
        if opal is not None:
            switch = ctypes.c_bool(opal)
            symbols["opal_cuda_support"] = ctypes.addressof(switch)
        monkeypatch.setattr(awareness, "find_symbol", lambda name: symbols.get(name, 0))
        monkeypatch.setattr(awareness, "MPI", SimpleNamespace(Get_library_version=lambda: version))
        monkeypatch.setattr(awareness, "Path", lambda _: SimpleNamespace(read_text=lambda: maps))
        monkeypatch.setattr(awareness, "os", SimpleNamespace(environ=variables))
        monkeypatch.setattr(awareness, "settings", Settings(cuda_aware=setting))
        return awareness.cuda_support.__wrapped__()

    return detect


@pytest.mark.parametrize(
    "version, library",
    [
        (MPICH, {}),
        (OPEN_MPI, {}),
        (OPEN_MPI, {"opal": True}),
        (OPEN_MPI, {"maps": UCX_WITH_CUDA}),
        (OPEN_MPI, {"maps": UCX_WITH_CUDA, "UCX_TLS": "self,sm,cuda"}),
        (OPEN_MPI, {"maps": UCX_WITH_CUDA, "UCX_TLS": "^tcp"}),
        (OPEN_MPI, {"maps": UCX_WITH_CUDA, "UCX_TLS": "^cuda_ipc"}),
        (OPEN_MPI, {"maps": UCX_WITH_CUDA, "UCX_TLS": "rc,cuda_copy"}),
        (OPEN_MPI, {"maps": UCX, "OMPI_MCA_pml": "ob1"}),
        (CRAY, {"MPICH_GPU_SUPPORT_ENABLED": "1"}),
        (MVAPICH, {"MV2_USE_CUDA": "1"}),
        (INTEL, {"I_MPI_OFFLOAD": "2"}),
    ],
)
def test_aware(detect, version, library):
    support = detect(version, query=1, **library)
    assert support.aware and "reports CUDA support" in support.reason


@pytest.mark.parametrize(
    "version, library, reason",
    [
        ("Some MPI 1.0", {}, "has no MPIX_Query_cuda_support"),
        (MPICH, {"query": 0}, "reports no CUDA support"),
        (MPICH, {"query": -1}, "reports no CUDA support"),
        (OPEN_MPI, {"query": 0, "opal": True}, "reports no CUDA support"),
        (OPEN_MPI, {"query": 1, "opal": False}, "opal_cuda_support is off"),
        (OPEN_MPI, {"query": 1, "maps": UCX}, "UCX"),
        (OPEN_MPI, {"query": 1, "maps": UCX_WITH_CUDA, "UCX_TLS": "self,sm"}, "UCX"),
        (OPEN_MPI, {"query": 1, "maps": UCX_WITH_CUDA, "UCX_TLS": "^cuda"}, "UCX"),
        (OPEN_MPI, {"query": 1, "maps": UCX_WITH_CUDA, "UCX_TLS": "^gdr_copy,cuda_copy"}, "UCX"),
        (OPEN_MPI, {"query": 1, "maps": UCX_WITH_CUDA, "UCX_TLS": "sm,cuda_ipc"}, "UCX"),
        (CRAY, {"query": 1}, "MPICH_GPU_SUPPORT_ENABLED"),
        (CRAY, {"query": 1, "MPICH_GPU_SUPPORT_ENABLED": "0"}, "MPICH_GPU_SUPPORT_ENABLED"),
        (CRAY, {"MPICH_GPU_SUPPORT_ENABLED": "1"}, "has no MPIX_Query_cuda_support"),
        (MVAPICH, {"query": 1}, "MV2_USE_CUDA"),
        (INTEL, {"query": 1}, "I_MPI_OFFLOAD"),
    ],
)
def test_not_aware_and_why(detect, version, library, reason):
    support = detect(version, **library)
    assert not support.aware and reason in support.reason


@pytest.mark.parametrize("setting", [True, False])
def test_the_setting_overrides(detect, setting):
    support = detect(MPICH, query=int(not setting), setting=setting)
    assert support.aware is setting and "GPUMPI_CUDA_AWARE" in support.reason


@pytest.mark.parametrize("older", [None, 0, 1], ids=["abi-5", "says-no", "says-yes"])
@pytest.mark.parametrize("supported, code", [(1, 0), (0, 0), (1, 13)])
def test_mpichs_own_query_is_the_only_one_asked(detect, older, supported, code):
    def gpu_query(kind, answer):
        answer[0] = supported and kind == 0
        return code

    assert detect(MPICH, query=older, gpu_query=gpu_query).aware == (supported and not code)


@pytest.mark.parametrize(
    "maps, mixes",
    [("/lib/libucc.so.1", True), ("/lib/ucc/libucc_tl_cuda.so", False), ("/hcoll/hmca_bcol_ucx_p2p.so", False)],
)
def test_collectives_are_not_handed_to_a_component_that_chooses_by_memory(detect, maps, mixes):
    detect(OPEN_MPI, query=1, maps=maps)
    assert awareness.mixes_memory_in_collectives() == mixes


def test_collectives_are_not_handed_to_mvapich(detect):
    detect(MVAPICH, query=1, MV2_USE_CUDA="1")
    assert not awareness.mixes_memory_in_collectives()
