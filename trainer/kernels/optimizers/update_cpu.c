/* The optimizers' two passes for a CPU. The tables and coefficient rows are those of bundle.py.
   Each tile is widened, updated and rounded while it is in the first-level cache. */
#include <math.h>

#include "../cpu/convert.h"

enum { ADAMW, MOMENTUM, RMSPROP };
enum { TILE = 256, LANES = 32, COEFFICIENTS = 8 };

typedef struct { int64_t tensor, start, length; } Chunk;
typedef struct { void *param; float *master, *first, *second, *average; } State;

static inline void adamw(const float *row, int count, const float *restrict grads, float *restrict master,
                         float *restrict mean, float *restrict square) {
    const float factor = row[0], shrink = row[1] * row[2], eps = row[3], rate1 = row[4], rate2 = row[5];
    const float step_size = row[1] / row[6], unbias = 1.0f / sqrtf(row[7]);
    for (int i = 0; i < count; i++) {
        float grad = grads[i] * factor;
        mean[i] += rate1 * (grad - mean[i]);
        square[i] += rate2 * (grad * grad - square[i]);
        master[i] -= shrink * master[i] + step_size * mean[i] / (sqrtf(square[i]) * unbias + eps);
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
        velocity[i] = keep * velocity[i] + lr * grad / sqrtf(square[i] + eps);
        master[i] -= velocity[i];
    }
}

static inline void average(float rate, int count, const float *restrict master, float *restrict mean) {
    for (int i = 0; i < count; i++) mean[i] += (master[i] - mean[i]) * rate;
}

/* Fixed lanes let the sum vectorise and keep it the same on every processor. */
#define SUM_OF_SQUARES(Sum)                                                                          \
    static Sum squares_in_##Sum(const Chunk chunk, const void *grads, int dtype, float factor) {     \
        float tile[TILE];                                                                            \
        Sum lanes[LANES] = {0}, total = 0;                                                           \
        for (int64_t done = 0; done < chunk.length; done += TILE) {                                  \
            const int count = chunk.length - done < TILE ? chunk.length - done : TILE;               \
            const float *values = widen(tile, grads, dtype, chunk.start + done, count);              \
            int i = 0;                                                                               \
            for (; i + LANES <= count; i += LANES)                                                   \
                for (int lane = 0; lane < LANES; lane++) {                                           \
                    const Sum grad = values[i + lane] * factor;                                      \
                    lanes[lane] += grad * grad;                                                      \
                }                                                                                    \
            for (; i < count; i++) total += (Sum)(values[i] * factor) * (values[i] * factor);        \
        }                                                                                            \
        for (int lane = 0; lane < LANES; lane++) total += lanes[lane];                               \
        return total;                                                                                \
    }
SUM_OF_SQUARES(float)
SUM_OF_SQUARES(double)

void squared_norms(const Chunk *chunks, int64_t chunk_count, void *const *grads, int grad_dtype,
                   const float *inverse_scale, double *partial_sums, int in_double, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t c = 0; c < chunk_count; c++) {
        const void *grad = grads[chunks[c].tensor];
        partial_sums[c] = in_double ? squares_in_double(chunks[c], grad, grad_dtype, *inverse_scale)
                                    : squares_in_float(chunks[c], grad, grad_dtype, *inverse_scale);
    }
}

void update(const Chunk *chunks, int64_t chunk_count, void *const *grads, int grad_dtype, const State *states,
            int param_dtype, int rule, const float *coefficients, const uint8_t *skip, const float *average_rate,
            int threads) {
    if (*skip) return;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t c = 0; c < chunk_count; c++) {
        const Chunk chunk = chunks[c];
        const State state = states[chunk.tensor];
        const float *row = coefficients + chunk.tensor * COEFFICIENTS;
        const int64_t end = chunk.start + chunk.length;
        float tile[TILE];
        for (int64_t at = chunk.start; at < end; at += TILE) {
            const int count = end - at < TILE ? end - at : TILE;
            const float *grad = widen(tile, grads[chunk.tensor], grad_dtype, at, count);
            if (rule == ADAMW) adamw(row, count, grad, state.master + at, state.first + at, state.second + at);
            if (rule == MOMENTUM) momentum(row, count, grad, state.master + at, state.first + at);
            if (rule == RMSPROP) rmsprop(row, count, grad, state.master + at, state.first + at, state.second + at);
            if (average_rate) average(*average_rate, count, state.master + at, state.average + at);
            if (param_dtype != FLOAT32) narrow((uint16_t *)state.param + at, state.master + at, param_dtype, count);
        }
    }
}
