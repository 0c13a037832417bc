/* Attention over every position or over a window, for generated rows (see attention_row.cuh).
 *
 * The step's own keys and values are not in the cache when the kernel starts. Each block makes the
 * few that it needs, and patches them into its copy of the span. So everything that it reads from
 * the cache is old, and is asked for before the input is ready. */
#include "kernels/cuda/attention_row.cuh"

namespace
{

/* Where a row's old keys and values are, and where its own go. */
template <typename Cache>
struct Pages {
    static constexpr bool IS_WINDOW = false;
    const int32_t *pages;
    int last_page; /* that the row reads */
    int own_page;
    int own_place;

    __device__ Pages(const History &, const Step *step, int row, Extent reach)
        : pages(step_row_pages(step, row)), last_page((reach.count - 1) / PAGE_TOKENS)
    {
        int position = step_rows(step)[row].position;
        own_page = pages[position / PAGE_TOKENS];
        own_place = position % PAGE_TOKENS;
    }

    template <typename Span>
    __device__ void fetch(const AttentionOp &op, Span &to, int span, int count, int kv_head,
                          int side) const
    {
        int first = span * (SPAN_KEYS<Cache> / PAGE_TOKENS);
        const uint4 *low = Cache::vectors(op, pages[first], kv_head, side);
        const uint4 *high = Cache::vectors(op, pages[min(first + 1, last_page)], kv_head, side);
        to.gather(count, [&](size_t key) {
            return (key < PAGE_TOKENS ? low : high) + key % PAGE_TOKENS * Span::CHUNKS;
        });
    }

    __device__ uint4 *own(const AttentionOp &op, int kv_head, int side) const
    {
        return Cache::vectors(op, own_page, kv_head, side) + own_place * Cache::chunks(side);
    }
};

template <typename Cache>
struct Window {
    static constexpr bool IS_WINDOW = true;
    uint4 *ring;
    int rows;
    int row_chunks;
    int start; /* the window's first position */
    int own_place;

    __device__ Window(const History &window, const Step *step, int row, Extent reach)
        : rows(ring_rows(window.depth)), row_chunks(window.width / 8), start(reach.first)
    {
        Lookback here(window, step, row);
        ring = reinterpret_cast<uint4 *>(here.in_ring(0));
        own_place = here.position % rows;
    }

    template <typename Span>
    __device__ void fetch(const AttentionOp &op, Span &to, int span, int count, int kv_head,
                          int side) const
    {
        const uint4 *vectors = ring + Cache::in_row(op, kv_head, side);
        int first = (start + span * SPAN_KEYS<Cache>) % rows;
        to.gather(count, [&](int key) {
            int place = first + key < rows ? first + key : first + key - rows;
            return vectors + min(place, rows - 1) * row_chunks;
        });
    }

    __device__ uint4 *own(const AttentionOp &op, int kv_head, int side) const
    {
        return ring + own_place * row_chunks + Cache::in_row(op, kv_head, side);
    }
};

/* A row's list: old positions from a Store, then the fresh ones of its run. */
template <typename Cache, typename Store>
struct Positions {
    static constexpr int WIDTH = Cache::WIDTH;
    static constexpr int LANES = HeadRotator<WIDTH>::LANES;
    static constexpr int VECTORS_A_PASS = ATTENTION_THREADS / LANES;
    static constexpr int FRESH_PASSES = DIVIDE_UP(STEP_MAX_GENERATED_RUN, VECTORS_A_PASS);
    static constexpr int SPAN = SPAN_KEYS<Cache>;

    const AttentionOp &op;
    Store store;
    HeadSet heads;
    int row;
    int in_run; /* the row's place */
    int length;
    int old_length;               /* below 0 if the run starts before the window does */
    uint4 fresh[2][FRESH_PASSES]; /* this thread's chunks of the run's keys and values */

    __device__ static int vector_in(int pass)
    {
        return pass * VECTORS_A_PASS + threadIdx.x / LANES;
    }

    __device__ static bool has_octet(int side)
    {
        return threadIdx.x % LANES < Cache::octets(side);
    }

    template <typename Span>
    __device__ void fetch(Span &to, int span, int side) const
    {
        store.fetch(op, to, span, old_length - span * SPAN, heads.kv_head, side);
    }

    /* This is also where the row's own key and value go into the cache. */
    template <typename Span>
    __device__ void patch(Span &staged, int span, int side) const
    {
        if (span < old_length / SPAN) {
            return;
        }
        int octet = threadIdx.x % LANES;
        int chunk = octet / Cache::CHUNK_OCTETS;
        float scale = Cache::scale(op, side);
#pragma unroll
        for (int pass = 0; pass < FRESH_PASSES; pass++) {
            unsigned key = old_length + vector_in(pass);
            if (key < length && key / SPAN == span && has_octet(side)) {
                Cache::store(staged.at(key % SPAN, chunk), octet, fresh[side][pass], scale);
                if (vector_in(pass) == in_run && heads.leads) {
                    Cache::store(store.own(op, heads.kv_head, side) + chunk, octet,
                                 fresh[side][pass], scale);
                }
            }
        }
        __syncthreads();
    }

    __device__ void compute_turns(RowShared<Cache> &shared, int run_start) const
    {
        int pairs = op.rope.width / 2;
        for (int i = threadIdx.x; i < (length - old_length) * pairs; i += ATTENTION_THREADS) {
            shared.turns[i / pairs][i % pairs] =
                rope_turn(op.rope, run_start + i / pairs, i % pairs);
        }
        __syncthreads();
    }

    /* Leaves the queries in shared memory, and the fresh keys and values in registers. */
    __device__ void prepare_inputs(RowShared<Cache> &shared, const HeadRotator<WIDTH> &rotator)
    {
        constexpr int PASSES = MMA_QUERIES / VECTORS_A_PASS;
        int chunk = threadIdx.x % LANES;
        int last = length - old_length - 1;
        uint4 queries[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const uint4 *query = query_vector<WIDTH>(op, row, heads.first + vector_in(pass));
            bool present = vector_in(pass) < heads.count && has_octet(KEYS);
            queries[pass] = present ? query[chunk] : uint4{};
        }
#pragma unroll
        for (int i = 0; i < 2 * FRESH_PASSES; i++) {
            int from = row - in_run + min(vector_in(i / 2), last);
            const uint4 *vector = fresh_vector<Cache>(op, from, heads.kv_head, i % 2);
            fresh[i % 2][i / 2] = has_octet(i % 2) ? vector[chunk] : uint4{};
        }

#pragma unroll
        for (int pass = 0; pass < FRESH_PASSES; pass++) {
            const float2 *turns = shared.turns[min(vector_in(pass), last)];
            fresh[KEYS][pass] = rotator.apply(fresh[KEYS][pass], true, turns);
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * VECTORS_A_PASS < heads.count) {
                queries[pass] = rotator.apply(queries[pass], false, shared.turns[in_run]);
            }
        }
        __syncthreads();
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (has_octet(KEYS)) {
                *shared.queries.at(vector_in(pass), chunk) = queries[pass];
            }
        }
    }
};

__host__ __device__ bool has_short_window(const AttentionOp &op)
{
    return op.window > 0 && op.window <= 2 * DEAL_KEYS;
}

template <typename Cache, typename Store>
__global__ void __launch_bounds__(ATTENTION_THREADS, ROW_BLOCKS_RESIDENT<Cache::WIDTH>)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, Partials partials,
                  const __grid_constant__ History window)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<RowShared<Cache> *>(shared_memory);
    int row = blockIdx.z;
    bool present = row < step->counts.generated_rows;
    Extent reach = attention_reach(&op, step, present ? row : 0);
    if (!present || blockIdx.x >= splits_used(reach.count)) {
        wait_for_input();
        return;
    }
    int in_run = row - step_row_sequence(step, row)->first_row;
    int run_start = step_rows(step)[row].position - in_run;
    int drift = op.rope.has_axes ? step_rows(step)[row].drift.time : 0; /* they are all text */
    Positions<Cache, Store> source = {
        .op = op,
        .store = Store(window, step, row, reach),
        .heads = HeadSet(op),
        .row = row,
        .in_run = in_run,
        .length = reach.count,
        .old_length = run_start - reach.first,
    };
    bool is_whole = Store::IS_WINDOW && has_short_window(op);
    RowAttention<Cache, Positions<Cache, Store>> attention = {
        op, shared, source, source.heads, row, is_whole ? 1 : SPLITS,
    };
    if (is_whole) {
        attention.start_whole();
    } else {
        attention.start(blockIdx.x);
    }
    HeadRotator<Cache::WIDTH> rotator(op.query_norm, op.key_norm, op.rope);
    source.compute_turns(shared, run_start + drift);
    wait_for_input();

    source.prepare_inputs(shared, rotator);
    if (is_whole) {
        attention.run_whole();
    } else {
        attention.run_splits(partials);
    }
}

constexpr int MERGE_THREADS = 256;

/* A block takes some heads of one row, and a thread two columns. Lane i weighs split i. */
template <int QUERY_WIDTH, int WIDTH, bool SPREAD>
__global__ void __launch_bounds__(MERGE_THREADS, 4)
    merge_kernel(const __grid_constant__ AttentionOp op, const Step *step, Partials partials,
                 Slab slab)
{
    static_assert(int(SPLITS) == int(WARP));
    constexpr int BATCH = SPLITS / 2; /* loads that wait together */
    int row = SPREAD ? slab.rows.first + blockIdx.y : blockIdx.y;
    int head = 2 * (blockIdx.x * blockDim.x + threadIdx.x) / WIDTH;
    int column = 2 * threadIdx.x % WIDTH;
    bool present = row < step->counts.generated_rows && head < op.shape.heads;
    int used = present ? splits_used(list_length(op, step, row)) : 0;
    float sink = present ? sink_score(op, head) : 0.0F;
    size_t first = (static_cast<size_t>(row) * op.shape.heads + head) * SPLITS;
    wait_for_input();
    if (!present) {
        return;
    }
    if constexpr (SPREAD) {
        used = splits_used(held_length(op, step, slab, row));
    }
    float2 scale =
        lane_index() < used ? partials.scales[first + lane_index()] : make_float2(-INFINITY, 0.0F);
    float2 sums[BATCH];
    auto load_batch = [&](int from) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float *at = partials.sums + (first + from + i) * WIDTH + column;
            sums[i] = from + i < used ? *reinterpret_cast<const float2 *>(at) : float2{};
        }
    };
    load_batch(0);
    float2 gates = output_gates<QUERY_WIDTH>(op, row, head, column);
    float highest = reduce_lanes(scale.x, Larger());
    float weight = fast_exp2(scale.x - highest);
    float total = reduce_lanes(weight * scale.y, Add()) + fast_exp2(sink - highest);
    float2 sum = {};
#pragma unroll 1
    for (int from = 0; from < used; from += BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float of_split = __shfl_sync(ALL_LANES, weight, from + i);
            sum.x = fmaf(of_split, sums[i].x, sum.x);
            sum.y = fmaf(of_split, sums[i].y, sum.y);
        }
        load_batch(from + BATCH);
    }
    *output_pair<WIDTH, SPREAD>(op, row, head, column) =
        pack_pair(sum.x / total * gates.x, sum.y / total * gates.y);
    if (SPREAD && column == 0) {
        leave_weight<WIDTH>(op, row, head, highest, used > 0 ? total : 0.0F);
    }
}

template <bool SPREAD>
void launch_merge(CudaDevice *gpu, const AttentionOp &op, Partials partials, const Slab &slab)
{
    with_cache(op, [&](auto cache) {
        constexpr int WIDTH = decltype(cache)::VALUE_WIDTH;
        int rows = slab.rows.capacity;
        int threads = rows > MMA_QUERIES ? MERGE_THREADS : WIDTH / 2;
        dim3 blocks(DIVIDE_UP(op.shape.heads * WIDTH / 2, threads), rows);
        launch(gpu, merge_kernel<decltype(cache)::WIDTH, WIDTH, SPREAD>, {blocks, threads, 0}, op,
               gpu->pass.step, partials, slab);
    });
}

} // namespace

Partials take_partials(Scratch *scratch, const AttentionOp &op)
{
    size_t count = size_t{SPLITS} * op.shape.heads * scratch->gpu->pass.generated.capacity;
    Partials partials;
    partials.sums = scratch->take<float>(count * op.shape.value_width);
    partials.scales = scratch->take<float2>(count);
    return partials;
}

/* A large batch fills the GPU with fewer blocks a row, each doing several splits. */
dim3 split_blocks(CudaDevice *gpu, const AttentionOp &op)
{
    constexpr int BLOCKS_A_MULTIPROCESSOR = 12;
    constexpr int FEWEST_AT_ONCE = 4;
    int rows = gpu->pass.generated.capacity;
    int at_once = BLOCKS_A_MULTIPROCESSOR * gpu->multiprocessors / (rows * head_sets(op));
    return dim3(MIN(SPLITS, MAX(FEWEST_AT_ONCE, at_once)), head_sets(op), rows);
}

void merge_splits(CudaDevice *gpu, const AttentionOp &op, Partials partials)
{
    launch_merge<false>(gpu, op, partials, {gpu->pass.generated});
}

void merge_held_splits(CudaDevice *gpu, const AttentionOp &team, Partials partials,
                       const Slab &slab)
{
    launch_merge<true>(gpu, team, partials, slab);
}

void attend_generated(CudaDevice *gpu, const AttentionOp &op)
{
    Scratch scratch = {gpu};
    bool is_whole = has_short_window(op);
    Partials partials = is_whole ? Partials{} : take_partials(&scratch, op);
    dim3 blocks = split_blocks(gpu, op);
    blocks.x = is_whole ? 1 : blocks.x;
    with_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        auto kernel = op.window > 0 ? attend_kernel<Cache, Window<Cache>>
                                    : attend_kernel<Cache, Pages<Cache>>;
        launch(gpu, kernel, {blocks, ATTENTION_THREADS, sizeof(RowShared<Cache>)}, op,
               gpu->pass.step, partials, describe_window(nullptr, op));
    });
    if (!is_whole) {
        merge_splits(gpu, op, partials);
    }
}
