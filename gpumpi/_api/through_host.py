"""The methods of files, datatypes, windows and partitioned requests, with mpi4py's signatures."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI

from gpumpi._api.arguments import binder
from gpumpi._api.substitution import adopt
from gpumpi._core.completion import completion
from gpumpi._stand_ins import files, packing, windows
from gpumpi._stand_ins.partitioned import Partitioned
from gpumpi._stand_ins.stand_in import stand_in_for

Method = Callable[..., Any]
Handler = Callable[[Method, Any, dict[str, Any]], Any]


def handled_by(handler: Handler, plain: Method) -> Method:
    """The handler gets mpi4py's method, the object, and the arguments by name."""
    parameters = list(inspect.signature(plain).parameters.values())[1:]
    names = [each.name for each in parameters]
    required = {each.name for each in parameters if each.default is each.empty}
    bind = binder(names, required, f"{plain.__name__}() takes the arguments ({', '.join(names)})")

    @functools.wraps(plain)
    def method(self: Any, *positional: Any, **keywords: Any) -> Any:
        return adopt(handler(plain, self, bind(positional, keywords)))

    return method


def add_methods(cls: type, plain: type, handler: Handler, names: Iterable[str]) -> None:
    for name in names:
        setattr(cls, name, handled_by(handler, getattr(plain, name)))


def close_file(method: Method, file: MPI.File, arguments: dict[str, Any]) -> None:
    handle = file.handle
    method(file)
    files.forget_split_call(handle)


def add_file_methods(cls: type) -> None:
    names = [name for name in vars(MPI.File) if name.startswith(("Read", "Write", "Iread", "Iwrite"))]
    add_methods(cls, MPI.File, files.access, [name for name in names if not name.endswith("_end")])
    add_methods(cls, MPI.File, files.end_split_call, [name for name in names if name.endswith("_end")])
    add_methods(cls, MPI.File, close_file, ["Close"])


def add_packing_methods(cls: type) -> None:
    add_methods(cls, MPI.Datatype, packing.convert, ["Pack", "Unpack", "Pack_external", "Unpack_external"])


def add_window_methods(cls: type) -> None:
    accesses = ["Put", "Get", "Accumulate", "Get_accumulate"]
    accesses += [f"R{name.lower()}" for name in accesses]
    add_methods(cls, MPI.Win, windows.access, [*accesses, "Fetch_and_op", "Compare_and_swap"])
    add_methods(cls, MPI.Win, windows.lock, ["Lock", "Lock_all"])
    passive = [name + scope for name in ("Unlock", "Flush", "Flush_local") for scope in ("", "_all")]
    add_methods(cls, MPI.Win, windows.synchronise, ["Fence", "Complete", *passive])


def partitioned_request(method: Method, comm: MPI.Comm, arguments: dict[str, Any]) -> Any:
    if arguments.get("dest", arguments.get("source")) == MPI.PROC_NULL:
        return method(comm, **arguments)
    partitions = operator.index(arguments["partitions"])
    stand_in = stand_in_for(arguments["buf"], "dest" not in arguments, False, max(partitions, 1))
    if stand_in is None:
        return method(comm, **arguments)
    if partitions < 1:
        raise ValueError(f"expecting at least one partition, got {partitions}")
    return completion.persistent_request(Partitioned(stand_in, method, comm, arguments))


def on_partitions(method: Method, request: MPI.Prequest, arguments: dict[str, Any]) -> bool | None:
    persistent = completion.persistent_of(request)
    if persistent is None:
        return method(request, **arguments)
    if not isinstance(persistent, Partitioned):
        raise MPI.Exception(MPI.ERR_REQUEST)
    if method.__name__ == "Parrived":
        return persistent.has_arrived(operator.index(arguments["partition"]))
    partitions: Iterable[int]
    if method.__name__ == "Pready_range":
        partitions = range(arguments["partition_low"], arguments["partition_high"] + 1)
    else:
        partitions = arguments["partitions"] if "partitions" in arguments else [arguments["partition"]]
    persistent.mark_ready([operator.index(each) for each in partitions])
    return None


def add_partitioned_methods(comm_class: type, request_class: type) -> None:
    add_methods(comm_class, MPI.Comm, partitioned_request, ["Psend_init", "Precv_init"])
    add_methods(request_class, MPI.Prequest, on_partitions, ["Pready", "Pready_range", "Pready_list", "Parrived"])
