/* Running steps. One copy takes a step to the device, and one kernel publishes its results to
 * pinned memory. A step of generated rows alone replays the smallest graph that holds them; any
 * other launches its kernels one by one, as it lasts long enough to hide that. Each pass that
 * makes drafts then replays a graph of its own, by its own rows. */
#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/link.cuh"

/* What is copied to the device: this, the rest of the step, then its prompt tiles. */
struct Frame {
    int32_t flight;
    uint32_t serial;
    uint32_t number;
    int32_t routed_experts; /* arrives as 0 */
    alignas(16) Step step;
};

struct Published {
    int32_t routed_experts;
    StepOutcome *outcomes;
};

namespace
{

constexpr int PUBLISH_THREADS = 256;

__global__ void publish_kernel(const Frame *frame, const StepOutcome *outcomes,
                               Published *published)
{
    Published *mine = &published[frame->flight];
    auto *to = reinterpret_cast<int32_t *>(mine->outcomes);
    int words = frame->step.counts.samples * (sizeof(StepOutcome) / sizeof(int32_t));
    wait_for_input();
    for (int i = threadIdx.x; i < words; i += PUBLISH_THREADS) {
        to[i] = reinterpret_cast<const int32_t *>(outcomes)[i];
    }
    if (threadIdx.x == 0) {
        mine->routed_experts = __ldcg(&frame->routed_experts);
    }
}

PromptTile *prompt_tiles_of(Frame *frame, uint32_t step_bytes)
{
    return reinterpret_cast<PromptTile *>(reinterpret_cast<char *>(&frame->step) + step_bytes);
}

size_t frame_bytes(uint32_t step_bytes, int prompt_tiles)
{
    return offsetof(Frame, step) + step_bytes + prompt_tiles * sizeof(PromptTile);
}

/* A sequence's first and last tiles may both be short. */
int most_prompt_tiles(StepCounts limits)
{
    return limits.rows / PAGE_TOKENS + 2 * limits.sequences;
}

int by_latest_position(const void *left, const void *right)
{
    return static_cast<const PromptTile *>(right)->position -
           static_cast<const PromptTile *>(left)->position;
}

/* The tiles that attend to the most go first, so that the short ones fill the last gaps. */
void list_prompt_tiles(const Step *step, PromptTile *tiles, Pass *pass)
{
    for (int i = 0; i < step->counts.sequences; i++) {
        const StepSequence &sequence = step_sequences(step)[i];
        if (sequence.first_row < step->counts.generated_rows) {
            continue;
        }
        pass->prompt_sequences++;
        int end = sequence.first_row + sequence.row_count;
        for (int row = sequence.first_row; row < end;) {
            int position = step_rows(step)[row].position;
            int count = MIN(end - row, PAGE_TOKENS - position % PAGE_TOKENS);
            tiles[pass->prompt_tile_count++] = {row, count, position, i};
            row += count;
        }
    }
    qsort(tiles, pass->prompt_tile_count, sizeof *tiles, by_latest_position);
}

Pass describe_pass(const Plan &plan, int generated_rows, int prompt_rows, int samples)
{
    Frame *frame = plan.frame;
    const StepCounts *counts = &frame->step.counts;
    Pass pass = {};
    pass.step = &frame->step;
    pass.generated = {0, generated_rows, &counts->generated_rows, false};
    pass.prompt = {generated_rows, prompt_rows, &counts->rows, true};
    pass.all = {0, generated_rows + prompt_rows, &counts->rows, false};
    pass.samples = {0, samples, &counts->samples, false};
    pass.outcomes = plan.outcomes;
    pass.flight = &frame->flight;
    pass.routed_experts = &frame->routed_experts;
    pass.serial = &frame->serial;
    pass.number = &frame->number;
    return pass;
}

/* Fills the flight's frame, and describes the step as it will stand on the device. */
Pass pack_frame(Plan &plan, int flight, const Step *step)
{
    const StepCounts &counts = step->counts;
    Frame *frame = plan.flights[flight].frame;
    plan.serial += counts.rows > 0;
    frame->flight = flight;
    frame->serial = plan.serial;
    frame->number = plan.submitted;
    frame->routed_experts = 0;
    memcpy(static_cast<void *>(&frame->step), step, step->bytes);

    Pass pass = describe_pass(plan, counts.generated_rows, counts.rows - counts.generated_rows,
                              counts.samples);
    pass.prompt_tiles = prompt_tiles_of(plan.frame, step->bytes);
    list_prompt_tiles(step, prompt_tiles_of(frame, step->bytes), &pass);
    pass.tower = {step->piece, reinterpret_cast<uint8_t *>(&plan.frame->step) + step->pixels_at};
    pass.copies = counts.copies;
    while (pass.saves < counts.copies && step_copies(step)[pass.saves].kind == COPY_SAVE) {
        pass.saves++;
    }
    return pass;
}

bool run_pass(CudaDevice *gpu, const Pass &pass, Error *error)
{
    Plan &plan = gpu->plan;
    gpu->pass = pass;
    gpu->failure = {};
    plan.program.run(&gpu->base, plan.program.context);
    cuda_settle_sum(gpu);
    if (pass.recorded_stage == STAGE_MODEL) {
        launch(gpu, publish_kernel, {1, PUBLISH_THREADS, 0}, plan.frame, plan.outcomes,
               plan.published);
    }
    if (gpu->failure.kind != ERROR_NONE) {
        *error = gpu->failure;
        return false;
    }
    return true;
}

bool allocate_step_memory(CudaDevice *gpu, Error *error)
{
    Plan &plan = gpu->plan;
    size_t frame = frame_bytes(step_layout(plan.limits).bytes, most_prompt_tiles(plan.limits));
    size_t outcomes = plan.limits.samples * sizeof(StepOutcome);
    if (!cuda_allocate(gpu, &plan.frame, frame, error) ||
        !cuda_allocate(gpu, &plan.outcomes, outcomes, error) ||
        !cuda_allocate(gpu, &plan.slots, plan.limits.sequences * sizeof(int32_t), error) ||
        !cuda_pin(&plan.masks_posted, sizeof *plan.masks_posted, error) ||
        !cuda_pin(&plan.published, STEPS_IN_FLIGHT * sizeof(Published), error)) {
        return false;
    }
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        Flight &flight = plan.flights[i];
        if (!cuda_pin(&flight.frame, frame, error) ||
            !cuda_pin(&plan.published[i].outcomes, outcomes, error) ||
            !cuda_ok(cudaEventCreateWithFlags(&flight.done, cudaEventDisableTiming), "starting",
                     error)) {
            return false;
        }
    }
    return true;
}

bool capture_graph(CudaDevice *gpu, int stage, int rows, Error *error)
{
    Plan &plan = gpu->plan;
    const char *doing = "recording a graph";
    if (!cuda_ok(cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeRelaxed), doing, error)) {
        return false;
    }
    int model_rows = stage == STAGE_MODEL ? rows : 0;
    Pass pass = describe_pass(plan, model_rows, 0, MIN(model_rows, plan.limits.samples));
    pass.recorded_stage = stage;
    pass.recorded_rows = rows;
    gpu->recording = true;
    bool launched = run_pass(gpu, pass, error);
    gpu->recording = false;
    cudaGraph_t graph = nullptr;
    cudaError_t status = cudaStreamEndCapture(gpu->stream, &graph);

    cudaGraphExec_t executable = nullptr;
    bool ok = launched && cuda_ok(status, doing, error) &&
              cuda_ok(cudaGraphInstantiate(&executable, graph), doing, error);
    if (graph) {
        cudaGraphDestroy(graph);
    }
    if (!ok) {
        return false;
    }
    assert(plan.graph_counts[stage] < MAX_GRAPHS);
    plan.graphs[stage][plan.graph_counts[stage]++] = {rows, executable};
    return cuda_ok(cudaGraphUpload(executable, gpu->stream), doing, error);
}

/* Blocks beyond a step's rows end at once, so graphs for the powers of two are enough. */
bool capture_stage(CudaDevice *gpu, int stage, Error *error)
{
    int most = stage_most_rows(gpu->plan, stage);
    for (int rows = stage == STAGE_END ? MAX(most, 1) : 1; rows < 2 * most; rows *= 2) {
        if (!capture_graph(gpu, stage, MIN(rows, most), error)) {
            return false;
        }
    }
    return true;
}

const Graph *find_graph(const Plan &plan, int stage, int rows)
{
    for (int i = 0; i < plan.graph_counts[stage]; i++) {
        if (plan.graphs[stage][i].rows >= rows) {
            return &plan.graphs[stage][i];
        }
    }
    return nullptr;
}

void release_graphs(Plan &plan)
{
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        for (int i = 0; i < plan.graph_counts[stage]; i++) {
            cudaGraphExecDestroy(plan.graphs[stage][i].executable);
        }
        plan.graph_counts[stage] = 0;
    }
}

bool replay(CudaDevice *gpu, const Graph *graph, Error *error)
{
    assert(graph);
    return cuda_ok(cudaGraphLaunch(graph->executable, gpu->stream), "starting a step", error);
}

bool launch_model(CudaDevice *gpu, const StepCounts &counts, const Pass &pass, Error *error)
{
    bool only_generates = counts.rows > 0 && counts.rows == counts.generated_rows &&
                          counts.copies == 0 && pass.tower.piece.stages == 0;
    const Graph *graph = find_graph(gpu->plan, STAGE_MODEL, MAX(counts.rows, counts.samples));
    return only_generates && graph ? replay(gpu, graph, error) : run_pass(gpu, pass, error);
}

bool launch_stages(CudaDevice *gpu, const Step *step, const Pass &pass, Error *error)
{
    Plan &plan = gpu->plan;
    int rows[STAGE_COUNT] = {};
    unsigned stages = step->counts.rows > 0 ? 1U << STAGE_MODEL | 1U << STAGE_FOLLOW : 0;
    for (int stage = STAGE_BLOCK; stage < STAGE_COUNT; stage++) {
        rows[stage] = stage_rows(plan, stage, step);
        stages |= rows[stage] > 0 ? 1U << stage : 0;
    }
    courier_expect(plan.courier, plan.serial, stages);

    bool launched = launch_model(gpu, step->counts, pass, error);
    for (int stage = STAGE_BLOCK; launched && stage < STAGE_COUNT; stage++) {
        launched = rows[stage] == 0 || replay(gpu, find_graph(plan, stage, rows[stage]), error);
    }
    return launched;
}

} // namespace

bool cuda_plan(Device *device, Program program, StepCounts limits, Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    cuda_release_staging(gpu);
    cuda_release_plan(gpu);
    Plan &plan = gpu->plan;
    plan.program = program;
    plan.limits = limits;
    if (!allocate_step_memory(gpu, error)) {
        return false;
    }
    /* No op takes more for fewer rows, so one pass with the most of each type covers all. */
    gpu->measuring = true;
    Pass largest = describe_pass(plan, limits.generated_rows, limits.rows, limits.samples);
    largest.prompt_tile_count = most_prompt_tiles(limits);
    largest.tower = tower_largest_work(limits);
    bool measured = run_pass(gpu, largest, error);
    gpu->measuring = false;
    /* These graphs name no real pool and never run. They make the driver take now what it needs for
     * graphs and kernels, so that the pool is sized from what is truly left. */
    return measured && cuda_allocate(gpu, &plan.workspace, plan.workspace_bytes, error) &&
           cuda_pin(&device->masks, sizeof(uint32_t) * limits.masks * device->mask_words, error) &&
           drafting_start(gpu, &plan.frame->step, error) && courier_start(gpu, error) &&
           link_connect(gpu, error) && cuda_prepare(device, error);
}

bool cuda_prepare(Device *device, Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    release_graphs(gpu->plan);
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        bool is_pass = stage >= STAGE_BLOCK && ((gpu->plan.drafting.stages >> stage) & 1);
        if ((stage == STAGE_MODEL || is_pass) && !capture_stage(gpu, stage, error)) {
            return false;
        }
    }
    return cuda_ok(cudaStreamSynchronize(gpu->stream), "starting", error);
}

bool cuda_submit(Device *device, const Step *step, Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    Plan &plan = gpu->plan;
    const char *doing = "starting a step";
    assert(plan.submitted - plan.finished < STEPS_IN_FLIGHT);
    int index = plan.submitted++ % STEPS_IN_FLIGHT;
    Flight &flight = plan.flights[index];
    Pass pass = pack_frame(plan, index, step);
    size_t bytes = frame_bytes(step->bytes, pass.prompt_tile_count);
    if (!cuda_ok(
            cudaMemcpyAsync(plan.frame, flight.frame, bytes, cudaMemcpyHostToDevice, gpu->stream),
            doing, error)) {
        return false;
    }
    return launch_stages(gpu, step, pass, error) &&
           cuda_ok(cudaEventRecord(flight.done, gpu->stream), doing, error);
}

void cuda_post_masks(Device *device)
{
    Plan &plan = cuda_device(device)->plan;
    __atomic_store_n(plan.masks_posted, static_cast<uint32_t>(plan.finished + 1), __ATOMIC_RELEASE);
}

bool cuda_wait(Device *device, StepResult *result, Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    Plan &plan = gpu->plan;
    assert(plan.finished < plan.submitted);
    int index = plan.finished++ % STEPS_IN_FLIGHT;
    double deadline = clock_seconds() + STEP_DEADLINE_SECONDS;
    cudaError_t status = cudaErrorNotReady;
    while ((status = cudaEventQuery(plan.flights[index].done)) == cudaErrorNotReady) {
        if (clock_seconds() > deadline) {
            return error_set(error, ERROR_SYSTEM, "the GPU has not finished a step in %d seconds",
                             STEP_DEADLINE_SECONDS);
        }
        if (!link_watch(gpu, error)) {
            return false;
        }
        sched_yield();
    }
    if (!cuda_ok(status, "running a step", error) || !link_end_watch(gpu, error)) {
        return false;
    }
    *result = {};
    result->outcomes = plan.published[index].outcomes;
    if (plan.drafting.published) {
        result->drafts = plan.drafting.published + index * plan.limits.sequences;
    }
    result->routed_experts = plan.published[index].routed_experts;
    return true;
}

void cuda_release_plan(CudaDevice *gpu)
{
    Plan &plan = gpu->plan;
    /* After a failure, steps may still wait for their masks. */
    for (; plan.finished < plan.submitted; plan.finished++) {
        cuda_post_masks(&gpu->base);
        cudaEventSynchronize(plan.flights[plan.finished % STEPS_IN_FLIGHT].done);
    }
    cudaStreamSynchronize(gpu->stream);
    courier_stop(plan.courier);
    drafting_release(plan.drafting);
    release_graphs(plan);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        cudaFreeHost(plan.flights[i].frame);
        if (plan.published) {
            cudaFreeHost(plan.published[i].outcomes);
        }
        if (plan.flights[i].done) {
            cudaEventDestroy(plan.flights[i].done);
        }
    }
    cudaFreeHost(plan.published);
    cudaFreeHost(plan.masks_posted);
    cudaFreeHost(gpu->base.masks);
    gpu->base.masks = nullptr;
    cudaFree(plan.workspace);
    cudaFree(plan.slots);
    cudaFree(plan.outcomes);
    cudaFree(plan.frame);
    plan = {};
}
