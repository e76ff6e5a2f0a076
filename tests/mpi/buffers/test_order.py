"""The order of the elements: the error or warning where it is in doubt, and `Ordered`."""

import warnings

import cupy
import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from tests.mpi.support import Counts, InterfaceOnly, assert_holds, blank, fetch, place

VALUES = np.arange(12, dtype=np.int32).reshape(3, 4)


def fortran(kind):
    return np.asfortranarray(VALUES) if kind == "host" else cupy.asarray(np.asfortranarray(VALUES))


def echo(spec, length):
    target = np.zeros(length, np.int32)
    MPI.COMM_SELF.Sendrecv(spec, 0, 0, target)
    return target


@pytest.fixture(params=["host", "device"])
def kind(request):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpumpi.LayoutWarning)
        yield request.param


def uses_of(view, length):
    yield lambda: echo(view, length)
    yield lambda: gpumpi.Segments([view])
    yield lambda: MPI.COMM_SELF.Allreduce(view, np.zeros(length, np.int32))
    yield lambda: MPI.COMM_SELF.Sendrecv(np.zeros(length, np.int32), 0, 0, view)


def test_a_transposed_view_warns_and_keeps_mpi4pys_order(kind):
    view = place(kind, VALUES)[:, :4].T
    with pytest.warns(gpumpi.LayoutWarning):
        assert_holds(echo(view, 12), VALUES)
    for use in uses_of(view[:], 12):
        with pytest.warns(gpumpi.LayoutWarning, match=r"in memory \(Fortran\) order.*gpumpi.Ordered") as caught:
            use()
        assert {each.filename for each in caught} == {__file__}


def test_a_view_with_gaps_in_fortran_order_is_refused(kind):
    whole = fortran(kind)
    for view in (place(kind, VALUES)[:, :3].T, whole[1:, 1:3]):
        for use in uses_of(view, view.size):
            with pytest.raises(ValueError, match=r"either order may be meant.*gpumpi.Ordered"):
                use()
    assert_holds(echo(whole, 12), VALUES.T.ravel())


def test_other_arrays_are_silent(kind):
    array = place(kind, VALUES)
    assert_holds(echo(fortran(kind), 12), VALUES.T.ravel())
    assert_holds(echo(fortran(kind)[:, 1:3], 6), VALUES[:, 1:3].T.ravel())
    for part in (np.s_[:, 1], np.s_[1:, 1:], np.s_[::-1, ::-1], np.s_[:1]):
        assert_holds(echo(array[part], VALUES[part].size), VALUES[part].ravel())
    assert_holds(echo(array[:1].T, 4), VALUES[0])


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_named_order_holds_for_every_layout_and_call(kind, order):
    array = place(kind, VALUES)
    views = [(array, VALUES), (array.T, VALUES.T), (array[:, :3].T, VALUES[:, :3].T), (fortran(kind), VALUES)]
    views += [(InterfaceOnly(array), VALUES)] if kind == "device" else []
    for view, expected in views:
        ordered, flat, gathered = gpumpi.Ordered(view, order), expected.ravel(order), np.zeros(expected.size, np.int32)
        assert_holds(echo(ordered, flat.size), flat)
        assert_holds(echo([ordered, 5, MPI.INT], 5), flat[:5])
        assert_holds(
            echo(gpumpi.Segments([ordered, array, ordered]), 2 * flat.size + 12), np.r_[flat, VALUES.ravel(), flat]
        )
        MPI.COMM_SELF.Allgather(ordered, gathered)
        assert_holds(gathered, flat)
    target = blank((4, 3), kind, np.int32)
    MPI.COMM_SELF.Sendrecv(VALUES.ravel(order), 0, 0, gpumpi.Ordered(target.T, order))
    assert_holds(fetch(target).T.copy(), VALUES)


def test_a_named_order_costs_no_copy():
    array, counts = place("device", VALUES), Counts()
    echo(gpumpi.Ordered(array.T, "C"), 12)
    assert sum(counts["copies", kind] for kind in ("kernel_launches", "engine_copies", "standby_copies")) == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match='"C" or "F"'):
        gpumpi.Ordered(VALUES, "K")
    for other in ([VALUES], gpumpi.Segments([VALUES]), gpumpi.Ordered(VALUES, "C")):
        with pytest.raises(TypeError, match="one array"):
            gpumpi.Ordered(other, "C")


@pytest.mark.gpu
def test_pytorchs_transpose():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(VALUES).cuda()
    with pytest.warns(gpumpi.LayoutWarning, match="transposed"):
        assert_holds(echo(tensor.t(), 12), VALUES)
    with warnings.catch_warnings(action="error"):
        assert_holds(echo(gpumpi.Ordered(tensor.t(), "C"), 12), VALUES.T.ravel())
        assert_holds(echo(torch.from_numpy(np.asfortranarray(VALUES)).cuda(), 12), VALUES.T.ravel())
