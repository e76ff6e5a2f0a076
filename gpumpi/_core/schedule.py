# cython: language_level=3
"""A collective as data: a list of steps with dependencies, which the rounds of progress run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpumpi._core.completion import Persistent
from gpumpi._core.operation import Group, Operation
from gpumpi._library.calls import Mpi, mpi

_mpi: Mpi = mpi


class Step:
    """It keeps nothing of a run, so a schedule can be started again."""

    needs: list[int]  # earlier steps whose data it uses, and whose failure it therefore shares
    after: list[int]  # those, and the ones that must merely have finished

    def start(self, failure: BaseException | None) -> Operation | None:
        """After a `failure` among its needs, it does only what its peers wait for. None if that is nothing."""
        raise NotImplementedError


class Schedule(Persistent):
    """Steps start in the order of the list, each once its dependencies have finished.

    So messages to one peer leave in the order in which they were added, and need no tags of their own.
    A blocking call waits for `start()`, a nonblocking one makes a request of it, and a persistent
    request holds the schedule itself.
    """

    steps: list[Step]
    at_end: list[Callable[[], None]]  # called when a run has finished, within a round
    failure: BaseException | None  # every step starts as after this one

    def __init__(self) -> None:
        self.steps, self.at_end = [], []

    def add(self, step: Step, needs: Sequence[int] = (), after: Sequence[int] = ()) -> int:
        """Returns its number, by which later steps name it."""
        step.needs, step.after = list(needs), [*needs, *after]
        for number in step.after:
            if not 0 <= number < len(self.steps):
                raise ValueError(f"step {len(self.steps)} can depend only on earlier steps, and not on {number}")
        self.steps.append(step)
        return len(self.steps) - 1

    def start(self) -> Operation:
        run: Run = Run()
        run.schedule, run.operations, run.failures = self, [], []
        _mpi.clear_status(run.status())
        run.error = self.failure
        run.begin()
        run.advance()
        return run


class Run(Group):
    """One pass through a schedule. It goes on to the end after a failure, so that no peer is stranded."""

    schedule: Schedule
    operations: list[Operation | None]  # of the steps that have started
    failures: list[BaseException | None]  # that each of those began with
    advancing: bool

    def _is_due(self, step: Step) -> bool:
        operation: Operation | None
        for number in step.after:
            operation = self.operations[number]
            if operation is not None and not operation.done:
                return False
        return True

    def _failure_among(self, numbers: list[int]) -> BaseException | None:
        operation: Operation | None
        for number in numbers:
            operation = self.operations[number]
            if self.failures[number] is not None or (operation is not None and operation.error is not None):
                return self.failures[number] or operation.error  # type: ignore[union-attr]
        return None

    def _start(self, step: Step) -> None:
        operation: Operation | None = None
        failure: BaseException | None = self.schedule.failure or self._failure_among(step.needs)
        try:
            operation = step.start(failure)
        except Exception as error:
            failure = failure or error
            self.fail(error)
        self.operations.append(operation)
        self.failures.append(failure)
        if operation is not None:
            self.adopt(operation)

    def advance(self) -> None:
        steps: list[Step] = self.schedule.steps
        if self.advancing or self.sealed:
            return
        self.advancing = True
        try:
            while len(self.operations) < len(steps) and self._is_due(steps[len(self.operations)]):
                self._start(steps[len(self.operations)])
        finally:
            self.advancing = False
        if len(self.operations) == len(steps):
            self.seal()

    def on_child_finished(self, child: Operation) -> None:
        Group.on_child_finished(self, child)
        self.advance()

    def conclude(self) -> None:
        self.operations = []
        for function in self.schedule.at_end:
            function()
        self.finish()
