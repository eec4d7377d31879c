#include "groups.h"

#include "dots.h"

#define AHEAD 4096  // bytes

INLINE uvec field(int width) { return 0x01010101u * ((1 << width) - 1) - (uvec){0}; }

INLINE void widen_steps(int bits, const int8_t *table, const char *from, int64_t steps, char *to) {
    for (; steps; steps--, from += 2 * bits * sizeof(vec), to += STEP_VECTORS * sizeof(vec)) {
        UNROLL for (int line = 0; line < 2 * bits * (int)sizeof(vec); line += CACHE_LINE) prefetch(from + AHEAD + line);
        UNROLL for (int i = 0; i < STEP_VECTORS; i++) {
            uvec levels = {0};
            int low = 0;
            UNROLL for (int width = 8; width; width /= 2) {
                if (!(bits & width)) continue;
                uvec plane = (uvec)load(from + (2 * low + i * width / 8) * sizeof(vec));
                levels |= (plane >> i * width % 8 & field(width)) << low;
                low += width;
            }
            bvec bytes = table ? look_up(table, (bvec)levels) : (bvec)levels - (int8_t)(bits < 8 ? 1 << (bits - 1) : 0);
            memcpy(to + i * sizeof(vec), &bytes, sizeof bytes);
        }
    }
}

void widen_to_bytes(const Matrix *matrix, const char *from, int64_t steps, char *to) {
    if (matrix->table) {
        int8_t table[16];  // a copy, which the compiler knows that `to` can't change
        return widen_steps(4, memcpy(table, matrix->table, sizeof table), from, steps, to);
    }
#define WIDTH(bits) case bits: return widen_steps(bits, NULL, from, steps, to);
    switch (matrix->bits) { WIDTH(1) WIDTH(2) WIDTH(3) WIDTH(4) WIDTH(5) WIDTH(6) WIDTH(7) WIDTH(8) }
}

// Byte `place` of each word.
INLINE vec number_at(int fp8, uvec words, int place) {
    return fp8 ? small_fp8(words, place) * FP8_SHORTFALL : to_floats((ivec)(words << (24 - 8 * place)) >> 24);
}

INLINE void scale_step(int fp8, const char *bytes, const Scales *scales, float *to) {
    for (int input = 0; input < GROUP; input += GROUP / 2) {
        UNROLL for (int v = 0; v < 2; v++) {
            vec scale, offset;
            load_scales(scales, group_of(scales, 0, input), v, &scale, &offset);
            UNROLL for (int i = 0; i < GROUP / 2; i++) {
                uvec words = (uvec)load(bytes + ((input + i) / 4 * 2 + v) * sizeof(vec));
                store(to + (input + i) * PANEL + v * LANES, number_at(fp8, words, i % 4) * scale + offset);
            }
        }
    }
}

void widen_to_floats(const Matrix *matrix, const char *from, Scales scales, int64_t steps, float *to) {
    char bytes[STEP_VECTORS * sizeof(vec)] ALIGNED;
    for (; steps; steps--, from += step_bytes(matrix), scales.input += GROUP, to += GROUP * PANEL) {
        widen_to_bytes(matrix, from, 1, bytes);
        if (matrix->fp8) scale_step(1, bytes, &scales, to);
        else scale_step(0, bytes, &scales, to);
    }
}

// levels: [panels * PANEL, steps * GROUP]. `to` is all zeros.
void baton_pack_groups(const int8_t *levels, int64_t panels, int64_t steps, int bits, char *to) {
    for (int64_t at = 0; at < panels * steps; at++, to += 2 * bits * sizeof(vec)) {
        for (int i = 0; i < STEP_VECTORS; i++) {
            const int8_t *from = levels + ((at / steps * PANEL + i % 2 * LANES) * steps + at % steps) * GROUP + i / 2 * 4;
            uint32_t words[LANES];
            for (int lane = 0; lane < LANES; lane++) memcpy(words + lane, from + lane * steps * GROUP, 4);
            uvec rest = (uvec)((bvec)load(words) + (int8_t)(bits < 8 ? 1 << (bits - 1) : 0));
            for (int width = 8, low = 0; width; width /= 2) {
                if (!(bits & width)) continue;
                char *plane = to + (2 * low + i * width / 8) * sizeof(vec);
                store((float *)plane, (vec)((uvec)load(plane) | (rest >> low & field(width)) << i * width % 8));
                low += width;
            }
        }
    }
}
