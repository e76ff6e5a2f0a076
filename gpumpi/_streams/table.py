# cython: language_level=3
"""Writes the link kernel's argument for a list of transfers. `link.h` explains its fields."""

import cython
from cython.cimports.gpumpi._base import c_task
from cython.cimports.gpumpi._base.c_task import Words
from cython.cimports.gpumpi._device.c_pieces import Piece
from cython.cimports.gpumpi._streams import c_link
from cython.cimports.gpumpi._streams.c_link import Counts, Header, LaneMemory, LinkEnd, LinkOrder, Transfer
from cython.cimports.libc.string import memcpy, memset

from gpumpi._buffers.buffer import Buffer
from gpumpi._device.gpu import PieceList

SLOTS, GRAIN, MOST_LANES = c_link.SLOTS, c_link.GRAIN, c_link.MOST_LANES
_MOST_POLLED: int = 512  # headers
_WARP: int = 32
# Of a fragment, what a warp moves with one batch of loads if that is strided, and what is worth a warp at all.
_SMALLEST_UNIT: int = 2 * c_link.GRAIN
_LARGEST_UNIT: int = 8 * c_link.GRAIN  # one batch of loads of contiguous bytes


class Geometry:
    """The shape of a link. Those of one reduction have the same, for it takes the same fragment from each."""

    lanes: int
    lane_bits: int
    slot_size: int
    header_bytes: int
    slot_bytes: int
    ring_bytes: int  # the headers, and then the slots
    link_bytes: int  # a ring, and the acknowledgements for the other direction
    counts_bytes: int
    lane_memory_bytes: int

    def __init__(self, lanes: int, slot_size: int) -> None:
        self.lanes, self.lane_bits, self.slot_size = lanes, c_task.bit_length(lanes) - 1, slot_size
        self.header_bytes = lanes * c_link.SLOTS * cython.sizeof(Header)
        self.slot_bytes = lanes * c_link.SLOTS * (slot_size + c_link.SLOT_PREFIX)
        self.ring_bytes = self.header_bytes + self.slot_bytes
        self.link_bytes = self.ring_bytes + c_link.MOST_LANES * c_link.ACK_PITCH
        self.counts_bytes, self.lane_memory_bytes = lanes * cython.sizeof(Counts), lanes * cython.sizeof(LaneMemory)

    def fragments(self, nbytes: int) -> int:
        """In each lane."""
        return c_link.fragments_in(c_link.stripe_of(nbytes, self.lane_bits), self.slot_size)


class Link:
    """This rank's end of one."""

    end: LinkEnd
    geometry: Geometry
    table_serial: int  # of the last table that had it; the next three are for that one
    index: int
    filled: int
    takes_every_tag: bool

    def __init__(self, peer: int, sends: bool, collective: bool, geometry: Geometry, counts: int) -> None:
        self.end.peer, self.end.sends, self.end.collective, self.end.counts = peer, sends, collective, counts
        self.geometry, self.end.lane_bits, self.end.slot_size = geometry, geometry.lane_bits, geometry.slot_size

    def place(self, headers: int, slots: int, acks: int, wake: int) -> None:
        self.end.headers, self.end.slots, self.end.acks, self.end.wake = headers, slots, acks, wake


class Posting:
    """One send or receive, from its call to the launch that waits for it."""

    link: Link
    buffer: Buffer | None  # None for an operand, which is only combined
    array: object
    nbytes: int
    source: int  # as in a `Transfer`
    position: int
    tag: int
    roles: int
    divisor: float  # of a result, or 0
    place: int  # in the last table that had it, or -1
    pending: bool


def new_posting(link: Link, buffer: Buffer | None, nbytes: int, tag: int, roles: int) -> Posting:
    posting: Posting = Posting.__new__(Posting)
    posting.link, posting.buffer, posting.nbytes = link, buffer, nbytes
    posting.tag, posting.roles, posting.place = tag, roles, -1
    return posting


class Table:
    memory: Words  # the argument, whose table may run on past its end
    order: int  # the address of that
    words: int  # and of its table
    nbytes: int  # of the table
    shared_bytes: int
    awaited_bytes: int  # to and from other ranks
    rank: int
    parts: PieceList
    serial: int
    link_count: int
    threads: int
    all_are_short: bool  # enough for a warp each
    has_runs: bool  # a part refers to a table of runs

    def __init__(self, rank: int) -> None:
        self.rank, self.parts = rank, PieceList()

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
        self.link_count = self.awaited_bytes = 0
        for posting in postings:
            link = posting.link
            if link.table_serial != self.serial:
                link.table_serial, link.index, link.filled = self.serial, self.link_count, 0
                link.end.count = link.end.fragments = link.end.mixes_tags = 0
                link.takes_every_tag = posting.tag == c_link.EVERY_TAG
                self.link_count += 1
            link.end.count += 1
            self.awaited_bytes += posting.nbytes if posting.roles & c_link.AWAITED and link.end.peer != self.rank else 0
            link.end.mixes_tags |= link.takes_every_tag != (posting.tag == c_link.EVERY_TAG)
            posting.position = link.end.fragments
            link.end.fragments = min(link.end.fragments + link.geometry.fragments(posting.nbytes), 1 << 30)

    def _write_transfer(self, posting: Posting, address: int) -> None:
        transfer = cython.cast(cython.pointer(Transfer), address)
        buffer: Buffer | None = posting.buffer
        memset(transfer, 0, cython.sizeof(Transfer))
        transfer.length, transfer.tag, transfer.roles = posting.nbytes, posting.tag, posting.roles
        transfer.link, transfer.resumes = posting.link.index, posting.place
        transfer.stripe = c_link.stripe_of(posting.nbytes, posting.link.end.lane_bits)
        transfer.source, transfer.position = posting.source, posting.position
        bits: int = 16 | posting.nbytes
        if buffer is not None and buffer.contiguous:
            transfer.address, bits = buffer.address, bits | buffer.address
        elif buffer is not None:
            transfer.first_part = self.parts.pieces.count
            buffer.append_to(self.parts, 0, posting.nbytes, 0, False)
            transfer.parts = self.parts.pieces.count - transfer.first_part
            self.has_runs |= buffer.runs is not None or buffer.parts is not None
            part = self.parts.pieces.items + transfer.first_part
            bits |= part.word if transfer.parts == 1 and c_link.is_regular(part) else 1
        transfer.word = bits & -bits
        longest: int = min(c_link.SMALL_LOADS * _WARP * transfer.word, posting.link.end.slot_size)
        self.all_are_short &= transfer.word >= 4 and transfer.stripe <= longest

    def fill(self, postings: list[Posting], in_order: bool, element_size: int) -> None:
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
        self.has_runs, self.all_are_short = False, True
        for posting in postings:
            link = posting.link
            if not link.filled:
                link.end.first, next_place = next_place, next_place + link.end.count
                cython.cast(cython.pointer(LinkEnd), self.words)[link.index] = link.end
            place = link.end.first + link.filled
            link.filled += 1
            self._write_transfer(posting, self.words + self.link_count * link_size + place * transfer_size)
            posting.place = place
            order.has_direct_sends |= posting.source != 0 and link.end.sends
            if posting.roles & c_link.OPERAND:
                order.first_operand, order.operands = place - order.operands, order.operands + 1
            if posting.roles & c_link.RESULT and posting.buffer is not None:
                order.result, order.divisor = place, posting.divisor
                order.result_is_direct = posting.buffer.contiguous and posting.buffer.address % 16 == 0
        self._append_parts()
        self._share_out(len(postings))
        self._lay_course(in_order)
        self._size_block()
        self._choose_small_messages(element_size)

    def _append_parts(self) -> None:
        nbytes: int = self.parts.pieces.count * cython.sizeof(Piece)
        self._reserve(self.nbytes + nbytes)
        memcpy(cython.cast(cython.p_void, self.words + self.nbytes), self.parts.pieces.items, nbytes)
        self.nbytes += nbytes

    def _share_out(self, transfers: int) -> None:
        """A link's window is as wide as its fragments need, and as shared memory allows."""
        index: int
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        order.links, order.transfers = self.link_count, transfers
        for index in range(self.link_count):
            link = cython.cast(cython.pointer(LinkEnd), self.words) + index
            order.steps, order.largest_slot = max(order.steps, link.fragments), max(order.largest_slot, link.slot_size)
            order.sends, order.receives = order.sends or link.sends, order.receives or not link.sends
        width: int = min(2 * order.steps - 1, _MOST_POLLED // self.link_count, c_link.SLOTS)
        order.window_bits = c_task.bit_length(width) - 1
        while c_link.workspace_bytes(self.link_count, transfers, order.window_bits) > c_link.SHARED_BYTES:
            order.window_bits -= 1
        self.shared_bytes = c_link.workspace_bytes(self.link_count, transfers, order.window_bits)
        if self.shared_bytes + self.nbytes <= c_link.SHARED_BYTES:
            order.shared_words, self.shared_bytes = self.nbytes // 8, self.shared_bytes + self.nbytes

    def _lay_course(self, in_order: bool) -> None:
        """A long message goes by halves of the ring, so that both ends are always at work."""
        index: int
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        order.width = min(order.steps, 1 << order.window_bits)
        if order.steps > order.width:
            order.width = min(order.width, c_link.SLOTS // 2)
        order.steps = (order.steps - 1) // order.width + 1
        for index in range(self.link_count):
            # Only matching looks whether a peer has to be woken.
            in_order &= not cython.cast(cython.pointer(LinkEnd), self.words)[index].wake
        if not in_order:
            order.steps = 0

    def _size_block(self) -> None:
        """A warp for each unit of a round. A small block starts sooner, and its barriers are quicker."""
        index: int
        nbytes: int = 0
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        transfers = cython.cast(cython.pointer(Transfer), self.words + self.link_count * cython.sizeof(LinkEnd))
        count: int = order.transfers
        for index in range(count):
            stripe: int = min(transfers[index].stripe, transfers[index].length)
            order.longest = max(order.longest, min(stripe, order.largest_slot))
            nbytes += stripe
        if order.sends and order.receives and order.steps == 1:
            nbytes, count = nbytes // 2, count // 2
        warps: int = max(count, nbytes // _SMALLEST_UNIT, (self.link_count << order.window_bits) * 2 // _WARP, 2)
        self.threads = min(_WARP << c_task.bit_length(warps - 1), c_link.LINK_THREADS)
        order.unit = _SMALLEST_UNIT
        while (
            not self.parts.pieces.scattered
            and order.unit < _LARGEST_UNIT
            and 2 * order.unit * (self.threads // _WARP) <= nbytes
        ):
            order.unit *= 2

    def _choose_small_messages(self, element_size: int) -> None:
        order = cython.cast(cython.pointer(LinkOrder), self.order)
        fits: bool = order.transfers * _WARP <= c_link.LINK_THREADS and self.nbytes <= 8 * c_link.INLINE_WORDS
        if not fits or not self.all_are_short or order.steps != 1 or order.has_direct_sends:
            return
        if order.operands:
            transfers = cython.cast(cython.pointer(Transfer), self.words + self.link_count * cython.sizeof(LinkEnd))
            result = transfers[order.result]
            if element_size not in (4, 8) or result.parts or result.word < element_size:
                return
        order.is_small, order.shared_words, self.threads = True, 0, order.transfers * _WARP
