/* The delta rule for prompt rows (see delta_prompt.cuh): the order of its kernels, and the first
 * and the last of them, in which sixteen lanes hold one head of one row. */
#include "kernels/cuda/delta_prompt.cuh"

namespace
{

constexpr int HEAD_LANES = DELTA_WIDTH / 8;

/* ---- The convolution ---- */

/* The grid is (heads of all three parts, tiles). Sixteen lanes take eight rows in a row. */
__global__ void __launch_bounds__(VECTOR_THREADS)
    convolve_kernel(const __grid_constant__ DeltaWork work, const PromptTile *tiles)
{
    constexpr int STRETCH = TILE * HEAD_LANES / VECTOR_THREADS;
    PromptTile tile = tiles[blockIdx.y];
    int part = min(blockIdx.x / work.op.shape.key_heads, DELTA_VALUE);
    int channel = blockIdx.x * DELTA_WIDTH + threadIdx.x % HEAD_LANES * 8;
    int last_row = tile.first_row + tile.count - 1;
    int first_row = tile.first_row + threadIdx.x / HEAD_LANES * STRETCH;
    Lookback first(work.history, work.step, min(first_row, last_row));
    wait_for_input();

    uint4 inputs[STRETCH];
#pragma unroll
    for (int i = 0; i < STRETCH; i++) {
        const Bf16 *from = row_at(work.op.qkv, min(first_row + i, last_row)) + channel;
        inputs[i] = *reinterpret_cast<const uint4 *>(from);
    }
    Convolver convolver(work.op, first, part, channel);
#pragma unroll
    for (int i = 0; i < STRETCH; i++) {
        Octet result = convolver.next(unpack_octet(inputs[i]));
        if (first_row + i <= last_row) {
            *reinterpret_cast<uint4 *>(row_at(work.convolved, first_row + i) + channel) =
                pack_octet<OPERANDS>(result);
        }
    }
}

/* ---- The gate ---- */

constexpr int GATE_THREADS = 256;

/* A block takes one row. It also does what had to wait until the old state had been read. */
__global__ void __launch_bounds__(GATE_THREADS)
    gate_kernel(const __grid_constant__ DeltaWork work, int first_row)
{
    const DeltaOp &op = work.op;
    Lookback here(work.history, work.step, first_row + blockIdx.x);
    Octet weight = load_octet(op.norm.weight + threadIdx.x % HEAD_LANES * 8);
    int width = op.shape.value_heads * DELTA_WIDTH;
    wait_for_input();
    for (int first = 0; first < width; first += 8 * GATE_THREADS) {
        int column = first + 8 * threadIdx.x;
        Bf16 *at = row_at<Bf16>(op.output, here.row) + column;
        Octet output = column < width ? load_octet(at) : Octet{};
        Octet gate = column < width ? load_octet(row_at(op.gate, here.row) + column) : Octet{};
        output = gate_output(op, output, weight, gate);
        if (column < width) {
            store_octet(at, output);
        }
    }
    here.remember(work.step);
    if (here.row == here.sequence.first_row + here.sequence.row_count - 1) {
        for (int head = threadIdx.x; head < op.shape.value_heads; head += GATE_THREADS) {
            DeltaState *state =
                delta_state(op, here.sequence.slot, head, op.shape.decays_by_channel);
            state->header.position = here.position + 1;
        }
    }
}

} // namespace

void delta_prompt(CudaDevice *gpu, const DeltaOp &op)
{
    const Pass &pass = gpu->pass;
    size_t rows = pass.all.capacity;
    int channels = delta_channels(op.shape);
    int heads = op.shape.value_heads;
    Scratch scratch = {gpu};
    DeltaWork work = {op, delta_history(op), pass.step};
    work.convolved = {scratch.take<Bf16>(rows * channels), channels};
    work.solved = scratch.take<uint16_t>(rows * heads * 2 * TILE);
    if (op.shape.decays_by_channel) {
        int width = heads * DELTA_WIDTH;
        work.ending_keys = {scratch.take<Bf16>(rows * width), width};
        work.tile_decays = scratch.take<float>(count_tile_places(gpu) * width);
    } else {
        work.fades = scratch.take<Fades>(rows * heads);
    }

    int tiles = pass.prompt_tile_count;
    launch(gpu, convolve_kernel, {dim3(channels / DELTA_WIDTH, tiles), VECTOR_THREADS, 0}, work,
           pass.prompt_tiles);
    (op.shape.decays_by_channel ? delta_solve_channels : delta_solve)(gpu, work);
    delta_walk(gpu, work);
    launch(gpu, gate_kernel, {dim3(pass.prompt.capacity), GATE_THREADS, 0}, work,
           pass.prompt.first);
}
