/* The host's side of the standby kernel's mailbox. */
#include "kernels/piece.h"

static inline void post_order(i64 address, i64 to, i64 from, i64 length) {
    Mailbox *mailbox = (Mailbox *)address;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    mailbox->span[0] = to, mailbox->span[1] = from, mailbox->span[2] = length;
}

static inline void post_dismissal(i64 mailbox) { post_order(mailbox, -1, -1, -1); }

/* Only while no kernel is running. */
static inline void clear_mailbox(i64 mailbox) {
    post_order(mailbox, 0, 0, 0);
    ((Mailbox *)mailbox)->state = 0;
}

static inline void post_layout(i64 mailbox, i64 piece) { ((Mailbox *)mailbox)->layout = *(const Piece *)piece; }

static inline i64 standby_state(i64 mailbox) { return __atomic_load_n(&((Mailbox *)mailbox)->state, __ATOMIC_ACQUIRE); }
