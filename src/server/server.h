/* The HTTP server. One thread runs the event loop and owns the sockets; workers parse, render and
 * tokenize; the engine's thread only posts events.
 *
 *     listener, exchange   sockets, and one request and its reply on libevent
 *     cors                 which web pages may call
 *     call                 the life of a request, across those threads
 *     routes               which function answers which path
 *     job, generation      what to generate and what has come, in no dialect's terms
 *     turn, content, roles what the dialects of a chat share on the way to a job
 *     attachments, downloads
 *                          a request's images, and those of them that are remote
 *     openai/, anthropic/, responses/
 *                          the dialects: JSON to a job, and a generation to JSON
 *
 * The process must ignore SIGPIPE. */
#pragma once

#include "engine/runtime.h"
#include "server/cors.h"

typedef struct Server Server;

/* The strings must outlive the server. */
typedef struct {
    const char *host;
    int port; /* 0 picks a free one */
    const char *const *api_keys;
    size_t api_key_count; /* 0 lets anyone in */
    const char *model;    /* where the weights came from */
    const char *const *model_names;
    size_t model_name_count;        /* at least 1; answers carry the first */
    double shutdown_timeout;        /* the seconds that SIGTERM leaves to the requests under way */
    bool force_usage;               /* in every stream of OpenAI's chats and completions */
    bool echo_request_ids;          /* a client's X-Request-Id comes back in place of ours */
    const char *const *media_hosts; /* that images may be fetched from */
    size_t media_host_count;
    int max_images;   /* of one request; negative for as many as the server can */
    bool drops_media; /* a text stands in for what the model cannot take */
    CorsOptions cors;
    Log log;
} ServerOptions;

/* Takes the port, which is quick, so do it before loading. Connections wait for server_run(). */
Server *server_open(const ServerOptions *options, Error *error);

/* Says in the log that it is ready, and serves until a signal. After SIGTERM it refuses new
 * requests and returns once the others have their replies. Those that are left at the timeout, at
 * SIGINT or at a second signal get an error. They do too if the engine fails. It then returns false
 * within a second, without waiting for its threads, and the process should exit and close nothing.
 */
bool server_run(Server *server, const Runtime *runtime, Error *error);

/* Close the runtime first: until then its engine may still post events. Takes NULL. */
void server_close(Server *server);
