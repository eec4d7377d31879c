// A row is rounded by itself, so its result does not depend on the others.
#include "rounding.h"

#include <stdlib.h>

#include "amx.h"

static void round_to_bfloat16(const float *x, float *to) {
    UNROLL for (int i = 0; i < GROUP; i += 2 * LANES) store(to + i / 2, to_bfloat16(load(x + i), load(x + i + LANES)));
}

static void round_to_int8(const float *x, Group *to) {
    const float rounder = 0x1.8p23f;  // adding it leaves no fraction
    vec sizes = splat(0x1p-100f), broken = splat(0), sums = splat(0);
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        sizes = larger((vec)((uvec)load(x + i) & 0x7fffffff), sizes);
        broken += load(x + i) * 0;  // NaN if any is not finite, which the results must show
    }
    float top = max_lanes(sizes), inverse = 127 / top, first = 0;
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        vec levels = load(x + i) * inverse + rounder - rounder;
        store_int8(to->levels + i, __builtin_convertvector(levels, ivec));
        sums += levels;
        if (i + LANES == GROUP / 2) first = fold_lanes(sums);
    }
    float sum = fold_lanes(sums + broken);
    to->scale = sum == sum ? top / 127 : sum, to->sum = sum * to->scale, to->start = sum == sum ? -INT8_BIAS * sum : 0;
    to->first_sum = first * to->scale;
}

// The thread's own, which it keeps.
static float *room_for(size_t floats) {
    static _Thread_local float *room;
    static _Thread_local size_t size;
    if (floats > size) {
        free(room);
        size = ceil_div(floats, CACHE_LINE) * CACHE_LINE;
        if (!(room = aligned_alloc(CACHE_LINE, size * sizeof(float)))) abort();
    }
    return room;
}

Rows round_rows(const Matrix *matrix, Rows x, int64_t rows) {
    const Format format = matrix->format;
    const int64_t inputs = matrix->inputs;
    int64_t words = GROUP / KERNELS[format].inputs * KERNELS[format].x_bytes / sizeof(float);
    Rows rounded = {.stride = (ceil_div(inputs, GROUP) | 1) * words};  // odd, to spread rows over the cache's sets
    rounded.data = room_for((rows + AMX_ROWS) * rounded.stride);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t at = 0; at < inputs; at += GROUP) {
            float own[GROUP], *from = row(x, r) + at, *to = row(rounded, r) + at / GROUP * words;
            if (matrix->order || at + GROUP > inputs) {
                for (int64_t i = at; i < at + GROUP; i++)
                    own[i - at] = i < inputs ? row(x, r)[matrix->order ? matrix->order[i] : i] : 0;
                from = own;
            }
            if (format == GROUPS || format == FP8) memcpy(to, from, sizeof own);
            else if (format == BFLOAT16_DOT) round_to_bfloat16(from, to);
            else round_to_int8(from, (Group *)to);
        }
    }
    return rounded;
}
