# cython: language_level=3
"""Finds the MPI requests that have completed, at a cost that does not grow with their number."""

from gpumpi._base.task import Task
from gpumpi._library.calls import Mpi, mpi

_mpi: Mpi = mpi


class Poller:
    """A list of tasks in posting order, which is nearly always the order of completion.

    A round tests from the front until a request is pending, and then a little of the rest in turn.
    """

    first: Task | None
    last: Task | None
    cursor: Task | None

    def follow(self, task: Task, code: int) -> None:
        """Takes the result of posting a request, which may already be its completion."""
        if code >= 0:
            task.notify_message(code)
            return
        task.watched = True
        task.previous = self.last
        if self.last is None:
            self.first = task
        else:
            self.last.following = task
        self.last = task

    def remove(self, task: Task) -> None:
        if self.cursor is task:
            self.cursor = task.following
        if task.previous is None:
            self.first = task.following
        else:
            task.previous.following = task.following
        if task.following is None:
            self.last = task.previous
        else:
            task.following.previous = task.previous
        task.previous = task.following = None
        task.watched = False

    def test(self, task: Task) -> bool:
        code = _mpi.test(task)
        if code < 0:
            return False
        self.remove(task)
        task.notify_message(code)
        return True

    def _complete_front(self, code: int, most: int) -> bool:
        """As `notify_message` does for one task. Returns whether it stopped early."""
        task: Task | None = self.first
        try:
            while task is not None and code >= 0:
                self.remove(task)
                task.on_message(code)
                most -= 1
                if not most:
                    return True
                task = self.first
                code = -1 if task is None else _mpi.test(task)
        except BaseException as error:
            assert task is not None
            task.abandon(error)
        return False

    def poll(self, most: int) -> bool:
        """Stops early after `most` completions at the front, unless that is negative."""
        task: Task | None
        code: int = -1 if self.first is None else _mpi.test(self.first)
        progressed: bool = code >= 0
        if progressed and self._complete_front(code, most):
            return True
        if self.cursor is None or self.cursor is self.first:
            self.cursor = None if self.first is None else self.first.following
        while (task := self.cursor) is not None:
            if not self.test(task):
                self.cursor = task.following
                break
            progressed = True
        return progressed


receives = Poller()
# Apart from the receives, of which thousands may wait for a long time.
transfers = Poller()
