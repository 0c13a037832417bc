/* The paths that the server answers, and the reading of a request's body. */
#pragma once

#include "server/dialect.h"
#include "server/downloads.h"

/* `body` is NULL for a GET. */
typedef bool RouteAnswer(const Service *service, const Json *body, Buffer *json, Error *error);

/* For a path that ends in "{id}". */
typedef bool RouteItem(const Service *service, const char *id, Buffer *json, Error *error);

typedef void ErrorWriter(int status, const Error *error, Buffer *json);

typedef struct {
    const char *path;
    bool is_post;
    bool ignores_post;      /* answers a POST as it does a GET */
    bool is_public;         /* needs no API key */
    RouteAnswer *answer;    /* answers without the engine; or else */
    const Dialect *dialect; /* or else these two */
    RouteItem *fetch;
    RouteItem *remove;
    const char *content_type; /* of a GET's answer; NULL for JSON */
    ErrorWriter *write_error; /* NULL for OpenAI's shape */
} Route;

/* NULL for an unknown path. */
const Route *route_find(const char *path);

/* The error for a path that has no route. It lists those that do. */
void route_refuse_unknown(Error *error);

/* The slow part of a POST, for a worker. It leaves either the reply in `json`, or in `generation`
 * what the engine is to work on, or downloads that are due: fetch those, and call it again. */
typedef struct {
    Buffer json;
    Generation *generation;
    Downloads downloads;
} Prepared;

bool route_prepare(const Route *route, const Service *service, const char *body, size_t size,
                   Prepared *prepared, Error *error);

/* `route` may be NULL. */
void route_write_error(const Route *route, int status, const Error *error, Buffer *json);
