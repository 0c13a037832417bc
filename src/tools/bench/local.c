/* The target that is an engine in this process. It times the engine's own steps. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "tools/bench/target.h"

/* One replica's part of a batch. */
typedef struct {
    int streams;
    int full_steps; /* in which they all decoded, and nothing else ran */
    double started_at;
} BatchPart;

/* What the engine's threads have seen of a batch. */
typedef struct {
    Batch batch;
    int answered; /* streams that have their first token, or never will */
    int ended;
    BatchPart parts[ENGINE_MAX_REPLICAS];
    BenchRun run; /* it takes as long as its slowest part */
} Watch;

typedef struct {
    Target target;
    RuntimeOptions options;
    double opened_at;
    uint64_t batch_streams; /* so far */
    pthread_cond_t changed;
    Watch watch; /* under the lock */
} Local;

/* ---- On the engine's thread ---- */

static bool all_timed(void *context)
{
    const Watch *watch = context;
    for (int i = 0; i < ENGINE_MAX_REPLICAS; i++) {
        const BatchPart *part = &watch->parts[i];
        if (part->streams > 0 && part->full_steps < UNTIMED_STEPS + watch->batch.timed_steps) {
            return watch->ended == watch->batch.streams;
        }
    }
    return true;
}

static void on_step(void *context, const StepReport *step)
{
    Local *local = context;
    double now = clock_seconds();
    pthread_mutex_lock(&local->target.lock);
    Watch *watch = &local->watch;
    BatchPart *part = &watch->parts[step->replica];
    int streams = step->generated_rows - step->drafts;
    if (part->streams > 0 && streams == part->streams && step->prompt_rows == 0) {
        part->full_steps++;
        if (part->full_steps <= UNTIMED_STEPS) {
            part->started_at = now;
        } else if (part->full_steps <= UNTIMED_STEPS + watch->batch.timed_steps) {
            watch->run.seconds = MAX(watch->run.seconds, now - part->started_at);
            watch->run.context_tokens += step->context_tokens;
            watch->run.routed_experts += step->routed_experts;
            watch->run.drafts += step->drafts;
            watch->run.accepted_drafts += step->accepted_drafts;
        }
        if (part->full_steps == UNTIMED_STEPS + watch->batch.timed_steps) {
            pthread_cond_signal(&local->changed);
        }
    }
    pthread_mutex_unlock(&local->target.lock);
}

static void take_token(Stream *stream, const Event *event)
{
    Progress *progress = &stream->progress;
    progress->last_token_at = clock_seconds();
    if (progress->generated++ == 0) {
        progress->first_token_at = progress->last_token_at;
    }
    progress->cached_tokens = event->cached_tokens;
    if (stream->goes_on) {
        stream->computed = (int)stream->tokens.count;
        tokens_push(&stream->tokens, event->token);
    }
}

static void on_event(void *context, const Event *event)
{
    Stream *stream = context;
    Local *local = (Local *)stream->target;
    pthread_mutex_lock(&local->target.lock);
    Progress before = stream->progress;
    if (event->kind == EVENT_TOKEN) {
        take_token(stream, event);
    } else {
        stream->progress.is_open = false;
    }
    if ((stream->changed && stream->changed(stream, &before)) || !stream->progress.is_open) {
        pthread_cond_signal(&local->changed);
    }
    pthread_mutex_unlock(&local->target.lock);
}

/* ---- Streams ---- */

static void extend(Target *target, Stream *stream, int count)
{
    int vocabulary = engine_rules(target->runtime->engine)->vocabulary;
    for (int i = 0; i < count; i++) {
        tokens_push(&stream->tokens, (int32_t)random_below(&target->random, vocabulary));
    }
}

/* Streams sample, as users' do: it is part of a step's cost, and it keeps them apart. They save
 * checkpoints as users' do too, but under a salt, so that nothing is found of a batch's stream, or
 * of an earlier run in a --cache-dir. The engine copies the prompt before a token can move it. */
static bool submit(Target *target, Stream *stream, int max_tokens, Error *error)
{
    const Local *local = (Local *)target;
    Engine *engine = target->runtime->engine;
    char *salt = string_format("%.9f %" PRIu64, local->opened_at, local->batch_streams);
    Request request = request_new(engine_rules(engine));
    request.prompt = stream->tokens.ids;
    request.prompt_length = stream->tokens.count;
    request.cache_salt = salt;
    request.max_tokens = max_tokens;
    request.ignore_eos = true;
    request.sampling = SAMPLING_NEUTRAL;
    request.has_seed = true;
    request.seed = random_next(&target->random);
    stream->target = target;
    stream->progress = (Progress){
        .is_open = true,
        .prompt_tokens = (int)request.prompt_length,
        .sent_at = clock_seconds(),
    };
    stream->request = engine_submit(engine, &request, (Listener){on_event, stream}, error);
    free(salt);
    if (!stream->request) {
        stream->progress.is_open = false;
    }
    return stream->request != 0;
}

static void cancel(Target *target, Stream *stream)
{
    if (stream->request) {
        engine_cancel(target->runtime->engine, stream->request);
    }
}

/* An engine that fails ends every request, so this always returns. */
static bool await(Target *target, Condition *holds, void *context, Error *error)
{
    Local *local = (Local *)target;
    pthread_mutex_lock(&target->lock);
    while (!holds(context)) {
        pthread_cond_wait(&local->changed, &target->lock);
    }
    pthread_mutex_unlock(&target->lock);
    return engine_healthy(target->runtime->engine, error);
}

/* ---- Batches ---- */

/* With drafts, enough that no stream ends in a timed step, if the context and the pool allow. */
static int answer_tokens(const Runtime *runtime, Batch batch)
{
    int most = batch.timed_steps > 0 ? runtime->speculation.most : 0;
    int pages = runtime->page_count / DIVIDE_UP(batch.streams, runtime->replica_count);
    int64_t room = MIN(runtime->max_model_len, (int64_t)pages * PAGE_TOKENS) - batch.prompt_tokens;
    int64_t enough = (int64_t)batch_answer_tokens(batch) * (1 + most) + 2 * most;
    return (int)MAX(MIN(enough, room), batch_answer_tokens(batch));
}

static bool check_part(const Target *target, const Runtime *runtime, Batch batch, Error *error)
{
    int64_t length = (int64_t)batch.prompt_tokens + batch_answer_tokens(batch);
    int64_t cached = batch.streams * ROUND_UP(length, PAGE_TOKENS);
    int64_t pool = (int64_t)runtime->page_count * PAGE_TOKENS;
    int positions = MIN(model_info(runtime->model)->max_positions, RUNTIME_MAX_MODEL_LEN);
    if (length > positions) {
        return obstacle_set(error, "needs %" PRId64 " positions, and the model has %d", length,
                            positions);
    }
    if (batch.streams > runtime->max_num_seqs) {
        return obstacle_set(error, "--max-num-seqs is %d", runtime->max_num_seqs);
    }
    if (batch.streams > runtime->max_num_batched_tokens) {
        return obstacle_set(error, "--max-num-batched-tokens is %d",
                            runtime->max_num_batched_tokens);
    }
    /* Without the flag, it is the pool that may have shortened the context. */
    if (target->options->max_model_len && length > runtime->max_model_len) {
        return obstacle_set(error, "needs %" PRId64 " positions, and --max-model-len is %d", length,
                            runtime->max_model_len);
    }
    return cached <= pool || obstacle_set(error,
                                          "needs a cache of %" PRId64 " tokens, not %" PRId64
                                          ": see --kv-cache-memory-bytes",
                                          cached, pool);
}

/* The replicas get equal parts, as streams have no prefix in common. */
static bool check_batch(const Target *target, Batch batch, Error *error)
{
    int replicas = target->runtime->replica_count;
    batch.streams = DIVIDE_UP(batch.streams, replicas);
    bool ok = true;
    for (int i = 0; ok && i < replicas; i++) {
        ok = check_part(target, runtime_replica(target->runtime, i), batch, error);
    }
    return ok;
}

static bool count_answer(Stream *stream, const Progress *before)
{
    Watch *watch = stream->context;
    watch->answered += before->generated == 0;
    watch->ended += !stream->progress.is_open;
    return before->generated == 0;
}

static bool all_answered(void *context)
{
    const Watch *watch = context;
    return watch->answered == watch->batch.streams;
}

/* No stream decodes until all have read their prompts, so every timed step holds them all. */
static bool run_streams(Local *local, Stream *streams, Error *error)
{
    Target *target = &local->target;
    Engine *engine = target->runtime->engine;
    Batch batch = local->watch.batch;
    engine_hold_decoding(engine, true);
    bool ok = true;
    for (int i = 0; ok && i < batch.streams; i++) {
        streams[i] = (Stream){.changed = count_answer, .context = &local->watch};
        extend(target, &streams[i], batch.prompt_tokens);
        ok = submit(target, &streams[i], answer_tokens(target->runtime, batch), error);
        local->batch_streams++;
        pthread_mutex_lock(&target->lock);
        local->watch.parts[engine_replica_of(engine, streams[i].request)].streams++;
        pthread_mutex_unlock(&target->lock);
    }
    ok = ok && await(target, all_answered, &local->watch, error);
    engine_hold_decoding(engine, false);
    if (ok && target->runtime->speculation.most > 0) {
        ok = await(target, all_timed, &local->watch, error);
        for (int i = 0; i < batch.streams; i++) {
            cancel(target, &streams[i]);
        }
    }
    engine_wait_idle(engine);
    return ok && engine_healthy(engine, error);
}

static bool run_batch(Target *target, Batch batch, BenchRun *run, Error *error)
{
    Local *local = (Local *)target;
    Watch *watch = &local->watch;
    *watch = (Watch){.batch = batch}; /* the engine is idle */
    Stream *streams = memory_new(batch.streams, sizeof *streams);
    bool ok = run_streams(local, streams, error);
    for (int i = 0; ok && i < target->runtime->replica_count; i++) {
        const BatchPart *part = &watch->parts[i];
        bool is_timed = part->streams == 0 || part->full_steps >= batch_answer_tokens(batch) - 1;
        assert(is_timed || target->runtime->speculation.most > 0);
        ok = is_timed ||
             obstacle_set(error, "drafts filled the context before all steps were timed");
    }
    *run = watch->run;
    run->prompt_tokens = batch.prompt_tokens;
    if (batch.timed_steps == 0) {
        run->seconds = streams->progress.first_token_at - streams->progress.sent_at;
    }
    for (int i = 0; i < batch.streams; i++) {
        stream_close(&streams[i]);
        assert(streams[i].progress.cached_tokens == 0);
    }
    free(streams);
    return ok;
}

static void close_local(Target *target)
{
    runtime_close(target->runtime);
    free(target->model);
    free(target);
}

static const TargetMethods METHODS = {
    .check_batch = check_batch,
    .run_batch = run_batch,
    .extend = extend,
    .submit = submit,
    .cancel = cancel,
    .await = await,
    .close = close_local,
};

Target *local_open(const RuntimeOptions *options, bool for_batches, Error *error)
{
    Local *local = memory_new(1, sizeof *local);
    *local = (Local){
        .target.lock = PTHREAD_MUTEX_INITIALIZER,
        .options = *options,
        .opened_at = clock_seconds(),
        .changed = PTHREAD_COND_INITIALIZER,
    };
    local->options.skip_text = true;
    if (for_batches) {
        local->options.observer = (EngineObserver){.step = on_step, .context = local};
    }
    Runtime *runtime = runtime_open(&local->options, error);
    if (!runtime) {
        free(local);
        return NULL;
    }
    Target *target = &local->target;
    target->methods = &METHODS;
    target->log = &local->options.log;
    target->model = string_copy(options->model);
    target->context = runtime->max_model_len;
    for (int i = 0; i < runtime->replica_count; i++) {
        target->max_streams += runtime_replica(runtime, i)->max_num_seqs;
    }
    target->counts_as_it_goes = true;
    target->runtime = runtime;
    target->options = &local->options;
    target->dummy = options->load_format && strcmp(options->load_format, "dummy") == 0;
    target->load_seconds = clock_seconds() - local->opened_at;
    return target;
}
