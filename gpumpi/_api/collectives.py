# cython: language_level=3
"""The communicator's collectives, with mpi4py's signatures."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from mpi4py import MPI

from gpumpi._api.arguments import binder
from gpumpi._api.plain import replace_method
from gpumpi._api.substitution import adopt
from gpumpi._buffers.spec import Specs, refuse_counts_on_device, specs
from gpumpi._collectives.bare import Bare, may_be_on_gpu, read_bare
from gpumpi._collectives.blanks import join_with_blanks
from gpumpi._collectives.methods import Method
from gpumpi._collectives.mirror import Use
from gpumpi._collectives.persistent import library
from gpumpi._collectives.roles import Roles, staging_for
from gpumpi._collectives.selection import Choice, leave_unwatched, must_queue, on_host, report_unreadable, run_bare
from gpumpi._collectives.sequence import Sequence, Sequences, sequences
from gpumpi._collectives.staging import Staging
from gpumpi._core.job import job
from gpumpi._device.cuda import DeviceError
from gpumpi._p2p.matching import communicators
from gpumpi._runtime import runtime

_specs: Specs = specs
_sequences: Sequences = sequences


def name_counts_on_device(arguments: dict[str, Any]) -> None:
    """After a `TypeError`, which neither mpi4py nor `operator.index` would have put down to this."""
    for name, value in arguments.items():
        if name == "recvcounts":
            refuse_counts_on_device(value)
        elif name.endswith("buf") and isinstance(value, list | tuple):
            refuse_counts_on_device(value[1:])


class Collective(Method):
    bind: Any

    def __init__(self, owner: type, name: str, variant: str) -> None:
        Method.__init__(self, owner, name, variant)
        usage = f"{variant}() takes the arguments {', '.join(self.parameters)}"
        self.bind = binder(self.parameters, set(self.parameters[: self.buffers]), usage)

    def _buffer(self, index: int, positional: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        if index >= self.buffers:
            return None
        return positional[index] if index < len(positional) else keywords.get(self.parameters[index])

    def _trusts_library(self) -> bool:
        return library.has_persistent_forms and not library.has_faulty_forms

    def call(self, comm: Any, positional: tuple[Any, ...], keywords: dict[str, Any], stream: object) -> Any:
        send: object = self._buffer(0, positional, keywords)
        receive: object = self._buffer(1, positional, keywords)
        if stream is None:
            is_bare: bool = self.blocking and self.equal_blocks and (may_be_on_gpu(send) or may_be_on_gpu(receive))
            if is_bare and self._call_bare(comm, send, receive, positional, keywords):
                return None
            if _specs.is_plain_host(send) and _specs.is_plain_host(receive):
                if self.blocking:
                    return on_host(self, comm, send, receive, positional, keywords)
                if not must_queue(self, comm) and (not self.persistent or self._trusts_library()):
                    if _sequences.active and communicators.get(comm).has_twin:
                        leave_unwatched(comm)
                    return adopt(on_host(self, comm, send, receive, positional, keywords))
        return self._call_mirrored(comm, send, receive, self.bind(positional, keywords), stream)

    def call_plain(self, comm: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Through plain mpi4py, which gets the arrays as they are."""
        asks_others: bool = self.persistent and library.has_faulty_forms and job.all_use_gpumpi
        if not _sequences.active and not asks_others:
            return self.plain(comm, *positional, **keywords)
        send: object = self._buffer(0, positional, keywords)
        receive: object = self._buffer(1, positional, keywords)
        if asks_others or must_queue(self, comm):
            return self._call_mirrored(comm, send, receive, self.bind(positional, keywords), None)
        if not self.blocking:
            leave_unwatched(comm)
        return on_host(self, comm, send, receive, positional, keywords)

    def _call_bare(
        self, comm: Any, send: object, receive: object, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> bool:
        bare: Bare | None
        sequence: Sequence | None = _sequences.find(comm) if _sequences.active else None
        if sequence is None or sequence.ballot is None:
            return False
        try:
            bare = read_bare(self, sequence.team, send, receive, positional, keywords)
        except DeviceError:
            report_unreadable(self, comm)
            raise
        except (TypeError, ValueError, BufferError):  # the mirrors say it as mpi4py does
            return False
        return bare is not None and run_bare(bare, comm, sequence)

    def _call_mirrored(
        self, comm: Any, send: object, receive: object, arguments: dict[str, Any], stream: object
    ) -> Any:
        choice: Choice
        communicators.get(comm)
        try:
            staging = staging_for(self.uses_of(Roles(comm, arguments, self.form)), arguments, self.reduces, stream)
            choice = Choice(self, comm, staging, send, receive)
        except DeviceError:
            report_unreadable(self, comm)
            raise
        if self.blocking:
            return choice.run(send, stream)
        return adopt(choice.make_request(None) if self.persistent else choice.start())


def methods_for(collective: Collective) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For gpumpi's class, and for mpi4py's."""

    def method(self: Any, *positional: Any, stream: Any = None, **keywords: Any) -> Any:
        try:
            return cython.cast(Collective, collective).call(self, positional, keywords, stream)
        except TypeError:
            name_counts_on_device(dict(zip(collective.parameters, positional, strict=False), **keywords))
            raise
        except (DeviceError, MemoryError) as error:
            if (doomed := join_with_blanks(collective, self, collective.bind(positional, keywords), error)) is None:
                raise
            return doomed

    def plain_method(self: Any, *positional: Any, **keywords: Any) -> Any:
        return cython.cast(Collective, collective).call_plain(self, positional, keywords)

    return functools.wraps(collective.plain)(method), functools.wraps(collective.plain)(plain_method)


def add_collectives(cls: type, owner: type, *names: str) -> None:
    for name in names:
        for variant in (name, f"I{name.lower()}", f"{name}_init"):
            method, plain_method = methods_for(Collective(owner, name, variant))
            setattr(cls, variant, method)
            replace_method(owner, variant, plain_method)


def make_exclusive(comm: MPI.Comm) -> None:
    """Collective. For a communicator that has no lineage, its first rank draws a name."""
    runtime.start()
    if _sequences.active and not comm.Is_inter() and communicators.get(comm).is_within_world():
        name = np.array([secrets.randbits(63)])
        MPI.Comm.Bcast(comm, name)
        if not _sequences.get(comm).name:
            _sequences.enrol(comm, name.item())


def Reduce_local(self: MPI.Op, inbuf: Any, inoutbuf: Any) -> None:
    runtime.start()
    uses = [Use("inbuf", reads=True, writes=False), Use("inoutbuf", reads=True, writes=True)]
    staging = Staging(uses, {"inbuf": inbuf, "inoutbuf": inoutbuf, "op": self}, True, None)
    staging.run(lambda _, inbuf, inoutbuf, op: MPI.Op.Reduce_local(op, inbuf, inoutbuf), None, False)
