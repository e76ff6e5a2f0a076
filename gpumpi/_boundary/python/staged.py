"""The methods of files, datatypes, windows and partitioned requests, with mpi4py's signatures."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI

from gpumpi._boundary.python.patching import ALWAYS, FOR_ARRAYS, ONCE_ENGAGED, patch
from gpumpi._collectives.average import AVG, refuse_average
from gpumpi._collectives.signatures import Parameters
from gpumpi._core.completion import completion
from gpumpi._staging import files, packing, windows
from gpumpi._staging.host_buffer import row_for
from gpumpi._staging.partitioned import Partitioned

Method = Callable[..., Any]
Handler = Callable[[Method, Any, dict[str, Any]], Any]


def handled_by(handler: Handler, parameters: Parameters) -> Method:
    """The handler gets mpi4py's method, the object, and the arguments by name."""

    @functools.wraps(parameters.original)
    def method(self: Any, *positional: Any, **keywords: Any) -> Any:
        return handler(parameters.original, self, parameters.by_name(parameters.bind(positional, keywords)))

    return method


def add_methods(cls: type, handler: Handler, names: Iterable[str], when: int) -> None:
    for name in names:
        patch(cls, name, handled_by(handler, Parameters(cls, name)), when)


def close_file(method: Method, file: MPI.File, arguments: dict[str, Any]) -> None:
    handle = file.handle
    method(file)
    files.forget_split_call(handle)


def access_window(method: Method, window: MPI.Win, arguments: dict[str, Any]) -> Any:
    if arguments.get("op") is AVG:
        refuse_average(f"Win.{method.__name__}")
    return windows.access(method, window, arguments)


def partitioned_request(method: Method, comm: MPI.Comm, arguments: dict[str, Any]) -> Any:
    if int(arguments["dest" if "dest" in arguments else "source"]) == MPI.PROC_NULL:
        return method(comm, **arguments)
    partitions = operator.index(arguments["partitions"])
    row = row_for(arguments["buf"], "dest" not in arguments, False, max(partitions, 1))
    if row is None:
        return method(comm, **arguments)
    if partitions < 1:
        raise ValueError(f"expecting at least one partition, got {partitions}")
    return completion.persistent_request(Partitioned(row, method, comm, arguments))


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


def install() -> None:
    for name in [name for name in vars(MPI.File) if name.startswith(("Read", "Write", "Iread", "Iwrite"))]:
        stays_pending = name.startswith("I") or name.endswith(("_begin", "_end"))
        handler = files.end_split_call if name.endswith("_end") else files.access
        add_methods(
            MPI.File, handler, [name], ALWAYS if stays_pending or files.MAY_HAVE_UNSAFE_REQUESTS else FOR_ARRAYS
        )
    add_methods(MPI.File, close_file, ["Close"], ALWAYS)
    add_methods(MPI.Datatype, packing.convert, ["Pack", "Unpack", "Pack_external", "Unpack_external"], FOR_ARRAYS)
    accesses = ["Put", "Get", "Accumulate", "Get_accumulate"]
    accesses += [f"R{name.lower()}" for name in accesses]
    add_methods(MPI.Win, access_window, [*accesses, "Fetch_and_op", "Compare_and_swap"], FOR_ARRAYS)
    add_methods(MPI.Win, windows.lock, ["Lock", "Lock_all"], ALWAYS)
    add_methods(MPI.Win, windows.synchronise, ["Unlock", "Unlock_all"], ALWAYS)
    flushes = [name + scope for name in ("Flush", "Flush_local") for scope in ("", "_all")]
    add_methods(MPI.Win, windows.synchronise, ["Fence", "Complete", *flushes], ONCE_ENGAGED)
    add_methods(MPI.Comm, partitioned_request, ["Psend_init", "Precv_init"], FOR_ARRAYS)
    add_methods(MPI.Prequest, on_partitions, ["Pready", "Pready_range", "Pready_list", "Parrived"], ONCE_ENGAGED)
