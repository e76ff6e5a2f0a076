# cython: language_level=3
"""A rank on whose arrays CUDA has failed still joins the call, so that the others raise too and do not wait."""

from __future__ import annotations

from typing import Any

import numpy as np
from cython.cimports.gpumpi._collectives import c_board
from mpi4py import MPI

from gpumpi._buffers import interchange
from gpumpi._buffers.arrays import Interchange, Library, libraries
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.order import Ordered
from gpumpi._buffers.segments import Segments
from gpumpi._collectives.deferred import Deferred
from gpumpi._collectives.failures import Dependents
from gpumpi._collectives.methods import Method
from gpumpi._collectives.mirror import Mirror, Use, is_in_place
from gpumpi._collectives.roles import Roles, staging_for
from gpumpi._collectives.selection import Choice, weigh
from gpumpi._collectives.sequence import Sequence, sequences
from gpumpi._collectives.staging import Staging
from gpumpi._core.progress import progress


class Blank:
    """Host memory in the place of an array. CUDA is never asked about it."""

    nbytes: int
    itemsize: int
    typecode: str | None
    address: int
    memory: Any

    def __init__(self, nbytes: int, itemsize: int, typecode: str | None) -> None:
        self.nbytes, self.itemsize, self.typecode = nbytes, itemsize, typecode

    def cover(self, low: int, high: int) -> None:
        """Those offsets, which may lie outside the array. All bits are set, so that a float is a NaN."""
        low = low // 64 * 64
        self.memory = np.full(high - low + 1, 0xFF, np.uint8)
        self.address = self.memory.ctypes.data - low


class Blanks(Library):
    def read(self, buffer: Buffer, array: Any, typed: bool) -> None:
        blank: Blank = array
        buffer.set_contiguous(blank.address, blank.nbytes)
        buffer.itemsize, buffer.typecode = blank.itemsize, blank.typecode

    def locate(self, buffer: Buffer, array: Any) -> None:
        buffer.gpu = None


libraries.by_type[Blank] = Blanks()


def _blank_like(array: Any, reduces: bool) -> Blank:
    buffer: Buffer = Buffer()
    member: Blank
    if array is None or array is MPI.BOTTOM:
        return Blank(0, 1, "B")
    if isinstance(array, Ordered):
        return _blank_like(array.array, reduces)
    if isinstance(array, Segments):
        whole: Blank = Blank(0, 1, "B")
        for each in array.arrays:
            member = _blank_like(each, reduces)
            whole.nbytes += member.nbytes
            if reduces and member.nbytes:
                whole.itemsize, whole.typecode = member.itemsize, member.typecode
        return whole
    library: Library = libraries.of(array)
    if type(library) is Interchange:
        export = interchange.read_without_cuda(array)
        return Blank(export.nbytes, export.itemsize, export.typecode)
    library.read(buffer, array, False)
    library.read_element(buffer, array)
    return Blank(buffer.nbytes, buffer.itemsize, buffer.typecode)


def _blank_staging(method: Method, comm: Any, arguments: dict[str, Any]) -> Staging | None:
    """Puts the blanks into `arguments`. None if not even an array's size can be read."""
    use: Use
    try:
        uses = method.uses_of(Roles(comm, arguments, method.form))
        for use in uses:
            spec = arguments[use.name]
            if not is_in_place(spec):
                is_list: bool = isinstance(spec, (list, tuple))
                blank: Blank = _blank_like(spec[0] if is_list else spec, method.reduces)
                arguments[use.name] = spec = [blank, *spec[1:]] if is_list else blank
                reach: Mirror = Mirror(spec, use, method.reduces, None)
                blank.cover(reach.low, reach.high)
        return staging_for(uses, dict(arguments), method.reduces, None)
    except Exception:  # each producer has errors of its own
        return None


def _run(choice: Choice, sequence: Sequence, send: object) -> None:
    dependents: Dependents = Dependents(choice.method, sequence.team, choice.comm, choice.staging)
    if dependents.warn((sequence.name, sequence.calls + 1, 0)):
        try:
            choice.run(send, None)
        except Exception:  # the first error is the one to raise
            pass


def join_with_blanks(method: Method, comm: Any, arguments: dict[str, Any], error: Exception) -> Any:
    """If the call has raised before it took part. Returns the request if it is persistent: each start then fails."""
    sequence: Sequence | None = sequences.find(comm) if sequences.active else None
    if sequence is None or sequence.ballot is None or not sequence.owes_call:
        return None
    staging: Staging | None = _blank_staging(method, comm, arguments)
    send, receive = arguments[method.parameters[0]], arguments.get("recvbuf")
    if method.blocking or method.persistent:
        if staging is None:
            return None
        choice: Choice = Choice(method, comm, staging, send, receive)
        if method.persistent:
            return choice.make_request(error)
        _run(choice, sequence, send)
    elif staging is not None or sequence.board is not None:
        deferred: Deferred = Deferred(sequence, comm, method.name, method.plain, staging)
        deferred.method, deferred.stance, deferred.error = method, c_board.UNREADABLE, error
        if staging is not None:
            staging.freeze()
            deferred.weight = weigh(method, sequence, send, receive)
        with progress:
            deferred.queue()
    return None
