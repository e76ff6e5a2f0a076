/* How a group of threads moves contiguous bytes, and reads a word that another processor writes. It is C++. */
#pragma once
#include "piece.h"

struct __align__(16) Wide {
    u64 low, high;
};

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

GPUMPI_INLINE i64 load_acquire(const volatile i64 *word) {
    i64 value;
#if __CUDA_ARCH__ >= 700
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
#else
    value = *word;
    __threadfence_system();
#endif
    return value;
}
