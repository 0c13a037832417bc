/* What kernels need to read a cache that is spread over ranks (see attention_team.cu).
 *
 * A rank's share of a page is laid out like a whole one, with fewer positions. A kernel walks what
 * the rank holds of a sequence as one list, so its spans are full however many ranks there are. */
#pragma once

#include "kernels/cuda/ptx.cuh"

/* The rows that a team attends for at once, which are of one type. */
struct Slab {
    RowRange rows;
    /* With an indexer, the rank's part of each row's choice: as choose_groups() lists it, and how
     * many finished groups that is. The kernel just before may have written them. */
    const int32_t *choices;
    const int32_t *counts;
};

/* The groups that this rank holds of a sequence's first positions. */
struct HeldGroups {
    const int32_t *pages;
    unsigned of_page;
    unsigned reciprocal;
    int last;

    __device__ HeldGroups(const Spread &spread, const int32_t *of_sequence, int positions)
        : pages(of_sequence), of_page(spread.groups.count), reciprocal(UINT_MAX / of_page + 1),
          last(max(spread_count_held(&spread, positions) - 1, 0) / INDEX_GROUP)
    {
    }

    /* As page * GROUPS_IN_PAGE + its place in the share. The last stands in for any beyond it. */
    __device__ int find(int index) const
    {
        unsigned held = min(index, last);
        unsigned page = __umulhi(held, reciprocal);
        return pages[page] * GROUPS_IN_PAGE + (held - page * of_page);
    }
};

__device__ inline int count_chosen(const Slab &slab, int row)
{
    return slab.counts ? __ldcg(&slab.counts[row]) : 0;
}

/* How many of a row's keys this rank holds, in an op with no window. It may be none. */
__device__ inline int held_length(const AttentionOp &op, const Step *step, const Slab &slab,
                                  int row)
{
    int position = step_rows(step)[row].position;
    if (op.indexer.heads == 0) {
        return spread_count_held(&op.spread, position + 1);
    }
    int unfinished = spread_holds(&op.spread, position) ? (position + 1) % INDEX_GROUP : 0;
    return count_chosen(slab, row) * INDEX_GROUP + unfinished;
}
