/* What the link kernel, the host and the proxy know of links. Valid as C and as CUDA, and part of the wire format.
 *
 * A link carries messages one way between two ranks. It has a lane for each of the kernel's first so many blocks, and a
 * lane is a ring of slots. Every message puts a stripe of its bytes through every lane of its link, as the same number of
 * fragments in each, so no block needs another block of its own rank to match or move it. */
#ifndef GPUMPI_LINK_H
#define GPUMPI_LINK_H

#include "piece.h"

enum {
    SLOTS = 32,  /* in a lane: a bit for each fits one word */
    GRAIN = 384, /* of stripes and slots: whole cache lines, and whole elements of every type */
    SLOT_PREFIX = 128, /* in front of each slot, for the proxy */
    ACK_PITCH = 32,
    MOST_LANES = 64,
    MOST_PENDING = 1024,
    MOST_TRANSFERS = MOST_PENDING + 64, /* in one launch, which may hold a collective too */
    MOST_LINKS = 192,
    LINK_THREADS = 512,
    EVERY_TAG = -1,
};

/* Announces a fragment. Each word starts with the ring's lap, so the two may become visible in any order. */
typedef struct {
    u64 size;  /* of the whole message */
    u64 label; /* the marks, the fragment's length, and in the low half the tag */
} Header;

#define OPENS_MESSAGE (1ULL << 55)
#define FILLS_RING (1ULL << 54) /* so its sender may have to be woken when there is room again */
/* The message stays in its sender's array. Its opening slot holds that address, and its other slots nothing. */
#define READ_DIRECTLY (1ULL << 53)

GPUMPI_INLINE u64 lap_of(u64 fragment) { return (fragment / SLOTS + 1) << 56; }
GPUMPI_INLINE int is_of_lap(u64 word, u64 fragment) { return !((word ^ lap_of(fragment)) >> 56); }
GPUMPI_INLINE i64 size_in(u64 word) { return word << 8 >> 8; }
GPUMPI_INLINE int length_in(u64 label) { return label >> 32 & 0xfffff; }

/* One end of a link. The ring lies with the receiver, and the acknowledgements with the sender. */
typedef struct {
    i64 headers, slots; /* of the ring, lane after lane */
    i64 acks;   /* for each lane, the number of fragments that the receiver is done with */
    i64 counts; /* this end's `Counts` for each lane */
    i64 wake;   /* the word on which the peer's stream may be waiting, or 0 */
    int peer, slot_size;
    int fragments; /* that this launch moves through each lane, if every message fills its buffer */
    short first, count; /* its transfers, in the order of their calls */
    char lane_bits; /* the logarithm of its lanes */
    char sends, collective;
    char mixes_tags; /* some of its receives take every tag, and some do not */
} LinkEnd;

typedef struct {
    u64 fragments; /* sent or received so far. The kernel advances it, so a replay needs no new argument. */
    u64 acknowledged; /* as last seen */
} Counts;

GPUMPI_INLINE i64 stripe_of(i64 size, int lane_bits) { return (((size + GRAIN - 1) / (u64)GRAIN + (1 << lane_bits) - 1) >> lane_bits) * GRAIN; }
GPUMPI_INLINE unsigned fragments_in(i64 stripe, int slot_size) { return stripe <= slot_size ? 1 : (stripe + slot_size - 1) / (u64)slot_size; }

/* One or two axes, with arithmetic that fits 32 bits. That is most of a halo. */
GPUMPI_INLINE int is_regular(const Piece *piece) {
    return !piece->runs && piece->axes && piece->axes <= 2 && ((piece->start + piece->length) | piece->block | piece->shape[0]) < 1LL << 31;
}

GPUMPI_INLINE i64 header_at(const LinkEnd *link, int lane, u64 fragment) { return link->headers + (lane * SLOTS + fragment % SLOTS) * sizeof(Header); }

GPUMPI_INLINE i64 slot_at(const LinkEnd *link, int lane, u64 fragment) {
    return link->slots + (i64)(lane * SLOTS + (int)(fragment % SLOTS)) * (link->slot_size + SLOT_PREFIX) + SLOT_PREFIX;
}

enum {
    AWAITED = 1, /* the launch lasts until it has finished. The others advance meanwhile, and a later launch resumes them. */
    OPERAND = 2, /* a receive that is combined with the other operands, fragment by fragment */
    RESULT = 4,  /* the operand whose memory gets the result */
    LEADS = 8,   /* a send from memory that the transfers which `TRAIL` overwrite */
    TRAILS = 16,
    HOLLOW = 32, /* a send to this rank itself, whose receive reads its memory */
};

typedef struct {
    i64 address; /* 0 if it has parts */
    i64 length, stripe;
    i64 source;   /* 0, or where the receiver reads a direct or hollow send. Such a transfer is its link's only one. */
    int position; /* of its first fragment among the link's `fragments` */
    int tag;
    int first_part, parts;
    short link;
    short resumes; /* its place in the launch before, or -1 */
    short roles;
    short word; /* a power of two up to 16 that divides all of its addresses and lengths */
} Transfer;

/* How far a lane has got with a transfer. */
typedef struct {
    i64 size; /* of its message; negative until a receive has matched */
    unsigned fragments, done;
    char discards; /* it has taken a message that was not meant for it, so that the peer is not stranded */
    unsigned char entry, taken; /* in this round: where in the ring's window it starts, and how many fragments */
} Advance;

/* Any other state of a lane is the number of a launch that has left transfers unfinished. */
enum { LANE_FREE, LANE_RUNNING, LANE_PARKED, LANE_HANDED_ON, LANE_ABORTED, FIRST_SUSPENSION };

typedef struct {
    unsigned state;
    unsigned finished_lanes; /* only the first lane's, counted over all launches that leave transfers unfinished */
    unsigned parked_lanes;   /* only the first lane's */
    unsigned counted, all_count; /* of a parked lane, as in its block, and so is `source` */
    Advance saved[MOST_TRANSFERS];
    i64 source[MOST_LINKS];
} LaneMemory;

enum { NO_FAULT, TOO_LONG, WRONG_TAG, DISAGREEMENT, OVERLAPPING_LAUNCHES };
/* Why a queue has been aborted. */
enum { CLOSED = 1, RANK_FAILED, PROXY_FAILED, OUT_OF_STEP, GIVEN_UP, DISAGREED /* here; the others hear OUT_OF_STEP */ };

typedef struct {
    int peer, tag, sends, collective;
    u64 serial; /* 0 if the lane is not waiting; it differs from one wait to the next */
    i64 time;   /* of the report, which tells that the kernel is running */
} Wait;

/* Pinned memory, which the ranks of a node share. */
typedef struct {
    volatile unsigned abort;
    volatile unsigned wake;
    volatile unsigned maps; /* the others' rings. It ends as 0, which is also what they read once this memory is gone. */
    volatile int fault;     /* the first since the host last looked; the next fields describe it */
    int peer, tag, sent_tag;
    i64 length, sent_length;
    Wait waits[MOST_LANES];
} QueueStatus;

enum { INLINE_WORDS = 232, SMALL_LOADS = 4 };

/* The kernel's argument. Its table holds the link ends, then the transfers, and then their parts. */
typedef struct {
    i64 table; /* its address, or 0 if it is in `words` */
    i64 status, lane_memory;
    int shared_words; /* of the table: all, if there is room for them in shared memory, or else none */
    int largest_slot;
    int longest, unit; /* of the fragments, and the bytes of one that a warp takes at a time */
    int steps, width;  /* of the in-order course, and the fragments that a link moves in each. No steps: expect nothing. */
    unsigned resumes, suspends; /* the lanes' states before and after it */
    unsigned timeout;          /* the idle rounds after which a lane is parked */
    float divisor;              /* of a reduction's total, or 0 */
    short links, transfers;
    short first_operand, operands, result;
    char window_bits; /* the logarithm of the fragments that a link moves in a round */
    char element, operation;
    char sends, receives, has_direct_sends;
    char is_small; /* it has a warp for each transfer, whose stripes are short and regular */
    char result_is_direct; /* its memory is contiguous and aligned, so the result need not pass through its slot */
    char waits;            /* or else it returns as soon as it can do no more */
    char hands_on, continues; /* it leaves its parked lanes to the next launch; it is that launch */
    i64 words[INLINE_WORDS];
} LinkOrder;

/* What a block keeps in shared memory for each link end. */
typedef struct {
    Counts counts;
    i64 slots;                    /* the first of the lane */
    i64 source;                     /* where the receiver reads a collective's message, if not in the ring; or else 0 */
    unsigned arrived[2], claimed; /* a bit for each fragment of the window */
    unsigned moved, unfinished;
    int pitch; /* of the slots */
} Window;

/* And for each fragment that it moves in a round. */
typedef struct {
    i64 slot, offset; /* the latter in the message */
    Header header;    /* of a send */
    int length;
    short transfer;
    unsigned char entry, kind;
} Work;

enum { BLOCK_WORDS = 4, SHARED_BYTES = 48 << 10 };

/* The shared memory that a block needs, but for the table. */
GPUMPI_INLINE int workspace_bytes(int links, int transfers, int window_bits) {
    return 8 * BLOCK_WORDS + links * sizeof(Window) + transfers * sizeof(Advance) + (links << window_bits) * (sizeof(Header) + sizeof(Work));
}

#endif
