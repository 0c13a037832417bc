/* Choosing groups takes three kernels: one pools the keys and rotates the queries, one scores every
 * finished group for each row, and one selects the best. The first two here are for a plain
 * indexer. A latent's has them in latent_store.cu and index_weighted.cu.
 *
 * A layer's share of a page is its 16 pooled keys, [group][128] in BF16: one MMA's rows. The scores
 * of all the prompt rows would not fit at once, so they are made a slab of tiles at a time.
 *
 * With a spread, the third only nominates the best that the rank holds, and a fourth elects. */
#include "kernels/cuda/index_scores.cuh"
#include "kernels/cuda/rope.cuh"

namespace
{

constexpr int CHUNKS = KEY_CHUNKS;
constexpr int SLAB_TILES = 16;
constexpr size_t WEIGHTED_SLAB_BYTES = size_t{256} << 20;
constexpr int MOST_HEADS = PLAIN_INDEX_HEADS; /* whose queries a warp keeps in registers */

/* ---- Pooling ---- */

constexpr int POOL_THREADS = ROUND_UP((MOST_HEADS + 1) * CHUNKS, WARP);

/* A block takes one row. Sixteen threads take each query, and the next sixteen the key. */
__global__ void __launch_bounds__(POOL_THREADS) pool_kernel(const __grid_constant__ Index index)
{
    __shared__ float2 turns[2][INDEX_WIDTH / 2]; /* of the row, and of its group's start */
    const Indexer &indexer = index.indexer;
    if (blockIdx.x >= index.step->counts.rows) {
        wait_for_input();
        return;
    }
    Lookback here(index.raw_keys, index.step, blockIdx.x);
    int page = step_row_pages(index.step, here.row)[here.position / PAGE_TOKENS];
    int pairs = index.rope.width / 2;
    for (int i = threadIdx.x; i < 2 * pairs; i += POOL_THREADS) {
        RopePlace place = i < pairs ? rope_row_place(index.step, here.row)
                                    : rope_group_place(index.step, here.row, INDEX_GROUP);
        turns[i / pairs][i % pairs] = rope_turn(index.rope, place, i % pairs);
    }
    HeadRotator<INDEX_WIDTH> rotator(indexer.query_norm, indexer.keys.norm, index.rope);
    __syncthreads();
    wait_for_input();

    int vector = threadIdx.x / CHUNKS;
    int chunk = threadIdx.x % CHUNKS;
    bool is_key = vector == indexer.heads && (here.position + 1) % INDEX_GROUP == 0 &&
                  spread_holds(&index.spread, here.position);
    uint4 *to = nullptr;
    uint4 raw = {};
    if (vector < indexer.heads) {
        to = reinterpret_cast<uint4 *>(row_at(indexer.queries, here.row)) + threadIdx.x;
        raw = *to;
    } else if (is_key) {
        Octet mean = {};
#pragma unroll
        for (int back = INDEX_GROUP - 1; back >= 0; back--) {
            add_scaled(mean, here.load(back, 8 * chunk), 1.0F / INDEX_GROUP);
        }
        to = pooled_key(index, page, spread_place(&index.spread, here.position) / INDEX_GROUP) +
             chunk;
        raw = pack_octet(mean);
    }
    uint4 rotated = rotator.apply(raw, is_key, turns[is_key]);
    if (to) {
        *to = rotated;
    }
}

/* ---- Scoring ---- */

constexpr int SCORE_WARPS = PAGE_TOKENS / 8;

/* One page's scores for eight rows, whose queries the warp holds. */
template <typename Place>
__device__ void score_page(const Index &index, Place page,
                           const uint4 (&queries)[MOST_HEADS][LANE_CHUNKS], float (&scores)[4])
{
    PageKeys keys(index, page);
#pragma unroll
    for (const auto &query : queries) {
        float dots[4] = {};
        keys.multiply(dots, query);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[i] += fmaxf(dots[i], 0.0F);
        }
    }
}

/* The grid is (walkers, tiles). The warps of a block take eight rows each of a prompt tile, and the
 * same pages. For a generated row they take different pages. */
template <bool SPREAD>
__global__ void __launch_bounds__(SCORE_WARPS *WARP, 2)
    score_kernel(const __grid_constant__ Index index, const PromptTile *tiles)
{
    PromptTile tile = slab_tile(index, tiles, blockIdx.y);
    int first_member = tiles ? 8 * warp_index() : 0;
    int walker = tiles ? blockIdx.x : blockIdx.x * SCORE_WARPS + warp_index();
    int walkers = tiles ? gridDim.x : gridDim.x * SCORE_WARPS;
    int groups = (tile.position + tile.count) / INDEX_GROUP;
    KeyPages<SPREAD> pages(index, tile, tile.position + tile.count);
    int page_count = pages.count;
    wait_for_input();
    if (first_member >= tile.count || groups <= index.indexer.budget || walker >= page_count) {
        return;
    }

    int row = tile.first_row + min(first_member + quad_index(), tile.count - 1);
    const auto *projected = reinterpret_cast<const uint4 *>(row_at(index.indexer.queries, row));
    uint4 queries[MOST_HEADS][LANE_CHUNKS];
#pragma unroll
    for (int i = 0; i < MOST_HEADS * LANE_CHUNKS; i++) {
        bool present = i / LANE_CHUNKS < index.indexer.heads;
        queries[i / LANE_CHUNKS][i % LANE_CHUNKS] =
            present ? projected[4 * i + quad_lane()] : uint4{};
    }
    auto next = pages.find(walker);
    for (int page = walker; page < page_count; page += walkers) {
        auto current = next;
        next = pages.find(min(page + walkers, page_count - 1));
        float scores[4] = {};
        score_page(index, current, queries, scores);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int member = first_member + 2 * quad_lane() + i % 2;
            int group = page * PAGE_GROUPS + i / 2 * 8 + quad_index();
            if (member < tile.count) {
                scores_of(index, tiles, blockIdx.y, member)[group] = scores[i];
            }
        }
    }
}

/* ---- Selecting ---- */

constexpr int SELECT_THREADS = 1024;
constexpr int DIGIT_BITS = 11;

/* The scores' bits order them. The best are those above `bits`, and the first
 * `ties` of those equal to it. */
struct Cutoff {
    uint32_t bits;
    int ties;
};

/* Radix selection, from the top digit down. A thread looks after two of a digit's values. */
__device__ Cutoff find_cutoff(const uint32_t *scores, int count, int budget)
{
    constexpr int VALUES = 1 << DIGIT_BITS;
    static_assert(VALUES == 2 * SELECT_THREADS);
    __shared__ int counts[VALUES];
    __shared__ Cutoff found;
    Cutoff cutoff = {0, budget};
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int digit = VALUES - 1 - 2 * threadIdx.x;
        counts[digit] = counts[digit - 1] = 0;
        __syncthreads();
#pragma unroll 8
        for (int i = threadIdx.x; i < count; i += SELECT_THREADS) {
            uint32_t rest = (scores[i] ^ cutoff.bits) >> shift;
            if (rest < VALUES) { /* the digits above agree */
                atomicAdd(&counts[rest], 1);
            }
        }
        __syncthreads();
        int total = 0;
        int above = sum_before(counts[digit] + counts[digit - 1], &total);
        for (int value = digit; value >= digit - 1; value--) {
            if (above < cutoff.ties && above + counts[value] >= cutoff.ties) {
                found = {cutoff.bits | static_cast<uint32_t>(value) << shift, cutoff.ties - above};
            }
            above += counts[value];
        }
        __syncthreads();
        cutoff = found;
    }
    return cutoff;
}

/* Calls choose(place, group) on the best groups. A warp takes a stretch of them in order, having
 * counted what the stretches before it hold. */
template <typename Choose>
__device__ void list_best(const uint32_t *scores, int count, Cutoff cutoff, Choose choose)
{
    int stretch = DIVIDE_UP(count, SELECT_THREADS) * WARP;
    int start = warp_index() * stretch + lane_index();
    int better = 0;
    int equal = 0;
#pragma unroll 8
    for (int i = start; i < min(count, start + stretch); i += WARP) {
        better += scores[i] > cutoff.bits;
        equal += scores[i] == cutoff.bits;
    }
    int total = 0;
    better = __shfl_sync(ALL_LANES, sum_before(better, &total), 0);
    equal = __shfl_sync(ALL_LANES, sum_before(equal, &total), 0);

    unsigned lanes_before = (1U << lane_index()) - 1;
#pragma unroll 4
    for (int i = start; i < start + stretch; i += WARP) {
        uint32_t score = i < count ? scores[i] : 0;
        bool is_better = score > cutoff.bits;
        bool is_equal = score == cutoff.bits && i < count;
        unsigned better_lanes = __ballot_sync(ALL_LANES, is_better);
        unsigned equal_lanes = __ballot_sync(ALL_LANES, is_equal);
        int ties_before = equal + __popc(equal_lanes & lanes_before);
        if (is_better || (is_equal && ties_before < cutoff.ties)) {
            choose(better + __popc(better_lanes & lanes_before) + min(ties_before, cutoff.ties), i);
        }
        better += __popc(better_lanes);
        equal += __popc(equal_lanes);
    }
}

/* A block takes one row. The grid is (rows of a tile, tiles). */
__global__ void __launch_bounds__(SELECT_THREADS, 2)
    select_kernel(const __grid_constant__ Index index, const PromptTile *tiles)
{
    __shared__ int best[CHOICES_A_ROW];
    PromptTile tile = slab_tile(index, tiles, blockIdx.y);
    const int32_t *pages = pages_of(index, tile);
    wait_for_input();
    if (blockIdx.x >= tile.count) {
        return;
    }
    Lookback here(index.raw_keys, index.step, tile.first_row + blockIdx.x);
    here.remember(index.step);

    int groups = (here.position + 1) / INDEX_GROUP;
    int chosen = min(groups, index.indexer.budget);
    if (chosen < groups) {
        const auto *scores =
            reinterpret_cast<const uint32_t *>(scores_of(index, tiles, blockIdx.y, blockIdx.x));
        list_best(scores, groups, find_cutoff(scores, groups, chosen),
                  [&](int place, int group) { best[place] = group; });
        __syncthreads();
    }
    int place = threadIdx.x;
    if (place < chosen + ((here.position + 1) % INDEX_GROUP != 0)) {
        int group = chosen < groups && place < chosen ? best[place] : place + groups - chosen;
        index.choices[static_cast<size_t>(here.row) * CHOICES_A_ROW + place] =
            pages[group / PAGE_GROUPS] * PAGE_GROUPS + group % PAGE_GROUPS;
    }
}

/* ---- Electing ---- */

/* In place of select_kernel. While all of a row's groups fit the budget, none has been scored. */
__global__ void __launch_bounds__(SELECT_THREADS, 2)
    nominate_kernel(const __grid_constant__ Index index, const PromptTile *tiles)
{
    __shared__ int best[INDEX_MAX_BUDGET];
    PromptTile tile = slab_tile(index, tiles, blockIdx.y);
    wait_for_input();
    if (blockIdx.x >= tile.count) {
        return;
    }
    Lookback here(index.raw_keys, index.step, tile.first_row + blockIdx.x);
    here.remember(index.step);

    int budget = index.indexer.budget;
    int held = spread_count_held(&index.spread, here.position + 1) / INDEX_GROUP;
    const auto *scores =
        reinterpret_cast<const uint32_t *>(scores_of(index, tiles, blockIdx.y, blockIdx.x));
    if (held > budget) {
        list_best(scores, held, find_cutoff(scores, held, budget),
                  [&](int place, int group) { best[place] = group; });
        __syncthreads();
    }
    int place = threadIdx.x;
    uint64_t nominee = 0;
    if (place < min(held, budget)) {
        int group = held > budget ? best[place] : place;
        uint64_t score = (here.position + 1) / INDEX_GROUP > budget ? scores[group] : 0;
        nominee = score << 32 | ~static_cast<uint32_t>(spread_group_at(&index.spread, group));
    }
    if (place < budget) {
        index.nominees[static_cast<size_t>(here.row) * budget + place] = nominee;
    }
}

/* What just `budget` of the nominees reach. Groups' numbers count only if equal scores vie. */
__device__ uint64_t find_floor(const uint64_t *nominees, int count, int budget)
{
    __shared__ uint32_t words[MAX_RANKS * INDEX_MAX_BUDGET];
    for (int i = threadIdx.x; i < count; i += SELECT_THREADS) {
        words[i] = nominees[i] >> 32;
    }
    Cutoff score = find_cutoff(words, count, budget);
    int own_ties = 0;
    for (int i = threadIdx.x; i < count; i += SELECT_THREADS) {
        bool ties = words[i] == score.bits;
        own_ties += ties;
        words[i] = ties ? static_cast<uint32_t>(nominees[i]) : 0;
    }
    int ties = 0;
    sum_before(own_ties, &ties);
    uint32_t number = ties > score.ties ? find_cutoff(words, count, score.ties).bits : 0;
    return uint64_t{score.bits} << 32 | number;
}

/* A block takes one row, and a thread one of the rank's own nominees. */
__global__ void __launch_bounds__(SELECT_THREADS, 2)
    elect_kernel(const __grid_constant__ Index index, Election election, RowRange rows,
                 const uint64_t *nominees)
{
    size_t row = rows.first + blockIdx.x;
    if (static_cast<int>(row) >= *rows.end) {
        wait_for_input();
        return;
    }
    int position = step_rows(index.step)[row].position;
    const int32_t *pages = step_row_pages(index.step, row);
    int budget = index.indexer.budget;
    int count = index.spread.team.count * budget;
    wait_for_input();

    uint64_t own = threadIdx.x < budget ? election.own_nominees[row * budget + threadIdx.x] : 0;
    bool all_fit = (position + 1) / INDEX_GROUP <= budget;
    uint64_t floor = all_fit ? 0 : find_floor(nominees + row * count, count, budget);
    bool is_elected = own != 0 && own >= floor;
    int elected = 0;
    int place = sum_before(is_elected, &elected);
    auto choose = [&](int at, int group) {
        election.choices[row * CHOICES_A_ROW + at] = pages[group / PAGE_GROUPS] * PAGE_GROUPS +
                                                     group % PAGE_GROUPS -
                                                     index.spread.groups.first;
    };
    if (is_elected) {
        choose(place, static_cast<int>(~static_cast<uint32_t>(own)));
    }
    if (threadIdx.x == 0) {
        election.counts[row] = elected;
        if (spread_holds(&index.spread, position)) {
            choose(elected, position / INDEX_GROUP); /* which is read only if it is unfinished */
        }
    }
}

/* ---- Launching ---- */

Index describe_index(const CudaDevice *gpu, const AttentionOp &op)
{
    History raw_keys = attention_is_latent(op.shape) ? History{} : plain_index_history(op);
    Index index = {op.indexer, op.rope, raw_keys, gpu->pass.step};
    index.spread = op.spread;
    return index;
}

void score_and_select(CudaDevice *gpu, const Index &index, const PromptTile *tiles, int count)
{
    constexpr int BLOCKS_A_MULTIPROCESSOR = 2;
    bool spread = is_spread(&index.spread);
    if (index.raw_keys.width > 0) {
        int walkers = MAX(4, BLOCKS_A_MULTIPROCESSOR * gpu->multiprocessors / count);
        launch(gpu, spread ? score_kernel<true> : score_kernel<false>,
               {dim3(walkers, count), SCORE_WARPS * WARP, 0}, index, tiles);
    } else {
        score_weighted(gpu, index, tiles, count);
    }
    launch(gpu, spread ? nominate_kernel : select_kernel,
           {dim3(tiles ? PAGE_TOKENS : 1, count), SELECT_THREADS, 0}, index, tiles);
}

/* The scores are of no use afterwards, so their scratch is free again. */
void select_for_all(Scratch scratch, Index index)
{
    CudaDevice *gpu = scratch.gpu;
    const Pass &pass = gpu->pass;
    assert(gpu->plan.limits.positions > 0);
    assert(index.indexer.heads <= INDEX_MAX_HEADS && index.indexer.budget <= INDEX_MAX_BUDGET);

    size_t pages = DIVIDE_UP(gpu->plan.limits.positions, PAGE_TOKENS);
    index.score_stride = ROUND_UP(pages * spread_page_groups(&index.spread), PAGE_GROUPS);
    int slab_tiles = SLAB_TILES;
    if (index.raw_keys.width == 0) {
        int fitting = WEIGHTED_SLAB_BYTES / (PAGE_TOKENS * index.score_stride * sizeof(float));
        slab_tiles = MIN(SLAB_TILES, MAX(fitting, 1));
    }
    int slab_rows = slab_tiles * PAGE_TOKENS;
    int rows = MAX(pass.prompt_tile_count * PAGE_TOKENS, pass.generated.capacity);
    index.scores = scratch.take<float>(MIN(slab_rows, rows) * index.score_stride);

    for (int first = 0; first < pass.generated.capacity; first += slab_rows) {
        index.first_generated = first;
        score_and_select(gpu, index, nullptr, MIN(slab_rows, pass.generated.capacity - first));
    }
    for (int first = 0; first < pass.prompt_tile_count; first += slab_tiles) {
        score_and_select(gpu, index, pass.prompt_tiles + first,
                         MIN(slab_tiles, pass.prompt_tile_count - first));
    }
}

} // namespace

History plain_index_history(const AttentionOp &op)
{
    return {op.indexer.keys.values, INDEX_WIDTH, INDEX_GROUP - 1, op.indexer.keys.ring};
}

void pool_index_keys(CudaDevice *gpu, const AttentionOp &op)
{
    launch(gpu, pool_kernel, {dim3(gpu->pass.all.capacity), POOL_THREADS, 0},
           describe_index(gpu, op));
}

const int32_t *choose_groups(Scratch *scratch, const AttentionOp &op)
{
    Index index = describe_index(scratch->gpu, op);
    index.choices = scratch->take<int32_t>(size_t{CHOICES_A_ROW} * scratch->gpu->pass.all.capacity);
    select_for_all(*scratch, index);
    return index.choices;
}

Election nominate_groups(Scratch *scratch, const AttentionOp &op)
{
    size_t rows = scratch->gpu->pass.all.capacity;
    Election election;
    election.own_nominees = scratch->take<uint64_t>(rows * op.indexer.budget);
    election.choices = scratch->take<int32_t>(rows * CHOICES_A_ROW);
    election.counts = scratch->take<int32_t>(rows);
    Index index = describe_index(scratch->gpu, op);
    index.nominees = election.own_nominees;
    select_for_all(*scratch, index);
    return election;
}

void elect_groups(CudaDevice *gpu, const AttentionOp &op, const Election &election, RowRange rows,
                  const uint64_t *nominees)
{
    launch(gpu, elect_kernel, {dim3(rows.capacity), SELECT_THREADS, 0}, describe_index(gpu, op),
           election, rows, nominees);
}
