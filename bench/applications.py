"""Time jobs of Heat 1.9, pylops-mpi 0.8 or PyFR 3.1. Run it with gpumpi and without, and compare the checksums.

mpiexec -n 4 python -m gpumpi bench/applications.py heat
mpiexec -n 4 python -m mpi4py bench/applications.py heat
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
from mpi4py import MPI

# Nothing here may import gpumpi, as `common` does: that would start it in the run without it.
WORLD = MPI.COMM_WORLD
NODE_RANK = WORLD.Split_type(MPI.COMM_TYPE_SHARED).rank
# A name, a step that returns this rank's part of the result, and a function that waits for the GPU.
Job = tuple[str, Callable[[], Any], Callable[[], object]]


def heat(on_host: bool, shrink: int) -> Iterator[Job]:
    torch, ht = import_module("torch"), import_module("heat")
    ht.use_device("cpu" if on_host else "gpu")
    device = ht.get_device().torch_device
    wait = (lambda: None) if on_host else (lambda: torch.cuda.synchronize(device))
    torch.manual_seed(WORLD.rank)

    def normal(rows: int, *rest: int, dtype: object = torch.float32) -> Any:
        return ht.array(torch.randn(rows // WORLD.size, *rest, dtype=dtype, device=device), is_split=0)

    matrix = normal(4096 // shrink, 4096 // shrink)
    yield "resplit", lambda: matrix.resplit(1).resplit(0).resplit(1).larray, wait
    cube = normal(*[192 // shrink] * 3, dtype=torch.complex64)
    yield "fft", lambda: ht.fft.ifftn(ht.fft.fftn(cube)).larray, wait
    points, centres = normal(2_000_000 // shrink**2, 32), normal(8, 32).resplit(None)
    yield "kmeans", lambda: ht.cluster.KMeans(8, centres.copy(), 10, 0).fit(points).cluster_centers_.larray, wait

    width = 2048 // shrink
    batch = normal(1024 // shrink, width).larray
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(part for _ in range(6) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())))
    optimiser = ht.optim.DataParallelOptimizer(torch.optim.SGD(layers.to(device).parameters(), lr=0.01), blocking=True)
    model = ht.nn.DataParallel(layers, ht.MPI_WORLD, optimiser, blocking_parameter_updates=True)

    def train() -> Any:
        for _ in range(3):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimiser.step()
        return layers[-2].bias.grad

    yield "train", train, wait


def pylops(on_host: bool, shrink: int) -> Iterator[Job]:
    xp, serial, parallel = map(import_module, ("numpy" if on_host else "cupy", "pylops", "pylops_mpi"))
    if not on_host:
        xp.cuda.Device(NODE_RANK % xp.cuda.runtime.getDeviceCount()).use()
    wait = (lambda: None) if on_host else xp.cuda.Device().synchronize
    random = np.random.default_rng(WORLD.rank)

    def normal(shape: object, dtype: str = "f8", scale: float = 1) -> Any:
        array = parallel.DistributedArray(shape, engine=xp.__name__, dtype=dtype)
        array[:] = xp.asarray(scale * random.standard_normal(array.local_shape))
        return array

    # Post-stack seismic inversion, in which each rank models its own slab of the volume.
    slab = (20, 267 // shrink, 550 // min(shrink, 8))
    volume = (WORLD.size * slab[0], *slab[1:])
    wavelet = xp.asarray(import_module("pylops.utils.wavelets").ricker(0.004 * np.arange(21), 15)[0])
    depth_first = serial.Transpose(slab, (2, 0, 1))
    modelling = serial.avo.poststack.PoststackLinearModelling(wavelet, nt0=slab[2], spatdims=slab[:2])
    plain = parallel.MPIBlockDiag([depth_first.H @ modelling @ depth_first])
    data, zeros = plain @ normal(plain.shape[1]), normal(plain.shape[1], scale=0)
    yield "scalar_sums", lambda: parallel.cgls(plain, data, zeros, niter=20, tol=0)[0].local_array, wait
    laplacian = parallel.MPILaplacian(volume, (0, 1, 2), (1, 1, 1), (1, 1, 1), dtype=plain.dtype)
    smooth = parallel.MPIStackedVStack([plain, 10.0 * laplacian])
    stacked = parallel.StackedDistributedArray([data, zeros.copy()])
    yield "ghost_cells", lambda: parallel.cgls(smooth, stacked, zeros, niter=10, tol=0)[0].local_array, wait
    matrix = normal((4096 // shrink,) * 2, "f4")
    yield "redistribute", lambda: matrix.redistribute(1).redistribute(0).redistribute(1).local_array, wait


def write_periodic_cube(path: str, edge: int) -> None:
    """A mesh of PyFR's with edge³ hexahedra, in four parts. It is split here, since METIS may be missing."""
    points = np.indices((edge + 1,) * 3).reshape(3, -1).T * (2 * np.pi / edge) - np.pi
    numbers = 1 + np.arange(len(points)).reshape((edge + 1,) * 3)
    low, high = slice(edge), slice(1, None)
    square = [(low, low), (high, low), (high, high), (low, high)]
    # Each group has a dimension, a name, Gmsh's number for its shape, and its elements' corners in Gmsh's order.
    groups = [(3, "fluid", 5, [numbers[x, y, z] for z in (low, high) for x, y in square])]
    for axis, end in np.ndindex(3, 2):
        groups.append((2, f"periodic_{axis}_{'lr'[end]}", 3, [numbers.take(-end, axis)[each] for each in square]))
    names, elements = [], []
    for tag, (dimension, name, shape, corners) in enumerate(groups, 1):
        names.append(f'{dimension} {tag} "{name}"')
        elements += [(shape, 2, tag, tag, *row) for row in zip(*map(np.ravel, corners), strict=True)]
    tables: tuple[Any, Any] = points, elements
    nodes, cells = ([" ".join(map(str, (n, *row))) for n, row in enumerate(rows, 1)] for rows in tables)
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat"]
    for section, rows in {"PhysicalNames": names, "Nodes": nodes, "Elements": cells}.items():
        lines += [f"${section}", str(len(rows)), *rows, f"$End{section}"]
    text = io.StringIO("\n".join(lines) + "\n")
    progress = import_module("pyfr.progress").NullProgressSequence()
    import_module("pyfr.readers").get_reader_by_name("gmsh", text, progress).write(path, 1e-5)
    base = import_module("pyfr.partitioners.base")
    with import_module("h5py").File(path, "r+") as mesh:
        faces, curved, offsets, _ = base.BasePartitioner.construct_global_con(mesh)
        # PyFR wants a cell and its periodic neighbour on one rank.
        is_inner = abs(mesh["nodes"]["location"][mesh["eles/hex"]["nodes"]].mean(axis=1)) < np.pi / 2
        ranks = (is_inner @ [2, 1, 0]).astype(np.int32)
        parts = base.BasePartitioner.construct_partitioning(mesh, curved, offsets, faces, ranks)
        base.write_partitioning(mesh, "4", parts)


def pyfr(on_host: bool, shrink: int) -> Iterator[Job]:
    """Twenty steps of the Taylor-Green vortex."""
    pressure, step = "(Ps + (cos(2*x) + cos(2*y))*(cos(2*z) + 2)/16)", 2.5e-4
    gpus = 1 if on_host else import_module("pyfr.backends.cuda.driver").CUDA().device_count()
    sections = {
        "backend": "precision=single",
        "backend-cuda": f"device-id={NODE_RANK % gpus}; gimmik-nkerns=1",
        "constants": "gamma=1.4; mu=6.25e-4; Pr=0.71; Ps=111.607",
        "solver": "system=navier-stokes; order=3",
        "solver-time-integrator": f"scheme=rk4; controller=none; tstart=0; tend=20; dt={step}",
        "solver-interfaces": "riemann-solver=rusanov; ldg-beta=0.5; ldg-tau=0.1",
        "solver-interfaces-quad": "flux-pts=gauss-legendre",
        "solver-elements-hex": "soln-pts=gauss-legendre",
        "soln-ics": f"rho={pressure}/Ps; p={pressure}; u=sin(x)*cos(y)*cos(z); v=-cos(x)*sin(y)*cos(z); w=0",
    }
    text = "".join(f"[{name}]\n{options}\n" for name, options in sections.items()).replace("; ", "\n")
    config = import_module("pyfr.inifile").Inifile(text)
    backend = import_module("pyfr.backends").get_backend("openmp" if on_host else "cuda", config)
    for edge in (12, 24) if shrink == 1 else (4,):
        # In the working directory, which ranks on other nodes are likely to see.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            if WORLD.rank == 0:
                write_periodic_cube(f"{folder}/cube.pyfrm", edge)
            reader = import_module("pyfr.readers.native").NativeReader(WORLD.bcast(f"{folder}/cube.pyfrm"), pname="4")
            solver = import_module("pyfr.solvers").get_solver(backend, reader.mesh, None, config)
            reader.close()
            WORLD.Barrier()

        def advance(solver: Any = solver) -> Any:
            solver.advance_to(solver.tcurr + 20 * step)
            # A function, so that the copy to the host is not timed.
            return lambda: solver.soln[0][:, 3]

        yield f"vortex{edge}", advance, backend.wait


def checksum(part: Any) -> float:
    """Collective. It weighs each element by its place, so that a misplaced block shows."""
    part = part() if callable(part) else part
    on_host = part.cpu().numpy() if hasattr(part, "cpu") else part.get() if hasattr(part, "get") else part
    values = abs(on_host).ravel()
    return WORLD.allreduce(float(values @ np.linspace(1, 2, values.size)) * (WORLD.rank + 1))


def main() -> None:
    applications = {each.__name__: each for each in (heat, pylops, pyfr)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("application", choices=applications)
    parser.add_argument("-i", "--iterations", type=int, default=7, help="timed runs of each job (default: 7)")
    parser.add_argument("--small", action="store_true", help="tiny problems, to try an installation")
    parser.add_argument("--host", action="store_true", help="host arrays, which need no GPU")
    options = parser.parse_args()
    if WORLD.size != 4 or options.iterations < 1:
        parser.error("needs exactly 4 ranks, and at least 1 iteration")
    if WORLD.rank == 0:
        print(f"# {options.application:14}{'median ms':>12}{'checksum':>16}", flush=True)
    for name, step, wait in applications[options.application](options.host, 16 if options.small else 1):
        # The first run compiles kernels and fills pools.
        check, seconds = checksum(step()), []
        for _ in range(options.iterations):
            wait()
            WORLD.Barrier()
            start = time.perf_counter()
            step()
            wait()
            seconds.append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
        if WORLD.rank == 0:
            print(f"{name:16}{1e3 * statistics.median(seconds):12.2f}{check:16.5e}", flush=True)


if __name__ == "__main__":
    main()
