/* A matrix product that sums in fp32 and rounds once. Either operand may be the patches of images, which makes it a
   convolution or one of its gradients. Blocks are laid out in the cache as they are needed, so no fp32 copy and no
   matrix of patches ever reaches memory. The order of the sums follows from the shapes alone. */
#include "multiply.h"
#include "patches.h"

/* The size of a block, in cells. One strip of a block fits in the L1 cache, and the whole block in L2. */
enum { HEIGHT = 288, WIDTH = 256, DEPTH = 256 };
/* Rows are padded, because rows that are a power of two apart would compete for the same cache lines. */
enum { PITCH = DEPTH + 16, SUMS_PITCH = WIDTH + 16 };
enum { STRIP = ROWS * PITCH };         /* cells of one strip of the left operand */
enum { PANEL = COLUMNS * PITCH + 16 }; /* cells of one panel of the right operand */
enum { BATCH = 16 };                   /* rows of patches that are gathered at a time */
enum { LINE = 2 * PITCH };             /* room for the values of one such row */
enum { MOST_SLICES = 64 };             /* parts into which threads may cut the depth */
enum { SHORTEST_SLICE = 2048 };        /* the least depth of such a part */
enum { MOST_PARTIAL_SUMS = 1 << 20 };  /* floats that all parts' sums may take together */

/* out = a b + bias, for each group. An operand that is `by_depth` has a row for each index of the sum. */
typedef struct {
    Patches a, b, out;
    const Element *bias;
    int64_t groups, a_by_depth, b_by_depth;
} Product;

typedef struct {
    Product p;
    int64_t m, n, k, height, width, down, across, slices;
    float *partial; /* With several slices of the depth, each has its own sums here. */
} Plan;

typedef struct {
    float a[HEIGHT / ROWS * STRIP + LANES], b[WIDTH / COLUMNS * PANEL], sums[HEIGHT * SUMS_PITCH];
    Element lines[BATCH * LINE];
} Blocks;

/* Walks down some of the columns of a matrix of patches. */
typedef struct {
    const Patches *p;
    Element *data;
    int64_t count; /* of the columns */
    int64_t pitch; /* In a plain matrix, the rows lie this far apart and `data` is the next. Otherwise it is 0. */
    int64_t image, y, x, tap_y, tap_x, channel;
} Walk;

INLINE int visits_each_pixel(const Axis *axis) { return axis->taps == 1 && axis->step == 1 && !axis->start && axis->positions == axis->size; }

static Walk walk_from(const Patches *p, int64_t group, int64_t row, int64_t column, int64_t count) {
    Element *data = p->data + group * p->by_group;
    const int64_t pitch = p->across.pitch;
    const int even = p->down.pitch == p->across.size * pitch && p->by_image == p->down.size * p->down.pitch;
    if (pitch && even && visits_each_pixel(&p->down) && visits_each_pixel(&p->across)) return (Walk){p, data + row * pitch + column, count, pitch};
    const int64_t line = row / p->across.positions, tap = column / p->channels;
    return (Walk){p, data, count, 0, line / p->down.positions, line % p->down.positions, row % p->across.positions,
                  tap / p->across.taps, tap % p->across.taps, column % p->channels};
}

/* Copies `count` values, or zeros if `source` is null. It may write up to a vector more. */
INLINE void copy_run(Element *target, const Element *source, int64_t count) {
    enum { STEP = sizeof(Vec) / sizeof(Element) };
    int64_t i = 0;
    if (!source) {
        ROLLED for (; i < count; i += STEP) put((float *)(target + i), 0);
        return;
    }
    ROLLED for (; i + STEP <= count; i += STEP) put((float *)(target + i), get((const float *)(source + i)));
    if (i == count) return;
    if (i > 0) return put((float *)(target + count - STEP), get((const float *)(source + count - STEP)));
    if (DTYPE == FLOAT32) return put((float *)target, read(source, count));
    store_shorts((uint16_t *)target, LANES, load_shorts((const uint16_t *)source, count));
    if (count > LANES) store_shorts((uint16_t *)target + count - LANES, LANES, load_shorts((const uint16_t *)source + count - LANES, LANES));
}

/* A row that is put together in `line`, from the window whose first tap is at [top, left] of `image`. */
typedef struct { Element *line; const Element *image; int64_t top, left; } Patch;

/* Unless some of them are padding, the taps of one line of a window may be `unbroken`: one run of memory. */
static void gather(const Patch *patches, int64_t count, const Walk *w, int unbroken) {
    const Axis down = w->p->down, across = w->p->across;
    const int64_t channels = w->p->channels;
    for (int64_t done = 0, y = w->tap_y * down.gap, tap = w->tap_x, channel = w->channel; done < w->count; channel = 0) {
        const int64_t taps = unbroken ? across.taps - tap : 1, x = tap * across.gap;
        const int64_t length = least(taps * channels - channel, w->count - done);
        ROLLED for (const Patch *patch = patches; patch < patches + count; patch++) {
            const Element *source = patch->image + (patch->top + y) * down.pitch + (patch->left + x) * across.pitch + channel;
            copy_run(patch->line + done, inside(&down, patch->top + y) && inside(&across, patch->left + x) ? source : NULL, length);
        }
        done += length, tap += taps;
        if (tap == across.taps) tap = 0, y += down.gap;
    }
}

static void next_patches(Element **rows, int64_t count, Walk *w, Element *lines) {
    const Axis down = w->p->down, across = w->p->across;
    const int64_t channels = w->p->channels, by_image = w->p->by_image, in_one_tap = w->channel + w->count <= channels;
    const int64_t adjacent = across.gap * across.pitch == channels, reach = (across.taps - 1) * across.gap;
    const int64_t to_y = w->tap_y * down.gap, to_x = w->tap_x * across.gap, channel = w->channel;
    int64_t image = w->image, y = w->y, x = w->x, unbroken = 0, broken = BATCH;
    Patch patches[BATCH]; /* The unbroken ones fill it from the front, and the others from the back. */
    for (int64_t i = 0; i < count; i++) {
        Element *pixels = w->data + image * by_image;
        const int64_t top = down.start + y * down.step, left = across.start + x * across.step;
        if (in_one_tap && inside(&down, top + to_y) && inside(&across, left + to_x))
            rows[i] = pixels + (top + to_y) * down.pitch + (left + to_x) * across.pitch + channel;
        else
            patches[adjacent && left >= 0 && left + reach < across.size ? unbroken++ : --broken] = (Patch){rows[i] = lines + i * LINE, pixels, top, left};
        if (++x == across.positions && (x = 0, ++y == down.positions)) y = 0, image++;
    }
    w->image = image, w->y = y, w->x = x;
    if (unbroken) gather(patches, unbroken, w, 1);
    if (broken < BATCH) gather(patches + broken, BATCH - broken, w, 0);
}

/* Finds the next `count` rows. One that is not in one piece is put together in `lines`. */
INLINE void next_rows(Element **rows, int64_t count, Walk *w, Element *lines) {
    if (!w->pitch) return next_patches(rows, count, w, lines);
    ROLLED for (int64_t i = 0; i < count; i++) rows[i] = w->data + i * w->pitch;
    w->data += count * w->pitch;
}

/* Prefetches the columns from `start` to `end` of a plain matrix's next rows, so that they come while others are used. */
INLINE void prefetch(const Walk *w, int64_t first_row, int64_t rows, int64_t start, int64_t end) {
    enum { CACHE_LINE = 64 / sizeof(Element) };
    if (!w->pitch) return;
    ROLLED for (int64_t column = rounded_up(start, CACHE_LINE); column < least(end, w->count); column += CACHE_LINE)
        UNROLLED for (int64_t i = first_row; i < first_row + rows; i++) __builtin_prefetch(w->data + i * w->pitch + column, 0, 2);
}

/* Lays out an operand whose rows are the depth, as groups of `span` columns that are `by_span` cells apart. */
INLINE void lay_out_by_depth(float *target, int span, int64_t by_span, Walk walk, int64_t depth, Element *lines) {
    Element *rows[BATCH];
    for (int64_t front = 0; front < depth; front += BATCH) {
        const int64_t count = least(BATCH, depth - front);
        next_rows(rows, count, &walk, lines);
        for (int64_t d = 0; d < count; d += PER_CELL) {
            float *cells = target + (front + d) / PER_CELL * span;
            prefetch(&walk, d, PER_CELL, 0, walk.count);
            const Element *first = rows[d];
            for (int64_t column = 0; column < walk.count; column += span, cells += by_span)
                UNROLLED for (int v = 0; v < span; v += LANES) {
                    const int64_t at = column + v, left = walk.count - at;
                    if (left <= 0) break;
#if PAIRS
                    const Bits high = d + 1 < count ? CONVERT(load_shorts(rows[d + 1] + at, left), Bits) << 16 : 0;
                    put(cells + v, (Vec)(CONVERT(load_shorts(first + at, left), Bits) | high));
#else
                    put(cells + v, read(first + at, left));
#endif
                }
        }
    }
}

static void lay_out_right(Blocks *own, const Product *p, int64_t group, int64_t front, int64_t depth, int64_t left, int64_t width) {
    if (p->b_by_depth) return lay_out_by_depth(own->b, COLUMNS, PANEL, walk_from(&p->b, group, front, left, width), depth, own->lines);
    Walk walk = walk_from(&p->b, group, left, front, depth);
    for (int64_t j = 0; j < width; j += LANES) {
        Element *rows[LANES];
        next_rows(rows, least(LANES, width - j), &walk, own->lines);
        rows_to_columns(own->b + j / COLUMNS * PANEL + j % COLUMNS, COLUMNS, (const Element **)rows, width - j, depth);
    }
}

static void lay_out_strip(Blocks *own, Walk *walk, int64_t height) {
    Element *rows[ROWS];
    enum { STEP = LANES * PER_CELL };
    const int64_t depth = walk->count;
    next_rows(rows, height, walk, own->lines);
    for (int64_t i = 0; i < rounded_up(height, FEWEST_ROWS); i++) {
        const Element *row = rows[i < height ? i : 0];
        float *cells = own->a + i * PITCH;
        int64_t left = depth;
        ROLLED for (; left >= STEP; left -= STEP, row += STEP, cells += LANES) put(cells, read_cells(row, STEP));
        if (left) put(cells, read_cells(row, left));
    }
}

static void finish_rows(Walk *walk, const float *sums, int64_t pitch, int64_t height, const Element *bias) {
    Element *rows[ROWS];
    next_rows(rows, height, walk, NULL);
    const int64_t width = walk->count;
    for (int64_t i = 0; i < height; i++, sums += pitch) {
        Element *row = rows[i];
        if (bias) EACH_VECTOR(c, 0, width, write(row + c, left, get(sums + c) + read(bias + c, left)))
        else EACH_VECTOR(c, 0, width, write(row + c, left, get(sums + c)))
    }
}

INLINE float *partial_row(const Plan *plan, int64_t slice, int64_t group, int64_t row) {
    return plan->partial + ((group * plan->m + row) * plan->slices + slice) * rounded_up(plan->n, LANES);
}

static void multiply_block(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const Product *p = &plan->p;
    Blocks *own = memory;
    const int64_t left = job % plan->across * plan->width, group = job / plan->across % p->groups;
    const int64_t rest = job / plan->across / p->groups, top = rest % plan->down * plan->height, slice = rest / plan->down;
    const int64_t height = least(plan->height, plan->m - top), width = least(plan->width, plan->n - left);
    const int64_t start = slice * plan->k / plan->slices, end = (slice + 1) * plan->k / plan->slices;
    const int64_t step = even_part(end - start, DEPTH * PER_CELL, 32);
    Walk out = walk_from(&p->out, group, top, left, width);
    for (int64_t front = start; front < end; front += step) {
        const int64_t depth = least(step, end - front), cells = parts_of(depth, PER_CELL);
        const int64_t share = parts_of(depth, parts_of(width, COLUMNS)); /* of the next strip, for each panel to ask for */
        Walk a = p->a_by_depth ? walk_from(&p->a, group, front, top, height) : walk_from(&p->a, group, top, front, depth);
        lay_out_right(own, p, group, front, depth, left, width);
        if (p->a_by_depth) lay_out_by_depth(own->a, ROWS, STRIP, a, depth, own->lines);
        for (int64_t i = 0; i < height; i += ROWS) {
            const int64_t rows = least(ROWS, height - i);
            /* Sums that are finished at once need no room of their own, and so stay in the first cache. */
            const Sums sums = {own->sums + (step < end - start ? i * SUMS_PITCH : 0), SUMS_PITCH};
            const int last = front + depth == end;
            if (!p->a_by_depth) lay_out_strip(own, &a, rows);
            for (int64_t j = 0, asked = 0; j < width; j += COLUMNS, asked += share) {
                const Sums tile = {sums.at + j, SUMS_PITCH};
                const Right b = {own->b + j / COLUMNS * PANEL, 0, COLUMNS};
                if (last) prefetch(&out, 0, ROWS, j, j + COLUMNS);
                if (p->a_by_depth) {
                    multiply_strip(tile, (Left){own->a + i / ROWS * STRIP, 1, ROWS}, b, rows, least(COLUMNS, width - j), cells, front > start, PAIRS);
                } else {
                    prefetch(&a, 0, ROWS, asked, asked + share);
                    multiply_strip(tile, (Left){own->a, PITCH, 1}, b, rows, least(COLUMNS, width - j), cells, front > start, PAIRS);
                }
            }
            if (!last) continue;
            if (plan->slices == 1) finish_rows(&out, sums.at, SUMS_PITCH, rows, p->bias ? p->bias + group * plan->n + left : NULL);
            else
                for (int64_t row = 0; row < rows; row++)
                    for (int64_t c = 0; c < width; c += LANES)
                        put(partial_row(plan, slice, group, top + i + row) + left + c, get(sums.at + row * SUMS_PITCH + c));
        }
    }
}

static void add_slices(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const int64_t strips = parts_of(plan->m, ROWS), group = job / strips, top = job % strips * ROWS;
    const int64_t height = least(ROWS, plan->m - top), pitch = rounded_up(plan->n, LANES);
    for (int64_t row = top; row < top + height; row++) {
        float *sums = partial_row(plan, 0, group, row);
        for (int64_t slice = 1; slice < plan->slices; slice++)
            for (int64_t c = 0; c < pitch; c += LANES) put(sums + c, get(sums + c) + get(sums + slice * pitch + c));
    }
    Walk out = walk_from(&plan->p.out, group, top, 0, plan->n);
    const Element *bias = plan->p.bias ? plan->p.bias + group * plan->n : NULL;
    finish_rows(&out, partial_row(plan, 0, group, top), plan->slices * pitch, height, bias);
}

KERNEL(product, Product) {
    const int64_t m = rows_of(&task->out), n = columns_of(&task->out), groups = task->groups;
    const int64_t k = task->a_by_depth ? rows_of(&task->a) : columns_of(&task->a);
    /* A weight's gradient is small and sums over many rows, so the threads share those rows instead. */
    const int64_t affordable = least(least(MOST_SLICES, k / SHORTEST_SLICE), MOST_PARTIAL_SUMS / (groups * m * n));
    const int64_t slices = task->a_by_depth ? most(1, affordable / 2 * 2) : 1;
    /* Blocks are cut until each thread has as many as the others. That changes no sum. */
    int64_t down = parts_of(m, HEIGHT), across = parts_of(n, WIDTH);
    for (int64_t jobs; (jobs = slices * groups * down * across) < 8 * host->threads && jobs % host->threads;) {
        if (most(m / down, n / across) < 2 * COLUMNS) break;
        m / down > n / across ? down++ : across++;
    }
    const int64_t height = rounded_up(parts_of(m, down), ROWS), width = rounded_up(parts_of(n, across), COLUMNS);
    Plan plan = {*task, m, n, k, height, width, parts_of(m, height), parts_of(n, width), slices};
    const int64_t partial_sums = slices > 1 ? slices * groups * m * rounded_up(n, LANES) : 0;
    if (!(plan.partial = reserve(host, sizeof(Blocks), partial_sums * sizeof(float)))) return 0;
    in_parallel(host, multiply_block, &plan, slices * plan.down * groups * plan.across);
    if (slices > 1) in_parallel(host, add_slices, &plan, groups * parts_of(m, ROWS));
    return 0;
}
