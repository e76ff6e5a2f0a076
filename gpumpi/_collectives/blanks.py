"""With what a rank joins a staged call when CUDA has failed on its arrays, and whom it must warn."""

from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._buffers.order import Ordered
from gpumpi._buffers.segments import Segments
from gpumpi._collectives.methods import ROLES, Method
from gpumpi._collectives.roles import Roles, staging_for
from gpumpi._collectives.staging import Staging


def blank_like(spec: Any) -> Any:
    """Host memory in place of each device array. All bits are set, so that a float is a NaN."""
    if isinstance(spec, list | tuple):
        return [blank_like(spec[0]), *spec[1:]]
    if isinstance(spec, Ordered):
        return blank_like(spec.array)
    if isinstance(spec, Segments):
        return Segments(map(blank_like, spec.arrays))
    if (interface := getattr(spec, "__cuda_array_interface__", None)) is None:
        return spec
    dtype = getattr(spec, "dtype", None)
    blank = np.empty(interface["shape"], dtype if isinstance(dtype, np.dtype) else interface["typestr"])
    blank.reshape(-1).view(np.uint8).fill(0xFF)
    return blank


def blank_staging(method: Method, comm: MPI.Comm, arguments: dict[str, Any]) -> Staging:
    """Puts the blanks into `arguments`. Raises `ValueError` if no blanks can stand for them."""
    for name in method.parameters[: method.buffers]:
        arguments[name] = blank_like(arguments[name])
    uses = method.uses_of(Roles(comm, arguments, method.form))
    staging = staging_for(uses, dict(arguments), method.reduces, None)
    overshoots = any(each.low < 0 or each.high > each.whole.nbytes for each in staging.by_name.values())
    if staging.on_gpu or overshoots:
        raise ValueError("the call reaches memory that its arrays do not describe")
    return staging


def dependents(method: Method, comm: Any, root: int) -> set[int]:
    """The other ranks whose results depend on this rank's input."""
    role, everyone = ROLES[method.role], range(comm.size)
    if method.along_edges:
        ranks = set(comm.outedges) - {MPI.PROC_NULL}
    elif role in ("bcast", "scatter"):
        ranks = set(everyone if comm.rank == root else ())
    elif role in ("gather", "reduce"):
        ranks = {root}
    else:
        ranks = set(everyone[comm.rank if role.endswith("scan") else 0 :])
    return ranks - {comm.rank}
