/* A weight matrix on a device. Each back end repacks it once, as it is written, into one layout
 * that serves decode and prefill alike. */
#pragma once

#include "weights/formats.h"

enum {
    MATRIX_MAX_PARTS = 4,
    MATRIX_COLUMN_UNIT = 64, /* the columns are a multiple of this */
    MATRIX_ROW_UNIT = 16,    /* so are each part's rows, if there are several parts */
};

/* What a gated matrix makes of its two parts: gate * sigmoid(slope * gate) * (up + up_offset). The
 * gate is first held below the limit, and `up` within it. A zeroed one is silu(gate) * up. */
typedef struct {
    float limit; /* 0 for none */
    float slope; /* 0 stands for 1 */
    float up_offset;
} Activation;

/* Rows are outputs and columns are inputs. Projections of the same input are fused as the parts of
 * one matrix, whose output is theirs side by side. Each part of each expert has its own global
 * scale. */
typedef struct {
    Format format;
    int experts; /* how many matrices of this shape are stacked; 1 for a dense one */
    int columns;
    int part_count;
    int part_rows[MATRIX_MAX_PARTS];
    bool gated; /* two equal parts, gate and up, which the activation makes into one */
    Activation activation;
    /* Its scales were compressed, and a back end may keep them so: every piece has its rows' bases,
     * and at most this many scales in all lie outside their row's reach. */
    bool has_bases;
    size_t scale_exceptions;
} MatrixShape;

/* A back end's own matrix type begins with this. */
typedef struct {
    MatrixShape shape;
    size_t bytes; /* on the device, all experts together */
} Matrix;

/* Some rows of one part of one expert, in the matrix's format. All but a part's last piece hold a
 * multiple of MATRIX_ROW_UNIT rows, and all of a part's pieces have the same global scale. Rows
 * that no piece writes are zeros, which is how a small part is padded. */
typedef struct {
    int expert;
    int part;
    int first_row; /* within the part */
    StoredRows stored;
} MatrixPiece;

SHARED_INLINE int matrix_rows(const MatrixShape *shape)
{
    int rows = 0;
    for (int part = 0; part < shape->part_count; part++) {
        rows += shape->part_rows[part];
    }
    return rows;
}

SHARED_INLINE size_t matrix_elements(const MatrixShape *shape)
{
    return (size_t)shape->experts * (size_t)matrix_rows(shape) * (size_t)shape->columns;
}

SHARED_INLINE int matrix_output_width(const MatrixShape *shape)
{
    return shape->gated ? shape->part_rows[0] : matrix_rows(shape);
}
