from gpumpi._device.c_pieces cimport Piece, Pieces, i64

cdef extern from "gpumpi/_device/driver.h" nogil:
    enum: MEMORY_HOST, MEMORY_DEVICE, NOT_READY
    ctypedef struct Pointer:
        i64 memory_type, managed, ordinal, identity, base, size, context
    void bind(int index, i64 address)
    int describe_pointer(i64 address, Pointer *pointer)
    int record_event(i64 context, i64 event, i64 stream)
    int query_event(i64 context, i64 event)
    int query_stream(i64 context, i64 stream)
    int launch_graph(i64 context, i64 graph, i64 stream)
    int relax()
    int restore(int mode, int code)
    int invoke(i64 context, i64 function, i64 first, i64 second, i64 third, i64 fourth)
    int open_handle(i64 context, i64 address, const char *handle)
    bint is_capturing(i64 context, i64 stream)
    int adopt_thread(i64 context)
    const char *error_name(int code)
    int write_flag(i64 context, i64 stream, i64 flag)
    int fill_flag(i64 context, i64 stream, i64 flag)
    unsigned read_flag(i64 flag)
    void clear_flag(i64 flag)
    int copy_flat(i64 context, i64 to, i64 source, i64 length, i64 stream)
    int copy_pieces(i64 context, const Pieces *pieces, i64 stream, i64 two_rows_below)
    i64 pitched_rows(const Piece *piece)
    int copy_pitched(i64 context, const Piece *piece, i64 stream)

cdef extern from "gpumpi/_device/launch.h" nogil:
    enum: LARGEST_ARGUMENT
    i64 table_bytes(const Pieces *pieces)
    i64 rows_per_launch(const Pieces *pieces, i64 table)
    int launch_pieces(i64 context, i64 few, i64 many, const Pieces *pieces, i64 table, i64 flag, int counter, i64 stream)
    int record_pieces(i64 context, i64 graph, i64 node, i64 many, const Pieces *pieces, i64 flag, int counter)
    int record_kernel(i64 context, i64 graph, i64 node, i64 kernel, unsigned blocks, unsigned threads, const char *argument)
    int launch_kernel(i64 context, i64 kernel, unsigned blocks, unsigned threads, const char *argument, i64 stream)
