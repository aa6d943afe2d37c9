/* Winograd's F(4x4, 3x3): a *tile* of 4x4 results takes 36 products for each pair of channels, not 144.
   Images and weights are each spread over 36 *planes*, the planes are multiplied as matrices in fp32, and the results
   are collected from them. A thread takes a few tiles through all three steps, so that their planes stay in the cache. */
#include "multiply.h"

/* It interpolates at 0, +-P, +-Q and infinity. These points lose fewer digits than the usual 1 and 2. */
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

enum { PLANES = 36 };
enum { GAP = 16 };                   /* floats between two planes, so that they use different cache lines */
enum { CACHED_WEIGHTS = 64 * 64 };   /* the most pairs of channels whose planes fit in the cache */
enum { KEPT_WEIGHTS = 512 * 512 };   /* the most pairs of channels that are spread just once, at 144 bytes each */
enum { FEW_TILES = 24 };             /* tiles at a time, when the weight's planes fit in the cache */
enum { MANY_TILES = 36 };            /* tiles at a time, when they do not */
enum { FEW_BLOCKS = 4 };             /* For so few blocks of tiles, spreading the weight again beats reading it. */
/* The weight's gradient is summed in blocks of this size, */
enum { SUMMED_TILES = 64, SUMMED_FILTERS = 96, SUMMED_CHANNELS = 64 };
enum { MOST_SLICES = 16 };           /* over at most this many slices of the tiles, */
enum { SHORTEST_SLICE = 384 };       /* each of at least this many tiles. */

/* `size` values become six or, going `back`, six become `size`. The compiler drops the matrix's zeros. */
INLINE void mix(Vec *out, int out_step, const Vec *in, Matrix matrix, int size, int back) {
    const int outputs = back ? size : 6, inputs = back ? 6 : size;
    UNROLLED for (int i = 0; i < outputs; i++) {
        Vec sum = -0.0f;
        UNROLLED for (int j = 0; j < inputs; j++) {
            const float factor = back ? matrix[j][i] : matrix[i][j];
            if (factor != 0) sum = factor == 1 ? sum + in[j] : madd(factor, in[j], sum);
        }
        out[i * out_step] = sum;
    }
}

/* Spreads a square of `size` by `size` values, where `value` is the one at [i, j], over planes that are `pitch` apart. */
#define SPREAD(planes, pitch, matrix, size, value)                                      \
    {                                                                                   \
        Vec half[6][6], line[6], mixed[6];                                              \
        ROLLED for (int i = 0; i < size; i++) {                                         \
            UNROLLED for (int j = 0; j < size; j++) line[j] = value;                    \
            mix(&half[0][i], 6, line, matrix, size, 0);                                 \
        }                                                                               \
        ROLLED for (int j = 0; j < 6; j++) {                                            \
            mix(mixed, 1, half[j], matrix, size, 0);                                    \
            UNROLLED for (int i = 0; i < 6; i++) put(planes + (i * 6 + j) * (pitch), mixed[i]); \
        }                                                                               \
    }

/* The way back: `statement` runs for each `value` of the square, at [i, j]. */
#define COLLECT(planes, pitch, matrix, size, statement)                                 \
    {                                                                                   \
        Vec half[4][6], line[6], mixed[4];                                              \
        ROLLED for (int i = 0; i < 6; i++) {                                            \
            UNROLLED for (int j = 0; j < 6; j++) line[j] = get(planes + (i * 6 + j) * (pitch)); \
            mix(&half[0][i], 6, line, matrix, size, 1);                                 \
        }                                                                               \
        ROLLED for (int j = 0; j < size; j++) {                                         \
            mix(mixed, 1, half[j], matrix, size, 1);                                    \
            UNROLLED for (int i = 0; i < size; i++) {                                   \
                const Vec value = mixed[i];                                             \
                statement;                                                              \
            }                                                                           \
        }                                                                               \
    }

typedef struct { Element *data; int64_t height, width, channels, by_pixel; } Images; /* with their channels last */

/* The weight is [filter, row, column, channel]. `turned`, it is used from the result's side, for the input's gradient. */
typedef struct {
    Images input, result;
    Element *weight;
    const Element *bias;
    int64_t images, padding_top, padding_left, turned;
} Convolution;

typedef struct {
    Convolution c;
    int64_t tiles, block, filters, channels, slices; /* A job takes `block` tiles at a time, and these many of the rest. */
    int64_t keeps_weight;                            /* whether the whole weight is spread once, for all jobs */
    Element *zeros;                                  /* what a pixel past the edge holds */
    float *shared;                                   /* the weight's planes, or each slice's part of its gradient */
} Plan;

typedef struct { Element *at[6][6]; } Tile;

/* Where the pixels of a tile are. Those past the edge are at `outside`. */
INLINE void find_tile(Tile *tile, const Convolution *c, int64_t index, int of_input, Element *outside) {
    const Images *images = of_input ? &c->input : &c->result;
    const int64_t down = parts_of(c->result.height, 4), across = parts_of(c->result.width, 4), line = index / across;
    const int64_t image = line / down, top = line % down * 4 - of_input * c->padding_top;
    const int64_t left = index % across * 4 - of_input * c->padding_left, size = of_input ? 6 : 4;
    for (int64_t y = top; y < top + size; y++)
        for (int64_t x = left; x < left + size; x++) {
            const int inside = (uint64_t)y < (uint64_t)images->height && (uint64_t)x < (uint64_t)images->width;
            Element *pixel = images->data + ((image * images->height + y) * images->width + x) * images->by_pixel;
            tile->at[y - top][x - left] = inside ? pixel : outside;
        }
}

/* Reads with a prefetch. Tiles are many short runs of memory, which the processor's own prefetcher misses. */
INLINE Vec read_ahead(const Element *source, int64_t left, int64_t ahead) {
    __builtin_prefetch(source + ahead, 0, 2);
    return read(source, left);
}

INLINE void prefetch_results(const Tile *tile, int64_t filter) {
    UNROLLED for (int i = 0; i < 16; i++) __builtin_prefetch(tile->at[i / 4][i % 4] + filter, 0, 2);
}

/* Gives each of `count` tiles a row in every plane, with the channels from `start` to `end`. */
INLINE void spread_tiles(float *planes, int64_t by_plane, int64_t by_tile, const Plan *plan, int64_t first, int64_t count,
                         int64_t start, int64_t end, int of_input) {
    const int64_t ahead = 8 * (of_input ? plan->c.input.by_pixel : plan->c.result.by_pixel); /* two tiles */
    for (int64_t t = 0; t < count; t++) {
        Tile tile;
        find_tile(&tile, &plan->c, first + t, of_input, plan->zeros);
        float *row = planes + t * by_tile - start;
        if (of_input) EACH_VECTOR(c, start, end, SPREAD(row + c, by_plane, OF_INPUT, 6, read_ahead(tile.at[i][j] + c, left, ahead)))
        else EACH_VECTOR(c, start, end, SPREAD(row + c, by_plane, OF_RESULT, 4, read_ahead(tile.at[i][j] + c, left, ahead)))
    }
}

/* The weight is spread a piece at a time: one panel of the result's channels, and DEPTH of the input's.
   A piece is [plane, input channel, COLUMNS]. Longer sums would lose digits, and larger pieces leave the cache. */
enum { DEPTH = 64, WEIGHT_PLANE = DEPTH * COLUMNS + GAP, PIECE = PLANES * WEIGHT_PLANE };

static void spread_piece(float *piece, const Convolution *c, int64_t filter, int64_t start) {
    const int64_t inputs = c->input.channels, outputs = c->result.channels;
    Vec taps[9][LANES];
    for (int64_t front = start; front < least(inputs, start + DEPTH); front += LANES)
        for (int64_t first = filter; first < least(outputs, filter + COLUMNS); first += LANES) {
            for (int tap = 0; tap < 9; tap++) {
                Vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) {
                    const Element *row = c->turned ? c->weight + (least(front + i, inputs - 1) * 9 + 8 - tap) * outputs + first
                                                   : c->weight + (least(first + i, outputs - 1) * 9 + tap) * inputs + front;
                    __builtin_prefetch(row + (c->turned ? LANES * 9 * outputs : 2 * LANES), 0, 2);
                    square[i] = read(row, c->turned ? outputs - first : inputs - front);
                }
                if (!c->turned) transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) taps[tap][i] = square[i];
            }
            float *planes = piece + (front - start) * COLUMNS + first - filter;
            for (int d = 0; d < LANES; d++) SPREAD(planes + d * COLUMNS, WEIGHT_PLANE, OF_TAPS, 3, taps[i * 3 + j][d])
        }
}

static void spread_weight(const void *context, int64_t piece, void *memory) {
    const Plan *plan = context;
    const int64_t deep = parts_of(plan->c.input.channels, DEPTH);
    spread_piece(plan->shared + piece * PIECE, &plan->c, piece / deep * COLUMNS, piece % deep * DEPTH);
}

static void convolve_tiles(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const Convolution *c = &plan->c;
    const int64_t inputs = c->input.channels, outputs = c->result.channels, across = parts_of(outputs, plan->filters);
    const int64_t first = job / across * plan->block, count = least(plan->block, plan->tiles - first), start = job % across * plan->filters;
    const int64_t by_plane = plan->block * DEPTH + GAP, by_sums = plan->block * COLUMNS + GAP, deep = parts_of(inputs, DEPTH);
    /* The input's planes are [DEPTH channels, plane, tile, channel], the order in which the products read them. */
    float *planes = memory, *sums = planes + deep * PLANES * by_plane, *own_piece = sums + PLANES * by_sums;
    Tile *tiles = (Tile *)(own_piece + PIECE);
    Element *discarded = (Element *)(tiles + plan->block);

    for (int64_t part = 0; part < deep; part++)
        spread_tiles(planes + part * PLANES * by_plane, by_plane, DEPTH, plan, first, count, part * DEPTH, least(inputs, (part + 1) * DEPTH), 1);
    for (int64_t t = 0; t < count; t++) find_tile(tiles + t, c, first + t, 0, discarded);
    for (int64_t filter = start; filter < least(outputs, start + plan->filters); filter += COLUMNS) {
        const int64_t width = least(COLUMNS, outputs - filter);
        for (int64_t part = 0; part < deep; part++) {
            float *weights = plan->keeps_weight ? plan->shared + (filter / COLUMNS * deep + part) * PIECE : own_piece;
            if (!plan->keeps_weight) spread_piece(own_piece, c, filter, part * DEPTH);
            for (int64_t plane = 0; plane < PLANES; plane++) {
                for (int64_t t = plane; t < count && part == deep - 1; t += PLANES) prefetch_results(tiles + t, filter);
                multiply((Sums){sums + plane * by_sums, COLUMNS}, (Left){planes + (part * PLANES + plane) * by_plane, DEPTH, 1},
                         (Right){weights + plane * WEIGHT_PLANE, 0, COLUMNS}, count, width, least(DEPTH, inputs - part * DEPTH), part > 0, 0);
            }
        }
        for (int64_t t = 0; t < count; t++)
            EACH_VECTOR(v, 0, width, const Vec bias = c->bias ? read(c->bias + filter + v, left) : 0;
                        COLLECT(sums + t * COLUMNS + v, by_sums, OF_RESULT, 4, write(tiles[t].at[i][j] + filter + v, left, value + bias)))
    }
}

INLINE int64_t tiles_of(const Convolution *c) { return c->images * parts_of(c->result.height, 4) * parts_of(c->result.width, 4); }

/* Reserves memory, with `plan->zeros` before the `shared` floats. */
static int prepare(Host *host, Plan *plan, int64_t per_thread, int64_t shared) {
    const int64_t zeros = rounded_up(most(plan->c.input.channels, plan->c.result.channels), 64);
    if (!(plan->zeros = reserve(host, per_thread, zeros * sizeof(Element) + shared * sizeof(float)))) return 0;
    memset(plan->zeros, 0, zeros * sizeof(Element));
    plan->shared = (float *)(plan->zeros + zeros);
    return 1;
}

KERNEL(convolve, Convolution) {
    const int64_t inputs = task->input.channels, outputs = task->result.channels, tiles = tiles_of(task), panels = parts_of(outputs, COLUMNS);
    const int64_t block = even_part(tiles, inputs * outputs <= CACHED_WEIGHTS ? FEW_TILES : MANY_TILES, FEWEST_ROWS), blocks = parts_of(tiles, block);
    /* With few blocks of tiles, the threads share the filters too. That changes no sum. */
    int64_t across = 1;
    while (across < panels && blocks * across < 4 * host->threads && blocks * across % host->threads) across++;
    Plan plan = {*task, tiles, block, parts_of(panels, across) * COLUMNS, .keeps_weight = blocks > FEW_BLOCKS && inputs * outputs <= KEPT_WEIGHTS};
    const int64_t deep = parts_of(inputs, DEPTH), pieces = plan.keeps_weight ? panels * deep : 0;
    const int64_t floats = PLANES * (deep * (block * DEPTH + GAP) + block * COLUMNS + GAP) + PIECE;
    const int64_t per_thread = floats * sizeof(float) + block * sizeof(Tile) + outputs * sizeof(Element);
    if (!prepare(host, &plan, per_thread, pieces * PIECE)) return 0;
    in_parallel(host, spread_weight, &plan, pieces);
    in_parallel(host, convolve_tiles, &plan, blocks * parts_of(outputs, plan.filters));
    return 0;
}

/* An odd number of cache lines, so that the rows of a plane do not evict each other from the cache. */
INLINE int64_t row_size(int64_t channels) { return rounded_up(channels, 16) | 16; }

/* Sums a block of the weight's gradient over one slice of the tiles. `result` holds the result's gradient. */
static void sum_over_tiles(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const Convolution *c = &plan->c;
    const int64_t inputs = c->input.channels, outputs = c->result.channels;
    const int64_t across = parts_of(inputs, plan->channels), down = parts_of(outputs, plan->filters), slice = job / across / down;
    const int64_t channel = job % across * plan->channels, width = least(plan->channels, inputs - channel);
    const int64_t filter = job / across % down * plan->filters, height = least(plan->filters, outputs - filter);
    const int64_t of_slope = row_size(plan->filters), of_pixel = row_size(plan->channels);
    const int64_t by_slopes = plan->block * of_slope + GAP, by_pixels = plan->block * of_pixel + GAP, by_sums = of_slope * plan->channels + GAP;
    float *slopes = memory, *pixels = slopes + PLANES * by_slopes, *sums = pixels + PLANES * by_pixels;

    const int64_t start = slice * plan->tiles / plan->slices, end = (slice + 1) * plan->tiles / plan->slices;
    for (int64_t first = start; first < end; first += plan->block) {
        const int64_t count = least(plan->block, end - first);
        spread_tiles(slopes, by_slopes, of_slope, plan, first, count, filter, filter + height, 0);
        spread_tiles(pixels, by_pixels, of_pixel, plan, first, count, channel, channel + width, 1);
        for (int64_t plane = 0; plane < PLANES; plane++)
            multiply((Sums){sums + plane * by_sums, plan->channels}, (Left){slopes + plane * by_slopes, 1, of_slope},
                     (Right){pixels + plane * by_pixels, COLUMNS, of_pixel}, height, width, count, first > start, 0);
    }
    for (int64_t f = 0; f < height; f++)
        for (int64_t v = 0; v < width; v += LANES) {
            const int64_t at = (filter + f) * 9 * inputs + channel + v;
            float *part = plan->shared + slice * outputs * 9 * inputs;
            COLLECT(sums + f * plan->channels + v, by_sums, OF_TAPS, 3,
                    plan->slices > 1 ? store(part, at + (i * 3 + j) * inputs, width - v, value, FLOAT32)
                                     : write(c->weight + at + (i * 3 + j) * inputs, width - v, value))
        }
}

static void add_slices(const void *context, int64_t filter, void *memory) {
    const Plan *plan = context;
    const int64_t length = 9 * plan->c.input.channels, size = length * plan->c.result.channels;
    EACH_VECTOR(at, filter * length, (filter + 1) * length, Vec sum = 0;
                for (int64_t slice = 0; slice < plan->slices; slice++) sum += load(plan->shared, slice * size + at, left, FLOAT32);
                write(plan->c.weight + at, left, sum))
}

/* Writes the gradient to `weight`. The slices follow from the shapes alone, and so does the order of the sums. */
KERNEL(weight_gradient, Convolution) {
    const int64_t inputs = task->input.channels, outputs = task->result.channels, tiles = tiles_of(task);
    const int64_t filters = even_part(outputs, SUMMED_FILTERS, LANES), channels = even_part(inputs, SUMMED_CHANNELS, COLUMNS);
    const int64_t blocks = parts_of(outputs, filters) * parts_of(inputs, channels);
    const int64_t slices = most(1, least(MOST_SLICES / blocks, tiles / SHORTEST_SLICE) / 2 * 2);
    const int64_t block = even_part(parts_of(tiles, slices), SUMMED_TILES, 1);
    Plan plan = {*task, tiles, block, filters, channels, slices};
    const int64_t floats = PLANES * (block * (row_size(filters) + row_size(channels)) + row_size(filters) * channels + 3 * GAP);
    if (!prepare(host, &plan, floats * sizeof(float), slices > 1 ? slices * outputs * 9 * inputs : 0)) return 0;
    in_parallel(host, sum_over_tiles, &plan, slices * blocks);
    if (slices > 1) in_parallel(host, add_slices, &plan, outputs);
    return 0;
}
