// A query is one head of one token. Queries walk the cache in chunks, each keeping a running softmax. Neighbours
// that see the same pages go through a chunk together, which serves grouped heads, a prompt's tokens and sequences
// with a shared prefix alike. Chunks start at fixed positions, so a result does not depend on its neighbours.
#include "attention.h"

#include <omp.h>

#define CHUNK 64                                // positions between updates of the softmax
#define BLOCKS (CHUNK / SLOTS)
#define TILE_QUERIES 6
#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)  // with TILE_QUERIES, as many sums as fit in the registers
#define TASK_QUERIES 48                         // queries that reuse a chunk while it is in cache

typedef struct {
    vec total;  // of the weights so far, relative to `top`
    float top;  // the highest score so far
    int64_t first, stop;  // the positions that it sees
    const int32_t *pages;
    const float *query;
    float *out;  // the weighted sum of values so far
} Query;

// Where some queries find one chunk. Positions count from the chunk's start.
typedef struct {
    int first, stop;
    const char *keys[BLOCKS];
    int64_t to_values;  // from any block of keys to its values
} Chunk;

// The part of the next chunk that a tile fetches while it works: one in 2 ** `shift` of each block, from `skip`.
typedef struct {
    Chunk chunk;
    int64_t skip, shift;
} Ahead;

INLINE int64_t slot_bytes(const Attention *a) { return a->head_size * format_bits(a->format) / 8; }
INLINE int64_t half_bytes(const Attention *a) { return a->kv_heads * a->slots * slot_bytes(a); }

// The block of keys that holds a position.
INLINE char *block_at(const Attention *a, int64_t page_size, int64_t head, const int32_t *pages, uint32_t position) {
    uint32_t page = position / (uint32_t)page_size, offset = position % (uint32_t)page_size / SLOTS * SLOTS;
    return a->cache + (head * a->slots + pages[page] * page_size + offset) * slot_bytes(a);
}

INLINE void put(Format format, char *block, int64_t index, int64_t step, const float *from, int64_t count) {
    if (format == FLOAT32)
        for (int64_t i = 0; i < count; i++) ((float *)block)[index + i * step] = from[i];
    else
        for (int64_t i = 0; i < count; i++) ((uint16_t *)block)[index + i * step] = narrow(format, from[i]);
}

void remember(const Attention *a, const Batch *batch, int64_t token, const float *keys, const float *values) {
    const int32_t *pages = batch->page_table + batch->owners[token] * batch->table_width;
    int64_t position = batch->positions[token], slot = position % SLOTS, size = a->head_size;
    for (int64_t head = 0; head < a->kv_heads; head++) {
        char *block = block_at(a, batch->page_size, head, pages, position);
        put(a->format, block, slot, SLOTS, keys + head * size, size);
        put(a->format, block + half_bytes(a), slot * size, 1, values + head * size, size);
    }
}

// Blocks that no query sees may be stale or missing, so the nearest one that is seen stands in for them.
static Chunk find_chunk(const Attention *a, int64_t page_size, int64_t head, const Query *queries, int count,
                        int64_t start) {
    Chunk chunk = {.to_values = half_bytes(a)};
    chunk.first = max(queries[0].first - start, 0), chunk.stop = min(queries[count - 1].stop - start, CHUNK);
    for (int b = 0; b < BLOCKS; b++) {
        int seen = min(max(b * SLOTS, chunk.first), chunk.stop - 1);
        chunk.keys[b] = block_at(a, page_size, head, queries->pages, start + seen);
    }
    return chunk;
}

// Each query's dot products with the chunk's keys.
INLINE void score(Format format, int count, const Query *queries, const Chunk *chunk, const Ahead *ahead, int64_t size,
                  float scores[][CHUNK]) {
    const int bytes = format_bits(format) / 8;
    for (int at = 0; at < chunk->stop; at += TILE_VECTORS * LANES) {
        vec sums[TILE_QUERIES][TILE_VECTORS], keys[TILE_VECTORS];
        const char *columns[TILE_VECTORS], *coming[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            columns[v] = chunk->keys[(at + v * LANES) / SLOTS] + (at + v * LANES) % SLOTS * bytes;
            coming[v] = ahead->chunk.keys[(at + v * LANES) / SLOTS] + ahead->skip;
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        for (int64_t i = 0; i < size; i++) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                if (v * LANES % SLOTS == 0) prefetch(coming[v] + i * (SLOTS * bytes >> ahead->shift));
                keys[v] = load_as(format, columns[v] + i * SLOTS * bytes);
            }
            UNROLL for (int q = 0; q < count; q++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[q][v] += splat(queries[q].query[i]) * keys[v];
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(scores[q] + at + v * LANES, sums[q][v]);
    }
}

// Turns one query's scores into weights. Unseen positions get none, whatever their keys held.
static void weigh(const Attention *a, Query *query, int64_t start, float *scores) {
    int first = query->first - start, stop = query->stop - start;
    vec row[CHUNK / LANES], top = splat(query->top);
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) row[v] = load(scores + v * LANES) * (float)a->scale;
    if (a->softcap)
        for (int v = 0; v < CHUNK / LANES; v++) row[v] = (float)a->softcap * tanh_lanes(row[v] / (float)a->softcap);
    if (first > 0 || stop < CHUNK) {
        UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
            ivec at = lane_numbers() + v * LANES;
            row[v] = choose((at >= first) & (at < stop), row[v], splat(-INFINITY));
        }
    }
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) top = larger(row[v], top);
    if (any_above(top, splat(query->top))) {
        float highest = max_lanes(top);
        vec shrink = exp_lanes(splat(query->top - highest));
        query->top = highest, query->total *= shrink;
        for (int64_t i = 0; i < a->head_size; i += LANES) store(query->out + i, load(query->out + i) * shrink);
    }
    vec total = splat(0), highest = splat(query->top);
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
        vec weights = exp_lanes(row[v] - highest);
        total += weights;
        store(scores + v * LANES, weights);
    }
    query->total += total;
}

// Adds weighted values to `vectors` vectors of each result, from element `at`.
INLINE void gather(Format format, int count, int vectors, const Query *queries, const Chunk *chunk, const Ahead *ahead,
                   int64_t size, int64_t at, float weights[][CHUNK]) {
    const int bytes = format_bits(format) / 8;
    vec sums[TILE_QUERIES][TILE_VECTORS], values[TILE_VECTORS];
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = load(queries[q].out + at + v * LANES);
    // Only slots that are seen: the others may hold NaN, which a weight of 0 would not remove.
    for (unsigned slot = chunk->first; slot < (unsigned)chunk->stop; slot++) {
        int64_t offset = (slot % SLOTS * size + at) * bytes;
        const char *coming = ahead->chunk.keys[slot % BLOCKS] + chunk->to_values + ahead->skip;
        coming += ((slot / BLOCKS * size + at) * bytes) >> ahead->shift;
        UNROLL for (int v = 0; v < vectors; v++) {
            if (v * LANES * bytes % CACHE_LINE == 0) prefetch(coming + v * LANES * bytes);
            values[v] = load_as(format, chunk->keys[slot / SLOTS] + chunk->to_values + offset + v * LANES * bytes);
        }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < vectors; v++) sums[q][v] += splat(weights[q][slot]) * values[v];
    }
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++) store(queries[q].out + at + v * LANES, sums[q][v]);
}

INLINE void run_tile(Format format, int count, const Attention *a, Query *queries, int64_t start, const Chunk *chunk,
                     const Ahead *ahead) {
    float scores[TILE_QUERIES][CHUNK] ALIGNED;
    int64_t size = a->head_size, at = 0;
    score(format, count, queries, chunk, ahead, size, scores);
    for (int q = 0; q < count; q++) weigh(a, queries + q, start, scores[q]);
    for (; at + TILE_VECTORS * LANES <= size; at += TILE_VECTORS * LANES)
        gather(format, count, TILE_VECTORS, queries, chunk, ahead, size, at, scores);
    for (; at < size; at += LANES) gather(format, count, 1, queries, chunk, ahead, size, at, scores);
}

static void run(const Attention *a, Query *queries, int count, int64_t start, const Chunk *chunk, const Ahead *ahead) {
#define SHAPE(F, Q) if (a->format == F && count == Q) return run_tile(F, Q, a, queries, start, chunk, ahead);
#define SHAPES(F) SHAPE(F, 1) SHAPE(F, 2) SHAPE(F, 3) SHAPE(F, 4) SHAPE(F, 5) SHAPE(F, 6)
    SHAPES(FLOAT32) SHAPES(BFLOAT16) SHAPES(FLOAT16)
}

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

// Takes some queries of one KV head through every chunk that they see.
static void walk(const Attention *a, int64_t page_size, int64_t head, Query *queries, int count) {
    int64_t first = INT64_MAX, stop = 0;
    for (int q = 0; q < count; q++) first = min(first, queries[q].first), stop = max(stop, queries[q].stop);
    for (int64_t start = first / CHUNK * CHUNK; start < stop; start += CHUNK) {
        for (int from = 0, to; from < count; from = to) {
            to = from + 1;
            if (!sees_some(queries + from, start)) continue;
            while (to < count && can_join(queries + to - 1, queries + to, start, page_size)) to++;
            Chunk chunk = find_chunk(a, page_size, head, queries + from, to - from, start);
            int tiles = ceil_div(to - from, TILE_QUERIES);
            Ahead ahead = {chunk, .shift = tiles >= 4 ? 2 : tiles >= 2};
            if (sees_some(queries + to - 1, start + CHUNK))
                ahead.chunk = find_chunk(a, page_size, head, queries + to - 1, 1, start + CHUNK);
            for (int height; tiles; tiles--, from += height) {
                height = (to - from) / tiles;
                ahead.skip = tiles % (1 << ahead.shift) * SLOTS * slot_bytes(a) >> ahead.shift;
                run(a, queries + from, height, start, &chunk, &ahead);
            }
        }
    }
    for (Query *query = queries; query < queries + count; query++) {
        float total = sum_lanes(query->total);
        for (int64_t i = 0; i < a->head_size; i += LANES) store(query->out + i, load(query->out + i) / total);
    }
}

// Queries `from` to `to - 1` of one KV head, numbered by token and then by head.
static void run_task(const Attention *a, const Batch *batch, int64_t kv_head, int64_t from, int64_t to, Rows in,
                     Rows out) {
    Query queries[TASK_QUERIES];
    int64_t group = a->heads / a->kv_heads;
    int count = 0;
    for (int64_t number = from; number < to; number++) {
        int64_t token = number / group, head = kv_head * group + number % group, stop = batch->positions[token] + 1;
        Query query = {
            .top = a->sinks ? a->sinks[head] : -0x1p127f,
            .total = {a->sinks ? 1 : 0},
            .first = a->window ? max(stop - a->window, 0) : 0,
            .stop = stop,
            .pages = batch->page_table + batch->owners[token] * batch->table_width,
            .query = in.data + token * in.stride + head * a->head_size,
            .out = out.data + token * out.stride + head * a->head_size,
        };
        memset(query.out, 0, a->head_size * sizeof(float));
        if (count && query.pages[0] != queries[0].pages[0]) {  // nothing in common, and one walk at a time reads faster
            walk(a, batch->page_size, kv_head, queries, count);
            count = 0;
        }
        queries[count++] = query;
    }
    walk(a, batch->page_size, kv_head, queries, count);
}

void attend(const Attention *a, const Batch *batch, Rows queries, Rows out) {
    int64_t group = a->heads / a->kv_heads, total = batch->tokens * group;
    int64_t each = min(ceil_div(batch->tokens, omp_get_num_threads()) * group, TASK_QUERIES);
    int64_t parts = each ? ceil_div(total, each) : 0;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < a->kv_heads * parts; task++) {
        int64_t from = (parts - 1 - task % parts) * each;  // a prompt's last tokens are the most work, so they go first
        run_task(a, batch, task / parts, from, min(from + each, total), queries, out);
    }
}

void baton_attend(const Attention *a, const Batch *batch, float *queries, const float *keys, const float *values,
                  float *out, int threads) {
    int64_t width = a->heads * a->head_size, kv_width = a->kv_heads * a->head_size;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t token = 0; token < batch->tokens; token++)
            remember(a, batch, token, keys + token * kv_width, values + token * kv_width);
        attend(a, batch, (Rows){queries, width}, (Rows){out, width});
    }
}
