/* The AVX2 and AVX-512 tables, and the loops over a single row that they share: eight floats a
 * vector, and the last few of a row under a mask. multiply_tiles.h has the matrix products. */
#include "kernels/cpu/routines.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>

enum {
    LANES = 8,
};

static inline __m256i first_lanes(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Up to eight of the `left` values that remain, with `filler` in the other lanes. */
static inline __m256 load_some(const float *values, int left, float filler)
{
    if (left >= LANES) {
        return _mm256_loadu_ps(values);
    }
    __m256i mask = first_lanes(left);
    return _mm256_blendv_ps(_mm256_set1_ps(filler), _mm256_maskload_ps(values, mask),
                            _mm256_castsi256_ps(mask));
}

static inline void store_some(float *values, int left, __m256 vector)
{
    if (left >= LANES) {
        _mm256_storeu_ps(values, vector);
    } else {
        _mm256_maskstore_ps(values, first_lanes(left), vector);
    }
}

static inline float sum_of_lanes(__m256 vector)
{
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps(vector, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

/* exp(x) = 2^n * exp(r), where r = x - n * ln 2 is small enough for its Taylor series. Good to
 * about one unit in the last place. Below -87 it gives 0, never a slow subnormal. NaN stays NaN. */
static inline __m256 exponential(__m256 x)
{
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
    const float ln2_high = (float)M_LN2;
    const float ln2_low = (float)(M_LN2 - ln2_high);

    __m256 vanishes = _mm256_cmp_ps(x, _mm256_set1_ps(-87.0F), _CMP_LT_OQ);
    x = _mm256_min_ps(_mm256_set1_ps(88.0F), _mm256_andnot_ps(vanishes, x));
    __m256i n = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps((float)M_LOG2E)));
    __m256 r = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(n), _mm256_set1_ps(ln2_high), x);
    r = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(n), _mm256_set1_ps(ln2_low), r);
    __m256 series = _mm256_set1_ps(1.0F / 5040);
#pragma GCC unroll 7
    for (size_t term = 0; term < COUNT_OF(taylor); term++) {
        series = _mm256_fmadd_ps(series, r, _mm256_set1_ps(taylor[term]));
    }
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23);
    return _mm256_andnot_ps(vanishes, _mm256_mul_ps(series, _mm256_castsi256_ps(power)));
}

/* Magnitudes are compared as bits, by which NaN is the largest: it must reach the output. */
static inline float largest_magnitude(__m256 first, __m256 second)
{
    const __m256i magnitude = _mm256_set1_epi32(INT32_MAX);
    __m256i eight = _mm256_max_epi32(_mm256_and_si256(_mm256_castps_si256(first), magnitude),
                                     _mm256_and_si256(_mm256_castps_si256(second), magnitude));
    __m128i most = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    most = _mm_max_epi32(most, _mm_srli_si128(most, 8));
    most = _mm_max_epi32(most, _mm_srli_si128(most, 4));
    most = _mm_max_epi32(most, _mm_castps_si128(_mm_set_ss(QUANTIZE_SMALLEST)));
    return _mm_cvtss_f32(_mm_castsi128_ps(most));
}

static inline void quantize_group(QuantizedGroup *group, const float *values)
{
    __m256 first = _mm256_loadu_ps(values);
    __m256 second = _mm256_loadu_ps(values + LANES);
    float largest = largest_magnitude(first, second);
    __m256 inverse = _mm256_set1_ps(127.0F / largest);

    /* Packing leaves the columns as 0-3, 8-11, 4-7, 12-15. */
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(first, inverse)),
                                       _mm256_cvtps_epi32(_mm256_mul_ps(second, inverse)));
    __m128i bytes =
        _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    const __m128i order = _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15);
    _mm_storeu_si128((__m128i *)group->values, _mm_shuffle_epi8(bytes, order));

    /* The instruction that sums bytes wants them unsigned, so each has 128 added. */
    __m128i halves = _mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(-128)), _mm_setzero_si128());
    int sum = _mm_cvtsi128_si32(halves) + _mm_extract_epi32(halves, 2) - 128 * GROUP_COLUMNS;
    group->scale = largest / 127.0F;
    group->correction = (float)(-FP4_BIAS * sum) * group->scale;
}

static void quantize(QuantizedGroup *groups, size_t stride, const float *values, int count)
{
    for (int group = 0; group < count / GROUP_COLUMNS; group++) {
        quantize_group(&groups[group * stride], values + group * GROUP_COLUMNS);
    }
}

static void normalize(float *normed, const float *values, int count, Norm norm)
{
    __m256 squares = _mm256_setzero_ps();
    for (int i = 0; i < count; i += LANES) {
        __m256 vector = load_some(values + i, count - i, 0.0F);
        squares = _mm256_fmadd_ps(vector, vector, squares);
    }
    __m256 factor =
        _mm256_set1_ps(1.0F / sqrtf(sum_of_lanes(squares) / (float)count + norm.epsilon));
    for (int i = 0; i < count; i += LANES) {
        __m256 scaled = _mm256_mul_ps(load_some(values + i, count - i, 0.0F), factor);
        store_some(normed + i, count - i,
                   _mm256_mul_ps(scaled, load_some(norm.weight + i, count - i, 0.0F)));
    }
}

static void gate(float *gates, const float *ups, int count)
{
    for (int i = 0; i < count; i += LANES) {
        __m256 x = _mm256_loadu_ps(gates + i);
        __m256 decay = exponential(_mm256_sub_ps(_mm256_setzero_ps(), x));
        __m256 silu = _mm256_div_ps(x, _mm256_add_ps(_mm256_set1_ps(1.0F), decay));
        _mm256_storeu_ps(gates + i, _mm256_mul_ps(silu, _mm256_loadu_ps(ups + i)));
    }
}

static void sigmoid_gate(float *values, const float *gates, int count)
{
    for (int i = 0; i < count; i += LANES) {
        __m256 x = load_some(gates + i, count - i, 0.0F);
        __m256 decay = exponential(_mm256_sub_ps(_mm256_setzero_ps(), x));
        store_some(values + i, count - i,
                   _mm256_div_ps(load_some(values + i, count - i, 0.0F),
                                 _mm256_add_ps(_mm256_set1_ps(1.0F), decay)));
    }
}

static float maximum(const float *values, int count)
{
    __m256 eight = _mm256_set1_ps(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        /* Given a NaN, the instruction returns its second operand. */
        eight = _mm256_max_ps(load_some(values + i, count - i, -INFINITY), eight);
    }
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

static float exponentiate(float *powers, const float *values, int count, float shift)
{
    __m256 sums = _mm256_setzero_ps();
    for (int i = 0; i < count; i += LANES) {
        __m256 vector = load_some(values + i, count - i, -INFINITY);
        vector = exponential(_mm256_sub_ps(vector, _mm256_set1_ps(shift)));
        store_some(powers + i, count - i, vector);
        sums = _mm256_add_ps(sums, vector);
    }
    return sum_of_lanes(sums);
}

static void narrow(uint16_t *halves, const float *values, int count)
{
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256 vector = _mm256_min_ps(_mm256_set1_ps(F16_LARGEST), _mm256_loadu_ps(values + i));
        vector = _mm256_max_ps(_mm256_set1_ps(-F16_LARGEST), vector);
        _mm_storeu_si128((__m128i *)(halves + i),
                         _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
    }
    routines_plain.narrow(halves + i, values + i, count - i);
}

static uint64_t read_through(const void *memory, size_t bytes)
{
    const __m256i *vectors = memory;
    __m256i sum = _mm256_setzero_si256();
#pragma GCC unroll 8
    for (size_t i = 0; i < bytes / sizeof *vectors; i++) {
        sum = _mm256_add_epi64(sum, _mm256_loadu_si256(vectors + i));
    }
    return (uint64_t)_mm256_extract_epi64(sum, 0);
}

const Routines routines_avx2 = {
    .name = "AVX2",
    .arithmetic = "AVX2",
    .multiply_fp4 = multiply_fp4_avx2,
    .multiply_fp8 = multiply_fp8_avx2,
    .multiply_float = multiply_float_avx2,
    .sweep_delta = sweep_delta_avx2,
    .quantize = quantize,
    .normalize = normalize,
    .gate = gate,
    .sigmoid_gate = sigmoid_gate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .narrow = narrow,
    .read_through = read_through,
};

/* Two products are most of a step, and only they are wider. */
const Routines routines_avx512 = {
    .name = "AVX-512 VNNI",
    .arithmetic = "AVX2",
    .multiply_fp4 = multiply_fp4_avx512,
    .multiply_fp8 = multiply_fp8_avx2,
    .multiply_float = multiply_float_avx512,
    .sweep_delta = sweep_delta_avx2,
    .quantize = quantize,
    .normalize = normalize,
    .gate = gate,
    .sigmoid_gate = sigmoid_gate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .narrow = narrow,
    .read_through = read_through,
};

#endif
