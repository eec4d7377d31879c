// Products of bfloat16 on Intel's matrix unit, whose eight registers hold up to 16 rows of 64 bytes each.
//
// Its integer products are not used: with a scale for every 32 inputs, they gave 0.8 to 1.4 times VNNI's speed.
#pragma once
#include "tiles.h"

#define AMX_ROWS 16
#define AMX_DEPTH 256  // words of a panel that stay in the first-level cache, while the rows stream past it

// Even one row goes there, since the unit rounds in a way of its own, and a row's bits must not depend on its batch.
INLINE int on_amx(Format format) { return HAS_AMX && format == BFLOAT16_DOT; }

// Shapes this thread's registers. torch shares the thread and has shapes of its own, so each product starts with this.
void amx_prepare(int rows);

// Runs all the rows past a stretch of one panel. They go in tiles of one height, so the last may read some rows that
// aren't there, fewer than AMX_ROWS, and write their sums.
void amx_sweep(int rows, Tile tile);
