/* What the files of the reply parser share. parser.c runs the machine and reads what lies outside
 * calls, parser_calls.c reads a call, and parser_match.c finds markers. In Harmony,
 * parser_harmony.c reads what lies outside calls.
 *
 * A step decides only on what more text cannot change, and otherwise waits and leaves no trace.
 * That is why cuts make no difference. What a step reads again after waiting is bounded. */
#pragma once

#include "text/chat/arguments.h"
#include "text/chat/json_scan.h"
#include "text/chat/parser.h"

typedef enum {
    MATCH_NO,
    MATCH_YES,
    MATCH_WAIT, /* the text so far does not tell */
} Match;

typedef enum {
    BEFORE_REASONING,
    IN_REASONING,
    AFTER_REASONING,
    IN_CONTENT,
    /* The rest are inside a call. With tagged parameters: */
    AT_NAME,
    AT_PARAMETER,
    IN_VALUE,
    /* With JSON: */
    AT_MEMBER,
    IN_ARGUMENTS,
    AFTER_MEMBER,
    AT_CLOSING_TAG,
    /* In Harmony, round IN_ARGUMENTS: */
    AT_BODY,
    AFTER_BODY,
} ParserState;

/* The call that is being read. */
typedef struct {
    Buffer name;
    const Json *function; /* or NULL, if no tool has that name */
    bool begun;           /* it has a part, unless it is dropped */
    bool dropped;
    Buffer arguments; /* what has not gone to that part yet */
    bool has_arguments;

    JsonScan scan;
    ValueTypes value_types;
    size_t value_start; /* of what has not been written */
    bool value_is_string;
    bool value_may_be_json; /* `scan` has taken all of it so far */
} PendingCall;

struct Parser {
    ParserOptions options;
    Parts *parts;
    Buffer input;
    bool finished;

    ParserState state;
    size_t position;
    size_t held;     /* the text from here to `position` is content, unless it turns out a call's */
    bool after_text; /* content other than white space has come since the last call */
    bool in_block;   /* the last thing read was a call */
    bool begins_message; /* in Harmony: nothing of this body has been given out */
    PendingCall call;
};

/* ---- parser_match.c. Each reads at `*at`, and moves that only for MATCH_YES. ---- */

Match match_exact(const Parser *parser, size_t *at, const char *text, size_t size);

/* White space may come before it, and stands in it for any white space or none. That at the
 * marker's end is left unread. */
Match match_marker(const Parser *parser, size_t *at, const char *marker, size_t size);
Match match_whole_marker(const Parser *parser, size_t *at, const char *marker);

/* Fills `word` with the bytes before the next of `ends`: at least one, and no control character. */
Match match_word(const Parser *parser, size_t *at, const char *ends, Buffer *word);

/* For something that need not be there. */
static inline Match optional(Match match)
{
    return match == MATCH_NO ? MATCH_YES : match;
}

/* Moves the position over white space. */
void parser_skip_blanks(Parser *parser);

/* The marker's size without the white space at its end. */
size_t marker_trimmed_size(const char *marker, size_t size);

/* ---- parser_calls.c ---- */

/* What opens a call, after its block has been opened. */
Match match_call_opening(const Parser *parser, size_t *at);

/* For when the position is after that opening. */
void parser_start_call(Parser *parser);

/* For when the position is after a header that named the tool. */
void parser_start_named_call(Parser *parser, const char *name, size_t size);

/* One step inside a call. Returns false to wait for more text. */
bool parser_step_call(Parser *parser);

void pending_call_free(PendingCall *call);

/* ---- parser_harmony.c ---- */

/* Any of the markers that close a message. */
Match match_message_end(const Parser *parser, size_t *at);

/* One step outside a call. Returns false to wait for more text. */
bool parser_step_message(Parser *parser);
