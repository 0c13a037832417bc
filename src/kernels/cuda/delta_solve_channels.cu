/* T and P (see delta_prompt.cuh) with decays by channel, and the faded operands of the walk.
 *
 * The decay from row j to row i is now inside their dot product. As exp(g[i]) exp(-g[j]) it would
 * overflow, so it is split at an edge between the two: row i fades from the edge, and row j to it.
 * No factor then exceeds 1, however strong the decays. One edge serves all the pairs that it parts.
 * So runs of 1, 2, 4 and 8 rows each meet their neighbour in an MMA, and then join it; and runs of
 * 16 meet all those before them. Fades are products of decays: no large logarithms must cancel.
 *
 * A block takes one tile of one head, and a warp 16 rows as two eights. A quad has one row of each
 * eight, and a lane eight channels of each span of 32. An MMA has one eight's queries above its
 * keys, so it gives a lane two dot products for P and then two for T. */
#include "kernels/cuda/delta_prompt.cuh"

namespace
{

constexpr int SPAN = 32;
constexpr int SPANS = DELTA_WIDTH / SPAN;
constexpr int LEVELS = 3; /* of runs within an eight */

using Dots = float[4];

/* Each lane's own octets: [warp][span][eight][lane]. */
using Octets = uint4[VECTOR_WARPS][SPANS][2][WARP];

/* The octets arrive plain, and are then faded within their warp's rows. */
struct Shared {
    union {
        Octets queries;
        float lower[TILE][TILE]; /* b D (K K^T), at the end */
    };
    Octets keys;
    union {
        Octets times; /* the op's `decay` */
        Octets ending_keys;
    };
    float warp_decays[VECTOR_WARPS][DELTA_WIDTH];
    float strengths[TILE];
};

__device__ int member_of(int eight)
{
    return 16 * warp_index() + 8 * eight + quad_index();
}

__device__ int column_of(int span)
{
    return span * SPAN + 8 * quad_lane();
}

__device__ uint4 &own(Octets &octets, int span, int eight)
{
    return octets[warp_index()][span][eight][lane_index()];
}

__device__ void add_dots(Dots &dots, uint4 query, uint4 key, uint4 earlier_key)
{
    mma<OPERANDS>(dots, {query.x, key.x, query.y, key.y}, earlier_key.x, earlier_key.y);
    mma<OPERANDS>(dots, {query.z, key.z, query.w, key.w}, earlier_key.z, earlier_key.w);
}

/* A lane's channels of one row, which is in a run of rows. */
struct FadedRow {
    Octet query; /* these two from the run's start */
    Octet key;
    Octet ending_key; /* to its end */

    __device__ void meet(Dots &dots, uint4 earlier_key) const
    {
        add_dots(dots, pack_octet<OPERANDS>(query), pack_octet<OPERANDS>(key), earlier_key);
    }

    /* These lengthen the run by another, which has such decays in all. */
    __device__ void start_earlier(const Octet &decays)
    {
        query = multiply_octets(query, decays);
        key = multiply_octets(key, decays);
    }

    __device__ void end_later(const Octet &decays)
    {
        ending_key = multiply_octets(ending_key, decays);
    }
};

/* One eight with itself. Each pair of rows is right in just one of these. */
struct InnerDots {
    Dots diagonal;
    Dots levels[LEVELS];

    /* Grows runs of one row, which have these decays, to the eight. Returns the eight's. */
    __device__ Octet grow(FadedRow &row, Octet decays)
    {
#pragma unroll
        for (int level = 0; level < LEVELS; level++) {
            row.meet(levels[level], pack_octet<OPERANDS>(row.ending_key));
            Octet neighbour = map_octet(
                decays, [&](float decay) { return __shfl_xor_sync(ALL_LANES, decay, 4 << level); });
            if (quad_index() >> level & 1) {
                row.start_earlier(neighbour);
            } else {
                row.end_later(neighbour);
            }
            decays = multiply_octets(decays, neighbour);
        }
        return decays;
    }

    __device__ void choose(Dots &dots) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int earlier = 2 * quad_lane() + i % 2;
            float dot = diagonal[i];
#pragma unroll
            for (int level = 0; level < LEVELS; level++) {
                dot = (quad_index() ^ earlier) >> level ? levels[level][i] : dot;
            }
            dots[i] = earlier <= quad_index() ? dot : 0.0F;
        }
    }
};

struct Solver {
    const DeltaWork &work;
    Shared &shared;
    PromptTile tile;
    int head;
    Dots dots[VECTOR_WARPS][2][2]; /* [so many warps back][this warp's eight][that one's] */

    __device__ Bf16 *at(const Columns &columns, int first, int span, int eight) const
    {
        int row = tile.first_row + min(member_of(eight), tile.count - 1);
        return row_at(columns, row) + first + column_of(span);
    }

    __device__ Bf16 *convolved(DeltaPart part, int span, int eight) const
    {
        return at(work.convolved, first_channel(work.op.shape, part, head), span, eight);
    }

    /* Rows past the tile's end are zeros, and neither decay nor write. */
    __device__ void fetch() const
    {
#pragma unroll
        for (int i = 0; i < 2 * SPANS; i++) {
            int span = i % SPANS;
            int eight = i / SPANS;
            bool present = member_of(eight) < tile.count;
            copy_async(&own(shared.queries, span, eight), convolved(DELTA_QUERY, span, eight),
                       present);
            copy_async(&own(shared.keys, span, eight), convolved(DELTA_KEY, span, eight), present);
            copy_async(&own(shared.times, span, eight),
                       at(work.op.decay, head * DELTA_WIDTH, span, eight), present);
        }
        commit_copies();
        int member = threadIdx.x;
        if (member < TILE) {
            shared.strengths[member] =
                member < tile.count ? write_strength(work.op, tile.first_row + member, head) : 0.0F;
        }
        await_own_copies<0>();
    }

    __device__ void fade_span_within_warp(InnerDots (&inner)[2], int span)
    {
        ChannelDecays channels = ChannelDecays::load(work.op, head, column_of(span));
        FadedRow rows[2];
        Octet decays[2];
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
            uint4 query = own(shared.queries, span, eight);
            uint4 key = own(shared.keys, span, eight);
            add_dots(inner[eight].diagonal, query, key, key);
            Octet of_row = channels.of(work.op, unpack_octet(own(shared.times, span, eight)));
            of_row = map_octet(
                of_row, [&](float decay) { return member_of(eight) < tile.count ? decay : 1.0F; });
            rows[eight] = {unpack_octet<OPERANDS>(query), unpack_octet<OPERANDS>(key),
                           unpack_octet<OPERANDS>(key)};
            rows[eight].start_earlier(of_row);
            decays[eight] = inner[eight].grow(rows[eight], of_row);
        }
        rows[1].meet(dots[0][1][0], pack_octet<OPERANDS>(rows[0].ending_key));
        rows[1].start_earlier(decays[0]);
        rows[0].end_later(decays[1]);
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
            own(shared.queries, span, eight) = pack_octet<OPERANDS>(rows[eight].query);
            own(shared.keys, span, eight) = pack_octet<OPERANDS>(rows[eight].key);
            own(shared.ending_keys, span, eight) = pack_octet<OPERANDS>(rows[eight].ending_key);
        }
        if (quad_index() == 0) {
            store_octet(&shared.warp_decays[warp_index()][column_of(span)],
                        multiply_octets(decays[0], decays[1]));
        }
    }

    __device__ void fade_within_warp()
    {
        InnerDots inner[2] = {};
#pragma unroll 1
        for (int span = 0; span < SPANS; span++) {
            fade_span_within_warp(inner, span);
        }
        inner[0].choose(dots[0][0][0]);
        inner[1].choose(dots[0][1][1]);
    }

    /* The run grows to the whole tile, which is how the walk wants the row. */
    __device__ void fade_across_warps(int span, int eight)
    {
        FadedRow row = {unpack_octet<OPERANDS>(own(shared.queries, span, eight)),
                        unpack_octet<OPERANDS>(own(shared.keys, span, eight)),
                        unpack_octet<OPERANDS>(own(shared.ending_keys, span, eight))};
#pragma unroll
        for (int back = 1; back < VECTOR_WARPS; back++) {
            int other = (warp_index() + VECTOR_WARPS - back) % VECTOR_WARPS;
            Octet decays = load_octet(&shared.warp_decays[other][column_of(span)]);
            if (back <= warp_index()) {
                row.meet(dots[back][eight][0], shared.ending_keys[other][span][0][lane_index()]);
                row.meet(dots[back][eight][1], shared.ending_keys[other][span][1][lane_index()]);
                row.start_earlier(decays);
            } else {
                row.end_later(decays);
            }
        }
        if (member_of(eight) < tile.count) {
            auto store = [](Bf16 *to, const Octet &octet) {
                *reinterpret_cast<uint4 *>(to) = pack_octet<OPERANDS>(octet);
            };
            store(convolved(DELTA_QUERY, span, eight), row.query);
            store(convolved(DELTA_KEY, span, eight), row.key);
            store(at(work.ending_keys, head * DELTA_WIDTH, span, eight), row.ending_key);
        }
    }

    __device__ void store_tile_decays() const
    {
        static_assert(VECTOR_THREADS == DELTA_WIDTH);
        float decay = 1.0F;
#pragma unroll
        for (int warp = 0; warp < VECTOR_WARPS; warp++) {
            decay *= shared.warp_decays[warp][threadIdx.x];
        }
        tile_decays_of(work, tile, head)[threadIdx.x] = decay;
    }

    /* The walk reads nothing of P to the right of a warp's own 16 columns. */
    __device__ void store_dots() const
    {
#pragma unroll
        for (int index = 0; index < 4 * VECTOR_WARPS; index++) {
            int back = index / 4;
            const Dots &four = dots[back][index / 2 % 2][index % 2];
            int i = member_of(index / 2 % 2);
            int j = 16 * (warp_index() - back) + 8 * (index % 2) + 2 * quad_lane();
            if (back <= warp_index()) {
                float strength = shared.strengths[i];
                *reinterpret_cast<float2 *>(&shared.lower[i][j]) = {four[2] * strength,
                                                                    four[3] * strength};
            }
            if (back <= warp_index() && i < tile.count) {
                uint16_t *to = solved_row(work, tile.first_row + i, head, SOLVED_P) + j;
                *reinterpret_cast<uint32_t *>(to) = pack_pair<OPERANDS>(four[0], four[1]);
            }
        }
    }
};

/* The grid is (heads, tiles). */
__global__ void __launch_bounds__(VECTOR_THREADS, 4)
    solve_channels_kernel(const __grid_constant__ DeltaWork work, const PromptTile *tiles)
{
    extern __shared__ uint4 shared_memory[];
    Shared &shared = *reinterpret_cast<Shared *>(shared_memory);
    Solver solver = {work, shared, tiles[blockIdx.y], static_cast<int>(blockIdx.x)};
    wait_for_input();
    solver.fetch();
    solver.fade_within_warp();
    __syncthreads();
#pragma unroll 1
    for (int span = 0; span < SPANS; span++) {
        solver.fade_across_warps(span, 0);
        solver.fade_across_warps(span, 1);
    }
    solver.store_tile_decays();
    __syncthreads();
    solver.store_dots();
    __syncthreads();
    substitute(work, solver.tile, solver.head, shared.lower, shared.strengths);
}

} // namespace

void delta_solve_channels(CudaDevice *gpu, const DeltaWork &work)
{
    dim3 blocks(work.op.shape.value_heads, gpu->pass.prompt_tile_count);
    launch(gpu, solve_channels_kernel, {blocks, VECTOR_THREADS, sizeof(Shared)}, work,
           gpu->pass.prompt_tiles);
}
