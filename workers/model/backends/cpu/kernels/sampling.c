// The `draw` stage of workers/model/sampling/sampler.py, a row to a thread. That file explains the race.
#include "simd.h"

#define BLOCK 256  // as there

typedef struct {
    float temperature;  // 0: greedy
    float top_k;        // 0: no limit
    float top_p, min_p;
} Sampling;

typedef enum { BY_COUNT, BY_WEIGHT } Measure;

INLINE float from_bits(uint32_t bits) { return ((vec)(uvec){bits})[0]; }
INLINE vec from_floor(vec weights, float floor) { return (vec)((weights >= floor) & (ivec)weights); }

// The first of the largest. NaN is passed over, so even a broken row gives an index in bounds.
static int64_t likeliest(const float *x, int64_t size) {
    vec tops = splat(-INFINITY);
    for (int64_t i = 0; i < size; i += LANES) tops = larger(load(x + i), tops);
    float top = max_lanes(tops);
    vec below = splat(nextafterf(top, -INFINITY));
    for (int64_t i = 0; i < size; i += LANES)
        if (any_above(load(x + i), below))
            for (int lane = 0; lane < LANES; lane++)
                if (x[i + lane] == top) return i + lane;
    return 0;
}

// The sum of the weights that reach `floor`.
static float mass_from(const float *weights, int64_t size, float floor) {
    double total = 0;
    for (int64_t start = 0; start < size; start += 16 * BLOCK) {  // short sums lose fewer digits
        vec sums[4] = {0};
        for (int64_t i = start; i < min(start + 16 * BLOCK, size); i += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++) sums[v] += from_floor(load(weights + i + v * LANES), floor);
        total += sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    return total;
}

static int64_t count_from(const float *weights, int64_t size, float floor) {
    ivec counts = {0};
    for (int64_t i = 0; i < size; i += LANES) counts -= load(weights + i) >= floor;
    return sum_lanes(to_floats(counts));
}

INLINE float measure_from(Measure measure, const float *weights, int64_t size, float floor) {
    return measure == BY_COUNT ? count_from(weights, size, floor) : mass_from(weights, size, floor);
}

// Copies the weights that reach `floor`, pads them with zeros for the loops above, and returns their padded number.
static int64_t shortlist(const float *weights, int64_t size, float floor, float *out) {
    int64_t count = 0;
    vec below = splat(nextafterf(floor, -1));
    for (int64_t i = 0; i < size; i += LANES) {
        if (!any_above(load(weights + i), below)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            out[count] = weights[i + lane];
            count += weights[i + lane] >= floor;
        }
    }
    while (count % (4 * LANES)) out[count++] = 0;
    return count;
}

// The largest w such that the weights >= w reach `target`. Floats in [0, 1] order as their bits do, so it bisects
// the bits. A few rounds rule out most of the vocabulary, and the other rounds look only at what is left.
static float find_floor(Measure measure, const float *weights, int64_t size, float target, float *spare) {
    uint32_t low = 0, high = 0x3f800001;  // just past 1
    for (int round = 0; high - low > 1; round++) {
        if (round == 7) size = shortlist(weights, size, from_bits(low), spare), weights = spare;
        uint32_t middle = (low + high) / 2;
        if (measure_from(measure, weights, size, from_bits(middle)) >= target) low = middle;
        else high = middle;
    }
    return from_bits(low);
}

static int64_t race(const float *weights, int64_t size, float floor, const float *noise) {
    int64_t blocks = size / BLOCK, block = 0, within = 0;
    float best = 0;
    for (int64_t b = 0; b < blocks; b++) {
        float speed = mass_from(weights + b * BLOCK, BLOCK, floor) / noise[b];
        if (speed > best) best = speed, block = b;
    }
    best = 0, weights += block * BLOCK;
    for (int64_t i = 0; i < BLOCK; i++) {
        float speed = weights[i] >= floor ? weights[i] / noise[blocks + i] : 0;
        if (speed > best) best = speed, within = i;
    }
    return block * BLOCK + within;
}

// `row` holds the logits, padded to whole blocks, and becomes the weights.
static int64_t draw(float *row, int64_t size, Sampling sampling, const float *noise, float *spare) {
    int64_t first = likeliest(row, size);
    if (!sampling.temperature || sampling.top_k == 1) return first;
    float best = row[first], floor = 0;
    for (int64_t i = 0; i < size; i += LANES)
        store(row + i, from_floor(exp_lanes((load(row + i) - best) / sampling.temperature), 0));  // NaN becomes 0
    if (sampling.top_k) floor = find_floor(BY_COUNT, row, size, sampling.top_k, spare);
    if (sampling.top_p < 1) {
        float mass = sampling.top_p * mass_from(row, size, floor);
        if (mass <= 1) return first;
        floor = fmaxf(floor, find_floor(BY_WEIGHT, row, size, mass, spare));
    }
    return race(row, size, fmaxf(floor, sampling.min_p), noise);
}

// noise: [rows, blocks + BLOCK]. scratch: [threads, 2, blocks * BLOCK].
void baton_draw(const float *logits, int64_t rows, int64_t vocabulary, const Sampling *samplings, const float *noise,
                float *scratch, int64_t *out, int threads) {
    int64_t blocks = ceil_div(vocabulary, BLOCK), size = blocks * BLOCK;
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int part = 0; part < threads; part++) {
        float *row = scratch + part * 2 * size;
        for (int64_t r = part; r < rows; r += threads) {
            memcpy(row, logits + r * vocabulary, vocabulary * sizeof(float));
            for (int64_t i = vocabulary; i < size; i++) row[i] = -INFINITY;
            out[r] = draw(row, size, samplings[r], noise + r * (blocks + BLOCK), row + size);
        }
    }
}
