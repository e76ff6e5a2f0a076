"""The start and the end of a job."""

import atexit
import dataclasses
import functools
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._base.settings import SettingError, settings
from gpumpi._collectives.agreement.network import votes
from gpumpi._collectives.algorithms.nccl import cliques
from gpumpi._collectives.ordering import sequences
from gpumpi._copying.copier import copiers
from gpumpi._core.background import Background
from gpumpi._core.job import NO_THREADS, job
from gpumpi._core.operation import free_pending_requests
from gpumpi._core.progress import progress
from gpumpi._device import cuda
from gpumpi._library import poller
from gpumpi._library.awareness import cuda_support, mixes_memory_in_collectives, uses_gdrcopy
from gpumpi._library.calls import mpi
from gpumpi._library.overruns import may_overrun_receives
from gpumpi._library.values import collect
from gpumpi._memory.disposal import disposal
from gpumpi._memory.pools import pools
from gpumpi._memory.remote import mappings, pairs
from gpumpi._objects.out_of_band import out_of_band
from gpumpi._p2p.control import control
from gpumpi._p2p.matching import communicators
from gpumpi._p2p.peers import peers
from gpumpi._p2p.posting import poster
from gpumpi._p2p.record import WIRE_VERSION
from gpumpi._p2p.selection import selector
from gpumpi._p2p.stalls import warn_of_stalls
from gpumpi._p2p.watched import watched
from gpumpi._streams.lifetime import queues

NO_HOOKS = "a rank could not redirect the functions of the MPI library"


class AfterExitHandlers:
    """Calls a function after every `atexit` handler, since those that were registered earlier may communicate too.

    `atexit` has no priorities, but it lets go of its handlers only when all of them have run.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        atexit.register(lambda kept: None, self)

    def __del__(self) -> None:
        self.function()


@contextmanager
def warning_of_absent_ranks() -> Iterator[None]:
    text = (
        f"gpumpi: rank {job.rank} has waited {settings.stall_warning:g} s on the other ranks to import gpumpi: "
        "every rank of COMM_WORLD must import it, unless all have GPUMPI_PROTOCOLS=eager"
    )
    timer = threading.Timer(settings.stall_warning, lambda: print(text, file=sys.stderr, flush=True))
    if 0 < settings.stall_warning < threading.TIMEOUT_MAX:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()


class Runtime:
    def __init__(self) -> None:
        self.process = 0
        self.private = MPI.Intracomm()
        self.thread: Background | None = None
        self.aborting = self.waits_to_start = False
        self.at_start: Callable[[], None] = lambda: None
        self.at_end: Callable[[], None] = lambda: None
        # Has the calls timed, and returns what prints their report, which is collective over that communicator.
        self.begin_report: Callable[[MPI.Intracomm], Callable[[], None]]
        self.print_report: Callable[[], None] = lambda: None
        self.failure: Exception | None = None  # of a queue that was left to the end

    def start(self) -> None:
        """Collective over `COMM_WORLD`, unless only `eager` is allowed. Does nothing the second time."""
        if self.process or self.waits_to_start or not MPI.Is_initialized() or MPI.Is_finalized():
            return
        self.process = os.getpid()
        job.rank = MPI.COMM_WORLD.rank
        job.largest_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        job.threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        job.fenced_landings = may_overrun_receives()
        if settings.nvtx:
            from gpumpi._core.tracing import open_range

            job.tracer = open_range
        if settings.protocols == {"eager"}:
            job.no_tokens_reason = "GPUMPI_PROTOCOLS leaves it out"
            if settings.report and job.rank == 0:  # the other ranks may lack gpumpi
                self.print_report = self.begin_report(MPI.COMM_SELF.Dup())
        else:
            with warning_of_absent_ranks():
                self.agree()
        job.started = True
        if job.threaded:
            progress.chores.append(warn_of_stalls)
            self.thread = Background()
            self.thread.start()
        # MPI calls the first at an explicit Finalize. At an implicit one Python is already gone.
        mpi.call_at_free(MPI.COMM_SELF, lambda _: self.stop())
        AfterExitHandlers(self.stop)
        self.watch_for_abort()
        self.at_start()

    @contextmanager
    def starting_afterwards(self) -> Iterator[None]:
        """The wrapper of the library's `MPI_Init` would start the job too, but cannot raise."""
        self.waits_to_start = True
        try:
            yield
        finally:
            self.waits_to_start = False
        self.start()

    def agree(self) -> None:
        private = MPI.COMM_WORLD.Dup()
        private.Set_errhandler(MPI.ERRORS_RETURN)
        # The first exchange must never change, or two versions could not tell each other apart.
        versions = np.array([WIRE_VERSION, -WIRE_VERSION])
        private.Allreduce(MPI.IN_PLACE, versions, MPI.MIN)
        if versions[0] != -versions[1]:
            raise ImportError(
                f"this job mixes gpumpi's wire versions {versions[0]} and {-versions[1]}: install one version"
            )
        # A short receive may get only a token's first byte, which must therefore be one that data seldom has.
        key = [secrets.randbits(55) << 8 | 0xF7, secrets.randbits(63)] if job.rank == 0 else [2**63 - 1] * 2
        aware = cuda_support().aware
        abilities = (
            job.hooked,
            job.threaded,
            cuda.missing_driver() is not None,
            aware,
            aware and mixes_memory_in_collectives(),
        )
        facts = np.array([*abilities, not settings.report, *key], np.int64)
        private.Allreduce(MPI.IN_PLACE, facts, MPI.MIN)
        all_hooked, all_threaded, all_without_driver, all_aware, all_mix_memory, none_reports = facts[:-2].tolist()
        job.key_low, job.key_high = facts[-2:].tolist()
        if not none_reports:
            self.print_report = self.begin_report(MPI.Intracomm(private.Dup()))
        if all_without_driver or not all_threaded or not all_hooked:
            job.no_tokens_reason = (
                NO_THREADS if not all_threaded else "no rank has a CUDA driver" if all_without_driver else NO_HOOKS
            )
            if job.no_tokens_reason == NO_HOOKS:
                counters.fall_back("every quick path", NO_HOOKS)
                if job.rank == 0:
                    print(
                        f"gpumpi: all device data moves through the host in one piece, since {NO_HOOKS}",
                        file=sys.stderr,
                        flush=True,
                    )
            private.Free()
            return
        node = MPI.Intracomm(private.Split_type(MPI.COMM_TYPE_SHARED))
        job.node_ranks = collect(node, job.rank)
        job.spans_nodes = node.size < private.size
        if job.spans_nodes:
            pools.expect_network()
        self.private, job.comm, job.team_comm = private, mpi.handle(private), MPI.Intracomm(private.Dup())
        out_of_band.open(private)
        control.open_rings(node)
        node.Free()
        job.tokens, job.aware, job.aware_collectives = True, bool(all_aware), bool(all_mix_memory)
        job.gdrcopy = job.aware and not job.fenced_landings and uses_gdrcopy()
        job.self_comm = MPI.COMM_SELF.Dup()
        job.self_comm.Set_errhandler(MPI.ERRORS_RETURN)
        watched.open()
        sequences.open(private)

    def watch_for_abort(self) -> None:
        """`python -m mpi4py` aborts a failed job only after our exit handler, which must not wait for other ranks."""
        set_abort_status = MPI._set_abort_status

        @functools.wraps(set_abort_status)
        def note_abort(status: int) -> None:
            self.aborting = bool(status)
            set_abort_status(status)

        MPI._set_abort_status = note_abort

    def stop(self) -> None:
        if not job.started or os.getpid() != self.process:
            return
        counters.meter = None  # the calls from here on are gpumpi's own
        self.failure = queues.close_all(self.aborting)
        if self.thread is not None:
            self.thread.stop()
        if self.aborting:
            cliques.close(True)
        progress.enter()
        try:
            if not self.aborting:
                self.drain()
                self.continue_eagerly()
                self.print_report()
        finally:
            job.started = False
            progress.leave()
            self.at_end()

    def continue_eagerly(self) -> None:
        """`Finalize` goes on to call the delete callbacks of `COMM_SELF`, in which a program may still communicate."""
        job.threaded = False
        for communicator in communicators.by_handle.values():
            communicator.queues, communicator.latest = {}, None

    def wait_for(self, request: MPI.Request) -> None:
        while not request.Test():
            votes.look_for_questions()
            watched.search_now_and_then()
            progress.step()

    def drain(self) -> None:
        for communicator in list(communicators.by_handle.values()):
            poster.flush(communicator)
        if job.tokens:
            out_of_band.close(self.wait_for)
            # Until every rank is here, one of them may still need this one's half of a transfer.
            self.wait_for(self.private.Ibarrier())
            sequences.close()
            cliques.look_after()
            cliques.close(False)
        else:
            while poller.transfers.first is not None:
                progress.step()
        while (receive := poller.receives.first) is not None:
            mpi.cancel(receive)
            while receive.watched:
                progress.step()
        if job.tokens:
            self.drain_control_messages()
        mappings.discard_all()
        disposal.regions += pairs.opened
        disposal.finish()
        if job.tokens:
            # Memory must outlive the other ranks' mappings of it.
            self.private.Barrier()
            job.tokens = False
            watched.close()
            votes.close()
            job.self_comm.Free()
            self.private.Free()
            job.team_comm.Free()
            out_of_band.comm.Free()
        for region in pairs.patterns.values():
            region.close()
        pools.close()
        free_pending_requests()

    def drain_control_messages(self) -> None:
        """Until a count of all control messages finds that none was written since the one before."""
        sent, expected, before = np.zeros(self.private.size, np.int64), np.zeros(1, np.int64), -1
        control.expected_over_mpi += job.spans_nodes
        while True:
            for rank, peer in peers.by_rank.items():
                sent[rank] = peer.messages_sent
            self.wait_for(self.private.Ireduce_scatter_block(sent, expected))
            while (
                control.messages_received < expected[0]
                or control.has_work()
                or any(copier.busy() for copier in copiers.all)
            ):
                progress.step()
            total = np.array([sum(peer.messages_sent for peer in peers.by_rank.values())])
            self.wait_for(self.private.Iallreduce(MPI.IN_PLACE, total))
            if total[0] == before:
                break
            before = int(total[0])
        control.stop_listening()


runtime = Runtime()
job.start, job.stop = runtime.start, runtime.stop


@contextmanager
def forcing(protocol: str, chunk_size: int | None = None) -> Iterator[None]:
    """For tools and tests: this rank's device sends of more than 4 KiB try that protocol first."""
    if protocol not in settings.protocols:
        raise SettingError(f"{protocol!r} is not among the allowed protocols: {', '.join(sorted(settings.protocols))}")
    selector.build(dataclasses.replace(settings, chunk_size=chunk_size or settings.chunk_size), protocol)
    try:
        yield
    finally:
        selector.build(settings, None)
