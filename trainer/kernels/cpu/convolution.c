/* Lays channels_last images out as fp32 matrices, so that a convolution becomes torch's matrix product.
   Every value is computed by one thread, so no result depends on how many there are. */
#include "vectors.h"

typedef struct { int64_t size, out_size, taps, stride, padding, dilation; } Axis;
typedef struct { int64_t channels; Axis down, across; } Shape;

INLINE void widen_run(float *target, const void *source, int64_t start, int64_t count, int dtype) {
    if (count < LANES) return store(target, 0, count, load(source, start, count, dtype), FLOAT32);
    for (int64_t i = 0; i < count - LANES; i += LANES) store(target, i, LANES, load(source, start + i, LANES, dtype), FLOAT32);
    store(target, count - LANES, LANES, load(source, start + count - LANES, LANES, dtype), FLOAT32);
}

INLINE void patch(float *row, const void *images, const Shape *s, int64_t pixel, int dtype) {
    const Axis down = s->down, across = s->across;
    const int64_t channels = s->channels, line = pixel / across.out_size, image = line / down.out_size;
    const int64_t top = (line - image * down.out_size) * down.stride - down.padding;
    const int64_t left = (pixel - line * across.out_size) * across.stride - across.padding;
    const int unbroken = across.dilation == 1 && left >= 0 && left + across.taps <= across.size;
    const int64_t step = unbroken ? across.taps : 1;
    for (int64_t i = 0; i < down.taps; i++)
        for (int64_t j = 0; j < across.taps; j += step, row += step * channels) {
            const int64_t y = top + i * down.dilation, x = left + j * across.dilation;
            if (y >= 0 && y < down.size && x >= 0 && x < across.size)
                widen_run(row, images, ((image * down.size + y) * across.size + x) * channels, step * channels, dtype);
            else
                memset(row, 0, step * channels * sizeof(float));
        }
}

/* A row for each of `count` pixels of the result, holding what its taps see as [row, column, channel]. */
double patches(float *rows, const void *images, const Shape *s, int64_t first, int64_t count, int64_t dtype,
               int64_t threads) {
    const int64_t length = s->down.taps * s->across.taps * s->channels;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t i = 0; i < count; i++) {
        if (dtype == FLOAT32) patch(rows + i * length, images, s, first + i, FLOAT32);
        else FOR_DTYPE(dtype, patch(rows + i * length, images, s, first + i, D))
    }
    return 0;
}

/* Winograd's F(4x4, 3x3): a tile of 4x4 results takes 36 products for each pair of channels, not 144.
   It interpolates at 0, +-P, +-Q and infinity. These points lose fewer digits than the usual 1 and 2. */
#define P 0.625
#define Q 1.5
#define PP (P * P)
#define QQ (Q * Q)
#define BY_P (1 / (2 * PP * (PP - QQ)))
#define BY_Q (1 / (2 * QQ * (QQ - PP)))
typedef const float Matrix[6][6];
static Matrix OF_INPUT = {
    {PP * QQ, 0, -PP - QQ, 0, 1, 0}, {0, -P * QQ, -QQ, P, 1, 0}, {0, P * QQ, -QQ, -P, 1, 0},
    {0, -Q * PP, -PP, Q, 1, 0},      {0, Q * PP, -PP, -Q, 1, 0}, {0, PP * QQ, 0, -PP - QQ, 0, 1},
};
static Matrix OF_TAPS = {
    {1 / (PP * QQ), 0, 0},       {BY_P, BY_P * P, BY_P * PP},  {BY_P, -BY_P * P, BY_P * PP},
    {BY_Q, BY_Q * Q, BY_Q * QQ}, {BY_Q, -BY_Q * Q, BY_Q * QQ}, {0, 0, 1},
};
static Matrix OF_RESULT = {
    {1, 0, 0, 0}, {1, P, PP, P * PP}, {1, -P, PP, -P * PP}, {1, Q, QQ, Q * QQ}, {1, -Q, QQ, -Q * QQ}, {0, 0, 0, 1},
};

enum { AHEAD = 48 }; /* A processor does not follow 36 streams by itself. */

#define UNROLLED _Pragma("GCC unroll 6")

/* `size` values become six or, going `back`, six become `size`. The compiler drops the matrix's zeros. */
INLINE void mix(Vec *out, int out_step, const Vec *in, Matrix matrix, int size, int back) {
    const int outputs = back ? size : 6, inputs = back ? 6 : size;
    UNROLLED for (int i = 0; i < outputs; i++) {
        Vec sum = all(-0.0f);
        UNROLLED for (int j = 0; j < inputs; j++) {
            const float factor = back ? matrix[j][i] : matrix[i][j];
            if (factor != 0) sum = factor == 1 ? sum + in[j] : madd(all(factor), in[j], sum);
        }
        out[i * out_step] = sum;
    }
}

/* Where each pixel of a tile is in the images, or -1 past their edge. */
typedef struct { int64_t at[6][6]; } Tile;

static Tile tile_at(const Shape *s, int64_t index, int of_input, int64_t channels) {
    const int64_t down = parts_of(s->down.out_size, 4), across = parts_of(s->across.out_size, 4);
    const int64_t height = of_input ? s->down.size : s->down.out_size, width = of_input ? s->across.size : s->across.out_size;
    const int64_t image = index / across / down, top = index / across % down * 4 - of_input * s->down.padding;
    const int64_t left = index % across * 4 - of_input * s->across.padding;
    Tile tile;
    for (int64_t y = top; y < top + 6; y++)
        for (int64_t x = left; x < left + 6; x++) {
            const int inside = y >= 0 && y < height && x >= 0 && x < width;
            tile.at[y - top][x - left] = inside ? ((image * height + y) * width + x) * channels : -1;
        }
    return tile;
}

/* The channels come in eights. The last eight overlap those before, if they must. */
#define EACH_EIGHT(c, channels) for (int64_t done = 0, c = 0; done < channels; done += LANES, c = least(done, channels - LANES))

INLINE void spread(float *planes, int64_t pitch, const void *source, const Tile *tile, int64_t channels, Matrix matrix,
                   int size, int dtype) {
    EACH_EIGHT(c, channels) {
        Vec half[6][6], line[6], mixed[6];
        for (int i = 0; i < size; i++) {
            UNROLLED for (int j = 0; j < size; j++)
                line[j] = tile->at[i][j] < 0 ? all(0) : load(source, tile->at[i][j] + c, LANES, dtype);
            mix(&half[0][i], 6, line, matrix, size, 0);
        }
        for (int j = 0; j < 6; j++) {
            mix(mixed, 1, half[j], matrix, size, 0);
            UNROLLED for (int i = 0; i < 6; i++) {
                __builtin_prefetch(planes + (i * 6 + j) * pitch + c + AHEAD, 1);
                store(planes, (i * 6 + j) * pitch + c, LANES, mixed[i], FLOAT32);
            }
        }
    }
}

INLINE void collect(void *target, const Tile *tile, const float *planes, int64_t pitch, const float *bias,
                    int64_t channels, Matrix matrix, int size, int dtype) {
    EACH_EIGHT(c, channels) {
        Vec half[4][6], line[6], mixed[4];
        for (int i = 0; i < 6; i++) {
            UNROLLED for (int j = 0; j < 6; j++) {
                __builtin_prefetch(planes + (i * 6 + j) * pitch + c + AHEAD);
                line[j] = load(planes, (i * 6 + j) * pitch + c, LANES, FLOAT32);
            }
            mix(&half[0][i], 6, line, matrix, size, 1);
        }
        const Vec shift = bias ? load(bias, c, LANES, FLOAT32) : all(0);
        for (int j = 0; j < size; j++) {
            mix(mixed, 1, half[j], matrix, size, 1);
            UNROLLED for (int i = 0; i < size; i++)
                if (tile->at[i][j] >= 0) store(target, tile->at[i][j] + c, LANES, mixed[i] + shift, dtype);
        }
    }
}

/* Each of 36 planes, `pitch` apart, gets a row for each tile: of the input, or of the result's gradient. */
double spread_tiles(float *planes, int64_t pitch, const void *images, const Shape *s, int64_t channels, int64_t of_input,
                    int64_t first, int64_t count, int64_t dtype, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t i = 0; i < count; i++) {
        const Tile tile = tile_at(s, first + i, of_input, channels);
        if (of_input) FOR_DTYPE(dtype, spread(planes + i * channels, pitch, images, &tile, channels, OF_INPUT, 6, D))
        else FOR_DTYPE(dtype, spread(planes + i * channels, pitch, images, &tile, channels, OF_RESULT, 4, D))
    }
    return 0;
}

double collect_tiles(void *images, const float *planes, int64_t pitch, const float *bias, const Shape *s, int64_t channels,
                     int64_t first, int64_t count, int64_t dtype, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t i = 0; i < count; i++) {
        const Tile tile = tile_at(s, first + i, 0, channels);
        FOR_DTYPE(dtype, collect(images, &tile, planes + i * channels, pitch, bias, channels, OF_RESULT, 4, D))
    }
    return 0;
}

/* Moves a weight of [filter, row, column, channel] to its planes, `turned` by half a circle, or `back` from them. */
double move_taps(float *planes, int64_t pitch, void *weight, int64_t filters, int64_t channels, int64_t turned,
                 int64_t back, int64_t dtype, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t filter = 0; filter < filters; filter++) {
        Tile tile;
        for (int tap = 0; tap < 9; tap++) tile.at[tap / 3][tap % 3] = (filter * 9 + (turned ? 8 - tap : tap)) * channels;
        if (back) FOR_DTYPE(dtype, collect(weight, &tile, planes + filter * channels, pitch, 0, channels, OF_TAPS, 3, D))
        else FOR_DTYPE(dtype, spread(planes + filter * channels, pitch, weight, &tile, channels, OF_TAPS, 3, D))
    }
    return 0;
}
