/* What the files of the CUDA back end share on the host: the device, the rows of the step being
 * launched, scratch memory, and the launch itself. */
#pragma once

#include <cuda_runtime.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

extern "C" {
#include "base/memory.h"
#include "base/thread_pool.h"
#include "kernels/cuda/layout.h"
#include "kernels/device.h"
#include "kernels/passes.h"
#include "kernels/sampling.h"
#include "kernels/tower_ops.h"
}

enum {
    WARP = 32,
    STEPS_IN_FLIGHT = 2,
    STEP_DEADLINE_SECONDS = 600,
    MAX_GRAPHS = 32, /* of a stage */
    STAGING_BAYS = 24,
    BAY_BYTES = 2560 * 1024, /* room for the widest row */
    MAX_GRID_SIDE = 65535,   /* but for x */
    /* Of a block. Only the kernels that use wgmma may take more than sm_120 has. */
    PORTABLE_SHARED_BYTES = 99 * 1024,
    MAX_DYNAMIC_BYTES = 92 * 1024, /* for a kernel whose need varies; the rest is for its arrays */
    DEFAULT_DYNAMIC_BYTES = 40 * 1024, /* what any kernel gets without asking, likewise */
};

/* The parts of a program, in their order: the model's step, and then a drafter's passes. From the
 * block on, each has graphs of its own, which only a step that needs it replays. */
enum {
    STAGE_MODEL,
    STAGE_FOLLOW,
    STAGE_BLOCK,
    STAGE_FIRST_DRAFT,
    STAGE_END = STAGE_FIRST_DRAFT + STEP_MAX_DRAFTS,
    STAGE_COUNT,
};

/* Rows of one type. A graph is launched for `capacity` rows and serves any step with no more, so a
 * kernel learns where the rows really end from the device's copy of the step. */
struct RowRange {
    int first;
    int capacity;
    const int32_t *end;
    bool prompt;
};

/* The prompt rows of one sequence that lie in one page. */
struct PromptTile {
    int32_t first_row;
    int32_t count;
    int32_t position; /* of the first row */
    int32_t sequence;
};

/* The step whose ops are being launched. Its pointers are to device memory. */
struct Pass {
    const Step *step;
    RowRange generated;
    RowRange prompt;
    RowRange all; /* of both types, for kernels that treat them alike */
    RowRange samples;
    const PromptTile *prompt_tiles; /* the latest positions first */
    int prompt_tile_count;
    int prompt_sequences; /* the step's last ones */
    int saves;
    int copies;
    StepOutcome *outcomes;
    const StepOutcome *followed; /* in PASS_FOLLOW, the model's; otherwise NULL */
    int32_t *routed_experts;
    const int32_t *flight;
    const uint32_t *serial; /* counts the steps that have rows */
    const uint32_t *number; /* counts all steps, from 1 */
    TowerWork tower;
    int lookups_done;
    int stage;
    /* If this stage is not the model's, it alone has rows. */
    int recorded_stage;
    int recorded_rows;
};

struct Frame;
struct Published;
struct Courier;
struct Link;

/* Pinned memory for one step in flight. */
struct Flight {
    Frame *frame;
    cudaEvent_t done;
};

struct Graph {
    int rows;
    cudaGraphExec_t executable;
};

/* What a program with a drafter takes besides. */
struct Drafting {
    unsigned stages; /* a bit for each that it has, but the model's */
    PassTurn turns[STAGE_COUNT];
    Passes passes;
    int32_t *routed_experts; /* counts those of the passes, which are not reported */
    StepDrafts *published;   /* pinned: [flight][sequence] */
};

/* Everything that plan() and prepare() take. */
struct Plan {
    Program program;
    StepCounts limits;
    char *workspace;
    size_t workspace_bytes;
    int32_t *slots; /* each slot's last sampled token */
    StepOutcome *outcomes;
    Frame *frame;
    Published *published;   /* pinned, one for each flight */
    uint32_t *masks_posted; /* pinned: the number of the step whose masks are written */
    Flight flights[STEPS_IN_FLIGHT];
    Graph graphs[STAGE_COUNT][MAX_GRAPHS];
    int graph_counts[STAGE_COUNT];
    Drafting drafting;
    Courier *courier; /* NULL unless the program looks rows up on the host */
    uint32_t serial;
    uint64_t submitted;
    uint64_t finished;
};

/* Weights travel through a pinned buffer and its twin on the device, a bay at a time. */
struct Bay {
    char *host;
    char *device;
    pthread_mutex_t lock; /* held by the thread that is filling it */
    cudaEvent_t emptied;
};

struct Staging {
    pthread_mutex_t lock; /* for the two below */
    bool is_open;
    unsigned turns;
    Bay bays[STAGING_BAYS];
};

struct CudaDevice {
    Device base;
    int card; /* each method makes it the calling thread's current one */
    cudaStream_t stream;
    int multiprocessors;
    bool overlaps_launches; /* programmatic dependent launch, from sm_90 on */
    bool has_wgmma;         /* and may use it */
    bool has_bulk_copy;     /* likewise */
    bool has_pool;          /* of memory, which some virtual GPUs lack */
    int sharers;            /* the ranks that divide the card's memory; at least 1 */
    Link *link;             /* NULL unless it is one of several ranks */
    Staging staging;
    Plan plan;
    Pass pass;
    Pass outer_pass; /* the step's own, while a tower's rows are in its place */
    bool measuring;  /* ops only say how much workspace they take */
    bool recording;  /* launches go into a graph */
    bool owes_sum;   /* over the ranks, which the next kernel may make (see shot.cuh) */
    Error failure;   /* ops return nothing, so the first refusal or failed launch waits here */
};

static inline CudaDevice *cuda_device(Device *device)
{
    return reinterpret_cast<CudaDevice *>(device);
}

/* True on success. Otherwise the error says what we were `doing`. */
bool cuda_ok(cudaError_t status, const char *doing, Error *error);

/* Zeroed host memory that the device can reach. Release it with cudaFreeHost(). */
template <typename T>
bool cuda_pin(T **block, size_t bytes, Error *error)
{
    void *pinned = nullptr;
    if (!cuda_ok(cudaMallocHost(&pinned, MAX(bytes, 1)), "pinning host memory", error)) {
        return false;
    }
    *block = static_cast<T *>(memset(pinned, 0, bytes));
    return true;
}

/* Zeroed device memory. Release it with cudaFree(). */
template <typename T>
bool cuda_allocate(CudaDevice *gpu, T **block, size_t bytes, Error *error)
{
    *block = static_cast<T *>(gpu->base.methods->allocate(&gpu->base, bytes, error));
    return *block != nullptr;
}

void cuda_note_launch(CudaDevice *gpu, cudaError_t status);
void cuda_allow_shared(CudaDevice *gpu, const void *kernel, size_t bytes);

/* Launches the sum that the device owes, if it does. */
void cuda_settle_sum(CudaDevice *gpu);

/* Hands out the workspace from its start. What an op takes is its own until the next op. */
struct Scratch {
    CudaDevice *gpu;
    size_t used;

    template <typename T>
    T *take(size_t count)
    {
        size_t start = used;
        used += ROUND_UP(count * sizeof(T), 256);
        if (gpu->measuring) {
            gpu->plan.workspace_bytes = MAX(gpu->plan.workspace_bytes, used);
            return nullptr;
        }
        assert(used <= gpu->plan.workspace_bytes);
        return reinterpret_cast<T *>(gpu->plan.workspace + start);
    }
};

struct Grid {
    dim3 blocks;
    int threads;
    size_t shared_bytes;
};

/* Launches one kernel of a step. It may start while the one before it still runs, so every one of
 * its threads must call wait_for_input() (see ptx.cuh). */
template <typename... Parameters, typename... Arguments>
void launch(CudaDevice *gpu, void (*kernel)(Parameters...), Grid grid, Arguments... arguments)
{
    if (gpu->measuring) {
        if (MAX(grid.blocks.y, grid.blocks.z) > MAX_GRID_SIDE) {
            error_set(&gpu->failure, ERROR_INVALID,
                      "a step this large is more than the GPU can launch: lower "
                      "--max-num-batched-tokens");
        }
        return;
    }
    cuda_settle_sum(gpu);
    if (grid.shared_bytes > DEFAULT_DYNAMIC_BYTES) {
        cuda_allow_shared(gpu, reinterpret_cast<const void *>(kernel), grid.shared_bytes);
    }
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;

    cudaLaunchConfig_t config = {};
    config.gridDim = grid.blocks;
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = gpu->stream;
    config.attrs = &overlap;
    config.numAttrs = gpu->overlaps_launches ? 1 : 0;
    cuda_note_launch(gpu, cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* matrix.cu */
Matrix *cuda_matrix_create(Device *device, const MatrixShape *shape, Error *error);
void cuda_matrix_destroy(Device *device, Matrix *matrix);
bool cuda_matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error);
bool cuda_matrix_randomize(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                           Error *error);

/* narrow.cu */
bool cuda_narrows(Device *device, int bits, Error *error);

/* staging.cu. A bay whose last load has left, or NULL. Send it once its copy and its kernels have
 * been launched. Any thread may call these two. */
Bay *staging_take(CudaDevice *gpu, Error *error);
void staging_send(CudaDevice *gpu, Bay *bay);
void cuda_release_staging(CudaDevice *gpu);

/* steps.cu */
bool cuda_plan(Device *device, Program program, StepCounts limits, Error *error);
bool cuda_prepare(Device *device, Error *error);
bool cuda_submit(Device *device, const Step *step, Error *error);
void cuda_post_masks(Device *device);
bool cuda_wait(Device *device, StepResult *result, Error *error);
void cuda_release_plan(CudaDevice *gpu);

/* passes.cu. Start once the program is measured; `model` is the device's copy of its step. */
bool drafting_start(CudaDevice *gpu, const Step *model, Error *error);
void drafting_release(const Drafting &drafting);
int stage_most_rows(const Plan &plan, int stage);
int stage_rows(const Plan &plan, int stage, const Step *step); /* from the block on */
void cuda_pass(Device *device, const PassOp *op);

/* drafts.cu */
extern const DraftOps CUDA_DRAFT_OPS;

/* tower.cu and survey.cu */
extern const TowerOps CUDA_TOWER_OPS;
void cuda_survey(Device *device, const SurveyOp *op);

/* lookup.cu. Planning a program with lookups makes a courier, which answers them from a thread. */
bool courier_start(CudaDevice *gpu, Error *error);
void courier_expect(Courier *courier, uint32_t serial, unsigned stages); /* a bit for each */
void courier_ask(CudaDevice *gpu, PagedLog tokens);
void courier_stop(Courier *courier);

/* The ops, each in the file of its name. */
void cuda_copy(Device *device, const CopyOp *op);
void cuda_lookup(Device *device, const LookupOp *op);
void cuda_delta(Device *device, const DeltaOp *op);
void cuda_mix(Device *device, const MixOp *op);
void cuda_hyper(Device *device, const HyperOp *op);
void cuda_inject(Device *device, const InjectOp *op);
void cuda_embed(Device *device, const EmbedOp *op);
void cuda_linear(Device *device, const LinearOp *op);
void cuda_attention(Device *device, const AttentionOp *op);
void cuda_moe(Device *device, const MoeOp *op);
void cuda_sample(Device *device, const SampleOp *op);
void cuda_exchange(Device *device, const ExchangeOp *op);
