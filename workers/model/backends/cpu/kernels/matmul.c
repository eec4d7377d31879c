// Each output is one chain of multiply-adds over the inputs, in order. So however the work is cut up, by threads or
// by the rows that share a batch, a row's result is the same to the last bit.
#include <omp.h>

#include "amx.h"
#include "rounding.h"

#define BLOCK_ROWS (HAS_AMX ? 256 : 144)  // rows that stay in cache while the weights stream past
#define BLOCK_PANELS (HAS_AMX ? 8 : 4)    // panels that reuse those rows
#define DEPTH 768                         // the most words of a row in one pass
#define EXPAND_ROWS 36                    // beyond this, it pays to turn weights into floats once for all tiles
#define WIDENED 16384                     // bytes of weights widened at once, which stay in the first-level cache

_Static_assert(BLOCK_ROWS % AMX_ROWS == 0, "a block's sums need room for its last tile");

INLINE int rounds(Format format) { return KERNELS[format].inputs > 1; }
INLINE int has_groups(Format format) { return format == GROUPS || format >= NIBBLE_DOT; }

// Whether its kernel can't read its weights as they are stored.
INLINE int widens(const Matrix *matrix) {
    return has_groups(matrix->format) && step_bytes(matrix) != KERNELS[matrix->format].weight_bytes;
}

INLINE int64_t steps_of(const Matrix *matrix) {
    int64_t inputs = rounds(matrix->format) ? ceil_div(matrix->inputs, GROUP) * GROUP : matrix->inputs;
    return inputs / KERNELS[matrix->format].inputs;
}

// A few rows wait on memory, which delivers more when it is read in several streams: they take several panels at once.
INLINE int panels_at_once(Format format, int64_t rows) {
    if (on_amx(format)) return 1;
    return rows > 4 ? 1 : min(min(KERNELS[format].rows / rows, KERNELS[format].panels), rows == 1 ? 8 : 4);
}

INLINE void run_shape(Format format, int rows, int panels, const Tile *tile) {
    if (!KERNELS[format].available || on_amx(format)) __builtin_trap();
#define SHAPE(R, P) if (P <= panels_at_once(format, R) && R <= KERNELS[format].rows && rows == R && panels == P) \
    return run_tile(format, R, P, tile);
    SHAPE(1, 8) SHAPE(1, 7) SHAPE(1, 6) SHAPE(1, 5) SHAPE(1, 4) SHAPE(1, 3) SHAPE(1, 2)
    SHAPE(2, 4) SHAPE(2, 3) SHAPE(2, 2) SHAPE(3, 4) SHAPE(3, 3) SHAPE(3, 2) SHAPE(4, 3) SHAPE(4, 2)
    SHAPE(1, 1) SHAPE(2, 1) SHAPE(3, 1) SHAPE(4, 1) SHAPE(5, 1) SHAPE(6, 1)
    SHAPE(7, 1) SHAPE(8, 1) SHAPE(9, 1) SHAPE(10, 1) SHAPE(11, 1) SHAPE(12, 1)
    __builtin_trap();  // `panels_at_once` asked for a shape that is not listed
}

#define CASE(format, function, ...) case format: function(format, __VA_ARGS__); break;
#define FLOAT_CASES(...) \
    CASE(FLOAT32, __VA_ARGS__) CASE(BFLOAT16, __VA_ARGS__) CASE(FLOAT16, __VA_ARGS__) \
    CASE(INT8, __VA_ARGS__)
#define DOT_CASES(...) CASE(BFLOAT16_DOT, __VA_ARGS__) CASE(INT8_DOT, __VA_ARGS__)

// A function for each format, since the compiler's time grows faster than a function's size.
#define RUNNER(format) static void run_##format(int rows, int panels, Tile tile) { run_shape(format, rows, panels, &tile); }
#define ENTRY(format) [format] = run_##format,
#define EACH_KERNEL(X) \
    X(FLOAT32) X(BFLOAT16) X(FLOAT16) X(INT8) X(BFLOAT16_DOT) X(INT8_DOT) X(NIBBLE_DOT) X(BYTE_DOT) X(HALF_DOT) X(FP8)
EACH_KERNEL(RUNNER)
static void (*const RUN[])(int rows, int panels, Tile tile) = {EACH_KERNEL(ENTRY)};

INLINE void expand(Format format, Tile tile, float *to) {
    for (int64_t input = 0; input < tile.depth; input++) {
        vec pair[2];
        load_weights(format, &tile, 0, input, pair);
        store(to + input * PANEL, pair[0]);
        store(to + input * PANEL + LANES, pair[1]);
    }
}

static Tile weights_at(const Matrix *matrix, int64_t panel, int64_t step) {
    int64_t steps = steps_of(matrix);
    int64_t bytes = has_groups(matrix->format) ? step_bytes(matrix) : KERNELS[matrix->format].weight_bytes;
    Tile tile = {.weights = matrix->panels + (panel * steps + step) * bytes, .panel_bytes = steps * bytes};
    if (has_groups(matrix->format)) tile.scales = scales_at(matrix, panel, step);
    return tile;
}

// Runs all the rows past one stretch of weights, in tiles of even height. Each tile fetches a part of the next stretch.
static void sweep(Format format, int rows, int panels, Tile tile) {
    if (on_amx(format)) return amx_sweep(rows, tile);
    float expanded[DEPTH * PANEL] ALIGNED;
    int tiles = ceil_div(rows, KERNELS[format].rows);
    tile.ahead_step = ceil_div(KERNELS[format].weight_bytes, tiles);
    int cheap = format == FLOAT32 || TILE_ROWS == 12;  // tall tiles spread the cost already
    if (rows > EXPAND_ROWS && !cheap && !rounds(format)) {
        switch ((int)format) { FLOAT_CASES(expand, tile, expanded) }
        format = FLOAT32, tile.weights = (const char *)expanded;
    }
    for (; tiles; tiles--) {
        int height = rows / tiles;
        RUN[format](height, panels, tile);
        rows -= height;
        tile.x += height * tile.x_stride;
        tile.sums += height * SUMS_STRIDE;
        tile.ahead += tile.depth * tile.ahead_step;
    }
}

// The same for one panel that has to be widened first, a little at a time.
static void widen_and_sweep(const Matrix *matrix, int rows, Tile tile) {
    float widened[WIDENED / sizeof(float)] ALIGNED;
    int floats = matrix->format == GROUPS;
    const int64_t most = WIDENED / (GROUP * PANEL * (floats ? 4 : 1));
    for (int64_t left = tile.depth, steps; left; left -= steps) {
        steps = min(left, most);
        if (floats) widen_to_floats(matrix, tile.weights, tile.scales, steps, widened);
        else widen_to_bytes(matrix, tile.weights, steps, (char *)widened);
        Tile part = tile;
        part.ahead = part.weights = (const char *)widened, part.depth = floats ? steps * GROUP : steps;
        sweep(floats ? FLOAT32 : matrix->format, rows, 1, part);
        tile.weights += steps * step_bytes(matrix), tile.scales.input += steps * GROUP;
        tile.x += steps * KERNELS[matrix->format].x_bytes / sizeof(float), tile.resume = 1;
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
            if (matrix->format == INT8 || matrix->format == INT8_DOT) y *= load((float *)matrix->scales + output);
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
    int64_t steps = steps_of(matrix), words = KERNELS[matrix->format].x_bytes / sizeof(float);
    int64_t most = on_amx(matrix->format) && rows > AMX_ROWS ? AMX_DEPTH : DEPTH;
    int64_t passes = ceil_div(steps * words, most), unit = GROUP / KERNELS[matrix->format].inputs;
    int64_t depth = ceil_div(steps, passes * unit) * unit;
    for (int64_t step = 0; step < steps; step += depth) {
        for (int64_t panel = first, panels; panel < last; panel += panels) {
            panels = widens(matrix) ? 1 : min(panels_at_once(matrix->format, rows), last - panel);
            Tile tile = weights_at(matrix, panel, step);
            tile.x = x.data + step * words, tile.x_stride = x.stride, tile.depth = min(depth, steps - step);
            tile.sums = sums + (panel - first) * PANEL, tile.resume = step > 0;
            tile.ahead = panel + panels < last  ? weights_at(matrix, panel + panels, step).weights
                         : step + depth < steps ? weights_at(matrix, first, step + depth).weights
                                                : after;
            if (widens(matrix)) widen_and_sweep(matrix, rows, tile);
            else sweep(matrix->format, rows, panels, tile);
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
    int together = rows ? panels_at_once(matrix->format, rows) : 1, widest = together > 1 ? together : BLOCK_PANELS;
    Rows own = x;
    for (int64_t at = share.from; at < share.to;) {
        int64_t block = at / share.panels, first = at % share.panels;
        int64_t left = min(share.panels - first, share.to - at), panels = ceil_div(left, ceil_div(left, widest));
        int64_t row = rows * block / share.blocks, height = rows * (block + 1) / share.blocks - row;
        if (at == share.from || !first) {
            own = (Rows){x.data + row * x.stride, x.stride};
            // Each thread rounds the rows that it needs, which spares a barrier.
            if (rounds(matrix->format)) own = round_rows(matrix, own, height);
            if (on_amx(matrix->format)) amx_prepare(height);
        }
        at += panels;
        Tile after = at < share.to ? weights_at(matrix, at % share.panels, 0)
                     : following   ? weights_at(following, next.from % next.panels, 0)
                                   : weights_at(matrix, first, 0);
        Rows results = {out.data + row * out.stride, out.stride};
        multiply_block(matrix, own, height, first, first + panels, results, ending, after.weights);
    }
}

int baton_panel(void) { return PANEL; }

int baton_has_kernel(int format) { return KERNELS[format].available; }

void baton_linear(const Matrix *matrix, float *x, int64_t rows, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(matrix, (Rows){x, matrix->inputs}, rows, (Rows){out, matrix->outputs}, SET, NULL);
}

INLINE float weight_of(Format format, const Tile *tile, int output, int64_t input) {
    vec pair[2];
    int inputs = KERNELS[format].inputs, within = input % inputs;
    const char *at = weights_of(format, tile, 0, input / inputs);
    if (format == INT8_DOT) return (int8_t)at[(within / 4 * PANEL + output) * 4 + within % 4];
    if (format == BFLOAT16_DOT) split_bfloat16(at + output / LANES * sizeof(vec), pair);
    else load_weights(format, tile, 0, input, pair);
    return pair[format == BFLOAT16_DOT ? within : output / LANES][output % LANES];
}

INLINE void unpack_row(Format format, const Matrix *matrix, int64_t output, float *to) {
    Tile tile = weights_at(matrix, output / PANEL, 0);
    float scale = format == INT8 || format == INT8_DOT ? ((const float *)matrix->scales)[output] : 1;
    for (int64_t input = 0; input < matrix->inputs; input++)
        to[input] = weight_of(format, &tile, output % PANEL, input) * scale;
}

static void unpack_groups(const Matrix *matrix, int64_t output, float *to) {
    float values[GROUP * PANEL] ALIGNED;
    for (int64_t input = 0; input < matrix->inputs; input++) {
        if (input % GROUP == 0) {
            Tile tile = weights_at(matrix, output / PANEL, input / GROUP);
            widen_to_floats(matrix, tile.weights, tile.scales, 1, values);
        }
        to[matrix->order ? matrix->order[input] : input] = values[input % GROUP * PANEL + output % PANEL];
    }
}

// The weights of some outputs, as plain rows.
void baton_unpack(const Matrix *matrix, const int64_t *outputs, int64_t count, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (count > 1)
    for (int64_t i = 0; i < count; i++) {
        float *to = out + i * matrix->inputs;
        switch (matrix->format) {
            FLOAT_CASES(unpack_row, matrix, outputs[i], to)
            DOT_CASES(unpack_row, matrix, outputs[i], to)
            default: unpack_groups(matrix, outputs[i], to);
        }
    }
}
