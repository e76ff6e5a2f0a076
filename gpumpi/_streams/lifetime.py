"""Making a queue, waiting for it, and ending it so that nothing spins on."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._base.settings import settings
from gpumpi._core.completion import completion
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._device import cuda
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gate import gate
from gpumpi._device.gpu import gpus
from gpumpi._device.ordering import Ordering
from gpumpi._memory.disposal import disposal
from gpumpi._streams.call import QueueCall
from gpumpi._streams.nccl import QueueNccl
from gpumpi._streams.routes import Routes, first_failure
from gpumpi._streams.sequencer import Sequencer
from gpumpi._streams.status import CLOSED, GIVEN_UP, OUT_OF_STEP, RANK_FAILED, QueueError, Status, describe_tag, name_of
from gpumpi._streams.waiting import waiting_kernels

# In seconds.
SPIN_FOR, LONGEST_PAUSE, AFTER_A_FAULT = 0.002, 0.01, 1.0
# When every rank has made its last call, and its kernel has run for so many of the longest pauses without anything
# moving, nothing ever will.
QUIET_PAUSES = 100
# What a rank's calls are doing at `Free`. One that stands behind other work on its stream counts as moving.
IDLE, STUCK, UNSCHEDULED, MOVING = range(4)
LOCKED_DRIVER = (
    "A thread of this rank is in a CUDA call that waits for that kernel, and no thread can use the GPU until it "
    "returns. A kernel's or a library's first use does that, and so does giving memory back to CUDA. Run one step "
    "with queue.synchronize() after each call first, and set CUDA_MODULE_LOADING=EAGER. queue.abort() ends the wait."
)
DIFFERENT_CALLS = (
    "the ranks have disagreed on the number of the queue's collectives, or on one's call, size, root, type or "
    "operation, so later ones may have had wrong results"
)
SHARED_CONNECTIONS = (
    "Work on other streams may stand behind that kernel in one of CUDA's hardware queues. If the peer needs such "
    "work, raise CUDA_DEVICE_MAX_CONNECTIONS, or queue that work first."
)


def pauses() -> Iterator[None]:
    """Between two looks at the GPU, the communicators' own transfers go on, and Ctrl-C gets its turn."""
    start = time.monotonic()
    while True:
        yield
        completion.advance(None)
        if (waited := time.monotonic() - start) > SPIN_FOR:
            time.sleep(min(waited / 50, LONGEST_PAUSE))


def until(condition: Callable[[], object]) -> Iterator[None]:
    while not condition():
        yield


def run_together(tasks: list[Iterator[None]]) -> None:
    """Each yields whenever it has to wait."""
    for _ in pauses():
        if not (tasks := [task for task in tasks if next(task, True) is None]):
            return


def warn(text: str) -> None:
    print(f"gpumpi: rank {job.rank} {text}", file=sys.stderr, flush=True)


def describe_wait(peer: int, tag: int, sends: bool, collective: bool, serial: int) -> str:
    if collective:
        return f"a queued {name_of(tag)}, for rank {peer} of its queue"
    return f"a queued {'send to' if sends else 'receive from'} rank {peer} of its queue, with {describe_tag(tag)}"


class Abandoned(QueueError):
    """Its text names the rank."""


class Queue:
    """All of a queue but its calls."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        stream: object,
        protocols: Container[str] = settings.protocols,
        allows_nccl: bool = False,
    ) -> None:
        """Collective. It needs no rank's GPU to be idle, but for loading the kernel of a process's first queue."""
        self.comm = MPI.Intracomm(comm).Dup()
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.stalled: tuple[Any, float] = None, 0.0
        self.lock = threading.RLock()  # over its end, which the progress thread and `abort` must not run into
        self.is_closing, self.quiet_pauses = False, 0
        self.waits_at_vote: list[Any] = []
        self.vote: tuple[MPI.Request, Any] | None = None
        self.failure: QueueError | None = None
        self.aborter: threading.Thread | None = None
        node = MPI.Intracomm(self.comm.Split_type(MPI.COMM_TYPE_SHARED, self.comm.rank))
        try:
            if reason := first_failure(self.comm, self.open_gpu):
                raise DeviceError(f"a rank could not prepare its GPU for a queue: {reason}")
            self.routes = Routes(self.comm, self.gpu, self.status, protocols)
            self.connect(node)
        except BaseException:
            self.comm.Free()
            raise
        finally:
            node.Free()
        self.sequencer = Sequencer(self.routes, self.ordering, self.side_stream, self.first_event)
        if self.sequencer.takes_turns:
            self.sequencer.takes_turns, self.ordering.early = self.has_stream_waits(), False
        self.call = QueueCall(self.sequencer, stream)
        self.nccl = QueueNccl(self.sequencer, self.comm, allows_nccl)
        waiting_kernels.add(self.sequencer)
        queues.live.append(self)

    def open_gpu(self) -> None:
        # Only a process that uses a GPU pays for importing what finds NVRTC.
        from gpumpi._device.kernels.registry import QUEUE_SOURCES, load_kernels

        if not cuda.device_count():
            raise DeviceError(cuda.missing_driver() or "there is no GPU")
        self.gpu = gpu = gpus.get(cuda.current_ordinal() or 0)
        job.warn_of_missing_threads()
        with gpus.opening:
            if "advance_links" not in gpu.kernels:
                gate.pass_through("loading the link kernel")
                gpu.kernels |= load_kernels(gpu.context, gpu.hardware.architecture, QUEUE_SOURCES)
        self.ordering, self.side_stream, self.status = Ordering(gpu), gpu.context.new_stream(), Status(None)
        self.status.register(gpu)
        self.first_event = gpu.record(self.side_stream)

    def connect(self, node: MPI.Intracomm) -> None:
        try:
            self.routes.connect(node)
        except (DeviceError, RuntimeError):
            self.routes.close_mappings()
            disposal.run()
            node.Barrier()
            self.free_memory()
            disposal.run()
            raise

    def has_stream_waits(self) -> bool:
        """Some virtual GPUs have none. The ranks then spin, which is slow but right."""
        try:
            self.ordering.clear_word(self.side_stream, self.status.wake_word())
            self.gpu.write_flag(self.side_stream, self.status.wake_word())
            self.ordering.await_word(self.side_stream, self.status.wake_word())
            self.gpu.synchronize(self.side_stream)
        except DeviceError as error:
            counters.fall_back("queue that takes turns", error)
            return False
        return True

    def warn_of_stall(self) -> None:
        wait, now = next(iter(self.status.waits()), None), time.monotonic()
        if wait is None or wait != self.stalled[0]:
            self.stalled = wait, now
        elif 0 < settings.stall_warning <= now - self.stalled[1]:
            self.stalled = wait, float("inf")
            warn(f"has waited {settings.stall_warning:g} s on {describe_wait(*wait)}{self.local_cause()}")

    def local_cause(self) -> str:
        if self.ordering.probe.is_driver_locked():
            return f"\ngpumpi: {LOCKED_DRIVER}"
        has_rivals = job.outstanding or sum(not queue.sequencer.is_idle() for queue in list(queues.live)) > 1
        return f"\ngpumpi: {SHARED_CONNECTIONS}" if has_rivals else ""

    def look_after(self) -> None:
        self.warn_of_stall()
        with self.lock:
            self.tell_of_disagreement()
            if not self.is_closing and self.routes.proxy is not None and (reason := self.routes.proxy.heard_abort()):
                self.status.abort(reason)
            self.nccl.follow_abort()

    def follow_abort(self) -> None:
        """A wait does not leave this to the progress thread, on which a finaliser may be waiting for NCCL's kernel."""
        if self.status.is_aborted():
            with self.lock:
                self.nccl.follow_abort()

    def tell_of_disagreement(self) -> None:
        """The kernel has stopped, and ranks that have seen nothing wrong wait for it."""
        with self.lock:
            if not self.is_closing and self.status.has_disagreed():
                self.sequencer.abort(OUT_OF_STEP)

    def synchronize(self, stream: object) -> None:
        sequencer = self.call.begin(stream)
        try:
            current = self.call.current_stream()
            self.gpu.refuse_capture(current)
            sequencer.enter(current)
            if sequencer.pending:
                sequencer.nudge()
            sequencer.leave()
        finally:
            self.call.end()
        raises_at = float("inf")
        for _ in pauses():
            sequencer.direct_reads.map_listed()
            if self.gpu.has_fired(sequencer.running.event):
                break
            self.follow_abort()
            if self.status.waits():
                # A fault may be what it waits on. But other lanes may still be filling a receive that was too short.
                if self.status.has_fault():
                    raises_at = min(raises_at, time.monotonic() + AFTER_A_FAULT)
                if self.status.is_aborted() or time.monotonic() > raises_at:
                    self.status.check(sequencer.rank)
                if not job.threaded:
                    self.warn_of_stall()
        waiting_kernels.forget_finished(sequencer)
        if disposal.regions:
            disposal.run()
        self.status.check(sequencer.rank)

    def abort(self, reason: int = GIVEN_UP) -> None:
        with self.lock:
            if not self.is_closing:
                self.aborter = self.aborter or threading.current_thread()
                self.sequencer.abort(reason)
                self.nccl.follow_abort()

    def activity(self, before: tuple[Any, int]) -> int:
        waits, pulse = self.status.waits(), self.status.pulse()
        if self.sequencer.is_idle():
            return IDLE
        if not waits or waits != before[0]:
            return MOVING
        is_asleep = self.sequencer.takes_turns and not self.status.is_woken()
        return STUCK if pulse != before[1] or is_asleep else UNSCHEDULED

    def settle(self) -> Iterator[None]:
        """Collective. Until every rank's calls have finished, or wait for calls that no rank is going to make."""
        before: tuple[Any, int] = None, 0
        while self.quiet_pauses <= QUIET_PAUSES:
            if self.vote is None:  # or else Ctrl-C has interrupted an earlier attempt
                history = -1 if self.status.is_aborted() else self.sequencer.history
                facts = np.array([self.activity(before), history, -history], np.int64)
                before = self.status.waits(), self.status.pulse()
                if self.routes.proxy is not None:  # a long nap must not pass for a missing call
                    self.routes.proxy.rouse()
                self.vote = self.comm.Iallreduce(MPI.IN_PLACE, facts, MPI.MAX), facts
                # After the last vote, a rank that is closing already may discard what those calls have sent.
                self.waits_at_vote = before[0]
            yield from until(self.vote[0].Test)
            (worst, highest, negated_lowest), self.vote = self.vote[1], None
            if 0 <= -negated_lowest < highest and (worst == IDLE or self.nccl.abandon_unguarded()):
                self.failure = self.failure or QueueError(MPI.ERR_OTHER, DIFFERENT_CALLS)
            if worst == IDLE:
                return
            self.quiet_pauses = 0 if worst == MOVING else self.quiet_pauses + (worst == STUCK)
            resumes_at = time.monotonic() + LONGEST_PAUSE * (worst != MOVING)
            yield
            while time.monotonic() < resumes_at:
                yield
            self.follow_abort()
            if not job.threaded:
                self.warn_of_stall()

    def note_faults(self) -> None:
        knows = self.status.has_told or self.aborter is threading.current_thread()
        try:
            (self.status.check_fault if knows else self.status.check)(self.sequencer.rank)
        except QueueError as error:
            self.failure = self.failure or error
        self.tell_of_disagreement()

    def finish_calls(self) -> Generator[None, None, None]:
        """Collective."""
        sequencer, earlier = self.sequencer, 0
        self.note_faults()
        if sequencer.pending and not sequencer.tail.capture:
            with suppress(QueueError, DeviceError):
                earlier = sequencer.finish_pending()
        yield from self.settle()
        self.note_faults()
        if waits := self.waits_at_vote:
            text = f"has abandoned {describe_wait(*waits[0])}, which never made the matching call"
            if earlier and self.gpu.has_fired(earlier):  # a request that the program has never waited for
                warn(text)
            else:
                self.failure = self.failure or Abandoned(MPI.ERR_PENDING, f"rank {job.rank} {text}")
        if earlier:
            self.gpu.spare_events.push(earlier)

    def close(self) -> Iterator[None]:
        """Collective. It leaves in `failure` what no call has raised yet."""
        self.call.sequencer = None
        if not self.is_closing:
            yield from self.finish_calls()
        with self.lock:
            self.is_closing = True
            self.nccl.close()
        self.status.abort(CLOSED)
        yield from until(lambda: self.sequencer.is_idle() or queues.has_other_waits(self))
        if self.routes.proxy is not None:
            yield from until(self.routes.proxy.finish)
        self.close_mappings()
        self.vote = self.vote or (self.comm.Ibarrier(), None)
        yield from until(self.vote[0].Test)
        queues.live.remove(self)
        self.comm.Free()
        queues.retired.append(self)

    def close_mappings(self) -> bool:
        """Unless a kernel or a graph may still run."""
        if self.status.is_released():
            return True
        if not self.sequencer.may_free or gate.admits(False):
            try:
                self.sequencer.forget_finished(0)
            except DeviceError:  # then nothing runs any more
                self.sequencer.used.clear()
        if self.sequencer.graphs or self.sequencer.used or not self.sequencer.is_idle():
            return False
        waiting_kernels.remove(self.sequencer)
        self.sequencer.direct_reads.close()
        self.routes.close_mappings()
        disposal.run()
        self.status.mark_released()
        return True

    def free_memory(self) -> None:
        self.routes.free_memory()
        for status in (self.status, *self.routes.statuses.values()):
            status.close()
        with suppress(DeviceError):
            self.gpu.context.call("cuStreamDestroy", self.side_stream)

    def release(self) -> bool:
        """Its memory goes once no rank of the node has it mapped."""
        if not self.close_mappings() or not all(status.is_released() for status in self.routes.statuses.values()):
            return False
        self.free_memory()
        self.sequencer.give_back_events()
        return True


class Queues:
    def __init__(self) -> None:
        self.live: list[Queue] = []
        self.retired: deque[Queue] = deque()
        progress.chores.append(self.do_chores)

    def do_chores(self) -> None:
        for queue in list(self.live):
            queue.look_after()
            queue.sequencer.direct_reads.sweep()
        self.release_retired()
        if self.retired and not disposal.chores:
            disposal.chores.append(self.release_retired)

    def has_other_waits(self, queue: Queue) -> bool:
        return any(other.status.waits() for other in list(self.live) if other is not queue)

    def release_retired(self) -> None:
        """A thread has a queue to itself while that is off the list."""
        with suppress(IndexError):
            for _ in range(len(self.retired)):
                if not (queue := self.retired.popleft()).release():
                    self.retired.append(queue)

    def await_aborts(self, aborted: list[Queue]) -> None:
        deadline = time.monotonic() + LONGEST_PAUSE * QUIET_PAUSES
        statuses = [each for queue in aborted for each in (queue.status, *queue.routes.statuses.values())]
        while any(status.waits() for status in statuses) and time.monotonic() < deadline:
            time.sleep(SPIN_FOR)

    def abort(self) -> None:
        """A rank that is killed while its kernel spins can take an MPS server with it."""
        for queue in (aborted := list(self.live)):
            queue.abort(RANK_FAILED)
        self.await_aborts(aborted)

    def close_all(self, aborting: bool) -> QueueError | None:
        """At the end of the job, all at once: the ranks' threads may have made them in different orders."""
        live = list(self.live)
        if aborting or (hasattr(sys, "last_value") and not hasattr(sys, "ps1")):
            self.abort()
        for queue in live if aborting else ():
            if queue.routes.proxy is not None:
                queue.routes.proxy.quit()
        run_together([] if aborting else [queue.close() for queue in live])
        failures = [queue.failure for queue in live if queue.failure is not None]
        for failure in failures:
            said = failure if isinstance(failure, Abandoned) else f"rank {job.rank} ends with a fault: {failure}"
            print(f"gpumpi: {said}", file=sys.stderr, flush=True)
        return next(iter(failures), None)


queues = Queues()
