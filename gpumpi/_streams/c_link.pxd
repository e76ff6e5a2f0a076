from gpumpi._device.c_pieces cimport Piece, i64
from gpumpi._memory.c_key cimport RegionKey

cdef extern from "gpumpi/_device/kernels/link.h" nogil:
    enum: SLOTS, GRAIN, SLOT_PREFIX, ACK_PITCH, MOST_LANES, MOST_PENDING, LINK_THREADS, EVERY_TAG
    enum: AWAITED, OPERAND, RESULT, LEADS, TRAILS, HOLLOW, INLINE_WORDS, SMALL_LOADS, SHARED_BYTES
    enum: TOO_LONG, WRONG_TAG, DISAGREEMENT, OVERLAPPING_LAUNCHES, CLOSED, RANK_FAILED, PROXY_FAILED, OUT_OF_STEP, DISAGREED
    enum: GIVEN_UP, LANE_HANDED_ON, FIRST_SUSPENSION
    ctypedef struct Header:
        pass
    ctypedef struct Counts:
        pass
    ctypedef struct LaneMemory:
        pass
    ctypedef struct LinkEnd:
        i64 headers, slots, acks, counts, wake
        int peer, slot_size, fragments
        short first, count
        char lane_bits, sends, collective, mixes_tags
    ctypedef struct Transfer:
        i64 address, length, stripe, source
        int position, tag, first_part, parts
        short link, resumes, roles, word
    ctypedef struct Wait:
        int peer, tag, sends, collective
        unsigned long long serial
        i64 time
    ctypedef struct QueueStatus:
        unsigned abort, wake, maps
        int fault, peer, tag, sent_tag
        i64 length, sent_length
        Wait waits[1]
    ctypedef struct LinkOrder:
        i64 table, status, lane_memory
        int shared_words, largest_slot, longest, unit, steps, width
        float divisor
        short links, transfers, first_operand, operands, result
        char window_bits, element, operation, sends, receives, has_direct_sends, is_small, result_is_direct, waits
        char hands_on, continues
        unsigned resumes, suspends, timeout
        i64 words[1]
    bint is_regular(const Piece *piece)
    i64 stripe_of(i64 size, int lane_bits)
    unsigned fragments_in(i64 stripe, int slot_size)
    int workspace_bytes(int links, int transfers, int window_bits)

cdef extern from "gpumpi/_streams/direct_reads.h" nogil:
    enum: MOST_LISTINGS, MOST_DIRECT_READERS
    ctypedef struct Listing:
        i64 identity
        RegionKey key
        i64 mapped_at[MOST_DIRECT_READERS]
    ctypedef struct StatusSegment:
        i64 revision
        i64 seen[1]
        Listing listings[1]

cdef extern from "gpumpi/_streams/proxy.h" nogil:
    ctypedef struct Carrier:
        i64 isend, issend, irecv, test_some, cancel, flush_writes, comm, byte, status
        int handle_size, wakes
    enum: PROXY_LANES
    bint add_link(Carrier *carrier, const LinkEnd *end, int tag, bint is_on_device)
    void carry(Carrier *carrier)
    void rouse(Carrier *carrier)
    void stop_carrying(Carrier *carrier, bint finishes)
    void acquire()
    void release()
    void abort_queue(i64 status, int reason)
