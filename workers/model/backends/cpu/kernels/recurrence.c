// A token at a time, so that no result depends on how a sequence was cut into steps.
#include "recurrence.h"

#define WIDE 4  // vectors of a state's columns that a task takes; with keys of 128, they fit the first-level cache
#define CHANNELS 256  // that a task convolves
#define NORM_EPSILON 1e-6f

INLINE float inverse_length(const float *x, int64_t size) {
    vec total = {0};
    for (int64_t i = 0; i < size; i += LANES) total += load(x + i) * load(x + i);
    return 1 / sqrtf(sum_lanes(total) + NORM_EPSILON);
}

// Columns of a state don't depend on each other. Those of one task lie together: [key size][vectors * LANES].
INLINE void scan_columns(const Recurrence *s, const Runs *runs, const Scan *in, Rows out, int64_t sequence, int64_t head,
                         int64_t column, int vectors) {
    const int64_t size = s->key_size, width = vectors * LANES, slot_floats = s->heads * size * s->value_size;
    float *columns = s->states + (head * s->value_size + column) * size;
    float unsaved[size * width] ALIGNED;
    const float *from = columns + runs->sources[sequence] * slot_floats;
    for (int64_t token = runs->starts[sequence]; token < runs->starts[sequence + 1]; token++) {
        float *to = runs->saves[token] ? columns + runs->saves[token] * slot_floats : unsaved;
        int64_t own = head * s->value_size + column, group = head / (s->heads / s->groups);
        const float *query = row(in->query, token) + group * size, *key = row(in->key, token) + group * size;
        float decay = expf(row(in->log_decay, token)[head]), key_scale = 1, query_scale = 1;
        vec recalled[WIDE] = {0}, update[WIDE], result[WIDE] = {0};
        if (s->delta) {
            key_scale = inverse_length(key, size), query_scale = inverse_length(query, size) / sqrtf(size);
            for (int64_t i = 0; i < size; i++) {
                UNROLL for (int v = 0; v < vectors; v++) recalled[v] += key[i] * load(from + i * width + v * LANES);
            }
        }
        UNROLL for (int v = 0; v < vectors; v++) {
            vec value = load(row(in->value, token) + own + v * LANES);
            update[v] = (value - recalled[v] * (decay * key_scale)) * (row(in->rate, token)[head] * key_scale);
        }
        for (int64_t i = 0; i < size; i++) {
            float k = key[i], q = query[i];
            UNROLL for (int v = 0; v < vectors; v++) {
                vec cell = load(from + i * width + v * LANES) * decay + k * update[v];
                store(to + i * width + v * LANES, cell);
                result[v] += q * cell;
            }
        }
        UNROLL for (int v = 0; v < vectors; v++) store(row(out, token) + own + v * LANES, result[v] * query_scale);
        from = to;
    }
}

void scan(const Recurrence *s, const Runs *runs, const Scan *inputs, Rows out) {
    int64_t width = s->value_size % (WIDE * LANES) ? LANES : WIDE * LANES, parts = s->value_size / width;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < runs->sequences * s->heads * parts; task++) {
        int64_t sequence = task / parts / s->heads, head = task / parts % s->heads, column = task % parts * width;
        if (width == LANES) scan_columns(s, runs, inputs, out, sequence, head, column, 1);
        else scan_columns(s, runs, inputs, out, sequence, head, column, WIDE);
    }
}

void convolve(const Convolution *c, const Runs *runs, Rows x, Rows out) {
    const int64_t channels = c->channels, parts = ceil_div(channels, CHANNELS), past = c->width - 1;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < runs->sequences * parts; task++) {
        int64_t sequence = task / parts, first = task % parts * CHANNELS, count = min(CHANNELS, channels - first);
        float before[past][CHANNELS] ALIGNED;  // a copy, since a save may overwrite it
        const float *window[past + 1];
        Rows states = {c->states + first, channels};
        for (int64_t i = 0; i < past; i++)
            window[i] = memcpy(before[i], row(states, runs->sources[sequence] * past + i), count * sizeof(float));
        for (int64_t token = runs->starts[sequence]; token < runs->starts[sequence + 1]; token++) {
            window[past] = row(x, token) + first;
            for (int64_t at = 0; at < count; at += LANES) {
                vec total = c->bias ? load(c->bias + first + at) : splat(0);
                for (int64_t i = 0; i <= past; i++)
                    total += load(window[i] + at) * load(c->weight + i * channels + first + at);
                store(row(out, token) + first + at, c->silu ? total * sigmoid(total) : total);
            }
            for (int64_t i = 0, slot = runs->saves[token]; i < past; i++) {
                window[i] = window[i + 1];
                if (slot) memcpy(row(states, slot * past + i), window[i], count * sizeof(float));
            }
        }
    }
}

void baton_scan(const Recurrence *recurrence, const Runs *runs, const Scan *inputs, Rows out, int threads) {
#pragma omp parallel num_threads(threads)
    scan(recurrence, runs, inputs, out);
}

void baton_convolve(const Convolution *convolution, const Runs *runs, Rows x, Rows out, int threads) {
#pragma omp parallel num_threads(threads)
    convolve(convolution, runs, x, out);
}
