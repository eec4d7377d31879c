#include "amx.h"

#if HAS_AMX
#define STEP_WORDS 16  // of each row, in one instruction
#define STREAMS 8      // memory serves several faster than one

// Registers 0 to 3 hold sums, 4 and 5 a tile of rows each, and 6 and 7 half a panel each.
void amx_prepare(int rows) {
    struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (int i = 0; i < 8; i++) {
        shapes.rows[i] = i < 6 ? ceil_div(rows, ceil_div(rows, AMX_ROWS)) : STEP_WORDS;
        shapes.bytes[i] = sizeof(vec);
    }
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));  // GCC 12's intrinsic declares only the first 8 bytes as read
}

// Asks for some more lines of a stretch. Returns how many bytes have been asked for.
INLINE int64_t fetch(const char *stretch, int64_t bytes, int64_t done, int64_t due) {
    for (; done < min(due, bytes); done += STREAMS * CACHE_LINE)
        UNROLL for (int s = 0; s < STREAMS; s++) prefetch(stretch + (s * bytes + done) / STREAMS);
    return done;
}

void amx_sweep(int rows, Tile tile) {
    const int tiles = ceil_div(rows, AMX_ROWS), height = ceil_div(rows, tiles);
    const int64_t x_bytes = tile.x_stride * sizeof(float), sums_bytes = SUMS_STRIDE * sizeof(float);
    const int64_t word_bytes = KERNELS[BFLOAT16_DOT].weight_bytes;
    const int64_t pace = ceil_div(STEP_WORDS * word_bytes, ceil_div(tiles, 2));
    int64_t fetched = 0, due = 0;
    for (int at = 0; at < tiles; at += 2) {
        const float *x = tile.x + at * height * tile.x_stride;
        float *upper = tile.sums + at * height * SUMS_STRIDE, *lower = upper + height * SUMS_STRIDE;
        const int both = at + 1 < tiles;
#define EACH_SUM(DO) \
    DO(0, upper, sums_bytes); DO(1, upper + LANES, sums_bytes); \
    if (both) { DO(2, lower, sums_bytes); DO(3, lower + LANES, sums_bytes); }
#define CLEAR(sum, ...) _tile_zero(sum)
        if (tile.resume) { EACH_SUM(_tile_loadd) } else { EACH_SUM(CLEAR) }
        for (int64_t word = 0; word < tile.depth; word += STEP_WORDS) {
            const char *weights = tile.weights + word * word_bytes;
            _tile_stream_loadd(4, x + word, x_bytes);
            _tile_loadd(6, weights, word_bytes);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, weights + sizeof(vec), word_bytes);
            _tile_dpbf16ps(1, 4, 7);
            if (both) {
                _tile_stream_loadd(5, x + height * tile.x_stride + word, x_bytes);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
            fetched = fetch(tile.ahead, tile.depth * word_bytes, fetched, due += pace);
        }
        EACH_SUM(_tile_stored)
    }
}
#else
void amx_prepare(int rows) { __builtin_trap(); }
void amx_sweep(int rows, Tile tile) { __builtin_trap(); }
#endif
