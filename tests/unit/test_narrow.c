/* The rounding of prompt rows, and the comparison that guards a GPU's 4-bit product. */
#include <math.h>

#include "kernels/narrow.h"
#include "kernels/narrow_proof.h"
#include "support/testing.h"

static void test_ties_go_to_the_even_code_and_zero_has_no_sign(void **state)
{
    (void)state;
    float values[NARROW_BLOCK] = {6, 0.25F, 0.75F, -1.25F, 1.75F, 2.5F, -3.5F, 5, -0.125F};
    const float rounded[NARROW_BLOCK] = {6, 0, 1, -1, 2, 2, -4, 4, 0};
    narrow_row(values, NARROW_BLOCK, 4, 0x1p-4F);
    assert_memory_equal(values, rounded, sizeof values);
}

static void test_rows_of_any_size_stay_finite(void **state)
{
    (void)state;
    const float sizes[] = {0, 0x1p-130F, 0x1p-90F, 1, 0x1p120F};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        float eight[NARROW_BLOCK] = {sizes[i]};
        float four[NARROW_BLOCK] = {sizes[i]};
        narrow_row(eight, NARROW_BLOCK, 8, 0);
        narrow_row(four, NARROW_BLOCK, 4, 1);
        assert_true(fabsf(eight[0] - sizes[i]) <= NARROW_LEAST && eight[1] == 0);
        assert_true(four[0] <= 6 * 448 && four[1] == 0);
    }
}

static void test_mxfp4_is_exact_for_13_octaves(void **state)
{
    (void)state;
    float factor = narrow_weight_factor(0x1p-3F);
    for (unsigned code = 0; code < 16; code++) {
        for (int octaves = 0; octaves <= 13; octaves++) {
            float weight = ldexpf(e2m1_to_float(code), -3 - octaves);
            assert_true(narrow_weight(weight, factor) == weight);
        }
    }
    assert_true(narrow_weight(0x1p-18F, factor) == 0);
}

/* A GPU if there is one: where it lacks the instruction, that is emulated. */
static Device *open_exact_device(void)
{
    Error error = {0};
    Device *device = device_open(&(DeviceOptions){.kind = DEVICE_CUDA}, &error);
    return device ? device : device_open(&(DeviceOptions){.kind = DEVICE_REFERENCE}, &error);
}

static const Ops *true_ops;

static void clip_narrow_rows(Device *device, const LinearOp *op)
{
    LinearOp wrong = *op;
    wrong.narrowing.input_scale /= 2;
    true_ops->linear(device, &wrong);
}

static void test_the_proof_tells_a_right_product_from_a_wrong_one(void **state)
{
    (void)state;
    Error error = {0};
    Device *device = open_exact_device();
    if (!narrow_prove(device, &error)) {
        fail_msg("%s", error.message);
    }
    true_ops = device->ops;
    Ops broken = {.linear = clip_narrow_rows};
    device->ops = &broken;
    assert_false(narrow_prove(device, &error));
    assert_non_null(strstr(error.message, "failed its comparison"));
    device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_ties_go_to_the_even_code_and_zero_has_no_sign),
        cmocka_unit_test(test_rows_of_any_size_stay_finite),
        cmocka_unit_test(test_mxfp4_is_exact_for_13_octaves),
        cmocka_unit_test(test_the_proof_tells_a_right_product_from_a_wrong_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
