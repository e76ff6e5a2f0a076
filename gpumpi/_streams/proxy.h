/* The proxy carries links over MPI. To the kernel it looks like the peer: it empties the rings of this rank's sends, and
 * fills those of its receives. It runs on a thread of its own, and never takes the GIL. */
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpumpi/_base/task.h"
#include "gpumpi/_device/kernels/link.h"

enum { FINISH = 1, QUIT };
enum { LONGEST_RUN = 8 }; /* of slots, in one MPI message */
enum { TESTED_AT_ONCE = 64 };
/* In nanoseconds. A replayed graph does not tell the host that it runs, so the proxy only ever naps. */
enum { SPIN_FOR = 2000000, YIELD_AFTER = 20000, LONGEST_NAP = 4000000 };

/* In front of a slot's bytes, while they travel. */
typedef struct {
    Header header;
    i64 run; /* in the first slot of a message: how many it holds */
} Prefix;

typedef struct CarriedLane {
    struct CarriedLane *next;
    LinkEnd end;
    int lane, tag;
    int completed;        /* its oldest request has, and that is yet to be dealt with */
    u64 posted, finished; /* fragments. A receiving lane has one request at most. */
    i64 requests[SLOTS];
} CarriedLane;

typedef struct {
    i64 isend, irecv, test_some, cancel; /* MPI's, whose handles travel as calls.h says */
    i64 comm, byte, status;
    int handle_size, lanes, slot_size, wakes;
    int napping, stopping;
    CarriedLane *first;
} Carrier;

typedef int (*PostCall)(i64 address, int count, i64 datatype, int peer, int tag, i64 comm, i64 *request);
typedef int (*TestCall)(int count, i64 *requests, int *done, int *indices, Envelope *statuses);

static inline void acquire(void) { __atomic_thread_fence(__ATOMIC_ACQUIRE); }
static inline void release(void) { __atomic_thread_fence(__ATOMIC_RELEASE); }

static inline void abort_queue(i64 address, int reason) {
    QueueStatus *status = (QueueStatus *)address;
    if (!status->abort) status->abort = reason;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    status->wake = 1;
}

static inline void rouse(Carrier *carrier) {
    if (__atomic_load_n(&carrier->napping, __ATOMIC_RELAXED) && __atomic_exchange_n(&carrier->napping, 0, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &carrier->napping, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static inline void stop_carrying(Carrier *carrier, int finishes) {
    __atomic_store_n(&carrier->stopping, finishes ? FINISH : QUIT, __ATOMIC_SEQ_CST);
    rouse(carrier);
}

/* Its lanes get the tags from `tag` on. Returns 0 if memory ran out. */
static inline int add_link(Carrier *carrier, const LinkEnd *end, int tag) {
    CarriedLane *lanes = (CarriedLane *)calloc(carrier->lanes, sizeof *lanes);
    if (!lanes) return 0;
    for (int i = 0; i < carrier->lanes; i++)
        lanes[i] = (CarriedLane){i + 1 < carrier->lanes ? lanes + i + 1 : carrier->first, *end, i, tag + i};
    __atomic_store_n(&carrier->first, lanes, __ATOMIC_RELEASE);
    return 1;
}

static inline Prefix *prefix_of(const CarriedLane *lane, u64 fragment) {
    return (Prefix *)(slot_at(&lane->end, lane->lane, fragment) - SLOT_PREFIX);
}

static inline u64 *ack_of(const CarriedLane *lane) { return (u64 *)(lane->end.acks + lane->lane * ACK_PITCH); }
static inline int room_to_wrap(u64 fragment) { return SLOTS - fragment % SLOTS < LONGEST_RUN ? SLOTS - fragment % SLOTS : LONGEST_RUN; }

static inline void wake_stream(const Carrier *carrier) {
    if (carrier->wakes) __atomic_store_n(&((QueueStatus *)carrier->status)->wake, 1, __ATOMIC_RELEASE);
}

/* After any other abort it goes on, since the peers may still wait for what is in the rings. */
static inline int is_sound(const Carrier *carrier) { return ((QueueStatus *)carrier->status)->abort != PROXY_FAILED; }

static inline int succeeds(const Carrier *carrier, int code) {
    if (code) ((QueueStatus *)carrier->status)->abort = PROXY_FAILED, abort_queue(carrier->status, PROXY_FAILED);
    return !code;
}

static inline int post(const Carrier *carrier, CarriedLane *lane, i64 call, int bytes) {
    i64 *request = &lane->requests[lane->posted % SLOTS], address = (i64)prefix_of(lane, lane->posted);
    *request = 0;
    return succeeds(carrier, ((PostCall)call)(address, bytes, carrier->byte, lane->end.peer, lane->tag, carrier->comm, request));
}

/* The oldest request of each lane. Every call makes the library go through all of its own progress, so they are few. */
static inline void test_requests(const Carrier *carrier, CarriedLane *next) {
    while (next && is_sound(carrier)) {
        CarriedLane *lanes[TESTED_AT_ONCE];
        Envelope statuses[TESTED_AT_ONCE];
        i64 handles[TESTED_AT_ONCE];
        int indices[TESTED_AT_ONCE], count = 0, done = 0;
        for (; next && count < TESTED_AT_ONCE; next = next->next) {
            if (next->finished == next->posted || next->completed) continue;
            memcpy((char *)handles + count * carrier->handle_size, &next->requests[next->finished % SLOTS], carrier->handle_size);
            lanes[count++] = next;
        }
        if (count && succeeds(carrier, ((TestCall)carrier->test_some)(count, handles, &done, indices, statuses)))
            for (int i = 0; i < done; i++) lanes[indices[i]]->completed = 1;
    }
}

/* Full slots that follow each other leave as one message. Its send is synchronous, so that a rank which runs ahead
 * fills its own ring, and not the peer's queue of unexpected messages. */
static inline int send_run(const Carrier *carrier, CarriedLane *lane) {
    int run = 0, length = carrier->slot_size;
    for (; run < room_to_wrap(lane->posted) && length == carrier->slot_size; run++) {
        u64 fragment = lane->posted + run, *words = (u64 *)header_at(&lane->end, lane->lane, fragment);
        Header header = {__atomic_load_n(words, __ATOMIC_ACQUIRE), __atomic_load_n(words + 1, __ATOMIC_ACQUIRE)};
        if (!is_of_lap(header.size, fragment) || !is_of_lap(header.label, fragment)) break;
        prefix_of(lane, fragment)->header = header, length = length_in(header.label);
    }
    if (!run) return 0;
    prefix_of(lane, lane->posted)->run = run;
    int bytes = (run - 1) * (carrier->slot_size + SLOT_PREFIX) + SLOT_PREFIX + length;
    if (post(carrier, lane, carrier->isend, bytes)) lane->posted += run;
    return 1;
}

static inline void acknowledge_run(const Carrier *carrier, CarriedLane *lane) {
    u64 labels = 0;
    for (i64 run = prefix_of(lane, lane->finished)->run; run; run--) labels |= prefix_of(lane, lane->finished++)->header.label;
    __atomic_store_n(ack_of(lane), lane->finished, __ATOMIC_RELEASE);
    if (labels & FILLS_RING) wake_stream(carrier);
}

static inline void post_receive(const Carrier *carrier, CarriedLane *lane) {
    int run = room_to_wrap(lane->posted);
    if (lane->posted > lane->finished || lane->posted + run > __atomic_load_n(ack_of(lane), __ATOMIC_ACQUIRE) + SLOTS) return;
    lane->posted += post(carrier, lane, carrier->irecv, run * (carrier->slot_size + SLOT_PREFIX));
}

static inline void deliver_run(const Carrier *carrier, CarriedLane *lane) {
    for (i64 run = prefix_of(lane, lane->finished)->run; run; run--, lane->finished++) {
        u64 *words = (u64 *)header_at(&lane->end, lane->lane, lane->finished);
        Header header = prefix_of(lane, lane->finished)->header;
        __atomic_store_n(words, header.size, __ATOMIC_RELEASE);
        __atomic_store_n(words + 1, header.label, __ATOMIC_RELEASE);
    }
    lane->posted = lane->finished;
    wake_stream(carrier);
}

static inline int carry_round(const Carrier *carrier) {
    CarriedLane *first = __atomic_load_n(&carrier->first, __ATOMIC_ACQUIRE);
    int moved = 0;
    for (CarriedLane *lane = first; lane && is_sound(carrier); lane = lane->next) {
        if (!lane->end.sends) post_receive(carrier, lane);
        else while (is_sound(carrier) && send_run(carrier, lane)) moved = 1;
    }
    test_requests(carrier, first);
    for (CarriedLane *lane = first; lane; lane = lane->next) {
        if (!lane->completed) continue;
        lane->completed = 0, moved = 1;
        (lane->end.sends ? acknowledge_run : deliver_run)(carrier, lane);
    }
    return moved;
}

static inline int is_finishing(const Carrier *carrier) {
    return __atomic_load_n(&carrier->stopping, __ATOMIC_SEQ_CST) == FINISH && is_sound(carrier);
}

/* No request may outlive its ring. Meanwhile the peers discard what is still sent to them. */
static inline void finish_requests(const Carrier *carrier) {
    for (CarriedLane *lane = carrier->first; lane && is_finishing(carrier); lane = lane->next)
        if (!lane->end.sends && lane->posted > lane->finished) succeeds(carrier, ((int (*)(i64 *))carrier->cancel)(&lane->requests[lane->finished % SLOTS]));
    for (CarriedLane *lane = carrier->first; lane; lane = lane->next)
        while (lane->finished < lane->posted && is_finishing(carrier)) {
            test_requests(carrier, lane);
            if (!lane->completed) sched_yield();
            else if (lane->end.sends) lane->completed = 0, acknowledge_run(carrier, lane);
            else lane->finished = lane->posted;
        }
}

/* The naps grow with the time since anything moved, until the rounds take a negligible share of a core. */
static inline void carry(Carrier *carrier) {
    for (i64 moved_at = nanoseconds(); !__atomic_load_n(&carrier->stopping, __ATOMIC_SEQ_CST);) {
        i64 start = nanoseconds();
        if (carry_round(carrier)) moved_at = start;
        else if (start - moved_at > SPIN_FOR) {
            i64 nap = (start - moved_at) / 16, longest = 200 * (nanoseconds() - start);
            if (longest < LONGEST_NAP) longest = LONGEST_NAP;
            if (nap > longest) nap = longest;
            struct timespec limit = {nap / 1000000000, nap % 1000000000};
            __atomic_store_n(&carrier->napping, 1, __ATOMIC_SEQ_CST);
            if (!__atomic_load_n(&carrier->stopping, __ATOMIC_SEQ_CST)) syscall(SYS_futex, &carrier->napping, FUTEX_WAIT_PRIVATE, 1, &limit, NULL, 0);
            if (!__atomic_exchange_n(&carrier->napping, 0, __ATOMIC_SEQ_CST)) moved_at = nanoseconds();
        } else if (start - moved_at > YIELD_AFTER) sched_yield();
    }
    finish_requests(carrier);
    for (CarriedLane *lanes; (lanes = carrier->first); free(lanes)) carrier->first = lanes[carrier->lanes - 1].next;
}
