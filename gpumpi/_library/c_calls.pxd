ctypedef long long i64

cdef extern from "gpumpi/_library/calls.h":
    enum: PENDING
    void bind(int index, i64 value)
    int isend(int mode, i64 address, int count, i64 datatype, int peer, int tag, i64 comm, i64 *request, i64 status)
    int irecv(i64 address, int count, i64 datatype, int peer, int tag, i64 comm, i64 *request)
    int imrecv(i64 address, int count, i64 datatype, i64 message, i64 *request)
    int test(i64 *request, i64 status)
    int cancel(i64 request)
    int request_free(i64 request)
    i64 get_count(i64 status, i64 byte)
    void set_count(i64 status, i64 byte, i64 count)
    bint is_cancelled(i64 status)
    int status_field(i64 status, i64 index)
    void set_status_field(i64 status, i64 index, int value)
    void copy_status(i64 to, i64 source)
    i64 grequest_start(i64 *request)
    void grequest_complete(i64 request, i64 outcome, i64 status, int code)
    i64 handle_address(object)
    i64 get_handle(object)
    void set_handle(object, i64 handle)
    object get_payload(object)
    void set_payload(object, object)
