// Writes keys and values to the cache.
#include "blocks.h"

// Rounds to 8 bits as backends/plain/int8_cache.py does. Returns the scale, which is NaN if any number is not finite.
static float quantise(const float *x, int64_t size, int8_t *levels) {
    const float rounder = 0x1.8p23f;  // adding it leaves no fraction
    vec sizes = splat(0x1p-100f), broken = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        sizes = larger((vec)((uvec)load(x + i) & 0x7fffffff), sizes);
        broken += load(x + i) * 0;
    }
    float scale = max_lanes(sizes) / 127;
    for (int64_t i = 0; i < size; i += LANES)
        store_int8(levels + i, __builtin_convertvector(load(x + i) / scale + rounder - rounder, ivec));
    return scale + fold_lanes(broken);
}

// Writes one head's key, which is a column of its block, or its value, which is a row.
INLINE void put(Format format, int is_key, const Attention *a, char *block, int64_t slot, const float *x) {
    const int64_t size = a->head_size, first = value_size(a);
    const int cell = cell_bytes(format), pair = cell_numbers(format), bytes = cell / pair;
    int8_t levels[size];
    uint16_t halves[size];
    if (format == INT8) {
        scales_of(block, size)[slot] = quantise(x, first, levels);
        if (a->rank) scales_of(block, size)[SLOTS + slot] = quantise(x + first, size - first, levels + first);
    } else if (format != FLOAT32) {
        for (int64_t i = 0; i < size; i++) halves[i] = narrow(format == FLOAT16 ? FLOAT16 : BFLOAT16, x[i]);
    }
    const char *from = format == FLOAT32 ? (void *)x : format == INT8 ? (void *)levels : (void *)halves;
    if (is_key) {
        for (int64_t i = 0; i < size / pair; i++) memcpy(block + (i * SLOTS + slot) * cell, from + i * cell, cell);
    } else {  // half a cell at a time, if they are pairs: another thread may be writing the other half
        char *to = block + slot / pair * size * cell + slot % pair * bytes;
        for (int64_t i = 0; i < size; i++) memcpy(to + i * cell, from + i * bytes, bytes);
    }
}

INLINE void put_heads(Format format, const Attention *a, const Batch *batch, int64_t token, const float *keys,
                      const float *values) {
    const int32_t *pages = batch->page_table + batch->owners[token] * batch->table_width;
    int64_t position = batch->positions[token], slot = position % SLOTS;
    for (int64_t head = 0; head < a->kv_heads; head++) {
        char *block = block_at(a, batch->page_size, head, pages, position);
        if (!a->rank) put(format, 1, a, block, slot, keys + head * a->head_size);
        put(format, 0, a, block + to_values(a), slot, (a->rank ? keys : values) + head * a->head_size);
    }
}

void remember(const Attention *a, const Batch *batch, int64_t token, const float *keys, const float *values) {
#define FORMAT(F) if (block_format(a) == F) return put_heads(F, a, batch, token, keys, values);
    FORMAT(FLOAT32) FORMAT(BFLOAT16) FORMAT(FLOAT16) FORMAT(INT8) FORMAT(BFLOAT16_DOT)
}
