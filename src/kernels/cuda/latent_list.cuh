/* The list of latents that a row attends to: its window, then what it reads of its pages. That is
 * pooled rows if it has a window, and otherwise positions; all of them, or the indexer's choice. */
#pragma once

#include "kernels/cuda/index.cuh"
#include "kernels/cuda/latent.cuh"

/* Some rows, where their lists are, and how blocks share them. */
struct Reading {
    const Step *step;
    RowRange range;
    History window;
    const int32_t *choices; /* NULL without an indexer */
    int block_heads;
    int splits;            /* the most that a row has; or 0, and a block writes the output itself */
    Partials partials;     /* rows count from the range's first */
    const int32_t *counts; /* as in a Slab */
};

__device__ inline int count_latents(const AttentionOp &op, const Step *step, int row)
{
    int ratio = op.pooled.shape.ratio;
    int pooled = ratio > 0 ? (step_rows(step)[row].position + 1) / ratio : 0;
    return list_length(op, step, row) +
           (op.indexer.heads > 0 ? min(pooled, op.indexer.budget) : pooled);
}

/* Of a spread cache, once the input is ready. */
__device__ inline int count_held_latents(const AttentionOp &op, const Reading &reading, int row)
{
    Slab slab = {reading.range, reading.choices, reading.counts};
    if (op.window == 0) {
        return held_length(op, reading.step, slab, row);
    }
    int window = spread_holds_window(&op.spread) ? list_length(op, reading.step, row) : 0;
    return window + count_chosen(slab, row);
}

template <bool SPREAD>
__device__ inline const void *find_latent(const AttentionOp &op, const Reading &reading, int row,
                                          int key)
{
    if (op.window > 0 && (!SPREAD || spread_holds_window(&op.spread))) {
        Extent reach = attention_reach(&op, reading.step, row);
        if (key < reach.count) {
            Lookback here(reading.window, reading.step, row);
            return here.find(here.position - (reach.first + key));
        }
        key -= reach.count;
    }
    PagedLog log = op.window > 0 ? op.pooled.rows : op.cache;
    if (!SPREAD && !reading.choices) {
        int ratio = op.window > 0 ? op.pooled.shape.ratio : 1;
        return pooled_row(log, {}, step_row_pages(reading.step, row), (key + 1) * ratio - 1, ratio,
                          latent_bytes(op));
    }
    int of_group = op.window > 0 ? 1 : INDEX_GROUP; /* latents */
    int group = reading.choices[static_cast<size_t>(row) * CHOICES_A_ROW + key / of_group];
    int place = group % PAGE_GROUPS * of_group + key % of_group;
    return paged_log_page(log, group / PAGE_GROUPS) + place * latent_bytes(op);
}
