/* The reference's ops for hybrids, against values worked out on paper. */
#include "kernels/reference/reference.h"
#include "support/one_step.h"
#include "support/testing.h"

enum {
    COLUMNS = MATRIX_COLUMN_UNIT,
    UNIT = MATRIX_ROW_UNIT,
};

#define CLOSE 1e-4
#define LARGE 50.0F /* its SiLU is itself, and its sigmoid is 1 */

static void a_snapshot_is_saved_before_its_slot_is_restored_into(void **state)
{
    char pages[] = "....ABCDEFGH....____";
    char slots[] = "abcdefuvwxyz";
    CopyOp copy = {pages, 4, slots, 6};
    OneOfEach ops = {.copy = &copy};
    one_step_plan(*state, &ops);
    const StepCopy copies[] = {
        {.kind = COPY_SAVE, .page = 0, .slot = 1, .part = 1},
        {.kind = COPY_RESTORE, .page = 1, .slot = 1, .part = 0},
        {.kind = COPY_RESTORE, .page = 0, .slot = 0, .part = 1},
        {.kind = COPY_PAGE, .page = 3, .source = 2},
    };
    one_step_run(*state, (OneStep){.copies = copies, .copy_count = COUNT_OF(copies)});
    assert_string_equal(pages, "yz..ABCDEFGHEFGH____");
    assert_string_equal(slots, "abcdyzABCDyz");
}

static void fill_with_the_history(const void *table, const LookupRequest *request)
{
    (void)table;
    memcpy(request->output.data, request->tokens, request->count * sizeof *request->tokens);
}

static void a_lookup_gets_the_latest_tokens_first(void **state)
{
    int32_t log[PAGE_TOKENS];
    int32_t output[3][LOOKUP_MAX_HISTORY];
    EmbedOp embed = {.tokens = {(char *)log, sizeof log}};
    LookupOp lookup = {
        fill_with_the_history, NULL, embed.tokens, {output, LOOKUP_MAX_HISTORY, FORMAT_F32}};
    OneOfEach ops = {.embed = &embed, .lookup = &lookup};
    one_step_plan(*state, &ops);
    const int32_t tokens[] = {10, 11, 12, 13, 14};
    one_step_run(*state, (OneStep){.rows = 2, .tokens = tokens});
    one_step_run(*state, (OneStep){.first_position = 2, .rows = 3, .tokens = tokens + 2});
    const int32_t want[][LOOKUP_MAX_HISTORY] = {
        {12, 11, 10, LOOKUP_NO_TOKEN}, {13, 12, 11, 10}, {14, 13, 12, 11}};
    assert_memory_equal(output, want, sizeof want);
}

static void sparse_attention_reads_the_best_group_and_the_unfinished_one(void **state)
{
    /* Heads of one channel. Keys are 0, so a row is half the mean of the values that it reads, and
     * a value is its position. The three groups' keys are the signs of their means: -1, 1 and 1. */
    enum {
        QUERY,
        GATE,
        KEY,
        VALUE,
        INDEX_QUERY,
        INDEX_KEY,
        WIDTH,
        ROWS = 14
    };
    const float raw_keys[ROWS] = {1, 1, 1, -9, -1, 5, -1, -1, 7, 7, 7, 7, 0, 0};
    float rows[ROWS][WIDTH] = {0};
    for (int row = 0; row < ROWS; row++) {
        rows[row][VALUE] = (float)row;
        rows[row][INDEX_QUERY] = row == 12 ? -3.0F : 3.0F;
        rows[row][INDEX_KEY] = raw_keys[row];
    }
    const float one = 1.0F;
    float cache[PAGE_TOKENS][2];
    float keys[PAGE_TOKENS / INDEX_GROUP];
    float ring[INDEX_GROUP - 1 + STEP_MAX_GENERATED_RUN];
    float output[ROWS];
    AttentionOp attention = {
        .shape = {1, 1, 1, 1},
        .qkv = one_step_rows(*rows, WIDTH),
        .gated = true,
        .indexer = {.heads = 1,
                    .budget = 1,
                    .queries = {&rows[0][INDEX_QUERY], WIDTH},
                    .query_norm = {&one, 0.0F},
                    .keys = {.shape = {.ratio = INDEX_GROUP, .width = 1},
                             .values = {&rows[0][INDEX_KEY], WIDTH},
                             .norm = {&one, 0.0F},
                             .rows = {(char *)keys, sizeof keys},
                             .ring = {(char *)ring, sizeof ring}}},
        .cache = {(char *)cache, sizeof cache},
        .output = one_step_rows(output, 1),
    };
    OneOfEach ops = {.attention = &attention};
    one_step_plan(*state, &ops);
    one_step_run(*state, (OneStep){.rows = ROWS});
    assert_near(2 * output[6], 21.0 / 7, CLOSE);              /* all */
    assert_near(2 * output[7], 22.0 / 4, CLOSE);              /* its own group, just finished */
    assert_near(2 * output[12], (6.0 + 12) / 5, CLOSE);       /* the first group */
    assert_near(2 * output[13], (22.0 + 12 + 13) / 6, CLOSE); /* the lower of two equals */
}

static void delta_decays_corrects_and_forgets_rows_that_are_not_kept(void **state)
{
    /* Queries and keys of one channel become 1. The decay, beta and the gate are all a half, so
     * S = S / 4 + value / 2. A value is its row's input and a tenth of the one before. */
    enum {
        QUERY,
        KEY,
        VALUE,
        ZERO,
        WIDTH
    };
    float rows[2][WIDTH] = {{LARGE, LARGE, 800}, {LARGE, LARGE, 120}};
    const float convolution[2][3] = {{0.0F, 0.0F, 0.1F}, {1.0F, 1.0F, 1.0F}};
    const float rate = -1.0F;
    const float bias = 0.0F;
    float slot[128];
    memset(slot, 0xFF, sizeof slot);
    float output[2];
    Columns zero = {&rows[0][ZERO], WIDTH};
    DeltaOp delta = {
        .shape = {1, 1, 1, 1, .taps = 2},
        .qkv = {rows, WIDTH},
        .gate = zero,
        .beta = zero,
        .decay = zero,
        .convolution = *convolution,
        .decay_rate = &rate,
        .decay_bias = &bias,
        .gate_kind = GATE_SIGMOID,
        .state = {(char *)slot, sizeof slot},
        .ring = {(char *)(slot + 64), sizeof slot},
        .output = one_step_rows(output, 1),
    };
    OneOfEach ops = {.delta = &delta};
    one_step_plan(*state, &ops);
    one_step_run(*state, (OneStep){.rows = 2, .generated = true});
    assert_near(2 * output[0], 400, 1e-3);
    assert_near(2 * output[1], 100 + 100, 1e-3);

    rows[0][VALUE] = 320;
    one_step_run(*state, (OneStep){.first_position = 1, .rows = 1});
    assert_near(2 * output[0], 100 + 200, 1e-3);
}

static void mix_folds_with_the_old_gates_and_leaves_new_ones(void **state)
{
    Device *device = *state;
    Matrix *down = one_step_matrix(
        device, (MatrixShape){FORMAT_F32, 1, 2 * COLUMNS, 2, {COLUMNS, UNIT}, .gated = false});
    Matrix *up = one_step_matrix(
        device, (MatrixShape){FORMAT_F32, 1, COLUMNS, 1, {2 * COLUMNS}, .gated = false});
    /* The streams fold to 7 and -1 in their first columns, which norm to 2 and -4. */
    float streams[2 * COLUMNS] = {[0] = 1.0F, [COLUMNS] = -2.0F};
    float update[COLUMNS] = {2.0F};
    float gates[STREAMS_MAX_COUNT] = {3.0F, 0.5F};
    const float weight[2 * COLUMNS] = {[0] = 0.25F, [COLUMNS] = 0.5F};
    reference_weights(down, 0, 0)[0] = LARGE;
    reference_weights(down, 0, COLUMNS + 1)[0] = logf(4.0F);
    reference_weights(up, 0, 0)[0] = logf(3.0F) / LARGE;
    float output[COLUMNS];
    MixOp mix = {
        .streams = {one_step_rows(streams, 2 * COLUMNS), 2, FOLD_UPDATE,
                    one_step_rows(update, COLUMNS), gates},
        .norm = {weight, 0.0F},
        .down = down,
        .up = up,
        .output = one_step_rows(output, COLUMNS),
    };
    OneOfEach ops = {.mix = &mix};
    one_step_plan(device, &ops);
    one_step_run(device, (OneStep){.rows = 1});
    assert_near(streams[0], 7, 0);
    assert_near(streams[COLUMNS], -1, 0);
    assert_near(output[0], (0.75 * 2 - 0.5 * 4) / 2, CLOSE);
    assert_near(gates[0], 1.0, CLOSE);
    assert_near(gates[1], 1.6, CLOSE);
    device->methods->matrix_destroy(device, down);
    device->methods->matrix_destroy(device, up);
}

static void inject_gates_by_the_signed_root_and_looks_back_by_its_dilation(void **state)
{
    /* Two streams of one channel, whose keys agree with them and disagree: gates of 3/4 and 1/4.
     * History is the value's sign, and only that of two positions back counts. */
    float projected[3][3] = {{5, -5, 8}, {5, -5, -8}, {5, -5, 16}};
    float update[3] = {1, 2, 3};
    const float key_weight[] = {logf(3.0F) * logf(3.0F), logf(3.0F) * logf(3.0F)};
    const float ones[] = {1.0F, 1.0F};
    const float convolution[2][2] = {{LARGE, 2 * LARGE}, {0.0F, 0.0F}};
    float ring[2 + STEP_MAX_GENERATED_RUN][2];
    memset(ring, 0xFF, sizeof ring);
    float streams[3][2];
    InjectOp inject = {
        .streams = {one_step_rows(*streams, 2), 2, FOLD_START, one_step_rows(update, 1), NULL},
        .keys = {projected, 3},
        .value = {&projected[0][2], 3},
        .key_norm = {key_weight, 0.0F},
        .query_norm = {ones, 0.0F},
        .history_norm = {ones, 0.0F},
        .convolution = *convolution,
        .taps = 2,
        .dilation = 2,
        .ring = {(char *)ring, sizeof ring},
    };
    OneOfEach ops = {.inject = &inject};
    one_step_plan(*state, &ops);
    one_step_run(*state, (OneStep){.rows = 3});
    const float want[3][2] = {{1 + 6, 1 + 2}, {2 - 6, 2 - 2}, {3 + 12 + LARGE, 3 + 4 + 2 * LARGE}};
    for (int i = 0; i < 6; i++) {
        assert_near(streams[i / 2][i % 2], want[i / 2][i % 2], CLOSE);
    }
}

static void a_shared_expert_has_its_own_gate_and_padding_is_no_expert(void **state)
{
    Device *device = *state;
    Matrix *router = one_step_matrix(
        device, (MatrixShape){FORMAT_F32, 1, COLUMNS, 2, {UNIT, UNIT}, .gated = false});
    Matrix *gate_up = one_step_matrix(
        device, (MatrixShape){FORMAT_F32, 1, COLUMNS, 2, {COLUMNS, COLUMNS}, .gated = true});
    Matrix *down = one_step_matrix(
        device, (MatrixShape){FORMAT_F32, 1, COLUMNS, 1, {COLUMNS}, .gated = false});
    /* One expert, which serves as both and puts out 100. Its logit is below the padding's. */
    reference_weights(router, 0, 0)[0] = -1.0F;
    reference_weights(router, 0, UNIT)[0] = logf(3.0F);
    reference_weights(gate_up, 0, 0)[0] = LARGE;
    reference_weights(gate_up, 0, COLUMNS)[0] = 1.0F;
    reference_weights(down, 0, 0)[0] = 2.0F;
    float input[COLUMNS] = {1.0F};
    float output[COLUMNS];
    MoeOp moe = {
        .input.rows = one_step_rows(input, COLUMNS),
        .router = router,
        .top_k = 1,
        .gate_up = gate_up,
        .down = down,
        .shared_gate_up = gate_up,
        .shared_down = down,
        .output.rows = one_step_rows(output, COLUMNS),
    };
    OneOfEach ops = {.moe = &moe};
    one_step_plan(device, &ops);
    one_step_run(device, (OneStep){.rows = 1});
    assert_near(output[0], 100 + 75, CLOSE);
    device->methods->matrix_destroy(device, router);
    device->methods->matrix_destroy(device, gate_up);
    device->methods->matrix_destroy(device, down);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_REFERENCE(a_snapshot_is_saved_before_its_slot_is_restored_into),
        WITH_REFERENCE(a_lookup_gets_the_latest_tokens_first),
        WITH_REFERENCE(sparse_attention_reads_the_best_group_and_the_unfinished_one),
        WITH_REFERENCE(delta_decays_corrects_and_forgets_rows_that_are_not_kept),
        WITH_REFERENCE(mix_folds_with_the_old_gates_and_leaves_new_ones),
        WITH_REFERENCE(inject_gates_by_the_signed_root_and_looks_back_by_its_dilation),
        WITH_REFERENCE(a_shared_expert_has_its_own_gate_and_padding_is_no_expert),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
