#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "kernels/group/group_internal.h"

Extent group_local_ranks(const Device *group)
{
    return group_of(group)->local;
}

Device *group_rank(const Device *group, int rank)
{
    return group_of(group)->ranks[rank];
}

bool group_run(Device *group, Job job, Error *error)
{
    return crew_run(group_of(group)->crew, job, error);
}

bool group_settle(Device *group)
{
    return crew_settle(group_of(group)->crew);
}

bool group_gather(const Device *rank, const void *own, void *all, size_t bytes, Error *error)
{
    Trade trades[MAX_RANKS] = {0};
    for (int other = 0; other < rank->peers->count; other++) {
        trades[other] = (Trade){own, bytes, (char *)all + other * bytes, bytes};
    }
    return rank->peers->trade(rank->peers, trades) ||
           error_set(error, ERROR_SYSTEM, "another rank has failed");
}

/* ---- Planning ---- */

typedef struct {
    Group *group;
    Program program;
    StepCounts limits;
} Planning;

static bool plan_rank(const void *arguments, int rank, Error *error)
{
    const Planning *job = arguments;
    Device *device = job->group->ranks[rank];
    return device->methods->plan(device, job->program, job->limits, error);
}

static bool group_plan(Device *device, Program program, StepCounts limits, Error *error)
{
    Group *group = group_of(device);
    Planning job = {group, program, limits};
    if (!crew_run(group->crew, JOB("planning its steps", plan_rank, job), error)) {
        return false;
    }
    free(group->step);
    group->step = memory_new(step_layout(limits).bytes, 1);
    device->masks = first_rank(group)->masks;
    device->mask_words = first_rank(group)->mask_words;
    return true;
}

static Device *rank_of_job(const void *arguments, int rank)
{
    return (*(Group *const *)arguments)->ranks[rank];
}

static bool prepare_rank(const void *arguments, int rank, Error *error)
{
    Device *device = rank_of_job(arguments, rank);
    return device->methods->prepare(device, error);
}

static bool group_prepare(Device *device, Error *error)
{
    return crew_run(group_of(device)->crew, JOB("preparing its steps", prepare_rank, device),
                    error);
}

/* ---- Steps ---- */

/* Every rank samples, from the same logits, so that each has the token in its own slot. */
static void share_masks(Group *group, int count)
{
    size_t bytes = (size_t)count * group->device.mask_words * sizeof(uint32_t);
    for (int rank = group->local.first; rank < extent_end(group->local); rank++) {
        Device *device = group->ranks[rank];
        if (device->masks != group->device.masks) {
            memcpy(device->masks, group->device.masks, bytes);
        }
        device->methods->post_masks(device);
    }
}

/* If the step is still to come, so is the number of its masks. */
static void group_post_masks(Device *device)
{
    Group *group = group_of(device);
    if (group->steps > 0) {
        share_masks(group, group->in_flight[0].masks);
    }
}

static bool submit_to_rank(const void *arguments, int rank, Error *error)
{
    Device *device = rank_of_job(arguments, rank);
    return device->methods->submit(device, (*(Group *const *)arguments)->step, error);
}

static bool group_submit(Device *device, const Step *step, Error *error)
{
    Group *group = group_of(device);
    assert(group->steps < device->steps_in_flight);
    memcpy(group->step, step, step->bytes);
    if (group->steps == 0 && step->counts.masks > 0) {
        share_masks(group, step->counts.masks);
    }
    group->in_flight[group->steps++] = step->counts;
    return crew_run(group->crew, JOB("running a step", submit_to_rank, group), error);
}

static bool await_rank(const void *arguments, int rank, Error *error)
{
    Group *group = *(Group *const *)arguments;
    Device *device = group->ranks[rank];
    return device->methods->wait(device, &group->results[rank], error);
}

/* A rank that went its own way would spoil every later token, and nothing else would show it. */
static bool check_agreement(const Group *group, int rank, int samples, Error *error)
{
    const StepOutcome *expected = group->results[group->local.first].outcomes;
    for (int i = 0; i < samples; i++) {
        if (group->results[rank].outcomes[i].chosen.token != expected[i].chosen.token) {
            return error_set(error, ERROR_SYSTEM,
                             "ranks %d and %d drew different tokens: run nybble check",
                             group->local.first, rank);
        }
    }
    return true;
}

static bool group_wait(Device *device, StepResult *result, Error *error)
{
    Group *group = group_of(device);
    if (!crew_run(group->crew, JOB("running a step", await_rank, group), error)) {
        return false;
    }
    int samples = group->in_flight[0].samples;
    memmove(group->in_flight, group->in_flight + 1, --group->steps * sizeof *group->in_flight);
    *result = group->results[group->local.first];
    for (int rank = group->local.first + 1; rank < extent_end(group->local); rank++) {
        if (!check_agreement(group, rank, samples, error)) {
            return false;
        }
        result->routed_experts = MAX(result->routed_experts, group->results[rank].routed_experts);
    }
    return true;
}

static bool time_rank(const void *arguments, int rank, Error *error)
{
    Group *group = *(Group *const *)arguments;
    Device *device = group->ranks[rank];
    return device->methods->measure_bandwidth(device, &group->bandwidths[rank], error);
}

/* All at once, as they run. */
static bool group_measure_bandwidth(Device *device, double *bandwidth, Error *error)
{
    Group *group = group_of(device);
    bool ok = crew_run(group->crew, JOB("timing its memory", time_rank, group), error);
    *bandwidth = 0;
    for (int rank = 0; ok && rank < device->ranks; rank++) {
        *bandwidth += group->bandwidths[rank];
    }
    return ok;
}

/* ---- Opening and closing ---- */

static void group_close(Device *device)
{
    Group *group = group_of(device);
    if (group->crew && !crew_settle(group->crew)) {
        return;
    }
    for (int rank = 0; rank < device->ranks; rank++) {
        device_close(group->ranks[rank]);
    }
    crew_close(group->crew);
    pthread_mutex_destroy(&group->lock);
    free(group->step);
    free(group);
}

static const DeviceMethods METHODS = {
    .close = group_close,
    .memory = group_memory,
    .allocate = group_allocate,
    .release = group_release,
    .transfer = group_transfer,
    .pin = group_pin,
    .unpin = group_unpin,
    .plan = group_plan,
    .prepare = group_prepare,
    .submit = group_submit,
    .post_masks = group_post_masks,
    .wait = group_wait,
    .measure_bandwidth = group_measure_bandwidth,
};

typedef struct {
    Group *group;
    DeviceOptions options;
    RankOpener *open;
    size_t setting;
} Opening;

static bool open_rank(const void *arguments, int rank, Error *error)
{
    const Opening *job = arguments;
    Group *group = job->group;
    DeviceOptions options = job->options;
    int threads = options.threads ? options.threads : thread_pool_usable_cores();
    options.threads = MAX(threads / options.ranks, 1);
    options.sharers = MAX(options.sharers, 1) * options.ranks;
    options.card = options.card * options.ranks + rank;
    options.ranks = 1;
    Device *device = job->open(&options, job->setting, error);
    if (device) {
        assert(device->ops->exchange);
        device->peers = crew_peers(group->crew, rank);
    }
    group->ranks[rank] = device;
    return device != NULL;
}

static void describe(Group *group)
{
    const Device *first = first_rank(group);
    Device description = *first;
    description.methods = &METHODS;
    description.ops = NULL;
    description.peers = NULL;
    description.ranks = group->device.ranks;
    description.kernel_path = first->kernel_path ? first->kernel_path : first->name;
    description.steps_in_flight = MIN(first->steps_in_flight, (int)COUNT_OF(group->in_flight));
    snprintf(description.name, sizeof description.name, "%d ranks, each %.100s", description.ranks,
             first->name);
    group->device = description;
}

Device *group_open(const DeviceOptions *options, RankOpener *open, size_t setting, Error *error)
{
    Group *group = memory_new(1, sizeof *group);
    group->device = (Device){.methods = &METHODS, .ranks = options->ranks};
    group->local = (Extent){0, options->ranks};
    pthread_mutex_init(&group->lock, NULL);
    CrewOptions crew = {
        .ranks = options->ranks,
        .timeout = options->timeout > 0 ? options->timeout : GROUP_DEFAULT_TIMEOUT,
    };
    group->crew = crew_open(&crew, error);
    Opening job = {group, *options, open, setting};
    if (!group->crew || !crew_run(group->crew, JOB("opening its device", open_rank, job), error)) {
        group_close(&group->device);
        return NULL;
    }
    describe(group);
    return &group->device;
}
