#include "server/server.h"

#include <openssl/crypto.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/memory.h"
#include "server/call.h"
#include "server/example.h"
#include "server/listener.h"
#include "server/responses/store.h"

#define MICROSECONDS_A_SECOND 1e6

enum {
    STATUS_FORBIDDEN = 403,
    MAX_ECHOED_ID_BYTES = 256,
    WORKER_THREADS = 4,
    FETCHER_THREADS = 16,
    DECODER_THREADS = 4,
};

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM};

static const struct timeval HEALTH_INTERVAL = {.tv_usec = 100000};
static const struct timeval HELD_INTERVAL = {.tv_sec = 2};
/* The longest that a client which does not read can keep its error waiting. */
static const struct timeval GRACE_AFTER_SIGNAL = {.tv_usec = 100000};
/* How long the loop runs on, so that the errors reach their clients, and a probe sees the 503. */
static const struct timeval GRACE_AFTER_FAILURE = {.tv_usec = 400000};

/* In this order, though some may be skipped. */
typedef enum {
    PHASE_SERVING,
    PHASE_DRAINING, /* new requests are refused, and the others go on */
    PHASE_ENDING,   /* all have been given an error */
    PHASE_OVER,
} Phase;

struct Server {
    ServerOptions options;
    Buffer url;
    struct event_base *base;
    Http *http;
    Cors cors;
    ImageFetcher *fetcher; /* or NULL */
    Calls calls;
    Phase phase;
    struct event *deadline; /* of the phase */
    Error stop_reason;      /* ERROR_NONE while it serves */
    bool engine_failed;
};

static void end_requests(Server *server, const struct timeval *grace)
{
    server->phase = PHASE_ENDING;
    calls_refuse_all(&server->calls, HTTP_SERVUNAVAIL, &server->stop_reason);
    event_add(server->deadline, grace);
}

static void begin_draining(Server *server)
{
    double seconds = server->options.shutdown_timeout;
    struct timeval timeout = {.tv_sec = (time_t)seconds};
    timeout.tv_usec = (suseconds_t)((seconds - (double)timeout.tv_sec) * MICROSECONDS_A_SECOND);
    server->phase = PHASE_DRAINING;
    event_add(server->deadline, &timeout);
    if (http_unanswered(server->http) > 0) {
        log_line(
            &server->options.log, LOG_INFO,
            "Stopping: waiting up to %g s for the open requests (%zu); another signal ends them",
            seconds, http_unanswered(server->http));
    }
}

static void check_engine(Server *server)
{
    Error error = {0};
    if (server->phase < PHASE_ENDING && !engine_healthy(server->calls.engine, &error)) {
        server->engine_failed = true;
        server->stop_reason = error;
        end_requests(server, &GRACE_AFTER_FAILURE);
    }
}

static void on_health_timer(evutil_socket_t unused, short what, void *server)
{
    (void)unused;
    (void)what;
    check_engine(server);
}

static void on_held_timer(evutil_socket_t unused, short what, void *context)
{
    (void)unused;
    (void)what;
    Server *server = context;
    calls_report_held(&server->calls);
}

static void on_deadline(evutil_socket_t unused, short what, void *context)
{
    (void)unused;
    (void)what;
    Server *server = context;
    if (server->phase == PHASE_DRAINING) {
        end_requests(server, &GRACE_AFTER_SIGNAL);
    } else {
        server->phase = PHASE_OVER;
    }
}

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)what;
    Server *server = context;
    if (server->phase >= PHASE_ENDING) {
        return;
    }
    error_set(&server->stop_reason, ERROR_SYSTEM, "the server is shutting down");
    if (number == SIGTERM && server->phase == PHASE_SERVING) {
        begin_draining(server);
    } else {
        end_requests(server, &GRACE_AFTER_SIGNAL);
    }
}

/* The engine may have failed the last request since the timer's last look at it. */
static bool is_over(Server *server)
{
    if (server->phase == PHASE_SERVING) {
        return false;
    }
    check_engine(server);
    return server->phase == PHASE_OVER ||
           (http_unanswered(server->http) == 0 && !server->engine_failed);
}

/* Digests are compared, in constant time, so that timing tells nothing of a key or its length. */
static bool same_secret(const char *given, const char *expected)
{
    Digest of_given = digest_extend((Digest){0}, given, strlen(given));
    Digest of_expected = digest_extend((Digest){0}, expected, strlen(expected));
    return CRYPTO_memcmp(&of_given, &of_expected, sizeof(Digest)) == 0;
}

/* Anthropic's clients send x-api-key. Either header may be the right one. */
static bool is_authorized(const ServerOptions *options, struct evhttp_request *request)
{
    static const char SCHEME[] = "Bearer ";
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    const char *bearer = evhttp_find_header(headers, "Authorization");
    const char *plain = evhttp_find_header(headers, "x-api-key");
    bool has_bearer = bearer && strncasecmp(bearer, SCHEME, strlen(SCHEME)) == 0;
    bool authorized = options->api_key_count == 0;
    for (size_t i = 0; i < options->api_key_count; i++) {
        authorized |= has_bearer && same_secret(bearer + strlen(SCHEME), options->api_keys[i]);
        authorized |= plain && same_secret(plain, options->api_keys[i]);
    }
    return authorized;
}

/* Returns HTTP_OK, or the status to refuse the request with. */
static int admit(Server *server, const Route *route, struct evhttp_request *request, Error *error)
{
    struct evkeyvalq *reply_headers = evhttp_request_get_output_headers(request);
    if (!(route && route->is_public) && !is_authorized(&server->options, request)) {
        evhttp_add_header(reply_headers, "WWW-Authenticate", "Bearer");
        error_set(error, ERROR_INVALID, "Unauthorized");
        return STATUS_UNAUTHORIZED;
    }
    if (!route) {
        route_refuse_unknown(error);
        return HTTP_NOTFOUND;
    }
    unsigned methods = route->is_post ? EVHTTP_REQ_POST : EVHTTP_REQ_GET | EVHTTP_REQ_HEAD;
    const char *allowed = route->is_post ? "POST" : "GET, HEAD";
    if (route->ignores_post) {
        methods |= EVHTTP_REQ_POST;
        allowed = "GET, HEAD, POST";
    }
    if (route->remove) {
        methods |= EVHTTP_REQ_DELETE;
        allowed = "GET, HEAD, DELETE";
    }
    if (!(evhttp_request_get_command(request) & methods)) {
        evhttp_add_header(reply_headers, "Allow", allowed);
        error_set(error, ERROR_INVALID, "%s takes only %s", route->path, allowed);
        return HTTP_BADMETHOD;
    }
    *error = server->stop_reason;
    return error->kind == ERROR_NONE ? HTTP_OK : HTTP_SERVUNAVAIL;
}

/* Only the header changes. The log keeps our own id, as it holds nothing that a client wrote. */
static void echo_request_id(struct evhttp_request *request)
{
    const char *id = evhttp_find_header(evhttp_request_get_input_headers(request), "X-Request-Id");
    size_t size = 0;
    while (id && id[size] >= ' ' && id[size] <= '~') {
        size++;
    }
    if (size > 0 && size <= MAX_ECHOED_ID_BYTES && !id[size]) {
        struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
        evhttp_remove_header(headers, "X-Request-Id");
        evhttp_add_header(headers, "X-Request-Id", id);
    }
}

/* It is no call: a browser sends one before many a request, and the log need not show both. */
static void grant_preflight(Arrival *arrival)
{
    Exchange exchange = {0};
    Buffer nothing = {0};
    exchange_open(&exchange, arrival);
    exchange_reply(&exchange, HTTP_NOCONTENT, &nothing);
}

static void on_request(Arrival *arrival, void *context)
{
    Server *server = context;
    struct evhttp_request *request = arrival->request;
    check_engine(server);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const Route *route = path ? route_find(path) : NULL;
    Error error = {0};
    CorsVerdict verdict = cors_judge(&server->cors, request, &error);
    if (verdict == CORS_PREFLIGHT) {
        grant_preflight(arrival);
        return;
    }
    int status = verdict == CORS_REFUSED ? STATUS_FORBIDDEN : admit(server, route, request, &error);
    Call *call = call_open(&server->calls, route, arrival);
    if (server->options.echo_request_ids) {
        echo_request_id(request);
    }
    if (status == HTTP_OK) {
        call_start(call);
    } else {
        call_refuse(call, status, &error);
    }
}

static void on_refusal(Refusal *refusal, void *context)
{
    Server *server = context;
    cors_allow_all(&refusal->headers);
    calls_word_refusal(&server->calls, refusal);
}

static bool open_loop(Server *server, Error *error)
{
    server->base = event_base_new();
    if (!server->base) {
        return error_errno(error, "cannot make an event loop");
    }
    int socket = listener_open(server->options.host, server->options.port, &server->url, error);
    if (socket < 0) {
        return false;
    }
    const ServerOptions *options = &server->options;
    server->cors = cors_new(&options->cors, options->api_key_count > 0, server->url.data);
    HttpHandler handler = {on_request, on_refusal, .context = server, .log = options->log};
    server->http = http_open(server->base, socket, handler, error);
    server->calls.inbox = server->http ? inbox_open(server->base, error) : NULL;
    return server->calls.inbox != NULL;
}

static bool open_fetcher(Server *server, Error *error)
{
    FetchRules rules = {
        .hosts = server->options.media_hosts,
        .host_count = server->options.media_host_count,
        .seconds = DOWNLOAD_SECONDS,
        .max_bytes = IMAGE_MAX_BYTES,
    };
    if (rules.host_count == 0) {
        return true;
    }
    server->fetcher = image_fetcher_open(&rules, error);
    return server->fetcher != NULL;
}

Server *server_open(const ServerOptions *options, Error *error)
{
    assert(options->model_name_count > 0);
    Server *server = memory_new(1, sizeof *server);
    server->options = *options;
    server->calls.log = options->log;
    if (!open_fetcher(server, error) || !open_loop(server, error)) {
        server_close(server);
        return NULL;
    }
    return server;
}

static void announce(const Server *server)
{
    const Service *service = &server->calls.service;
    log_line(&server->options.log, LOG_INFO, "Ready at %s, serving %s", server->url.data,
             service->names[0]);
    Buffer command = {0};
    example_command(service, server->url.data, server->options.api_key_count > 0, &command);
    log_line(&server->options.log, LOG_INFO, "%s", command.data);
    buffer_free(&command);
}

static struct event *watch(Server *server, int signal, event_callback_fn callback,
                           const struct timeval *interval)
{
    short what = interval ? EV_PERSIST : EV_PERSIST | EV_SIGNAL;
    struct event *event = event_new(server->base, signal, what, callback, server);
    assert(event && "out of memory");
    event_add(event, interval);
    return event;
}

/* The signals get their old meaning back at the end, so that one more cuts a slow exit short.
 */
static void run_loop(Server *server)
{
    struct event *timer = watch(server, -1, on_health_timer, &HEALTH_INTERVAL);
    struct event *held_timer = watch(server, -1, on_held_timer, &HELD_INTERVAL);
    struct event *signals[COUNT_OF(STOP_SIGNALS)];
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        signals[i] = watch(server, STOP_SIGNALS[i], on_signal, NULL);
    }
    server->deadline = evtimer_new(server->base, on_deadline, server);
    assert(server->deadline && "out of memory");
    announce(server);
    while (!is_over(server) && event_base_loop(server->base, EVLOOP_ONCE) == 0) {
    }
    event_free(server->deadline);
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        event_free(signals[i]);
    }
    event_free(held_timer);
    event_free(timer);
}

static void set_up_images(Server *server, const Runtime *runtime)
{
    Service *service = &server->calls.service;
    int limit = server->options.max_images;
    service->sight = runtime->sight;
    service->max_images = limit < 0 ? ATTACHMENTS_MAX_IMAGES : MIN(limit, ATTACHMENTS_MAX_IMAGES);
    service->drops_media = server->options.drops_media;
    service->fetcher = server->fetcher;
    if (limit == 0) {
        service->sight.takes_images = false;
        snprintf(service->sight.why_not, sizeof service->sight.why_not,
                 "--limit-mm-per-prompt allows none");
    }
    http_limit_bodies(server->http, service_max_body_bytes(service));
}

static bool open_pools(Calls *calls, Error *error)
{
    const struct {
        Workers **pool;
        int threads;
        bool is_needed;
    } pools[] = {
        {&calls->workers, WORKER_THREADS, true},
        {&calls->fetchers, FETCHER_THREADS, calls->service.fetcher != NULL},
        {&calls->decoders, DECODER_THREADS, calls->service.sight.takes_images},
    };
    for (size_t i = 0; i < COUNT_OF(pools); i++) {
        *pools[i].pool = pools[i].is_needed ? workers_open(pools[i].threads, error) : NULL;
        if (pools[i].is_needed && !*pools[i].pool) {
            return false;
        }
    }
    return true;
}

static void close_pools(Calls *calls)
{
    workers_close(calls->workers);
    workers_close(calls->fetchers);
    workers_close(calls->decoders);
    calls->workers = calls->fetchers = calls->decoders = NULL;
}

bool server_run(Server *server, const Runtime *runtime, Error *error)
{
    Calls *calls = &server->calls;
    calls->engine = runtime->engine;
    calls->has_replicas = runtime->replica_count > 1;
    calls->metrics.runtime = runtime;
    calls->metrics.replicas = memory_new(runtime->replica_count, sizeof(ReplicaMetrics));
    calls->service = (Service){
        .metrics = &calls->metrics,
        .rules = engine_rules(runtime->engine),
        .tokenizer = runtime->tokenizer,
        .chat_template = runtime->chat_template,
        .answers = runtime->answers,
        .model = server->options.model,
        .names = server->options.model_names,
        .name_count = server->options.model_name_count,
        .started = time(NULL),
        .force_usage = server->options.force_usage,
    };
    if (runtime->tokenizer) {
        calls->service.grammars =
            shelf_create(runtime->tokenizer, calls->service.rules->vocabulary, SHELF_MAX_BYTES);
    }
    set_up_images(server, runtime);
    StoreLimits limits = STORE_LIMITS;
    limits.max_bytes *= service_max_body_bytes(&calls->service) / HTTP_MAX_BODY_BYTES;
    calls->service.responses = store_create(limits);
    if (!open_pools(calls, error)) {
        close_pools(calls);
        return false;
    }
    run_loop(server);
    http_close(server->http);
    server->http = NULL;
    if (server->engine_failed) {
        *error = server->stop_reason;
        return false;
    }
    close_pools(calls);
    return true;
}

void server_close(Server *server)
{
    if (!server) {
        return;
    }
    assert(!server->calls.workers);
    http_close(server->http);
    calls_free_all(&server->calls);
    free(server->calls.metrics.replicas);
    shelf_free(server->calls.service.grammars);
    store_free(server->calls.service.responses);
    image_fetcher_close(server->fetcher);
    inbox_close(server->calls.inbox);
    if (server->base) {
        event_base_free(server->base);
    }
    buffer_free(&server->url);
    free(server);
}
