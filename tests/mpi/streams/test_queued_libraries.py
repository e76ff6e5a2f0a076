"""PyTorch's and Numba's arrays on a queue."""

import numpy as np
import pytest

from gpumpi import MPI
from tests.mpi.streams.ring import LEFT, RANK, RIGHT, SIZE

pytestmark = pytest.mark.gpu


def test_capture_by_pytorch(queue):
    torch = pytest.importorskip("torch")
    field, total = torch.zeros(50, 3, device="cuda"), torch.zeros(4, device="cuda", dtype=torch.bfloat16)
    field.add_(1), total.add_(1), torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        requests = [queue.Irecv(field[:, 2], LEFT), queue.Isend(field[:, 0], RIGHT)]
        total.add_(1)
        MPI.Request.Waitall(requests)
        queue.Allreduce(MPI.IN_PLACE, total)
    for turn in range(3):
        field.fill_(RANK + turn), total.fill_(turn)
        graph.replay()
        assert field[:, 2].eq(LEFT + turn).all() and total.eq(SIZE * (turn + 1)).all()


def test_numba_array_is_ordered_on_its_own_stream(queue):
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    source, target = cuda.to_device(np.full(5000, RANK), stream), cuda.device_array(5000, int, stream=stream)
    queue.Sendrecv(source, RIGHT, 0, target, LEFT)
    queue.Allreduce(MPI.IN_PLACE, source, MPI.MAX)
    results = target.copy_to_host(stream=stream), source.copy_to_host(stream=stream)
    stream.synchronize()
    assert (results[0] == LEFT).all() and (results[1] == SIZE - 1).all()
