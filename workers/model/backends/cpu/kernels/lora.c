// A row's sums are made in one order, whatever else is in its tile, so its result is the same in any batch.
#include "lora.h"

#include <omp.h>

#define HEIGHT (REGISTERS == 32 ? 4 : 2)  // rows whose sums, four vectors each, fit in the registers

typedef struct {
    const LowRank *update;
    const int64_t *rows;
    int count;
    Rows low;
} Part;

// One tile's share of one of a site's layers.
INLINE Part part_of(const Lora *lora, Site site, int64_t tile, int64_t layer) {
    const int64_t *own = lora->tiles + tile * (1 + LORA_TILE);
    Part part = {lora->updates + own[0] * lora->targets + site.targets[layer], own + 1};
    while (part.count < LORA_TILE && part.rows[part.count] >= 0) part.count++;
    part.low = (Rows){lora->low + (layer * lora->tile_count + tile) * LORA_TILE * lora->rank, lora->rank};
    return part;
}

int is_adapted(const Lora *lora, Site site) {
    for (int64_t tile = 0; tile < lora->tile_count; tile++)
        for (int64_t layer = 0; layer < site.count; layer++)
            if (part_of(lora, site, tile, layer).update->rank) return 1;
    return 0;
}

// The matrices are too small for the CPU to notice a stream, so each fetches the one that its thread takes next.
INLINE void load_four(Format format, const char *at, const char *ahead, vec weights[4]) {
    int bytes = LANES * format_bits(format) / 8;
    UNROLL for (int i = 0; i < 4 * bytes; i += CACHE_LINE) prefetch(ahead + i);
    UNROLL for (int i = 0; i < 4; i++) weights[i] = load_as(format, at + i * bytes);
}

// LANES of the ranks. Inputs go round four sums, since with one a decoding row would wait for each addition.
INLINE void shrink_rows(Format format, int height, Part part, Rows x, int64_t inputs, int64_t block, const char *ahead) {
    int64_t bytes = LANES * format_bits(format) / 8, at = 0;
    const char *a = part.update->a + block * inputs * bytes;
    const float *own[HEIGHT];
    vec sums[HEIGHT][4] = {0}, weights[4];
    UNROLL for (int r = 0; r < height; r++) own[r] = row(x, part.rows[r]);
    for (; at + 4 <= inputs; at += 4) {
        load_four(format, a + at * bytes, ahead + at * bytes, weights);
        UNROLL for (int r = 0; r < height; r++)
            UNROLL for (int i = 0; i < 4; i++) sums[r][i] += weights[i] * own[r][at + i];
    }
#pragma GCC unroll 1
    for (; at < inputs; at++)
        UNROLL for (int r = 0; r < height; r++) sums[r][0] += load_as(format, a + at * bytes) * own[r][at];
    UNROLL for (int r = 0; r < height; r++) {
        vec total = (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]);
        store(row(part.low, r) + block * LANES, total * (float)part.update->scale);
    }
}

static __attribute__((noinline)) void add_some(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += from[i];
}

// Outputs `from` to `to - 1`. The first is the start of a strip.
INLINE void add_rows(Format format, int height, Part part, Rows out, int64_t from, int64_t to, const char *ahead) {
    int64_t bytes = STRIP * format_bits(format) / 8, rank = part.update->rank;
    const char *b = part.update->b + from / STRIP * rank * bytes;
    for (int64_t output = from; output < to; output += STRIP) {
        vec sums[HEIGHT][4] = {0}, weights[4];
        for (int64_t k = 0; k < rank; k++, b += bytes, ahead += bytes) {
            load_four(format, b, ahead, weights);
            UNROLL for (int r = 0; r < height; r++)
                UNROLL for (int i = 0; i < 4; i++) sums[r][i] += weights[i] * row(part.low, r)[k];
        }
        UNROLL for (int r = 0; r < height; r++) {
            float *at = row(out, part.rows[r]) + output, tail[STRIP];
            if (output + STRIP <= to) {
                UNROLL for (int i = 0; i < 4; i++) store(at + i * LANES, load(at + i * LANES) + sums[r][i]);
            } else {
                UNROLL for (int i = 0; i < 4; i++) store(tail + i * LANES, sums[r][i]);
                add_some(at, tail, to - output);
            }
        }
    }
}

// Calls a template for all of a part's rows, a few at a time, with its format and their number as constants.
#define IN_FORMAT(F, function, ...) \
    if (part.update->format == F) { \
        if (height == 1) function(F, 1, __VA_ARGS__); \
        else if (height == 2) function(F, 2, __VA_ARGS__); \
        else function(F, HEIGHT, __VA_ARGS__); \
    }
#define FOR_ALL_ROWS(...) \
    while (part.count) { \
        int height = part.count >= HEIGHT ? HEIGHT : min(part.count, 2); \
        IN_FORMAT(FLOAT32, __VA_ARGS__) IN_FORMAT(BFLOAT16, __VA_ARGS__) IN_FORMAT(FLOAT16, __VA_ARGS__) \
        part.rows += height, part.count -= height, part.low.data = row(part.low, height); \
    }

void shrink(const Lora *lora, Site site, Rows x) {
    int64_t tiles = lora->tile_count, threads = omp_get_num_threads(), inputs = site.matrices->inputs;
    int64_t parts = tiles * site.count, items = parts * lora->rank / LANES;
    for (int64_t item = omp_get_thread_num(); item < items; item += threads) {
        Part part = part_of(lora, site, item % tiles, item % parts / tiles);
        int64_t block = item / parts, next = item + threads < items ? item + threads : item;
        if (block * LANES >= part.update->rank) continue;
        const LowRank *after = part_of(lora, site, next % tiles, next % parts / tiles).update;
        const char *ahead = next / parts * LANES < after->rank && next != item
                                ? after->a + next / parts * inputs * LANES * format_bits(after->format) / 8
                                : part.update->b;
        FOR_ALL_ROWS(shrink_rows, part, x, inputs, block, ahead)
    }
}

void add_updates(const Lora *lora, Site site, Rows out) {
    if (!is_adapted(lora, site)) return;
    // Threads take whole tiles if those go round, and else a share of each tile's outputs.
    int64_t tiles = lora->tile_count, threads = omp_get_num_threads(), own = omp_get_thread_num();
    int whole = tiles % threads == 0 || tiles > 4 * threads;
    int64_t shares = whole ? 1 : threads, share = whole ? 0 : own, first = whole ? own : 0, step = whole ? threads : 1;
    for (int64_t layer = 0; layer < site.count; out.data += site.matrices[layer++].outputs) {
        int64_t outputs = site.matrices[layer].outputs, strips = ceil_div(outputs, STRIP);
        int64_t from = strips * share / shares * STRIP, to = min(strips * (share + 1) / shares * STRIP, outputs);
        for (int64_t tile = first; tile < tiles; tile += step) {
            Part part = part_of(lora, site, tile, layer);
            if (!part.update->rank) continue;
            const LowRank *after = tile + step < tiles      ? part_of(lora, site, tile + step, layer).update
                                   : layer + 1 < site.count ? part_of(lora, site, first, layer + 1).update
                                                            : part.update;
            if (!after->rank) after = part.update;
            const char *ahead = after->b + from * after->rank * format_bits(after->format) / 8;
            FOR_ALL_ROWS(add_rows, part, out, from, to, ahead)
        }
    }
#pragma omp barrier
}

void adapt(const Lora *lora, Site site, Rows x, Rows out) {
    if (!is_adapted(lora, site)) return;
    shrink(lora, site, x);
#pragma omp barrier
    add_updates(lora, site, out);
}

void baton_lora(const Lora *lora, const Matrix *sizes, const int64_t *target, float *x, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    adapt(lora, (Site){sizes, target, 1}, (Rows){x, sizes->inputs}, (Rows){out, sizes->outputs});
}
