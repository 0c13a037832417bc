/* Attention for prompt rows, once fill_cache() has run. A block takes the queries of one tile, for
 * two heads that share their keys if they are narrow enough, and walks the sequence's pages in
 * order. A page's values arrive while its keys are scored, and the next page's keys while its
 * values are summed. A query meets the same pages however its prompt is cut. */
#include "kernels/cuda/attention.cuh"

namespace
{

/* A warp has 16 queries for each head of the block. Its sums must fit its registers. */
template <int WIDTH>
constexpr int BLOCK_HEADS = WIDTH <= 128 ? 2 : 1;

template <int WIDTH>
struct Shared {
    using Page = Vectors<WIDTH, PAGE_TOKENS>;
    Page queries[BLOCK_HEADS<WIDTH>];
    Page keys;
    Page values;
};

/* A side of a page on its way into shared memory, where it is BF16 whatever the cache's format. */
template <typename Cache>
struct Arrival {
    Vectors<Cache::WIDTH, PAGE_TOKENS> &to;

    __device__ void start(const PromptTile &tile, int index, const uint4 *from) const
    {
        if constexpr (Cache::IS_FP8) {
            fetch_page<Cache>(Landing<Cache::WIDTH>{to, 0}, tile, index, from);
        } else {
            fetch_page<Cache>(to, tile, index, from);
        }
        commit_copies();
    }

    __device__ void await() const
    {
        if constexpr (Cache::IS_FP8) {
            Landing<Cache::WIDTH>{to, 0}.template widen<0>(to);
        }
        await_copies<0>();
    }
};

template <typename Cache>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, const PromptTile *tiles)
{
    constexpr int WIDTH = Cache::WIDTH;
    constexpr int HEADS = BLOCK_HEADS<WIDTH>;
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(shared_memory);

    PromptTile tile = tiles[blockIdx.z];
    const int32_t *pages = step_pages(step) + step_sequences(step)[tile.sequence].first_page;
    int last_page = tile.position / PAGE_TOKENS;
    int offset = tile.position % PAGE_TOKENS;

    /* With an odd number of heads to a key, the last block does its one head twice. */
    int kv_head = blockIdx.y;
    int sharing = heads_sharing(op);
    auto head_of = [&](int i) {
        return kv_head * sharing + min(blockIdx.x * HEADS + i, sharing - 1);
    };
    int my_head = warp_index() * HEADS * MMA_QUERIES / PAGE_TOKENS;
    int my_query = warp_index() * HEADS * MMA_QUERIES % PAGE_TOKENS;
    int page = pages[0];
    wait_for_input();

    for (int i = 0; i < HEADS; i++) {
        shared.queries[i].fetch(query_vector<WIDTH>(op, tile.first_row, head_of(i)),
                                op.qkv.width / 8, tile.count);
    }
    Arrival<Cache> keys = {shared.keys};
    Arrival<Cache> values = {shared.values};
    keys.start(tile, 0, Cache::vectors(op, page, kv_head, KEYS));

    Flash<WIDTH, HEADS, PAGE_TOKENS> flash;
    flash.reset();
    for (int index = 0; index <= last_page; index++) {
        keys.await();
        values.start(tile, index, Cache::vectors(op, page, kv_head, VALUES));
        page = pages[min(index + 1, last_page)];
        flash.score(shared.queries[my_head], my_query, shared.keys, 0);
        values.await();
        keys.start(tile, index + 1, Cache::vectors(op, page, kv_head, KEYS));
        if (index == last_page) {
            flash.mask(offset + my_query, 1);
        }
        flash.accumulate(shared.values, 0, Cache::softmax_scale(op));
    }
    if (blockIdx.x * HEADS + my_head < sharing) {
        store_queries<Cache>(op, flash, head_of(my_head), tile.first_row + my_query,
                             tile.first_row + tile.count);
    }
}

} // namespace

void attend_prompt(CudaDevice *gpu, const AttentionOp &op)
{
    const Pass &pass = gpu->pass;
    with_cache(op, [&](auto cache) {
        constexpr int WIDTH = decltype(cache)::WIDTH;
        dim3 blocks(DIVIDE_UP(heads_sharing(op), BLOCK_HEADS<WIDTH>), op.shape.kv_heads,
                    pass.prompt_tile_count);
        launch(gpu, attend_kernel<decltype(cache)>,
               {blocks, ATTENTION_THREADS, sizeof(Shared<WIDTH>)}, op, pass.step,
               pass.prompt_tiles);
    });
}
