/* A depthwise convolution of 16-bit images in channels_last, which sums in fp32 and rounds once.
   Channels come in eights. `taps` is the weight in fp32, as [row, column, channel].
   Each thread widens the few rows that it needs, with their padding, so the inner loops test no edge. */
#include "vectors.h"

enum { BLOCK = 8 }; /* pixels of a row that are held in registers */
#define UNROLLED _Pragma("GCC unroll 8")

/* With a `spacing` above 1, the source is read as if zeros lay between its pixels. */
typedef struct { int64_t size, out_size, taps, stride, padding, spacing; } Axis;
typedef struct { int64_t images, channels; Axis down, across; } Shape;

typedef struct {
    float *rows;    /* one for each row of taps */
    int64_t *held;  /* the source's row in each, counted from 1 */
    int64_t width;
} Window;

static int open_window(Window *window, const Shape *s) {
    window->width = (parts_of(s->across.out_size, BLOCK) * BLOCK - 1) * s->across.stride + s->across.taps;
    window->rows = calloc(s->down.taps * window->width * s->channels, sizeof(float));
    window->held = calloc(s->down.taps, sizeof(int64_t));
    return window->rows && window->held;
}

/* The padded row that a row of taps sees from a row of the result, or null if it is all zeros. */
static const float *seen_row(Window *window, const uint16_t *source, const Shape *s, int64_t out_row, int64_t tap, int dtype) {
    const int64_t spaced = out_row % s->down.out_size * s->down.stride - s->down.padding + tap, y = spaced / s->down.spacing;
    if (spaced < 0 || spaced % s->down.spacing || y >= s->down.size) return 0;
    const int64_t index = out_row / s->down.out_size * s->down.size + y, slot = y % s->down.taps, channels = s->channels;
    float *row = window->rows + slot * window->width * channels;
    for (int64_t x = 0; window->held[slot] != index + 1 && x < s->across.size; x++) {
        const int64_t column = x * s->across.spacing + s->across.padding, start = (index * s->across.size + x) * channels;
        if (column < 0 || column >= window->width) continue;
        FOR_DTYPE(dtype, for (int64_t c = 0; c < channels; c += LANES)
                             store(row, column * channels + c, LANES, load(source, start + c, LANES, D), FLOAT32))
    }
    window->held[slot] = index + 1;
    return row;
}

INLINE void gather_row(uint16_t *out, const float **rows, const float *taps, const float *bias, const Shape *s, int dtype) {
    const int64_t channels = s->channels, step = s->across.stride * channels, width = s->across.out_size;
    const int64_t down = s->down.taps, across = s->across.taps;
    for (int64_t x = 0; x < width; x += BLOCK)
        for (int64_t c = 0; c < channels; c += LANES) {
            Vec sums[BLOCK];
            UNROLLED for (int b = 0; b < BLOCK; b++) sums[b] = bias ? load(bias, c, LANES, FLOAT32) : all(0);
            for (int64_t i = 0; i < down; i++)
                for (int64_t j = 0; rows[i] && j < across; j++) {
                    const Vec tap = load(taps, (i * across + j) * channels + c, LANES, FLOAT32);
                    const float *pixels = rows[i] + x * step + j * channels + c;
                    UNROLLED for (int b = 0; b < BLOCK; b++) sums[b] = madd(load(pixels, b * step, LANES, FLOAT32), tap, sums[b]);
                }
            UNROLLED for (int b = 0; b < BLOCK; b++)
                if (x + b < width) store(out, (x + b) * channels + c, LANES, sums[b], dtype);
        }
}

INLINE void add_row(float *sums, const float **rows, const uint16_t *grad, const Shape *s, int dtype) {
    const int64_t channels = s->channels, step = s->across.stride * channels, width = s->across.out_size;
    const int64_t down = s->down.taps, across = s->across.taps;
    for (int64_t x = 0; x < width; x += BLOCK)
        for (int64_t c = 0; c < channels; c += LANES) {
            Vec slopes[BLOCK];
            UNROLLED for (int b = 0; b < BLOCK; b++)
                slopes[b] = x + b < width ? load(grad, (x + b) * channels + c, LANES, dtype) : all(0);
            for (int64_t i = 0; i < down; i++)
                for (int64_t j = 0; rows[i] && j < across; j++) {
                    const float *pixels = rows[i] + x * step + j * channels + c;
                    float *sum = sums + (i * across + j) * channels + c;
                    Vec halves[2] = {load(sum, 0, LANES, FLOAT32), all(0)};
                    UNROLLED for (int b = 0; b < BLOCK; b++)
                        halves[b % 2] = madd(load(pixels, b * step, LANES, FLOAT32), slopes[b], halves[b % 2]);
                    store(sum, 0, LANES, halves[0] + halves[1], FLOAT32);
                }
        }
}

/* Writes the result to `images`. With `partial`, they are the result's gradient instead, and each of the
   `slices` runs of rows adds the weight's gradient to a part of its own. Returns 1 if memory ran out. */
double depthwise(uint16_t *images, const uint16_t *source, const float *taps, const float *bias, float *partial,
                 const Shape *s, int64_t slices, int64_t dtype, int64_t threads) {
    const int64_t count = s->images * s->down.out_size, length = s->across.out_size * s->channels;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        Window window;
        const float *rows[s->down.taps];
        failed = !open_window(&window, s);
#pragma omp for schedule(static)
        for (int64_t slice = 0; slice < slices; slice++)
            for (int64_t row = slice * count / slices; !failed && row < (slice + 1) * count / slices; row++) {
                for (int64_t i = 0; i < s->down.taps; i++) rows[i] = seen_row(&window, source, s, row, i, dtype);
                const int64_t own = slice * s->down.taps * s->across.taps * s->channels;
                if (partial) FOR_DTYPE(dtype, add_row(partial + own, rows, images + row * length, s, D))
                else FOR_DTYPE(dtype, gather_row(images + row * length, rows, taps, bias, s, D))
            }
        free(window.rows), free(window.held);
    }
    return failed;
}
