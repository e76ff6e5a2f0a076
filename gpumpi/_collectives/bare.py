# cython: language_level=3
"""The quick way to read the commonest blocking calls: equal blocks in device arrays, of predefined datatypes.

Whatever it is unsure of it leaves to the mirrors, which also say what is wrong with bad arguments.
"""

from __future__ import annotations

import operator
from typing import Any

import cython
from cython.cimports.gpumpi._collectives import c_roles
from mpi4py import MPI

from gpumpi._base.counters import Counters, counters
from gpumpi._buffers.arrays import CuPy, Libraries, Library, Torch, libraries
from gpumpi._buffers.buffer import Buffer
from gpumpi._buffers.recall import Recall, recall
from gpumpi._collectives import halves
from gpumpi._collectives.elements import kernel_codes
from gpumpi._collectives.exposure import gather_in_stream_order
from gpumpi._collectives.methods import Method
from gpumpi._collectives.mirror import element_type
from gpumpi._collectives.plan import Plan, plan_for, side_of
from gpumpi._collectives.sequence import Sequence
from gpumpi._copying.standby import Standby
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._core.progress import Progress, progress
from gpumpi._core.team import Team
from gpumpi._library.calls import Mpi, mpi
from gpumpi._memory.pools import Pools, pools
from gpumpi._p2p.posting import Poster, poster

_counters: Counters = counters
_job: Job = job
_libraries: Libraries = libraries
_mpi: Mpi = mpi
_pools: Pools = pools
_poster: Poster = poster
_progress: Progress = progress
_recall: Recall = recall
_LARGEST_FOR_STANDBY: int = 64 << 10  # a longer call outlasts its wait
_IN_PLACE: object = MPI.IN_PLACE
_SUM: object = MPI.SUM
_index: Any = operator.index
_Op: type = MPI.Op
_Datatype: type = MPI.Datatype
_memory_at: Any = MPI.buffer.fromaddress


class Element:
    datatype: MPI.Datatype
    size: int
    codes: dict[int, tuple[int, int] | None]  # the kernel's, by the handle of the operation

    def __init__(self, datatype: MPI.Datatype) -> None:
        self.datatype, self.size, self.codes = datatype, datatype.size, {}

    def codes_for(self, op: object) -> tuple[int, int] | None:
        handle: object = _mpi.handle(op)
        if handle not in self.codes:
            self.codes[handle] = kernel_codes(self.datatype, op)  # type: ignore[index]
        return self.codes[handle]  # type: ignore[index]


# By a datatype's handle, and by an array's type for calls that move and for those that reduce.
_named: dict[int, Element] = {}
_moved: dict[object, Element] = {}
_reduced: dict[object, Element] = {}


def _named_element(datatype: Any) -> Element | None:
    element: Element | None = _named.get(_mpi.handle(datatype))
    if element is None and datatype and datatype.is_predefined and 0 < datatype.size == datatype.extent:
        _named[_mpi.handle(datatype)] = element = Element(datatype)
    return element


def may_be_on_gpu(spec: Any) -> bool:
    """Whether it is an array of the libraries that are read here."""
    array: object = spec[0] if (type(spec) is list or type(spec) is tuple) and spec else spec
    if array is None or array is _IN_PLACE:
        return False
    library: Library = _libraries.of(array)
    return type(library) is CuPy or type(library) is Torch


class Bare(Group):
    """As a group, it is the call's trip through the host, on which its memory stays until the copies have finished."""

    method: Method
    arrays: tuple[Any, Any]
    sent: Buffer | None
    received: Buffer | None
    sent_element: Element
    element: Element  # of what was read last
    root: int
    op: object
    counts: list[int] | None  # of a `Reduce_scatter`
    codes: tuple[int, int] | None
    size: int
    rank: int
    entered: bool  # mpi4py has been called

    def _read(self, spec: Any, blocks: int, writable: bool) -> Buffer | None:
        element: Element | None = None
        array: Any = spec
        if not may_be_on_gpu(spec):
            return None
        if type(spec) is list or type(spec) is tuple:
            array = spec[0]
            if not isinstance(spec[-1], _Datatype) or (element := _named_element(spec[-1])) is None:
                return None
            if len(spec) == 3 and type(spec[1]) is int:
                spec = (array, spec[1] * blocks, spec[2])
            elif len(spec) != 2:
                return None
        buffer: Buffer = _recall.describe(spec, array, writable)
        if buffer.failure is not None:
            raise buffer.failure
        if buffer.gpu is None or not buffer.nbytes:
            return None
        if element is None:
            known: dict[object, Element] = _reduced if self.method.reduces else _moved
            if (element := known.get(array.dtype)) is None:
                known[array.dtype] = element = Element(element_type(array, self.method.reduces))
        self.element = element
        buffer.refuse_capture()
        return None if buffer.nbytes % (blocks * element.size) else buffer

    def read(self, send: object, receive: object) -> bool:
        """Whether it has understood the call."""
        role: int = self.method.role
        is_root: bool = self.root == self.rank
        if role == c_roles.BCAST and not is_root:
            send, receive = None, send
        scatters: bool = role == c_roles.SCATTER or role == c_roles.ALLTOALL or role == c_roles.REDUCE_SCATTER_BLOCK
        gathers: bool = role == c_roles.GATHER or role == c_roles.ALLGATHER or role == c_roles.ALLTOALL
        if send is not None and send is not _IN_PLACE and (is_root or role != c_roles.SCATTER):
            self.sent = self._read(send, self.size if scatters else 1, False)
            self.sent_element = self.element
            if self.sent is None:
                return False
        if (
            receive is not None
            and receive is not _IN_PLACE
            and (is_root or (role != c_roles.GATHER and role != c_roles.REDUCE))
        ):
            holds_all: bool = gathers or (role == c_roles.REDUCE_SCATTER_BLOCK and self.sent is None)
            self.received = self._read(receive, self.size if holds_all else 1, True)
            if self.received is None:
                return False
        if not self.method.reduces:
            return self.sent is not None or self.received is not None
        if self.received is None and (self.sent is None or role != c_roles.REDUCE or is_root):
            return False
        if not isinstance(self.op, _Op) or (self.sent is not None and self.sent_element is not self.element):
            return False
        self.codes = self.element.codes_for(self.op)
        return self.codes is not None

    def _gets_result(self) -> bool:
        return self.received is not None and (self.rank > 0 or self.method.role != c_roles.EXSCAN)

    def weight(self) -> int:
        """The size of the larger array on any rank."""
        role: int = self.method.role
        if role == c_roles.GATHER and self.sent is not None:
            return self.sent.nbytes * self.size
        if role == c_roles.SCATTER and self.received is not None:
            return self.received.nbytes * self.size
        return max(0 if self.sent is None else self.sent.nbytes, 0 if self.received is None else self.received.nbytes)

    def plan(self, team: Team) -> Plan:
        plan: Plan = plan_for(self.method, team, self.arrays, self.root)
        if self.codes is None:
            plan.move(
                None if self.sent is None else side_of([self.sent]),
                None if self.received is None else side_of([self.received]),
            )
        else:
            plan.element, plan.operation = self.codes
            source: Buffer = cython.cast(Buffer, self.received if self.sent is None else self.sent)
            plan.in_place = self.sent is None
            plan.reduce(source, self.received if self._gets_result() else None, self.element.size, self.counts)
        return plan

    def stage(self, comm: object, sequence: Sequence) -> None:
        """Has the library make the call on packed copies in host memory."""
        sent: Buffer | None = self.sent
        received: Buffer | None = self.received
        standby: Standby | None = None
        role: int = self.method.role
        in_place: bool = sent is None and role != c_roles.BCAST and role != c_roles.SCATTER
        source: Buffer | None = received if in_place else sent
        skip: int = 0 if sent is None else (sent.nbytes + 63) // 64 * 64
        gpu = cython.cast(Buffer, received if sent is None else sent).gpu
        _counters.collectives["staged"] += 1
        _progress.enter()
        try:
            self.slot = _pools.bounce(skip + (0 if received is None else received.nbytes), gpu)
            self.begin()
            self._fetch(source)
            standby = self._stand_by()
            _poster.complete_members(self)
            _progress.leave()
            try:
                self._call(comm, self.slot.address, self.slot.address + skip)
                sequence.leave_library()
            finally:
                _progress.enter()
            if received is not None and self._gets_result():
                address: int = self.slot.address + skip
                self.adopt(_poster.copy(received, 0, received.nbytes, self.slot.region, address, False))
                _poster.copier_for(received.gpu).inbound.flush()  # type: ignore[arg-type]
                _poster.complete_members(self)
        finally:
            if standby is not None:
                standby.dismiss()
            if self.slot is not None:
                self.seal()
            _progress.leave()

    def _fetch(self, source: Buffer | None) -> None:
        received: Buffer | None = self.received
        assert self.slot is not None
        if received is not None and (
            source is None or received.stream != source.stream or received.gpu is not source.gpu
        ):
            self.adopt(_poster.watch_stream(received))
        if source is not None and not gather_in_stream_order(source, self.slot, self):
            _poster.await_stream(source)
            self.adopt(_poster.copy(source, 0, source.nbytes, self.slot.region, self.slot.address, True))

    def _stand_by(self) -> Standby | None:
        """Launches the kernel that will copy the result, as a blocking receive does."""
        if self.received is None or self.received.nbytes > _LARGEST_FOR_STANDBY or not self._gets_result():
            return None
        standby: Standby = _poster.copier_for(self.received.gpu).standby  # type: ignore[arg-type]
        if _job.outstanding > 1 + self.waiting or not _mpi.is_alone() or not standby.expect(self.received):
            return None
        standby.launch_ahead()
        return standby

    def _call(self, comm: object, source: int, target: int) -> None:
        method: Method = self.method
        send: object = None if self.sent is None else (_memory_at(source, self.sent.nbytes), self.sent_element.datatype)
        receive: object = (
            None if self.received is None else (_memory_at(target, self.received.nbytes), self.element.datatype)
        )
        if method.role == c_roles.BCAST:
            arguments: tuple[object, ...] = (comm, send or receive)
        else:
            arguments = (comm, send or _IN_PLACE, receive or (_IN_PLACE if method.role == c_roles.SCATTER else None))
        if self.counts is not None:
            arguments += (self.counts,)
        if method.reduces:
            arguments += (halves.operation_for(self.element.datatype, self.op) if self.element.size == 2 else self.op,)
        if method.root_at < len(method.parameters):
            arguments += (self.root,)
        self.entered = True
        method.plain(*arguments)


def read_bare(
    method: Method, team: Team, send: object, receive: object, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> Bare | None:
    """For a blocking call with equal blocks."""
    given: int = len(positional)
    if not method.buffers <= given + len(keywords) <= len(method.parameters):
        return None
    if keywords and not method.takes(given, keywords):
        return None
    root: object = positional[method.root_at] if method.root_at < given else keywords.get("root", 0)
    if type(root) is not int or not 0 <= root < team.size:
        return None
    bare: Bare = Bare.__new__(Bare)
    bare.method, bare.arrays, bare.root, bare.size, bare.rank = method, (send, receive), root, team.size, team.rank
    bare.op = positional[method.op_at] if method.op_at < given else keywords.get("op", _SUM)
    if method.role == c_roles.REDUCE_SCATTER:
        counts: Any = positional[2] if given > 2 else keywords.get("recvcounts")
        bare.counts = [_index(count) for count in counts]
    return bare if bare.read(send, receive) else None
