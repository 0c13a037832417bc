/* A matrix times many inputs, on all threads: the work of a linear op, and most of a MoE op. */
#pragma once

#include "kernels/cpu/matrix.h"

typedef struct Tile Tile;

/* Its scratch memory is part of the calling op's, so set it up with product_plan() before
 * host_begin(). The arrays below need only be filled when product_run() is called. */
typedef struct {
    const Matrix *matrix;
    Input input;
    const float *bias; /* NULL, or one for each row of each expert */
    Output output;
    int groups; /* as in a linear op */
    /* Output row i is for input row sources[i], or for input row i if this is NULL. */
    const int32_t *sources;
    /* Expert e has the output rows from expert_starts[e] to expert_starts[e + 1]. NULL if the
     * matrix is dense. */
    const int32_t *expert_starts;
    Narrowing narrowing;
    const float *input_scales; /* NULL, or one for each expert in place of the narrowing's */
    /* With a narrowing: output row i is a generated one if origins[i], or i if this is NULL, is
     * below `generated_rows`. An expert's generated rows come first. */
    const int32_t *origins;
    int generated_rows;

    /* The rest is for product.c alone. */
    CpuDevice *cpu;
    bool quantized;
    Tile *tiles;
    int tile_count;
    char *packed;
    size_t packed_row_bytes;
    float *normed; /* [threads][columns] */
    int parts;     /* in which each tile is packed */
    int strips;    /* for each tile */
    int task_count;
} Product;

void product_plan(Product *product, CpuDevice *cpu, int most_rows);

/* Fills the first `rows` rows of the output. */
void product_run(Product *product, int rows);
