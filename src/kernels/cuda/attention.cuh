/* What the attention kernels share: the layout of their operands, and one warp's flash attention.
 */
#pragma once

#include <type_traits>

#include "kernels/cuda/attention_cache.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/rope.cuh"
#include "kernels/cuda/spread.cuh"

enum {
    ATTENTION_WARPS = VECTOR_WARPS,
    ATTENTION_THREADS = VECTOR_THREADS,
    MMA_QUERIES = 16,
    WEIGHT_COLUMNS = 8, /* after each head of a team's output: see leave_weight() */
};

void attend_generated(CudaDevice *gpu, const AttentionOp &op);
void attend_prompt(CudaDevice *gpu, const AttentionOp &op, const History &window);
void attend_hopper(CudaDevice *gpu, const AttentionOp &op);
void attend_sparse(CudaDevice *gpu, const AttentionOp &op);
void attend_latent(CudaDevice *gpu, const AttentionOp &op);

/* attention_team.cu. The first gives the op as it is for storing, with only the queries that the
 * rank's own rows have. The second does all that comes after storing. */
AttentionOp with_own_heads(const CudaDevice *gpu, const AttentionOp &op);
void attend_as_team(Scratch *scratch, const AttentionOp &op, const History &window);

/* These attend with a team's queries to what the rank holds. */
void attend_held_rows(Scratch scratch, const AttentionOp &team, const Slab &slab);
void attend_held_tiles(CudaDevice *gpu, const AttentionOp &team, RowRange rows);
void attend_held_latents(Scratch scratch, const AttentionOp &team, const Slab &slab,
                         const History &window);

/* A run of prompt rows may be longer than a window's ring. So its keys and values wait in scratch
 * memory, as the ring will have them, until all have attended. This has no width if the op has no
 * window, and no rows if `scratch` is NULL. */
History describe_window(Scratch *scratch, const AttentionOp &op);

/* Rotates the rows' queries in place, and puts their keys and values into the cache, or into the
 * rows of a window. */
void fill_cache(CudaDevice *gpu, const AttentionOp &op, const History &window, RowRange range);

template <int WIDTH, int VALUE_WIDTH, typename Run>
bool with_cache_of(const AttentionOp &op, Run run)
{
    if (op.shape.head_width != WIDTH || op.shape.value_width != VALUE_WIDTH) {
        return false;
    }
    if (op.cache_scales.key > 0) {
        run(KvCache<WIDTH, VALUE_WIDTH, FORMAT_E4M3>());
    } else {
        run(KvCache<WIDTH, VALUE_WIDTH, FORMAT_BF16>());
    }
    return true;
}

/* These two call `run` with the op's KvCache, and are false if they know of none. This one knows
 * those whose keys and values are equally wide. */
template <typename Run>
bool with_even_cache(const AttentionOp &op, Run run)
{
    return with_cache_of<64, 64>(op, run) || with_cache_of<128, 128>(op, run) ||
           with_cache_of<256, 256>(op, run);
}

template <typename Run>
bool with_cache(const AttentionOp &op, Run run)
{
    return with_even_cache(op, run) || with_cache_of<192, 128>(op, run);
}

/* A softmax over some of the keys, for each [row][head][split]. */
struct Partials {
    float *sums;    /* as wide as a value */
    float2 *scales; /* the highest score, and the total weight */
};

/* How many keys a row attends to, not counting pooled rows. */
__device__ inline int list_length(const AttentionOp &op, const Step *step, int row)
{
    if (op.indexer.heads == 0 || op.window > 0) {
        return attention_reach(&op, step, row).count;
    }
    int positions = step_rows(step)[row].position + 1;
    return min(positions / INDEX_GROUP, op.indexer.budget) * INDEX_GROUP + positions % INDEX_GROUP;
}

/* As a power of two. Its weight joins a softmax's total last. If that overflows, the output is 0,
 * as it should be. */
__device__ inline float sink_score(const AttentionOp &op, int head)
{
    return op.sinks ? op.sinks[head] * static_cast<float>(M_LOG2E) : -INFINITY;
}

__host__ __device__ inline int heads_sharing(const AttentionOp &op)
{
    return op.shape.heads / op.shape.kv_heads;
}

template <int WIDTH>
__device__ inline uint4 *query_vector(const AttentionOp &op, int row, int head)
{
    return reinterpret_cast<uint4 *>(row_at<Bf16>(op.qkv, row) + (head << op.gated) * WIDTH);
}

template <typename Cache>
__device__ inline uint4 *fresh_vector(const AttentionOp &op, int row, int kv_head, int side)
{
    return query_vector<Cache::WIDTH>(op, row, op.shape.heads) +
           Cache::in_row(op, kv_head, side) * Cache::CHUNK_OCTETS;
}

/* What two neighbouring columns of a head's output are multiplied by. */
template <int WIDTH> /* of a query */
__device__ inline float2 output_gates(const AttentionOp &op, int row, int head, int column)
{
    if (!op.gated) {
        return make_float2(1.0F, 1.0F);
    }
    const auto *pairs = reinterpret_cast<const uint32_t *>(query_vector<WIDTH>(op, row, head));
    float2 gates = unpack_pair(pairs[(WIDTH + column) / 2]);
    return make_float2(sigmoid(gates.x), sigmoid(gates.y));
}

template <int WIDTH, bool SPREAD = false> /* of a value */
__device__ inline uint32_t *output_pair(const AttentionOp &op, int row, int head, int column)
{
    constexpr int STRIDE = SPREAD ? WIDTH + WEIGHT_COLUMNS : WIDTH;
    return reinterpret_cast<uint32_t *>(row_at<Bf16>(op.output, row) + head * STRIDE + column);
}

/* In a team, a head's output is followed by a float: the total weight of the rank's keys, as a
 * power of two. With no key that is -INFINITY, and the output may be anything. */
template <int WIDTH>
__device__ inline void leave_weight(const AttentionOp &team, int row, int head, float highest,
                                    float total)
{
    *output_pair<WIDTH, true>(team, row, head, WIDTH) = __float_as_uint(highest + log2f(total));
}

/* Starts copying one side of up to 128 held positions. Lane i of each warp brings the i-th of their
 * groups, as HeldGroups::find() gives it. */
template <typename Cache, typename Destination>
__device__ inline void fetch_held(const AttentionOp &op, Destination &&to, int lane_group,
                                  int count, int kv_head, int side)
{
    to.gather(count, [&](unsigned key) {
        unsigned group = __shfl_sync(ALL_LANES, lane_group, key / INDEX_GROUP);
        int place = group % GROUPS_IN_PAGE * INDEX_GROUP + key % INDEX_GROUP;
        return Cache::held_vector(op, group / GROUPS_IN_PAGE, place, kv_head, side);
    });
}

/* One warp's attention for TILES * 16 queries, SPAN keys at a time, with the softmax kept running.
 * A lane has two queries of each tile: [0] is its quad's, and [1] the one 8 further on. */
template <int WIDTH, int TILES, int SPAN>
struct Flash {
    /* Finite, so that a span with no visible key subtracts no infinity from another. */
    static constexpr float NOTHING_YET = -1e30F;

    float scores[TILES][SPAN / 8][4];
    float sums[TILES][WIDTH / 8][4];
    float highest[TILES][2]; /* of the scores, as a power of two */
    float totals[TILES][2];  /* of the weights; this lane's keys only */

    __device__ void reset()
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++) {
                sums[tile][i / 4][i % 4] = 0.0F;
            }
            highest[tile][0] = highest[tile][1] = NOTHING_YET;
            totals[tile][0] = totals[tile][1] = 0.0F;
        }
    }

    template <typename Queries, typename Keys>
    __device__ void score(Queries &queries, int first_query, Keys &keys, int first_key)
    {
        dot_vectors(scores, queries, first_query, keys, first_key);
    }

    template <typename IsHidden>
    __device__ void hide(IsHidden is_hidden)
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (int i = 0; i < SPAN / 2; i++) {
                int query = tile * MMA_QUERIES + i % 4 / 2 * 8 + quad_index();
                int key = i / 4 * 8 + 2 * quad_lane() + i % 2;
                if (is_hidden(query, key)) {
                    scores[tile][i / 4][i % 4] = -INFINITY;
                }
            }
        }
    }

    /* Query q sees the span's keys up to last_key + q * slope. */
    __device__ void mask(int last_key, int slope)
    {
        hide([&](int query, int key) { return key > last_key + query * slope; });
    }

    /* Turns one query's scores into weights, and rescales what it has summed so far. */
    __device__ void weigh(int tile, int query, float scale)
    {
        float best = -INFINITY;
#pragma unroll
        for (int i = 0; i < SPAN / 4; i++) {
            best = fmaxf(best, scores[tile][i / 2][2 * query + i % 2]);
        }
        best = fmaxf(highest[tile][query], reduce_lanes<4>(best, Larger()) * scale);
        float shrink = fast_exp2(highest[tile][query] - best);
        bool has_sums = highest[tile][query] != NOTHING_YET;
        highest[tile][query] = best;

        float total = totals[tile][query] * shrink;
#pragma unroll
        for (int i = 0; i < SPAN / 4; i++) {
            float &score = scores[tile][i / 2][2 * query + i % 2];
            score = fast_exp2(fmaf(score, scale, -best));
            total += score;
        }
        totals[tile][query] = total;
        if (__any_sync(ALL_LANES, has_sums && shrink != 1.0F)) { /* which soon becomes rare */
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) {
                sums[tile][i / 2][2 * query + i % 2] *= shrink;
            }
        }
    }

    __device__ void weigh_all(float softmax_scale)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            weigh(i / 2, i % 2, softmax_scale * static_cast<float>(M_LOG2E));
        }
    }

    template <typename Values>
    __device__ void accumulate(Values &values, int first_key, float softmax_scale)
    {
        weigh_all(softmax_scale);
#pragma unroll
        for (int eight = 0; eight < SPAN / 8; eight += 2) {
            uint4 weights[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                weights[tile] = sums_as_operand(scores[tile][eight], scores[tile][eight + 1]);
            }
#pragma unroll
            for (int chunk = 0; chunk < WIDTH / 8; chunk += 2) {
                uint4 value = values.as_columns(first_key + 8 * eight, chunk);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    mma(sums[tile][chunk], weights[tile], value.x, value.y);
                    mma(sums[tile][chunk + 1], weights[tile], value.z, value.w);
                }
            }
        }
    }

    __device__ float total(int tile, int query) const
    {
        return reduce_lanes<4>(totals[tile][query], Add());
    }
};

template <typename Cache, bool SPREAD = false, int WIDTH, int TILES>
__device__ inline void store_queries(const AttentionOp &op,
                                     const Flash<WIDTH, TILES, PAGE_TOKENS> &flash, int head,
                                     int first_row, int end_row)
{
    float sink = sink_score(op, head);
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        int tile = i / 2;
        int query = i % 2;
        int row = first_row + 8 * i + quad_index();
        float total = flash.total(tile, query) + fast_exp2(sink - flash.highest[tile][query]);
        float scale = Cache::output_scale(op) / total;
        if (row >= end_row) {
            continue;
        }
        uint32_t pairs[WIDTH / 8]; /* all the gates are loaded before the first store */
#pragma unroll
        for (int chunk = 0; chunk < WIDTH / 8; chunk++) {
            float2 gates = output_gates<Cache::WIDTH>(op, row, head, 8 * chunk + 2 * quad_lane());
            const float *sum = &flash.sums[tile][chunk][2 * query];
            pairs[chunk] = pack_pair(sum[0] * scale * gates.x, sum[1] * scale * gates.y);
        }
#pragma unroll
        for (int chunk = 0; chunk < WIDTH / 8; chunk++) {
            *output_pair<WIDTH, SPREAD>(op, row, head, 8 * chunk + 2 * quad_lane()) = pairs[chunk];
        }
        if (SPREAD && quad_lane() == 0) {
            leave_weight<WIDTH>(op, row, head, flash.highest[tile][query], total);
        }
    }
}

/* Starts copying one side of a tile's page number `index`, if the tile attends to that page. */
template <typename Destination>
__device__ inline void fetch_page(Destination &&to, const PromptTile &tile, int index,
                                  const uint4 *from)
{
    constexpr int CHUNKS = std::remove_reference_t<Destination>::CHUNKS;
    int last_page = tile.position / PAGE_TOKENS;
    if (index >= 0 && index < last_page) {
        to.fetch(from, CHUNKS, PAGE_TOKENS); /* a constant count is much cheaper */
    } else if (index == last_page) {
        to.fetch(from, CHUNKS, tile.position % PAGE_TOKENS + tile.count);
    }
}
