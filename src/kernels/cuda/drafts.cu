/* A drafter's small ops. In each, a block takes one row; in the convolution, some of its columns.
 */
#include "kernels/cuda/place.cuh"
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/tiles.cuh"

namespace
{

constexpr int THREADS = 256;

__global__ void __launch_bounds__(NORM_MAX_THREADS)
    place_kernel(const __grid_constant__ PlaceOp op, const Step *step)
{
    int row = blockIdx.x;
    int width = op.piece.count;
    float share = 1.0F / op.pieces;
    RowNorm norm(op.input.norm, width);
    bool present = row < step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    auto load_mean = [&](int column) {
        Octet mean = {};
        for (int piece = 0; piece < op.pieces; piece++) {
            int at = op.piece.first + piece * width + column;
            add_scaled(mean, load_in_format(op.input.rows, row, at), share);
        }
        return mean;
    };
    place_row(norm, load_mean, [&](int column, Octet values) {
        if (op.plus.data) {
            add_scaled(values, load_octet(row_at<float>(op.plus, row) + column), 1.0F);
        }
        store_in_format(op.output, row, op.first_column + column, values);
    });
}

__global__ void __launch_bounds__(THREADS) mask_kernel(MaskOp op, const Step *step)
{
    int row = blockIdx.x;
    bool is_mask = row < step->counts.rows && row > step_row_sequence(step, row)->first_row;
    wait_for_input();
    for (int i = threadIdx.x; is_mask && i < op.rows.width; i += THREADS) {
        row_at<float>(op.rows, row)[i] = op.vector[i];
    }
}

/* The grid is (rows, pieces of a row), and a thread takes one column. */
__global__ void __launch_bounds__(THREADS)
    convolve_kernel(const __grid_constant__ ConvolveOp op, const Step *step)
{
    int row = blockIdx.x;
    int column = blockIdx.y * THREADS + threadIdx.x;
    int width = op.input.width;
    bool present = row < step->counts.rows && column < width;
    int taps = present ? min(op.taps, row - step_row_sequence(step, row)->first_row + 1) : 0;
    wait_for_input();
    if (!present) {
        return;
    }
    const float *offsets = row_at<float>(op.offsets, row) + op.first_offset + column / op.group;
    float sum = op.output.add ? row_at<float>(op.output.rows, row)[column] : 0.0F;
    for (int tap = 0; tap < taps; tap++) {
        float weight = op.base[tap * width + column] + offsets[tap * (width / op.group)];
        sum = fmaf(weight, row_at<float>(op.input, row - tap)[column], sum);
    }
    if (op.output.rows.format == FORMAT_F32) {
        row_at<float>(op.output.rows, row)[column] = sum;
    } else {
        row_at<Bf16>(op.output.rows, row)[column] = __float2bfloat16(sum);
    }
}

/* Leaves the keys of the row's first `count` tokens in `best`, in any order. */
__device__ void find_best(const Candidates &row, int count, uint64_t *best)
{
    __shared__ Shortlist shortlist;
    __shared__ int found;
    if (threadIdx.x == 0) {
        found = 0;
    }
    Candidates first = narrow_to_first(row, count, shortlist);
    uint64_t floor = floor_for(count, [&](uint64_t tried) { return first.count_from(tried); });
    first.for_each([&](uint64_t key) {
        if (key >= floor) {
            best[atomicAdd(&found, 1)] = key;
        }
    });
    __syncthreads();
}

/* A warp scores a candidate. */
__global__ void __launch_bounds__(RANKING_THREADS)
    select_kernel(const __grid_constant__ SelectOp op, const __grid_constant__ Weights successors,
                  const Step *step)
{
    __shared__ uint64_t best[SELECT_MAX_CANDIDATES];
    int row = blockIdx.x;
    bool present = row < step->counts.rows;
    wait_for_input();
    if (!present) {
        return;
    }
    float *logits = row_at<float>(op.logits, row);
    int count = min(op.candidates, op.logits.width);
    find_best({logits, op.logits.width, nullptr}, count, best);
    for (int token = threadIdx.x; token < op.logits.width; token += RANKING_THREADS) {
        logits[token] = -INFINITY;
    }
    __syncthreads();

    const float *codes = row_at<float>(op.codes, row);
    const float *gates = row_at<float>(op.gates, row);
    for (int i = warp_index(); i < count; i += RANKING_THREADS / WARP) {
        int token = sampling_key_token(best[i]);
        float sum = 0.0F;
        for (int r = 2 * lane_index(); r < op.codes.width; r += 2 * WARP) {
            float2 pair = unpack_pair(*bf16_pair_at(successors, 0, token, r));
            sum = fmaf(codes[r] * gates[r], pair.x, sum);
            sum = fmaf(codes[r + 1] * gates[r + 1], pair.y, sum);
        }
        sum = reduce_lanes(sum, Add());
        if (lane_index() == 0) {
            logits[token] = sampling_key_value(best[i]) + sum;
        }
    }
}

void cuda_place(Device *device, const PlaceOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    int rows = gpu->pass.all.capacity;
    assert(op->piece.first % 8 == 0 && op->piece.count % 8 == 0 && op->first_column % 8 == 0);
    if (rows > 0 && check_norm(op->piece.count, &gpu->failure)) {
        launch(gpu, place_kernel, {dim3(rows), norm_threads(op->piece.count), 0}, *op,
               gpu->pass.step);
    }
}

void cuda_mask(Device *device, const MaskOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    if (gpu->pass.all.capacity > 0) {
        launch(gpu, mask_kernel, {dim3(gpu->pass.all.capacity), THREADS, 0}, *op, gpu->pass.step);
    }
}

void cuda_convolve(Device *device, const ConvolveOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    if (gpu->pass.all.capacity > 0) {
        dim3 blocks(gpu->pass.all.capacity, DIVIDE_UP(op->input.width, THREADS));
        launch(gpu, convolve_kernel, {blocks, THREADS, 0}, *op, gpu->pass.step);
    }
}

void cuda_select(Device *device, const SelectOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    Weights successors = matrix_weights(op->successors);
    assert(successors.layout == LAYOUT_BF16);
    if (gpu->pass.all.capacity > 0) {
        launch(gpu, select_kernel, {dim3(gpu->pass.all.capacity), RANKING_THREADS, 0}, *op,
               successors, gpu->pass.step);
    }
}

} // namespace

const DraftOps CUDA_DRAFT_OPS = {cuda_pass, cuda_place, cuda_mask, cuda_convolve, cuda_select};
