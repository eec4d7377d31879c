// The inner loops of a product: a few rows times a few panels, with their sums in registers.
#pragma once
#include "dots.h"
#include "groups.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)  // rows whose sums, two vectors each, fit in the registers
#define TILE_PANELS 8                         // the most panels that a tile reads side by side
#define NEAR 512                              // how many bytes ahead such a tile fetches
#define FAR 2048                              // and one that takes whole groups
#define SUMS_STRIDE (TILE_PANELS * PANEL)

// GROUP inputs of one row, rounded to 8 bits.
typedef struct {
    int8_t levels[GROUP];
    float scale, sum;  // the sum is of their values
    float first_sum;   // and this of the first half's
    int32_t start;     // undoes INT8_BIAS
} Group;

// What one step of a format's inner loop takes.
typedef struct {
    int available, inputs;
    int weight_bytes;  // of one panel
    int x_bytes;       // of one row
    int rows, panels;  // the most in a tile
} Kernel;

static const Kernel KERNELS[] = {
    [FLOAT32] = {1, 1, 4 * PANEL, 4, TILE_ROWS, TILE_PANELS},
    [BFLOAT16] = {1, 1, 2 * PANEL, 4, TILE_ROWS, TILE_PANELS},
    [FLOAT16] = {1, 1, 2 * PANEL, 4, TILE_ROWS, TILE_PANELS},
    [INT8] = {1, 1, PANEL, 4, TILE_ROWS, TILE_PANELS},
    [GROUPS] = {1, GROUP, 0, 4 * GROUP, TILE_ROWS, 1},  // widened, and then run as FLOAT32
    [BFLOAT16_DOT] = {DOTS_BFLOAT16 || HAS_AMX, 2, 4 * PANEL, 4, TILE_ROWS, TILE_PANELS},
    [INT8_DOT] = {DOTS_INTEGERS, GROUP, GROUP * PANEL, sizeof(Group), REGISTERS == 32 ? 6 : 4, 2},
    [NIBBLE_DOT] = {DOTS_INTEGERS, GROUP, GROUP / 2 * PANEL, sizeof(Group), REGISTERS == 32 ? 6 : 4, 2},
    [BYTE_DOT] = {DOTS_INTEGERS, GROUP, GROUP * PANEL, sizeof(Group), REGISTERS == 32 ? 6 : 4, 2},
    [HALF_DOT] = {DOTS_INTEGERS, GROUP, GROUP * PANEL, sizeof(Group), REGISTERS == 32 ? 6 : 4, 1},
    [FP8] = {1, GROUP, GROUP * PANEL, 4 * GROUP, REGISTERS == 32 ? 6 : 4, 2},
};

typedef struct {
    const float *x;
    int64_t x_stride, depth;  // the depth is in steps
    const char *weights;
    int64_t panel_bytes;
    Scales scales;  // of a format with groups
    float *sums;
    int resume;         // add to `sums`, which holds the earlier inputs' share
    const char *ahead;  // weights that a one-panel tile fetches meanwhile, so that memory and arithmetic overlap
    int64_t ahead_step;
} Tile;

INLINE const char *weights_of(Format format, const Tile *tile, int panel, int64_t step) {
    return tile->weights + panel * tile->panel_bytes + step * KERNELS[format].weight_bytes;
}

INLINE void split_bfloat16(const char *at, vec pair[2]) {
    uvec both = (uvec)load(at);
    pair[0] = (vec)(both << 16), pair[1] = (vec)(both & 0xffff0000);
}

INLINE void load_weights(Format format, const Tile *tile, int panel, int64_t step, vec pair[2]) {
    const char *at = weights_of(format, tile, panel, step);
    if (format == BFLOAT16) {
        split_bfloat16(at, pair);
    } else if (format == INT8) {
        pair[0] = to_floats(load_int8(at)), pair[1] = to_floats(load_int8(at + LANES));
    } else if (format == FLOAT16) {
        pair[0] = load_float16(at), pair[1] = load_float16(at + PANEL);
    } else {
        pair[0] = load(at), pair[1] = load(at + sizeof(vec));
    }
}

// A step is one word of each row: a float, or two bfloat16.
INLINE void add_words(Format format, int rows, int panels, const Tile *tile, vec sums[][2 * TILE_PANELS]) {
    vec pair[2];
    const float *x[TILE_ROWS];
    const int reach = rows > 8 ? 3 : rows;  // rows that share a pointer, so that the addresses fit in the registers
    UNROLL for (int r = 0; r < rows; r += reach) x[r / reach] = tile->x + r * tile->x_stride;
    const char *ahead = tile->ahead;
    for (int64_t step = 0; step < tile->depth; step++, ahead += tile->ahead_step) {
        UNROLL for (int p = 0; p < panels; p++) {
            UNROLL for (int line = 0; line < KERNELS[format].weight_bytes; line += CACHE_LINE) {
                if (panels > 1) __builtin_prefetch(weights_of(format, tile, p, step) + NEAR + line);
                else prefetch(ahead + line);
            }
            load_weights(format, tile, p, step, pair);
            UNROLL for (int r = 0; r < rows; r++) {
                vec word = (vec)splat_word(x[r / reach] + r % reach * tile->x_stride), *own = sums[r] + 2 * p;
                UNROLL for (int v = 0; v < 2; v++)
                    own[v] = format == BFLOAT16_DOT ? dot_bfloat16(own[v], pair[v], word) : own[v] + word * pair[v];
            }
        }
        UNROLL for (int r = 0; r < rows; r += reach) {
            x[r / reach]++;
            if (reach < rows) __asm__("" : "+r"(x[r / reach]));  // or the compiler merges the pointers again
        }
    }
}

// One panel's products with words `first` to `last - 1` of a group of each row. Whole numbers add up exactly.
INLINE void add_whole(Format format, int rows, const char *weights, const Group *x, int64_t stride, int first, int last,
                      const char *ahead, int64_t ahead_step, ivec whole[][2]) {
    ivec pair[2];
    UNROLL for (int r = 0; r < rows; r++)
        whole[r][0] = whole[r][1] = format == INT8_DOT && INT8_BIAS ? splat_word(&x[r * stride].start) : (ivec){0};
    const int words = GROUP / 4, lines = ceil_div(KERNELS[format].weight_bytes, CACHE_LINE);
    UNROLL for (int word = first; word < last; word++) {
        // A line or two at a time: fetched all at once, they hold up the arithmetic.
        UNROLL for (int line = lines * word / words; line < lines * (word + 1) / words; line++)
            if (line * CACHE_LINE < ahead_step) prefetch(ahead + line * CACHE_LINE);
        if (format == NIBBLE_DOT) {
            ivec both = (ivec)load(weights + word * sizeof(vec));
            pair[0] = both & 0x0f0f0f0f, pair[1] = both >> 4 & 0x0f0f0f0f;
        } else {
            UNROLL for (int v = 0; v < 2; v++) pair[v] = (ivec)load(weights + (2 * word + v) * sizeof(vec));
        }
        UNROLL for (int r = 0; r < rows; r++) {
            ivec four = splat_word(x[r * stride].levels + 4 * word);
            UNROLL for (int v = 0; v < 2; v++)
                whole[r][v] = (format == NIBBLE_DOT ? dot_uint4 : dot_int8)(whole[r][v], pair[v], four);
        }
    }
}

// Scales those numbers by the row's and the weights' groups, and adds them to `sums`.
INLINE void add_scaled(Format format, int rows, ivec whole[][2], const Group *x, int64_t stride, int half,
                       const Scales *scales, const char *group, vec sums[][2 * TILE_PANELS], int column) {
    UNROLL for (int v = 0; v < 2; v++) {
        vec scale, zero;  // the second is the value of a level that the dot product counts as 0
        if (format != INT8_DOT) load_scales(scales, group, v, &scale, &zero);
        if (format != INT8_DOT) zero -= (float)(format == NIBBLE_DOT ? 8 : INT8_BIAS) * scale;
        UNROLL for (int r = 0; r < rows; r++) {
            const Group *own = x + r * stride;
            vec *sum = sums[r] + column + v;
            if (format == INT8_DOT) {
                *sum += to_floats(whole[r][v]) * own->scale;
            } else {
                *sum += to_floats(format == NIBBLE_DOT ? end_uint4(whole[r][v]) : whole[r][v]) * (own->scale * scale);
                *sum += (format != HALF_DOT ? own->sum : half ? own->sum - own->first_sum : own->first_sum) * zero;
            }
        }
    }
}

INLINE void add_groups(Format format, int rows, int panels, const Tile *tile, vec sums[][2 * TILE_PANELS]) {
    const int64_t stride = tile->x_stride * sizeof(float) / sizeof(Group), bytes = KERNELS[format].weight_bytes;
    const int halves = format == HALF_DOT ? 2 : 1, words = GROUP / 4 / halves;
    for (int64_t step = 0; step < tile->depth; step++) {
        const Group *x = (const Group *)tile->x + step;
        UNROLL for (int p = 0; p < panels; p++) {
            const char *weights = weights_of(format, tile, p, step);
            const char *ahead = panels > 1 ? weights + FAR : tile->ahead + step * tile->ahead_step;
            UNROLL for (int half = 0; half < halves; half++) {
                ivec whole[TILE_ROWS][2];
                const char *group = format == INT8_DOT ? NULL : group_of(&tile->scales, p, step * GROUP + half * GROUP / 2);
                if (format != INT8_DOT) prefetch(group + FAR / 2), prefetch(group + FAR / 2 + CACHE_LINE);
                add_whole(format, rows, weights, x, stride, half * words, (half + 1) * words, ahead,
                          panels > 1 ? bytes : tile->ahead_step, whole);
                add_scaled(format, rows, whole, x, stride, half, &tile->scales, group, sums, 2 * p);
            }
        }
    }
}

INLINE void add_fp8(int rows, int panels, const Tile *tile, vec sums[][2 * TILE_PANELS]) {
    for (int64_t step = 0; step < tile->depth; step++) {
        vec scales[2 * TILE_PANELS], none;
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            load_scales(&tile->scales, group_of(&tile->scales, v / 2, step * GROUP), v % 2, scales + v, &none);
            scales[v] *= FP8_SHORTFALL;
        }
        _Pragma("GCC unroll 1") for (int word = 0; word < GROUP / 4; word++) {
            const float *x = tile->x + step * GROUP + 4 * word;
            if (panels == 1) prefetch(tile->ahead + step * tile->ahead_step + word * tile->ahead_step / 8);
            UNROLL for (int place = 0; place < 4; place++) {
                UNROLL for (int v = 0; v < 2 * panels; v++) {
                    const char *at = weights_of(FP8, tile, v / 2, step) + (2 * word + v % 2) * sizeof(vec);
                    if (panels > 1 && !place) prefetch(at + FAR);
                    vec weight = small_fp8((uvec)load(at), place) * scales[v];
                    UNROLL for (int r = 0; r < rows; r++) sums[r][v] += x[r * tile->x_stride + place] * weight;
                }
            }
        }
    }
}

INLINE void run_tile(Format format, int rows, int panels, const Tile *tile) {
    vec sums[TILE_ROWS][2 * TILE_PANELS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++)
            sums[r][v] = tile->resume ? load(tile->sums + r * SUMS_STRIDE + v * LANES) : splat(0);
    if (format == FP8) add_fp8(rows, panels, tile, sums);
    else if (KERNELS[format].inputs == GROUP) add_groups(format, rows, panels, tile, sums);
    else add_words(format, rows, panels, tile, sums);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) store(tile->sums + r * SUMS_STRIDE + v * LANES, sums[r][v]);
}
