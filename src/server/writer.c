#include "server/writer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* A value needs a comma unless it follows an opening, a key, or the "data: " of an event. */
static void separate(Buffer *json)
{
    if (json->size > 0 && !strchr("{[: ", json->data[json->size - 1])) {
        buffer_append_byte(json, ',');
    }
}

static void begin_value(Buffer *json, const char *key)
{
    if (key) {
        write_key(json, key, strlen(key));
    } else {
        separate(json);
    }
}

/* JSON allows the last three as they are, but some readers of event streams break lines there. */
static bool needs_escape(int32_t character)
{
    return character < ' ' || character == '"' || character == '\\' || character == 0x85 ||
           character == 0x2028 || character == 0x2029;
}

static void append_escape(Buffer *json, int32_t character)
{
    if (character == '"' || character == '\\') {
        buffer_printf(json, "\\%c", character);
    } else if (character == '\n') {
        buffer_append_text(json, "\\n");
    } else {
        buffer_printf(json, "\\u%04x", character < 0 ? 0xFFFD : character);
    }
}

static void append_quoted(Buffer *json, const char *text, size_t size)
{
    buffer_append_byte(json, '"');
    size_t plain = 0; /* where the run of bytes that need no escape began */
    for (size_t at = 0; at < size;) {
        int32_t character = -1;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &character);
        size_t next = at + (size_t)MAX(length, 1);
        if (needs_escape(character)) {
            buffer_append(json, text + plain, at - plain);
            append_escape(json, character);
            plain = next;
        }
        at = next;
    }
    buffer_append(json, text + plain, size - plain);
    buffer_append_byte(json, '"');
}

void write_key(Buffer *json, const char *text, size_t size)
{
    separate(json);
    append_quoted(json, text, size);
    buffer_append_byte(json, ':');
}

void write_object(Buffer *json, const char *key)
{
    begin_value(json, key);
    buffer_append_byte(json, '{');
}

void write_object_end(Buffer *json)
{
    buffer_append_byte(json, '}');
}

void write_array(Buffer *json, const char *key)
{
    begin_value(json, key);
    buffer_append_byte(json, '[');
}

void write_array_end(Buffer *json)
{
    buffer_append_byte(json, ']');
}

void write_empty_array(Buffer *json, const char *key)
{
    write_array(json, key);
    write_array_end(json);
}

void write_bool(Buffer *json, const char *key, bool value)
{
    begin_value(json, key);
    buffer_append_text(json, value ? "true" : "false");
}

void write_null(Buffer *json, const char *key)
{
    begin_value(json, key);
    buffer_append_text(json, "null");
}

/* printf would hold the event loop for 25 ms over a long prompt's ids. */
void write_integer(Buffer *json, const char *key, int64_t value)
{
    char text[sizeof "-9223372036854775808"];
    size_t start = sizeof text;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do {
        text[--start] = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest > 0);
    if (value < 0) {
        text[--start] = '-';
    }
    begin_value(json, key);
    buffer_append(json, text + start, sizeof text - start);
}

void write_float(Buffer *json, const char *key, float value)
{
    assert(isfinite(value));
    begin_value(json, key);
    buffer_printf(json, value == truncf(value) ? "%.1f" : "%.17g", (double)value);
}

void write_ids(Buffer *json, const char *key, const int32_t *ids, size_t count)
{
    write_array(json, key);
    for (size_t i = 0; i < count; i++) {
        write_integer(json, NULL, ids[i]);
    }
    write_array_end(json);
}

void write_text(Buffer *json, const char *key, const char *text, size_t size)
{
    begin_value(json, key);
    append_quoted(json, text, size);
}

void write_string(Buffer *json, const char *key, const char *text)
{
    if (text) {
        write_text(json, key, text, strlen(text));
    } else {
        write_null(json, key);
    }
}

void write_json(Buffer *json, const char *key, const char *text, size_t size)
{
    begin_value(json, key);
    buffer_append(json, text, size);
}

static void write_double(Buffer *json, const char *key, double value)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.15g", value);
    if (strtod(digits, NULL) != value) {
        snprintf(digits, sizeof digits, "%.17g", value);
    }
    begin_value(json, key);
    buffer_printf(json, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
}

void write_tree(Buffer *json, const char *key, Json *tree)
{
    json_type type = json_object_get_type(tree);
    if (type == json_type_object) {
        write_object(json, key);
        json_object_object_foreach(tree, name, member)
        {
            write_tree(json, name, member);
        }
        write_object_end(json);
    } else if (type == json_type_array) {
        write_array(json, key);
        for (size_t i = 0; i < json_object_array_length(tree); i++) {
            write_tree(json, NULL, json_object_array_get_idx(tree, i));
        }
        write_array_end(json);
    } else if (type == json_type_string) {
        write_text(json, key, json_object_get_string(tree),
                   (size_t)json_object_get_string_len(tree));
    } else if (type == json_type_boolean) {
        write_bool(json, key, json_object_get_boolean(tree));
    } else if (type == json_type_int) {
        write_integer(json, key, json_object_get_int64(tree));
    } else if (type == json_type_double && isfinite(json_object_get_double(tree))) {
        write_double(json, key, json_object_get_double(tree));
    } else {
        write_null(json, key);
    }
}

void write_event(Buffer *events, const char *type)
{
    buffer_printf(events, "event: %s\ndata: ", type);
    write_object(events, NULL);
    write_string(events, "type", type);
}

void write_event_end(Buffer *events)
{
    buffer_append_text(events, "}\n\n");
}
