/* Converts between fp32 and the two 16-bit formats, rounding to nearest even. */
#include <stdint.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

enum { FLOAT32, FLOAT16, BFLOAT16 };

/* So that each dtype and layout gets loops of its own. */
#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX2__) && defined(__F16C__)
static inline __m256 load8(const uint16_t *source, int dtype) {
    const __m128i bits = _mm_loadu_si128((const __m128i *)source);
    if (dtype == FLOAT16) return _mm256_cvtph_ps(bits);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}
#endif

#ifdef __F16C__
static inline float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
static inline uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
#else
#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif
static inline float from_half(uint16_t bits) { half h; memcpy(&h, &bits, 2); return h; }
static inline uint16_t to_half(float value) { half h = value; uint16_t bits; memcpy(&bits, &h, 2); return bits; }
#endif

/* Returns the values as fp32: in place if they already are, and in `tile` otherwise. */
static inline const float *widen(float *restrict tile, const void *base, int dtype, int64_t start, int count) {
    if (dtype == FLOAT32) return (const float *)base + start;
    const uint16_t *restrict source = (const uint16_t *)base + start;
    int i = 0;
    if (dtype == BFLOAT16) {
        for (; i < count; i++) {
            uint32_t bits = (uint32_t)source[i] << 16;
            memcpy(tile + i, &bits, 4);
        }
        return tile;
    }
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(tile + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(source + i))));
#endif
    for (; i < count; i++) tile[i] = from_half(source[i]);
    return tile;
}

static inline void narrow(uint16_t *restrict target, const float *restrict source, int dtype, int count) {
    int i = 0;
    if (dtype == BFLOAT16) {
        for (; i < count; i++) {
            uint32_t bits;
            memcpy(&bits, source + i, 4);
            uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
            target[i] = (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : nearest_even;
        }
        return;
    }
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(target + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(source + i), _MM_FROUND_TO_NEAREST_INT));
#endif
    for (; i < count; i++) target[i] = to_half(source[i]);
}
