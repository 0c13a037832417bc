/* Reading one tool call. A step gives MATCH_NO for a call that is malformed. */
#include <string.h>

#include "base/memory.h"
#include "text/chat/parser_state.h"

void pending_call_free(PendingCall *call)
{
    buffer_free(&call->name);
    buffer_free(&call->arguments);
    *call = (PendingCall){0};
}

Match match_call_opening(const Parser *parser, size_t *at)
{
    const CallFormat *format = parser->options.format;
    /* An object's members may come in any order, so its opening ends with the brace. */
    size_t size = format->syntax == ARGUMENTS_JSON ? strcspn(format->call_open, "{") + 1
                                                   : strlen(format->call_open);
    Match match = optional(match_whole_marker(parser, at, format->prelude));
    return match == MATCH_YES ? match_marker(parser, at, format->call_open, size) : match;
}

void parser_start_call(Parser *parser)
{
    parser->state = parser->options.format->syntax == ARGUMENTS_JSON ? AT_MEMBER : AT_NAME;
}

void parser_start_named_call(Parser *parser, const char *name, size_t size)
{
    buffer_append(&parser->call.name, name, size);
    parser->call.function = tools_find_function(parser->options.tools, parser->call.name.data);
    parser->state = AT_BODY;
}

/* A call gets its part once its name is known and its arguments have begun. */
static void publish(Parser *parser)
{
    PendingCall *call = &parser->call;
    if (call->name.size == 0 || call->arguments.size == 0) {
        return;
    }
    if (!call->begun) {
        call->begun = true;
        call->dropped = parser->options.one_call_at_most && parser->parts->call_count > 0;
        if (!call->dropped) {
            parts_begin(parser->parts, PART_CALL)->name = string_copy(call->name.data);
        }
    }
    if (!call->dropped) {
        buffer_append(&parser->parts->text, call->arguments.data, call->arguments.size);
    }
    buffer_truncate(&call->arguments, 0);
}

static void leave_call(Parser *parser, bool is_well_formed)
{
    pending_call_free(&parser->call);
    parser->state = IN_CONTENT;
    parser->held = parser->position;
    parser->after_text = !is_well_formed;
    parser->in_block = is_well_formed;
}

/* Only now do the arguments get their closing brace, so those of a broken call never parse. */
static Match complete(Parser *parser, size_t end)
{
    Parts *parts = parser->parts;
    buffer_append_text(&parser->call.arguments, parser->call.has_arguments ? "}" : "{}");
    publish(parser);
    if (parser->call.dropped) {
        parts->dropped_calls = true;
    } else {
        parts->items[parts->count - 1].source_end = end;
        parts->call_count++;
        parts->is_open = false;
    }
    parser->position = end;
    leave_call(parser, true);
    return MATCH_YES;
}

static void give_up(Parser *parser)
{
    Parts *parts = parser->parts;
    if (parser->call.begun && !parser->call.dropped) {
        parts->items[parts->count - 1].broken = true;
    }
    parts_add_text(parts, PART_CONTENT, parser->input.data + parser->held,
                   parser->position - parser->held);
    leave_call(parser, false);
}

static Match advance(Parser *parser, ParserState state, size_t position)
{
    parser->state = state;
    parser->position = position;
    return MATCH_YES;
}

static bool is_end_of_answer(const Parser *parser, size_t at)
{
    return parser->finished &&
           at + strspn(parser->input.data + at, " \t\r\n") == parser->input.size;
}

static Match read_name(Parser *parser, size_t *at, const char *close)
{
    Buffer name = {0};
    Match match = match_word(parser, at, PARSER_NAME_ENDS, &name);
    match = match == MATCH_YES ? match_whole_marker(parser, at, close) : match;
    if (match == MATCH_YES) {
        buffer_append_text(&parser->call.name, name.data);
        parser->call.function = tools_find_function(parser->options.tools, name.data);
    }
    buffer_free(&name);
    return match;
}

/* ---- Tagged parameters ---- */

static Match at_name(Parser *parser)
{
    parser_skip_blanks(parser);
    size_t at = parser->position;
    Match match = read_name(parser, &at, parser->options.format->name_close);
    return match == MATCH_YES ? advance(parser, AT_PARAMETER, at) : match;
}

/* Gives the types that the tag allows, or 0 if it leaves them to the schema. */
static Match match_value_opening(const Parser *parser, size_t *at, ValueTypes *types)
{
    const CallFormat *format = parser->options.format;
    const struct {
        const char *marker;
        ValueTypes types;
    } openings[] = {
        {format->untyped_open, 0},
        {format->string_open, VALUE_TYPE_STRING},
        {format->json_open, VALUE_TYPE_ANY & ~VALUE_TYPE_STRING},
    };
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        const char *marker = openings[i].marker;
        Match match = match_whole_marker(parser, at, marker);
        if (match != MATCH_NO) {
            const char *gap = marker + marker_trimmed_size(marker, strlen(marker));
            *types = openings[i].types;
            return match == MATCH_YES ? optional(match_exact(parser, at, gap, strlen(gap))) : match;
        }
    }
    return MATCH_NO;
}

static Match read_key(Parser *parser, size_t at)
{
    PendingCall *call = &parser->call;
    const char ends[] = {parser->options.format->string_open[0], '\0'};
    Buffer key = {0};
    ValueTypes types = 0;
    Match match = match_word(parser, &at, ends, &key);
    match = match == MATCH_YES ? match_value_opening(parser, &at, &types) : match;
    if (match == MATCH_YES) {
        buffer_append_text(&call->arguments, call->has_arguments ? ", \"" : "{\"");
        argument_escape(key.data, key.size, &call->arguments);
        buffer_append_text(&call->arguments, "\": ");
        call->has_arguments = true;
        call->value_types = types ? types : argument_types(call->function, key.data);
        call->value_start = at;
        call->value_is_string = false;
        call->value_may_be_json = true;
        call->scan = (JsonScan){0};
        advance(parser, IN_VALUE, at);
    }
    buffer_free(&key);
    return match;
}

static Match at_parameter(Parser *parser)
{
    const CallFormat *format = parser->options.format;
    parser_skip_blanks(parser);
    size_t at = parser->position;
    Match match = match_whole_marker(parser, &at, format->key_open);
    if (match != MATCH_NO) {
        return match == MATCH_YES ? read_key(parser, at) : match;
    }
    match = match_whole_marker(parser, &at, format->call_close);
    /* Of two closing tags, the answer may end without the outer one. */
    if (match == MATCH_NO && parser->finished &&
        match_marker(parser, &at, format->call_close, strcspn(format->call_close, ">") + 1) ==
            MATCH_YES &&
        is_end_of_answer(parser, at)) {
        match = MATCH_YES;
    }
    return match == MATCH_YES ? complete(parser, at) : match;
}

/* With the white space that the format puts before the tag, or without. */
static Match match_value_close(const Parser *parser, size_t *at)
{
    const char *close = parser->options.format->value_close;
    size_t size = marker_trimmed_size(close, strlen(close));
    size_t gap = strcspn(close, "<");
    Match match = match_exact(parser, at, close, size);
    return match == MATCH_NO ? match_exact(parser, at, close + gap, size - gap) : match;
}

/* Whether this byte of a value lies in a string of an array or an object, where a tag is text. */
static bool is_quoted(const PendingCall *call, char byte)
{
    JsonScan scan = call->scan;
    if (!call->value_may_be_json || scan.depth == 0 || scan.state != SCAN_STRING) {
        return false;
    }
    bool is_object = scan.objects >> (scan.depth - 1) & 1;
    return (call->value_types & (is_object ? VALUE_TYPE_OBJECT : VALUE_TYPE_ARRAY)) &&
           json_scan_byte(&scan, byte);
}

/* A string goes out as it comes. Any other value waits for its end, where it may yet prove one. */
static Match in_value(Parser *parser)
{
    PendingCall *call = &parser->call;
    Match match = MATCH_NO;
    size_t at = 0;
    while (match == MATCH_NO && parser->position < parser->input.size) {
        at = parser->position;
        char byte = parser->input.data[at];
        match = is_quoted(call, byte) ? MATCH_NO : match_value_close(parser, &at);
        if (match == MATCH_NO) {
            call->value_may_be_json = call->value_may_be_json && json_scan_byte(&call->scan, byte);
            parser->position++;
        }
    }
    const char *text = parser->input.data + call->value_start;
    size_t size = parser->position - call->value_start;
    if (!call->value_is_string && argument_must_be_string(call->value_types, text, size)) {
        call->value_is_string = true;
        buffer_append_byte(&call->arguments, '"');
    }
    if (call->value_is_string) {
        argument_escape(text, size, &call->arguments);
        call->value_start = parser->position;
    }
    if (match != MATCH_YES) {
        return MATCH_WAIT;
    }
    if (call->value_is_string) {
        buffer_append_byte(&call->arguments, '"');
    } else {
        argument_write(call->value_types, text, size, &call->arguments);
    }
    return advance(parser, AT_PARAMETER, at);
}

/* ---- JSON ---- */

/* With no tag round it, only a tool's name tells a call from any other object. */
static Match read_name_member(Parser *parser, size_t at)
{
    Match match = parser->call.name.size > 0 ? MATCH_NO : match_whole_marker(parser, &at, "\"");
    match = match == MATCH_YES ? read_name(parser, &at, "\"") : match;
    if (match != MATCH_YES) {
        return match;
    }
    bool is_call = parser->call.function || !call_format_is_bare(parser->options.format);
    return is_call ? advance(parser, AFTER_MEMBER, at) : MATCH_NO;
}

static Match read_arguments_member(Parser *parser, size_t at)
{
    PendingCall *call = &parser->call;
    Match match = call->has_arguments ? MATCH_NO : match_whole_marker(parser, &at, "{");
    if (match != MATCH_YES) {
        return match;
    }
    call->has_arguments = true;
    json_scan_byte(&call->scan, '{');
    buffer_append_byte(&call->arguments, '{');
    return advance(parser, IN_ARGUMENTS, at);
}

static Match read_type_member(Parser *parser, size_t at)
{
    Match match = match_whole_marker(parser, &at, "\"function\"");
    return match == MATCH_YES ? advance(parser, AFTER_MEMBER, at) : match;
}

static Match at_member(Parser *parser)
{
    static const struct {
        const char *key;
        Match (*read)(Parser *parser, size_t at);
    } MEMBERS[] = {
        {"\"name\" :", read_name_member},
        {"\"arguments\" :", read_arguments_member},
        {"\"parameters\" :", read_arguments_member},
        {"\"type\" :", read_type_member},
    };
    parser_skip_blanks(parser);
    for (size_t i = 0; i < COUNT_OF(MEMBERS); i++) {
        size_t at = parser->position;
        Match match = match_whole_marker(parser, &at, MEMBERS[i].key);
        if (match != MATCH_NO) {
            return match == MATCH_YES ? MEMBERS[i].read(parser, at) : match;
        }
    }
    return MATCH_NO;
}

static Match in_arguments(Parser *parser)
{
    PendingCall *call = &parser->call;
    for (; parser->position < parser->input.size; parser->position++) {
        char byte = parser->input.data[parser->position];
        if (!json_scan_byte(&call->scan, byte)) {
            return MATCH_NO;
        }
        if (json_scan_is_whole(&call->scan)) {
            ParserState next = parser->options.format->is_harmony ? AFTER_BODY : AFTER_MEMBER;
            return advance(parser, next, parser->position + 1);
        }
        buffer_append_byte(&call->arguments, byte);
    }
    return MATCH_WAIT;
}

static Match after_member(Parser *parser)
{
    const PendingCall *call = &parser->call;
    parser_skip_blanks(parser);
    size_t at = parser->position;
    if (match_whole_marker(parser, &at, ",") == MATCH_YES) {
        return advance(parser, AT_MEMBER, at);
    }
    Match match = match_whole_marker(parser, &at, "}");
    if (match != MATCH_YES) {
        return match;
    }
    bool is_call = call->name.size > 0 &&
                   (call->has_arguments || !call_format_is_bare(parser->options.format));
    return is_call ? advance(parser, AT_CLOSING_TAG, at) : MATCH_NO;
}

/* The answer may end without it. */
static Match at_closing_tag(Parser *parser)
{
    size_t at = parser->position;
    Match match = match_whole_marker(parser, &at, parser->options.format->call_close + strlen("}"));
    return match == MATCH_YES || is_end_of_answer(parser, at) ? complete(parser, at) : match;
}

/* ---- A message's body ---- */

/* The marker is left unread: it is the answer's last token, which a later prompt has anew. */
static Match after_body(Parser *parser)
{
    parser_skip_blanks(parser);
    size_t at = parser->position;
    Match match = is_end_of_answer(parser, at) ? MATCH_YES : match_message_end(parser, &at);
    return match == MATCH_YES ? complete(parser, parser->position) : match;
}

/* An empty body looks like one that was cut off, so only a tool without parameters may have it. */
static Match at_body(Parser *parser)
{
    const Json *function = parser->call.function;
    const Json *parameters = json_member(function, "parameters");
    const Json *properties = json_member(parameters, "properties");
    bool takes_none = json_object_is_type(properties, json_type_object)
                          ? json_object_object_length(properties) == 0
                          : function && !parameters;
    parser_skip_blanks(parser);
    Match match = read_arguments_member(parser, parser->position);
    return match == MATCH_NO && takes_none ? after_body(parser) : match;
}

bool parser_step_call(Parser *parser)
{
    static Match (*const STEPS[])(Parser *) = {
        [AT_NAME] = at_name,
        [AT_PARAMETER] = at_parameter,
        [IN_VALUE] = in_value,
        [AT_MEMBER] = at_member,
        [IN_ARGUMENTS] = in_arguments,
        [AFTER_MEMBER] = after_member,
        [AT_CLOSING_TAG] = at_closing_tag,
        [AT_BODY] = at_body,
        [AFTER_BODY] = after_body,
    };
    Match match = STEPS[parser->state](parser);
    /* A step that fails may have read a name that makes this no call at all. */
    if (match != MATCH_NO || parser->state == IN_ARGUMENTS) {
        publish(parser);
    }
    if (match == MATCH_NO || (match == MATCH_WAIT && parser->finished)) {
        give_up(parser);
        return true;
    }
    return match == MATCH_YES;
}
