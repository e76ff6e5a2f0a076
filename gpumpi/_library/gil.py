# cython: language_level=3
"""Keeps mpi4py from waiting for other ranks with the GIL held, which would stop the progress thread.

It does so when it makes the private communicators of a first lowercase reduction, or of pkl5's collectives. A rank
that needs our half of a transfer before it comes to that call would never come. No call of ours can go first to wait
for that rank, which may be using plain mpi4py, so mpi4py's own calls are redirected.
"""

import os

from cython.cimports.gpumpi._library import c_imports
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._library.calls import find_symbol

BLOCKING = ("MPI_Comm_dup", "MPI_Intercomm_merge", "MPI_Comm_create")


def release_gil_in_mpi4py() -> None:
    path: bytes = os.fsencode(MPI.__file__)
    for index, name in enumerate(BLOCKING):
        function, symbol = find_symbol(name), name.encode()
        if not (function and c_imports.call_without_gil(index, path, symbol, function)):
            counters.fall_back("progress", f"mpi4py's calls of {name} could not be made to let go of the GIL")
