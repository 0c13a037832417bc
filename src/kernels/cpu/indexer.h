/* Sparse attention's indexer: keeps a pooled key for each group of positions, and chooses the
 * groups that each row attends to. */
#pragma once

#include "kernels/cpu/pooling.h"
#include "kernels/host_spread.h"

/* Its scratch memory is part of the attention op's, so set it up before host_begin(). */
typedef struct {
    const CpuDevice *cpu;
    const AttentionOp *op;
    const Teamwork *team; /* NULL unless the cache is spread */
    Pooling pooling;
    int32_t *chosen; /* [row][budget + 1] */
    int *counts;     /* by row: how many of those are finished groups */
    Rows scores;     /* for each thread, one for each group */
} Indexing;

/* Of the groups that this rank holds: the chosen ones in ascending order, and then the row's own.
 */
typedef struct {
    const int32_t *groups;
    int finished;
    int unfinished_tokens; /* 0 if the row's own group is finished, or another rank's */
} Chosen;

Indexing indexer_plan(CpuDevice *cpu, const AttentionOp *op, const Teamwork *team);

/* Stores the keys of the groups that the step finishes, and makes every row's choice. False if
 * another rank has failed. */
bool indexer_run(Indexing *indexing);

Chosen indexer_chosen(const Indexing *indexing, int row);
