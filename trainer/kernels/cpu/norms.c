/* Batch, group and layer norms of 16-bit values with their channels last. Statistics and weights are in fp32.
   Every sum runs over slices that follow from the shapes alone, so no result depends on the number of threads. */
#include "vectors.h"

enum { CHUNK = 8 }; /* rows that go through the registers together */
enum { SMALLEST_SLICE = 1 << 15 }; /* values that are worth a job of their own */
enum { MOST_SLICES = 128 };        /* over all sets, unless LONGEST_SUM needs more */
enum { LONGEST_SUM = 4096 };       /* rows of a slice, about, so that its fp32 sums stay accurate */

/* `x` is [sets, rows, channels]. In each set, every `members` neighbouring channels share a mean and a deviation.
   A batch norm has one set and one member, and a group norm has a set for each image. A layer norm uses neither. */
typedef struct {
    Element *out; /* the result, or backward the input's gradient */
    const Element *x, *grad;
    const float *weight, *bias;
    float *means, *inverse_deviations;
    float *for_weight, *for_bias;
    float *running_mean, *running_variance;
    int64_t sets, rows, channels, members;
    int64_t measures; /* whether the statistics are the input's, and not the running ones */
    double momentum, eps;
} Norm;

/* out = (x - centre) * gain + offset + grad * grad_gain, with a value of each for every set and channel. */
typedef struct {
    Norm n;
    int64_t slices, pitch;
    float *sums, *centre, *gain, *offset, *grad_gain;
} Plan;

static int prepare(Host *host, Plan *plan, const Norm *n) {
    const int64_t wanted = most(least(MOST_SLICES / n->sets, n->rows * n->channels / SMALLEST_SLICE), n->rows / LONGEST_SUM);
    *plan = (Plan){*n, most(1, least(wanted, n->rows / (4 * CHUNK)) / 2 * 2), rounded_up(n->channels, LANES)};
    const int64_t size = n->sets * plan->pitch;
    if (!(plan->centre = reserve(host, 0, (4 + 2 * plan->slices) * size * sizeof(float)))) return 0;
    memset(plan->centre, 0, 4 * size * sizeof(float));
    plan->gain = plan->centre + size, plan->offset = plan->gain + size, plan->grad_gain = plan->offset + size;
    plan->sums = plan->grad_gain + size;
    return 1;
}

INLINE int64_t first_row(const Plan *plan, int64_t job) { return job * plan->n.rows / plan->slices; }

/* With d = x - centre, a slice's sums are those of d and d * d or, `backward`, of grad and grad * d. */
INLINE void sum_slice(const Plan *plan, int64_t job, int backward) {
    const int64_t channels = plan->n.channels, pitch = plan->pitch, end = first_row(plan, job + 1);
    const float *centre = plan->centre + job / plan->slices * pitch;
    float *sums = plan->sums + 2 * job * pitch;
    for (int64_t c = 0; c < 2 * pitch; c += LANES) put(sums + c, 0);
    for (int64_t row = first_row(plan, job); row < end; row += CHUNK) {
        const Element *x = plan->n.x + row * channels, *grad = plan->n.grad + row * channels;
        const int64_t length = least(CHUNK, end - row) * channels;
        EACH_VECTOR(c, 0, channels, Vec first = 0, second = 0; const Vec middle = get(centre + c);
                    for (int64_t at = c; at < length; at += channels) {
                        const Vec distance = read(x + at, left) - middle, term = backward ? read(grad + at, left) : distance;
                        first += term, second = madd(term, distance, second);
                    }
                    put(sums + c, get(sums + c) + first), put(sums + pitch + c, get(sums + pitch + c) + second))
    }
}

INLINE void map_slice(const Plan *plan, int64_t job, int backward) {
    const int64_t channels = plan->n.channels, set = job / plan->slices * plan->pitch, end = first_row(plan, job + 1);
    const float *centres = plan->centre + set, *gains = plan->gain + set, *offsets = plan->offset + set, *grad_gains = plan->grad_gain + set;
    for (int64_t row = first_row(plan, job); row < end; row++) {
        const Element *x = plan->n.x + row * channels, *grad = plan->n.grad + row * channels;
        Element *out = plan->n.out + row * channels;
        EACH_VECTOR(c, 0, channels, const Vec value = madd(read(x + c, left) - get(centres + c), get(gains + c), get(offsets + c));
                    write(out + c, left, backward ? madd(read(grad + c, left), get(grad_gains + c), value) : value))
    }
}

static void sum_forward(const void *plan, int64_t job, void *memory) { sum_slice(plan, job, 0); }
static void sum_backward(const void *plan, int64_t job, void *memory) { sum_slice(plan, job, 1); }

/* These go through the slices from the last, which the sums have left in the cache. */
INLINE int64_t from_the_end(const Plan *plan, int64_t job) { return plan->n.sets * plan->slices - 1 - job; }
static void map_forward(const void *plan, int64_t job, void *memory) { map_slice(plan, from_the_end(plan, job), 0); }
static void map_backward(const void *plan, int64_t job, void *memory) { map_slice(plan, from_the_end(plan, job), 1); }

/* Adds up the slices of a set, in float64, and returns its two rows of sums. */
static float *sums_of(const Plan *plan, int64_t set) {
    typedef double Doubles __attribute__((ext_vector_type(LANES)));
    float *sums = plan->sums + 2 * set * plan->slices * plan->pitch;
    for (int64_t c = 0; c < 2 * plan->pitch; c += LANES) {
        Doubles sum = 0;
        for (int64_t slice = 0; slice < plan->slices; slice++) sum += CONVERT(get(sums + 2 * slice * plan->pitch + c), Doubles);
        put(sums + c, CONVERT(sum, Vec));
    }
    return sums;
}

/* Sums around a guess of the mean, so that a large mean does not drown the variance. */
static void measure(Host *host, Plan *plan) {
    const Norm *n = &plan->n;
    for (int64_t set = 0; set < n->sets; set++)
        for (int64_t c = 0; c < n->channels; c += LANES) {
            Vec sum = 0;
            for (int64_t i = 0; i < CHUNK; i++) /* The golden ratio keeps the samples off any one line or corner. */
                sum += read(n->x + (set * n->rows + (int64_t)((i + 1) * 0.618034 * n->rows) % n->rows) * n->channels + c, n->channels - c) / (float)CHUNK;
            put(plan->centre + set * plan->pitch + c, sum);
        }
    in_parallel(host, sum_forward, plan, n->sets * plan->slices);
}

KERNEL(normalize, Norm) {
    Plan plan;
    if (!prepare(host, &plan, task)) return 0;
    if (task->measures) measure(host, &plan);
    const int64_t members = task->members, groups = task->channels / members;
    const double count = task->rows * members, share = 1 / count;
    for (int64_t set = 0; set < task->sets; set++) {
        const float *sums = task->measures ? sums_of(&plan, set) : NULL;
        float *centre = plan.centre + set * plan.pitch;
        for (int64_t group = 0; group < groups; group++) {
            const int64_t first = group * members, end = first + members;
            double mean = 0, variance = 0;
            if (sums) {
                for (int64_t c = first; c < end; c++) mean += ((double)centre[c] * task->rows + sums[c]) * share;
                for (int64_t c = first; c < end; c++) {
                    const double shift = centre[c] - mean;
                    variance += (sums[plan.pitch + c] + shift * (2.0 * sums[c] + shift * task->rows)) * share;
                }
                variance = variance < 0 ? 0 : variance;
                if (task->running_mean) {
                    const double kept = 1 - task->momentum;
                    task->running_mean[group] = kept * task->running_mean[group] + task->momentum * mean;
                    task->running_variance[group] = kept * task->running_variance[group] + task->momentum * variance * count / (count - 1);
                }
            } else {
                mean = task->running_mean[group], variance = task->running_variance[group];
            }
            const float inverse = 1 / __builtin_sqrt(variance + task->eps);
            task->means[set * groups + group] = mean, task->inverse_deviations[set * groups + group] = inverse;
            for (int64_t c = first; c < end; c++) {
                centre[c] = mean;
                plan.gain[set * plan.pitch + c] = task->weight ? task->weight[c] * inverse : inverse;
                plan.offset[set * plan.pitch + c] = task->bias ? task->bias[c] : 0;
            }
        }
    }
    in_parallel(host, map_forward, &plan, task->sets * plan.slices);
    return 0;
}

KERNEL(normalize_backward, Norm) {
    Plan plan;
    if (!prepare(host, &plan, task)) return 0;
    const int64_t members = task->members, groups = task->channels / members;
    for (int64_t set = 0; set < task->sets; set++)
        for (int64_t group = 0, c = 0; group < groups; group++)
            while (c < (group + 1) * members) plan.centre[set * plan.pitch + c++] = task->means[set * groups + group];
    in_parallel(host, sum_backward, &plan, task->sets * plan.slices);
    for (int64_t c = 0; c < task->channels; c++) task->for_weight[c] = task->for_bias[c] = 0;
    const double share = 1.0 / (task->rows * members);
    for (int64_t set = 0; set < task->sets; set++) {
        const float *sums = sums_of(&plan, set), *products = sums + plan.pitch;
        for (int64_t group = 0; group < groups; group++) {
            const double inverse = task->inverse_deviations[set * groups + group];
            double through_mean = 0, through_variance = 0;
            for (int64_t c = group * members; c < (group + 1) * members; c++) {
                const double gain = task->weight ? task->weight[c] * inverse : inverse;
                task->for_weight[c] += products[c] * inverse, task->for_bias[c] += sums[c];
                plan.grad_gain[set * plan.pitch + c] = gain;
                through_mean += gain * sums[c] * share, through_variance += gain * products[c] * inverse * inverse * share;
            }
            for (int64_t c = group * members; task->measures && c < (group + 1) * members; c++)
                plan.offset[set * plan.pitch + c] = -through_mean, plan.gain[set * plan.pitch + c] = -through_variance;
        }
    }
    in_parallel(host, map_backward, &plan, task->sets * plan.slices);
    return 0;
}

INLINE Vec less_mean(const Element *x, int64_t left, float mean) { return choose(first_lanes(left), read(x, left) - mean, 0); }
INLINE Vec weight_of(const Norm *n, int64_t c, int64_t left) { return n->weight ? load(n->weight, c, left, FLOAT32) : 1; }

static void normalize_rows(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const Norm n = plan->n;
    for (int64_t row = first_row(plan, job), end = first_row(plan, job + 1); row < end; row++) {
        const Element *x = n.x + row * n.channels;
        Vec sum = 0, squares = 0;
        EACH_VECTOR(c, 0, n.channels, sum += read(x + c, left))
        const float mean = total(sum) / n.channels;
        EACH_VECTOR(c, 0, n.channels, const Vec distance = less_mean(x + c, left, mean); squares = madd(distance, distance, squares))
        const float inverse = 1 / __builtin_sqrtf(total(squares) / n.channels + (float)n.eps);
        n.means[row] = mean, n.inverse_deviations[row] = inverse;
        EACH_VECTOR(c, 0, n.channels, const Vec bias = n.bias ? load(n.bias, c, left, FLOAT32) : 0;
                    write(n.out + row * n.channels + c, left, madd((read(x + c, left) - mean) * inverse, weight_of(&n, c, left), bias)))
    }
}

static void normalize_rows_backward(const void *context, int64_t job, void *memory) {
    const Plan *plan = context;
    const Norm n = plan->n;
    float *for_bias = plan->sums + 2 * job * plan->pitch, *for_weight = for_bias + plan->pitch;
    for (int64_t c = 0; c < 2 * plan->pitch; c += LANES) put(for_bias + c, 0);
    for (int64_t row = first_row(plan, job), end = first_row(plan, job + 1); row < end; row++) {
        const Element *x = n.x + row * n.channels, *grad = n.grad + row * n.channels;
        const float mean = n.means[row], inverse = n.inverse_deviations[row];
        Vec sum = 0, products = 0;
        EACH_VECTOR(c, 0, n.channels, const Vec slope = read(grad + c, left), scaled = less_mean(x + c, left, mean) * inverse;
                    put(for_bias + c, get(for_bias + c) + slope), put(for_weight + c, madd(slope, scaled, get(for_weight + c)));
                    const Vec weighted = slope * weight_of(&n, c, left); sum += weighted, products = madd(weighted, scaled, products))
        const float through_mean = total(sum) / n.channels, through_variance = total(products) / n.channels * inverse;
        EACH_VECTOR(c, 0, n.channels, const Vec direct = madd(read(grad + c, left), weight_of(&n, c, left), -through_mean);
                    write(n.out + row * n.channels + c, left, madd(read(x + c, left) - mean, -through_variance, direct) * inverse))
    }
}

KERNEL(normalize_layer, Norm) {
    Plan plan;
    if (prepare(host, &plan, task)) in_parallel(host, normalize_rows, &plan, plan.slices);
    return 0;
}

KERNEL(normalize_layer_backward, Norm) {
    Plan plan;
    if (!prepare(host, &plan, task)) return 0;
    in_parallel(host, normalize_rows_backward, &plan, plan.slices);
    const float *sums = sums_of(&plan, 0);
    for (int64_t c = 0; c < task->channels; c++) task->for_bias[c] = sums[c], task->for_weight[c] = sums[plan.pitch + c];
    return 0;
}

/* For each set and channel, the sum of `x`, or of its products with `grad` if there is one. */
typedef struct { float *out; const Element *x, *grad; int64_t sets, rows, channels; } Columns;

KERNEL(sum_columns, Columns) {
    Plan plan;
    const Norm shape = {.x = task->x, .grad = task->grad, .sets = task->sets, .rows = task->rows, .channels = task->channels};
    if (!prepare(host, &plan, &shape)) return 0;
    in_parallel(host, task->grad ? sum_backward : sum_forward, &plan, task->sets * plan.slices);
    for (int64_t set = 0; set < task->sets; set++)
        memcpy(task->out + set * task->channels, sums_of(&plan, set) + (task->grad ? plan.pitch : 0), task->channels * sizeof(float));
    return 0;
}
