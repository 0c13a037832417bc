/* The indexer of sparse attention. A page of its keys is [group][channel]. */
#include <stdlib.h>

#include "kernels/reference/reference.h"

static float *group_key(const AttentionOp *op, const int32_t *pages, int group)
{
    int position = group * INDEX_GROUP;
    float *page = (float *)paged_log_page(op->indexer.keys, pages[position / PAGE_TOKENS]);
    return page + spread_place(&op->spread, position) / INDEX_GROUP * op->indexer.width;
}

void reference_index_row(const AttentionOp *op, const Step *step, int row)
{
    const Indexer *indexer = &op->indexer;
    int width = indexer->width;
    int position = step_rows(step)[row].position;
    float *queries = reference_columns(indexer->projected, row);
    for (int head = 0; head < indexer->heads; head++) {
        reference_prepare_head(queries + head * width, width, indexer->query_norm, op->rope,
                               position);
    }

    Ring ring = reference_ring(indexer->ring, step, row, INDEX_GROUP - 1, width);
    memcpy(ring_row(ring, position), queries + indexer->heads * width, width * sizeof(float));
    if ((position + 1) % INDEX_GROUP != 0 || !spread_holds(&op->spread, position)) {
        return;
    }
    int first = position + 1 - INDEX_GROUP;
    float *key = group_key(op, step_row_pages(step, row), first / INDEX_GROUP);
    for (int channel = 0; channel < width; channel++) {
        double sum = 0.0;
        for (int member = first; member <= position; member++) {
            sum += ring_row(ring, member)[channel];
        }
        key[channel] = (float)(sum / INDEX_GROUP);
    }
    reference_prepare_head(key, width, indexer->key_norm, op->rope, first);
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
    const float *queries = reference_columns(indexer->projected, row);
    int finished = spread_count_held(&op->spread, step_rows(step)[row].position + 1) / INDEX_GROUP;
    for (int i = 0; i < finished; i++) {
        groups[i] = (RankedGroup){.index = spread_group_at(&op->spread, i)};
        const float *key = group_key(op, step_row_pages(step, row), groups[i].index);
        for (int head = 0; head < indexer->heads; head++) {
            const float *query = queries + head * indexer->width;
            groups[i].score += fmax(0.0, reference_dot(query, key, indexer->width));
        }
    }
    int chosen = MIN(finished, indexer->budget);
    qsort(groups, finished, sizeof *groups, best_first);
    qsort(groups, chosen, sizeof *groups, by_index);
    return chosen;
}
