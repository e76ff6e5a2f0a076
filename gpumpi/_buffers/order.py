"""The order in which an array's elements travel, where its layout leaves room for doubt."""

import os
import sys
import warnings
from typing import Any, Literal

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class LayoutWarning(UserWarning):
    """An array's elements may travel in another order than the program expects."""


class Ordered:
    """`Ordered(array, "C")` is that array as a buffer whose elements travel in C order, whatever its strides.

    With "F" they travel in Fortran order. Nothing is copied.
    """

    __slots__ = ("array", "order")

    def __init__(self, array: Any, order: Literal["C", "F"]) -> None:
        if order not in ("C", "F"):
            raise ValueError(f'order must be "C" or "F", not {order!r}')
        if isinstance(array, Ordered | list | tuple) or type(array).__module__ == "gpumpi._buffers.segments":
            raise TypeError(f"Ordered takes one array, not {type(array).__name__}")
        self.array, self.order = array, order


CURE = 'pass gpumpi.Ordered(array, "C") or gpumpi.Ordered(array, "F") to name the order, which costs no copy'


def ambiguous_order() -> ValueError:
    return ValueError(f"this view has gaps and its axes run in Fortran order, so either order may be meant: {CURE}")


def warn_of_order() -> None:
    text = "this transposed view is contiguous, so its elements travel in memory (Fortran) order, as in mpi4py"
    # The warning names the user's line. Compiled code has no frames, but a collective's method has.
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{text}: {CURE}", LayoutWarning, stacklevel=level)
