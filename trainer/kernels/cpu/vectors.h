/* Several fp32 values at a time, in clang's vector types, so that one source serves x86 and Arm.
   Loads widen any of the three dtypes, and stores round to nearest even. */
#pragma once
#include "host.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
#define LANES 16
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define LANES 8
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7})
#endif
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

enum { FLOAT32, FLOAT16, BFLOAT16 };

typedef float Vec __attribute__((ext_vector_type(LANES)));
typedef int32_t Ints __attribute__((ext_vector_type(LANES)));
typedef uint32_t Bits __attribute__((ext_vector_type(LANES)));
typedef uint16_t Shorts __attribute__((ext_vector_type(LANES)));
/* The same, at any address. */
typedef float StoredVec __attribute__((ext_vector_type(LANES), aligned(2), may_alias));
typedef uint16_t StoredShorts __attribute__((ext_vector_type(LANES), aligned(2), may_alias));

/* A cast between vector types keeps the bits. This keeps the values. */
#define CONVERT __builtin_convertvector

/* Runs a statement for each vector of values from `c`. `left` counts those that remain, and is a constant in all
   but the last vector, so that only the last pays for being partial. */
#define EACH_VECTOR(c, first, end, ...)                                                    \
    {                                                                                      \
        int64_t c = first;                                                                 \
        for (const int64_t left = LANES; c + LANES <= (end); c += LANES) { __VA_ARGS__; }  \
        for (const int64_t left = (end) - c; c < (end); c += LANES) { __VA_ARGS__; }       \
    }

INLINE Vec all(float x) { return x; }
INLINE Vec choose(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }
INLINE Vec at_least(Vec x, float floor) { return choose(x < floor, floor, x); } /* NaN stays NaN. */
INLINE Ints first_lanes(int64_t count) { return LANE_NUMBERS < (int32_t)least(count, LANES); }
INLINE float largest(Vec x) { return __builtin_reduce_max(x); } /* NaN is ignored. */

INLINE float total(Vec x) {
#if LANES == 16
    const __auto_type eight = x.lo + x.hi;
#else
    const Vec eight = x;
#endif
    const __auto_type four = eight.lo + eight.hi;
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_elementwise_fma(a, b, c);
#else
    return a * b + c;
#endif
}

#if defined(__F16C__) || defined(__aarch64__)
typedef _Float16 Halves __attribute__((ext_vector_type(LANES)));
INLINE Vec from_float16(Shorts bits) { return CONVERT((Halves)bits, Vec); }
INLINE Shorts to_float16(Vec values) { return (Shorts)CONVERT(values, Halves); }
#else
INLINE Vec from_float16(Shorts bits) {
    const Bits wide = CONVERT(bits, Bits), magnitude = (wide & 0x7FFF) << 13;
    const Vec value = choose(magnitude >= 0x0F800000, (Vec)(magnitude | 0x7F800000), (Vec)magnitude * 0x1p112f);
    return (Vec)((Bits)value | (wide & 0x8000) << 16);
}

INLINE Shorts to_float16(Vec values) {
    const Bits magnitude = (Bits)values & 0x7FFFFFFF;
    /* Adding a half leaves a subnormal result, rounded, in the lowest bits. */
    const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - (Bits)all(0.5f);
    const Bits normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const Bits special = magnitude > 0x7F800000 ? (Bits)0x7E00 : (Bits)0x7C00;
    const Bits finite = (Vec)magnitude < 0x1p-14f ? subnormal : normal;
    return CONVERT(((Vec)magnitude < 0x1p16f ? finite : special) | ((Bits)values >> 16 & 0x8000), Shorts);
}
#endif

INLINE Vec widened(Shorts bits, int dtype) { return dtype == FLOAT16 ? from_float16(bits) : (Vec)(CONVERT(bits, Bits) << 16); }

INLINE Shorts rounded(Vec values, int dtype) {
    if (dtype == FLOAT16) return to_float16(values);
#if defined(__AVX512BF16__) && defined(DTYPE)
    /* This takes subnormal numbers for zero, as the processor's products do. Losses and optimizers do without it. */
    return (Shorts)_mm512_cvtneps_pbh(values);
#else
    const Bits bits = (Bits)values, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    return CONVERT((nearest_even | (Bits)(values != values)) >> 16, Shorts); /* All ones are a NaN too. */
#endif
}

#ifdef __AVX512F__
INLINE __mmask16 mask_of(int64_t count) { return (1u << count) - 1; }
INLINE Vec load_few_floats(const float *source, int64_t count) { return _mm512_maskz_loadu_ps(mask_of(count), source); }
INLINE void store_few_floats(float *target, int64_t count, Vec values) { _mm512_mask_storeu_ps(target, mask_of(count), values); }
INLINE Shorts load_few_shorts(const uint16_t *source, int64_t count) { return (Shorts)_mm256_maskz_loadu_epi16(mask_of(count), source); }
INLINE void store_few_shorts(uint16_t *target, int64_t count, Shorts bits) { _mm256_mask_storeu_epi16(target, mask_of(count), (__m256i)bits); }
#else
#define RARE static __attribute__((noinline, unused))
typedef uint64_t Words __attribute__((ext_vector_type(2)));
typedef uint64_t StoredWord __attribute__((aligned(2), may_alias));

RARE void copy_few_floats(float *target, const float *source, int64_t count) {
    for (int64_t i = 0; i < count; i++) target[i] = source[i];
}

INLINE Vec load_few_floats(const float *source, int64_t count) {
    Vec values = 0;
    copy_few_floats((float *)&values, source, count);
    return values;
}

INLINE void store_few_floats(float *target, int64_t count, Vec values) { copy_few_floats(target, (float *)&values, count); }

/* The bits are put together in registers, since a processor is slow to load a vector that was stored in pieces. */
INLINE Shorts load_few_shorts(const uint16_t *source, int64_t count) {
    uint64_t rest = 0;
    ROLLED for (int64_t i = count - 1; i >= (count & 4); i--) rest = rest << 16 | source[i];
    return (Shorts)(count & 4 ? (Words){*(const StoredWord *)source, rest} : (Words){rest, 0});
}

INLINE void store_few_shorts(uint16_t *target, int64_t count, Shorts bits) {
    uint64_t rest = ((Words)bits)[0];
    if (count & 4) *(StoredWord *)target = rest, rest = ((Words)bits)[1];
    ROLLED for (int64_t i = count & 4; i < count; i++, rest >>= 16) target[i] = rest;
}
#endif

/* Of the `left` values that there are, at most a vector is read. The other lanes are 0. */
INLINE Shorts load_shorts(const uint16_t *source, int64_t left) {
    return __builtin_expect(left >= LANES, 1) ? *(const StoredShorts *)source : load_few_shorts(source, left);
}

INLINE void store_shorts(uint16_t *target, int64_t left, Shorts bits) {
    if (__builtin_expect(left >= LANES, 1)) *(StoredShorts *)target = bits;
    else store_few_shorts(target, left, bits);
}

INLINE Vec get(const float *source) { return *(const StoredVec *)source; }
INLINE void put(float *target, Vec values) { *(StoredVec *)target = values; }

INLINE Vec load(const void *base, int64_t index, int64_t left, int dtype) {
    if (dtype != FLOAT32) return widened(load_shorts((const uint16_t *)base + index, left), dtype);
    const float *source = (const float *)base + index;
    return __builtin_expect(left >= LANES, 1) ? get(source) : load_few_floats(source, left);
}

INLINE void store(void *base, int64_t index, int64_t left, Vec values, int dtype) {
    if (dtype != FLOAT32) store_shorts((uint16_t *)base + index, left, rounded(values, dtype));
    else if (__builtin_expect(left >= LANES, 1)) put((float *)base + index, values);
    else store_few_floats((float *)base + index, left, values);
}

/* The operators of a model are built once for each dtype, which is then DTYPE. */
#ifdef DTYPE
typedef __typeof__(__builtin_choose_expr(DTYPE == FLOAT32, (float)0, (uint16_t)0)) Element;
INLINE Vec read(const Element *source, int64_t left) { return load(source, 0, left, DTYPE); }
INLINE void write(Element *target, int64_t left, Vec values) { store(target, 0, left, values, DTYPE); }
#endif

/* Transposes a square of LANES vectors. */
INLINE void transpose(Vec *rows) {
    UNROLLED for (int stage = 1; stage < LANES; stage *= 2) {
        Vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            const Vec a = rows[i], b = rows[i + LANES / 2];
#if LANES == 16
            zipped[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            zipped[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
#else
            zipped[2 * i] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
            zipped[2 * i + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
#endif
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

/* e^x for x of at most 0, as 2^n e^r with a Taylor series in r. Below fp32's normal range it is 0. */
INLINE Vec exp_of_negative(Vec x) {
    const Vec shifted = madd(x, 1.44269504f, 0x1.8p23f), n = shifted - 0x1.8p23f;
    const Vec r = madd(n, 2.12194440e-4f, madd(n, -0.693359375f, x));
    Vec series = 1.0f / 5040;
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = madd(series, r, terms[i]);
    return choose(x < -87.3f, 0, series * (Vec)(((Bits)shifted + 127) << 23));
}
