/* A 16-bit input has only 65,536 values, so any activation, and its slope, can be looked up in a table. */
#include "vectors.h"

enum { BLOCK = 1 << 15 }; /* values of one job */
enum { CHUNK = 256 };     /* values of one pass through the L1 cache */

/* With `kept`, the input is copied there first. */
typedef struct { uint16_t *out; const uint16_t *inputs; uint16_t *kept; const uint16_t *table; int64_t count; } Values;
typedef struct { uint16_t *out; const uint16_t *inputs, *grads; const float *table; int64_t count; } Slopes;

static void look_up_block(const void *context, int64_t block, void *memory) {
    const Values v = *(const Values *)context;
    for (int64_t start = block * BLOCK; start < least(v.count, (block + 1) * BLOCK); start += CHUNK) {
        const int64_t end = least(v.count, start + CHUNK);
        if (v.kept) EACH_VECTOR(i, start, end, store_shorts(v.kept + i, left, load_shorts(v.inputs + i, left)))
        /* The gather instructions are slower than this on most processors. */
        _Pragma("clang loop vectorize(disable) unroll_count(8)") for (int64_t i = start; i < end; i++) v.out[i] = v.table[v.inputs[i]];
    }
}

static void multiply_block(const void *context, int64_t block, void *memory) {
    const Slopes s = *(const Slopes *)context;
    for (int64_t start = block * BLOCK; start < least(s.count, (block + 1) * BLOCK); start += CHUNK) {
        const int64_t length = least(CHUNK, s.count - start);
        float slopes[CHUNK];
        _Pragma("clang loop vectorize(disable) unroll_count(8)") for (int64_t i = 0; i < length; i++) slopes[i] = s.table[s.inputs[start + i]];
        EACH_VECTOR(i, 0, length, write(s.out + start + i, left, read(s.grads + start + i, left) * load(slopes, i, left, FLOAT32)))
    }
}

KERNEL(look_up, Values) {
    in_parallel(host, look_up_block, task, parts_of(task->count, BLOCK));
    return 0;
}

KERNEL(times_slope, Slopes) {
    in_parallel(host, multiply_block, task, parts_of(task->count, BLOCK));
    return 0;
}
