/* Scores for an indexer with many heads, each with a weight (see index.cu).
 *
 * A warp takes one row, and holds all its queries, eight heads to an MMA's columns. A page's 16
 * keys are the MMA's rows, and go straight to registers while the page before is scored. The warps
 * of a block take eight rows of a prompt tile and the same pages, so each page enters the
 * multiprocessor once. For a generated row they take different pages. */
#include "kernels/cuda/index_scores.cuh"

namespace
{

constexpr int WARPS = 8;

/* A weighted sum may be negative. These bits, as a whole number, are in the order of the scores. */
__device__ float orderable(float score)
{
    uint32_t bits = __float_as_uint(score);
    return __uint_as_float(bits >> 31 ? ~bits : bits | 1U << 31);
}

template <int EIGHTS>
struct Heads {
    uint4 queries[EIGHTS][LANE_CHUNKS];
    float weights[EIGHTS][2];

    __device__ Heads(const Indexer &indexer, int row)
    {
        const auto *projected = reinterpret_cast<const uint4 *>(row_at(indexer.queries, row));
#pragma unroll
        for (int i = 0; i < EIGHTS * LANE_CHUNKS; i++) {
            int head = min(i / LANE_CHUNKS * 8 + quad_index(), indexer.heads - 1);
            queries[i / LANE_CHUNKS][i % LANE_CHUNKS] =
                projected[head * KEY_CHUNKS + i % LANE_CHUNKS * 4 + quad_lane()];
        }
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
            int head = i / 2 * 8 + 2 * quad_lane() + i % 2;
            float weight = head < indexer.heads ? 1.0F : 0.0F;
            if (head < indexer.heads && indexer.weights.data) {
                weight = __bfloat162float(row_at(indexer.weights, row)[head]);
            }
            weights[i / 2][i % 2] = weight;
        }
    }

    /* Of the quad's group, and of the one 8 further on. */
    __device__ float2 score(const PageKeys &keys) const
    {
        float scores[2] = {};
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
            float dots[4] = {};
            keys.multiply(dots, queries[eight]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                scores[i / 2] = fmaf(weights[eight][i % 2], fmaxf(dots[i], 0.0F), scores[i / 2]);
            }
        }
        return make_float2(reduce_lanes<4>(scores[0], Add()), reduce_lanes<4>(scores[1], Add()));
    }
};

/* The grid is (walkers, tiles, eighths of a prompt tile). */
template <int EIGHTS, bool SPREAD>
__global__ void __launch_bounds__(WARPS *WARP, 1)
    score_kernel(const __grid_constant__ Index index, const PromptTile *tiles)
{
    PromptTile tile = slab_tile(index, tiles, blockIdx.y);
    int member = tiles ? blockIdx.z * WARPS + warp_index() : 0;
    int walker = tiles ? blockIdx.x : warp_index() * gridDim.x + blockIdx.x;
    int walkers = tiles ? gridDim.x : gridDim.x * WARPS;
    int groups = (tile.position + member + 1) / INDEX_GROUP;
    KeyPages<SPREAD> pages(index, tile, tile.position + member + 1);
    int page_count = pages.count;
    if (member >= tile.count || groups <= index.indexer.budget || walker >= page_count) {
        wait_for_input();
        return;
    }
    auto first = pages.find(walker);
    auto next = pages.find(min(walker + walkers, page_count - 1));
    wait_for_input();

    PageKeys keys(index, first);
    Heads<EIGHTS> heads(index.indexer, tile.first_row + member);
    float *scores = scores_of(index, tiles, blockIdx.y, member);
    for (int page = walker; page < page_count; page += walkers) {
        PageKeys current = keys;
        if (page + walkers < page_count) {
            keys = PageKeys(index, next);
            next = pages.find(min(page + 2 * walkers, page_count - 1));
        }
        float2 pair = heads.score(current);
        if (quad_lane() < 2) {
            scores[page * PAGE_GROUPS + 8 * quad_lane() + quad_index()] =
                orderable(quad_lane() == 0 ? pair.x : pair.y);
        }
    }
}

template <bool SPREAD>
auto kernel_for(int heads)
{
    return heads <= INDEX_MAX_HEADS / 2 ? score_kernel<INDEX_MAX_HEADS / 16, SPREAD>
                                        : score_kernel<INDEX_MAX_HEADS / 8, SPREAD>;
}

} // namespace

void score_weighted(CudaDevice *gpu, const Index &index, const PromptTile *tiles, int count)
{
    constexpr int FEWEST_WALKERS = 4;
    int eighths = tiles ? PAGE_TOKENS / WARPS : 1;
    dim3 blocks(MAX(FEWEST_WALKERS, gpu->multiprocessors / (count * eighths)), count, eighths);
    int heads = index.indexer.heads;
    auto kernel = is_spread(&index.spread) ? kernel_for<true>(heads) : kernel_for<false>(heads);
    launch(gpu, kernel, {blocks, WARPS * WARP, 0}, index, tiles);
}
