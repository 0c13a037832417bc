/* A tower's ops but for attention. Each passes over its rows once, and a block takes one row. */
#include "kernels/cuda/ptx.cuh"

namespace
{

constexpr int THREADS = 128;

/* ---- The piece's rows ---- */

TowerWork cuda_tower_work(Device *device)
{
    return cuda_device(device)->pass.tower;
}

void cuda_tower_enter(Device *device, int rows_a_token)
{
    CudaDevice *gpu = cuda_device(device);
    Pass &pass = gpu->pass;
    gpu->outer_pass = pass;
    const StepPiece *piece = &pass.step->piece;
    const int32_t *end = rows_a_token == 1 ? &piece->tokens : &piece->patches;
    pass.prompt = {0, pass.tower.piece.tokens * rows_a_token, end, true};
    pass.all = pass.prompt;
    pass.generated.capacity = 0;
    pass.samples.capacity = 0;
}

void cuda_tower_leave(Device *device)
{
    CudaDevice *gpu = cuda_device(device);
    gpu->pass = gpu->outer_pass;
}

/* ---- What a block does with its row ---- */

__device__ void run_row(const LocateOp &op, int row)
{
    if (threadIdx.x == 0) {
        tower_locate(&op, row);
    }
}

__device__ void run_row(const UnpackOp &op, int row)
{
    for (int column = threadIdx.x; column < op.output.width; column += THREADS) {
        row_at<Bf16>(op.output, row)[column] = __float2bfloat16(tower_unpack(&op, row, column));
    }
}

__device__ void run_row(const PositionOp &op, int row)
{
    float *values = row_at<float>(op.output, row);
    for (int column = 8 * threadIdx.x; column < op.output.width; column += 8 * THREADS) {
        Octet sum = load_octet(values + column);
#pragma unroll
        for (int index = 0; index < TOWER_CORNERS; index++) {
            TowerCorner corner = tower_corner(&op, row, index);
            add_scaled(sum, load_octet(corner.entry + column), corner.weight);
        }
        store_octet(values + column, sum);
    }
}

/* Over the row, of function(value). */
template <typename Function>
__device__ float mean_of(const Rows &rows, int row, Function function)
{
    float sum = 0.0F;
    for (int column = 8 * threadIdx.x; column < rows.width; column += 8 * THREADS) {
        for (float value : load_octet(row_at<float>(rows, row) + column).values) {
            sum += function(value);
        }
    }
    return reduce_block<THREADS>(sum, Add()) / static_cast<float>(rows.width);
}

__device__ void run_row(const NormOp &op, int row)
{
    const LayerNorm &norm = op.norm;
    float mean = norm.bias ? mean_of(op.input, row, [](float value) { return value; }) : 0.0F;
    float variance =
        mean_of(op.input, row, [&](float value) { return (value - mean) * (value - mean); });
    float scale = rsqrtf(variance + norm.norm.epsilon);
    for (int column = 8 * threadIdx.x; column < op.input.width; column += 8 * THREADS) {
        Octet scaled = map_octet(load_octet(row_at<float>(op.input, row) + column),
                                 [&](float value) { return (value - mean) * scale; });
        Octet normed = norm.bias ? load_octet(norm.bias + column) : Octet{};
        add_products(normed, scaled, load_octet(norm.norm.weight + column));
        store_octet(row_at<Bf16>(op.output, row) + column, normed);
    }
}

__device__ void run_row(const GeluOp &op, int row)
{
    Bf16 *values = row_at<Bf16>(op.rows, row);
    for (int column = 8 * threadIdx.x; column < op.rows.width; column += 8 * THREADS) {
        store_octet(values + column, map_octet(load_octet(values + column), [&](float value) {
                        return tower_gelu(value, op.uses_tanh);
                    }));
    }
}

/* A warp takes a head. A lane has two neighbouring pairs, and so two channels of each half. */
__device__ void rotate_head(Bf16 *head, int width, Norm norm, const float2 (&turns)[2])
{
    int channel = 2 * lane_index();
    bool present = channel < width / 2;
    auto *first_at = reinterpret_cast<uint32_t *>(head + channel);
    auto *second_at = reinterpret_cast<uint32_t *>(head + width / 2 + channel);
    float2 first = unpack_pair(present ? *first_at : 0);
    float2 second = unpack_pair(present ? *second_at : 0);
    float squares = reduce_lanes(
        first.x * first.x + first.y * first.y + second.x * second.x + second.y * second.y, Add());
    if (!present) {
        return;
    }
    if (norm.weight) {
        float scale = rsqrtf(squares / static_cast<float>(width) + norm.epsilon);
        const float *weights = norm.weight + channel;
        first.x *= scale * weights[0];
        first.y *= scale * weights[1];
        second.x *= scale * weights[width / 2];
        second.y *= scale * weights[width / 2 + 1];
    }
    *first_at = pack_pair(first.x * turns[0].x - second.x * turns[0].y,
                          first.y * turns[1].x - second.y * turns[1].y);
    *second_at = pack_pair(second.x * turns[0].x + first.x * turns[0].y,
                           second.y * turns[1].x + first.y * turns[1].y);
}

__device__ void run_row(const RotateOp &op, int row)
{
    int width = tower_head_width(op.qkv, op.heads);
    float2 turns[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int pair = min(2 * lane_index() + i, width / 2 - 1);
        sincosf(tower_angle(&op, row, pair), &turns[i].y, &turns[i].x);
    }
    for (int head = warp_index(); head < 2 * op.heads; head += THREADS / WARP) {
        rotate_head(row_at<Bf16>(op.qkv, row) + head * width, width,
                    head < op.heads ? op.query_norm : op.key_norm, turns);
    }
}

struct Splicing {
    SpliceOp op;
    const Step *step;
};

__device__ void run_row(const Splicing &splicing, int row)
{
    const SpliceOp &op = splicing.op;
    int feature = step_rows(splicing.step)[row].feature;
    int width = feature > 0 ? op.output.width : 0;
    for (int column = 8 * threadIdx.x; column < width; column += 8 * THREADS) {
        store_octet(row_at<float>(op.output, row) + column,
                    load_octet(row_at<float>(op.features, feature - 1) + column));
    }
}

/* ---- Launching ---- */

template <typename Op>
__global__ void __launch_bounds__(THREADS) row_kernel(const __grid_constant__ Op op, RowRange range)
{
    int row = range.first + blockIdx.x;
    wait_for_input();
    if (row < *range.end) {
        run_row(op, row);
    }
}

template <typename Op>
void launch_rows(CudaDevice *gpu, const Op &op, RowRange range)
{
    if (range.capacity > 0) {
        launch(gpu, row_kernel<Op>, {dim3(range.capacity), THREADS, 0}, op, range);
    }
}

template <typename Op>
void on_all_rows(Device *device, const Op *op)
{
    launch_rows(cuda_device(device), *op, cuda_device(device)->pass.all);
}

void cuda_splice(Device *device, const SpliceOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    launch_rows(gpu, Splicing{*op, gpu->pass.step}, gpu->pass.prompt);
}

} // namespace

const TowerOps CUDA_TOWER_OPS = {
    .work = cuda_tower_work,
    .enter = cuda_tower_enter,
    .leave = cuda_tower_leave,
    .locate = on_all_rows<LocateOp>,
    .unpack = on_all_rows<UnpackOp>,
    .position = on_all_rows<PositionOp>,
    .norm = on_all_rows<NormOp>,
    .gelu = on_all_rows<GeluOp>,
    .rotate = on_all_rows<RotateOp>,
    .survey = cuda_survey,
    .splice = cuda_splice,
};
