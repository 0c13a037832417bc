/* /metrics. What vLLM has too goes by its name, so that its dashboards work. */
#include <stdio.h>

#include "server/metrics.h"

static void gauge(Exposition *out, const char *name, const char *help, double value)
{
    expose_metric(out, name, "gauge", help);
    expose_sample(out, NULL, NULL, value);
}

static void counter(Exposition *out, const char *name, const char *help, uint64_t value)
{
    expose_metric(out, name, "counter", help);
    expose_sample(out, NULL, NULL, (double)value);
}

static void write_speculation(Exposition *out, const EngineStatistics *engine)
{
    counter(out, "vllm:spec_decode_num_drafts_total",
            "Times that a step checked a request's drafts.", engine->drafted_runs);
    counter(out, "vllm:spec_decode_num_draft_tokens_total", "Drafts that were checked.",
            engine->drafts);
    uint64_t accepted = 0;
    expose_metric(out, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "counter",
                  "Drafts that were right, by their place among a step's.");
    for (int place = 0; place < STEP_MAX_DRAFTS; place++) {
        char label[16];
        snprintf(label, sizeof label, "%d", place);
        expose_sample(out, "position", label, (double)engine->accepted_drafts[place]);
        accepted += engine->accepted_drafts[place];
    }
    counter(out, "vllm:spec_decode_num_accepted_tokens_total", "Drafts that were right.", accepted);
}

static void write_queue(Exposition *out, const ReplicaMetrics *metrics,
                        const EngineStatistics *engine, const int *states)
{
    int deferred = MIN(states[STATE_AWAITS_PREFIX] + states[STATE_AWAITS_DISK], engine->waiting);
    gauge(out, "vllm:num_requests_running", "Requests that have a slot.", engine->running);
    gauge(out, "vllm:num_requests_waiting", "Requests in the queue.", engine->waiting);
    expose_metric(out, "vllm:num_requests_waiting_by_reason", "gauge",
                  "Those that wait for room, and those that wait for a checkpoint.");
    expose_sample(out, "reason", "capacity", engine->waiting - deferred);
    expose_sample(out, "reason", "deferred", deferred);
    counter(out, "vllm:num_preemptions_total", "Requests that gave up their pages.",
            engine->preemptions);
    write_speculation(out, engine);

    expose_metric(out, "vllm:request_success_total", "counter", "Choices that have ended.");
    expose_sample(out, "finished_reason", "stop", (double)metrics->finishes[FINISH_STOP]);
    expose_sample(out, "finished_reason", "length", (double)metrics->finishes[FINISH_LENGTH]);
    expose_sample(out, "finished_reason", "abort", (double)metrics->finishes[FINISH_CANCELLED]);
    expose_sample(out, "finished_reason", "error", (double)metrics->finishes[FINISH_ERROR]);
}

static void write_tokens(Exposition *out, const ReplicaMetrics *metrics)
{
    const uint64_t *prompt = metrics->prompt_tokens;
    uint64_t not_in_pool = prompt[SOURCE_COMPUTED] + prompt[SOURCE_TIERS];
    uint64_t all = not_in_pool + prompt[SOURCE_POOL];
    counter(out, "vllm:generation_tokens_total", "Tokens sampled.", metrics->generated_tokens);
    counter(out, "vllm:prompt_tokens_total", "Tokens of prompts, cached ones included.", all);
    expose_metric(out, "vllm:prompt_tokens_by_source_total", "counter",
                  "Those computed, those found in the pool, and those from RAM or the disk.");
    expose_sample(out, "source", "local_compute", (double)prompt[SOURCE_COMPUTED]);
    expose_sample(out, "source", "local_cache_hit", (double)prompt[SOURCE_POOL]);
    expose_sample(out, "source", "external_kv_transfer", (double)prompt[SOURCE_TIERS]);
    counter(out, "vllm:prefix_cache_queries_total", "Tokens looked for in the pool.", all);
    counter(out, "vllm:prefix_cache_hits_total", "Tokens found there.", prompt[SOURCE_POOL]);
    counter(out, "vllm:external_prefix_cache_queries_total", "Tokens that the pool lacked.",
            not_in_pool);
    counter(out, "vllm:external_prefix_cache_hits_total", "Tokens found in RAM or on the disk.",
            prompt[SOURCE_TIERS]);
}

static void write_steps(Exposition *out, const EngineStatistics *engine)
{
    /* vLLM has a histogram here, whose name Prometheus's own rules forbid. */
    expose_metric(out, "vllm:iteration_tokens_total_sum", "untyped", "Rows in all steps.");
    expose_sample(out, NULL, NULL, (double)(engine->generated_rows + engine->prompt_rows));
    expose_metric(out, "vllm:iteration_tokens_total_count", "untyped", "Steps.");
    expose_sample(out, NULL, NULL, (double)engine->steps);
    expose_metric(out, "vllm:scheduler_compute_seconds_total", "counter",
                  "The time of the steps during which prompts and streams competed.");
    expose_sample(out, "class", "prefill", engine->contended_prefill_seconds);
    expose_sample(out, "class", "decode", engine->contended_decode_seconds);
    expose_metric(out, "vllm:engine_sleep_state", "gauge", "The engine never sleeps.");
    expose_sample(out, "sleep_state", "awake", 1);
}

static void add_number(Buffer *labels, const char *name, size_t number)
{
    char text[32];
    snprintf(text, sizeof text, "%zu", number);
    labels_add(labels, name, text);
}

static void write_pool(Exposition *out, const Runtime *runtime, int index,
                       const EngineStatistics *engine)
{
    size_t pages = (size_t)runtime_replica(runtime, index)->page_count;
    gauge(out, "vllm:kv_cache_usage_perc", "The share of the pool that requests hold, from 0 to 1.",
          engine->used_pages / (double)pages);
    Buffer labels = {0};
    buffer_append_text(&labels, out->labels);
    add_number(&labels, "block_size", PAGE_TOKENS);
    add_number(&labels, "num_gpu_blocks", pages);
    add_number(&labels, "kv_cache_size_tokens", pages * PAGE_TOKENS);
    labels_add(&labels, "enable_prefix_caching", runtime->caches_prefixes ? "True" : "False");
    const char *usual = out->labels;
    out->labels = labels.data;
    gauge(out, "vllm:cache_config_info", "The pool's size.", 1);
    out->labels = usual;
    buffer_free(&labels);
}

/* What the replicas share counts as the first one's, so that sums over them are right. */
static void write_tiers(Exposition *out, const Runtime *runtime, int index,
                        const EngineStatistics *engine)
{
    size_t page = model_sizes(runtime->model).page;
    size_t block = backing_block_bytes(page);
    DiskUsage disk = runtime->disk ? disk_usage(runtime->disk) : (DiskUsage){0};
    const struct {
        const char *name;
        size_t used;
        size_t size;
    } tiers[] = {
        {"pool", (engine->used_pages + engine->idle_pages) * page,
         runtime_replica(runtime, index)->page_count * page},
        {"ram", engine->ram_pages * block, runtime->ram_page_count * block},
        {"disk", disk.bytes, disk.max_bytes},
    };
    size_t count = index == 0 ? COUNT_OF(tiers) : 1;
    expose_metric(out, "nybble_cache_used_bytes", "gauge", "What requests and checkpoints fill.");
    for (size_t i = 0; i < count && tiers[i].size > 0; i++) {
        expose_sample(out, "tier", tiers[i].name, (double)tiers[i].used);
    }
    expose_metric(out, "nybble_cache_size_bytes", "gauge", "The most that they may fill.");
    for (size_t i = 0; i < count && tiers[i].size > 0; i++) {
        expose_sample(out, "tier", tiers[i].name, (double)tiers[i].size);
    }
    const TierStatistics *counts = &engine->tiers;
    counter(out, "nybble_cache_restores_total", "Checkpoints copied from RAM to the pool.",
            counts->restores);
    counter(out, "nybble_cache_disk_reads_total", "Checkpoints read.", counts->disk_reads);
    counter(out, "nybble_cache_disk_writes_total", "Checkpoints written.", counts->disk_writes);
    counter(out, "nybble_cache_disk_timeouts_total", "Requests that gave up on the disk.",
            counts->disk_timeouts);
    counter(out, "nybble_cache_dropped_total", "Checkpoints that did not reach RAM.",
            counts->dropped);
}

static void write_http(Exposition *out, const Metrics *metrics)
{
    static const char *const CLASSES[STATUS_CLASSES] = {"cancelled", NULL,  "2xx",
                                                        NULL,        "4xx", "5xx"};
    gauge(out, "nybble_http_requests_open", "HTTP requests under way, but for this one.",
          (double)MAX(metrics->open_calls, 1) - 1);
    expose_metric(out, "nybble_http_requests_total", "counter", "HTTP requests that have ended.");
    for (int i = 0; i < STATUS_CLASSES; i++) {
        if (CLASSES[i]) {
            expose_sample(out, "status", CLASSES[i], (double)metrics->replies[i]);
        }
    }
}

static void write_replica(Exposition *out, const Service *service, int index)
{
    const Runtime *runtime = service->metrics->runtime;
    const ReplicaMetrics *metrics = &service->metrics->replicas[index];
    EngineStatistics engine = engine_replica_statistics(runtime->engine, index);
    int states[REQUEST_STATE_COUNT];
    engine_count_states(runtime->engine, index, states);
    Buffer labels = {0};
    add_number(&labels, "engine", (size_t)index);
    labels_add(&labels, "model_name", service->names[0]);
    out->labels = labels.data;
    write_queue(out, metrics, &engine, states);
    write_tokens(out, metrics);
    write_steps(out, &engine);
    write_pool(out, runtime, index, &engine);
    metrics_expose_histograms(metrics, out);
    write_tiers(out, runtime, index, &engine);
    if (index == 0) {
        write_http(out, service->metrics);
    }
    out->labels = "";
    buffer_free(&labels);
}

bool answer_metrics(const Service *service, const Json *body, Buffer *text, Error *error)
{
    (void)body;
    (void)error;
    Exposition out = {.labels = ""};
    for (int i = 0; i < service->metrics->runtime->replica_count; i++) {
        write_replica(&out, service, i);
    }
    gauge(&out, "process_start_time_seconds", "When the server became ready, as Unix time.",
          (double)service->started);
    exposition_finish(&out, text);
    return true;
}
