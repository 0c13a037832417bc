/* Hyper-connections, in two launches for rows of either type (see hyper.cuh). This is the second.
 *
 * Most of its blocks read one row's output from the streams. The gates and the mixing are a long
 * chain of small steps that the output does not need, so the first blocks make those meanwhile, a
 * warp for each row. */
#include "kernels/cuda/hyper.cuh"
#include "kernels/cuda/norm.cuh"

namespace
{

constexpr int STREAMS = STREAMS_MAX_COUNT;
constexpr int SLICES_AT_ONCE = 32;

/* A warp's logits of one row: lane i has that of the projection's row i. */
struct Logits {
    float scale;
    float bias;

    /* Reads only weights, so it may come before the input is ready. */
    __device__ explicit Logits(const HyperWork &work)
    {
        bool present = lane_index() < work.projection.output_width;
        scale = present ? work.op.scales[min(lane_index() / work.op.streams.count, 2)] : 0.0F;
        bias = present ? work.op.bias[lane_index()] : 0.0F;
    }

    __device__ float of_row(const HyperWork &work, int row) const
    {
        float total = 0.0F;
#pragma unroll 1
        for (int first = 0; first < work.slices; first += SLICES_AT_ONCE) {
            const float *from = hyper_sums(work, row, first) + lane_index();
            float sums[SLICES_AT_ONCE];
#pragma unroll
            for (int i = 0; i < SLICES_AT_ONCE; i++) {
                sums[i] = first + i < work.slices ? from[i * HYPER_SUMS] : 0.0F;
            }
#pragma unroll
            for (int i = 0; i < SLICES_AT_ONCE; i += 4) {
                total += (sums[i] + sums[i + 1]) + (sums[i + 2] + sums[i + 3]);
            }
        }
        float squares = __shfl_sync(ALL_LANES, total, HYPER_SQUARES);
        float mean = __fdividef(squares, work.op.streams.values.width);
        return fmaf(scale, total * rsqrtf(mean + work.op.norm.epsilon), bias);
    }
};

/* ---- The gates and the mixing ---- */

/* Lane 4 i + j has mixing[i][j]. These are the distances between the lanes of a line. */
enum Line {
    ROW = 1,
    COLUMN = STREAMS,
};

/* Three shuffles at once are back sooner than two in turn. */
template <typename Combine>
__device__ float reduce_line(float value, Line line, Combine combine)
{
    static_assert(STREAMS == 4);
    float second = __shfl_xor_sync(ALL_LANES, value, line);
    float third = __shfl_xor_sync(ALL_LANES, value, 2 * line);
    float fourth = __shfl_xor_sync(ALL_LANES, value, 3 * line);
    return combine(combine(value, second), combine(third, fourth));
}

__device__ float balance(float value, Line line, float epsilon)
{
    return __fdividef(value, reduce_line(value, line, Add()) + epsilon);
}

__device__ void set_mixing(const HyperOp &op, int row, float logits)
{
    int count = op.streams.count;
    int from = lane_index() / STREAMS;
    int to = lane_index() % STREAMS;
    bool present = from < count && to < count;
    float logit = __shfl_sync(ALL_LANES, logits, present ? (2 + from) * count + to : 0);
    float largest = reduce_line(present ? logit : -FLT_MAX, ROW, Larger());
    float value = balance(present ? __expf(logit - largest) : 0.0F, ROW, 0.0F);
    value = present ? value + op.epsilon : 0.0F;

    float epsilon = present ? op.epsilon : 1.0F; /* the other lanes must stay 0, not 0 / 0 */
    for (int round = 0; round < op.rounds; round++) {
        if (round > 0) {
            value = balance(value, ROW, epsilon);
        }
        value = balance(value, COLUMN, epsilon);
    }
    if (present) {
        op.mixing[row * HYPER_MIXING_WIDTH + lane_index()] = value;
    }
}

__device__ void prepare_next_fold(const HyperWork &work, int row)
{
    const Streams &streams = work.op.streams;
    Logits logits(work);
    bool present = row < work.step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    float logit = logits.of_row(work, row);
    int stream = lane_index() - streams.count;
    if (stream >= 0 && stream < streams.count) {
        streams.gates[row * STREAMS + stream] = 2.0F * sigmoid(logit);
    }
    set_mixing(work.op, row, logit);
}

/* ---- The output ---- */

__device__ Octet blend(const Streams &streams, const float *shares, int row, int column)
{
    Octet values[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        int first = min(i, streams.count - 1) * stream_width(streams);
        values[i] = load_octet(row_at<float>(streams.values, row) + first + column);
    }
    Octet sum = {};
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        add_scaled(sum, values[i], shares[i]);
    }
    return sum;
}

__device__ void read_streams(const HyperWork &work, int row)
{
    __shared__ float shares[STREAMS];
    const HyperOp &op = work.op;
    const Streams &streams = op.streams;
    int width = stream_width(streams);
    Logits logits(work);
    RowNorm norm(op.norm, width);
    bool present = row < work.step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    if (warp_index() == 0) {
        float share = blend_weight(streams, lane_index());
        if (op.projection) {
            share = sigmoid(logits.of_row(work, row)) + op.epsilon;
        }
        if (lane_index() < STREAMS) {
            shares[lane_index()] = lane_index() < streams.count ? share : 0.0F;
        }
    } else if (warp_index() <= streams.count && row >= work.step->counts.generated_rows) {
        /* A long prompt's streams have left L2. */
        prefetch(row_at<float>(streams.values, row) + (warp_index() - 1) * width, 4 * width);
    }
    __syncthreads();

    Bf16 *output = row_at<Bf16>(op.output, row);
    if (op.norm.weight) {
        norm.run([&](int column) { return blend(streams, shares, row, column); },
                 [&](int column, const Octet &, const Octet &normed) {
                     store_octet(output + column, normed);
                 });
        return;
    }
    for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        store_octet(output + column, blend(streams, shares, row, column));
    }
}

/* The last rows are read first, as L2 still has those. */
__global__ void __launch_bounds__(NORM_MAX_THREADS, 2)
    read_kernel(const __grid_constant__ HyperWork work, int mixing_blocks)
{
    if (blockIdx.x < mixing_blocks) {
        prepare_next_fold(work, warp_index() * mixing_blocks + blockIdx.x);
    } else {
        read_streams(work, gridDim.x - 1 - blockIdx.x);
    }
}

bool check_projection(const Matrix *projection, Error *error)
{
    return !projection || matrix_weights(projection).layout == LAYOUT_BF16 ||
           error_set(error, ERROR_INVALID,
                     "the GPU takes the projections of hyper-connections unquantized, and this "
                     "model's are in %s: use --device cpu",
                     format_name(projection->shape.format));
}

} // namespace

void cuda_hyper(Device *device, const HyperOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    int rows = gpu->pass.all.capacity;
    if (!check_streams(op->streams, &gpu->failure) ||
        !check_projection(op->projection, &gpu->failure) || rows == 0) {
        return;
    }
    int width = stream_width(op->streams);
    HyperWork work = {*op, gpu->pass.step};
    work.slices = DIVIDE_UP(width, HYPER_SLICE);
    if (op->projection) {
        Scratch scratch = {gpu};
        work.projection = matrix_weights(op->projection);
        work.sums = scratch.take<float>(static_cast<size_t>(rows) * work.slices * HYPER_SUMS);
    }
    if (op->projection || op->streams.fold != FOLD_NOTHING) {
        hyper_fold(gpu, work);
    }
    int threads = norm_threads(width);
    bool writes = work.projection.output_width > op->streams.count;
    /* A few rows get a block each, where no other warp slows their chains. */
    int spread = MIN(rows, gpu->multiprocessors / 2);
    int mixing_blocks = writes ? MAX(DIVIDE_UP(rows, threads / WARP), spread) : 0;
    launch(gpu, read_kernel, {dim3(mixing_blocks + rows), threads, 0}, work, mixing_blocks);
}
