/* The indexer of sparse attention. */
#pragma once

#include "kernels/cuda/ring.cuh"

enum {
    INDEX_WIDTH = 128,
    PAGE_GROUPS = PAGE_TOKENS / INDEX_GROUP,
    CHOICES_A_ROW = INDEX_MAX_BUDGET + 1, /* with the unfinished group */
    PLAIN_INDEX_HEADS = 4,                /* the most */
};

/* These two are for a plain indexer: its heads have no weights, and its keys are means. The second
 * rotates the queries in place, and stores the keys of the groups that the step finishes. */
History plain_index_history(const AttentionOp &op);
void pool_index_keys(CudaDevice *gpu, const AttentionOp &op);

/* Once queries and keys are ready, returns [row][CHOICES_A_ROW]: the groups that each row of the
 * step attends to, in the order of their positions, each as page * PAGE_GROUPS + its place. */
const int32_t *choose_groups(Scratch *scratch, const AttentionOp &op);

/* With a spread, the choice is made in two stages. A nominee is its score's bits above the
 * complement of its group's number, so that the larger one wins; 0 stands for none. */
struct Election {
    uint64_t *own_nominees; /* [row][budget], in the order of their positions */
    int32_t *choices;       /* these two are as in a Slab */
    int32_t *counts;
};

/* The first nominates for all rows. The second takes [row][member][budget] for some, and fills in
 * their choices and counts. */
Election nominate_groups(Scratch *scratch, const AttentionOp &op);
void elect_groups(CudaDevice *gpu, const AttentionOp &op, const Election &election, RowRange rows,
                  const uint64_t *nominees);
