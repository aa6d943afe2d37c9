/* Eight fp32 values at a time, in the compiler's own vector type, so that one source serves x86 and Arm.
   Loads widen any of the three dtypes, and stores round to nearest even. */
#include <math.h>
#include <stdlib.h>

#include "convert.h"

enum { LANES = 8 };
typedef float Vec __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias)); /* in memory */
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Bits __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(16), aligned(2), may_alias));

/* Runs `statement` with `D` as a constant, so that each 16-bit dtype gets loops of its own. */
#define FOR_DTYPE(dtype, statement)                  \
    if (dtype == FLOAT16) {                          \
        enum { D = FLOAT16 };                        \
        statement;                                   \
    } else {                                         \
        enum { D = BFLOAT16 };                       \
        statement;                                   \
    }

static inline int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }
static inline int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

INLINE Vec all(float x) { return (Vec){x, x, x, x, x, x, x, x}; }
INLINE Vec choose(Ints mask, Vec yes, Vec no) { return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Vec at_least(Vec x, float floor) { return choose(x < floor, all(floor), x); } /* NaN stays NaN. */
INLINE Ints first_lanes(int64_t count) { return (Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)least(count, LANES); }
INLINE float total(Vec x) { return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7])); }

INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(__FMA__) && defined(__F16C__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Vec load_whole(const void *source, int dtype) {
    if (dtype == FLOAT32) return *(const Floats *)source;
#if defined(__AVX2__) && defined(__F16C__)
    return load8(source, dtype);
#else
    if (dtype == BFLOAT16) return (Vec)(__builtin_convertvector(*(const Shorts *)source, Bits) << 16);
    Vec values;
    for (int i = 0; i < LANES; i++) values[i] = from_half(((const uint16_t *)source)[i]);
    return values;
#endif
}

INLINE void store_whole(void *target, Vec values, int dtype) {
    if (dtype == FLOAT32) {
        *(Floats *)target = values;
    } else if (dtype == BFLOAT16) {
        const Bits bits = (Bits)values, nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
        const Bits rounded = (nearest_even | (Bits)(values != values)) & 0xFFFF; /* All ones are a NaN too. */
#if defined(__AVX2__) && defined(__F16C__)
        const __m256i wide = (__m256i)rounded;
        *(Shorts *)target = (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
        *(Shorts *)target = __builtin_convertvector(rounded, Shorts);
#endif
    } else {
#ifdef __F16C__
        *(Shorts *)target = (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
        for (int i = 0; i < LANES; i++) ((uint16_t *)target)[i] = to_half(values[i]);
#endif
    }
}

static __attribute__((noinline, unused)) void load_part(Vec *values, const void *source, int count, int dtype) {
    Vec padded = {0};
    memcpy(&padded, source, count * (dtype == FLOAT32 ? 4 : 2));
    *values = load_whole(&padded, dtype);
}

static __attribute__((noinline, unused)) void store_part(void *target, const Vec *values, int count, int dtype) {
    Vec padded;
    store_whole(&padded, *values, dtype);
    memcpy(target, &padded, count * (dtype == FLOAT32 ? 4 : 2));
}

/* The values from `index` on. Of the `left` that there are, at most eight are read, and the other lanes are 0. */
INLINE Vec load(const void *base, int64_t index, int64_t left, int dtype) {
    const char *source = (const char *)base + index * (dtype == FLOAT32 ? 4 : 2);
    if (__builtin_expect(left >= LANES, 1)) return load_whole(source, dtype);
    Vec values;
    load_part(&values, source, left, dtype);
    return values;
}

INLINE void store(void *base, int64_t index, int64_t left, Vec values, int dtype) {
    char *target = (char *)base + index * (dtype == FLOAT32 ? 4 : 2);
    if (__builtin_expect(left >= LANES, 1)) return store_whole(target, values, dtype);
    const Vec copy = values;
    store_part(target, &copy, left, dtype);
}

/* e^x for x of at most 0, as 2^n e^r with a Taylor series in r. Below fp32's normal range it is 0. */
INLINE Vec exp_of_negative(Vec x) {
    const Vec shifted = madd(x, all(1.44269504f), all(0x1.8p23f)), n = shifted - 0x1.8p23f;
    const Vec r = madd(n, all(2.12194440e-4f), madd(n, all(-0.693359375f), x));
    Vec series = all(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) series = madd(series, r, all(terms[i]));
    return (Vec)(~(x < -87.3f) & (Ints)(series * (Vec)(((Bits)shifted + 127) << 23)));
}

/* log((1 + s) / (1 - s)), for s of at most a third. */
INLINE Vec log_of_ratio(Vec s) {
    Vec series = all(2.0f / 15);
#pragma GCC unroll 7
    for (int i = 13; i > 0; i -= 2) series = madd(series, s * s, all(2.0f / i));
    return series * s;
}
