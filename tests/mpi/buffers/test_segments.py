"""`Segments` in reductions, and with members whose memory changes."""

import gc
import weakref

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi.support import Counts, assert_holds, blank, device, fetch, pattern, place, transfer


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize("dtype", ["i4", "f4", "f8", "c16"])
def test_arrays_of_one_type_reduce_as_that_type(comm, kind, dtype):
    arrays = [place(kind, np.full(length, 200 * (comm.rank + 1), dtype)) for length in (3, 10)]
    segments, counts = gpumpi.Segments([arrays[0], arrays[1][::2]]), Counts()
    comm.Allreduce(MPI.IN_PLACE, segments)
    assert fetch(arrays[0]).tolist() + fetch(arrays[1])[::2].tolist() == [600] * 8
    total = blank(8, kind, dtype)
    comm.Iallreduce(segments, total).Wait()
    MPI.SUM.Reduce_local([total, 4], [segments, 4])
    assert fetch(arrays[0]).tolist() + fetch(arrays[1])[::2].tolist() == [1800] * 4 + [600] * 4
    assert sum(counts["collectives", way] for way in counts.before["collectives"]) == (3 if kind == "device" else 0)


def test_mixed_types_are_not_reduced_unless_a_datatype_is_named(comm):
    arrays = [device(np.full(2, 1 << comm.rank, dtype)) for dtype in ("i4", "u1")]
    with pytest.raises(TypeError, match="mixed element types: i4, u1"):
        comm.Allreduce(MPI.IN_PLACE, gpumpi.Segments(arrays))
    comm.Allreduce(MPI.IN_PLACE, [gpumpi.Segments(arrays), MPI.BYTE], MPI.BOR)
    assert [fetch(each).tolist() for each in arrays] == [[3, 3]] * 2


class Moving:
    """Like a PyTorch parameter, it stays the same object when it gets other memory."""

    def __init__(self, array):
        self.data = array

    @property
    def __cuda_array_interface__(self):
        return self.data.__cuda_array_interface__


@pytest.mark.parametrize("persistent", [False, True])
def test_each_use_follows_the_members(comm, persistent):
    member, fixed = Moving(blank(3000)), blank(3000) if comm.rank else device(pattern(3000))
    segments, earlier = gpumpi.Segments([fixed, member]), []
    request = (comm.Recv_init if comm.rank else comm.Send_init)(segments, 1 - comm.rank, 7)
    for seed in range(3):
        earlier.append((member.data, fetch(member.data)))
        member.data = blank(3000) if comm.rank else device(pattern(3000, seed))
        if persistent:
            request.Start()
            request.Wait()
        else:
            transfer(comm, segments, segments)
        for array, expected in [(member.data, pattern(3000, seed)), (fixed, pattern(3000)), *earlier]:
            assert_holds(array, expected)
    member.data = blank(10)
    assert segments.nbytes == 3010
    with pytest.raises(ValueError, match=r"had 6000 bytes .* have 3010"):
        request.Start()
    request.Free()


@pytest.mark.gpu
def test_pytorch_parameters_that_get_new_data(comm):
    torch = pytest.importorskip("torch")
    parameters = [torch.nn.Parameter(torch.zeros(5000, device="cuda")) for _ in range(3)]
    segments = gpumpi.Segments(parameters)
    for parameter in parameters:
        parameter.data = parameter.data + 1 - comm.rank
    bystanders = [torch.full((5000,), 9.0, device="cuda") for _ in range(3)]
    transfer(comm, segments, segments)
    assert all((each == 1).all() for each in parameters) and all((each == 9).all() for each in bystanders)


@pytest.mark.gpu
def test_a_request_keeps_its_tensors_memory_alive(comm):
    torch = pytest.importorskip("torch")
    tensor = torch.full((5000,), 5.0, device="cuda")
    request, storage = comm.Send_init(tensor, comm.rank), weakref.ref(tensor.untyped_storage())
    tensor.data = tensor.data + 1
    gc.collect()
    bystanders = [torch.zeros(5000, device="cuda") for _ in range(3)]
    request.Start()
    comm.Recv(bystanders[0], comm.rank)
    request.Wait()
    assert (bystanders[0] == 5).all()
    storage().resize_(0)
    with pytest.raises(BufferError, match="resized"):
        request.Start()
    request.Free()
