/* From timed runs to figures, as a table or as JSON. */
#include <math.h>

#include "model/traffic.h"
#include "tools/bench/bench.h"
#include "tools/bench/fields.h"

#define MEGA 1e6
#define GIGA 1e9
#define LABEL_WIDTH 11

/* ---- Figures ---- */

static BenchRun median_run(const BenchReport *report, const BenchCase *result)
{
    /* It is the fastest of those that are as slow as more than half of all runs. */
    int count = report->plan.repeats;
    BenchRun median = {.seconds = INFINITY};
    for (int i = 0; i < count; i++) {
        int no_slower = 0;
        for (int other = 0; other < count; other++) {
            no_slower += result->runs[other].seconds <= result->runs[i].seconds;
        }
        if (no_slower > count / 2 && result->runs[i].seconds < median.seconds) {
            median = result->runs[i];
        }
    }
    return median;
}

/* Of an average step. */
typedef struct {
    double seconds;
    double tokens_per_second; /* of all streams together */
    double drafts;            /* these two are of one stream */
    double accepted_drafts;

    /* Of an engine alone: the average of its replicas that have streams. */
    double weight_bytes;
    double cache_bytes; /* the rows that attention reads, and recurrent state */
    double bandwidth_share;
    double experts;         /* distinct ones that a routed layer used */
    double uniform_experts; /* how many that would be if each row chose its own at random */
} DecodeFigures;

static DecodeFigures decode_figures(const BenchReport *report, const BenchCase *result)
{
    BenchRun run = median_run(report, result);
    double steps = report->plan.decode_tokens;
    double context = (double)run.context_tokens / steps / result->size;
    DecodeFigures figures = {
        .seconds = run.seconds / steps,
        .tokens_per_second = (result->size * steps + (double)run.accepted_drafts) / run.seconds,
        .drafts = (double)run.drafts / steps / result->size,
        .accepted_drafts = (double)run.accepted_drafts / steps / result->size,
    };
    if (!report->target->runtime) {
        return figures;
    }
    int replicas = MIN(report->target->runtime->replica_count, result->size);
    double streams = (double)result->size / replicas;
    double routed = (double)run.routed_experts / steps / replicas;
    figures.weight_bytes =
        (double)report->sizes.always_read + routed * (double)report->sizes.expert;
    figures.cache_bytes = streams * model_state_read(&report->sizes, context);
    figures.bandwidth_share =
        (figures.weight_bytes + figures.cache_bytes) / figures.seconds / report->bandwidth;
    if (report->routed_layers > 0) {
        double unchosen = 1.0 - (double)report->top_k / report->experts;
        figures.experts = routed / report->routed_layers;
        figures.uniform_experts =
            report->experts * (1.0 - pow(unchosen, streams * (1 + figures.drafts)));
    }
    return figures;
}

static bool speculates(const BenchReport *report)
{
    return report->target->runtime && report->target->runtime->speculation.most > 0;
}

/* ---- The table ---- */

static void write_decode_table(const BenchReport *report, Buffer *text)
{
    bool is_engine = report->target->runtime;
    bool routes = report->routed_layers > 0;
    buffer_printf(text, "\ndecode: %d %s a stream, after %d\n", report->plan.decode_tokens,
                  speculates(report) ? "steps" : "tokens", report->plan.context);
    buffer_printf(text, "%8s %10s %10s %9s", "streams", "tok/s", "per stream",
                  is_engine ? "ms/step" : "ms/token");
    if (is_engine) {
        buffer_printf(text, " %11s %9s %10s", "weights MB", "cache MB", "bandwidth");
    }
    buffer_printf(text, "%s%s\n", routes ? "  experts/layer  if uniform" : "",
                  speculates(report) ? "   steps/s  drafts/step  accepted/step" : "");
    for (size_t i = 0; i < report->plan.concurrency_count; i++) {
        const BenchCase *result = &report->decode[i];
        if (result->skipped) {
            buffer_printf(text, "%8d   skipped: %s\n", result->size, result->skipped);
            continue;
        }
        DecodeFigures figures = decode_figures(report, result);
        buffer_printf(text, "%8d %10.1f %10.1f %9.3f", result->size, figures.tokens_per_second,
                      figures.tokens_per_second / result->size, 1e3 * figures.seconds);
        if (is_engine) {
            buffer_printf(text, " %11.1f %9.1f %9.1f%%", figures.weight_bytes / MEGA,
                          figures.cache_bytes / MEGA, 100.0 * figures.bandwidth_share);
        }
        if (routes) {
            buffer_printf(text, " %14.1f %11.1f", figures.experts, figures.uniform_experts);
        }
        if (speculates(report)) {
            buffer_printf(text, " %9.1f %12.2f %14.2f", 1.0 / figures.seconds, figures.drafts,
                          figures.accepted_drafts);
        }
        buffer_append_byte(text, '\n');
    }
}

static void write_prefill_table(const BenchReport *report, Buffer *text)
{
    buffer_printf(text, "\nprefill\n%8s %10s %18s\n", "tokens", "tok/s", "s to first token");
    for (size_t i = 0; i < report->plan.prefill_count; i++) {
        const BenchCase *result = &report->prefill[i];
        if (result->skipped) {
            buffer_printf(text, "%8d   skipped: %s\n", result->size, result->skipped);
        } else {
            BenchRun run = median_run(report, result);
            buffer_printf(text, "%8d %10.1f %18.3f\n", run.prompt_tokens,
                          run.prompt_tokens / run.seconds, run.seconds);
        }
    }
}

static void write_engine(const BenchReport *report, Buffer *text)
{
    const Target *target = report->target;
    buffer_printf(text, "model      %s\n", target->model);
    buffer_printf(text, "weights    %.2f GB%s, ready in %.1f s\n",
                  (double)report->sizes.weights / GIGA, target->dummy ? ", dummy" : "",
                  target->load_seconds);
    buffer_printf(text, "device     %s\n", target->runtime->device->name);
    if (target->runtime->replica_count > 1) {
        buffer_printf(text, "engines    %d; the device, bytes and bandwidth are those of one\n",
                      target->runtime->replica_count);
    }
    if (device_ranks(target->runtime->device) > 1) {
        Traffic traffic = model_traffic(target->runtime->model);
        buffer_printf(text, "exchanges  %d sums of %zu bytes and a join of %zu, for each row\n",
                      traffic.sums, traffic.sum_bytes, traffic.join_bytes);
    }
    buffer_printf(text, "bandwidth  %.1f GB/s, reading\n", report->bandwidth / GIGA);
}

void bench_write_table(const BenchReport *report, Buffer *text)
{
    if (report->target->runtime) {
        write_engine(report, text);
    } else {
        write_server(report->target, LABEL_WIDTH, text);
    }
    buffer_printf(text, "runs       %d of each case; the median is shown\n", report->plan.repeats);
    if (report->plan.concurrency_count > 0) {
        write_decode_table(report, text);
    }
    if (report->plan.prefill_count > 0) {
        write_prefill_table(report, text);
    }
}

/* ---- JSON ---- */

static void put_decode_figures(Json *object, const BenchReport *report, const BenchCase *result)
{
    DecodeFigures figures = decode_figures(report, result);
    put_number(object, "tokens_per_second", figures.tokens_per_second);
    put_number(object, "step_seconds", figures.seconds);
    if (!report->target->runtime) {
        return;
    }
    put_number(object, "step_weight_bytes", figures.weight_bytes);
    put_number(object, "step_cache_bytes", figures.cache_bytes);
    put_number(object, "bandwidth_share", figures.bandwidth_share);
    if (speculates(report)) {
        put_number(object, "steps_per_second", 1.0 / figures.seconds);
        put_number(object, "drafts_per_step", figures.drafts);
        put_number(object, "accepted_drafts_per_step", figures.accepted_drafts);
    }
    if (report->routed_layers > 0) {
        put_number(object, "experts_per_layer", figures.experts);
        put_number(object, "uniform_experts_per_layer", figures.uniform_experts);
    }
}

static void put_prefill_figures(Json *object, const BenchReport *report, const BenchCase *result)
{
    BenchRun run = median_run(report, result);
    put_number(object, "tokens_per_second", run.prompt_tokens / run.seconds);
    put_number(object, "first_token_seconds", run.seconds);
    if (!report->target->runtime) {
        put_count(object, "prompt_tokens", run.prompt_tokens);
    }
}

typedef struct {
    const BenchCase *cases;
    size_t count;
    const char *size_key;
    void (*put_figures)(Json *object, const BenchReport *report, const BenchCase *result);
} Section;

static Json *section_json(const BenchReport *report, Section section)
{
    Json *list = json_object_new_array();
    for (size_t i = 0; i < section.count; i++) {
        const BenchCase *result = &section.cases[i];
        Json *object = json_object_new_object();
        json_object_array_add(list, object);
        put_count(object, section.size_key, result->size);
        if (result->skipped) {
            put_text(object, "skipped", result->skipped);
            continue;
        }
        section.put_figures(object, report, result);
        Json *times = json_object_new_array();
        for (int run = 0; run < report->plan.repeats; run++) {
            json_object_array_add(times, json_object_new_double(result->runs[run].seconds));
        }
        json_object_object_add(object, "run_seconds", times);
    }
    return list;
}

void bench_write_json(const BenchReport *report, Buffer *text)
{
    const BenchPlan *plan = &report->plan;
    Json *object = start_report(report->target);
    if (report->target->runtime) {
        put_count(object, "weight_bytes", (int64_t)report->sizes.weights);
        put_number(object, "load_seconds", report->target->load_seconds);
        put_number(object, "read_bytes_per_second", report->bandwidth);
    }
    if (report->target->runtime && device_ranks(report->target->runtime->device) > 1) {
        Traffic traffic = model_traffic(report->target->runtime->model);
        put_count(object, "sums_per_step", traffic.sums);
        put_count(object, "sum_bytes_per_row", (int64_t)traffic.sum_bytes);
        put_count(object, "join_bytes_per_row", (int64_t)traffic.join_bytes);
    }
    put_count(object, "context", plan->context);
    put_count(object, "decode_tokens", plan->decode_tokens);
    Section decode = {report->decode, plan->concurrency_count, "concurrency", put_decode_figures};
    Section prefill = {report->prefill, plan->prefill_count, "tokens", put_prefill_figures};
    json_object_object_add(object, "decode", section_json(report, decode));
    json_object_object_add(object, "prefill", section_json(report, prefill));
    finish_report(object, text);
}
