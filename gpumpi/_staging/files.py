"""Reads and writes of files through host buffers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpumpi._base.settings import MIB, settings
from gpumpi._core.progress import progress
from gpumpi._library.calls import mpi
from gpumpi._library.originals import original
from gpumpi._staging.call import StagedCall
from gpumpi._staging.host_buffer import HostBuffer, row_for
from gpumpi._staging.read_start import ReadStart

Method = Callable[..., Any]
CHUNK_SIZE = settings.chunk_size or 4 * MIB
# Several of these do what one does. Another rank could get between two calls that use the shared pointer, and the
# ranks of a collective call would have to agree on their number.
DIVISIBLE = ("Read", "Write", "Read_at", "Write_at")
MAY_HAVE_UNSAFE_REQUESTS = MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1][0] < 6

# By the handle of the file, which can have only one split collective under way.
split_calls: dict[int, StagedCall] = {}
finished_split_calls: dict[int, MPI.Status] = {}  # those that were made whole at their beginning


def view_of(file: MPI.File) -> tuple[int, bool]:
    """The size of its etype, and whether its representation is the native one."""
    _, etype, filetype, representation = file.Get_view()
    size = etype.size
    etype.free()
    filetype.free()
    return size, representation == "native"


class Access:
    """One read or write of an array that needs a host buffer."""

    def __init__(self, method: Method, file: MPI.File, arguments: dict[str, Any], whole: HostBuffer) -> None:
        self.method, self.file, self.arguments, self.whole = method, file, arguments, whole
        self.offset: int | None = None  # where a read starts, if that can be known
        self.etype_size, self.native = 0, False
        if not whole.delivers and whole.nbytes <= CHUNK_SIZE:  # one call, whatever the file's view
            return
        # In another representation, the status may count the file's bytes and not the array's.
        self.etype_size, self.native = view_of(file)
        if not (whole.delivers and whole.nbytes):
            return
        if self.native and self.etype_size and not any(word in method.__name__ for word in ("shared", "ordered")):
            self.offset = int(arguments["offset"]) if "offset" in arguments else file.Get_position()
        else:  # the status may count bytes that the library has not written, so those must be the array's own
            whole.loads = True

    def call_for(self, row: HostBuffer, first: int) -> StagedCall:
        call = StagedCall({"buf": row})
        call.counted = self.native and row.delivers
        if self.offset is not None:
            call.read_start = ReadStart(self.file, self.offset + first // self.etype_size, self.etype_size)
        return call

    def chunk_size(self) -> int:
        """Whole items and whole etypes, or 0 if it must be one call."""
        divisible = self.method.__name__ in DIVISIBLE and self.native and self.etype_size
        if not divisible or self.whole.nbytes <= CHUNK_SIZE or self.whole.nbytes % self.etype_size:
            return 0
        unit = math.lcm(self.whole.argument.plan.size, self.etype_size)
        return 0 if self.file.Get_atomicity() else max(CHUNK_SIZE // unit, 1) * unit

    def run_in_chunks(self, chunk_size: int) -> None:
        """The GPU loads the next chunk, or delivers the one before, while the library works on a chunk."""
        firsts = range(0, self.whole.nbytes, chunk_size)
        calls = [self.call_for(self.whole.section(first, chunk_size), first) for first in firsts]
        arguments, status, total = self.arguments, status_in(self.arguments), 0
        try:
            for index, call in enumerate(calls):
                for each in calls[index : index + 2]:
                    each.start_loading()
                call.invoke(self.method, self.file, arguments)
                if total == firsts[index]:
                    call.deliver_as_reported(status)
                    total += status.Get_elements(MPI.BYTE)
                else:  # after a short chunk the rest are asked for only so that the pointer moves as for one call
                    call.give_up()
                with progress:
                    progress.poll()
                if index:
                    calls[index - 1].await_delivery()
                if "offset" in arguments:
                    arguments["offset"] = int(arguments["offset"]) + chunk_size // self.etype_size
            calls[-1].await_delivery()
        except BaseException:
            with progress:  # the array is the program's again once this call has raised
                for call in calls:
                    call.give_up()
                for call in calls:
                    progress.wait(call)
            raise
        status.Set_elements(MPI.BYTE, total)

    def run(self) -> Any:
        if chunk_size := self.chunk_size():
            return self.run_in_chunks(chunk_size)
        call, name = self.call_for(self.whole, 0), self.method.__name__
        if name.startswith("I"):
            return call.invoke_nonblocking(self.method, self.file, self.arguments)
        if name.endswith("_begin"):
            call.invoke(self.method, self.file, self.arguments)
            forget_split_call(self.file.handle)
            split_calls[self.file.handle] = call
            return None
        status = status_in(self.arguments)
        call.invoke(self.method, self.file, self.arguments)
        return deliver(call, status)


def status_in(arguments: dict[str, Any]) -> MPI.Status:
    if arguments.get("status") is None:
        arguments["status"] = MPI.Status()
    return arguments["status"]


def deliver(call: StagedCall, status: MPI.Status) -> None:
    call.deliver_as_reported(status)
    call.await_delivery()


def has_unsafe_requests(file: MPI.File) -> bool:
    """While a request of Open MPI's own I/O component is pending, two threads in any MPI calls can crash it."""
    if not MAY_HAVE_UNSAFE_REQUESTS:
        return False
    hints = file.Get_info()
    try:
        return not any(key.startswith("romio") for key in hints)
    finally:
        hints.Free()


def run_at_once(method: Method, file: MPI.File, arguments: dict[str, Any]) -> MPI.Request | None:
    """In place of a nonblocking or split call. That component runs collective ones on each rank alone, as this does."""
    name, status = method.__name__, MPI.Status()
    if name.endswith("_begin") and file.handle in finished_split_calls:
        raise MPI.Exception(MPI.ERR_REQUEST)
    if name.endswith("_ordered_begin"):  # its beginning is collective, and differs from the blocking call's
        start(method, file, dict(arguments))
        with progress:
            end_split_call(original(MPI.File, name.replace("_begin", "_end")), file, arguments | {"status": status})
    else:
        blocking = name.removeprefix("I").removesuffix("_begin").removesuffix("_all").capitalize()
        start(original(MPI.File, blocking), file, arguments | {"status": status})
    if name.endswith("_begin"):
        finished_split_calls[file.handle] = status
        return None
    request = MPI.Grequest.Start(lambda reported: mpi.copy_status(mpi.status_of(reported), mpi.status_of(status)))
    request.Complete()
    return MPI.Request(request)


def without_progress_thread(method: Method) -> Method:
    @functools.wraps(method)
    def call(*positional: Any, **keywords: Any) -> Any:
        with progress:
            return method(*positional, **keywords)

    return call


def start(method: Method, file: MPI.File, arguments: dict[str, Any]) -> Any:
    # That component converts data through requests of its own, unless the call is collective.
    is_local = not any(word in method.__name__ for word in ("_all", "_ordered"))
    if MAY_HAVE_UNSAFE_REQUESTS and is_local and not view_of(file)[1] and has_unsafe_requests(file):
        method = without_progress_thread(method)
    row = row_for(arguments["buf"], "read" in method.__name__.lower())
    return method(file, **arguments) if row is None else Access(method, file, arguments, row).run()


def access(method: Method, file: MPI.File, arguments: dict[str, Any]) -> Any:
    """Any read or write, except the end of a split collective."""
    stays_pending = method.__name__.startswith("I") or method.__name__.endswith("_begin")
    return (run_at_once if stays_pending and has_unsafe_requests(file) else start)(method, file, arguments)


def end_split_call(method: Method, file: MPI.File, arguments: dict[str, Any]) -> None:
    if (finished := finished_split_calls.pop(file.handle, None)) is not None:
        return mpi.copy_status(mpi.status_of(status_in(arguments)), mpi.status_of(finished))
    call = split_calls.get(file.handle)
    if call is None:  # the library was given the array itself, or it will raise for the missing beginning
        if row_for(arguments["buf"], False) is not None:
            arguments["buf"] = [None, MPI.BYTE]
        return method(file, **arguments)
    status = status_in(arguments)
    method(file, **arguments | {"buf": call.buffers["buf"].spec()})
    return deliver(split_calls.pop(file.handle), status)


def forget_split_call(handle: int) -> None:
    """One whose end has failed, or never came."""
    finished_split_calls.pop(handle, None)
    if call := split_calls.pop(handle, None):
        call.give_up()
