# cython: language_level=3
"""What `gpumpi.stats()` reports, counted where it happens."""

from typing import Any

from gpumpi._base.settings import PROTOCOL_NAMES


def text_of(reason: Any) -> str:
    """Without `str`, which runs signal handlers and so must not be called in a round."""
    return reason if isinstance(reason, str) else getattr(reason, "strerror", None) or reason.args[0]


class Tally:
    messages: int
    nbytes: int


class Counters:
    sent: dict[str, Tally]
    received: dict[str, Tally]
    fallbacks: dict[str, int]
    collectives: dict[str, int]
    left_to_library: dict[str, int]
    direct_sends: int
    outbox_sends: int
    batches: int
    kernel_launches: int
    replayed_launches: int
    engine_copies: int
    pitched_copies: int
    standby_copies: int
    bytes_to_host: int
    bytes_from_host: int
    spills: int
    arrays_in_pickles: int
    mappings_opened: int
    mapping_hits: int
    queue_links: dict[str, int]
    queue_launches: int
    overlapped_launches: int
    queued_by_nccl: int
    borrowed_allocations: int
    packet_sends: int
    meter: Any  # local to each thread. None unless the job's calls are being timed for its report.

    def __init__(self) -> None:
        self.sent = {name: Tally() for name in PROTOCOL_NAMES}
        self.received = {name: Tally() for name in PROTOCOL_NAMES}
        self.queue_links = dict.fromkeys(("p2p", "shared", "proxy", "self"), 0)
        self.fallbacks = {}
        self.collectives = dict.fromkeys(
            ("staged", "aware", "fan_out", "p2p", "exchange", "rails", "shares", "mapped", "chunked", "host", "nccl"), 0
        )
        self.left_to_library = {}

    def note_device_bytes(self, nbytes: int) -> None:
        """Of a buffer that the thread's current call sends or receives."""
        if self.meter is not None:
            self.meter.nbytes += nbytes

    def leave_to_library(self, reason: Any) -> None:
        self.left_to_library[reason] = self.left_to_library.get(reason, 0) + 1

    def fall_back(self, what: str, reason: object) -> None:
        key = f"{what}: {text_of(reason)}"
        self.fallbacks[key] = self.fallbacks.get(key, 0) + 1


counters = Counters()
