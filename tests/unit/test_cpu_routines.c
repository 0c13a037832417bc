/* The CPU's inner loops at the ends of their ranges, which the random inputs of `nybble check` do
 * not reach. Each test runs on the plain table and on the one that this processor picks. If that
 * is AVX-512, it must also give the bits of AVX2. */
#include <stdalign.h>

#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "support/testing.h"

enum {
    COLUMNS = MATRIX_COLUMN_UNIT,
    GROUPS = COLUMNS / GROUP_COLUMNS,
    LARGEST_F16_BITS = 0x7BFF,
};

static int use_plain(void **state)
{
    *state = (void *)&routines_plain;
    return 0;
}

static int use_best(void **state)
{
    Error error;
    Device *device = cpu_open(&(DeviceOptions){.threads = 1}, &error);
    assert_ok(device, error);
    *state = (void *)cpu_device(device)->routines;
    device_close(device);
    return 0;
}

/* A panel with one code and one scale throughout, times one input. Returns the last row's sum. */
static float multiply_uniform(const Routines *routines, Format format, int code, int scale,
                              const float *input)
{
    alignas(64) uint8_t values[PANEL_ROWS * COLUMNS / 2];
    uint8_t scales[PANEL_ROWS * GROUPS];
    memset(values, code * 0x11, sizeof values);
    memset(scales, scale, sizeof scales);
    QuantizedGroup groups[GROUPS];
    routines->quantize(groups, 1, input, COLUMNS);
    float sums[PANEL_ROWS];
    routines->multiply_fp4(&(Fp4Panels){
        .format = format,
        .values = values,
        .scales = scales,
        .panel_count = 1,
        .columns = COLUMNS,
        .inputs = groups,
        .input_count = 1,
        .sums = sums,
    });
    return sums[PANEL_ROWS - 1];
}

static void fill(float *values, float value)
{
    for (int i = 0; i < COLUMNS; i++) {
        values[i] = value;
    }
}

/* Equal inputs all become 127 or -127, so this also drives the 16-bit sums to their ends. */
static void every_code_and_scale_is_exact(void **state)
{
    for (int sign = -1; sign <= 1; sign += 2) {
        float input[COLUMNS];
        fill(input, (float)sign * 127.0F);
        for (int code = 0; code < 16; code++) {
            float unscaled = e2m1_to_float(code) * input[0] * COLUMNS;
            for (int scale = 0; scale <= 0x7E; scale++) {
                assert_near(multiply_uniform(*state, FORMAT_NVFP4, code, scale, input),
                            unscaled * e4m3_to_float(scale), 0);
            }
            for (int scale = 1; scale <= 230; scale++) {
                assert_near(multiply_uniform(*state, FORMAT_MXFP4, code, scale, input),
                            unscaled * e8m0_to_float(scale), 0);
            }
        }
    }
}

static void quantizing_hides_no_nan_and_makes_none(void **state)
{
    const int code_of_one = 2;
    const int scale_of_one = 0x38;
    float input[COLUMNS];
    const float tiny[] = {0.0F, 1e-44F, 1e-38F};
    for (size_t i = 0; i < COUNT_OF(tiny); i++) {
        fill(input, tiny[i]);
        assert_near(multiply_uniform(*state, FORMAT_NVFP4, code_of_one, scale_of_one, input), 0,
                    1e-30);
    }
    for (int column = 0; column < COLUMNS; column++) {
        fill(input, 1.0F);
        input[column] = column % 3 ? NAN : -INFINITY;
        float sum = multiply_uniform(*state, FORMAT_NVFP4, code_of_one, scale_of_one, input);
        assert_false(isfinite(sum));
    }
}

static void narrowing_rounds_to_even_and_saturates(void **state)
{
    const Routines *routines = *state;
    for (int bits = 0; bits < LARGEST_F16_BITS; bits++) {
        float exact = f16_to_float(bits);
        float tie = (exact + f16_to_float(bits + 1)) / 2;
        float values[] = {
            exact, -exact, tie, nextafterf(tie, 0), nextafterf(tie, INFINITY), 1e5F, -INFINITY, NAN,
        };
        uint16_t want[] = {
            bits,     0x8000 | bits,    bits + bits % 2,           bits,
            bits + 1, LARGEST_F16_BITS, 0x8000 | LARGEST_F16_BITS,
        };
        uint16_t halves[COUNT_OF(values)];
        routines->narrow(halves, values, COUNT_OF(values));
        assert_memory_equal(halves, want, sizeof want);
        assert_true(isnan(f16_to_float(halves[COUNT_OF(want)])));
    }
}

static void exponentials_are_accurate_at_any_length(void **state)
{
    const Routines *routines = *state;
    const float shift = 3.0F;
    Random random = {.seed = 1};
    for (int round = 0; round < 2000; round++) {
        int count = 1 + round % 27;
        float values[COLUMNS];
        float powers[COLUMNS];
        fill(powers, -1.0F);
        for (int i = 0; i < count; i++) {
            values[i] = i == 5 ? -INFINITY : shift - 100.0F * powf(random_signed(&random), 2);
        }
        float sum = routines->exponentiate(powers, values, count, shift);
        double total = 0.0;
        for (int i = 0; i < count; i++) {
            double want = exp((double)(values[i] - shift));
            assert_near(powers[i], want, 2e-7 * want + 2e-38);
            total += want;
        }
        assert_near(sum, total, 1e-6 * total + 1e-36);
        assert_near(powers[count], -1.0F, 0);
    }
}

static void the_gate_stays_finite(void **state)
{
    const Routines *routines = *state;
    const float inputs[PANEL_ROWS] = {0, 1, -1, 20, -20, 87, -87, 89, -89, 200, -200, 1e9F, -1e9F};
    float gates[PANEL_ROWS];
    float ups[COLUMNS];
    memcpy(gates, inputs, sizeof gates);
    fill(ups, 2.0F);
    routines->gate(gates, ups, PANEL_ROWS);
    float scaled[COLUMNS];
    fill(scaled, 2.0F);
    routines->sigmoid_gate(scaled, inputs, PANEL_ROWS);
    for (int i = 0; i < PANEL_ROWS; i++) {
        double want = 2.0 * inputs[i] / (1.0 + exp(-(double)inputs[i]));
        assert_near(gates[i], want, 1e-6 * fabs(want) + 1e-20);
        assert_near(scaled[i] * inputs[i], want, 1e-6 * fabs(want) + 1e-20);
    }
}

/* One panel in which every weight is this byte, times inputs of 1 / COLUMNS. */
static float multiply_fp8_byte(const Routines *routines, uint8_t byte, uint8_t scale, int inputs)
{
    alignas(64) uint8_t values[COLUMNS * PANEL_ROWS];
    uint8_t scales[COLUMNS / FP8_TILE_COLUMNS * PANEL_ROWS];
    memset(values, byte, sizeof values);
    memset(scales, scale, sizeof scales);
    float input[COLUMNS];
    fill(input, 1.0F / COLUMNS);
    float sums[TILE_INPUTS][PANEL_ROWS] = {0};
    routines->multiply_fp8(&(Fp8Panels){
        .format = FORMAT_MXFP8,
        .values = values,
        .scales = scales,
        .panel_count = 1,
        .columns = COLUMNS,
        .inputs = input,
        .input_count = inputs,
        .sums = (float *)sums,
        .sum_stride = PANEL_ROWS,
    });
    return sums[inputs - 1][PANEL_ROWS - 1];
}

static void every_fp8_byte_is_exact_under_any_scale(void **state)
{
    static const int SCALES[] = {0, 1, 127, 246};
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        int exponent = byte >> 3 & 15;
        double size = exponent ? ldexp(8 + byte % 8, exponent - 10) : ldexp(byte % 8, -9);
        for (size_t i = 0; size <= 448 && i < COUNT_OF(SCALES); i++) {
            double want = ldexp(byte & 0x80 ? -size : size, SCALES[i] - 127);
            assert_near(multiply_fp8_byte(*state, byte, SCALES[i], 1), want, 0);
            assert_near(multiply_fp8_byte(*state, byte, SCALES[i], 7), want, 0);
        }
    }
}

/* AVX-512 against AVX2 */

enum {
    MOST_PANELS = 7,    /* a tile of each width */
    MOST_COLUMNS = 384, /* longer than the prefetches reach */
    SUM_STRIDE = (MOST_PANELS + 1) * PANEL_ROWS,
};

typedef struct {
    alignas(64) uint8_t values[MOST_PANELS * PANEL_ROWS * MOST_COLUMNS * sizeof(float)];
    uint8_t scales[MOST_PANELS * PANEL_ROWS * MOST_COLUMNS / GROUP_COLUMNS];
    float inputs[TILE_INPUTS][MOST_COLUMNS];
    QuantizedGroup groups[TILE_INPUTS * MOST_COLUMNS / GROUP_COLUMNS];
    float sums[2][TILE_INPUTS][SUM_STRIDE];
    const Routines *tables[2];
} Comparison;

/* Skips the test if the processor has only one of the two. */
static Comparison *start_comparison(Random *random)
{
    static Comparison both;
    Error error;
    Device *device = cpu_open(&(DeviceOptions){.threads = 1}, &error);
    assert_ok(device, error);
    both.tables[0] = cpu_device(device)->routines;
    cpu_forgo_avx512(device);
    both.tables[1] = cpu_device(device)->routines;
    /* Disk caches are filed under this. */
    assert_string_equal(device->kernel_path, both.tables[1]->name);
    device_close(device);
    if (both.tables[0] == both.tables[1]) {
        skip();
    }
    for (int input = 0; input < TILE_INPUTS; input++) {
        for (int column = 0; column < MOST_COLUMNS; column++) {
            both.inputs[input][column] = ldexpf(random_signed(random), input % 9 - column % 5);
        }
    }
    return &both;
}

static void fp4_products_have_equal_bits(void **state)
{
    (void)state;
    Random random = {.seed = 2};
    Comparison *both = start_comparison(&random);
    for (size_t i = 0; i < sizeof both->values; i++) {
        both->values[i] = random_next(&random);
    }
    for (int round = 0; round < 2 * MOST_PANELS * TILE_INPUTS; round++) {
        Fp4Panels panels = {
            .format = round % 2 ? FORMAT_NVFP4 : FORMAT_MXFP4,
            .values = both->values,
            .scales = both->scales,
            .panel_count = 1 + round / 2 % MOST_PANELS,
            .columns = COLUMNS * (1 + (int)random_below(&random, MOST_COLUMNS / COLUMNS)),
            .inputs = both->groups,
            .input_count = 1 + round / 2 / MOST_PANELS,
            .sum_stride = SUM_STRIDE,
        };
        for (size_t i = 0; i < sizeof both->scales; i++) {
            both->scales[i] =
                round % 2 ? random_below(&random, 0x7F) : 120 + random_below(&random, 12);
        }
        for (int table = 0; table < 2; table++) {
            for (int input = 0; input < panels.input_count; input++) {
                both->tables[table]->quantize(both->groups + input, panels.input_count,
                                              both->inputs[input], panels.columns);
            }
            panels.sums = (float *)both->sums[table];
            both->tables[table]->multiply_fp4(&panels);
        }
        assert_memory_equal(both->sums[0], both->sums[1], sizeof both->sums[0]);
    }
}

static void float_products_have_equal_bits(void **state)
{
    (void)state;
    static const Format FORMATS[] = {FORMAT_F32, FORMAT_BF16, FORMAT_F16, FORMAT_E4M3};
    Random random = {.seed = 3};
    Comparison *both = start_comparison(&random);
    for (size_t i = 0; i < sizeof both->values; i++) {
        /* Without the exponent's top bit, a number is below 2 in any of the formats. */
        both->values[i] = random_next(&random) & (i % 2 ? 0xBF : 0xFF);
    }
    for (int round = 0; round < 4 * MOST_PANELS * 13; round++) {
        FloatPanels panels = {
            .format = FORMATS[round % 4],
            .values = both->values,
            .panel_count = 1 + round / 4 % MOST_PANELS,
            .panel_stride = (size_t)MOST_COLUMNS * PANEL_ROWS,
            .column_stride = random_below(&random, 4) ? PANEL_ROWS : 8,
            .columns = 1 + (int)random_below(&random, MOST_COLUMNS),
            .inputs = (float *)both->inputs,
            .input_stride = MOST_COLUMNS,
            .input_count = 1 + round / 4 / MOST_PANELS,
            .sum_stride = SUM_STRIDE,
        };
        for (int table = 0; table < 2; table++) {
            memcpy(both->sums[table], both->inputs, sizeof both->sums[table]);
            panels.sums = (float *)both->sums[table];
            both->tables[table]->multiply_float(&panels);
        }
        assert_memory_equal(both->sums[0], both->sums[1], sizeof both->sums[0]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_and_scale_is_exact),
        cmocka_unit_test(every_fp8_byte_is_exact_under_any_scale),
        cmocka_unit_test(quantizing_hides_no_nan_and_makes_none),
        cmocka_unit_test(narrowing_rounds_to_even_and_saturates),
        cmocka_unit_test(exponentials_are_accurate_at_any_length),
        cmocka_unit_test(the_gate_stays_finite),
    };
    const struct CMUnitTest comparisons[] = {
        cmocka_unit_test(fp4_products_have_equal_bits),
        cmocka_unit_test(float_products_have_equal_bits),
    };
    return cmocka_run_group_tests_name("plain", tests, use_plain, NULL) +
           cmocka_run_group_tests_name("best", tests, use_best, NULL) +
           cmocka_run_group_tests_name("AVX-512 against AVX2", comparisons, NULL, NULL);
}
