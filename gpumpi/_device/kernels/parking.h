/* A launch that waits for a late peer holds one block of the GPU. It is C++.
 *
 * Blocks that spin keep other kernels off their multiprocessors, and under MPS those may be the late peer's own. So a
 * block that has waited long parks its lane and ends. Only the first to do so stays, as the keeper: it serves the parked
 * lanes in turn. That is slow, so a long transfer has a second launch, to which the keeper hands on once the peers have come. */
#pragma once
#include "lane.h"

struct Parking : Lane {
    /* Whether this block stays. It counts a lane before the keeper can take that. */
    METHOD bool stays(bool keeps, bool parks) const {
        unsigned *count = &memories()->parked_lanes;
        if (!keeps) return !atomicAdd(count, 1);
        if (order.hands_on && (!parks || block().hands_on)) return false;
        return parks || atomicAdd(count, ~0u) > 1;
    }

    /* The second launch's keeper must leave a lane alone whose own block has yet to start. */
    METHOD unsigned parked() const { return order.hands_on ? LANE_HANDED_ON : LANE_PARKED; }

    METHOD int claim_parked() const {
        for (int next = number;;) {
            let_others_run();
            next = (next + 1) % gridDim.x;
            if (atomicCAS(&memories()[next].state, parked(), LANE_RUNNING) == parked()) return next;
        }
    }

    /* Lets go of the lane. Returns the one that the block is to serve next, or a negative number. */
    METHOD int move_on(bool keeps) const {
        const bool parks = block().parks;
        if (!parks && !keeps) {
            if (threadIdx.x == 0) memory().state = block().stopped ? LANE_ABORTED : order.suspends;
            return -1;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            const bool goes_on = stays(keeps, parks);
            __threadfence();
            atomicExch(&memory().state, parks ? parked() : block().stopped ? LANE_ABORTED : order.suspends);
            if (keeps && !goes_on && order.hands_on) atomicExch(&memories()->parked_lanes, 0);
            block().next_lane = goes_on ? claim_parked() : -1;
            __threadfence();
        }
        __syncthreads();
        return block().next_lane;
    }
};
