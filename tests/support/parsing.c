#include "support/parsing.h"

#include <string.h>

#include "text/chat/harmony.h"
#include "text/tokenizer/characters.h"

static const char TOOLS[] =
    "[{\"function\": {\"name\": \"g\"}}, {\"function\": {\"name\": \"f\", \"parameters\": {"
    "\"$defs\": {\"text\": {\"type\": \"string\"}, \"loop\": {\"$ref\": \"#/$defs/loop\"}},"
    "\"properties\": {\"s\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"},"
    "\"b\": {\"type\": \"boolean\"}, \"a\": {\"type\": \"array\"}, \"o\": {\"type\": \"object\"},"
    "\"s0\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]},"
    "\"ref\": {\"$ref\": \"#/$defs/text\"}, \"choice\": {\"enum\": [\"1\", true]},"
    "\"loop\": {\"$ref\": \"#/$defs/loop\"}}}}}]";

static const ThinkTags TAGS = {"<think>", "</think>", "\n\n"};

Json *parsing_tools(void)
{
    Error error = {0};
    return json_parse(TOOLS, strlen(TOOLS), &error);
}

const ThinkTags *parsing_tags(const CallFormat *format)
{
    return format && format->is_harmony ? &HARMONY_TAGS : &TAGS;
}

static void check_part(const Parts *parts, size_t index)
{
    const Part *part = &parts->items[index];
    const char *text = parts->text.data + part->start;
    size_t size = parts_end_of(parts, index) - part->start;
    assert(size > 0 && characters_valid_size(text, size) == size);
    if (part->kind == PART_CALL) {
        Error error = {0};
        Json *arguments = json_parse(text, size, &error);
        assert(json_object_is_type(arguments, json_type_object) == !part->broken);
        assert(!part->broken || (index + 1 < parts->count && part[1].kind == PART_CONTENT));
        json_object_put(arguments);
    }
}

static void outline_part(const Parts *parts, size_t index, Buffer *outline)
{
    const Part *part = &parts->items[index];
    if (part->kind == PART_CALL) {
        buffer_printf(outline, "%s%s(", part->broken ? "!" : "", part->name);
    } else {
        buffer_append_text(outline, part->kind == PART_REASONING ? "R[" : "C[");
    }
    buffer_append(outline, parts->text.data + part->start,
                  parts_end_of(parts, index) - part->start);
    buffer_append_text(outline, part->kind == PART_CALL ? ")" : "]");
}

/* With no reasoning and no call that stands, the content is the text. */
static void check_nothing_is_lost(const Parts *parts, const Buffer *text)
{
    Buffer content = {0};
    for (size_t i = 0; i < parts->count; i++) {
        size_t start = parts->items[i].start;
        if (parts->items[i].kind == PART_CONTENT) {
            buffer_append(&content, parts->text.data + start, parts_end_of(parts, i) - start);
        }
    }
    assert(content.size == text->size);
    assert(memcmp(buffer_text(&content), buffer_text(text), text->size) == 0);
    buffer_free(&content);
}

size_t parsing_run(const ParserOptions *options, const Buffer *text, Random *random,
                   Buffer *outline)
{
    Parts parts = {0};
    Parser *parser = parser_create(options, &parts);
    uint32_t longest = random ? 1 + random_below(random, 8) : 0;
    for (size_t done = 0; done < text->size;) {
        size_t size = random ? 1 + random_below(random, longest) : text->size;
        size = MIN(size, text->size - done);
        parser_push(parser, text->data + done, size);
        done += size;
    }
    parser_finish(parser);
    parser_free(parser);
    for (size_t i = 0; i < parts.count; i++) {
        check_part(&parts, i);
        outline_part(&parts, i, outline);
    }
    size_t calls = parts.call_count;
    /* Harmony's headers are no part of any text. */
    bool has_header =
        tags_are_harmony(options->think_tags) && memmem(buffer_text(text), text->size, "<|", 2);
    if (calls == 0 && options->reasoning == REASONING_CLOSED && !has_header) {
        check_nothing_is_lost(&parts, text);
    }
    assert(!parts.is_open && (calls <= 1 || !options->one_call_at_most));
    parts_free(&parts);
    return calls;
}

size_t parsing_check_cuts(const ParserOptions *options, const Buffer *text, Random *random)
{
    Buffer whole = {0};
    Buffer cut = {0};
    size_t calls = parsing_run(options, text, NULL, &whole);
    parsing_run(options, text, random, &cut);
    assert(whole.size == cut.size && memcmp(buffer_text(&whole), buffer_text(&cut), cut.size) == 0);
    buffer_free(&whole);
    buffer_free(&cut);
    return calls;
}

ParserOptions parsing_random_options(Random *random, Json *tools)
{
    ParserOptions options = {.tools = tools};
    options.reasoning = (ReasoningState)random_below(random, REASONING_OPEN + 1);
    options.format = &CALL_FORMATS[random_below(random, (uint32_t)CALL_FORMAT_COUNT)];
    options.think_tags = parsing_tags(options.format);
    options.one_call_at_most = random_below(random, 4) == 0;
    options.content_is_constrained = random_below(random, 4) == 0;
    return options;
}

void parsing_append_marker(const ParserOptions *options, size_t index, Buffer *text)
{
    static const char *const HARMONY[] = {
        HARMONY_START, HARMONY_ROLE, HARMONY_CHANNEL,   HARMONY_CONSTRAIN, HARMONY_MESSAGE,
        HARMONY_END,   HARMONY_CALL, HARMONY_RETURN,    HARMONY_ANALYSIS,  HARMONY_COMMENTARY,
        HARMONY_FINAL, " to=",       " to=functions.g",
    };
    const CallFormat *format = options->format;
    if (format->is_harmony) {
        buffer_append_text(text, HARMONY[index % COUNT_OF(HARMONY)]);
        return;
    }
    const char *const markers[] = {
        TAGS.open,           TAGS.close,        format->block_open,   format->between_calls,
        format->block_close, format->call_open, format->name_close,   format->call_close,
        format->key_open,    format->json_open, format->untyped_open, format->string_open,
        format->value_close, format->prelude,
    };
    buffer_append_text(text, markers[index % COUNT_OF(markers)]);
}
