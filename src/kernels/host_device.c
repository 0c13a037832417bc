#include "kernels/host_device.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory.h"
#include "base/ram.h"

/* Scratch arrays lie in one block, so AddressSanitizer must be told where each of them ends. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define SCRATCH_FENCE SCRATCH_ALIGNMENT
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#define SCRATCH_FENCE 0
#endif

enum {
    BLOCK_ALIGNMENT = 256, /* this much lies before each block, and holds its size */
    SCRATCH_ALIGNMENT = 64,
    HUGE_PAGE_BYTES = 2 << 20,
    MIB = 1 << 20,
};

/* Memory */

DeviceMemory host_memory(Device *device)
{
    const HostDevice *host = host_device(device);
    /* The kernel does not yet count blocks that are still untouched. */
    size_t unpromised = host->capacity - MIN(host->allocated, host->capacity);
    size_t available = ram_measure("").available / host->sharers;
    if (device->hollow) {
        available -= MIN(available, host->allocated); /* as if they had been written */
    }
    return (DeviceMemory){.total = host->capacity, .available = MIN(available, unpromised)};
}

static char *map_zeros(size_t bytes, bool hollow)
{
    if (bytes < HUGE_PAGE_BYTES) {
        void *block = NULL;
        return posix_memalign(&block, BLOCK_ALIGNMENT, bytes) == 0 ? memset(block, 0, bytes) : NULL;
    }
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (hollow ? MAP_NORESERVE : 0);
    void *block = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (block == MAP_FAILED) {
        return NULL;
    }
    /* Weights stream past faster with fewer page walks. Where this fails, small pages do. */
    (void)madvise(block, bytes, hollow ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    return block;
}

void *host_allocate(Device *device, size_t bytes, Error *error)
{
    HostDevice *host = host_device(device);
    /* Linux would grant more than there is, and kill the process when it came to use it. */
    bool fits = device->hollow || bytes <= host->capacity - host->allocated;
    char *block = fits ? map_zeros(BLOCK_ALIGNMENT + bytes, device->hollow) : NULL;
    if (!block) {
        error_set(error, ERROR_SYSTEM,
                  "out of memory: %zu MiB more do not fit beside the %zu MiB in use, of %zu MiB of "
                  "RAM%s: try --quantization nvfp4, or a lower --kv-cache-memory-bytes or "
                  "--max-num-batched-tokens",
                  bytes / MIB, host->allocated / MIB, host->capacity / MIB,
                  host->sharers > 1 ? " for each rank or replica" : "");
        return NULL;
    }
    memcpy(block, &bytes, sizeof bytes);
    host->allocated += bytes;
    return block + BLOCK_ALIGNMENT;
}

void host_release(Device *device, void *memory)
{
    if (!memory) {
        return;
    }
    char *block = (char *)memory - BLOCK_ALIGNMENT;
    size_t bytes = 0;
    memcpy(&bytes, block, sizeof bytes);
    host_device(device)->allocated -= bytes;
    if (BLOCK_ALIGNMENT + bytes < HUGE_PAGE_BYTES) {
        free(block);
    } else {
        munmap(block, BLOCK_ALIGNMENT + bytes);
    }
}

bool host_copy(Device *device, void *to, const void *from, size_t bytes, Error *error)
{
    (void)error;
    assert(!host_device(device)->step_in_flight);
    memcpy(to, from, bytes);
    return true;
}

bool host_transfer(Device *device, const Move *moves, int count, Error *error)
{
    (void)device;
    (void)error;
    for (int i = 0; i < count; i++) {
        memcpy(moves[i].to, moves[i].from, moves[i].bytes);
    }
    return true;
}

/* The processor copies any memory at the same speed. */
bool host_pin(Device *device, void *memory, size_t bytes)
{
    (void)device;
    (void)memory;
    (void)bytes;
    return true;
}

void host_unpin(Device *device, void *memory)
{
    (void)device;
    (void)memory;
}

/* Planning */

void host_device_init(HostDevice *host, Device description)
{
    *host = (HostDevice){.device = description, .capacity = ram_measure("").total, .sharers = 1};
    host->device.steps_in_flight = 1;
}

void host_device_share(HostDevice *host, int sharers)
{
    host->sharers = MAX(sharers, 1);
    host->capacity /= host->sharers;
}

void host_device_finish(HostDevice *host)
{
    ASAN_UNPOISON_MEMORY_REGION(host->workspace, host->workspace ? host->workspace_bytes : 0);
    host_release(&host->device, host->workspace);
    host_passes_free(host->passes);
    host->passes = NULL;
    free(host->slots);
    free(host->outcomes);
    free(host->device.masks);
    host->device.masks = NULL;
    host->workspace = NULL;
    host->slots = NULL;
    host->outcomes = NULL;
}

void *host_take(HostDevice *host, size_t count, size_t size)
{
    size_t start = host->taken;
    host->taken += SCRATCH_FENCE + ROUND_UP(count * size, SCRATCH_ALIGNMENT) + SCRATCH_FENCE;
    if (!host->step) {
        host->workspace_bytes = MAX(host->workspace_bytes, host->taken);
        return NULL;
    }
    assert(host->taken <= host->workspace_bytes);
    char *array = host->workspace + start + SCRATCH_FENCE;
    ASAN_POISON_MEMORY_REGION(host->workspace + start, host->taken - start);
    ASAN_UNPOISON_MEMORY_REGION(array, count * size);
    return array;
}

bool host_begin(HostDevice *host)
{
    host->taken = 0;
    return host->step && host->counts.rows > 0 && peers_go_on(host->device.peers);
}

void host_refuse(HostDevice *host, const char *format, ...)
{
    assert(!host->step);
    if (host->refusal.kind == ERROR_NONE) {
        host->refusal.kind = ERROR_INVALID;
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(host->refusal.message, sizeof host->refusal.message, format, arguments);
        va_end(arguments);
    }
}

bool host_narrows(Device *device, int bits, Error *error)
{
    (void)device;
    (void)bits;
    (void)error;
    return true;
}

bool host_plan(Device *device, Program program, StepCounts limits, Error *error)
{
    HostDevice *host = host_device(device);
    assert(!host->step_in_flight);
    host_device_finish(host);
    host->program = program;
    host->limits = limits;
    host->counts = limits;
    host->workspace_bytes = 0;
    host->taken = 0;
    host->refusal = (Error){0};
    program.run(device, program.context);
    if (host->refusal.kind != ERROR_NONE) {
        *error = host->refusal;
        return false;
    }
    host->slots = memory_new((size_t)limits.sequences, sizeof *host->slots);
    host->outcomes = memory_new((size_t)limits.samples, sizeof *host->outcomes);
    device->masks = memory_new((size_t)limits.masks * device->mask_words, sizeof *device->masks);
    host->workspace = host_allocate(device, host->workspace_bytes, error);
    return host->workspace != NULL;
}

/* Steps */

bool host_prepare(Device *device, Error *error)
{
    (void)error;
    assert(host_device(device)->workspace);
    return true;
}

static bool counts_fit(StepCounts counts, StepCounts limits)
{
    return counts.rows <= limits.rows && counts.generated_rows <= limits.generated_rows &&
           counts.sequences <= limits.sequences && counts.samples <= limits.samples &&
           counts.pages <= limits.pages && counts.biases <= limits.biases &&
           counts.masks <= limits.masks && counts.copies <= limits.copies &&
           counts.pixel_bytes <= limits.pixel_bytes;
}

bool host_submit(Device *device, const Step *step, Error *error)
{
    (void)error;
    HostDevice *host = host_device(device);
    assert(host->workspace && !host->step_in_flight);
    assert(counts_fit(step->counts, host->limits));
    host->step = step;
    host->counts = step->counts;
    host->routed_experts = 0;
    host->program.run(device, host->program.context);
    host->step = NULL;
    host->step_in_flight = true;
    return true;
}

/* They are read where they lie. */
void host_post_masks(Device *device)
{
    assert(!host_device(device)->step_in_flight);
}

bool host_wait(Device *device, StepResult *result, Error *error)
{
    (void)error;
    HostDevice *host = host_device(device);
    assert(host->step_in_flight);
    host->step_in_flight = false;
    *result = (StepResult){host->outcomes, host_passes_drafts(host->passes), host->routed_experts};
    return true;
}

static int32_t *slot_of_row(const HostDevice *host, int row)
{
    int32_t slot = step_row_sequence(host->step, row)->slot;
    assert(slot >= 0 && slot < host->limits.sequences);
    return &host->slots[slot];
}

int32_t host_log_token(const HostDevice *host, PagedLog tokens, int row)
{
    StepRow entry = step_rows(host->step)[row];
    int32_t token = entry.token == STEP_TOKEN_IN_SLOT ? *slot_of_row(host, row) : entry.token;
    *token_log_entry(tokens, step_row_pages(host->step, row), entry.position) = token;
    return token;
}

void host_apply_mask(const HostDevice *host, const StepSample *sample, float *values, int count)
{
    if (sample->mask == 0) {
        return;
    }
    const uint32_t *mask = device_mask(&host->device, sample->mask);
    for (int token = 0; token < count; token++) {
        values[token] = mask_allows(mask, token) ? values[token] : -INFINITY;
    }
}

void host_fill_slot(const HostDevice *host, const StepSample *sample, int32_t token)
{
    if (step_row_is_last(host->step, sample->row)) {
        *slot_of_row(host, sample->row) = token;
    }
}
