cdef extern from "gpumpi/_device/mailbox.h" nogil:
    enum: WAITING, COPIED, GONE
    void clear "clear_mailbox"(long long mailbox)
    void order "post_order"(long long mailbox, long long to, long long source, long long length)
    void describe "post_layout"(long long mailbox, long long piece)
    void dismiss "post_dismissal"(long long mailbox)
    long long state "standby_state"(long long mailbox)
