/* Loads a model's vision tower. Whatever is wrong with one leaves the model to take text alone. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/model_internal.h"

static_assert((int)IMAGE_CHANNELS == (int)TOWER_CHANNELS, "a tower reads what is cut");

/* ---- Rules of --module-format ---- */

bool load_rule_is_for_tower(const char *rule, const Description *description)
{
    return description->has_tower && strstr(rule, "visual") != NULL;
}

const char **model_pick_rules(const Model *model, LoadOptions *options, bool for_tower)
{
    const char **picked = memory_new(options->module_format_count, sizeof *picked);
    size_t count = 0;
    for (size_t i = 0; i < options->module_format_count; i++) {
        const char *rule = options->module_formats[i];
        if (load_rule_is_for_tower(rule, &model->description) == for_tower) {
            picked[count++] = rule;
        }
    }
    options->module_formats = picked;
    options->module_format_count = count;
    return picked;
}

/* ---- Loading ---- */

static bool read_settings(const Model *model, ImageSettings *settings, Error *error)
{
    if (image_settings_read(model->folder, settings, error)) {
        return true;
    }
    return error->kind == ERROR_NOT_FOUND &&
           error_set(error, ERROR_NOT_FOUND,
                     "the model has no preprocessor_config.json or processor_config.json that "
                     "describes its images");
}

static void check_agreement(const Config *whole, const Tower *tower, int vocabulary)
{
    const TowerInfo *info = &tower->info;
    if (info->settings.patch_size != tower->patch_size ||
        info->settings.merge_size != tower->merge_size || info->settings.frames != tower->frames) {
        config_refuse(whole, "its patches are not those of the image processor");
    }
    if (MAX(info->image_token, MAX(info->start_token, info->end_token)) >= vocabulary) {
        config_refuse(whole, "the tokens that stand for an image are not in the vocabulary");
    }
}

static bool describe(const Description *description, Tower *tower, Error *error)
{
    Json *json = config_parse(description->config_text, error);
    if (!json) {
        return false;
    }
    Config whole = config_begin(json, error);
    tower->blueprint.split.ranks = 1;
    tower->feature_width = description->blueprint.hidden;
    description->family->describe_tower(&whole, tower);
    tower->info.stages = 2 * tower->blueprint.layer_count + 1;
    check_agreement(&whole, tower, description->info.vocabulary);
    json_object_put(json);
    return !config_failed(&whole) || error_prefix(error, "config.json");
}

/* The model's own identity covers the config and the files. */
static Digest identify(const Tower *tower)
{
    const int32_t version = TOWER_VERSION;
    Digest identity = digest_extend((Digest){0}, &version, sizeof version);
    for (const Weight *weight = tower->blueprint.parameters.weights; weight;
         weight = weight->next) {
        identity = digest_extend(identity, &weight->shape.format, sizeof weight->shape.format);
    }
    return identity;
}

static bool load_tower(const Model *model, const LoadOptions *given, Tower *tower, Error *error)
{
    LoadOptions options = {
        .module_formats = given->module_formats,
        .module_format_count = given->module_format_count,
        .dummy = given->dummy,
        .threads = given->threads,
        .abandon = given->abandon,
    };
    const char **rules = model_pick_rules(model, &options, true);
    Buffer sources = {0};
    Load load = {
        .folder = model->folder,
        .blueprint = &tower->blueprint,
        .device = model->pass.device,
        .recipe = &(Recipe){0},
        .options = &options,
        .sources = &sources,
        .tower = tower,
    };
    bool loaded = load_check_quantization(&load, error) &&
                  load_parameters(&load, model->description.plain_format, error);
    tower->info.identity = identify(tower);
    buffer_free(&sources);
    free(rules);
    return loaded;
}

void model_forgo_tower(Model *model, const char *reason)
{
    if (model->tower) {
        model->sizes.weights -= model->tower->info.weights;
    }
    tower_free(model->tower, model->pass.device);
    model->tower = NULL;
    snprintf(model->why_no_tower, sizeof model->why_no_tower, "%s", reason);
}

bool model_load_tower(Model *model, const Load *model_load, Error *error)
{
    if (!model_load->tower_follows) {
        return true;
    }
    const LoadOptions *options = model_load->options;
    Tower *tower = memory_new(1, sizeof *tower);
    model->tower = tower;
    Error obstacle = {0};
    if (read_settings(model, &tower->info.settings, &obstacle) &&
        describe(&model->description, tower, &obstacle) &&
        load_tower(model, options, tower, &obstacle)) {
        return true;
    }
    model_forgo_tower(model, obstacle.message);
    if (strcmp(obstacle.field, RULE_FIELD) == 0) { /* which is the user's to mend */
        *error = obstacle;
        return false;
    }
    if (!load_goes_on(model_load, error)) {
        return false;
    }
    log_line(&options->log, obstacle.kind == ERROR_NOT_FOUND ? LOG_INFO : LOG_WARNING,
             "skipping the vision tower: %s", obstacle.message);
    return true;
}

/* ---- Afterwards ---- */

const TowerInfo *model_tower(const Model *model)
{
    const Tower *tower = ranks_any(model)->tower;
    return tower ? &tower->info : NULL;
}

const char *model_why_no_tower(const Model *model)
{
    const char *reason = ranks_any(model)->why_no_tower;
    return *reason ? reason : NULL;
}

size_t model_tower_memory(const Model *model, StepCounts limits)
{
    const Model *own = ranks_any(model);
    return own->description.blueprint.split.ranks *
           tower_memory_bytes(own->tower, own->pass.device, limits);
}

bool model_reserve_tower(Model *model, StepCounts limits, Error *error)
{
    return model->group ? ranks_reserve_tower(model, limits, error)
                        : tower_reserve(model->tower, model->pass.device, limits, error);
}

bool model_drop_tower(Model *model, const char *reason, Error *error)
{
    if (model->group) {
        return ranks_drop_tower(model, reason, error);
    }
    model_forgo_tower(model, reason);
    return true;
}
