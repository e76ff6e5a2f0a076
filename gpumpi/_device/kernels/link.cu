/* The link kernel advances a table of sends and receives until the awaited ones have finished. A block serves one lane
 * of every link, in rounds: plan, move, publish. */
#include "matching.h"
#include "solo.h"

GPUMPI_INLINE void open_windows(Lane &lane, unsigned &found) {
    const LinkOrder &order = lane.order;
    int own = blockDim.x - 1 - threadIdx.x;
    EACH(i, order.shared_words) lane.shared_table()[i] = ((const i64 *)lane.links)[i];
    Counts *counts = own < order.links ? &lane.counts_of(lane.links[own]) : nullptr;
    await_kernel_ahead();
    if (threadIdx.x == 0) found = lane.claim();
    EACH_FROM_LAST(i, order.links) {
        Counts loaded = i == own ? *counts : lane.counts_of(lane.links[i]);
        i64 slots = slot_at(lane.links[i].ring, gridDim.x, order.slot_size, blockIdx.x, 0);
        lane.windows()[i] = Window{loaded, slots, lane.transfers()[lane.links[i].first].source, {0, 0}, 0, 0, 0, 0};
    }
    if (order.shared_words) lane.links = (const LinkEnd *)lane.shared_table();
}

/* There are three courses, each slower and more general than the one before, which it can take over from. */
template <bool REDUCES> GPUMPI_INLINE void advance(const LinkOrder &order) {
    Lane lane{order, (const LinkEnd *)(order.table ? REACH(const i64, order.table, 8) : order.words)};
    const Solo solo{{lane}};
    unsigned found = order.resumes;
    bool has_room = true, matches = !order.steps;
    int step = order.steps && !order.sends;
    if (threadIdx.x == 0) lane.block().work = 0;
    if (order.solo) has_room = solo.fill(found);
    else open_windows(lane, found);
    if (__syncthreads_or(found != order.resumes || !has_room)) {
        /* Another launch of the queue is running, or has left transfers unfinished that this one does not know. */
        if (found != order.resumes) lane.status().fault = OVERLAPPING_LAUNCHES, lane.status().wake = 1;
        if (__syncthreads_or(found != order.resumes)) return;
    } else if (order.solo && solo.meet()) {
        solo.finish<REDUCES>();
        if (threadIdx.x == 0) lane.memory().state = LANE_FREE;
        return;
    } else if (order.solo) solo.count_sends(), step = 1, matches = true;

    const Expectation expectation{lane};
    const Matching matching{lane};
    bool expects = true;
    for (;; step++) {
        bool takes_over = expects && (matches || !expectation.plan(step));
        if (takes_over) matching.take_over(step), expects = false;
        if (!expects && !matching.find_work(takes_over)) break;
        lane.move<REDUCES>(expects ? order.longest : order.slot_size);
        lane.publish();
        if (expects && step + 1 == order.steps + order.receives) {
            if (!order.lends || expectation.await_returns()) break;
            matches = true;
        }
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
