/* How a warp moves or combines a range of one fragment of a link. It is C++.
 *
 * Everything here is inlined at one place each: a call would save and restore dozens of registers. Values that are
 * loaded under a condition start as zeros, or the compiler would keep their registers throughout the kernel. */
#pragma once
#include "elements.h"
#include "link.h"
#include "moving.h"

enum { WIDE_LOADS = 6, STRIDED_LOADS = 3 }; /* that a thread has in flight */
enum { SUMMED_WORDS = 3 };                  /* of each of two rows, likewise */

/* The array's side is a streaming access, which leaves the cache first, so that the rings stay there. */
GPUMPI_INLINE void move_stretch(i64 address, char *flat, int length, bool gather, int thread, int threads) {
    char *array = REACH(char, address, length);
    if ((address | (i64)flat | length) % 16) return move_contiguous(gather ? flat : array, gather ? array : flat, length, thread, threads);
    ulonglong2 *outer = (ulonglong2 *)array + thread, *inner = (ulonglong2 *)flat + thread;
#pragma unroll 1
    for (int left = length / 16 - thread; left > 0; left -= WIDE_LOADS * threads) {
        ulonglong2 values[WIDE_LOADS] = {};
#pragma unroll
        for (int i = 0; i < WIDE_LOADS; i++)
            if (i * threads < left) values[i] = __ldcs((gather ? outer : inner) + i * threads);
#pragma unroll
        for (int i = 0; i < WIDE_LOADS; i++) {
            if (i * threads < left && gather) inner[i * threads] = values[i];
            if (i * threads < left && !gather) __stcs(outer + i * threads, values[i]);
        }
        outer += WIDE_LOADS * threads, inner += WIDE_LOADS * threads;
    }
}

template <typename Layout> GPUMPI_INLINE i64 regular_address(const Layout &piece, unsigned at) {
    unsigned block = piece.block, shape = piece.shape[0], element = at / block, outer = element / shape;
    return piece.base + (at - element * block) + (element - outer * shape) * piece.strides[0] + outer * piece.strides[1];
}

/* It takes a copy of the piece, whose fields then stay in registers. */
template <typename Word>
GPUMPI_INLINE void move_regular(const Piece piece, unsigned start, char *flat, int length, bool gather, int thread, int threads) {
    const int step = threads * sizeof(Word);
#pragma unroll 1
    for (int first = thread * sizeof(Word); first < length; first += STRIDED_LOADS * step) {
        Word values[STRIDED_LOADS] = {}, *places[STRIDED_LOADS] = {};
#pragma unroll
        for (int i = 0; i < STRIDED_LOADS; i++) {
            i64 address = regular_address(piece, start + first + i * step);
            if (first + i * step >= length) continue;
            Word *scattered = REACH(Word, address, sizeof(Word)), *packed = (Word *)(flat + first + i * step);
            values[i] = *(gather ? scattered : packed), places[i] = gather ? packed : scattered;
        }
#pragma unroll
        for (int i = 0; i < STRIDED_LOADS; i++)
            if (first + i * step < length) *places[i] = values[i];
    }
}

GPUMPI_INLINE void move_word(char *to, const char *from, int word) {
    if (word == 16) *(Wide *)to = *(const Wide *)from;
    else if (word == 8) *(u64 *)to = *(const u64 *)from;
    else if (word == 4) *(unsigned *)to = *(const unsigned *)from;
    else if (word == 2) *(short *)to = *(const short *)from;
    else *to = *from;
}

GPUMPI_INLINE void move_strided(const Piece *piece, i64 start, char *flat, int length, bool gather, int thread, int threads) {
    int bits = piece->word | length, word = bits & -bits;
    bool regular = is_regular(piece);
    if (regular && word >= 8) move_regular<u64>(*piece, start, flat, length, gather, thread, threads);
    else if (regular && word == 4) move_regular<unsigned>(*piece, start, flat, length, gather, thread, threads);
    else
#pragma unroll 1
        for (int at = thread * word; at < length; at += threads * word) {
            i64 stretch;
            char *scattered = REACH(char, locate(piece, start + at, &stretch), word);
            move_word(gather ? flat + at : scattered, gather ? scattered : flat + at, word);
        }
}

/* `place` is an address, or else an offset in the message that the parts make up. */
GPUMPI_INLINE void move_range(const Piece *parts, int count, i64 place, char *flat, int length, bool gather, int thread, int threads) {
    const Piece *part = count ? part_at(parts, count, place) : nullptr;
#pragma unroll 1
    for (int taken = length; length; place += taken, flat += taken, length -= taken) {
        i64 address = place;
        if (count) {
            const Piece *piece = part++;
            i64 skip = place - piece->flat;
            taken = piece->length - skip < length ? piece->length - skip : length, address = piece->base + piece->start + skip;
            if (piece->axes || piece->runs) {
                move_strided(piece, piece->start + skip, flat, taken, gather, thread, threads);
                continue;
            }
        }
        move_stretch(address, flat, taken, gather, thread, threads);
    }
}

/* A bundle that has not been taken apart yet, which would take a register for each of its elements. */
template <int BYTES, bool = 16 % BYTES == 0> struct Packed {
    short halves[BYTES / 2];
};
template <int BYTES> struct alignas(BYTES) Packed<BYTES, true> {
    unsigned words[BYTES / 4];
};

template <typename Type> constexpr bool is_real = false;
template <> constexpr bool is_real<float> = true;
template <> constexpr bool is_real<double> = true;

/* The same range of every operand, combined in rank order. The operands' windows follow each other. */
struct RangeReduction {
    const Window *windows;
    int operands, operation, pitch, entry, skip;
    i64 offset; /* of the range in the message */
    char *result;
    int length, thread, threads;
    const float &divisor; /* a copy would hold a register throughout */

    __device__ __forceinline__ const char *row(int index) const {
        const Window &window = windows[index];
        i64 slot = window.slots + ((unsigned)window.counts.fragments + entry) % SLOTS * pitch + skip;
        return REACH(char, window.source ? window.source + offset : slot, length);
    }

    /* A thread goes through every row of one of its words, and then through those of the next. */
    struct Cursor {
        int at, index;
    };

    template <int BYTES> __device__ __forceinline__ void advance(Cursor &cursor) const {
        if (++cursor.index == operands) cursor = {cursor.at + threads * BYTES, 0};
    }

    template <int BYTES> __device__ __forceinline__ Packed<BYTES> load(Cursor &cursor) const {
        Packed<BYTES> word = cursor.at < length ? *(const Packed<BYTES> *)(row(cursor.index) + cursor.at) : Packed<BYTES>{};
        return advance<BYTES>(cursor), word;
    }

    /* A sum of floats or doubles needs far fewer instructions, and has more loads in flight, with several words of two rows at a
     * time. Returns the bytes that it has summed, which are whole batches of all threads. */
    template <typename Type> __device__ __forceinline__ int sum_batches() const {
        typedef Bundle<Type> Word;
        const int batch = SUMMED_WORDS * sizeof(Word) * threads, end = length - length % batch;
#pragma unroll 1
        for (int at = thread * sizeof(Word); at < end; at += batch) {
            Word totals[SUMMED_WORDS] = {};
#pragma unroll 1
            for (int index = 0; index < operands; index += 2) {
                const bool has_second = index + 1 < operands;
                const Word *first = (const Word *)(row(index) + at), *second = (const Word *)(row(index + has_second) + at);
                Word firsts[SUMMED_WORDS], seconds[SUMMED_WORDS];
                for (int i = 0; i < SUMMED_WORDS; i++) firsts[i] = first[i * threads], seconds[i] = second[i * threads];
                for (int i = 0; i < SUMMED_WORDS; i++)
                    for (int item = 0; item < Word::COUNT; item++) {
                        Type &total = totals[i].items[item];
                        total = index ? total + firsts[i].items[item] : firsts[i].items[item];
                        if (has_second) total += seconds[i].items[item];
                    }
            }
            for (int i = 0; i < SUMMED_WORDS; i++) {
                if (divisor)
                    for (int item = 0; item < Word::COUNT; item++) totals[i].items[item] = divided(totals[i].items[item], divisor);
                ((Word *)(result + at))[i * threads] = totals[i];
            }
        }
        return end;
    }

    template <typename Element> __device__ __forceinline__ void on() const {
        typedef typename Element::Stored Stored;
        int summed = 0;
        if constexpr (is_real<Stored>) summed = operation == OP_SUM ? sum_batches<Stored>() : 0;
        /* Short integers and bytes go four at a time. Sixteen would spill registers, and double the time to compile. */
        typedef Bundle<Stored, sizeof(typename Element::Value) < 4 || sizeof(Stored) == 1 ? 4 * sizeof(Stored) : 16> Word;
        enum { BYTES = sizeof(Word) };
        Element element;
        typename Element::Value totals[Word::COUNT] = {};
#pragma unroll 1
        for (Cursor now = {summed + thread * BYTES, 0}, ahead = now; now.at < length;) {
            /* Four loads are in flight, though the loop over them is not unrolled, which NVRTC would take long over. */
            auto first = load<BYTES>(ahead), second = load<BYTES>(ahead), third = load<BYTES>(ahead), fourth = load<BYTES>(ahead);
#pragma unroll 1
            for (int turn = 0; turn < 4 && now.at < length; turn++, advance<BYTES>(now)) {
                Word word = with_bits_of<Word>(first);
                first = second, second = third, third = fourth;
                typename Element::Value values[Word::COUNT];
                for (int item = 0; item < Word::COUNT; item++) values[item] = element.load(word.items[item]);
                /* Any other operation costs an indirect branch for each element, which takes longer than the loads. */
                if (!now.index)
                    for (int item = 0; item < Word::COUNT; item++) totals[item] = values[item];
                else if (operation == OP_SUM)
                    for (int item = 0; item < Word::COUNT; item++) totals[item] = element.combine(OP_SUM, totals[item], values[item]);
                else
                    for (int item = 0; item < Word::COUNT; item++) totals[item] = element.combine(operation, totals[item], values[item]);
                if (now.index + 1 < operands) continue;
                if (divisor)
                    for (int item = 0; item < Word::COUNT; item++) totals[item] = divided(totals[item], divisor);
                for (int item = 0; item < Word::COUNT; item++) word.items[item] = element.store(totals[item]);
                if (now.at + BYTES <= length) *(Word *)(result + now.at) = word;
                else
                    for (int item = 0; item < Word::COUNT; item++)
                        if (now.at + (item + 1) * (int)sizeof(Stored) <= length) ((Stored *)(result + now.at))[item] = word.items[item];
            }
        }
    }
};
