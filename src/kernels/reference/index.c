/* The indexer of sparse attention. */
#include <stdlib.h>

#include "kernels/reference/reference.h"

void reference_index_row(const AttentionOp *op, const Step *step, int row)
{
    const Indexer *indexer = &op->indexer;
    int width = indexer->keys.shape.width;
    for (int head = 0; head < indexer->heads; head++) {
        reference_prepare_head(reference_columns(indexer->queries, row) + head * width, width,
                               indexer->query_norm, op->rope, rope_row_place(step, row));
    }
    reference_pool_row(op, &indexer->keys, 0.0F, step, row);
}

static int by_index(const void *left, const void *right)
{
    return ((const RankedGroup *)left)->index - ((const RankedGroup *)right)->index;
}

static int best_first(const void *left, const void *right)
{
    double left_score = ((const RankedGroup *)left)->score;
    double right_score = ((const RankedGroup *)right)->score;
    if (left_score == right_score) {
        return by_index(left, right);
    }
    return left_score > right_score ? -1 : 1;
}

int reference_choose_groups(const AttentionOp *op, const Step *step, int row, RankedGroup *groups)
{
    const Indexer *indexer = &op->indexer;
    int width = indexer->keys.shape.width;
    const float *queries = reference_columns(indexer->queries, row);
    int finished = spread_count_held(&op->spread, step_rows(step)[row].position + 1) / INDEX_GROUP;
    for (int i = 0; i < finished; i++) {
        groups[i] = (RankedGroup){.index = spread_group_at(&op->spread, i)};
        const float *key = (const float *)reference_pooled_row(
            op, &indexer->keys, FORMAT_F32, step_row_pages(step, row), groups[i].index);
        for (int head = 0; head < indexer->heads; head++) {
            double weight =
                indexer->weights.data ? reference_columns(indexer->weights, row)[head] : 1.0;
            groups[i].score +=
                weight * fmax(0.0, reference_dot(queries + head * width, key, width));
        }
    }
    int chosen = MIN(finished, indexer->budget);
    qsort(groups, finished, sizeof *groups, best_first);
    qsort(groups, chosen, sizeof *groups, by_index);
    return chosen;
}
