// LoRA's updates to linear layers, for a batch whose rows belong to many adapters: out += scale * B (A x).
#pragma once
#include "matmul.h"

#define LORA_TILE 16       // as in adapter_rows.py
#define STRIP (4 * LANES)  // outputs whose weights lie together

typedef struct {
    const char *a;  // [rank / LANES, inputs, LANES]
    const char *b;  // [outputs / STRIP, rank, STRIP]. Both are padded with zeros
    int64_t rank;   // 0: the adapter leaves this layer alone
    int64_t format;
    double scale;
} LowRank;

typedef struct {
    const int64_t *tiles;    // [tile_count, 1 + LORA_TILE]: an adapter, and its rows, padded with -1
    const LowRank *updates;  // [adapters, targets]
    float *low;              // A x: [3, tile_count * LORA_TILE, rank]
    int64_t tile_count, targets;
    int64_t rank;  // the largest, padded to whole vectors
} Lora;

// Up to three layers that have one input, and whose outputs lie side by side. Of the matrices only the sizes are read.
typedef struct {
    const Matrix *matrices;
    const int64_t *targets;
    int64_t count;
} Site;

// Every thread of a team calls these. `shrink` finds A x and returns without waiting, so that it can share a barrier
// with the layers' own products. After that barrier `add_updates` does the rest, and returns when all threads are done.
int is_adapted(const Lora *lora, Site site);
void shrink(const Lora *lora, Site site, Rows x);
void add_updates(const Lora *lora, Site site, Rows out);

// Both, where `out` is complete already.
void adapt(const Lora *lora, Site site, Rows x, Rows out);
