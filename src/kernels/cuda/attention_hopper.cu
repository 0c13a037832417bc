/* Attention for prompt rows on Hopper (see hopper.cuh), once fill_cache() has run.
 *
 * A block takes the queries of one tile for two heads that share their keys, a head for each
 * consumer, and walks the sequence's pages in order. A stage is one page's keys and the values of
 * the page before, so a consumer starts both products at once, and then takes its softmax.
 * Stages are BF16, so the producer widens an FP8 cache for both consumers. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/hopper.cuh"

namespace
{

template <int WIDTH>
using Page = Vectors<WIDTH, PAGE_TOKENS>;

template <typename Cache>
struct Stage {
    Page<Cache::WIDTH> keys;
    Page<Cache::VALUE_WIDTH> values;
};

template <typename Cache>
struct Shared {
    static constexpr int STAGES = Cache::WIDTH <= 128 ? 4 : Cache::WIDTH <= 192 ? 3 : 2;
    Page<Cache::WIDTH> queries[CONSUMERS];
    Stage<Cache> stages[STAGES];
    Ring<STAGES> ring;

    __device__ Stage<Cache> &stage(int filling)
    {
        return stages[filling % STAGES];
    }
};

/* Codes are asked for this many fillings early, and land beside the ring. */
template <typename Cache>
constexpr int FILLINGS_AHEAD = Cache::IS_FP8 ? Shared<Cache>::STAGES / 2 : 0;

template <typename Cache>
struct SharedWithCodes : Shared<Cache> {
    alignas(128) Page<Cache::WIDTH> codes[FILLINGS_AHEAD<Cache>]; /* both sides' */
};

template <typename Cache>
using SharedFor = std::conditional_t<Cache::IS_FP8, SharedWithCodes<Cache>, Shared<Cache>>;

/* With an odd number of heads to a key, the last block does its one head twice. */
__device__ int head_of(const AttentionOp &op, int consumer)
{
    int sharing = heads_sharing(op);
    return blockIdx.y * sharing + min(blockIdx.x * CONSUMERS + consumer, sharing - 1);
}

/* Asks for one side of filling number `asked`. `to` is that of the filling which is due now. */
template <typename Cache, int WIDTH>
__device__ void bring(const AttentionOp &op, const PromptTile &tile, SharedFor<Cache> &shared,
                      Page<WIDTH> &to, int side, int asked, int page)
{
    const uint4 *from = Cache::vectors(op, page, blockIdx.y, side);
    if constexpr (Cache::IS_FP8) {
        constexpr int AHEAD = FILLINGS_AHEAD<Cache>;
        /* A narrower page is the first panels of a wider one. */
        Landing<WIDTH> landing = {reinterpret_cast<Page<WIDTH> &>(shared.codes[asked % AHEAD]),
                                  side};
        if (asked >= AHEAD) {
            landing.template widen<2 * AHEAD - 1>(to);
        }
        fetch_page(landing, tile, asked - side, from);
        commit_copies();
    } else {
        fetch_page(to, tile, asked - side, from);
    }
}

template <typename Cache>
__device__ void produce(const AttentionOp &op, PromptTile tile, const int32_t *pages,
                        SharedFor<Cache> &shared)
{
    constexpr int WIDTH = Cache::WIDTH;
    constexpr int AHEAD = FILLINGS_AHEAD<Cache>;
    int last_page = tile.position / PAGE_TOKENS;
    for (int i = 0; i < CONSUMERS; i++) {
        shared.queries[i].fetch(query_vector<WIDTH>(op, tile.first_row, head_of(op, i)),
                                op.qkv.width / 8, tile.count);
    }
    int page_of[2] = {}; /* by side */
    for (int asked = 0; asked <= last_page + 1 + AHEAD; asked++) {
        int filling = asked - AHEAD;
        page_of[VALUES] = page_of[KEYS];
        page_of[KEYS] = pages[min(asked, last_page)];
        if (filling >= 0) {
            shared.ring.await_empty(filling);
        }
        Stage<Cache> &stage = shared.stage(max(filling, 0));
        bring<Cache>(op, tile, shared, stage.keys, KEYS, asked, page_of[KEYS]);
        bring<Cache>(op, tile, shared, stage.values, VALUES, asked, page_of[VALUES]);
        if constexpr (!Cache::IS_FP8) {
            shared.ring.fill(filling);
        } else if (filling >= 0) {
            shared.ring.fill_now(filling);
        }
    }
    finish_copies();
}

template <typename Cache>
struct Consumer {
    static constexpr int WIDTH = Cache::VALUE_WIDTH;
    static constexpr int STEPS = Cache::WIDTH / 16;
    static constexpr bool HOLDS_QUERIES = WIDTH <= 128; /* wider sums leave no registers for them */
    using Keys = Page<Cache::WIDTH>;
    using Values = Page<WIDTH>;

    Keys &queries;
    uint4 held[STEPS];
    uint4 weights[PAGE_TOKENS / 16];
    Flash<WIDTH, 1, PAGE_TOKENS> flash;

    template <bool ADD>
    __device__ void score_step(uint64_t keys, int step)
    {
        int offset = Keys::offset(0, 2 * step);
        if constexpr (HOLDS_QUERIES) {
            wgmma<false, ADD>(flash.scores[0], held[step], keys + offset);
        } else {
            wgmma<false, ADD>(flash.scores[0], describe_panel(&queries) + offset, keys + offset);
        }
    }

    __device__ void score(Keys &keys)
    {
        score_step<false>(describe_panel(&keys), 0);
#pragma unroll
        for (int step = 1; step < STEPS; step++) {
            score_step<true>(describe_panel(&keys), step);
        }
    }

    __device__ void accumulate(Values &values)
    {
#pragma unroll
        for (int step = 0; step < PAGE_TOKENS / 16; step++) {
#pragma unroll
            for (int chunk = 0; chunk < WIDTH / 8; chunk += 8) {
                wgmma<true>(flash.sums[0] + chunk, weights[step],
                            describe_panel(&values) + Values::offset(16 * step, chunk));
            }
        }
    }

    template <bool SCORES, bool ACCUMULATES>
    __device__ void multiply(Shared<Cache> &shared, int filling)
    {
        Stage<Cache> &stage = shared.stage(filling);
        shared.ring.await_full(filling);
        pin_registers(flash.sums[0]);
        pin_registers(weights);
        wgmma_begin();
        if (SCORES) {
            score(stage.keys);
        }
        if (ACCUMULATES) {
            accumulate(stage.values);
        }
        wgmma_commit();
        wgmma_await<0>();
        pin_registers(flash.scores[0]);
        pin_registers(flash.sums[0]);
        shared.ring.release(filling);
    }

    __device__ void weigh(float softmax_scale)
    {
        flash.weigh_all(softmax_scale);
#pragma unroll
        for (int i = 0; i < PAGE_TOKENS / 16; i++) {
            weights[i] = sums_as_operand(flash.scores[0][2 * i], flash.scores[0][2 * i + 1]);
        }
    }
};

template <typename Cache>
__device__ void consume(const AttentionOp &op, PromptTile tile, Shared<Cache> &shared, int index)
{
    int last_page = tile.position / PAGE_TOKENS;
    int my_query = warp_index() % ATTENTION_WARPS * MMA_QUERIES;
    Consumer<Cache> consumer = {shared.queries[index]};
    consumer.flash.reset();
    shared.ring.await_full(0);
#pragma unroll
    for (int step = 0; consumer.HOLDS_QUERIES && step < consumer.STEPS; step++) {
        consumer.held[step] = consumer.queries.as_left(my_query, 2 * step);
    }

    consumer.template multiply<true, false>(shared, 0);
    for (int page = 1; page <= last_page; page++) {
        consumer.weigh(Cache::softmax_scale(op));
        consumer.template multiply<true, true>(shared, page);
    }
    consumer.flash.mask(tile.position % PAGE_TOKENS + my_query, 1);
    consumer.weigh(Cache::softmax_scale(op));
    consumer.template multiply<false, true>(shared, last_page + 1);
    if (blockIdx.x * CONSUMERS + index < heads_sharing(op)) {
        store_queries<Cache>(op, consumer.flash, head_of(op, index), tile.first_row + my_query,
                             tile.first_row + tile.count);
    }
}

template <typename Cache>
__device__ void run_block(const AttentionOp &op, const Step *step, PromptTile tile)
{
    extern __shared__ __align__(PANEL_ALIGNMENT) uint4 panels[];
    auto &shared = *reinterpret_cast<SharedFor<Cache> *>(panels);
    const int32_t *pages = step_pages(step) + step_sequences(step)[tile.sequence].first_page;
    shared.ring.open(0);
    wait_for_input();
    int index = consumer_index();
    if (index < 0) {
        become_producer();
        produce<Cache>(op, tile, pages, shared);
    } else {
        become_consumer();
        consume<Cache>(op, tile, shared, index);
    }
}

template <typename Cache>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_kernel(const __grid_constant__ AttentionOp op, const Step *step, const PromptTile *tiles)
{
    HOPPER_ONLY(run_block<Cache>(op, step, tiles[blockIdx.z]));
}

} // namespace

void attend_hopper(CudaDevice *gpu, const AttentionOp &op)
{
    const Pass &pass = gpu->pass;
    dim3 blocks(DIVIDE_UP(heads_sharing(op), CONSUMERS), op.shape.kv_heads, pass.prompt_tile_count);
    with_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        launch(gpu, hopper_kernel<Cache>, {blocks, HOPPER_THREADS, sizeof(SharedFor<Cache>)}, op,
               pass.step, pass.prompt_tiles);
    });
}
