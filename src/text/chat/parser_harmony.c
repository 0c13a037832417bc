/* Reading Harmony's messages (harmony.h). A message runs up to the next whole header, so a marker
 * that the model merely spells out in a text does not end it. A call's arguments are read by
 * parser_calls.c, as any format's JSON is. */
#include <string.h>

#include "text/chat/harmony.h"
#include "text/chat/parser_state.h"

enum {
    MAX_HEADER_FIELDS = 8, /* models repeat some; prose after a marker must not hold up a stream */
};

/* A run of the parser's input. */
typedef struct {
    size_t start;
    size_t size;
} Word;

typedef struct {
    size_t start; /* after the role */
    Word channel;
    Word recipient;
    bool is_whole; /* otherwise the answer ended before the body could begin */
} Header;

static Match match_text(const Parser *parser, size_t *at, const char *text)
{
    return match_exact(parser, at, text, strlen(text));
}

static bool word_is(const Parser *parser, Word word, const char *text)
{
    return word.size == strlen(text) &&
           memcmp(parser->input.data + word.start, text, word.size) == 0;
}

/* It may be empty. */
static Match read_word(const Parser *parser, size_t *at, Word *word)
{
    const Buffer *input = &parser->input;
    size_t end = *at;
    while (end < input->size && (unsigned char)input->data[end] > ' ' &&
           !strchr(PARSER_NAME_ENDS, input->data[end])) {
        if (end++ - *at == PARSER_MAX_NAME_BYTES + strlen(HARMONY_FUNCTIONS)) {
            return MATCH_NO;
        }
    }
    if (end == input->size && !parser->finished) {
        return MATCH_WAIT;
    }
    *word = (Word){*at, end - *at};
    *at = end;
    return MATCH_YES;
}

static size_t after_gap(const Parser *parser, size_t at)
{
    size_t limit = MIN(parser->input.size, at + PARSER_MAX_GAP_BYTES);
    while (at < limit && is_blank(parser->input.data[at])) {
        at++;
    }
    return at;
}

/* The fields come in any order. The body's type says nothing that the body does not. */
static Match read_field(const Parser *parser, size_t *at, bool is_first, Header *header)
{
    Word type = {0};
    const struct {
        const char *marker;
        Word *word;
    } fields[] = {
        {HARMONY_CHANNEL, &header->channel},
        {HARMONY_RECIPIENT, &header->recipient},
        {HARMONY_CONSTRAIN, &type},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        Match match = match_text(parser, at, fields[i].marker);
        if (match != MATCH_NO) {
            return match == MATCH_YES ? read_word(parser, at, fields[i].word) : match;
        }
    }
    Match match = is_first ? MATCH_NO : read_word(parser, at, &type);
    return match == MATCH_YES && type.size == 0 ? MATCH_NO : match;
}

static Match match_header(const Parser *parser, size_t *at, Header *header)
{
    *header = (Header){.start = *at};
    size_t next = *at;
    for (int count = 0; count <= MAX_HEADER_FIELDS; count++) {
        next = after_gap(parser, next);
        if (next == parser->input.size && parser->finished) {
            *at = next;
            return MATCH_YES;
        }
        Match match = match_text(parser, &next, HARMONY_MESSAGE);
        if (match == MATCH_YES) {
            header->is_whole = true;
            *at = next;
            return MATCH_YES;
        }
        match = match == MATCH_NO ? read_field(parser, &next, count == 0, header) : match;
        if (match != MATCH_YES) {
            return match;
        }
    }
    return MATCH_NO;
}

Match match_message_end(const Parser *parser, size_t *at)
{
    static const char *const ENDS[] = {HARMONY_END, HARMONY_CALL, HARMONY_RETURN};
    Match match = MATCH_NO;
    for (size_t i = 0; match == MATCH_NO && i < COUNT_OF(ENDS); i++) {
        match = match_text(parser, at, ENDS[i]);
    }
    return match;
}

/* The start marker with its role, or as much of that as the answer has. */
static Match match_role(const Parser *parser, size_t *at)
{
    size_t next = *at;
    Word role = {0};
    Match match = match_whole_marker(parser, &next, HARMONY_START);
    match = match == MATCH_YES ? read_word(parser, &next, &role) : match;
    if (match != MATCH_YES) {
        return match;
    }
    if (next < parser->input.size && !word_is(parser, role, HARMONY_ROLE)) {
        return MATCH_NO;
    }
    *at = next;
    return MATCH_YES;
}

/* All that lies between two bodies. Models sometimes leave out the end marker, or the role. */
static Match match_between(const Parser *parser, size_t *at, Header *header)
{
    size_t next = *at;
    if (match_message_end(parser, &next) == MATCH_WAIT) {
        return MATCH_WAIT;
    }
    /* Nothing follows a content that a grammar shapes, whatever it spells. */
    bool is_last = parser->state == IN_CONTENT && parser->options.content_is_constrained;
    if (is_last) {
        if (next == *at || next < parser->input.size) {
            return MATCH_NO;
        }
    } else if (match_role(parser, &next) == MATCH_WAIT) {
        return MATCH_WAIT;
    }
    size_t channel = next;
    Match match = next > *at ? MATCH_YES : match_text(parser, &channel, HARMONY_CHANNEL);
    match = match == MATCH_YES ? match_header(parser, &next, header) : match;
    if (match == MATCH_YES) {
        *at = next;
    }
    return match;
}

/* Two messages of one kind make one part, since clients join parts each in a way of their own. */
static void release_body(Parser *parser, size_t end)
{
    PartKind kind = parser->state == IN_REASONING ? PART_REASONING : PART_CONTENT;
    Parts *parts = parser->parts;
    if (end > parser->held) {
        if (parser->begins_message && parts->is_open &&
            parts->items[parts->count - 1].kind == kind) {
            parts_add_text(parts, kind, "\n", 1);
        }
        parser->begins_message = false;
        parts_add_text(parts, kind, parser->input.data + parser->held, end - parser->held);
        parser->held = end;
    }
}

/* `body` is where the header ends. */
static void begin_message(Parser *parser, const Header *header, size_t body)
{
    bool is_call = header->is_whole && header->recipient.size > 0;
    bool is_reasoning = !is_call && word_is(parser, header->channel, HARMONY_ANALYSIS);
    parser->state = is_reasoning ? IN_REASONING : IN_CONTENT;
    parser->position = body;
    parser->held = is_call ? header->start : body;
    parser->begins_message = true;
    if (!is_call || !parser->options.format) {
        return;
    }
    /* A recipient outside "functions" is a tool that the model knows from its training. */
    const char *name = parser->input.data + header->recipient.start;
    size_t size = header->recipient.size;
    size_t prefix = strlen(HARMONY_FUNCTIONS);
    prefix = size > prefix && memcmp(name, HARMONY_FUNCTIONS, prefix) == 0 ? prefix : 0;
    parser->begins_message = false;
    parser_start_named_call(parser, name + prefix, size - prefix);
}

/* An answer with no header is content. */
static bool at_first_header(Parser *parser)
{
    size_t at = 0;
    Header header;
    Match match = optional(match_role(parser, &at));
    match = match == MATCH_YES ? match_header(parser, &at, &header) : match;
    if (match == MATCH_WAIT) {
        return false;
    }
    parser->state = IN_CONTENT;
    if (match == MATCH_YES && after_gap(parser, 0) < parser->input.size) {
        begin_message(parser, &header, at);
    }
    return true;
}

static bool in_body(Parser *parser)
{
    Match match = MATCH_NO;
    size_t at = 0;
    Header header;
    while (match == MATCH_NO && parser->position < parser->input.size) {
        at = parser->position;
        match = parser->input.data[at] == '<' ? match_between(parser, &at, &header) : MATCH_NO;
        parser->position += match == MATCH_NO;
    }
    release_body(parser, parser->position);
    if (match == MATCH_YES) {
        begin_message(parser, &header, at);
    }
    return match == MATCH_YES;
}

bool parser_step_message(Parser *parser)
{
    return parser->state == BEFORE_REASONING ? at_first_header(parser) : in_body(parser);
}
