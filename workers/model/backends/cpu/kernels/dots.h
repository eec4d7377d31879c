// The CPU's dot products. Each multiplies the parts of every 32-bit lane of two vectors, and adds them to a third's.
// With simd.h and amx.c, this is all that depends on the instruction set. NO_DOTS leaves them out.
#pragma once
#include "simd.h"

// build.py defines AMX_ALLOWED, once the system has let this process use those registers.
#if defined(AMX_ALLOWED) && defined(__AMX_BF16__) && defined(__AVX512BF16__) && !defined(NO_DOTS)
#define HAS_AMX 1
#else
#define HAS_AMX 0
#endif

#if defined(__AVX512BF16__) && !defined(NO_DOTS)
#ifdef __AMX_BF16__
#define DOTS_BFLOAT16 0  // on Intel's CPUs, it has not been shown to beat float32
#else
#define DOTS_BFLOAT16 1
#endif
INLINE vec dot_bfloat16(vec sums, vec a, vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
INLINE vec to_bfloat16(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
#else
#define DOTS_BFLOAT16 0
INLINE vec dot_bfloat16(vec sums, vec a, vec b) { __builtin_trap(); }
INLINE vec to_bfloat16(vec first, vec second) { __builtin_trap(); }
#endif

// `x` has signed bytes, from -127. `dot_int8` takes signed weights, and counts each as INT8_BIAS more than it is.
// `dot_uint4` takes weights from 0 to 15. Its sums are good for 32 products each, and must go through `end_uint4`.
#if (LANES == 16 ? defined(__AVX512VNNI__) : LANES == 8 && defined(__AVXVNNI__)) && !defined(NO_DOTS)
#define DOTS_INTEGERS 1
#define INT8_BIAS 128
#if LANES == 16
INLINE ivec dot_uint4(ivec sums, ivec w, ivec x) { return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x); }
#else
INLINE ivec dot_uint4(ivec sums, ivec w, ivec x) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
}
#endif
INLINE ivec end_uint4(ivec sums) { return sums; }
INLINE ivec dot_int8(ivec sums, ivec w, ivec x) { return dot_uint4(sums, w ^ (int32_t)0x80808080, x); }
#elif LANES == 8 && !defined(NO_DOTS)
#define DOTS_INTEGERS 1
#define INT8_BIAS 0  // AVX2 adds pairs of products in 16 bits, which a biased weight would overflow
INLINE ivec dot_uint4(ivec sums, ivec w, ivec x) {
    return (ivec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
}
INLINE ivec end_uint4(ivec sums) { return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
INLINE ivec dot_int8(ivec sums, ivec w, ivec x) {
    __m256i size = _mm256_abs_epi8((__m256i)w), with_sign = _mm256_sign_epi8((__m256i)x, (__m256i)w);
    return sums + end_uint4((ivec)_mm256_maddubs_epi16(size, with_sign));
}
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(NO_DOTS)
#include <arm_neon.h>
#define DOTS_INTEGERS 1
#define INT8_BIAS 0
INLINE ivec dot_int8(ivec sums, ivec w, ivec x) { return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x); }
INLINE ivec dot_uint4(ivec sums, ivec w, ivec x) { return dot_int8(sums, w, x); }
INLINE ivec end_uint4(ivec sums) { return sums; }
#else
#define DOTS_INTEGERS 0
#define INT8_BIAS 0
INLINE ivec dot_uint4(ivec sums, ivec w, ivec x) { __builtin_trap(); }
INLINE ivec end_uint4(ivec sums) { __builtin_trap(); }
INLINE ivec dot_int8(ivec sums, ivec w, ivec x) { __builtin_trap(); }
#endif

// Writes whole numbers from -127 to 127 as LANES bytes.
INLINE void store_int8(int8_t *to, ivec x) {
#if LANES == 16
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
#elif LANES == 8
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(halves, halves));
#else
    for (int i = 0; i < LANES; i++) to[i] = x[i];
#endif
}

typedef int8_t bvec __attribute__((vector_size(4 * LANES)));

// table[i], for each byte i from 0 to 15.
INLINE bvec look_up(const int8_t *table, bvec places) {
#if LANES == 16 && defined(__AVX512BW__)
    return (bvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)places);
#elif LANES == 8
    return (bvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)places);
#elif defined(__ARM_FEATURE_DOTPROD) && !defined(NO_DOTS)
    return (bvec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)places);
#else
    for (int i = 0; i < 4 * LANES; i++) places[i] = table[places[i]];
    return places;
#endif
}
