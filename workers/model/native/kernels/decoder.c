// One step of a Llama-like model, from embeddings to logits, in one parallel region.
#include "attention.h"

typedef struct {
    const float *weight;  // NULL: the model has no such norm
    double epsilon;
} Norm;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix query, key, value, output, gate, up, down;
    Attention attention;
} Layer;

typedef struct {
    const Layer *layers;
    int64_t layer_count;
    Norm norm;
    Matrix head;
    Rows state, normed, queries, keys, values, attended, inner;  // a row for each token; `state` holds the embeddings
} Decoder;

typedef struct {
    Batch batch;
    const float *cos, *sin;  // [tokens, head size]
    Batch wanted;            // the tokens that need logits
    const int64_t *wanted_rows;  // ascending
    float *logits;           // [wanted tokens, vocabulary]
} Step;

INLINE float *row(Rows rows, int64_t index) { return rows.data + index * rows.stride; }

static void normalise(Norm norm, const float *x, float *out, int64_t size) {
    vec squares = splat(0);
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(x + i) * load(x + i);
    float total = sum_lanes(squares);
    for (; i < size; i++) total += x[i] * x[i];
    float scale = 1 / sqrtf(total / size + (float)norm.epsilon);
    for (i = 0; i < size; i++) out[i] = x[i] * scale * norm.weight[i];
}

static void normalise_state(const Decoder *d, Norm norm, int64_t rows) {
#pragma omp for schedule(static)
    for (int64_t r = 0; r < rows; r++) normalise(norm, row(d->state, r), row(d->normed, r), d->head.inputs);
}

static void rotate(Norm norm, float *restrict x, int64_t heads, int64_t size, const float *cos, const float *sin) {
    for (int64_t head = 0, half = size / 2; head < heads; head++, x += size) {
        if (norm.weight) normalise(norm, x, x, size);
        for (int64_t i = 0; i < half; i++) {
            float low = x[i], high = x[half + i];
            x[i] = low * cos[i] - high * sin[i];
            x[half + i] = high * cos[half + i] + low * sin[half + i];
        }
    }
}

// Makes every token's query, and puts its key and value in the cache.
static void project(const Decoder *d, const Layer *layer, const Step *step) {
    const Attention *a = &layer->attention;
    int64_t tokens = step->batch.tokens, size = a->head_size;
    normalise_state(d, layer->attention_norm, tokens);
    multiply(&layer->query, d->normed, tokens, d->queries, SET, &layer->key);
    multiply(&layer->key, d->normed, tokens, d->keys, SET, &layer->value);
    multiply(&layer->value, d->normed, tokens, d->values, SET, &layer->output);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++) {
        rotate(layer->query_norm, row(d->queries, t), a->heads, size, step->cos + t * size, step->sin + t * size);
        rotate(layer->key_norm, row(d->keys, t), a->kv_heads, size, step->cos + t * size, step->sin + t * size);
        remember(a, &step->batch, t, row(d->keys, t), row(d->values, t));
    }
}

// The rest of a layer: attention and the MLP, each added to the state.
static void update(const Decoder *d, const Layer *layer, const Batch *batch, const Matrix *following) {
    int64_t tokens = batch->tokens;
    attend(&layer->attention, batch, d->queries, d->attended);
    multiply(&layer->output, d->attended, tokens, d->state, ADD, &layer->gate);
#pragma omp barrier
    normalise_state(d, layer->mlp_norm, tokens);
    multiply(&layer->gate, d->normed, tokens, d->inner, SET_SILU, &layer->up);
    multiply(&layer->up, d->normed, tokens, d->inner, MULTIPLY, &layer->down);  // the same share, so no barrier between
#pragma omp barrier
    multiply(&layer->down, d->inner, tokens, d->state, ADD, following);
#pragma omp barrier
}

static void keep_wanted_rows(const Decoder *d, const Step *step) {
#pragma omp single
    for (int64_t r = 0; r < step->wanted.tokens; r++) {
        memmove(row(d->state, r), row(d->state, step->wanted_rows[r]), d->state.stride * sizeof(float));
        memmove(row(d->queries, r), row(d->queries, step->wanted_rows[r]), d->queries.stride * sizeof(float));
    }
}

void baton_decode(const Decoder *d, const Step *step, int threads) {
#pragma omp parallel num_threads(threads)
    {
        const Layer *last = d->layers + d->layer_count - 1;
        for (const Layer *layer = d->layers; layer < last; layer++) {
            project(d, layer, step);
            update(d, layer, &step->batch, &layer[1].query);
        }
        project(d, last, step);
        keep_wanted_rows(d, step);  // the others have left their keys and values, and nothing reads their state
        update(d, last, &step->wanted, &d->head);
        normalise_state(d, d->norm, step->wanted.tokens);
        multiply(&d->head, d->normed, step->wanted.tokens, (Rows){step->logits, d->head.outputs}, SET, NULL);
    }
}
