# cython: language_level=3
"""What the ranks agreed on at the start."""

from collections.abc import Callable

from mpi4py import MPI


class Job:
    started: bool
    start: Callable[[], None]  # for a program that initialises MPI through plain mpi4py, after the import
    threaded: bool  # this rank may call MPI from a second thread
    tokens: bool  # or else every message is a plain one, and there are no private communicators
    no_tokens_reason: str
    aware: bool  # the MPI library of every rank takes device pointers
    aware_collectives: bool  # also in a collective to which other ranks bring host memory
    key_low: int
    key_high: int
    rank: int
    # Two private duplicates of COMM_WORLD: the handle of the one for transfers, and the one for all teams.
    comm: int
    team_comm: MPI.Intracomm
    largest_tag: int
    fenced_landings: bool  # the library may write an oversized message past a contiguous receive
    spans_nodes: bool
    node_ranks: list[int]
    outstanding: int  # operations that have not finished
    tracer: object  # opens an NVTX range, if that is on

    def __init__(self) -> None:
        self.node_ranks, self.largest_tag = [], 2**31 - 1


job = Job()
