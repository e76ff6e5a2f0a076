"""gpumpi's own objects between ranks. The lowercase calls would use `MPI.pickle`, which the program may replace."""

import pickle
from typing import Any

import numpy as np
from mpi4py import MPI


def collect(comm: MPI.Comm, value: object, root: int | None = None) -> list[Any]:
    """Collective. Every rank's value, on all ranks or only on the `root`."""
    data, sizes = pickle.dumps(value), np.empty(comm.size, np.int64)
    comm.Allgather(np.array([len(data)], np.int64), sizes)
    if root not in (None, comm.rank):
        comm.Gatherv(data, None, root)
        return []
    whole = np.empty(sizes.sum(), np.uint8)
    comm.Allgatherv(data, [whole, sizes]) if root is None else comm.Gatherv(data, [whole, sizes], root)
    return [pickle.loads(part.data) for part in np.split(whole, sizes.cumsum()[:-1])]
