/* The proxy carries links over MPI. To the kernel it looks like the peer: it empties the rings of this rank's sends, and
 * fills those of its receives. It runs on a thread of its own, and never takes the GIL.
 *
 * It sends a link's fragments in runs, of all lanes together. A run's manifest holds its headers, and its bytes too if they are
 * few, so that a short message costs one of MPI's. Otherwise each lane's bytes follow from slot to slot, wherever those lie. */
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpumpi/_base/task.h"
#include "gpumpi/_device/kernels/link.h"

enum { FINISH = 1, QUIT };
enum { PROXY_LANES = 4, LONGEST_RUN = 8 };
enum { RUNS = SLOTS / LONGEST_RUN }; /* of a link, under way at once */
enum { ENCLOSED_BYTES = 16 << 10 };
enum { TESTED_AT_ONCE = 64 };
/* In nanoseconds. A replayed graph does not tell the host that it runs, so the proxy only ever naps. */
enum { SPIN_FOR = 2000000, YIELD_AFTER = 20000, LONGEST_NAP = 4000000 };

typedef struct {
    int fragments, encloses;
    Header headers[LONGEST_RUN][PROXY_LANES];
    char bytes[ENCLOSED_BYTES];
} Manifest;

typedef struct {
    unsigned pending;              /* a bit for each request */
    i64 requests[PROXY_LANES + 1]; /* the manifest's comes last */
    Manifest manifest;
} CarriedRun;

typedef struct CarriedLink {
    struct CarriedLink *next;
    LinkEnd end;
    int tag, is_on_device, awaits_manifest;
    u64 begun, finished;       /* runs */
    u64 posted, acknowledged; /* their fragments */
    CarriedRun runs[RUNS];
} CarriedLink;

typedef struct {
    i64 isend, issend, irecv, test_some, cancel; /* MPI's, whose handles travel as calls.h says */
    i64 flush_writes;                            /* CUDA's, if any slots lie on the device */
    i64 comm, byte, status;
    int handle_size, wakes;
    int napping, stopping;
    CarriedLink *first;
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

/* Its manifests get that tag, and its other messages the next. Returns 0 if memory ran out. */
static inline int add_link(Carrier *carrier, const LinkEnd *end, int tag, int is_on_device) {
    CarriedLink *link = (CarriedLink *)calloc(1, sizeof *link);
    if (!link) return 0;
    link->next = carrier->first, link->end = *end, link->tag = tag, link->is_on_device = is_on_device;
    __atomic_store_n(&carrier->first, link, __ATOMIC_RELEASE);
    return 1;
}

#define EACH_LANE(lane, link) for (int lane = 0; lane < 1 << (link)->end.lane_bits; lane++)

static inline u64 *ack_of(const CarriedLink *link, int lane) { return (u64 *)(link->end.acks + lane * ACK_PITCH); }

static inline void wake_stream(const Carrier *carrier) {
    if (carrier->wakes) __atomic_store_n(&((QueueStatus *)carrier->status)->wake, 1, __ATOMIC_RELEASE);
}

/* After any other abort it goes on, since the peers may still wait for what is in the rings. */
static inline int is_sound(const Carrier *carrier) { return ((QueueStatus *)carrier->status)->abort != PROXY_FAILED; }

static inline int succeeds(const Carrier *carrier, int code) {
    if (code) ((QueueStatus *)carrier->status)->abort = PROXY_FAILED, abort_queue(carrier->status, PROXY_FAILED);
    return !code;
}

static inline void post(const Carrier *carrier, CarriedLink *link, i64 call, int index, i64 address, int bytes) {
    CarriedRun *run = &link->runs[link->begun % RUNS];
    int tag = link->tag + (index < PROXY_LANES);
    run->requests[index] = 0;
    if (is_sound(carrier) && succeeds(carrier, ((PostCall)call)(address, bytes, carrier->byte, link->end.peer, tag, carrier->comm, run->requests + index)))
        run->pending |= 1 << index;
}

/* Returns the manifest's length. */
static inline int copy_enclosed(const CarriedLink *link, Manifest *manifest) {
    char *next = manifest->bytes;
    for (int i = 0; i < manifest->fragments * manifest->encloses; i++) EACH_LANE(lane, link) {
        char *slot = (char *)slot_at(&link->end, lane, link->posted + i);
        int length = length_in(manifest->headers[i][lane].label);
        memcpy(link->end.sends ? next : slot, link->end.sends ? slot : next, length);
        next += length;
    }
    return next - (char *)manifest;
}

/* At either end, once the manifest is known. */
static inline void begin_run(const Carrier *carrier, CarriedLink *link, const Manifest *manifest) {
    EACH_LANE(lane, link) {
        i64 start = slot_at(&link->end, lane, link->posted), end = start;
        for (int i = 0, length; i < manifest->fragments && !manifest->encloses; i++)
            if ((length = length_in(manifest->headers[i][lane].label))) end = slot_at(&link->end, lane, link->posted + i) + length;
        if (end > start) post(carrier, link, link->end.sends ? carrier->isend : carrier->irecv, lane, start, end - start);
    }
    link->begun++, link->posted += manifest->fragments;
}

/* Returns the fragment's bytes in all lanes, or a negative number until every lane has published it. */
static inline int read_headers(const CarriedLink *link, u64 fragment, Header *headers) {
    int bytes = 0;
    EACH_LANE(lane, link) {
        u64 *words = (u64 *)header_at(&link->end, lane, fragment);
        headers[lane] = (Header){__atomic_load_n(words, __ATOMIC_ACQUIRE), __atomic_load_n(words + 1, __ATOMIC_ACQUIRE)};
        if (!is_of_lap(headers[lane].size, fragment) || !is_of_lap(headers[lane].label, fragment)) return -1;
        bytes += length_in(headers[lane].label);
    }
    return bytes;
}

/* A run is all that a manifest can enclose, or else full slots that follow each other, and one more. */
static inline int send_run(const Carrier *carrier, CarriedLink *link) {
    if (link->begun == link->finished + RUNS) return 0;
    Manifest *manifest = &link->runs[link->begun % RUNS].manifest;
    int count = 0, total = 0, are_full = 1;
    for (int bytes; count < LONGEST_RUN && (bytes = read_headers(link, link->posted + count, manifest->headers[count])) >= 0;) {
        if (!are_full && (link->is_on_device || total + bytes > ENCLOSED_BYTES)) break;
        total += bytes, are_full &= length_in(manifest->headers[count++][0].label) == link->end.slot_size;
        if (!((link->posted + count) % SLOTS)) break;
    }
    if (!count) return 0;
    manifest->fragments = count, manifest->encloses = !link->is_on_device && total <= ENCLOSED_BYTES;
    /* Now and then it is synchronous, so that a rank which runs ahead fills its own ring, and not the peer's queue of
     * unexpected messages. */
    post(carrier, link, (link->begun + 1) % RUNS ? carrier->isend : carrier->issend, PROXY_LANES, (i64)manifest, copy_enclosed(link, manifest));
    begin_run(carrier, link, manifest);
    return 1;
}

static inline int receive_run(const Carrier *carrier, CarriedLink *link) {
    CarriedRun *run = &link->runs[link->begun % RUNS];
    if (!link->awaits_manifest || run->pending) return 0;
    EACH_LANE(lane, link) if (link->posted + run->manifest.fragments > __atomic_load_n(ack_of(link, lane), __ATOMIC_ACQUIRE) + SLOTS) return 0;
    link->awaits_manifest = 0;
    copy_enclosed(link, &run->manifest);
    begin_run(carrier, link, &run->manifest);
    return 1;
}

/* The kernel learns that the oldest run has left, or has come. */
static inline int finish_run(const Carrier *carrier, CarriedLink *link) {
    enum { CURRENT_CONTEXT = 0, TO_OWNER = 100 }; /* of CUDA */
    const CarriedRun *run = &link->runs[link->finished % RUNS];
    if (link->finished == link->begun || run->pending || !is_sound(carrier)) return 0;
    /* Before Hopper, a running kernel might see the header sooner than what the network card has written. */
    if (link->is_on_device && !link->end.sends && !succeeds(carrier, ((int (*)(int, int))carrier->flush_writes)(CURRENT_CONTEXT, TO_OWNER))) return 0;
    u64 labels = 0;
    for (int i = 0; i < run->manifest.fragments; i++, link->acknowledged++) EACH_LANE(lane, link) {
        u64 *words = (u64 *)header_at(&link->end, lane, link->acknowledged);
        Header header = run->manifest.headers[i][lane];
        labels |= header.label;
        if (link->end.sends) __atomic_store_n(ack_of(link, lane), link->acknowledged + 1, __ATOMIC_RELEASE);
        else __atomic_store_n(words, header.size, __ATOMIC_RELEASE), __atomic_store_n(words + 1, header.label, __ATOMIC_RELEASE);
    }
    link->finished++;
    if (!link->end.sends || labels & FILLS_RING) wake_stream(carrier);
    return 1;
}

/* Every call makes the library go through all of its own progress, so they are few. Returns whether any was pending. */
static inline int test_requests(const Carrier *carrier, CarriedLink *link) {
    int any = 0;
    while (link && is_sound(carrier)) {
        CarriedRun *runs[TESTED_AT_ONCE];
        Envelope statuses[TESTED_AT_ONCE];
        i64 handles[TESTED_AT_ONCE];
        int indices[TESTED_AT_ONCE], bits[TESTED_AT_ONCE], count = 0, done = 0;
        for (; link && count + RUNS * (PROXY_LANES + 1) <= TESTED_AT_ONCE; link = link->next)
            for (u64 number = link->finished; number < link->begun + link->awaits_manifest; number++)
                for (unsigned left = link->runs[number % RUNS].pending; left; left &= left - 1, count++) {
                    runs[count] = &link->runs[number % RUNS], bits[count] = __builtin_ctz(left);
                    memcpy((char *)handles + count * carrier->handle_size, runs[count]->requests + bits[count], carrier->handle_size);
                }
        any |= count;
        if (count && succeeds(carrier, ((TestCall)carrier->test_some)(count, handles, &done, indices, statuses)))
            for (int i = 0; i < done; i++) runs[indices[i]]->pending &= ~(1u << bits[indices[i]]);
    }
    return any && is_sound(carrier);
}

static inline int carry_round(const Carrier *carrier) {
    CarriedLink *first = __atomic_load_n(&carrier->first, __ATOMIC_ACQUIRE);
    int moved = 0;
    for (CarriedLink *link = first; link && is_sound(carrier); link = link->next) {
        if (link->end.sends) while (send_run(carrier, link)) moved = 1;
        else if (!link->awaits_manifest && link->begun < link->finished + RUNS) {
            post(carrier, link, carrier->irecv, PROXY_LANES, (i64)&link->runs[link->begun % RUNS].manifest, sizeof(Manifest));
            link->awaits_manifest = 1;
        }
    }
    test_requests(carrier, first);
    for (CarriedLink *link = first; link && is_sound(carrier); link = link->next) {
        moved |= receive_run(carrier, link);
        while (finish_run(carrier, link)) moved = 1;
    }
    return moved;
}

static inline int is_finishing(const Carrier *carrier) {
    return __atomic_load_n(&carrier->stopping, __ATOMIC_SEQ_CST) == FINISH && is_sound(carrier);
}

/* No request may outlive its ring. Meanwhile the peers discard what is still sent to them. */
static inline void finish_requests(const Carrier *carrier) {
    for (CarriedLink *link = carrier->first; link; link = link->next)
        for (CarriedRun *run = link->runs; run < link->runs + RUNS && !link->end.sends; run++)
            for (unsigned left = run->pending; left && is_finishing(carrier); left &= left - 1)
                succeeds(carrier, ((int (*)(i64 *))carrier->cancel)(run->requests + __builtin_ctz(left)));
    while (is_finishing(carrier) && test_requests(carrier, carrier->first)) sched_yield();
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
    /* A manifest that the library may still be writing has to stay. */
    for (CarriedLink *link; is_finishing(carrier) && (link = carrier->first); free(link)) carrier->first = link->next;
}
