/* Dequantizes a matrix that no device could take as it is stored. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint.h"

typedef struct {
    const StoredMatrix *matrix;
    Format format;
    void *values;
    float *row; /* the one in hand */
} Widening;

static bool keep_row(const Widening *widening, int row, Error *error)
{
    const StoredMatrix *matrix = widening->matrix;
    size_t first = (size_t)row * matrix->stored.columns;
    for (int column = 0; column < matrix->stored.columns; column++) {
        float value = widening->row[column];
        if (!isfinite(value)) {
            return error_set(error, ERROR_INVALID, "%s: tensor %s has a value that is not finite",
                             matrix->values->file, matrix->name);
        }
        if (widening->format == FORMAT_F32) {
            ((float *)widening->values)[first + column] = value;
        } else {
            ((uint16_t *)widening->values)[first + column] = bf16_from_float(value);
        }
    }
    return true;
}

static bool widen_piece(void *context, int first_row, const StoredRows *piece, Error *error)
{
    const Widening *widening = context;
    bool ok = true;
    for (int row = 0; ok && row < piece->rows; row++) {
        for (int column = 0; column < piece->columns; column++) {
            widening->row[column] = stored_element(piece, row, column);
        }
        ok = keep_row(widening, first_row + row, error);
    }
    return ok;
}

/* A stream would give its scales by whole tiles, which its columns may not fill. */
static bool widen_fp8(const Widening *widening, Error *error)
{
    const StoredMatrix *matrix = widening->matrix;
    bool ok = true;
    for (int row = 0; ok && row < matrix->stored.rows; row++) {
        ok = fp8_widen_row(&matrix->grid, &matrix->stored, row, widening->row, error) &&
             keep_row(widening, row, error);
    }
    return ok;
}

bool checkpoint_widen(Checkpoint *checkpoint, const StoredMatrix *matrix, Format format,
                      void *values, Error *error)
{
    assert(format == FORMAT_F32 || format == FORMAT_BF16);
    float *row = memory_new(matrix->stored.columns, sizeof *row);
    Widening widening = {matrix, format, values, row};
    RowSink sink = {.format = matrix->stored.format, .write = widen_piece, .context = &widening};
    bool ok = sink.format == FORMAT_FP8 ? widen_fp8(&widening, error)
                                        : checkpoint_stream(checkpoint, matrix, &sink, error);
    free(row);
    return ok;
}
