/* Max pooling of 16-bit images with their channels last. Backward needs one byte for each result: the tap that won. */
#include "patches.h"

typedef uint8_t Bytes __attribute__((ext_vector_type(LANES)));
typedef uint8_t StoredBytes __attribute__((ext_vector_type(LANES), aligned(1), may_alias));

/* Backward, `input` gets its gradient and `result` holds its own. There are at least LANES channels, and no gaps. */
typedef struct { Patches input; Element *result; uint8_t *winners; } Pooling;

/* The last vector of channels overlaps the one before it, if it must. */
#define EACH_WHOLE_VECTOR(c, channels) for (int64_t done = 0, c = 0; done < channels; done += LANES, c = least(done, channels - LANES))

static void pool_line(const void *context, int64_t line, void *memory) {
    const Pooling p = *(const Pooling *)context;
    const Axis down = p.input.down, across = p.input.across;
    const int64_t channels = p.input.channels, top = down.start + line % down.positions * down.step;
    const int64_t first_y = most(top, 0), end_y = least(top + down.taps, down.size);
    const Element *image = p.input.data + line / down.positions * p.input.by_image;
    for (int64_t position = 0; position < across.positions; position++) {
        const int64_t left = across.start + position * across.step, at = (line * across.positions + position) * channels;
        const int64_t first_x = most(left, 0), end_x = least(left + across.taps, across.size);
        EACH_WHOLE_VECTOR(c, channels) {
            Vec peak = -INFINITY;
            Ints winner = (int32_t)((first_y - top) * across.taps + first_x - left);
            ROLLED for (int64_t y = first_y; y < end_y; y++)
                ROLLED for (int64_t x = first_x; x < end_x; x++) {
                    const Vec value = read(image + y * down.pitch + x * across.pitch + c, LANES);
                    const Ints wins = (value > peak) | (value != value); /* As in torch, a NaN wins. */
                    peak = choose(wins, value, peak), winner = wins ? (Ints)(int32_t)((y - top) * across.taps + x - left) : winner;
                }
            write(p.result + at + c, LANES, peak);
            *(StoredBytes *)(p.winners + at + c) = CONVERT(winner, Bytes);
        }
    }
}

/* The positions whose windows hold a pixel. */
typedef struct { int64_t first, end; } Positions;

INLINE Positions covering(const Axis *axis, int64_t pixel) {
    const int64_t from_start = pixel - axis->start;
    return (Positions){parts_of(most(0, from_start - axis->taps + 1), axis->step), least(axis->positions, from_start / axis->step + 1)};
}

static void unpool_line(const void *context, int64_t line, void *memory) {
    const Pooling p = *(const Pooling *)context;
    const Axis down = p.input.down, across = p.input.across;
    const int64_t channels = p.input.channels, image = line / down.size, y = line % down.size;
    const Positions rows = covering(&down, y);
    for (int64_t x = 0; x < across.size; x++) {
        const Positions columns = covering(&across, x);
        EACH_WHOLE_VECTOR(c, channels) {
            Vec sum = 0;
            ROLLED for (int64_t i = rows.first; i < rows.end; i++)
                ROLLED for (int64_t j = columns.first; j < columns.end; j++) {
                    const int32_t tap = (y - down.start - i * down.step) * across.taps + x - across.start - j * across.step;
                    const int64_t at = ((image * down.positions + i) * across.positions + j) * channels + c;
                    sum += choose(CONVERT(*(const StoredBytes *)(p.winners + at), Ints) == tap, read(p.result + at, LANES), 0);
                }
            write(p.input.data + image * p.input.by_image + y * down.pitch + x * across.pitch + c, LANES, sum);
        }
    }
}

KERNEL(max_pool, Pooling) {
    in_parallel(host, pool_line, task, task->input.images * task->input.down.positions);
    return 0;
}

KERNEL(max_pool_backward, Pooling) {
    in_parallel(host, unpool_line, task, task->input.images * task->input.down.size);
    return 0;
}
