/* How a group of threads moves or combines one fragment of a link. It is C++. */
#pragma once
#include "elements.h"
#include "link.h"
#include "moving.h"

enum { LOADS_IN_FLIGHT = 4 };

template <typename Word>
GPUMPI_INLINE void move_strided(const Piece *piece, i64 start, char *flat, int length, bool gather, int thread, int threads) {
    const int step = threads * sizeof(Word);
    for (int first = thread * sizeof(Word); first < length; first += LOADS_IN_FLIGHT * step) {
        Word values[LOADS_IN_FLIGHT], *places[LOADS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            i64 stretch;
            if (first + i * step >= length) break;
            Word *scattered = REACH(Word, locate(piece, start + first + i * step, &stretch), sizeof(Word));
            Word *packed = (Word *)(flat + first + i * step);
            values[i] = *(gather ? scattered : packed), places[i] = gather ? packed : scattered;
        }
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
            if (first + i * step < length) *places[i] = values[i];
    }
}

GPUMPI_INLINE void move_stretch(i64 address, char *flat, int length, bool gather, int thread, int threads) {
    char *array = REACH(char, address, length);
    move_contiguous(gather ? flat : array, gather ? array : flat, length, thread, threads);
}

/* A range of a message that has parts. */
__device__ __noinline__ void move_parts(const Piece *parts, int count, i64 offset, char *flat, int length, bool gather, int thread, int threads) {
    for (const Piece *part = part_at(parts, count, offset); length; part++) {
        i64 skip = offset - part->flat, start = part->start + skip;
        int taken = part->length - skip < length ? part->length - skip : length, bits = part->word | taken;
        if (!part->axes && !part->runs) move_stretch(part->base + start, flat, taken, gather, thread, threads);
        else if (bits % 16 == 0) move_strided<Wide>(part, start, flat, taken, gather, thread, threads);
        else if (bits % 8 == 0) move_strided<u64>(part, start, flat, taken, gather, thread, threads);
        else if (bits % 4 == 0) move_strided<unsigned>(part, start, flat, taken, gather, thread, threads);
        else if (bits % 2 == 0) move_strided<unsigned short>(part, start, flat, taken, gather, thread, threads);
        else move_strided<char>(part, start, flat, taken, gather, thread, threads);
        offset += taken, flat += taken, length -= taken;
    }
}

/* One fragment of every operand, combined in rank order. The operands' links follow each other. */
struct FragmentReduction {
    const LinkEnd *links;
    const Window *windows;
    int operands, operation, lanes, slot_size, lane, index;
    char *result;
    int length, thread, threads;

    template <typename Word> __device__ __forceinline__ Word load(int row, int at) const {
        if (row >= operands) return Word();
        i64 slot = slot_at(links[row].ring, lanes, slot_size, lane, windows[row].counts.fragments + index);
        return *REACH(Word, slot + at, sizeof(Word));
    }

    template <typename Element> __device__ __forceinline__ void on() const {
        typedef typename Element::Stored Stored;
        typedef Bundle<Stored> Word;
        Element element;
        for (int at = thread * sizeof(Word); at < length; at += threads * sizeof(Word)) {
            typename Element::Value totals[Word::COUNT];
            /* Three rows are always on their way, though the loop is not unrolled, which NVRTC would take long over. */
            Word word = load<Word>(0, at), second = load<Word>(1, at), third = load<Word>(2, at), fourth = load<Word>(3, at);
            for (int item = 0; item < Word::COUNT; item++) totals[item] = element.load(word.items[item]);
#pragma unroll 1
            for (int row = 1; row < operands; row++) {
                for (int item = 0; item < Word::COUNT; item++)
                    totals[item] = element.combine(operation, totals[item], element.load(second.items[item]));
                second = third, third = fourth, fourth = load<Word>(row + 3, at);
            }
            for (int item = 0; item < Word::COUNT; item++) word.items[item] = element.store(totals[item]);
            if (at + (int)sizeof(Word) <= length) *(Word *)(result + at) = word;
            else
                for (int item = 0; item < Word::COUNT; item++)
                    if (at + (item + 1) * (int)sizeof(Stored) <= length) ((Stored *)(result + at))[item] = word.items[item];
        }
    }
};

__device__ __noinline__ void reduce_fragment(int element, const FragmentReduction reduction) { with_element(element, reduction); }
