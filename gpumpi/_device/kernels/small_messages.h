/* The in-order course of a launch of a few short transfers, of which each gets a warp to itself. It is C++.
 *
 * Such a launch takes as long as its chain of dependent instructions, so it makes no plan, and reads its table straight
 * from the kernel's argument. That takes about two microseconds off each launch. */
#pragma once
#include "in_order.h"

#define EACH_WARP(index) _Pragma("unroll 1") for (int index = threadIdx.x / WARP; index < order.transfers; index += blockDim.x / WARP)

struct SmallMessages : InOrder {
    METHOD const LinkEnd &end(int link) const { return ((const LinkEnd *)order.words)[link]; }
    METHOD const Transfer &transfer(int index) const { return ((const Transfer *)&end(order.links))[index]; }
    METHOD int length_of(const Transfer &each) const {
        int left = (int)each.length - blockIdx.x * (int)each.stripe;
        return left < 0 ? 0 : least(left, each.stripe);
    }
    METHOD i64 received_at(const Window &window, const Transfer &each) const {
        return window.source ? window.source + blockIdx.x * (int)each.stripe : slot_of(window, each.position);
    }

    /* `find_slot` is asked only once the array's loads are on their way. With 0 it calls a gather off. */
    template <typename Word, bool GATHER, typename FindSlot> METHOD void move_words(const Transfer &each, FindSlot find_slot) const {
        const Piece &piece = ((const Piece *)&transfer(order.transfers))[each.first_part];
        const int length = length_of(each), start = blockIdx.x * (int)each.stripe, step = WARP * sizeof(Word);
        auto place = [&](int at) {
            return REACH(Word, each.parts ? regular_address(piece, piece.start + start + at) : each.address + start + at, sizeof(Word));
        };
#pragma unroll 1
        for (int first = threadIdx.x % WARP * sizeof(Word); first < length; first += SMALL_LOADS * step) {
            Word values[SMALL_LOADS] = {};
#pragma unroll
            for (int i = 0, at = first; i < SMALL_LOADS; i++, at += step) {
                if (at >= length) break;
                values[i] = GATHER ? *place(at) : *REACH(Word, find_slot() + at, sizeof(Word));
            }
            if (GATHER && !find_slot()) return;
#pragma unroll
            for (int i = 0, at = first; i < SMALL_LOADS; i++, at += step) {
                if (at >= length) break;
                *(GATHER ? REACH(Word, find_slot() + at, sizeof(Word)) : place(at)) = values[i];
            }
        }
    }

    template <bool GATHER, typename FindSlot> METHOD void move_stripe(const Transfer &each, FindSlot find_slot) const {
        if (each.word == 16) move_words<ulonglong2, GATHER>(each, find_slot);
        else if (each.word == 8) move_words<u64, GATHER>(each, find_slot);
        else move_words<unsigned, GATHER>(each, find_slot);
    }

    /* Sets the windows up, and fills the sends' slots. False if this thread has found a ring that may be full. */
    METHOD bool fill(bool &is_taken) const {
        bool has_room = true;
        EACH_WARP(index) {
            const Transfer &each = transfer(index);
            const LinkEnd &link = end(each.link);
            const Counts *counts = &counts_of(link);
            i64 slots = slot_at(&link, blockIdx.x, 0);
            await_kernel_ahead();
            if (!index && threadIdx.x == 0) is_taken = !claim();
            const Window window = {*counts, slots, serves(link) ? each.source : 0, {0, 0}, 0, 0, 0, link.slot_size + SLOT_PREFIX};
            if (link.sends && !(each.roles & HOLLOW))
                move_stripe<true>(each, [&] { return room(window) < link.fragments ? 0 : slot_of(window, each.position); });
            if (!each.position && threadIdx.x % WARP == 0) windows()[each.link] = window;
            has_room &= !link.sends || room(window) >= fragments_on(link);
        }
        return has_room;
    }

    /* Announces the sends. Returns whether every receive's message is there, as expected. */
    METHOD bool meet() const {
        bool as_expected = true;
        if (!order.receives) let_next_kernel_start();
        EACH_WARP(index) {
            const Transfer &each = transfer(index);
            const LinkEnd &link = end(each.link);
            u64 fragment = windows()[each.link].counts.fragments + each.position, length = each.roles & HOLLOW ? 0 : length_of(each);
            for (int half = threadIdx.x % WARP; half < 2 && link.sends && serves(link); half += WARP) {
                volatile i64 *word = header_of(link, fragment) + half;
                i64 value = lap_of(fragment) | (half ? OPENS_MESSAGE | length << 32 | (unsigned)each.tag : each.length);
                if (length) release_fence();
                *word = value;
                /* Or else a later launch would take its ring for full, and a slower course. */
                if (!half && room(windows()[each.link]) < SLOTS / 2) counts_of(link).acknowledged = load_acquire(ack_of(link));
            }
        }
        EACH_WARP(index) {
            const Transfer &each = transfer(index);
            for (int half = threadIdx.x % WARP; half < 2 && !end(each.link).sends && serves(end(each.link)); half += WARP)
                as_expected = as_expected && await_word(end(each.link), each.position, half, each);
        }
        return !__syncthreads_or(!as_expected);
    }

    /* The whole block combines the operands, an element for each thread. */
    template <typename Element> METHOD void on() const {
        typedef typename Element::Stored Stored;
        if (sizeof(Stored) != 4 && sizeof(Stored) != 8) return;
        const Transfer &result = transfer(order.result);
        const int own = order.result - order.first_operand, start = blockIdx.x * (int)result.stripe;
        Element element;
        EACH(item, length_of(result) / (int)sizeof(Stored)) {
            auto load = [&](int row) {
                if (row >= order.operands) return Stored();
                return *REACH(Stored, received_at(windows()[result.link - own + row], result) + item * sizeof(Stored), sizeof(Stored));
            };
            Stored first = load(0), second = load(1), third = load(2), fourth = load(3);
            typename Element::Value total = element.load(first);
#pragma unroll 1
            for (int row = 1; row < order.operands; row++) {
                total = element.combine(order.operation, total, element.load(second));
                second = third, third = fourth, fourth = load(row + 3);
            }
            if (order.divisor) total = divided(total, order.divisor);
            *REACH(Stored, result.address + start + item * sizeof(Stored), sizeof(Stored)) = element.store(total);
        }
    }

    template <bool REDUCES> METHOD void finish() const {
        let_next_kernel_start();
        if (REDUCES) with_element(order.element, *this);
        else EACH_WARP(index) {
            const Transfer &each = transfer(index);
            i64 slot = received_at(windows()[each.link], each);
            if (!end(each.link).sends) move_stripe<false>(each, [&] { return slot; });
        }
        if (order.receives) __syncthreads();
        EACH_FROM_LAST(index, order.links) {
            if (!serves(end(index))) continue;
            u64 fragments = windows()[index].counts.fragments + end(index).fragments;
            if (!end(index).sends) *ack_of(end(index)) = fragments;
            counts_of(end(index)).fragments = fragments;
        }
    }

    /* Before another course takes over. */
    METHOD void count_sends() const {
        EACH(index, order.links) windows()[index].counts.fragments += end(index).sends ? fragments_on(end(index)) : 0;
    }
};
