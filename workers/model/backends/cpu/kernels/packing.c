// Rearranges a matrix of floats into panels. torch's strided copy is several times slower, and every load waits for it.
#include "matmul.h"

#define THREADS_FROM 65536  // elements

// Some columns of a panel. They go through a tile, since rows that lie a power of two apart evict each other.
INLINE void transpose(const char *from, int64_t stride, int64_t columns, int size, int interleaved, char *to) {
    char tile[PANEL][CACHE_LINE] ALIGNED;
    for (int output = 0; output < PANEL; output++) {
        int place = interleaved ? output % LANES * 2 + output / LANES : output;
        prefetch(from + output * stride + 4 * CACHE_LINE);
        memcpy(tile[place], from + output * stride, columns * size);
    }
    for (int column = 0; column < columns; column++)
        for (int place = 0; place < PANEL; place++)
            memcpy(to + (column * PANEL + place) * size, &tile[place][column * size], size);
}

INLINE void pack_panel(const char *from, int64_t columns, int size, int interleaved, char *to) {
    int64_t step = CACHE_LINE / size, stride = columns * size, done = 0;
    for (; done + step <= columns; done += step)
        transpose(from + done * size, stride, step, size, interleaved, to + done * PANEL * size);
    if (done < columns) transpose(from + done * size, stride, columns - done, size, interleaved, to + done * PANEL * size);
}

// [panels, PANEL, inputs] -> the order that `matmul.h` gives for this float format.
void baton_pack_floats(const char *rows, int64_t panels, int64_t inputs, int format, char *out, int threads) {
    int64_t bytes = PANEL * inputs * format_bits(format) / 8;
#pragma omp parallel for num_threads(threads) if (panels * PANEL * inputs >= THREADS_FROM)
    for (int64_t panel = 0; panel < panels; panel++) {
        const char *from = rows + panel * bytes;
        char *to = out + panel * bytes;
        switch (format) {
            case BFLOAT16: pack_panel(from, inputs, 2, 1, to); break;
            case FLOAT16: pack_panel(from, inputs, 2, 0, to); break;
            default: pack_panel(from, format == BFLOAT16_DOT ? inputs / 2 : inputs, 4, 0, to);
        }
    }
}
