"""Making a queue, waiting for it, and ending it so that nothing spins on."""

import sys
import time
from collections.abc import Callable, Container, Iterator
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
from gpumpi._device.ordering import Ordering, Watch
from gpumpi._streams.call import Call
from gpumpi._streams.routes import Routes, first_failure
from gpumpi._streams.sequencer import Sequencer
from gpumpi._streams.status import CLOSED, QueueError, Status, describe_tag, name_of, waiting_kernels

# In seconds.
SPIN_FOR, LONGEST_PAUSE = 0.002, 0.01
# When every rank has made its last call and nothing has moved for so many of the longest pauses, nothing ever will.
QUIET_PAUSES = 100


def pauses() -> Iterator[None]:
    """Between two looks at the GPU, the communicators' own transfers go on, and Ctrl-C gets its turn."""
    start = time.monotonic()
    while True:
        yield
        completion.advance(None)
        if (waited := time.monotonic() - start) > SPIN_FOR:
            time.sleep(min(waited / 50, LONGEST_PAUSE))


def wait_until(condition: Callable[[], object]) -> None:
    for _ in pauses():
        if condition():
            return


def warn(text: str) -> None:
    print(f"gpumpi: rank {job.rank} {text}", file=sys.stderr, flush=True)


def describe_wait(peer: int, tag: int, sends: bool, collective: bool, serial: int) -> str:
    if collective:
        return f"a queued {name_of(tag)}, for rank {peer} of its queue"
    return f"a queued {'send to' if sends else 'receive from'} rank {peer} of its queue, with {describe_tag(tag)}"


class Queue:
    """All of a queue but its calls."""

    def __init__(self, comm: MPI.Intracomm, stream: object, protocols: Container[str] = settings.protocols) -> None:
        """Collective. It needs no rank's GPU to be idle, but for loading the kernel of a process's first queue."""
        self.comm = MPI.Intracomm(comm).Dup()
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.stalled: tuple[Any, float] = None, 0.0
        self.idle: Watch | None = None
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
        self.sequencer = Sequencer(self.routes, self.ordering, self.side_stream)
        if self.sequencer.takes_turns:
            self.sequencer.takes_turns, self.ordering.early = self.has_stream_waits(), False
        self.call = Call(self.sequencer, stream)
        waiting_kernels.statuses.append(self.status)
        queues.live.append(self)

    def open_gpu(self) -> None:
        # Only a process that uses a GPU pays for importing what finds NVRTC.
        from gpumpi._device.kernels.registry import QUEUE_SOURCES, load_kernels

        if not cuda.device_count():
            raise DeviceError(cuda.missing_driver() or "there is no GPU")
        self.gpu = gpu = gpus.get(cuda.current_ordinal() or 0)
        if "advance_links" not in gpu.kernels:
            gate.pass_through("loading the link kernel")
            gpu.kernels |= load_kernels(gpu.context, gpu.hardware.architecture, QUEUE_SOURCES)
        self.ordering, self.side_stream, self.status = Ordering(gpu), gpu.context.new_stream(), Status(None)
        self.status.register(gpu)

    def connect(self, node: MPI.Intracomm) -> None:
        try:
            self.routes.connect(node)
        except (DeviceError, RuntimeError):
            self.routes.close_mappings()
            node.Barrier()
            self.free_memory()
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
            warn(f"has waited {settings.stall_warning:g} s on {describe_wait(*wait)}")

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
        for _ in pauses():
            sequencer.loans.borrow()
            if self.gpu.has_fired(sequencer.running.event):
                break
            if self.status.waits():  # a fault may be what it waits on
                self.status.check(sequencer.rank)
                if not job.threaded:
                    self.warn_of_stall()
        sequencer.forget_finished()
        self.status.check(sequencer.rank)

    def settle(self, idle: Watch) -> None:
        """Collective. Returns when every rank's GPU is idle, or waits for calls that no rank is going to make."""
        quiet_pauses, before = 0, None
        for _ in pauses():
            waits = [queue.status.waits() for queue in queues.live]
            busy = not idle.is_over()
            facts = np.array([busy, busy and (waits != before or not any(waits))], np.int64)
            wait_until(self.comm.Iallreduce(MPI.IN_PLACE, facts, MPI.MAX).Test)
            quiet_pauses, before = 0 if facts[1] else quiet_pauses + 1, waits
            if not facts[0] or quiet_pauses > QUIET_PAUSES:
                return
            if quiet_pauses:
                time.sleep(LONGEST_PAUSE)

    def close(self) -> None:
        """Collective. Raises a fault that no call has raised yet."""
        self.idle = idle = self.ordering.watch_device()
        self.settle(idle)
        self.call.sequencer = None
        if waits := self.status.waits():
            warn(f"has abandoned {describe_wait(*waits[0])}, which never made the matching call")
        try:
            self.status.check_fault(self.sequencer.rank)
        finally:
            self.status.abort(CLOSED)
            queues.live.remove(self)
            wait_until(lambda: idle.is_over() or any(queue.status.waits() for queue in queues.live))
            if self.routes.proxy is not None:
                self.routes.proxy.finish()
            waiting_kernels.statuses.remove(self.status)
            self.close_mappings()
            wait_until(self.comm.Ibarrier().Test)
            self.comm.Free()
            queues.retired.append(self)

    def close_mappings(self) -> bool:
        """Unless a graph may still run, or closing might wait for another queue's kernel."""
        assert self.idle is not None
        if self.status.is_released():
            return True
        with suppress(DeviceError):
            self.sequencer.forget_finished()
        if self.sequencer.graphs or not self.idle.is_over() or not gate.admits(False):
            return False
        self.sequencer.loans.close()
        self.routes.close_mappings()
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
        self.retired: list[Queue] = []
        progress.chores.append(self.do_chores)

    def do_chores(self) -> None:
        for queue in list(self.live):
            queue.warn_of_stall()
            queue.sequencer.loans.sweep()

    def release_retired(self) -> None:
        self.retired = [queue for queue in self.retired if not queue.release()]

    def abort(self) -> None:
        """A rank that is killed while its kernel spins can take an MPS server with it."""
        for queue in self.live:
            queue.sequencer.abort_node()
        deadline = time.monotonic() + LONGEST_PAUSE * QUIET_PAUSES
        statuses = [each for queue in self.live for each in (queue.status, *queue.routes.statuses.values())]
        while any(status.waits() for status in statuses) and time.monotonic() < deadline:
            time.sleep(SPIN_FOR)

    def close_all(self, aborting: bool) -> None:
        """At the end of the job. Every rank has made its queues in the same order."""
        if aborting or (hasattr(sys, "last_value") and not hasattr(sys, "ps1")):
            self.abort()
        for queue in list(self.live):
            if not aborting:
                try:
                    queue.close()
                except QueueError as error:
                    warn(f"ends with a fault that no call has raised: {error}")
            elif queue.routes.proxy is not None:
                queue.routes.proxy.quit()


queues = Queues()
