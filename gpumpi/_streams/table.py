# cython: language_level=3
"""Writes the link kernel's argument for a list of transfers. `link.h` explains its fields."""

import cython
from cython.cimports.gpumpi._base import c_task
from cython.cimports.gpumpi._base.c_task import Words
from cython.cimports.gpumpi._device.c_pieces import Piece
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import Counts, Header, LaneMemory, LinkEnd, LinkOrder, QueueStatus, Transfer
from cython.cimports.libc.string import memcpy, memset

from gpumpi._buffers.buffer import Buffer
from gpumpi._device.gpu import PieceList

SLOTS, GRAIN, MOST_LANES = c_link.SLOTS, c_link.GRAIN, c_link.MOST_LANES
STATUS_BYTES = cython.sizeof(QueueStatus)
_MOST_POLLED: int = 768  # headers, which with the most transfers and links just fills shared memory


class Geometry:
    """What all links of a queue have in common."""

    lanes: int
    slot_size: int
    header_bytes: int
    ring_bytes: int
    link_bytes: int  # a ring, and the acknowledgements for the other direction
    counts_bytes: int
    lane_memory_bytes: int

    def __init__(self, lanes: int, slot_size: int) -> None:
        self.lanes, self.slot_size = lanes, slot_size
        self.header_bytes = lanes * c_link.SLOTS * cython.sizeof(Header)
        self.ring_bytes = self.header_bytes + lanes * c_link.SLOTS * (slot_size + c_link.SLOT_PREFIX)
        self.link_bytes = self.ring_bytes + c_link.MOST_LANES * c_link.ACK_PITCH
        self.counts_bytes, self.lane_memory_bytes = lanes * cython.sizeof(Counts), lanes * cython.sizeof(LaneMemory)

    def fragments(self, nbytes: int) -> int:
        """In the first lane, which has most."""
        if nbytes <= self.slot_size:
            return 1
        stripe: int = ((nbytes - 1) // (c_link.GRAIN * self.lanes) + 1) * c_link.GRAIN
        return (stripe - 1) // self.slot_size + 1


class Link:
    """This rank's end of one."""

    end: LinkEnd
    table_serial: int  # of the last table that had it; the next three are for that one
    index: int
    filled: int
    takes_every_tag: bool

    def __init__(self, peer: int, sends: bool, collective: bool, ring: int, acks: int, counts: int, wake: int) -> None:
        self.end.peer, self.end.sends, self.end.collective = peer, sends, collective
        self.end.ring, self.end.acks, self.end.counts, self.end.wake = ring, acks, counts, wake


class Posting:
    """One send or receive, from its call to the launch that waits for it."""

    link: Link
    buffer: Buffer | None  # None for an operand, which is only combined
    array: object
    nbytes: int
    tag: int
    roles: int
    place: int  # in the last table that had it, or -1
    pending: bool


def new_posting(link: Link, buffer: Buffer | None, nbytes: int, tag: int, roles: int) -> Posting:
    posting: Posting = Posting.__new__(Posting)
    posting.link, posting.buffer, posting.nbytes = link, buffer, nbytes
    posting.tag, posting.roles, posting.place = tag, roles, -1
    return posting


class Table:
    geometry: Geometry
    memory: Words  # the argument, whose table may run on past its end
    order: int  # the address of that
    words: int  # and of its table
    nbytes: int  # of the table
    shared_bytes: int
    parts: PieceList
    serial: int
    link_count: int
    has_runs: bool  # a part refers to a table of runs

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.parts = geometry, PieceList()

    def __dealloc__(self) -> None:
        c_task.free_words(cython.address(self.memory))

    def _reserve(self, nbytes: int) -> None:
        while 8 * self.memory.capacity < cython.cast(cython.longlong, cython.sizeof(LinkOrder)) + nbytes:
            if not c_task.grow_words(cython.address(self.memory)):
                raise MemoryError
        self.order = cython.cast(cython.longlong, self.memory.items)
        self.words = cython.cast(cython.longlong, cython.cast(cython.pointer(LinkOrder), self.order).words)

    def _count_links(self, postings: list[Posting]) -> None:
        link: Link
        posting: Posting
        self.serial += 1
        self.link_count = 0
        for posting in postings:
            link = posting.link
            if link.table_serial != self.serial:
                link.table_serial, link.index, link.filled = self.serial, self.link_count, 0
                link.end.count = link.end.fragments = link.end.mixes_tags = 0
                link.takes_every_tag = posting.tag == c_link.EVERY_TAG
                self.link_count += 1
            link.end.count += 1
            link.end.mixes_tags |= link.takes_every_tag != (posting.tag == c_link.EVERY_TAG)
            if link.end.sends:
                link.end.fragments = min(link.end.fragments + self.geometry.fragments(posting.nbytes), 1 << 30)

    def _write_transfer(self, posting: Posting, address: int) -> None:
        transfer = cython.cast(cython.pointer(Transfer), address)
        buffer: Buffer | None = posting.buffer
        memset(transfer, 0, cython.sizeof(Transfer))
        transfer.length, transfer.tag, transfer.roles = posting.nbytes, posting.tag, posting.roles
        transfer.link, transfer.resumes = posting.link.index, posting.place
        if buffer is not None and buffer.contiguous:
            transfer.address = buffer.address
        elif buffer is not None:
            transfer.first_part = self.parts.pieces.count
            buffer.append_to(self.parts, 0, posting.nbytes, 0, False)
            transfer.parts = self.parts.pieces.count - transfer.first_part
            self.has_runs |= buffer.runs is not None or buffer.parts is not None

    def fill(self, postings: list[Posting]) -> None:
        """The links come in the order of their first postings. The caller completes the argument."""
        link: Link
        posting: Posting
        place: int
        next_place: int = 0
        link_size: int = cython.sizeof(LinkEnd)
        transfer_size: int = cython.sizeof(Transfer)
        self._count_links(postings)
        self.nbytes = self.link_count * link_size + len(postings) * transfer_size
        self._reserve(self.nbytes)
        memset(self.memory.items, 0, self.words - self.order)
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        self.parts.clear()
        self.has_runs = False
        for posting in postings:
            link = posting.link
            if not link.filled:
                link.end.first, next_place = next_place, next_place + link.end.count
                cython.cast(cython.pointer(LinkEnd), self.words)[link.index] = link.end
            place = link.end.first + link.filled
            link.filled += 1
            self._write_transfer(posting, self.words + self.link_count * link_size + place * transfer_size)
            posting.place = place
            if posting.roles & c_link.OPERAND:
                order.first_operand, order.operands = place - order.operands, order.operands + 1
            if posting.roles & c_link.RESULT and posting.buffer is not None:
                order.result_is_direct = posting.buffer.contiguous and posting.buffer.address % 16 == 0
        self._append_parts()
        self._share_out(len(postings))

    def _append_parts(self) -> None:
        nbytes: int = self.parts.pieces.count * cython.sizeof(Piece)
        self._reserve(self.nbytes + nbytes)
        memcpy(cython.cast(cython.p_void, self.words + self.nbytes), self.parts.pieces.items, nbytes)
        self.nbytes += nbytes

    def _share_out(self, transfers: int) -> None:
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        order.links, order.transfers, order.slot_size = self.link_count, transfers, self.geometry.slot_size
        order.lane_bits = c_task.bit_length(self.geometry.lanes) - 1
        order.window_bits = c_task.bit_length(min(_MOST_POLLED // self.link_count, c_link.SLOTS)) - 1
        self.shared_bytes = c_link.workspace_bytes(self.link_count, transfers, order.window_bits)
        if self.shared_bytes + self.nbytes <= c_link.SHARED_BYTES:
            order.shared_words, self.shared_bytes = self.nbytes // 8, self.shared_bytes + self.nbytes
