/* The embedding look-up. A block takes one row, and gathers it from the table's tiles, so that a
 * tied output head needs no second copy. */
#include "kernels/cuda/tiles.cuh"

namespace
{

constexpr int THREADS = 512;

__global__ void embed_kernel(const Step *step, const int32_t *slots, const StepOutcome *followed,
                             Weights table, Extent held, PagedLog tokens, Rows output)
{
    int index = blockIdx.x;
    bool present = index < step->counts.rows;
    const int32_t *following =
        present && followed ? pass_following_token(step, followed, index) : nullptr;
    wait_for_input();
    if (!present) {
        return;
    }
    StepRow row = step_rows(step)[index];
    if (following) {
        row.token = *following;
    } else if (row.token == STEP_TOKEN_IN_SLOT) {
        row.token = slots[step_sequences(step)[row.sequence].slot];
    }
    float *values = static_cast<float *>(output.data) + static_cast<size_t>(index) * output.width;
    bool is_held = extent_holds(held, row.token);
#pragma unroll 4
    for (int column = 2 * threadIdx.x; table.tiles && column < output.width;
         column += 2 * THREADS) {
        uint32_t pair = is_held ? __ldg(bf16_pair_at(table, 0, row.token - held.first, column)) : 0;
        *reinterpret_cast<float2 *>(values + column) = unpack_pair(pair);
    }
    if (threadIdx.x == 0) {
        *token_log_entry(tokens, step_row_pages(step, index), row.position) = row.token;
    }
}

} // namespace

void cuda_embed(Device *device, const EmbedOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    Weights table = op->table ? matrix_weights(op->table) : Weights{};
    assert(!op->table || table.layout == LAYOUT_BF16);
    Extent held = {op->first_token, op->table ? matrix_rows(&op->table->shape) : 0};
    if (gpu->pass.all.capacity > 0) {
        launch(gpu, embed_kernel, {dim3(gpu->pass.all.capacity), THREADS, 0}, gpu->pass.step,
               gpu->plan.slots, gpu->pass.followed, table, held, op->tokens, op->output);
        courier_ask(gpu, op->tokens);
    }
}
