// Products with packed weights.
#pragma once
#include "simd.h"

#define PANEL (2 * LANES)  // outputs whose weights lie together
#define INT4_GROUP 32      // inputs that share a scale and an offset

// `panels` is [outputs / PANEL, inputs, PANEL], so that a product reads it front to back. In BFLOAT16 and INT4,
// outputs i and i + LANES of a panel are the low and high halves of one word or byte, which one shift takes apart.
typedef struct {
    const char *panels;
    const float *scales;  // INT8: [outputs]. INT4: [outputs / PANEL, inputs / INT4_GROUP, scale and offset, PANEL]
    const float *bias;    // [outputs], or NULL. Like the others, padded to whole panels
    int64_t inputs, outputs, format;
} Matrix;

typedef struct {
    float *data;
    int64_t stride;
} Rows;

// What becomes of each result y: out = y, out += y, out = silu(y) or out *= y.
typedef enum { SET, ADD, SET_SILU, MULTIPLY } Ending;

// Every thread of a team calls this, does its share and returns without waiting. Matrices of one shape are shared
// out alike. `following`, if given, is the next matrix to be used, and its start is fetched from memory early.
void multiply(const Matrix *matrix, Rows x, int64_t rows, Rows out, Ending ending, const Matrix *following);
