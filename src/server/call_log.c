/* What the log says of calls. It holds nothing that a client wrote, not even an unknown path. */
#include <stdio.h>

#include "base/clock.h"
#include "server/call_internal.h"

#define HELD_SECONDS 10.0

enum {
    MOST_HELD_LINES = 3, /* at a time */
};

static const char *path_of(const Route *route)
{
    return route ? route->path : "(unknown path)";
}

/* ---- Calls that are over ---- */

/* Of several choices, the one that got there last. */
static ChoiceTimes latest_times(const Call *call)
{
    ChoiceTimes all = {0};
    for (size_t i = 0; i < call->lane_count; i++) {
        const ChoiceTimes *times = &call->lanes[i].times;
        all.started = MAX(all.started, times->started);
        all.restored = MAX(all.restored, times->restored);
        all.first_token = MAX(all.first_token, times->first_token);
        all.last_token = MAX(all.last_token, times->last_token);
        all.tokens += times->tokens;
    }
    return all;
}

/* Where there are several, the one that got the first choice. */
static void name_replica(const Call *call, Buffer *line)
{
    if (call->lane_count > 0 && call->lanes->is_placed && call->calls->has_replicas) {
        buffer_printf(line, "; engine %d", call->lanes->replica);
    }
}

static void describe_generation(const Call *call, Buffer *line)
{
    Usage usage = generation_usage(call->prepared.generation);
    ChoiceTimes times = latest_times(call);
    const struct {
        const char *name;
        double at;
    } stages[] = {
        {"body read", call->body_read},   {"rendered", call->rendered},
        {"queued", times.started},        {"restored", times.restored},
        {"prefilled", times.first_token}, {"finished", times.last_token},
    };
    buffer_printf(line, ", %zu prompt tokens (%zu cached), %zu generated; until",
                  usage.prompt_tokens, usage.cached_tokens, times.tokens);
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        if (stages[i].at > 0) {
            buffer_printf(line, "%s %s %.3f", i > 0 ? "," : "", stages[i].name,
                          stages[i].at - call->received);
        }
    }
}

static void count_call(const Call *call)
{
    Metrics *metrics = &call->calls->metrics;
    metrics->replies[call->exchange.abandoned ? 0 : call->exchange.status / 100]++;
    size_t most = 0;
    for (size_t i = 0; i < call->lane_count; i++) {
        most = MAX(most, call->lanes[i].times.tokens);
    }
    if (call->lane_count > 0 && call->prepared.generation->unfinished == 0) {
        metrics_observe(&metrics->replicas[call->lanes->replica], MEASURE_MOST_GENERATED_TOKENS,
                        (double)most);
    }
}

void refusal_report(Calls *calls, const Route *route, const Refusal *refusal, const char *id)
{
    calls->metrics.replies[refusal->status / 100]++;
    log_line(&calls->log, LOG_INFO, "%s %d: %s; id %s", path_of(route), refusal->status,
             refusal->error.message, id);
}

void call_report(const Call *call)
{
    /* Probes and dashboards ask every second. */
    if (call->route && call->route->is_public && call->exchange.status == HTTP_OK) {
        return;
    }
    count_call(call);
    Buffer line = {0};
    buffer_append_text(&line, path_of(call->route));
    if (call->exchange.abandoned) {
        buffer_append_text(&line, " cancelled");
    } else {
        buffer_printf(&line, " %d", call->exchange.status);
    }
    buffer_printf(&line, " in %.3f s", clock_seconds() - call->received);
    if (call->prepared.generation) {
        describe_generation(call, &line);
    }
    name_replica(call, &line);
    log_line(&call->calls->log, LOG_INFO, "%s; id %s", line.data, call->id);
    buffer_free(&line);
}

/* ---- Calls that are held ---- */

static const char *const STATES[REQUEST_STATE_COUNT] = {
    [STATE_QUEUED] = "in the queue, behind others",
    [STATE_AWAITS_SLOT] = "in the queue, as all --max-num-seqs slots are taken",
    [STATE_AWAITS_PAGES] = "in the queue, as the pool has no room for its prompt",
    [STATE_AWAITS_PREFIX] = "in the queue, while another request computes a prefix of it",
    [STATE_AWAITS_DISK] = "in the queue, while its checkpoint comes from the disk",
    [STATE_RESTORING] = "in the engine, while its checkpoint comes from RAM",
    [STATE_PREFILLING] = "in the engine, which is reading its prompt",
    [STATE_DECODING] = "in the engine, which is generating its answer",
    [STATE_AWAITS_PAGE] = "in the engine, as the pool has no page for its next token",
};

static const char *whereabouts(const Call *call)
{
    if (call->with_worker && call->stage == STAGE_FETCH) {
        return "while its remote images are fetched";
    }
    if (call->with_worker && call->stage == STAGE_DECODE) {
        return "while its images are decoded";
    }
    if (call->with_worker && !call->worker_has_begun) {
        return "waiting for a worker, as all are busy";
    }
    if (call->with_worker) {
        return call->lane_count == 0 ? "with a worker, which is making its prompt or grammar"
                                     : "with a worker, which is writing its reply";
    }
    for (size_t i = 0; i < call->lane_count; i++) {
        RequestState state = STATE_QUEUED;
        if (engine_request_state(call->calls->engine, call->lanes[i].id, &state)) {
            return STATES[state];
        }
    }
    return call->exchange.request ? "by its client, which is not reading"
                                  : "in the engine, which has yet to end it";
}

/* The first time after HELD_SECONDS, and then each time that the wait has doubled. */
static bool is_due(double since, double reported_at, double now)
{
    return now - since >= MAX(HELD_SECONDS, 2 * (reported_at - since));
}

static void report_engine(Calls *calls, double now)
{
    EngineActivity activity = engine_activity(calls->engine);
    if (!activity.what || !is_due(activity.since, calls->engine_reported_at, now)) {
        return;
    }
    calls->engine_reported_at = now;
    char name[32] = "the engine";
    if (engine_replica_count(calls->engine) > 1) {
        snprintf(name, sizeof name, "engine %d", activity.replica);
    }
    log_line(&calls->log, LOG_WARNING, "%s's loop has been held for %.0f s, %s", name,
             now - activity.since, activity.what);
}

static void report_held(const Call *call, double now)
{
    Buffer line = {0};
    buffer_printf(&line, "%s has been held for %.0f s %s", path_of(call->route),
                  now - call->moved_at, whereabouts(call));
    name_replica(call, &line);
    log_line(&call->calls->log, LOG_WARNING, "%s; id %s", line.data, call->id);
    buffer_free(&line);
}

void calls_report_held(Calls *calls)
{
    double now = clock_seconds();
    report_engine(calls, now);
    Call *call = calls->first;
    while (call && call->next) {
        call = call->next;
    }
    size_t held = 0;
    for (; call; call = call->previous) { /* the oldest first */
        if (!is_due(call->moved_at, call->reported_at, now)) {
            continue;
        }
        call->reported_at = now;
        if (++held <= MOST_HELD_LINES) {
            report_held(call, now);
        }
    }
    if (held > MOST_HELD_LINES) {
        log_line(&calls->log, LOG_WARNING, "%zu more requests are held", held - MOST_HELD_LINES);
    }
}
