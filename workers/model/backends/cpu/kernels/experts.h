// A mixture of experts. A pair is one token with one of the experts that it chose.
#pragma once
#include "matmul.h"

typedef struct {
    Matrix router;                 // an output for each expert
    const Matrix *gate_up, *down;  // one for each expert; NULL in a layer that has none
    int64_t top_k;
    int64_t normalises;  // whether the chosen experts' shares are made to add up to 1
} Mixture;

// Room to work in.
typedef struct {
    Rows scores;      // a row for each token
    Rows rows, inner;  // a row for each pair, sorted by expert. Those of `inner` have a vector to spare
    float *shares;    // [pairs], by token like the next two
    int64_t *chosen;
    int64_t *places;  // each pair's row
    int64_t *starts;  // [experts + 2]: each expert's first row
} Routing;

// Every thread of a team calls this, and it returns when all are done. It adds the experts' results to `state`.
void mix(const Mixture *mixture, const Routing *routing, Rows x, int64_t tokens, Rows state);
