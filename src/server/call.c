#include <event2/buffer.h>
#include <event2/util.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/call_internal.h"

enum {
    MAX_BACKLOG_BYTES = 64 * 1024, /* past this, a stream's chunks wait unwritten */
    LARGE_BODY_BYTES = 256 * 1024, /* from here on, reading it may take long */
};

static void advance(void *context);

static int status_of(const Error *error)
{
    static const int STATUSES[] = {
        [ERROR_NONE] = HTTP_INTERNAL,      [ERROR_INVALID] = HTTP_BADREQUEST,
        [ERROR_NOT_FOUND] = HTTP_NOTFOUND, [ERROR_BUSY] = STATUS_TOO_MANY_REQUESTS,
        [ERROR_SYSTEM] = HTTP_INTERNAL,
    };
    return STATUSES[error->kind];
}

/* Does nothing if the reply is already over. */
static void send_error(Call *call, int status, const Error *error)
{
    Exchange *exchange = &call->exchange;
    if (!exchange->request) {
        return;
    }
    Buffer bytes = {0};
    if (exchange->status != 0) {
        call->route->dialect->stream_error(call->prepared.generation, status, error, &bytes);
        exchange_stream(exchange, &bytes);
        exchange_end_stream(exchange);
        exchange->status = status; /* for the log */
    } else {
        if (status == STATUS_TOO_MANY_REQUESTS) {
            exchange_add_header(exchange, "Retry-After", HTTP_RETRY_AFTER_SECONDS);
        }
        route_write_error(call->route, status, error, &bytes);
        exchange_reply(exchange, status, &bytes);
    }
    buffer_free(&bytes);
}

/* The engine's side. */

static void cancel_lane(Lane *lane)
{
    if (lane->id != 0) {
        engine_cancel(lane->call->calls->engine, lane->id);
        lane->id = 0;
    }
}

static void take_event(void *context, const Event *event)
{
    Lane *lane = context;
    Call *call = lane->call;
    /* A stop string ends a choice by cancelling it. */
    FinishReason finish =
        lane->choice->finish != FINISH_NONE ? lane->choice->finish : event->finish;
    metrics_note_event(&call->calls->metrics.replicas[lane->replica], &lane->times, event, finish);
    call->moved_at = MAX(call->moved_at, event->at);
    if (event->kind == EVENT_END) {
        lane->id = 0;
        call->running--;
    }
    /* A finished choice is left alone: a worker may be writing it out. */
    if (call->exchange.request && lane->choice->finish == FINISH_NONE) {
        Error error = {0};
        if (event->finish == FINISH_ERROR || event->finish == FINISH_CANCELLED) {
            if (engine_healthy(call->calls->engine, &error)) {
                error_set(&error, ERROR_SYSTEM, "the engine ended the request");
            }
            send_error(call, HTTP_INTERNAL, &error);
        } else if (!generation_accept(call->prepared.generation, lane->choice, event, &error)) {
            send_error(call, status_of(&error), &error);
        } else if (lane->choice->stop_string) {
            cancel_lane(lane);
        }
    }
    advance(call);
}

/* On the engine's thread. */
static void post_event(void *context, const Event *event)
{
    const Lane *lane = context;
    inbox_post(lane->call->calls->inbox, (Listener){take_event, context}, event);
}

static void submit(Call *call)
{
    Generation *generation = call->prepared.generation;
    memcpy(generation->id, call->id, sizeof generation->id);
    call->lanes = memory_new(generation->choice_count, sizeof *call->lanes);
    for (size_t i = 0; i < generation->choice_count; i++) {
        Lane *lane = &call->lanes[call->lane_count++];
        *lane = (Lane){.call = call, .choice = &generation->choices[i]};
        Request request = job_request(&generation->job, i, call->calls->service.rules);
        lane->times = (ChoiceTimes){.received = call->received,
                                    .submitted = clock_seconds(),
                                    .prompt_tokens = request.prompt_length};
        request.guide = lane->choice->guide;
        Error error = {0};
        lane->id =
            engine_submit(call->calls->engine, &request, (Listener){post_event, lane}, &error);
        if (lane->id == 0) {
            send_error(call, status_of(&error), &error);
            return;
        }
        lane->is_placed = true;
        lane->replica = engine_replica_of(call->calls->engine, lane->id);
        call->running++;
    }
    attachments_free(&generation->job.attachments);
    if (generation->job.stream) {
        exchange_begin_stream(&call->exchange);
    }
}

/* The workers' side. */

static void read_body(Call *call)
{
    const Service *service = &call->calls->service;
    Prepared *prepared = &call->prepared;
    size_t size = evbuffer_get_length(call->body);
    const char *body = (const char *)evbuffer_pullup(call->body, -1);
    Error error = {0};
    if (!route_prepare(call->route, service, body, size, prepared, &error)) {
        call->error = error;
    } else if (downloads_are_due(&prepared->downloads)) {
        call->next_stage = STAGE_FETCH;
        return;
    } else if (prepared->generation) {
        const Attachments *images = &prepared->generation->job.attachments;
        size_t patch_bytes = attachments_bytes_to_decode(images, &service->sight);
        call->image_bytes = images->bytes + patch_bytes;
        call->next_stage = patch_bytes > 0 ? STAGE_DECODE : STAGE_NONE;
    }
    evbuffer_drain(call->body, size);
}

static void fetch_images(Call *call)
{
    downloads_fetch(&call->prepared.downloads, call->calls->service.fetcher, ATTACHMENTS_MAX_BYTES,
                    &call->unwanted);
    call->next_stage = STAGE_READ;
}

/* After each image a call queues again, as a small body can hold minutes of decoding. */
static void decode_image(Call *call)
{
    Attachments *images = &call->prepared.generation->job.attachments;
    Error error = {0};
    if (!attachments_vet_next(images, &call->calls->service.sight, &error)) {
        call->error = error;
    } else if (images->vetted < images->count) {
        call->next_stage = STAGE_DECODE;
    }
}

static void write_whole(Call *call)
{
    call->route->dialect->write_whole(call->prepared.generation, &call->prepared.json);
}

static void take_back(void *context, const Event *none);

/* On a worker's thread, as are the four above. */
static void run_stage(void *context)
{
    static void (*const STAGES[])(Call * call) = {
        [STAGE_READ] = read_body,
        [STAGE_FETCH] = fetch_images,
        [STAGE_DECODE] = decode_image,
        [STAGE_WRITE] = write_whole,
    };
    Call *call = context;
    call->worker_has_begun = true;
    if (!call->unwanted) {
        STAGES[call->stage](call);
    }
    if (call->stage != STAGE_WRITE) {
        call->rendered = clock_seconds();
    }
    inbox_post(call->calls->inbox, (Listener){take_back, call}, NULL);
}

static void give_to_worker(Call *call, Stage stage)
{
    Workers *pools[] = {
        [STAGE_READ] = call->calls->workers,
        [STAGE_FETCH] = call->calls->fetchers,
        [STAGE_DECODE] = call->calls->decoders,
        [STAGE_WRITE] = call->calls->workers,
    };
    bool is_large = stage == STAGE_READ && call->body_size >= LARGE_BODY_BYTES;
    call->with_worker = true;
    call->worker_has_begun = false;
    call->stage = stage;
    call->next_stage = STAGE_NONE;
    call->task = (Task){run_stage, call, .is_large = is_large};
    workers_add(pools[stage], &call->task);
}

/* A request that is alone passes, whatever it holds. */
static void admit_images(Call *call)
{
    Calls *calls = call->calls;
    bool is_alone = calls->image_bytes == 0;
    calls->image_bytes += call->image_bytes;
    if (call->image_bytes > 0 && !is_alone && calls->image_bytes > CALLS_MAX_IMAGE_BYTES) {
        error_set(&call->error, ERROR_BUSY, "open requests hold too many images; try again soon");
        call->next_stage = STAGE_NONE;
    }
}

static void take_back(void *context, const Event *none)
{
    (void)none;
    Call *call = context;
    call->with_worker = false;
    call->moved_at = clock_seconds();
    if (call->stage == STAGE_READ) {
        admit_images(call);
    } else if (call->stage == STAGE_FETCH) {
        call->body_size += call->prepared.downloads.bytes;
        call->calls->waiting_bytes += call->prepared.downloads.bytes;
    }
    Stage next = call->exchange.request ? call->next_stage : STAGE_NONE;
    if (next != STAGE_FETCH && next != STAGE_READ) {
        call->calls->waiting_bytes -= call->body_size;
        call->body_size = 0;
    }
    if (next != STAGE_NONE) {
        give_to_worker(call, next);
        return;
    }
    if (call->error.kind != ERROR_NONE) {
        send_error(call, status_of(&call->error), &call->error);
    } else if (call->exchange.request && call->prepared.json.size > 0) {
        exchange_reply(&call->exchange, HTTP_OK, &call->prepared.json);
    } else if (call->exchange.request) {
        submit(call);
    }
    advance(call);
}

/* The client's side. */

static void stream(Call *call)
{
    Generation *generation = call->prepared.generation;
    const Dialect *dialect = call->route->dialect;
    size_t backlog = exchange_backlog(&call->exchange);
    Buffer events = {0};
    bool caught_up = false;
    while (!caught_up && backlog + events.size < MAX_BACKLOG_BYTES) {
        Span span;
        caught_up = !generation_next_span(generation, &span);
        if (!caught_up) {
            dialect->stream_span(generation, &span, &events);
        }
    }
    bool complete = caught_up && generation->unfinished == 0;
    if (complete) {
        dialect->stream_end(generation, &events);
    }
    call->moved_at = events.size > 0 ? clock_seconds() : call->moved_at;
    exchange_stream(&call->exchange, &events);
    if (complete) {
        exchange_end_stream(&call->exchange);
    }
    buffer_free(&events);
}

static void call_free(Call *call)
{
    call_report(call);
    call->calls->metrics.open_calls--;
    call->calls->image_bytes -= call->image_bytes;
    *(call->previous ? &call->previous->next : &call->calls->first) = call->next;
    if (call->next) {
        call->next->previous = call->previous;
    }
    if (call->body) {
        evbuffer_free(call->body);
    }
    generation_free(call->prepared.generation);
    buffer_free(&call->prepared.json);
    downloads_free(&call->prepared.downloads);
    free(call->lanes);
    free(call);
}

/* Does whatever has become possible. Everything that happens to a call ends here, since it may
 * free the call. */
static void advance(void *context)
{
    Call *call = context;
    if (call->exchange.request && !call->with_worker) {
        if (call->prepared.generation->job.stream) {
            stream(call);
        } else if (call->prepared.generation->unfinished == 0) {
            give_to_worker(call, STAGE_WRITE);
        }
    }
    if (!call->exchange.request && !call->unwanted) {
        call->unwanted = true;
        for (size_t i = 0; i < call->lane_count; i++) {
            cancel_lane(&call->lanes[i]);
        }
    }
    if (!call->exchange.request && !call->with_worker && call->running == 0) {
        call_free(call);
    }
}

static void draw_id(char id[GENERATION_ID_BYTES])
{
    uint64_t bits[2] = {0};
    evutil_secure_rng_get_bytes(bits, sizeof bits);
    snprintf(id, GENERATION_ID_BYTES, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
}

Call *call_open(Calls *calls, const Route *route, Arrival *arrival)
{
    Call *call = memory_new(1, sizeof *call);
    call->calls = calls;
    call->route = route;
    call->received = arrival->received;
    call->body_read = call->moved_at = clock_seconds();
    draw_id(call->id);
    calls->metrics.open_calls++;
    call->next = calls->first;
    if (call->next) {
        call->next->previous = call;
    }
    calls->first = call;
    call->exchange = (Exchange){.changed = advance, .context = call};
    exchange_open(&call->exchange, arrival);
    exchange_add_header(&call->exchange, "X-Request-Id", call->id);
    exchange_add_header(&call->exchange, "Request-Id", call->id); /* for Anthropic's clients */
    return call;
}

static void start_post(Call *call)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(call->exchange.request);
    size_t size = evbuffer_get_length(body);
    Error error = {0};
    if (call->calls->waiting_bytes + size > CALLS_MAX_WAITING_BYTES) {
        error_set(&error, ERROR_BUSY, "too many requests are waiting to be read; try again soon");
        send_error(call, status_of(&error), &error);
    } else {
        call->body = evbuffer_new();
        assert(call->body && "out of memory");
        evbuffer_add_buffer(call->body, body);
        call->body_size = size;
        call->calls->waiting_bytes += size;
        give_to_worker(call, STAGE_READ);
    }
}

static bool answer_at_once(Call *call)
{
    const Route *route = call->route;
    const Service *service = &call->calls->service;
    if (route->answer) {
        return route->answer(service, NULL, &call->prepared.json, &call->error);
    }
    struct evhttp_request *request = call->exchange.request;
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request);
    const char *query = evhttp_uri_get_query(uri);
    if (query && strstr(query, "stream=true")) {
        return error_field(&call->error, "stream",
                           "what is stored cannot be streamed; leave stream out");
    }
    RouteItem *act =
        evhttp_request_get_command(request) == EVHTTP_REQ_DELETE ? route->remove : route->fetch;
    const char *id = strrchr(evhttp_uri_get_path(uri), '/') + 1;
    return act(service, id, &call->prepared.json, &call->error);
}

/* A GET is answered on the spot, so that /health does not wait for busy workers. */
void call_start(Call *call)
{
    if (call->route->is_post) {
        start_post(call);
    } else if (answer_at_once(call)) {
        if (call->route->content_type) {
            exchange_add_header(&call->exchange, "Content-Type", call->route->content_type);
            /* A page's own policy, in its <meta>, cannot forbid frames. */
            exchange_add_header(&call->exchange, "X-Frame-Options", "DENY");
        }
        exchange_reply(&call->exchange, HTTP_OK, &call->prepared.json);
    } else {
        send_error(call, status_of(&call->error), &call->error);
    }
    advance(call);
}

void call_refuse(Call *call, int status, const Error *error)
{
    send_error(call, status, error);
    advance(call);
}

void calls_word_refusal(Calls *calls, Refusal *refusal)
{
    const Route *route = route_find(refusal->path);
    char id[GENERATION_ID_BYTES];
    draw_id(id);
    buffer_printf(&refusal->headers, "X-Request-Id: %s\r\nRequest-Id: %s\r\n", id, id);
    route_write_error(route, refusal->status, &refusal->error, &refusal->json);
    refusal_report(calls, route, refusal, id);
}

void calls_refuse_all(Calls *calls, int status, const Error *error)
{
    for (Call *call = calls->first, *next = NULL; call; call = next) {
        next = call->next;
        call_refuse(call, status, error);
    }
}

void calls_free_all(Calls *calls)
{
    for (Call *call = calls->first, *next = NULL; call; call = next) {
        next = call->next;
        call_free(call);
    }
}
