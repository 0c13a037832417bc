/* Opening and closing a runtime, with all of its replicas. Each but the first is a Runtime that has
 * only a model, a device and their memory. */
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/runtime_internal.h"
#include "weights/hub.h"

/* Puts a replica's number before its lines. */
struct ReplicaLog {
    Log whole;
    int index;
};

typedef bool Stage(Start *start, Error *error);

typedef struct {
    Start start;
    RuntimeOptions options;

    /* For side_by_side(). */
    Stage *stage;
    pthread_t thread;
    bool has_thread;
    bool is_culprit; /* it did not just fail because another had */
    Error error;
} Opening;

/* ---- Telling the replicas apart ---- */

static void numbered_line(void *context, LogLevel level, const char *text)
{
    const ReplicaLog *log = context;
    log_line(&log->whole, level, "engine %d: %s", log->index, text);
}

/* They load at the same pace, so the first one's progress stands for all. */
static void first_progress(void *context, const char *job, uint64_t done, uint64_t total)
{
    const ReplicaLog *log = context;
    if (log->index == 0) {
        log_progress(&log->whole, job, done, total);
    }
}

static void set_up(Opening *opening, const Start *whole, int index)
{
    Runtime *runtime = whole->runtime;
    opening->options = *whole->options;
    opening->start = *whole;
    opening->start.options = &opening->options;
    if (runtime->replica_count == 1) {
        return;
    }
    runtime->logs[index] = (ReplicaLog){whole->options->log, index};
    opening->options.log = (Log){numbered_line, first_progress, &runtime->logs[index]};
    opening->start.settings.load.log = opening->options.log;
    opening->start.settings.device.log = opening->options.log;
    settings_take_replica(&opening->start.settings, index, runtime->replica_count);
    if (index > 0) {
        opening->options.skip_text = true;
        opening->start.runtime = &runtime->others[index - 1];
        opening->start.runtime->folder = runtime->folder;
    }
}

/* ---- Stages that take long ---- */

static void *run_stage(void *context)
{
    Opening *opening = context;
    if (!opening->stage(&opening->start, &opening->error)) {
        opening->is_culprit = !atomic_exchange(opening->start.abandoned, true);
    }
    return NULL;
}

/* The first replica has the caller's thread. */
static bool side_by_side(Opening *openings, int count, Stage *stage, Error *error)
{
    for (int i = count - 1; i >= 0; i--) {
        Opening *opening = &openings[i];
        opening->stage = stage;
        opening->has_thread =
            i > 0 && pthread_create(&opening->thread, NULL, run_stage, opening) == 0;
        if (!opening->has_thread) {
            run_stage(opening);
        }
    }
    int culprit = 0; /* unless another is: the text, which the first one loads, may be at fault */
    for (int i = 0; i < count; i++) {
        if (openings[i].has_thread) {
            pthread_join(openings[i].thread, NULL);
        }
        culprit = openings[i].is_culprit ? i : culprit;
    }
    if (!*openings->start.abandoned) {
        return true;
    }
    *error = openings[culprit].error;
    return count > 1 && error->kind == ERROR_SYSTEM && error_prefix(error, "engine %d", culprit);
}

static bool prepare(Start *start, Error *error)
{
    Device *device = start->runtime->device;
    return device->methods->prepare(device, error);
}

/* ---- The start ---- */

/* From the last, so that too few cards are found at once, and before any weights are read. */
static bool open_devices(Opening *openings, int count, Error *error)
{
    const Device *last = NULL;
    for (int i = count - 1; i >= 0; i--) {
        Device *device = device_open(&openings[i].start.settings.device, error);
        openings[i].start.runtime->device = device;
        if (!device) {
            return error_prefix(error, "--data-parallel-size %d", count);
        }
        last = last ? last : device;
        Digest identities[] = {device_identity(device), device_identity(last)};
        if (!digest_equal(&identities[0], &identities[1])) {
            return error_field(error, "data_parallel_size",
                               "--data-parallel-size needs devices that give the same bits, but "
                               "engine %d would get %s, and engine %d %s: choose cards of one "
                               "model with CUDA_VISIBLE_DEVICES",
                               i, device->name, count - 1, last->name);
        }
    }
    return true;
}

/* Any replica may get any request, so all have the context that the smallest pool holds. */
static bool divide_memory(Opening *openings, int count, Error *error)
{
    const Start *first = &openings->start;
    for (int i = 0; i < count; i++) {
        Start *start = &openings[i].start;
        if (!start_divide_memory(start, error)) {
            return count > 1 && error_prefix(error, "engine %d", i);
        }
        if (!digest_equal(&start->cache.identity, &first->cache.identity)) {
            return error_set(error, ERROR_SYSTEM,
                             "%s changed while the engines were loading it: start again",
                             first->options->model);
        }
        first->runtime->max_model_len =
            MIN(first->runtime->max_model_len, start->runtime->max_model_len);
    }
    return true;
}

static bool open_engine(const Opening *openings, int count, Error *error)
{
    EngineOptions *options = memory_new(count, sizeof *options);
    options[0] = start_engine_options(&openings->start);
    for (int i = 1; i < count; i++) {
        options[i] = start_engine_options(&openings[i].start);
        options[i].rules = options->rules;
        options[i].disk = options->disk;
        options[i].cache.ram_pages = options->cache.ram_pages;
        options[i].cache.has_disk = options->cache.has_disk;
        options[i].cache.writes_on_evict = options->cache.writes_on_evict;
    }
    Runtime *runtime = openings->start.runtime;
    runtime->engine = engine_open_replicas(options, count, error);
    free(options);
    return runtime->engine != NULL;
}

/* These belong to no one replica, so their lines get no number. */
static bool make_tiers(Opening *first, const RuntimeOptions *options, Error *error)
{
    first->start.options = options;
    bool ok = start_make_tiers(&first->start, error);
    first->start.options = &first->options;
    if (ok) {
        start_open_sight(&first->start);
    }
    return ok;
}

static bool open_folder(const Start *whole, Error *error)
{
    double began = clock_seconds();
    int count = whole->runtime->replica_count;
    Opening *openings = memory_new(count, sizeof *openings);
    for (int i = 0; i < count; i++) {
        set_up(&openings[i], whole, i);
    }
    bool ok = (count == 1 || open_devices(openings, count, error)) &&
              side_by_side(openings, count, start_load, error) &&
              divide_memory(openings, count, error) &&
              make_tiers(openings, whole->options, error) &&
              side_by_side(openings, count, prepare, error) &&
              (whole->options->launch.rank > 0 || open_engine(openings, count, error));
    free(openings);
    if (ok) {
        log_line(&whole->options->log, LOG_INFO, "engine%s ready in %.1f s", count > 1 ? "s" : "",
                 clock_seconds() - began);
    }
    return ok;
}

/* A part that a start can do without, unless it was asked for. */
typedef enum {
    SPARE_NOTHING,
    SPARE_TOWER,
    SPARE_DFLASH, /* MTP takes less, and may still fit */
    SPARE_DRAFTER,
} Spare;

static const struct {
    const char *part;
    const char *flag;
} SPARES[] = {
    [SPARE_TOWER] = {"vision tower", "--language-model-only"},
    [SPARE_DFLASH] = {DRAFTER_SUBFOLDER "/", "-sc.method mtp"},
    [SPARE_DRAFTER] = {"drafter", "--no-speculation"},
};

/* What to leave out, if the start has failed while memory was divided. Ranks that are processes
 * cannot start again. */
static Spare find_spare(const Start *whole, const Error *error)
{
    const Runtime *runtime = whole->runtime;
    const Runtime *last = runtime_replica(runtime, runtime->replica_count - 1);
    if (runtime->max_num_seqs == 0 || last->pool || whole->options->launch.ranks > 0) {
        return SPARE_NOTHING;
    }
    if (model_tower(runtime->model) && error->kind == ERROR_SYSTEM) {
        return SPARE_TOWER;
    }
    if (runtime->speculation.source != DRAFTS_FROM_DEVICE) {
        return SPARE_NOTHING;
    }
    return model_drafter_is_apart(runtime->model) ? SPARE_DFLASH : SPARE_DRAFTER;
}

static Runtime *try_opening(const RuntimeOptions *options, Spare *spare, Error *error)
{
    atomic_bool abandoned = false;
    Start whole = {.options = options, .abandoned = &abandoned};
    if (!settings_read(options, &whole.settings, error)) {
        return NULL;
    }
    HubRequest request = {
        .model = options->model,
        .revision = options->revision,
        .skip_weights = whole.settings.load.dummy,
        .subfolder = start_drafter_subfolder(&whole),
        .log = &options->log,
    };
    Runtime *runtime = memory_new(1, sizeof *runtime);
    whole.runtime = runtime;
    runtime->sight = (Sight){.why_not = "this model has no vision tower"};
    runtime->replica_count = settings_replicas(options);
    runtime->others = memory_new(runtime->replica_count - 1, sizeof *runtime->others);
    runtime->logs = memory_new(runtime->replica_count, sizeof *runtime->logs);
    runtime->folder = hub_resolve(&request, error);
    if (runtime->folder) {
        start_find_drafter(&whole);
    }
    if (!runtime->folder || !open_folder(&whole, error)) {
        *spare = find_spare(&whole, error);
        runtime_close(runtime);
        return NULL;
    }
    return runtime;
}

Runtime *runtime_open(const RuntimeOptions *options, Error *error)
{
    RuntimeOptions lesser = *options;
    for (;;) {
        Spare spare = SPARE_NOTHING;
        Runtime *runtime = try_opening(&lesser, &spare, error);
        if (spare == SPARE_NOTHING || (spare != SPARE_TOWER && options->speculative_config)) {
            return runtime;
        }
        log_line(&options->log, LOG_WARNING,
                 "starting again as with %s, since beside the model's %s, %s", SPARES[spare].flag,
                 SPARES[spare].part, error->message);
        lesser.language_model_only |= spare == SPARE_TOWER;
        lesser.no_speculation |= spare == SPARE_DRAFTER;
        if (spare == SPARE_DFLASH) {
            lesser.speculative_config = "{\"method\": \"mtp\"}";
        }
    }
}

void runtime_close(Runtime *runtime)
{
    if (!runtime) {
        return;
    }
    if (engine_close(runtime->engine)) {
        disk_close(runtime->disk);
    }
    for (int i = 1; i < runtime->replica_count; i++) {
        runtime_close_model(&runtime->others[i - 1]);
    }
    runtime_close_model(runtime);
    sound_images_free(runtime->sight.sound);
    answer_memory_free(runtime->answers);
    if (runtime->chat_template) {
        chat_template_free(runtime->chat_template);
    }
    if (runtime->tokenizer) {
        tokenizer_free(runtime->tokenizer);
    }
    free(runtime->logs);
    free(runtime->others);
    free(runtime->folder);
    free(runtime->drafter_folder);
    free(runtime);
}
