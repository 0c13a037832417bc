#include <float.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "support/testing.h"
#include "weights/quantize_batch.h"

/* The caller frees the values, which hold the scales too. */
static StoredRows quantized(const StoredRows *source, Format format, ThreadPool *pool)
{
    size_t elements = (size_t)source->rows * (size_t)source->columns;
    uint8_t *memory = memory_new(elements, 1);
    QuantizeTarget target = {
        .format = format,
        .global_scale = quantize_global_scale(format, quantize_largest(source)),
        .values = memory,
        .scales = memory + format_value_bytes(format, elements),
    };
    return quantize_rows(source, &target, pool);
}

static StoredRows float_row(const float *values, int columns)
{
    return (StoredRows){FORMAT_F32, 1, columns, values, .global_scale = 1};
}

static void ties_go_to_the_even_code(void **state)
{
    (void)state;
    const float values[32] = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5, 6, -0.25F, -0.0F, -5, -6};
    const uint8_t packed[] = {0x20, 0x42, 0x64, 0x76, 0x08, 0xFE};
    StoredRows source = float_row(values, 32);
    StoredRows result = quantized(&source, FORMAT_MXFP4, NULL);
    assert_int_equal(result.scales[0], 127);
    assert_memory_equal(result.values, packed, sizeof packed);
    free((void *)result.values);
}

/* With the scale 1.875, multiplying by a rounded reciprocal would give the codes 3 and 5. The
 * rest of their group is exact with that scale alone. */
static void nvfp4_divides_exactly(void **state)
{
    (void)state;
    float values[64] = {2.34375F, 4.6875F, 0, [16] = 1536, [48] = 1e-9F};
    for (int i = 3; i < 16; i++) {
        values[i] = 1.875F * e2m1_to_float(7 - (i - 3) % 4);
    }
    const uint8_t packed[] = {0x42, 0x70};
    const uint8_t scales[] = {0x3F, 0x78, 0x01, 0x01};
    StoredRows source = float_row(values, 64);
    StoredRows result = quantized(&source, FORMAT_NVFP4, NULL);
    assert_true(result.global_scale == 1);
    assert_memory_equal(result.scales, scales, sizeof scales);
    assert_memory_equal(result.values, packed, sizeof packed);
    free((void *)result.values);
}

/* Mapping the largest to 6 would miss the 3s, and not clipping the 6.5 would lose the halves. */
static void the_largest_need_not_become_six(void **state)
{
    (void)state;
    const float fours[32] = {4, 3, 3, 1, 0.5F};
    StoredRows source = float_row(fours, 32);
    StoredRows result = quantized(&source, FORMAT_NVFP4, NULL);
    for (int i = 0; i < 32; i++) {
        assert_true(stored_element(&result, 0, i) == fours[i]);
    }
    free((void *)result.values);

    const float clipped[32] = {6.5F, 0.5F, 1.5F};
    source = float_row(clipped, 32);
    result = quantized(&source, FORMAT_MXFP4, NULL);
    assert_int_equal(result.scales[0], 127);
    free((void *)result.values);
}

static void extreme_matrices_stay_finite(void **state)
{
    (void)state;
    const float extremes[] = {0, FLT_TRUE_MIN, FLT_MIN, 1e-30F, 1e-26F, 1e38F};
    for (size_t i = 0; i < 2 * COUNT_OF(extremes); i++) {
        const float values[32] = {extremes[i / 2]};
        StoredRows source = float_row(values, 32);
        StoredRows result = quantized(&source, i % 2 ? FORMAT_MXFP4 : FORMAT_NVFP4, NULL);
        assert_near(stored_element(&result, 0, 0), values[0], 0.25 * values[0] + 1e-28);
        assert_true(stored_element(&result, 0, 31) == 0);
        free((void *)result.values);
    }
}

static void largest_sees_every_element(void **state)
{
    (void)state;
    for (int at = 0; at < 37; at++) {
        uint16_t bits[37] = {0};
        StoredRows source = {FORMAT_BF16, 1, 37, bits, .global_scale = 1};
        bits[at] = bf16_from_float(-3);
        assert_true(quantize_largest(&source) == 3);
        bits[at] = 0xFC00;
        source.format = FORMAT_F16;
        assert_true(isinf(quantize_largest(&source)));
        float values[37] = {1, 2, 3};
        values[at] = NAN;
        source = float_row(values, 37);
        assert_true(isnan(quantize_largest(&source)));
    }
}

/* Tries every code. */
static unsigned nearest_code(float value, float (*decode)(unsigned), unsigned count)
{
    unsigned best = 0;
    for (unsigned code = 1; code < count; code++) {
        double distance = fabs((double)decode(code) - value);
        double best_distance = fabs((double)decode(best) - value);
        if (distance < best_distance || (distance == best_distance && code % 2 == 0)) {
            best = code;
        }
    }
    return best;
}

static float step_at(const StoredRows *result, int byte)
{
    bool is_nvfp4 = result->format == FORMAT_NVFP4;
    return is_nvfp4 ? e4m3_to_float(byte) * result->global_scale : e8m0_to_float(byte);
}

static double squared_error(const float *values, int count, float step)
{
    double error = 0;
    for (int i = 0; i < count; i++) {
        unsigned code = nearest_code(fminf(fabsf(values[i]) / step, 6), e2m1_to_float, 8);
        double miss = fabsf(values[i]) - (double)step * e2m1_to_float(code);
        error += miss * miss;
    }
    return error;
}

/* Tries every scale. Among NVFP4's subnormal ones, a scale's half may be missing, so that one
 * beyond the search's bound is better. */
static void check_group(const StoredRows *source, const StoredRows *result, int row, int first)
{
    int group = format_group(result->format);
    size_t index = (size_t)row * (size_t)source->columns + (size_t)first;
    float step = step_at(result, result->scales[index / (size_t)group]);
    float values[32];
    float largest = 0;
    for (int i = 0; i < group; i++) {
        values[i] = stored_element(source, row, first + i);
        largest = fmaxf(largest, fabsf(values[i]));
        unsigned code = nearest_code(fabsf(values[i] / step), e2m1_to_float, 8);
        assert_int_equal(fp4_code_at(result->values, index + (size_t)i),
                         code + (values[i] < 0 ? 8 : 0));
    }
    double error = squared_error(values, group, step);
    bool is_nvfp4 = result->format == FORMAT_NVFP4;
    for (int byte = 1; byte <= (is_nvfp4 ? 0x7E : 150); byte++) {
        float other = step_at(result, byte);
        if (!is_nvfp4 || byte >= 16 || 3 * other <= largest) {
            assert_true(error <= squared_error(values, group, other) * (1 + 1e-5));
        }
    }
}

/* At an odd address, with sizes that differ by 2^22 from row to row. */
static StoredRows random_rows(Format format, int rows, int columns)
{
    Random random = {.seed = format};
    size_t size = format_value_bytes(format, 1);
    char *memory = memory_new((size_t)rows * (size_t)columns + 1, size);
    for (int i = 0; i < rows * columns; i++) {
        int exponent = i / columns % 23;
        float value = ldexpf(random_signed(&random), -exponent);
        uint16_t bits = format == FORMAT_BF16
                            ? bf16_from_float(value)
                            : (uint16_t)((random_next(&random) & 0x87FF) + (exponent << 10));
        memcpy(memory + 1 + (size_t)i * size, format == FORMAT_F32 ? (void *)&value : &bits, size);
    }
    return (StoredRows){format, rows, columns, memory + 1, .global_scale = 1};
}

static void check_without_avx2(const StoredRows *source, const StoredRows *result)
{
    size_t batch = BATCH_GROUPS * (size_t)format_group(result->format);
    for (size_t first = 0; first + batch <= (size_t)source->rows * source->columns;
         first += batch) {
        uint8_t values[BATCH_MAX_ELEMENTS / 2];
        uint8_t scales[BATCH_GROUPS];
        StoredRows part = *source;
        part.values = (const char *)part.values + format_value_bytes(part.format, first);
        quantize_batch_plain(
            &part, &(QuantizeTarget){result->format, result->global_scale, values, scales});
        assert_memory_equal(values, (const char *)result->values + first / 2, batch / 2);
        assert_memory_equal(scales, result->scales + format_scale_bytes(result->format, first),
                            sizeof scales);
    }
}

static void agrees_with_exhaustive_search_on_any_thread_count(void **state)
{
    (void)state;
    const Format sources[] = {FORMAT_BF16, FORMAT_F16, FORMAT_F32};
    Error error = {0};
    ThreadPool *pool = thread_pool_create(3, &error);
    assert_ok(pool, error);
    for (size_t i = 0; i < 2 * COUNT_OF(sources); i++) {
        Format format = i % 2 ? FORMAT_MXFP4 : FORMAT_NVFP4;
        StoredRows source = random_rows(sources[i / 2], 301, 480);
        StoredRows alone = quantized(&source, format, NULL);
        StoredRows shared = quantized(&source, format, pool);
        assert_memory_equal(alone.values, shared.values, 301 * 480);
        check_without_avx2(&source, &alone);
        for (int row = 0; row < source.rows; row += 25) {
            for (int first = 0; first < source.columns; first += format_group(format)) {
                check_group(&source, &alone, row, first);
            }
        }
        free((void *)alone.values);
        free((void *)shared.values);
        free((char *)source.values - 1);
    }
    thread_pool_destroy(pool);
}

/* A disk cache must not outlive the rounding of its weights. If this fails, raise the version. */
static void the_version_names_this_rounding(void **state)
{
    (void)state;
    StoredRows source = random_rows(FORMAT_BF16, 46, 480);
    uint64_t hash = QUANTIZE_VERSION;
    for (Format format = FORMAT_NVFP4; format <= FORMAT_MXFP4; format++) {
        StoredRows result = quantized(&source, format, NULL);
        for (int i = 0; i < 46 * 480; i++) {
            hash = random_mix(hash + float_to_bits(stored_element(&result, i / 480, i % 480)));
        }
        free((void *)result.values);
    }
    assert_int_equal(hash, 0x8DDDA8DE3CF08099);
    free((char *)source.values - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ties_go_to_the_even_code),
        cmocka_unit_test(nvfp4_divides_exactly),
        cmocka_unit_test(the_largest_need_not_become_six),
        cmocka_unit_test(extreme_matrices_stay_finite),
        cmocka_unit_test(largest_sees_every_element),
        cmocka_unit_test(agrees_with_exhaustive_search_on_any_thread_count),
        cmocka_unit_test(the_version_names_this_rounding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
