/* Sparse attention's indexer: keeps a pooled key for each group of positions, and chooses the
 * groups that each row attends to. */
#pragma once

#include "kernels/cpu/history.h"
#include "kernels/host_spread.h"

/* Its scratch memory is part of the attention op's, so set it up before host_begin(). */
typedef struct {
    const CpuDevice *cpu;
    const AttentionOp *op;
    const Teamwork *team; /* NULL unless the cache is spread */
    History raw_keys;
    int32_t *chosen; /* [row][budget + 1] */
    int *counts;     /* by row: how many of those are finished groups */
    Rows scores;     /* for each thread, one for each group */
} Indexing;

/* The positions that a row attends to: `tokens` in all, from these groups in ascending order. Only
 * the last group may be unfinished. */
typedef struct {
    const int32_t *groups;
    int tokens;
} Chosen;

Indexing indexer_plan(CpuDevice *cpu, const AttentionOp *op, const Teamwork *team);

/* Stores the keys of the groups that the step finishes, and makes every row's choice. False if
 * another rank has failed. */
bool indexer_run(Indexing *indexing);

Chosen indexer_chosen(const Indexing *indexing, int row);
