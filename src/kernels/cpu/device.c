/* Opens the CPU back end: picks the inner loops for this processor, and starts the threads. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "kernels/cpu/matrix.h"
#include "kernels/host_ops.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum {
    PROBE_CHUNK_BYTES = 4 << 20,
    PROBE_MOST_CHUNKS = 256, /* far more than the caches hold */
    PROBE_PASSES = 5,
};

static const Routines *best_routines(void)
{
#ifdef __x86_64__
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    /* The builtin also checks that the system saves the registers. Not all know of F16C. */
    if (__builtin_cpu_supports("avx2") && (features & bit_FMA) && (features & bit_F16C)) {
        bool has_vnni = __builtin_cpu_supports("avx512vnni") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
        return has_vnni ? &routines_avx512 : &routines_avx2;
    }
#endif
    return &routines_plain;
}

void cpu_forgo_avx512(Device *device)
{
#ifdef __x86_64__
    if (cpu_device(device)->routines == &routines_avx512) {
        cpu_device(device)->routines = &routines_avx2;
    }
#else
    (void)device;
#endif
}

typedef struct {
    const Routines *routines;
    char *memory;
} Probe;

/* Memory that was never written is all one page of zeros, which reads at the speed of a cache. */
static void fill_chunk(void *context, int chunk, int thread)
{
    (void)thread;
    const Probe *probe = context;
    memset(probe->memory + (size_t)chunk * PROBE_CHUNK_BYTES, 1, PROBE_CHUNK_BYTES);
}

static void read_chunk(void *context, int chunk, int thread)
{
    (void)thread;
    const Probe *probe = context;
    probe->routines->read_through(probe->memory + (size_t)chunk * PROBE_CHUNK_BYTES,
                                  PROBE_CHUNK_BYTES);
}

static bool cpu_measure_bandwidth(Device *device, double *bandwidth, Error *error)
{
    CpuDevice *cpu = cpu_device(device);
    size_t affordable = host_memory(device).available / 2 / PROBE_CHUNK_BYTES;
    int chunks = (int)MIN(affordable + 1, PROBE_MOST_CHUNKS);
    size_t bytes = (size_t)chunks * PROBE_CHUNK_BYTES;
    Probe probe = {.routines = cpu->routines, .memory = host_allocate(device, bytes, error)};
    if (!probe.memory) {
        return false;
    }
    thread_pool_run(cpu->pool, chunks, fill_chunk, &probe);
    *bandwidth = 0.0;
    for (int pass = 0; pass < PROBE_PASSES; pass++) {
        double start = clock_seconds();
        thread_pool_run(cpu->pool, chunks, read_chunk, &probe);
        double rate = (double)bytes / (clock_seconds() - start);
        *bandwidth = MAX(*bandwidth, rate);
    }
    host_release(device, probe.memory);
    return true;
}

static void cpu_close(Device *device)
{
    CpuDevice *cpu = cpu_device(device);
    thread_pool_destroy(cpu->pool);
    host_device_finish(&cpu->host);
    free(cpu);
}

static const DeviceMethods cpu_methods = {
    .close = cpu_close,
    .memory = host_memory,
    .allocate = host_allocate,
    .release = host_release,
    .upload = host_copy,
    .download = host_copy,
    .transfer = host_transfer,
    .pin = host_pin,
    .unpin = host_unpin,
    .matrix_create = cpu_matrix_create,
    .matrix_destroy = cpu_matrix_destroy,
    .matrix_write = cpu_matrix_write,
    .matrix_randomize = cpu_matrix_randomize,
    .plan = host_plan,
    .prepare = host_prepare,
    .submit = host_submit,
    .post_masks = host_post_masks,
    .wait = host_wait,
    .narrows = host_narrows,
    .measure_bandwidth = cpu_measure_bandwidth,
};

static void read_table_row(const Matrix *table, int row, float *values)
{
    cpu_matrix_read_row(cpu_matrix(table), row, values);
}

static void select_candidates(Device *device, const SelectOp *op)
{
    host_select(device, op, read_table_row);
}

static const DraftOps draft_ops = {
    .pass = host_pass,
    .place = host_place,
    .mask = host_mask,
    .convolve = host_convolve,
    .select = select_candidates,
};

static const TowerOps tower_ops = HOST_TOWER_OPS(cpu_survey);

static const Ops cpu_ops = {
    .copy = cpu_copy,
    .embed = cpu_embed,
    .lookup = cpu_lookup,
    .linear = cpu_linear,
    .attention = cpu_attention,
    .delta = cpu_delta,
    .mix = cpu_mix,
    .hyper = cpu_hyper,
    .inject = cpu_inject,
    .moe = cpu_moe,
    .sample = cpu_sample,
    .exchange = host_exchange,
    .drafting = &draft_ops,
    .tower = &tower_ops,
};

Device *cpu_open(const DeviceOptions *options, Error *error)
{
    ThreadPool *pool = thread_pool_create(options->threads, error);
    if (!pool) {
        return NULL;
    }
    CpuDevice *cpu = memory_new(1, sizeof *cpu);
    cpu->routines = options->portable ? &routines_plain : best_routines();
    cpu->pool = pool;
    cpu->host.pool = pool;
    cpu->threads = thread_pool_size(pool);
    cpu->float32 = options->float32;

    Device description = {
        .methods = &cpu_methods,
        .ops = &cpu_ops,
        .kind = DEVICE_CPU,
        .kernel_path = cpu->routines->arithmetic,
        .activation_format = FORMAT_F32,
        .cache_format = options->float32 ? FORMAT_F32 : FORMAT_F16,
        .steps_in_flight = 1,
    };
    snprintf(description.name, sizeof description.name, "CPU (%s%s, %d thread%s)",
             cpu->routines->name, cpu->float32 ? ", float32" : "", cpu->threads,
             cpu->threads == 1 ? "" : "s");
    host_device_init(&cpu->host, description);
    host_device_share(&cpu->host, options->sharers);
    return &cpu->host.device;
}
