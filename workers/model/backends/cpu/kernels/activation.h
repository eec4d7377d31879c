// Elementwise work that treats every element alike. activation.py says why.
#pragma once
#include "simd.h"

// `gelu` chooses GELU's tanh form over SiLU. 1 + tanh(u) is 2 sigmoid(2u).
INLINE vec activated(vec y, int gelu) { return y * sigmoid(gelu ? y * (y * y * 0.0713548163f + 1.59576912f) : y); }

// For the end of a row, where fewer than a vector's numbers may be `left`.
INLINE vec load_some(const float *from, int64_t left) {
    if (left >= LANES) return load(from);
    vec x = splat(0);
    memcpy(&x, from, left * sizeof(float));
    return x;
}

INLINE void store_some(float *to, vec x, int64_t left) {
    if (left >= LANES) store(to, x);
    else memcpy(to, &x, left * sizeof(float));
}
