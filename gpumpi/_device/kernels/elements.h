// How each kind of element is loaded, combined and stored, for every kernel that reduces. It is C++.
#pragma once
#include "reduction.h"

template <typename To, typename From> __device__ To with_bits_of(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

// Each kind of element says how it is `Stored`, in what `Value` it accumulates, and how two of those `combine`.
template <typename Type> struct AsStored {
    typedef Type Stored;
    typedef Type Value;
    __device__ Value load(Stored stored) { return stored; }
    __device__ Stored store(Value value) { return value; }
};

template <typename Type> struct Integer : AsStored<Type> {
    __device__ Type combine(int operation, Type a, Type b) {
        switch (operation) {
        // Without a sign, so that an overflow wraps around.
        case OP_SUM: return Type((unsigned long long)a + (unsigned long long)b);
        case OP_PROD: return Type((unsigned long long)a * (unsigned long long)b);
        case OP_MIN: return b < a ? b : a;
        case OP_MAX: return b > a ? b : a;
        case OP_LAND: return a && b;
        case OP_LOR: return a || b;
        case OP_LXOR: return !a != !b;
        case OP_BAND: return a & b;
        case OP_BOR: return a | b;
        default: return a ^ b;
        }
    }
};

template <typename Type> struct Real : AsStored<Type> {
    __device__ Type combine(int operation, Type a, Type b) {
        switch (operation) {
        case OP_SUM: return a + b;
        case OP_PROD: return a * b;
        // A NaN wins, as in NumPy.
        case OP_MIN: return b < a || b != b ? b : a;
        default: return b > a || b != b ? b : a;
        }
    }
};

// The conversions are written out because NVRTC comes without CUDA's headers. Both round to the nearest even.
struct Float16 : Real<float> {
    typedef unsigned short Stored;
    __device__ float load(Stored stored) {
        unsigned sign = (stored & 0x8000u) << 16, rest = (stored & 0x7fffu) << 13;
        if (rest >= 0x0f800000u) return with_bits_of<float>(sign | rest | 0x7f800000u);
        return with_bits_of<float>(sign | rest) * with_bits_of<float>((127u + 112) << 23);  // between the two biases
    }
    __device__ Stored store(float value) {
        unsigned bits = with_bits_of<unsigned>(value), sign = bits >> 16 & 0x8000u, size = bits & 0x7fffffffu;
        if (size > 0x7f800000u) return sign | 0x7e00u;
        if (size >= 0x477ff000u) return sign | 0x7c00u;
        // Subnormal: beside one half, the last place of a float is worth what that of the result is.
        if (size < 0x38800000u) return sign | (with_bits_of<unsigned>(with_bits_of<float>(size) + 0.5f) - 0x3f000000u);
        return sign | (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
    }
};

struct BFloat16 : Real<float> {
    typedef unsigned short Stored;
    __device__ float load(Stored stored) { return with_bits_of<float>(unsigned(stored) << 16); }
    __device__ Stored store(float value) {
        unsigned bits = with_bits_of<unsigned>(value);
        return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    }
};

template <typename Type> struct Parts {
    Type real, imaginary;
};

template <typename Type> struct Complex : AsStored<Parts<Type>> {
    __device__ Parts<Type> combine(int operation, Parts<Type> a, Parts<Type> b) {
        if (operation == OP_SUM) return {a.real + b.real, a.imaginary + b.imaginary};
        return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
    }
};

// A value and its index, which arrive without the padding that they have in a C struct.
template <typename Type> struct Located {
    struct Stored {
        short halves[(sizeof(Type) + sizeof(int)) / 2];
    };
    struct Value {
        Type value;
        int index;
    };
    __device__ Value load(Stored stored) {
        Value pair;
        memcpy(&pair.value, stored.halves, sizeof(Type));
        memcpy(&pair.index, stored.halves + sizeof(Type) / 2, sizeof(int));
        return pair;
    }
    __device__ Stored store(Value pair) {
        Stored stored;
        memcpy(stored.halves, &pair.value, sizeof(Type));
        memcpy(stored.halves + sizeof(Type) / 2, &pair.index, sizeof(int));
        return stored;
    }
    __device__ Value combine(int operation, Value a, Value b) {
        bool better = operation == OP_MINLOC ? b.value < a.value : b.value > a.value;
        return better || (b.value == a.value && b.index < a.index) ? b : a;
    }
};

// What a thread loads at once: 16 bytes, where whole elements fill those.
template <typename Stored, int BYTES = 16> struct alignas(BYTES % sizeof(Stored) ? alignof(Stored) : BYTES) Bundle {
    enum { COUNT = BYTES % sizeof(Stored) ? 1 : BYTES / sizeof(Stored) };
    Stored items[COUNT];
};

// Calls `work.on<Element>()` for the kind of element that has this number.
template <typename Task> __device__ __forceinline__ void with_element(int element, const Task &work) {
    switch (element) {
    case OF_I1: return work.template on<Integer<signed char>>();
    case OF_I2: return work.template on<Integer<short>>();
    case OF_I4: return work.template on<Integer<int>>();
    case OF_I8: return work.template on<Integer<long long>>();
    case OF_U1: return work.template on<Integer<unsigned char>>();
    case OF_U2: return work.template on<Integer<unsigned short>>();
    case OF_U4: return work.template on<Integer<unsigned>>();
    case OF_U8: return work.template on<Integer<unsigned long long>>();
    case OF_F2: return work.template on<Float16>();
    case OF_BF2: return work.template on<BFloat16>();
    case OF_F4: return work.template on<Real<float>>();
    case OF_F8: return work.template on<Real<double>>();
    case OF_C8: return work.template on<Complex<float>>();
    case OF_C16: return work.template on<Complex<double>>();
    case OF_I2_PAIR: return work.template on<Located<short>>();
    case OF_I4_PAIR: return work.template on<Located<int>>();
    case OF_I8_PAIR: return work.template on<Located<long long>>();
    case OF_F4_PAIR: return work.template on<Located<float>>();
    case OF_F8_PAIR: return work.template on<Located<double>>();
    }
}
