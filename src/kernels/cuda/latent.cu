/* One row's attention to its list of latents (see latent.cuh and latent_list.cuh).
 *
 * A block takes up to 64 heads, which are the MMA's rows, and walks the list in spans of 32. A span
 * is copied to shared memory once, for all heads and for both products, while the one before it is
 * used. Two warps share 16 heads. Each has half of the 512 columns, of the queries and of the sums,
 * in its registers. They add their halves of the scores, and both take the same softmax.
 *
 * A generated row's list is cut into up to 16 splits, by nothing but its length. Each leaves a
 * partial softmax, and a second kernel merges them in order. */
#include "kernels/cuda/latent_list.cuh"

namespace
{

constexpr int BLOCK_HEADS = 64;
constexpr int WARPS = 2 * BLOCK_HEADS / MMA_QUERIES;
constexpr int THREADS = WARPS * WARP;
constexpr int HALF = LATENT_WIDTH / 2;
constexpr int SPAN = 32;
constexpr int LISTED_SPANS = THREADS / SPAN; /* whose addresses are looked up together */
constexpr int MOST_SPLITS = 16;
constexpr int FEWEST_SPANS = 2; /* of a split */
constexpr int SHORT_WINDOW =
    5 * SPAN;                 /* alone, it is done sooner than its splits would be merged */
constexpr int SLAB_ROWS = 64; /* generated rows whose partials exist at once */

__device__ int split_length(int length)
{
    return SPAN * max(FEWEST_SPANS, DIVIDE_UP(length, SPAN * MOST_SPLITS));
}

__device__ size_t first_partial(const AttentionOp &op, const Reading &reading, int row, int head)
{
    return (static_cast<size_t>(row - reading.range.first) * op.shape.heads + head) *
           reading.splits;
}

/* ---- Attending ---- */

using Half = Vectors<HALF, SPAN>;

struct Shared {
    /* By span and half. They hold the block's queries first, and its output last. */
    Half stages[2][2];
    float4 scores[WARPS][SPAN / 8][WARP];
    const uint4 *latents[THREADS];
    float2 turns[PART_WIDTH / 2]; /* that turn the output back */

    __device__ Half &of_head(int head, int half)
    {
        return stages[head / SPAN][half];
    }
};

/* Brings a stretch of a row's list into the stages. A warp copies whole latents. */
template <bool SPREAD>
struct Feed {
    static constexpr int WARP_LATENTS = SPAN / WARPS;
    const AttentionOp &op;
    const Reading &reading;
    Shared &shared;
    int row;
    Extent keys;

    /* The last latent fills up its span, as something stale might be NaN. */
    __device__ void list_from(int span) const
    {
        int key = keys.first + min(span * SPAN + static_cast<int>(threadIdx.x), keys.count - 1);
        shared.latents[threadIdx.x] =
            static_cast<const uint4 *>(find_latent<SPREAD>(op, reading, row, key));
    }

    /* A lane's 16 codes land in the place of one of their two octets, and are widened there. Which
     * of the two it takes `turn`-th keeps eight lanes on different banks. */
    __device__ static int odd_in(int turn)
    {
        return lane_index() / 4 % 2 ^ turn;
    }

    __device__ uint4 *place_of_codes(int span, int key, int turn) const
    {
        Half &half = shared.stages[span % 2][lane_index() / 16];
        return half.at(key, lane_index() % 16 * 2 + odd_in(turn));
    }

    __device__ void fetch(int span) const
    {
        if (span * SPAN < keys.count) {
#pragma unroll
            for (int i = 0; i < WARP_LATENTS; i++) {
                int key = i * WARPS + warp_index();
                const uint4 *from = shared.latents[span % LISTED_SPANS * SPAN + key] + lane_index();
                if (latents_are_fp8(op)) {
                    copy_async(place_of_codes(span, key, 0), from);
                } else {
                    copy_async(shared.stages[span % 2][0].at(key, lane_index()), from);
                    copy_async(shared.stages[span % 2][1].at(key, lane_index()), from + WARP);
                }
            }
        }
        commit_copies();
    }

    __device__ void widen(int span) const
    {
#pragma unroll
        for (int i = 0; i < WARP_LATENTS; i++) {
            int key = i * WARPS + warp_index();
            uint4 codes = *place_of_codes(span, key, 0);
#pragma unroll
            for (int turn = 0; turn < 2; turn++) {
                uint32_t low = odd_in(turn) ? codes.z : codes.x;
                uint32_t high = odd_in(turn) ? codes.w : codes.y;
                *place_of_codes(span, key, turn) = {widen_codes(low, 0), widen_codes(low, 1),
                                                    widen_codes(high, 0), widen_codes(high, 1)};
            }
        }
    }

    __device__ void start() const
    {
        fetch(0);
        fetch(1);
    }

    /* Waits until the block has this span, and gives the stage of the one before to the next. */
    __device__ void advance_to(int span) const
    {
        if (span == 0) {
            await_own_copies<1>();
        } else {
            await_own_copies<0>();
        }
        if (latents_are_fp8(op)) {
            widen(span);
        }
        __syncthreads();
        if (span > 0) {
            fetch(span + 1);
        }
    }
};

/* One warp's 16 heads and 256 columns. */
template <bool SPREAD>
struct Attender {
    static constexpr int CHUNKS = HALF / 8;
    const AttentionOp &op;
    Shared &shared;
    int row;
    Extent heads; /* of the block */
    uint4 queries[CHUNKS / 2];
    Flash<HALF, 1, SPAN> flash;

    __device__ static int half()
    {
        return warp_index() % 2;
    }

    /* Among the block's. */
    __device__ static int first_head()
    {
        return warp_index() / 2 * MMA_QUERIES;
    }

    __device__ bool has_heads() const
    {
        return first_head() < heads.count;
    }

    __device__ void fetch_queries() const
    {
        for (int head = warp_index(); head < ROUND_UP(heads.count, MMA_QUERIES); head += WARPS) {
            const uint4 *from =
                query_vector<LATENT_WIDTH>(op, row, heads.first + min(head, heads.count - 1));
            for (int i = 0; i < 2; i++) {
                copy_async(shared.of_head(head, i).at(head % SPAN, lane_index()),
                           from + i * CHUNKS + lane_index());
            }
        }
        commit_copies();
    }

    __device__ void hold_queries()
    {
        Half &staged = shared.of_head(has_heads() ? first_head() : 0, half());
        int first = has_heads() ? first_head() % SPAN : 0;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            queries[chunk / 2] = staged.as_left(first, chunk);
        }
    }

    __device__ void score(Half &latents)
    {
        auto &scores = flash.scores[0];
#pragma unroll
        for (int i = 0; i < SPAN / 2; i++) {
            scores[i / 4][i % 4] = 0.0F;
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
#pragma unroll
            for (int eight = 0; eight < SPAN / 8; eight += 2) {
                uint4 keys = latents.as_right(8 * eight, chunk);
                mma(scores[eight], queries[chunk / 2], keys.x, keys.y);
                mma(scores[eight + 1], queries[chunk / 2], keys.z, keys.w);
            }
        }
#pragma unroll
        for (int eight = 0; eight < SPAN / 8; eight++) {
            const float *four = scores[eight];
            shared.scores[warp_index()][eight][lane_index()] = {four[0], four[1], four[2], four[3]};
        }
    }

    __device__ void accumulate(Half &latents, int count)
    {
#pragma unroll
        for (int eight = 0; eight < SPAN / 8; eight++) {
            float4 other = shared.scores[warp_index() ^ 1][eight][lane_index()];
            flash.scores[0][eight][0] += other.x;
            flash.scores[0][eight][1] += other.y;
            flash.scores[0][eight][2] += other.z;
            flash.scores[0][eight][3] += other.w;
        }
        flash.mask(count - 1, 0);
        flash.accumulate(latents, 0, op.softmax_scale * latent_scale(op));
    }

    __device__ void attend(const Feed<SPREAD> &feed)
    {
        flash.reset();
        for (int span = 0; span * SPAN < feed.keys.count; span++) {
            Half &latents = shared.stages[span % 2][half()];
            feed.advance_to(span);
            if (has_heads()) {
                score(latents);
            }
            __syncthreads();
            if (has_heads()) {
                accumulate(latents, feed.keys.count - span * SPAN);
            }
            if ((span + 2) % LISTED_SPANS == 0) {
                feed.list_from(span + 2);
            }
        }
    }

    __device__ void leave_partials(const Reading &reading, int split) const
    {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            int head = first_head() + 8 * query + quad_index();
            float total = flash.total(0, query);
            if (head >= heads.count) {
                continue;
            }
            size_t at = first_partial(op, reading, row, heads.first + head) + split;
            auto *to = reinterpret_cast<float2 *>(reading.partials.sums + at * LATENT_WIDTH +
                                                  half() * HALF);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const float *sum = &flash.sums[0][chunk][2 * query];
                to[4 * chunk + quad_lane()] = make_float2(sum[0], sum[1]);
            }
            if (half() == 0 && quad_lane() == 0) {
                reading.partials.scales[at] = {flash.highest[0][query], total};
            }
        }
    }

    __device__ void stage_output(Half &staged, int query) const
    {
        constexpr int FIRST_TURNED = CHUNKS - PART_WIDTH / 8;
        int head = first_head() + 8 * query + quad_index();
        float sink = sink_score(op, heads.first + min(head, heads.count - 1));
        float total = flash.total(0, query) + fast_exp2(sink - flash.highest[0][query]);
        float scale = latent_scale(op) / total;
        if (SPREAD && head < heads.count && half() == 0 && quad_lane() == 0) {
            leave_weight<LATENT_WIDTH>(op, row, heads.first + head, flash.highest[0][query], total);
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const float *sum = &flash.sums[0][chunk][2 * query];
            float pair[] = {sum[0] * scale, sum[1] * scale};
            if (chunk >= FIRST_TURNED && half() == 1) {
                turn_pair(pair, shared.turns[4 * (chunk - FIRST_TURNED) + quad_lane()]);
            }
            reinterpret_cast<uint32_t *>(staged.at(head % SPAN, chunk))[quad_lane()] =
                pack_pair(pair[0], pair[1]);
        }
    }

    /* Through shared memory, so that whole lines are written. */
    __device__ void write_output() const
    {
        Half &staged = shared.of_head(first_head(), half());
        stage_output(staged, 0);
        stage_output(staged, 1);
        __syncwarp();
#pragma unroll 4
        for (int head = first_head(); head < min(first_head() + MMA_QUERIES, heads.count); head++) {
            int column = half() * HALF + 8 * lane_index();
            uint32_t *to = output_pair<LATENT_WIDTH, SPREAD>(op, row, heads.first + head, column);
            *reinterpret_cast<uint4 *>(to) = *staged.at(head % SPAN, lane_index());
        }
    }
};

/* With a spread, this waits for the input. */
template <bool SPREAD>
__device__ int find_length(const AttentionOp &op, const Reading &reading, int row)
{
    if constexpr (SPREAD) {
        wait_for_input();
        return count_held_latents(op, reading, row);
    } else {
        return count_latents(op, reading.step, row);
    }
}

/* The grid is (rows, splits, sets of heads). */
template <bool SPREAD>
__global__ void __launch_bounds__(THREADS, 1)
    attend_kernel(const __grid_constant__ AttentionOp op, const __grid_constant__ Reading reading)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared *>(shared_memory);
    int row = reading.range.first + blockIdx.x;
    bool present = row < *reading.range.end;
    int length = present ? find_length<SPREAD>(op, reading, row) : 0;
    int first_head = blockIdx.z * reading.block_heads;
    Extent heads = {first_head, min(reading.block_heads, op.shape.heads - first_head)};
    if (SPREAD && present && length == 0 && reading.splits == 0 && threadIdx.x < heads.count) {
        leave_weight<LATENT_WIDTH>(op, row, heads.first + threadIdx.x, 0.0F, 0.0F);
    }
    int stretch = reading.splits > 0 ? split_length(length) : length;
    int first_key = blockIdx.y * stretch;
    if (first_key >= length) {
        wait_for_input();
        return;
    }
    if (reading.splits == 0 && threadIdx.x < PART_WIDTH / 2) {
        int position = step_rows(reading.step)[row].position;
        shared.turns[threadIdx.x] = trailing_turn(op.rope, -position, 2 * threadIdx.x);
    }
    Feed<SPREAD> feed = {op, reading, shared, row, {first_key, min(stretch, length - first_key)}};
    Attender<SPREAD> attender = {op, shared, row, heads};
    wait_for_input();

    attender.fetch_queries();
    feed.list_from(0);
    await_copies<0>();
    attender.hold_queries();
    __syncthreads();
    feed.start();
    attender.attend(feed);
    __syncthreads();
    if (attender.has_heads() && reading.splits > 0) {
        attender.leave_partials(reading, blockIdx.y);
    } else if (attender.has_heads()) {
        attender.write_output();
    }
}

/* ---- Merging ---- */

constexpr int MERGE_THREADS = LATENT_WIDTH / 4;

/* The grid is (rows, heads), and a thread takes four columns. Lane i weighs split i. */
template <bool SPREAD>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ AttentionOp op, const __grid_constant__ Reading reading)
{
    int row = reading.range.first + blockIdx.x;
    if (row >= *reading.range.end) {
        wait_for_input();
        return;
    }
    int head = blockIdx.y;
    int column = 4 * threadIdx.x;
    size_t first = first_partial(op, reading, row, head);
    float sink = sink_score(op, head);
    QuartetTurns turns(op.rope, -step_rows(reading.step)[row].position);
    int length = find_length<SPREAD>(op, reading, row);
    int used = DIVIDE_UP(length, split_length(length));
    wait_for_input();

    const Partials &partials = reading.partials;
    float2 scale =
        lane_index() < used ? partials.scales[first + lane_index()] : make_float2(-INFINITY, 0.0F);
    Quartet sums[MOST_SPLITS];
#pragma unroll
    for (int split = 0; split < MOST_SPLITS; split++) {
        const float *at = partials.sums + (first + split) * LATENT_WIDTH + column;
        sums[split] = split < used ? load_quartet(at) : Quartet{};
    }
    float highest = reduce_lanes(scale.x, Larger());
    float weight = fast_exp2(scale.x - highest);
    float total = reduce_lanes(weight * scale.y, Add()) + fast_exp2(sink - highest);
    float share = weight * latent_scale(op) / total;
    Quartet sum = {};
#pragma unroll
    for (int split = 0; split < MOST_SPLITS; split++) {
        float of_split = __shfl_sync(ALL_LANES, share, split);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sum.values[i] = fmaf(of_split, sums[split].values[i], sum.values[i]);
        }
    }
    if (column >= LATENT_WIDTH - PART_WIDTH) {
        turns.apply(sum);
    }
    store_quartet(
        reinterpret_cast<Bf16 *>(output_pair<LATENT_WIDTH, SPREAD>(op, row, head, column)), sum);
    if (SPREAD && column == 0) {
        leave_weight<LATENT_WIDTH>(op, row, head, highest, used > 0 ? total : 0.0F);
    }
}

/* ---- Launching ---- */

/* Reading::splits, for generated rows. */
int most_splits(const AttentionOp &op)
{
    int longest = op.window + (op.sees_whole_run ? STEP_MAX_DRAFTS : 0);
    if (op.window > 0 && op.pooled.shape.ratio == 0 && longest <= SHORT_WINDOW) {
        return 0;
    }
    if (op.window == 0 || op.indexer.heads == 0) {
        return MOST_SPLITS;
    }
    return MIN(MOST_SPLITS, DIVIDE_UP(longest + op.indexer.budget, FEWEST_SPANS * SPAN));
}

/* A head's result does not depend on which others share its block. So while multiprocessors would
 * idle, a block takes fewer. */
void attend_range(CudaDevice *gpu, const AttentionOp &op, Reading reading)
{
    dim3 blocks(reading.range.capacity, MAX(reading.splits, 1));
    for (reading.block_heads = MMA_QUERIES;; reading.block_heads *= 2) {
        blocks.z = DIVIDE_UP(op.shape.heads, reading.block_heads);
        if (reading.block_heads == BLOCK_HEADS ||
            static_cast<int>(blocks.x * blocks.y * blocks.z) <= gpu->multiprocessors) {
            break;
        }
    }
    bool spread = is_spread(&op.spread);
    launch(gpu, spread ? attend_kernel<true> : attend_kernel<false>,
           {blocks, THREADS, sizeof(Shared)}, op, reading);
    if (reading.splits > 0) {
        launch(gpu, spread ? merge_kernel<true> : merge_kernel<false>,
               {dim3(blocks.x, op.shape.heads), MERGE_THREADS, 0}, op, reading);
    }
}

void attend_generated_rows(Scratch *scratch, const AttentionOp &op, Reading reading, RowRange all)
{
    reading.splits = most_splits(op);
    int slab = reading.splits > 0 ? MIN(all.capacity, SLAB_ROWS) : all.capacity;
    size_t partials = static_cast<size_t>(slab) * op.shape.heads * reading.splits;
    reading.partials.sums = scratch->take<float>(partials * LATENT_WIDTH);
    reading.partials.scales = scratch->take<float2>(partials);
    for (int first = 0; first < all.capacity; first += slab) {
        reading.range = {all.first + first, MIN(slab, all.capacity - first), all.end, false};
        attend_range(scratch->gpu, op, reading);
    }
}

void attend_all_rows(Scratch *scratch, const AttentionOp &op, const History &window)
{
    const Pass &pass = scratch->gpu->pass;
    Reading reading = {pass.step, pass.prompt, window};
    if (op.indexer.heads > 0) {
        reading.choices = choose_groups(scratch, op);
    }
    attend_generated_rows(scratch, op, reading, pass.generated);
    if (pass.prompt.capacity > 0) {
        attend_range(scratch->gpu, op, reading);
    }
}

} // namespace

void attend_held_latents(Scratch scratch, const AttentionOp &team, const Slab &slab,
                         const History &window)
{
    Reading reading = {scratch.gpu->pass.step, slab.rows, window, slab.choices};
    reading.counts = slab.counts;
    if (slab.rows.prompt) {
        attend_range(scratch.gpu, team, reading);
    } else {
        attend_generated_rows(&scratch, team, reading, slab.rows);
    }
}

void attend_latent(CudaDevice *gpu, const AttentionOp &op)
{
    Scratch scratch = {gpu};
    History window = describe_window(&scratch, op);
    PoolHistories pooled = pool_histories(op.pooled);
    PoolHistories keys = pool_histories(op.indexer.keys);
    store_latents(gpu, with_own_heads(gpu, op), {window, pooled, keys});
    if (!op.stores_only) {
        (is_spread(&op.spread) ? attend_as_team : attend_all_rows)(&scratch, op, window);
    }
    if (gpu->pass.prompt.capacity > 0) {
        remember_rows(gpu, {{window, pooled.values, pooled.gates, keys.values, keys.gates}},
                      gpu->pass.prompt);
    }
}
