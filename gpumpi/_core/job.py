# cython: language_level=3
"""What the ranks agreed on at the start."""

import sys
from collections.abc import Callable

from mpi4py import MPI

from gpumpi._base.counters import counters

NO_THREADS = "a rank lacks MPI_THREAD_MULTIPLE"


class Job:
    started: bool
    start: Callable[[], None]  # for a program that initialises MPI after the import
    stop: Callable[[], None]
    hooked: bool  # every caller reaches the wrappers of the library's functions
    engaged: int  # the engine has had work. Until then, each call with host arrays is mpi4py's own.
    threaded: bool  # this rank may call MPI from a second thread
    tokens: bool  # or else every message is a plain one, and there are no private communicators
    no_tokens_reason: str
    has_warned: bool
    aware: bool  # the MPI library of every rank takes device pointers
    aware_collectives: bool  # also in a collective to which other ranks bring host memory
    gdrcopy: bool  # and this rank's has GDRCopy
    key_low: int
    key_high: int
    rank: int
    # Two private duplicates of COMM_WORLD: the handle of the one for transfers, and the one for all teams.
    comm: int
    team_comm: MPI.Intracomm
    self_comm: MPI.Intracomm  # a private duplicate of COMM_SELF
    largest_tag: int
    fenced_landings: bool  # the library may write an oversized message past a contiguous receive
    spans_nodes: bool
    node_ranks: list[int]
    undecided: int  # nonblocking collectives that the library may yet get
    outstanding: int  # operations that have not finished
    tracer: object  # opens an NVTX range, if that is on

    def __init__(self) -> None:
        self.node_ranks, self.largest_tag = [], 2**31 - 1

    def warn_of_missing_threads(self) -> None:
        """At the first use of a GPU, since a program with host arrays alone loses nothing."""
        if self.no_tokens_reason != NO_THREADS or self.has_warned:
            return
        self.has_warned = True
        counters.fall_back("every quick path", NO_THREADS)
        sys.stderr.write(
            f"gpumpi: rank {self.rank} moves all device data through the host in one piece, since {NO_THREADS}. "
            "Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults, and import gpumpi before any "
            "package that changes them or starts MPI. On MVAPICH2, set MV2_ENABLE_AFFINITY=0.\n"
        )


job = Job()
