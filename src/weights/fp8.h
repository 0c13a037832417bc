/* FP8 weights. Checkpoints give them one scale for the tensor, for each row, or for each block, in
 * any of four dtypes. Loading spreads those, exactly, into the two arrays of FORMAT_FP8. */
#pragma once

#include "base/error.h"
#include "weights/formats.h"
#include "weights/safetensors.h"

/* Above these, 448 times the scale is infinite. */
#define FP8_LARGEST_SCALE 0x1p119F
#define FP8_LARGEST_E8M0 (127 + 119)

/* Where a checkpoint keeps the scales of a matrix in FORMAT_FP8. */
typedef struct {
    const Tensor *tensor; /* NULL for any other format */
    int block_rows;
    int block_columns;
    int stack_rows;   /* of each matrix in a stack, whose blocks start afresh */
    int first_row;    /* of a slice, in the whole stack */
    int columns;      /* of the whole */
    int first_column; /* of those that are read */
} ScaleGrid;

/* Whether blocks of this size load. */
bool fp8_takes_block(int rows, int columns);

/* Tells the blocks from the tensor's shape. `experts` is 0 unless matrices are stacked. */
bool fp8_find_grid(const Tensor *scales, int experts, int rows, int columns, ScaleGrid *grid,
                   Error *error);

/* False unless the tensor has a grid of the largest blocks for each of several chunks of `rows`,
 * one below the other. */
bool fp8_find_chunked_grid(const Tensor *scales, int chunks, int rows, int columns,
                           ScaleGrid *grid);

/* Gives `stored` its scales. They lie in `*memory`, which the caller frees even if this fails. */
bool fp8_spread_scales(const ScaleGrid *grid, StoredRows *stored, float **memory, Error *error);

/* One row of a matrix with any number of columns, with its scales applied. A NaN stays one. */
bool fp8_widen_row(const ScaleGrid *grid, const StoredRows *stored, int row, float *values,
                   Error *error);

/* Takes either FP8 format. */
bool fp8_has_nan(const StoredRows *stored);
