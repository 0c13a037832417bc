/* libevent 2.1 tells a server nothing of a request until it has read all of it. So each connection
 * watches its socket's two buffers, and acts from an event of its own, between libevent's calls. */
#include "server/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/linger.h"

enum {
    EVERY_METHOD = 0xFFFF,
    OPENING_BYTES = 64,
    /* Connections leave these to the disk cache, or a quarter of all if that is less. */
    SPARE_DESCRIPTORS = 64,
    SECONDS_BETWEEN_WARNINGS = 60,
};

typedef struct Connection {
    LIST_ENTRY(Connection) link;
    Http *http;
    struct bufferevent *socket;
    struct evhttp_connection *parser; /* NULL until the first review */
    struct event *review;
    Arrival arrival; /* its request is NULL unless one is being answered */

    /* Of the request that is arriving. */
    size_t upload_bytes;
    double first_byte_at;
    char opening[OPENING_BYTES];
} Connection;

struct Http {
    struct evhttp *server;
    HttpHandler handler;
    LIST_HEAD(, Connection) connections;
    Lingerers lingerers;
    size_t max_body_bytes;
    size_t upload_bytes;
    size_t unanswered;
    Connection **by_socket; /* libevent keeps no pointer of ours with a connection */
    size_t socket_limit;
    struct evconnlistener *listener;
    struct event *accept_timer;
    double next_warning_at;
};

static const struct timeval ACCEPT_INTERVAL = {.tv_usec = 100000};

static struct evbuffer *input_of(const Connection *connection)
{
    return bufferevent_get_input(connection->socket);
}

static void add_upload(Connection *connection, size_t bytes)
{
    if (connection->upload_bytes == 0) {
        connection->first_byte_at = clock_seconds();
        memset(connection->opening, 0, sizeof connection->opening);
        evbuffer_copyout(input_of(connection), connection->opening, OPENING_BYTES - 1);
    }
    connection->upload_bytes += bytes;
    connection->http->upload_bytes += bytes;
}

static void end_upload(Connection *connection)
{
    connection->http->upload_bytes -= connection->upload_bytes;
    connection->upload_bytes = 0;
}

static void end_answer(Connection *connection)
{
    connection->http->unanswered -= connection->arrival.request != NULL;
    connection->arrival = (Arrival){0};
}

/* libevent buffers without limit what a client sends behind a request that is being answered, and a
 * chunk's first line. */
static bool has_too_much_unread(const Connection *connection)
{
    size_t most = connection->http->max_body_bytes + (size_t)2 * HTTP_MAX_HEADER_BYTES;
    return evbuffer_get_length(input_of(connection)) > most;
}

static bool has_too_many_uploads(const Http *http)
{
    return http->upload_bytes > HTTP_MAX_UPLOADS * http->max_body_bytes;
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context)
{
    (void)input;
    Connection *connection = context;
    if (change->n_added == 0) {
        return;
    }
    add_upload(connection, change->n_added);
    if (has_too_much_unread(connection) || has_too_many_uploads(connection->http)) {
        event_active(connection->review, 0, 0);
    }
}

/* Output with no request to answer is libevent's own. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *context)
{
    (void)output;
    Connection *connection = context;
    if (change->n_added > 0 && !connection->arrival.request) {
        event_active(connection->review, 0, 0);
    }
}

static void on_close(struct evhttp_connection *parser, void *context)
{
    (void)parser;
    Connection *connection = context;
    if (connection->arrival.closed) {
        connection->arrival.closed(connection->arrival.context);
    }
    end_answer(connection);
    end_upload(connection);
    evbuffer_remove_cb(input_of(connection), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), on_output, connection);
    event_free(connection->review);
    LIST_REMOVE(connection, link);
    free(connection);
}

/* Cuts it out of "POST /path?query HTTP/1.1". */
static const char *take_path(char *opening)
{
    char *path = opening + strcspn(opening, "/");
    path[strcspn(path, " ?\r\n")] = '\0';
    return path;
}

/* The reply goes straight to the socket: it is small, and nothing of ours is waiting there. */
static void send_refusal(Connection *connection, int status, const Error *error)
{
    Http *http = connection->http;
    Refusal refusal = {take_path(connection->opening), status, .error = *error};
    const char *phrase = "Content Too Large";
    if (status == STATUS_TOO_MANY_REQUESTS) {
        phrase = "Too Many Requests";
        buffer_append_text(&refusal.headers, "Retry-After: " HTTP_RETRY_AFTER_SECONDS "\r\n");
    }
    http->handler.refuse(&refusal, http->handler.context);
    Buffer reply = {0};
    buffer_printf(&reply,
                  "HTTP/1.1 %d %s\r\n%sContent-Type: application/json\r\nContent-Length: %zu\r\n"
                  "Connection: close\r\n\r\n%s",
                  status, phrase, buffer_text(&refusal.headers), refusal.json.size,
                  buffer_text(&refusal.json));
    int socket = bufferevent_getfd(connection->socket);
    send(socket, reply.data, reply.size, MSG_NOSIGNAL);
    linger(&http->lingerers, bufferevent_get_base(connection->socket), socket);
    buffer_free(&reply);
    buffer_free(&refusal.headers);
    buffer_free(&refusal.json);
}

/* Frees the connection. If it is in the middle of an earlier reply, it just closes. */
static void refuse(Connection *connection, int status, const Error *error)
{
    if (!connection->arrival.request) {
        send_refusal(connection, status, error);
    }
    evhttp_connection_free(connection->parser);
}

/* The largest, and not the latest, so that stalled uploads cannot keep others out. */
static Connection *largest_upload(const Http *http)
{
    Connection *largest = LIST_FIRST(&http->connections);
    for (Connection *other = largest; other; other = LIST_NEXT(other, link)) {
        largest = other->upload_bytes > largest->upload_bytes ? other : largest;
    }
    return largest;
}

/* libevent has found the body too long, and is about to say so in HTML. */
static bool is_refused_by_libevent(const Connection *connection)
{
    static const char STATUS[] = " 413 ";
    struct evbuffer *output = bufferevent_get_output(connection->socket);
    return !connection->arrival.request &&
           evbuffer_search(output, STATUS, strlen(STATUS), NULL).pos == (ssize_t)strlen("HTTP/1.1");
}

/* By now libevent has made its connection, which is what it passes to the socket's callbacks. */
static void adopt(Connection *connection)
{
    void *parser = NULL;
    bufferevent_getcb(connection->socket, NULL, NULL, NULL, &parser);
    connection->parser = parser;
    evhttp_connection_set_closecb(connection->parser, on_close, connection);

    Http *http = connection->http;
    size_t socket = (size_t)bufferevent_getfd(connection->socket);
    http->by_socket =
        memory_grow(http->by_socket, &http->socket_limit, socket + 1, sizeof(Connection *));
    http->by_socket[socket] = connection;
}

static void review(evutil_socket_t unused, short what, void *context)
{
    (void)unused;
    (void)what;
    Connection *connection = context;
    Error error = {0};
    if (!connection->parser) {
        adopt(connection);
    } else if (is_refused_by_libevent(connection) || has_too_much_unread(connection)) {
        error_set(&error, ERROR_INVALID, "the body may be at most %zu bytes",
                  connection->http->max_body_bytes);
        refuse(connection, HTTP_ENTITYTOOLARGE, &error);
    } else if (has_too_many_uploads(connection->http)) {
        error_set(&error, ERROR_BUSY, "too many large requests are arriving; try again soon");
        refuse(largest_upload(connection->http), STATUS_TOO_MANY_REQUESTS, &error);
    }
}

static void warn_of_descriptors(Http *http, bool is_system_full, rlim_t limit)
{
    if (clock_seconds() < http->next_warning_at) {
        return;
    }
    http->next_warning_at = clock_seconds() + SECONDS_BETWEEN_WARNINGS;
    if (is_system_full) {
        log_line(&http->handler.log, LOG_WARNING,
                 "new connections must wait, as the system is out of file descriptors: raise "
                 "fs.file-max");
    } else {
        log_line(&http->handler.log, LOG_WARNING,
                 "new connections must wait, as the %llu file descriptors are running out: raise "
                 "ulimit -n, or systemd's LimitNOFILE, or have clients close idle connections",
                 (unsigned long long)limit);
    }
}

/* A new descriptor gets the lowest free number, so a probe shows what the next connection would
 * get. The highest numbers are the spare ones. */
static void accept_if_room(Http *http)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t spare = LIST_EMPTY(&http->connections) ? 0 : MIN(limit.rlim_cur / 4, SPARE_DESCRIPTORS);
    int probe = eventfd(0, EFD_CLOEXEC);
    int failure = probe < 0 ? errno : 0;
    if (probe >= 0) {
        close(probe);
    }
    bool is_full = probe < 0 ? failure == EMFILE || failure == ENFILE
                             : (rlim_t)probe >= limit.rlim_cur - spare;
    if (is_full) {
        evconnlistener_disable(http->listener);
        warn_of_descriptors(http, failure == ENFILE, limit.rlim_cur);
    } else {
        evconnlistener_enable(http->listener);
    }
}

static struct bufferevent *new_socket(struct event_base *base, void *context)
{
    Connection *connection = memory_new(1, sizeof *connection);
    connection->http = context;
    connection->socket = bufferevent_socket_new(base, -1, 0);
    connection->review = event_new(base, -1, 0, review, connection);
    assert(connection->socket && connection->review && "out of memory");
    evbuffer_add_cb(input_of(connection), on_input, connection);
    evbuffer_add_cb(bufferevent_get_output(connection->socket), on_output, connection);
    LIST_INSERT_HEAD(&connection->http->connections, connection, link);
    event_active(connection->review, 0, 0); /* which runs before the socket is first read */
    accept_if_room(connection->http);
    return connection->socket;
}

static void on_answered(struct evhttp_request *request, void *connection)
{
    (void)request;
    end_answer(connection);
}

static void on_request(struct evhttp_request *request, void *context)
{
    Http *http = context;
    struct evhttp_connection *parser = evhttp_request_get_connection(request);
    Connection *connection =
        http->by_socket[bufferevent_getfd(evhttp_connection_get_bufferevent(parser))];
    connection->arrival = (Arrival){.request = request, .received = connection->first_byte_at};
    http->unanswered++;
    evhttp_request_set_on_complete_cb(request, on_answered, connection);

    end_upload(connection);
    size_t pipelined = evbuffer_get_length(input_of(connection));
    if (pipelined > 0) {
        add_upload(connection, pipelined);
    }
    http->handler.answer(&connection->arrival, http->handler.context);
}

static void on_accept_timer(evutil_socket_t unused, short what, void *http)
{
    (void)unused;
    (void)what;
    accept_if_room(http);
}

/* Out of descriptors, the listener stays readable, and the loop would spin on it. The timer tells
 * of it, and takes it up again. */
static void pause_accepting(struct evconnlistener *listener, void *context)
{
    (void)context;
    evconnlistener_disable(listener);
}

static void configure(struct evhttp *server, Http *http)
{
    evhttp_set_bevcb(server, new_socket, http);
    evhttp_set_gencb(server, on_request, http);
    evhttp_set_allowed_methods(server, EVERY_METHOD);
    evhttp_set_default_content_type(server, NULL);
    http_limit_bodies(http, HTTP_MAX_BODY_BYTES);
    evhttp_set_max_headers_size(server, HTTP_MAX_HEADER_BYTES);
    evhttp_set_timeout(server, HTTP_IDLE_SECONDS);
}

Http *http_open(struct event_base *base, int socket, HttpHandler handler, Error *error)
{
    Http *http = memory_new(1, sizeof *http);
    http->server = evhttp_new(base);
    http->handler = handler;
    assert(http->server && "out of memory");
    struct evhttp_bound_socket *bound = evhttp_accept_socket_with_handle(http->server, socket);
    if (!bound) {
        error_errno(error, "cannot accept connections");
        close(socket);
        http_close(http);
        return NULL;
    }
    http->listener = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(http->listener, pause_accepting);
    http->accept_timer = event_new(base, -1, EV_PERSIST, on_accept_timer, http);
    assert(http->accept_timer && "out of memory");
    event_add(http->accept_timer, &ACCEPT_INTERVAL);
    configure(http->server, http);
    return http;
}

void http_limit_bodies(Http *http, size_t bytes)
{
    http->max_body_bytes = bytes;
    evhttp_set_max_body_size(http->server, (ev_ssize_t)bytes);
}

size_t http_unanswered(const Http *http)
{
    return http->unanswered;
}

void http_close(Http *http)
{
    if (http) {
        if (http->accept_timer) {
            event_free(http->accept_timer);
        }
        evhttp_free(http->server);
        lingerers_close(&http->lingerers);
        free(http->by_socket);
        free(http);
    }
}
