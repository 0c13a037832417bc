#include "kernels/narrow_proof.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/narrow.h"
#include "kernels/random_rows.h"

/* Several blocks of rows, of weights and of columns, of which the last are short. */
enum {
    ROWS = 150,
    OUTPUTS = 272,
    COLUMNS = 704,
    SCALE_BYTES = 0x7F, /* all that are finite and not negative */
    SIX = 7,            /* the largest code */
};

#define INPUT_SCALE 0x1p-8F
#define TOLERANCE 1e-3F /* only the order of the sums may differ */

typedef struct {
    Matrix *matrix;
    Rows input;
    float *outputs; /* [2][ROWS][OUTPUTS]: without the narrowing, and with it */
} Proof;

static void multiply_both_ways(Device *device, const void *context)
{
    const Proof *proof = context;
    LinearOp op = {
        .input.rows = proof->input,
        .matrix = proof->matrix,
        .output.rows = {proof->outputs, OUTPUTS, FORMAT_F32},
    };
    device->ops->linear(device, &op);
    op.output.rows.data = proof->outputs + ROWS * OUTPUTS;
    op.narrowing = (Narrowing){.bits = 4, .input_scale = INPUT_SCALE};
    device->ops->linear(device, &op);
}

/* A row's scales lie within two octaves, so that every block counts. The rows cover them all. */
static uint8_t draw_scale(Random *random, int row)
{
    return (uint8_t)((row + random_next(random) % 16) % SCALE_BYTES);
}

static bool make_matrix(Device *device, Proof *proof, Random *random, Error *error)
{
    MatrixShape shape = {.format = FORMAT_NVFP4,
                         .experts = 1,
                         .columns = COLUMNS,
                         .part_count = 1,
                         .part_rows = {OUTPUTS}};
    RandomRows rows = random_rows_new(FORMAT_NVFP4, OUTPUTS, COLUMNS);
    random_rows_fill(&rows, random, 1.0F);
    for (int i = 0; i < OUTPUTS * COLUMNS / NARROW_BLOCK; i++) {
        rows.scales[i] = draw_scale(random, i / (COLUMNS / NARROW_BLOCK));
    }
    proof->matrix = device->methods->matrix_create(device, &shape, error);
    bool ok = proof->matrix &&
              device->methods->matrix_write(device, proof->matrix,
                                            &(MatrixPiece){.stored = rows.stored}, error);
    random_rows_free(&rows);
    return ok;
}

/* Each block has a 6, so rounding finds its scale again. */
static bool make_input(Device *device, Proof *proof, Random *random, Error *error)
{
    Format format = device->activation_format;
    size_t bytes = format_value_bytes(format, (size_t)ROWS * COLUMNS);
    void *values = memory_new(bytes, 1);
    float step = 0;
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        unsigned code = random_next(random) % 16;
        if (i % NARROW_BLOCK == 0) {
            step = e4m3_to_float(draw_scale(random, i / COLUMNS)) * INPUT_SCALE;
            code |= SIX;
        }
        if (format == FORMAT_F32) {
            ((float *)values)[i] = e2m1_to_float(code) * step;
        } else {
            ((uint16_t *)values)[i] = bf16_from_float(e2m1_to_float(code) * step);
        }
    }
    proof->input = (Rows){device->methods->allocate(device, bytes, error), COLUMNS, format};
    bool ok = proof->input.data &&
              device->methods->upload(device, proof->input.data, values, bytes, error);
    free(values);
    return ok;
}

static bool run_step(Device *device, const Proof *proof, Error *error)
{
    StepCounts counts = {.rows = ROWS, .sequences = 1, .pages = DIVIDE_UP(ROWS, PAGE_TOKENS)};
    Step *step = memory_new(step_layout(counts).bytes, 1);
    *step = step_layout(counts);
    step_sequences(step)[0].row_count = ROWS;
    for (int row = 0; row < ROWS; row++) {
        step_rows(step)[row].position = row;
    }
    StepCounts limits = counts;
    limits.generated_rows = limits.samples = 1;
    limits.positions = ROWS;
    const DeviceMethods *methods = device->methods;
    StepResult result;
    bool ok = methods->plan(device, (Program){multiply_both_ways, proof}, limits, error) &&
              methods->prepare(device, error) && methods->submit(device, step, error) &&
              methods->wait(device, &result, error);
    free(step);
    return ok;
}

/* Each output is held to those of the 8 weight rows around it, whose scales are alike. */
static bool compare(const float *wide, const float *narrow, Error *error)
{
    for (int first = 0; first < ROWS * OUTPUTS; first += 8) {
        float largest = 0;
        for (int i = first; i < first + 8; i++) {
            largest = fmaxf(largest, fabsf(wide[i]));
        }
        for (int i = first; i < first + 8; i++) {
            if (!(fabsf(narrow[i] - wide[i]) < TOLERANCE * largest)) {
                return error_set(error, ERROR_SYSTEM,
                                 "the 4-bit product failed its comparison with the 16-bit one: "
                                 "output %d of row %d is %g, not %g",
                                 i % OUTPUTS, i / OUTPUTS, narrow[i], wide[i]);
            }
        }
    }
    return true;
}

bool narrow_prove(Device *device, Error *error)
{
    const DeviceMethods *methods = device->methods;
    size_t bytes = sizeof(float) * 2 * ROWS * OUTPUTS;
    float *results = memory_new(bytes, 1);
    Random random = {.seed = 4};
    Proof proof = {.outputs = methods->allocate(device, bytes, error)};
    bool ok = proof.outputs && make_matrix(device, &proof, &random, error) &&
              make_input(device, &proof, &random, error) && run_step(device, &proof, error) &&
              methods->download(device, results, proof.outputs, bytes, error) &&
              compare(results, results + ROWS * OUTPUTS, error);
    methods->matrix_destroy(device, proof.matrix);
    methods->release(device, proof.input.data);
    methods->release(device, proof.outputs);
    free(results);
    return ok;
}
