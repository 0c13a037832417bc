/* The reference device and its matrices. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/narrow.h"
#include "kernels/random_rows.h"
#include "kernels/reference/reference.h"

enum {
    RANDOM_PIECE_ROWS = 4 * MATRIX_ROW_UNIT
};

static Matrix *matrix_create(Device *device, const MatrixShape *shape, Error *error)
{
    size_t rows = (size_t)shape->experts * (size_t)matrix_rows(shape);
    size_t elements = rows * (size_t)shape->columns;
    size_t bytes = elements * sizeof(float);
    float *weights = host_allocate(device, bytes + rows * sizeof(RowScales), error);
    if (!weights) {
        return NULL;
    }
    ReferenceMatrix *made = memory_new(1, sizeof *made);
    *made = (ReferenceMatrix){.matrix = {*shape, bytes}, .weights = weights};
    made->scales = (RowScales *)(weights + elements);
    return &made->matrix;
}

static void matrix_destroy(Device *device, Matrix *matrix)
{
    if (matrix) {
        host_release(device, ((ReferenceMatrix *)matrix)->weights);
        free(matrix);
    }
}

static bool matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error)
{
    (void)device;
    (void)error;
    const MatrixShape *shape = &matrix->shape;
    const StoredRows *stored = &piece->stored;
    assert(stored->format == shape->format && stored->columns == shape->columns);
    assert(piece->expert < shape->experts && piece->part < shape->part_count);
    assert(piece->first_row + stored->rows <= shape->part_rows[piece->part]);

    int first_row = piece->first_row;
    for (int part = 0; part < piece->part; part++) {
        first_row += shape->part_rows[part];
    }
    RowScales scales = {.global = stored->global_scale};
    if (format_is_fp4(stored->format)) {
        scales.largest = fp4_scale_to_float(stored->format, narrow_largest_scale(stored));
    }
    for (int row = 0; row < stored->rows; row++) {
        reference_scales(matrix, piece->expert)[first_row + row] = scales;
        float *weights = reference_weights(matrix, piece->expert, first_row + row);
        for (int column = 0; column < stored->columns; column++) {
            weights[column] = stored_element(stored, row, column);
        }
    }
    return true;
}

static bool matrix_randomize(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                             Error *error)
{
    const MatrixShape *shape = &matrix->shape;
    RandomRows rows = random_rows_new(shape->format, RANDOM_PIECE_ROWS, shape->columns);
    Random random = {.seed = seed};
    bool ok = true;
    for (int index = 0; ok && index < shape->experts * shape->part_count; index++) {
        MatrixPiece piece = {.expert = index / shape->part_count,
                             .part = index % shape->part_count};
        int part_rows = shape->part_rows[piece.part];
        for (; ok && piece.first_row < part_rows; piece.first_row += RANDOM_PIECE_ROWS) {
            rows.stored.rows = MIN(RANDOM_PIECE_ROWS, part_rows - piece.first_row);
            random_rows_fill(&rows, &random, deviation);
            piece.stored = rows.stored;
            ok = matrix_write(device, matrix, &piece, error);
        }
    }
    random_rows_free(&rows);
    return ok;
}

static bool measure_bandwidth(Device *device, double *bandwidth, Error *error)
{
    (void)device;
    *bandwidth = 0.0;
    return error_set(error, ERROR_INVALID,
                     "the reference back end is not for timing: use --device cpu");
}

static void close_device(Device *device)
{
    host_device_finish(host_device(device));
    free(device);
}

static const DeviceMethods methods = {
    .close = close_device,
    .memory = host_memory,
    .allocate = host_allocate,
    .release = host_release,
    .upload = host_copy,
    .download = host_copy,
    .transfer = host_transfer,
    .pin = host_pin,
    .unpin = host_unpin,
    .matrix_create = matrix_create,
    .matrix_destroy = matrix_destroy,
    .matrix_write = matrix_write,
    .matrix_randomize = matrix_randomize,
    .plan = host_plan,
    .prepare = host_prepare,
    .submit = host_submit,
    .post_masks = host_post_masks,
    .wait = host_wait,
    .narrows = host_narrows,
    .measure_bandwidth = measure_bandwidth,
};

static void read_table_row(const Matrix *table, int row, float *values)
{
    memcpy(values, reference_weights(table, 0, row), table->shape.columns * sizeof *values);
}

static void select_candidates(Device *device, const SelectOp *op)
{
    host_select(device, op, read_table_row);
}

static const DraftOps draft_ops = {
    .pass = host_pass,
    .place = host_place,
    .mask = host_mask,
    .convolve = host_convolve,
    .select = select_candidates,
};

static const TowerOps tower_ops = HOST_TOWER_OPS(reference_survey);

static const Ops ops = {
    .copy = host_make_copies,
    .embed = reference_embed,
    .lookup = host_lookup,
    .linear = reference_linear,
    .attention = reference_attention,
    .delta = reference_delta,
    .mix = reference_mix,
    .hyper = reference_hyper,
    .inject = reference_inject,
    .moe = reference_moe,
    .sample = reference_sample,
    .exchange = host_exchange,
    .drafting = &draft_ops,
    .tower = &tower_ops,
};

Device *reference_open(Error *error)
{
    (void)error;
    Device description = {
        .methods = &methods,
        .ops = &ops,
        .kind = DEVICE_REFERENCE,
        .name = "reference",
        .activation_format = FORMAT_F32,
        .cache_format = FORMAT_F32,
        .writes_in_parallel = true,
    };
    HostDevice *host = memory_new(1, sizeof *host);
    host_device_init(host, description);
    return &host->device;
}
