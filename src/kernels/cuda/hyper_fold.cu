/* The first kernel of hyper-connections (see hyper.cuh): one pass that folds the streams in place
 * and projects them.
 *
 * A block takes one slice, whose weights it holds in registers from before its input is ready, and
 * goes through its rows eight at a time. A warp has 16 columns of every stream, a quad one row, and
 * a lane four columns: what it needs to mix the streams, and its share of an MMA's B operand. That
 * operand is the sum of two BF16 numbers, so the streams keep 16 of their bits. */
#include "kernels/cuda/hyper.cuh"

namespace
{

constexpr int STREAMS = STREAMS_MAX_COUNT;
constexpr int WARP_COLUMNS = 16;
constexpr int WARPS = HYPER_SLICE / WARP_COLUMNS;
constexpr int THREADS = WARPS * WARP;
constexpr int RESIDENT = 2;
constexpr int GROUP = 8;       /* rows */
constexpr int MOST_GROUPS = 8; /* a block */
constexpr int BANDS = DIVIDE_UP(HYPER_SQUARES, BAND_ROWS);

/* Padded, so that the four lanes of a quad store to different banks. */
using GroupSums = float[WARPS][GROUP][HYPER_SUMS + 4];

struct alignas(16) Four {
    float values[4];
};

__device__ Four load_four(const float *values)
{
    return *reinterpret_cast<const Four *>(values);
}

__device__ int lane_column()
{
    return blockIdx.x * HYPER_SLICE + warp_index() * WARP_COLUMNS + 4 * quad_lane();
}

/* What a lane reads of one row. Whatever is not there is zero. */
struct Unfolded {
    Four streams[STREAMS];
    Four update;
    Four gates;
    Four mixing[STREAMS];
    bool present;

    __device__ static Unfolded load(const HyperOp &op, int row, int end_row)
    {
        const Streams &streams = op.streams;
        int width = stream_width(streams);
        Unfolded loaded = {};
        loaded.present = row < end_row && lane_column() < width;
        bool mixes = loaded.present && streams.fold == FOLD_UPDATE;
        if (loaded.present && streams.fold != FOLD_NOTHING) {
            loaded.update = load_four(row_at<float>(streams.update, row) + lane_column());
        }
        if (mixes) {
            loaded.gates = load_four(streams.gates + row * STREAMS);
        }
#pragma unroll
        for (int i = 0; i < STREAMS; i++) {
            if (loaded.present && streams.fold != FOLD_START && i < streams.count) {
                loaded.streams[i] =
                    load_four(row_at<float>(streams.values, row) + i * width + lane_column());
            }
            if (mixes && i < streams.count) {
                loaded.mixing[i] = load_four(op.mixing + row * HYPER_MIXING_WIDTH + i * STREAMS);
            }
        }
        return loaded;
    }

    __device__ Four folded(Fold fold, int to) const
    {
        if (fold != FOLD_UPDATE) {
            return fold == FOLD_START ? update : streams[to];
        }
        Four result;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float sum = gates.values[to] * update.values[i];
#pragma unroll
            for (int from = 0; from < STREAMS; from++) {
                sum = fmaf(mixing[from].values[to], streams[from].values[i], sum);
            }
            result.values[i] = sum;
        }
        return result;
    }
};

__device__ void fold_row(Four (&folded)[STREAMS], const Unfolded &loaded, const Streams &streams,
                         int row)
{
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        folded[i] = i < streams.count ? loaded.folded(streams.fold, i) : Four{};
        if (loaded.present && i < streams.count && streams.fold != FOLD_NOTHING) {
            float *to = row_at<float>(streams.values, row) + i * stream_width(streams);
            *reinterpret_cast<Four *>(to + lane_column()) = folded[i];
        }
    }
}

/* A warp's columns of the projection. A tile keeps four columns of two rows as one A fragment. */
struct Projector {
    uint4 fragments[STREAMS][BANDS];

    __device__ explicit Projector(const HyperWork &work)
    {
        int width = stream_width(work.op.streams);
#pragma unroll
        for (int i = 0; i < STREAMS * BANDS; i++) {
            int stream = i / BANDS;
            int band = i % BANDS;
            int row = band * BAND_ROWS + 2 * quad_index();
            int column = stream * width + lane_column();
            bool present = stream < work.op.streams.count && lane_column() < width &&
                           row < work.projection.output_width;
            fragments[stream][band] =
                present ? load_weights(bf16_pair_at(work.projection, 0, row, column)) : uint4{};
        }
    }

    __device__ void run(GroupSums &to, const Four (&folded)[STREAMS]) const
    {
        float sums[BANDS][4] = {};
        float squares = 0.0F;
#pragma unroll
        for (int stream = 0; stream < STREAMS; stream++) {
            uint32_t high[2];
            uint32_t low[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float *pair = folded[stream].values + 2 * i;
                high[i] = pack_pair(pair[0], pair[1]);
                float2 rounded = unpack_pair(high[i]);
                low[i] = pack_pair(pair[0] - rounded.x, pair[1] - rounded.y);
                squares = fmaf(pair[0], pair[0], fmaf(pair[1], pair[1], squares));
            }
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                mma(sums[band], fragments[stream][band], high[0], high[1]);
                mma(sums[band], fragments[stream][band], low[0], low[1]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * BANDS; i++) {
            int index = i / 4 * BAND_ROWS + 2 * quad_index() + i % 4 / 2;
            if (index < HYPER_SQUARES) {
                to[warp_index()][2 * quad_lane() + i % 2][index] = sums[i / 4][i % 4];
            }
        }
        squares = reduce_lanes<4>(squares, Add());
        if (quad_lane() == 0) {
            to[warp_index()][quad_index()][HYPER_SQUARES] = squares;
        }
    }
};

/* A warp adds up one row of the group. */
__device__ void add_warps(const HyperWork &work, const GroupSums &sums, int first_row, int end_row)
{
    static_assert(WARPS == GROUP);
    int row = first_row + warp_index();
    if (row < end_row) {
        float total = 0.0F;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total += sums[warp][warp_index()][min(lane_index(), HYPER_SQUARES)];
        }
        hyper_sums(work, row, blockIdx.x)[lane_index()] = total;
    }
}

/* The grid is (slices, stretches of `block_rows`). */
__global__ void __launch_bounds__(THREADS, RESIDENT)
    fold_kernel(const __grid_constant__ HyperWork work, int block_rows)
{
    __shared__ GroupSums sums[2]; /* in turns, which saves a barrier */
    int first_row = blockIdx.y * block_rows;
    int end_row = min(first_row + block_rows, work.step->counts.rows);
    Projector projector(work);
    compute_now(end_row);
    wait_for_input();

    Unfolded loaded = Unfolded::load(work.op, first_row + quad_index(), end_row);
    for (int row = first_row; row < end_row; row += GROUP) {
        Four folded[STREAMS];
        fold_row(folded, loaded, work.op.streams, row + quad_index());
        loaded = Unfolded::load(work.op, row + GROUP + quad_index(), end_row);
        if (work.op.projection) {
            GroupSums &turn = sums[row / GROUP % 2];
            projector.run(turn, folded);
            __syncthreads();
            add_warps(work, turn, row, end_row);
        }
    }
}

} // namespace

void hyper_fold(CudaDevice *gpu, const HyperWork &work)
{
    int groups = DIVIDE_UP(gpu->pass.all.capacity, GROUP);
    int stretches_at_once = MAX(RESIDENT * gpu->multiprocessors / work.slices, 1);
    int block_groups = MIN(DIVIDE_UP(groups, stretches_at_once), MOST_GROUPS);
    dim3 blocks(work.slices, DIVIDE_UP(groups, block_groups));
    launch(gpu, fold_kernel, {blocks, THREADS, 0}, work, block_groups * GROUP);
}
