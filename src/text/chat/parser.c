#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/harmony.h"
#include "text/chat/parser_state.h"

Parser *parser_create(const ParserOptions *options, Parts *parts)
{
    static const ParserState FIRST_STATES[] = {
        [REASONING_CLOSED] = IN_CONTENT,
        [REASONING_POSSIBLE] = BEFORE_REASONING,
        [REASONING_OPEN] = IN_REASONING,
    };
    assert(options->think_tags || options->reasoning == REASONING_CLOSED);
    assert(!options->format ||
           options->format->is_harmony == tags_are_harmony(options->think_tags));
    Parser *parser = memory_new(1, sizeof *parser);
    parser->options = *options;
    parser->parts = parts;
    parser->state = FIRST_STATES[options->reasoning];
    return parser;
}

void parser_free(Parser *parser)
{
    if (parser) {
        pending_call_free(&parser->call);
        buffer_free(&parser->input);
        free(parser);
    }
}

/* Gives out what is held, up to `end`. */
static void release(Parser *parser, PartKind kind, size_t end)
{
    parts_add_text(parser->parts, kind, buffer_text(&parser->input) + parser->held,
                   end - parser->held);
    parser->held = end;
}

static bool enter(Parser *parser, ParserState state, size_t position)
{
    parser->state = state;
    parser->position = position;
    parser->held = position;
    return true;
}

static bool before_reasoning(Parser *parser)
{
    parser_skip_blanks(parser);
    size_t at = parser->position;
    Match match = match_whole_marker(parser, &at, parser->options.think_tags->open);
    if (match == MATCH_WAIT) {
        return false;
    }
    return match == MATCH_YES ? enter(parser, IN_REASONING, at) : enter(parser, IN_CONTENT, 0);
}

static bool in_reasoning(Parser *parser)
{
    const char *close = parser->options.think_tags->close;
    Match match = MATCH_NO;
    size_t at = 0;
    while (match == MATCH_NO && parser->position < parser->input.size) {
        at = parser->position;
        match = match_exact(parser, &at, close, strlen(close));
        parser->position += match == MATCH_NO;
    }
    release(parser, PART_REASONING, parser->position);
    if (match != MATCH_YES) {
        return false;
    }
    parser->parts->is_open = false;
    return enter(parser, AFTER_REASONING, at);
}

static bool after_reasoning(Parser *parser)
{
    const ParserOptions *options = &parser->options;
    const char *gap = options->content_is_constrained ? options->think_tags->after_close : "";
    size_t at = parser->position;
    return match_exact(parser, &at, gap, strlen(gap)) != MATCH_WAIT &&
           enter(parser, IN_CONTENT, at);
}

static bool calls_may_begin(const Parser *parser)
{
    const CallFormat *format = parser->options.format;
    return format && !(parser->after_text &&
                       (call_format_is_bare(format) || parser->options.content_is_constrained));
}

/* The content keeps its white space, but for what the template would write again before a call. */
static void end_content(Parser *parser)
{
    const char *gap = parser->options.format->after_content;
    size_t size = strlen(gap);
    bool has_gap = parser->position - parser->held >= size &&
                   memcmp(parser->input.data + parser->position - size, gap, size) == 0;
    release(parser, PART_CONTENT, parser->position - (has_gap ? size : 0));
}

static Match try_call(Parser *parser)
{
    const CallFormat *format = parser->options.format;
    size_t at = parser->position;
    Match match = parser->in_block
                      ? optional(match_whole_marker(parser, &at, format->between_calls))
                      : match_whole_marker(parser, &at, format->block_open);
    match = match == MATCH_YES ? match_call_opening(parser, &at) : match;
    if (match == MATCH_YES) {
        if (parser->after_text) {
            end_content(parser);
        }
        parser->position = at;
        parser_start_call(parser);
    }
    return match;
}

static Match try_block_close(Parser *parser)
{
    const char *close = parser->options.format->block_close;
    size_t at = parser->position;
    Match match = parser->in_block && *close ? match_whole_marker(parser, &at, close) : MATCH_NO;
    if (match == MATCH_YES) {
        parser->parts->items[parser->parts->count - 1].source_end = at;
        parser->in_block = false;
        enter(parser, IN_CONTENT, at);
    }
    return match;
}

/* White space is held while a call may follow it. */
static bool in_content(Parser *parser)
{
    while (calls_may_begin(parser)) {
        parser_skip_blanks(parser);
        if (parser->position == parser->input.size) {
            bool follows_call = parser->parts->call_count > 0 && !parser->after_text;
            if (parser->finished && !follows_call) {
                release(parser, PART_CONTENT, parser->position);
            }
            return false;
        }
        Match match = try_call(parser);
        match = match == MATCH_NO ? try_block_close(parser) : match;
        if (match != MATCH_NO) {
            return match == MATCH_YES;
        }
        parser->after_text = true;
        parser->in_block = false;
        release(parser, PART_CONTENT, ++parser->position);
    }
    parser->position = parser->input.size;
    release(parser, PART_CONTENT, parser->position);
    return false;
}

/* Returns false to wait for more text. */
static bool step(Parser *parser)
{
    if (tags_are_harmony(parser->options.think_tags) && parser->state <= IN_CONTENT) {
        return parser_step_message(parser);
    }
    switch (parser->state) {
    case BEFORE_REASONING:
        return before_reasoning(parser);
    case IN_REASONING:
        return in_reasoning(parser);
    case AFTER_REASONING:
        return after_reasoning(parser);
    case IN_CONTENT:
        return in_content(parser);
    default:
        return parser_step_call(parser);
    }
}

void parser_push(Parser *parser, const char *text, size_t size)
{
    buffer_append(&parser->input, text, size);
    while (step(parser)) {
    }
}

void parser_finish(Parser *parser)
{
    parser->finished = true;
    parser_push(parser, "", 0);
    parser->parts->is_open = false;
}

static void add_specials(const Tokenizer *tokenizer, const char *marker, Tokens *specials)
{
    EncodeInput input = {.text = marker, .size = strlen(marker)};
    Tokens tokens = {0};
    Error ignored;
    tokenizer_encode(tokenizer, &input, &tokens, &ignored);
    for (size_t i = 0; i < tokens.count; i++) {
        int32_t token = tokens.ids[i];
        if (tokenizer_is_special(tokenizer, token) && !tokens_contain(specials, token)) {
            tokens_push(specials, token);
        }
    }
    tokens_free(&tokens);
}

void parser_find_specials(const ParserOptions *options, const Tokenizer *tokenizer,
                          Tokens *specials)
{
    if (tags_are_harmony(options->think_tags)) {
        add_specials(tokenizer,
                     HARMONY_START HARMONY_CHANNEL HARMONY_CONSTRAIN HARMONY_MESSAGE HARMONY_END
                         HARMONY_CALL HARMONY_RETURN,
                     specials);
        return;
    }
    if (options->reasoning != REASONING_CLOSED) {
        add_specials(tokenizer, options->think_tags->open, specials);
        add_specials(tokenizer, options->think_tags->close, specials);
    }
    const CallFormat *format = options->format;
    if (format) {
        const char *const markers[] = {
            format->block_open, format->block_close, format->call_open,   format->name_close,
            format->call_close, format->key_open,    format->string_open, format->value_close,
        };
        for (size_t i = 0; i < COUNT_OF(markers); i++) {
            add_specials(tokenizer, markers[i], specials);
        }
    }
}
