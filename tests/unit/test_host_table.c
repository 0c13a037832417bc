/* Tables that stay in a checkpoint's files: their formats, their shards, and their hash. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/host_table.h"
#include "support/scratch.h"
#include "support/tensor_file.h"
#include "support/testing.h"

enum {
    WIDTH = 48,
    SHARD_ROWS = 5,
    ROWS = 2 * SHARD_ROWS + 3,
    READ_ROWS = 700, /* several batches */
    END = 9,
    NONE = LOOKUP_NO_TOKEN,
};

typedef struct {
    char *folder;
    TensorFile file;
    Error error;
} Fixture;

static int set_up(void **state)
{
    Fixture *fixture = memory_new(1, sizeof *fixture);
    fixture->folder = scratch_create();
    *state = fixture;
    return 0;
}

static int tear_down(void **state)
{
    Fixture *fixture = *state;
    scratch_destroy(fixture->folder);
    free(fixture);
    return 0;
}

static Checkpoint *open_written(Fixture *fixture)
{
    tensor_file_write(&fixture->file, fixture->folder, "model.safetensors");
    Checkpoint *checkpoint = checkpoint_open(fixture->folder, &fixture->error);
    assert_ok(checkpoint, fixture->error);
    return checkpoint;
}

typedef struct {
    const char *suffix;
    const char *dtype;
    int columns;
    size_t row_bytes;
} ShardTensor;

/* `data` is of the shard's first row, or NULL for zeros. */
static void add_shard(Fixture *fixture, ShardTensor tensor, int shard, int rows, const void *data)
{
    char *name = string_format("t.shard_%d.%s", shard, tensor.suffix);
    char *shape = string_format("[%d, %d]", rows, tensor.columns);
    tensor_file_add(&fixture->file, name, tensor.dtype, shape, data, rows * tensor.row_bytes);
    free(name);
    free(shape);
}

static void add_shards(Fixture *fixture, ShardTensor tensor, const void *data)
{
    for (int first = 0; first < ROWS; first += SHARD_ROWS) {
        add_shard(fixture, tensor, first / SHARD_ROWS, MIN(SHARD_ROWS, ROWS - first),
                  (const char *)data + first * tensor.row_bytes);
    }
}

static const ShardTensor F32_ROWS = {"weight", "F32", WIDTH, 4 * (size_t)WIDTH};
static const ShardTensor BF16_ROWS = {"weight", "BF16", WIDTH, 2 * (size_t)WIDTH};
static const ShardTensor F16_ROWS = {"weight", "F16", WIDTH, 2 * (size_t)WIDTH};
static const ShardTensor FP8_ROWS = {"weight", "F8_E4M3", WIDTH, WIDTH};
static const ShardTensor FP4_ROWS = {"weight", "U8", WIDTH / 2, WIDTH / 2};
static const ShardTensor FP4_SCALES = {"weight_scale", "F8_E4M3", WIDTH / 16, WIDTH / 16};

static float any_e4m3(uint8_t byte)
{
    int exponent = byte >> 3 & 15;
    int fraction = byte & 7;
    float magnitude = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    magnitude = (byte & 0x7F) == 0x7F ? NAN : magnitude;
    return byte & 0x80 ? -magnitude : magnitude;
}

/* Reads after the checkpoint has closed, in both output formats. */
static void assert_rows(Fixture *fixture, const float *expected)
{
    Checkpoint *checkpoint = open_written(fixture);
    RowTable *wide =
        row_table_open(checkpoint, &(RowTableSpec){"t", ROWS, WIDTH, FORMAT_F32}, &fixture->error);
    assert_ok(wide && checkpoint_check_all_used(checkpoint, &fixture->error), fixture->error);
    RowTable *narrow =
        row_table_open(checkpoint, &(RowTableSpec){"t", 1, WIDTH, FORMAT_BF16}, &fixture->error);
    assert_ok(narrow, fixture->error);
    checkpoint_close(checkpoint);

    int64_t rows[READ_ROWS];
    for (int i = 0; i < READ_ROWS; i++) {
        rows[i] = (int64_t)(random_at(2, i) % ROWS);
    }
    float *floats = memory_new(READ_ROWS * WIDTH, sizeof *floats);
    uint16_t *halves = memory_new(READ_ROWS * WIDTH, sizeof *halves);
    row_table_read(wide, rows, READ_ROWS, floats);
    row_table_read(narrow, rows, READ_ROWS, halves);
    for (int i = 0; i < READ_ROWS * WIDTH; i++) {
        float value = expected[rows[i / WIDTH] * WIDTH + i % WIDTH];
        value = isfinite(value) ? value : 0;
        assert_int_equal(float_to_bits(floats[i]), float_to_bits(value));
        assert_int_equal(halves[i], bf16_from_float(value));
    }
    free(floats);
    free(halves);
    row_table_close(wide);
    row_table_close(narrow);
}

/* The bytes are random, so they include NaNs, infinities and negative scales. */
static void any_bytes_read_as_finite_values(void **state)
{
    Fixture *fixture = *state;
    uint8_t bytes[ROWS * WIDTH * 4];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = i % 37 < 2 ? 0xFF : (uint8_t)random_at(1, i);
    }
    const float scale = 0.3F;
    float expected[ROWS * WIDTH];

    const ShardTensor *plain[] = {
        [FORMAT_F32] = &F32_ROWS, [FORMAT_BF16] = &BF16_ROWS, [FORMAT_F16] = &F16_ROWS};
    for (Format format = 0; format < COUNT_OF(plain); format++) {
        StoredRows stored = {format, ROWS, WIDTH, bytes, .global_scale = 1};
        for (int i = 0; i < ROWS * WIDTH; i++) {
            expected[i] = stored_element(&stored, i / WIDTH, i % WIDTH);
        }
        add_shards(fixture, *plain[format], bytes);
        assert_rows(fixture, expected);
    }

    for (int i = 0; i < ROWS * WIDTH; i++) {
        expected[i] = any_e4m3(bytes[i]) * scale;
    }
    add_shards(fixture, FP8_ROWS, bytes);
    tensor_file_add(&fixture->file, "t.weight_scale", "F32", "[1]", &scale, sizeof scale);
    assert_rows(fixture, expected);

    const uint8_t *scales = bytes + ROWS * WIDTH;
    for (int i = 0; i < ROWS * WIDTH; i++) {
        expected[i] = e2m1_to_float(fp4_code_at(bytes, i)) * any_e4m3(scales[i / 16]) * scale;
    }
    add_shards(fixture, FP4_ROWS, bytes);
    add_shards(fixture, FP4_SCALES, scales);
    tensor_file_add(&fixture->file, "t.weight_scale_2", "F32", "[]", &scale, sizeof scale);
    assert_rows(fixture, expected);
}

static void assert_table_refused(Fixture *fixture, const char *message)
{
    Checkpoint *checkpoint = open_written(fixture);
    RowTableSpec spec = {"t", ROWS, WIDTH, FORMAT_F32};
    assert_null(row_table_open(checkpoint, &spec, &fixture->error));
    assert_error_mentions(fixture->error, message);
    checkpoint_close(checkpoint);
}

static void faulty_tables_are_refused(void **state)
{
    Fixture *fixture = *state;
    static const struct {
        int rows[3]; /* of each shard; negative if it is absent */
        const char *message;
    } SHARDS[] = {
        {{-1, 5, 3}, "t.shard_0.weight is missing"},  {{5, -1, 3}, "t.shard_1.weight is missing"},
        {{5, 5, -1}, "t.shard_2.weight is missing"},  {{5, 5, 2}, "a table of 12 rows"},
        {{5, 3, 5}, "t.shard_2.weight has 5 rows"},   {{5, 8, -1}, "t.shard_1.weight has 8 rows"},
        {{0, 13, -1}, "t.shard_0.weight has 0 rows"},
    };
    for (size_t i = 0; i < COUNT_OF(SHARDS); i++) {
        for (int shard = 0; shard < 3; shard++) {
            if (SHARDS[i].rows[shard] >= 0) {
                add_shard(fixture, BF16_ROWS, shard, SHARDS[i].rows[shard], NULL);
            }
        }
        assert_table_refused(fixture, SHARDS[i].message);
    }

    add_shard(fixture, F32_ROWS, 0, 7, NULL);
    add_shard(fixture, BF16_ROWS, 1, 6, NULL);
    assert_table_refused(fixture, "t.shard_1.weight is BF16");
    add_shard(fixture, (ShardTensor){"weight", "F32", 1, 4}, 0, ROWS, NULL);
    assert_table_refused(fixture, "implies [13, 48]");
    add_shard(fixture, (ShardTensor){"weight", "I8", WIDTH, WIDTH}, 0, ROWS, NULL);
    assert_table_refused(fixture, "is I8");
    add_shard(fixture, FP8_ROWS, 0, ROWS, NULL);
    assert_table_refused(fixture, "t.weight_scale is missing");
    add_shard(fixture, FP8_ROWS, 0, ROWS, NULL);
    tensor_file_add(&fixture->file, "t.weight_scale", "F32", "[1]", &(float){NAN}, 4);
    assert_table_refused(fixture, "one finite number");
    add_shard(fixture, FP4_ROWS, 0, ROWS, NULL);
    add_shard(fixture, FP4_SCALES, 0, ROWS - 1, NULL);
    assert_table_refused(fixture, "weight_scale has the shape [12, 3]");
}

/* One head for 2-grams and one for 3-grams. A row is one number: its own index. */
static bool open_hashed(Fixture *fixture, HostTable *table, const int64_t constants[7])
{
    float rows[ROWS];
    for (int row = 0; row < ROWS; row++) {
        rows[row] = (float)row;
    }
    TensorFile *file = &fixture->file;
    tensor_file_add(file, "t.weight", "F32", "[13, 1]", rows, sizeof rows);
    tensor_file_add(file, "h.layer_multipliers", "I64", "[3]", constants, 24);
    tensor_file_add(file, "h.ngram_heads_vocab_sizes", "I64", "[2]", constants + 3, 16);
    tensor_file_add(file, "h.ngram_heads_offsets", "I64", "[2]", constants + 5, 16);
    Checkpoint *checkpoint = open_written(fixture);
    *table = (HostTable){
        .module = "t", .constants = "h", .width = 1, .heads = 2, .longest = 3, .end_token = END};
    bool ok = host_table_open(table, checkpoint, FORMAT_F32, &fixture->error);
    checkpoint_close(checkpoint);
    return ok;
}

static void look_up(const HostTable *table, const int32_t (*tokens)[LOOKUP_MAX_HISTORY], int count,
                    float (*found)[2])
{
    LookupOp op = host_table_lookup(table, (PagedLog){0}, (Rows){found, 2, FORMAT_F32});
    op.fill(op.table, &(LookupRequest){.tokens = tokens, .count = count, .output = op.output});
}

static void history_stops_at_the_end_token(void **state)
{
    Fixture *fixture = *state;
    HostTable table;
    assert_ok(open_hashed(fixture, &table, (int64_t[]){1, 16, 256, 5, 7, 0, 6}), fixture->error);
    static const int32_t TOKENS[][LOOKUP_MAX_HISTORY] = {
        {1, 2, 3, 4}, {1, 2, NONE, NONE}, {1, NONE, NONE, NONE}, {1, END, 3, 4}, {END, 2, 3, 4}};
    static const int MIXED[] = {0x321, 0x921, 0x991, 0x991, 0x329};
    float found[COUNT_OF(TOKENS)][2];
    look_up(&table, TOKENS, COUNT_OF(TOKENS), found);
    for (size_t i = 0; i < COUNT_OF(TOKENS); i++) {
        assert_int_equal((int)found[i][0], MIXED[i] % 0x100 % 5);
        assert_int_equal((int)found[i][1], 6 + MIXED[i] % 7);
    }
    row_table_close(table.rows);
}

static void any_hash_is_refused_or_stays_in_the_table(void **state)
{
    Fixture *fixture = *state;
    static const int64_t VALUES[] = {INT64_MIN, -1, 0, 1, 2, 3, 5, 6, 7, ROWS, INT64_MAX};
    Random random = {.seed = 3};
    int opened = 0;
    for (int round = 0; round < 400; round++) {
        int64_t constants[7];
        for (size_t i = 0; i < COUNT_OF(constants); i++) {
            constants[i] = i < 3 ? (int64_t)random_next(&random)
                                 : VALUES[random_below(&random, COUNT_OF(VALUES))];
        }
        HostTable table;
        if (!open_hashed(fixture, &table, constants)) {
            assert_error_mentions(fixture->error, "ngram_heads_offsets");
            continue;
        }
        const int32_t tokens[1][LOOKUP_MAX_HISTORY] = {{round, 7, 1 << 20, 0}};
        float found[1][2];
        look_up(&table, tokens, 1, found);
        for (int head = 0; head < 2; head++) {
            int64_t row = (int64_t)found[0][head] - constants[5 + head];
            assert_true(row >= 0 && row < constants[3 + head]);
        }
        row_table_close(table.rows);
        opened++;
    }
    assert_true(opened >= 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(any_bytes_read_as_finite_values, set_up, tear_down),
        cmocka_unit_test_setup_teardown(faulty_tables_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(history_stops_at_the_end_token, set_up, tear_down),
        cmocka_unit_test_setup_teardown(any_hash_is_refused_or_stays_in_the_table, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
