/* The mix of mix.cu for one generated row, in two launches in place of five (see single.cuh).
 *
 * The matrix down is short and very wide. So a block takes one band over one stream, which it folds
 * and norms for itself, and leaves its splits' sums apart. A block of the second kernel adds those
 * up, takes one band of the matrix up for each stream, and blends their 16 columns.
 *
 * A few rows keep mix.cu's five launches, but cut the matrix down in the same way. */
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/single.cuh"
#include "kernels/cuda/streams.cuh"

namespace
{

struct Mix {
    Streams streams;
    Norm norm;
    Product down;
    Product up;
    Pieces down_pieces; /* one band over one stream */
    Pieces up_pieces;   /* one band for each stream */
    float2 *partials;   /* [row][MAX_SPLITS][pair of rows of the matrix down] */
    float *folded;      /* the streams' new values, while blocks still read the old */
    Bf16 *normed;
    Bf16 *output;
};

__host__ __device__ int down_pairs(const Mix &mix)
{
    return mix.down.weights.bands * BAND_ROWS / 2;
}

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

/* On the same grid, with a warp for each split, for rows that are normed already. */
template <Layout LAYOUT>
__global__ void few_down_kernel(const __grid_constant__ Mix mix, const Step *step)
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

/* Finishes a row's product down, into `low` and, unless they are NULL, the gates. */
__device__ void activate(const Mix &mix, int row, Bf16 *low, float *gates)
{
    constexpr int QUADS = WARP / 4;
    const Weights &weights = mix.down.weights;
    int rank = mix.up.weights.band_tiles * TILE_COLUMNS;
    int splits = mix.down_pieces.splits * mix.streams.count;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < down_pairs(mix); pair += blockDim.x) {
        float2 factors = load_factors(weights, 0, pair / QUADS, pair % QUADS);
        float2 partials[MAX_SPLITS];
#pragma unroll
        for (int i = 0; i < MAX_SPLITS; i++) {
            partials[i] = i < splits ? mix.partials[(row * MAX_SPLITS + i) * down_pairs(mix) + pair]
                                     : float2{};
        }
        float2 sum = {};
#pragma unroll
        for (float2 partial : partials) {
            sum = make_float2(sum.x + partial.x, sum.y + partial.y);
        }
        const float values[] = {fmaf(sum.x, factors.x, 0.0F), fmaf(sum.y, factors.y, 0.0F)};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = 2 * pair + i;
            if (column < rank) {
                low[column] = __float2bfloat16(activate_low(mix.streams, values[i]));
            } else if (gates && column - rank < mix.streams.count) {
                gates[column - rank] = activate_gate(mix.streams, values[i]);
            }
        }
    }
}

/* A block takes one row. */
__global__ void few_activate_kernel(const __grid_constant__ Mix mix, const Step *step, Rows low)
{
    int row = blockIdx.x;
    bool present = row < step->counts.rows;
    wait_for_input();
    if (present) {
        activate(mix, row, row_at<Bf16>(low, row), mix.streams.gates + row * STREAMS_MAX_COUNT);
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

/* False if the matrix down cannot be cut by streams. */
bool describe_mix(const CudaDevice *gpu, const MixOp &op, Mix *mix)
{
    *mix = {op.streams, op.norm, {matrix_weights(op.down)}, {matrix_weights(op.up)}};
    int width = stream_width(op.streams);
    mix->down_pieces = plan_pieces(gpu, mix->down.weights, 1, width / TILE_COLUMNS);
    return width % (mix->down_pieces.split_tiles * TILE_COLUMNS) == 0 &&
           pieces_fit(mix->down_pieces, width);
}

} // namespace

bool mix_down_few(Scratch *scratch, const MixOp &op, Rows normed, Rows low)
{
    constexpr int THREADS = 192;
    CudaDevice *gpu = scratch->gpu;
    const Pass &pass = gpu->pass;
    Mix mix;
    if (!describe_mix(gpu, op, &mix)) {
        return false;
    }
    /* Taken for any step, so that planning counts it. */
    mix.partials = scratch->take<float2>(size_t{MMA_ROWS} * MAX_SPLITS * down_pairs(mix));
    if (pass.prompt.capacity > 0 || pass.all.capacity > MMA_ROWS) {
        return false;
    }
    mix.normed = static_cast<Bf16 *>(normed.data);
    Grid down = {dim3(mix.down.weights.bands, op.streams.count), mix.down_pieces.splits * WARP,
                 static_cast<size_t>(pieces_bytes(mix.down_pieces))};
    DenseLayouts::with(mix.down.weights.layout, [&](auto layout) {
        launch(gpu, few_down_kernel<layout.value>, down, mix, pass.step);
    });
    launch(gpu, few_activate_kernel, {dim3(pass.all.capacity), THREADS, 0}, mix, pass.step, low);
    return true;
}

bool mix_single(CudaDevice *gpu, const MixOp &op)
{
    Mix mix;
    bool suits = describe_mix(gpu, op, &mix);
    int width = stream_width(op.streams);
    int rank = op.up->shape.columns;
    mix.up_pieces = plan_pieces(gpu, mix.up.weights, op.streams.count, rank / TILE_COLUMNS);
    if (!suits || !pieces_fit(mix.up_pieces, rank) || count_tasks(mix.up_pieces) > MAX_SPLITS) {
        return false;
    }
    Scratch scratch = {gpu};
    mix.partials = scratch.take<float2>(size_t{MAX_SPLITS} * down_pairs(mix));
    mix.folded = scratch.take<float>(op.streams.values.width);
    mix.normed = scratch.take<Bf16>(op.streams.values.width);
    mix.output = static_cast<Bf16 *>(op.output.data);

    Grid down = {dim3(mix.down.weights.bands, op.streams.count), norm_threads(width),
                 pieces_bytes(mix.down_pieces) + width * sizeof(Bf16)};
    Grid up = {dim3(width / BAND_ROWS), count_tasks(mix.up_pieces) * WARP,
               pieces_bytes(mix.up_pieces) + rank * sizeof(Bf16)};
    launch(gpu, down_kernel, down, mix);
    launch(gpu, up_kernel, up, mix);
    return true;
}
