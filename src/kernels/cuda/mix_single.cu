/* The mix of mix.cu for one generated row, in two launches in place of five (see single.cuh).
 *
 * The matrix down is short and very wide. So a block takes one band over one stream, which it folds
 * and norms for itself, and leaves its splits' sums apart. A block of the second kernel adds those
 * up, takes one band of the matrix up for each stream, and blends their 16 columns. */
#include "kernels/cuda/mix.cuh"
#include "kernels/cuda/norm.cuh"

namespace
{

/* The grid is (bands, streams). Warps beyond the stream's splits only help with the norm. */
__global__ void __launch_bounds__(NORM_MAX_THREADS, 2) down_kernel(const __grid_constant__ Mix mix)
{
    __shared__ RowProduct::Shared shared;
    const Pieces &pieces = mix.down_pieces;
    int width = stream_width(mix.streams);
    int first = blockIdx.y * width;
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(mix.down.weights, 0, blockIdx.x) + blockIdx.y * pieces.bytes);
    }
    RowNorm norm({mix.norm.weight + first, mix.norm.epsilon}, width);
    Bf16 *row = block.row();
    wait_for_input();
    norm.run([&](int column) { return fold_octet(mix.streams, 0, blockIdx.y, column); },
             [&](int column, const Octet &values, const Octet &normed) {
                 store_octet(row + column, normed);
                 if (blockIdx.x == 0) {
                     store_octet(mix.folded + first + column, values);
                     store_octet(mix.normed + first + column, normed);
                 }
             });
    __syncthreads();
    if (warp_index() < pieces.splits) {
        float2 sum = block.sum({pieces, 0, warp_index()}, row);
        int split = blockIdx.y * pieces.splits + warp_index();
        if (quad_lane() == 0) {
            mix.partials[split * down_pairs(mix) + blockIdx.x * BAND_ROWS / 2 + quad_index()] = sum;
        }
    }
}

/* A block takes 16 columns, and its warps are [stream][split]. In the first warp, lane l of a quad
 * finishes the quad's two columns of stream l. */
__global__ void __launch_bounds__(MAX_SPLITS *WARP, 2) up_kernel(const __grid_constant__ Mix mix)
{
    static_assert(STREAMS_MAX_COUNT == 4);
    __shared__ RowProduct::Shared shared;
    const Streams &streams = mix.streams;
    const Pieces &pieces = mix.up_pieces;
    auto band_of = [&](int stream) { return static_cast<int>(stream * gridDim.x + blockIdx.x); };
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(mix.up.weights, 0, band_of(lane_index())));
    }
    int stream = min(quad_lane(), streams.count - 1);
    Finish finish = load_finish(mix.up, 0, band_of(stream));
    Task task(pieces, warp_index() / pieces.splits, warp_index() % pieces.splits);
    wait_for_input();

    float2 folded = *reinterpret_cast<const float2 *>(mix.folded + finish.column);
    float2 normed = unpack_pair(*reinterpret_cast<const uint32_t *>(mix.normed + finish.column));
    activate(mix, 0, block.row(), blockIdx.x == 0 ? streams.gates : nullptr);
    __syncthreads();
    block.run(task, block.row());
    __syncthreads();
    if (warp_index() > 0) {
        return;
    }
    float2 logits = round_sums(finish, block.total<2>(stream));
    float2 gated = {sigmoid(logits.x) * normed.x, sigmoid(logits.y) * normed.y};
    float2 mean = {};
#pragma unroll
    for (int i = 0; i < STREAMS_MAX_COUNT; i++) {
        mean.x = fmaf(blend_weight(streams, i), __shfl_sync(ALL_LANES, gated.x, i, 4), mean.x);
        mean.y = fmaf(blend_weight(streams, i), __shfl_sync(ALL_LANES, gated.y, i, 4), mean.y);
    }
    if (quad_lane() == 0) {
        *reinterpret_cast<uint32_t *>(mix.output + finish.column) = pack_pair(mean.x, mean.y);
    }
    if (quad_lane() < streams.count) {
        *reinterpret_cast<float2 *>(row_at<float>(streams.values, 0) + finish.column) = folded;
    }
}

} // namespace

bool mix_single(CudaDevice *gpu, const MixOp &op)
{
    Mix mix;
    if (!cut_mix(gpu, op, &mix)) {
        return false;
    }
    int width = stream_width(op.streams);
    int rank = op.up->shape.columns;
    Scratch scratch = {gpu};
    mix.partials = scratch.take<float2>(size_t{MAX_SPLITS} * down_pairs(mix));
    mix.folded = scratch.take<float>(op.streams.values.width);
    mix.normed = scratch.take<Bf16>(op.streams.values.width);

    Grid down = {dim3(mix.down.weights.bands, op.streams.count), norm_threads(width),
                 pieces_bytes(mix.down_pieces) + width * sizeof(Bf16)};
    Grid up = {dim3(width / BAND_ROWS), count_tasks(mix.up_pieces) * WARP,
               pieces_bytes(mix.up_pieces) + rank * sizeof(Bf16)};
    launch(gpu, down_kernel, down, mix);
    launch(gpu, up_kernel, up, mix);
    return true;
}
