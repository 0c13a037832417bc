/* From OpenAI's messages to the conversation type. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "server/openai/reading.h"
#include "server/turn.h"

static const Unsupported UNSUPPORTED_IN_MESSAGE[] = {
    {"function_call", NULL},
    {"audio", NULL},
};

static const char *const TOOL_CHOICES[] = {
    [TOOLS_NONE] = "none",
    [TOOLS_AUTO] = "auto",
    [TOOLS_REQUIRED] = "required",
};

static bool read_calls(const Json *calls, Message *message, Error *error)
{
    for (size_t i = 0; calls && i < json_object_array_length(calls); i++) {
        Json *call = json_object_array_get_idx(calls, i);
        Json *function = json_member(call, "function");
        const char *id = NULL;
        const char *name = NULL;
        if (!json_read_string(call, "id", &id, error) ||
            !read_name(function, "name", &name, error)) {
            return error_prefix(error, "tool_calls[%zu]", i);
        }
        message_add_call(message, id, name, json_object_get(json_member(function, "arguments")));
    }
    return true;
}

static bool read_message(const Json *json, const char *place, Turn *turn, Error *error)
{
    const char *role = "";
    const char *name = NULL;
    const char *tool_call_id = NULL;
    Json *tool_calls = NULL;
    if (!refuse_unsupported(json, UNSUPPORTED_IN_MESSAGE, COUNT_OF(UNSUPPORTED_IN_MESSAGE),
                            error) ||
        !json_read_string(json, "role", &role, error) ||
        !json_read_string(json, "name", &name, error) ||
        !json_read_string(json, "tool_call_id", &tool_call_id, error) ||
        !read_container(json, "tool_calls", json_type_array, &tool_calls, error)) {
        return false;
    }
    if (!*role) {
        return error_set(error, ERROR_INVALID, "a message must be an object with a role");
    }
    Message *message = conversation_add(&turn->conversation, role, "", 0);
    message->name = string_copy(name);
    message->tool_call_id = string_copy(tool_call_id);
    const char *reasoning = json_member(json, "reasoning") ? "reasoning" : "reasoning_content";
    return content_read_member(turn, json, "content", place, message, error) &&
           read_text(json, "refusal", &message->content, error) &&
           read_text(json, reasoning, &message->reasoning, error) &&
           read_calls(tool_calls, message, error);
}

static bool read_messages(const Json *body, Turn *turn, Error *error)
{
    Json *messages = json_member(body, "messages");
    if (!json_object_is_type(messages, json_type_array)) {
        return error_field(error, "messages", "messages must be an array of messages");
    }
    for (size_t i = 0; i < json_object_array_length(messages); i++) {
        char place[PLACE_BYTES];
        snprintf(place, sizeof place, "messages[%zu]", i);
        Error cause = {0};
        if (!read_message(json_object_array_get_idx(messages, i), place, turn, &cause)) {
            return error_field(error, "messages", "%s: %s", place, cause.message);
        }
    }
    return true;
}

static bool read_tool(const Json *tool, Conversation *conversation, void *unused, Error *error)
{
    (void)unused;
    Json *function = json_member(tool, "function");
    const char *name = NULL;
    if (!function) {
        return error_set(error, ERROR_INVALID, "only tools with a function are supported");
    }
    return read_name(function, "name", &name, error) &&
           conversation_add_tool(conversation, name, function, json_member(function, "parameters"),
                                 error);
}

bool read_tool_choice(const Json *body, Demands *demands, Error *error)
{
    bool parallel = true;
    if (!json_read_bool(body, "parallel_tool_calls", &parallel, error)) {
        return false;
    }
    demands->one_call_at_most = !parallel;
    Json *choice = json_member(body, "tool_choice");
    const char *word = choice ? member_text(body, "tool_choice") : "auto";
    for (size_t i = 0; i < COUNT_OF(TOOL_CHOICES); i++) {
        if (strcmp(word, TOOL_CHOICES[i]) == 0) {
            demands->tool_choice = (ToolChoice)i;
            return true;
        }
    }
    Json *function = json_member(choice, "function");
    demands->tool_choice = TOOLS_NAMED;
    demands->tool_name = member_text(function ? function : choice, "name");
    return *demands->tool_name ||
           error_field(
               error, "tool_choice",
               "tool_choice must be \"none\", \"auto\" or \"required\", or name one function");
}

static bool read_conversation(const Json *body, Turn *turn, Error *error)
{
    return conversation_read_tools(&turn->conversation, body, read_tool, NULL, error) &&
           read_messages(body, turn, error);
}

bool read_chat_prompt(const Service *service, const Json *body, const Job *job, Prompt *prompt,
                      Error *error)
{
    Turn turn = turn_new(service, body, "messages", "max_tokens");
    bool ok = read_conversation(body, &turn, error) &&
              turn_make_prompt(service, body, &turn, job, prompt, error);
    turn_free(&turn);
    return ok;
}

bool read_chat_job(const Service *service, const Json *body, const char *limit_field, Job *job,
                   Error *error)
{
    Turn turn = turn_new(service, body, "messages", limit_field);
    bool ok = read_conversation(body, &turn, error) &&
              read_tool_choice(body, &turn.demands, error) &&
              demands_read_response_format(body, &turn.demands, error) &&
              turn_make_job(service, body, &turn, job, error);
    turn_free(&turn);
    return ok;
}
