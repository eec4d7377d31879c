// Causal attention straight from the paged cache.
#pragma once
#include "matmul.h"

#define SLOTS 16  // positions stored together, in a block that blocks.h describes

typedef struct {
    const int64_t *positions;   // [tokens]
    const int32_t *owners;      // [tokens]: each token's row of the page table
    const int32_t *page_table;  // [sequences, table_width]
    int64_t tokens, table_width, page_size;
} Batch;

typedef struct {
    char *cache;         // [2, kv_heads, slots, head_size], or [1, 1, slots, head_size] of latents
    const float *sinks;  // [heads], or NULL
    int64_t format, slots, heads, kv_heads, head_size;
    int64_t window;  // 0: none
    int64_t rank;    // of latents, each of which is a key and begins with its value; else 0
    double scale, softcap;  // a softcap of 0: none
} Attention;

// Writes one token's keys and values, each [kv_heads, head_size]. Latents come as keys.
void remember(const Attention *attention, const Batch *batch, int64_t token, const float *keys, const float *values);

// Every thread of a team calls this, and it returns when all are done. Rows are [heads, head_size or rank].
void attend(const Attention *attention, const Batch *batch, Rows queries, Rows out);
