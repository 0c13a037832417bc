/* Attention for prompt rows, once fill_cache() has run. A block takes the queries of one tile, for
 * two heads that share their keys if they are narrow enough, and walks the sequence's pages in
 * order. A page's values arrive while its keys are scored, and the next page's keys while its
 * values are summed. A query meets the same pages however its prompt is cut.
 *
 * A window is walked in the same steps of 64 positions, gathered from its ring and from the step.
 */
#include "kernels/cuda/attention.cuh"

namespace
{

/* A warp has 16 queries for each head of the block. Its sums must fit its registers. */
template <typename Cache>
constexpr int BLOCK_HEADS = Cache::VALUE_WIDTH <= 128 ? 2 : 1;

template <typename Cache>
struct Shared {
    Vectors<Cache::WIDTH, PAGE_TOKENS> queries[BLOCK_HEADS<Cache>];
    Vectors<Cache::WIDTH, PAGE_TOKENS> keys;
    Vectors<Cache::VALUE_WIDTH, PAGE_TOKENS> values;
};

/* The first position that any query of a tile sees. */
__device__ int window_start(const AttentionOp &op, const PromptTile &tile)
{
    return max(tile.position + 1 - op.window, 0);
}

/* A side of a page on its way into shared memory, where it is BF16 whatever the cache's format. */
template <typename Cache, bool WINDOW, int SIDE>
struct Arrival {
    static constexpr int WIDTH = SIDE == KEYS ? Cache::WIDTH : Cache::VALUE_WIDTH;
    const AttentionOp &op;
    const PromptTile &tile;
    const Lookback &window; /* of the tile's first row */
    Vectors<WIDTH, PAGE_TOKENS> &to;

    template <typename Destination>
    __device__ void fetch(Destination &&place, int index, int page) const
    {
        if constexpr (!WINDOW) {
            fetch_page(place, tile, index, Cache::vectors(op, page, blockIdx.y, SIDE));
        } else if (index <= tile.position / PAGE_TOKENS) {
            /* The ring may have lost what is hidden, so a visible position stands in for that. */
            place.gather(tile.position + tile.count - index * PAGE_TOKENS, [&](int key) {
                int position = max(index * PAGE_TOKENS + key, window_start(op, tile));
                return reinterpret_cast<const uint4 *>(window.find(tile.position - position)) +
                       Cache::in_row(op, blockIdx.y, SIDE);
            });
        }
    }

    __device__ void start(int index, int page) const
    {
        if constexpr (Cache::IS_FP8) {
            fetch(Landing<WIDTH>{to, 0}, index, page);
        } else {
            fetch(to, index, page);
        }
        commit_copies();
    }

    __device__ void await() const
    {
        if constexpr (Cache::IS_FP8) {
            Landing<WIDTH>{to, 0}.template widen<0>(to);
        }
        await_copies<0>();
    }
};

template <typename Cache, bool WINDOW>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, const PromptTile *tiles,
                  const __grid_constant__ History history)
{
    constexpr int WIDTH = Cache::WIDTH;
    constexpr int HEADS = BLOCK_HEADS<Cache>;
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared<Cache> *>(shared_memory);

    PromptTile tile = tiles[blockIdx.z];
    Lookback window(history, step, tile.first_row);
    const int32_t *pages = step_pages(step) + step_sequences(step)[tile.sequence].first_page;
    int first_page = WINDOW ? window_start(op, tile) / PAGE_TOKENS : 0;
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
    Arrival<Cache, WINDOW, KEYS> keys = {op, tile, window, shared.keys};
    Arrival<Cache, WINDOW, VALUES> values = {op, tile, window, shared.values};
    keys.start(first_page, page);

    Flash<Cache::VALUE_WIDTH, HEADS, PAGE_TOKENS> flash;
    flash.reset();
    for (int index = first_page; index <= last_page; index++) {
        keys.await();
        values.start(index, page);
        page = pages[min(index + 1, last_page)];
        flash.score(shared.queries[my_head], my_query, shared.keys, 0);
        values.await();
        keys.start(index + 1, page);
        if (index == last_page) {
            flash.mask(offset + my_query, 1);
        }
        if constexpr (WINDOW) {
            int first_key = tile.position + my_query + 1 - op.window - index * PAGE_TOKENS;
            flash.hide([&](int query, int key) { return key < first_key + query; });
        }
        flash.accumulate(shared.values, 0, Cache::softmax_scale(op));
    }
    if (blockIdx.x * HEADS + my_head < sharing) {
        store_queries<Cache>(op, flash, head_of(my_head), tile.first_row + my_query,
                             tile.first_row + tile.count);
    }
}

} // namespace

void attend_prompt(CudaDevice *gpu, const AttentionOp &op, const History &window)
{
    const Pass &pass = gpu->pass;
    with_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        dim3 blocks(DIVIDE_UP(heads_sharing(op), BLOCK_HEADS<Cache>), op.shape.kv_heads,
                    pass.prompt_tile_count);
        launch(gpu, op.window > 0 ? attend_kernel<Cache, true> : attend_kernel<Cache, false>,
               {blocks, ATTENTION_THREADS, sizeof(Shared<Cache>)}, op, pass.step, pass.prompt_tiles,
               window);
    });
}
