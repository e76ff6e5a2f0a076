/* The link kernel advances a table of sends and receives until the awaited ones have finished. A block serves one lane
 * of every link, in rounds: plan, move, publish. */
#include "expectation.h"
#include "matching.h"

/* A block of at most so many threads leaves room for the next launch to start early, beside the peers' blocks. */
enum { SMALL_BLOCK = 256 };

/* False if another launch of the queue is running, or has left transfers unfinished that this one does not know. */
GPUMPI_INLINE bool begin(Lane &lane) {
    const LinkOrder &order = lane.order;
    const i64 *table = order.table ? REACH(const i64, order.table, 8) : order.words;
    int own = blockDim.x - 1 - threadIdx.x;
    lane.links = (const LinkEnd *)table;
    EACH(i, order.shared_words) lane.shared_table()[i] = table[i];
    Counts *counts = own < order.links ? &lane.counts_of(lane.links[own]) : nullptr;
#if __CUDA_ARCH__ >= 900
    /* All of the above may run while the kernel ahead still does. */
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (blockDim.x <= SMALL_BLOCK) asm volatile("griddepcontrol.launch_dependents;");
#endif
    unsigned found = order.resumes;
    if (threadIdx.x == 0) found = atomicCAS((unsigned *)&lane.memory().state, order.resumes, LANE_RUNNING), lane.block().work = 0;
    EACH_FROM_LAST(i, order.links) {
        Counts loaded = i == own ? *counts : lane.counts_of(lane.links[i]);
        lane.windows()[i] = Window{loaded, slot_at(lane.links[i].ring, gridDim.x, order.slot_size, blockIdx.x, 0), {0, 0}, 0, 0, 0, 0};
    }
    if (order.shared_words) lane.links = (const LinkEnd *)lane.shared_table();
    if (!__syncthreads_or(found != order.resumes)) return true;
    if (threadIdx.x == 0) lane.status().fault = OVERLAPPING_LAUNCHES, lane.status().wake = 1;
    return false;
}

template <bool REDUCES> GPUMPI_INLINE void advance(const LinkOrder &order) {
    Lane lane{order, nullptr};
    if (!begin(lane)) return;
    const Expectation expectation{lane};
    const Matching matching{lane};
    bool expects = true;
    for (int step = order.steps && !order.sends;; step++) {
        bool takes_over = expects && !(order.steps && expectation.plan(step));
        if (takes_over) matching.take_over(step), expects = false;
        if (!expects && !matching.find_work(takes_over)) break;
        lane.move<REDUCES>(expects ? order.longest : order.slot_size);
        lane.publish();
        if (expects && step + 1 == order.steps + order.receives) break;
        lane.end_round();
        expects ? __syncthreads() : matching.commit();
    }
    EACH_FROM_LAST(i, order.links) {
        const Window &window = lane.windows()[i];
        lane.counts_of(lane.links[i]) = {window.counts.fragments + window.moved, window.counts.acknowledged};
    }
    if (threadIdx.x == 0) lane.memory().state = order.suspends;
    if (!expects) matching.leave();
}

#if __CUDA_ARCH__ < 700
#define __grid_constant__
#endif

/* Without the code for reductions, more of the rest stays in registers. */
extern "C" __global__ void __launch_bounds__(LINK_THREADS, 2) advance_links(const __grid_constant__ LinkOrder order) { advance<false>(order); }
extern "C" __global__ void __launch_bounds__(LINK_THREADS, 2) reduce_links(const __grid_constant__ LinkOrder order) { advance<true>(order); }
