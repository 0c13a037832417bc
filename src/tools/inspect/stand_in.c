#include "tools/inspect/stand_in.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/layout.h"
#include "kernels/group/group.h"
#include "kernels/host_device.h"
#include "kernels/host_drafts.h"
#include "kernels/host_tower.h"

enum {
    /* Guesses at what CUDA takes: for itself, and for our kernels' code and graphs. */
    CONTEXT_BYTES = 512 << 20,
    GRAPH_BYTES = 128 << 20,
    /* These follow kernels/cuda. */
    ATTENTION_SPLITS = 32,
    LATENT_WIDTH = 512,
    LATENT_MOST_ROTATED = 128,
    LATENT_SPLITS = 16,
    LATENT_SLAB_ROWS = 64,
    INDEX_SLAB_ROWS = 16 * PAGE_TOKENS,
    WEIGHTED_SLAB_BYTES = 256 << 20,
    TEAM_SLAB_BYTES = 128 << 20,
    ROPE_UNIT = 16,
    FIXED_WIDTH = 128, /* of the delta rule's heads, and of an indexer's */
    DELTA_TAPS = 4,
    STREAM_MAX_WIDTH = 8192,
    HYPER_SLICE = 128,
    HYPER_SUMS = 32,
    SHOT_BYTES = 192 * 512 * sizeof(float), /* of the largest sum that ranks make in one shot */
    ROUND_BYTES = 16 << 20,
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
    HostDevice *host = host_device(device);
    size_t rows = (size_t)host->counts.rows + host->counts.generated_rows; /* a tower has its own */
    host_take(host, rows * op->input.rows.width, BF16_BYTES);
    host_begin(host);
}

static void check_attention(HostDevice *host, const AttentionOp *op)
{
    int keys = op->shape.head_width;
    int values = op->shape.value_width;
    bool is_even = keys == values && (keys == 64 || keys == 128 || keys == 256);
    if (attention_is_latent(op->shape)) {
        if (keys != LATENT_WIDTH || op->rope.width > LATENT_MOST_ROTATED) {
            host_refuse(
                host,
                "a GPU does not take a latent of %d with %d channels rotated: use --device cpu",
                keys, op->rope.width);
        }
    } else if (!(is_even || (keys == 192 && values == 128)) || op->rope.width % ROPE_UNIT != 0) {
        host_refuse(host,
                    "a GPU does not take a head_dim of %d with values of %d and %d channels "
                    "rotated: use --device cpu",
                    keys, values, op->rope.width);
    }
    if (op->indexer.heads > 0 && op->indexer.keys.shape.width != FIXED_WIDTH) {
        host_refuse(host, "a GPU does not take an indexer's heads of %d: use --device cpu",
                    op->indexer.keys.shape.width);
    }
}

/* Of the splits of generated rows. */
static size_t partial_bytes(const AttentionOp *op, StepCounts limits)
{
    size_t splits = attention_is_latent(op->shape)
                        ? (size_t)LATENT_SPLITS * MIN(limits.generated_rows, LATENT_SLAB_ROWS)
                        : (size_t)ATTENTION_SPLITS * limits.generated_rows;
    return splits * op->shape.heads * (attention_output_width(op->shape) + 2) * sizeof(float);
}

/* Of an indexer's scores, for a slab of rows. */
static size_t score_bytes(const AttentionOp *op, StepCounts limits)
{
    size_t pages = DIVIDE_UP(limits.positions, PAGE_TOKENS);
    size_t bytes = INDEX_SLAB_ROWS * pages * spread_page_groups(&op->spread) * sizeof(float);
    return attention_is_latent(op->shape) ? MIN(bytes, WEIGHTED_SLAB_BYTES) : bytes;
}

/* Of what a team trades for a slab of rows: queries, outputs going and coming, and nominees. */
static size_t team_bytes(const AttentionOp *op, StepCounts limits)
{
    if (!is_spread(&op->spread)) {
        return 0;
    }
    size_t queries = (size_t)op->shape.heads * op->shape.head_width * (1 + op->gated) * BF16_BYTES;
    size_t outputs = (size_t)op->shape.heads * attention_output_width(op->shape) * BF16_BYTES;
    size_t nominees = (size_t)op->spread.team.count * op->indexer.budget * sizeof(uint64_t);
    size_t rows = PAGE_TOKENS;
    while (2 * rows * (queries + outputs) < TEAM_SLAB_BYTES) {
        rows *= 2;
    }
    return MIN(rows, (size_t)limits.rows) * (queries + 2 * outputs + nominees);
}

static void plan_attention(Device *device, const AttentionOp *op)
{
    HostDevice *host = host_device(device);
    check_attention(host, op);
    if (op->window > 0) {
        Format format = attention_cache_format(device, op->cache_scales);
        take_rows(device, attention_cached_width(op->shape), format_value_bytes(format, 1));
    }
    size_t bytes = partial_bytes(op, host->limits) + team_bytes(op, host->limits);
    if (op->indexer.heads > 0) {
        take_rows(device, INDEX_MAX_BUDGET + 1, sizeof(int32_t));
        take_rows(device, is_spread(&op->spread) ? op->indexer.budget : 0, sizeof(uint64_t));
        bytes = MAX(bytes, score_bytes(op, host->limits)); /* they are done with by then */
    }
    host_take(host, bytes, 1);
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
    if (shape.decays_by_channel) {
        HostDevice *host = host_device(device);
        size_t width = (size_t)shape.value_heads * FIXED_WIDTH;
        size_t tiles = (host->limits.rows + host->limits.generated_rows) / PAGE_TOKENS;
        take_rows(device, width, BF16_BYTES);
        host_take(host, (tiles + 2 * (size_t)host->limits.sequences) * width, sizeof(float));
    }
    host_begin(host_device(device));
}

static void check_streams(Device *device, const Streams *streams)
{
    if (streams->update.width > STREAM_MAX_WIDTH) {
        host_refuse(host_device(device),
                    "a GPU does not take residual streams of %d channels: use --device cpu",
                    streams->update.width);
    }
}

static void plan_hyper(Device *device, const HyperOp *op)
{
    check_streams(device, &op->streams);
    if (op->projection && plan_matrix(&op->projection->shape).layout != LAYOUT_BF16) {
        host_refuse(host_device(device),
                    "a GPU does not take the projections of hyper-connections in %s: use "
                    "--device cpu",
                    format_name(op->projection->shape.format));
    }
    take_rows(device, DIVIDE_UP(op->streams.update.width, HYPER_SLICE), HYPER_SUMS * sizeof(float));
    host_begin(host_device(device));
}

static void plan_mix(Device *device, const MixOp *op)
{
    check_streams(device, &op->streams);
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

/* Room for the terms that the other ranks send. */
static void plan_exchange(Device *device, const ExchangeOp *op)
{
    HostDevice *host = host_device(device);
    if (op->kind == EXCHANGE_SUM) {
        take_rows(device, op->own.width, sizeof(float));
    }
    host_begin(host);
}

static void plan_select(Device *device, const SelectOp *op)
{
    (void)device;
    (void)op;
}

static void plan_survey(Device *device, const SurveyOp *op)
{
    (void)device;
    (void)op;
}

/* None takes workspace on a GPU, and those of the host do nothing without a step. */
static const DraftOps GPU_DRAFT_OPS = {host_pass, host_place, host_mask, host_convolve,
                                       plan_select};

static const TowerOps GPU_TOWER_OPS = HOST_TOWER_OPS(plan_survey);

static const Ops GPU_OPS = {
    .copy = plan_copy,
    .embed = plan_embed,
    .lookup = plan_lookup,
    .linear = plan_linear,
    .attention = plan_attention,
    .delta = plan_delta,
    .mix = plan_mix,
    .hyper = plan_hyper,
    .inject = plan_inject,
    .moe = plan_moe,
    .sample = plan_sample,
    .exchange = plan_exchange,
    .drafting = &GPU_DRAFT_OPS,
    .tower = &GPU_TOWER_OPS,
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

/* A rank has a box for each other one, with two halves. A value that is sent in one shot takes
 * twice its size. */
static size_t link_bytes(const Device *device)
{
    size_t ranks = device->peers ? device->peers->count : 1;
    return (ranks - 1) * 2 * (2 * (size_t)SHOT_BYTES + ROUND_BYTES / ranks);
}

static bool gpu_plan(Device *device, Program program, StepCounts limits, Error *error)
{
    host_device(device)->allocated += GRAPH_BYTES + step_layout(limits).bytes + link_bytes(device);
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
