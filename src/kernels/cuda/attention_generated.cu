/* Attention over every position, for generated rows (see attention_row.cuh).
 *
 * The step's own keys and values are not in the cache when the kernel starts. Each block makes the
 * few that it needs, and patches them into its copy of the page. So everything that it reads from
 * the cache is old, and is asked for before the input is ready. */
#include "kernels/cuda/attention_row.cuh"

namespace
{

template <typename Cache>
struct Pages {
    static constexpr int WIDTH = Cache::WIDTH;
    static constexpr int CHUNKS = WIDTH / 8;
    static constexpr int VECTORS_A_PASS = ATTENTION_THREADS / CHUNKS;
    static constexpr int FRESH_PASSES = DIVIDE_UP(STEP_MAX_GENERATED_RUN, VECTORS_A_PASS);
    static constexpr int SPAN = SPAN_KEYS<Cache>;
    using Span = typename RowShared<Cache>::Span;

    const AttentionOp &op;
    const int32_t *pages;
    HeadSet heads;
    int row;
    int length;
    int old_length;               /* the positions before this step's */
    int own_page;                 /* of the row's position */
    uint4 fresh[2][FRESH_PASSES]; /* this thread's chunks of the keys and values after those */

    __device__ static int vector_in(int pass)
    {
        return pass * VECTORS_A_PASS + threadIdx.x / CHUNKS;
    }

    __device__ void fetch(Span &to, int span, int side) const
    {
        int first = span * (SPAN / PAGE_TOKENS);
        int second = min(first + 1, (length - 1) / PAGE_TOKENS);
        const uint4 *low = Cache::vectors(op, pages[first], heads.kv_head, side);
        const uint4 *high = Cache::vectors(op, pages[second], heads.kv_head, side);
        to.gather(old_length - span * SPAN, [&](size_t key) {
            return (key < PAGE_TOKENS ? low : high) + key % PAGE_TOKENS * Cache::CHUNKS;
        });
    }

    /* This is also where the row's own key and value go into the cache. */
    __device__ void patch(Span &staged, int span, int side) const
    {
        if (span < old_length / SPAN) {
            return;
        }
        int octet = threadIdx.x % CHUNKS;
        int chunk = octet / Cache::CHUNK_OCTETS;
        float scale = Cache::scale(op, side);
#pragma unroll
        for (int pass = 0; pass < FRESH_PASSES; pass++) {
            int position = old_length + vector_in(pass);
            if (position < length && position / SPAN == span) {
                Cache::store(staged.at(position % SPAN, chunk), octet, fresh[side][pass], scale);
                if (position == length - 1 && heads.leads) {
                    uint4 *cached = Cache::vectors(op, own_page, heads.kv_head, side);
                    Cache::store(&cached[position % PAGE_TOKENS * Cache::CHUNKS + chunk], octet,
                                 fresh[side][pass], scale);
                }
            }
        }
        __syncthreads();
    }

    __device__ void compute_turns(RowShared<Cache> &shared) const
    {
        int pairs = op.rope.width / 2;
        for (int i = threadIdx.x; i < (length - old_length) * pairs; i += ATTENTION_THREADS) {
            shared.turns[i / pairs][i % pairs] =
                rope_turn(op.rope, old_length + i / pairs, i % pairs);
        }
        __syncthreads();
    }

    /* Leaves the queries in shared memory, and the fresh keys and values in registers. */
    __device__ void prepare_inputs(RowShared<Cache> &shared, const HeadRotator<WIDTH> &rotator)
    {
        constexpr int PASSES = MMA_QUERIES / VECTORS_A_PASS;
        int chunk = threadIdx.x % CHUNKS;
        int last = length - old_length - 1;
        uint4 queries[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const uint4 *query = query_vector<WIDTH>(op, row, heads.first + vector_in(pass));
            queries[pass] = vector_in(pass) < heads.count ? query[chunk] : uint4{};
        }
#pragma unroll
        for (int i = 0; i < 2 * FRESH_PASSES; i++) {
            int from = row - last + min(vector_in(i / 2), last);
            fresh[i % 2][i / 2] = fresh_vector<WIDTH>(op, from, heads.kv_head, i % 2)[chunk];
        }

#pragma unroll
        for (int pass = 0; pass < FRESH_PASSES; pass++) {
            const float2 *turns = shared.turns[min(vector_in(pass), last)];
            fresh[KEYS][pass] = rotator.apply(fresh[KEYS][pass], true, turns);
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass * VECTORS_A_PASS < heads.count) {
                queries[pass] = rotator.apply(queries[pass], false, shared.turns[last]);
            }
        }
        __syncthreads();
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            *shared.queries.at(vector_in(pass), chunk) = queries[pass];
        }
    }
};

template <typename Cache>
__global__ void __launch_bounds__(ATTENTION_THREADS, ROW_BLOCKS_RESIDENT<Cache::WIDTH>)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, Partials partials)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<RowShared<Cache> *>(shared_memory);
    int row = blockIdx.z;
    bool present = row < step->counts.generated_rows;
    StepRow mine = step_rows(step)[present ? row : 0];
    if (!present || blockIdx.x >= splits_used(mine.position + 1)) {
        wait_for_input();
        return;
    }
    StepSequence sequence = step_sequences(step)[mine.sequence];
    Pages<Cache> source = {
        .op = op,
        .pages = step_pages(step) + sequence.first_page,
        .heads = HeadSet(op),
        .row = row,
        .length = mine.position + 1,
        .old_length = mine.position - (row - sequence.first_row),
        .own_page = step_pages(step)[sequence.first_page + mine.position / PAGE_TOKENS],
    };
    RowAttention<Cache, Pages<Cache>> attention = {op, shared, source, source.heads, row, SPLITS};
    attention.start(blockIdx.x);
    HeadRotator<Cache::WIDTH> rotator(op.query_norm, op.key_norm, op.rope);
    source.compute_turns(shared);
    wait_for_input();

    source.prepare_inputs(shared, rotator);
    attention.run_splits(partials);
}

constexpr int MERGE_THREADS = 256;

/* A block takes some heads of one row, and a thread two columns. Lane i weighs split i. */
template <int WIDTH>
__global__ void __launch_bounds__(MERGE_THREADS, 4)
    merge_kernel(const __grid_constant__ AttentionOp op, const Step *step, Partials partials)
{
    static_assert(int(SPLITS) == int(WARP));
    constexpr int BATCH = SPLITS / 2; /* loads that wait together */
    int row = blockIdx.y;
    int head = 2 * (blockIdx.x * blockDim.x + threadIdx.x) / WIDTH;
    int column = 2 * threadIdx.x % WIDTH;
    bool present = row < step->counts.generated_rows && head < op.shape.heads;
    int used = present ? splits_used(list_length(op, step_rows(step)[row].position)) : 0;
    size_t first = (static_cast<size_t>(row) * op.shape.heads + head) * SPLITS;
    wait_for_input();
    if (!present) {
        return;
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
    float2 gates = output_gates<WIDTH>(op, row, head, column);
    float weight = fast_exp2(scale.x - reduce_lanes(scale.x, Larger()));
    float total = reduce_lanes(weight * scale.y, Add());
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
    *output_pair<WIDTH>(op, row, head, column) =
        pack_pair(sum.x / total * gates.x, sum.y / total * gates.y);
}

} // namespace

Partials take_partials(Scratch *scratch, const AttentionOp &op)
{
    size_t count = size_t{SPLITS} * op.shape.heads * scratch->gpu->pass.generated.capacity;
    Partials partials;
    partials.sums = scratch->take<float>(count * op.shape.head_width);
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
    with_head_width(op, [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        int rows = gpu->pass.generated.capacity;
        int threads = rows > MMA_QUERIES ? MERGE_THREADS : WIDTH / 2;
        dim3 blocks(DIVIDE_UP(op.shape.heads * WIDTH / 2, threads), rows);
        launch(gpu, merge_kernel<WIDTH>, {blocks, threads, 0}, op, gpu->pass.step, partials);
    });
}

void attend_generated(CudaDevice *gpu, const AttentionOp &op)
{
    Scratch scratch = {gpu};
    Partials partials = take_partials(&scratch, op);
    with_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        Grid grid = {split_blocks(gpu, op), ATTENTION_THREADS, sizeof(RowShared<Cache>)};
        launch(gpu, attend_kernel<Cache>, grid, op, gpu->pass.step, partials);
    });
    merge_splits(gpu, op, partials);
}
