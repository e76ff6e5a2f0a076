"""What is particular to PyTorch's tensors. With the emulated device they lie on the host."""

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi.support import EMULATED, assert_holds

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::gpumpi.LayoutWarning")
SELF = MPI.COMM_SELF


@pytest.fixture(params=["cpu", *["cuda"] * (not EMULATED)])
def where(request):
    return request.param


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 8, 1, 6), (1, 8, 6, 1), (3, 8, 1, 1), (1, 4, 1, 1, 6)], ids=str)
def test_channels_last_travels_in_c_order(where, shape):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    values = torch.arange(np.prod(shape)).reshape(shape)
    source, flat = values.to(where).contiguous(memory_format=layout), np.zeros(values.numel(), np.int64)
    SELF.Sendrecv(source, 0, 0, flat)
    assert_holds(flat, values.numpy())
    SELF.Sendrecv(flat, 0, 0, source.zero_())
    assert torch.equal(source.cpu(), values)


def saved_by(product):
    """As `backward` fetches it. That would leave threads behind, beside which other tests get no standby kernel."""
    return product.grad_fn._saved_other


def start_twice(request, between):
    for _ in range(2):
        between()
        send = SELF.Isend(np.ones(6, "f4"), 0)
        request.Start()
        MPI.Request.Waitall([request, send])
    request.Free()


ONES = np.ones(6, "f4")
WRITES = {
    "Recv": lambda tensor, save: (save(), SELF.Sendrecv(ONES, 0, 0, tensor)),
    "view": lambda tensor, save: (save(), SELF.Sendrecv(ONES[:3], 0, 0, tensor[::2])),
    "Segments": lambda tensor, save: (save(), SELF.Sendrecv(ONES, 0, 0, gpumpi.Segments([tensor[3:], tensor[:3]]))),
    "Allreduce": lambda tensor, save: (save(), SELF.Allreduce(ONES, tensor)),
    "Iallgather": lambda tensor, save: (save(), SELF.Iallgather(ONES, tensor).Wait()),
    "Recv_init": lambda tensor, save: start_twice(SELF.Recv_init(tensor, 0), save),
}


@pytest.mark.parametrize("call", WRITES)
def test_autograd_notices_a_receive_into_a_saved_tensor(where, call):
    weight, tensor, products = torch.ones(6, device=where, requires_grad=True), torch.zeros(6, device=where), []
    for _ in range(2):  # the second call finds what the first has remembered
        WRITES[call](tensor, lambda: products.append(weight * tensor))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved_by(products[-1])


def test_autograd_ignores_a_send_and_inference_tensors_have_no_version(where):
    weight, tensor = torch.ones(6, device=where, requires_grad=True), torch.full((6,), 2.0, device=where)
    product = weight * tensor
    with torch.inference_mode():
        target = torch.zeros(6, device=where)
    SELF.Sendrecv(tensor, 0, 0, target)
    assert torch.equal(saved_by(product), tensor) and torch.equal(target, tensor)


def test_subclasses_work_or_are_refused_by_name(where):
    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            raise NotImplementedError

    tensor, target = torch.ones(6, device=where), np.zeros(6, "f4")
    for call in (lambda spec: SELF.Sendrecv(spec, 0, 0, target), lambda spec: SELF.Allreduce(spec, target)):
        with pytest.raises(BufferError, match="Wrapper has its own __torch_dispatch__"):
            call(Wrapper(tensor))
        for plain in (tensor.as_subclass(Tagged), torch.nn.Parameter(tensor)):
            target[:] = 0
            call(plain)
            assert_holds(target, ONES)
