#include "server/routes.h"

#include <string.h>

#include "base/version.h"
#include "server/anthropic/anthropic.h"
#include "server/body.h"
#include "server/metrics.h"
#include "server/openai/openai.h"
#include "server/openai/writing.h"
#include "server/page/page.h"
#include "server/responses/responses.h"
#include "server/writer.h"

/* A failed engine turns every route into a 503, so there is nothing to check here. */
static bool answer_health(const Service *service, const Json *body, Buffer *json, Error *error)
{
    (void)service;
    (void)body;
    (void)json;
    (void)error;
    return true;
}

static bool answer_version(const Service *service, const Json *body, Buffer *json, Error *error)
{
    (void)service;
    (void)body;
    (void)error;
    write_object(json, NULL);
    write_string(json, "version", version_string());
    write_object_end(json);
    return true;
}

static bool answer_page(const Service *service, const Json *body, Buffer *html, Error *error)
{
    (void)service;
    (void)body;
    (void)error;
    buffer_append_text(html, (const char *)PAGE_HTML);
    return true;
}

static const Route ROUTES[] = {
    {"/", .is_public = true, .answer = answer_page, .content_type = "text/html; charset=utf-8"},
    {"/health", .is_public = true, .answer = answer_health},
    {"/ping", .ignores_post = true, .is_public = true, .answer = answer_health},
    {"/metrics", .is_public = true, .answer = answer_metrics,
     .content_type = PROMETHEUS_CONTENT_TYPE},
    {"/version", .answer = answer_version},
    {"/v1/models", .answer = openai_models},
    {"/tokenize", .is_post = true, .answer = openai_tokenize},
    {"/detokenize", .is_post = true, .answer = openai_detokenize},
    {"/v1/chat/completions", .is_post = true, .dialect = &OPENAI_CHAT},
    {"/v1/completions", .is_post = true, .dialect = &OPENAI_COMPLETIONS},
    {"/v1/responses", .is_post = true, .dialect = &OPENAI_RESPONSES},
    {"/v1/responses/input_tokens", .is_post = true, .answer = responses_count_tokens},
    {"/v1/responses/{id}", .fetch = responses_fetch, .remove = responses_delete},
    {"/v1/messages", .is_post = true, .dialect = &ANTHROPIC_MESSAGES,
     .write_error = anthropic_write_error},
    {"/v1/messages/count_tokens", .is_post = true, .answer = anthropic_count_tokens,
     .write_error = anthropic_write_error},
};

static bool matches(const char *pattern, const char *path)
{
    size_t fixed = strcspn(pattern, "{");
    if (!pattern[fixed]) {
        return strcmp(pattern, path) == 0;
    }
    return strncmp(pattern, path, fixed) == 0 && path[fixed] && !strchr(path + fixed, '/');
}

const Route *route_find(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        if (matches(ROUTES[i].path, path)) {
            return &ROUTES[i];
        }
    }
    return NULL;
}

void route_refuse_unknown(Error *error)
{
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", ROUTES[i].path);
    }
    error_set(error, ERROR_NOT_FOUND,
              "no such path; this server has %s, so an OpenAI client's base URL ends in /v1, "
              "and an Anthropic client's does not",
              buffer_text(&known));
    buffer_free(&known);
}

static bool read_object(const Route *route, const Service *service, const Json *body,
                        Prepared *prepared, Error *error)
{
    Service own = *service;
    own.downloads = &prepared->downloads;
    if (!route->dialect) {
        return route->answer(&own, body, &prepared->json, error);
    }
    Job job = job_new(service->rules);
    if (route->dialect->read(&own, body, &job, error)) {
        prepared->generation = generation_create(service, &job);
    }
    job_free(&job);
    return prepared->generation != NULL;
}

bool route_prepare(const Route *route, const Service *service, const char *body, size_t size,
                   Prepared *prepared, Error *error)
{
    Json *json = body_parse(body, size, error);
    if (!json) {
        return false;
    }
    bool ok = json_object_is_type(json, json_type_object) ||
              error_set(error, ERROR_INVALID, "the body must be a JSON object");
    ok = ok && service_check_model(service, json, error);
    ok = ok && read_object(route, service, json, prepared, error);
    json_object_put(json);
    /* Nothing is fetched for a body that has another fault. */
    if (!ok && error->kind == ERROR_BUSY && downloads_are_due(&prepared->downloads)) {
        return true;
    }
    downloads_free(&prepared->downloads);
    return ok;
}

void route_write_error(const Route *route, int status, const Error *error, Buffer *json)
{
    (route && route->write_error ? route->write_error : write_error)(status, error, json);
}
