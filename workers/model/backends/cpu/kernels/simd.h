// Vectors of floats, as wide as the CPU's.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#else
#define LANES 4
#define REGISTERS 16
#endif

// An INLINE function is a template: given constant sizes, its UNROLL loops vanish and its arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define CACHE_LINE 64

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, GROUPS, BFLOAT16_DOT, INT8_DOT, NIBBLE_DOT, BYTE_DOT, HALF_DOT, FP8 } Format;  // as in abi.py

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int format_bits(Format format) { return format == FLOAT32 ? 32 : 16; }  // of a float format
INLINE void prefetch(const void *at) { __builtin_prefetch(at, 0, 2); }  // into the second-level cache

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE void store(float *to, vec x) { memcpy(to, &x, sizeof x); }

INLINE vec load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE ivec splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word - (ivec){0};
}

INLINE ivec lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(numbers);
}

// `larger` gives its second argument when either is NaN.
#if LANES == 16
INLINE ivec load_int8(const void *from) { return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE uvec load_uint16(const void *from) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE int any_above(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#elif LANES == 8
INLINE ivec load_int8(const void *from) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE uvec load_uint16(const void *from) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE int any_above(vec a, vec b) { return _mm256_movemask_ps((vec)(a > b)); }
#else
INLINE ivec load_int8(const void *from) {
    const int8_t *x = from;
    return (ivec){x[0], x[1], x[2], x[3]};
}
INLINE uvec load_uint16(const void *from) {
    const uint16_t *x = from;
    return (uvec){x[0], x[1], x[2], x[3]};
}
INLINE vec load_float16(const void *from) {
    uvec bits = load_uint16(from), size = (bits & 0x7fff) << 13;
    uvec finite = (uvec)((vec)size * 0x1p112f);  // moves the exponent's bias from 15 to 127
    return (vec)(finite | ((uvec)(size >= 0x7c00 << 13) & 0x7f800000) | (bits & 0x8000) << 16);
}
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE int any_above(vec a, vec b) { return a[0] > b[0] || a[1] > b[1] || a[2] > b[2] || a[3] > b[3]; }
#endif

INLINE vec load_as(Format format, const void *from) {
    return format == FLOAT32 ? load(from) : format == FLOAT16 ? load_float16(from) : (vec)(load_uint16(from) << 16);
}

// The 16-bit pattern nearest to x, ties to even.
INLINE uint16_t narrow(Format format, float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    if (format == BFLOAT16) return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#if LANES > 4
    return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (!(fabsf(x) < 65520)) return sign | (x != x ? 0x7e00 : 0x7c00);
    if (fabsf(x) < 0x1p-14f) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
#endif
}

INLINE float sum_lanes(vec x) {
    float total = 0;
    UNROLL for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

// The same in fewer steps, and so in another order.
INLINE float fold_lanes(vec x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#elif LANES == 8
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
#else
    return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

INLINE float max_lanes(vec x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
    float top = x[0];
    UNROLL for (int i = 1; i < LANES; i++) top = x[i] > top ? x[i] : top;
    return top;
#endif
}

// e to the x, for x up to 88, within about two units in the last place. NaN stays NaN.
INLINE vec exp_lanes(vec x) {
    const float rounder = 0x1.8p23f + 127;  // adding it leaves a biased whole number in the lowest bits
    ivec vanishes = x < -87.0f;
    vec rounded = x * 1.44269504f + rounder, twos = rounded - rounder;
    vec rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, the first one exact
    vec series = rest * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * rest + 1.0f / 120) * rest + 1.0f / 24) * rest + 1.0f / 6) * rest + 0.5f) * rest + 1;
    return (vec)(~vanishes & (ivec)((series * rest + 1) * (vec)((uvec)rounded << 23)));
}

// 1 / (1 + e to the -x)
INLINE vec sigmoid(vec x) { return 1 / (1 + exp_lanes(-larger(splat(-87), x))); }

INLINE vec tanh_lanes(vec x) {
    vec square = x * x;  // near 0 the difference below would cancel most digits, so a series takes over
    vec series = (((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3) * square + 1;
    return choose(square < 0.09f, series * x, 2 * sigmoid(2 * x) - 1);
}
