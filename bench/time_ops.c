/* Times the routed MoE op and a dense FP4 linear at a shape's sizes, and prints JSON.
 *
 * A step calls one op many times, on weight sets that take turns, so that no cache holds them.
 * Steps run as the engine's do: generated rows from a graph, prompt rows launch by launch.
 * bench/compare_pytorch.py runs this, and puts its peers beside it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "engine/runtime.h"
#include "kernels/device.h"
#include "model/config.h"
#include "model/load_dummy.h"

#define USAGE                                                                             \
    "usage: time_ops [--mxfp4] [--csf] [--prefill-8 | --prefill-4] [--portable-kernels] " \
    "CONFIG.json auto|cpu|cuda TOKENS..."
#define TIMED_SECONDS 0.1
#define NORM_EPSILON 1e-6F
#define INPUT_SCALE (8.0F / (6 * 448))

enum {
    MAX_GENERATED_ROWS = 256, /* more tokens than this are a prompt */
    MAX_TOKENS = 1 << 16,
    ROTATED_BYTES = 256 << 20, /* that one token reads before it meets the same weights again */
    MAX_SETS = 64,
    MIN_CALLS = 96, /* in a step, so that the cost of the step itself vanishes */
    MIN_STEPS = 2,
};

typedef struct {
    int hidden;
    int queries;
    int keys;
    int experts;
    int top_k;
    int expert_width;
    bool renormalize;
} Sizes;

/* One op, with several sets of weights. */
typedef struct {
    const char *name;
    bool routed;
    MoeOp moes[MAX_SETS];
    LinearOp linears[MAX_SETS];
    int sets;
    int calls; /* in a step */
    Rows output;
} Subject;

/* The device, with what must be released before it closes. */
typedef struct {
    Device *device;
    Format format;
    Narrowing narrowing;
    bool csf;
    bool portable;
    Random random;
    Matrix *matrices[4 * MAX_SETS];
    int matrix_count;
    void *blocks[8];
    int block_count;
} Bench;

/* Every failure ends the program. */
static void require(bool ok, const Error *error)
{
    if (!ok) {
        fprintf(stderr, "error: %s\n", error->message);
        exit(EXIT_FAILURE);
    }
}

static Sizes read_sizes(const char *path)
{
    Error error = {0};
    Json *json = json_read_file(path, &error);
    require(json, &error);
    Config config = config_begin(json, &error);
    int head = config_multiple(&config, "head_dim", 128, MATRIX_ROW_UNIT, 1024);
    Sizes sizes = {
        .hidden = config_width(&config, "hidden_size", 2048),
        .queries = head * config_int(&config, "num_attention_heads", 32, 1, 512),
        .keys = head * config_int(&config, "num_key_value_heads", 4, 1, 512),
        .experts = config_int(&config, "num_experts", 0, 1, MOE_MAX_EXPERTS),
        .top_k = config_int(&config, "num_experts_per_tok", 8, 1, MOE_MAX_TOP_K),
        .expert_width = config_width(&config, "moe_intermediate_size", 768),
        .renormalize = config_bool(&config, "norm_topk_prob", false),
    };
    if (sizes.experts < sizes.top_k) {
        config_refuse(&config, "num_experts must be at least num_experts_per_tok");
    }
    require(!config_failed(&config) || error_prefix(&error, "%s", path), &error);
    json_object_put(json);
    return sizes;
}

/* ---- Weights and rows ---- */

static const Matrix *random_matrix(Bench *bench, MatrixShape shape)
{
    Error error = {0};
    Device *device = bench->device;
    Matrix *matrix = device->methods->matrix_create(device, &shape, &error);
    float deviation = 1 / sqrtf((float)shape.columns);
    require(matrix && device->methods->matrix_randomize(device, matrix, random_next(&bench->random),
                                                        deviation, &error),
            &error);
    bench->matrices[bench->matrix_count++] = matrix;
    return matrix;
}

static Rows random_rows(Bench *bench, int count, int width, Format format)
{
    size_t elements = (size_t)count * (size_t)width;
    size_t bytes = format_value_bytes(format, elements);
    void *values = memory_new(bytes, 1);
    for (size_t i = 0; i < elements; i++) {
        float value = random_signed(&bench->random);
        if (format == FORMAT_F32) {
            ((float *)values)[i] = value;
        } else {
            ((uint16_t *)values)[i] = bf16_from_float(value);
        }
    }
    Error error = {0};
    Device *device = bench->device;
    void *data = device->methods->allocate(device, bytes, &error);
    require(data && device->methods->upload(device, data, values, bytes, &error), &error);
    free(values);
    bench->blocks[bench->block_count++] = data;
    return (Rows){data, width, format};
}

static Rows zero_rows(Bench *bench, int count, int width, Format format)
{
    Error error = {0};
    size_t bytes = format_value_bytes(format, (size_t)count * (size_t)width);
    void *data = bench->device->methods->allocate(bench->device, bytes, &error);
    require(data, &error);
    bench->blocks[bench->block_count++] = data;
    return (Rows){data, width, format};
}

static const float *input_scales(Bench *bench, int experts)
{
    float scales[MOE_MAX_EXPERTS];
    for (int i = 0; i < experts; i++) {
        scales[i] = INPUT_SCALE;
    }
    Error error = {0};
    float *data = zero_rows(bench, 1, experts, FORMAT_F32).data;
    require(
        bench->device->methods->upload(bench->device, data, scales, experts * sizeof *data, &error),
        &error);
    return data;
}

static bool needs_another_set(const Subject *subject, size_t bytes_a_token)
{
    return subject->sets < MAX_SETS && subject->sets * bytes_a_token < ROTATED_BYTES;
}

/* As in a layer, but the sum is added to other rows, so that the input stays as it is. */
static Subject make_moe(Bench *bench, const Sizes *sizes, int rows)
{
    int hidden = sizes->hidden;
    int width = sizes->expert_width;
    MatrixShape router = {FORMAT_BF16, 1, hidden, 1, {sizes->experts}, .gated = false};
    MatrixShape gate_up = {bench->format, sizes->experts, hidden, 2, {width, width}, .gated = true};
    MatrixShape down = {bench->format, sizes->experts, width, 1, {hidden}, .gated = false};
    if (bench->csf) {
        load_dummy_compress(&gate_up);
        load_dummy_compress(&down);
    }
    Subject subject = {.name = "moe", .routed = true};
    subject.output = zero_rows(bench, rows, hidden, FORMAT_F32);
    MoeOp op = {
        .input.rows = random_rows(bench, rows, hidden, FORMAT_F32),
        .input.norm = {random_rows(bench, 1, hidden, FORMAT_F32).data, NORM_EPSILON},
        .top_k = sizes->top_k,
        .renormalize = sizes->renormalize,
        .output = {.rows = subject.output, .add = true},
        .narrowing = bench->narrowing,
        .down_input_scales = input_scales(bench, sizes->experts),
    };
    size_t expert_bytes = 0;
    do {
        op.router = random_matrix(bench, router);
        op.gate_up = random_matrix(bench, gate_up);
        op.down = random_matrix(bench, down);
        subject.moes[subject.sets++] = op;
        expert_bytes = (op.gate_up->bytes + op.down->bytes) / sizes->experts;
    } while (needs_another_set(&subject, sizes->top_k * expert_bytes));
    return subject;
}

/* The product alone: attention's queries, keys and values, with no norm in front. */
static Subject make_linear(Bench *bench, const Sizes *sizes, int rows)
{
    Format format = bench->device->activation_format;
    MatrixShape qkv = {
        bench->format,  1, sizes->hidden, 3, {sizes->queries, sizes->keys, sizes->keys},
        .gated = false,
    };
    Subject subject = {.name = "linear"};
    subject.output = zero_rows(bench, rows, matrix_rows(&qkv), format);
    LinearOp op = {
        .input.rows = random_rows(bench, rows, sizes->hidden, format),
        .output.rows = subject.output,
        .narrowing = bench->narrowing,
    };
    do {
        op.matrix = random_matrix(bench, qkv);
        subject.linears[subject.sets++] = op;
    } while (needs_another_set(&subject, op.matrix->bytes));
    return subject;
}

static void release_all(Bench *bench)
{
    Device *device = bench->device;
    while (bench->matrix_count > 0) {
        device->methods->matrix_destroy(device, bench->matrices[--bench->matrix_count]);
    }
    while (bench->block_count > 0) {
        device->methods->release(device, bench->blocks[--bench->block_count]);
    }
}

/* ---- Steps ---- */

static void call_ops(Device *device, const void *context)
{
    const Subject *subject = context;
    for (int call = 0; call < subject->calls; call++) {
        if (subject->routed) {
            device->ops->moe(device, &subject->moes[call % subject->sets]);
        } else {
            device->ops->linear(device, &subject->linears[call % subject->sets]);
        }
    }
}

/* A generated row for each of many sequences, or one prompt. Neither op reads a page. */
static Step *make_step(int tokens)
{
    bool generated = tokens <= MAX_GENERATED_ROWS;
    int run = generated ? 1 : tokens;
    Step header = step_layout((StepCounts){
        .rows = tokens,
        .generated_rows = generated ? tokens : 0,
        .sequences = tokens / run,
        .pages = DIVIDE_UP(run, PAGE_TOKENS),
    });
    Step *step = memory_new(header.bytes, 1);
    *step = header;
    for (int i = 0; i < header.counts.sequences; i++) {
        step_sequences(step)[i] = (StepSequence){.slot = i, .first_row = i * run, .row_count = run};
    }
    for (int row = 0; row < tokens; row++) {
        step_rows(step)[row] = (StepRow){.position = row % run, .sequence = row / run};
    }
    return step;
}

/* Keeps the device's queue full. Returns the seconds that a step took. */
static double run_steps(Device *device, const Step *step, int count, StepResult *result)
{
    Error error = {0};
    double began = clock_seconds();
    int submitted = 0;
    for (int done = 0; done < count; done++) {
        for (; submitted < MIN(count, done + device->steps_in_flight); submitted++) {
            require(device->methods->submit(device, step, &error), &error);
        }
        require(device->methods->wait(device, result, &error), &error);
    }
    return (clock_seconds() - began) / count;
}

/* An op that did nothing, or that worked on infinities, would give a time that means nothing. */
static void check_row(Device *device, const Subject *subject, int row)
{
    Error error = {0};
    Rows rows = subject->output;
    size_t bytes = format_value_bytes(rows.format, rows.width);
    void *values = memory_new(bytes, 1);
    require(
        device->methods->download(device, values, (char *)rows.data + row * bytes, bytes, &error),
        &error);
    float size = 0;
    for (int i = 0; i < rows.width; i++) {
        size += fabsf(rows.format == FORMAT_F32 ? ((float *)values)[i]
                                                : bf16_to_float(((uint16_t *)values)[i]));
    }
    free(values);
    require(isnormal(size) ||
                error_set(&error, ERROR_SYSTEM, "row %d of the %s op has a size of %g", row,
                          subject->name, size),
            &error);
}

static Json *time_tokens(Device *device, const Subject *subject, int tokens)
{
    Step *step = make_step(tokens);
    StepResult result = {0};
    run_steps(device, step, 1, &result); /* kernels load when first used */
    double step_seconds = run_steps(device, step, 1, &result);
    int steps = MAX(MIN_STEPS, (int)(TIMED_SECONDS / step_seconds));
    double microseconds = 1e6 * run_steps(device, step, steps, &result) / subject->calls;
    free(step);
    check_row(device, subject, tokens - 1);

    Json *timing = json_object_new_object();
    json_object_object_add(timing, "op", json_object_new_string(subject->name));
    json_object_object_add(timing, "tokens", json_object_new_int(tokens));
    json_object_object_add(timing, "microseconds", json_object_new_double(microseconds));
    json_object_object_add(timing, "weight_sets", json_object_new_int(subject->sets));
    if (result.routed_experts > 0) {
        double experts = (double)result.routed_experts / subject->calls;
        json_object_object_add(timing, "distinct_experts", json_object_new_double(experts));
    }
    return timing;
}

static void plan(Device *device, Subject *subject, int rows)
{
    StepCounts limits = {
        .rows = rows,
        .generated_rows = MIN(rows, MAX_GENERATED_ROWS),
        .sequences = MIN(rows, MAX_GENERATED_ROWS),
        .samples = 1,
        .pages = DIVIDE_UP(rows, PAGE_TOKENS),
        .positions = rows,
    };
    subject->calls = ROUND_UP(MIN_CALLS, subject->sets);
    Error error = {0};
    require(device->methods->plan(device, (Program){call_ops, subject}, limits, &error) &&
                device->methods->prepare(device, &error),
            &error);
}

/* ---- The command ---- */

static int read_tokens(const char *text)
{
    Error error = {0};
    char *end = NULL;
    long tokens = strtol(text, &end, 10);
    require((*end == '\0' && tokens >= 1 && tokens <= MAX_TOKENS) ||
                error_set(&error, ERROR_INVALID, "TOKENS must be from 1 to %d, not '%s'",
                          MAX_TOKENS, text),
            &error);
    return (int)tokens;
}

static void read_flag(Bench *bench, const char *flag)
{
    if (strcmp(flag, "--mxfp4") == 0) {
        bench->format = FORMAT_MXFP4;
    } else if (strcmp(flag, "--csf") == 0) {
        bench->csf = true;
    } else if (strcmp(flag, "--prefill-8") == 0) {
        bench->narrowing.bits = 8;
    } else if (strcmp(flag, "--prefill-4") == 0) {
        bench->narrowing = (Narrowing){.bits = 4, .input_scale = INPUT_SCALE};
    } else {
        require(strcmp(flag, "--portable-kernels") == 0, &(Error){.message = USAGE});
        bench->portable = true;
    }
    require(bench->narrowing.bits != 4 || bench->format == FORMAT_NVFP4,
            &(Error){.message = "--prefill-4 needs NVFP4 weights: leave --mxfp4 out"});
}

static void open_device(Bench *bench, const char *name)
{
    Error error = {0};
    DeviceOptions options;
    RuntimeOptions given = {.device = name, .portable_kernels = bench->portable};
    require(runtime_device_options(&given, &options, &error), &error);
    bench->device = device_open(&options, &error);
    int bits = bench->narrowing.bits;
    require(bench->device && (bits == 0 || device_narrows(bench->device, bits, &error)), &error);
}

int main(int argc, char **argv)
{
    enum {
        FIRST_COUNT = 3
    };
    Bench bench = {.format = FORMAT_NVFP4};
    for (; argc > 1 && strncmp(argv[1], "--", 2) == 0; argc--, argv++) {
        read_flag(&bench, argv[1]);
    }
    require(argc > FIRST_COUNT, &(Error){.message = USAGE});
    Sizes sizes = read_sizes(argv[1]);
    int rows = PAGE_TOKENS;
    for (int i = FIRST_COUNT; i < argc; i++) {
        int tokens = read_tokens(argv[i]);
        rows = MAX(rows, tokens);
    }

    open_device(&bench, argv[2]);
    Subject subjects[] = {make_moe(&bench, &sizes, rows), make_linear(&bench, &sizes, rows)};
    Json *timings = json_object_new_array();
    for (Subject *subject = subjects; subject < subjects + COUNT_OF(subjects); subject++) {
        plan(bench.device, subject, rows);
        for (int i = FIRST_COUNT; i < argc; i++) {
            json_object_array_add(timings,
                                  time_tokens(bench.device, subject, read_tokens(argv[i])));
        }
    }

    Json *report = json_object_new_object();
    json_object_object_add(report, "device", json_object_new_string(bench.device->name));
    json_object_object_add(report, "timings", timings);
    puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY));
    json_object_put(report);
    release_all(&bench);
    device_close(bench.device);
    return EXIT_SUCCESS;
}
