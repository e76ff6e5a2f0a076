"""What the launcher does so that the libraries which it knows hand their device arrays to MPI.

Each switch surrounds the import of one module. The launcher imports this before the program has run, so nothing here
may read the settings or load MPI or CUDA sooner than that module would.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

untold: list[str] = []


def is_wanted() -> bool:
    from gpumpi._base.settings import settings
    from gpumpi._device.cuda import query_cuda_support

    return settings.switches and query_cuda_support()


def tell_untold() -> None:
    """Which rank this is shows only once MPI has started."""
    job = getattr(sys.modules.get("gpumpi._core.job"), "job", None)
    while untold and job is not None and job.started:
        text = untold.pop(0)
        if job.rank == 0:
            print(f"gpumpi: {text}", file=sys.stderr, flush=True)


@functools.cache
def tell(text: str) -> None:
    untold.append(text)
    tell_untold()


def tell_of(library: str, switch: str) -> None:
    tell(f"set {switch} for {library}; GPUMPI_SWITCHES=off prevents that")


@contextmanager
def variable(library: str, name: str, module: Any = None) -> Iterator[None]:
    """Only while the library reads it: a process that this one starts may lack gpumpi, and would crash."""
    if name in os.environ or not is_wanted():
        yield
        return
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name, None)
    tell_of(library, f"{name}=1")


@contextmanager
def heat(config: Any) -> Iterator[None]:
    if is_wanted():
        warnings.filterwarnings("ignore", "Heat has CUDA GPU-support")
    yield
    if is_wanted() and config.TORCH_CUDA_IS_AVAILABLE and not config.GPU_AWARE_MPI:
        config.GPU_AWARE_MPI = True
        tell_of("Heat", "GPU_AWARE_MPI")


@contextmanager
def pyfr_option(inifile: Any) -> Iterator[None]:
    """The option stays out of the configuration, which PyFR stores with each solution and reads at a restart."""
    yield
    stored, key = inifile.Inifile.get, ("backend-cuda", "mpi-type")

    def get(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments[:2] != key or self.hasopt(*key) or not is_wanted():
            return stored(self, *arguments, **keywords)
        tell_of("PyFR", "mpi-type = cuda-aware")
        return "cuda-aware"

    inifile.Inifile.get = get


@contextmanager
def pyfr_requests(types: Any) -> Iterator[None]:
    """PyFR starts a send after an event in its graph, and means the rest of the graph to run meanwhile.

    It starts its receives at once, while the graph before may still read their buffers. So they join the first send.
    """
    yield
    if not is_wanted():
        return
    from gpumpi._buffers.readiness import synchronized

    matrix, launch = types.CUDAXchgMatrix, types.CUDAGraph.run

    def run(graph: Any, stream: Any) -> None:
        if graph.mpi_root_reqs and graph.backend.mpitype == "cuda-aware":
            if graph.mpi_events:
                event, send = graph.mpi_events[0]
                start = functools.partial(send.Startall, [*graph.mpi_root_reqs, send])
                graph.mpi_events[0] = event, SimpleNamespace(Start=start)
                graph.mpi_root_reqs = []
            else:
                stream.synchronize()
        launch(graph, stream)

    matrix.sendreq, matrix.recvreq = synchronized()(matrix.sendreq), synchronized()(matrix.recvreq)
    types.CUDAGraph.run = run


@contextmanager
def fbpic(boundaries: Any) -> Iterator[None]:
    """Its variable would make a simulation on the CPU exchange the GPU's unused buffers."""
    yield
    if "FBPIC_ENABLE_GPUDIRECT" in os.environ or not is_wanted():
        return
    exchange = boundaries.BoundaryCommunicator.exchange_fields

    @functools.wraps(exchange)
    def exchange_fields(self: Any, interp: Any, *arguments: Any, **keywords: Any) -> Any:
        boundaries.gpudirect_enabled = interp[0].use_cuda
        if boundaries.gpudirect_enabled:
            tell_of("FBPIC", "GPUDirect")
        return exchange(self, interp, *arguments, **keywords)

    boundaries.BoundaryCommunicator.exchange_fields = exchange_fields


@contextmanager
def mpi4jax_setup(decorators: Any) -> Iterator[None]:
    """It reads its variable when it first compiles for a GPU, and calls MPI from C."""
    yield
    from gpumpi._core.job import job

    if job.hooked:
        decorators.setup_cuda_mpi = variable("mpi4jax", "MPI4JAX_USE_CUDA_MPI")(decorators.setup_cuda_mpi)


@contextmanager
def mpi4jax_bcast(bcast: Any) -> Iterator[None]:
    """With the switch on, the `bcast` of mpi4jax 0.9 gives device pointers to `memcpy`, before any call of MPI."""
    yield
    lower = bcast.mpi_bcast_xla_encode_cuda

    def lower_and_stage(*arguments: Any, **keywords: Any) -> Any:
        lowered = lower(*arguments, **keywords)
        if "MPI4JAX_USE_CUDA_MPI" not in os.environ and is_wanted():
            sys.modules["mpi4jax._src.xla_bridge"].mpi_xla_bridge_cuda.set_copy_to_host(True)
            tell("mpi4jax copies through the host from now on, since its bcast cannot take device memory")
        return lowered

    bcast.register_lowering(bcast.mpi_bcast_p, lower_and_stage, platform="cuda")


SWITCHES: dict[str, Callable[[Any], AbstractContextManager[None]]] = {
    "heat.core._config": heat,
    "pylops_mpi.utils.deps": functools.partial(variable, "pylops-mpi", "PYLOPS_MPI_CUDA_AWARE"),
    "pyfr.inifile": pyfr_option,
    "pyfr.backends.cuda.types": pyfr_requests,
    "fbpic.boundaries.boundary_communicator": fbpic,
    "serinv": functools.partial(variable, "Serinv", "MPI_CUDA_AWARE"),
    "mpi4jax._src.decorators": mpi4jax_setup,
    "mpi4jax._src.collective_ops.bcast": mpi4jax_bcast,
}


@contextmanager
def switching(name: str, module: Any) -> Iterator[None]:
    """A release that has renamed something keeps working as it would without gpumpi."""
    is_imported = False
    try:
        with SWITCHES[name](module):
            yield
            is_imported = True
    except AttributeError as error:
        if not is_imported:
            raise
        tell(f"left {name} as it is, since this release of it is unknown: {error}")
