/* What a request takes from the store, and the routes that show and delete what is there. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/body.h"
#include "server/content.h"
#include "server/responses/internal.h"
#include "server/responses/responses.h"
#include "server/responses/store.h"
#include "server/writer.h"

static bool refuse_missing(const char *field, const char *id, Error *error)
{
    error_field(error, field,
                "%s: `%.100s` was not found. It was not stored, or it was deleted or forgotten",
                field, id);
    error->kind = ERROR_NOT_FOUND;
    return false;
}

bool responses_fetch(const Service *service, const char *id, Buffer *json, Error *error)
{
    return store_get(service->responses, id, NULL, json) || refuse_missing("id", id, error);
}

bool responses_delete(const Service *service, const char *id, Buffer *json, Error *error)
{
    if (!store_delete(service->responses, id)) {
        return refuse_missing("id", id, error);
    }
    write_object(json, NULL);
    write_string(json, "id", id);
    write_string(json, "object", "response.deleted");
    write_bool(json, "deleted", true);
    write_object_end(json);
    return true;
}

static void append_all(Json *items, const Json *more)
{
    for (size_t i = 0; i < json_object_array_length(more); i++) {
        json_object_array_add(items, json_object_get(json_object_array_get_idx(more, i)));
    }
}

static bool append_previous(const Service *service, const char *id, Json *items, Error *error)
{
    StoredResponse stored = {0};
    if (!store_get(service->responses, id, &stored.input, &stored.response)) {
        return refuse_missing("previous_response_id", id, error);
    }
    Json *input = body_parse(stored.input.data, stored.input.size, error);
    Json *response = input ? json_parse(stored.response.data, stored.response.size, error) : NULL;
    bool ok = response != NULL;
    if (ok) {
        append_all(items, input);
        append_all(items, json_member(response, "output"));
    }
    json_object_put(input);
    json_object_put(response);
    buffer_free(&stored.input);
    buffer_free(&stored.response);
    return ok || error_prefix(error, "previous_response_id");
}

/* The stored response that the last reference led to: the next one is likely to lead there too. */
typedef struct {
    const Service *service;
    Json *response;
    size_t bytes_read;
} References;

static bool open_response(References *references, const char *item_id, Error *error)
{
    const char *first = strchr(item_id, '_');
    const char *digits = first ? first + 1 : item_id;
    char *id = string_format(RESPONSE_ID_PREFIX "%.*s", (int)strcspn(digits, "_"), digits);
    Buffer text = {0};
    if (strcmp(id, member_text(references->response, "id")) != 0 &&
        store_get(references->service->responses, id, NULL, &text)) {
        json_object_put(references->response);
        references->response = json_parse(text.data, text.size, error);
        references->bytes_read += text.size;
    }
    free(id);
    buffer_free(&text);
    return references->bytes_read <= RESPONSES_MAX_REFERRED_BYTES ||
           error_field(error, "input", "input may refer to at most %d bytes of stored responses",
                       RESPONSES_MAX_REFERRED_BYTES);
}

/* Each item can be referred to once, so that a short body cannot stand for a huge input. */
static bool append_referred(References *references, const char *id, Json *items, Error *error)
{
    if (!open_response(references, id, error)) {
        return false;
    }
    Json *output = json_member(references->response, "output");
    for (size_t i = 0; output && i < json_object_array_length(output); i++) {
        Json *item = json_object_array_get_idx(output, i);
        if (strcmp(member_text(item, "id"), id) == 0) {
            json_object_array_add(items, json_object_get(item));
            json_object_array_del_idx(output, i, 1);
            return true;
        }
    }
    return refuse_missing("input", id, error);
}

static bool is_reference(const Json *item)
{
    if (json_member(item, "type")) {
        return strcmp(member_text(item, "type"), "item_reference") == 0;
    }
    return json_member(item, "id") && !json_member(item, "role");
}

static bool append_input(const Service *service, Json *input, Json *items, Error *error)
{
    if (json_object_is_type(input, json_type_string)) {
        Json *message = json_object_new_object();
        json_object_object_add(message, "role", json_object_new_string("user"));
        json_object_object_add(message, "content", json_object_get(input));
        json_object_array_add(items, message);
        return true;
    }
    if (!json_object_is_type(input, json_type_array)) {
        return (!input && json_object_array_length(items) > 0) ||
               error_field(error, "input", "input must be a string or an array of items");
    }
    References references = {.service = service};
    bool ok = true;
    for (size_t i = 0; ok && i < json_object_array_length(input); i++) {
        Json *item = json_object_array_get_idx(input, i);
        if (is_reference(item)) {
            ok = append_referred(&references, member_text(item, "id"), items, error);
        } else {
            json_object_array_add(items, json_object_get(item));
        }
    }
    json_object_put(references.response);
    return ok;
}

Json *responses_gather_input(const Service *service, const Json *body, Error *error)
{
    const char *previous = NULL;
    Json *items = json_object_new_array();
    if (!json_read_string(body, "previous_response_id", &previous, error) ||
        (previous && !append_previous(service, previous, items, error)) ||
        !append_input(service, json_member(body, "input"), items, error)) {
        json_object_put(items);
        return NULL;
    }
    return items;
}
