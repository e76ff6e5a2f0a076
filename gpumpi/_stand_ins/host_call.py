# cython: language_level=3
"""One call of the library's on stand-ins: they are loaded before it, and delivered once the library is done."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from gpumpi._core.completion import completion
from gpumpi._core.job import Job, job
from gpumpi._core.operation import Group
from gpumpi._core.progress import progress
from gpumpi._device.gpu import gpus
from gpumpi._library.calls import Mpi, mpi
from gpumpi._p2p.posting import Poster, poster
from gpumpi._stand_ins.read_start import ReadStart
from gpumpi._stand_ins.stand_in import StandIn

_mpi: Mpi = mpi
_job: Job = job
_poster: Poster = poster


class HostCall(Group):
    """It is outstanding only from its delivery or its request on, so a long epoch keeps no thread polling."""

    stand_ins: dict[str, StandIn]  # by the name of the argument
    counted: bool  # the status says how many bytes to deliver
    most: int  # the bytes that the library is going to write, if that is known and not negative
    read_start: ReadStart | None  # and is cut down to the end of this file
    loading: bool
    begun: bool
    inner: object  # mpi4py's request, if the call has one
    on_loaded: Any  # is given each stand-in that the library only reads, with the engine locked

    def __init__(self, stand_ins: dict[str, StandIn]) -> None:
        self.stand_ins, self.most = stand_ins, -1
        _mpi.clear_status(self.status())

    def start_loading(self) -> None:
        """Waits for the arrays' streams, but not for the copies."""
        stand_in: StandIn
        if self.loading:
            return
        self.loading = True
        try:
            with progress:
                for stand_in in self.stand_ins.values():
                    _poster.await_stream(stand_in.buffer)
                for stand_in in self.stand_ins.values():
                    stand_in.allocate()
                    if stand_in.loads:
                        stand_in.start_gather(0, stand_in.nbytes, self)
                if self.waiting:
                    progress.poll()
        except BaseException:
            self.give_up()
            raise

    def invoke(self, function: Callable[..., Any], owner: object, arguments: dict[str, Any]) -> Any:
        stand_in: StandIn
        self.start_loading()
        mode: int = gpus.relax_thread() if _job.aware else -1
        try:
            with progress:
                _poster.complete_members(self)
            for name, stand_in in self.stand_ins.items():
                if stand_in.loads:
                    stand_in.finish_gather(0, stand_in.nbytes)
                if self.on_loaded is not None and not stand_in.delivers:
                    with progress:
                        self.on_loaded(stand_in)
                arguments[name] = stand_in.argument()
            return function(owner, **arguments)
        except BaseException:
            self.give_up()
            raise
        finally:
            gpus.restore_thread(mode)

    def invoke_nonblocking(self, function: Callable[..., Any], owner: object, arguments: dict[str, Any]) -> Any:
        """Returns the request. It is delivered in the round that finds the library's request complete."""
        self.inner = self.invoke(function, owner, arguments)
        with progress:
            self.begun = True
            self.begin_with(self.inner)
        return completion.request_for(self)

    def on_message(self, code: int) -> None:
        if code:
            self.fail(MPI.Exception(code))
        self._scatter(0 if code else self._arrived(self.status()))

    def _arrived(self, status: int) -> int:
        if not self.counted:
            return -1
        if self.read_start is not None:
            _mpi.set_count(status, self.read_start.inside_file(_mpi.count(status)))
        return _mpi.count(status)

    def deliver_as_reported(self, status: MPI.Status) -> None:
        """Starts the delivery of a blocking call, and corrects its status."""
        try:
            self.start_delivery(self._arrived(_mpi.status_of(status)))
        finally:
            self.give_up()

    def _scatter(self, most: int) -> None:
        stand_in: StandIn
        most = self.most if most < 0 else most
        try:
            for stand_in in self.stand_ins.values():
                if stand_in.delivers:
                    stand_in.start_scatter(0, stand_in.nbytes if most < 0 else min(most, stand_in.nbytes), self)
        except BaseException as error:
            self.fail(error)
        self.seal()

    def start_delivery(self, most: int = -1) -> None:
        """Of the first `most` bytes, or of all. Does nothing the second time, or for a call with a request."""
        with progress:
            if not self.begun:
                self.begun = True
                self.begin()
                self._scatter(most)

    def give_up(self) -> None:
        """Copies may still be running, so the stand-ins are released only when those have finished."""
        self.start_delivery(0)

    def await_delivery(self) -> None:
        """Leaves an error to the request, if there is one."""
        with progress:
            progress.wait(self)
        if self.error is not None and self.inner is None:
            raise self.error

    def conclude(self) -> None:
        stand_in: StandIn
        for stand_in in self.stand_ins.values():
            stand_in.release()
        self.stand_ins = {}  # a window may keep the call for longer than the program keeps its arrays
        self.finish()
