"""`gpumpi.stats()`."""

from collections.abc import Iterable
from typing import Any

from gpumpi._base.counters import Tally, counters
from gpumpi._base.settings import settings
from gpumpi._memory.pool import Pool
from gpumpi._memory.pools import CHUNKS_LIMIT, SCRATCH_LIMIT, pools
from gpumpi._memory.remote import mappings
from gpumpi._objects.out_of_band import out_of_band

COPY_COUNTERS = (
    *("kernel_launches", "replayed_launches", "engine_copies", "pitched_copies", "standby_copies"),
    *("batches", "bytes_to_host", "bytes_from_host"),
)


def traffic(tallies: dict[str, Tally]) -> dict[str, dict[str, int]]:
    return {name: {"messages": tally.messages, "bytes": tally.nbytes} for name, tally in tallies.items()}


def usage(members: Iterable[Pool], limit: int) -> dict[str, int]:
    members = list(members)
    return {"reserved": sum(p.reserved for p in members), "in_use": sum(p.in_use for p in members), "limit": limit}


def stats() -> dict[str, Any]:
    """This rank's messages and bytes by protocol, its fallbacks with their reasons, and its pools and caches.

    docs/api.md lists the keys.
    """
    return {
        "sent": traffic(counters.sent),
        "received": traffic(counters.received),
        "p2p": {"direct": counters.direct_sends, "outbox": counters.outbox_sends},
        "collectives": dict(counters.collectives),
        "left_to_library": dict(counters.left_to_library),
        "objects": {
            "sent": out_of_band.arrays_sent,
            "received": out_of_band.arrays_received,
            "in_pickle": counters.arrays_in_pickles,
            "held": out_of_band.backlog,
        },
        "fallbacks": dict(counters.fallbacks),
        "copies": {name: getattr(counters, name) for name in COPY_COUNTERS},
        "pools": {
            "pinned": usage([pools.pinned], pools.pinned.limit),
            "shared": usage([pools.shared], pools.shared.limit),
            "outbox": usage(pools.outboxes.values(), settings.outbox_limit),
            "scratch": usage(pools.scratches.values(), SCRATCH_LIMIT),
            "chunks": usage(pools.chunk_pools.values(), CHUNKS_LIMIT),
            "tables": usage([*pools.tables.values(), pools.host_tables], 0),
            "user": usage([pools.user], 0),
        },
        "queues": {
            "links": dict(counters.queue_links),
            "launches": counters.queue_launches,
            "overlapped": counters.overlapped_launches,
            "borrowed": counters.borrowed_allocations,
            "packets": counters.packet_sends,
            "nccl": counters.queued_by_nccl,
        },
        "spills": counters.spills,
        "mappings": {"open": mappings.open_count, "opened": counters.mappings_opened, "hits": counters.mapping_hits},
    }
