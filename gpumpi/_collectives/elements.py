"""Which reductions the kernel can do, by the numbers that it knows them under."""

import functools

from mpi4py import MPI

from gpumpi._collectives.halves import half_of

# In the order of reduction.h.
OPERATIONS = (
    *(MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.LAND, MPI.LOR, MPI.LXOR),
    *(MPI.BAND, MPI.BOR, MPI.BXOR, MPI.MINLOC, MPI.MAXLOC),
)
ELEMENTS = (
    *("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "bf2", "f4", "f8", "c8", "c16"),
    *("i2 pair", "i4 pair", "i8 pair", "f4 pair", "f8 pair"),
)
# The operations that MPI defines on each class of datatypes. What a library makes of others is left to it.
ARITHMETIC, ORDERING, LOGICAL, BITWISE, LOCATING = {0, 1}, {2, 3}, {4, 5, 6}, {7, 8, 9}, {10, 11}
INTEGRAL = ARITHMETIC | ORDERING | LOGICAL | BITWISE
CLASSES = (
    ("i{}", INTEGRAL, "SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T"),
    ("u{}", INTEGRAL, "UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG"),
    ("u{}", INTEGRAL, "UINT8_T UINT16_T UINT32_T UINT64_T"),
    ("u{}", LOGICAL, "C_BOOL CXX_BOOL"),
    ("u{}", BITWISE, "BYTE"),
    ("f{}", ARITHMETIC | ORDERING, "FLOAT DOUBLE"),
    ("c{}", ARITHMETIC, "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX"),
    ("i{value} pair", LOCATING, "SHORT_INT INT_INT LONG_INT"),
    ("f{value} pair", LOCATING, "FLOAT_INT DOUBLE_INT"),
)
# By their handles, which are never used again for others.
_known: dict[tuple[int, int | None], tuple[int, int]] = {}


@functools.cache
def predefined() -> dict[int, tuple[str, set[int]]]:
    """By the datatypes' handles."""
    return {
        datatype.handle: (element.format(datatype.size, value=datatype.size - MPI.INT.size), operations)
        for element, operations, names in CLASSES
        for name in names.split()
        if (datatype := getattr(MPI, name))
    }


def kernel_codes(datatype: MPI.Datatype, op: object) -> tuple[int, int] | None:
    """The numbers of the element and of the operation, if the kernel has both."""
    key = datatype.handle, op.handle if isinstance(op, MPI.Op) else None
    if key not in _known and (codes := _look_up(datatype, op)) is not None:
        _known[key] = codes
    return _known.get(key)


def _look_up(datatype: MPI.Datatype, op: object) -> tuple[int, int] | None:
    half = half_of(datatype)
    element, operations = (half, ARITHMETIC | ORDERING) if half else predefined().get(datatype.handle, ("", set()))
    operation = OPERATIONS.index(op) if op in OPERATIONS else -1
    return (ELEMENTS.index(element), operation) if element in ELEMENTS and operation in operations else None
