/* From the items of an input to the conversation type. One answer of the assistant's is a run of
 * items here: its reasoning, its message and its calls. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "server/responses/internal.h"

typedef struct {
    Turn *turn;
    char place[PLACE_BYTES]; /* of the item */
} Reader;

typedef bool ItemReader(const Json *item, Reader *reader, Error *error);

/* The last message if it is the assistant's, or NULL. */
static Message *last_answer(Conversation *conversation)
{
    Message *last =
        conversation->count > 0 ? &conversation->messages[conversation->count - 1] : NULL;
    return last && strcmp(last->role, "assistant") == 0 ? last : NULL;
}

static Message *add_answer(Conversation *conversation)
{
    return conversation_add(conversation, "assistant", "", 0);
}

static bool read_message(const Json *item, Reader *reader, Error *error)
{
    Conversation *conversation = &reader->turn->conversation;
    const char *role = NULL;
    if (!read_name(item, "role", &role, error)) {
        return false;
    }
    Message *message = strcmp(role, "assistant") == 0 ? last_answer(conversation) : NULL;
    bool goes_on =
        message && (message->tool_calls || (message->reasoning.data && message->content.size == 0));
    if (!goes_on) {
        message = conversation_add(conversation, role, "", 0);
    }
    return content_read_member(reader->turn, item, "content", reader->place, message, error);
}

/* From the best that the client has kept of it. */
static bool read_reasoning(const Json *item, Reader *reader, Error *error)
{
    Conversation *conversation = &reader->turn->conversation;
    Buffer text = {0};
    bool ok = content_read(json_member(item, "content"), &text, error);
    if (text.size == 0) {
        read_carried_reasoning(item, "encrypted_content", &text);
    }
    if (text.size == 0) {
        ok = ok && content_read(json_member(item, "summary"), &text, error);
    }
    if (text.size > 0) {
        Message *message = last_answer(conversation);
        if (!message || (message->content.size > 0 && !message->tool_calls)) {
            message = add_answer(conversation);
        }
        buffer_append_text(&message->reasoning, message->reasoning.size > 0 ? "\n" : "");
        buffer_append(&message->reasoning, text.data, text.size);
    }
    buffer_free(&text);
    return ok;
}

static bool add_call(const Json *item, Json *arguments, Reader *reader, Error *error)
{
    const char *id = NULL;
    const char *name = NULL;
    if (!read_name(item, "call_id", &id, error) || !read_name(item, "name", &name, error)) {
        return false;
    }
    Conversation *conversation = &reader->turn->conversation;
    Message *message = last_answer(conversation);
    char *shown = responses_tool_name(member_text(item, "namespace"), name);
    message_add_call(message ? message : add_answer(conversation), id, shown,
                     json_object_get(arguments));
    free(shown);
    return true;
}

static bool read_function_call(const Json *item, Reader *reader, Error *error)
{
    return add_call(item, json_member(item, "arguments"), reader, error);
}

static bool read_custom_call(const Json *item, Reader *reader, Error *error)
{
    Json *arguments = json_object_new_object();
    json_object_object_add(arguments, CUSTOM_PARAMETER,
                           json_object_get(json_member(item, "input")));
    bool ok = add_call(item, arguments, reader, error);
    json_object_put(arguments);
    return ok;
}

static bool read_call_output(const Json *item, Reader *reader, Error *error)
{
    const char *id = NULL;
    if (!read_name(item, "call_id", &id, error)) {
        return false;
    }
    Message *result = conversation_add(&reader->turn->conversation, "tool", "", 0);
    result->tool_call_id = string_copy(id);
    return content_read_member(reader->turn, item, "output", reader->place, result, error);
}

static const struct {
    const char *type;
    ItemReader *read;
} ITEMS[] = {
    {"message", read_message},
    {"reasoning", read_reasoning},
    {"function_call", read_function_call},
    {"function_call_output", read_call_output},
    {"custom_tool_call", read_custom_call},
    {"custom_tool_call_output", read_call_output},
};

static bool read_item(const Json *item, Reader *reader, Error *error)
{
    const char *type = "message";
    if (!json_read_string(item, "type", &type, error)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(ITEMS); i++) {
        if (strcmp(type, ITEMS[i].type) == 0) {
            return ITEMS[i].read(item, reader, error);
        }
    }
    return error_set(error, ERROR_INVALID, "an item of type %.40s is not supported", type);
}

bool responses_read_items(const Json *items, size_t first_own, Turn *turn, Error *error)
{
    Reader reader = {.turn = turn};
    for (size_t i = 0; i < json_object_array_length(items); i++) {
        if (i < first_own) {
            snprintf(reader.place, sizeof reader.place, "stored item %zu", i);
        } else {
            snprintf(reader.place, sizeof reader.place, "input[%zu]", i - first_own);
        }
        Error cause = {0};
        if (!read_item(json_object_array_get_idx(items, i), &reader, &cause)) {
            return error_field(error, "input", "%s: %s", reader.place, cause.message);
        }
    }
    return true;
}
