/* The CUDA driver's per-message calls, without cuda.h. Each returns a CUresult. */
#ifndef GPUMPI_DRIVER_H
#define GPUMPI_DRIVER_H

#include "pieces.h"

typedef struct { /* CUDA_MEMCPY2D */
    struct {
        i64 x, y, memory_type, host, device, array, pitch;
    } from, to;
    i64 width, height;
} PitchedCopy;

typedef struct { /* CUmemcpyAttributes */
    int source_order, hints[4], flags;
} CopyAttributes;

typedef struct { /* CUDA_KERNEL_NODE_PARAMS */
    i64 kernel;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
    i64 unused[2];
} KernelCall;

typedef struct {
    i64 memory_type, managed, ordinal, identity, base, size, context;
} Pointer;

typedef struct { /* CUipcMemHandle */
    char bytes[64];
} IpcHandle;

/* Filled by gpu.py, in this order. */
static struct {
    int (*pointer_attributes)(unsigned count, const int *which, void **values, i64 address);
    int (*get_context)(i64 *context);
    int (*push_context)(i64 context);
    int (*pop_context)(i64 *context);
    int (*record_event)(i64 event, i64 stream);
    int (*query_event)(i64 event);
    int (*query_stream)(i64 stream);
    int (*write_value)(i64 stream, i64 address, unsigned value, unsigned flags);
    int (*copy)(i64 to, i64 from, i64 length, i64 stream);
    int (*copy_pitched)(const PitchedCopy *copy, i64 stream);
    int (*launch)(i64 kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                  i64 stream, void **arguments, void **extra);
    int (*launch_graph)(i64 graph, i64 stream);
    int (*change_graph)(i64 graph, i64 node, const KernelCall *call);
    int (*set_words)(i64 address, unsigned value, i64 count, i64 stream);
    int (*is_capturing)(i64 stream, int *status);
    int (*exchange_capture_mode)(int *mode);
    int (*open_handle)(i64 *address, IpcHandle handle, unsigned flags);
    int (*set_context)(i64 context);
    int (*error_name)(int code, const char **name);
    int (*copy_batch)(i64 *to, i64 *from, i64 *lengths, i64 count, CopyAttributes *, i64 *first, i64, i64 stream);
} cuda;

enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, MEMORY_UNIFIED = 4, NOT_READY = 600, CAPTURE_IMPLICIT = 906 };

static inline void bind(int index, i64 address) { ((i64 *)&cuda)[index] = address; }

static inline int describe_pointer(i64 address, Pointer *pointer) {
    static const int which[] = {2, 8, 9, 7, 11, 12, 1}; /* CUpointer_attribute, as in Pointer */
    void *values[] = {&pointer->memory_type, &pointer->managed, &pointer->ordinal,
                      &pointer->identity,    &pointer->base,    &pointer->size,    &pointer->context};
    memset(pointer, 0, sizeof *pointer);
    return cuda.pointer_attributes ? cuda.pointer_attributes(7, which, values, address) : 0;
}

/* The calling thread may have another context, or none, and must get it back. */
#define IN_CONTEXT(context, call)                              \
    i64 current = 0;                                           \
    cuda.get_context(&current);                                \
    if (current == (context)) return (call);                   \
    int code = cuda.push_context(context);                     \
    if (!code) code = (call), cuda.pop_context(&current);      \
    return code

static inline int record_event(i64 context, i64 event, i64 stream) { IN_CONTEXT(context, cuda.record_event(event, stream)); }

/* In the default mode a query, a wait or an allocation spoils any graph that the program is capturing. */
static inline int relax(void) {
    int mode = 2; /* CU_STREAM_CAPTURE_MODE_RELAXED */
    return !cuda.exchange_capture_mode || cuda.exchange_capture_mode(&mode) ? -1 : mode;
}

static inline int restore(int mode, int code) {
    if (mode >= 0) cuda.exchange_capture_mode(&mode);
    return code;
}

#define BESIDE_CAPTURES(context, call) \
    int mode;                          \
    IN_CONTEXT(context, (mode = relax(), restore(mode, call)))

static inline int query_event(i64 context, i64 event) { BESIDE_CAPTURES(context, cuda.query_event(event)); }
static inline int query_stream(i64 context, i64 stream) { BESIDE_CAPTURES(context, cuda.query_stream(stream)); }

/* Any function of up to five integers or pointers, each of which travels in a register. The fifth is 0. */
static inline int invoke(i64 context, i64 function, i64 first, i64 second, i64 third, i64 fourth) {
    BESIDE_CAPTURES(context, ((int (*)(i64, i64, i64, i64, i64))function)(first, second, third, fourth, 0));
}

static inline int open_handle(i64 context, i64 address, const char *handle) {
    enum { LAZY_ENABLE_PEER_ACCESS = 1 };
    BESIDE_CAPTURES(context, cuda.open_handle((i64 *)address, *(const IpcHandle *)handle, LAZY_ENABLE_PEER_ACCESS));
}

static inline int capture_status(i64 context, i64 stream, int *status) { IN_CONTEXT(context, cuda.is_capturing(stream, status)); }

/* Also for the legacy stream, while a stream that it waits for is capturing. */
static inline int is_capturing(i64 context, i64 stream) {
    int status = 0, code = capture_status(context, stream, &status);
    return code ? code == CAPTURE_IMPLICIT : status;
}

static inline int adopt_thread(i64 context) {
    i64 current = 0;
    cuda.get_context(&current);
    return current ? 0 : cuda.set_context(context);
}

static inline const char *error_name(int code) {
    const char *name = NULL;
    return cuda.error_name(code, &name) ? "an error that the driver cannot name" : name;
}

static inline int launch_graph(i64 context, i64 graph, i64 stream) { IN_CONTEXT(context, cuda.launch_graph(graph, stream)); }

static inline int write_flag(i64 context, i64 stream, i64 flag) { IN_CONTEXT(context, cuda.write_value(stream, flag, 1, 0)); }
static inline int fill_flag(i64 context, i64 stream, i64 flag) { IN_CONTEXT(context, cuda.set_words(flag, 1, 1, stream)); }

static inline unsigned read_flag(i64 flag) { return __atomic_load_n((unsigned *)flag, __ATOMIC_ACQUIRE); }

static inline void clear_flag(i64 flag) { __atomic_store_n((unsigned *)flag, 0, __ATOMIC_SEQ_CST); }

static inline int copy_flat(i64 context, i64 to, i64 from, i64 length, i64 stream) {
    BESIDE_CAPTURES(context, cuda.copy(to, from, length, stream));
}

static inline Span span_of(const Piece *piece) {
    i64 array = piece->base + piece->start;
    Span span = {piece->gather ? piece->flat : array, piece->gather ? array : piece->flat, piece->length};
    return span;
}

static inline int copy_rows(i64 to, i64 to_pitch, i64 from, i64 from_pitch, i64 width, i64 height, i64 stream) {
    PitchedCopy copy = {{0, 0, MEMORY_UNIFIED, 0, from, 0, from_pitch}, {0, 0, MEMORY_UNIFIED, 0, to, 0, to_pitch}, width, height};
    return cuda.copy_pitched(&copy, stream);
}

/* The driver gives a small copy to the device to the GPU's cores, which costs a context switch if
 * another process had them last. A copy of two rows always goes to a copy engine. */
static inline int copy_as_two_rows(Span span, i64 stream) {
    i64 half = span.length / 2, last = span.length - 2;
    int code = copy_rows(span.to, half, span.from, half, half, 2, stream);
    return code || span.length % 2 == 0 ? code : copy_rows(span.to + last, 1, span.from + last, 1, 1, 2, stream);
}

static inline int copy_each(const Pieces *list, i64 stream, i64 two_rows_below) {
    int code = 0;
    for (i64 i = 0; i < list->count && !code; i++) {
        Span span = span_of(&list->items[i]);
        if (span.length > 1 && span.length < two_rows_below) code = copy_as_two_rows(span, stream);
        else code = cuda.copy(span.to, span.from, span.length, stream);
    }
    return code;
}

static inline int copy_together(const Pieces *list, i64 stream) {
    enum { AT_ONCE = 128, IN_STREAM_ORDER = 1 };
    CopyAttributes attributes = {IN_STREAM_ORDER, {0}, 0};
    i64 to[AT_ONCE], from[AT_ONCE], lengths[AT_ONCE], first = 0;
    int code = 0;
    for (i64 done = 0; done < list->count && !code; done += AT_ONCE) {
        i64 count = smaller(list->count - done, AT_ONCE);
        for (i64 i = 0; i < count; i++) {
            Span span = span_of(&list->items[done + i]);
            to[i] = span.to, from[i] = span.from, lengths[i] = span.length;
        }
        code = cuda.copy_batch(to, from, lengths, count, &attributes, &first, 1, stream);
    }
    return code;
}

/* Contiguous pieces, by the copy engines. A batched call refuses the legacy stream (0 or 1). */
static inline int copy_pieces(i64 context, const Pieces *list, i64 stream, i64 two_rows_below) {
    int together = cuda.copy_batch && list->count > 3 && !two_rows_below && stream > 2;
    IN_CONTEXT(context, together ? copy_together(list, stream) : copy_each(list, stream, two_rows_below));
}

/* The number of rows, if one 2-D copy can move the piece, or else 0. */
static inline i64 pitched_rows(const Piece *piece) {
    int regular = piece->axes == 1 && !piece->runs && piece->strides[0] >= piece->block && piece->strides[0] < 1LL << 31;
    return regular && piece->start % piece->block == 0 && piece->length % piece->block == 0 ? piece->length / piece->block : 0;
}

static inline int copy_pitched(i64 context, const Piece *piece, i64 stream) {
    i64 width = piece->block, pitch = piece->strides[0], rows = piece->length / width;
    i64 array = piece->base + piece->start / width * pitch;
    IN_CONTEXT(context, piece->gather ? copy_rows(piece->flat, width, array, pitch, width, rows, stream)
                                      : copy_rows(array, pitch, piece->flat, width, width, rows, stream));
}

#endif
