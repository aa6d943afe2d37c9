/* The losses for a CPU, in one pass that reads any dtype. The portable modules state the same maths plainly. */
#include "vectors.h"

enum { BLOCK = 4096 };       /* values of one partial sum */
enum { JOB = 4 * BLOCK };    /* values that are worth another thread */

/* log((1 + s) / (1 - s)), for s of at most a third. */
INLINE Vec log_of_ratio(Vec s) {
    Vec series = 2.0f / 15;
    UNROLLED for (int i = 13; i > 0; i -= 2) series = madd(series, s * s, 2.0f / i);
    return series * s;
}

/* The same series in float64, for one number of at least 1, or NaN. */
static double precise_logarithm(double x) {
    double power = 0, series = 0;
    for (; x > 1.5 && x < INFINITY; x /= 2) power++;
    const double s = (x - 1) / (x + 1);
    UNROLLED for (int i = 17; i > 0; i -= 2) series = series * s * s + 2.0 / i;
    return power * 0.6931471805599453 + series * s;
}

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

typedef struct {
    void *out;
    const void *inputs, *targets;
    const float *weights, *positives;
    double factor;
    int64_t count, logits, backward, dtype, target_dtype;
} Binary;
typedef struct { Binary b; float *sums; } BinaryPlan;

static void bce_job(const void *context, int64_t job, void *memory) {
    const BinaryPlan *plan = context;
    const Binary b = plan->b;
    for (int64_t start = job * JOB; start < least(b.count, (job + 1) * JOB); start += BLOCK) {
        Vec sum = 0, lost = 0;
        for (int64_t i = start; i < least(b.count, start + BLOCK); i += LANES) {
            const int64_t left = b.count - i;
            const Vec x = load(b.inputs, i, left, b.dtype), y = load(b.targets, i, left, b.target_dtype);
            Vec term = bce_term(x, y, b.positives ? load(b.positives, i, left, FLOAT32) : all(1), b.logits, b.backward);
            if (b.weights) term *= load(b.weights, i, left, FLOAT32);
            if (b.out) {
                store(b.out, i, left, term * (float)b.factor, b.backward ? b.dtype : FLOAT32);
            } else { /* Kahan's sum, which an infinite term must not turn into NaN. */
                const Vec added = choose(first_lanes(left), term, all(0)) - lost, before = sum;
                sum += added;
                lost = choose(sum - sum == 0, (sum - before) - added, all(0));
            }
        }
        plan->sums[start / BLOCK] = total(sum);
    }
}

/* Writes each loss in fp32 or, with `backward`, each gradient. Without `out`, it returns the sum instead. */
KERNEL(bce, Binary) {
    const int64_t blocks = parts_of(task->count, BLOCK);
    const BinaryPlan plan = {*task, reserve(host, 0, blocks * sizeof(float))};
    if (!plan.sums) return 0;
    in_parallel(host, bce_job, &plan, parts_of(task->count, JOB));
    double sum = 0;
    for (int64_t block = 0; block < blocks; block++) sum += plan.sums[block];
    return sum * task->factor;
}

typedef struct {
    const void *logits, *targets;
    const float *weights;
    double smoothing;
    int64_t rows, classes, ignore_index, dtype, target_dtype; /* The targets' dtype is -1 for class indices. */
} Operands;
typedef struct { float count, peak, log_sum, mass; } Statistics;

/* Runs `statement` with `D` as a constant, so that each dtype gets loops of its own. */
#define FOR_DTYPE(dtype, statement)                                \
    if (dtype == FLOAT32) { enum { D = FLOAT32 }; statement; }      \
    else if (dtype == FLOAT16) { enum { D = FLOAT16 }; statement; } \
    else { enum { D = BFLOAT16 }; statement; }

/* The smoothed and weighted targets of a vector of logits. */
INLINE Vec shares(const Operands *o, int64_t row, int64_t label, int64_t c, int64_t left) {
    Vec share = o->target_dtype < 0 ? choose(LANE_NUMBERS == (int32_t)(label - c), all(1), all(0))
                                    : load(o->targets, row * o->classes + c, left, o->target_dtype);
    share = madd(share, all(1 - (float)o->smoothing), all((float)o->smoothing / o->classes));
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
    EACH_VECTOR(c, 0, classes, x = logits_less(o, row, c, left, 0, dtype); peaks = choose(x > peaks, x, peaks))
    const float peak = largest(peaks); /* A NaN that is dropped here comes back through the exponentials. */

    double exponentials = 0, mass = 0, distance = 0;
    for (int64_t first = 0; first < classes; first += 32 * LANES) {
        const int64_t end = least(classes, first + 32 * LANES);
        Vec sums[3] = {{0}};
        EACH_VECTOR(c, first, end, sums[0] += exp_of_negative(logits_less(o, row, c, left, peak, dtype)))
        if (!one_class)
            EACH_VECTOR(c, first, end, share = shares(o, row, label, c, left); sums[1] += share;
                       sums[2] -= choose(share == 0, all(0), share * logits_less(o, row, c, left, peak, dtype)))
        exponentials += total(sums[0]), mass += total(sums[1]), distance += total(sums[2]);
    }
    const float count = hard && o->weights ? o->weights[label] : 1;
    if (one_class && (mass = count) != 0) distance = -mass * logits_less(o, row, label, 1, peak, dtype)[0];
    const double log_sum = precise_logarithm(exponentials);
    *statistics = (Statistics){count, peak, log_sum, mass};
    return distance + mass * log_sum;
}

INLINE void row_gradient(void *grads, const Operands o, Statistics own, float factor, int64_t row, int dtype) {
    const int64_t classes = o.classes, hard = o.target_dtype < 0, label = hard ? ((const int64_t *)o.targets)[row] : 0;
#define SOFTMAX (exp_of_negative(logits_less(&o, row, c, left, own.peak, dtype) - own.log_sum) * own.mass)
#define WRITE(values) store(grads, row * classes + c, left, values, dtype)
    if (hard && label == o.ignore_index) EACH_VECTOR(c, 0, classes, WRITE(all(0)))
    else if (!hard || o.smoothing != 0) EACH_VECTOR(c, 0, classes, WRITE((SOFTMAX - shares(&o, row, label, c, left)) * factor))
    else {
        EACH_VECTOR(c, 0, classes, WRITE(SOFTMAX * factor))
        if (label >= 0 && label < classes) EACH_VECTOR(c, label, label + 1, WRITE((SOFTMAX - own.mass) * factor))
    }
}

typedef struct { float *losses; Statistics *statistics; Operands o; } Forward;
/* With `mean`, there is one upstream gradient for all rows. */
typedef struct { void *grads; const Statistics *statistics; const float *upstream; int64_t mean; Operands o; } Backward;

INLINE int64_t rows_in_a_job(const Operands *o) { return parts_of(JOB, o->classes); }

static void forward_job(const void *context, int64_t job, void *memory) {
    const Forward f = *(const Forward *)context;
    for (int64_t row = job * rows_in_a_job(&f.o), end = least(f.o.rows, row + rows_in_a_job(&f.o)); row < end; row++) {
        FOR_DTYPE(f.o.dtype, f.losses[row] = row_loss(f.statistics + row, &f.o, row, D))
    }
}

static void backward_job(const void *context, int64_t job, void *memory) {
    const Backward b = *(const Backward *)context;
    for (int64_t row = job * rows_in_a_job(&b.o), end = least(b.o.rows, row + rows_in_a_job(&b.o)); row < end; row++) {
        const float factor = b.mean ? *b.upstream / b.statistics[b.o.rows].count : b.upstream[row];
        FOR_DTYPE(b.o.dtype, row_gradient(b.grads, b.o, b.statistics[row], factor, row, D))
    }
}

/* Returns the mean. Its divisor follows the rows' statistics. */
KERNEL(cross_entropy, Forward) {
    const int64_t rows = task->o.rows;
    in_parallel(host, forward_job, task, parts_of(rows, rows_in_a_job(&task->o)));
    double sum = 0, divisor = 0;
    for (int64_t row = 0; row < rows; row++) sum += task->losses[row], divisor += task->statistics[row].count;
    task->statistics[rows].count = divisor;
    return sum / divisor;
}

KERNEL(cross_entropy_backward, Backward) {
    in_parallel(host, backward_job, task, parts_of(task->o.rows, rows_in_a_job(&task->o)));
    return 0;
}
