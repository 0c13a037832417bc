#include "tools/inspect/stand_in.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/layout.h"
#include "kernels/group/group.h"
#include "kernels/host_device.h"
#include "kernels/host_drafts.h"

enum {
    /* Guesses at what CUDA takes: for itself, and for our kernels' code and graphs. */
    CONTEXT_BYTES = 512 << 20,
    GRAPH_BYTES = 128 << 20,
    /* These follow kernels/cuda. */
    ATTENTION_SPLITS = 32,
    INDEX_SLAB_ROWS = 16 * PAGE_TOKENS,
    ROPE_UNIT = 16,
    FIXED_WIDTH = 128, /* of the delta rule's heads, and of an indexer's */
    DELTA_TAPS = 4,
    BF16_BYTES = 2,
};

typedef struct {
    HostDevice host;
    DeviceMemory empty; /* before anything is allocated */
    bool is_present;    /* it stands for the GPU that these options open */
    DeviceOptions options;
} StandIn;

/* ---- A GPU's ops: the shapes that kernels/cuda refuses, and its large takes of workspace ---- */

static void take_rows(Device *device, size_t width, size_t element_bytes)
{
    HostDevice *host = host_device(device);
    host_take(host, ((size_t)host->limits.rows + host->limits.generated_rows) * width,
              element_bytes);
}

static void take_product(Device *device, const Matrix *matrix, int times, size_t element_bytes)
{
    if (matrix) {
        take_rows(device, (size_t)times * matrix_output_width(&matrix->shape), element_bytes);
    }
}

static void plan_copy(Device *device, const CopyOp *op)
{
    (void)device;
    (void)op;
}

static void plan_embed(Device *device, const EmbedOp *op)
{
    (void)device;
    (void)op;
}

static void plan_lookup(Device *device, const LookupOp *op)
{
    (void)device;
    (void)op;
}

static void plan_linear(Device *device, const LinearOp *op)
{
    take_rows(device, op->input.rows.width, BF16_BYTES);
    host_begin(host_device(device));
}

static void plan_attention(Device *device, const AttentionOp *op)
{
    HostDevice *host = host_device(device);
    int width = op->shape.head_width;
    if ((width != 64 && width != 128 && width != 256) || op->rope.width % ROPE_UNIT != 0) {
        host_refuse(
            host, "a GPU does not take a head_dim of %d with %d channels rotated: use --device cpu",
            width, op->rope.width);
    }
    if (op->indexer.heads > 0 && op->indexer.keys.shape.width != FIXED_WIDTH) {
        host_refuse(host, "a GPU does not take an indexer_head_dim of %d: use --device cpu",
                    op->indexer.keys.shape.width);
    }
    size_t partials = (size_t)ATTENTION_SPLITS * op->shape.heads * host->limits.generated_rows;
    host_take(host, partials * (width + 2), sizeof(float));
    if (op->indexer.heads > 0) {
        size_t scoring_rows = MAX(INDEX_SLAB_ROWS, host->limits.generated_rows);
        host_take(host, scoring_rows * (host->limits.positions / INDEX_GROUP), sizeof(float));
        take_rows(device, INDEX_MAX_BUDGET + 1, sizeof(int32_t));
    }
    host_begin(host);
}

static void plan_delta(Device *device, const DeltaOp *op)
{
    DeltaShape shape = op->shape;
    if (shape.key_width != FIXED_WIDTH || shape.value_width != FIXED_WIDTH ||
        shape.taps != DELTA_TAPS) {
        host_refuse(host_device(device),
                    "a GPU does not take linear attention with heads of %d by %d and a "
                    "convolution of %d: use --device cpu",
                    shape.key_width, shape.value_width, shape.taps);
    }
    take_rows(device, delta_channels(shape), BF16_BYTES);
    take_rows(device, (size_t)shape.value_heads * 2 * PAGE_TOKENS, BF16_BYTES);
    host_begin(host_device(device));
}

static void plan_mix(Device *device, const MixOp *op)
{
    take_rows(device, op->streams.values.width, BF16_BYTES);
    take_product(device, op->down, 1, sizeof(float) + BF16_BYTES);
    take_product(device, op->up, 1, BF16_BYTES);
    host_begin(host_device(device));
}

static void plan_inject(Device *device, const InjectOp *op)
{
    take_rows(device, op->streams.values.width, BF16_BYTES);
    host_begin(host_device(device));
}

static void plan_moe(Device *device, const MoeOp *op)
{
    take_rows(device, op->input.rows.width, BF16_BYTES);
    take_product(device, op->router, 1, sizeof(float));
    take_product(device, op->gate_up, op->top_k, BF16_BYTES);
    take_product(device, op->down, op->top_k, BF16_BYTES);
    if (op->narrowing.bits) {
        take_rows(device, op->input.rows.width + (size_t)op->top_k * op->down->shape.columns, 1);
    }
    take_product(device, op->shared_gate_up, 1, BF16_BYTES);
    take_product(device, op->shared_down, 1, BF16_BYTES);
    host_begin(host_device(device));
}

static void plan_sample(Device *device, const SampleOp *op)
{
    HostDevice *host = host_device(device);
    host_take(host, (size_t)host->limits.samples * op->logits.width, sizeof(float));
    host_begin(host);
}

/* Room for what the other ranks send. */
static void plan_exchange(Device *device, const ExchangeOp *op)
{
    HostDevice *host = host_device(device);
    size_t rows = op->samples_only ? host->limits.samples : host->limits.rows;
    host_take(host, rows * op->output.rows.width, sizeof(float));
    host_begin(host);
}

static void plan_select(Device *device, const SelectOp *op)
{
    (void)device;
    (void)op;
}

/* None takes workspace on a GPU, and those of the host do nothing without a step. */
static const DraftOps GPU_DRAFT_OPS = {host_pass, host_place, host_mask, host_convolve,
                                       plan_select};

static const Ops GPU_OPS = {
    .copy = plan_copy,
    .embed = plan_embed,
    .lookup = plan_lookup,
    .linear = plan_linear,
    .attention = plan_attention,
    .delta = plan_delta,
    .mix = plan_mix,
    .inject = plan_inject,
    .moe = plan_moe,
    .sample = plan_sample,
    .exchange = plan_exchange,
    .drafting = &GPU_DRAFT_OPS,
};

/* ---- A GPU's memory ---- */

static DeviceMemory gpu_memory(Device *device)
{
    DeviceMemory memory = ((StandIn *)device)->empty;
    memory.available -= MIN(memory.available, stand_in_taken(device));
    return memory;
}

static Matrix *gpu_matrix_create(Device *device, const MatrixShape *shape, Error *error)
{
    (void)error;
    Matrix *matrix = memory_new(1, sizeof *matrix);
    *matrix = (Matrix){.shape = *shape, .bytes = plan_matrix(shape).bytes};
    host_device(device)->allocated += matrix->bytes;
    return matrix;
}

static void gpu_matrix_destroy(Device *device, Matrix *matrix)
{
    host_device(device)->allocated -= matrix ? matrix->bytes : 0;
    free(matrix);
}

static bool gpu_plan(Device *device, Program program, StepCounts limits, Error *error)
{
    host_device(device)->allocated += GRAPH_BYTES + step_layout(limits).bytes;
    return host_plan(device, program, limits, error);
}

static bool gpu_narrows(Device *device, int bits, Error *error)
{
    const StandIn *gpu = (const StandIn *)device;
    if (!gpu->is_present) {
        return true;
    }
    Device *real = device_open(&gpu->options, error);
    bool narrows = real && device_narrows(real, bits, error);
    device_close(real);
    return narrows;
}

static void gpu_close(Device *device)
{
    host_device_finish(host_device(device));
    free(device);
}

/* A rehearsal calls no others. */
static const DeviceMethods GPU_METHODS = {
    .close = gpu_close,
    .memory = gpu_memory,
    .allocate = host_allocate,
    .release = host_release,
    .upload = host_copy,
    .matrix_create = gpu_matrix_create,
    .matrix_destroy = gpu_matrix_destroy,
    .plan = gpu_plan,
    .narrows = gpu_narrows,
};

static Device *open_gpu(const char *name, DeviceMemory empty)
{
    Device description = {
        .methods = &GPU_METHODS,
        .ops = &GPU_OPS,
        .kind = DEVICE_CUDA,
        .activation_format = FORMAT_BF16,
        .cache_format = FORMAT_BF16,
        .hollow = true,
    };
    snprintf(description.name, sizeof description.name, "%s", name);
    StandIn *gpu = memory_new(1, sizeof *gpu);
    host_device_init(&gpu->host, description);
    gpu->empty = empty;
    return &gpu->host.device;
}

Device *stand_in_open(const DeviceOptions *options, size_t gpu_bytes, Error *error)
{
    if (options->ranks > 1) {
        return group_open(options, stand_in_open, gpu_bytes, error);
    }
    if (gpu_bytes > 0) {
        if (options->float32 || (options->kind != DEVICE_AUTO && options->kind != DEVICE_CUDA)) {
            error_field(error, "device_memory",
                        "--device-memory plans for a GPU, but %s is for the CPU: leave one out",
                        options->float32 ? "--dtype float32" : "this --device");
            return NULL;
        }
        size_t available = gpu_bytes - MIN(gpu_bytes, CONTEXT_BYTES);
        return open_gpu("a GPU", (DeviceMemory){.total = gpu_bytes, .available = available});
    }
    Device *real = device_open(options, error);
    if (real && real->kind == DEVICE_CUDA) {
        Device *gpu = open_gpu(real->name, real->methods->memory(real));
        ((StandIn *)gpu)->is_present = true;
        ((StandIn *)gpu)->options = *options;
        device_close(real);
        return gpu;
    }
    if (real) {
        real->hollow = true;
    }
    return real;
}

size_t stand_in_taken(Device *device)
{
    size_t taken = device->ranks > 1 ? 0 : host_device(device)->allocated;
    for (int rank = 0; rank < device->ranks; rank++) {
        taken += host_device(group_rank(device, rank))->allocated;
    }
    return taken;
}
