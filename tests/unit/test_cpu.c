/* What only the CPU back end has, and `nybble check` therefore leaves out. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/device.h"
#include "kernels/host_device.h"
#include "kernels/random_rows.h"
#include "support/one_step.h"
#include "support/testing.h"

enum {
    WIDTH = MATRIX_COLUMN_UNIT,
};

static Device *open_device(DeviceOptions options)
{
    Error error;
    Device *device = device_open(&options, &error);
    assert_ok(device, error);
    return device;
}

static Matrix *create(Device *device, MatrixShape shape)
{
    Error error;
    Matrix *matrix = device->methods->matrix_create(device, &shape, &error);
    assert_ok(matrix, error);
    return matrix;
}

static float *random_floats(size_t count)
{
    float *values = memory_new(count, sizeof *values);
    Random random = {.seed = count};
    for (size_t i = 0; i < count; i++) {
        values[i] = 2.0F * random_signed(&random);
    }
    return values;
}

/* One step: a single prompt, or a generated row each of as many sequences. */
static StepResult run_rows(Device *device, Program program, int rows, bool generated)
{
    int run = generated ? 1 : rows;
    int pages = DIVIDE_UP(run, PAGE_TOKENS);
    StepCounts counts = {.rows = rows, .generated_rows = generated ? rows : 0};
    counts.positions = run;
    counts.sequences = rows / run;
    counts.pages = counts.sequences * pages;
    Step *step = memory_new(1, step_layout(counts).bytes);
    *step = step_layout(counts);
    for (int i = 0; i < counts.sequences; i++) {
        step_sequences(step)[i] = (StepSequence){i, i * run, run, .first_page = i * pages};
    }
    for (int row = 0; row < rows; row++) {
        step_rows(step)[row] = (StepRow){.position = row % run, .sequence = row / run};
    }
    for (int page = 0; page < counts.pages; page++) {
        step_pages(step)[page] = page;
    }
    Error error;
    StepResult result = {0};
    const DeviceMethods *methods = device->methods;
    assert_ok(methods->plan(device, program, counts, &error) && methods->prepare(device, &error) &&
                  methods->submit(device, step, &error) && methods->wait(device, &result, &error),
              error);
    free(step);
    return result;
}

static void assert_all_near(float *got, float *want, int count, double tolerance)
{
    for (int i = 0; i < count; i++) {
        assert_near(got[i], want[i], tolerance);
    }
    free(got);
    free(want);
}

static void run_attention(Device *device, const void *op)
{
    device->ops->attention(device, op);
}

/* Its queries are zeros, so all groups tie, and the first `budget` are chosen. */
static Indexer tied_indexer(const Device *device, int width, int rows, int budget)
{
    PoolShape shape = {.ratio = INDEX_GROUP, .width = width};
    size_t page = pool_page_bytes(shape, device->cache_format);
    float *columns = memory_new((size_t)rows * 2 * width, sizeof(float));
    return (Indexer){
        .heads = budget > 0,
        .budget = budget,
        .queries = {columns, 2 * width},
        .keys = {.shape = shape,
                 .values = {columns + width, 2 * width},
                 .rows = {memory_new(DIVIDE_UP(rows, PAGE_TOKENS), page), page},
                 .ring = {memory_new(1, pool_ring_bytes(shape, FORMAT_F32))}},
    };
}

/* The cache is exactly as large as it must be, so that a sanitizer sees any read past it. With a
 * budget, the attention is sparse. */
static float *attend(DeviceOptions options, AttentionShape shape, int rows, int budget)
{
    Device *device = open_device(options);
    int width = shape.heads * shape.head_width;
    int qkv_width = width + 2 * shape.kv_heads * shape.head_width;
    size_t page = attention_page_bytes(shape, device->cache_format);
    size_t cache_bytes = page * DIVIDE_UP(rows, PAGE_TOKENS);
    float *vector = random_floats(shape.head_width);
    AttentionOp op = {
        .shape = shape,
        .qkv = {random_floats((size_t)rows * qkv_width), qkv_width, FORMAT_F32},
        .indexer = tied_indexer(device, ROUND_UP(shape.head_width, 16), rows, budget),
        .query_norm = {vector, 1e-6F},
        .rope = {vector, shape.head_width, .scale = 1.0F},
        .softmax_scale = 0.3F,
        .cache = {memset(memory_new(1, cache_bytes), 0xFF, cache_bytes), page},
        .output = {random_floats((size_t)rows * width), width, FORMAT_F32},
    };
    run_rows(device, (Program){run_attention, &op}, rows, false);
    free(op.indexer.queries.data);
    free(op.indexer.keys.rows.base);
    free(op.indexer.keys.ring.base);
    free(op.cache.base);
    free(op.qkv.data);
    free(vector);
    device_close(device);
    return op.output.data;
}

static void heads_need_not_be_whole_panels(void **state)
{
    (void)state;
    const int rows = 2 * PAGE_TOKENS;
    const AttentionShape shapes[] = {{4, 2, 6, 6}, {3, 1, 44, 44}, {100, 1, 2, 2}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        for (int mode = 0; mode < 3; mode++) {
            DeviceOptions cpu = {DEVICE_CPU, 3, .float32 = mode == 1, .portable = mode == 2};
            for (int budget = 0; budget <= 20; budget += 20) {
                assert_all_near(
                    attend(cpu, shapes[i], rows, budget),
                    attend((DeviceOptions){.kind = DEVICE_REFERENCE}, shapes[i], rows, budget),
                    rows * shapes[i].heads * shapes[i].head_width, cpu.float32 ? 1e-5 : 5e-3);
            }
        }
    }
}

static void run_moe(Device *device, const void *op)
{
    device->ops->moe(device, op);
}

/* Unlike matrix_randomize(), the same on every device. All parts are of one size. */
static void write_random(Device *device, Matrix *matrix, Random *random)
{
    const MatrixShape *shape = &matrix->shape;
    RandomRows rows = random_rows_new(shape->format, shape->part_rows[0], shape->columns);
    for (int i = 0; i < shape->experts * shape->part_count; i++) {
        random_rows_fill(&rows, random, 0.1F);
        MatrixPiece piece = {i / shape->part_count, i % shape->part_count, 0, rows.stored};
        Error error;
        assert_ok(device->methods->matrix_write(device, matrix, &piece, &error), error);
    }
    random_rows_free(&rows);
}

static float *mix_experts(DeviceOptions options, int rows, int experts)
{
    Device *device = open_device(options);
    Matrix *matrices[] = {
        create(device, (MatrixShape){FORMAT_F32, 1, WIDTH, 1, {experts}, .gated = false}),
        create(device,
               (MatrixShape){FORMAT_BF16, experts, WIDTH, 2, {WIDTH, WIDTH}, .gated = true}),
        create(device, (MatrixShape){FORMAT_BF16, experts, WIDTH, 1, {WIDTH}, .gated = false}),
    };
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        write_random(device, matrices[i], &(Random){.seed = i});
    }
    float *weight = random_floats(WIDTH);
    Rows residual = {random_floats((size_t)rows * WIDTH), WIDTH, FORMAT_F32};
    MoeOp op = {
        .input = {residual, {weight, 1e-6F}},
        .router = matrices[0],
        .top_k = 2,
        .gate_up = matrices[1],
        .down = matrices[2],
        .output = {residual, .add = true},
    };
    assert_int_equal(run_rows(device, (Program){run_moe, &op}, rows, true).routed_experts, experts);
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        device->methods->matrix_destroy(device, matrices[i]);
    }
    free(weight);
    device_close(device);
    return residual.data;
}

static void experts_take_more_rows_than_a_slab(void **state)
{
    (void)state;
    const int rows = 530;
    const int experts = 5;
    assert_all_near(mix_experts((DeviceOptions){.kind = DEVICE_CPU, .threads = 3}, rows, experts),
                    mix_experts((DeviceOptions){.kind = DEVICE_REFERENCE}, rows, experts),
                    rows * WIDTH, 1e-5);
}

static void run_linear(Device *device, const void *op)
{
    device->ops->linear(device, op);
}

/* One thread's first task has more strips than can be joined, and the last panel has no partner. */
static void a_lone_row_of_many_outputs_has_the_bits_of_a_batch(void **state)
{
    (void)state;
    const int outputs = 1300 * 16 + 5;
    Device *device = open_device((DeviceOptions){.kind = DEVICE_CPU, .threads = 1});
    float *inputs = random_floats((size_t)2 * WIDTH);
    float *bias = random_floats(outputs);
    for (Format format = FORMAT_F32; format < FORMAT_COUNT; format++) {
        Matrix *matrix =
            create(device, (MatrixShape){format, 1, WIDTH, 1, {outputs}, .gated = false});
        Error error;
        assert_ok(device->methods->matrix_randomize(device, matrix, 7, 0.1F, &error), error);
        float *results[2];
        for (int rows = 1; rows <= 2; rows++) {
            results[rows - 1] = memory_new((size_t)rows * outputs, sizeof(float));
            LinearOp op = {
                .input.rows = {inputs, WIDTH, FORMAT_F32},
                .matrix = matrix,
                .bias = bias,
                .output.rows = {results[rows - 1], outputs, FORMAT_F32},
            };
            run_rows(device, (Program){run_linear, &op}, rows, true);
        }
        assert_all_near(results[0], results[1], outputs, 0);
        device->methods->matrix_destroy(device, matrix);
    }
    free(inputs);
    free(bias);
    device_close(device);
}

/* The likeliest tokens are the first and the last of each thread's stretch. */
static void threads_that_share_a_draw_choose_as_the_reference_does(void **state)
{
    (void)state;
    enum {
        STRETCH = 4500,
        THREADS = 3,
        VOCABULARY = THREADS * STRETCH,
    };
    float *logits = random_floats(VOCABULARY);
    for (int first = 0; first < VOCABULARY; first += STRETCH) {
        logits[first] = logits[first + STRETCH - 1] = logf(VOCABULARY);
    }
    SampleOp op = {.logits = one_step_rows(logits, VOCABULARY)};
    OneOfEach ops = {.sample = &op};
    Device *cpu = open_device((DeviceOptions){.kind = DEVICE_CPU, .threads = THREADS});
    Device *reference = open_device((DeviceOptions){.kind = DEVICE_REFERENCE});
    one_step_plan(cpu, &ops);
    one_step_plan(reference, &ops);
    StepSample sample = {
        .target = STEP_NO_TARGET,
        .top_logprobs = STEP_NO_LOGPROBS,
        .temperature = 1.0F,
        .top_p = 1.0F,
        .repetition_penalty = 1.0F,
    };
    OneStep step = {.rows = 1, .samples = &sample, .sample_count = 1};
    for (; sample.seed < 100; sample.seed++) {
        assert_int_equal(one_step_run(cpu, step).outcomes[0].chosen.token,
                         one_step_run(reference, step).outcomes[0].chosen.token);
    }
    device_close(cpu);
    device_close(reference);
    free(logits);
}

static void random_weights_have_the_deviation_asked_for(void **state)
{
    (void)state;
    const int outputs = 500;
    const int count = outputs * WIDTH;
    const float deviation = 0.02F;
    Device *device = open_device((DeviceOptions){.kind = DEVICE_CPU, .threads = 3});
    float *identity = memory_new((size_t)WIDTH * WIDTH, sizeof *identity);
    float *weights = memory_new(count, sizeof *weights);
    for (int i = 0; i < WIDTH; i++) {
        identity[i * WIDTH + i] = 1.0F;
    }
    for (Format format = FORMAT_F32; format < FORMAT_COUNT; format++) {
        Matrix *matrix =
            create(device, (MatrixShape){format, 1, WIDTH, 1, {outputs}, .gated = false});
        Error error;
        assert_ok(device->methods->matrix_randomize(device, matrix, 7, deviation, &error), error);
        LinearOp op = {
            .input.rows = {identity, WIDTH, FORMAT_F32},
            .matrix = matrix,
            .output.rows = {weights, outputs, FORMAT_F32},
        };
        run_rows(device, (Program){run_linear, &op}, WIDTH, false);
        double sum = 0.0;
        double squares = 0.0;
        for (int i = 0; i < count; i++) {
            sum += weights[i];
            squares += weights[i] * weights[i];
        }
        assert_near(sum / count, 0.0, 0.03 * deviation);
        assert_near(sqrt(squares / count), deviation, 0.03 * deviation);
        device->methods->matrix_destroy(device, matrix);
    }
    free(identity);
    free(weights);
    device_close(device);
}

static void fp4_stays_small_and_its_memory_comes_back(void **state)
{
    (void)state;
    Device *device = open_device((DeviceOptions){.kind = DEVICE_CPU, .threads = 1});
    const int columns = 2048;
    Matrix *matrices[30]; /* the first ones fill several shared blocks; the last have their own */
    for (int i = 0; i < (int)COUNT_OF(matrices); i++) {
        int rows = 4096 + 128 * i;
        Format format = i % 2 ? FORMAT_NVFP4 : FORMAT_MXFP4;
        matrices[i] = create(device, (MatrixShape){format, 1, columns, 1, {rows}, .gated = false});
        assert_near(8.0 * matrices[i]->bytes / rows / columns, i % 2 ? 4.5 : 4.25, 0.01);
    }
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        assert_true(host_device(device)->allocated > 0);
        device->methods->matrix_destroy(device, matrices[i * 7 % COUNT_OF(matrices)]);
    }
    assert_int_equal(host_device(device)->allocated, 0);
    device_close(device);
}

static Digest identity_of(DeviceOptions options)
{
    options.kind = DEVICE_CPU;
    Device *device = open_device(options);
    Digest identity = device_identity(device);
    device_close(device);
    return identity;
}

static void identity_follows_the_arithmetic_and_not_the_threads(void **state)
{
    (void)state;
    Digest usual = identity_of((DeviceOptions){.threads = 1});
    Digest threaded = identity_of((DeviceOptions){.threads = 2});
    Digest exact = identity_of((DeviceOptions){.threads = 1, .float32 = true});
    assert_true(digest_equal(&usual, &threaded));
    assert_false(digest_equal(&usual, &exact));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heads_need_not_be_whole_panels),
        cmocka_unit_test(experts_take_more_rows_than_a_slab),
        cmocka_unit_test(a_lone_row_of_many_outputs_has_the_bits_of_a_batch),
        cmocka_unit_test(threads_that_share_a_draw_choose_as_the_reference_does),
        cmocka_unit_test(random_weights_have_the_deviation_asked_for),
        cmocka_unit_test(fp4_stays_small_and_its_memory_comes_back),
        cmocka_unit_test(identity_follows_the_arithmetic_and_not_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
