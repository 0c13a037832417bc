#include "tools/bench/bench.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"

enum {
    WARM_UP_PROMPT = 256,
    WARM_UP_TOKENS = 16,
    /* Of prompts, in all runs together. A few cores need minutes for that, even on a small model.
     */
    LONG_CPU_PLAN_TOKENS = 50000,
};

static Batch decode_batch(const BenchPlan *plan, size_t index)
{
    return (Batch){plan->concurrency[index], plan->context, plan->decode_tokens};
}

static Batch prefill_batch(const BenchPlan *plan, size_t index)
{
    return (Batch){.streams = 1, .prompt_tokens = plan->prefill[index]};
}

static bool run_repeats(Target *target, Batch batch, int repeats, BenchCase *result, Error *error)
{
    bool decodes = batch.timed_steps > 0;
    for (int i = 0; i < repeats; i++) {
        BenchRun *run = &result->runs[i];
        if (!target->methods->run_batch(target, batch, run, error)) {
            return false;
        }
        double tokens = decodes ? (double)batch.streams * batch.timed_steps : run->prompt_tokens;
        tokens += (double)run->accepted_drafts;
        log_line(target->log, LOG_INFO, "%s %d, run %d of %d: %.1f tok/s",
                 decodes ? "decode at concurrency" : "prefill of", result->size, i + 1, repeats,
                 tokens / run->seconds);
    }
    return true;
}

static bool run_case(Target *target, Batch batch, int repeats, BenchCase *result, Error *error)
{
    result->size = batch.timed_steps > 0 ? batch.streams : batch.prompt_tokens;
    result->runs = memory_new(repeats, sizeof *result->runs);
    return (target->methods->check_batch(target, batch, error) &&
            run_repeats(target, batch, repeats, result, error)) ||
           obstacle_take(error, &result->skipped);
}

/* Takes the costs of a first step: faults, clocks that ramp up, kernels that load on first use. */
static bool warm_up(Target *target, Error *error)
{
    Batch batch = {.streams = 1, .prompt_tokens = WARM_UP_PROMPT, .timed_steps = WARM_UP_TOKENS};
    if (target->context > 0) {
        batch.prompt_tokens = MIN(WARM_UP_PROMPT, target->context - batch_answer_tokens(batch));
    }
    BenchRun ignored;
    return batch.prompt_tokens < 1 || target->methods->run_batch(target, batch, &ignored, error) ||
           obstacle_take(error, NULL);
}

/* The best of several tries stands, so that a disturbed one cannot flatter the shares. */
static bool measure_bandwidth(BenchReport *report, Error *error)
{
    const Runtime *runtime = report->target->runtime;
    if (!runtime) {
        return true;
    }
    double bandwidth = 0.0;
    engine_wait_idle(runtime->engine);
    bool ok = runtime->device->methods->measure_bandwidth(runtime->device, &bandwidth, error);
    report->bandwidth = MAX(report->bandwidth, bandwidth);
    return ok;
}

static int64_t prompt_tokens_to_read(const Target *target, Batch batch)
{
    Error obstacle = {0};
    bool fits = target->methods->check_batch(target, batch, &obstacle);
    return fits ? (int64_t)batch.streams * batch.prompt_tokens : 0;
}

/* The default plan is made for a GPU. */
static void warn_of_long_plan(const Target *target, const BenchPlan *plan)
{
    int64_t tokens = 0;
    for (size_t i = 0; i < plan->concurrency_count; i++) {
        tokens += plan->repeats * prompt_tokens_to_read(target, decode_batch(plan, i));
    }
    for (size_t i = 0; i < plan->prefill_count; i++) {
        tokens += plan->repeats * prompt_tokens_to_read(target, prefill_batch(plan, i));
    }
    if (target->runtime->device->kind != DEVICE_CUDA && tokens >= LONG_CPU_PLAN_TOKENS) {
        log_line(target->log, LOG_WARNING,
                 "these runs read %" PRId64 " prompt tokens, which can take a CPU hours; for a "
                 "first look, pass --concurrency 1 --prefill 512",
                 tokens);
    }
}

static void describe_runtime(const Runtime *runtime, BenchReport *report)
{
    const ModelInfo *info = model_info(runtime->model);
    report->sizes = model_sizes(runtime->model);
    report->routed_layers = info->routed_layers;
    report->experts = info->experts;
    report->top_k = info->top_k;
}

bool bench_run(Target *target, const BenchPlan *plan, BenchReport *report, Error *error)
{
    *report = (BenchReport){
        .plan = *plan,
        .target = target,
        .decode = memory_new(plan->concurrency_count, sizeof *report->decode),
        .prefill = memory_new(plan->prefill_count, sizeof *report->prefill),
    };
    if (target->runtime) {
        describe_runtime(target->runtime, report);
        warn_of_long_plan(target, plan);
    }
    bool ok = warm_up(target, error) && measure_bandwidth(report, error);
    for (size_t i = 0; ok && i < plan->concurrency_count; i++) {
        ok = run_case(target, decode_batch(plan, i), plan->repeats, &report->decode[i], error);
    }
    ok = ok && measure_bandwidth(report, error);
    for (size_t i = 0; ok && i < plan->prefill_count; i++) {
        ok = run_case(target, prefill_batch(plan, i), plan->repeats, &report->prefill[i], error);
    }
    return ok;
}

static void free_cases(BenchCase *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        free(cases[i].skipped);
        free(cases[i].runs);
    }
    free(cases);
}

void bench_report_free(BenchReport *report)
{
    free_cases(report->decode, report->plan.concurrency_count);
    free_cases(report->prefill, report->plan.prefill_count);
}
