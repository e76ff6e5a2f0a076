# cython: language_level=3
"""The one gate for CUDA calls that allocate, register, load, free or close.

Loading, freeing and closing wait for every running kernel, and no thread can give the GPU work meanwhile. If one of
gpumpi's streams is waiting for a peer, the two could wait for each other for ever. Captures need no
holding back, since each of these calls is made in the relaxed capture mode.
"""

import os

from cython.cimports.cpython.pythread import PyThread_get_thread_ident

from gpumpi._device.cuda import DeviceError

HELD_UP = "the receiver's GPU is held up by a waiting kernel"


class HeldBack(DeviceError):
    """The call was not made. It may succeed later, so nobody remembers this as a refusal."""


class Holder:
    """Something that may have work on the GPU which only another rank or the program can end."""

    def gives_way(self, urgent: bool) -> bool:
        """Whether the call may be made now. For an `urgent` one, it ends its own wait if it can."""
        return True

    def look_for_obstacles(self, asks_driver: bool) -> None:
        """Sets the gate's `locked`, `may_lock` and `cores_held`, if its own work may be behind them."""


class Gate:
    holders: list[Holder]
    waiters: int  # threads that have been admitted to a call that waits for the device, and have not returned
    # What stands in the way of a transfer until a kernel's peer comes. Such a transfer must not keep that peer waiting.
    locked: bool  # a thread of the program's is in such a call
    may_lock: bool  # or could be, as soon as it has had the GIL
    finder: int  # the thread that has found that out, with the engine locked
    cores_held: bool  # only the copy engines work, since all streams share one hardware queue
    has_one_connection: bool
    has_queues: bool

    def __init__(self) -> None:
        self.holders, self.has_one_connection = [], os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"

    def admits(self, urgent: bool) -> bool:
        """A call that can be put off, as giving memory back can, asks first and is not `urgent`."""
        holder: Holder
        admitted: bool = True
        for holder in self.holders:
            admitted &= holder.gives_way(urgent)
        return admitted

    def look_for_obstacles(self, asks_driver: bool) -> None:
        holder: Holder
        self.locked = self.may_lock = self.cores_held = False
        self.finder = PyThread_get_thread_ident()
        for holder in self.holders:
            holder.look_for_obstacles(asks_driver)

    def is_locked(self) -> bool:
        """Right before work is submitted. The caller keeps the GIL until then, so that Python starts no such call."""
        if self.has_queues and not self.locked:
            self.look_for_obstacles(True)
        return self.locked

    def pass_through(self, action: str) -> None:
        if (self.locked and self.finder == PyThread_get_thread_ident()) or not self.admits(True):
            raise HeldBack(f"{action} was held back, since a stream waits for a peer")


gate = Gate()
