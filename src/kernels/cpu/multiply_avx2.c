/* The matrix products in AVX2. routines.h has the data layout: a panel's 16 rows are two
 * vectors, with a row in each 32-bit lane.
 *
 * FP4. One group of a panel (16 rows by 16 columns, 128 bytes) is widened by byte shuffles into
 * eight registers, and stays there while all the inputs pass by. An input broadcasts four int8
 * columns at a time into a byte multiply. The group's dot product is exact, in 16 bits; two FMAs
 * then apply the input's scale and the weights'. The sums wait in the L1 cache, or in registers if
 * there is one input.
 *
 * Floats. The sums stay in registers while the columns pass by: one panel by up to six inputs, or
 * two panels by a lone input, which would otherwise wait on the latency of its two FMAs.
 *
 * Every tile shape gives a lane the same operations in the same order. */
#include "kernels/cpu/avx2.h"

#ifdef __x86_64__

enum {
    QUADS = GROUP_COLUMNS / 4,
    GROUP_BYTES = PANEL_ROWS * GROUP_COLUMNS / 2,
    MOST_FLOAT_INPUTS = 6,
    MOST_FLOAT_PANELS = 2,
};

typedef struct {
    __m256i quads[QUADS][HALVES]; /* four columns of eight rows: doubled, plus FP4_BIAS */
    __m256 scales[HALVES];        /* too small by scale_unit() */
} WidenedGroup;

/* Shifted left by 7, an E4M3 byte is an F16 that is 2^8 too small, subnormals included. An E8M0
 * byte is an FP32 exponent, but for 2^-127, which becomes 0. */
SPECIALIZED __m256 widen_scales(Format format, const uint8_t *scales)
{
    __m128i bytes = _mm_loadl_epi64((const __m128i *)scales);
    if (format == FORMAT_NVFP4) {
        return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(bytes), 7));
    }
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(bytes), 23));
}

/* Also undoes the doubling of the values. */
SPECIALIZED float scale_unit(Format format)
{
    return format == FORMAT_NVFP4 ? 0x1p7F : 0x1p-1F;
}

SPECIALIZED WidenedGroup widen_group(Format format, const uint8_t *values, const uint8_t *scales)
{
    const __m256i biased = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
    const __m256i nibble = _mm256_set1_epi8(15);
    WidenedGroup group;
    UNROLLED
    for (int half = 0; half < HALVES; half++) {
        UNROLLED
        for (int word = 0; word < QUADS / 2; word++) {
            __m256i codes = _mm256_load_si256((const __m256i *)values + word * HALVES + half);
            __m256i even = _mm256_and_si256(codes, nibble);
            __m256i odd = _mm256_and_si256(_mm256_srli_epi16(codes, 4), nibble);
            group.quads[2 * word][half] = _mm256_shuffle_epi8(biased, even);
            group.quads[2 * word + 1][half] = _mm256_shuffle_epi8(biased, odd);
        }
        group.scales[half] = widen_scales(format, scales + half * LANES);
    }
    return group;
}

/* For each row, two halves of its dot product: int16, at most 8 * 24 * 127. */
typedef struct {
    __m256i pairs[HALVES];
} GroupDots;

SPECIALIZED GroupDots multiply_group(const WidenedGroup *group, const QuantizedGroup *input)
{
    GroupDots dots;
    UNROLLED
    for (int quad = 0; quad < QUADS; quad++) {
        __m256i columns = _mm256_broadcastd_epi32(_mm_loadu_si32(input->values + 4 * quad));
        UNROLLED
        for (int half = 0; half < HALVES; half++) {
            __m256i products = _mm256_maddubs_epi16(group->quads[quad][half], columns);
            dots.pairs[half] = quad == 0 ? products : _mm256_add_epi16(dots.pairs[half], products);
            /* The compiler would rather add in a tree, for which there are too few registers. */
            __asm__("" : "+x"(dots.pairs[half]));
        }
    }
    return dots;
}

SPECIALIZED void add_dots(__m256 sums[HALVES], GroupDots dots, const WidenedGroup *group,
                          const QuantizedGroup *input)
{
    UNROLLED
    for (int half = 0; half < HALVES; half++) {
        __m256 dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots.pairs[half], _mm256_set1_epi16(1)));
        dot = _mm256_fmadd_ps(dot, _mm256_set1_ps(input->scale), _mm256_set1_ps(input->correction));
        sums[half] = _mm256_fmadd_ps(dot, group->scales[half], sums[half]);
    }
}

/* An input's floats wait on a long chain of results, so they come after the next input's integers.
 */
SPECIALIZED void add_group(__m256 sums[][HALVES], const WidenedGroup *group,
                           const QuantizedGroup *inputs, int input_count)
{
    GroupDots dots = multiply_group(group, inputs);
#pragma GCC unroll 2
    for (int input = 0; input < input_count - 1; input++) {
        GroupDots next = multiply_group(group, &inputs[input + 1]);
        add_dots(sums[input], dots, group, &inputs[input]);
        dots = next;
    }
    add_dots(sums[input_count - 1], dots, group, &inputs[input_count - 1]);
}

SPECIALIZED void multiply_fp4_panel(const Fp4Panels *panels, int panel, Format format,
                                    int input_count, __m256 sums[][HALVES])
{
    size_t first = (size_t)panel * PANEL_ROWS * panels->columns;
    const uint8_t *values = panels->values + format_value_bytes(format, first);
    const uint8_t *scales = panels->scales + format_scale_bytes(format, first);
    const QuantizedGroup *inputs = panels->inputs;
    size_t groups = panels->columns / GROUP_COLUMNS;
    size_t groups_per_scale = format_group(format) / GROUP_COLUMNS;

    memset(sums, 0, input_count * sizeof *sums);
    for (size_t index = 0; index < groups; index++, values += GROUP_BYTES) {
        const uint8_t *group_scales = scales + index / groups_per_scale * PANEL_ROWS;
        prefetch(values, WEIGHT_LOOKAHEAD_BYTES);
        prefetch(values, WEIGHT_LOOKAHEAD_BYTES + GROUP_BYTES / 2);
        prefetch(group_scales, WEIGHT_LOOKAHEAD_BYTES / 4);
        WidenedGroup group = widen_group(format, values, group_scales);
        add_group(sums, &group, inputs, input_count);
        inputs += input_count;
    }
    for (int input = 0; input < input_count; input++) {
        float *to = panels->sums + input * panels->sum_stride + panel * PANEL_ROWS;
        UNROLLED
        for (int half = 0; half < HALVES; half++) {
            _mm256_storeu_ps(to + half * LANES,
                             _mm256_mul_ps(sums[input][half], _mm256_set1_ps(scale_unit(format))));
        }
    }
}

SPECIALIZED void multiply_fp4_as(const Fp4Panels *panels, Format format)
{
    for (int panel = 0; panel < panels->panel_count; panel++) {
        if (panels->input_count == 1) {
            __m256 sums[1][HALVES];
            multiply_fp4_panel(panels, panel, format, 1, sums);
        } else {
            __m256 sums[TILE_INPUTS][HALVES];
            multiply_fp4_panel(panels, panel, format, panels->input_count, sums);
        }
    }
}

void multiply_fp4_avx2(const Fp4Panels *panels)
{
    if (panels->format == FORMAT_NVFP4) {
        multiply_fp4_as(panels, FORMAT_NVFP4);
    } else {
        multiply_fp4_as(panels, FORMAT_MXFP4);
    }
}

SPECIALIZED __m256 widen_floats(Format format, const char *values)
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

typedef struct {
    Format format;
    int panels;
    int inputs;
} TileShape;

SPECIALIZED void multiply_float_tile(const FloatPanels *panels, int first_panel, int first_input,
                                     TileShape shape)
{
    size_t element = format_value_bytes(shape.format, 1);
    size_t panel_bytes = panels->panel_stride * element;
    const char *values = (const char *)panels->values + first_panel * panel_bytes;
    const float *inputs = panels->inputs + first_input * panels->input_stride;
    float *to = panels->sums + first_input * panels->sum_stride + first_panel * PANEL_ROWS;
    int vectors = shape.panels * HALVES;

    __m256 sums[MOST_FLOAT_INPUTS * HALVES];
    UNROLLED
    for (int i = 0; i < shape.inputs * vectors; i++) {
        sums[i] = _mm256_loadu_ps(to + i / vectors * panels->sum_stride + i % vectors * LANES);
    }
    for (int column = 0; column < panels->columns; column++) {
        __m256 weights[MOST_FLOAT_PANELS * HALVES];
        UNROLLED
        for (int i = 0; i < vectors; i++) {
            const char *from = values + i / HALVES * panel_bytes + i % HALVES * LANES * element;
            weights[i] = widen_floats(shape.format, from);
            if (i % HALVES == 0) {
                prefetch(from, panels->lookahead);
            }
        }
        UNROLLED
        for (int i = 0; i < shape.inputs * vectors; i++) {
            __m256 input = _mm256_set1_ps(inputs[i / vectors * panels->input_stride + column]);
            sums[i] = _mm256_fmadd_ps(weights[i % vectors], input, sums[i]);
        }
        values += panels->column_stride * element;
    }
    UNROLLED
    for (int i = 0; i < shape.inputs * vectors; i++) {
        _mm256_storeu_ps(to + i / vectors * panels->sum_stride + i % vectors * LANES, sums[i]);
    }
}

/* Takes the inputs from `first` on, `count` at a time, and returns the first that is left. */
SPECIALIZED int multiply_float_inputs(const FloatPanels *panels, Format format, int first,
                                      int count)
{
    for (; first + count <= panels->input_count; first += count) {
        int panel = 0;
        for (; count == 1 && panel + 2 <= panels->panel_count; panel += 2) {
            multiply_float_tile(panels, panel, first, (TileShape){format, 2, count});
        }
        for (; panel < panels->panel_count; panel++) {
            multiply_float_tile(panels, panel, first, (TileShape){format, 1, count});
        }
    }
    return first;
}

SPECIALIZED void multiply_float_as(const FloatPanels *panels, Format format)
{
    int first = multiply_float_inputs(panels, format, 0, MOST_FLOAT_INPUTS);
    first = multiply_float_inputs(panels, format, first, 4);
    first = multiply_float_inputs(panels, format, first, 3);
    first = multiply_float_inputs(panels, format, first, 2);
    multiply_float_inputs(panels, format, first, 1);
}

void multiply_float_avx2(const FloatPanels *panels)
{
    if (panels->format == FORMAT_BF16) {
        multiply_float_as(panels, FORMAT_BF16);
    } else if (panels->format == FORMAT_F16) {
        multiply_float_as(panels, FORMAT_F16);
    } else if (panels->format == FORMAT_E4M3) {
        multiply_float_as(panels, FORMAT_E4M3);
    } else {
        multiply_float_as(panels, FORMAT_F32);
    }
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
