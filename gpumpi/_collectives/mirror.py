# cython: language_level=3
"""A host stand-in for one buffer argument of a collective.

It has the array's own offsets, so the counts, displacements and datatypes stay the user's, and other
ranks may pass host arrays. Only the bytes that those name are copied: the rest of the array may be
in use by a kernel or by another collective.
"""

import functools
import itertools
import operator
from typing import Any, Literal

import numpy as np
from mpi4py import MPI

from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import TypePlan, TypePlans, type_plans
from gpumpi._buffers.segments import Segments
from gpumpi._buffers.spec import Specs, specs
from gpumpi._collectives import halves
from gpumpi._core.operation import Group
from gpumpi._device.gpu import Gpu
from gpumpi._memory.pool import Slot
from gpumpi._memory.pools import Pools, pools
from gpumpi._p2p.posting import Poster, poster

_specs: Specs = specs
_plans: TypePlans = type_plans
_poster: Poster = poster
_pools: Pools = pools
_IN_PLACE: object = MPI.IN_PLACE

# Equal blocks; counts and displacements; those and a datatype for each block.
Form = Literal["", "v", "w"]
# Byte offset, count, datatype. The numbers stay Python's until they have been checked.
Block = tuple[Any, Any, TypePlan]


class Use:
    """What a collective does with one buffer argument, on this rank."""

    name: str
    reads: bool
    writes: bool
    blocks: int
    form: Form
    absent: tuple[int, ...]  # blocks that belong to `MPI.PROC_NULL`, and are not accessed

    def __init__(
        self, name: str, reads: bool, writes: bool, blocks: int = 1, form: Form = "", absent: tuple[int, ...] = ()
    ) -> None:
        self.name, self.reads, self.writes = name, reads, writes
        self.blocks, self.form, self.absent = blocks, form, absent


def is_in_place(spec: Any) -> bool:
    """mpi4py also takes `None` for it, and `[MPI.IN_PLACE, datatype]`."""
    return spec is None or _specs.array_of(spec) is _IN_PLACE


@functools.cache
def named_type(typecode: str) -> MPI.Datatype | None:
    # The same datatype as for a NumPy array, with which it may be reduced: LONG, say, and not INT64_T.
    if typecode[0] in "iu" and typecode[1:].isdigit():
        typecode = np.dtype(typecode).char
    return halves.NATIVE.get(typecode, MPI._typedict.get(typecode))


def _common_type(segments: Segments) -> MPI.Datatype:
    """`Segments` are bytes to every other call, but a reduction must know their elements."""
    member: Buffer
    by_name: dict[str, MPI.Datatype] = {}
    for array in segments.arrays:
        member = _specs.describe_array(array, False, False, None)
        if member.nbytes:
            datatype = _element_type(member, True)
            half = halves.half_of(datatype)
            by_name.setdefault("bfloat16" if half == "bf2" else half or datatype.typestr, datatype)
    if len(by_name) > 1:
        raise TypeError(f"cannot reduce Segments whose arrays have mixed element types: {', '.join(by_name)}")
    return next(iter(by_name.values()), MPI.UNSIGNED_CHAR)


def _element_type(buffer: Buffer, reduces: bool) -> MPI.Datatype:
    if reduces and isinstance(buffer.array, Segments):
        return _common_type(buffer.array)
    _specs.read_element(buffer)
    if reduces and buffer.typecode in halves.NATIVE:
        return halves.datatype_for(buffer.typecode)
    datatype = named_type(buffer.typecode or "V")
    if datatype:
        return datatype
    if reduces or f"u{buffer.itemsize}" not in MPI._typedict:
        raise TypeError(f"this MPI library has no datatype for elements of the type {buffer.typecode!r}: name one")
    return MPI._typedict[f"u{buffer.itemsize}"]


def element_type(array: object, reduces: bool) -> MPI.Datatype:
    return _element_type(_specs.describe_array(array, False, False, None), reduces)


def _integers(values: Any, length: int) -> list[int]:
    result = [operator.index(each) for each in values]
    if len(result) != length:
        raise ValueError(f"expecting {length} items, got {len(result)}")
    return result


def _merged(blocks: list[Block]) -> list[Block]:
    result: list[Block] = []
    for offset, count, plan in blocks:
        if result and result[-1][2] is plan and result[-1][0] + result[-1][1] * plan.extent == offset and count > 0:
            result[-1] = (result[-1][0], result[-1][1] + count, plan)
        elif count and plan.size:
            result.append((offset, count, plan))
    return result


def _split(spec: Any, form: Form) -> tuple[Any, Any, Any, Any]:
    if not isinstance(spec, (list, tuple)):
        return spec, None, None, None
    if form == "w" and len(spec) == 2:
        return spec[0], None, None, spec[1]
    return _specs.split(spec, (tuple,) if form == "v" else (tuple, list))


class Part:
    """Items of one datatype in a row."""

    buffer: Buffer
    first: int  # the offset of its first byte in the array


class Mirror:
    use: Use
    whole: Buffer
    absolute: bool  # the addresses are in the datatypes and displacements
    reduces: bool
    named_stream: bool
    counts: Any
    displacements: Any
    datatype: Any
    blocks: list[Block]  # one for each peer, or one for all if they are equal and follow each other
    parts: list[Part]
    gpu: Gpu | None  # of any part
    low: int  # the stand-in spans these offsets in the array
    high: int
    base: int
    slots: list[Slot]
    packed: list[tuple[Buffer, Slot]]

    def __init__(self, spec: Any, use: Use, reduces: bool, stream: object) -> None:
        self.use, self.slots, self.packed = use, [], []
        array, self.counts, self.displacements, self.datatype = _split(spec, use.form)
        self.absolute = array is None or array is MPI.BOTTOM
        if self.absolute:
            self.whole = _specs.describe([None, MPI.BYTE], use.writes, stream)
        else:
            self.whole = _specs.describe_array(array, self.datatype is not None, use.writes, stream)
            if self.datatype is None:
                self.datatype = _element_type(self.whole, reduces)
        self.base, self.reduces, self.named_stream = self.whole.address, reduces, stream is not None
        self.blocks = self._typed_blocks() if use.form == "w" else self._blocks()
        self._find_parts()

    def renew(self) -> None:
        """For the next start of a persistent request."""
        self.whole = _specs.renew(self.whole, self.named_stream)
        self._find_parts()

    def _find_parts(self) -> None:
        self.parts = []
        for offset, count, plan in _merged(self.blocks):
            self._add_part(offset, count, plan)

    def _blocks(self) -> list[Block]:
        plan: TypePlan = _plans.get(self.datatype)
        number, absent, counts, displacements = self.use.blocks, self.use.absent, self.counts, self.displacements
        available = self.whole.nbytes // plan.extent if plan.extent > 0 else 0
        if self.use.form == "" and number:
            first = operator.index(displacements or 0)
            count = max(available - first, 0) // number if counts is None else operator.index(counts)
            if not absent:
                return [(first * plan.extent, count * number, plan)]
            counts, displacements = count, [first + count * index for index in range(number)]
        if counts is None:
            counts = [available // number + (available % number > index) for index in range(number)]
        counts = _integers(counts if hasattr(counts, "__len__") else [counts] * number, number)
        if displacements is None:
            displacements = list(itertools.accumulate(counts, initial=0))[:-1]
        elif not hasattr(displacements, "__len__"):
            displacements = [displacements * index for index in range(number)]
        displacements = _integers(displacements, number)
        return [(displacements[at] * plan.extent, 0 if at in absent else counts[at], plan) for at in range(number)]

    def _typed_blocks(self) -> list[Block]:
        number, counts, displacements = self.use.blocks, self.counts, self.displacements
        if counts is None and displacements is None:
            counts, displacements = [1] * number, [0] * number
        if counts is None or displacements is None:
            raise ValueError("message: expecting both counts and displacements, or neither")
        triples = zip(_integers(displacements, number), _integers(counts, number), self.datatype, strict=True)
        return [
            (offset, count, _plans.get(datatype))
            if count and at not in self.use.absent
            else (0, 0, _plans.get(MPI.BYTE))
            for at, (offset, count, datatype) in enumerate(triples)
        ]

    def _add_part(self, offset: int, count: int, plan: TypePlan) -> None:
        part: Part = Part()
        part.buffer = _specs.describe_part(self.whole, offset, count, plan, self.absolute)
        # Not always the lowest offset: MPICH's true bounds take in a datatype's empty members.
        part.first = offset + plan.one.address
        low, high = offset + plan.lowest(count), offset + plan.highest(count)
        # A user's operation is handed whole extents, and may write their padding.
        if self.reduces and not self.absolute:
            low, high = min(low, offset), max(high, offset + count * plan.extent)
        if self.parts:
            low, high = min(low, self.low), max(high, self.high)
        self.low, self.high, self.gpu = low, high, self.gpu or part.buffer.gpu
        self.parts.append(part)

    def block_buffers(self) -> list[Buffer]:
        """One for each peer."""
        blocks = self.blocks
        if len(blocks) < self.use.blocks:
            offset, count, plan = blocks[0]
            count //= self.use.blocks
            blocks = [(offset + at * count * plan.extent, count, plan) for at in range(self.use.blocks)]
        return [_specs.describe_part(self.whole, offset, count, plan, self.absolute) for offset, count, plan in blocks]

    def all_blocks(self) -> Buffer:
        """Of a reduction, whose blocks follow each other."""
        return self.parts[0].buffer if self.parts else _specs.describe([None, MPI.BYTE], False, None)

    def has_leftover(self) -> bool:
        """Whether the array is no whole number of the blocks that were inferred from it, which mpi4py refuses."""
        if self.use.form == "w" or self.counts is not None or not self.blocks:
            return False
        return sum([count * plan.extent for _, count, plan in self.blocks]) != self.whole.nbytes

    def needs_staging(self) -> bool:
        return self.gpu is not None or not self.whole.contiguous

    def needs_placeholder(self) -> bool:
        """Whether mpi4py might not read the export of an array that needs no staging."""
        if not (self.absolute or self.needs_staging() or _specs.is_readable(self.whole)):
            return True
        empty_array = not self.absolute and self.whole.nbytes == 0
        return not self.parts and (self.whole.gpu is not None or empty_array)

    def is_dense(self) -> bool:
        """Not with addresses in the datatype: a CUDA-aware library looks at the base alone to tell device from host."""
        part: Part
        for part in self.parts:
            if not part.buffer.contiguous or part.buffer.managed:
                return False
        return self.whole.contiguous and not self.absolute

    def allocate(self) -> None:
        low: int = self.low // 64 * 64
        slot: Slot = _pools.bounce(self.high - low, self.gpu)
        self.slots.append(slot)
        self.base = slot.address - low

    def spec(self) -> list[Any]:
        """For mpi4py: the stand-in if one was allocated, or else the array's own memory."""
        memory = MPI.buffer.fromaddress(self.base, self.whole.nbytes) if self.base else MPI.BOTTOM
        return [memory, self.counts, self.displacements, self.datatype]

    def start_copies(self, gather: bool, group: Group) -> None:
        """A datatype with gaps crosses PCIe packed, and the CPU spreads it out."""
        part: Part
        slot: Slot
        for part in self.parts:
            buffer, slot, address = part.buffer, self.slots[0], self.base + part.first
            if self.whole.contiguous and not buffer.contiguous:
                slot = _pools.bounce(buffer.nbytes, buffer.gpu)
                self.slots.append(slot)
                twin, address = Buffer(), slot.address
                twin.set_like(buffer, self.base - self.whole.address)
                twin.place_runs()
                if gather:
                    self.packed.append((twin, slot))
                else:
                    twin.move_on_host(0, twin.nbytes, address, True)
            group.adopt(_poster.copy(buffer, 0, buffer.nbytes, slot.region, address, gather))

    def finish_gathering(self) -> None:
        for twin, slot in self.packed:
            twin.move_on_host(0, twin.nbytes, slot.address, False)

    def release(self, keep_stand_in: bool) -> None:
        self.packed = []
        while len(self.slots) > keep_stand_in:
            self.slots.pop().release()
