// Products with packed weights.
#pragma once
#include "simd.h"

#define PANEL (2 * LANES)  // outputs whose weights lie together
// GROUP, the inputs of a row that are rounded to 8 bits with one scale, is defined by build.py.

// `panels` is [outputs / PANEL, inputs, PANEL], so that a product reads it front to back. In BFLOAT16, outputs i and
// i + LANES of a panel are the low and high halves of one word, which one shift takes apart.
//
// The _DOT formats round their activations, to bfloat16 or 8 bits, and keep neighbouring inputs in one word:
//   BFLOAT16_DOT: [panels, inputs / 2, PANEL, 2]
//   INT8_DOT: [panels, inputs / 4, PANEL, 4]
// Their inputs are padded with zeros to whole groups.
//
// INT8 and INT8_DOT have a scale for each output. Any other quantised weights are kept as `groups.h` says, and their
// format names only the kernel: GROUPS is in float32, NIBBLE_DOT takes 4-bit integers as they are, BYTE_DOT takes
// what can be widened to bytes, HALF_DOT does that where 16 inputs share a scale, and FP8 is in float32.
typedef struct {
    const char *panels;
    const void *scales;  // INT8: float32 [outputs]. Else [panels, groups, scale and any offset, PANEL]
    const float *bias;   // [outputs], or NULL. Like the others, padded to whole panels
    int64_t inputs, outputs, format;
    int64_t bits, group_shift, symmetric, fp8, scale_format;  // as a Scheme. Input i is in group i >> group_shift
    const int8_t *table;                                      // what each 4-bit level stands for, or NULL
    const int32_t *order;                                     // the input that each column multiplies, or NULL
} Matrix;

typedef struct {
    float *data;
    int64_t stride;
} Rows;

INLINE float *row(Rows rows, int64_t index) { return rows.data + index * rows.stride; }

// What becomes of each result y: out = y, out += y, out = silu(y) or out *= y.
typedef enum { SET, ADD, SET_SILU, MULTIPLY } Ending;

// Every thread of a team calls this, does its share and returns without waiting. Matrices of one shape are shared
// out alike. `following`, if given, is the next matrix to be used, and its start is fetched from memory early.
void multiply(const Matrix *matrix, Rows x, int64_t rows, Rows out, Ending ending, const Matrix *following);
