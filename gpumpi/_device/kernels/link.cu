/* The link kernel advances a table of sends and receives until the awaited ones have finished. A block serves one lane
 * of every link, in rounds: poll, plan, move, publish. It is right for any block size. */
#include "fragments.h"

#ifdef __CUDACC__
extern __shared__ i64 shared_memory[];
GPUMPI_INLINE void let_others_run() {}
#endif

#define EACH(index, count) for (int index = threadIdx.x; index < (count); index += blockDim.x)

/* A lane that has found nothing to do so often reports its wait, and looks for the abort flag. */
enum { IDLE_ROUNDS = 256, NO_CEILING = 0x7fffffff };

GPUMPI_INLINE void release_fence() {
#if __CUDA_ARCH__ >= 700
#ifdef FENCE_GPU
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
    asm volatile("fence.acq_rel.sys;" ::: "memory");
#endif
#else
    __threadfence_system();
#endif
}

GPUMPI_INLINE unsigned low_bits(unsigned count) { return count < 32 ? (1u << count) - 1 : ~0u; }
GPUMPI_INLINE unsigned leading_run(unsigned bits) { return ~bits ? __ffs(~bits) - 1 : 32; }
GPUMPI_INLINE unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }
GPUMPI_INLINE bool accepts(const Transfer &receive, int tag) { return receive.tag == tag || receive.tag == EVERY_TAG; }

struct Block {
    unsigned awaited; /* transfers that have not finished */
    unsigned ceiling; /* the number of fragments that no operand or trailing transfer may exceed in this round */
    unsigned work, moves;
    bool stopped, reported;
};
static_assert(sizeof(Block) <= 8 * BLOCK_WORDS, "");

struct Lane {
    const LinkOrder &order;
    const LinkEnd *links;
    const Transfer *transfers;
    const Piece *parts;
    Block *block;
    Window *windows;
    Advance *advances;
    Header *headers;      /* as polled, for the window of each link */
    unsigned short *work; /* the fragments of this round, each as its transfer and its index there */

    __device__ __forceinline__ explicit Lane(const LinkOrder &order) : order(order) {
        const i64 *table = order.table ? REACH(const i64, order.table, 8) : order.words;
        EACH(i, order.shared_words) shared_memory[i] = table[i];
        links = (const LinkEnd *)(order.shared_words ? shared_memory : table);
        transfers = (const Transfer *)(links + order.links);
        parts = (const Piece *)(transfers + order.transfers);
        block = (Block *)(shared_memory + order.shared_words);
        windows = (Window *)((i64 *)block + BLOCK_WORDS);
        advances = (Advance *)(windows + order.links);
        headers = (Header *)(advances + order.transfers);
        work = (unsigned short *)(headers + (order.links << order.window_bits));
    }

    __device__ __forceinline__ QueueStatus &status() const { return *REACH(QueueStatus, order.status, sizeof(QueueStatus)); }
    __device__ __forceinline__ LaneMemory &memory() const {
        return REACH(LaneMemory, order.lane_memory, gridDim.x * sizeof(LaneMemory))[blockIdx.x];
    }
    __device__ __forceinline__ Counts &counts_of(const LinkEnd &link) const {
        return REACH(Counts, link.counts, gridDim.x * sizeof(Counts))[blockIdx.x];
    }
    __device__ __forceinline__ volatile i64 *ack_of(const LinkEnd &link) const {
        return REACH(volatile i64, link.acks + blockIdx.x * ACK_PITCH, 8);
    }
    __device__ __forceinline__ volatile i64 *header_of(const LinkEnd &link, u64 fragment) const {
        return REACH(volatile i64, header_at(link.ring, blockIdx.x, fragment), sizeof(Header));
    }

    /* The bytes of a message that go through this lane, and where they start. */
    __device__ __forceinline__ i64 stripe(i64 size, i64 &start) const {
        i64 each = (((size + GRAIN - 1) / (u64)GRAIN + gridDim.x - 1) >> order.lane_bits) * GRAIN;
        start = blockIdx.x * each;
        return size <= start ? 0 : size - start < each ? size - start : each;
    }

    __device__ __forceinline__ unsigned fragments_of(i64 size) const {
        i64 start, bytes = stripe(size, start);
        return bytes <= order.slot_size ? 1 : (bytes + order.slot_size - 1) / (u64)order.slot_size;
    }

    __device__ __forceinline__ int fragment(i64 size, unsigned index, i64 &offset) const {
        i64 left = stripe(size, offset) - (i64)index * order.slot_size;
        offset += (i64)index * order.slot_size;
        return left < order.slot_size ? left : order.slot_size;
    }

    __device__ __forceinline__ void fail(int fault, const Transfer &transfer, const Header &header) const {
        QueueStatus &report = status();
        if (report.fault) return;
        report.peer = links[transfer.link].peer, report.tag = transfer.tag, report.length = transfer.length;
        report.sent_tag = (int)header.label, report.sent_length = size_in(header.size);
        __threadfence_system();
        report.fault = fault;
    }

    __device__ __forceinline__ void wake(i64 word) const {
        release_fence();
        *REACH(volatile unsigned, word, 4) = 1;
    }

    /* False if another launch of the queue is running, or has left transfers unfinished that this one does not know. */
    __device__ __forceinline__ bool begin() {
#if __CUDA_ARCH__ >= 900
        /* Only now may the next kernel start early: more than two in a row would crowd out the peers' blocks. */
        asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
        unsigned expected = order.resumes, found = expected;
        /* The last thread has least to do while this is on its way. */
        if (threadIdx.x == blockDim.x - 1) found = atomicCAS((unsigned *)&memory().state, expected, LANE_RUNNING);
        if (threadIdx.x == 0) *block = Block{0, NO_CEILING, 0, 0, false, order.resumes != 0};
        __syncthreads();
        EACH(i, order.transfers) {
            const Transfer &transfer = transfers[i];
            Advance advance = {-1, 1, 0, 0, 0, 0};
            if (transfer.resumes >= 0) advance = memory().saved[transfer.resumes];
            else if (links[transfer.link].sends) advance.size = transfer.length, advance.fragments = fragments_of(transfer.length);
            advances[i] = advance;
            if (transfer.roles & AWAITED && advance.done < advance.fragments) atomicAdd(&block->awaited, 1);
        }
        for (int i = blockDim.x - 1 - threadIdx.x; i < order.links; i += blockDim.x) windows[i] = Window{counts_of(links[i]), {0, 0}, 0, 0, 0, 0};
        if (!__syncthreads_or(found != expected)) return true;
        if (threadIdx.x == 0) status().fault = OVERLAPPING_LAUNCHES, status().wake = 1;
        return false;
    }

    /* Returns whether this thread has seen anything that could be moved. */
    __device__ __forceinline__ bool poll(bool first_round) {
        bool lively = false;
        /* A thread for each word of a header, since one thread's acquiring loads would wait for each other. */
        EACH(i, order.links << order.window_bits << 1) {
            int link = i >> 1 >> order.window_bits, entry = i >> 1 & low_bits(order.window_bits);
            Window &window = windows[link];
            if (!window.unfinished && !first_round) continue;
            if (!links[link].sends) {
                u64 word = ((u64 *)headers)[i] = load_acquire(header_of(links[link], window.counts.fragments + entry) + i % 2);
                if (!is_of_lap(word, window.counts.fragments + entry)) continue;
                atomicOr(&window.arrived[i % 2], 1u << entry);
                lively = true;
            } else if (!entry && i % 2 == 0) {
                if (!first_round || room(window) <= links[link].fragments) window.counts.acknowledged = load_acquire(ack_of(links[link]));
                lively |= room(window) > 0;
            }
        }
        return lively;
    }

    __device__ __forceinline__ int room(const Window &window) const { return SLOTS - (int)(window.counts.fragments - window.counts.acknowledged); }

    __device__ __forceinline__ void plan_send(int index) {
        const LinkEnd &link = links[transfers[index].link];
        Advance &advance = advances[index];
        u64 before = 0;
        for (int i = link.first; i < index; i++) before += advances[i].fragments - advances[i].done;
        /* A long message goes by halves of the ring, so that both ends are always at work. */
        unsigned most = least(least(room(windows[transfers[index].link]), 1u << order.window_bits), link.fragments > SLOTS ? SLOTS / 2 : SLOTS);
        if (before < most) advance.entry = before, advance.taken = least(most - before, advance.fragments - advance.done);
        if (transfers[index].roles & LEADS) atomicMin(&block->ceiling, advance.done);
    }

    /* The entry of the window at which a receive's message starts, by MPI's rule: the first that accepts it gets it. */
    __device__ __forceinline__ int match(int index, unsigned arrived) const {
        const Transfer &receive = transfers[index];
        const LinkEnd &link = links[receive.link];
        const Header *window = headers + (receive.link << order.window_bits);
        unsigned candidates = 0, rivals = 0;
        int tag = receive.tag;
        if (link.mixes_tags) arrived = least(arrived, 1), tag = (int)window[0].label;
        for (unsigned i = 0; i < arrived; i++)
            candidates |= (unsigned)(window[i].label & OPENS_MESSAGE && accepts(receive, (int)window[i].label)) << i;
        if (!candidates) return -1;
        for (int i = link.first; i < index; i++) rivals += (advances[i].size < 0) & accepts(transfers[i], tag);
        for (; rivals && candidates; rivals--) candidates &= candidates - 1;
        return __ffs(candidates) - 1;
    }

    __device__ __forceinline__ void plan_receive(int index) {
        const Transfer &receive = transfers[index];
        Window &window = windows[receive.link];
        Advance &advance = advances[index];
        unsigned arrived = leading_run(window.arrived[0] & window.arrived[1]);
        int entry = advance.size < 0 ? match(index, arrived) : 0;
        if (entry >= 0) {
            if (advance.size < 0) advance.fragments = fragments_of(size_in(headers[(receive.link << order.window_bits) + entry].size));
            advance.entry = entry, advance.taken = least(arrived - entry, advance.fragments - advance.done);
            atomicOr(&window.claimed, low_bits(advance.taken) << entry);
        }
        if (receive.roles & OPERAND && !advance.discards && advance.done + advance.taken < advance.fragments)
            atomicMin(&block->ceiling, advance.done + advance.taken);
    }

    /* Of the receives that the launch waits for, the first that has no message takes one that nobody wants. */
    __device__ __forceinline__ bool takes_stray(int index) const {
        const Window &window = windows[transfers[index].link];
        if (window.claimed & 1 || !(window.arrived[0] & window.arrived[1] & 1)) return false;
        int first = links[transfers[index].link].first;
        while (first <= index && !(transfers[first].roles & AWAITED && advances[first].size < 0)) first++;
        return first == index;
    }

    /* A ring is emptied in its order, so a claim stands only if all entries before it are claimed too. */
    __device__ __forceinline__ void confirm_receive(int index) {
        const Transfer &receive = transfers[index];
        Advance &advance = advances[index];
        if (advance.entry >= leading_run(windows[receive.link].claimed)) advance.taken = 0;
        if (advance.size < 0 && takes_stray(index)) advance.discards = true, advance.entry = 0, advance.taken = 1;
        if (receive.roles & (OPERAND | TRAILS) && !advance.discards)
            advance.taken = least(advance.taken, block->ceiling > advance.done ? block->ceiling - advance.done : 0);
    }

    __device__ __forceinline__ void plan() {
        EACH(i, order.transfers) {
            advances[i].taken = 0;
            if (advances[i].done < advances[i].fragments) links[transfers[i].link].sends ? plan_send(i) : plan_receive(i);
        }
        EACH(i, order.links) windows[i].unfinished = false;
        __syncthreads();
        EACH(i, order.transfers) {
            const Transfer &transfer = transfers[i];
            Advance &advance = advances[i];
            if (advance.done == advance.fragments) continue;
            if (!links[transfer.link].sends) confirm_receive(i);
            if (advance.discards || advance.done + advance.taken < advance.fragments) windows[transfer.link].unfinished = true;
            if (!advance.taken) continue;
            atomicAdd(&windows[transfer.link].moved, advance.taken);
            block->moves = 1;
            if (advance.discards || (transfer.roles & (OPERAND | RESULT)) == OPERAND) continue;
            unsigned first = atomicAdd(&block->work, advance.taken);
            for (unsigned k = 0; k < advance.taken; k++) work[first + k] = i * SLOTS + k;
        }
        __syncthreads();
    }

    __device__ __forceinline__ const Header &opening(int index) const {
        return headers[(transfers[index].link << order.window_bits) + advances[index].entry];
    }

    __device__ __forceinline__ void move_fragment(int index, int k, bool combining, int thread, int threads) {
        const Transfer &transfer = transfers[index];
        const Advance &advance = advances[index];
        const LinkEnd &link = links[transfer.link];
        bool is_result = transfer.roles & RESULT;
        if (combining ? !is_result : is_result && order.result_is_direct) return;
        i64 offset, length = fragment(advance.size < 0 ? size_in(opening(index).size) : advance.size, advance.done + k, offset);
        if (length > transfer.length - offset) length = transfer.length - offset;
        if (length <= 0) return;
        u64 number = windows[transfer.link].counts.fragments + advance.entry + k;
        char *slot = REACH(char, slot_at(link.ring, gridDim.x, order.slot_size, blockIdx.x, number), length);
        if (combining) {
            int first = transfers[order.first_operand].link;
            char *result = order.result_is_direct ? REACH(char, transfer.address + offset, length) : slot;
            reduce_fragment(order.element, {links + first, windows + first, order.operands, order.operation, (int)gridDim.x,
                                            order.slot_size, (int)blockIdx.x, k, result, (int)length, thread, threads});
        } else if (transfer.parts) move_parts(parts + transfer.first_part, transfer.parts, offset, slot, length, link.sends, thread, threads);
        else move_stretch(transfer.address + offset, slot, length, link.sends, thread, threads);
    }

    /* A fragment gets a warp, or more if there are few. */
    __device__ __forceinline__ void move() {
        int count = block->work, threads = blockDim.x, groups = 1;
        while (groups < count && threads > 32) threads /= 2, groups *= 2;
#pragma unroll 1
        for (int combining = order.operands > 0; combining >= 0; combining--) {
            for (int i = threadIdx.x / threads; i < count; i += groups)
                move_fragment(work[i] / SLOTS, work[i] % SLOTS, combining, threadIdx.x % threads, threads);
            if (!combining || !order.result_is_direct) __syncthreads();
        }
    }

    __device__ __forceinline__ void publish_fragment(int index, int k) {
        const Advance &advance = advances[index];
        const LinkEnd &link = links[transfers[index].link];
        const Counts &counts = windows[transfers[index].link].counts;
        i64 offset;
        u64 length = fragment(advance.size, advance.done + k, offset), number = counts.fragments + advance.entry + k;
        u64 marks = (advance.done + k ? 0 : OPENS_MESSAGE) | (number + 1 == counts.acknowledged + SLOTS ? FILLS_RING : 0);
        volatile i64 *header = header_of(link, number);
        if (length) release_fence();
        header[0] = lap_of(number) | advance.size;
        header[1] = lap_of(number) | marks | length << 32 | (unsigned)transfers[index].tag;
        if (link.wake) wake(link.wake);
    }

    /* It needs no fence: the loads from the slots are over, since their values have been stored. */
    __device__ __forceinline__ void acknowledge(int link) {
        const Window &window = windows[link];
        u64 labels = 0;
        *ack_of(links[link]) = window.counts.fragments + window.moved;
        for (unsigned i = 0; links[link].wake && i < window.moved; i++) labels |= headers[(link << order.window_bits) + i].label;
        if (labels & FILLS_RING) wake(links[link].wake);
    }

    __device__ __forceinline__ void commit_match(int index) {
        const Transfer &receive = transfers[index];
        const Header &header = opening(index);
        Advance &advance = advances[index];
        advance.size = size_in(header.size), advance.fragments = fragments_of(advance.size);
        if (blockIdx.x) return;
        if (links[receive.link].collective) {
            if (advance.discards || advance.size != receive.length) fail(DISAGREEMENT, receive, header);
        } else if (advance.discards || advance.size > receive.length) fail(advance.discards ? WRONG_TAG : TOO_LONG, receive, header);
    }

    __device__ __forceinline__ void publish() {
        EACH(i, block->work)
            if (links[transfers[work[i] / SLOTS].link].sends) publish_fragment(work[i] / SLOTS, work[i] % SLOTS);
        for (int i = blockDim.x - 1 - threadIdx.x; i < order.links; i += blockDim.x)
            if (!links[i].sends && windows[i].moved) acknowledge(i);
        __syncthreads();
    }

    __device__ __forceinline__ void end_round() {
        EACH(i, order.transfers) {
            Advance &advance = advances[i];
            if (!advance.taken) continue;
            if (advance.size < 0) commit_match(i);
            advance.done += advance.taken;
            if (advance.done == advance.fragments && transfers[i].roles & AWAITED) atomicAdd(&block->awaited, ~0u);
        }
        for (int i = blockDim.x - 1 - threadIdx.x; i < order.links; i += blockDim.x) {
            Window &window = windows[i];
            window.counts.fragments += window.moved;
            if (window.moved) window.arrived[0] = window.arrived[1] = 0;
            window.claimed = window.moved = 0;
        }
        if (threadIdx.x == 0) block->ceiling = NO_CEILING, block->work = 0;
    }

    /* Tells the host what the lane waits for, and asks whether it is to go on. */
    __device__ __forceinline__ void report_wait() {
        Wait &wait = status().waits[blockIdx.x];
        int chosen = -1;
        for (int i = order.transfers - 1; i >= 0; i--) {
            bool held_by_others = windows[transfers[i].link].arrived[0] & 1;
            if (transfers[i].roles & AWAITED && advances[i].done < advances[i].fragments && (chosen < 0 || !held_by_others)) chosen = i;
        }
        if (chosen >= 0) {
            const LinkEnd &link = links[transfers[chosen].link];
            wait = Wait{link.peer, transfers[chosen].tag, link.sends, link.collective, windows[transfers[chosen].link].counts.fragments + 1};
            block->reported = true;
        }
        block->stopped = status().abort;
    }

    __device__ __forceinline__ void withdraw_wait() {
        if (block->reported) *(volatile u64 *)&status().waits[blockIdx.x].serial = 0;
        block->reported = false;
    }

    __device__ __forceinline__ void end() {
        EACH(i, order.links) counts_of(links[i]) = windows[i].counts;
        if (order.suspends) EACH(i, order.transfers) memory().saved[i] = advances[i];
        if (threadIdx.x) return;
        memory().state = order.suspends;
        if (!order.waits && !blockIdx.x && block->awaited) report_wait();
        if (!block->awaited || block->stopped) withdraw_wait();
        if (!order.waits && !blockIdx.x && (!block->awaited || block->stopped)) status().wake = 1;
    }

    __device__ __forceinline__ void run() {
        if (!begin()) return;
        for (unsigned idle = 0, first_round = true;; first_round = false) {
            if (threadIdx.x == 0 && idle % IDLE_ROUNDS == IDLE_ROUNDS - 1) report_wait();
            bool moved = false;
            if (__syncthreads_or(poll(first_round) || first_round || (threadIdx.x == 0 && block->stopped))) {
                if (block->stopped) break;
                plan();
                if ((moved = block->moves)) move(), publish();
                else __syncthreads();
                end_round();
                if (threadIdx.x == 0 && moved) block->moves = 0, withdraw_wait();
                __syncthreads();
            }
            if (order.waits ? !block->awaited : !moved) break;
            idle = moved ? 0 : idle + 1;
            if (!moved) let_others_run();
        }
        end();
    }
};

#if __CUDA_ARCH__ < 700
#define __grid_constant__
#endif

extern "C" __global__ void __launch_bounds__(LINK_THREADS, 2) advance_links(const __grid_constant__ LinkOrder order) { Lane(order).run(); }
