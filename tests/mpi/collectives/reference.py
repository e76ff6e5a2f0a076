"""One collective in each of its forms, beside what plain mpi4py gives on NumPy arrays."""

import numpy as np

from tests.mpi import plain as plain_mpi
from tests.mpi.collectives.test_collectives import N
from tests.mpi.collectives.ways import ways
from tests.mpi.support import Counts, assert_holds, fetch, pattern


class Reference:
    def __init__(self, comm, calls, name):
        self.comm, self.arguments, self.forms = comm, calls[name], (name, f"I{name.lower()}", f"{name}_init")
        self.values = [pattern((N + 9) * comm.size, (comm.rank, end), np.int64) >> 8 for end in range(2)]
        plain, expected = plain_mpi.like(comm), [each.copy() for each in self.values]
        getattr(plain, name)(*self.arguments(plain, *expected))
        self.valid = np.s_[: N - 7 * comm.rank * (name == "Reduce_scatter")] if "scatter" in name else np.s_[:]
        self.result = expected[1][self.valid]

    def check(self, form, arrays):
        """The arrays hold `values`. Returns the ways that the call has taken."""
        counts, request = Counts(), getattr(self.comm, form)(*self.arguments(self.comm, *arrays))
        if form.endswith("_init"):
            request.Start()
        if request is not None:
            request.Wait()
            request.free()
        assert_holds(fetch(arrays[1])[self.valid], self.result)
        assert_holds(fetch(arrays[0])[:N], self.values[0][:N])
        return ways(counts)
