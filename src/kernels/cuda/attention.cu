/* The attention op: which shapes the kernels take, which kernel each type of row gets, and the
 * filling of the cache. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/index.cuh"

namespace
{

constexpr int THREADS = 256;

/* A block takes one row. Its vectors are counted through the queries, the keys and the values. */
template <typename Cache>
__global__ void __launch_bounds__(THREADS)
    cache_kernel(const __grid_constant__ AttentionOp op, const Step *step, RowRange range)
{
    constexpr int WIDTH = Cache::WIDTH;
    constexpr int CHUNKS = WIDTH / 8;
    __shared__ float2 turns[WIDTH / 2];
    int row = range.first + blockIdx.x;
    if (row >= *range.end) {
        wait_for_input();
        return;
    }
    int position = step_rows(step)[row].position;
    int page = step_row_pages(step, row)[position / PAGE_TOKENS];
    if (threadIdx.x < op.rope.width / 2) {
        turns[threadIdx.x] = rope_turn(op.rope, position, threadIdx.x);
    }
    HeadRotator<WIDTH> rotator(op.query_norm, op.key_norm, op.rope);
    __syncthreads();
    wait_for_input();

    int chunk = threadIdx.x % CHUNKS;
    int vectors = op.shape.heads + 2 * op.shape.kv_heads;
    for (int first = 0; first < vectors; first += THREADS / CHUNKS) {
        int index = first + threadIdx.x / CHUNKS;
        bool is_query = index < op.shape.heads;
        int side = (index - op.shape.heads) / op.shape.kv_heads;
        int kv_head = (index - op.shape.heads) % op.shape.kv_heads;
        uint4 *vector = is_query ? query_vector<WIDTH>(op, row, index)
                                 : fresh_vector<WIDTH>(op, row, kv_head, side);
        uint4 raw = index < vectors ? vector[chunk] : uint4{};
        uint4 rotated = rotator.apply(raw, !is_query, turns);
        if (is_query) {
            vector[chunk] = rotated;
        } else if (index < vectors) {
            uint4 *cached = Cache::vectors(op, page, kv_head, side);
            Cache::store(
                &cached[position % PAGE_TOKENS * Cache::CHUNKS + chunk / Cache::CHUNK_OCTETS],
                chunk, side == KEYS ? rotated : raw, Cache::scale(op, side));
        }
    }
}

bool check_shape(const AttentionOp &op, Error *error)
{
    if (!with_head_width(op, [](auto) {}) || op.rope.width % 16 != 0) {
        return error_set(error, ERROR_INVALID,
                         "the GPU takes a head_dim of 64, 128 or 256, rotated in a multiple of 16 "
                         "channels, and this model has %d with %d rotated: use --device cpu",
                         op.shape.head_width, op.rope.width);
    }
    if (op.indexer.heads > 0 && op.indexer.keys.shape.width != INDEX_WIDTH) {
        return error_set(error, ERROR_INVALID,
                         "the GPU takes an indexer_head_dim of %d, and this model has %d: use "
                         "--device cpu",
                         INDEX_WIDTH, op.indexer.keys.shape.width);
    }
    return true;
}

} // namespace

void fill_cache(CudaDevice *gpu, const AttentionOp &op, RowRange range)
{
    with_cache(op, [&](auto cache) {
        launch(gpu, cache_kernel<decltype(cache)>, {dim3(range.capacity), THREADS, 0}, op,
               gpu->pass.step, range);
    });
}

void cuda_attention(Device *device, const AttentionOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    if (!check_shape(*op, &gpu->failure) || gpu->pass.all.capacity == 0) {
        return;
    }
    if (op->indexer.heads > 0) {
        attend_sparse(gpu, *op);
        return;
    }
    if (gpu->pass.generated.capacity > 0) {
        attend_generated(gpu, *op);
    }
    if (gpu->pass.prompt.capacity > 0) {
        fill_cache(gpu, *op, gpu->pass.prompt);
        (gpu->has_wgmma ? attend_hopper : attend_prompt)(gpu, *op);
    }
}
