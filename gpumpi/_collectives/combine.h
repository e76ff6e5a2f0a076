/* The reduction kernel's work, done by the CPU. It follows kernels/elements.h, so that sums have the same bits. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "gpumpi/_device/kernels/reduction.h"

#pragma GCC push_options
#pragma GCC optimize("tree-vectorize", "vect-cost-model=dynamic", "fp-contract=off")

static inline float float_of(uint32_t bits) { return ((union { uint32_t bits; float value; }){bits}).value; }
static inline uint32_t bits_of(float value) { return ((union { float value; uint32_t bits; }){value}).bits; }

static inline float widen_f2(uint16_t stored) {
    uint32_t sign = (stored & 0x8000u) << 16, rest = (stored & 0x7fffu) << 13;
    return rest >= 0x0f800000u ? float_of(sign | rest | 0x7f800000u) : float_of(sign | rest) * 0x1p112f;
}

static inline uint16_t narrow_f2(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000u, size = bits_of(value) & 0x7fffffffu;
    if (size >= 0x477ff000u) return sign | (size > 0x7f800000u ? 0x7e00u : 0x7c00u);
    if (size < 0x38800000u) return sign | (bits_of(float_of(size) + 0.5f) - 0x3f000000u);
    return sign | (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
}

static inline float widen_bf2(uint16_t stored) { return float_of((uint32_t)stored << 16); }

static inline uint16_t narrow_bf2(float value) {
    return value != value ? 0x7fc0u : (bits_of(value) + 0x7fffu + (bits_of(value) >> 16 & 1)) >> 16;
}

#define FOR_EACH(operation, load, result)             \
    case operation:                                   \
        for (int i = 0; i < count; i++) {             \
            Value a = totals[i], b = load(items[i]);  \
            totals[i] = result;                       \
        }                                             \
        break;

#define INTEGER(load)                                                                                   \
    FOR_EACH(OP_SUM, load, (uint64_t)a + (uint64_t)b) FOR_EACH(OP_PROD, load, (uint64_t)a * (uint64_t)b) \
    FOR_EACH(OP_MIN, load, b < a ? b : a) FOR_EACH(OP_MAX, load, b > a ? b : a)                          \
    FOR_EACH(OP_LAND, load, a && b) FOR_EACH(OP_LOR, load, a || b) FOR_EACH(OP_LXOR, load, !a != !b)     \
    FOR_EACH(OP_BAND, load, a & b) FOR_EACH(OP_BOR, load, a | b) FOR_EACH(OP_BXOR, load, a ^ b)

#define REAL(load)                                               \
    FOR_EACH(OP_SUM, load, a + b) FOR_EACH(OP_PROD, load, a * b) \
    FOR_EACH(OP_MIN, load, b < a || b != b ? b : a) FOR_EACH(OP_MAX, load, b > a || b != b ? b : a)

#define COMPLEX(load)                                           \
    FOR_EACH(OP_SUM, load, ((Value){a.re + b.re, a.im + b.im})) \
    FOR_EACH(OP_PROD, load, ((Value){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}))

#define LOCATED(load)                                                                                   \
    FOR_EACH(OP_MINLOC, load, b.value < a.value || (b.value == a.value && b.index < a.index) ? b : a) \
    FOR_EACH(OP_MAXLOC, load, b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a)

#define PARTS(Type) struct { Type re; Type im; }
#define PAIR(Type) struct __attribute__((packed)) { Type value; int index; }

/* A tile's totals stay in the first-level cache. */
enum { TILE = 512 };

#define COMBINER(name, StoredType, ValueType, load, store, OPERATIONS)                                       \
    static void name(const Reduction *task) {                                                                \
        typedef StoredType Stored;                                                                           \
        typedef ValueType Value;                                                                             \
        Value totals[TILE];                                                                                  \
        Stored stored[TILE];                                                                                 \
        for (long long at = 0, left; (left = (task->length - at) / (long long)sizeof(Stored)) > 0; at += sizeof stored) { \
            const int count = left < TILE ? left : TILE;                                                     \
            for (int row = 0; row < task->rows; row++) {                                                     \
                const Stored *items = (const Stored *)(ROW_ADDRESS(task, inputs, row) + at);                 \
                if (!row) for (int i = 0; i < count; i++) totals[i] = load(items[i]);                        \
                else switch (task->operation) { OPERATIONS(load) }                                           \
                if (!task->prefixes && row + 1 < task->rows) continue;                                       \
                for (int i = 0; i < count; i++) stored[i] = store(totals[i]);                                \
                hand_out(task, row, at, row ? stored : items, count * sizeof(Stored));                       \
            }                                                                                                \
        }                                                                                                    \
    }

static inline void hand_out(const Reduction *task, int row, long long at, const void *result, size_t length) {
    for (int each = task->prefixes ? row : 0; each < (task->prefixes ? row + 1 : task->results); each++)
        if (ROW_ADDRESS(task, outputs, each)) memmove((void *)(ROW_ADDRESS(task, outputs, each) + at), result, length);
}

#define AS_STORED(name, Type, OPERATIONS) COMBINER(name, Type, Stored, , , OPERATIONS)

AS_STORED(of_i1, int8_t, INTEGER) AS_STORED(of_i2, int16_t, INTEGER) AS_STORED(of_i4, int32_t, INTEGER)
AS_STORED(of_i8, int64_t, INTEGER) AS_STORED(of_u1, uint8_t, INTEGER) AS_STORED(of_u2, uint16_t, INTEGER)
AS_STORED(of_u4, uint32_t, INTEGER) AS_STORED(of_u8, uint64_t, INTEGER)
COMBINER(of_f2, uint16_t, float, widen_f2, narrow_f2, REAL) COMBINER(of_bf2, uint16_t, float, widen_bf2, narrow_bf2, REAL)
AS_STORED(of_f4, float, REAL) AS_STORED(of_f8, double, REAL)
AS_STORED(of_c8, PARTS(float), COMPLEX) AS_STORED(of_c16, PARTS(double), COMPLEX)
AS_STORED(of_i2_pair, PAIR(short), LOCATED) AS_STORED(of_i4_pair, PAIR(int), LOCATED) AS_STORED(of_i8_pair, PAIR(long long), LOCATED)
AS_STORED(of_f4_pair, PAIR(float), LOCATED) AS_STORED(of_f8_pair, PAIR(double), LOCATED)

#pragma GCC pop_options

/* The task has no parts, and with `prefixes` an output is not the memory of a later row. */
static inline void combine_on_host(const Reduction *task) {
    static void (*const combiners[])(const Reduction *) = {
        of_i1, of_i2, of_i4, of_i8, of_u1, of_u2, of_u4, of_u8, of_f2, of_bf2, of_f4, of_f8, of_c8, of_c16,
        of_i2_pair, of_i4_pair, of_i8_pair, of_f4_pair, of_f8_pair};
    combiners[task->element](task);
}
