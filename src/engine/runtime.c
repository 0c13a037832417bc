/* The stages of one replica's start. */
#include <errno.h>
#include <pthread.h>

#include "base/clock.h"
#include "engine/answer_notes.h"
#include "engine/runtime_internal.h"
#include "engine/scheduler.h"
#include "model/generation.h"

static bool load_text(const RuntimeOptions *options, Runtime *runtime, Error *error)
{
    runtime->tokenizer = tokenizer_load(runtime->folder, error);
    if (runtime->tokenizer) {
        if (!options->no_prefix_caching) {
            runtime->answers = answer_memory_create(runtime->tokenizer, ANSWER_LIMITS);
        }
        runtime->chat_template = chat_template_load(runtime->folder, options->chat_template, error);
        return runtime->chat_template &&
               chat_template_configure(runtime->chat_template, &options->chat, error);
    }
    if (error->kind != ERROR_NOT_FOUND) {
        return false;
    }
    if (options->chat_template) {
        return error_prefix(error, "--chat-template needs a tokenizer");
    }
    log_line(&options->log, LOG_INFO, "no tokenizer: prompts and answers are token ids");
    return true;
}

static void *text_main(void *context)
{
    Start *start = context;
    start->text_failed = !load_text(start->options, start->runtime, &start->text_error);
    if (start->text_failed) {
        *start->abandoned = true;
    }
    return NULL;
}

static bool load_weights(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    const Log *log = &start->options->log;
    if (!runtime->device) {
        runtime->device = device_open(&start->settings.device, error);
    }
    if (!runtime->device) {
        return false;
    }
    log_line(log, LOG_INFO, "device: %s", runtime->device->name);
    start->memory_before = runtime->device->methods->memory(runtime->device);

    start->settings.load.drafter.copies_head = runtime->device->kind == DEVICE_CUDA;
    double began = clock_seconds();
    if (!model_load(runtime->model, runtime->device, &start->settings.load, error)) {
        return false;
    }
    log_line(log, LOG_INFO, "weights: %s, %.2f GiB, %s in %.1f s",
             model_info(runtime->model)->family, gibibytes(model_sizes(runtime->model).weights),
             start->settings.load.dummy ? "made up" : "loaded", clock_seconds() - began);
    if (runtime->device->kind == DEVICE_CUDA) {
        size_t left = runtime->device->methods->memory(runtime->device).available;
        double taken = gibibytes(start->memory_before.available) - gibibytes(left);
        log_line(log, LOG_INFO, "loading took %.0f MiB of the GPU beyond the weights",
                 1024 * (taken - gibibytes(model_sizes(runtime->model).weights)));
    }
    return true;
}

/* A large tokenizer takes as long as a small model, so the two load side by side. A bad one stops
 * the weights, which may have had minutes to go. */
static bool load_weights_and_text(Start *start, Error *error)
{
    start->settings.load.abandon = start->abandoned;
    if (start->options->skip_text) {
        return load_weights(start, error);
    }
    pthread_t thread;
    errno = pthread_create(&thread, NULL, text_main, start);
    if (errno != 0) {
        return error_errno(error, "cannot start a thread to load the tokenizer");
    }
    bool loaded = load_weights(start, error);
    pthread_join(thread, NULL);
    if (start->text_failed) {
        *error = start->text_error;
        return false;
    }
    return loaded;
}

/* All that results depend on, besides a request's tokens and their row types. */
static Digest results_identity(const Runtime *runtime)
{
    Digest device = device_identity(runtime->device);
    return digest_extend(model_identity(runtime->model), &device, sizeof device);
}

static PoolFacts pool_facts(const Start *start)
{
    const Runtime *runtime = start->runtime;
    ModelSizes sizes = model_sizes(runtime->model);
    Ram host = ram_measure("");
    host.available -= MIN(host.available, sizes.on_host);
    return (PoolFacts){
        .host = host,
        .device = runtime->device->kind,
        .before = start->memory_before,
        .now = runtime->device->methods->memory(runtime->device),
        .page_bytes = sizes.page,
        .slot_bytes = sizes.slot,
        .max_num_seqs = runtime->max_num_seqs,
        .max_model_len = runtime->max_model_len,
    };
}

static void choose_limits(Start *start)
{
    Runtime *runtime = start->runtime;
    PoolFacts facts = pool_facts(start);
    runtime->max_num_seqs = settings_max_num_seqs(start->options, &facts);
    facts.max_num_seqs = runtime->max_num_seqs;
    runtime->max_num_batched_tokens = settings_max_num_batched_tokens(start->options, &facts);
    start->cache = (CacheOptions){
        .snapshot_pages = (int)DIVIDE_UP(facts.slot_bytes, facts.page_bytes),
        .disabled = start->options->no_prefix_caching,
        .identity = results_identity(runtime),
    };
    start->limits = scheduler_limits(runtime->max_num_seqs, runtime->max_num_batched_tokens,
                                     runtime->max_model_len, &start->cache);
    runtime->speculation =
        settings_speculation(&start->settings.drafts, model_drafts(runtime->model));
    runtime->speculation.has_costly_probes = model_drafts_in_blocks(runtime->model);
    start->limits = scheduler_limits_with_drafts(start->limits, runtime->speculation.most);
    ImageRules images = start_image_rules(start);
    start->limits = scheduler_limits_with_images(start->limits, &images);
    if (runtime->speculation.source == DRAFTS_FROM_REPEATS) {
        log_line(&start->options->log, LOG_INFO, "speculation: ngram, up to %d drafts a step",
                 runtime->speculation.most);
    }
}

static bool make_slots(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    size_t bytes = runtime->max_num_seqs * model_sizes(runtime->model).slot;
    if (bytes == 0) {
        return true;
    }
    runtime->slots = runtime->device->methods->allocate(runtime->device, bytes, error);
    if (!runtime->slots) {
        return error_prefix(error,
                            "cannot allocate %.2f GiB for the recurrent state of --max-num-seqs "
                            "%d; try less",
                            gibibytes(bytes), runtime->max_num_seqs);
    }
    log_line(&start->options->log, LOG_INFO, "recurrent state: %.2f GiB for %d sequence%s",
             gibibytes(bytes), runtime->max_num_seqs, runtime->max_num_seqs == 1 ? "" : "s");
    return true;
}

/* Takes all that the largest step needs, so that the pool can have the rest. */
static bool plan_steps(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    Device *device = runtime->device;
    choose_limits(start);
    if (model_reserve(runtime->model, start->limits, error) &&
        device->methods->plan(device, model_program(runtime->model), start->limits, error)) {
        return true;
    }
    if (error->kind == ERROR_SYSTEM) {
        error_prefix(error,
                     "cannot make room for steps of --max-num-batched-tokens %d and "
                     "--max-num-seqs %d; try less",
                     runtime->max_num_batched_tokens, runtime->max_num_seqs);
    }
    return false;
}

/* All that comes before the pool. */
static bool make_working_memory(Start *start, Error *error)
{
    if (!plan_steps(start, error) || !make_slots(start, error)) {
        return false;
    }
    PoolFacts facts = pool_facts(start);
    return start_make_tower_room(start, &facts, error);
}

/* They are on by default, so users may not know that they take from a context that has been cut. */
static void name_optional_parts(const Start *start)
{
    const Runtime *runtime = start->runtime;
    const Log *log = &start->options->log;
    if (runtime->speculation.source == DRAFTS_FROM_DEVICE) {
        log_line(log, LOG_WARNING, "the context would be longer with --no-speculation");
    }
    if (model_tower(runtime->model) && runtime->device->kind == DEVICE_CUDA) {
        log_line(log, LOG_WARNING, "the context may be longer with --language-model-only");
    }
}

static bool make_pool(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    Device *device = runtime->device;
    PoolFacts facts = pool_facts(start);
    PoolSize size;
    if (!settings_pool_size(start->options, &facts, &size, error)) {
        return false;
    }
    if (size.max_model_len < facts.max_model_len) {
        name_optional_parts(start);
    }
    start->cache.page_count = size.page_count;
    start->cache.max_idle_pages = size.max_idle_pages;
    runtime->page_count = size.page_count;
    runtime->max_model_len = size.max_model_len;
    size_t bytes = size.page_count * facts.page_bytes;
    runtime->pool = device->methods->allocate(device, bytes, error);
    if (!runtime->pool) {
        return error_prefix(error, "cannot allocate the cache; try less --kv-cache-memory-bytes");
    }
    model_bind_state(runtime->model, runtime->pool, runtime->slots);
    log_line(&start->options->log, LOG_INFO,
             "cache: %zu tokens in %.2f GiB, for up to %d sequence%s of up to %d tokens",
             (size_t)size.page_count * PAGE_TOKENS, gibibytes(bytes), runtime->max_num_seqs,
             runtime->max_num_seqs == 1 ? "" : "s", runtime->max_model_len);
    return true;
}

bool start_make_tiers(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    const RuntimeOptions *options = start->options;
    CacheOptions *cache = &start->cache;
    PoolFacts facts = pool_facts(start);
    if (!settings_ram_pages(options, &facts, &cache->ram_pages, error)) {
        return false;
    }
    runtime->ram_page_count = cache->ram_pages;
    runtime->caches_prefixes = !cache->disabled;
    if (cache->ram_pages > 0) {
        log_line(&options->log, LOG_INFO, "cache in RAM: up to %zu tokens in %.2f GiB",
                 (size_t)cache->ram_pages * PAGE_TOKENS,
                 gibibytes(cache->ram_pages * backing_block_bytes(facts.page_bytes)));
    }
    if (!options->cache_dir) {
        return true;
    }
    DiskOptions disk = {
        .folder = options->cache_dir,
        .max_bytes = options->cache_disk,
        .identity = cache->identity,
        .arithmetic = device_arithmetic(runtime->device),
        .page_bytes = facts.page_bytes,
        .snapshot_bytes = facts.slot_bytes,
        .log = options->log,
    };
    runtime->disk = disk_open(&disk, error);
    if (!runtime->disk) {
        return false;
    }
    answer_notes_connect(runtime->answers, runtime->disk);
    cache->has_disk = true;
    cache->writes_on_evict = start->settings.writes_on_evict;
    return true;
}

/* The tokenizer's end token counts too: many configs list only the end of a document. */
static void read_end_tokens(const Runtime *runtime, RequestRules *rules)
{
    static_assert(MODEL_MAX_END_TOKENS + 1 <= RULES_MAX_END_TOKENS, "room for the tokenizer's");
    const Tokens *listed = &model_info(runtime->model)->end_tokens;
    Tokens tokens = {0};
    tokens_append(&tokens, listed->ids, listed->count);
    if (runtime->chat_template) {
        chat_template_find_end_tokens(runtime->chat_template, runtime->tokenizer, &tokens);
    }
    for (size_t i = 0; i < MIN(tokens.count, (size_t)RULES_MAX_END_TOKENS); i++) {
        if (tokens.ids[i] < rules->vocabulary) {
            rules->end_tokens[rules->end_token_count++] = tokens.ids[i];
        }
    }
    tokens_free(&tokens);
}

EngineOptions start_engine_options(const Start *start)
{
    const Runtime *runtime = start->runtime;
    const ModelInfo *info = model_info(runtime->model);
    ModelSizes sizes = model_sizes(runtime->model);
    EngineOptions options = {
        .device = runtime->device,
        .limits = start->limits,
        .cache = start->cache,
        .places = {runtime->pool, runtime->slots, .page_bytes = sizes.page,
                   .slot_bytes = sizes.slot},
        .disk = runtime->disk,
        .fairness = start->settings.fairness,
        .speculation = runtime->speculation,
        .rules.vocabulary = info->vocabulary,
        .rules.max_model_len = runtime->max_model_len,
        .rules.sampling.temperature = start->sampling.temperature,
        .rules.sampling.top_k = start->sampling.top_k,
        .rules.sampling.top_p = start->sampling.top_p,
        .rules.sampling.min_p = start->sampling.min_p,
        .rules.sampling.repetition_penalty = start->sampling.repetition_penalty,
        .rules.default_max_tokens = start->sampling.max_tokens,
        .rules.images = runtime->sight.takes_images ? start_image_rules(start) : (ImageRules){0},
        .observer = start->options->observer,
        .log = start->options->log,
    };
    read_end_tokens(runtime, &options.rules);
    return options;
}

static bool choose_sampling(Start *start, Error *error)
{
    const RuntimeOptions *options = start->options;
    start->sampling = model_info(start->runtime->model)->sampling;
    return generation_choose(options->generation_config, &start->sampling, error) &&
           generation_override(options->generation_overrides, &options->log, &start->sampling,
                               error);
}

bool start_load(Start *start, Error *error)
{
    Runtime *runtime = start->runtime;
    runtime->model = model_open_with(runtime->folder, start->options->hf_overrides, error);
    return runtime->model && choose_sampling(start, error) &&
           settings_model_len(start->options, model_info(runtime->model), &runtime->max_model_len,
                              error) &&
           load_weights_and_text(start, error);
}

bool start_divide_memory(Start *start, Error *error)
{
    return make_working_memory(start, error) && make_pool(start, error);
}

bool runtime_rehearse(const RuntimeOptions *options, Runtime *runtime, Error *misfit, Error *error)
{
    assert(runtime->folder && runtime->device->hollow);
    atomic_bool abandoned = false;
    Start start = {.options = options, .runtime = runtime, .abandoned = &abandoned};
    if (!settings_read(options, &start.settings, error)) {
        return false;
    }
    start_choose_drafter(&start); /* and download none */
    if (!start_load(&start, error) || !make_working_memory(&start, error)) {
        return false;
    }
    if (!make_pool(&start, misfit)) {
        runtime->page_count = 0;
    }
    return true;
}

void runtime_close_model(Runtime *runtime)
{
    if (runtime->pool) {
        runtime->device->methods->release(runtime->device, runtime->pool);
    }
    if (runtime->slots) {
        runtime->device->methods->release(runtime->device, runtime->slots);
    }
    model_close(runtime->model);
    device_close(runtime->device);
}
