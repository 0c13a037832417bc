#include "tools/eval/eval.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "tools/eval/scorer.h"
#include "tools/eval/spool.h"
#include "tools/eval/subject.h"

#define QUIET_SECONDS 10.0

typedef struct {
    Subject subject;
    const char *role; /* for people */
    EvalScore *score;
    double logprob_sum;
    size_t scored;
    float *logits; /* [SCORER_MAX_ROWS][its vocabulary]; NULL without a comparison */
} Side;

typedef struct {
    Side test;
    Side reference;
    const Log *log;
    double logged_at;

    /* For a comparison. */
    Spool spool;
    ThreadPool *pool;
    Divergence *divergences; /* one for each scored token */
} Evaluation;

/* From `first` up to `end`. */
typedef struct {
    size_t first;
    size_t end;
} Windows;

/* ---- Comparing logits ---- */

/* Models with one tokenizer may pad their heads differently. What only one has is no token. */
static void compare_row(void *context, int row, int thread)
{
    (void)thread;
    const Evaluation *evaluation = context;
    const Side *test = &evaluation->test;
    const Side *reference = &evaluation->reference;
    evaluation->divergences[test->scored + (size_t)row] =
        divergence_of(reference->logits + (size_t)row * reference->subject.vocabulary,
                      test->logits + (size_t)row * test->subject.vocabulary,
                      MIN(reference->subject.vocabulary, test->subject.vocabulary));
}

/* The reference's go to the spool, and the model's meet them there. */
static bool pass_on_logits(Evaluation *evaluation, const Side *side, int rows, Error *error)
{
    const Side *reference = &evaluation->reference;
    size_t count = (size_t)rows * reference->subject.vocabulary;
    if (side == reference) {
        return spool_write(&evaluation->spool, reference->logits, count, error);
    }
    if (!spool_read(&evaluation->spool, reference->logits, count, error)) {
        return false;
    }
    thread_pool_run(evaluation->pool, rows, compare_row, evaluation);
    for (int row = 0; row < rows; row++) {
        if (!isfinite(evaluation->divergences[side->scored + (size_t)row].kl)) {
            return error_set(error, ERROR_INVALID,
                             "its logits or the reference's are not finite: check the weights");
        }
    }
    return true;
}

/* ---- Reading the text ---- */

static void show_progress(Evaluation *evaluation, const Side *side)
{
    double now = clock_seconds();
    if (now - evaluation->logged_at >= QUIET_SECONDS) {
        evaluation->logged_at = now;
        log_line(evaluation->log, LOG_INFO, "%s: %zu of %zu tokens", side->role, side->scored,
                 corpus_scored_tokens(&side->subject.corpus));
    }
}

static bool read_window(Evaluation *evaluation, Side *side, Scorer *scorer, Tokens window,
                        Error *error)
{
    int rows = (int)window.count - 1;
    for (int first = 0; first < rows; first += scorer->step_rows) {
        Span span = {window.ids, first, MIN(scorer->step_rows, rows - first)};
        if (!scorer_read(scorer, span, &side->logprob_sum, error)) {
            return false;
        }
        if (side->logits && (!model_read_logits(scorer->model, span.count, side->logits, error) ||
                             !pass_on_logits(evaluation, side, span.count, error))) {
            return false;
        }
        side->scored += (size_t)span.count;
        show_progress(evaluation, side);
    }
    return true;
}

/* Loads the side's model, and lets go of it again. */
static bool take_turn(Evaluation *evaluation, Side *side, Windows windows, Error *error)
{
    const Subject *subject = &side->subject;
    ScorerOptions options = {
        .folder = subject->folder,
        .hf_overrides = subject->options.hf_overrides,
        .settings = &subject->settings,
        .window = subject->corpus.window,
        .max_num_batched_tokens = subject->options.max_num_batched_tokens,
    };
    Scorer scorer = {0};
    bool ok = scorer_open(&scorer, &options, error);
    for (size_t index = windows.first; ok && index < windows.end; index++) {
        ok = read_window(evaluation, side, &scorer, corpus_window(&subject->corpus, index), error);
    }
    if (ok) {
        side->score->model = subject->options.model;
        side->score->quantization = subject->options.quantization;
        side->score->perplexity = exp(-side->logprob_sum / (double)side->scored);
        snprintf(side->score->device, sizeof side->score->device, "%s", scorer.device->name);
    }
    scorer_close(&scorer);
    return ok || error_prefix(error, "the %s", side->role);
}

static bool compare(Evaluation *evaluation, DivergenceSummary *summary, Error *error)
{
    Side *test = &evaluation->test;
    Side *reference = &evaluation->reference;
    const Corpus *corpus = &test->subject.corpus;
    Spool *spool = &evaluation->spool;
    size_t window_bytes =
        (size_t)(corpus->window - 1) * reference->subject.vocabulary * sizeof(float);
    evaluation->pool = thread_pool_create(test->subject.options.threads, error);
    if (!evaluation->pool || !spool_open(spool, window_bytes, error)) {
        return false;
    }
    test->logits = memory_new((size_t)SCORER_MAX_ROWS * test->subject.vocabulary, sizeof(float));
    reference->logits =
        memory_new((size_t)SCORER_MAX_ROWS * reference->subject.vocabulary, sizeof(float));
    evaluation->divergences = memory_new(corpus_scored_tokens(corpus), sizeof(Divergence));

    size_t total = corpus_windows(corpus);
    size_t at_once = spool->capacity / window_bytes;
    if (at_once < total) {
        log_line(evaluation->log, LOG_INFO,
                 "the models take %zu turns each, as %s has room for %zu of the %zu windows",
                 DIVIDE_UP(total, at_once), spool->folder, at_once, total);
    }
    for (size_t first = 0; first < total; first += at_once) {
        Windows windows = {first, MIN(first + at_once, total)};
        if (!spool_rewind(spool, error) || !take_turn(evaluation, reference, windows, error) ||
            !spool_rewind(spool, error) || !take_turn(evaluation, test, windows, error)) {
            return false;
        }
    }
    *summary = divergence_summarize(evaluation->divergences, test->scored);
    return true;
}

/* ---- Setting up ---- */

/* The reference shares the machine with the model, and nothing that chooses weights or arithmetic.
 * So this names what it keeps, and a new option is the model's alone. */
static RuntimeOptions reference_options(const RuntimeOptions *options, const EvalPlan *plan)
{
    bool is_same = !plan->reference || strcmp(plan->reference, options->model) == 0;
    bool leaves_gpu = plan->reference_dtype && strcmp(plan->reference_dtype, "float32") == 0 &&
                      options->device && strcmp(options->device, "cuda") == 0;
    return (RuntimeOptions){
        .model = is_same ? options->model : plan->reference,
        .revision = is_same ? options->revision : NULL,
        .hf_overrides = is_same ? options->hf_overrides : NULL,
        .load_format = is_same ? options->load_format : NULL,
        .quantization = plan->reference_quantization,
        .dtype = plan->reference_dtype,
        .prefill_activations = plan->reference_prefill_activations,
        .device = leaves_gpu ? "cpu" : options->device,
        .threads = options->threads,
        .max_num_batched_tokens = options->max_num_batched_tokens,
        .embeddings_on_host = options->embeddings_on_host,
        .log = options->log,
    };
}

static bool open_subjects(Evaluation *evaluation, const RuntimeOptions *options,
                          const EvalReport *report, Error *error)
{
    const EvalPlan *plan = &report->plan;
    Subject *test = &evaluation->test.subject;
    Subject *reference = &evaluation->reference.subject;
    Buffer text = {0};
    CorpusRequest request = {.text = &text, .window = plan->window, .max_tokens = plan->max_tokens};
    bool ok =
        corpus_read_text(plan->text, &text, error) && subject_open(test, options, &request, error);
    if (ok && report->has_reference) {
        RuntimeOptions other = reference_options(options, plan);
        ok = subject_open(reference, &other, &request, error)
                 ? subjects_match(test, reference, error)
                 : error_prefix(error, "the reference");
    }
    buffer_free(&text);
    return ok;
}

static void close_evaluation(Evaluation *evaluation)
{
    subject_close(&evaluation->test.subject);
    subject_close(&evaluation->reference.subject);
    free(evaluation->test.logits);
    free(evaluation->reference.logits);
    free(evaluation->divergences);
    spool_close(&evaluation->spool);
    thread_pool_destroy(evaluation->pool);
}

bool eval_run(const RuntimeOptions *options, const EvalPlan *plan, EvalReport *report, Error *error)
{
    assert(plan->text && plan->window > 1);
    *report = (EvalReport){
        .plan = *plan,
        .has_reference = plan->reference || plan->reference_quantization || plan->reference_dtype ||
                         plan->reference_prefill_activations,
    };
    Evaluation evaluation = {
        .test = {.role = "model", .score = &report->test},
        .reference = {.role = "reference", .score = &report->reference},
        .log = &options->log,
        .logged_at = clock_seconds(),
    };
    bool ok = open_subjects(&evaluation, options, report, error);
    if (ok) {
        report->windows = corpus_windows(&evaluation.test.subject.corpus);
        report->scored_tokens = corpus_scored_tokens(&evaluation.test.subject.corpus);
        ok = report->has_reference
                 ? compare(&evaluation, &report->divergence, error)
                 : take_turn(&evaluation, &evaluation.test, (Windows){0, report->windows}, error);
    }
    close_evaluation(&evaluation);
    return ok;
}
