/* One block's view of a launch of the link kernel, and the part of a round that follows its plan. It is C++. */
#pragma once
#include "fragments.h"

#ifdef __CUDACC__
extern __shared__ i64 shared_memory[];
GPUMPI_INLINE void let_others_run() {}
enum { WARP = 32 };
#endif

#define METHOD __device__ __forceinline__
#define EACH(index, count) _Pragma("unroll 1") for (int index = threadIdx.x; index < (count); index += blockDim.x)
/* From the block's other end, so that other warps take it than an `EACH` beside it. */
#define EACH_FROM_LAST(index, count) _Pragma("unroll 1") for (int index = blockDim.x - 1 - threadIdx.x; index < (count); index += blockDim.x)

GPUMPI_INLINE void release_fence() {
#if __CUDA_ARCH__ >= 700
    asm volatile("fence.acq_rel.sys;" ::: "memory");
#else
    __threadfence_system();
#endif
}

/* What comes before this may run while the kernel ahead still does. */
GPUMPI_INLINE void await_kernel_ahead() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Only once nothing is left to wait for, since the next kernel's blocks hold their part of the GPU meanwhile. */
GPUMPI_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GPUMPI_INLINE int least(int a, int b) { return a < b ? a : b; }
GPUMPI_INLINE bool accepts(const Transfer &receive, int tag) { return receive.tag == tag || receive.tag == EVERY_TAG; }

struct Block {
    unsigned work;    /* fragments in this round */
    unsigned awaited; /* transfers that have not finished */
    unsigned ceiling; /* the number of fragments that no operand or trailing transfer may exceed in this round */
    bool moves, stopped, reported;
    bool counted;       /* among the finished lanes */
    unsigned all_count; /* what their count will be when it includes all of this launch's */
    bool silent;        /* in this round, nothing has come for an awaited receive */
    bool hands_on;      /* the peers have come, so the next launch can take all lanes at once */
    bool parks;
    int next_lane;
};
static_assert(sizeof(Block) <= 8 * BLOCK_WORDS, "");

enum { SENDS = 1, HAS_PARTS = 2, COMBINES = 4 }; /* the bits of a work's kind */

struct Lane {
    const LinkOrder &order;
    const LinkEnd *links;
    int number; /* the block's own, unless it keeps the parked ones */

    METHOD const Transfer *transfers() const { return (const Transfer *)(links + order.links); }
    METHOD Block &block() const { return *(Block *)shared_memory; }
    METHOD Window *windows() const { return (Window *)(shared_memory + BLOCK_WORDS); }
    METHOD Work *work() const { return (Work *)(windows() + order.links); }
    METHOD Header *headers() const { return (Header *)(work() + (order.links << order.window_bits)); } /* as polled */
    METHOD Advance *advances() const { return (Advance *)(headers() + (order.links << order.window_bits)); }
    METHOD i64 *shared_table() const { return (i64 *)(advances() + order.transfers); }

    METHOD QueueStatus &status() const { return *REACH(QueueStatus, order.status, sizeof(QueueStatus)); }
    METHOD LaneMemory *memories() const { return REACH(LaneMemory, order.lane_memory, gridDim.x * sizeof(LaneMemory)); }
    METHOD LaneMemory &memory() const { return memories()[number]; }
    METHOD bool serves(const LinkEnd &link) const { return !(number >> link.lane_bits); }
    METHOD int fragments_on(const LinkEnd &link) const { return serves(link) ? link.fragments : 0; }
    /* A block that does not serve the link gets the first lane's, of which it makes no use. */
    METHOD Counts &counts_of(const LinkEnd &link) const { return *REACH(Counts, link.counts + serves(link) * number * sizeof(Counts), sizeof(Counts)); }
    METHOD volatile i64 *ack_of(const LinkEnd &link) const { return REACH(volatile i64, link.acks + number * ACK_PITCH, 8); }
    METHOD volatile i64 *header_of(const LinkEnd &link, u64 fragment) const {
        return REACH(volatile i64, header_at(&link, number, fragment), sizeof(Header));
    }
    METHOD bool claim() const { return atomicCAS(&memory().state, order.resumes, LANE_RUNNING) == order.resumes; }
    METHOD int room(const Window &window) const { return SLOTS - (int)(window.counts.fragments - window.counts.acknowledged); }
    METHOD i64 slot_of(const Window &window, int entry) const {
        return window.slots + ((unsigned)window.counts.fragments + entry) % SLOTS * window.pitch;
    }

    METHOD void take_source(Window &window, int entry) const { window.source = *REACH(volatile i64, slot_of(window, entry), 8); }

    /* Fragment `index` of a message of that size and stripe, at an entry of its link's window. */
    METHOD void add_work(int place, i64 size, i64 stripe, unsigned index, int entry, bool fills) const {
        const Transfer &transfer = transfers()[place];
        const Window &window = windows()[transfer.link];
        bool sends = links[transfer.link].sends, is_direct = sends && window.source;
        const int slot_size = window.pitch - SLOT_PREFIX;
        i64 done = (i64)index * slot_size, offset = number * stripe + done;
        i64 left = (size < transfer.length ? size : transfer.length) - offset;
        int most = stripe - done < slot_size ? stripe - done : slot_size, length = left < 0 ? 0 : left < most ? left : most;
        if (is_direct || transfer.roles & HOLLOW || (transfer.roles & (OPERAND | RESULT)) == OPERAND) length = 0;
        if (!sends && !length) return;
        u64 lap = lap_of(window.counts.fragments + entry);
        u64 marks = (index ? 0 : OPENS_MESSAGE | (is_direct ? READ_DIRECTLY : 0)) | (fills ? FILLS_RING : 0);
        unsigned char kind = sends | (transfer.parts ? HAS_PARTS : 0) | (transfer.roles & RESULT ? COMBINES : 0);
        Header header = {lap | size, lap | marks | (u64)length << 32 | (unsigned)transfer.tag};
        work()[atomicAdd(&block().work, 1)] = {slot_of(window, entry), offset, header, length, (short)place, (unsigned char)entry, kind};
    }

    template <bool REDUCES> METHOD void move_unit(const Work &fragment, int skip, int thread, int threads) const {
        int length = least(fragment.length - skip, order.unit), kind = fragment.kind;
        const Transfer &transfer = transfers()[fragment.transfer];
        const Window *window = windows() + transfer.link;
        i64 offset = fragment.offset + skip;
        char *slot = REACH(char, window->source && !(kind & COMBINES) ? window->source + offset : fragment.slot + skip, length);
        if (REDUCES && kind & COMBINES) {
            char *result = order.result_is_direct ? REACH(char, transfer.address + offset, length) : slot;
            with_element(order.element, RangeReduction{window - (fragment.transfer - order.first_operand), order.operands, order.operation,
                                                       window->pitch, fragment.entry, skip, offset, result, length, thread, threads,
                                                       order.divisor});
            if (order.result_is_direct) return;
            __syncwarp();
        }
        const Piece *parts = (const Piece *)(transfers() + order.transfers);
        int count = kind & HAS_PARTS ? transfer.parts : 0;
        move_range(count ? parts + transfer.first_part : parts, count, transfer.address + offset, slot, length, kind & SENDS, thread, threads);
    }

    /* The warps take the first unit of each fragment in turn, then the second, and so on. */
    template <bool REDUCES> METHOD void move(int longest) const {
        const int count = block().work;
#pragma unroll 1
        for (int index = threadIdx.x / WARP, skip = 0; count; index += blockDim.x / WARP) {
            for (; index >= count; index -= count) skip += order.unit;
            if (skip >= longest) break;
            if (skip < work()[index].length) move_unit<REDUCES>(work()[index], skip, threadIdx.x % WARP, WARP);
        }
        __syncthreads();
    }

    METHOD void wake(i64 word) const {
        release_fence();
        *REACH(volatile unsigned, word, 4) = 1;
    }

    /* An acknowledgement needs no fence: the loads from the slots are over, since their values have been stored. */
    METHOD void publish() const {
        EACH(i, block().work) {
            const Work &fragment = work()[i];
            if (!(fragment.kind & SENDS)) continue;
            int link = transfers()[fragment.transfer].link;
            volatile i64 *header = header_of(links[link], windows()[link].counts.fragments + fragment.entry);
            bool is_direct = fragment.header.label & READ_DIRECTLY;
            if (is_direct) *REACH(i64, fragment.slot, 8) = windows()[link].source;
            if (is_direct || fragment.length) release_fence();
            header[0] = fragment.header.size, header[1] = fragment.header.label;
            if (links[link].wake) wake(links[link].wake);
        }
        EACH_FROM_LAST(link, order.links) {
            const Window &window = windows()[link];
            if (links[link].sends || !window.moved) continue;
            *ack_of(links[link]) = window.counts.fragments + window.moved;
            if (!links[link].wake) continue;
            u64 labels = 0;
            for (unsigned i = 0; i < window.moved; i++) labels |= headers()[(link << order.window_bits) + i].label;
            if (labels & FILLS_RING) wake(links[link].wake);
        }
    }

    METHOD void end_round() const {
        __syncthreads();
        EACH_FROM_LAST(link, order.links) {
            Window &window = windows()[link];
            window.counts.fragments += window.moved;
            if (window.moved) window.arrived[0] = window.arrived[1] = 0;
            window.claimed = window.moved = 0;
        }
        if (threadIdx.x == 0) block().work = 0;
    }
};
