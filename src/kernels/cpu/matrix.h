/* Weight matrices on the CPU, in the panels that routines.h describes. */
#pragma once

#include "kernels/cpu/cpu.h"

/* Panels are numbered through all the experts. An expert's last one is padded to 16 rows. */
typedef struct {
    Matrix matrix;
    int panels_per_expert;
    uint8_t *values;
    uint8_t *scales;
    float *global_scales;     /* one for each panel */
    float *row_scales;        /* FORMAT_FP8 only: [panels][PANEL_ROWS] */
    WeightBlock *block;       /* holds the arrays */
    uint8_t largest_scales[]; /* FP4 only: a byte for each expert */
} CpuMatrix;

static inline const CpuMatrix *cpu_matrix(const Matrix *matrix)
{
    return (const CpuMatrix *)matrix;
}

static inline uint8_t *panel_values(const CpuMatrix *matrix, size_t panel)
{
    const MatrixShape *shape = &matrix->matrix.shape;
    return matrix->values + format_value_bytes(shape->format, panel * PANEL_ROWS * shape->columns);
}

static inline uint8_t *panel_scales(const CpuMatrix *matrix, size_t panel)
{
    const MatrixShape *shape = &matrix->matrix.shape;
    return matrix->scales + format_scale_bytes(shape->format, panel * PANEL_ROWS * shape->columns);
}

/* MATRIX_COLUMN_UNIT columns of an FP4 panel as a panel of F32, without the global scale. With
 * `to_e4m3`, they are rounded as narrow.h says. */
void panel_widen_fp4(const CpuMatrix *matrix, size_t panel, int first_column, bool to_e4m3,
                     float *widened);

/* One row of a matrix that is not quantized. */
void cpu_matrix_read_row(const CpuMatrix *matrix, int row, float *values);

Matrix *cpu_matrix_create(Device *device, const MatrixShape *shape, Error *error);
void cpu_matrix_destroy(Device *device, Matrix *matrix);
bool cpu_matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error);
bool cpu_matrix_randomize(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                          Error *error);
