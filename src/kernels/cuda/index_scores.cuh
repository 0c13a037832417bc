/* What the kernels that score an indexer's groups share (see index.cu). */
#pragma once

#include "kernels/cuda/index.cuh"

enum {
    KEY_CHUNKS = INDEX_WIDTH / 8,
    LANE_CHUNKS = KEY_CHUNKS / 4, /* a quad shares a vector */
};

struct Index {
    Indexer indexer;
    Rope rope;
    History raw_keys; /* of a plain indexer */
    const Step *step;
    float *scores; /* [row of the slab][score_stride]; their bits order them */
    size_t score_stride;
    int32_t *choices;
    int first_generated; /* of a slab of generated rows */
};

/* index_weighted.cu */
void score_weighted(CudaDevice *gpu, const Index &index, const PromptTile *tiles, int count);

/* The rows that are scored together: prompt tiles, or if there are none, each generated row. */
__device__ inline PromptTile slab_tile(const Index &index, const PromptTile *tiles, int i)
{
    if (tiles) {
        return tiles[i];
    }
    int number = index.first_generated + i;
    if (number >= index.step->counts.generated_rows) {
        return {};
    }
    StepRow row = step_rows(index.step)[number];
    return {number, 1, row.position, row.sequence};
}

__device__ inline float *scores_of(const Index &index, const PromptTile *tiles, int tile,
                                   int member)
{
    return index.scores + (tiles ? tile * PAGE_TOKENS + member : tile) * index.score_stride;
}

__device__ inline const int32_t *pages_of(const Index &index, const PromptTile &tile)
{
    return step_pages(index.step) + step_sequences(index.step)[tile.sequence].first_page;
}

__device__ inline uint4 *pooled_key(const Index &index, int page, int group)
{
    return reinterpret_cast<uint4 *>(paged_log_page(index.indexer.keys.rows, page)) +
           group * KEY_CHUNKS;
}

/* A page's keys, as an MMA's rows. They go straight to registers: as with weights, the two operands
 * need only agree on the order of the columns. */
struct PageKeys {
    uint4 low[LANE_CHUNKS];
    uint4 high[LANE_CHUNKS];

    __device__ PageKeys(const Index &index, int page)
    {
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            low[i] = pooled_key(index, page, quad_index())[4 * i + quad_lane()];
            high[i] = pooled_key(index, page, quad_index() + 8)[4 * i + quad_lane()];
        }
    }

    /* By eight queries, of which each quad has one. */
    __device__ void multiply(float (&dots)[4], const uint4 (&query)[LANE_CHUNKS]) const
    {
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            mma(dots, {low[i].x, high[i].x, low[i].y, high[i].y}, query[i].x, query[i].y);
            mma(dots, {low[i].z, high[i].z, low[i].w, high[i].w}, query[i].z, query[i].w);
        }
    }
};
