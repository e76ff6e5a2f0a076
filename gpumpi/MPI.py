"""Every name of `mpi4py.MPI`, with communicators and requests that take GPU arrays."""

from typing import Any as _Any

from mpi4py import MPI as _plain

from gpumpi import _launcher
from gpumpi._api import buffered as _buffered
from gpumpi._api import classes as _classes  # noqa: F401  (it fills the table of replacements)
from gpumpi._api import substitution as _substitution
from gpumpi._runtime import runtime as _runtime


def _replacement(name: str, value: _Any) -> _Any:
    if isinstance(value, type):
        return _substitution.REPLACEMENTS.get(value, value)
    if type(value) in _substitution.REPLACEMENTS:
        return _substitution.CONSTANTS.setdefault(name, _substitution.adopt(value))
    return value


# Programs look for the MPI library next to `__file__`, and C extensions fetch mpi4py's C API from the module.
globals().update(
    {
        name: _replacement(name, value)
        for name, value in vars(_plain).items()
        if not name.startswith("__") or name in ("__file__", "__pyx_capi__")
    }
)
Attach_buffer = _buffered.attaching(_plain.Attach_buffer)
globals().update({name: _buffered.flushing(getattr(_plain, name)) for name in _buffered.FLUSHING})


def Init() -> None:
    """Initialises MPI, with the thread support that gpumpi needs for all but the `eager` protocol."""
    Init_thread()


def Init_thread(required: int = _plain.THREAD_MULTIPLE) -> int:
    provided = _plain.Init_thread(required)
    _runtime.start()
    return provided


def Finalize() -> None:
    # MPI requires that other threads have left it by then, so this cannot wait for our callback on COMM_SELF.
    _runtime.stop()
    _plain.Finalize()
    if _runtime.failure is not None:
        raise _runtime.failure


def _set_abort_status(status: int) -> None:
    _plain._set_abort_status(status)


_runtime.start()
_launcher.replace_mpi4py_if_asked()
