# cython: language_level=3
"""Probes that report a device message's true size, which only its token knows.

To read a token is to receive it. It is then held here, together with the earlier messages from its
source, so that none of those is overtaken, and every later receive and probe looks here first.
"""

import cython
from mpi4py import MPI

from gpumpi._core.progress import Progress, progress
from gpumpi._library.calls import Mpi, mpi
from gpumpi._p2p.matching import Communicator, Communicators, Held, communicators
from gpumpi._p2p.receive import payload_size

_mpi: Mpi = mpi
_communicators: Communicators = communicators
_progress: Progress = progress
_ANY_TAG: int = MPI.ANY_TAG
_seen: Held = Held()  # for the status of a message that stays with MPI


def _take(communicator: Communicator, source: int, tag: int) -> Held | None:
    message: int = _mpi.improbe(_seen, source, tag, communicator.handle)
    if not message:
        return None
    held: Held = Held.__new__(Held)
    held.envelope, held.message, held.size = _seen.envelope, message, _mpi.count(_seen.status())
    return held


def _reveal(communicator: Communicator, held: Held) -> Held:
    if held.message and communicator.may_be_token(held.size):
        held.data = bytearray(held.size)
        _mpi.mrecv(cython.cast(cython.longlong, cython.cast(cython.p_char, held.data)), held.size, held.message)
        held.message, held.size = 0, payload_size(held.data)
    return held


def _look(communicator: Communicator, source: int, tag: int, sized: bool) -> Held | None:
    """`sized`: the caller asks for the size."""
    held: Held | None = communicator.find_held(source, tag, False)
    if held is None:
        if not _mpi.iprobe(_seen.status(), source, tag, communicator.handle):
            return None
        _seen.size = _mpi.count(_seen.status())
        if not sized or not communicator.may_be_token(_seen.size):
            return _seen
        source, tag = _mpi.source(_seen.status()), _mpi.tag(_seen.status())
        # A program that never uses the wildcard cannot tell the order of different tags.
        taken: int = _ANY_TAG if communicator.allows_any_tag() else tag
        while held is None or not held.matches(source, tag):
            held = _take(communicator, source, taken)
            if held is None:  # another thread has received it
                return None
            communicator.held.append(held)
    return _reveal(communicator, held) if sized else held


def _match(communicator: Communicator, source: int, tag: int) -> Held | None:
    held: Held | None = communicator.find_held(source, tag, True) or _take(communicator, source, tag)
    if held is None:
        return None
    held.communicator = communicator
    return _reveal(communicator, held)


def probe(comm: object, source: cython.int, tag: cython.int, status: object, wait: bool, matching: bool) -> Held | None:
    """None if there is no such message. What it returns is the caller's only if it is `matching`."""
    held: Held | None
    communicator: Communicator = _communicators.get(comm)
    report_to: int = 0 if status is None else _mpi.status_of(status)
    _progress.enter()
    try:
        _progress.poll()
        _progress.idle_rounds = 0
        while True:
            held = _match(communicator, source, tag) if matching else _look(communicator, source, tag, report_to != 0)
            if held is not None or not wait:
                break
            _progress.step()
        if held is not None and report_to:
            _mpi.copy_status(report_to, held.status())
            _mpi.set_count(report_to, held.size)
    finally:
        _progress.leave()
    return held
