/* What the back ends that run in host memory share: allocation, planning, the running of steps,
 * and the token log. A back end adds its matrices and its ops.
 *
 * An op first takes its scratch memory, and then asks whether to go on:
 *
 *     HostDevice *host = host_device(device);
 *     float *normed = host_take(host, (size_t)host->counts.rows * width, sizeof *normed);
 *     if (!host_begin(host)) {
 *         return;
 *     }
 *
 * So the same lines size the workspace while planning, and divide it while running. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/device.h"
#include "kernels/host_drafts.h"

/* A host back end's own device type begins with this. */
typedef struct {
    Device device;

    /* For the ops. While planning, `step` is NULL and `counts` is `limits`. Any of the rows may
     * then turn out to be prompt rows, so size for `rows`, not for `rows - generated_rows`. */
    const Step *step;
    StepCounts counts;
    StepCounts limits;
    StepOutcome *outcomes;  /* [limits.samples] */
    int32_t routed_experts; /* zero when a step starts; each MoE op adds to it */
    HostPasses *passes; /* NULL unless the program has a drafter, whose passes change the above */
    ThreadPool *pool;   /* the back end's, for the ops that all share; or NULL */

    /* The rest is for host_device.c alone. */
    Program program;
    int32_t *slots; /* [limits.sequences] the token last sampled into each */
    char *workspace;
    size_t workspace_bytes;
    size_t taken; /* of the workspace, by the op that is starting */
    Error refusal;
    bool step_in_flight;
    size_t allocated;
    size_t capacity;
    int sharers;
} HostDevice;

static inline HostDevice *host_device(Device *device)
{
    return (HostDevice *)device;
}

/* `description` has the methods, ops, kind, name and formats. */
void host_device_init(HostDevice *host, Device description);

/* Leaves it one part in so many of the RAM. */
void host_device_share(HostDevice *host, int sharers);

/* Frees what the plan took, but not `host` itself. */
void host_device_finish(HostDevice *host);

/* Scratch memory until the op ends: aligned to 64 bytes, and not cleared. NULL while planning. */
void *host_take(HostDevice *host, size_t count, size_t size);

/* Ends an op's takes. False while planning, or if the step has no rows: the op then returns. */
bool host_begin(HostDevice *host);

/* While planning: makes plan() fail with this message. The first refusal stands. */
void host_refuse(HostDevice *host, const char *format, ...) PRINTF_LIKE(2);

/* For the embed op: a row's token, from its slot if need be, after writing it to the token log.
 * This and the next may be called from several threads, for different rows or samples. */
int32_t host_log_token(const HostDevice *host, PagedLog tokens, int row);

/* For the sample op: bans what the sample's mask leaves out, if it has one. */
void host_apply_mask(const HostDevice *host, const StepSample *sample, float *values, int count);

/* For the sample op: puts the token that a sample drew in its sequence's slot. */
void host_fill_slot(const HostDevice *host, const StepSample *sample, int32_t token);

/* For the table of DeviceMethods. Large blocks take no RAM until they are written. */
DeviceMemory host_memory(Device *device);
void *host_allocate(Device *device, size_t bytes, Error *error);
void host_release(Device *device, void *memory);
bool host_copy(Device *device, void *to, const void *from, size_t bytes, Error *error);
bool host_transfer(Device *device, const Move *moves, int count, Error *error);
bool host_pin(Device *device, void *memory, size_t bytes);
void host_unpin(Device *device, void *memory);
bool host_narrows(Device *device, int bits, Error *error);
bool host_plan(Device *device, Program program, StepCounts limits, Error *error);
bool host_prepare(Device *device, Error *error);
bool host_submit(Device *device, const Step *step, Error *error);
void host_post_masks(Device *device);
bool host_wait(Device *device, StepResult *result, Error *error);
