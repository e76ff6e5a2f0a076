"""A program that starts MPI by `MPI.Session` alone has neither `COMM_WORLD` nor `COMM_SELF`."""

import pytest

PROGRAM = """
import mpi4py

mpi4py.rc.initialize = False
import cupy
import numpy as np

import gpumpi
from gpumpi import MPI

try:
    instance = MPI.Session.Init()
    group = MPI.Group.Create_from_session_pset(instance, "mpi://WORLD")
    comm = MPI.Intracomm.Create_from_group(group)
except NotImplementedError:
    raise SystemExit(print("unsupported"))
except MPI.Exception as error:
    assert error.error_code == MPI.ERR_UNSUPPORTED_OPERATION
    raise SystemExit(print("unsupported"))
mine, theirs = cupy.asarray(np.full(9000, 1 + comm.rank)), cupy.asarray(np.full(9000, 0))
comm.Sendrecv(mine, 1 - comm.rank, 5, theirs)
assert (theirs.get() == 2 - comm.rank).all() and gpumpi.stats()["sent"]["eager"]["messages"] == 1
comm.Iallreduce(MPI.IN_PLACE, mine).Wait()
if "MPICH" in MPI.Get_library_version():  # Open MPI's own needs COMM_WORLD
    MPI.SUM.Reduce_local(mine, theirs)
    assert (theirs.get() == 5 - comm.rank).all()
assert (mine.get() == 3).all()
group.Free()
comm.Free()
instance.Finalize()
print("done")
"""


def test_device_arrays_without_the_world_model(launch):
    job = launch.script(PROGRAM, check=False)
    if "unsupported" in job.stdout:
        pytest.skip("the library is from before MPI 4, or is Open MPI on UCX")
    assert (job.returncode, job.stdout.count("done")) == (0, 2), job.stderr
