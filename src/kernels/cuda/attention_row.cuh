/* Attention for one row at a time, whose time is that of reading the cache.
 *
 * A block takes one row and one KV head. The query heads that share it are the MMA's 16 rows. The
 * row's keys are a list, cut into spans of 128, or of 64 for the widest heads in BF16. Shared
 * memory holds a span's keys and its values as the cache has them, and each is refilled while the
 * other is used. Each warp attends to a quarter of every span.
 *
 * A generated row's keys are dealt to many blocks: 128 at a time, in turn, among 32 splits. That
 * depends on nothing but the list's length, and a second kernel merges the splits in order. A short
 * window is not dealt, and needs no merge.
 *
 * A Source says where the list is:
 *     int length
 *     void fetch(Span &, int span, int side)    starts the copy
 *     void patch(Span &, int span, int side)    once it is in */
#pragma once

#include "kernels/cuda/attention.cuh"

enum {
    SPLITS = 32,
    DEAL_KEYS = 128,
};

template <typename Cache>
constexpr int SPAN_KEYS = Cache::KEY_CHUNKS <= 24 ? DEAL_KEYS : DEAL_KEYS / 2;

__device__ inline int splits_used(int length)
{
    return min(SPLITS, DIVIDE_UP(length, DEAL_KEYS));
}

/* attention_generated.cu */
Partials take_partials(Scratch *scratch, const AttentionOp &op);
dim3 split_blocks(CudaDevice *gpu, const AttentionOp &op);
void merge_splits(CudaDevice *gpu, const AttentionOp &op, Partials partials);
void merge_held_splits(CudaDevice *gpu, const AttentionOp &team, Partials partials,
                       const Slab &slab);

static inline int head_sets(const AttentionOp &op)
{
    return op.shape.kv_heads * DIVIDE_UP(heads_sharing(op), MMA_QUERIES);
}

/* The heads of a block, whose blockIdx.y is below head_sets(). */
struct HeadSet {
    int kv_head;
    int first;
    int count;
    bool leads; /* it is the first set of its KV head */

    __device__ explicit HeadSet(const AttentionOp &op)
    {
        int before = blockIdx.y / op.shape.kv_heads * MMA_QUERIES;
        kv_head = blockIdx.y % op.shape.kv_heads;
        first = kv_head * heads_sharing(op) + before;
        count = min(MMA_QUERIES, heads_sharing(op) - before);
        leads = before == 0;
    }
};

template <typename Cache>
struct RowShared {
    static constexpr int WIDTH = Cache::WIDTH;
    struct Spans {
        typename Cache::template Stored<WIDTH, SPAN_KEYS<Cache>> keys;
        typename Cache::template Stored<Cache::VALUE_WIDTH, SPAN_KEYS<Cache>> values;
    };

    union {
        Spans spans;
        /* Once the spans are used up. The padding spreads a warp's stores over the banks. */
        float warp_sums[ATTENTION_WARPS][MMA_QUERIES][Cache::VALUE_WIDTH + 8];
    };
    union {
        float2 turns[STEP_MAX_GENERATED_RUN][WIDTH / 2]; /* until the queries are rotated */
        Vectors<WIDTH, MMA_QUERIES> queries;
    };
    float2 warp_scales[ATTENTION_WARPS][MMA_QUERIES];
    float sinks[MMA_QUERIES]; /* for a block that does a whole row */
};

template <int WIDTH>
constexpr int ROW_BLOCKS_RESIDENT = WIDTH <= 128 ? 3 : 2;

template <typename Cache, typename Source>
struct RowAttention {
    static constexpr int WIDTH = Cache::VALUE_WIDTH;
    static constexpr int SPAN = SPAN_KEYS<Cache>;
    static constexpr int DEAL = DEAL_KEYS / SPAN;
    static constexpr int WARP_KEYS = SPAN / ATTENTION_WARPS;
    static constexpr int CHUNKS = WIDTH / 8;

    const AttentionOp &op;
    RowShared<Cache> &shared;
    Source &source;
    HeadSet heads;
    int row;
    int splits; /* SPLITS, or 1 for a block that does the whole row */
    Flash<WIDTH, 1, WARP_KEYS> flash;

    /* The span that a split takes in its n-th turn. */
    __device__ int span_of(int split, int turn) const
    {
        return (turn / DEAL * splits + split) * DEAL + turn % DEAL;
    }

    template <typename Span>
    __device__ void fetch(Span &buffer, int span, int side)
    {
        if (span * SPAN < source.length) {
            source.fetch(buffer, span, side);
        }
        commit_copies();
    }

    __device__ void start(int split)
    {
        fetch(shared.spans.keys, span_of(split, 0), KEYS);
        fetch(shared.spans.values, span_of(split, 0), VALUES);
    }

    __device__ void start_whole()
    {
        start(0);
        if (threadIdx.x < heads.count) {
            shared.sinks[threadIdx.x] = sink_score(op, heads.first + threadIdx.x);
        }
    }

    /* Runs use(buffer) on one side of a span once it is in, then gives its buffer to the next. */
    template <typename Span, typename Use>
    __device__ void consume(Span &buffer, int span, int next, int side, Use use)
    {
        await_copies<1>();
        source.patch(buffer, span, side);
        use(buffer);
        __syncthreads();
        fetch(buffer, next, side);
    }

    __device__ void attend(int split)
    {
        int first_key = warp_index() * WARP_KEYS;
        flash.reset();
        for (int turn = 0; span_of(split, turn) * SPAN < source.length; turn++) {
            int span = span_of(split, turn);
            int next = span_of(split, turn + 1);
            consume(shared.spans.keys, span, next, KEYS,
                    [&](auto &keys) { flash.score(shared.queries, 0, keys, first_key); });
            flash.mask(source.length - 1 - span * SPAN - first_key, 0);
            consume(shared.spans.values, span, next, VALUES, [&](auto &values) {
                flash.accumulate(values, first_key, Cache::softmax_scale(op));
            });
        }
    }

    __device__ void share_sums()
    {
#pragma unroll
        for (int query = 0; query < 2; query++) {
            int head = 8 * query + quad_index();
            float total = flash.total(0, query);
            if (head < heads.count) {
                if (quad_lane() == 0) {
                    shared.warp_scales[warp_index()][head] = {flash.highest[0][query], total};
                }
                auto *to = reinterpret_cast<float2 *>(shared.warp_sums[warp_index()][head]);
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++) {
                    const float *sum = &flash.sums[0][chunk][2 * query];
                    to[4 * chunk + quad_lane()] = make_float2(sum[0], sum[1]);
                }
            }
        }
        __syncthreads();
    }

    /* Merges the warps in order, and calls store(head, column, sums, scale) on each eight. */
    template <typename Store>
    __device__ void merge_warps(Store store)
    {
        share_sums();
        int column = threadIdx.x % CHUNKS * 8;
        for (int head = threadIdx.x / CHUNKS; head < heads.count;
             head += ATTENTION_THREADS / CHUNKS) {
            float2 merged = {-INFINITY, 0.0F};
            for (auto &scales : shared.warp_scales) {
                merged.x = fmaxf(merged.x, scales[head].x);
            }
            Octet sum = {};
#pragma unroll
            for (int warp = 0; warp < ATTENTION_WARPS; warp++) {
                float weight = fast_exp2(shared.warp_scales[warp][head].x - merged.x);
                merged.y = fmaf(weight, shared.warp_scales[warp][head].y, merged.y);
                add_scaled(sum, load_octet(&shared.warp_sums[warp][head][column]),
                           weight * Cache::output_scale(op));
            }
            store(heads.first + head, column, sum, merged);
        }
        __syncthreads();
    }

    /* Does the splits from blockIdx.x on, gridDim.x apart. The first must have been started. */
    __device__ void run_splits(Partials partials)
    {
        for (int split = blockIdx.x; split < splits_used(source.length); split += gridDim.x) {
            if (split != blockIdx.x) {
                start(split);
            }
            attend(split);
            merge_warps([&](int head, int column, const Octet &sum, float2 scale) {
                size_t at = (static_cast<size_t>(row) * op.shape.heads + head) * SPLITS + split;
                store_octet(partials.sums + at * WIDTH + column, sum);
                if (column == 0) {
                    partials.scales[at] = scale;
                }
            });
        }
    }

    /* Does the whole row, as split 0 of 1, after start_whole(). */
    template <bool SPREAD = false>
    __device__ void run_whole()
    {
        attend(0);
        merge_warps([&](int head, int column, Octet sum, float2 scale) {
            float total = scale.y + fast_exp2(shared.sinks[head - heads.first] - scale.x);
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                float2 gates = output_gates<Cache::WIDTH>(op, row, head, column + i);
                sum.values[i] = sum.values[i] / total * gates.x;
                sum.values[i + 1] = sum.values[i + 1] / total * gates.y;
            }
            *reinterpret_cast<uint4 *>(output_pair<WIDTH, SPREAD>(op, row, head, column)) =
                pack_octet(sum);
            if (SPREAD && column == 0) {
                leave_weight<WIDTH>(op, row, head, scale.x, total);
            }
        });
    }
};
