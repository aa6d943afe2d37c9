/* The losses for a CPU, in one pass that reads any dtype. The portable modules state the same maths plainly. */
#include "vectors.h"

enum { BLOCK = 4096, FEW = 16384 }; /* values of one partial sum; and too few to share between threads */

INLINE Vec logarithm(Vec x) {
    const Ints tiny = x < 0x1p-100f;
    const Ints bits = (Ints)choose(tiny, x * 0x1p60f, x), exponent = (bits - 0x3F3504F3) >> 23; /* about 1 / sqrt(2) */
    const Vec mantissa = (Vec)((Bits)bits - ((Bits)exponent << 23));
    const Vec power = __builtin_convertvector(exponent - (tiny & 60), Vec);
    const Vec result = madd(power, all(0.693147181f), log_of_ratio((mantissa - 1) / (mantissa + 1)));
    return choose((x > 0) & (x < INFINITY), result, choose(x == 0, all(-INFINITY), all(NAN)));
}

INLINE Vec bce_term(Vec x, Vec y, Vec positive, int logits, int backward) {
    if (logits) {
        const Vec small = exp_of_negative((Vec)((Bits)x | 0x80000000u));
        if (backward)
            return ((1 - y) * choose(x < 0, small, all(1)) - positive * y * choose(x < 0, all(1), small)) / (1 + small);
        const Vec tail = log_of_ratio(small / (2 + small));
        return (1 - y) * (at_least(x, 0) + tail) + positive * y * (at_least(-x, 0) + tail);
    }
    if (backward) return (x - y) / at_least(x * (1 - x), 1e-12f);
    /* The second term gives back what rounding took from 1 - x. */
    const Vec rest = 1 - x, log_rest = logarithm(rest) + choose(rest > 0.5f, ((1 - rest) - x) / rest, all(0));
    return (y - 1) * at_least(log_rest, -100) - y * at_least(logarithm(x), -100);
}

/* Writes each loss in fp32 or, with `backward`, each gradient. Without `out`, it returns the sum instead. */
double bce(void *out, const void *inputs, const void *targets, const float *weights, const float *positives,
           double factor, int64_t count, int64_t logits, int64_t backward, int64_t dtype, int64_t target_dtype,
           int64_t threads) {
    const int64_t blocks = parts_of(count, BLOCK);
    float *sums = malloc(blocks * sizeof(float));
    if (!sums) return NAN;
#pragma omp parallel for schedule(static) num_threads(threads) if (count > FEW)
    for (int64_t block = 0; block < blocks; block++) {
        Vec sum = {0}, lost = {0};
        for (int64_t i = block * BLOCK; i < least(count, (block + 1) * BLOCK); i += LANES) {
            const int64_t left = count - i;
            const Vec x = load(inputs, i, left, dtype), y = load(targets, i, left, target_dtype);
            Vec term = bce_term(x, y, positives ? load(positives, i, left, FLOAT32) : all(1), logits, backward);
            if (weights) term *= load(weights, i, left, FLOAT32);
            if (out) {
                store(out, i, left, term * (float)factor, backward ? dtype : FLOAT32);
            } else { /* Kahan's sum, which an infinite term must not turn into NaN. */
                const Vec added = choose(first_lanes(left), term, all(0)) - lost, before = sum;
                sum += added;
                lost = choose(sum - sum == 0, (sum - before) - added, all(0));
            }
        }
        sums[block] = total(sum);
    }
    double sum = 0;
    for (int64_t block = 0; block < blocks; block++) sum += sums[block];
    free(sums);
    return sum * factor;
}

typedef struct {
    const void *logits, *targets;
    const float *weights;
    int64_t classes, ignore_index, dtype, target_dtype; /* The targets' dtype is -1 for class indices. */
    float smoothing;
} Operands;
typedef struct { float count, peak, log_sum, mass; } Statistics;

/* Runs `statement` for each eight classes from `c`, with `left` a constant in all but the last. */
#define EACH_EIGHT(first, end, statement)                                  \
    {                                                                      \
        int64_t c = first;                                                 \
        for (const int64_t left = LANES; c + LANES <= end; c += LANES) { statement; } \
        for (const int64_t left = end - c; c < end; c += LANES) { statement; }        \
    }
#define FOR_ANY_DTYPE(dtype, statement)  \
    if (dtype == FLOAT32) {              \
        enum { D = FLOAT32 };            \
        statement;                       \
    } else FOR_DTYPE(dtype, statement)

/* The smoothed and weighted targets of eight logits. */
INLINE Vec shares(const Operands *o, int64_t row, int64_t label, int64_t c, int64_t left) {
    Vec share = o->target_dtype < 0 ? choose((Ints){0, 1, 2, 3, 4, 5, 6, 7} == (int32_t)(label - c), all(1), all(0))
                                    : load(o->targets, row * o->classes + c, left, o->target_dtype);
    share = madd(share, all(1 - o->smoothing), all(o->smoothing / o->classes));
    return choose(first_lanes(left), o->weights ? share * load(o->weights, c, left, FLOAT32) : share, all(0));
}

INLINE Vec logits_less(const Operands *o, int64_t row, int64_t c, int64_t left, float peak, int dtype) {
    return choose(first_lanes(left), load(o->logits, row * o->classes + c, left, dtype) - peak, all(-INFINITY));
}

INLINE float row_loss(Statistics *statistics, const Operands *o, int64_t row, int dtype) {
    const int64_t classes = o->classes, hard = o->target_dtype < 0, label = hard ? ((const int64_t *)o->targets)[row] : 0;
    const int one_class = hard && o->smoothing == 0;
    if (hard && (label == o->ignore_index || label < 0 || label >= classes)) {
        *statistics = (Statistics){label != o->ignore_index, 0, 0, NAN};
        return label == o->ignore_index ? 0 : NAN;
    }
    Vec peaks = all(-INFINITY), x, share;
    EACH_EIGHT(0, classes, x = logits_less(o, row, c, left, 0, dtype); peaks = choose(x > peaks, x, peaks))
    float peak = peaks[0]; /* A NaN that is dropped here comes back through the exponentials. */
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;

    double exponentials = 0, mass = 0, distance = 0;
    for (int64_t first = 0; first < classes; first += 32 * LANES) {
        const int64_t end = least(classes, first + 32 * LANES);
        Vec sums[3] = {{0}};
        EACH_EIGHT(first, end, sums[0] += exp_of_negative(logits_less(o, row, c, left, peak, dtype)))
        if (!one_class)
            EACH_EIGHT(first, end, share = shares(o, row, label, c, left); sums[1] += share;
                       sums[2] -= choose(share == 0, all(0), share * logits_less(o, row, c, left, peak, dtype)))
        exponentials += total(sums[0]), mass += total(sums[1]), distance += total(sums[2]);
    }
    const float count = hard && o->weights ? o->weights[label] : 1;
    if (one_class && (mass = count) != 0) distance = -mass * logits_less(o, row, label, 1, peak, dtype)[0];
    *statistics = (Statistics){count, peak, log(exponentials), mass};
    return distance + mass * log(exponentials);
}

INLINE void row_gradient(void *grads, const Operands o, Statistics own, float factor, int64_t row, int dtype) {
    const int64_t classes = o.classes, hard = o.target_dtype < 0, label = hard ? ((const int64_t *)o.targets)[row] : 0;
#define SOFTMAX (exp_of_negative(logits_less(&o, row, c, left, own.peak, dtype) - own.log_sum) * own.mass)
#define WRITE(values) store(grads, row * classes + c, left, values, dtype)
    if (hard && label == o.ignore_index) EACH_EIGHT(0, classes, WRITE(all(0)))
    else if (!hard || o.smoothing != 0) EACH_EIGHT(0, classes, WRITE((SOFTMAX - shares(&o, row, label, c, left)) * factor))
    else {
        EACH_EIGHT(0, classes, WRITE(SOFTMAX * factor))
        if (label >= 0 && label < classes) EACH_EIGHT(label, label + 1, WRITE((SOFTMAX - own.mass) * factor))
    }
}

/* Returns the mean. Its divisor follows the rows' statistics. */
double cross_entropy(float *losses, Statistics *statistics, const void *logits, const void *targets, const float *weights,
                     double smoothing, int64_t rows, int64_t classes, int64_t ignore_index, int64_t dtype,
                     int64_t target_dtype, int64_t threads) {
    const Operands o = {logits, targets, weights, classes, ignore_index, dtype, target_dtype, smoothing};
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * classes > FEW)
    for (int64_t row = 0; row < rows; row++) FOR_ANY_DTYPE(dtype, losses[row] = row_loss(statistics + row, &o, row, D))
    double sum = 0, divisor = 0;
    for (int64_t row = 0; row < rows; row++) sum += losses[row], divisor += statistics[row].count;
    statistics[rows].count = divisor;
    return sum / divisor;
}

/* With `mean`, there is one upstream gradient for all rows. */
double cross_entropy_backward(void *grads, const Statistics *statistics, const float *upstream, int64_t mean,
                              const void *logits, const void *targets, const float *weights, double smoothing, int64_t rows,
                              int64_t classes, int64_t ignore_index, int64_t dtype, int64_t target_dtype, int64_t threads) {
    const Operands o = {logits, targets, weights, classes, ignore_index, dtype, target_dtype, smoothing};
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * classes > FEW)
    for (int64_t row = 0; row < rows; row++) {
        const float factor = mean ? *upstream / statistics[rows].count : upstream[row];
        FOR_ANY_DTYPE(dtype, row_gradient(grads, o, statistics[row], factor, row, D))
    }
    return 0;
}
