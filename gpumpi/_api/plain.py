# cython: language_level=3
"""Hooks in mpi4py's own classes, so that gpumpi knows of every collective call that Python code makes.

A rank may make a call through plain mpi4py while the others make it through gpumpi. Unless that call were counted too,
the ranks' votes would pair different calls. The hooks do nothing while `sequences.active` is false.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

from cython.cimports.cpython.type import PyType_Modified
from mpi4py import MPI

from gpumpi._collectives.selection import start_behind
from gpumpi._collectives.sequence import Sequence, Sequences, sequences
from gpumpi._library.calls import mpi
from gpumpi._p2p.matching import communicators

_sequences: Sequences = sequences
Decorator = Callable[[Any], Any]


def replace_method(cls: type, name: str, method: object) -> None:
    """mpi4py's classes refuse `setattr`."""
    gc.get_referents(vars(cls))[0][name] = method
    PyType_Modified(cls)


def hook(cls: type, decorator: Decorator, names: str) -> None:
    for name in names.split():
        method = vars(cls)[name]
        if isinstance(method, classmethod):
            replace_method(cls, name, classmethod(functools.wraps(method.__func__)(decorator(method.__func__))))
        else:
            replace_method(cls, name, functools.wraps(method)(decorator(method)))


def _settle(comm: object) -> None:
    sequence: Sequence | None = _sequences.find(comm)
    if sequence is not None and sequence.undecided:
        sequence.settle(False)


def in_order(method: Any) -> Any:
    """The library must not get it before the nonblocking collectives that are still waiting for their votes."""

    def call(self: Any, *positional: Any, **keywords: Any) -> Any:
        if _sequences.busy:
            _settle(self)
        return method(self, *positional, **keywords)

    return call


def in_order_of_argument(method: Any) -> Any:
    def call(*positional: Any, **keywords: Any) -> Any:
        for argument in (*positional, *keywords.values()) if _sequences.busy else ():
            if isinstance(argument, MPI.Comm):
                _settle(argument)
        return method(*positional, **keywords)

    return call


def barrier(method: Any) -> Any:
    def call(self: Any) -> None:
        sequence: Sequence | None = _sequences.find(self)
        if sequence is not None:
            sequence.enter_barrier()
        method(self)

    return call


def queued(method: Any) -> Any:
    def call(self: Any) -> Any:
        sequence: Sequence | None = _sequences.find(self) if _sequences.busy else None
        return start_behind(sequence, self, method) if sequence is not None and sequence.undecided else method(self)

    return call


def freeing(method: Any) -> Any:
    def call(self: Any) -> None:
        # Looking also takes a name that was never used out of `unborn`.
        sequence: Sequence | None = _sequences.find(self)
        communicators.free_unneeded()
        if sequence is None or not sequence.undecided or not communicators.put_off_free(self):
            method(self)

    return call


def naming(method: Any) -> Any:
    """For a constructor of intracommunicators from intracommunicators."""

    def call(self: Any, *positional: Any, **keywords: Any) -> Any:
        parent: Sequence | None = _sequences.find(self) if _sequences.active else None
        _settle(self)
        communicators.free_unneeded()
        result = method(self, *positional, **keywords)
        if parent is None or not parent.name:
            return result
        if method.__name__ == "Create_group":  # only the members call it
            if result:
                members = tuple(communicators.get(result).world_ranks(None))
                tag = positional[1] if len(positional) > 1 else keywords.get("tag", 0)
                _sequences.enrol(result, parent.name_child((members, int(tag))))
        elif type(result) is tuple:
            _sequences.unborn[mpi.handle(result[0])] = parent.name_child("")
        else:
            name: int = parent.name_child("")
            if result:
                _sequences.enrol(result, name)
        return result

    return call


hook(MPI.Comm, barrier, "Barrier barrier")
hook(MPI.Comm, in_order, "Disconnect Barrier_init Set_info Agree Iagree Shrink Ishrink")
hook(MPI.Comm, in_order, "bcast gather scatter allgather alltoall reduce allreduce")
hook(MPI.Intracomm, in_order, "scan exscan Create_intercomm Spawn Spawn_multiple Accept Connect")
hook(MPI.Topocomm, in_order, "neighbor_allgather neighbor_alltoall")
hook(MPI.Intercomm, in_order, "Merge")
hook(MPI.Comm, freeing, "Free")
hook(MPI.File, in_order_of_argument, "Open")
hook(MPI.Win, in_order_of_argument, "Create Allocate Allocate_shared Create_dynamic")
hook(MPI.Comm, queued, "Ibarrier")
hook(MPI.Comm, naming, "Clone Dup Dup_with_info Idup Idup_with_info Create Split Split_type")
hook(MPI.Intracomm, naming, "Create_group Create_cart Create_graph Create_dist_graph Create_dist_graph_adjacent")
hook(MPI.Cartcomm, naming, "Sub")
