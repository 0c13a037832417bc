/* A drafter's passes (see kernels/passes.h). PASS_FOLLOW is the model's step again, and only the
 * embedding looks elsewhere for its tokens. Each other pass opens with two kernels. In the first,
 * one block writes the pass's step, with a thread for each sequence. The second carries the rows,
 * and keeps the first two kernels behind those that read the step before they wait. */
#include "kernels/cuda/place.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int LOGITS_A_THREAD = 8;

template <typename T>
__device__ void copy_array(T *to, const T *from, int count)
{
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) {
        to[i] = from[i];
    }
}

__global__ void __launch_bounds__(THREADS)
    derive_kernel(const __grid_constant__ Passes passes, const __grid_constant__ PassTurn turn,
                  const __grid_constant__ Step layout)
{
    const Step *model = passes.model;
    int sequences = model->counts.sequences;
    wait_for_input();
    if (pass_opens_drafts(&turn)) {
        if (threadIdx.x == 0) {
            *passes.step = layout;
        }
        __syncthreads();
        copy_array(step_pages(passes.step), step_pages(model), model->counts.pages);
        copy_array(step_biases(passes.step), step_biases(model), model->counts.biases);
    }
    for (int i = threadIdx.x; i < sequences; i += THREADS) {
        pass_advance(&passes, &turn, i);
    }
    if (threadIdx.x == THREADS - 1) {
        passes.step->counts = pass_counts(model, &turn, sequences);
    }
}

__device__ void carry_logits(const Carry &carry, int from, int piece)
{
    int first = piece * LOGITS_A_THREAD * blockDim.x + threadIdx.x;
    float values[LOGITS_A_THREAD];
#pragma unroll
    for (int i = 0; i < LOGITS_A_THREAD; i++) {
        int token = first + i * blockDim.x;
        values[i] = token < carry.to.width ? row_at<float>(carry.from.rows, from)[token] : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < LOGITS_A_THREAD; i++) {
        int token = first + i * blockDim.x;
        if (token < carry.to.width) {
            row_at<float>(carry.to, blockIdx.x)[token] = values[i];
        }
    }
}

/* The grid is (rows, the state and then pieces of the logits). */
__global__ void __launch_bounds__(NORM_MAX_THREADS)
    carry_kernel(const __grid_constant__ Passes passes, const __grid_constant__ Carry state,
                 const __grid_constant__ Carry logits)
{
    int row = blockIdx.x;
    RowNorm norm(state.from.norm, state.to.width);
    wait_for_input();
    if (row >= passes.step->counts.rows) {
        return;
    }
    if (blockIdx.y > 0) {
        carry_logits(logits, passes.sources[row].sample, blockIdx.y - 1);
    } else if (state.to.data) {
        int from = passes.sources[row].row;
        place_row(
            norm, [&](int column) { return load_in_format(state.from.rows, from, column); },
            [&](int column, const Octet &values) {
                store_octet(row_at<float>(state.to, row) + column, values);
            });
    }
}

/* `published` is pinned, and has `stride` for each flight. */
__global__ void __launch_bounds__(THREADS)
    end_kernel(const __grid_constant__ Passes passes, Rows confidences, const int32_t *flight,
               StepDrafts *published, int stride)
{
    wait_for_input();
    for (int i = threadIdx.x; i < passes.model->counts.sequences; i += THREADS) {
        if (step_sequences(passes.model)[i].drafts > 0) {
            pass_collect_draft(&passes, confidences, i);
            published[*flight * stride + i] = passes.drafts[i];
        }
    }
}

int stage_of(const PassTurn &turn)
{
    assert(turn.draft < STEP_MAX_DRAFTS);
    switch (turn.op.kind) {
    case PASS_FOLLOW:
        return STAGE_FOLLOW;
    case PASS_BLOCK:
        return STAGE_BLOCK;
    case PASS_ONE:
        return STAGE_FIRST_DRAFT + turn.draft;
    default:
        return STAGE_END;
    }
}

/* Makes the ops that follow work on the derived step. */
void enter_pass(CudaDevice *gpu, int rows)
{
    const Drafting &drafting = gpu->plan.drafting;
    /* While measuring, the derived step does not exist yet. */
    const Step *step = gpu->measuring ? gpu->pass.step : drafting.passes.step;
    const StepCounts *counts = &step->counts;
    Pass &pass = gpu->pass;
    pass.step = step;
    pass.generated = {0, rows, &counts->generated_rows, false};
    pass.prompt = {rows, 0, &counts->rows, true};
    pass.all = {0, rows, &counts->rows, false};
    pass.samples = {0, MIN(rows, gpu->plan.limits.samples), &counts->samples, false};
    pass.prompt_tile_count = 0;
    pass.prompt_sequences = 0;
    pass.outcomes = drafting.passes.outcomes;
    pass.followed = nullptr;
    pass.routed_experts = drafting.routed_experts;
}

void open_pass(CudaDevice *gpu, const PassTurn &turn, int rows)
{
    const Passes &passes = gpu->plan.drafting.passes;
    const PassOp &op = turn.op;
    assert(op.state.to.width % 8 == 0 && !op.logits.from.norm.weight);
    if (!check_norm(op.state.to.width, &gpu->failure)) {
        return;
    }
    launch(gpu, derive_kernel, {1, THREADS, 0}, passes, turn, step_layout(gpu->plan.limits));
    int threads = MAX(norm_threads(op.state.to.width), THREADS);
    int pieces = DIVIDE_UP(op.logits.to.width, LOGITS_A_THREAD * threads);
    launch(gpu, carry_kernel, {dim3(rows, 1 + pieces), threads, 0}, passes, op.state, op.logits);
}

} // namespace

int stage_most_rows(const Plan &plan, int stage)
{
    int rows = plan.limits.generated_rows;
    return stage < STAGE_FIRST_DRAFT ? rows : MIN(rows, plan.limits.sequences);
}

int stage_rows(const Plan &plan, int stage, const Step *step)
{
    bool exists = (plan.drafting.stages >> stage) & 1;
    return exists ? pass_counts(step, &plan.drafting.turns[stage], step->counts.sequences).rows : 0;
}

void cuda_pass(Device *device, const PassOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    Plan &plan = gpu->plan;
    Drafting &drafting = plan.drafting;
    Pass &pass = gpu->pass;
    PassTurn turn = pass_next_turn(&drafting.turns[pass.stage], op);
    assert(stage_of(turn) > pass.stage);
    pass.stage = stage_of(turn);
    drafting.turns[pass.stage] = turn;
    drafting.stages |= 1U << pass.stage;
    if (op->kind == PASS_FOLLOW) {
        pass.followed = pass.outcomes;
        pass.samples.capacity = 0;
        return;
    }
    int rows = pass.stage == pass.recorded_stage ? pass.recorded_rows : 0;
    if (gpu->measuring) {
        rows = stage_most_rows(plan, pass.stage);
    }
    if (rows > 0 && op->kind == PASS_END) {
        launch(gpu, end_kernel, {1, THREADS, 0}, drafting.passes, op->confidences, pass.flight,
               drafting.published, plan.limits.sequences);
    } else if (rows > 0) {
        open_pass(gpu, turn, rows);
    }
    enter_pass(gpu, op->kind == PASS_END ? 0 : rows);
}

bool drafting_start(CudaDevice *gpu, const Step *model, Error *error)
{
    Drafting &drafting = gpu->plan.drafting;
    Passes &passes = drafting.passes;
    StepCounts limits = gpu->plan.limits;
    size_t drafts = limits.sequences * sizeof(StepDrafts);
    passes.model = model;
    passes.model_outcomes = gpu->plan.outcomes;
    return drafting.stages == 0 ||
           (cuda_allocate(gpu, &passes.step, step_layout(limits).bytes, error) &&
            cuda_allocate(gpu, &passes.outcomes, limits.samples * sizeof(StepOutcome), error) &&
            cuda_allocate(gpu, &passes.sources, limits.sequences * sizeof(PassSource), error) &&
            cuda_allocate(gpu, &passes.cursors, limits.sequences * sizeof(PassCursor), error) &&
            cuda_allocate(gpu, &passes.drafts, drafts, error) &&
            cuda_allocate(gpu, &drafting.routed_experts, sizeof(int32_t), error) &&
            cuda_pin(&drafting.published, STEPS_IN_FLIGHT * drafts, error));
}

void drafting_release(const Drafting &drafting)
{
    cudaFree(drafting.passes.step);
    cudaFree(drafting.passes.outcomes);
    cudaFree(drafting.passes.sources);
    cudaFree(drafting.passes.cursors);
    cudaFree(drafting.passes.drafts);
    cudaFree(drafting.routed_experts);
    cudaFreeHost(drafting.published);
}
