#include "tools/inspect/inspect.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "engine/settings.h"
#include "tools/inspect/stand_in.h"
#include "weights/hub.h"

enum {
    GIGABYTE = 1000 * 1000 * 1000,
};

typedef struct {
    RuntimeOptions options;
    const char *folder;
    InspectReport *report;
} Inspection;

/* A message that names a temporary folder would lead nowhere. */
static void name_model(const char *root, const char *model, Error *error)
{
    if (strcmp(root, model) == 0) {
        return;
    }
    Buffer text = {0};
    const char *rest = error->message;
    for (const char *place = NULL; (place = strstr(rest, root));) {
        buffer_printf(&text, "%.*s%s", (int)(place - rest), rest, model);
        rest = place + strlen(root);
    }
    buffer_append_text(&text, rest);
    snprintf(error->message, sizeof error->message, "%s", text.data);
    buffer_free(&text);
}

static bool read_model_type(const Inspection *inspection, Error *error)
{
    char *path = string_format("%s/config.json", inspection->folder);
    Json *config = json_read_file(path, error);
    const char *type = NULL;
    Error left_to_the_loader;
    json_read_string(config, "model_type", &type, &left_to_the_loader);
    inspection->report->model_type = string_copy(type);
    json_object_put(config);
    free(path);
    return config != NULL;
}

/* Weights that are absent or unreadable leave the config to go by. */
static void take_census(Inspection *inspection, bool is_dummy)
{
    InspectReport *report = inspection->report;
    Error problem = {0};
    if (is_dummy || !census_of_folder(inspection->folder, &report->census, &problem)) {
        report->from_config = true;
        inspection->options.load_format = "dummy";
        report->refusal = problem.kind == ERROR_NOT_FOUND ? (Error){0} : problem;
    }
}

/* Only the thread that loads the weights warns. */
static void keep_warning(void *context, LogLevel level, const char *text)
{
    if (level == LOG_WARNING) {
        buffer_printf(context, "%s\n", text);
    }
}

static void read_plan(const Runtime *runtime, MemoryPlan *plan)
{
    const ModelInfo *info = model_info(runtime->model);
    ModelSizes sizes = model_sizes(runtime->model);
    plan->sizes = sizes;
    plan->weights_read =
        sizes.always_read + (size_t)info->routed_layers * info->top_k * sizes.expert;
    plan->slots = runtime->max_num_seqs * sizes.slot;
    plan->cache = runtime->page_count * sizes.page;
    plan->cache_tokens = (size_t)runtime->page_count * PAGE_TOKENS;
    plan->steps = stand_in_taken(runtime->device) - sizes.weights - plan->slots - plan->cache;
    plan->max_num_seqs = runtime->max_num_seqs;
    plan->max_num_batched_tokens = runtime->max_num_batched_tokens;
    plan->max_model_len = runtime->max_model_len;
}

/* The engine would have run out of memory before it came to the pool, which is all that it has
 * advice for. */
static void explain_misfit(MemoryPlan *plan)
{
    size_t needed = plan->sizes.weights + plan->steps + plan->slots;
    if (plan->sizes.weights > plan->memory.available) {
        error_set(&plan->misfit, ERROR_SYSTEM,
                  "the weights alone take %.2f GiB, and %.2f GiB are free; use a larger device, or "
                  "for 16-bit weights --quantization nvfp4",
                  gibibytes(plan->sizes.weights), gibibytes(plan->memory.available));
    } else if (needed > plan->memory.available) {
        error_set(&plan->misfit, ERROR_SYSTEM,
                  "it takes %.2f GiB before any cache, and %.2f GiB are free; lower "
                  "--max-num-batched-tokens or --max-num-seqs",
                  gibibytes(needed), gibibytes(plan->memory.available));
    }
}

static void describe_model(const Runtime *runtime, InspectReport *report)
{
    const ModelInfo *info = model_info(runtime->model);
    report->max_positions = info->max_positions;
    report->experts = info->experts;
    report->top_k = info->top_k;
    read_plan(runtime, &report->plan);
    explain_misfit(&report->plan);
    if (!report->from_config) {
        if (!runtime->tokenizer) {
            buffer_append_text(&report->notes, "it has no tokenizer, so it takes token ids only\n");
        }
        return;
    }
    census_of_model(runtime->model, &report->census);
    if (census_has_part(&report->census, CENSUS_NGRAM_PART)) {
        buffer_append_text(&report->notes, "n-gram tables are not counted: they stay in host "
                                           "memory, and only the weights' files give their size\n");
    }
}

static bool rehearse(Inspection *inspection, const Settings *settings, size_t gpu_bytes,
                     Error *error)
{
    InspectReport *report = inspection->report;
    MemoryPlan *plan = &report->plan;
    Device *device = stand_in_open(&settings->device, gpu_bytes, error);
    if (!device) {
        return false;
    }
    snprintf(plan->device, sizeof plan->device, "%s", device->name);
    plan->is_gpu = device->kind == DEVICE_CUDA;
    plan->memory = device->methods->memory(device);

    Runtime *runtime = memory_new(1, sizeof *runtime);
    runtime->folder = string_copy(inspection->folder);
    runtime->device = device;
    inspection->options.log = (Log){.line = keep_warning, .context = &report->notes};
    Error refusal = {0};
    if (runtime_rehearse(&inspection->options, runtime, &plan->misfit, &refusal)) {
        describe_model(runtime, report);
    } else {
        report->refusal = refusal;
    }
    if (device_ranks(device) > 1) {
        buffer_printf(&report->notes, "sizes are those of all %d ranks together\n",
                      device_ranks(device));
    }
    if (gpu_bytes > 0 && gpu_bytes % GIGABYTE == 0) {
        buffer_printf(&report->notes,
                      "--device-memory was read in decimal; a card that is sold as "
                      "%zu GB has about %zuGiB\n",
                      gpu_bytes / GIGABYTE, gpu_bytes / GIGABYTE);
    }
    runtime_close(runtime);
    return true;
}

bool inspect_run(const RuntimeOptions *options, size_t gpu_bytes, InspectReport *report,
                 Error *error)
{
    *report = (InspectReport){.model = options->model};
    Settings settings;
    if (!settings_read(options, &settings, error)) {
        return false;
    }
    int replicas = settings_replicas(options);
    /* The last has the card that is most likely missing. */
    settings_take_replica(&settings, replicas - 1, replicas);
    if (replicas > 1) {
        buffer_printf(&report->notes, "the plan is that of each of the %d engines\n", replicas);
    }
    HubRequest request = {
        .model = options->model,
        .revision = options->revision,
        .skip_weights = settings.load.dummy,
        .log = &options->log,
    };
    HubPreview preview;
    if (!hub_preview(&request, &preview, error)) {
        return false;
    }
    Inspection inspection = {.options = *options, .folder = preview.folder, .report = report};
    bool ok = read_model_type(&inspection, error);
    if (ok) {
        take_census(&inspection, settings.load.dummy);
        ok = rehearse(&inspection, &settings, gpu_bytes, error);
    }
    name_model(preview.root, options->model, ok ? &report->refusal : error);
    hub_preview_close(&preview);
    return ok;
}

void inspect_report_free(InspectReport *report)
{
    free(report->model_type);
    census_free(&report->census);
    buffer_free(&report->notes);
}
