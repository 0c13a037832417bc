/* Clients send what OpenAI's API allows, and gpt-oss's template takes less. It shows only a
 * message's first call, names a result after the latest call, refuses a call that has both
 * reasoning and content, and fails on some tools. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/harmony.h"
#include "text/chat/json_scan.h"

static void append_trimmed(Buffer *text, const Buffer *more, const char *gap)
{
    size_t size = more->size;
    const char *start = trim_blanks(buffer_text(more), &size);
    buffer_append_text(text, size > 0 ? gap : "");
    buffer_append(text, start, size);
}

void harmony_join(const Buffer *reasoning, const Buffer *preamble, Buffer *text)
{
    size_t before = text->size;
    append_trimmed(text, reasoning, "");
    append_trimmed(text, preamble, text->size > before ? "\n\n" : "");
}

/* ---- Messages ---- */

static size_t length_of(const Json *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static void copy_message(const Message *message, Conversation *fitted)
{
    Message *copy = conversation_add(fitted, message->role, buffer_text(&message->content),
                                     message->content.size);
    if (message->reasoning.size > 0) {
        buffer_append(&copy->reasoning, message->reasoning.data, message->reasoning.size);
    }
    copy->name = string_copy(message->name);
    copy->tool_call_id = string_copy(message->tool_call_id);
}

static void add_call(const Message *message, size_t index, Conversation *fitted)
{
    Message *single = conversation_add(fitted, message->role, "", 0);
    single->tool_calls = json_object_new_array();
    json_object_array_add(single->tool_calls,
                          json_object_get(json_object_array_get_idx(message->tool_calls, index)));
    if (index == 0) {
        harmony_join(&message->reasoning, &message->content, &single->reasoning);
    }
}

typedef struct {
    size_t call;
    const Message *message;
} Result;

/* For each of the results after a message, the call that it answers: the one with its id, or else
 * the one at its place. */
static Result *match_results(const Message *message, size_t result_count)
{
    size_t call_count = length_of(message->tool_calls);
    Json *by_id = json_object_new_object();
    for (size_t i = 0; i < call_count; i++) {
        Json *call = json_object_array_get_idx(message->tool_calls, i);
        const char *id = json_object_get_string(json_member(call, "id"));
        if (id) {
            /* An id that two calls share tells nothing. */
            bool is_shared = json_object_object_get_ex(by_id, id, NULL);
            json_object_object_add(by_id, id, is_shared ? NULL : json_object_new_uint64(i));
        }
    }
    Result *results = memory_new(result_count, sizeof *results);
    for (size_t i = 0; i < result_count; i++) {
        const char *id = message[1 + i].tool_call_id;
        Json *index = id ? json_member(by_id, id) : NULL;
        results[i].message = &message[1 + i];
        results[i].call = index ? (size_t)json_object_get_uint64(index) : MIN(i, call_count - 1);
    }
    json_object_put(by_id);
    return results;
}

static int compare_results(const void *left, const void *right)
{
    const Result *a = left;
    const Result *b = right;
    if (a->call != b->call) {
        return a->call < b->call ? -1 : 1;
    }
    return (a->message > b->message) - (a->message < b->message);
}

/* Each call becomes a message, which its results follow. */
static void add_calls(const Message *message, size_t result_count, Conversation *fitted)
{
    Result *results = match_results(message, result_count);
    qsort(results, result_count, sizeof *results, compare_results);
    size_t next = 0;
    for (size_t call = 0; call < length_of(message->tool_calls); call++) {
        add_call(message, call, fitted);
        for (; next < result_count && results[next].call == call; next++) {
            copy_message(results[next].message, fitted);
        }
    }
    free(results);
}

/* ---- Tools ---- */

/* The template joins the default of a choice to its text as it is, so that must be a string. */
static void spell_default(Json *schema)
{
    Json *value = NULL;
    if ((json_member(schema, "enum") || json_member(schema, "oneOf")) &&
        json_object_object_get_ex(schema, "default", &value) &&
        !json_object_is_type(value, json_type_string)) {
        const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
        json_object_object_add(schema, "default", json_object_new_string(text));
    }
}

static void fit_function(Json *function)
{
    if (!json_object_is_type(function, json_type_object)) {
        return;
    }
    if (!json_member(function, "description")) {
        json_object_object_add(function, "description", json_object_new_string(""));
    }
    Json *properties = json_member(json_member(function, "parameters"), "properties");
    if (json_object_is_type(properties, json_type_object)) {
        json_object_object_foreach(properties, key, schema)
        {
            (void)key;
            spell_default(schema);
        }
    }
}

void harmony_fit_conversation(const Conversation *given, Conversation *fitted)
{
    fitted->template_kwargs = json_object_get(given->template_kwargs);
    fitted->add_generation_prompt = given->add_generation_prompt;
    fitted->continue_final_message = given->continue_final_message;
    if (given->tools) {
        json_object_deep_copy(given->tools, &fitted->tools, NULL);
    }
    for (size_t i = 0; i < length_of(fitted->tools); i++) {
        fit_function(json_member(json_object_array_get_idx(fitted->tools, i), "function"));
    }
    for (size_t i = 0; i < given->count;) {
        const Message *message = &given->messages[i++];
        if (length_of(message->tool_calls) == 0 || strcmp(message->role, "assistant") != 0) {
            copy_message(message, fitted);
            continue;
        }
        size_t first_result = i;
        while (i < given->count && strcmp(given->messages[i].role, "tool") == 0) {
            i++;
        }
        add_calls(message, i - first_result, fitted);
    }
}

/* ---- Effort ---- */

/* The model always reasons, so the least effort is the nearest to none. */
static const struct {
    const char *asked;
    const char *known;
} EFFORTS[] = {
    {"none", "low"},  {"minimal", "low"}, {"low", "low"},  {"medium", "medium"},
    {"high", "high"}, {"xhigh", "high"},  {"max", "high"},
};

bool harmony_fit_effort(Json *variables, Error *error)
{
    const char *field = "reasoning_effort";
    Json *thinks = json_member(variables, "enable_thinking");
    const char *asked = json_object_get_string(json_member(variables, field));
    if (!asked && thinks && !json_object_get_boolean(thinks)) {
        asked = "none";
    }
    if (!asked) {
        json_object_object_del(variables, field); /* a null would hide the template's default */
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(EFFORTS); i++) {
        if (strcmp(asked, EFFORTS[i].asked) == 0) {
            json_object_object_add(variables, field, json_object_new_string(EFFORTS[i].known));
            return true;
        }
    }
    return error_field(error, field,
                       "this model has no reasoning effort \"%.40s\"; use low, medium or high",
                       asked);
}
