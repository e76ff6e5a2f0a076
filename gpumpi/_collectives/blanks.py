# cython: language_level=3
"""A rank on whose arrays CUDA has failed still joins the call, so that the others raise too and do not wait."""

from typing import Any

import numpy as np
from cython.cimports.gpumpi._collectives import c_board

from gpumpi._buffers.order import Ordered
from gpumpi._buffers.segments import Segments
from gpumpi._collectives.deferred import Deferred
from gpumpi._collectives.failures import failures
from gpumpi._collectives.methods import Method
from gpumpi._collectives.roles import Roles, staging_for
from gpumpi._collectives.selection import Choice, weigh
from gpumpi._collectives.sequence import Sequence, sequences
from gpumpi._collectives.staging import Staging
from gpumpi._core.progress import progress


def _blank_like(spec: Any) -> Any:
    """Host memory in place of each device array. All bits are set, so that a float is a NaN."""
    if isinstance(spec, (list, tuple)):
        return [_blank_like(spec[0]), *spec[1:]]
    if isinstance(spec, Ordered):
        return _blank_like(spec.array)
    if isinstance(spec, Segments):
        return Segments([_blank_like(each) for each in spec.arrays])
    if (interface := getattr(spec, "__cuda_array_interface__", None)) is None:
        return spec
    dtype = getattr(spec, "dtype", None)
    blank = np.empty(interface["shape"], dtype if isinstance(dtype, np.dtype) else interface["typestr"])
    blank.reshape(-1).view(np.uint8).fill(0xFF)
    return blank


def _blank_staging(method: Method, comm: Any, arguments: dict[str, Any]) -> Staging | None:
    """Puts the blanks into `arguments`. None if the call reaches memory that its arrays do not describe."""
    try:
        for name in method.parameters[: method.buffers]:
            arguments[name] = _blank_like(arguments[name])
        uses = method.uses_of(Roles(comm, arguments, method.form))
        staging: Staging = staging_for(uses, dict(arguments), method.reduces, None)
    except Exception:  # each producer has errors of its own
        return None
    overshooting = [each for each in staging.by_name.values() if each.low < 0 or each.high > each.whole.nbytes]
    return None if staging.on_gpu or overshooting else staging


def _run(choice: Choice, sequence: Sequence, send: object) -> None:
    call = sequence.name, sequence.calls + 1
    with progress:
        failures.tell(call, choice.method, sequence.team, choice.comm, choice.staging.arguments.get("root", 0))
        while failures.unanswered[call] > 0:
            progress.step()
    if not failures.unanswered.pop(call):
        try:
            choice.run(send, None)
        except Exception:  # the first error is the one to raise
            pass


def join_with_blanks(method: Method, comm: Any, arguments: dict[str, Any], error: Exception) -> None:
    """If the call has raised before it took part."""
    sequence: Sequence | None = sequences.find(comm) if sequences.active and not method.persistent else None
    if sequence is None or sequence.ballot is None or not sequence.owes_call:
        return
    staging: Staging | None = _blank_staging(method, comm, arguments)
    send, receive = arguments[method.parameters[0]], arguments.get("recvbuf")
    if method.blocking:
        if staging is not None:
            _run(Choice(method, comm, staging, send, receive), sequence, send)
    elif staging is not None or sequence.board is not None:
        deferred: Deferred = Deferred(sequence, comm, method.name, method.plain, staging)
        deferred.method, deferred.stance, deferred.error = method, c_board.UNREADABLE, error
        if staging is not None:
            staging.freeze()
            deferred.weight = weigh(method, sequence, send, receive)
        with progress:
            deferred.queue()
