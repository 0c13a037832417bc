/* The mix for up to 8 generated rows, which are the columns of one MMA. The blocks are those of
 * mix_single.cu, but they would each repeat too much: so the norm comes before them, and the
 * activation between them. */
#include "kernels/cuda/mix.cuh"

namespace
{

constexpr int ACTIVATE_THREADS = 192;

/* The grid is (bands, streams), with a warp for each split. */
template <Layout LAYOUT>
__global__ void down_kernel(const __grid_constant__ Mix mix, const Step *step)
{
    constexpr int ROUND = 5;
    __shared__ RowProduct::Shared shared;
    const Pieces &pieces = mix.down_pieces;
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(mix.down.weights, 0, blockIdx.x) + blockIdx.y * pieces.bytes);
    }
    int stream = quad_index() * mix.streams.count + blockIdx.y;
    const Bf16 *input = quad_index() < step->counts.rows
                            ? mix.normed + stream * stream_width(mix.streams)
                            : nullptr;
    __syncthreads();
    wait_for_input();
    float4 sums = block.sum_rows<LAYOUT, ROUND>({pieces, 0, warp_index()}, input);
    int split = 2 * quad_lane() * MAX_SPLITS + blockIdx.y * pieces.splits + warp_index();
    float2 *to = &mix.partials[split * down_pairs(mix) + blockIdx.x * BAND_ROWS / 2 + quad_index()];
    to[0] = make_float2(sums.x, sums.z);
    to[MAX_SPLITS * down_pairs(mix)] = make_float2(sums.y, sums.w);
}

/* A block takes one row. */
__global__ void activate_kernel(const __grid_constant__ Mix mix, const Step *step, Rows low)
{
    int row = blockIdx.x;
    bool present = row < step->counts.rows;
    wait_for_input();
    if (present) {
        activate(mix, row, row_at<Bf16>(low, row), mix.streams.gates + row * STREAMS_MAX_COUNT);
    }
}

/* One stream's gated columns, for a lane's two rows. `sums` has each split's. */
__device__ void add_stream(const Mix &mix, const Finish &finish, const float4 (*sums)[WARP],
                           const uint32_t (&normed)[2], float2 (&means)[2])
{
    float2 totals[2] = {};
    for (int split = 0; split < mix.up_pieces.splits; split++) {
        float4 sum = sums[split][lane_index()];
        totals[0] = make_float2(totals[0].x + sum.x, totals[0].y + sum.z);
        totals[1] = make_float2(totals[1].x + sum.y, totals[1].y + sum.w);
    }
    float weight = blend_weight(mix.streams, 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float2 logits = round_sums(finish, totals[i]);
        float2 values = unpack_pair(normed[i]);
        means[i].x = fmaf(weight, sigmoid(logits.x) * values.x, means[i].x);
        means[i].y = fmaf(weight, sigmoid(logits.y) * values.y, means[i].y);
    }
}

/* A block takes 16 columns, and its warps are [stream][split]. The first warp blends. The splits'
 * sums follow the weights in shared memory. */
template <Layout LAYOUT>
__global__ void __launch_bounds__(MAX_SPLITS *WARP)
    up_kernel(const __grid_constant__ Mix mix, const Step *step, Rows low)
{
    __shared__ RowProduct::Shared shared;
    const Pieces &pieces = mix.up_pieces;
    int width = stream_width(mix.streams);
    int rows = step->counts.rows;
    auto band_of = [&](int stream) {
        return min(stream, pieces.count - 1) * static_cast<int>(gridDim.x) + blockIdx.x;
    };
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(mix.up.weights, 0, band_of(lane_index())));
    }
    Finish finishes[STREAMS_MAX_COUNT];
#pragma unroll
    for (int i = 0; i < STREAMS_MAX_COUNT; i++) {
        finishes[i] = load_finish(mix.up, 0, band_of(i));
    }
    __syncthreads();
    wait_for_input();

    uint32_t normed[STREAMS_MAX_COUNT][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * STREAMS_MAX_COUNT; i++) {
        if (warp_index() == 0 && summed_member(i % 2) < rows) {
            const Bf16 *row = mix.normed + summed_member(i % 2) * pieces.count * width;
            normed[i / 2][i % 2] =
                *reinterpret_cast<const uint32_t *>(row + finishes[i / 2].column);
        }
    }
    Task task(pieces, warp_index() / pieces.splits, warp_index() % pieces.splits);
    const Bf16 *input = quad_index() < rows ? row_at<Bf16>(low, quad_index()) : nullptr;
    auto *sums = reinterpret_cast<float4(*)[WARP]>(block.row());
    sums[warp_index()][lane_index()] = block.sum_rows<LAYOUT, SPLIT_TILES>(task, input);
    __syncthreads();
    if (warp_index() > 0) {
        return;
    }
    float2 means[2] = {};
#pragma unroll
    for (int i = 0; i < STREAMS_MAX_COUNT; i++) {
        if (i < pieces.count) {
            add_stream(mix, finishes[i], sums + i * pieces.splits, normed[i], means);
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (summed_member(i) < rows) {
            Bf16 *to = mix.output + summed_member(i) * width + finishes[0].column;
            *reinterpret_cast<uint32_t *>(to) = pack_pair(means[i].x, means[i].y);
        }
    }
}

} // namespace

bool mix_few(Scratch *scratch, const MixOp &op, Rows normed, Rows low)
{
    CudaDevice *gpu = scratch->gpu;
    const Pass &pass = gpu->pass;
    Mix mix;
    if (!cut_mix(gpu, op, &mix)) {
        return false;
    }
    /* Taken for any step, so that planning counts it. */
    mix.partials = scratch->take<float2>(size_t{MMA_ROWS} * MAX_SPLITS * down_pairs(mix));
    mix.normed = static_cast<Bf16 *>(normed.data);
    Grid down = {dim3(mix.down.weights.bands, op.streams.count), mix.down_pieces.splits * WARP,
                 static_cast<size_t>(pieces_bytes(mix.down_pieces))};
    Grid up = {dim3(stream_width(op.streams) / BAND_ROWS), count_tasks(mix.up_pieces) * WARP};
    up.shared_bytes = pieces_bytes(mix.up_pieces) + up.threads * sizeof(float4);
    if (pass.prompt.capacity > 0 || pass.all.capacity > MMA_ROWS ||
        up.shared_bytes > MAX_DYNAMIC_BYTES) {
        return false;
    }
    DenseLayouts::with(mix.down.weights.layout, [&](auto layout) {
        launch(gpu, down_kernel<layout.value>, down, mix, pass.step);
    });
    launch(gpu, activate_kernel, {dim3(pass.all.capacity), ACTIVATE_THREADS, 0}, mix, pass.step,
           low);
    DenseLayouts::with(mix.up.weights.layout, [&](auto layout) {
        launch(gpu, up_kernel<layout.value>, up, mix, pass.step, low);
    });
    return true;
}
