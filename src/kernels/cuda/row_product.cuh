/* A block's product of one generated row with some weights.
 *
 * The weights are a few pieces, each a run of tiles from one band, and all are copied to shared
 * memory at once. From sm_90 on the copy engine does that, with one instruction for each piece.
 * That matters: a block starts while the kernel before it still runs, and takes its time from that
 * one.
 *
 * A task is one split of one piece, and one warp sums it. Every column
 * of an MMA is given the same row, so each lane of a quad gets the sums of that quad's two rows. */
#pragma once

#include "kernels/cuda/barrier.cuh"
#include "kernels/cuda/product.cuh"

enum {
    MAX_PIECES = MOE_MAX_TOP_K,
    MAX_TASKS = 48,
};

struct Pieces {
    Layout layout;
    int count;
    int tiles; /* of each; a whole band if its scales are compressed */
    int split_tiles;
    int splits; /* of each */
    int bytes;  /* likewise */
    bool in_bulk;
    const Record *spares;
};

static inline Pieces plan_pieces(const CudaDevice *gpu, const Weights &weights, int count,
                                 int tiles)
{
    int split_tiles = tiles_a_split(weights);
    return {
        .layout = weights.layout,
        .count = count,
        .tiles = tiles,
        .split_tiles = split_tiles,
        .splits = DIVIDE_UP(tiles, split_tiles),
        .bytes = band_bytes(weights.layout, tiles),
        .in_bulk = gpu->has_bulk_copy,
        .spares = weights.spares,
    };
}

__host__ __device__ inline int count_tasks(const Pieces &pieces)
{
    return pieces.count * pieces.splits;
}

__host__ __device__ inline int pieces_bytes(const Pieces &pieces)
{
    return pieces.count * pieces.bytes;
}

/* Whether a block can hold them, and `values` activations after them. */
static inline bool pieces_fit(const Pieces &pieces, int values)
{
    return count_tasks(pieces) <= MAX_TASKS &&
           pieces_bytes(pieces) + values * sizeof(Bf16) <= MAX_DYNAMIC_BYTES;
}

struct Task {
    int piece;
    int split;
    int first_tile; /* in the piece */
    int tiles;

    __device__ Task(const Pieces &pieces, int of_piece, int of_split)
        : piece(of_piece), split(of_split), first_tile(of_split * pieces.split_tiles),
          tiles(min(pieces.split_tiles, pieces.tiles - first_tile))
    {
    }
};

struct RowProduct {
    struct Shared {
        uint64_t barriers[MAX_PIECES];
        float2 sums[MAX_TASKS][WARP / 4]; /* by quad */
    };

    const Pieces &pieces;
    Shared &shared;
    char *weights; /* at the start of the block's dynamic shared memory */

    /* The whole block calls this. It must synchronize before any warp but the first goes on to a
     * sum, which leaves that one free to fetch at once. */
    __device__ RowProduct(const Pieces &of, Shared &memory) : pieces(of), shared(memory)
    {
        extern __shared__ uint4 staged[];
        weights = reinterpret_cast<char *>(staged);
        if (threadIdx.x < pieces.count) {
            open_barrier(&shared.barriers[threadIdx.x], pieces.in_bulk ? 1 : WARP);
        }
        __syncwarp();
    }

    /* Room for activations. */
    __device__ Bf16 *row() const
    {
        return reinterpret_cast<Bf16 *>(weights + pieces_bytes(pieces));
    }

    /* The first warp starts the copies. Lane i says where piece i starts. */
    __device__ void fetch(const char *start) const
    {
        int bytes = pieces.bytes;
        if (pieces.in_bulk) {
            int i = lane_index();
            if (i < pieces.count) {
                copy_bulk(weights + i * bytes, start, bytes, &shared.barriers[i], read_once());
            }
            return;
        }
#pragma unroll 1
        for (int i = 0; i < pieces.count; i++) {
            uint64_t from = __shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(start), i);
            copy_weights(weights + i * bytes, reinterpret_cast<const char *>(from), bytes);
            arrive_after_copies(&shared.barriers[i]);
        }
    }

    /* A warp copies the columns that its task needs. Many blocks want the same ones, and would
     * queue up at L2 for them, so these loads go through L1. */
    __device__ static void take_columns(const Task &task, Bf16 *to, const Bf16 *from)
    {
        int end = (task.first_tile + task.tiles) * TILE_COLUMNS;
#pragma unroll 1
        for (int i = task.first_tile * TILE_COLUMNS + 8 * lane_index(); i < end; i += 8 * WARP) {
            *reinterpret_cast<uint4 *>(to + i) = *reinterpret_cast<const uint4 *>(from + i);
        }
        __syncwarp();
    }

    /* Or the block starts copying the whole row, likewise. */
    __device__ void stage_row(const Bf16 *from, int count) const
    {
#pragma unroll 1
        for (int i = 8 * threadIdx.x; i < count; i += 8 * blockDim.x) {
            asm volatile(
                "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(row() + i)),
                "l"(from + i)
                : "memory");
        }
        commit_copies();
    }

    template <Layout LAYOUT>
    __device__ float2 sum_as(const Task &task, const uint4 *values) const
    {
        const char *piece = weights + task.piece * pieces.bytes;
        const char *first = piece + tile_offset(LAYOUT, task.first_tile);
        int first_place = is_compressed(LAYOUT) ? task.first_tile % RUN_TILES : 0;
        BandScales<LAYOUT> scales;
        scales.open(piece + pieces.bytes, pieces.spares);
        float sums[1][1][4] = {};
        auto add_tile = [&](int i, const char *bytes, int place) {
            Tile<LAYOUT> tile[1];
            scales.load(bytes, place);
            tile[0].load_shared(bytes);
            scales.template give<true>(tile[0], place);
            multiply_tile(sums, tile,
                          [&](int, int half) { return values[i * (TILE_COLUMNS / 8) + half]; });
        };
        static_assert(SPLIT_TILES == RUN_TILES);
        int done = 0;
        if (task.tiles >= SPLIT_TILES && first_place == 0) { /* nearly always exactly that many */
#pragma unroll
            for (; done < SPLIT_TILES; done++) {
                add_tile(done, first + done * tile_bytes(LAYOUT), done);
            }
        } else {
            scales.resume(first, first_place);
        }
#pragma unroll 1
        for (; done < task.tiles; done++) {
            int index = task.first_tile + done;
            add_tile(done, piece + tile_offset(LAYOUT, index), index % RUN_TILES);
        }
        return make_float2(sums[0][0][0], sums[0][0][2]);
    }

    /* `input` is in shared memory, and starts at the piece's first column. */
    template <typename Known = DenseLayouts>
    __device__ float2 sum(const Task &task, const Bf16 *input) const
    {
        const auto *values = reinterpret_cast<const uint4 *>(
            input + task.first_tile * TILE_COLUMNS + quad_lane() * LANE_COLUMNS);
        await_barrier(&shared.barriers[task.piece], 0);
        return Known::with(pieces.layout,
                           [&](auto layout) { return sum_as<layout.value>(task, values); });
    }

    /* The same, into shared memory. */
    template <typename Known = DenseLayouts>
    __device__ void run(const Task &task, const Bf16 *input) const
    {
        float2 result = sum<Known>(task, input);
        if (quad_lane() == 0) {
            shared.sums[task.piece * pieces.splits + task.split][quad_index()] = result;
        }
    }

    /* With a row of the step for each of the MMA's columns. `input` is the quad's row in global
     * memory, from the piece's first column on, or NULL. The loads of a ROUND of tiles wait
     * together. */
    template <Layout LAYOUT, int ROUND>
    __device__ float4 sum_rows(const Task &task, const Bf16 *input) const
    {
        const auto *from = reinterpret_cast<const uint4 *>(input + task.first_tile * TILE_COLUMNS +
                                                           quad_lane() * LANE_COLUMNS);
        const char *tiles =
            weights + task.piece * pieces.bytes + tile_offset(LAYOUT, task.first_tile);
        float sums[1][1][4] = {};
#pragma unroll 1
        for (int first = 0; first < task.tiles; first += ROUND) {
            uint4 values[ROUND][2];
#pragma unroll
            for (int i = 0; i < 2 * ROUND; i++) {
                bool present = input && first + i / 2 < task.tiles;
                values[i / 2][i % 2] =
                    present ? from[(first + i / 2) * (TILE_COLUMNS / 8) + i % 2] : uint4{};
            }
            await_barrier(&shared.barriers[task.piece], 0);
#pragma unroll
            for (int i = 0; i < ROUND; i++) {
                Tile<LAYOUT> tile[1];
                tile[0].load_shared(tiles + min(first + i, task.tiles - 1) * tile_bytes(LAYOUT));
                multiply_tile(sums, tile, [&](int, int half) { return values[i][half]; });
            }
        }
        return make_float4(sums[0][0][0], sums[0][0][1], sums[0][0][2], sums[0][0][3]);
    }

    /* The block runs all the splits of its one piece, with the row that it has staged. */
    template <Layout LAYOUT>
    __device__ void run_piece() const
    {
        await_copies<0>();
#pragma unroll 1
        for (int split = warp_index(); split < pieces.splits; split += blockDim.x / WARP) {
            run<Layouts<LAYOUT>>({pieces, 0, split}, row());
        }
        __syncthreads();
    }

    /* This quad's sums over a piece's splits, in order, once the block has run them all. */
    template <int BATCH = 8>
    __device__ float2 total(int piece) const
    {
        const auto *sums = &shared.sums[piece * pieces.splits];
        float2 total = {};
#pragma unroll 1
        for (int first = 0; first < pieces.splits; first += BATCH) {
#pragma unroll
            for (int i = first; i < first + BATCH; i++) {
                float2 sum = i < pieces.splits ? sums[i][quad_index()] : float2{};
                total = make_float2(total.x + sum.x, total.y + sum.y);
            }
        }
        return total;
    }
};
