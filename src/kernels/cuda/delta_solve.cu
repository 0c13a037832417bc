/* T and P (see delta_prompt.cuh) where a head has one decay. A block takes one tile of one head,
 * and a warp 16 of its rows. D multiplies the finished dot products. */
#include "kernels/cuda/delta_prompt.cuh"

namespace
{

struct SolveShared {
    union {
        HeadTile queries;
        float lower[TILE][TILE]; /* b D (K K^T), once P is done */
    };
    HeadTile keys;
    float sums[TILE]; /* g */
    float strengths[TILE];
};

/* Rows past the tile's end neither decay nor write. */
__device__ void sum_decays(const DeltaWork &work, PromptTile tile, int head, SolveShared &shared)
{
    int i = threadIdx.x;
    if (i < TILE) {
        shared.sums[i] = i < tile.count ? log_decay(work.op, tile.first_row + i, head) : 0.0F;
        shared.strengths[i] =
            i < tile.count ? write_strength(work.op, tile.first_row + i, head) : 0.0F;
    }
    __syncthreads();
    float mine = 0.0F;
    float whole = 0.0F;
    for (int j = 0; j < TILE; j++) {
        whole += shared.sums[j];
        mine = j == i ? whole : mine;
    }
    __syncthreads();
    if (i < TILE) {
        shared.sums[i] = mine;
    }
    if (i < tile.count) {
        *fades_of(work, tile.first_row + i, head) = {expf(mine), expf(whole - mine), expf(whole)};
    }
}

/* Calls use(i, j, two values) on the warp's 16 rows of D (left K^T). */
template <typename Use>
__device__ void for_each_faded_dot(SolveShared &shared, HeadTile &left, Use use)
{
    float dots[1][EIGHTS][4];
    dot_vectors<OPERANDS>(dots, left, 16 * warp_index(), shared.keys, 0);
#pragma unroll
    for (int pair = 0; pair < 2 * EIGHTS; pair++) {
        int i = 16 * warp_index() + pair % 2 * 8 + quad_index();
        int j = pair / 2 * 8 + 2 * quad_lane();
        auto faded = [&](int side) {
            float dot = dots[0][pair / 2][pair % 2 * 2 + side];
            return j + side <= i ? dot * __expf(shared.sums[i] - shared.sums[j + side]) : 0.0F;
        };
        use(i, j, make_float2(faded(0), faded(1)));
    }
}

/* The grid is (value heads, tiles). */
__global__ void __launch_bounds__(VECTOR_THREADS)
    solve_kernel(const __grid_constant__ DeltaWork work, const PromptTile *tiles)
{
    __shared__ SolveShared shared;
    PromptTile tile = tiles[blockIdx.y];
    int head = blockIdx.x;
    wait_for_input();
    fetch_part(work, shared.queries, tile, first_channel(work.op.shape, DELTA_QUERY, head));
    fetch_part(work, shared.keys, tile, first_channel(work.op.shape, DELTA_KEY, head));
    commit_copies();
    sum_decays(work, tile, head, shared);
    await_copies<0>();

    for_each_faded_dot(shared, shared.queries, [&](int i, int j, float2 pair) {
        if (i < tile.count) {
            uint16_t *to = solved_row(work, tile.first_row + i, head, SOLVED_P) + j;
            *reinterpret_cast<uint32_t *>(to) = pack_pair<OPERANDS>(pair.x, pair.y);
        }
    });
    __syncthreads();
    for_each_faded_dot(shared, shared.keys, [&](int i, int j, float2 pair) {
        float strength = shared.strengths[i];
        *reinterpret_cast<float2 *>(&shared.lower[i][j]) = {pair.x * strength, pair.y * strength};
    });
    __syncthreads();
    substitute(work, tile, head, shared.lower, shared.strengths);
}

} // namespace

void delta_solve(CudaDevice *gpu, const DeltaWork &work)
{
    dim3 blocks(work.op.shape.value_heads, gpu->pass.prompt_tile_count);
    launch(gpu, solve_kernel, {blocks, VECTOR_THREADS, 0}, work, gpu->pass.prompt_tiles);
}
