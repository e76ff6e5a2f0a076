/* The one kernel: gathers and scatters a table of pieces. Right for any grid width and block size. */
#include "piece.h"

typedef unsigned long long u64;
struct __align__(16) Wide {
    u64 low, high;
};

template <typename Word> GPUMPI_INLINE void move_scattered(const Piece *piece, i64 thread, i64 threads) {
    for (i64 at = thread * sizeof(Word); at < piece->length; at += threads * sizeof(Word)) {
        i64 stretch;
        Word *scattered = (Word *)locate(piece, piece->start + at, &stretch);
        Word *flat = (Word *)(piece->flat + at);
        if (piece->gather) *flat = *scattered;
        else *scattered = *flat;
    }
}

GPUMPI_INLINE void move_aligned(Wide *to, const Wide *from, i64 count, i64 thread, i64 threads) {
    i64 i = thread;
    /* Four loads in flight for each thread are what it takes to reach the memory's bandwidth. */
    for (; i + 3 * threads < count; i += 4 * threads) {
        Wide a = from[i], b = from[i + threads], c = from[i + 2 * threads], d = from[i + 3 * threads];
        to[i] = a, to[i + threads] = b, to[i + 2 * threads] = c, to[i + 3 * threads] = d;
    }
    for (; i < count; i += threads) to[i] = from[i];
}

/* Aligned stores from a source that is not aligned: each is put together from aligned loads. */
GPUMPI_INLINE void move_shifted(Wide *to, const char *from, i64 count, i64 thread, i64 threads) {
    int shift = 8 * ((i64)from & 7);
    const u64 *words = (const u64 *)((i64)from & ~7LL);
#pragma unroll 4
    for (i64 i = thread; i < count; i += threads) {
        Wide value = {words[2 * i], words[2 * i + 1]};
        if (shift) {
            value.low = value.low >> shift | value.high << (64 - shift);
            value.high = value.high >> shift | words[2 * i + 2] << (64 - shift);
        }
        to[i] = value;
    }
}

GPUMPI_INLINE void move_contiguous(char *to, const char *from, i64 length, i64 thread, i64 threads) {
    bool alike = (((i64)to ^ (i64)from) & 15) == 0;
    /* Shifted loads reach up to 7 bytes to either side, and must stay inside the source. */
    i64 margin = alike ? 0 : 16;
    i64 head = (-(i64)to & 15) + margin;
    if (head > length) head = length;
    i64 count = length - head > margin ? (length - head - margin) / 16 : 0;
    if (alike) move_aligned((Wide *)(to + head), (const Wide *)(from + head), count, thread, threads);
    else move_shifted((Wide *)(to + head), from + head, count, thread, threads);
    for (i64 i = thread; i < length - 16 * count; i += threads) {
        i64 at = i < head ? i : i + 16 * count;
        to[at] = from[at];
    }
}

GPUMPI_INLINE void move_piece(const Piece *piece, i64 thread, i64 threads) {
    if (!piece->axes && !piece->runs) {
        char *array = (char *)(piece->base + piece->start), *flat = (char *)piece->flat;
        move_contiguous(piece->gather ? flat : array, piece->gather ? array : flat, piece->length, thread, threads);
    } else if (piece->word == 16) move_scattered<Wide>(piece, thread, threads);
    else if (piece->word == 8) move_scattered<u64>(piece, thread, threads);
    else if (piece->word == 4) move_scattered<unsigned>(piece, thread, threads);
    else if (piece->word == 2) move_scattered<unsigned short>(piece, thread, threads);
    else move_scattered<char>(piece, thread, threads);
}

__device__ unsigned finished_blocks[COUNTERS];

/* The last block to finish tells the host, sooner than a write queued behind the kernel could. */
GPUMPI_INLINE void announce(const Launch &launch) {
    unsigned blocks = gridDim.x * gridDim.y;
    if (blocks > 1) {
        __threadfence();
        if (atomicInc(&finished_blocks[launch.counter], blocks - 1) != blocks - 1) return;
    }
    __threadfence_system();
    *(volatile unsigned *)launch.flag = launch.mark;
}

template <typename Entries> GPUMPI_INLINE void move_entries(const Entries &entries) {
    const Launch &launch = entries.launch;
    __shared__ i64 entry[FEW_WORDS];
    unsigned width = (launch.spans ? sizeof(Span) : sizeof(Piece)) / 8, first = blockIdx.y * width;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x)
        entry[i] = launch.table ? ((const i64 *)launch.table)[first + i] : entries.words[first + i];
    __syncthreads();

    i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, threads = (i64)gridDim.x * blockDim.x;
    if (launch.spans) {
        const Span *span = (const Span *)entry;
        move_contiguous((char *)span->to, (const char *)span->from, span->length, thread, threads);
    } else move_piece((const Piece *)entry, thread, threads);

    __syncthreads();
    if (threadIdx.x == 0 && launch.flag) announce(launch);
}

extern "C" __global__ void __launch_bounds__(512) move_few(const FewEntries entries) { move_entries(entries); }
extern "C" __global__ void __launch_bounds__(512) move_many(const ManyEntries entries) { move_entries(entries); }
