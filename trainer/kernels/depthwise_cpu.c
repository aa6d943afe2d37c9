/* A depthwise convolution of 16-bit images in channels_last, which sums in fp32 and rounds once. For AVX2.
   Channels come in eights. `taps` is the weight in fp32, as [row, column, channel]. */
#include "convert_cpu.h"

enum { MOST_TAPS = 81 };

typedef struct { int64_t size, out_size, taps, stride, padding; } Axis;
typedef struct { int64_t images, channels; Axis down, across; } Shape;

/* The position in the other image that a tap joins to this one, or -1. Backward, this one is in the input. */
static inline int64_t partner(const Axis *axis, int64_t position, int tap, int backward) {
    if (!backward) {
        const int64_t other = position * axis->stride - axis->padding + tap;
        return other < axis->size ? other : -1;
    }
    const int64_t steps = position + axis->padding - tap, shift = axis->stride - 1; /* The stride is 1 or 2. */
    return steps >= 0 && !(steps & shift) && steps >> shift < axis->out_size ? steps >> shift : -1;
}

/* Lists the offsets of the pixels that a pixel is joined to, and of their taps. Returns how many there are. */
static inline int partners(int64_t *pixels, int64_t *taps, const Shape *s, int64_t image, int64_t y, int64_t x, int backward) {
    const int64_t height = backward ? s->down.out_size : s->down.size, width = backward ? s->across.out_size : s->across.size;
    int count = 0;
    for (int i = 0; i < s->down.taps; i++) {
        const int64_t row = partner(&s->down, y, i, backward);
        for (int j = 0; row >= 0 && j < s->across.taps; j++) {
            const int64_t column = partner(&s->across, x, j, backward);
            pixels[count] = ((image * height + row) * width + column) * s->channels;
            taps[count] = (i * s->across.taps + j) * s->channels;
            count += column >= 0;
        }
    }
    return count;
}

INLINE void gather_pixel(float *sums, const uint16_t *source, const float *weights, const float *bias, const int64_t *pixels,
                         const int64_t *taps, int count, int64_t channels, int dtype) {
    for (int64_t c = 0; c < channels; c += 8) {
        __m256 sum = bias ? _mm256_loadu_ps(bias + c) : _mm256_setzero_ps();
        for (int i = 0; i < count; i++)
            sum = _mm256_fmadd_ps(load8(source + pixels[i] + c, dtype), _mm256_loadu_ps(weights + taps[i] + c), sum);
        _mm256_storeu_ps(sums + c, sum);
    }
}

/* The result from the input or, with `backward`, the input's gradient from the result's. */
void gather(uint16_t *out, const uint16_t *source, const float *weights, const float *bias, const Shape *s, int backward,
            int dtype, int threads) {
    const int64_t height = backward ? s->down.size : s->down.out_size, width = backward ? s->across.size : s->across.out_size;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < s->images * height; row++) {
        int64_t pixels[MOST_TAPS], taps[MOST_TAPS];
        float sums[s->channels];
        for (int64_t x = 0; x < width; x++) {
            const int count = partners(pixels, taps, s, row / height, row % height, x, backward);
            if (dtype == FLOAT16) gather_pixel(sums, source, weights, bias, pixels, taps, count, s->channels, FLOAT16);
            if (dtype == BFLOAT16) gather_pixel(sums, source, weights, bias, pixels, taps, count, s->channels, BFLOAT16);
            narrow(out + (row * width + x) * s->channels, sums, dtype, s->channels);
        }
    }
}

INLINE void add_pixel(float *sums, const uint16_t *input, const uint16_t *grad, const int64_t *pixels, const int64_t *taps,
                      int count, int64_t channels, int dtype) {
    for (int64_t c = 0; c < channels; c += 8) {
        const __m256 slope = load8(grad + c, dtype);
        for (int i = 0; i < count; i++) {
            float *sum = sums + taps[i] + c;
            _mm256_storeu_ps(sum, _mm256_fmadd_ps(load8(input + pixels[i] + c, dtype), slope, _mm256_loadu_ps(sum)));
        }
    }
}

/* Adds the weight's gradient from each of `slices` runs of rows to a part of `partial` of its own. */
void weight_gradient(float *partial, const uint16_t *input, const uint16_t *grad, const Shape *s, int64_t slices, int dtype,
                     int threads) {
    const int64_t height = s->down.out_size, width = s->across.out_size, rows = s->images * height;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t slice = 0; slice < slices; slice++) {
        int64_t pixels[MOST_TAPS], taps[MOST_TAPS];
        float *sums = partial + slice * s->down.taps * s->across.taps * s->channels;
        for (int64_t row = slice * rows / slices; row < (slice + 1) * rows / slices; row++)
            for (int64_t x = 0; x < width; x++) {
                const int count = partners(pixels, taps, s, row / height, row % height, x, 0);
                const uint16_t *slopes = grad + (row * width + x) * s->channels;
                if (dtype == FLOAT16) add_pixel(sums, input, slopes, pixels, taps, count, s->channels, FLOAT16);
                if (dtype == BFLOAT16) add_pixel(sums, input, slopes, pixels, taps, count, s->channels, BFLOAT16);
            }
    }
}
