# cython: language_level=3
"""Collectives by NCCL, for communicators and for queues.

NCCL wants one order of launches on all ranks, and can deadlock beside another kernel that waits, even as it starts.
So it serves only the main thread, and only while the process has no queue: then a blocking call may have it, which all
ranks have entered before any launches, and so may a new queue, for as long as that lives. With one caller at a time,
all communicators of the same ranks can share one of NCCL's, which is slow to make and unsafe to free beside other work.
"""

from __future__ import annotations

import threading
import time
from _thread import interrupt_main
from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.gpumpi._collectives import c_roles
from cython.cimports.gpumpi._core import c_registry
from cython.cimports.gpumpi._device import c_driver, c_nccl
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._buffers.buffer import Buffer
from gpumpi._collectives.arguments import Arguments
from gpumpi._collectives.elements import ELEMENTS
from gpumpi._collectives.limits import Limits, limits
from gpumpi._collectives.plan import Plan
from gpumpi._collectives.signatures import name_from
from gpumpi._core.copies import Copies, copies
from gpumpi._core.job import job
from gpumpi._core.operation import Operation
from gpumpi._core.progress import Progress, progress
from gpumpi._core.team import Team
from gpumpi._device import cuda, nccl
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import gate
from gpumpi._device.gpu import FUNCTIONS, Gpu
from gpumpi._library.originals import unpatched
from gpumpi._library.values import collect
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.regions import Region
from gpumpi._selector.profile import ANY_SIZE

_copies: Copies = copies
_limits: Limits = limits
_progress: Progress = progress
_NEVER: int = ANY_SIZE
_MAIN_THREAD: int = threading.main_thread().ident or 0
# Each takes some hundred MB of the GPU.
_MOST_CLIQUES: int = 8
# In seconds.
_LONGEST_START: float = 300
_LONGEST_ABORT: int = 5
_LONGEST_LAUNCH: float = 0.5
_PAUSE: float = 0.01
_TO_START: int = 1
_INTERRUPTED: str = "Ctrl-C has interrupted its start"
_ELSEWHERE: str = "NCCL has failed or has been aborted on another rank"

_NAMES = {
    c_roles.BCAST: "ncclBroadcast",
    c_roles.ALLGATHER: "ncclAllGather",
    c_roles.ALLTOALL: "ncclSend",
    c_roles.REDUCE: "ncclReduce",
    c_roles.ALLREDUCE: "ncclAllReduce",
    c_roles.REDUCE_SCATTER_BLOCK: "ncclReduceScatter",
}
# NCCL's type and its size, and how many of SUM, PROD, MIN and MAX give gpumpi's results there. It lets a number win
# over a NaN, and rounds a narrow float after each addition. A complex sum is one of twice as many reals.
_TYPES = {"i1": (0, 1, 4), "u1": (1, 1, 4), "i4": (2, 4, 4), "u4": (3, 4, 4), "i8": (4, 8, 4), "u8": (5, 8, 4)}
_TYPES |= {"f4": (7, 4, 2), "f8": (8, 8, 2), "c8": (7, 4, 1), "c16": (8, 8, 1)}
_OPERATIONS = (0, 1, 3, 2)
_REDUCTIONS: dict[tuple[int, int], tuple[int, int, int]] = {
    (ELEMENTS.index(name), index): (kind, size, _OPERATIONS[index])
    for name, (kind, size, count) in _TYPES.items()
    for index in range(count)
}


class NcclCall:
    role: int
    root: int
    kind: int
    unit: int  # the bytes in an element
    operation: int
    block: int  # the bytes that NCCL's count stands for
    source: Buffer | None
    target: Buffer | None
    # Whether NCCL needs flat memory in place of each.
    packs: bool
    unpacks: bool

    def _lacks_form(self, buffer: Buffer | None) -> bool:
        return buffer is not None and (not buffer.contiguous or buffer.managed or buffer.address % self.unit != 0)

    def look_at_layouts(self, rank: int) -> None:
        self.packs, self.unpacks = self._lacks_form(self.source), self._lacks_form(self.target)
        if self.source is None or self.target is None or self.packs or self.unpacks:
            return
        shift: int = self.source.address - self.target.address
        if -self.source.nbytes < shift < self.target.nbytes:
            self.packs = self.role in (c_roles.ALLTOALL, c_roles.REDUCE_SCATTER_BLOCK) or shift != (
                rank * self.block if self.role == c_roles.ALLGATHER else 0
            )

    def digest(self) -> int:
        """Of what all ranks' calls have in common, in 30 bits."""
        kind: int = (self.root * 16 + self.kind) * 4 + self.operation
        return c_registry.mixed(c_registry.mixed(c_registry.mixed(0, self.block), kind), 0) >> 32

    def either(self) -> Buffer:
        return cython.cast(Buffer, self.target if self.source is None else self.source)


def _is_cut(role: int) -> bool:
    """Whether its larger array has a block for each rank."""
    return role in (c_roles.ALLGATHER, c_roles.ALLTOALL, c_roles.REDUCE_SCATTER_BLOCK)


def limit_for(spans_nodes: bool, size: int) -> int:
    """The size of a call's larger array above which NCCL takes it."""
    return _NEVER if size == 1 else _limits.nccl_between_nodes if spans_nodes else _limits.nccl_within_node


def nccl_call(arguments: Arguments, rank: int, limit: int) -> NcclCall | None:
    """None by facts that all ranks share, or if the arguments are wrong, which another way then reports."""
    role: int = arguments.signature.role
    size: int = arguments.size
    if limit == _NEVER or role not in _NAMES or not arguments.signature.equal_blocks or arguments.weight() <= limit:
        return None
    call: NcclCall = NcclCall.__new__(NcclCall)
    call.role, call.root, call.unit = role, arguments.root, 1
    if arguments.signature.reduces:
        if arguments.averages or arguments.codes not in _REDUCTIONS:
            return None
        call.kind, call.unit, call.operation = _REDUCTIONS[arguments.codes]
    source: Buffer | None = None if arguments.sent is None else arguments.sent.all_blocks()
    target: Buffer | None = None if arguments.received is None else arguments.received.all_blocks()
    whole: int = arguments.weight()
    call.block = whole // size if _is_cut(role) else whole
    if target is None and role != c_roles.BCAST and (role != c_roles.REDUCE or rank == call.root):
        return None
    if source is None and target is not None and role != c_roles.BCAST:
        source = target.slice(rank * call.block, call.block) if role == c_roles.ALLGATHER else target
        target = target.slice(0, call.block) if role == c_roles.REDUCE_SCATTER_BLOCK else target
    if (
        (_is_cut(role) and whole % size)
        or (source is not None and source.nbytes != (call.block if role == c_roles.ALLGATHER else whole))
        or (target is not None and target.nbytes != (call.block if role == c_roles.REDUCE_SCATTER_BLOCK else whole))
    ):
        return None
    call.source, call.target = source, target
    call.look_at_layouts(rank)
    return call


class Clique:
    """One of NCCL's communicators."""

    library: Any
    functions: dict[object, int]
    gpu: Gpu
    stream: int  # for blocking calls
    rank: int
    world_ranks: list[int]
    name: int  # the same on each rank
    handle: int
    lock: threading.Lock  # keeps it from being freed under a query
    is_ready: bool
    in_call: bool
    in_graphs: bool  # some of its kernels have been captured
    failure: str | None

    def __init__(self, gpu: Gpu, rank: int, world_ranks: list[int]) -> None:
        self.library, self.gpu, self.rank, self.world_ranks = nccl.load(), gpu, rank, world_ranks
        self.lock = threading.Lock()
        names = _NAMES | {name: name for name in ("ncclRecv", "ncclGroupStart", "ncclGroupEnd")}
        self.functions = {key: self.library.address(name) for key, name in names.items()}
        for index, name in enumerate(FUNCTIONS):
            c_driver.bind(index, cuda.function_address(name, 12000))

    def _invoke(self, key: object, a: int, b: int, c: int, d: int, e: int, f: int, g: int = 0, h: int = 0) -> int:
        function: int = self.functions[key]
        with cython.nogil:
            code = c_nccl.invoke_nccl(self.gpu.handle, function, a, b, c, d, e, f, g, h)
        return code

    def _exchange(self, source: int, target: int, block: int, stream: int) -> int:
        peer: int
        code: int = self._invoke("ncclGroupStart", 0, 0, 0, 0, 0, 0)
        for peer in range(len(self.world_ranks)):
            at: int = peer * block
            code = code or self._invoke(c_roles.ALLTOALL, source + at, block, 0, peer, self.handle, stream)
            code = code or self._invoke("ncclRecv", target + at, block, 0, peer, self.handle, stream)
        return self._invoke("ncclGroupEnd", 0, 0, 0, 0, 0, 0) or code

    def launch(self, call: NcclCall, source: int, target: int, stream: int) -> None:
        """Without the engine's lock, since the driver may hold it up. A side that the call lacks is 0."""
        code: int
        count: int = call.block // call.unit
        source, target = source or target, target or source
        if self.failure is not None:
            raise DeviceError(self.failure)
        self.in_call = True
        if call.role == c_roles.ALLTOALL:
            code = self._exchange(source, target, count, stream)
        elif call.role == c_roles.ALLGATHER:
            code = self._invoke(call.role, source, target, count, call.kind, self.handle, stream)
        elif call.role == c_roles.REDUCE:
            code = self._invoke(
                call.role, source, target, count, call.kind, call.operation, call.root, self.handle, stream
            )
        else:
            fifth: int = call.root if call.role == c_roles.BCAST else call.operation
            code = self._invoke(call.role, source, target, count, call.kind, fifth, self.handle, stream)
        self.in_call = False
        if code:
            self.library.check(code, _NAMES[call.role])

    def fault(self) -> str | None:
        """Of the network, which NCCL's kernels never notice."""
        try:
            with self.lock:
                if self.handle:
                    self.library.check_health(self.handle)
        except DeviceError as error:
            return str(error)
        return None

    def _warm_up(self) -> None:
        """NCCL connects an algorithm at its first use, where the host waits for the peers and a failure strands them.

        Which algorithm it takes depends on the call, the size and the type.
        """
        size: int = len(self.world_ranks)
        largest: int = max(self.gpu.memory()[1] >> 10 & -1024, 1024 * size)
        memory: Region = regions.device_region(self.gpu, 2 * largest)
        call: NcclCall = NcclCall()
        try:
            for role in _NAMES:
                for kind, unit, _ in [_TYPES["i1"], _TYPES["f4"]][: 1 + (role >= c_roles.REDUCE)]:
                    call.role, call.kind, call.unit = role, kind, unit
                    for shift in range(16, -1, -4):
                        call.block = max((largest >> shift) // (size if _is_cut(role) else 1) & -16, 16)
                        self.launch(call, memory.address, memory.address + largest, self.stream)
            self.gpu.synchronize(self.stream)
        finally:
            disposal.regions.append(memory)

    def connect(self, unique_id: bytes) -> None:
        """On a thread of its own, which NCCL never lets go if a peer fails to come."""
        try:
            gate.pass_through("starting NCCL")
            self.gpu.adopt_thread()
            self.stream = self.gpu.context.new_stream()
            with self.gpu.context.current():
                self.handle = self.library.connect(unique_id, self.rank, len(self.world_ranks))
            self._warm_up()
            self.is_ready = True
        except Exception as error:
            self.close(str(error))

    def close(self, reason: str) -> None:
        """Local. It ends this rank's kernels, whatever its peers do."""
        with self.lock:
            handle: int = self.handle
            self.failure, self.handle = self.failure or reason, 0
        deadline: float = time.monotonic() + _LONGEST_LAUNCH
        while handle and self.in_call and time.monotonic() < deadline:  # one that stays is itself waiting for a peer
            time.sleep(_PAUSE)
        if handle:
            self.library.abort(handle, 0 if self.in_graphs else _LONGEST_ABORT)


class Cliques:
    by_group: dict[int, Clique]  # by `group_of` their ranks
    refused: dict[int, str]  # why NCCL could not start on a group
    has_started: bool
    most: int
    longest_start: float
    queues: int  # that are alive
    starting: Any  # a lock. NCCL's start waits for the whole device, so no thread may make a queue meanwhile.
    owner: Callable[[Clique], None] | None  # tells the queue that NCCL serves of a failure

    def __init__(self) -> None:
        self.by_group, self.refused, self.most, self.longest_start = {}, {}, _MOST_CLIQUES, _LONGEST_START
        self.starting = threading.Lock()

    def wish(self, group: int, gpu: Gpu | None) -> int:
        """0 if this caller cannot have NCCL now. Otherwise it is the same on ranks that would use one clique."""
        if self.queues or cython.cast(cython.longlong, PyThread_get_thread_ident()) != _MAIN_THREAD:
            return 0
        clique: Clique | None = self.by_group.get(group)
        if clique is not None:
            return clique.name if clique.gpu is gpu else 0
        return 0 if group in self.refused or len(self.by_group) >= self.most else _TO_START

    def _await_start(self, clique: Clique, comm: Any, unique_id: bytes) -> None:
        """Until it has started on all ranks, or has failed on one."""
        deadline: float = time.monotonic() + self.longest_start
        thread = threading.Thread(target=cython.cast(object, clique).connect, args=(unique_id,), daemon=True)
        states = np.array([0, 1], np.int64)
        try:
            thread.start()
        except RuntimeError as error:
            clique.failure = str(error)
        while states[1] and not states[0]:
            try:
                time.sleep(_PAUSE)
            except KeyboardInterrupt:  # the peers must hear of it first
                clique.failure = _INTERRUPTED
            if time.monotonic() > deadline:
                clique.failure = f"NCCL has not started within {self.longest_start:g} s"
            states[:] = clique.failure is not None, not clique.is_ready
            comm.Allreduce(MPI.IN_PLACE, states, MPI.MAX)

    def start(self, comm: Any, world_ranks: list[int], gpu: Gpu) -> Clique | None:
        """Collective over a private communicator. All ranks get None, or none does."""
        with self.starting:
            # Another thread may have made a queue since this one's wish.
            return None if any(collect(comm, self.queues)) else self._start(comm, world_ranks, gpu)

    def _start(self, comm: Any, world_ranks: list[int], gpu: Gpu) -> Clique | None:
        clique: Clique | None = None
        reason, version, unique_id = None, "", b""
        try:
            clique = Clique(gpu, comm.rank, world_ranks)
            version, unique_id = clique.library.version, b"" if comm.rank else clique.library.unique_id()
        except (DeviceError, AttributeError) as error:
            reason = str(error)
        reasons, versions, identities, ids = zip(
            *collect(comm, (reason, version, gpu.identity, unique_id)), strict=True
        )
        reason = next(filter(None, reasons), None)
        if reason is None and len(set(versions)) > 1:
            reason = "the ranks have different versions"
        if reason is None and len(set(identities)) < comm.size and not _limits.nccl_is_forced:
            reason = "ranks share a GPU"
        if reason is None and clique is not None:
            clique.name = _TO_START + name_from(ids[0])
            self._await_start(clique, comm, ids[0])
            if (reason := next(filter(None, collect(comm, clique.failure)), None)) is None:
                self.by_group[group_of(world_ranks)], self.has_started = clique, True
                return clique
            clique.close(reason)
        self.refused[group_of(world_ranks)] = str(reason)
        if _limits.nccl_is_forced or set(reasons) != {nccl.NOT_INSTALLED}:
            counters.fall_back("NCCL", reason)
        if clique is not None and clique.failure is _INTERRUPTED:
            interrupt_main()
        return None

    def _start_for(self, team: Team, gpu: Gpu) -> Clique | None:
        everyone: Any = job.team_comm.Get_group()
        members: Any = everyone.Incl(team.world_ranks)
        try:
            comm: Any = unpatched(unpatched(job.team_comm).Create_group(members))
        except MPI.Exception:  # on all ranks, since they look for its number together
            self.refused[group_of(team.world_ranks)] = reason = "the MPI library has no communicator left for its start"
            counters.fall_back("NCCL", reason)
            return None
        finally:
            members.Free()
            everyone.Free()
        try:
            return self.start(comm, team.world_ranks, gpu)
        finally:
            comm.Free()

    def run(self, call: NcclCall, group: int, wish: int, plan: Plan) -> bool:
        """A blocking call whose streams are idle, for which all ranks have had one wish. False if NCCL cannot start."""
        clique: Clique | None = self.by_group.get(group)
        marker: Buffer = call.either().alias()
        if clique is None and wish == _TO_START:
            clique = self._start_for(plan.team, cython.cast(Gpu, plan.gpu))
            if clique is None:
                return False
        if clique is None:
            raise DeviceError(_ELSEWHERE)
        try:
            source: int = 0 if call.source is None else call.source.address
            clique.launch(call, source, 0 if call.target is None else call.target.address, clique.stream)
            marker.stream = clique.stream
            with _progress:
                end: Operation = _copies.watch_stream(marker)
                end.array = plan
                _copies.complete(end)
        except (DeviceError, MemoryError) as error:
            self.drop(clique, str(error), True)
            raise
        if clique.failure is not None:
            raise DeviceError(clique.failure)
        counters.collectives["nccl"] += 1
        return True

    def drop(self, clique: Clique, reason: str, tells: bool) -> None:
        """The peers' kernels would wait for ever for this rank's."""
        if clique.failure is not None:
            return
        clique.failure = reason
        self.by_group.pop(group_of(clique.world_ranks), None)
        if (owner := self.owner) is not None:
            owner(clique)
        for rank in clique.world_ranks if tells else ():
            if rank != job.rank:
                unpatched(job.team_comm).Send(np.array([clique.name], np.int64), rank, job.largest_tag)
        clique.close(reason)

    def look_after(self) -> None:
        """No team has the largest tag."""
        clique: Clique
        name, failed = np.zeros(1, np.int64), []
        _progress.lock()  # which keeps this thread out of MPI during some calls on files
        try:
            while self.has_started and unpatched(job.team_comm).Iprobe(MPI.ANY_SOURCE, job.largest_tag):
                unpatched(job.team_comm).Recv(name, MPI.ANY_SOURCE, job.largest_tag)
                failed.append(name[0])
        finally:
            _progress.unlock()
        for clique in list(self.by_group.values()):
            if clique.name in failed:
                self.drop(clique, _ELSEWHERE, False)
            elif reason := clique.fault():
                self.drop(clique, reason, True)

    def close(self, aborting: bool) -> None:
        """Once all ranks have finished their calls, unless the job is `aborting`. A graph lasts until the exit."""
        clique: Clique
        while self.by_group:
            clique = self.by_group.popitem()[1]
            if aborting or not clique.in_graphs:
                clique.close("the job has ended")


def group_of(world_ranks: list[int]) -> int:
    return name_from(world_ranks)


cliques = Cliques()
progress.chores.append(cliques.look_after)
