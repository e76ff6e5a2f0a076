"""Which ranks share a GPU or a node, and the pairs that stand for each route."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Each round is a list of disjoint pairs, which are tried at the same time.
Round = list[tuple[int, int]]


@dataclass(frozen=True)
class Place:
    """Where one rank runs."""

    host: str
    node: int  # the first rank there
    gpu: int  # its identity
    gpu_name: str
    under_mps: bool


def neighbouring(members: Sequence[int]) -> Iterator[Round]:
    """Each with the next, and then the odd one out with the first."""
    yield list(zip(members[::2], members[1::2], strict=False))
    yield [(members[0], members[-1])] if len(members) > 1 and len(members) % 2 else []


def all_pairs(members: Sequence[int]) -> Iterator[Round]:
    for bits in range(1, 1 << (len(members) - 1).bit_length()):
        yield [(members[i], members[i ^ bits]) for i in range(len(members)) if i < i ^ bits < len(members)]


def pairings(places: Sequence[Place]) -> dict[str, list[Round]]:
    """By route. Any two GPUs of a node are tried, since PCIe may fail between just two of them.

    Each GPU is also tried with one of another node. So the number of rounds does not grow with the job.
    """
    if len(places) == 1:
        return {"self": [[(0, 0)]]}
    nodes: defaultdict[int, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, place in enumerate(places):
        nodes[place.node][place.gpu].append(rank)
    rounds: dict[str, defaultdict[int, Round]] = {
        name: defaultdict(list) for name in ("turns", "side", "node", "network")
    }
    for gpus in nodes.values():
        for sharing in gpus.values():
            for index, pairs in enumerate(neighbouring(sharing)):
                for pair in pairs:
                    rounds["side" if all(places[rank].under_mps for rank in pair) else "turns"][index].append(pair)
        for index, pairs in enumerate(all_pairs([sharing[0] for sharing in gpus.values()])):
            rounds["node"][index] += pairs
    leaders = [[sharing[0] for sharing in gpus.values()] for gpus in nodes.values()]
    for index, pairs in enumerate(neighbouring(range(len(leaders)))):
        for one, other in pairs:
            rounds["network"][index] += zip(leaders[one], leaders[other], strict=False)
    return {route: found for route, each in rounds.items() if (found := list(filter(None, each.values())))}
