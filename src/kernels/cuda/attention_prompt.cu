/* Attention for prompt rows, once fill_cache() has run. A block takes the queries of one tile, for
 * two heads that share their keys if they are narrow enough, and walks the sequence's pages in
 * order. A page's values arrive while its keys are scored, and the next page's keys while its
 * values are summed. A query meets the same pages however its prompt is cut.
 *
 * A window is walked in the same steps of 64 positions, gathered from its ring and from the step.
 * So is what a rank holds of a spread cache, gathered from several pages. */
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

template <typename Cache, int WIDTH, typename Fetch>
__device__ void start_side(Vectors<WIDTH, PAGE_TOKENS> &to, Fetch fetch)
{
    if constexpr (Cache::IS_FP8) {
        fetch(Landing<WIDTH>{to, 0});
    } else {
        fetch(to);
    }
    commit_copies();
}

template <typename Cache, int WIDTH>
__device__ void await_side(Vectors<WIDTH, PAGE_TOKENS> &to)
{
    if constexpr (Cache::IS_FP8) {
        Landing<WIDTH>{to, 0}.template widen<0>(to);
    }
    await_copies<0>();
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
        start_side<Cache>(to, [&](auto &&place) { fetch(place, index, page); });
    }

    __device__ void await() const
    {
        await_side<Cache>(to);
    }
};

/* The queries of a block, and which of them are this warp's. */
template <typename Cache>
struct BlockQueries {
    static constexpr int HEADS = BLOCK_HEADS<Cache>;
    const AttentionOp &op;
    const PromptTile &tile;
    int sharing = heads_sharing(op);
    int my_head = warp_index() * HEADS * MMA_QUERIES / PAGE_TOKENS;
    int my_query = warp_index() * HEADS * MMA_QUERIES % PAGE_TOKENS;

    /* With an odd number of heads to a key, the last block does its one head twice. */
    __device__ int head_of(int i) const
    {
        return blockIdx.y * sharing + min(blockIdx.x * HEADS + i, sharing - 1);
    }

    __device__ void fetch(Shared<Cache> &shared) const
    {
        for (int i = 0; i < HEADS; i++) {
            shared.queries[i].fetch(query_vector<Cache::WIDTH>(op, tile.first_row, head_of(i)),
                                    op.qkv.width / 8, tile.count);
        }
    }

    template <bool SPREAD>
    __device__ void store(const Flash<Cache::VALUE_WIDTH, HEADS, PAGE_TOKENS> &flash) const
    {
        if (blockIdx.x * HEADS + my_head < sharing) {
            store_queries<Cache, SPREAD>(op, flash, head_of(my_head), tile.first_row + my_query,
                                         tile.first_row + tile.count);
        }
    }
};

template <typename Cache>
__device__ Shared<Cache> &block_shared()
{
    extern __shared__ uint4 shared_memory[];
    return *reinterpret_cast<Shared<Cache> *>(shared_memory);
}

template <typename Cache, bool WINDOW>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, const PromptTile *tiles,
                  const __grid_constant__ History history)
{
    auto &shared = block_shared<Cache>();

    PromptTile tile = tiles[blockIdx.z];
    Lookback window(history, step, tile.first_row);
    const int32_t *pages = step_pages(step) + step_sequences(step)[tile.sequence].first_page;
    int first_page = WINDOW ? window_start(op, tile) / PAGE_TOKENS : 0;
    int last_page = tile.position / PAGE_TOKENS;
    int offset = tile.position % PAGE_TOKENS;
    BlockQueries<Cache> queries = {op, tile};
    int my_query = queries.my_query;
    int page = pages[0];
    wait_for_input();

    queries.fetch(shared);
    Arrival<Cache, WINDOW, KEYS> keys = {op, tile, window, shared.keys};
    Arrival<Cache, WINDOW, VALUES> values = {op, tile, window, shared.values};
    keys.start(first_page, page);

    Flash<Cache::VALUE_WIDTH, BLOCK_HEADS<Cache>, PAGE_TOKENS> flash;
    flash.reset();
    for (int index = first_page; index <= last_page; index++) {
        keys.await();
        values.start(index, page);
        page = pages[min(index + 1, last_page)];
        flash.score(shared.queries[queries.my_head], my_query, shared.keys, 0);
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
    queries.template store<false>(flash);
}

/* A tile that lies outside has no rows left, or fewer. */
__device__ PromptTile clip_tile(PromptTile tile, RowRange rows)
{
    int first = max(tile.first_row, rows.first);
    int end = min(tile.first_row + tile.count, rows.first + rows.capacity);
    return {first, end - first, tile.position + first - tile.first_row, tile.sequence};
}

/* The same walk over what the rank holds. A span that a query sees nothing of leaves it as it is.
 */
template <typename Cache>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    held_kernel(const __grid_constant__ AttentionOp op, const Step *step, const PromptTile *tiles,
                RowRange rows)
{
    auto &shared = block_shared<Cache>();
    PromptTile tile = clip_tile(tiles[blockIdx.z], rows);
    if (tile.count <= 0) {
        wait_for_input();
        return;
    }
    HeldGroups groups(op.spread, step_row_pages(step, tile.first_row), tile.position + tile.count);
    int length = spread_count_held(&op.spread, tile.position + tile.count);
    int seen_by_all = spread_count_held(&op.spread, tile.position + 1);
    BlockQueries<Cache> queries = {op, tile};
    int group = groups.find(lane_index());
    auto start = [&](auto &to, int first, int side) {
        start_side<Cache>(to, [&](auto &&place) {
            fetch_held<Cache>(op, place, group, length - first, blockIdx.y, side);
        });
    };
    wait_for_input();

    queries.fetch(shared);
    start(shared.keys, 0, KEYS);
    Flash<Cache::VALUE_WIDTH, BLOCK_HEADS<Cache>, PAGE_TOKENS> flash;
    flash.reset();
    for (int first = 0; first < length; first += PAGE_TOKENS) {
        await_side<Cache>(shared.keys);
        start(shared.values, first, VALUES);
        group = groups.find((first + PAGE_TOKENS) / INDEX_GROUP + lane_index());
        flash.score(shared.queries[queries.my_head], queries.my_query, shared.keys, 0);
        await_side<Cache>(shared.values);
        start(shared.keys, first + PAGE_TOKENS, KEYS);
        if (first + PAGE_TOKENS > seen_by_all) {
            flash.hide([&](int query, int key) {
                int positions = tile.position + queries.my_query + query + 1;
                return first + key >= spread_count_held(&op.spread, positions);
            });
        }
        flash.accumulate(shared.values, 0, Cache::softmax_scale(op));
    }
    await_own_copies<0>();
    queries.template store<true>(flash);
}

template <typename Cache>
Grid tile_grid(const Pass &pass, const AttentionOp &op)
{
    dim3 blocks(DIVIDE_UP(heads_sharing(op), BLOCK_HEADS<Cache>), op.shape.kv_heads,
                pass.prompt_tile_count);
    return {blocks, ATTENTION_THREADS, sizeof(Shared<Cache>)};
}

} // namespace

void attend_prompt(CudaDevice *gpu, const AttentionOp &op, const History &window)
{
    const Pass &pass = gpu->pass;
    with_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        launch(gpu, op.window > 0 ? attend_kernel<Cache, true> : attend_kernel<Cache, false>,
               tile_grid<Cache>(pass, op), op, pass.step, pass.prompt_tiles, window);
    });
}

void attend_held_tiles(CudaDevice *gpu, const AttentionOp &team, RowRange rows)
{
    const Pass &pass = gpu->pass;
    with_cache(team, [&](auto cache) {
        using Cache = decltype(cache);
        launch(gpu, held_kernel<Cache>, tile_grid<Cache>(pass, team), team, pass.step,
               pass.prompt_tiles, rows);
    });
}
