/* The copy kernel gathers and scatters a table of pieces; its standby form waits for one span.
 * Both are right for any grid width and block size. */
#include "moving.h"

template <typename Word> GPUMPI_INLINE void move_scattered(const Piece *piece, i64 thread, i64 threads) {
    for (i64 at = thread * sizeof(Word); at < piece->length; at += threads * sizeof(Word)) {
        i64 stretch;
        Word *scattered = (Word *)locate(piece, piece->start + at, &stretch);
        Word *flat = (Word *)(piece->flat + at);
        /* As streaming accesses, which leave the cache first. The packed bytes stay, for whoever takes them next. */
        if (piece->gather) *flat = __ldcs(scattered);
        else __stcs(scattered, __ldcs(flat));
    }
}

GPUMPI_INLINE void move_piece(const Piece *piece, i64 thread, i64 threads) {
    if (!piece->axes && !piece->runs) {
        char *array = (char *)(piece->base + piece->start), *flat = (char *)piece->flat;
        move_contiguous(piece->gather ? flat : array, piece->gather ? array : flat, piece->length, thread, threads);
    } else if (piece->word == 16) move_scattered<ulonglong2>(piece, thread, threads);
    else if (piece->word == 8) move_scattered<u64>(piece, thread, threads);
    else if (piece->word == 4) move_scattered<unsigned>(piece, thread, threads);
    else if (piece->word == 2) move_scattered<unsigned short>(piece, thread, threads);
    else move_scattered<char>(piece, thread, threads);
}

__device__ unsigned finished_blocks[COUNTERS];

/* The last block to finish tells the host, sooner than a write queued behind the kernel could.
 * A block may stand for `weight` blocks, of which the others had nothing to do. */
GPUMPI_INLINE bool finishes_last(int counter, unsigned weight) {
    unsigned blocks = gridDim.x * gridDim.y;
    if (weight == blocks) return true;
    __threadfence();
    if (atomicAdd(&finished_blocks[counter], weight) + weight != blocks) return false;
    finished_blocks[counter] = 0;
    return true;
}

GPUMPI_INLINE void announce(volatile unsigned *flag, unsigned mark) {
    __threadfence_system();
    *flag = mark;
}

template <typename Entries> GPUMPI_INLINE void move_entries(const Entries &entries) {
    const Launch &launch = entries.launch;
    __shared__ i64 entry[FEW_WORDS];
    unsigned short_rows = rows_of_shorts(launch.shorts, gridDim.x);
    bool is_short = blockIdx.y < short_rows;
    unsigned index = is_short ? blockIdx.y * gridDim.x + blockIdx.x : launch.shorts + blockIdx.y - short_rows;
    if (is_short && index >= launch.shorts) return;

    unsigned words = (launch.spans ? sizeof(Span) : sizeof(Piece)) / 8, first = index * words;
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
        entry[i] = launch.table ? ((const i64 *)launch.table)[first + i] : entries.words[first + i];
    __syncthreads();

    /* The grid is as wide as the longest entry needs. The spare blocks of a shorter one make way at once,
     * uncounted. Not so with a table: a late one could find that the host had put another there. */
    i64 length = launch.spans ? ((const Span *)entry)->length : ((const Piece *)entry)->length;
    i64 share = BYTES_FOR_A_THREAD * blockDim.x;
    unsigned block = is_short ? 0 : blockIdx.x;
    unsigned blocks = is_short ? 1 : launch.table || length >= share * gridDim.x ? gridDim.x : (length + share - 1) / share;
    if (block >= blocks) return;

    i64 thread = (i64)block * blockDim.x + threadIdx.x, threads = (i64)blocks * blockDim.x;
    if (launch.spans) {
        const Span *span = (const Span *)entry;
        move_contiguous((char *)span->to, (const char *)span->from, span->length, thread, threads);
    } else move_piece((const Piece *)entry, thread, threads);

    __syncthreads();
    bool last_in_row = is_short ? index + 1 == launch.shorts : block + 1 == blocks;
    if (threadIdx.x == 0 && launch.flag && finishes_last(launch.counter, last_in_row ? gridDim.x - blockIdx.x : 1))
        announce((volatile unsigned *)launch.flag, 1);
}

extern "C" __global__ void __launch_bounds__(512) move_few(const FewEntries entries) { move_entries(entries); }
extern "C" __global__ void __launch_bounds__(512) move_many(const ManyEntries entries) { move_entries(entries); }

/* About 100 microseconds. After a longer wait, the time of a launch no longer matters. */
enum { STANDBY_CYCLES = 200000, STANDBY_COUNTER = COUNTERS - 1 };

__device__ unsigned started_blocks;
__device__ volatile i64 relayed[SPAN_WORDS];

/* A thread for each word: their loads then cross PCIe as one request, where one thread's would queue up. */
GPUMPI_INLINE void await_words(i64 *span, const volatile i64 *words, bool patient) {
    i64 start = clock64();
    for (unsigned i = threadIdx.x; i < SPAN_WORDS; i += blockDim.x)
        while (!(span[i] = load_acquire(words + i)) && (patient || (u64)(clock64() - start) < STANDBY_CYCLES)) {}
    __syncthreads();
}

/* The span's target counts the packed bytes from the layout's base. */
GPUMPI_INLINE Piece range_of(Piece piece, const i64 *span) {
    piece.start += span[0] - piece.base, piece.flat = span[1], piece.length = span[2];
    while ((piece.start | piece.flat | piece.length) & (piece.word - 1)) piece.word /= 2;
    return piece;
}

/* One block listens to the host for all: the first to start, since the others may have to wait for its core. */
extern "C" __global__ void __launch_bounds__(512) stand_by(Mailbox *mailbox) {
    __shared__ i64 span[SPAN_WORDS];
    __shared__ i64 layout[FEW_WORDS];
    __shared__ bool listens;
    if (threadIdx.x == 0) {
        listens = gridDim.x == 1 || !atomicInc(&started_blocks, gridDim.x - 1);
        if (listens) mailbox->state = WAITING;
    }
    __syncthreads();
    /* Only a lone block fetches the layout over PCIe: by its last threads, so that the first are free to listen. */
    bool has_layout = gridDim.x == 1;
    for (unsigned i = blockDim.x - 1 - threadIdx.x; has_layout && i < FEW_WORDS; i += blockDim.x)
        layout[i] = ((const volatile i64 *)&mailbox->layout)[i];
    await_words(span, listens ? mailbox->span : relayed, !listens);
    bool ordered = span[0] > 0 && span[1] > 0 && span[2] > 0;
    for (unsigned i = threadIdx.x; listens && gridDim.x > 1 && i < SPAN_WORDS; i += blockDim.x)
        relayed[i] = ordered ? span[i] : -1;

    i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, threads = (i64)gridDim.x * blockDim.x;
    const Piece *whole = (const Piece *)layout;
    if (ordered && has_layout && (whole->axes || whole->runs)) {
        Piece range = range_of(*whole, span);
        move_piece(&range, thread, threads);
    } else if (ordered) move_contiguous((char *)span[0], (const char *)span[1], span[2], thread, threads);
    __syncthreads();
    if (threadIdx.x == 0 && finishes_last(STANDBY_COUNTER, 1)) {
        announce(&mailbox->state, ordered ? COPIED : GONE);
        relayed[0] = relayed[1] = relayed[2] = 0;
    }
}
