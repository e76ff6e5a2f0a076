/* Whether the caller is around to make progress itself, as the progress thread sees it without the GIL. */
#include <linux/futex.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpumpi/_task.h"

typedef struct {
    volatile int inside; /* callers in the engine */
    volatile int busy;   /* something was outstanding when the last one left */
    volatile int wanted; /* for a chore, whoever is inside */
    volatile int stopping;
    int parked;
    volatile long long left_at; /* when one last left something outstanding */
} Presence;

/* Waking a parked thread is a system call, so it stays up, looking in now and then, while posts keep coming. */
enum { ABSENT_AFTER = 30000, LOOK_IN_EVERY = 150000, PARK_AFTER = 10000000 };

static inline void unpark(Presence *presence) {
    if (__atomic_exchange_n(&presence->parked, 0, __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &presence->parked, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static inline void note_departure(Presence *presence) {
    presence->left_at = nanoseconds();
    presence->busy = 1;
    unpark(presence);
}

/* Returns early if `unpark` is called, or if a caller has left work behind since `seen`. */
static inline void park(Presence *presence, long long seen, long long duration) {
    struct timespec limit = {duration / 1000000000, duration % 1000000000};
    __atomic_store_n(&presence->parked, 1, __ATOMIC_SEQ_CST);
    if (presence->left_at == seen && !presence->stopping && !presence->wanted)
        syscall(SYS_futex, &presence->parked, FUTEX_WAIT_PRIVATE, 1, &limit, NULL, 0);
    __atomic_store_n(&presence->parked, 0, __ATOMIC_SEQ_CST);
}

static inline void nap(long long duration) {
    struct timespec time = {0, duration};
    nanosleep(&time, NULL);
}

static inline int is_unattended(const Presence *presence, long long now) {
    return presence->busy && !presence->inside && now - presence->left_at >= ABSENT_AFTER;
}

/* Sleeps for `pause`, and then until work is left unattended, or for `longest` at most. */
static inline void await_absence(Presence *presence, long long pause, long long longest) {
    long long deadline = nanoseconds() + longest;
    if (pause > LOOK_IN_EVERY) park(presence, presence->left_at, pause);
    else nap(pause);
    for (long long now; !presence->stopping && (now = nanoseconds()) < deadline;) {
        long long left_at = presence->left_at;
        if (is_unattended(presence, now) || presence->wanted) return;
        if (now - left_at < PARK_AFTER) nap(LOOK_IN_EVERY);
        else park(presence, left_at, deadline - now);
    }
}

/* By default the kernel rounds a sleep up by 50 microseconds, which is several chunks. */
static inline void sharpen_timers(void) { prctl(PR_SET_TIMERSLACK, 2000); }
