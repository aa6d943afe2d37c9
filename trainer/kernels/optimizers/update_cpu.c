/* The optimizers' two passes for a CPU. The tables and coefficient rows are those of bundle.py.
   Each tile is widened, updated and rounded while it is in the first-level cache. */
#include "../cpu/vectors.h"

enum { ADAMW, MOMENTUM, RMSPROP };
enum { TILE = 256, SUMS = 32, COEFFICIENTS = 8 };

typedef struct { int64_t tensor, start, length; } Chunk;
typedef struct { void *param; float *master, *first, *second, *average; } State;

/* Returns the values as fp32: in place if they already are, and in `tile` otherwise. */
static inline const float *widen(float *tile, const void *base, int dtype, int64_t start, int count) {
    if (dtype == FLOAT32) return (const float *)base + start;
    if (dtype == FLOAT16) EACH_VECTOR(i, 0, count, put(tile + i, load(base, start + i, left, FLOAT16)))
    else EACH_VECTOR(i, 0, count, put(tile + i, load(base, start + i, left, BFLOAT16)))
    return tile;
}

static inline void narrow(uint16_t *target, const float *source, int dtype, int count) {
    if (dtype == FLOAT16) EACH_VECTOR(i, 0, count, store(target, i, left, load(source, i, left, FLOAT32), FLOAT16))
    else EACH_VECTOR(i, 0, count, store(target, i, left, load(source, i, left, FLOAT32), BFLOAT16))
}

static inline void adamw(const float *row, int count, const float *restrict grads, float *restrict master,
                         float *restrict mean, float *restrict square) {
    const float factor = row[0], shrink = row[1] * row[2], eps = row[3], rate1 = row[4], rate2 = row[5];
    const float step_size = row[1] / row[6], unbias = 1.0f / __builtin_sqrtf(row[7]);
    for (int i = 0; i < count; i++) {
        float grad = grads[i] * factor;
        mean[i] += rate1 * (grad - mean[i]);
        square[i] += rate2 * (grad * grad - square[i]);
        master[i] -= shrink * master[i] + step_size * mean[i] / (__builtin_sqrtf(square[i]) * unbias + eps);
    }
}

static inline void momentum(const float *row, int count, const float *restrict grads, float *restrict master,
                            float *restrict velocity) {
    const float factor = row[0], lr = row[1], decay = row[2], keep = row[3];
    const int nesterov = row[4] != 0;
    for (int i = 0; i < count; i++) {
        float grad = grads[i] * factor + decay * master[i];
        velocity[i] = keep * velocity[i] + grad;
        master[i] -= lr * (nesterov ? grad + keep * velocity[i] : velocity[i]);
    }
}

static inline void rmsprop(const float *row, int count, const float *restrict grads, float *restrict master,
                           float *restrict velocity, float *restrict square) {
    const float factor = row[0], lr = row[1], decay = row[2], eps = row[3], keep = row[4], rate = row[5];
    for (int i = 0; i < count; i++) {
        float grad = grads[i] * factor + decay * master[i];
        square[i] += rate * (grad * grad - square[i]);
        velocity[i] = keep * velocity[i] + lr * grad / __builtin_sqrtf(square[i] + eps);
        master[i] -= velocity[i];
    }
}

static inline void average(float rate, int count, const float *restrict master, float *restrict mean) {
    for (int i = 0; i < count; i++) mean[i] += (master[i] - mean[i]) * rate;
}

/* A fixed number of sums lets the loop vectorise and keeps it the same on every processor. */
#define SUM_OF_SQUARES(Sum)                                                                          \
    static Sum squares_in_##Sum(const Chunk chunk, const void *grads, int dtype, float factor) {     \
        float tile[TILE];                                                                            \
        Sum lanes[SUMS] = {0}, total = 0;                                                           \
        for (int64_t done = 0; done < chunk.length; done += TILE) {                                  \
            const int count = chunk.length - done < TILE ? chunk.length - done : TILE;               \
            const float *values = widen(tile, grads, dtype, chunk.start + done, count);              \
            int i = 0;                                                                               \
            for (; i + SUMS <= count; i += SUMS)                                                   \
                for (int lane = 0; lane < SUMS; lane++) {                                           \
                    const Sum grad = values[i + lane] * factor;                                      \
                    lanes[lane] += grad * grad;                                                      \
                }                                                                                    \
            for (; i < count; i++) total += (Sum)(values[i] * factor) * (values[i] * factor);        \
        }                                                                                            \
        for (int lane = 0; lane < SUMS; lane++) total += lanes[lane];                               \
        return total;                                                                                \
    }
SUM_OF_SQUARES(float)
SUM_OF_SQUARES(double)

typedef struct { const Chunk *chunks; int64_t count; void *const *addresses; int64_t dtype; } Gradients;
typedef struct { Gradients grads; const float *inverse_scale; double *partial_sums; int64_t in_double; } Norms;
typedef struct {
    Gradients grads;
    const State *states;
    int64_t param_dtype, rule;
    const float *coefficients;
    const uint8_t *skip;
    const float *average_rate;
} Update;

static void square_chunk(const Norms *n, int64_t index) {
    const Chunk chunk = n->grads.chunks[index];
    const void *grad = n->grads.addresses[chunk.tensor];
    n->partial_sums[index] = n->in_double ? squares_in_double(chunk, grad, n->grads.dtype, *n->inverse_scale)
                                          : squares_in_float(chunk, grad, n->grads.dtype, *n->inverse_scale);
}

static void update_chunk(const Update *u, int64_t index) {
    const Chunk chunk = u->grads.chunks[index];
    const State state = u->states[chunk.tensor];
    const float *row = u->coefficients + chunk.tensor * COEFFICIENTS;
    const int64_t end = chunk.start + chunk.length;
    float tile[TILE];
    for (int64_t at = chunk.start; at < end; at += TILE) {
        const int count = least(TILE, end - at);
        const float *grad = widen(tile, u->grads.addresses[chunk.tensor], u->grads.dtype, at, count);
        if (u->rule == ADAMW) adamw(row, count, grad, state.master + at, state.first + at, state.second + at);
        if (u->rule == MOMENTUM) momentum(row, count, grad, state.master + at, state.first + at);
        if (u->rule == RMSPROP) rmsprop(row, count, grad, state.master + at, state.first + at, state.second + at);
        if (u->average_rate) average(*u->average_rate, count, state.master + at, state.average + at);
        if (u->param_dtype != FLOAT32) narrow((uint16_t *)state.param + at, state.master + at, u->param_dtype, count);
    }
}

/* A job is a run of chunks, since a processor fetches long runs of memory faster than short ones. */
enum { CHUNKS_IN_A_JOB = 32 };
#define EACH_CHUNK(index, job, count) for (int64_t index = job * CHUNKS_IN_A_JOB; index < least(count, (job + 1) * CHUNKS_IN_A_JOB); index++)

static void square_chunks(const void *context, int64_t job, void *memory) {
    const Norms *n = context;
    EACH_CHUNK(index, job, n->grads.count) square_chunk(n, index);
}

static void update_chunks(const void *context, int64_t job, void *memory) {
    const Update *u = context;
    EACH_CHUNK(index, job, u->grads.count) update_chunk(u, index);
}

KERNEL(squared_norms, Norms) {
    in_parallel(host, square_chunks, task, parts_of(task->grads.count, CHUNKS_IN_A_JOB));
    return 0;
}

KERNEL(update, Update) {
    if (!*task->skip) in_parallel(host, update_chunks, task, parts_of(task->grads.count, CHUNKS_IN_A_JOB));
    return 0;
}
