#include "text/chat/meaning.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/chat/harmony.h"
#include "text/chat/json_scan.h"

/* With its kind and size, so that no two sequences of these give the same bytes. */
static void put(Buffer *form, char kind, const void *data, size_t size)
{
    buffer_append_byte(form, kind);
    buffer_append(form, &size, sizeof size);
    buffer_append(form, data, size);
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static void put_value(Buffer *form, Json *value);

static void put_object(Buffer *form, Json *object)
{
    const char **keys = memory_new((size_t)json_object_object_length(object), sizeof *keys);
    size_t count = 0;
    for (struct lh_entry *entry = lh_table_head(json_object_get_object(object)); entry;
         entry = lh_entry_next(entry)) {
        keys[count++] = lh_entry_k(entry);
    }
    qsort((void *)keys, count, sizeof *keys, compare_keys);
    put(form, '{', &count, sizeof count);
    for (size_t i = 0; i < count; i++) {
        put(form, ':', keys[i], strlen(keys[i]));
        put_value(form, json_member(object, keys[i]));
    }
    free((void *)keys);
}

static void put_value(Buffer *form, Json *value)
{
    int64_t whole = 0;
    if (json_object_is_type(value, json_type_object)) {
        put_object(form, value);
    } else if (json_object_is_type(value, json_type_array)) {
        size_t count = json_object_array_length(value);
        put(form, '[', &count, sizeof count);
        for (size_t i = 0; i < count; i++) {
            put_value(form, json_object_array_get_idx(value, i));
        }
    } else if (json_object_is_type(value, json_type_string)) {
        put(form, '"', json_object_get_string(value), (size_t)json_object_get_string_len(value));
    } else if (json_to_int64(value, &whole) && whole != INT64_MAX) {
        put(form, '0', &whole, sizeof whole);
    } else if (json_object_is_type(value, json_type_double)) {
        double number = json_object_get_double(value);
        put(form, '.', &number, sizeof number);
    } else {
        const char *spelling = json_object_to_json_string(value);
        put(form, '=', spelling, strlen(spelling));
    }
}

static void put_call(Buffer *form, const char *name, const char *arguments, size_t size)
{
    Error ignored;
    Json *object = json_parse(arguments, size, &ignored);
    put(form, '(', name, strlen(name));
    if (object) {
        put_value(form, object);
    } else {
        put(form, '?', arguments, size);
    }
    json_object_put(object);
}

static void put_trimmed(Buffer *form, const Buffer *text)
{
    size_t size = text->size;
    const char *start = trim_blanks(buffer_text(text), &size);
    put(form, ' ', start, size);
}

static void put_texts(Buffer *form, const Buffer *reasoning, const Buffer *content,
                      const ThinkTags *tags)
{
    if (tags_are_harmony(tags)) {
        Buffer joined = {0};
        harmony_join(reasoning, content, &joined);
        put_trimmed(form, &joined);
        buffer_free(&joined);
    } else {
        put_trimmed(form, reasoning);
        put_trimmed(form, content);
    }
}

static Digest meaning_of_first(const Parts *parts, size_t count, const ThinkTags *tags)
{
    Buffer form = {0};
    Buffer reasoning = {0};
    Buffer content = {0};
    for (size_t i = 0; i < count; i++) {
        const Part *part = &parts->items[i];
        const char *text = parts->text.data + part->start;
        size_t size = parts_end_of(parts, i) - part->start;
        if (part->kind != PART_CALL) {
            buffer_append(part->kind == PART_REASONING ? &reasoning : &content, text, size);
        } else if (!part->broken) {
            put_call(&form, part->name, text, size);
        }
    }
    put_texts(&form, &reasoning, &content, tags);
    Digest meaning = digest_extend((Digest){0}, form.data, form.size);
    buffer_free(&form);
    buffer_free(&reasoning);
    buffer_free(&content);
    return meaning;
}

Digest meaning_of(const Parts *parts, const ThinkTags *tags)
{
    return meaning_of_first(parts, parts->count, tags);
}

size_t meaning_read(const ParserOptions *options, const char *text, size_t size, Digest *meaning)
{
    Parts parts = {0};
    Parser *parser = parser_create(options, &parts);
    parser_push(parser, text, size);
    parser_finish(parser);
    parser_free(parser);

    size_t end = 0;
    size_t count = 0;
    for (; count < parts.count; count++) {
        const Part *part = &parts.items[count];
        if (part->kind == PART_CALL && !part->broken) {
            end = part->source_end;
        } else if (end > 0) {
            break;
        }
    }
    *meaning = meaning_of_first(&parts, count, options->think_tags);
    parts_free(&parts);
    return end;
}
