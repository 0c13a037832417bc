/* The products of multiply_tiles.h in AVX2, and the delta rule's sweep. A panel is two vectors. */
#include "kernels/cpu/avx2.h"
#include "kernels/cpu/multiply_tiles.h"

#ifdef __x86_64__

SPECIALIZED Integers look_up_nibbles(__m128i table, const uint8_t *bytes, int shift)
{
    __m256i shifted = _mm256_srli_epi16(_mm256_load_si256((const __m256i *)bytes), shift);
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table),
                               _mm256_and_si256(shifted, _mm256_set1_epi8(15)));
}

SPECIALIZED Floats widen_scales(Format format, const uint8_t *scales)
{
    __m128i bytes = _mm_loadl_epi64((const __m128i *)scales);
    if (format == FORMAT_NVFP4) {
        return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(bytes), 7));
    }
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(bytes), 23));
}

/* A lane has two halves of its dot product: int16, at most 8 * 24 * 127. */
SPECIALIZED Integers add_quad(Integers dots, Integers weights, int32_t columns)
{
    dots = _mm256_add_epi16(dots, _mm256_maddubs_epi16(weights, _mm256_set1_epi32(columns)));
    /* The compiler would rather add in a tree, for which there are too few registers. */
    __asm__("" : "+x"(dots));
    return dots;
}

SPECIALIZED Floats dots_to_floats(Integers dots)
{
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(dots, _mm256_set1_epi16(1)));
}

SPECIALIZED Floats widen_floats(Format format, const char *values)
{
    if (format == FORMAT_F32) {
        return _mm256_loadu_ps((const float *)values);
    }
    if (format == FORMAT_E4M3) {
        /* Widening repeats the sign, which then also lands on the exponent's top bit. */
        __m128i widened = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)values));
        return _mm256_cvtph_ps(
            _mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(widened, 7)));
    }
    __m128i halves = _mm_loadu_si128((const __m128i *)values);
    if (format == FORMAT_F16) {
        return _mm256_cvtph_ps(halves);
    }
    const __m256i to_upper_halves =
        _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0B0A,
                          -1, 0x0D0C, -1, 0x0F0E);
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_upper_halves));
}

void multiply_fp4_avx2(const Fp4Panels *panels)
{
    multiply_fp4(panels);
}

void multiply_float_avx2(const FloatPanels *panels)
{
    multiply_float(panels);
}

void sweep_delta_avx2(DeltaSweep *sweep)
{
    /* As far as the compiler knows, a vector store may change anything that is not a local. */
    const DeltaSweep given = *sweep;
    __m256 correction[HALVES];
    __m256 by_key[HALVES];
    __m256 by_query[HALVES];
    UNROLLED
    for (int half = 0; half < HALVES; half++) {
        correction[half] = _mm256_loadu_ps(given.update.correction + half * LANES);
        by_key[half] = _mm256_setzero_ps();
        by_query[half] = _mm256_setzero_ps();
    }
    for (int row = 0; row < given.key_width; row++) {
        __m256 decay = _mm256_set1_ps(given.update.decay[row * given.update.decay_stride]);
        __m256 update_key = _mm256_set1_ps(given.update.key[row]);
        __m256 key = _mm256_set1_ps(given.key[row]);
        __m256 query = _mm256_set1_ps(given.query[row]);
        prefetch(given.from + row * PANEL_ROWS, WEIGHT_LOOKAHEAD_BYTES);
        UNROLLED
        for (int half = 0; half < HALVES; half++) {
            int at = row * PANEL_ROWS + half * LANES;
            __m256 state = _mm256_fmadd_ps(decay, _mm256_loadu_ps(given.from + at),
                                           _mm256_mul_ps(update_key, correction[half]));
            _mm256_storeu_ps(given.to + at, state);
            by_key[half] = _mm256_fmadd_ps(state, key, by_key[half]);
            by_query[half] = _mm256_fmadd_ps(state, query, by_query[half]);
        }
    }
    UNROLLED
    for (int half = 0; half < HALVES; half++) {
        _mm256_storeu_ps(sweep->by_key + half * LANES, by_key[half]);
        _mm256_storeu_ps(sweep->by_query + half * LANES, by_query[half]);
    }
}

#endif
