/* The link kernel advances a table of sends and receives until the awaited ones have finished. A block serves one lane
 * of every link, in rounds: plan, move, publish. */
#include "matching.h"
#include "parking.h"
#include "solo.h"

GPUMPI_INLINE Window first_window(const Lane &lane, int link, Counts counts) {
    i64 slots = slot_at(lane.links[link].ring, gridDim.x, lane.order.slot_size, lane.number, 0);
    return Window{counts, slots, lane.transfers()[lane.links[link].first].source, {0, 0}, 0, 0, 0, 0};
}

GPUMPI_INLINE void open_windows(Lane &lane, bool &is_taken) {
    const LinkOrder &order = lane.order;
    int own = blockDim.x - 1 - threadIdx.x;
    EACH(i, order.shared_words) lane.shared_table()[i] = ((const i64 *)lane.links)[i];
    Counts *counts = own < order.links ? &lane.counts_of(lane.links[own]) : nullptr;
    await_kernel_ahead();
    if (threadIdx.x == 0) is_taken = !lane.claim();
    EACH_FROM_LAST(i, order.links) lane.windows()[i] = first_window(lane, i, i == own ? *counts : lane.counts_of(lane.links[i]));
    if (order.shared_words) lane.links = (const LinkEnd *)lane.shared_table();
}

/* Takes the lane through the two general courses. Returns the next lane for the block, or a negative number. */
template <bool REDUCES> GPUMPI_INLINE int serve(const Lane &lane, int step, bool matches, bool keeps) {
    const LinkOrder &order = lane.order;
    const Expectation expectation{lane};
    const Matching matching{lane};
    bool expects = true;
    for (;; step++) {
        bool takes_over = expects && (matches || !expectation.plan(step));
        if (takes_over) matching.take_over(step, keeps || order.continues), expects = false;
        if (!expects && !matching.find_work(takes_over, keeps)) break;
        bool is_last = expects && step + 1 == order.steps + order.receives;
        if (is_last && !order.lends) let_next_kernel_start();
        lane.move<REDUCES>(expects ? order.longest : order.slot_size);
        lane.publish();
        if (is_last && (!order.lends || expectation.await_returns())) break;
        matches |= is_last;
        lane.end_round();
        expects ? __syncthreads() : matching.commit();
    }
    EACH_FROM_LAST(i, order.links) {
        const Window &window = lane.windows()[i];
        lane.counts_of(lane.links[i]) = {window.counts.fragments + window.moved, window.counts.acknowledged};
    }
    if (!expects) return matching.leave(), Parking{lane}.move_on(keeps);
    if (threadIdx.x == 0) lane.memory().state = order.suspends;
    return -1;
}

/* There are three courses, each slower and more general than the one before, which it can take over from. */
template <bool REDUCES> GPUMPI_INLINE void advance(const LinkOrder &order) {
    Lane lane{order, (const LinkEnd *)(order.table ? REACH(const i64, order.table, 8) : order.words), (int)blockIdx.x};
    const Solo solo{{lane}};
    bool is_taken = false, has_room = true, matches = !order.steps;
    int step = order.steps && !order.sends;
    if (threadIdx.x == 0) lane.block().work = 0;
    if (order.solo) has_room = solo.fill(is_taken);
    else open_windows(lane, is_taken);
    if (__syncthreads_or(is_taken || !has_room)) {
        /* Unless the lane has finished or been aborted, a launch has left transfers unfinished that this one does not know. */
        if (is_taken && !order.continues && !lane.status().abort) lane.status().fault = OVERLAPPING_LAUNCHES;
        if (is_taken && !order.continues) lane.status().wake = 1;
        if (__syncthreads_or(is_taken)) return;
    } else if (order.solo && solo.meet()) {
        solo.finish<REDUCES>();
        if (threadIdx.x == 0) lane.memory().state = LANE_FREE;
        return;
    } else if (order.solo) solo.count_sends(), step = 1, matches = true;
    for (bool keeps = false; (lane.number = serve<REDUCES>(lane, step, matches, keeps)) >= 0; keeps = matches = true) {
        EACH(i, order.links) lane.windows()[i] = first_window(lane, i, lane.counts_of(lane.links[i]));
        __syncthreads();
    }
}

#if __CUDA_ARCH__ < 700
#define __grid_constant__
#endif

/* Without the code for reductions, more of the rest stays in registers. */
extern "C" __global__ void __launch_bounds__(LINK_THREADS, 2) advance_links(const __grid_constant__ LinkOrder order) { advance<false>(order); }
extern "C" __global__ void __launch_bounds__(LINK_THREADS, 2) reduce_links(const __grid_constant__ LinkOrder order) { advance<true>(order); }
