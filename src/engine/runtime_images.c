/* The parts of a start that concern a vision tower. */
#include <stdio.h>

#include "engine/runtime_internal.h"

enum {
    /* Rounding the sides of a very long image up to whole tokens can pass the limit on pixels. */
    SPARE_TOKENS = 256,
};

static ImageSettings image_settings(const Start *start, const TowerInfo *tower)
{
    ImageSettings settings = tower->settings;
    int wanted = start->options->max_image_pixels;
    if (wanted > 0) {
        settings.max_pixels = MAX(wanted, settings.side_multiple * settings.side_multiple);
    }
    settings.max_pixels = MIN(settings.max_pixels, IMAGE_MAX_PIXELS);
    settings.min_pixels = MIN(settings.min_pixels, settings.max_pixels);
    return settings;
}

ImageRules start_image_rules(const Start *start)
{
    const TowerInfo *tower = model_tower(start->runtime->model);
    if (!tower) {
        return (ImageRules){0};
    }
    ImageSettings settings = image_settings(start, tower);
    int side = settings.patch_size * settings.merge_size;
    return (ImageRules){
        .max_tokens = settings.max_pixels / (side * side) + SPARE_TOKENS,
        .token = tower->image_token,
        .merge_size = settings.merge_size,
        .token_bytes = IMAGE_CHANNELS * side * side,
        .stages = tower->stages,
        .identity = tower->identity,
    };
}

/* The longest context that the pool would hold with so much more memory free; or 0. */
static int context_with(const Start *start, PoolFacts facts, double more_bytes)
{
    RuntimeOptions quiet = *start->options;
    quiet.log = (Log){0};
    double available = (double)facts.now.available + more_bytes;
    facts.now.available = (size_t)MAX(available, 0);
    PoolSize size;
    Error unused;
    return available > 0 && settings_pool_size(&quiet, &facts, &size, &unused) ? size.max_model_len
                                                                               : 0;
}

bool start_make_tower_room(Start *start, const PoolFacts *facts, Error *error)
{
    Runtime *runtime = start->runtime;
    const Log *log = &start->options->log;
    const TowerInfo *tower = model_tower(runtime->model);
    if (!tower) {
        return true;
    }
    size_t weights = tower->weights * device_ranks(runtime->device);
    size_t memory = model_tower_memory(runtime->model, start->limits);
    int with_tower = context_with(start, *facts, -(double)memory);
    if (with_tower > 0 && with_tower >= context_with(start, *facts, (double)weights) / 2) {
        log_line(log, LOG_INFO, "vision tower: %.2f GiB of the weights, and %.2f GiB to work in",
                 gibibytes(weights), gibibytes(memory));
        return model_reserve_tower(runtime->model, start->limits, error);
    }
    log_line(log, LOG_WARNING,
             "skipping the vision tower: its %.2f GiB of weights and %.2f GiB to work in would "
             "leave the cache too little; a lower max_pixels in --mm-processor-kwargs needs less",
             gibibytes(weights), gibibytes(memory));
    return model_drop_tower(runtime->model, "it does not fit in memory beside the cache", error);
}

static void explain_blindness(const Start *start, const Model *model, Sight *sight)
{
    const char *reason = model_why_no_tower(model);
    if (reason) {
        snprintf(sight->why_not, sizeof sight->why_not, "its vision tower is not loaded: %.200s",
                 reason);
    } else if (start->options->language_model_only) {
        snprintf(sight->why_not, sizeof sight->why_not,
                 "the server was started with --language-model-only");
    }
}

void start_open_sight(const Start *first)
{
    Runtime *runtime = first->runtime;
    for (int i = 0; i < runtime->replica_count; i++) {
        const Model *model = runtime_replica(runtime, i)->model;
        if (!model_tower(model)) {
            explain_blindness(first, model, &runtime->sight);
            return;
        }
    }
    const TowerInfo *tower = model_tower(runtime->model);
    runtime->sight = (Sight){
        .takes_images = true,
        .settings = image_settings(first, tower),
        .max_tokens = start_image_rules(first).max_tokens,
        .start_token = tower->start_token,
        .image_token = tower->image_token,
        .end_token = tower->end_token,
        .sound = sound_images_new(),
    };
    if (runtime->disk) {
        sight_connect(&runtime->sight, runtime->disk);
    }
}
