/* From the body of /v1/responses to a job. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "server/openai/reading.h"
#include "server/responses/internal.h"
#include "server/responses/responses.h"
#include "server/writer.h"

static const Unsupported UNSUPPORTED[] = {
    {"background", "false"}, {"conversation", NULL}, {"prompt", NULL}, {"context_management", "[]"},
    {"moderation", NULL},    {"top_logprobs", "0"},  {"n", "1"},
};

/* What a response repeats of its request. */
static const struct {
    const char *field;
    const char *absent;
} REPEATED[] = {
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"previous_response_id", "null"},
    {"reasoning", "null"},
    {"store", "true"},
    {"temperature", "null"},
    {"text", "{\"format\":{\"type\":\"text\"}}"},
    {"tool_choice", "\"auto\""},
    {"tools", "[]"},
    {"top_p", "null"},
};

static void state_free(void *context)
{
    ResponseState *state = context;
    buffer_free(&state->settings);
    buffer_free(&state->input);
    json_object_put(state->tools);
    free(state);
}

static ResponseState *state_create(void)
{
    ResponseState *state = memory_new(1, sizeof *state);
    state->tools = json_object_new_object();
    return state;
}

static void keep_settings(const Json *body, Buffer *settings)
{
    for (size_t i = 0; i < COUNT_OF(REPEATED); i++) {
        Json *value = json_member(body, REPEATED[i].field);
        if (value) {
            write_tree(settings, REPEATED[i].field, value);
        } else {
            write_json(settings, REPEATED[i].field, REPEATED[i].absent, strlen(REPEATED[i].absent));
        }
    }
}

static bool keep_input(const Service *service, Json *items, Buffer *input, Error *error)
{
    write_tree(input, NULL, items);
    return input->size <= service_max_body_bytes(service) ||
           error_field(error, "store",
                       "a stored conversation may be at most %zu bytes; set store to false",
                       service_max_body_bytes(service));
}

/* Instructions are this request's own: the next response does not inherit them. */
static bool read_input(const Service *service, const Json *body, Turn *turn, Buffer *kept,
                       Error *error)
{
    Conversation *conversation = &turn->conversation;
    if (json_member(body, "instructions") &&
        !read_text(body, "instructions", &conversation_add(conversation, "system", "", 0)->content,
                   error)) {
        return false;
    }
    Json *items = responses_gather_input(service, body, error);
    if (!items) {
        return false;
    }
    Json *own = json_member(body, "input");
    size_t own_count =
        json_object_is_type(own, json_type_array) ? json_object_array_length(own) : own != NULL;
    bool ok =
        responses_read_items(items, json_object_array_length(items) - own_count, turn, error) &&
        (!kept || keep_input(service, items, kept, error));
    json_object_put(items);
    return ok;
}

static bool read_format(const Json *body, Demands *demands, Error *error)
{
    const char *field = "text.format";
    Json *text = NULL;
    if (!read_container(body, "text", json_type_object, &text, error)) {
        return false;
    }
    Json *format = json_member(text, "format");
    const char *type = format ? member_text(format, "type") : "text";
    demands->output_field = field;
    if (strcmp(type, "json_object") == 0) {
        demands->output = OUTPUT_JSON_OBJECT;
    } else if (strcmp(type, "json_schema") == 0 && json_member(format, "schema")) {
        demands->output = OUTPUT_JSON_SCHEMA;
        demands->source = json_member(format, "schema");
    } else if (strcmp(type, "text") != 0) {
        return error_field(error, field,
                           "%s must have the type text, json_object, or json_schema with a schema",
                           field);
    }
    return true;
}

static bool read_turn(const Service *service, const Json *body, Turn *turn, Json *tool_names,
                      Buffer *kept, Error *error)
{
    Json *reasoning = NULL;
    return refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED), error) &&
           read_input(service, body, turn, kept, error) &&
           responses_read_tools(body, turn, tool_names, error) &&
           read_format(body, &turn->demands, error) &&
           read_container(body, "reasoning", json_type_object, &reasoning, error) &&
           json_read_string(reasoning, "effort", &turn->effort, error);
}

/* The other things that can be included belong to tools that we refuse. */
static bool read_include(const Json *body, Job *job, Error *error)
{
    Json *include = NULL;
    if (!read_container(body, "include", json_type_array, &include, error)) {
        return false;
    }
    for (size_t i = 0; include && i < json_object_array_length(include); i++) {
        Json *entry = json_object_array_get_idx(include, i);
        const char *name = entry ? json_object_get_string(entry) : "";
        if (strcmp(name, "message.output_text.logprobs") == 0) {
            return error_field(error, "include",
                               "include: %s is not supported; ask /v1/chat/completions", name);
        }
        job->carry_reasoning |= strcmp(name, "reasoning.encrypted_content") == 0;
    }
    return true;
}

bool responses_read_job(const Service *service, const Json *body, Job *job, Error *error)
{
    ResponseState *state = state_create();
    job->dialect_state = state;
    job->free_dialect_state = state_free;
    keep_settings(body, &state->settings);

    Turn turn = turn_new(service, body, "input", "max_output_tokens");
    bool stored = true;
    bool ok = json_read_bool(body, "store", &stored, error) &&
              read_turn(service, body, &turn, state->tools, stored ? &state->input : NULL, error) &&
              read_include(body, job, error) && read_settings(service, body, job, error) &&
              json_read_int(body, turn.limit_field, 1, INT_MAX, &job->request.max_tokens, error) &&
              turn_make_job(service, body, &turn, job, error);
    turn_free(&turn);
    return ok;
}

bool responses_count_tokens(const Service *service, const Json *body, Buffer *json, Error *error)
{
    Turn turn = turn_new(service, body, "input", "max_output_tokens");
    Json *tool_names = json_object_new_object();
    bool ok = read_turn(service, body, &turn, tool_names, NULL, error) &&
              turn_count_tokens(service, body, &turn, "response.input_tokens", json, error);
    json_object_put(tool_names);
    turn_free(&turn);
    return ok;
}
