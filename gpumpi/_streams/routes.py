"""Where a queue's rings lie: in the receiver's device memory, in its registered segment, or with the proxy.

The rings of a node are made and mapped with the queue, so that no later call has to hear from a peer. Those of the
proxy are made at their first use.
"""

from collections.abc import Callable, Container
from itertools import combinations
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from gpumpi._base.counters import counters
from gpumpi._base.settings import MIB, settings
from gpumpi._core.job import job
from gpumpi._core.progress import progress
from gpumpi._core.team import by_node
from gpumpi._device.cuda import DeviceError
from gpumpi._device.gpu import Gpu
from gpumpi._library.values import collect
from gpumpi._memory import regions
from gpumpi._memory.disposal import disposal
from gpumpi._memory.regions import Region
from gpumpi._memory.remote import key_of, open_region, pairs, start_of
from gpumpi._p2p.peers import peers
from gpumpi._streams.proxy import PROXY_LANES, Proxy
from gpumpi._streams.status import Status
from gpumpi._streams.table import GRAIN, MOST_LANES, SLOTS, Geometry, Link

# For each route, from the widest down, the most lanes and the largest slot.
SHAPES = {"p2p": (MOST_LANES, 16 * GRAIN), "shared": (16, 16 * GRAIN), "proxy": (PROXY_LANES, 40 * GRAIN)}
# The slots shrink so that a rank's rings for messages take no more, and those for collectives as much again.
RING_BUDGET = 12 * MIB


class Member(NamedTuple):
    """A rank of this node."""

    rank: int
    gpu: int
    under_mps: bool
    status: bytes
    world_rank: int
    allows_direct_reads: bool

    def takes_turns_with(self, other: "Member") -> bool:
        return self.gpu == other.gpu and self.rank != other.rank and not (self.under_mps and other.under_mps)


def first_failure(comm: MPI.Comm, step: Callable[[], object]) -> str | None:
    """Collective. Every rank takes the step, and all hear of the first that could not."""
    reason = None
    try:
        step()
    except (DeviceError, MemoryError, OSError) as error:
        reason = getattr(error, "strerror", None) or str(error) or "memory ran out"
    return None if least(comm, reason is None) else next(filter(None, collect(comm, reason)))


def least(comm: MPI.Comm, value: int) -> int:
    values = np.array([value], np.int64)
    comm.Allreduce(MPI.IN_PLACE, values, MPI.MIN)
    return int(values[0])


class Routes:
    def __init__(self, comm: MPI.Intracomm, gpu: Gpu, status: Status, protocols: Container[str]) -> None:
        self.comm, self.rank, self.size, self.gpu, self.status = comm, comm.rank, comm.size, gpu, status
        self.protocols = protocols
        self.owned: list[Region] = []
        # These are by the ranks of the node.
        self.statuses: dict[int, Status] = {}
        self.arenas: dict[tuple[str, int], Region] = {}
        self.without_p2p: set[frozenset[int]] = set()
        self.proxy: Proxy | None = None

    def connect(self, node: MPI.Intracomm) -> None:
        """Collective. Raises on every rank or on none."""
        allows_direct_reads = (
            settings.direct and job.threaded
        )  # only the progress thread finds out that an array has been freed
        own = Member(
            self.rank,
            self.gpu.identity,
            self.gpu.hardware.under_mps,
            self.status.handle(),
            job.rank,
            allows_direct_reads,
        )
        self.members: list[Member] = collect(node, own)
        self.index = {member.rank: index for index, member in enumerate(self.members)}
        self.waiters = {each.rank for each in self.members if any(map(each.takes_turns_with, self.members))}
        side_by_side = sum(member.gpu == own.gpu for member in self.members) if own.under_mps else 1
        if own.under_mps:
            sharers = sum(settings.apart or peers.get(rank).gpu == own.gpu for rank in job.node_ranks)
            side_by_side = max(side_by_side, sharers)
        # A multiprocessor holds two blocks, so the spinning blocks of all ranks take at most half of the GPU.
        self.most_lanes = least(self.comm, max(self.gpu.hardware.multiprocessors // side_by_side, 2))
        firsts = np.empty(self.size, np.int64)
        self.comm.Allgather(np.array([self.members[0].rank], np.int64), firsts)
        self.nodes = by_node(firsts.tolist())
        self.largest_node, self.spans_nodes = max(map(len, self.nodes)), len(self.nodes) > 1
        self.geometries = {route: self.geometry_for(route) for route in SHAPES}
        used = self.choose_on_node(node)
        # A sender waits until its array has been read, which costs ranks that take turns another turn.
        self.reads_directly = (
            used <= {"p2p"} and not self.waiters and all(each.allows_direct_reads for each in self.members)
        )
        self.uses_proxy = self.spans_nodes or "proxy" in used
        if not least(self.comm, job.threaded or not self.uses_proxy):
            raise RuntimeError(
                "some ranks of this queue can reach each other only through MPI, for which it needs a thread: start "
                "MPI with MPI.THREAD_MULTIPLE, as mpi4py does by default, or use the communicator's own calls"
            )
        if reason := first_failure(self.comm, self.make_own_memory):
            raise DeviceError(f"a rank could not get memory for the queue: {reason}")
        if self.uses_proxy:
            self.has_gpudirect = self.agree_on_gpudirect()
            self.proxy = Proxy(self.comm, self.gpu, self.status.address, self.rank in self.waiters)

    def agree_on_gpudirect(self) -> bool:
        """Collective. Only the user can tell that the library needs no CUDA call, which might wait for our kernel."""
        if not least(self.comm, settings.gpudirect and job.aware and "aware" in self.protocols):
            return False
        if reason := first_failure(self.comm, self.gpu.flush_remote_writes):
            counters.fall_back("queue by GPUDirect", reason)
        return not reason

    def lies_on_device(self, peer: int) -> bool:
        """For the slots of a link through the proxy."""
        return self.has_gpudirect and peer not in self.index

    def geometry_for(self, route: str) -> Geometry:
        """The same on every rank."""
        lanes, slot_size = SHAPES[route]
        lanes = 1 << min(lanes, self.most_lanes).bit_length() - 1
        affordable = RING_BUDGET // (self.largest_node * lanes * SLOTS) // GRAIN * GRAIN
        return Geometry(lanes, max(min(slot_size, affordable), GRAIN))

    def geometry_of(self, route: str, collective: bool) -> Geometry:
        """A reduction may take any links of the node, so those of collectives all have its slowest route's."""
        return self.geometry if route == "self" or (collective and route != "proxy") else self.geometries[route]

    def detours(self, members: list[int]) -> set[int]:
        """Of the ranks of a reduction, those whose usual links do not have its geometry.

        Between nodes it has the proxy's. Then this rank's own operand passes through a ring of that shape, and any
        other of this node through the proxy. Only nodes with more ranks than one launch combines have such others.
        """
        near = self.index.keys() & members
        return near if len(near) < len(members) and self.geometry is not self.geometries["proxy"] else set()

    def allowed_on(self, node: MPI.Intracomm) -> list[str]:
        if node.size == 1:
            return []
        if reason := first_failure(node, self.open_statuses):
            counters.fall_back("queue", reason)
            return []
        allowed = [route for route in ("p2p", "shared") if least(node, route in self.protocols)]
        if "p2p" in allowed and len({member.gpu for member in self.members}) > 1:
            if reason := first_failure(node, self.place_pattern) or first_failure(node, lambda: self.check_pairs(node)):
                counters.fall_back("queue by p2p", reason)
                return allowed[1:]
            self.without_p2p = set().union(*collect(node, self.without_p2p))
        return allowed

    def choose_on_node(self, node: MPI.Intracomm) -> set[str]:
        """Returns the routes that its pairs take. One for which memory cannot be had is given up by all."""
        self.allowed = self.allowed_on(node)
        while True:
            used = {self.route_between(*pair) for pair in combinations(self.index, 2)}
            taken = [self.geometries[route] for route in SHAPES if route in used]
            taken = taken or [self.geometries["proxy" if self.spans_nodes else "p2p"]]
            self.widest, self.geometry = taken[0], taken[-1]
            for route in self.allowed:
                if route in used and (reason := self.make_arenas(node, route)):
                    counters.fall_back(f"queue by {route}", reason)
                    self.allowed.remove(route)
                    break
            else:
                return used
            self.close_mappings()
            disposal.run()
            node.Barrier()
            self.free_memory()
            disposal.run()

    def route_between(self, one: int, other: int) -> str:
        """Two ranks of this node."""
        usable = (route for route in self.allowed if route != "p2p" or frozenset((one, other)) not in self.without_p2p)
        return next(usable, "proxy")

    def peers_by(self, route: str, rank: int) -> list[int]:
        return [other for other in self.index if other != rank and self.route_between(rank, other) == route]

    def open_statuses(self) -> None:
        for member in self.members:
            if member.rank != self.rank:
                self.statuses[member.rank] = Status(member.status)
                if member.rank in self.waiters:
                    self.statuses[member.rank].register(self.gpu)

    def zeroed(self, nbytes: int) -> Region:
        self.owned.append(region := regions.device_region(self.gpu, nbytes))
        self.gpu.context.call("cuMemsetD8Async", region.address, 0, nbytes, self.gpu.service_stream)
        self.gpu.synchronize(self.gpu.service_stream)
        return region

    def make_arenas(self, node: MPI.Intracomm, route: str) -> str | None:
        """A rank's arena holds the rings from its peers on that route. Returns why the route cannot be had."""
        others = self.peers_by(route, self.rank)
        size = len(others) * self.pair_bytes(route)

        def make() -> None:
            if not others:
                return
            if route == "p2p":
                arena = self.zeroed(max(size, regions.SMALLEST_EXPORT))
                arena.handle = self.gpu.export(arena.address)
            else:
                self.owned.append(arena := regions.shared_region(size))
                arena.register(self.gpu)
            self.arenas[route, self.rank] = arena

        def open_others() -> None:
            keys = collect(node, key_of(self.arenas[route, self.rank]) if others else b"")
            for rank in others:
                arena = self.arenas[route, rank] = open_region(start_of(keys[self.index[rank]]), self.gpu)
                if route == "shared":
                    arena.register(self.gpu)

        return first_failure(node, make) or first_failure(node, open_others)

    def place_pattern(self) -> None:
        with progress:
            self.pattern = key_of(pairs.pattern_on(self.gpu))

    def check_pairs(self, node: MPI.Intracomm) -> None:
        place = job.node_ranks.index(job.rank) if job.tokens else node.rank
        for member, key in zip(self.members, collect(node, self.pattern), strict=True):
            with progress:
                pairs.learn(member.world_rank, start_of(key), place)
                if objection := pairs.objection(member.world_rank, member.gpu, self.gpu):
                    counters.fall_back("queue by p2p", objection.reason)
                    self.without_p2p.add(frozenset((self.rank, member.rank)))

    def pair_bytes(self, route: str) -> int:
        return self.geometry_of(route, False).link_bytes + self.geometry_of(route, True).link_bytes

    def unit(self, owner: int, other: int, collective: bool) -> int:
        """In the owner's memory: the ring from the other rank, and then the acknowledgements from it."""
        if owner == other:
            return self.own_rings + collective * self.geometry.link_bytes
        route = self.route_between(owner, other)
        start = self.arenas[route, owner].address + self.peers_by(route, owner).index(other) * self.pair_bytes(route)
        return start + collective * self.geometry_of(route, False).link_bytes

    def make_own_memory(self) -> None:
        far, widest = self.geometries["proxy"], self.widest
        has_detours = self.spans_nodes and self.geometry is not far
        rings_bytes = self.pair_bytes("self") + has_detours * far.link_bytes
        counts_bytes = 4 * (len(self.members) * widest.counts_bytes + self.size * far.counts_bytes)
        self.own_rings = self.zeroed(rings_bytes + widest.lane_memory_bytes + counts_bytes).address
        self.next_counts = self.own_rings + rings_bytes
        self.lane_memory = self.next_counts + counts_bytes

    def route_to(self, rank: int) -> str:
        return "self" if rank == self.rank else self.route_between(self.rank, rank) if rank in self.index else "proxy"

    def new_link(self, peer: int, sends: bool, collective: bool, detours: bool) -> Link:
        route = "proxy" if detours and peer != self.rank else self.route_to(peer)
        geometry = self.geometry_of("proxy" if detours else route, collective)
        link = Link(peer, sends, collective, geometry, self.next_counts)
        if route == "proxy":
            self.carry(link, self.lies_on_device(peer))
        else:
            sender, receiver = (self.rank, peer) if sends else (peer, self.rank)
            ring, back = self.unit(receiver, sender, collective), self.unit(sender, receiver, collective)
            if detours:
                ring = back = self.own_rings + self.pair_bytes("self")
            wake = self.statuses[peer].wake_word() if peer in self.waiters and peer != self.rank else 0
            link.place(ring, ring + geometry.header_bytes, back + geometry.ring_bytes, wake)
        self.next_counts += geometry.counts_bytes
        counters.queue_links[route] += 1
        return link

    def carry(self, link: Link, on_device: bool) -> None:
        """The proxy reads and writes the headers and acknowledgements itself, so those always lie on the host."""
        geometry = link.geometry
        slots_at = geometry.link_bytes - geometry.slot_bytes
        self.owned.append(region := regions.private_region(slots_at if on_device else geometry.link_bytes))
        region.register(self.gpu)
        slots = region.address + slots_at
        if on_device:
            self.owned.append(regions.device_region(self.gpu, geometry.slot_bytes))
            slots = self.owned[-1].address
        link.place(region.address, slots, region.address + geometry.header_bytes, 0)
        assert self.proxy is not None
        self.proxy.add(link, on_device)

    def close_mappings(self) -> None:
        while self.arenas:
            (_, rank), arena = self.arenas.popitem()
            if rank != self.rank:
                disposal.regions.append(arena)

    def free_memory(self) -> None:
        """Only once the other ranks have closed their mappings."""
        disposal.regions += self.owned
        self.owned = []
