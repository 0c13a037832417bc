/* The products of multiply_tiles.h in AVX-512 with VNNI. A panel is one vector. */
#include "kernels/cpu/avx512.h"
#include "kernels/cpu/multiply_tiles.h"

#ifdef __x86_64__

SPECIALIZED Integers look_up_nibbles(__m128i table, const uint8_t *bytes, int shift)
{
    __m512i shifted = _mm512_srli_epi16(_mm512_loadu_si512(bytes), shift);
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(table),
                               _mm512_and_si512(shifted, _mm512_set1_epi8(15)));
}

SPECIALIZED Floats widen_scales(Format format, const uint8_t *scales)
{
    __m128i bytes = _mm_loadu_si128((const __m128i *)scales);
    if (format == FORMAT_NVFP4) {
        return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 7));
    }
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu8_epi32(bytes), 23));
}

SPECIALIZED Integers add_quad(Integers dots, Integers weights, int32_t columns)
{
    return _mm512_dpbusd_epi32(dots, weights, _mm512_set1_epi32(columns));
}

SPECIALIZED Floats dots_to_floats(Integers dots)
{
    return _mm512_cvtepi32_ps(dots);
}

SPECIALIZED Floats widen_floats(Format format, const char *values)
{
    if (format == FORMAT_F32) {
        return _mm512_loadu_ps(values);
    }
    if (format == FORMAT_E4M3) {
        /* Widening repeats the sign, which then also lands on the exponent's top bit. */
        __m256i widened = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)values));
        return _mm512_cvtph_ps(
            _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(widened, 7)));
    }
    __m256i halves = _mm256_loadu_si256((const __m256i *)values);
    if (format == FORMAT_F16) {
        return _mm512_cvtph_ps(halves);
    }
    /* One permutation moves each BF16 to the upper half of its lane, and clears the lower. */
    const __mmask32 upper_halves = 0xAAAAAAAA;
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    return _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(
        upper_halves, _mm512_slli_epi32(lanes, 16), _mm512_castsi256_si512(halves)));
}

void multiply_fp4_avx512(const Fp4Panels *panels)
{
    multiply_fp4(panels);
}

void multiply_float_avx512(const FloatPanels *panels)
{
    multiply_float(panels);
}

#endif
