/* From Anthropic's messages and their blocks to the conversation type. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "server/anthropic/reading.h"
#include "server/content.h"

/* Claude Code sends this header as a block of `system`. It is not meant for the model, and it
 * differs from one request to the next, so that nothing after it would ever be cached. */
#define BILLING_HEADER "x-anthropic-billing-header:"

/* One of their messages becomes several of ours if it holds tools' results. */
typedef struct {
    ContentReader content; /* its message is the one that further blocks go to, or NULL */
    const char *role;
    char place[PLACE_BYTES]; /* of the block */
} Reader;

typedef bool BlockReader(Reader *reader, Json *block, Error *error);

static Message *open_message(Reader *reader)
{
    ContentReader *content = &reader->content;
    if (!content->message) {
        content->message = conversation_add(&content->turn->conversation, reader->role, "", 0);
        content->follows_text = false;
    }
    return content->message;
}

static bool read_content_block(Reader *reader, Json *block, Error *error)
{
    open_message(reader);
    return content_read_part(&reader->content, block, reader->place, error);
}

static bool read_thinking(Reader *reader, Json *block, Error *error)
{
    Buffer *reasoning = &open_message(reader)->reasoning;
    if (!*member_text(block, "thinking")) {
        read_carried_reasoning(block, "signature", reasoning);
    } else if (reasoning->size > 0) {
        buffer_append_byte(reasoning, '\n');
    }
    return read_text(block, "thinking", reasoning, error);
}

/* Only Anthropic can decrypt it. */
static bool read_redacted_thinking(Reader *reader, Json *block, Error *error)
{
    (void)block;
    (void)error;
    open_message(reader);
    return true;
}

static bool read_tool_use(Reader *reader, Json *block, Error *error)
{
    const char *id = NULL;
    const char *name = NULL;
    if (!read_name(block, "id", &id, error) || !read_name(block, "name", &name, error)) {
        return false;
    }
    message_add_call(open_message(reader), id, name, json_object_get(json_member(block, "input")));
    /* The text around a call is one content, as it was sampled. */
    reader->content.follows_text = false;
    return true;
}

static bool read_tool_result(Reader *reader, Json *block, Error *error)
{
    const char *id = NULL;
    bool failed = false;
    if (!read_name(block, "tool_use_id", &id, error) ||
        !json_read_bool(block, "is_error", &failed, error)) {
        return false;
    }
    Turn *turn = reader->content.turn;
    reader->content.message = NULL;
    Message *result = conversation_add(&turn->conversation, "tool", "", 0);
    result->tool_call_id = string_copy(id);
    buffer_append_text(&result->content, failed ? "Error: " : "");
    return content_read_member(turn, block, "content", reader->place, result, error);
}

static const struct {
    const char *type;
    const char *role;
    BlockReader *read;
} BLOCKS[] = {
    {"thinking", "assistant", read_thinking},
    {"redacted_thinking", "assistant", read_redacted_thinking},
    {"tool_use", "assistant", read_tool_use},
    {"tool_result", "user", read_tool_result},
};

static bool read_block(Reader *reader, Json *block, Error *error)
{
    const char *type = member_text(block, "type");
    for (size_t i = 0; i < COUNT_OF(BLOCKS); i++) {
        if (strcmp(type, BLOCKS[i].type) != 0) {
            continue;
        }
        if (strcmp(reader->role, BLOCKS[i].role) != 0) {
            return error_set(error, ERROR_INVALID, "a %s block belongs in a message of the %s",
                             type, BLOCKS[i].role);
        }
        return BLOCKS[i].read(reader, block, error);
    }
    return read_content_block(reader, block, error);
}

static bool read_message(const Json *json, size_t index, Turn *turn, Error *error)
{
    Reader reader = {.content.turn = turn};
    if (!read_name(json, "role", &reader.role, error)) {
        return false;
    }
    Json *content = json_member(json, "content");
    if (!json_object_is_type(content, json_type_array)) {
        return content_read(content, &open_message(&reader)->content, error);
    }
    size_t count = json_object_array_length(content);
    if (count == 0) {
        open_message(&reader);
    }
    for (size_t i = 0; i < count; i++) {
        snprintf(reader.place, sizeof reader.place, "messages[%zu]: content[%zu]", index, i);
        if (!read_block(&reader, json_object_array_get_idx(content, i), error)) {
            return error_prefix(error, "content[%zu]", i);
        }
    }
    return true;
}

static bool is_billing_header(const Json *block)
{
    const char *text = member_text(block, "text");
    return strncmp(text, BILLING_HEADER, strlen(BILLING_HEADER)) == 0 && !strchr(text, '\n');
}

static bool read_system(Json *system, Turn *turn, Error *error)
{
    Reader reader = {.content.turn = turn, .role = "system", .place = "system"};
    if (!json_object_is_type(system, json_type_array)) {
        return !system || content_read(system, &open_message(&reader)->content, error);
    }
    for (size_t i = 0; i < json_object_array_length(system); i++) {
        Json *block = json_object_array_get_idx(system, i);
        if (!is_billing_header(block) && !read_content_block(&reader, block, error)) {
            return false;
        }
    }
    return true;
}

bool anthropic_read_messages(const Json *body, Turn *turn, Error *error)
{
    Error cause = {0};
    if (!read_system(json_member(body, "system"), turn, &cause)) {
        return error_field(error, "system", "system: %s", cause.message);
    }
    Json *messages = json_member(body, "messages");
    if (!json_object_is_type(messages, json_type_array) ||
        json_object_array_length(messages) == 0) {
        return error_field(error, "messages", "messages must be an array of at least one message");
    }
    for (size_t i = 0; i < json_object_array_length(messages); i++) {
        if (!read_message(json_object_array_get_idx(messages, i), i, turn, &cause)) {
            return error_field(error, "messages", "messages[%zu]: %s", i, cause.message);
        }
    }
    Conversation *conversation = &turn->conversation;
    const Message *last = &conversation->messages[conversation->count - 1];
    conversation->continue_final_message =
        strcmp(last->role, "assistant") == 0 && !last->tool_calls;
    return true;
}
