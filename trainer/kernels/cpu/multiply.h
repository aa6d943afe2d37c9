/* The innermost loop of every matrix product: a tile of the result is summed in registers, in fp32.

   Operands are first laid out as *cells* of 32 bits. A cell is one fp32 value or, with PAIRS, two bfloat16 values
   that are neighbours along the summed index, the *depth*. One instruction then does two multiplications a lane. */
#pragma once
#include "vectors.h"

enum { ROWS = LANES == 16 ? 12 : 6, COLUMNS = 2 * LANES }; /* of a tile: as many sums as the registers hold */
enum { FEWEST_ROWS = ROWS / 3 };                           /* A tile at the edge has a third or two of the rows. */
enum { PER_CELL = PAIRS ? 2 : 1 };

/* Cell [i, d] of the left operand is at[i * by_row + d * by_depth]. */
typedef struct { const float *at; int64_t by_row, by_depth; } Left;
/* The right operand comes in panels of COLUMNS columns, whose cells of one depth lie side by side. */
typedef struct { const float *at; int64_t by_panel, by_depth; } Right;
typedef struct { float *at; int64_t by_row; } Sums;

INLINE Vec add_products(Vec a, Vec b, Vec sums, int pairs) {
#if PAIRS
    if (pairs) return _mm512_dpbf16_ps(sums, (__m512bh)b, (__m512bh)a);
#endif
    return madd(a, b, sums);
}

INLINE void multiply_tile(Sums out, Left a, Right b, int64_t depth, int add, int pairs, int rows, int vectors) {
    Vec sums[ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = 0;
    ROLLED for (int64_t d = 0; d < depth; d++, a.at += a.by_depth, b.at += b.by_depth) {
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[i][v] = add_products(a.at[i * a.by_row], get(b.at + v * LANES), sums[i][v], pairs);
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *target = out.at + i * out.by_row + v * LANES;
            put(target, add ? get(target) + sums[i][v] : sums[i][v]);
        }
}

INLINE void multiply_across(Sums out, Left a, Right b, int64_t width, int64_t depth, int add, int pairs, int rows) {
    for (; width > LANES; width -= COLUMNS, out.at += COLUMNS, b.at += b.by_panel) multiply_tile(out, a, b, depth, add, pairs, rows, 2);
    if (width > 0) multiply_tile(out, a, b, depth, add, pairs, rows, 1);
}

/* out = a b or, with `add`, out += a b, for a *strip* of at most ROWS rows. `depth` counts cells.
   It reads and writes whole multiples of FEWEST_ROWS rows and of LANES columns. */
INLINE void multiply_strip(Sums out, Left a, Right b, int64_t height, int64_t width, int64_t depth, int add, int pairs) {
    if (height > 2 * FEWEST_ROWS) multiply_across(out, a, b, width, depth, add, pairs, ROWS);
    else if (height > FEWEST_ROWS) multiply_across(out, a, b, width, depth, add, pairs, 2 * FEWEST_ROWS);
    else multiply_across(out, a, b, width, depth, add, pairs, FEWEST_ROWS);
}

INLINE void multiply(Sums out, Left a, Right b, int64_t height, int64_t width, int64_t depth, int add, int pairs) {
    for (; height > 0; height -= ROWS, out.at += ROWS * out.by_row, a.at += ROWS * a.by_row)
        multiply_strip(out, a, b, height, width, depth, add, pairs);
}

/* A vector of cells from values that follow one another along the depth, of which `left` remain. */
INLINE Vec read_cells(const Element *source, int64_t left) {
#if PAIRS
    return left >= 2 * LANES ? get((const float *)source) : (Vec)_mm512_maskz_loadu_epi16((1u << left) - 1, source);
#else
    return read(source, left);
#endif
}

/* Lays up to LANES rows, each of `depth` values, out as neighbouring columns of a right operand. */
static inline void rows_to_columns(float *target, int64_t by_depth, const Element **rows, int64_t count, int64_t depth) {
    for (int64_t d = 0; d < depth; d += LANES * PER_CELL) {
        Vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = read_cells(rows[i < count ? i : 0] + d, depth - d);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) put(target + (d / PER_CELL + i) * by_depth, square[i]);
    }
}
