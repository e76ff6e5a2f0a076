# cython: language_level=3
"""Runs any of mpi4py's collectives on device arrays, by giving it host mirrors of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._collectives import halves
from gpumpi._collectives.mirror import Mirror, Part, Use
from gpumpi._core.completion import completion
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._core.progress import progress
from gpumpi._core.receipts import spoiled_calls
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gpu import gpus
from gpumpi._library.calls import Mpi, mpi
from gpumpi._p2p.arrivals import control_inbox
from gpumpi._p2p.matching import communicators
from gpumpi._p2p.neighbours import neighbours
from gpumpi._p2p.posting import Poster, poster

_mpi: Mpi = mpi
_job: Job = job
_poster: Poster = poster


def _copied(numbers: Any) -> Any:
    if numbers is None:
        return None
    return [operator.index(each) for each in numbers] if hasattr(numbers, "__len__") else operator.index(numbers)


class Staging(Group):
    arguments: dict[str, Any]
    by_name: dict[str, Mirror]
    mirrors: list[Mirror]  # those that need staging
    on_gpu: bool  # or else it is here for strided host arrays
    library_op: object  # in place of the program's, if it is not None
    persistent: bool  # it is one start of a persistent request, whose stand-ins stay
    call: tuple[int, int, int] | None  # by which other ranks name a call with a request when they fail in it
    entered: bool  # mpi4py has been called
    duplicates: list[MPI.Datatype]
    inner: object  # mpi4py's request, which keeps the counts and displacements alive

    def __init__(self, uses: list[Use], arguments: dict[str, Any], reduces: bool, stream: object) -> None:
        use: Use
        mirror: Mirror
        self.arguments, self.mirrors, self.by_name, self.duplicates = arguments, [], {}, []
        for use in uses:
            mirror = Mirror(arguments[use.name], use, reduces, stream)
            self.by_name[use.name] = mirror
            if reduces and halves.stand_ins:
                self._use_stand_in(mirror)
            self.on_gpu |= mirror.gpu is not None
            if mirror.needs_staging():
                self.mirrors.append(mirror)
            if mirror.needs_placeholder():
                arguments[use.name] = mirror.spec()
        _mpi.clear_status(self.status())

    def _use_stand_in(self, mirror: Mirror) -> None:
        """mpi4py finds no datatype for such an array by itself, and the library no operation."""
        op = self.arguments.get("op", MPI.SUM)
        if (replacement := halves.operation_for(mirror.datatype, op)) is not op:
            self.library_op = replacement
            self.arguments[mirror.use.name] = mirror.spec()

    def is_needed(self) -> bool:
        """Or else the library can be given `arguments` as they are."""
        return len(self.mirrors) > 0 or self.library_op is not None

    def has_counted_writes(self) -> bool:
        return any(mirror.whole.written for mirror in self.by_name.values())

    def longest(self) -> int:
        """The bytes in the largest array."""
        return max([mirror.whole.nbytes or mirror.high - mirror.low for mirror in self.by_name.values()], default=0)

    def refuse_capture(self) -> None:
        mirror: Mirror
        for mirror in self.mirrors:
            mirror.all_blocks().refuse_capture()

    def suits_library(self, comm: object) -> bool:
        """A CUDA-aware library is sure to take plain blocks, where it only has to send them."""
        mirror: Mirror
        if not _job.aware_collectives:
            return False
        with progress:
            control_inbox.read_all()
            for mirror in self.mirrors:
                if not mirror.is_dense() or (mirror.use.reads and mirror.use.writes):
                    return False
                if mirror.gpu is not None:
                    _poster.copier_for(mirror.gpu)
                if not neighbours.library_can_map(mirror.whole, communicators.get(comm).node_ranks()):
                    return False
        return True

    def watch_streams(self, group: Group) -> None:
        """With the engine locked."""
        mirror: Mirror
        part: Part
        by_stream = {}
        for mirror in self.mirrors:
            for part in mirror.parts:
                by_stream[part.buffer.gpu, part.buffer.stream] = part.buffer
        for buffer in by_stream.values():
            try:
                group.adopt(_poster.watch_stream(buffer))
            except (DeviceError, MemoryError) as error:
                group.fail(error)

    def gather(self, staged: bool) -> None:
        """Starts the copies to the host, as members of this group. The streams have been awaited."""
        mirror: Mirror
        counters.collectives["staged" if staged else "aware"] += self.on_gpu
        for mirror in self.mirrors:
            if staged:
                if not mirror.slots:
                    mirror.allocate()
                if mirror.use.reads and self.error is None:
                    mirror.start_copies(True, self)
            elif mirror.whole.gpu is not None:
                mirror.whole.gpu.adopt_thread()
            if not self.persistent:
                self.arguments[mirror.use.name] = mirror.spec()

    def finish_gathering(self) -> None:
        mirror: Mirror
        for mirror in self.mirrors:
            mirror.finish_gathering()

    def prepare(self, staged: bool) -> None:
        self.refuse_capture()
        with progress:
            self.watch_streams(self)
            _poster.complete_members(self)
            self.gather(staged)
            _poster.complete_members(self)
        self.finish_gathering()

    def freeze(self) -> None:
        """For a call that is posted after it has returned: the program may change its lists, and free its datatypes."""
        mirror: Mirror
        for mirror in self.by_name.values():
            mirror.counts, mirror.displacements = _copied(mirror.counts), _copied(mirror.displacements)
            if mirror.use.form == "w":
                mirror.datatype = [self._kept(each) for each in mirror.datatype]
            else:
                mirror.datatype = self._kept(mirror.datatype)
            self.arguments[mirror.use.name] = mirror.spec()
        for name in ("recvcounts", "root"):
            if name in self.arguments:
                self.arguments[name] = _copied(self.arguments[name])

    def _kept(self, datatype: Any) -> Any:
        if not isinstance(datatype, MPI.Datatype) or not datatype or datatype.is_predefined:
            return datatype
        self.duplicates.append(datatype.Dup())
        return self.duplicates[-1]

    def post(self, call: Callable[..., MPI.Request], owner: object) -> None:
        """With the engine locked, once the input is on the host."""
        self.inner = self.enter(call, owner)
        self.begin_with(self.inner)

    def enter(self, call: Callable[..., Any], owner: object) -> Any:
        mode: int = gpus.relax_thread() if _job.aware else -1
        arguments = self.arguments if self.library_op is None else self.arguments | {"op": self.library_op}
        try:
            self.entered = True
            return call(owner, **arguments)
        finally:
            gpus.restore_thread(mode)

    def run(self, call: Callable[..., Any], owner: object, may_hand_over: bool, check: Any = None) -> None:
        """`check` may raise once the library has returned, and no result is then delivered."""
        try:
            self.prepare(not (may_hand_over and self.suits_library(owner)))
            self.enter(call, owner)
            if check is not None:
                check()
        except BaseException:
            self.give_up()
            raise
        with progress:
            self.begin()
            self.notify_message(0)
            _poster.complete(self)

    def start(self, call: Callable[..., MPI.Request], owner: object) -> Any:
        """Waits for the copy to the host, so that the library's call is posted before the program's next."""
        try:
            self.prepare(True)
            self.inner = self.enter(call, owner)
        except BaseException:
            self.give_up()
            raise
        with progress:
            self.begin_with(self.inner)
        return completion.request_for(self)

    def keep_stand_ins(self) -> None:
        """For a persistent request. They stay until `release`."""
        mirror: Mirror
        with progress:
            for mirror in self.mirrors:
                mirror.allocate()
                self.arguments[mirror.use.name] = mirror.spec()

    def renew(self) -> None:
        for mirror in self.by_name.values():
            mirror.renew()

    def again(self) -> Staging:
        """One start of that request."""
        start: Staging = Staging([], {}, False, None)
        start.mirrors, start.on_gpu, start.persistent = self.mirrors, self.on_gpu, True
        start.arguments, start.library_op = self.arguments, self.library_op
        return start

    def on_message(self, code: int) -> None:
        mirror: Mirror
        self.fail(MPI.Exception(code) if code else None)
        self.fail(spoiled_calls.pop(self.call, None))
        for mirror in self.mirrors:
            if mirror.use.writes and mirror.slots and self.error is None:
                mirror.start_copies(False, self)
        self.seal()

    def give_up(self) -> None:
        """Copies may still be running, so the mirrors are released only when those have finished."""
        with progress:
            self.begin()
            self.seal()

    def release(self) -> None:
        mirror: Mirror
        for mirror in self.mirrors:
            mirror.release(self.persistent)
        while self.duplicates:
            self.duplicates.pop().Free()

    def conclude(self) -> None:
        self.release()
        self.finish()
