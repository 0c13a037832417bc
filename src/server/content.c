#include "server/content.h"

#include <stdio.h>
#include <string.h>

#include "server/writer.h"

#define CARRIER_PREFIX "nybble:"

/* The kinds of part that hold text, and the member that holds it. */
static const struct {
    const char *type;
    const char *member;
} TEXT_PARTS[] = {
    {"text", "text"},
    {"input_text", "text"},
    {"output_text", "text"},
    {"reasoning_text", "text"},
    {"summary_text", "text"},
    {"refusal", "refusal"},
    {"tool_reference", "tool_name"},
};

/* The kinds of part that hold something else. */
typedef struct {
    const char *type;
    const char *noun;
    bool is_image; /* as a file, which a model with a tower takes */
} Medium;

static const Medium MEDIA[] = {
    {"image_url", "An image", true},     {"input_image", "An image", true},
    {"image", "An image", true},         {"image_embeds", "An image", false},
    {"video_url", "A video", false},     {"video", "A video", false},
    {"audio_url", "A recording", false}, {"input_audio", "A recording", false},
    {"file", "A file", false},           {"input_file", "A file", false},
    {"document", "A document", false},
};

static void append_string(Buffer *text, Json *string)
{
    buffer_append(text, json_object_get_string(string), (size_t)json_object_get_string_len(string));
}

const char *member_text(const Json *object, const char *key)
{
    Json *member = json_member(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : "";
}

bool read_name(const Json *object, const char *key, const char **name, Error *error)
{
    *name = "";
    return json_read_string(object, key, name, error) &&
           (**name || error_field(error, key, "%s is required", key));
}

bool read_text(const Json *object, const char *key, Buffer *text, Error *error)
{
    Json *member = json_member(object, key);
    if (json_object_is_type(member, json_type_string)) {
        append_string(text, member);
    } else if (member) {
        return error_field(error, key, "%s must be a string", key);
    }
    return true;
}

static bool read_part_text(const Json *holder, const char *type, const char *member, Buffer *text,
                           Error *error)
{
    if (!json_object_is_type(json_member(holder, member), json_type_string)) {
        return error_set(error, ERROR_INVALID, "a %s part of content needs a string in %s", type,
                         member);
    }
    return read_text(holder, member, text, error);
}

static bool is_plain_document(const Json *part)
{
    return strcmp(member_text(part, "type"), "document") == 0 &&
           strcmp(member_text(json_member(part, "source"), "type"), "text") == 0;
}

/* vLLM lets an image's part leave its type out. */
static const char *default_type(const Json *part)
{
    return json_member(part, "image_url") ? "image_url" : "text";
}

static bool read_text_part(Json *part, Buffer *text, Error *error)
{
    if (json_object_is_type(part, json_type_string)) {
        append_string(text, part);
        return true;
    }
    const char *type = default_type(part);
    if (!json_read_string(part, "type", &type, error)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(TEXT_PARTS); i++) {
        if (strcmp(type, TEXT_PARTS[i].type) == 0) {
            return read_part_text(part, type, TEXT_PARTS[i].member, text, error);
        }
    }
    if (is_plain_document(part)) {
        const char *labels[] = {member_text(part, "title"), member_text(part, "context")};
        for (size_t i = 0; i < COUNT_OF(labels); i++) {
            buffer_printf(text, "%s%s", labels[i], *labels[i] ? "\n" : "");
        }
        return read_part_text(json_member(part, "source"), type, "data", text, error);
    }
    return error_set(error, ERROR_INVALID, "content of type %.40s is not supported; leave it out",
                     type);
}

/* Parts are joined as vLLM joins them. */
bool content_read(Json *json, Buffer *text, Error *error)
{
    if (json_object_is_type(json, json_type_string)) {
        append_string(text, json);
    } else if (json_object_is_type(json, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(json); i++) {
            buffer_append_text(text, i > 0 ? "\n" : "");
            if (!read_text_part(json_object_array_get_idx(json, i), text, error)) {
                return false;
            }
        }
    } else if (json) {
        return error_set(error, ERROR_INVALID, "content must be a string, an array or null");
    }
    return true;
}

/* NULL for any other part. */
static const Medium *medium_of(const Json *part)
{
    const char *type = json_member(part, "type") ? member_text(part, "type") : default_type(part);
    for (size_t i = 0; i < COUNT_OF(MEDIA); i++) {
        if (strcmp(type, MEDIA[i].type) == 0 && !is_plain_document(part)) {
            return &MEDIA[i];
        }
    }
    return NULL;
}

bool content_read_part(ContentReader *reader, Json *part, const char *place, Error *error)
{
    Turn *turn = reader->turn;
    const Service *service = turn->service;
    const Medium *medium = medium_of(part);
    bool is_image = medium && medium->is_image;
    if (is_image && service->sight.takes_images) {
        size_t earlier = turn->attachments.count;
        if (!attachments_add(&turn->attachments, service, part, place, reader->message, error)) {
            return false;
        }
        if (turn->attachments.count > earlier) {
            reader->follows_text = false;
            return true;
        }
    }
    Buffer *text = &reader->message->content;
    buffer_append_text(text, reader->follows_text ? "\n" : "");
    reader->follows_text = true;
    if (medium && service->drops_media) {
        buffer_printf(text, "[%s was left out here, as this model cannot take it.]", medium->noun);
        return true;
    }
    if (is_image) {
        return error_set(error, ERROR_INVALID,
                         "images are not supported, as %s; leave the image out, or start the "
                         "server with --drop-unsupported-media",
                         service->sight.why_not);
    }
    return read_text_part(part, text, error);
}

bool content_read_member(Turn *turn, const Json *object, const char *key, const char *place,
                         Message *message, Error *error)
{
    Json *parts = json_member(object, key);
    if (!json_object_is_type(parts, json_type_array)) {
        return content_read(parts, &message->content, error);
    }
    ContentReader reader = {.turn = turn, .message = message};
    for (size_t i = 0; i < json_object_array_length(parts); i++) {
        char own_place[PLACE_BYTES];
        snprintf(own_place, sizeof own_place, "%.56s: %.12s[%zu]", place, key, i);
        if (!content_read_part(&reader, json_object_array_get_idx(parts, i), own_place, error)) {
            return error_prefix(error, "%s[%zu]", key, i);
        }
    }
    return true;
}

/* Appends {"type": "function", "function": {"name": name}} and whatever `entry` already holds. */
static Json *add_function(Json **array, Json *entry, const char *name)
{
    Json *function = json_object_new_object();
    json_object_object_add(function, "name", json_object_new_string(name));
    json_object_object_add(entry, "type", json_object_new_string("function"));
    json_object_object_add(entry, "function", function);
    if (!*array) {
        *array = json_object_new_array();
    }
    json_object_array_add(*array, entry);
    return function;
}

bool conversation_add_tool(Conversation *conversation, const char *name, const Json *source,
                           Json *schema, Error *error)
{
    Json *description = json_member(source, "description");
    bool strict = false;
    if (description && !json_object_is_type(description, json_type_string)) {
        return error_set(error, ERROR_INVALID, "description must be a string");
    }
    if (schema && !json_object_is_type(schema, json_type_object)) {
        return error_set(error, ERROR_INVALID, "the schema of a tool must be an object");
    }
    if (!json_read_bool(source, "strict", &strict, error)) {
        return false;
    }
    Json *function = add_function(&conversation->tools, json_object_new_object(), name);
    if (description) {
        json_object_object_add(function, "description", json_object_get(description));
    }
    if (schema) {
        json_object_object_add(function, "parameters", json_object_get(schema));
    }
    if (strict) {
        json_object_object_add(function, "strict", json_object_new_boolean(true));
    }
    return true;
}

bool conversation_read_tools(Conversation *conversation, const Json *body, ToolReader *read,
                             void *context, Error *error)
{
    Json *tools = json_member(body, "tools");
    if (tools && !json_object_is_type(tools, json_type_array)) {
        return error_field(error, "tools", "tools must be an array");
    }
    for (size_t i = 0; tools && i < json_object_array_length(tools); i++) {
        Error cause = {0};
        if (!read(json_object_array_get_idx(tools, i), conversation, context, &cause)) {
            return error_field(error, "tools", "tools[%zu]: %s", i, cause.message);
        }
    }
    return true;
}

void message_add_call(Message *message, const char *id, const char *name, Json *arguments)
{
    Json *call = json_object_new_object();
    if (id) {
        json_object_object_add(call, "id", json_object_new_string(id));
    }
    json_object_object_add(add_function(&message->tool_calls, call, name), "arguments",
                           arguments ? arguments : json_object_new_object());
}

void write_carried_reasoning(Buffer *json, const char *key, const char *text, size_t size)
{
    Buffer carrier = {0};
    buffer_append_text(&carrier, CARRIER_PREFIX);
    buffer_append(&carrier, text, size);
    write_text(json, key, carrier.data, carrier.size);
    buffer_free(&carrier);
}

void read_carried_reasoning(const Json *object, const char *key, Buffer *text)
{
    const char *carrier = member_text(object, key);
    size_t skipped = strlen(CARRIER_PREFIX);
    if (strncmp(carrier, CARRIER_PREFIX, skipped) == 0) {
        size_t size = (size_t)json_object_get_string_len(json_member(object, key));
        buffer_append(text, carrier + skipped, size - skipped);
    }
}
