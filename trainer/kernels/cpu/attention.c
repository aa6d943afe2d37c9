/* Attention on 16-bit operands, computed in fp32, one head at a time, so that its scores stay in the cache.
   Backward computes them again, and so needs nothing but the operands. */
#include "multiply.h"

enum { QUERIES = 108 }; /* queries that are attended at a time */

typedef struct { Element *data; int64_t by_image, by_head, by_token; } Operand;
typedef struct {
    int64_t images, heads, queries, keys, width;
    double scale;                          /* above 0 */
    Operand query, key, value, result;     /* Backward, `result` is its gradient, */
    Operand for_query, for_key, for_value; /* and only then are these set. */
} Problem;

/* Rows have an odd number of cache lines, so that they do not evict each other, and room for whole tiles. */
INLINE int64_t narrow_pitch(const Problem *p) { return rounded_up(p->width, 16) | 16; }
INLINE int64_t wide_pitch(const Problem *p) { return rounded_up(p->keys + FEWEST_ROWS, 16) | 16; }

INLINE Left rows(Sums m) { return (Left){m.at, m.by_row, 1}; }
INLINE Left columns(Sums m) { return (Left){m.at, 1, m.by_row}; }
INLINE Right panels(Sums m) { return (Right){m.at, COLUMNS, m.by_row}; }

/* The scores are products of two 16-bit operands, so they can use pairs. The other products have an fp32 operand. */
static void multiply_cells(Sums out, Sums a, Sums b, int64_t height, int64_t width, int64_t depth) {
    multiply(out, rows(a), panels(b), height, width, parts_of(depth, PER_CELL), 0, PAIRS);
}

static void multiply_rows(Sums out, Sums a, Sums b, int64_t height, int64_t width, int64_t depth) {
    multiply(out, rows(a), panels(b), height, width, depth, 0, 0);
}

static void add_columns(Sums out, Sums a, Sums b, int64_t height, int64_t width, int64_t depth, int add) {
    multiply(out, columns(a), panels(b), height, width, depth, add, 0);
}

INLINE Element *token_of(const Operand *o, const Problem *p, int64_t head, int64_t token) {
    return o->data + head / p->heads * o->by_image + head % p->heads * o->by_head + token * o->by_token;
}

typedef enum { WIDEN, TO_CELLS, ROUND_BACK } Move;

/* Moves `count` tokens of a head between the operand and the rows of a matrix. */
static void move(Move how, Sums m, const Operand *o, const Problem *p, int64_t head, int64_t first, int64_t count) {
    Element *token = token_of(o, p, head, first);
    const int64_t width = p->width;
    for (int64_t i = 0; i < count; i++, token += o->by_token, m.at += m.by_row) {
        if (how == WIDEN) EACH_VECTOR(c, 0, width, put(m.at + c, read(token + c, left)))
        else if (how == ROUND_BACK) EACH_VECTOR(c, 0, width, write(token + c, left, get(m.at + c)))
        else for (int64_t c = 0; c < width; c += LANES * PER_CELL) put(m.at + c / PER_CELL, read_cells(token + c, width - c));
    }
}

static void tokens_to_columns(Sums m, const Operand *o, const Problem *p, int64_t head) {
    for (int64_t first = 0; first < p->keys; first += LANES) {
        const Element *tokens[LANES], *token = token_of(o, p, head, first);
        for (int i = 0; i < LANES; i++) tokens[i] = token + i * o->by_token;
        rows_to_columns(m.at + first, m.by_row, tokens, p->keys - first, p->width);
    }
}

static void softmax(float *row, int64_t count, float scale) {
    Vec peaks = -INFINITY, sums = 0;
    /* A NaN that is dropped here comes back through the exponentials. */
    EACH_VECTOR(i, 0, count, const Vec x = choose(first_lanes(left), get(row + i), -INFINITY); peaks = choose(x > peaks, x, peaks))
    const float peak = largest(peaks);
    EACH_VECTOR(i, 0, count, const Vec share = choose(first_lanes(left), exp_of_negative((get(row + i) - peak) * scale), 0);
                put(row + i, share), sums += share)
    const float inverse = 1 / total(sums);
    for (int64_t i = 0; i < count; i += LANES) put(row + i, get(row + i) * inverse);
}

/* Turns the gradient of a row's shares into that of its scores. */
static void softmax_backward(float *slopes, const float *shares, int64_t count, float scale) {
    Vec sums = 0;
    EACH_VECTOR(i, 0, count, sums = madd(choose(first_lanes(left), get(slopes + i), 0), get(shares + i), sums))
    const float mean = total(sums);
    for (int64_t i = 0; i < count; i += LANES) put(slopes + i, (get(slopes + i) - mean) * get(shares + i) * scale);
}

static void attend_head(const void *context, int64_t head, void *memory) {
    const Problem *p = context;
    const int64_t keys = p->keys, width = p->width, narrow = narrow_pitch(p), wide = wide_pitch(p), backward = p->for_query.data != NULL;
    float *next = memory;
#define TAKE(name, rows, pitch) const Sums name = {next, pitch}; next += (rows) * (pitch);
    TAKE(tokens, wide, narrow) TAKE(key_columns, narrow, wide) TAKE(shares, QUERIES, wide) TAKE(block, QUERIES, narrow)
    TAKE(for_key, wide, narrow) TAKE(for_value, wide, narrow) TAKE(value_columns, narrow, wide) TAKE(slopes, QUERIES, wide)

    move(WIDEN, tokens, backward ? &p->key : &p->value, p, head, 0, keys);
    tokens_to_columns(key_columns, &p->key, p, head);
    if (backward) tokens_to_columns(value_columns, &p->value, p, head);
    for (int64_t first = 0; first < p->queries; first += QUERIES) {
        const int64_t count = least(QUERIES, p->queries - first);
        move(TO_CELLS, block, &p->query, p, head, first, count);
        multiply_cells(shares, block, key_columns, count, keys, width);
        for (int64_t i = 0; i < count; i++) softmax(shares.at + i * wide, keys, p->scale);
        if (backward) {
            move(TO_CELLS, block, &p->result, p, head, first, count);
            multiply_cells(slopes, block, value_columns, count, keys, width);
            for (int64_t i = 0; i < count; i++) softmax_backward(slopes.at + i * wide, shares.at + i * wide, keys, p->scale);
            if (PAIRS) move(WIDEN, block, &p->result, p, head, first, count);
            add_columns(for_value, shares, block, keys, width, count, first > 0);
            move(WIDEN, block, &p->query, p, head, first, count);
            add_columns(for_key, slopes, block, keys, width, count, first > 0);
        }
        multiply_rows(block, backward ? slopes : shares, tokens, count, width, keys);
        move(ROUND_BACK, block, backward ? &p->for_query : &p->result, p, head, first, count);
    }
    if (backward) move(ROUND_BACK, for_key, &p->for_key, p, head, 0, keys), move(ROUND_BACK, for_value, &p->for_value, p, head, 0, keys);
}

KERNEL(attend, Problem) {
    const int64_t narrow = narrow_pitch(task), wide = wide_pitch(task);
    if (reserve(host, (5 * wide * narrow + QUERIES * (narrow + 2 * wide)) * sizeof(float), 0))
        in_parallel(host, attend_head, task, task->images * task->heads);
    return 0;
}
