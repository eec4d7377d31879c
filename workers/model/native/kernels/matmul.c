// Each output is one chain of multiply-adds over the inputs, in order. So however the work is cut up, by threads or
// by the rows that share a batch, a row's result is the same to the last bit.
#include "matmul.h"

#include <omp.h>

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)  // rows whose sums, two vectors each, fit in the registers
#define BLOCK_ROWS 144                        // rows that stay in cache while the weights stream past
#define BLOCK_PANELS 4                        // panels that reuse those rows
#define DEPTH 768                             // the most inputs in one pass
#define EXPAND_ROWS 36                        // beyond this, it pays to turn weights into floats once for all tiles
#define TILE_PANELS 8                         // the most panels that a tile reads side by side
#define NEAR 512                              // how many bytes ahead such a tile fetches
#define SUMS_STRIDE (TILE_PANELS * PANEL)

// A few rows times a few panels, over `depth` inputs.
typedef struct {
    const float *x;
    int64_t x_stride, depth;
    const char *weights;
    int64_t panel_bytes;
    const float *scales;  // INT4 only
    int64_t panel_scales;
    float *sums;
    int resume;         // add to `sums`, which holds the earlier inputs' share
    const char *ahead;  // weights that a one-panel tile fetches meanwhile, so that memory and arithmetic overlap
    int64_t ahead_step;
} Tile;

INLINE int64_t input_bytes(Format format) { return PANEL * format_bits(format) / 8; }

INLINE void load_weights(Format format, const Tile *tile, int panel, int64_t input, vec pair[2]) {
    const char *at = tile->weights + panel * tile->panel_bytes + input * input_bytes(format);
    if (format == BFLOAT16) {
        uvec both = (uvec)load(at);
        pair[0] = (vec)(both << 16), pair[1] = (vec)(both & 0xffff0000);
    } else if (format == INT8) {
        pair[0] = to_floats(load_int8(at)), pair[1] = to_floats(load_int8(at + LANES));
    } else if (format == INT4) {
        const float *scale = tile->scales + panel * tile->panel_scales + (uint64_t)input / INT4_GROUP * 2 * PANEL;
        ivec both = load_int8(at);  // the low half is unsigned, the high half signed
        pair[0] = to_floats(both & 15) * load(scale) + load(scale + PANEL);
        pair[1] = to_floats(both >> 4) * load(scale + LANES) + load(scale + PANEL + LANES);
    } else {
        pair[0] = load_as(format, at), pair[1] = load_as(format, at + input_bytes(format) / 2);
    }
}

INLINE void run_tile(Format format, int rows, int panels, const Tile *tile) {
    vec sums[TILE_ROWS][2 * TILE_PANELS], pair[2];
    const float *x[TILE_ROWS];
    const int reach = rows > 8 ? 3 : rows;  // rows that share a pointer, so that the addresses fit in the registers
    UNROLL for (int r = 0; r < rows; r++) {
        if (r % reach == 0) x[r / reach] = tile->x + r * tile->x_stride;
        UNROLL for (int v = 0; v < 2 * panels; v++)
            sums[r][v] = tile->resume ? load(tile->sums + r * SUMS_STRIDE + v * LANES) : splat(0);
    }
    const char *ahead = tile->ahead;
    for (int64_t input = 0; input < tile->depth; input++, ahead += tile->ahead_step) {
        UNROLL for (int p = 0; p < panels; p++) {
            if (panels == 1) prefetch(ahead);
            else __builtin_prefetch(tile->weights + p * tile->panel_bytes + input * input_bytes(format) + NEAR);
            load_weights(format, tile, p, input, pair);
            UNROLL for (int r = 0; r < rows; r++) {
                vec factor = splat(x[r / reach][r % reach * tile->x_stride]);
                sums[r][2 * p] += factor * pair[0];
                sums[r][2 * p + 1] += factor * pair[1];
            }
        }
        UNROLL for (int r = 0; r < rows; r += reach) {
            x[r / reach]++;
            if (reach < rows) __asm__("" : "+r"(x[r / reach]));  // or the compiler merges the pointers again
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) store(tile->sums + r * SUMS_STRIDE + v * LANES, sums[r][v]);
}

// A few rows wait on memory, which delivers more when it is read in several streams: they take several panels at once.
INLINE int panels_at_once(int64_t rows) { return rows > 4 ? 1 : min(TILE_ROWS / rows, rows == 1 ? TILE_PANELS : 4); }

INLINE void run_shape(Format format, int rows, int panels, const Tile *tile) {
#define SHAPE(R, P) if (R * P <= TILE_ROWS && rows == R && panels == P) return run_tile(format, R, P, tile);
    SHAPE(1, 8) SHAPE(1, 7) SHAPE(1, 6) SHAPE(1, 5) SHAPE(1, 4) SHAPE(1, 3) SHAPE(1, 2)
    SHAPE(2, 4) SHAPE(2, 3) SHAPE(2, 2) SHAPE(3, 4) SHAPE(3, 3) SHAPE(3, 2) SHAPE(4, 3) SHAPE(4, 2)
    SHAPE(1, 1) SHAPE(2, 1) SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
    SHAPE(7, 1) SHAPE(8, 1) SHAPE(9, 1) SHAPE(10, 1) SHAPE(11, 1) SHAPE(12, 1)
    __builtin_trap();  // `panels_at_once` asked for a shape that is not listed
}

#define FOR_FORMAT(format, function, ...)                       \
    switch (format) {                                           \
        case FLOAT32: function(FLOAT32, __VA_ARGS__); break;    \
        case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break;  \
        case FLOAT16: function(FLOAT16, __VA_ARGS__); break;    \
        case INT8: function(INT8, __VA_ARGS__); break;          \
        case INT4: function(INT4, __VA_ARGS__); break;          \
    }

static __attribute__((noinline)) void run(Format format, int rows, int panels, Tile tile) {
    FOR_FORMAT(format, run_shape, rows, panels, &tile)
}

INLINE void expand(Format format, Tile tile, float *to) {
    for (int64_t input = 0; input < tile.depth; input++) {
        vec pair[2];
        load_weights(format, &tile, 0, input, pair);
        store(to + input * PANEL, pair[0]);
        store(to + input * PANEL + LANES, pair[1]);
    }
}

static Tile weights_at(const Matrix *matrix, int64_t panel, int64_t input) {
    Tile tile = {.panel_bytes = matrix->inputs * input_bytes(matrix->format)};
    tile.weights = matrix->panels + panel * tile.panel_bytes + input * input_bytes(matrix->format);
    if (matrix->format == INT4) {
        tile.panel_scales = matrix->inputs / INT4_GROUP * 2 * PANEL;
        tile.scales = matrix->scales + panel * tile.panel_scales + input / INT4_GROUP * 2 * PANEL;
    }
    return tile;
}

// Runs all the rows past one stretch of weights, in tiles of even height. Each tile fetches a part of the next stretch.
static void sweep(Format format, int rows, int panels, Tile tile) {
    float expanded[DEPTH * PANEL] ALIGNED;
    int tiles = ceil_div(rows, TILE_ROWS);
    tile.ahead_step = ceil_div(input_bytes(format), tiles);
    int cheap = format == FLOAT32 || (TILE_ROWS == 12 && format != INT4);  // tall tiles spread the cost already
    if (rows > EXPAND_ROWS && !cheap) {
        FOR_FORMAT(format, expand, tile, expanded)
        format = FLOAT32, tile.weights = (const char *)expanded;
    }
    for (; tiles; tiles--) {
        int height = rows / tiles;
        run(format, height, panels, tile);
        rows -= height;
        tile.x += height * tile.x_stride;
        tile.sums += height * SUMS_STRIDE;
        tile.ahead += tile.depth * tile.ahead_step;
    }
}

INLINE vec end(Ending ending, vec y, const float *out) {
    return ending == SET ? y : ending == ADD ? load(out) + y : ending == MULTIPLY ? load(out) * y : y * sigmoid(y);
}

// Scales the sums of outputs `from` to `to - 1`, adds the bias and writes them out.
static void finish(const Matrix *matrix, const float *sums, int rows, int64_t from, int64_t to, Rows out,
                   Ending ending) {
    for (int row = 0; row < rows; row++) {
        for (int64_t output = from; output < to; output += LANES) {
            vec y = load(sums + row * SUMS_STRIDE + output - from);
            if (matrix->format == INT8) y *= load(matrix->scales + output);
            if (matrix->bias) y += load(matrix->bias + output);
            float *at = out.data + row * out.stride + output;
            if (output + LANES <= to) {
                store(at, end(ending, y, at));
            } else {
                float tail[LANES] = {0};
                memcpy(tail, at, (to - output) * sizeof(float));
                store(tail, end(ending, y, tail));
                memcpy(at, tail, (to - output) * sizeof(float));
            }
        }
    }
}

// Up to BLOCK_ROWS rows times panels `first` to `last - 1`. `after` is what this thread will read next.
static void multiply_block(const Matrix *matrix, Rows x, int rows, int64_t first, int64_t last, Rows out, Ending ending,
                           const char *after) {
    float sums[BLOCK_ROWS * SUMS_STRIDE] ALIGNED;
    int64_t inputs = matrix->inputs, passes = ceil_div(inputs, DEPTH);
    int64_t depth = ceil_div(inputs, passes * INT4_GROUP) * INT4_GROUP;
    for (int64_t input = 0; input < inputs; input += depth) {
        for (int64_t panel = first; panel < last; panel += panels_at_once(rows)) {
            int panels = min(panels_at_once(rows), last - panel);
            Tile tile = weights_at(matrix, panel, input);
            tile.x = x.data + input, tile.x_stride = x.stride, tile.depth = min(depth, inputs - input);
            tile.sums = sums + (panel - first) * PANEL, tile.resume = input > 0;
            tile.ahead = panel + panels < last    ? weights_at(matrix, panel + panels, input).weights
                         : input + depth < inputs ? weights_at(matrix, first, input + depth).weights
                                                  : after;
            sweep(matrix->format, rows, panels, tile);
        }
    }
    finish(matrix, sums, rows, first * PANEL, min(last * PANEL, matrix->outputs), out, ending);
}

// The work is numbered by block of rows, then by panel, and each thread takes one run of it.
typedef struct {
    int64_t panels, blocks, from, to;
} Share;

static Share share_of(const Matrix *matrix, int64_t rows) {
    Share share = {ceil_div(matrix->outputs, PANEL), ceil_div(rows, BLOCK_ROWS)};
    share.from = share.panels * share.blocks * omp_get_thread_num() / omp_get_num_threads();
    share.to = share.panels * share.blocks * (omp_get_thread_num() + 1) / omp_get_num_threads();
    return share;
}

void multiply(const Matrix *matrix, Rows x, int64_t rows, Rows out, Ending ending, const Matrix *following) {
    Share share = share_of(matrix, rows), next = share_of(following ? following : matrix, rows);
    int widest = rows && panels_at_once(rows) > 1 ? panels_at_once(rows) : BLOCK_PANELS;
    for (int64_t at = share.from; at < share.to;) {
        int64_t block = at / share.panels, first = at % share.panels;
        int64_t left = min(share.panels - first, share.to - at), panels = ceil_div(left, ceil_div(left, widest));
        int64_t row = rows * block / share.blocks, height = rows * (block + 1) / share.blocks - row;
        at += panels;
        Tile after = at < share.to ? weights_at(matrix, at % share.panels, 0)
                     : following   ? weights_at(following, next.from % next.panels, 0)
                                   : weights_at(matrix, first, 0);
        multiply_block(matrix, (Rows){x.data + row * x.stride, x.stride}, height, first, first + panels,
                       (Rows){out.data + row * out.stride, out.stride}, ending, after.weights);
    }
}

int baton_panel(void) { return PANEL; }

void baton_linear(const Matrix *matrix, float *x, int64_t rows, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(matrix, (Rows){x, matrix->inputs}, rows, (Rows){out, matrix->outputs}, SET, NULL);
}

INLINE void unpack_row(Format format, const Matrix *matrix, int64_t output, float *to) {
    Tile tile = weights_at(matrix, output / PANEL, 0);
    float scale = format == INT8 ? matrix->scales[output] : 1;
    for (int64_t input = 0; input < matrix->inputs; input++) {
        vec pair[2];
        load_weights(format, &tile, 0, input, pair);
        to[input] = pair[output % PANEL / LANES][output % LANES] * scale;
    }
}

// The weights of some outputs, as plain rows.
void baton_unpack(const Matrix *matrix, const int64_t *outputs, int64_t count, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (count > 1)
    for (int64_t i = 0; i < count; i++)
        FOR_FORMAT(matrix->format, unpack_row, matrix, outputs[i], out + i * matrix->inputs)
}
