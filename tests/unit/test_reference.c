/* The reference back end against values worked out on paper, and what host devices share. */
#include "kernels/reference/reference.h"
#include "support/one_step.h"
#include "support/testing.h"

enum {
    COLUMNS = MATRIX_COLUMN_UNIT,
    UNIT = MATRIX_ROW_UNIT,
};

#define CLOSE 1e-5

static Matrix *new_matrix(Device *device, int experts, int rows, bool gated)
{
    MatrixShape shape = {FORMAT_F32, experts, COLUMNS, gated ? 2 : 1, {rows, rows}, .gated = gated};
    return one_step_matrix(device, shape);
}

static void pieces_land_in_their_part_with_their_scales(void **state)
{
    Device *device = *state;
    MatrixShape shape = {FORMAT_NVFP4, 2, COLUMNS, 2, {UNIT, 2 * UNIT}, .gated = false};
    Error error;
    Matrix *matrix = device->methods->matrix_create(device, &shape, &error);
    uint8_t values[UNIT][COLUMNS / 2] = {{0xF1}, {[8] = 0x05}};  /* 0.5, -6; 3 in column 16 */
    uint8_t scales[UNIT][COLUMNS / 16] = {{0x40}, {0x00, 0x02}}; /* 2; 2^-8 */
    MatrixPiece piece = {
        1, 1, UNIT, {FORMAT_NVFP4, UNIT, COLUMNS, values, *scales, .global_scale = 10.0F}};
    assert_ok(device->methods->matrix_write(device, matrix, &piece, &error), error);

    assert_near(reference_weights(matrix, 1, 2 * UNIT)[0], 10.0, 0);
    assert_near(reference_weights(matrix, 1, 2 * UNIT)[1], -120.0, 0);
    assert_near(reference_weights(matrix, 1, 2 * UNIT + 1)[16], 30.0 / 256, 0);
    assert_near(reference_weights(matrix, 0, 2 * UNIT)[0], 0.0, 0);
    device->methods->matrix_destroy(device, matrix);
}

static void embed_logs_its_tokens_and_reads_the_slot(void **state)
{
    Device *device = *state;
    Matrix *table = new_matrix(device, 1, 3, false);
    reference_weights(table, 0, 1)[5] = 7.0F;
    reference_weights(table, 0, 2)[5] = 9.0F;
    int32_t log[2][PAGE_TOKENS + 1] = {0};
    float output[2][COLUMNS];
    float logits[2][3] = {{0.0F, 0.0F, 1.0F}};
    EmbedOp embed = {table, {(char *)log, sizeof log[0]}, one_step_rows(*output, COLUMNS), 0};
    SampleOp sample = {one_step_rows(*logits, 3), embed.tokens};
    OneOfEach ops = {.embed = &embed, .sample = &sample};
    one_step_plan(device, &ops);

    StepSample greedy = {.target = STEP_NO_TARGET, .repetition_penalty = 1.0F};
    one_step_run(device, (OneStep){.rows = 1, .samples = &greedy, .sample_count = 1});
    StepSample scored = {.target = 1};
    one_step_run(device, (OneStep){.rows = 1, .samples = &scored, .sample_count = 1});
    const int32_t tokens[] = {STEP_TOKEN_IN_SLOT, 1};
    one_step_run(device, (OneStep){.first_position = 63, .rows = 2, .tokens = tokens});
    assert_near(output[0][5], 9.0, 0);
    assert_near(output[1][5], 7.0, 0);
    assert_int_equal(log[0][63], 2);
    assert_int_equal(log[1][0], 1);
    device->methods->matrix_destroy(device, table);
}

static void linear_norms_then_biases_then_adds(void **state)
{
    Device *device = *state;
    Matrix *matrix = new_matrix(device, 1, 2, false);
    reference_weights(matrix, 0, 0)[0] = 1.0F;
    reference_weights(matrix, 0, 0)[1] = 10.0F;
    reference_weights(matrix, 0, 1)[1] = -1.0F;
    /* The mean square of row 1 is 1600 / 64 = 25. With epsilon 75, the norm divides by 10. */
    float input[2][COLUMNS] = {{1.0F}, {24.0F, 32.0F}};
    const float weight[COLUMNS] = {2.0F, 0.5F};
    const float bias[] = {100.0F, 200.0F};
    float output[2][2] = {{1000.0F, 2000.0F}, {3000.0F, 4000.0F}};
    LinearOp linear = {
        .input = {one_step_rows(*input, COLUMNS), {weight, 75.0F}},
        .matrix = matrix,
        .bias = bias,
        .output = {one_step_rows(*output, 2), .add = true},
        .samples_only = true,
    };
    OneOfEach ops = {.linear = &linear};
    one_step_plan(device, &ops);
    one_step_run(device,
                 (OneStep){.rows = 2, .samples = &(StepSample){.row = 1}, .sample_count = 1});
    assert_near(output[0][0], 1000 + 100 + 4.8 + 16, 1e-3);
    assert_near(output[0][1], 2000 + 200 - 1.6, 1e-3);
    assert_near(output[1][0], 3000, 0);
    device->methods->matrix_destroy(device, matrix);
}

static void a_gate_takes_its_bias_first(void **state)
{
    Device *device = *state;
    Matrix *matrix = new_matrix(device, 1, UNIT, true);
    reference_weights(matrix, 0, 1)[0] = 1.0F;
    reference_weights(matrix, 0, UNIT + 1)[0] = 2.0F;
    const float bias[2 * UNIT] = {[1] = -2.0F, [UNIT + 1] = 4.0F};
    float input[COLUMNS] = {3.0F};
    float output[UNIT];
    LinearOp linear = {
        .input.rows = one_step_rows(input, COLUMNS),
        .matrix = matrix,
        .bias = bias,
        .output.rows = one_step_rows(output, UNIT),
    };
    OneOfEach ops = {.linear = &linear};
    one_step_plan(device, &ops);
    one_step_run(device, (OneStep){.rows = 1});
    assert_near(output[0], 0.0, 0);
    assert_near(output[1], 0.7310586 * 10, CLOSE); /* silu(1) * 10 */
    device->methods->matrix_destroy(device, matrix);
}

static void attention_rotates_halves_and_sees_only_the_past(void **state)
{
    Device *device = *state;
    /* Two query heads, a key and a value, of four channels. Channels 0 and 1 are a pair, which
     * turns by a right angle for each position, and doubles. */
    float qkv[2][4][4] = {
        {{9, 9, 9, 9}, {0}, {0, 1, 0, 0}, {10, 0, 0, 1}},
        {{1, 0, 0, 0}, {0, 0, 1, 0}, {0, 1, 2, 0}, {0, 10, 0, 1}},
    };
    float cache[PAGE_TOKENS][2][4];
    memset(cache, 0xFF, sizeof cache);
    float output[2][2][4];
    const float frequency = (float)M_PI_2;
    AttentionOp attention = {
        .shape = {2, 1, 4, 4},
        .qkv = one_step_rows(**qkv, 16),
        .rope = {&frequency, 2, .scale = 2.0F},
        .softmax_scale = logf(3.0F) / 2,
        .cache = {(char *)cache, sizeof cache},
        .output = one_step_rows(**output, 8),
    };
    OneOfEach ops = {.attention = &attention};
    one_step_plan(device, &ops);
    one_step_run(device, (OneStep){.rows = 2});

    /* The keys become (0, 2, 0, 0) and (-2, 0, 2, 0). The second row's queries become (0, 2, 0, 0)
     * and (0, 0, 1, 0). Their products are 4 and 0, which weigh 9 to 1; and 0 and 2, 1 to 3. */
    const float want[2][2][4] = {{{10, 0, 0, 1}, {10, 0, 0, 1}},
                                 {{9, 1, 0, 1}, {2.5F, 7.5F, 0, 1}}};
    for (int i = 0; i < 16; i++) {
        assert_near(output[i / 8][i / 4 % 2][i % 4], want[i / 8][i / 4 % 2][i % 4], CLOSE);
    }
}

static void attention_norms_queries_and_keys_and_groups_neighbours(void **state)
{
    Device *device = *state;
    /* Heads of one channel, which a norm turns into their sign: 4 queries, 2 keys, 2 values. */
    float qkv[2][8] = {{1, 1, 1, 1, 5, -6, 10, 100}, {7, -8, 9, -3, -2, 4, 0, 0}};
    const float query_weight = 0.25F;
    const float key_weight = 2.0F;
    float cache[PAGE_TOKENS][4];
    float output[4];
    AttentionOp attention = {
        .shape = {4, 2, 1, 1},
        .qkv = one_step_rows(*qkv, 8),
        .query_norm = {&query_weight, 0.0F},
        .key_norm = {&key_weight, 0.0F},
        .softmax_scale = logf(4.0F),
        .cache = {(char *)cache, sizeof cache},
        .output = one_step_rows(output, 4),
    };
    OneOfEach ops = {.attention = &attention};
    one_step_plan(device, &ops);
    one_step_run(device, (OneStep){.rows = 1});
    memcpy(qkv[0], qkv[1], sizeof qkv[0]);
    one_step_run(device, (OneStep){.first_position = 1, .rows = 1, .generated = true});

    /* Products are 0.5 or -0.5, so the two positions weigh 4 to 1, one way or the other. */
    const float want[] = {8, 2, 20, 80};
    for (int head = 0; head < 4; head++) {
        assert_near(output[head], want[head], CLOSE);
    }
}

static void moe_weights_its_best_experts_and_prefers_the_lowest(void **state)
{
    Device *device = *state;
    Matrix *router = new_matrix(device, 1, 4, false);
    Matrix *gate_up = new_matrix(device, 4, COLUMNS, true);
    Matrix *down = new_matrix(device, 4, COLUMNS, false);
    const float odds[] = {1.0F, 2.0F, 5.0F, 2.0F};
    for (int expert = 0; expert < 4; expert++) {
        /* silu(50) is 50, so the expert puts 1 in the column of its own number. */
        reference_weights(router, 0, expert)[0] = logf(odds[expert]);
        reference_weights(gate_up, expert, 0)[0] = 50.0F;
        reference_weights(gate_up, expert, COLUMNS)[0] = 0.01F;
        reference_weights(down, expert, expert)[0] = 2.0F;
    }
    float input[2][COLUMNS] = {{3.0F}, {5.0F}}; /* which the norm turns into 1 */
    const float weight[COLUMNS] = {0.125F};
    float output[2][COLUMNS];
    MoeOp moe = {
        .input = {one_step_rows(*input, COLUMNS), {weight, 0.0F}},
        .router = router,
        .top_k = 2,
        .gate_up = gate_up,
        .down = down,
        .output.rows = one_step_rows(*output, COLUMNS),
    };
    OneOfEach ops = {.moe = &moe};
    one_step_plan(device, &ops);
    assert_int_equal(one_step_run(device, (OneStep){.rows = 2, .generated = true}).routed_experts,
                     2);
    const float want[] = {0.0F, 0.2F, 0.5F, 0.0F};
    for (int i = 0; i < 4; i++) {
        assert_near(output[1][i], want[i], CLOSE);
    }

    moe.renormalize = true;
    moe.output.add = true;
    one_step_plan(device, &ops);
    assert_int_equal(one_step_run(device, (OneStep){.rows = 1}).routed_experts, 0);
    assert_near(output[0][1], 0.2 + 2.0 / 7, CLOSE);
    assert_near(output[0][2], 0.5 + 5.0 / 7, CLOSE);
    device->methods->matrix_destroy(device, router);
    device->methods->matrix_destroy(device, gate_up);
    device->methods->matrix_destroy(device, down);
}

static void random_weights_have_their_deviation_in_every_format(void **state)
{
    Device *device = *state;
    for (Format format = FORMAT_F32; format < FORMAT_COUNT; format++) {
        MatrixShape shape = {format, 2, 4 * COLUMNS, 2, {5 * UNIT, 2 * UNIT}, .gated = false};
        Error error;
        Matrix *matrix = device->methods->matrix_create(device, &shape, &error);
        assert_ok(device->methods->matrix_randomize(device, matrix, 1, 0.02F, &error), error);
        double sum = 0.0;
        for (int row = 0; row < 2 * matrix_rows(&shape); row++) {
            const float *weights = reference_weights(matrix, 0, row);
            double deviation = sqrt(reference_dot(weights, weights, shape.columns) / shape.columns);
            assert_near(deviation, 0.02, 0.007); /* MXFP4 can only scale by powers of two */
            if (row > 0) {
                assert_memory_not_equal(weights, reference_weights(matrix, 0, 0), 64);
            }
            sum += weights[row % shape.columns];
        }
        assert_near(sum / (2 * matrix_rows(&shape)), 0.0, 0.005);
        device->methods->matrix_destroy(device, matrix);
    }
}

static void blocks_are_zeroed_aligned_and_counted(void **state)
{
    Device *device = *state;
    const size_t sizes[] = {0, 1, (2 << 20) - 257, (2 << 20) - 256, 64 << 20};
    Error error;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *block = device->methods->allocate(device, sizes[i], &error);
        assert_ok(block, error);
        assert_int_equal((uintptr_t)block % 256, 0);
        assert_true(sizes[i] == 0 || (block[0] == 0 && block[sizes[i] - 1] == 0));
        DeviceMemory memory = device->methods->memory(device);
        assert_true(memory.available > 0 && memory.available <= memory.total - sizes[i]);
        device->methods->release(device, block);
    }
    assert_null(
        device->methods->allocate(device, device->methods->memory(device).total + 1, &error));
    assert_error_mentions(error, "out of memory");
    assert_null(device->methods->allocate(device, SIZE_MAX, &error));
}

static void refuse_twice(Device *device, const void *context)
{
    (void)context;
    host_refuse(host_device(device), "heads of %d", 7);
    host_refuse(host_device(device), "something else");
}

static void a_plan_fails_with_the_first_refusal_and_the_next_forgets_it(void **state)
{
    Device *device = *state;
    Error error;
    assert_false(
        device->methods->plan(device, (Program){refuse_twice, NULL}, (StepCounts){0}, &error));
    assert_string_equal(error.message, "heads of 7");
    one_step_plan(device, &(OneOfEach){0});
}

static void e4m3_rounds_to_nearest_and_ties_to_even(void **state)
{
    (void)state;
    for (uint8_t code = 0; code < 0x7E; code++) {
        float middle = (e4m3_to_float(code) + e4m3_to_float(code + 1)) / 2;
        assert_int_equal(e4m3_from_float(e4m3_to_float(code)), code);
        assert_int_equal(e4m3_from_float(nextafterf(middle, 0)), code);
        assert_int_equal(e4m3_from_float(-middle), 0x80 | (code + code % 2));
        assert_int_equal(e4m3_from_float(nextafterf(middle, INFINITY)), code + 1);
    }
    assert_int_equal(e4m3_from_float(465), 0x7E);
    assert_int_equal(e4m3_from_float(-INFINITY), 0xFE);
    assert_int_equal(e4m3_from_float(NAN), 0x7E);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(e4m3_rounds_to_nearest_and_ties_to_even),
        WITH_REFERENCE(pieces_land_in_their_part_with_their_scales),
        WITH_REFERENCE(embed_logs_its_tokens_and_reads_the_slot),
        WITH_REFERENCE(linear_norms_then_biases_then_adds),
        WITH_REFERENCE(a_gate_takes_its_bias_first),
        WITH_REFERENCE(attention_rotates_halves_and_sees_only_the_past),
        WITH_REFERENCE(attention_norms_queries_and_keys_and_groups_neighbours),
        WITH_REFERENCE(moe_weights_its_best_experts_and_prefers_the_lowest),
        WITH_REFERENCE(random_weights_have_their_deviation_in_every_format),
        WITH_REFERENCE(blocks_are_zeroed_aligned_and_counted),
        WITH_REFERENCE(a_plan_fails_with_the_first_refusal_and_the_next_forgets_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
