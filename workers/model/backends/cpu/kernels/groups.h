// Quantised weights of any width, with a scale for each group of inputs.
//
// A step is GROUP inputs of one panel. As bytes it is STEP_VECTORS vectors, [GROUP / 4, PANEL, 4]. With under 8 bits,
// each level is made unsigned and cut into planes of 4, 2 and 1 bits, the lowest bits first. A plane of width w has
// vector i in bits i % (8 / w) * w and up of the bytes of its vector i / (8 / w).
#pragma once
#include "matmul.h"

#define STEP_VECTORS (GROUP / 2)

// Where one panel's scales are, from some step on.
typedef struct {
    const char *first;  // the panel's first group
    int64_t input;      // at that step
    int64_t panel_bytes, group_bytes;
    int shift, symmetric, format;
} Scales;

INLINE int64_t step_bytes(const Matrix *matrix) { return matrix->bits * GROUP * PANEL / 8; }

INLINE Scales scales_at(const Matrix *matrix, int64_t panel, int64_t step) {
    int64_t group_bytes = (matrix->scale_format == FLOAT32 ? 4 : 2) * PANEL * (matrix->symmetric ? 1 : 2);
    int64_t panel_bytes = (((ceil_div(matrix->inputs, GROUP) * GROUP - 1) >> matrix->group_shift) + 1) * group_bytes;
    return (Scales){(const char *)matrix->scales + panel * panel_bytes, step * GROUP, panel_bytes, group_bytes,
                    matrix->group_shift, matrix->symmetric, matrix->scale_format};
}

INLINE const char *group_of(const Scales *scales, int panel, int64_t input) {
    return scales->first + panel * scales->panel_bytes + ((scales->input + input) >> scales->shift) * scales->group_bytes;
}

// A group's scale and offset, for vector `v` of its panel.
INLINE void load_scales(const Scales *scales, const char *group, int v, vec *scale, vec *offset) {
#define LOAD(format, size) \
    *scale = load_as(format, group + v * LANES * size), \
    *offset = scales->symmetric ? splat(0) : load_as(format, group + (PANEL + v * LANES) * size)
    if (scales->format == FLOAT16) LOAD(FLOAT16, 2);
    else if (scales->format == BFLOAT16) LOAD(BFLOAT16, 2);
    else LOAD(FLOAT32, 4);
#undef LOAD
}

// Byte `place` of each word as an FP8 number, with its bits moved to where a float32 has them. That makes it too small.
#define FP8_SHORTFALL 0x1p120f
INLINE vec small_fp8(uvec words, int place) { return (vec)((ivec)(words << (24 - 8 * place)) >> 4 & (int32_t)0x87f00000); }

// Some steps of one panel as signed bytes, and as their values: [inputs, PANEL].
void widen_to_bytes(const Matrix *matrix, const char *from, int64_t steps, char *to);
void widen_to_floats(const Matrix *matrix, const char *from, Scales scales, int64_t steps, float *to);
