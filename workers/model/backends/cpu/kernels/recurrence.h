// Recurrent layers. `Recurrence` in plain/recurrence.py says what they compute.
#pragma once
#include "matmul.h"

typedef struct {
    const int32_t *starts;   // [sequences + 1]: each one's first token
    const int32_t *sources;  // [sequences]: the slot of the state before that token
    const int32_t *saves;    // [tokens]: the slot for the state after each, or 0
    int64_t sequences;
} Runs;

typedef struct {
    const float *weight, *bias;  // [width, channels], and [channels] or NULL
    float *states;               // each [width - 1, channels], the oldest first
    int64_t channels, width, silu;
} Convolution;

typedef struct {
    float *states;
    int64_t groups, heads, key_size, value_size, delta;
} Recurrence;

typedef struct {
    Rows query, key, value, log_decay, rate;
} Scan;

// Every thread of a team calls these, and they return when all are done.
void convolve(const Convolution *convolution, const Runs *runs, Rows x, Rows out);
void scan(const Recurrence *recurrence, const Runs *runs, const Scan *inputs, Rows out);
