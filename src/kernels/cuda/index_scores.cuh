/* What the kernels that score an indexer's groups share (see index.cu). */
#pragma once

#include "kernels/cuda/index.cuh"
#include "kernels/cuda/spread.cuh"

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
    Spread spread;
    uint64_t *nominees; /* with a spread, in place of the choices */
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

/* Where a sequence's keys are. With a spread, a "page" is the next 16 groups that the rank holds.
 * A Place is looked up well before its keys are loaded. */
template <bool SPREAD>
struct KeyPages {
    using Place = int;
    const int32_t *pages;
    int count;

    __device__ KeyPages(const Index &index, const PromptTile &tile, int positions)
        : pages(pages_of(index, tile)), count(DIVIDE_UP(positions / INDEX_GROUP, PAGE_GROUPS))
    {
    }

    __device__ Place find(int page) const
    {
        return pages[page];
    }
};

template <>
struct KeyPages<true> {
    using Place = int2; /* the quad's group, and the one 8 further on */
    HeldGroups groups;
    int count;

    __device__ KeyPages(const Index &index, const PromptTile &tile, int positions)
        : groups(index.spread, pages_of(index, tile), positions),
          count(DIVIDE_UP(spread_count_held(&index.spread, positions) / INDEX_GROUP, PAGE_GROUPS))
    {
    }

    __device__ Place find(int page) const
    {
        int first = page * PAGE_GROUPS + quad_index();
        return {groups.find(first), groups.find(first + 8)};
    }
};

/* A page's keys, as an MMA's rows. They go straight to registers: as with weights, the two operands
 * need only agree on the order of the columns. */
struct PageKeys {
    uint4 low[LANE_CHUNKS];
    uint4 high[LANE_CHUNKS];

    __device__ PageKeys(const uint4 *low_key, const uint4 *high_key)
    {
#pragma unroll
        for (int i = 0; i < LANE_CHUNKS; i++) {
            low[i] = low_key[4 * i + quad_lane()];
            high[i] = high_key[4 * i + quad_lane()];
        }
    }

    __device__ PageKeys(const Index &index, int page)
        : PageKeys(pooled_key(index, page, quad_index()), pooled_key(index, page, quad_index() + 8))
    {
    }

    __device__ PageKeys(const Index &index, int2 groups)
        : PageKeys(pooled_key(index, groups.x / PAGE_GROUPS, groups.x % PAGE_GROUPS),
                   pooled_key(index, groups.y / PAGE_GROUPS, groups.y % PAGE_GROUPS))
    {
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
