/* The attention op: which shapes the kernels take, which kernel each type of row gets, and the
 * filling of the cache. */
#include "kernels/cuda/index.cuh"
#include "kernels/cuda/latent.cuh"

namespace
{

constexpr int THREADS = 256;

/* A block takes one row. Its vectors are counted through the queries, the keys and the values. */
template <typename Cache>
__global__ void __launch_bounds__(THREADS)
    cache_kernel(const __grid_constant__ AttentionOp op, const Step *step, RowRange range,
                 Columns window_rows)
{
    constexpr int WIDTH = Cache::WIDTH;
    constexpr int LANES = HeadRotator<WIDTH>::LANES;
    __shared__ float2 turns[WIDTH / 2];
    int row = range.first + blockIdx.x;
    if (row >= *range.end) {
        wait_for_input();
        return;
    }
    int position = step_rows(step)[row].position;
    int page = step_row_pages(step, row)[position / PAGE_TOKENS];
    int place = spread_place(&op.spread, position);
    bool is_held = spread_holds(&op.spread, position);
    if (threadIdx.x < op.rope.width / 2) {
        turns[threadIdx.x] = rope_turn(op.rope, rope_row_place(step, row), threadIdx.x);
    }
    HeadRotator<WIDTH> rotator(op.query_norm, op.key_norm, op.rope);
    __syncthreads();
    wait_for_input();

    int octet = threadIdx.x % LANES;
    int vectors = op.shape.heads + 2 * op.shape.kv_heads;
    for (int first = 0; first < vectors; first += THREADS / LANES) {
        int index = first + threadIdx.x / LANES;
        bool is_query = index < op.shape.heads;
        int side = index < op.shape.heads + op.shape.kv_heads ? KEYS : VALUES;
        int kv_head = index - op.shape.heads - side * op.shape.kv_heads;
        bool present = index < vectors && octet < Cache::octets(side);
        uint4 *vector = is_query ? query_vector<WIDTH>(op, row, index)
                                 : fresh_vector<Cache>(op, row, kv_head, side);
        uint4 raw = present ? vector[octet] : uint4{};
        uint4 rotated = rotator.apply(raw, !is_query, turns);
        if (present && is_query) {
            vector[octet] = rotated;
        } else if (present && is_held) {
            uint4 *cached = op.window > 0 ? reinterpret_cast<uint4 *>(row_at(window_rows, row)) +
                                                Cache::in_row(op, kv_head, side)
                                          : Cache::held_vector(op, page, place, kv_head, side);
            Cache::store(cached + octet / Cache::CHUNK_OCTETS, octet, side == KEYS ? rotated : raw,
                         Cache::scale(op, side));
        }
    }
}

bool refuse(const char *what, Error *error)
{
    return error_set(error, ERROR_INVALID, "the GPU has no kernels for %s: use --device cpu", what);
}

bool check_heads(const AttentionOp &op, Error *error)
{
    if (!with_cache(op, [](auto) {}) || op.rope.width % 16 != 0) {
        return error_set(error, ERROR_INVALID,
                         "the GPU takes a head_dim of 64, 128 or 256, or of 192 with values of "
                         "128, rotated in a multiple of 16 channels, and this model has %d with "
                         "values of %d and %d rotated: use --device cpu",
                         op.shape.head_width, op.shape.value_width, op.rope.width);
    }
    if ((op.rope.trailing && op.rope.width > 0) || op.pooled.shape.ratio > 0) {
        return refuse("trailing RoPE or pooled rows without a latent", error);
    }
    const Indexer &indexer = op.indexer;
    bool is_plain = indexer.heads <= PLAIN_INDEX_HEADS && !indexer.weights.data &&
                    !indexer.keys.shape.gated && !indexer.keys.shape.overlaps &&
                    !indexer.keys.value_norm.norm.weight;
    if (indexer.heads > 0 &&
        (!is_plain || op.window > 0 || op.shape.head_width != op.shape.value_width)) {
        return refuse("this kind of indexer without a latent", error);
    }
    return true;
}

bool check_latent(const AttentionOp &op, Error *error)
{
    if (op.shape.head_width != LATENT_WIDTH || op.rope.width > PART_WIDTH) {
        return error_set(
            error, ERROR_INVALID,
            "the GPU takes a latent of %d channels, of which up to %d are rotated, and "
            "this model has %d with %d rotated: use --device cpu",
            LATENT_WIDTH, PART_WIDTH, op.shape.head_width, op.rope.width);
    }
    if (op.gated || (op.rope.width > 0 && !op.rope.trailing) || op.pooled.value_norm.norm.weight) {
        return refuse("a latent with output gates, leading RoPE or a norm before pooling", error);
    }
    assert(op.pooled.shape.ratio == 0 || op.window > 0);
    assert(op.indexer.heads == 0 || op.window == 0 || op.pooled.shape.ratio == INDEX_GROUP);
    return true;
}

bool check_shape(const AttentionOp &op, Error *error)
{
    if (is_spread(&op.spread) &&
        (attention_is_latent(op.shape) ? op.indexer.heads == 0 : op.window > 0)) {
        return refuse("spreading a window, or a latent without an indexer", error);
    }
    if (op.indexer.heads > 0 && op.indexer.keys.shape.width != INDEX_WIDTH) {
        return error_set(error, ERROR_INVALID,
                         "the GPU takes an indexer_head_dim of %d, and this model has %d: use "
                         "--device cpu",
                         INDEX_WIDTH, op.indexer.keys.shape.width);
    }
    return attention_is_latent(op.shape) ? check_latent(op, error) : check_heads(op, error);
}

void store_only(CudaDevice *gpu, const AttentionOp &op)
{
    Scratch scratch = {gpu};
    History window = describe_window(&scratch, op);
    fill_cache(gpu, op, window, gpu->pass.all);
    if (op.window > 0) {
        remember_rows(gpu, {{window}}, gpu->pass.all);
    } else if (op.indexer.heads > 0) {
        pool_index_keys(gpu, op);
        remember_rows(gpu, {{plain_index_history(op)}}, gpu->pass.all);
    }
}

void attend_dense(CudaDevice *gpu, const AttentionOp &op)
{
    if (gpu->pass.generated.capacity > 0) {
        attend_generated(gpu, op);
    }
    if (gpu->pass.prompt.capacity == 0) {
        return;
    }
    Scratch scratch = {gpu};
    History window = describe_window(&scratch, op);
    fill_cache(gpu, op, window, gpu->pass.prompt);
    if (op.window > 0) {
        attend_prompt(gpu, op, window);
        remember_rows(gpu, {{window}}, gpu->pass.prompt);
    } else if (gpu->has_wgmma) {
        attend_hopper(gpu, op);
    } else {
        attend_prompt(gpu, op, window);
    }
}

void attend_spread(CudaDevice *gpu, const AttentionOp &op)
{
    Scratch scratch = {gpu};
    fill_cache(gpu, op, {}, gpu->pass.all);
    if (op.indexer.heads > 0) {
        pool_index_keys(gpu, op);
    }
    attend_as_team(&scratch, op, {});
}

} // namespace

History describe_window(Scratch *scratch, const AttentionOp &op)
{
    if (op.window == 0) {
        return {};
    }
    /* A History counts in 16 bits, whatever they hold. */
    int width = attention_cached_width(op.shape) / (op.cache_scales.key > 0 ? 2 : 1);
    History window = {{nullptr, width}, width, op.window - 1, op.window_ring};
    if (scratch) {
        window.rows.data = scratch->take<Bf16>(size_t(width) * scratch->gpu->pass.all.capacity);
    }
    return window;
}

void fill_cache(CudaDevice *gpu, const AttentionOp &op, const History &window, RowRange range)
{
    with_cache(op, [&](auto cache) {
        launch(gpu, cache_kernel<decltype(cache)>, {dim3(range.capacity), THREADS, 0},
               with_own_heads(gpu, op), gpu->pass.step, range, window.rows);
    });
}

void cuda_attention(Device *device, const AttentionOp *described)
{
    CudaDevice *gpu = cuda_device(device);
    if (!check_shape(*described, &gpu->failure) || gpu->pass.all.capacity == 0) {
        return;
    }
    /* It costs nothing to scale the output instead of each value. FP8 codes come out the same. */
    AttentionOp op = *described;
    op.value_scale = factor_or_one(op.value_scale);
    op.cache_scales.value /= op.value_scale;
    if (op.indexer.heads == 0) {
        op.indexer = {};
    }

    if (attention_is_latent(op.shape)) {
        attend_latent(gpu, op);
    } else if (op.stores_only) {
        store_only(gpu, op);
    } else if (is_spread(&op.spread)) {
        attend_spread(gpu, op);
    } else if (op.indexer.heads > 0) {
        attend_sparse(gpu, op);
    } else {
        attend_dense(gpu, op);
    }
}
