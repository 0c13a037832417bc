#include <stdio.h>
#include <stdlib.h>

#include <xxhash.h>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "base/version.h"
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

/* The crew keeps the error that is the cause. */
bool group_trade(Peers *peers, const Trade trades[MAX_RANKS], Error *error)
{
    return peers->trade(peers, trades) || error_set(error, ERROR_SYSTEM, "another rank has failed");
}

bool group_gather(const Device *rank, const void *own, void *all, size_t bytes, Error *error)
{
    Trade trades[MAX_RANKS] = {0};
    for (int other = 0; other < rank->peers->count; other++) {
        trades[other] = (Trade){own, bytes, (char *)all + other * bytes, bytes};
    }
    return group_trade(rank->peers, trades, error);
}

/* Gives a rank whose hash is not this one's, or this rank if there is none. */
static bool find_dissenter(const Device *rank, uint64_t hash, int *dissenter, Error *error)
{
    uint64_t all[MAX_RANKS] = {0};
    if (!group_gather(rank, &hash, all, sizeof hash, error)) {
        return false;
    }
    *dissenter = rank->peers->rank;
    for (int other = 0; other < rank->peers->count; other++) {
        *dissenter = all[other] != hash ? other : *dissenter;
    }
    return true;
}

bool group_agree(const Device *rank, const void *own, size_t bytes, const char *what, Error *error)
{
    int dissenter = 0;
    return find_dissenter(rank, XXH3_64bits(own, bytes), &dissenter, error) &&
           (dissenter == rank->peers->rank ||
            error_set(error, ERROR_INVALID,
                      "all ranks need the same program, flags and model, and the same kind of "
                      "device, but rank %d differs in %s",
                      dissenter, what));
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
    return group_agree(device, &job->limits, sizeof job->limits, "the limits of a step", error) &&
           device->methods->plan(device, job->program, job->limits, error);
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

static bool prepare_rank(const void *arguments, int rank, Error *error)
{
    Device *device = group_of_job(arguments)->ranks[rank];
    char ready[MAX_RANKS];
    /* No rank goes on to serve, or to wait for orders, while another may still fail to start. */
    return device->methods->prepare(device, error) && group_gather(device, "", ready, 1, error);
}

static bool group_prepare(Device *device, Error *error)
{
    Group *group = group_of(device);
    group->is_prepared =
        crew_run(group->crew, JOB("preparing its steps", prepare_rank, group), error);
    return group->is_prepared;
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

/* A failure leaves the other ranks' devices waiting for what will never come. */
static bool give_up(Group *group)
{
    for (int rank = group->local.first; rank < extent_end(group->local); rank++) {
        Device *device = group->ranks[rank];
        if (device->methods->give_up) {
            device->methods->give_up(device);
        }
    }
    return false;
}

static bool submit_to_rank(const void *arguments, int rank, Error *error)
{
    Group *group = group_of_job(arguments);
    Device *device = group->ranks[rank];
    return (!group->launcher || order_step(group, error)) &&
           device->methods->submit(device, group->step, error);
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
    if (!group_hold_pinning(group, error)) {
        return give_up(group);
    }
    bool ok = crew_run(group->crew, JOB("running a step", submit_to_rank, group), error);
    group_allow_pinning(group);
    return ok || give_up(group);
}

/* A rank that went its own way would spoil every later token, and nothing else would show it. */
bool group_await_rank(Group *group, int rank, int samples, Error *error)
{
    Device *device = group->ranks[rank];
    StepResult *result = &group->results[rank];
    if (!device->methods->wait(device, result, error)) {
        return false;
    }
    uint64_t hash = 0;
    for (int i = 0; i < samples; i++) {
        hash = XXH3_64bits_withSeed(&result->outcomes[i].chosen.token, sizeof(int32_t), hash);
    }
    int dissenter = 0;
    return find_dissenter(device, hash, &dissenter, error) &&
           (dissenter == rank ||
            error_set(error, ERROR_SYSTEM,
                      "it drew other tokens than rank %d: check that both have the same weights, "
                      "and run nybble check",
                      dissenter));
}

static bool await_rank(const void *arguments, int rank, Error *error)
{
    Group *group = group_of_job(arguments);
    return (!group->launcher || order_await(group, error)) &&
           group_await_rank(group, rank, group->in_flight[0].samples, error);
}

static bool group_wait(Device *device, StepResult *result, Error *error)
{
    Group *group = group_of(device);
    if (!crew_run(group->crew, JOB("running a step", await_rank, group), error)) {
        return give_up(group);
    }
    memmove(group->in_flight, group->in_flight + 1, --group->steps * sizeof *group->in_flight);
    *result = group->results[group->local.first];
    for (int rank = group->local.first + 1; rank < extent_end(group->local); rank++) {
        result->routed_experts = MAX(result->routed_experts, group->results[rank].routed_experts);
    }
    return true;
}

static bool time_rank(const void *arguments, int rank, Error *error)
{
    Group *group = group_of_job(arguments);
    Device *device = group->ranks[rank];
    return device->methods->measure_bandwidth(device, &group->bandwidths[rank], error);
}

/* All at once, as they run. */
static bool group_measure_bandwidth(Device *device, double *bandwidth, Error *error)
{
    Group *group = group_of(device);
    bool ok = crew_run(group->crew, JOB("timing its memory", time_rank, group), error);
    *bandwidth = 0;
    for (int rank = group->local.first; ok && rank < extent_end(group->local); rank++) {
        *bandwidth += group->bandwidths[rank] * device->ranks / group->local.count;
    }
    return ok;
}

/* ---- Opening and closing ---- */

static void group_close(Device *device)
{
    Group *group = group_of(device);
    if (group->launcher && group->is_prepared) {
        group_disband(group);
    }
    if (group->crew && !crew_settle(group->crew)) {
        return;
    }
    for (int rank = 0; rank < device->ranks; rank++) {
        device_close(group->ranks[rank]);
    }
    crew_close(group->crew);
    pthread_mutex_destroy(&group->lock);
    free(group->staging);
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

static DeviceOptions options_for_rank(DeviceOptions options, int rank, int neighbours)
{
    int threads = options.threads ? options.threads : thread_pool_usable_cores();
    options.threads = MAX(threads / neighbours, 1);
    options.sharers = MAX(options.sharers, 1) * neighbours;
    options.card =
        options.shares_card ? options.card : options.card * neighbours + rank % neighbours;
    options.launch.rank = rank;
    options.launch.neighbours = neighbours;
    options.ranks = 1;
    return options;
}

static bool open_rank(const void *arguments, int rank, Error *error)
{
    const Opening *job = arguments;
    Group *group = job->group;
    Launch launch = {.neighbours = group->local.count};
    if (group->launcher && !crew_join(group->crew, &launch, error)) {
        return false;
    }
    DeviceOptions options = options_for_rank(job->options, rank, launch.neighbours);
    Device *device = job->open(&options, job->setting, error);
    group->ranks[rank] = device;
    if (!device) {
        return false;
    }
    assert(device->ops->exchange);
    device->peers = crew_peers(group->crew, rank);
    Digest identity = device_identity(device);
    return group_agree(device, version_string(), strlen(version_string()), "its version", error) &&
           group_agree(device, &identity, sizeof identity, "its device's arithmetic", error);
}

static void describe(Group *group, const DeviceOptions *options)
{
    const Device *first = first_rank(group);
    Device description = *first;
    description.methods = &METHODS;
    description.ops = NULL;
    description.peers = NULL;
    description.ranks = group->device.ranks;
    description.kernel_path = first->kernel_path ? first->kernel_path : first->name;
    /* Other processes get a step's masks with the step. */
    int most_steps = group->launcher ? 1 : (int)COUNT_OF(group->in_flight);
    description.steps_in_flight = MIN(first->steps_in_flight, most_steps);
    bool is_shared = options->shares_card && first->kind == DEVICE_CUDA;
    snprintf(description.name, sizeof description.name, "%s%d ranks, %s %.90s",
             options->rank_alone ? "the first of " : "", description.ranks,
             is_shared ? "sharing one" : "each", first->name);
    group->device = description;
}

Device *group_open(const DeviceOptions *options, RankOpener *open, size_t setting, Error *error)
{
    bool is_launched = options->launch.ranks > 0;
    const Launcher *launcher = is_launched ? launcher_open(error) : NULL;
    if (is_launched && !launcher) {
        return NULL;
    }
    Group *group = memory_new(1, sizeof *group);
    group->launcher = launcher;
    group->device = (Device){.methods = &METHODS, .ranks = options->ranks};
    group->local =
        (Extent){options->launch.rank, is_launched || options->rank_alone ? 1 : options->ranks};
    group->timeout = options->timeout > 0 ? options->timeout : GROUP_DEFAULT_TIMEOUT;
    pthread_mutex_init(&group->lock, NULL);
    CrewOptions crew = {
        .ranks = options->ranks,
        .local = group->local,
        .launcher = launcher,
        .timeout = group->timeout,
    };
    group->crew = crew_open(&crew, error);
    Opening job = {group, *options, open, setting};
    job.options.timeout = group->timeout;
    if (!group->crew || !crew_run(group->crew, JOB("starting", open_rank, job), error)) {
        group_close(&group->device);
        return NULL;
    }
    describe(group, options);
    return &group->device;
}
