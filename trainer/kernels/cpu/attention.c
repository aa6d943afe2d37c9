/* Attention on 16-bit operands, computed in fp32, one head at a time, so that its scores stay in the cache.
   Backward computes them again, and so needs nothing but the operands. */
#include "vectors.h"

enum { ROWS = 6, COLUMNS = 2 * LANES, QUERIES = 18 * ROWS }; /* held in registers; and queries at a time */

typedef struct { uint16_t *data; int64_t by_image, by_head, by_token; } Operand;
typedef struct {
    int64_t images, heads, queries, keys, width;
    Operand query, key, value, result;    /* Backward, `result` is its gradient, */
    Operand for_query, for_key, for_value; /* and only then are these set. */
} Problem;
typedef struct { float *at; int64_t down, across; } Matrix; /* with the steps to the next row and column */

static inline int64_t rounded_up(int64_t size, int64_t part) { return parts_of(size, part) * part; }
static inline Matrix transposed(Matrix m) { return (Matrix){m.at, m.across, m.down}; }

/* out = a b, or out += a b. Up to a block of rows and columns past the edges is read and written. */
static void multiply(Matrix out, Matrix a, Matrix b, int64_t height, int64_t width, int64_t depth, int add) {
    for (int64_t j = 0; j < width; j += COLUMNS)
        for (int64_t i = 0; i < height; i += ROWS) {
#define EACH_ROW(step) step(0) step(1) step(2) step(3) step(4) step(5)
#define START(r) Vec low##r = all(0), high##r = all(0);
#define ADD(r) x = all(left[r * a.down]), low##r = madd(x, low, low##r), high##r = madd(x, high, high##r);
#define CARRY(r) low##r += load(sums, r * out.down, LANES, FLOAT32), high##r += load(sums, r * out.down + LANES, LANES, FLOAT32);
#define KEEP(r) store(sums, r * out.down, LANES, low##r, FLOAT32), store(sums, r * out.down + LANES, LANES, high##r, FLOAT32);
            const float *left = a.at + i * a.down, *right = b.at + j;
            float *sums = out.at + i * out.down + j;
            EACH_ROW(START)
#pragma GCC unroll 4
            for (int64_t d = 0; d < depth; d++, left += a.across, right += b.down) {
                Vec x, low = load(right, 0, LANES, FLOAT32), high = load(right, LANES, LANES, FLOAT32);
                EACH_ROW(ADD)
            }
            if (add) { EACH_ROW(CARRY) }
            EACH_ROW(KEEP)
        }
}

/* Widens `count` tokens of a head into rows or, going `back`, rounds them. */
static void move(Matrix m, const Operand *o, const Problem *p, int64_t head, int64_t first, int64_t count, int back, int dtype) {
    uint16_t *token = o->data + head / p->heads * o->by_image + head % p->heads * o->by_head + first * o->by_token;
    for (int64_t i = 0; i < count; i++, token += o->by_token)
        for (int64_t c = 0; c < p->width; c += LANES) {
            if (back) store(token, c, p->width - c, load(m.at, i * m.down + c, LANES, FLOAT32), dtype);
            else store(m.at, i * m.down + c, LANES, load(token, c, p->width - c, dtype), FLOAT32);
        }
}

static void transpose(Matrix target, Matrix source, int64_t height, int64_t width) {
    for (int64_t c = 0; c < width; c++)
        for (int64_t i = 0; i < height; i++) target.at[c * target.down + i] = source.at[i * source.down + c];
}

static void softmax(float *row, int64_t count, float scale) {
    for (int64_t i = count; i % LANES; i++) row[i] = -INFINITY;
    Vec peaks = all(-INFINITY), sums = all(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec x = load(row, i, LANES, FLOAT32);
        peaks = choose(x > peaks, x, peaks);
    }
    float peak = peaks[0]; /* A NaN that is dropped here comes back through the exponentials. */
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec share = exp_of_negative((load(row, i, LANES, FLOAT32) - peak) * scale);
        store(row, i, LANES, share, FLOAT32), sums += share;
    }
    const float inverse = 1 / total(sums);
    for (int64_t i = 0; i < count; i++) row[i] *= inverse;
}

/* Turns the gradient of a row's shares into that of its scores. */
static void softmax_backward(float *slopes, const float *shares, int64_t count, float scale) {
    for (int64_t i = count; i % LANES; i++) slopes[i] = 0;
    Vec sums = all(0);
    for (int64_t i = 0; i < count; i += LANES) sums = madd(load(slopes, i, LANES, FLOAT32), load(shares, i, LANES, FLOAT32), sums);
    const float mean = total(sums);
    for (int64_t i = 0; i < count; i++) slopes[i] = (slopes[i] - mean) * shares[i] * scale;
}

/* `scale` is above 0. Returns 1 if memory ran out. */
double attend(const Problem *p, double scale, int64_t dtype, int64_t threads) {
    const int64_t keys = p->keys, width = p->width, backward = p->for_query.data != 0;
    /* The extra columns keep the rows from meeting in the same few lines of the cache. */
    const int64_t narrow = rounded_up(width, 2 * COLUMNS) + COLUMNS, wide = rounded_up(keys + ROWS, 2 * COLUMNS) + COLUMNS;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *const memory = calloc(6 * wide * narrow + 3 * QUERIES * narrow + 2 * QUERIES * wide + COLUMNS, sizeof(float));
        float *next = (float *)rounded_up((intptr_t)memory, 64);
#define TAKE(name, rows, pitch) const Matrix name = {next, pitch, 1}; next += (rows) * (pitch);
        TAKE(key, wide, narrow) TAKE(value, wide, narrow) TAKE(for_key, wide, narrow) TAKE(for_value, wide, narrow)
        TAKE(key_columns, narrow, wide) TAKE(value_columns, narrow, wide) TAKE(shares, QUERIES, wide) TAKE(slopes, QUERIES, wide)
        TAKE(query, QUERIES, narrow) TAKE(result, QUERIES, narrow) TAKE(for_query, QUERIES, narrow)
        failed = !memory;
#pragma omp for schedule(dynamic)
        for (int64_t head = 0; head < p->images * p->heads; head++) {
            if (failed) continue;
            move(key, &p->key, p, head, 0, keys, 0, dtype), move(value, &p->value, p, head, 0, keys, 0, dtype);
            transpose(key_columns, key, keys, width);
            if (backward) transpose(value_columns, value, keys, width);
            for (int64_t first = 0; first < p->queries; first += QUERIES) {
                const int64_t count = least(QUERIES, p->queries - first);
                move(query, &p->query, p, head, first, count, 0, dtype);
                multiply(shares, query, key_columns, count, keys, width, 0);
                for (int64_t i = 0; i < count; i++) softmax(shares.at + i * wide, keys, scale);
                if (!backward) multiply(result, shares, value, count, width, keys, 0);
                move(result, &p->result, p, head, first, count, !backward, dtype);
                if (!backward) continue;
                multiply(for_value, transposed(shares), result, keys, width, count, first > 0);
                multiply(slopes, result, value_columns, count, keys, width, 0);
                for (int64_t i = 0; i < count; i++) softmax_backward(slopes.at + i * wide, shares.at + i * wide, keys, scale);
                multiply(for_key, transposed(slopes), query, keys, width, count, first > 0);
                multiply(for_query, slopes, key, count, width, keys, 0);
                move(for_query, &p->for_query, p, head, first, count, 1, dtype);
            }
            if (backward) move(for_key, &p->for_key, p, head, 0, keys, 1, dtype), move(for_value, &p->for_value, p, head, 0, keys, 1, dtype);
        }
        free(memory);
    }
    return failed;
}
