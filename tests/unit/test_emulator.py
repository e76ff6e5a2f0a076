"""The emulated device is as hostile as the other tests rely on it to be."""

import signal
import textwrap

import pytest

pytestmark = pytest.mark.emulated

PRELUDE = """
import ctypes, resource, cupy, cupyx, numpy, emulated_driver
from cuda.bindings import driver
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
array = cupy.zeros(512, "u1")
"""


def run(launch, source, ranks=None, **options):
    return launch.script(PRELUDE + textwrap.dedent(source), ranks=ranks, **options)


def test_host_cannot_touch_device_memory(launch):
    assert run(launch, "ctypes.string_at(array.data.ptr, 1)", check=False).returncode == -signal.SIGSEGV


@pytest.mark.parametrize(
    "target, complaint",
    [("array.data.ptr + 500", "outside an allocation"), ("numpy.zeros(64).ctypes.data", "pageable")],
)
def test_stray_kernel_is_loud(launch, target, complaint):
    source = f"""
        _, module = driver.cuModuleLoadData(b"ignored")
        _, kernel = driver.cuModuleGetFunction(module, b"move_few")
        # No table and no flag, then one span.
        argument = numpy.array([0, 0, 1 << 24, {target}, array.data.ptr, 64] + [0] * 32)
        pointers = numpy.array([argument.ctypes.data])
        driver.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, 0, pointers.ctypes.data, 0)
        driver.cuCtxSynchronize()
    """
    job = run(launch, source, check=False)
    assert job.returncode == -signal.SIGABRT
    assert complaint in job.stderr


def test_gates_address_reuse_and_failures(launch):
    source = """
        array.get()
        words = cupyx.zeros_pinned(2, "u4")
        emulated_driver.close_gate(words.ctypes.data, 5, 0)
        array.fill(7)
        with cupy.cuda.Stream(non_blocking=True):
            print(array.get()[0])
        words[0] = 1
        print(array.get()[0])

        def allocate_and_free():
            _, address = driver.cuMemAlloc(1000)
            _, identity = driver.cuPointerGetAttribute(driver.CUpointer_attribute(7), address)
            driver.cuMemFree(address)
            return int(address), identity

        print(*[first == second for first, second in zip(allocate_and_free(), allocate_and_free())])
        with emulated_driver.failing("cuMemAlloc", nth=2, lasting=False, error=2):
            print(*[int(driver.cuMemAlloc(8)[0]) for _ in range(3)])
        print(emulated_driver.calls("cuMemAlloc"), emulated_driver.injected())
    """
    job = run(launch, source)
    assert job.stdout.splitlines() == ["0", "7", "True False", "0 2 0", "5 1"]


def test_failures_from_the_environment(launch):
    source = "print(*[int(driver.cuEventCreate(0)[0]) for _ in range(3)])"
    assert run(launch, source, env={"EMULATOR_FAIL": "cuEventCreate@2+=2"}).stdout == "0 2 2\n"


def test_a_peers_mapping_does_not_disturb_address_reuse(launch):
    source = """
        from mpi4py.MPI import COMM_WORLD as comm
        lent, freed = (int(driver.cuMemAlloc(50_000)[1]) for _ in range(2))
        mine, theirs = driver.cuIpcGetMemHandle(lent)[1], driver.CUipcMemHandle()
        ctypes.memmove(theirs.getPtr(), comm.sendrecv(ctypes.string_at(mine.getPtr(), 64), 1 - comm.rank), 64)
        mapped = int(driver.cuIpcOpenMemHandle(theirs, 1)[1])
        driver.cuMemFree(freed)
        driver.cuIpcCloseMemHandle(mapped)
        assert int(driver.cuMemAlloc(50_000)[1]) == freed
        driver.cuMemFree(freed)
        assert int(driver.cuIpcOpenMemHandle(theirs, 1)[1]) == mapped
        assert int(driver.cuMemAlloc(50_000)[1]) == freed
        comm.Barrier()
    """
    assert run(launch, source, ranks=2).returncode == 0
