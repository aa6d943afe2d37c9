/* A product of 16-bit matrices that accumulates in fp32 and rounds once, for processors with AVX2.
   Blocks are widened into the cache as they are needed, so no fp32 copy of a matrix ever reaches memory.
   The order of the sums follows from the shapes alone, whatever the number of threads. */
#include "convert.h"

enum { ROWS = 6, COLUMNS = 16 };                    /* of the result, held in registers */
enum { HEIGHT = 264, WIDTH = 400, DEPTH = 256 };    /* of the blocks, which stay in the cache */
enum { PITCH = DEPTH + 24 };                        /* at least HEIGHT; a power of two would thrash the cache */
enum { SCRATCH = PITCH * PITCH + PITCH * WIDTH + HEIGHT * WIDTH };

typedef struct {
    const uint16_t *a, *b;
    int64_t m, n, k;
    int a_transposed, b_transposed;
} Product;

static inline int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }
static inline int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

INLINE void widen_row(float *target, const uint16_t *source, int dtype, int count) {
    int i = 0;
    for (; i + 8 <= count; i += 8) _mm256_storeu_ps(target + i, load8(source + i, dtype));
    if (i < count) widen(target + i, source, dtype, i, count - i);
}

/* Eight rows of eight values become eight columns of a panel. */
INLINE void widen_transposing(float *panel, const uint16_t *source, int64_t pitch, int dtype) {
    __m256 r[8], t[8];
    for (int i = 0; i < 8; i++) r[i] = load8(source + i * pitch, dtype);
    for (int i = 0; i < 8; i += 2) t[i] = _mm256_unpacklo_ps(r[i], r[i + 1]), t[i + 1] = _mm256_unpackhi_ps(r[i], r[i + 1]);
    for (int i = 0; i < 8; i += 4)
        for (int j = 0; j < 2; j++) {
            r[i + 2 * j] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
            r[i + 2 * j + 1] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0xEE);
        }
    for (int i = 0; i < 4; i++) {
        _mm256_store_ps(panel + i * COLUMNS, _mm256_permute2f128_ps(r[i], r[i + 4], 0x20));
        _mm256_store_ps(panel + (i + 4) * COLUMNS, _mm256_permute2f128_ps(r[i], r[i + 4], 0x31));
    }
}

/* A block of `b` as panels of COLUMNS columns. Columns past its edge keep old values, which no result reads. */
INLINE void widen_panels(float *panels, const Product *p, int dtype, int64_t front, int depth, int64_t left, int width) {
    if (!p->b_transposed) {
        for (int d = 0; d < depth; d++) {
            const uint16_t *row = p->b + (front + d) * p->n + left;
            int j = 0;
            for (; j + COLUMNS <= width; j += COLUMNS) widen_row(panels + j * PITCH + d * COLUMNS, row + j, dtype, COLUMNS);
            widen_row(panels + j * PITCH + d * COLUMNS, row + j, dtype, width - j);
        }
        return;
    }
    for (int j = 0; j < width; j += 8) {
        float *panel = panels + (j - j % COLUMNS) * PITCH + j % COLUMNS;
        const uint16_t *source = p->b + (left + j) * p->k + front;
        int d = 0;
        for (; j + 8 <= width && d + 8 <= depth; d += 8) widen_transposing(panel + d * COLUMNS, source + d, p->k, dtype);
        for (; d < depth; d++)
            for (int i = 0; i < least(8, width - j); i++) widen(panel + d * COLUMNS + i, source, dtype, i * p->k + d, 1);
    }
}

#define EACH_ROW(step) step(0) step(1) step(2) step(3) step(4) step(5)

INLINE void multiply(float *sums, const float *a, int row_step, int depth_step,
                                                           const float *panel, int depth, int first) {
#define START(i) __m256 low##i = _mm256_setzero_ps(), high##i = low##i;
#define ADD(i) x = _mm256_broadcast_ss(a + i * row_step); low##i = _mm256_fmadd_ps(x, low, low##i); high##i = _mm256_fmadd_ps(x, high, high##i);
#define CARRY(i) low##i += _mm256_load_ps(sums + i * WIDTH); high##i += _mm256_load_ps(sums + i * WIDTH + 8);
#define KEEP(i) _mm256_store_ps(sums + i * WIDTH, low##i); _mm256_store_ps(sums + i * WIDTH + 8, high##i);
    EACH_ROW(START)
#pragma GCC unroll 4
    for (int d = 0; d < depth; d++, a += depth_step, panel += COLUMNS) {
        __m256 x, low = _mm256_load_ps(panel), high = _mm256_load_ps(panel + 8);
        EACH_ROW(ADD)
    }
    if (!first) { EACH_ROW(CARRY) }
    EACH_ROW(KEEP)
}

/* Leaves a block of the result in `sums`, over the inner indices from `start` to `end`. */
INLINE void block(float *sums, float *scratch, const Product *p, int dtype, int64_t top, int height, int64_t left, int width,
                  int64_t start, int64_t end) {
    float *a = scratch, *panels = scratch + PITCH * PITCH;
    for (int64_t front = start; front < end; front += DEPTH) {
        const int depth = least(DEPTH, end - front);
        if (p->a_transposed)
            for (int d = 0; d < depth; d++) widen_row(a + d * PITCH, p->a + (front + d) * p->m + top, dtype, height);
        else
            for (int i = 0; i < height; i++) widen_row(a + i * PITCH, p->a + (top + i) * p->k + front, dtype, depth);
        widen_panels(panels, p, dtype, front, depth, left, width);
        for (int j = 0; j < width; j += COLUMNS)
            for (int i = 0; i < height; i += ROWS)
                if (p->a_transposed)
                    multiply(sums + i * WIDTH + j, a + i, 1, PITCH, panels + j * PITCH, depth, front == start);
                else
                    multiply(sums + i * WIDTH + j, a + i * PITCH, PITCH, 1, panels + j * PITCH, depth, front == start);
    }
}

static inline void finish_row(uint16_t *target, float *sums, const float *bias, int dtype, int count) {
    for (int j = 0; bias && j < count; j++) sums[j] += bias[j];
    narrow(target, sums, dtype, count);
}

int64_t scratch_floats(void) { return SCRATCH; }

/* out = a @ b + bias. With `partial`, which has room for `slices` results, the inner index is split as well. */
void matmul(uint16_t *out, const uint16_t *a, const uint16_t *b, const float *bias, float *scratch, float *partial,
            int64_t m, int64_t n, int64_t k, int64_t slices, int a_transposed, int b_transposed, int dtype, int threads) {
    const Product p = {a, b, m, n, k, a_transposed, b_transposed};
    /* Blocks of equal size, so that no thread is left with a sliver. */
    const int64_t down = parts_of(m, HEIGHT) + (m > HEIGHT && parts_of(m, HEIGHT) % 2), across = parts_of(n, WIDTH);
    const int64_t height = parts_of(m, down * ROWS) * ROWS, width = parts_of(n, across * COLUMNS) * COLUMNS;
    const int64_t length = parts_of(k, slices);
    int seats = 0;
#pragma omp parallel num_threads(threads)
    {
        float *own = scratch + SCRATCH * (int64_t)__atomic_fetch_add(&seats, 1, __ATOMIC_RELAXED);
        float *sums = own + SCRATCH - HEIGHT * WIDTH;
#pragma omp for schedule(dynamic)
        for (int64_t job = 0; job < slices * down * across; job++) {
            const int64_t slice = job / (down * across), top = job / across % down * height, left = job % across * width;
            const int rows = least(height, m - top), columns = least(width, n - left);
            if (rows <= 0 || columns <= 0) continue;
            const int64_t start = slice * length, end = least(k, start + length);
            if (dtype == FLOAT16) block(sums, own, &p, FLOAT16, top, rows, left, columns, start, end);
            if (dtype == BFLOAT16) block(sums, own, &p, BFLOAT16, top, rows, left, columns, start, end);
            for (int i = 0; i < rows; i++)
                if (slices > 1)
                    memcpy(partial + (slice * m + top + i) * n + left, sums + i * WIDTH, columns * sizeof(float));
                else
                    finish_row(out + (top + i) * n + left, sums + i * WIDTH, bias ? bias + left : 0, dtype, columns);
        }
#pragma omp for schedule(static)
        for (int64_t i = 0; i < (slices > 1 ? m : 0); i++) {
            for (int64_t slice = 1; slice < slices; slice++)
                for (int64_t j = 0; j < n; j++) partial[i * n + j] += partial[(slice * m + i) * n + j];
            finish_row(out + i * n, partial + i * n, bias, dtype, n);
        }
    }
}
