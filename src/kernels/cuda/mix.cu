/* Reading a sublayer's input from the streams: fold and norm, the product down, its activation, the
 * product up, and the blend. */
#include "kernels/cuda/mix.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/shot.cuh"

namespace
{

constexpr int THREADS = 64;

/* The grid is (rows, streams). */
template <bool SUMS>
__global__ void __launch_bounds__(NORM_MAX_THREADS, SUMS ? 1 : 2)
    fold_kernel(const __grid_constant__ Shot shot, Streams streams, Norm norm, const Step *step,
                Rows normed)
{
    int row = blockIdx.x;
    int first = blockIdx.y * stream_width(streams);
    RowNorm row_norm({norm.weight + first, norm.epsilon}, stream_width(streams));
    bool present = row < step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    if (SUMS) {
        sum_row(shot, row, blockIdx.y, streams.count);
    }
    row_norm.run([&](int column) { return fold_octet(streams, row, blockIdx.y, column); },
                 [&](int column, const Octet &values, const Octet &result) {
                     if (streams.fold != FOLD_NOTHING) {
                         store_octet(row_at<float>(streams.values, row) + first + column, values);
                     }
                     store_octet(row_at<Bf16>(normed, row) + first + column, result);
                 });
}

/* A block takes one row of the product down: `low`, then perhaps the gates' logits. */
__global__ void activate_kernel(Streams streams, const Step *step, Rows down, Rows low)
{
    int row = blockIdx.x;
    bool present = row < step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    const float *values = row_at<float>(down, row);
    bool has_gate = down.width > low.width && threadIdx.x < streams.count;
    float logit = has_gate ? values[low.width + threadIdx.x] : 0.0F;
    for (int i = 8 * threadIdx.x; i < low.width; i += 8 * THREADS) {
        store_octet(row_at<Bf16>(low, row) + i, map_octet(load_octet(values + i), [&](float x) {
                        return activate_low(streams, x);
                    }));
    }
    if (has_gate) {
        streams.gates[row * STREAMS_MAX_COUNT + threadIdx.x] = activate_gate(streams, logit);
    }
}

/* A thread takes eight columns of one row. */
__global__ void __launch_bounds__(THREADS, 1)
    blend_kernel(Streams streams, const Step *step, Rows normed, Rows up, Rows output)
{
    int row = blockIdx.x;
    int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
    bool present = row < step->counts.rows && column < output.width;
    wait_for_input();
    if (!present) {
        return;
    }
    Octet logits[STREAMS_MAX_COUNT];
    Octet values[STREAMS_MAX_COUNT];
#pragma unroll
    for (int i = 0; i < STREAMS_MAX_COUNT; i++) {
        int at = min(i, streams.count - 1) * output.width + column;
        logits[i] = load_octet(row_at<Bf16>(up, row) + at);
        values[i] = load_octet(row_at<Bf16>(normed, row) + at);
    }
    Octet mean = {};
#pragma unroll
    for (int i = 0; i < STREAMS_MAX_COUNT; i++) {
        Octet gated = multiply_octets(map_octet(logits[i], sigmoid), values[i]);
        add_scaled(mean, gated, blend_weight(streams, i));
    }
    store_octet(row_at<Bf16>(output, row) + column, mean);
}

Rows multiply_all(Scratch *scratch, const Matrix *matrix, Rows input, Format format)
{
    const Pass &pass = scratch->gpu->pass;
    Product product = product_into(scratch, matrix, input.data, pass.all.capacity, format);
    const RowRange ranges[] = {pass.generated, pass.prompt};
    for (RowRange range : ranges) {
        product.rows = range;
        if (range.capacity > 0) {
            multiply(scratch->gpu, product);
        }
    }
    return product.output.rows;
}

Rows take_rows(Scratch *scratch, int width)
{
    size_t rows = scratch->gpu->pass.all.capacity;
    return {scratch->take<Bf16>(rows * width), width, FORMAT_BF16};
}

} // namespace

void cuda_mix(Device *device, const MixOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    const Streams &streams = op->streams;
    const Step *step = gpu->pass.step;
    int rows = gpu->pass.all.capacity;
    if (!check_streams(streams, &gpu->failure) || rows == 0) {
        return;
    }
    /* Planning measures both ways, as a step of one row may take the more scratch. */
    bool single = rows == 1 && gpu->pass.prompt.capacity == 0;
    if ((single || gpu->measuring) && mix_single(gpu, *op) && !gpu->measuring) {
        return;
    }
    Scratch scratch = {gpu};
    Rows normed = take_rows(&scratch, streams.values.width);
    Grid folds = {dim3(rows, streams.count), norm_threads(stream_width(streams)), 0};
    ShotKernels(fold_kernel<false>, fold_kernel<true>)
        .launch_for_norm(gpu, folds, streams.update, streams, op->norm, step, normed);

    Rows low = take_rows(&scratch, op->up->shape.columns);
    if (mix_few(&scratch, *op, normed, low)) {
        return;
    }
    Rows down = multiply_all(&scratch, op->down, normed, FORMAT_F32);
    launch(gpu, activate_kernel, {dim3(rows), THREADS, 0}, streams, step, down, low);

    Rows up = multiply_all(&scratch, op->up, low, FORMAT_BF16);
    dim3 blocks(rows, DIVIDE_UP(op->output.width, 8 * THREADS));
    launch(gpu, blend_kernel, {blocks, THREADS, 0}, streams, step, normed, up, op->output);
}
