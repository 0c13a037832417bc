/* Makes the pooled rows of a step, for attention or for its indexer. Each stores them its own way.
 */
#pragma once

#include "kernels/cpu/history.h"

typedef struct {
    const AttentionOp *op;
    const Pooler *pool;
    History values;
    History gates;
} Pooling;

Pooling pooling_plan(CpuDevice *cpu, const AttentionOp *op, const Pooler *pool);

/* False unless the row finishes a group that this rank holds. */
bool pooling_make(const Pooling *pooling, int row, float *pooled);

/* After all of a step's pooling_make(). */
void pooling_save(const Pooling *pooling);

/* Where a group's row is. */
typedef struct {
    char *page;
    int index;
} PoolPlace;

PoolPlace pooling_place(const Pooling *pooling, const int32_t *pages, int group);
