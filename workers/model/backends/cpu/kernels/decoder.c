// One step of a decoder, from embeddings to logits, in one parallel region.
#include "activation.h"
#include "attention.h"
#include "experts.h"
#include "lora.h"
#include "recurrence.h"

typedef struct {
    const float *weight;  // NULL: the model has no such norm
    int64_t size;
    double epsilon;
} Norm;

// As in model/decoder.py. With no pairs, nothing turns.
typedef struct {
    int64_t table, pairs, neighbours, step;
} Rotation;

// As `DeltaNet` in model/decoder.py.
typedef struct {
    Matrix qkv, gate, rate, decay;
    const float *decay_scale, *decay_bias;
    Norm norm;
    Convolution convolution;
    Recurrence recurrence;
} DeltaNet;

// What adapters call each of a layer's matrices, as `Lora.updates` numbers them.
typedef struct {
    int64_t qkv[3], gate_up[2], output, down, shared_gate, delta_net[4];
} Targets;

// A layer has the matrices of either attention or a delta net, and an MLP, a mixture or both.
typedef struct {
    Norm attention_norm, query_norm, key_norm, attention_out_norm, mlp_norm, mlp_out_norm;
    Matrix qkv[3], gate_up[2];  // their outputs lie side by side. A model that merges them uses only the first
    Matrix output, down;
    Matrix shared_gate;  // weighs an MLP that runs beside a mixture
    Mixture mixture;
    Attention attention;
    Rotation rotation;
    DeltaNet delta_net;
    int64_t gated;  // whether what goes into `output` is
    int64_t gelu;   // in the MLP, in place of SiLU
    double update_scale;
    Targets targets;
} Layer;

typedef struct {
    const Layer *layers;
    int64_t layer_count;
    Norm norm;
    Matrix head;
    double logit_scale, logit_cap;  // a cap of 0: none
    // A row a token. `state` has the embeddings, `update` is zero between uses, and `inner` has a vector to spare.
    Rows state, normed, update, qkv, decays, rates, gates, attended, inner;
    Routing routing;
    int64_t head_target;
} Decoder;

typedef struct {
    Rows cos, sin;
} Angles;

// The same tokens twice, since the layers that have a window may have pages of their own.
typedef struct {
    Batch full, windowed;
    Lora lora;  // with no tiles, if all are the base model's
} Tokens;

// A run of an image's tokens that all see each other.
typedef struct {
    Tokens tokens;  // each at the last one's position
    int64_t first_row;
    int64_t in_all_layers;  // or only in those with a window
} Block;

typedef struct {
    const int64_t *rows;
    const float *embeddings;  // [count, 1 + depth, width]. Those after the first are added after the first layers
    const Block *blocks;
    int64_t count, depth, block_count;
} Images;

typedef struct {
    Tokens all, wanted;          // the second are those that need logits
    const int64_t *wanted_rows;  // ascending
    Runs runs;
    Images images;
    const Angles *tables;
    float *logits;  // [wanted tokens, vocabulary]
} Step;

INLINE Rows from_row(Rows rows, int64_t index) { return (Rows){row(rows, index), rows.stride}; }
INLINE Rows from_column(Rows rows, int64_t index) { return (Rows){rows.data + index, rows.stride}; }
INLINE int is_recurrent(const Layer *layer) { return layer->delta_net.qkv.outputs > 0; }

INLINE const Batch *batch_of(const Layer *layer, const Tokens *tokens) {
    return layer->attention.window ? &tokens->windowed : &tokens->full;
}

// Each part of x that is as long as the norm. With no norm, x is left as it is.
static void normalise(Norm norm, const float *x, float *out, int64_t width) {
    if (!norm.weight && out != x) memcpy(out, x, width * sizeof(float));
    for (const float *end = x + width; norm.weight && x < end; x += norm.size, out += norm.size) {
        vec squares = splat(0);
        int64_t i = 0;
        for (; i + LANES <= norm.size; i += LANES) squares += load(x + i) * load(x + i);
        float total = sum_lanes(squares);
        for (; i < norm.size; i++) total += x[i] * x[i];
        float scale = 1 / sqrtf(total / norm.size + (float)norm.epsilon);
        for (i = 0; i < norm.size; i++) out[i] = x[i] * scale * norm.weight[i];
    }
}

static void normalise_state(const Decoder *d, Norm norm, int64_t rows) {
#pragma omp for schedule(static)
    for (int64_t r = 0; r < rows; r++) normalise(norm, row(d->state, r), row(d->normed, r), d->head.inputs);
}

// A site's matrices on the normed state, with their results side by side. It returns when all threads are done.
static void multiply_all(const Decoder *d, Site site, const Tokens *own, Rows out, const Matrix *following) {
    const Matrix *matrices = site.matrices;
    while (!matrices[site.count - 1].outputs) site.count--;
    shrink(&own->lora, site, d->normed);
    Rows part = out;
    for (int i = 0; i < site.count; part = from_column(part, matrices[i++].outputs))
        multiply(matrices + i, d->normed, own->full.tokens, part, SET, i + 1 < site.count ? matrices + i + 1 : following);
#pragma omp barrier
    add_updates(&own->lora, site, out);
}

// out += one matrix times x. It returns when all threads are done.
static void multiply_add(Site site, const Tokens *own, Rows x, Rows out, const Matrix *following) {
    shrink(&own->lora, site, x);
    multiply(site.matrices, x, own->full.tokens, out, ADD, following);
#pragma omp barrier
    add_updates(&own->lora, site, out);
}

INLINE void turn(float *restrict low, float *restrict high, int apart, int64_t pairs, const float *cos,
                 const float *sin, int64_t step) {
    for (int64_t i = 0; i < pairs; i++) {
        float x = low[i * apart], y = high[i * apart];
        low[i * apart] = x * cos[i * step] - y * sin[i * step];
        high[i * apart] = y * cos[i * step] + x * sin[i * step];
    }
}

static void rotate(const Layer *layer, Norm norm, float *x, int64_t heads, const Step *step, int64_t token) {
    Rotation r = layer->rotation;
    int64_t size = layer->attention.head_size;
    normalise(norm, x, x, heads * size);
    if (!r.pairs) return;
    const float *cos = row(step->tables[r.table].cos, token), *sin = row(step->tables[r.table].sin, token);
    for (int64_t head = 0; head < heads; head++, x += size) {
        if (r.neighbours) turn(x, x + 1, 2, r.pairs, cos, sin, r.step);
        else turn(x, x + r.pairs, 1, r.pairs, cos, sin, r.step);
    }
}

// Each head's query is followed by its gate.
static void take_gates(float *queries, float *gates, int64_t heads, int64_t size) {
    for (int64_t head = 0; head < heads; head++) {
        memcpy(gates + head * size, queries + (2 * head + 1) * size, size * sizeof(float));
        memmove(queries + head * size, queries + 2 * head * size, size * sizeof(float));
    }
}

// Makes every token's query, and puts its key and value in the cache.
static void project(const Decoder *d, const Layer *layer, const Step *step) {
    const Attention *a = &layer->attention;
    const Batch *batch = batch_of(layer, &step->all);
    multiply_all(d, (Site){layer->qkv, layer->targets.qkv, 3}, &step->all, d->qkv, &layer->output);
#pragma omp for schedule(static)
    for (int64_t t = 0; t < batch->tokens; t++) {
        float *queries = row(d->qkv, t), *keys = queries + (1 + layer->gated) * a->heads * a->head_size;
        if (layer->gated) take_gates(queries, row(d->gates, t), a->heads, a->head_size);
        rotate(layer, layer->query_norm, queries, a->heads, step, t);
        rotate(layer, layer->key_norm, keys, a->kv_heads, step, t);
        remember(a, batch, t, keys, keys + a->kv_heads * a->head_size);
    }
}

// Takes every token through the delta net's states, and leaves the results in `attended`.
static void recur(const Decoder *d, const Layer *layer, const Step *step) {
    const DeltaNet *net = &layer->delta_net;
    int64_t tokens = step->all.full.tokens, key_width = net->recurrence.groups * net->recurrence.key_size;
    Scan in = {d->qkv, from_column(d->qkv, key_width), from_column(d->qkv, 2 * key_width), d->decays, d->rates};
    multiply(&net->qkv, d->normed, tokens, d->inner, SET, &net->gate);
    multiply(&net->gate, d->normed, tokens, d->gates, SET, &net->decay);
    multiply(&net->decay, d->normed, tokens, in.log_decay, SET, &net->rate);
    multiply(&net->rate, d->normed, tokens, in.rate, SET, &layer->output);
#pragma omp barrier
    const Matrix *matrices[] = {&net->qkv, &net->gate, &net->rate, &net->decay};
    const Rows results[] = {d->inner, d->gates, in.rate, in.log_decay};
    for (int i = 0; i < 4; i++)
        adapt(&step->all.lora, (Site){matrices[i], layer->targets.delta_net + i, 1}, d->normed, results[i]);
#pragma omp for schedule(static) nowait
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t head = 0; head < net->recurrence.heads; head++) {
            float x = row(in.log_decay, t)[head] + net->decay_bias[head];
            row(in.log_decay, t)[head] = net->decay_scale[head] * (x > 20 ? x : log1pf(expf(x)));  // softplus
            row(in.rate, t)[head] = 1 / (1 + expf(-row(in.rate, t)[head]));
        }
    }
    convolve(&net->convolution, &step->runs, d->inner, d->qkv);
    scan(&net->recurrence, &step->runs, &in, d->attended);
}

// The part of a layer that later tokens depend on.
static void begin(const Decoder *d, const Layer *layer, const Step *step) {
    normalise_state(d, layer->attention_norm, step->all.full.tokens);
    (is_recurrent(layer) ? recur : project)(d, layer, step);
}

// Attention is causal, so a block's queries are asked again from its last place. Their windows begin as before.
static void look_ahead(const Decoder *d, const Layer *layer, const Block *block) {
    Attention wider = layer->attention;
    Batch part = *batch_of(layer, &block->tokens);
    int64_t window = wider.window, count = part.tokens;
    if (!window && !block->in_all_layers) return;
    if (window && part.positions[0] >= window) part.tokens = 1;
    for (int64_t i = 0; i < count; i += part.tokens) {
        wider.window = window ? window + count - 1 - i : 0;
        attend(&wider, &part, from_row(d->qkv, block->first_row + i), from_row(d->attended, block->first_row + i));
    }
}

// Attention is gated with a sigmoid. A delta net's heads are normalised, and gated with SiLU.
static void apply_gates(const Decoder *d, const Layer *layer, int64_t tokens) {
    int64_t width = layer->output.inputs;
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++) {
        float *x = row(d->attended, t);
        normalise(layer->delta_net.norm, x, x, width);
        for (int64_t i = 0; i < width; i += LANES) {
            vec gate = load(row(d->gates, t) + i);
            store(x + i, load(x + i) * sigmoid(gate) * (is_recurrent(layer) ? gate : splat(1)));
        }
    }
}

// Where an update is added up: in the state itself, unless `settle` must first normalise or scale it.
INLINE Rows target(const Decoder *d, const Layer *layer, Norm norm) {
    return norm.weight || layer->update_scale != 1 ? d->update : d->state;
}

static void settle(const Decoder *d, const Layer *layer, Norm norm, int64_t tokens) {
    if (target(d, layer, norm).data == d->state.data) return;
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++) {
        float *update = row(d->update, t), *state = row(d->state, t), scale = layer->update_scale;
        normalise(norm, update, update, d->head.inputs);
        for (int64_t i = 0; i < d->head.inputs; i++) state[i] += scale * update[i], update[i] = 0;
    }
}

// Leaves activation(gate) * up in `inner`.
static void expand(const Decoder *d, const Layer *layer, const Tokens *own) {
    const Matrix *gate = layer->gate_up, *up = gate + 1;
    int64_t width = layer->down.inputs, tokens = own->full.tokens;
    Site site = {gate, layer->targets.gate_up, 2};
    // Both ways give the same bits, which a row of the base model needs when it shares a step with an adapter's.
    if (!layer->gelu && up->outputs && gate->format == up->format && !is_adapted(&own->lora, site)) {
        multiply(gate, d->normed, tokens, d->inner, SET_SILU, up);
        multiply(up, d->normed, tokens, d->inner, MULTIPLY, &layer->down);  // the same share, so no barrier between
#pragma omp barrier
        return;
    }
    multiply_all(d, site, own, d->inner, &layer->down);
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++)
        for (float *x = row(d->inner, t), *end = x + width; x < end; x += LANES)  // it may run over what has been read
            store(x, activated(load(x), layer->gelu) * load(x + width));
}

static void add_mlp(const Decoder *d, const Layer *layer, const Tokens *own, Rows out, const Matrix *following) {
    int64_t tokens = own->full.tokens;
    int shared = layer->shared_gate.outputs > 0;
    if (shared) multiply(&layer->shared_gate, d->normed, tokens, d->gates, SET, layer->gate_up);
    expand(d, layer, own);
    if (shared) {
        adapt(&own->lora, (Site){&layer->shared_gate, &layer->targets.shared_gate, 1}, d->normed, d->gates);
#pragma omp for schedule(static)
        for (int64_t t = 0; t < tokens; t++) {
            float share = 1 / (1 + expf(-*row(d->gates, t)));
            for (int64_t i = 0; i < layer->down.inputs; i++) row(d->inner, t)[i] *= share;
        }
    }
    multiply_add((Site){&layer->down, &layer->targets.down, 1}, own, d->inner, out, following);
}

// The rest of a layer, whose two updates are added to the state.
static void end(const Decoder *d, const Layer *layer, const Step *step, const Tokens *own, const Matrix *following) {
    int64_t tokens = own->full.tokens;
    if (!is_recurrent(layer)) {
        attend(&layer->attention, batch_of(layer, own), d->qkv, d->attended);
        for (int64_t i = 0; i < step->images.block_count; i++) look_ahead(d, layer, step->images.blocks + i);
    }
    if (layer->gated) apply_gates(d, layer, tokens);
    Rows out = target(d, layer, layer->attention_out_norm);
    Site site = {&layer->output, &layer->targets.output, 1};
    multiply_add(site, own, d->attended, out, layer->mixture.down ? NULL : layer->gate_up);
    settle(d, layer, layer->attention_out_norm, tokens);

    normalise_state(d, layer->mlp_norm, tokens);
    out = target(d, layer, layer->mlp_out_norm);
    if (layer->mixture.down) mix(&layer->mixture, &d->routing, d->normed, tokens, out);
    if (layer->down.outputs) add_mlp(d, layer, own, out, following);
    settle(d, layer, layer->mlp_out_norm, tokens);
}

static void add_images(const Decoder *d, const Images *images, int64_t level) {
    int64_t width = d->head.inputs;
#pragma omp for schedule(static)
    for (int64_t t = 0; t < images->count; t++)
        for (int64_t i = 0; i < width; i++)
            row(d->state, images->rows[t])[i] += images->embeddings[(t * (1 + images->depth) + level) * width + i];
}

static void keep_wanted_rows(const Decoder *d, const Step *step) {
    const Rows live[] = {d->state, d->qkv, d->gates, d->attended};
#pragma omp for schedule(static)
    for (int i = 0; i < 4; i++)
        for (int64_t r = 0; r < step->wanted.full.tokens; r++)
            memmove(row(live[i], r), row(live[i], step->wanted_rows[r]), live[i].stride * sizeof(float));
}

static void make_logits(const Decoder *d, const Step *step) {
    int64_t tokens = step->wanted.full.tokens, count = tokens * d->head.outputs;
    float scale = d->logit_scale, cap = d->logit_cap;
    normalise_state(d, d->norm, tokens);
    multiply_all(d, (Site){&d->head, &d->head_target, 1}, &step->wanted, (Rows){step->logits, d->head.outputs}, NULL);
    if (scale == 1 && !cap) return;
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i += LANES) {
        vec y = load_some(step->logits + i, count - i) * scale;
        store_some(step->logits + i, cap ? cap * tanh_lanes(y / cap) : y, count - i);
    }
}

// `hidden` may be NULL. Otherwise it gets every token's state after the last norm.
void baton_decode(const Decoder *d, const Step *step, float *hidden, int threads) {
    int keeps_all = step->images.count || hidden;
#pragma omp parallel num_threads(threads)
    {
        for (int64_t i = 0; i < d->layer_count; i++) {
            const Layer *layer = d->layers + i, *next = layer + 1;
            int last = i + 1 == d->layer_count, thins = last && !keeps_all;
            begin(d, layer, step);
            if (thins) keep_wanted_rows(d, step);  // the others have left their mark in the caches, and are done
            const Matrix *following = last ? &d->head : is_recurrent(next) ? &next->delta_net.qkv : next->qkv;
            end(d, layer, step, thins ? &step->wanted : &step->all, following);
            if (i < step->images.depth) add_images(d, &step->images, i + 1);
        }
        if (hidden) {
#pragma omp for schedule(static)
            for (int64_t t = 0; t < step->all.full.tokens; t++)
                normalise(d->norm, row(d->state, t), hidden + t * d->head.inputs, d->head.inputs);
        }
        if (keeps_all) keep_wanted_rows(d, step);
        make_logits(d, step);
    }
}
