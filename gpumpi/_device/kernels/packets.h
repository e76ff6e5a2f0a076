/* A packet is 8 bytes, which every link stores at once: 4 of data, and a flag. So it needs no fence. It is C++.
 *
 * Packets have memory of their own beside a lane's slots, which no other bytes ever touch. A message's packets follow each other
 * from the place of its opening fragment, past the last place if need be, and their flag is that fragment's lap. In the lap
 * whose flag would be 0, a sender sends none and wipes each place instead, so no flag lasts until it comes round again. */
#pragma once
#include "link.h"

#ifdef __CUDACC__
GPUMPI_INLINE void let_others_run() {}
#endif

enum { PACKET_LOADS = 5 }; /* of two packets each, that a thread has in flight */

GPUMPI_INLINE unsigned flag_of(u64 fragment) { return fragment / SLOTS + 1; }
GPUMPI_INLINE i64 packets_at(const LinkEnd &link, int lane, u64 fragment) {
    return link.packets + lane * link.packet_lane + (int)(fragment % SLOTS) * link.packet_pitch;
}

/* The two words may become visible in any order. */
GPUMPI_INLINE void store_pair(i64 address, u64 first, u64 second) {
    volatile u64 *words = REACH(volatile u64, address, 16);
#ifdef __CUDACC__
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(words), "l"(first), "l"(second));
#else
    words[1] = second, fall_behind(), words[0] = first;
#endif
}

GPUMPI_INLINE ulonglong2 load_pair(i64 address) {
    const volatile u64 *words = REACH(volatile u64, address, 16);
    ulonglong2 pair;
#ifdef __CUDACC__
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(pair.x), "=l"(pair.y) : "l"(words));
#else
    pair.x = words[0], pair.y = words[1];
#endif
    return pair;
}

/* This and the next move whole words of 8 bytes, for which `flat` has room. */
GPUMPI_INLINE void send_packets(i64 packets, unsigned flag, const char *flat, int length, int thread, int threads) {
#pragma unroll 1
    for (int at = 8 * thread; at < length; at += 8 * threads) {
        u64 word = *(const u64 *)(flat + at);
        store_pair(packets + 2 * at, (u64)flag << 32 | (unsigned)word, (u64)flag << 32 | word >> 32);
    }
}

/* A thread's batch from byte `first` on. Returns whether all of it has come. */
GPUMPI_INLINE bool take_packets(i64 packets, unsigned flag, char *flat, int length, int first, int threads) {
    ulonglong2 pairs[PACKET_LOADS] = {};
    bool have_come = true;
#pragma unroll
    for (int i = 0, at = first; i < PACKET_LOADS; i++, at += 8 * threads) {
        if (at >= length) break;
        pairs[i] = load_pair(packets + 2 * at);
    }
#pragma unroll
    for (int i = 0, at = first; i < PACKET_LOADS; i++, at += 8 * threads) {
        if (at >= length) break;
        have_come &= (unsigned)(pairs[i].x >> 32) == flag && (unsigned)(pairs[i].y >> 32) == flag;
        if (have_come) *(u64 *)(flat + at) = (unsigned)pairs[i].x | pairs[i].y << 32;
    }
    return have_come;
}

/* By one thread, since it happens once in 2^37 fragments. */
GPUMPI_INLINE void wipe_packets(const LinkEnd &link, int lane, u64 fragment) {
    const i64 end = (fragment + 1) % SLOTS ? packets_at(link, lane, fragment + 1) : packets_at(link, lane + 1, 0);
#pragma unroll 1
    for (i64 at = packets_at(link, lane, fragment); at < end; at += 16) store_pair(at, 0, 0);
}
