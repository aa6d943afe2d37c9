/* A convolution whose groups have one channel each, or so few that several groups share a vector. It sums in fp32.
   A thread widens a small window of the image, with its padding, one vector of channels at a time. The window
   stays in the first cache, and the inner loops test no edge. */
#include "patches.h"

enum { BLOCK = 8 };        /* results of a line that are held in registers */
enum { TILE = 16 };        /* pixels of a job, down and across */
enum { CHANNELS = 256 };   /* channels of a job */
enum { MOST_TAPS = 7 };    /* the widest filter that has loops of its own */
enum { MOST_SLICES = 32 }; /* partial sums of the weight's gradient */

/* A group has `members` channels, a power of two. Each result meets each member of its group in one of as many
   *turns*: in turn t, lane i reads lane i ^ t. `weight` is the first tap of [filter, member, row, column]. */
typedef struct {
    Patches input, result;
    Element *weight;
    int64_t by_filter, by_member, by_row, by_column;
    const Element *bias;
    int64_t members, transposed; /* For the input's gradient, filters and members change places. */
} Convolution;

typedef struct {
    Convolution c;
    int64_t height, width, down, across; /* of the tiles of the result, and their counts */
    int64_t pitch, window_size;          /* of a window, in vectors */
    int64_t ranges, slices, tap_count;
    Vec *taps; /* [slice, vector of channels, turn, row, column] */
} Plan;

/* `to_input` and `to_result` lead from the start of each tensor to the tile's first pixel. */
typedef struct { int64_t image, top, left, height, width, to_input, to_result; } Tile;

INLINE Vec from_partners(Vec values, int turn) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)(LANE_NUMBERS ^ turn), values);
#elif defined(__AVX2__)
    return _mm256_permutevar8x32_ps(values, (__m256i)(LANE_NUMBERS ^ turn));
#else
    if (turn & 1) values = values.s10325476;
    if (turn & 2) values = values.s23016745;
    return turn & 4 ? values.s45670123 : values;
#endif
}

/* Copies one vector of channels of the weight to the plan's taps or, going `back`, the sum of the slices to the weight. */
INLINE void move_taps(const Plan *plan, int64_t vector, int back) {
    const Convolution *c = &plan->c;
    const int64_t first = vector * LANES, count = least(LANES, c->input.channels - first);
    const int64_t by_slice = parts_of(c->input.channels, LANES) * plan->tap_count;
    Vec *tap = plan->taps + vector * plan->tap_count;
    for (int64_t turn = 0; turn < c->members; turn++) {
        int64_t offsets[LANES];
        for (int64_t lane = 0; lane < LANES; lane++) {
            const int64_t own = first + least(lane, count - 1), partner = own ^ turn;
            offsets[lane] = (c->transposed ? partner : own) * c->by_filter + ((c->transposed ? own : partner) & (c->members - 1)) * c->by_member;
        }
        for (int64_t i = 0; i < c->input.down.taps; i++)
            for (int64_t j = 0; j < c->input.across.taps; j++, tap++) {
                Element *weight = c->weight + i * c->by_row + j * c->by_column;
                Shorts bits;
                if (back) {
                    for (int64_t slice = 1; slice < plan->slices; slice++) *tap += tap[slice * by_slice];
                    bits = rounded(*tap, DTYPE);
                    for (int64_t lane = 0; lane < count; lane++) weight[offsets[lane]] = bits[lane];
                } else {
                    UNROLLED for (int lane = 0; lane < LANES; lane++) bits[lane] = weight[offsets[lane]];
                    *tap = widened(bits, DTYPE);
                }
            }
    }
}

static void read_taps(const void *plan, int64_t vector, void *memory) { move_taps(plan, vector, 0); }
static void write_taps(const void *plan, int64_t vector, void *memory) { move_taps(plan, vector, 1); }

INLINE int64_t reach(const Axis *axis, int64_t positions) { return (positions - 1) * axis->step + (axis->taps - 1) * axis->gap + 1; }

INLINE int64_t offset_of(const Patches *p, int64_t image, int64_t y, int64_t x) {
    return image * p->by_image + (p->down.start + y * p->down.step) * p->down.pitch + (p->across.start + x * p->across.step) * p->across.pitch;
}

static Tile tile_at(const Plan *plan, int64_t index) {
    const Patches *input = &plan->c.input;
    const int64_t image = index / plan->across / plan->down, top = index / plan->across % plan->down * plan->height;
    const int64_t left = index % plan->across * plan->width;
    return (Tile){image, top, left, least(plan->height, input->down.positions - top), least(plan->width, input->across.positions - left),
                  offset_of(input, image, top, left), offset_of(&plan->c.result, image, top, left)};
}

/* Prefetches the pixels under one block of a tile, so that they come from memory while the tile before it is computed.
   The processor cannot foresee them, since only one vector of each pixel is read at a time. */
INLINE void prefetch(const Patches *p, int64_t to_tile, int64_t y, int64_t x, int64_t channel, int64_t spread) {
    const int64_t by_line = p->down.pitch, by_pixel = p->across.pitch * p->across.step / spread;
    const Element *first = p->data + to_tile + y * p->down.step * by_line + x * spread * by_pixel + channel;
    ROLLED for (int64_t i = 0; i < spread * spread; i++)
        UNROLLED for (int b = 0; b < BLOCK; b++) __builtin_prefetch(first + i / spread * by_line + (i % spread * BLOCK + b) * by_pixel, 0, 2);
}

INLINE void prefetch_block(const Plan *plan, const Tile *next, int64_t y, int64_t x, int64_t channel) {
    if (channel * sizeof(Element) % 64) return;
    if (plan->c.input.across.step == 2) prefetch(&plan->c.input, next->to_input, y, x, channel, 2);
    else prefetch(&plan->c.input, next->to_input, y, x, channel, 1);
    prefetch(&plan->c.result, next->to_result, y, x, channel, 1);
}

/* Widens what a tile's taps see of one vector of channels. */
static void fill_window(Vec *window, int64_t pitch, const Patches *p, Tile tile, int64_t channel) {
    const int64_t top = p->down.start + tile.top * p->down.step, left = p->across.start + tile.left * p->across.step;
    const int64_t height = reach(&p->down, tile.height), width = reach(&p->across, rounded_up(tile.width, BLOCK));
    const int64_t start = least(width, most(0, -left)), end = least(reach(&p->across, tile.width), p->across.size - left);
    const int64_t by_pixel = p->across.pitch, count = p->channels - channel;
    for (int64_t y = top; y < top + height; y++, window += pitch) {
        int64_t x = 0;
        if (inside(&p->down, y)) {
            const Element *line = p->data + tile.image * p->by_image + y * p->down.pitch + left * by_pixel + channel;
            ROLLED for (; x < start; x++) window[x] = 0;
            if (count >= LANES) for (; x < end; x++) window[x] = read(line + x * by_pixel, LANES);
            else ROLLED for (; x < end; x++) window[x] = read(line + x * by_pixel, count);
        }
        ROLLED for (; x < width; x++) window[x] = 0;
    }
}

/* Runs `statement` wherever a `pixel` of a window's line meets tap `j` of result `b`. With `TAPS` and `STEP` as
   constants, each pixel is loaded once. TAPS of 0 stands for any geometry, and takes the one tap `j`. */
#define EACH_MEETING(line, statement)                                          \
    UNROLLED for (int at = 0; at < (TAPS ? (BLOCK - 1) * STEP + TAPS : BLOCK); at++) { \
        const Vec loaded = (line)[TAPS ? at : at * across.step];               \
        const Vec pixel = GROUPED ? from_partners(loaded, turn) : loaded;      \
        UNROLLED for (int j = 0; j < (TAPS ? TAPS : 1); j++) {                 \
            const int b = (at - j) / STEP;                                     \
            if (at >= j && (at - j) % STEP == 0 && b < BLOCK) statement;       \
        }                                                                      \
    }

INLINE void convolve_window(const Plan *plan, Tile tile, const Tile *next, int64_t channel, const Vec *window, Vec *taps, int TAPS, int STEP, int GROUPED) {
    const Patches *out = &plan->c.result;
    const Axis down = plan->c.input.down, across = plan->c.input.across;
    const int64_t count = out->channels - channel, by_pixel = out->across.step * out->across.pitch, pitch = plan->pitch;
    const Vec bias = plan->c.bias ? read(plan->c.bias + channel, count) : 0;
    const int turns = GROUPED ? plan->c.members : 1;
    for (int64_t y = 0; y < tile.height; y++)
        for (int64_t x = 0; x < tile.width; x += BLOCK) {
            prefetch_block(plan, next, y, x, channel);
            Vec sums[BLOCK];
            UNROLLED for (int b = 0; b < BLOCK; b++) sums[b] = bias;
            const Vec *tap = taps;
            ROLLED for (int turn = 0; turn < turns; turn++)
                ROLLED for (int64_t i = 0; i < down.taps; i++) {
                    const Vec *line = window + (y * down.step + i * down.gap) * pitch + x * across.step;
                    ROLLED for (int64_t column = 0; column < (TAPS ? 1 : across.taps); column++, tap += TAPS ? TAPS : 1)
                        EACH_MEETING(line + column * across.gap, sums[b] = madd(pixel, tap[j], sums[b]))
                }
            Element *target = out->data + tile.to_result + y * out->down.step * out->down.pitch + x * by_pixel + channel;
            UNROLLED for (int b = 0; b < BLOCK; b++)
                if (x + b < tile.width) write(target + b * by_pixel, count, sums[b]);
        }
}

/* Adds a tile's part of the weight's gradient to `taps`. The result's gradient follows the window. */
INLINE void sum_window(const Plan *plan, Tile tile, const Tile *next, int64_t channel, const Vec *window, Vec *taps, int TAPS, int STEP, int GROUPED) {
    const Axis down = plan->c.input.down, across = plan->c.input.across;
    const Vec *slopes = window + plan->window_size;
    const int64_t pitch = plan->pitch;
    /* Each sum must wait for its last addition, so few taps get several sums each. */
    const int copies = TAPS == 0 ? 4 : TAPS <= 3 ? 2 : 1, width = TAPS ? TAPS : 1, turns = GROUPED ? plan->c.members : 1;
    ROLLED for (int turn = 0; turn < turns; turn++)
        ROLLED for (int64_t i = 0; i < down.taps; i++)
            ROLLED for (int64_t column = 0; column < (TAPS ? 1 : across.taps); column++, taps += width) {
                Vec sums[MOST_TAPS];
                UNROLLED for (int s = 0; s < copies * width; s++) sums[s] = 0;
                ROLLED for (int64_t y = 0; y < tile.height; y++)
                    ROLLED for (int64_t x = 0; x < tile.width; x += BLOCK) {
                        const Vec *line = window + (y * down.step + i * down.gap) * pitch + x * across.step + column * across.gap;
                        if (turn + i + column == 0) prefetch_block(plan, next, y, x, channel);
                        const Vec *slope = slopes + y * TILE + x;
                        EACH_MEETING(line, sums[b % copies * width + j] = madd(pixel, slope[b], sums[b % copies * width + j]))
                    }
                UNROLLED for (int s = 0; s < copies * width; s++) taps[s % width] += sums[s];
            }
}

#define FOR_GEOMETRY(function, ...)                                                    \
    {                                                                                  \
        const Axis *axis = &plan->c.input.across;                                      \
        const int64_t taps = axis->gap == 1 ? axis->taps : 0, step = axis->step;       \
        if (plan->c.members > 1 && taps == 3 && step == 1) function(__VA_ARGS__, 3, 1, 1); \
        else if (plan->c.members > 1) function(__VA_ARGS__, 0, 1, 1);                  \
        else if (taps == 3 && step == 1) function(__VA_ARGS__, 3, 1, 0);               \
        else if (taps == 5 && step == 1) function(__VA_ARGS__, 5, 1, 0);               \
        else if (taps == 7 && step == 1) function(__VA_ARGS__, 7, 1, 0);               \
        else function(__VA_ARGS__, 0, 1, 0);                                           \
    }

/* Goes through one slice of the tiles, for one range of the channels. */
INLINE void run_slice(const Plan *plan, int64_t job, Vec *window, int for_weight) {
    const int64_t channels = plan->c.input.channels, first = job % plan->ranges * CHANNELS, end = least(first + CHANNELS, channels);
    const int64_t slice = job / plan->ranges, tiles = plan->c.input.images * plan->down * plan->across;
    Vec *taps = plan->taps + (for_weight ? slice * parts_of(channels, LANES) * plan->tap_count : 0);
    for (int64_t i = first / LANES * plan->tap_count; for_weight && i < parts_of(end, LANES) * plan->tap_count; i++) taps[i] = 0;
    for (int64_t index = slice * tiles / plan->slices; index < (slice + 1) * tiles / plan->slices; index++) {
        const Tile tile = tile_at(plan, index), next = tile_at(plan, index + 1);
        for (int64_t channel = first; channel < end; channel += LANES) {
            Vec *own_taps = taps + channel / LANES * plan->tap_count;
            fill_window(window, plan->pitch, &plan->c.input, tile, channel);
            if (for_weight) {
                fill_window(window + plan->window_size, TILE, &plan->c.result, tile, channel);
                FOR_GEOMETRY(sum_window, plan, tile, &next, channel, window, own_taps)
            } else {
                FOR_GEOMETRY(convolve_window, plan, tile, &next, channel, window, own_taps)
            }
        }
    }
}

static void convolve_slice(const void *plan, int64_t job, void *memory) { run_slice(plan, job, memory, 0); }
static void sum_slice(const void *plan, int64_t job, void *memory) { run_slice(plan, job, memory, 1); }

static int prepare(Host *host, Plan *plan, const Convolution *c, int64_t most_slices) {
    const Axis *down = &c->input.down, *across = &c->input.across;
    /* A stride makes the window larger than its tile. */
    const int64_t height = even_part(down->positions, down->step > 1 ? TILE / 2 : TILE, 1);
    const int64_t width = across->step > 1 ? BLOCK : TILE, pitch = reach(across, width) | 1;
    *plan = (Plan){*c, height, width, parts_of(down->positions, height), parts_of(across->positions, width),
                   pitch, pitch * reach(down, height), parts_of(c->input.channels, CHANNELS)};
    plan->slices = least(most(2, most_slices / plan->ranges / 2 * 2), c->input.images * plan->down * plan->across);
    plan->tap_count = c->members * down->taps * across->taps;
    const int64_t vectors = plan->slices * parts_of(c->input.channels, LANES) * plan->tap_count;
    return (plan->taps = reserve(host, (plan->window_size + TILE * TILE) * sizeof(Vec), vectors * sizeof(Vec))) != NULL;
}

KERNEL(convolve, Convolution) {
    Plan plan;
    if (!prepare(host, &plan, task, 8 * host->threads)) return 0;
    in_parallel(host, read_taps, &plan, parts_of(task->input.channels, LANES));
    in_parallel(host, convolve_slice, &plan, plan.slices * plan.ranges);
    return 0;
}

/* `result` holds the result's gradient, and the weight's is written to `weight`. The slices follow from the shapes alone. */
KERNEL(weight_gradient, Convolution) {
    Plan plan;
    if (!prepare(host, &plan, task, MOST_SLICES)) return 0;
    in_parallel(host, sum_slice, &plan, plan.slices * plan.ranges);
    in_parallel(host, write_taps, &plan, parts_of(task->input.channels, LANES));
    return 0;
}
