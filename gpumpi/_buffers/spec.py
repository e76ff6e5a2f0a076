# cython: language_level=3
"""From an mpi4py buffer spec to a `Buffer`. A spec that mpi4py rejects raises the same kind of error."""

import operator
from typing import Any

import cython
import numpy as np
from cython.cimports.gpumpi._buffers import c_views
from mpi4py import MPI

from gpumpi._buffers.arrays import Libraries, Library, await_current_gpu, libraries, stream_of_address
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.datatypes import TypePlan, TypePlans, type_plans
from gpumpi._buffers.interchange import stream_handle
from gpumpi._buffers.order import Ordered
from gpumpi._buffers.typemap import TooIntricate
from gpumpi._device.gpu import Gpus, Place, gpus

_libraries: Libraries = libraries
_plans: TypePlans = type_plans
_gpus: Gpus = gpus
_MOST_BYTES: int = 1 << 60
_index: Any = operator.index
_BOTTOM: object = MPI.BOTTOM
_IN_PLACE: object = MPI.IN_PLACE
_Datatype: type = MPI.Datatype
_ndarray: object = np.ndarray
_Ordered: object = Ordered
_DATATYPES: tuple[type, ...] = (MPI.Datatype, str)


def refuse_counts_on_device(values: Any) -> None:
    """Names the cause, where counts or displacements have turned out to be no integers."""
    if isinstance(values, (list, tuple)):
        for each in values:
            refuse_counts_on_device(each)
    elif hasattr(values, "__cuda_array_interface__"):
        raise TypeError(
            "counts and displacements must be on the host, but these are in a device array: pass array.tolist()"
        ) from None


def _host_integer(value: object) -> Any:
    try:
        return _index(value)
    except TypeError:
        refuse_counts_on_device(value)
        raise


class Specs:
    def array_of(self, spec: Any) -> object:
        return spec[0] if isinstance(spec, (list, tuple)) and spec else spec

    def describe(self, spec: Any, writable: bool, stream: object) -> Buffer:
        if not isinstance(spec, (list, tuple)):
            return self.describe_array(spec, False, writable, stream)
        if len(spec) == 3 and type(spec[1]) is int:  # the commonest form, without building tuples
            return self.describe_items(spec[0], spec[1], None, spec[2], writable, stream)
        if len(spec) == 2 and isinstance(spec[1], _Datatype):
            return self.describe_items(spec[0], None, None, spec[1], writable, stream)
        array, count, displacement, datatype = self.split(spec, (tuple, list))
        return self.describe_items(array, count, displacement, datatype, writable, stream)

    def split(self, spec: Any, pairs: tuple[type, ...]) -> tuple[Any, Any, Any, Any]:
        """(array, count, displacement, datatype). A count of a type in `pairs` is (count, displacement)."""
        if len(spec) == 4:
            return tuple(spec)
        if len(spec) == 3:
            array, count, datatype = spec
        elif len(spec) == 2:
            array, count, datatype = (spec[0], None, spec[1]) if isinstance(spec[1], _DATATYPES) else (*spec, None)
        else:
            raise ValueError("message: expecting 2 to 4 items")
        pair: Any = count if isinstance(count, pairs) else (count, None)
        count, displacement = pair
        return array, count, displacement, datatype

    def describe_array(self, array: Any, typed: bool, writable: bool, stream: object) -> Buffer:
        buffer: Buffer = Buffer.__new__(Buffer)
        if type(array) is _Ordered:
            array, buffer.order = array.array, array.order
        library: Library = _libraries.of(array)
        buffer.array, buffer.library = array, library
        library.read(buffer, array, typed)
        if writable and buffer.refusal is not None:
            raise BufferError(f"cannot receive into this buffer: {buffer.refusal}")
        if buffer.nbytes or (typed and buffer.address):
            library.locate(buffer, array)
        if buffer.axes_in_fortran_order:
            library.check_order(buffer, array)
        if not buffer.contiguous and buffer.parts is None:
            if writable and buffer.overlaps_itself():
                raise ValueError("cannot receive into a view whose elements overlap")
            buffer.place_runs()
        if stream is not None:
            buffer.stream = stream_handle(stream)
        elif buffer.gpu is not None:
            buffer.stream = library.stream(buffer, array, False)
        if buffer.gpu is None and (stream is not None or library.has_kernels):
            self._await_on_host(buffer, stream is not None, False)
        if writable and library.counts_writes:
            buffer.written = True
            library.note_write(buffer, array)
        return buffer

    def _await_on_host(self, buffer: Buffer, named: bool, again: bool) -> None:
        """Host memory travels without the GPU, so a stream that may be using it is waited for here."""
        library: Library | None = buffer.library  # type: ignore[assignment]
        if buffer.nbytes and named:
            await_current_gpu(buffer.stream)
        elif buffer.nbytes and library is not None and library.has_kernels:
            library.await_kernels(buffer, buffer.array, again)

    def renew(self, buffer: Buffer, named: bool) -> Buffer:
        """For the next start of a persistent request. Unless a stream was `named`, the current one may be another."""
        library: Library | None = buffer.library  # type: ignore[assignment]
        if library is not None:
            buffer = library.renew(buffer)
            if buffer.written:
                library.note_write(buffer, buffer.array)
            if buffer.gpu is not None and not named:
                buffer.stream = library.stream(buffer, buffer.array, True)
        if buffer.gpu is None:
            self._await_on_host(buffer, named, True)
        return buffer

    def read_element(self, buffer: Buffer) -> None:
        library: Library = buffer.library  # type: ignore[assignment]
        library.read_element(buffer, buffer.array)

    def describe_items(
        self, array: object, count: Any, displacement: Any, datatype: object, writable: bool, stream: object
    ) -> Buffer:
        buffer: Buffer
        absolute: bool = array is None or array is _BOTTOM
        plan: TypePlan | None = _plans.get(datatype) if absolute or datatype is not None else None
        if absolute:
            buffer = Buffer.__new__(Buffer)
            buffer.contiguous, buffer.stream = True, 0 if stream is None else stream_handle(stream)
        else:
            buffer = self.describe_array(array, plan is not None, writable, stream)
        if plan is None:
            self.read_element(buffer)
        extent: int = buffer.itemsize if plan is None else plan.extent
        skip: int = 0 if displacement is None else self._skip(_host_integer(displacement), extent, buffer.nbytes)
        items: int = self._infer_count(buffer.nbytes - skip, extent) if count is None else _host_integer(count)
        if items > 0 and array is None:
            raise ValueError(f"message: buffer is None but count is {items}")
        self._take(buffer, skip, items, extent, plan, absolute)
        if absolute and stream is None:
            buffer.stream = stream_of_address(buffer)
        return buffer

    def _take(self, buffer: Buffer, skip: int, items: int, extent: int, plan: TypePlan | None, absolute: bool) -> None:
        if items < 0:
            raise ValueError(f"message: negative count {items}")
        span: int = max(extent, -extent, 1)
        if plan is not None:
            span = max(span, plan.size)
        if items > _MOST_BYTES // span:
            raise ValueError(f"message: count {items} is past the end of any buffer")
        if plan is None or plan.dense:
            self._take_dense(buffer, skip, items * extent)
        else:
            self._take_derived(buffer, skip, items, plan)
        if not buffer.nbytes:
            buffer.set_contiguous(0, 0)
            buffer.gpu, buffer.parts, buffer.skip = None, None, 0
        elif absolute:
            self._locate_absolute(buffer)
        buffer.is_eager = plan is not None and plan.splits_token
        buffer.place_runs()

    def _skip(self, displacement: int, extent: int, nbytes: int) -> int:
        if displacement < 0:
            raise ValueError(f"message: negative displacement {displacement}")
        if displacement and extent <= 0:
            raise ValueError(f"message: cannot handle displacement, datatype extent {extent}")
        if displacement and displacement > nbytes // extent:
            raise ValueError(f"message: displacement {displacement} out of bounds, the buffer has {nbytes // extent}")
        return displacement * extent

    def _infer_count(self, nbytes: int, extent: int) -> int:
        if nbytes and (extent <= 0 or nbytes % extent):
            raise ValueError(f"message: cannot infer count, buffer length {nbytes} and datatype extent {extent}")
        return nbytes // extent if nbytes else 0

    def _take_dense(self, buffer: Buffer, skip: int, nbytes: int) -> None:
        if nbytes and (skip < 0 or skip + nbytes > buffer.nbytes):
            # As in mpi4py, a count may run past a host buffer, or past a bare address of length 0.
            if not buffer.contiguous or (buffer.gpu is not None and buffer.nbytes):
                raise ValueError(f"message: the count reaches {skip + nbytes} bytes into an array of {buffer.nbytes}")
            self._check_allocation(buffer, skip, skip + nbytes)
        buffer.narrow(skip, nbytes)

    def _take_derived(self, buffer: Buffer, skip: int, items: int, plan: TypePlan) -> None:
        if not buffer.contiguous:
            raise ValueError("message: a datatype with gaps needs a contiguous array, not a strided view or Segments")
        if items and plan.size:
            self._check_allocation(buffer, skip + plan.lowest(items), skip + plan.highest(items))
        plan.lay_over(buffer, buffer.address + skip, items)

    def _check_allocation(self, buffer: Buffer, low: int, high: int) -> None:
        """A datatype may reach past the stated length of its array, but not out of the memory around it."""
        if buffer.gpu is None or (low >= 0 and high <= buffer.nbytes):
            return
        start: int = buffer.allocation_base - buffer.address
        if low < start or high > start + buffer.allocation_size:
            size: int = buffer.nbytes or start + buffer.allocation_size  # a bare address has no length of its own
            raise ValueError(f"message: it reaches bytes {low} to {high} of a device array of {size} bytes")

    def _locate_absolute(self, buffer: Buffer) -> None:
        """With `MPI.BOTTOM`, each block of the datatype may be another array."""
        other: Place = Place()
        _gpus.locate(buffer.address, buffer)
        offsets = [] if buffer.runs is None else buffer.runs.rows[:, 0].tolist()
        for count, stride in buffer.axes():
            offsets.append((count - 1) * stride)
        for offset in offsets:
            _gpus.locate(buffer.address + offset, other)
            if other.gpu is not buffer.gpu:
                raise ValueError("message: a datatype's addresses must lie all on one GPU or all on the host")

    def is_too_intricate(self, spec: Any) -> bool:
        if isinstance(spec, (list, tuple)) and spec and isinstance(spec[-1], _Datatype) and spec[-1]:
            try:
                _plans.get(spec[-1])
            except TooIntricate:
                return True
        return False

    def is_plain_host(self, spec: Any, writes: bool) -> bool:
        """Whether mpi4py can surely be given it as it is, for one call. False if in doubt."""
        array = self.array_of(spec)
        if spec is None or array is _IN_PLACE:
            return True
        if type(array) is _ndarray and c_views.owns_c_ordered_memory(array) and not c_views.has_added_dtype(array):
            return True
        try:
            if array is None or array is _BOTTOM:  # the addresses are in the datatype
                return self.describe(spec, False, None).gpu is None
            if _libraries.of(array).is_on_device(array):
                return False
            buffer: Buffer = self.describe_array(array, True, False, None)
        except TooIntricate:
            return True
        except Exception:  # it may be an argument that this rank's part in a collective ignores
            return False
        if buffer.gpu is not None or not buffer.contiguous or not self.is_readable(buffer):
            return False
        if (array is spec or not isinstance(spec[-1], _DATATYPES)) and self.has_foreign_elements(buffer):
            return False
        if writes:
            cython.cast(Library, buffer.library).note_write(buffer, buffer.array)
        return True

    def counts_writes(self, spec: Any) -> bool:
        """For a plain host array, as is the next."""
        return _libraries.of(self.array_of(spec)).counts_writes

    def has_streams(self, spec: Any) -> bool:
        """Whether each start of a persistent request must ask about it again."""
        array = self.array_of(spec)
        return array is not None and array is not _BOTTOM and _libraries.of(array).has_kernels

    def is_readable(self, whole: Buffer) -> bool:
        """By mpi4py, which refuses `Ordered` and some contiguous exports: one element with a negative stride, say."""
        if whole.order is not None:
            return False
        if whole.library is _libraries.buffer_protocol:
            return True
        if not whole.nbytes:  # an empty array lies nowhere, so it may be a device's
            return False
        try:
            MPI.buffer.frombuffer(whole.array, True)  # type: ignore[arg-type, unused-ignore]
        except Exception:  # each producer has errors of its own
            return False
        return True

    def has_foreign_elements(self, whole: Buffer) -> bool:
        """Without a datatype, mpi4py refuses those, or takes them for bytes."""
        self.read_element(whole)
        return whole.typecode is not None and whole.typecode not in MPI._typedict

    def describe_part(self, whole: Buffer, skip: int, items: int, plan: TypePlan, absolute: bool) -> Buffer:
        """`items` of a datatype, `skip` bytes into an array that has been described."""
        part: Buffer = whole.alias()
        self._take(part, skip, items, plan.extent, plan, absolute)
        return part

    def describe_host_copy(self, array: object, message: Buffer) -> Buffer:
        copy: Buffer = self.describe_array(array, True, True, None)
        if copy.nbytes:
            _gpus.locate(copy.address, copy)
        if copy.gpu is not None or not copy.contiguous:
            raise ValueError("host_copy must be a contiguous host array")
        if copy.nbytes < message.nbytes:
            raise ValueError(f"host_copy has {copy.nbytes} bytes, but the buffer has {message.nbytes}")
        return copy


specs = Specs()
