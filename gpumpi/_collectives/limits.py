# cython: language_level=3
"""The sizes at which a collective changes its way."""

from gpumpi._base.settings import MIB


class Limits:
    """Each is the size of a call's larger array, up to which the way applies."""

    host_in_turns: int  # through the node's shared memory, where ranks take turns on a GPU or have no P2P
    host_side_by_side: int  # the same elsewhere
    staged: int  # through the library, where data would travel in its messages anyway. All ranks have the same.
    scratch: int  # the most for one schedule. Ranks cut their data by it, so it is part of the wire format.

    def __init__(self) -> None:
        self.scratch = 32 * MIB
        self.host_in_turns, self.host_side_by_side, self.staged = 256 << 10, 0, 256 << 10


limits = Limits()
