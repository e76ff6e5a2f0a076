/* A rank's control block, which it writes and its node reads: its lines, and the descriptors of the calls that are
 * running. Part of the wire format. */
#include "gpumpi/_core/lines.h"
#include "gpumpi/_p2p/ring.h"

/* What a vote comes to. Those that every rank must have been in favour of fit in two bits. */
enum { UNDECIDED, AGREED, MISMATCHED, SPOILED, DECLINED };
/* The stages of a run, and what may go wrong in it. */
enum { READY_STAGE = 1, MAPPED_STAGE, DONE_STAGE, STAGES };
enum { FAILED = 1, TOO_LONG = 2, OUT_OF_REACH = 4, NEVER_IN_REACH = 8 };
/* A rank has not mapped another's virtual memory: it needs the descriptors, or it has failed with them. */
enum { WANTS_LOAN = 16, NO_GRANULES = 32 };

enum { MOST_EDGES = 32, DESCRIPTORS = 32 };

typedef struct {
    long long peer, offset, length;
} Edge;

/* What a rank reads or writes in one call. Without a region, only the rank itself can get at that. */
typedef struct {
    long long in_region, count;
    RegionKey region;
    Edge edges[MOST_EDGES];
} Export;

typedef struct {
    long long gpu, has_kernels;
    long long overwrites; /* its target is the memory of its source */
    Export sides[2];
} Descriptor;

typedef struct {
    VoteLine lines[LINES];
    struct {
        _Alignas(64) Descriptor descriptor;
    } places[DESCRIPTORS];
} ControlBlock;

_Static_assert(sizeof(ControlBlock) <= CONTROL_BLOCK_BYTES, "the control block fits its segment");

static inline ControlBlock *control_block_of(long long ring) { return (ControlBlock *)(ring + RING_SIZE); }
static inline Descriptor *descriptor_at(long long ring, long long index) { return &control_block_of(ring)->places[index].descriptor; }
static inline long long lines_of(long long ring) { return (long long)control_block_of(ring)->lines; }

static inline void record_outcome(long long address, long long number, long long outcome) {
    STORE(((VoteLine *)address)->unanimous, 4 * number + outcome);
}

/* What one rank's line says of the call on which this rank has cast that vote. */
static inline int read_vote(long long address, long long name, long long number, long long own) {
    VoteLine *line = (VoteLine *)address;
    long long before = LOAD(line->number), vote = LOAD(line->votes[number & 1]), after = LOAD(line->number);
    long long unanimous = LOAD(line->unanimous);
    if (LOAD(line->name) != name) return DECLINED;
    if (before < number) return UNDECIDED;
    if (after > number) return unanimous / 4 == number ? unanimous % 4 : DECLINED;
    return vote == AGAINST ? DECLINED : vote == UNREADABLE ? SPOILED : vote == own ? AGREED : MISMATCHED;
}

static inline void reach_stage(long long address, long long run, int stage, int error_flags, int descriptor) {
    VoteLine *line = (VoteLine *)address;
    STORE(line->error_flags[run & 1], error_flags), STORE(line->descriptor, descriptor);
    STORE(line->stage, run * STAGES + stage);
}

/* Its error flags, or a negative number if it has not come so far. A line serves another communicator only after its runs. */
static inline int error_flags_at(long long address, long long name, long long run, int stage) {
    VoteLine *line = (VoteLine *)address;
    int error_flags = LOAD(line->stage) < run * STAGES + stage ? -2 : LOAD(line->error_flags[run & 1]);
    return LOAD(line->name) == name ? error_flags : 0;
}

static inline int descriptor_on(long long address) { return LOAD(((VoteLine *)address)->descriptor); }
static inline int barriers_on(long long address) { return LOAD(((VoteLine *)address)->barriers); }
static inline int team_on(long long address) { return LOAD(((VoteLine *)address)->team); }

/* A program repeats its calls, and a cache line that is not written stays with its readers. */
static inline void publish(Descriptor *descriptor, const Descriptor *draft) {
    if (memcmp(descriptor, draft, offsetof(Descriptor, sides))) memcpy(descriptor, draft, offsetof(Descriptor, sides));
    for (int side = 0; side < 2; side++) {
        size_t size = offsetof(Export, edges) + draft->sides[side].count * sizeof(Edge);
        if (memcmp(&descriptor->sides[side], &draft->sides[side], size)) memcpy(&descriptor->sides[side], &draft->sides[side], size);
    }
}

/* The other end of a rank's edge: two ranks' edges to each other are paired in their order. NULL if there is none. */
static inline Edge *other_end(const Export *near, long long index, long long rank, Export *far) {
    long long earlier = 0;
    for (long long each = 0; each < index; each++) earlier += near->edges[each].peer == near->edges[index].peer;
    for (long long each = 0; each < far->count; each++)
        if (far->edges[each].peer == rank && !earlier--) return &far->edges[each];
    return NULL;
}
