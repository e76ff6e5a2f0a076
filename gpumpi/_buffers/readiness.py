"""`gpumpi.synchronized`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident

# The thread of the open block. Tasks and threads inherit the variable, so the block empties the set when it ends.
synchronized_threads = ContextVar[set[int] | None]("synchronized_threads", default=None)


@contextmanager
def synchronized() -> Iterator[None]:
    """Within it, this thread's calls on bare device addresses wait for no stream: the caller has done that.

    A persistent request that is made within it never waits. It also serves as a decorator.
    """
    outer = synchronized_threads.set(threads := {get_ident()})
    try:
        yield
    finally:
        threads.clear()
        synchronized_threads.reset(outer)
