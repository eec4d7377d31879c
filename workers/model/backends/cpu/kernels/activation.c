// The activations of a model whose step is not fused.
#include "activation.h"

#define THREADS_FROM 16384  // elements

void baton_activate(const float *x, int64_t count, int gelu, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (count >= THREADS_FROM)
    for (int64_t i = 0; i < count; i += LANES)
        store_some(out + i, activated(load_some(x + i, count - i), gelu), count - i);
}
