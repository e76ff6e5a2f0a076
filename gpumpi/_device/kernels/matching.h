/* Plans a round from whatever has arrived, by MPI's rules of matching, and reports faults and waits. It is C++. */
#pragma once
#include "lane.h"

/* A lane that has found nothing to do so often reports its wait, and looks for the abort flag. */
enum { IDLE_ROUNDS = 256, NO_CEILING = 0x7fffffff };

GPUMPI_INLINE unsigned low_bits(unsigned count) { return count < 32 ? (1u << count) - 1 : ~0u; }
GPUMPI_INLINE unsigned leading_run(unsigned bits) { return ~bits ? __ffs(~bits) - 1 : 32; }

struct Matching : Lane {
    METHOD i64 stripe(int index, i64 size) const { return stripe_of(size, links[transfers()[index].link].lane_bits); }
    METHOD unsigned fragments_of(int index, i64 size) const { return fragments_in(stripe(index, size), links[transfers()[index].link].slot_size); }

    /* From where the last launch has left each transfer, from a step of the in-order course, or from where it was parked. */
    METHOD void take_over(int step, bool parked) const {
        if (threadIdx.x == 0) block() = Block{0, 0, NO_CEILING, false, false, parked || order.resumes};
        if (threadIdx.x == 0 && parked) block().counted = memory().counted, block().all_count = memory().all_count;
        EACH(i, order.links) {
            windows()[i].moved = 0, windows()[i].unfinished = serves(links[i]);
            if (parked) windows()[i].source = memory().source[i];
        }
        __syncthreads();
        EACH(i, order.transfers) {
            const Advance advance = advances()[i] = parked ? memory().saved[i] : first_advance(transfers()[i], step);
            if (transfers()[i].roles & AWAITED && advance.done < advance.fragments) atomicAdd(&block().awaited, 1);
        }
        __syncthreads();
    }

    METHOD Advance first_advance(const Transfer &transfer, int step) const {
        if (!serves(links[transfer.link])) return Advance{};
        bool sends = links[transfer.link].sends;
        int fragments = fragments_in(transfer.stripe, links[transfer.link].slot_size);
        int done = least((step - !sends) * order.width - transfer.position, fragments);
        Advance advance = {-1, 1, 0, 0, 0, 0};
        if (transfer.resumes >= 0) advance = memory().saved[transfer.resumes];
        else if (sends || done > 0) advance.size = transfer.length, advance.fragments = fragments, advance.done = done > 0 ? done : 0;
        Window &window = windows()[transfer.link];
        if (sends && window.source) advance.fragments++; /* the last stands for the end of the read */
        /* The in-order course takes the address before it knows that the message is of the right size. */
        if (advance.size < 0 && links[transfer.link].collective) window.source = transfer.source;
        return advance;
    }

    METHOD void fail(int fault, const Transfer &transfer, const Header &header) const {
        QueueStatus &report = status();
        if (report.fault || report.abort) return; /* an aborted launch leaves its messages to the next */
        report.peer = links[transfer.link].peer, report.tag = transfer.tag, report.length = transfer.length;
        report.sent_tag = (int)header.label, report.sent_length = size_in(header.size);
        __threadfence_system();
        report.fault = fault;
    }

    /* The lane takes no further launch, which would pass a wrong part of the result on to ranks that cannot tell. */
    METHOD void disagree(const Transfer &transfer, const Header &header) const {
        fail(DISAGREEMENT, transfer, header);
        __threadfence_system();
        if (!status().abort) status().abort = DISAGREED;
        block().stopped = true;
    }

    /* Returns whether this thread has seen anything that could be moved. */
    METHOD bool poll() const {
        bool lively = false;
        /* A thread for each word of a header, since one thread's acquiring loads would wait for each other. */
        EACH(i, order.links << order.window_bits << 1) {
            int link = i >> 1 >> order.window_bits, entry = i >> 1 & low_bits(order.window_bits);
            Window &window = windows()[link];
            if (!window.unfinished) continue;
            if (!links[link].sends) {
                u64 word = ((u64 *)headers())[i] = load_acquire(header_of(links[link], window.counts.fragments + entry) + i % 2);
                if (!is_of_lap(word, window.counts.fragments + entry)) continue;
                atomicOr(&window.arrived[i % 2], 1u << entry);
                lively = true;
            } else if (!entry && i % 2 == 0) {
                window.counts.acknowledged = load_acquire(ack_of(links[link]));
                lively |= room(window) > 0;
            }
        }
        return lively;
    }

    METHOD void plan_send(int index) const {
        const LinkEnd &link = links[transfers()[index].link];
        const Window &window = windows()[transfers()[index].link];
        Advance &advance = advances()[index];
        unsigned left = advance.fragments - advance.done - (window.source != 0);
        if (!left && room(window) == SLOTS) advance.done++, atomicAdd(&block().awaited, ~0u);
        u64 before = 0;
        for (int i = link.first; i < index; i++) before += advances()[i].fragments - advances()[i].done;
        /* A long message goes by halves of the ring, so that both ends are always at work. */
        unsigned most = least(least(room(window), 1u << order.window_bits), link.fragments > SLOTS ? SLOTS / 2 : SLOTS);
        if (before < most) advance.entry = before, advance.taken = least(most - before, left);
        if (transfers()[index].roles & LEADS) atomicMin(&block().ceiling, advance.done);
    }

    /* The entry of the window at which a receive's message starts, by MPI's rule: the first that accepts it gets it. */
    METHOD int match(int index, unsigned arrived) const {
        const Transfer &receive = transfers()[index];
        const LinkEnd &link = links[receive.link];
        const Header *window = headers() + (receive.link << order.window_bits);
        unsigned candidates = 0, rivals = 0;
        int tag = receive.tag;
        if (link.mixes_tags) arrived = least(arrived, 1), tag = (int)window[0].label;
        for (unsigned i = 0; i < arrived; i++)
            candidates |= (unsigned)(window[i].label & OPENS_MESSAGE && accepts(receive, (int)window[i].label)) << i;
        if (!candidates) return -1;
        for (int i = link.first; i < index; i++) rivals += (advances()[i].size < 0) & accepts(transfers()[i], tag);
        for (; rivals && candidates; rivals--) candidates &= candidates - 1;
        return __ffs(candidates) - 1;
    }

    METHOD void plan_receive(int index) const {
        const Transfer &receive = transfers()[index];
        Window &window = windows()[receive.link];
        Advance &advance = advances()[index];
        unsigned arrived = leading_run(window.arrived[0] & window.arrived[1]);
        int entry = advance.size < 0 ? match(index, arrived) : 0;
        if (!arrived && receive.roles & AWAITED) block().silent = true;
        if (entry >= 0) {
            advance.entry = entry;
            if (advance.size < 0) {
                i64 size = size_in(opening(index).size);
                advance.fragments = fragments_of(index, size);
                if (opening(index).label & READ_DIRECTLY && size == receive.length) take_source(window, entry);
            }
            advance.taken = least(arrived - entry, advance.fragments - advance.done);
            atomicOr(&window.claimed, low_bits(advance.taken) << entry);
        }
        if (receive.roles & OPERAND && !advance.discards && advance.done + advance.taken < advance.fragments)
            atomicMin(&block().ceiling, advance.done + advance.taken);
    }

    /* Of the receives that the launch waits for, the first that has no message takes one that nobody wants. */
    METHOD bool takes_stray(int index) const {
        const Window &window = windows()[transfers()[index].link];
        if (window.claimed & 1 || !(window.arrived[0] & window.arrived[1] & 1)) return false;
        int first = links[transfers()[index].link].first;
        while (first <= index && !(transfers()[first].roles & AWAITED && advances()[first].size < 0)) first++;
        return first == index;
    }

    /* A ring is emptied in its order, so a claim stands only if all entries before it are claimed too. */
    METHOD void confirm_receive(int index) const {
        const Transfer &receive = transfers()[index];
        Advance &advance = advances()[index];
        if (advance.entry >= leading_run(windows()[receive.link].claimed)) advance.taken = 0;
        if (advance.size < 0 && takes_stray(index)) advance.discards = true, advance.entry = 0, advance.taken = 1;
        if (receive.roles & (OPERAND | TRAILS) && !advance.discards)
            advance.taken = least(advance.taken, block().ceiling > advance.done ? block().ceiling - advance.done : 0);
    }

    METHOD const Header &opening(int index) const {
        return headers()[(transfers()[index].link << order.window_bits) + advances()[index].entry];
    }

    METHOD void plan() const {
        EACH(i, order.transfers) {
            advances()[i].taken = 0;
            if (advances()[i].done < advances()[i].fragments) links[transfers()[i].link].sends ? plan_send(i) : plan_receive(i);
        }
        EACH(i, order.links) windows()[i].unfinished = false;
        __syncthreads();
        EACH(i, order.transfers) {
            const Transfer &transfer = transfers()[i];
            Advance &advance = advances()[i];
            if (advance.done == advance.fragments) continue;
            if (!links[transfer.link].sends) confirm_receive(i);
            if (advance.discards || advance.done + advance.taken < advance.fragments) windows()[transfer.link].unfinished = true;
            if (!advance.taken) continue;
            atomicAdd(&windows()[transfer.link].moved, advance.taken);
            block().moves = true;
        }
        __syncthreads();
        /* A thread for each fragment that a transfer might have taken. */
        EACH(i, order.transfers << order.window_bits) {
            int index = i >> order.window_bits, k = i & low_bits(order.window_bits);
            const Advance &advance = advances()[index];
            if (k >= advance.taken || advance.discards) continue;
            i64 size = advance.size < 0 ? size_in(opening(index).size) : advance.size;
            add_work(index, size, stripe(index, size), advance.done + k, advance.entry + k, advance.entry + k + 1 == room(windows()[transfers()[index].link]));
        }
        __syncthreads();
    }

    METHOD void commit_match(int index) const {
        const Transfer &receive = transfers()[index];
        const Header &header = opening(index);
        Advance &advance = advances()[index];
        advance.size = size_in(header.size), advance.fragments = fragments_of(index, advance.size);
        if (number) return;
        if (links[receive.link].collective) {
            if (advance.discards || advance.size != receive.length) disagree(receive, header);
        } else if (advance.discards || advance.size > receive.length) fail(advance.discards ? WRONG_TAG : TOO_LONG, receive, header);
    }

    /* It follows `end_round`. */
    METHOD void commit() const {
        EACH(i, order.transfers) {
            Advance &advance = advances()[i];
            if (!advance.taken) continue;
            if (advance.size < 0) commit_match(i);
            advance.done += advance.taken;
            if (advance.done == advance.fragments && transfers()[i].roles & AWAITED) atomicAdd(&block().awaited, ~0u);
        }
        if (threadIdx.x == 0 && block().moves) withdraw_wait(), block().hands_on = order.hands_on && !block().silent;
        if (threadIdx.x == 0) block().ceiling = NO_CEILING, block().moves = block().silent = false;
        __syncthreads();
    }

    /* Tells the host what the lane waits for, and asks whether it is to go on. */
    METHOD void report_wait() const {
        Wait &wait = status().waits[number];
        int chosen = -1;
        for (int i = order.transfers - 1; i >= 0; i--) {
            bool held_by_others = windows()[transfers()[i].link].arrived[0] & 1;
            if (transfers()[i].roles & AWAITED && advances()[i].done < advances()[i].fragments && (chosen < 0 || !held_by_others)) chosen = i;
        }
        if (chosen >= 0) {
            const LinkEnd &link = links[transfers()[chosen].link];
            u64 serial = 1;
            for (int i = 0; i < order.links; i++) serial += windows()[i].counts.fragments;
            wait = Wait{link.peer, transfers()[chosen].tag, link.sends, link.collective, serial, clock64()};
            block().reported = true;
        }
        block().stopped = status().abort;
    }

    METHOD void withdraw_wait() const {
        if (block().reported) *(volatile u64 *)&status().waits[number].serial = 0;
        block().reported = false;
    }

    /* A peer's lane may need this one's other transfers while another lane keeps the launch alive. If this one left
     * them, each rank could have a lane that has gone and one that waits. So they advance until every lane has finished. */
    METHOD bool has_finished() const {
        if (block().awaited || !order.suspends) return !block().awaited;
        bool all_have = false;
        if (threadIdx.x == 0) {
            unsigned *count = &memories()->finished_lanes;
            if (!block().counted) block().counted = true, block().all_count = (atomicAdd(count, 1) / gridDim.x + 1) * gridDim.x;
            all_have = (int)(*(volatile unsigned *)count - block().all_count) >= 0;
        }
        return __syncthreads_or(all_have);
    }

    /* Plans the next round in which anything moves. False if the lane has finished, or is to be parked. */
    METHOD bool find_work(bool first, bool keeps) const {
        if (!first && order.waits && has_finished()) return false;
        for (unsigned idle = 1; !keeps || !block().hands_on; idle++, let_others_run()) {
            if (threadIdx.x == 0 && idle % IDLE_ROUNDS == 0) report_wait();
            if (__syncthreads_or(poll() || (threadIdx.x == 0 && block().stopped))) {
                if (block().stopped) return false;
                plan();
                if (block().moves) return true;
                end_round(), commit();
            }
            if (!order.waits || has_finished()) return false;
            if (keeps || idle >= order.timeout) break;
        }
        if (threadIdx.x == 0) report_wait(), block().parks = !block().stopped;
        return false;
    }

    METHOD void leave() const {
        __syncthreads();
        if (order.suspends || block().parks) EACH(i, order.transfers) memory().saved[i] = advances()[i];
        if (block().parks) EACH(i, order.links) memory().source[i] = windows()[i].source;
        if (threadIdx.x) return;
        memory().counted = block().counted, memory().all_count = block().all_count;
        if (!order.waits && !number && block().awaited) report_wait();
        if (!block().awaited || block().stopped) withdraw_wait();
        if (!order.waits && !number && (!block().awaited || block().stopped)) status().wake = 1;
    }
};
