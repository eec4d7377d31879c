// A query is one head of one token. Queries walk the cache in chunks, each keeping a running softmax. Neighbours
// that see the same pages go through a chunk together, which serves grouped heads, a prompt's tokens and sequences
// with a shared prefix alike. Chunks start at fixed positions, so a result does not depend on its neighbours.
//
// On a cache of BFLOAT16_DOT, queries and weights are rounded to bfloat16 too. All else is float32 arithmetic.
#include <omp.h>

#include "blocks.h"

#define CHUNK 64                                // positions between updates of the softmax
#define BLOCKS (CHUNK / SLOTS)
#define TILE_QUERIES 6
#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)  // with TILE_QUERIES, as many sums as fit in the registers
#define TASK_QUERIES 48                         // queries that reuse a chunk while it is in cache
#define HEADROOM 5.0f                           // how far a score may pass `top` before the sums are scaled down

#define ROLLED _Pragma("GCC unroll 1")

// Unlike `store`, this can't alias a pointer or a size, so the compiler keeps those in registers.
#define VECTOR(floats) (*(vec *)(floats))

typedef struct {
    vec total;  // of the weights so far, relative to `top`
    float top;  // about the highest score so far
    int64_t first, stop;  // the positions that it sees
    const int32_t *pages;
    const float *query;
} Query;

// Some queries of one KV head.
typedef struct {
    const Attention *attention;
    int64_t page_size, head, stop;  // no query sees `stop`
    int count;
    Query queries[TASK_QUERIES];
    float *cells;  // [cells of a head, TASK_QUERIES]: the queries again, so that one pointer reaches a tile's
    float *sums;   // [TASK_QUERIES, value size]: the weighted values so far
} Task;

// Queries `from` to `to - 1` going through the chunk at `start`.
typedef struct {
    int from, to;
    int64_t start;
    int first, stop;  // what any of them sees, counted from `start`
    const char *keys[BLOCKS];
} Visit;

// What a tile fetches for the next visit, from each of these on: `pace` bytes for each vector that it reads.
typedef struct {
    const char *keys[BLOCKS];
    int64_t to_values, pace;
    int64_t step;  // between requests. With few tiles to hide memory behind, asking for a line several times is faster
} Ahead;

// The blocks take turns, since memory serves several streams faster than one. Returns where to go on from.
INLINE int64_t fetch(const Ahead *ahead, int64_t skip, int64_t from, int64_t stop) {
    for (; from < stop; from += ahead->step)
        UNROLL for (int b = 0; b < BLOCKS; b++) prefetch(ahead->keys[b] + skip + from);
    return from;
}

INLINE vec add_products(Format format, vec sums, const float *cell, vec cells) {
    return format == BFLOAT16_DOT ? dot_bfloat16(sums, (vec)splat_word(cell), cells) : sums + splat(*cell) * cells;
}

// Each query's dot products with the chunk's keys.
INLINE void score(Format format, int count, const float *queries, const Visit *visit, const Ahead *ahead, int64_t size,
                  float scores[][CHUNK]) {
    const int bytes = cell_bytes(format);
    int64_t fetched = 0, due = 0;
    ROLLED for (int at = 0; at < visit->stop; at += TILE_VECTORS * LANES) {
        vec sums[TILE_QUERIES][TILE_VECTORS], keys[TILE_VECTORS];
        const char *columns[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            columns[v] = visit->keys[(at + v * LANES) / SLOTS] + (at + v * LANES) % SLOTS * bytes;
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        int64_t i = 0;
        do {
            fetched = fetch(ahead, 0, fetched, due += TILE_VECTORS * ahead->pace);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) keys[v] = load_cells(format, columns[v] + i * SLOTS * bytes);
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sums[q][v] = add_products(format, sums[q][v], queries + i * TASK_QUERIES + q, keys[v]);
        } while (++i < size / cell_numbers(format));
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            int slot = at + v * LANES;
            vec scales = format == INT8 ? load(scales_of(visit->keys[slot / SLOTS], size) + slot % SLOTS) : splat(1);
            UNROLL for (int q = 0; q < count; q++) VECTOR(scores[q] + slot) = sums[q][v] * scales;
        }
    }
}

// The same for latents. They are stored once, as values are, so each product ends with a sum across the lanes.
INLINE void score_latents(Format format, int count, const Query *queries, const Visit *visit, int64_t size, int64_t rank,
                          float scores[][CHUNK]) {
    const int bytes = cell_bytes(format);
    for (int at = visit->first / TILE_VECTORS * TILE_VECTORS; at < visit->stop; at += TILE_VECTORS) {
        vec sums[TILE_QUERIES][TILE_VECTORS], keys[TILE_VECTORS];
        const char *block = visit->keys[at / SLOTS], *first = block + at % SLOTS * size * bytes;
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int k = 0; k < TILE_VECTORS; k++) sums[q][k] = splat(0);
        for (int64_t i = 0; i < size; i += LANES) {
            UNROLL for (int k = 0; k < TILE_VECTORS; k++) {
                keys[k] = load_cells(format, first + (k * size + i) * bytes);
                if (format == INT8) keys[k] *= scales_of(block, size)[(i >= rank) * SLOTS + at % SLOTS + k];
            }
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int k = 0; k < TILE_VECTORS; k++) sums[q][k] += load(queries[q].query + i) * keys[k];
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int k = 0; k < TILE_VECTORS; k++) scores[q][at + k] = fold_lanes(sums[q][k]);
    }
}

// `exp_lanes` within one part in 10,000, for a result that will be rounded to bfloat16.
INLINE vec rough_exp_lanes(vec x) {
#if LANES == 16
    vec twos = larger(splat(-200), x * 1.44269504f), rest = twos - _mm512_floor_ps(twos);
    return _mm512_scalef_ps(((rest * 0.07706704f + 0.22764498f) * rest + 0.69511679f) * rest + 1, twos);
#else
    return exp_lanes(x);
#endif
}

// Turns one query's scores into cells of weights. Unseen positions get none, whatever their keys and scales held.
INLINE void weigh(Format format, const Attention *a, Query *query, const Visit *visit, float *sums, float *scores) {
    const int first = query->first - visit->start, stop = query->stop - visit->start, edge = first > 0 || stop < CHUNK;
    vec row[CHUNK / LANES], top = splat(query->top);
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) row[v] = VECTOR(scores + v * LANES) * (float)a->scale;
    if (a->softcap) {
        UNROLL for (int v = 0; v < CHUNK / LANES; v++)
            row[v] = (float)a->softcap * tanh_lanes(row[v] / (float)a->softcap);
    }
#define SEEN(v) ((lane_numbers() + (v) * LANES >= first) & (lane_numbers() + (v) * LANES < stop))
    if (edge) UNROLL for (int v = 0; v < CHUNK / LANES; v++) row[v] = choose(SEEN(v), row[v], splat(-INFINITY));
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) top = larger(row[v], top);
    if (any_above(top, splat(query->top + HEADROOM))) {
        float highest = max_lanes(top);
        vec shrink = exp_lanes(splat(query->top - highest));
        query->top = highest, query->total *= shrink;
        for (int64_t i = 0; i < value_size(a); i += LANES) VECTOR(sums + i) *= shrink;
    }
    vec total = splat(0), highest = splat(query->top);
    if (format == BFLOAT16_DOT) {
        UNROLL for (int v = 0; v < CHUNK / LANES; v += 2) {
            vec pairs = to_bfloat16(rough_exp_lanes(row[v] - highest), rough_exp_lanes(row[v + 1] - highest));
            total = dot_bfloat16(total, pairs, (vec)(0x3f803f80 - (ivec){0}));  // ones: the sum is of rounded weights
            VECTOR(scores + v / 2 * LANES) = pairs;
        }
    } else {
        UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
            vec weights = exp_lanes(row[v] - highest);
            total += weights;
            if (format == INT8) {
                weights *= load(scales_of(visit->keys[v * LANES / SLOTS] + to_values(a), a->head_size) + v * LANES % SLOTS);
                if (edge) weights = choose(SEEN(v), weights, splat(0));
            }
            VECTOR(scores + v * LANES) = weights;
        }
    }
    query->total += total;
}

// Adds weighted values to `vectors` vectors of each result, from element `at`. Only slots that are seen are used: the
// others may hold NaN, which a weight of 0 would not remove. So with `halves`, half of a row of pairs may be blanked.
INLINE void gather(Format format, int count, int vectors, int halves, const Attention *a, const Visit *visit,
                   const Ahead *ahead, int64_t at, float weights[][CHUNK], float *results) {
    const int bytes = cell_bytes(format), pair = cell_numbers(format), rows = SLOTS / pair;
    const int64_t size = a->head_size, stride = value_size(a), first = visit->first, stop = visit->stop;
    int64_t due = at / LANES * BLOCKS * rows * ahead->pace, fetched = due;
    vec sums[TILE_QUERIES][TILE_VECTORS], values[TILE_VECTORS];
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = VECTOR(results + q * stride + at + v * LANES);
    ROLLED for (int b = 0; b < BLOCKS; b++) {
        int64_t r = max(first / pair, b * rows), end = min(ceil_div(stop, pair), (b + 1) * rows);
        const char *cells = visit->keys[b] + ahead->to_values + ((r - b * rows) * size + at) * bytes;
        for (; r < end; r++, cells += size * bytes) {
            fetched = fetch(ahead, ahead->to_values, fetched, due += vectors * ahead->pace);
            uint32_t seen = (2 * r >= first) * 0xffff | (2 * r + 1 < stop) * 0xffff0000;
            UNROLL for (int v = 0; v < vectors; v++) {
                values[v] = load_cells(format, cells + v * LANES * bytes);
                if (halves) values[v] = (vec)((uvec)values[v] & seen);
            }
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[q][v] = add_products(format, sums[q][v], weights[q] + r, values[v]);
        }
    }
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) VECTOR(results + q * stride + at + v * LANES) = sums[q][v];
}

INLINE void gather_all(Format format, int count, int halves, const Attention *a, const Visit *visit, const Ahead *ahead,
                       float weights[][CHUNK], float *sums) {
    int64_t at = 0;
    for (; at + TILE_VECTORS * LANES <= value_size(a); at += TILE_VECTORS * LANES)
        gather(format, count, TILE_VECTORS, halves, a, visit, ahead, at, weights, sums);
    for (; at < value_size(a); at += LANES) gather(format, count, 1, halves, a, visit, ahead, at, weights, sums);
}

// `weigh` for a tile, compiled once for each format and not for each of its heights too.
static __attribute__((noinline, noclone)) void weigh_tile(Task *task, int from, int count, const Visit *visit,
                                                          float scores[][CHUNK]) {
    const Attention *a = task->attention;
    float *sums = task->sums + from * value_size(a);
#define WEIGH(F) for (int q = 0; q < count; q++) weigh(F, a, task->queries + from + q, visit, sums + q * value_size(a), scores[q])
    if (block_format(a) == BFLOAT16_DOT) WEIGH(BFLOAT16_DOT);
    else if (a->format == INT8) WEIGH(INT8);
    else WEIGH(FLOAT32);
}

INLINE void run_tile(Format format, int count, Task *task, int from, const Visit *visit, const Ahead *ahead) {
    const Attention *a = task->attention;
    float scores[TILE_QUERIES][CHUNK] ALIGNED, *sums = task->sums + from * value_size(a);
    if (format != BFLOAT16_DOT && a->rank)
        score_latents(format, count, task->queries + from, visit, a->head_size, a->rank, scores);
    else
        score(format, count, task->cells + from, visit, ahead, a->head_size, scores);
    weigh_tile(task, from, count, visit, scores);
    if (format == BFLOAT16_DOT && (visit->first | visit->stop) % 2) gather_all(format, count, 1, a, visit, ahead, scores, sums);
    else gather_all(format, count, 0, a, visit, ahead, scores, sums);
}

// A function for each format and height: in one that held them all, the compiler would run out of registers.
#define TILE(F, Q) \
    static void tile_##F##_##Q(Task *task, int from, const Visit *visit, const Ahead *ahead) { \
        run_tile(F, Q, task, from, visit, ahead); \
    }
#define ENTRY(F, Q) [F][Q] = tile_##F##_##Q,
#define HEIGHTS(EACH, F) EACH(F, 1) EACH(F, 2) EACH(F, 3) EACH(F, 4) EACH(F, 5) EACH(F, 6)
#define SHAPES(EACH) \
    HEIGHTS(EACH, FLOAT32) HEIGHTS(EACH, BFLOAT16) HEIGHTS(EACH, FLOAT16) HEIGHTS(EACH, INT8) HEIGHTS(EACH, BFLOAT16_DOT)
SHAPES(TILE)
static void (*const TILES[][TILE_QUERIES + 1])(Task *, int, const Visit *, const Ahead *) = {SHAPES(ENTRY)};

INLINE int sees_some(const Query *query, int64_t start) { return query->first < start + CHUNK && query->stop > start; }
INLINE int sees_all(const Query *query, int64_t start) { return query->first <= start && query->stop >= start + CHUNK; }

// Whether `other` can go through a chunk with `query`, its neighbour.
static int can_join(const Query *query, const Query *other, int64_t start, uint32_t page_size) {
    if (query->pages == other->pages) return sees_some(other, start) && other->first <= query->stop;
    if (!sees_all(query, start) || !sees_all(other, start)) return 0;
    for (uint32_t at = start; at < start + CHUNK; at += SLOTS)
        if (query->pages[at / page_size] != other->pages[at / page_size]) return 0;
    return 1;
}

// Moves on to the next queries that see the chunk, or else to the next chunk that any sees. Returns 0 at the end.
static int next_visit(const Task *task, Visit *visit) {
    const Query *queries = task->queries;
    int from = visit->to, to;
    int64_t start = visit->start;
    for (; from == task->count || !sees_some(queries + from, start); from++) {
        if (from < task->count) continue;
        from = -1, start += CHUNK;
        if (start >= task->stop) return 0;
    }
    for (to = from + 1; to < task->count && can_join(queries + to - 1, queries + to, start, task->page_size);) to++;
    *visit = (Visit){from, to, start, max(queries[from].first - start, 0), min(queries[to - 1].stop - start, CHUNK)};
    for (int b = 0; b < BLOCKS; b++) {  // one that no query sees may be stale or missing, so the nearest stands in
        int seen = min(max(b * SLOTS, visit->first), visit->stop - 1);
        visit->keys[b] = block_at(task->attention, task->page_size, task->head, queries[from].pages, start + seen);
    }
    return 1;
}

// Takes the queries through every chunk that they see. Each tile of a visit fetches an equal share of the next.
static void walk(Task *task, int64_t first) {
    const Attention *a = task->attention;
    const int block_bytes = SLOTS * slot_bytes(a);
    const int vectors = CHUNK * value_size(a) / cell_numbers(block_format(a)) / LANES;  // in a chunk's values
    Visit next = {.start = first / CHUNK * CHUNK};
    for (int more = next_visit(task, &next); more;) {
        Visit visit = next;
        more = next_visit(task, &next);
        int tiles = ceil_div(visit.to - visit.from, TILE_QUERIES), share = block_bytes / tiles;
        Ahead ahead = {.to_values = to_values(a), .pace = (share + vectors - 1) / vectors};
        ahead.step = CACHE_LINE >> (tiles <= 2 ? 2 : tiles <= 4);
        for (int from = visit.from, height; tiles; tiles--, from += height) {
            for (int b = 0; b < BLOCKS; b++) ahead.keys[b] = next.keys[b] + block_bytes - tiles * share;
            height = (visit.to - from) / tiles;
            TILES[block_format(a)][height](task, from, &visit, &ahead);
        }
    }
}

// Writes a query as a column of a task's `cells`.
static void place_query(Format format, const float *query, int64_t size, float *column) {
    const int pair = cell_numbers(format);
    for (int64_t i = 0; i < size; i += LANES) {
        vec cells = format == BFLOAT16_DOT ? to_bfloat16(load(query + i), splat(0)) : load(query + i);
        for (int lane = 0; lane < LANES / pair; lane++) column[(i / pair + lane) * TASK_QUERIES] = cells[lane];
    }
}

// Queries `from` to `to - 1` of one KV head, numbered by token and then by head.
static void run_task(const Attention *a, const Batch *batch, int64_t kv_head, int64_t from, int64_t to, Rows in,
                     Rows out) {
    const int64_t group = a->heads / a->kv_heads, size = value_size(a);
    float cells[a->rank ? 1 : size * TASK_QUERIES] ALIGNED, sums[(to - from) * size] ALIGNED, *results[TASK_QUERIES];
    Task task;  // too large to clear
    task.attention = a, task.page_size = batch->page_size, task.head = kv_head, task.stop = 0, task.count = to - from;
    task.cells = cells, task.sums = memset(sums, 0, sizeof sums);
    int64_t first = INT64_MAX;
    for (int q = 0; q < task.count; q++) {
        int64_t token = (from + q) / group, head = kv_head * group + (from + q) % group;
        int64_t stop = batch->positions[token] + 1;
        task.queries[q] = (Query){
            .top = a->sinks ? a->sinks[head] : -0x1p127f,
            .total = {a->sinks ? 1 : 0},
            .first = a->window ? max(stop - a->window, 0) : 0,
            .stop = stop,
            .pages = batch->page_table + batch->owners[token] * batch->table_width,
            .query = row(in, token) + head * a->head_size,
        };
        results[q] = row(out, token) + head * size;
        if (!a->rank) place_query(block_format(a), task.queries[q].query, size, cells + q);
        first = min(first, task.queries[q].first), task.stop = max(task.stop, stop);
    }
    walk(&task, first);
    for (int q = 0; q < task.count; q++) {
        float total = fold_lanes(task.queries[q].total);
        for (int64_t i = 0; i < size; i += LANES) store(results[q] + i, VECTOR(sums + q * size + i) / total);
    }
}

void attend(const Attention *a, const Batch *batch, Rows queries, Rows out) {
    int64_t group = a->heads / a->kv_heads, total = batch->tokens * group, threads = omp_get_num_threads();
    // Each part of the batch reads a shared prefix again, so there are only as many as give each thread a few tasks.
    int64_t each = ceil_div(batch->tokens, min(threads, ceil_div(4 * threads, a->kv_heads))) * group;
    if (total && batch->tokens * a->kv_heads < threads)  // too few groups to go round, so threads share one
        each = ceil_div(group, threads / (batch->tokens * a->kv_heads));
    each = min(each, TASK_QUERIES);
    int64_t parts = each ? ceil_div(total, each) : 0;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < a->kv_heads * parts; task++) {
        int64_t from = (parts - 1 - task % parts) * each;  // a prompt's last tokens are the most work, so they go first
        run_task(a, batch, task / parts, from, min(from + each, total), queries, out);
    }
}

int baton_rounds_attention(void) { return DOTS_BFLOAT16; }

// With no keys and values, the cache has them already.
void baton_attend(const Attention *a, const Batch *batch, float *queries, const float *keys, const float *values,
                  float *out, int threads) {
    int64_t width = a->heads * a->head_size, kv_width = a->kv_heads * a->head_size;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t token = 0; token < (keys ? batch->tokens : 0); token++)
            remember(a, batch, token, keys + token * kv_width, values ? values + token * kv_width : NULL);
        attend(a, batch, (Rows){queries, width}, (Rows){out, a->heads * value_size(a)});
    }
}
