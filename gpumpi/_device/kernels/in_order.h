/* Plans a round by what the host expects: each message comes in its turn, and fills its buffer. It is C++.
 *
 * Step s sends the s-th window of every link, and receives the window before. A fragment's plan is made while its
 * thread waits, so little is left to do once it is there. Anything unexpected, a long wait included, ends this course. */
#pragma once
#include "lane.h"

enum { MOST_POLLS = 256 };

struct InOrder : Lane {
    METHOD int transfer_at(const LinkEnd &link, int position) const {
        if (link.fragments == link.count) return link.first + position;
        int first = link.first;
        for (int count = link.count, half; count > 1; count -= half)
            if (transfers()[first + (half = count / 2)].position <= position) first += half;
        return first;
    }

    METHOD bool await_room(const LinkEnd &link, Window &window, int count) const {
        for (int polls = 0; room(window) < count; polls++, let_others_run()) {
            if (polls == MOST_POLLS) return false;
            window.counts.acknowledged = load_acquire(ack_of(link));
        }
        return true;
    }

    METHOD bool await_word(const LinkEnd &link, int entry, int half, const Transfer &receive) const {
        Window &window = windows()[receive.link];
        u64 fragment = window.counts.fragments + entry, word;
        const volatile i64 *address = header_of(link, fragment) + half;
        for (int polls = 0; !is_of_lap(word = load_acquire(address), fragment); polls++, let_others_run())
            if (polls == MOST_POLLS) return false;
        if (half && word & READ_DIRECTLY) take_source(window, entry);
        return half ? accepts(receive, (int)word) : size_in(word) == receive.length;
    }

    /* A thread for each word of a header, since one thread's acquiring loads would wait for each other. */
    METHOD bool plan(int step) const {
        bool as_expected = true;
        EACH(i, order.links << order.window_bits << 1) {
            int index = i >> 1 >> order.window_bits, entry = i >> 1 & (1 << order.window_bits) - 1, half = i & 1;
            const LinkEnd &link = links[index];
            int first = (step - !link.sends) * order.width, count = least(fragments_on(link) - first, order.width);
            if (first < 0 || entry >= count || !as_expected) continue;
            Window &window = windows()[index];
            int number = transfer_at(link, first + entry);
            const Transfer &transfer = transfers()[number];
            if (!half) add_work(number, transfer.length, transfer.stripe, first + entry - transfer.position, entry, false);
            if (!half && !entry) window.moved = count;
            if (!link.sends) as_expected = await_word(link, entry, half, transfer);
            else if (half && !entry) as_expected = await_room(link, window, count);
        }
        return !__syncthreads_or(!as_expected);
    }

    /* After the last step. What follows the launch may change an array that its peers read, so they must be done with it. */
    METHOD bool await_readers() const {
        bool as_expected = true;
        EACH(index, order.links) {
            Window &window = windows()[index];
            if (links[index].sends && window.source) as_expected = as_expected && await_room(links[index], window, SLOTS + window.moved);
        }
        return !__syncthreads_or(!as_expected);
    }
};
