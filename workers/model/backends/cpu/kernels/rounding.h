// Activations in the form that a dot product takes.
#pragma once
#include "matmul.h"

// For a format that ends in _DOT, or for GROUPS, which only has them padded and put in its columns' order.
// The result is good until this thread's next call.
Rows round_rows(const Matrix *matrix, Rows x, int64_t rows);
