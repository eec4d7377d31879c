// Rows are sorted by expert, so that each expert's weights are read once. A token's results are added in the order
// of its own choices, so nothing depends on the other tokens.
#include "experts.h"

// Matrix i has rows starts[i] to starts[i + 1] - 1. Like `multiply`, it returns without waiting.
static void multiply_groups(const Matrix *matrices, int64_t count, const int64_t *starts, Rows x, Rows out) {
    for (int64_t i = 0, next; i < count; i = next) {
        for (next = i + 1; next < count && starts[next] == starts[next + 1];) next++;
        multiply(matrices + i, (Rows){row(x, starts[i]), x.stride}, starts[i + 1] - starts[i],
                 (Rows){row(out, starts[i]), out.stride}, SET, next < count ? matrices + next : NULL);
    }
}

void baton_grouped(const Matrix *matrices, int64_t count, const int64_t *starts, float *x, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    multiply_groups(matrices, count, starts, (Rows){x, matrices->inputs}, (Rows){out, matrices->outputs});
}

// One token's softmax and its top k. Even scores of NaN choose experts that exist.
static void choose_experts(const Mixture *m, float *scores, int64_t *chosen, float *shares) {
    int64_t experts = m->router.outputs;
    float top = scores[0], total = 0, kept = 0;
    for (int64_t e = 1; e < experts; e++) top = scores[e] > top ? scores[e] : top;
    for (int64_t e = 0; e < experts; e++) total += expf(scores[e] - top);
    for (int64_t k = 0; k < m->top_k; k++) {
        int64_t best = 0;
        for (int64_t e = 1; e < experts; e++) best = scores[e] > scores[best] ? e : best;
        chosen[k] = best;
        kept += shares[k] = expf(scores[best] - top);
        scores[best] = -INFINITY;
    }
    for (int64_t k = 0; k < m->top_k; k++) shares[k] /= m->normalises ? kept : total;
}

// A counting sort. Each count is kept two places on, and then as the next free row one place on.
static void sort_pairs(const Routing *r, int64_t pairs, int64_t experts) {
    memset(r->starts, 0, (experts + 2) * sizeof *r->starts);
    for (int64_t pair = 0; pair < pairs; pair++) r->starts[r->chosen[pair] + 2]++;
    for (int64_t e = 2; e < experts + 2; e++) r->starts[e] += r->starts[e - 1];
    for (int64_t pair = 0; pair < pairs; pair++) r->places[pair] = r->starts[r->chosen[pair] + 1]++;
}

// silu(gate) * up, in the gate's place. A last vector may run over into what has been read already.
static void activate(float *gate_up, int64_t width) {
    for (int64_t i = 0; i < width; i += LANES) {
        vec gate = load(gate_up + i);
        store(gate_up + i, gate * sigmoid(gate) * load(gate_up + width + i));
    }
}

void mix(const Mixture *m, const Routing *r, Rows x, int64_t tokens, Rows state) {
    int64_t experts = m->router.outputs, width = m->router.inputs, pairs = tokens * m->top_k;
    multiply(&m->router, x, tokens, r->scores, SET, NULL);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++)
        choose_experts(m, row(r->scores, t), r->chosen + t * m->top_k, r->shares + t * m->top_k);
#pragma omp single
    sort_pairs(r, pairs, experts);
#pragma omp for schedule(static)
    for (int64_t pair = 0; pair < pairs; pair++)
        memcpy(row(r->rows, r->places[pair]), row(x, pair / m->top_k), width * sizeof(float));
    multiply_groups(m->gate_up, experts, r->starts, r->rows, r->inner);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t pair = 0; pair < pairs; pair++) activate(row(r->inner, pair), m->down->inputs);
    multiply_groups(m->down, experts, r->starts, r->inner, r->rows);
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t pair = t * m->top_k; pair < (t + 1) * m->top_k; pair++) {
            const float *result = row(r->rows, r->places[pair]), share = r->shares[pair];
            for (int64_t i = 0; i < width; i++) row(state, t)[i] += share * result[i];
        }
    }
}
