/* All that comes before latents are chosen and attended to, in one launch (see latent.cuh). The
 * grid is (rows, jobs), and no job waits for another. */
#include "kernels/cuda/index.cuh"
#include "kernels/cuda/latent.cuh"

namespace
{

constexpr int WARPS = LATENT_WIDTH / PART_WIDTH;

enum Job {
    JOB_LATENT,
    JOB_POOLED_ROW,
    JOB_INDEX_KEY,
    JOB_QUERIES, /* and all after it */
};

using Latent = WarpVector<LATENT_WIDTH>;

struct Site {
    const AttentionOp &op;
    const LatentHistories &histories;
    const Step *step;
    int row;
    int position;
};

__device__ void store_latent(const AttentionOp &op, void *to, const Latent &latent)
{
    if (!latents_are_fp8(op)) {
        latent.store(static_cast<Bf16 *>(to));
        return;
    }
    constexpr int PLACES[] = {0, 2, 1, 3};
#pragma unroll
    for (int part = 0; part < Latent::PARTS; part++) {
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t code = nearest_code(latent.parts[part].values[i] / op.cache_scales.key);
            codes |= code << 8 * PLACES[i];
        }
        static_cast<uint32_t *>(to)[Latent::column(part) / 4] = codes;
    }
}

__device__ void keep_latent(const Site &site)
{
    const AttentionOp &op = site.op;
    WarpNorm<LATENT_WIDTH> norm(op.key_norm);
    QuartetTurns turns(op.rope, site.position);
    Lookback window(site.histories.window, site.step, site.row);
    void *to = row_at(site.histories.window.rows, site.row);
    if (op.window == 0) {
        to = pooled_row(op.cache, op.spread, step_row_pages(site.step, site.row), site.position, 1,
                        latent_bytes(op));
    }
    wait_for_input();
    Latent latent = Latent::load(row_at(op.latents, site.row));
    norm.apply(latent);
    latent.turn(turns);
    store_latent(op, to, latent);
    if (op.window > 0 && site.row < site.step->counts.generated_rows) {
        store_latent(op, window.in_ring(site.position), latent);
    }
}

/* A ring's spare rows keep a generated run clear of what any of its rows looks back at. */
__device__ void remember_generated(const Site &site, const PoolHistories &histories)
{
    if (site.row < site.step->counts.generated_rows) {
        Lookback(histories.values, site.step, site.row).remember(site.step);
        Lookback(histories.gates, site.step, site.row).remember(site.step);
    }
}

__device__ bool is_held(const Site &site)
{
    return spread_holds(&site.op.spread, site.position);
}

__device__ bool ends_group(const Site &site, const Pooler &pool)
{
    return pool.shape.ratio > 0 && (site.position + 1) % pool.shape.ratio == 0 && is_held(site);
}

/* Each warp pools a part, and the first one finishes the row. */
__device__ void pool_latents(const Site &site)
{
    __shared__ __align__(16) float means[LATENT_WIDTH];
    const AttentionOp &op = site.op;
    int ratio = op.pooled.shape.ratio;
    WarpPooler pooler(op.pooled, site.histories.pooled, site.step, site.row);
    WarpNorm<LATENT_WIDTH> norm(op.pooled.norm);
    QuartetTurns turns(op.rope, site.position + 1 - ratio);
    char *to = pooled_row(op.pooled.rows, op.spread, step_row_pages(site.step, site.row),
                          site.position, ratio, latent_bytes(op));
    wait_for_input();
    store_quartet(means + Latent::column(warp_index()), pooler.mean_of_part(warp_index()));
    __syncthreads();
    if (warp_index() == 0) {
        Latent latent = Latent::load(means);
        norm.apply(latent);
        latent.turn(turns);
        store_latent(op, to, latent);
    }
}

__device__ void pool_index_key(const Site &site)
{
    const Pooler &keys = site.op.indexer.keys;
    WarpPooler pooler(keys, site.histories.index_keys, site.step, site.row);
    WarpNorm<INDEX_WIDTH> norm(keys.norm);
    QuartetTurns turns(site.op.rope, site.position + 1 - INDEX_GROUP);
    char *to = pooled_row(keys.rows, site.op.spread, step_row_pages(site.step, site.row),
                          site.position, INDEX_GROUP, INDEX_WIDTH * sizeof(Bf16));
    wait_for_input();
    WarpVector<INDEX_WIDTH> key = {{pooler.mean_of_part(0)}};
    norm.apply(key);
    key.turn(turns);
    key.store(reinterpret_cast<Bf16 *>(to));
}

/* A warp takes the heads in turn with all the row's others, one of each kind at a time. */
__device__ void rotate_queries(const Site &site)
{
    using IndexQuery = WarpVector<INDEX_WIDTH>;
    const AttentionOp &op = site.op;
    WarpNorm<LATENT_WIDTH> norm(op.query_norm);
    WarpNorm<INDEX_WIDTH> index_norm(op.indexer.query_norm);
    QuartetTurns turns(op.rope, site.position);
    wait_for_input();
    for (int head = (blockIdx.y - JOB_QUERIES) * WARPS + warp_index();
         head < max(op.shape.heads, op.indexer.heads); head += (gridDim.y - JOB_QUERIES) * WARPS) {
        Bf16 *at = row_at<Bf16>(op.qkv, site.row) + head * LATENT_WIDTH;
        Bf16 *index_at = row_at(op.indexer.queries, site.row) + head * INDEX_WIDTH;
        Latent query = head < op.shape.heads ? Latent::load(at) : Latent{};
        IndexQuery index_query =
            head < op.indexer.heads ? IndexQuery::load(index_at) : IndexQuery{};
        if (head < op.shape.heads) {
            norm.apply(query);
            query.turn(turns);
            query.store(at);
        }
        if (head < op.indexer.heads) {
            index_norm.apply(index_query);
            index_query.turn(turns);
            index_query.store(index_at);
        }
    }
}

__global__ void __launch_bounds__(WARPS *WARP, 4)
    store_kernel(const __grid_constant__ AttentionOp op,
                 const __grid_constant__ LatentHistories histories, const Step *step)
{
    int row = blockIdx.x;
    if (row >= step->counts.rows) {
        wait_for_input();
        return;
    }
    Site site = {op, histories, step, row, step_rows(step)[row].position};
    int job = blockIdx.y;
    if (job >= JOB_QUERIES) {
        rotate_queries(site);
    } else if (job == JOB_LATENT && warp_index() == 0 && (op.window > 0 || is_held(site))) {
        keep_latent(site);
    } else if (job == JOB_POOLED_ROW && ends_group(site, op.pooled)) {
        pool_latents(site);
    } else if (job == JOB_INDEX_KEY && warp_index() == 0 && ends_group(site, op.indexer.keys)) {
        pool_index_key(site);
    } else {
        wait_for_input();
    }
    if (job == JOB_POOLED_ROW) {
        remember_generated(site, histories.pooled);
    } else if (job == JOB_INDEX_KEY) {
        remember_generated(site, histories.index_keys);
    }
}

/* With few rows, each head gets a warp of its own. */
int count_query_jobs(CudaDevice *gpu, const AttentionOp &op)
{
    constexpr int BLOCKS_A_MULTIPROCESSOR = 4;
    if (op.stores_only ||
        (op.rope.width == 0 && !op.query_norm.weight && !op.indexer.query_norm.weight)) {
        return 0;
    }
    int most = DIVIDE_UP(MAX(op.shape.heads, op.indexer.heads), WARPS);
    int enough = DIVIDE_UP(BLOCKS_A_MULTIPROCESSOR * gpu->multiprocessors, gpu->pass.all.capacity);
    return MIN(most, enough);
}

} // namespace

void store_latents(CudaDevice *gpu, const AttentionOp &op, const LatentHistories &histories)
{
    dim3 blocks(gpu->pass.all.capacity, JOB_QUERIES + count_query_jobs(gpu, op));
    launch(gpu, store_kernel, {blocks, WARPS * WARP, 0}, op, histories, gpu->pass.step);
}
