/* Connections, and the reading of their requests: libevent's HTTP server, with the bounds that it
 * lacks. exchange.h writes the replies. For the event loop's thread only. */
#pragma once

#include <event2/http.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/log.h"

enum {
    HTTP_MAX_BODY_BYTES = 32 * 1024 * 1024,
    HTTP_MAX_IMAGE_BODY_BYTES = 128 * 1024 * 1024, /* where a conversation may carry images */
    HTTP_MAX_HEADER_BYTES = 64 * 1024,
    HTTP_MAX_UPLOADS = 8,    /* all that is still arriving may be as much as so many bodies */
    HTTP_IDLE_SECONDS = 120, /* for a client to send its next byte, or to take ours */
};

#define HTTP_RETRY_AFTER_SECONDS "1"

/* libevent names the others, as HTTP_OK and so on. */
enum {
    STATUS_UNAUTHORIZED = 401,
    STATUS_TOO_MANY_REQUESTS = 429,
};

/* A request that has been read whole. It belongs to its connection, and lasts until the reply has
 * been sent or the connection closes. */
typedef struct {
    struct evhttp_request *request;
    double received; /* when its first byte came */
    /* The handler may set this, to hear of the connection's closing. */
    void (*closed)(void *context);
    void *context;
} Arrival;

/* Of a request that is still arriving, whose headers libevent keeps to itself. */
typedef struct {
    const char *path; /* may be cut short, or empty */
    int status;
    Error error;
    /* The handler words the reply. */
    Buffer headers; /* whole lines */
    Buffer json;
} Refusal;

typedef struct {
    void (*answer)(Arrival *arrival, void *context);
    void (*refuse)(Refusal *refusal, void *context);
    void *context;
    Log log;
} HttpHandler;

typedef struct Http Http;

/* Serves on a listening socket, which it owns even if it fails. */
Http *http_open(struct event_base *base, int socket, HttpHandler handler, Error *error);

/* In place of HTTP_MAX_BODY_BYTES, before the loop runs. */
void http_limit_bodies(Http *http, size_t bytes);

/* Requests that have been read, and whose replies their sockets have not yet taken whole. */
size_t http_unanswered(const Http *http);

/* Closes all connections. Takes NULL. */
void http_close(Http *http);
