/* A 16-bit input has only 65,536 values, so any activation, and its slope, can be looked up in a table. */
#include "vectors.h"

enum { BLOCK = 4096 };

/* With `kept`, the input is copied there first. */
double look_up(uint16_t *out, const uint16_t *inputs, uint16_t *kept, const uint16_t *table, int64_t count, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t end = least(count, start + BLOCK);
        if (kept) memcpy(kept + start, inputs + start, (end - start) * sizeof *kept);
#pragma GCC unroll 8
        for (int64_t i = start; i < end; i++) out[i] = table[inputs[i]];
    }
    return 0;
}

double times_slope(void *out, const uint16_t *inputs, const void *grads, const float *table, int64_t count, int64_t dtype,
                   int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t length = least(BLOCK, count - start);
        float slopes[BLOCK];
        for (int64_t i = 0; i < length; i++) slopes[i] = table[inputs[start + i]];
        FOR_DTYPE(dtype, for (int64_t i = 0, left = length; left > 0; i += LANES, left -= LANES)
                             store(out, start + i, left, load(grads, start + i, left, D) * load(slopes, i, left, FLOAT32), D))
    }
    return 0;
}
