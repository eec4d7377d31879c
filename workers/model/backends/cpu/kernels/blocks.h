// How a block of the KV cache is laid out: one head's keys, or its values, at SLOTS positions.
//
//   Keys are [head size, SLOTS], and values or latents [SLOTS, head size].
//   BFLOAT16_DOT keeps together the two numbers that one product sums: [head size / 2, SLOTS, 2] and
//   [SLOTS / 2, head size, 2].
//   INT8 ends with a float's scale for each slot. Latents have a second SLOTS of them, for their rotated parts.
#pragma once
#include "attention.h"
#include "dots.h"

INLINE Format block_format(const Attention *a) {
    return a->format == BFLOAT16 && DOTS_BFLOAT16 && !a->rank ? BFLOAT16_DOT : a->format;
}

// A block's cell is one number, or a pair of them.
INLINE int cell_numbers(Format format) { return format == BFLOAT16_DOT ? 2 : 1; }
INLINE int cell_bytes(Format format) { return format == INT8 ? 1 : format == FLOAT32 || format == BFLOAT16_DOT ? 4 : 2; }

INLINE int64_t slot_bytes(const Attention *a) {
    return a->head_size * cell_bytes(a->format) + (a->format != INT8 ? 0 : (a->rank ? 2 : 1) * sizeof(float));
}

INLINE int64_t to_values(const Attention *a) { return a->rank ? 0 : a->kv_heads * a->slots * slot_bytes(a); }
INLINE int64_t value_size(const Attention *a) { return a->rank ? a->rank : a->head_size; }
INLINE float *scales_of(const char *block, int64_t size) { return (float *)(block + SLOTS * size); }

// The block of keys that holds a position.
INLINE char *block_at(const Attention *a, int64_t page_size, int64_t head, const int32_t *pages, uint32_t position) {
    uint32_t page = position / (uint32_t)page_size, offset = position % (uint32_t)page_size / SLOTS * SLOTS;
    return a->cache + (head * a->slots + pages[page] * page_size + offset) * slot_bytes(a);
}

INLINE vec load_cells(Format format, const char *from) {
    return format == INT8 ? to_floats(load_int8(from)) : format == BFLOAT16_DOT ? load(from) : load_as(format, from);
}
