# cython: language_level=3
"""The limits at which a collective changes its way."""

from gpumpi._base.settings import KIB, MIB, settings
from gpumpi._device.nccl import has_fast_network
from gpumpi._memory.pools import CHUNK_SLOT
from gpumpi._p2p.selection import selector
from gpumpi._selector.profile import ANY_SIZE, BUILT_IN


class Limits:
    """The first three are sizes of a call's larger array, up to which a way applies."""

    host_in_turns: int  # through the node's shared memory, where ranks take turns on a GPU or have no P2P
    host_side_by_side: int  # the same elsewhere
    staged: int  # through the library, where data would travel in its messages anyway. All ranks have the same.
    # Ranks cut their data by the next five, so those are part of the wire format.
    chunk: int  # the most that a rank packs at once of a large array that cannot be mapped
    scratch: int  # the most for one schedule
    narrow: int  # between nodes, an array up to this size takes one rail
    own_message: int  # from this size on, a block is not joined with others
    turns: int  # the peers with which an `Alltoall` has messages under way
    has_fast_network: bool
    # Above the next two, NCCL takes a call. All ranks have the same.
    nccl_between_nodes: int
    nccl_within_node: int
    nccl_is_forced: bool
    profile: object  # that the first two are from

    def __init__(self) -> None:
        self.scratch, self.staged = 32 * MIB, (BUILT_IN.collectives | selector.profile.collectives)["staged"]
        self.narrow, self.own_message, self.turns = 32 * KIB, 512 * KIB, 32
        self.chunk = CHUNK_SLOT
        self.nccl_between_nodes = self.nccl_within_node = ANY_SIZE
        self.has_fast_network = has_fast_network()
        self.load()

    def wanted_for_nccl(self) -> list[int]:
        """This rank's two sizes, of which the ranks' highest apply."""
        sizes = BUILT_IN.collectives | selector.profile.collectives
        if settings.nccl is not None:
            return [0 if settings.nccl else ANY_SIZE] * 2
        pays: bool = "nccl_between_nodes" in selector.profile.collectives or self.has_fast_network
        return [sizes["nccl_between_nodes"] if pays else ANY_SIZE, sizes["nccl_within_node"]]

    def load(self) -> None:
        """Again when a profile has turned out to be for another GPU."""
        self.profile, sizes = selector.profile, BUILT_IN.collectives | selector.profile.collectives
        self.host_in_turns, self.host_side_by_side = sizes["host_in_turns"], sizes["host_side_by_side"]


limits = Limits()
