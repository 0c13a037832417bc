#include "text/chat/call_grammar.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/arguments.h"
#include "text/chat/harmony_grammar.h"
#include "text/chat/parser.h"

#define BLANKS " \t\r\n"

enum {
    MAX_TOP_REFERENCES = 16, /* which ends a loop of them */
};

typedef struct {
    GrammarPart *items;
    size_t count;
    size_t capacity;
} PartList;

static void add(PartList *list, GrammarPart part)
{
    list->items = memory_grow(list->items, &list->capacity, list->count + 1, sizeof part);
    list->items[list->count++] = part;
}

/* Frees the list. */
static GrammarPart join(GrammarBuilder *builder, PartList *list,
                        GrammarPart (*how)(GrammarBuilder *, const GrammarPart *, size_t))
{
    GrammarPart whole = how(builder, list->items, list->count);
    free(list->items);
    return whole;
}

static GrammarPart literal(GrammarBuilder *builder, const char *text)
{
    return grammar_literal(builder, text, strlen(text));
}

static GrammarPart both(GrammarBuilder *builder, GrammarPart first, GrammarPart second)
{
    return grammar_sequence(builder, (GrammarPart[]){first, second}, 2);
}

GrammarPart grammar_markup(GrammarBuilder *builder, const Tokenizer *tokenizer, const char *text)
{
    Tokens tokens = {0};
    Error unused;
    tokenizer_encode(tokenizer, &(EncodeInput){.text = text, .size = strlen(text)}, &tokens,
                     &unused);
    PartList parts = {0};
    for (size_t i = 0; i < tokens.count; i++) {
        size_t size = 0;
        const char *bytes = tokenizer_bytes(tokenizer, tokens.ids[i], &size);
        const char *found = memmem(text, strlen(text), bytes, size);
        if (found && tokenizer_is_special(tokenizer, tokens.ids[i])) {
            add(&parts, grammar_literal(builder, text, (size_t)(found - text)));
            add(&parts, grammar_token(builder, tokens.ids[i]));
            text = found + size;
        }
    }
    add(&parts, literal(builder, text));
    tokens_free(&tokens);
    return join(builder, &parts, grammar_sequence);
}

/* One tool while its grammar is written. */
typedef struct {
    GrammarBuilder *builder;
    const CallWish *wish;
    const Json *function;
    const Json *parameters; /* may be NULL */
    bool is_lax;            /* it takes any arguments */
} Tool;

static GrammarPart markup(const Tool *tool, const char *text)
{
    return grammar_markup(tool->builder, tool->wish->tokenizer, text);
}

/* The first of the schema's keywords that is neither listed, between spaces, nor an annotation. */
static const char *find_other_keyword(const Json *schema, const char *listed)
{
    if (!json_object_is_type(schema, json_type_object)) {
        return NULL;
    }
    const char *other = NULL;
    json_object_object_foreach(schema, key, value)
    {
        (void)value;
        char *spaced = string_format(" %s ", key);
        other = other || strstr(listed, spaced) || !schema_keyword_counts(key) ? other : key;
        free(spaced);
    }
    return other;
}

/* It takes over `value`. */
static Json *schema_of(const char *keyword, Json *value)
{
    Json *schema = json_object_new_object();
    json_object_object_add(schema, keyword, value);
    return schema;
}

/* A JSON value that also has one of these types, which it takes over. */
static GrammarPart json_of_types(const Tool *tool, Subschema value, Json *types)
{
    Json *extra = schema_of("type", types);
    value.extra = extra;
    GrammarPart part = grammar_json_within(tool->builder, &value);
    json_object_put(extra);
    return part;
}

/* ---- Tagged parameters ---- */

/* The strings that the parser reads back as they are: they hold no closing tag, and do not begin
 * like a value of `other_types`, which might not fit. */
static Json *unmistakable(const char *tag, int tag_size, ValueTypes other_types)
{
    Buffer pattern = {0};
    buffer_printf(&pattern, "^(?![\\s\\S]*%.*s)", tag_size, tag);
    if (other_types) {
        buffer_printf(&pattern, "[ \\t\\r\\n]*[^ \\t\\r\\n%s%s%s]",
                      other_types & VALUE_TYPE_NUMBER ? "0-9\\-" : "",
                      other_types & VALUE_TYPE_ARRAY ? "\\[" : "",
                      other_types & VALUE_TYPE_OBJECT ? "{" : "");
    }
    Json *schema = schema_of("pattern", json_object_new_string(pattern.data));
    buffer_free(&pattern);
    return schema;
}

static bool says_only_type(const Json *schema)
{
    return !schema ||
           (json_object_is_type(schema, json_type_object) && !find_other_keyword(schema, " type "));
}

/* With the tag that closes it. Free text ends where the parser ends it: at the tag, whether or not
 * the usual white space comes first, and whether or not its special tokens are spelled out. */
static GrammarPart string_value(const Tool *tool, Subschema value, ValueTypes other_types)
{
    GrammarBuilder *builder = tool->builder;
    const char *close = tool->wish->format->value_close;
    const char *tag = close + strspn(close, BLANKS);
    const char *after = strrchr(tag, '>') + 1;
    other_types &= VALUE_TYPE_NUMBER | VALUE_TYPE_ARRAY | VALUE_TYPE_OBJECT;
    GrammarPart text = 0;
    if (!other_types && says_only_type(value.schema)) {
        close = tag;
        text = grammar_text_before(builder, tag, (size_t)(after - tag));
    } else {
        Json *extra = unmistakable(tag, (int)(after - tag), other_types);
        value.extra = extra;
        text = grammar_string_before(builder, &value, close, (size_t)(after - close));
        json_object_put(extra);
    }
    const GrammarPart closings[] = {literal(builder, close), markup(tool, close)};
    return both(builder, text, grammar_choice(builder, closings, COUNT_OF(closings)));
}

/* Likewise. A string is never written as JSON. */
static GrammarPart other_value(const Tool *tool, Subschema value)
{
    static const char *const TYPES[] = {"number", "boolean", "null", "array", "object"};
    Json *types = json_object_new_array();
    for (size_t i = 0; i < COUNT_OF(TYPES); i++) {
        json_object_array_add(types, json_object_new_string(TYPES[i]));
    }
    GrammarPart json = json_of_types(tool, value, types);
    return both(tool->builder, json, markup(tool, tool->wish->format->value_close));
}

static GrammarPart parameter(const Tool *tool, const char *key, Subschema value)
{
    GrammarBuilder *builder = tool->builder;
    const CallFormat *format = tool->wish->format;
    ValueTypes types = argument_types(tool->function, key);
    ValueTypes others = types & ~VALUE_TYPE_STRING;
    bool says_type = strcmp(format->string_open, format->json_open) != 0;
    PartList ways = {0};
    if (types & VALUE_TYPE_STRING) {
        add(&ways, both(builder, markup(tool, format->string_open),
                        string_value(tool, value, says_type ? 0 : others)));
    }
    if (others) {
        add(&ways, both(builder, markup(tool, format->json_open), other_value(tool, value)));
    }
    GrammarPart name = both(builder, markup(tool, format->key_open), literal(builder, key));
    return both(builder, name, join(builder, &ways, grammar_choice));
}

static size_t length_of(const Json *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static bool is_required(const Json *object, const char *key)
{
    const Json *required = json_member(object, "required");
    bool found = false;
    for (size_t i = 0; i < length_of(required); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(required, i));
        found = found || (name && strcmp(name, key) == 0);
    }
    return found;
}

/* Whether the parser would take it for one name, where any of `ends` ends a name. */
static bool is_readable(const char *name, const char *ends)
{
    size_t size = 0;
    while ((unsigned char)name[size] >= ' ' && !strchr(ends, name[size])) {
        size++;
    }
    return !name[size] && size > 0 && size <= PARSER_MAX_NAME_BYTES;
}

/* Pydantic puts a recursive model in $defs, and leaves only a reference to it at the top. */
static Subschema find_declaration(const Json *parameters)
{
    Subschema at = {parameters, parameters, .path = "#"};
    for (int i = 0; i < MAX_TOP_REFERENCES; i++) {
        const char *reference = json_object_get_string(json_member(at.schema, "$ref"));
        const Json *target = reference ? schema_resolve(parameters, reference) : NULL;
        if (!target || find_other_keyword(at.schema, " $ref type ")) {
            break;
        }
        at.schema = target;
        at.path = reference;
    }
    return at;
}

static bool check_declaration(const Json *object, Error *error)
{
    const char *other =
        find_other_keyword(object, " type properties required additionalProperties ");
    if (other) {
        return error_set(error, ERROR_INVALID,
                         "%.60s cannot be enforced at the top of a tool's parameters in this "
                         "model's format for calls; move it into a property",
                         other);
    }
    const Json *required = json_member(object, "required");
    const Json *properties = json_member(object, "properties");
    for (size_t i = 0; i < length_of(required); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(required, i));
        if (!name || !json_member(properties, name)) {
            return error_set(error, ERROR_INVALID, "required names %.60s, which properties lacks",
                             name ? name : "null");
        }
    }
    return true;
}

/* The declared parameters in their order, and no others. */
static bool tagged_arguments(const Tool *tool, GrammarPart *part, Error *error)
{
    Subschema object = find_declaration(tool->parameters);
    if (!check_declaration(object.schema, error)) {
        return false;
    }
    *part = literal(tool->builder, "");
    const Json *properties = json_member(object.schema, "properties");
    if (!json_object_is_type(properties, json_type_object)) {
        return true;
    }
    const char key_ends[] = {tool->wish->format->string_open[0], '\0'};
    PartList parts = {0};
    add(&parts, *part);
    json_object_object_foreach(properties, key, schema)
    {
        if (!is_readable(key, key_ends)) {
            free(parts.items);
            return error_set(error, ERROR_INVALID,
                             "this model's format for calls cannot hold the parameter \"%.60s\"; "
                             "give it a plain name, with no %s",
                             key, key_ends);
        }
        char *path = string_format("%.200s/properties/%.200s", object.path, key);
        Subschema value = {schema, tool->parameters, .path = path};
        GrammarPart one = parameter(tool, key, value);
        add(&parts,
            is_required(object.schema, key) ? one : grammar_repeat(tool->builder, one, 0, 1));
        free(path);
    }
    *part = join(tool->builder, &parts, grammar_sequence);
    return true;
}

static GrammarPart any_tagged_arguments(const Tool *tool)
{
    static const char KEY[] = "[^\\x00-\\x20<>\"]{1,200}";
    GrammarBuilder *builder = tool->builder;
    const CallFormat *format = tool->wish->format;
    const GrammarPart openings[] = {markup(tool, format->string_open),
                                    markup(tool, format->json_open)};
    const GrammarPart parts[] = {
        markup(tool, format->key_open),
        grammar_regex(builder, KEY, strlen(KEY)),
        grammar_choice(builder, openings, COUNT_OF(openings)),
        string_value(tool, (Subschema){0}, 0),
    };
    return grammar_repeat(builder, grammar_sequence(builder, parts, COUNT_OF(parts)), 0,
                          GRAMMAR_UNBOUNDED);
}

/* ---- Calls ---- */

/* A tool that declares no parameters takes none. */
static GrammarPart json_arguments(const Tool *tool)
{
    if (!tool->parameters) {
        return literal(tool->builder, "{}");
    }
    Subschema whole = {tool->parameters, tool->parameters, .path = "#"};
    return json_of_types(tool, whole, json_object_new_string("object"));
}

/* What lies between call_open and call_close; in Harmony, the whole call. */
static bool add_tool(const Tool *tool, const char *name, PartList *tools, Error *error)
{
    const CallFormat *format = tool->wish->format;
    if (!is_readable(name, PARSER_NAME_ENDS)) {
        /* With no grammar, a call of it would not be read either. */
        return tool->is_lax ||
               error_set(
                   error, ERROR_INVALID,
                   "a tool's name must have 1 to %d bytes, and no white space, \", \\, {, < or >",
                   PARSER_MAX_NAME_BYTES);
    }
    GrammarPart parts[2] = {
        format->is_harmony
            ? grammar_harmony_header(tool->builder, tool->wish->tokenizer, name)
            : both(tool->builder, literal(tool->builder, name), markup(tool, format->name_close)),
    };
    if (format->syntax == ARGUMENTS_JSON) {
        parts[1] = tool->is_lax ? grammar_json_object(tool->builder) : json_arguments(tool);
    } else if (tool->is_lax) {
        parts[1] = any_tagged_arguments(tool);
    } else if (!tagged_arguments(tool, &parts[1], error)) {
        return false;
    }
    add(tools, grammar_sequence(tool->builder, parts, COUNT_OF(parts)));
    return grammar_builder_check(tool->builder, error);
}

static const Json *function_at(const Json *tools, size_t index)
{
    return json_member(json_object_array_get_idx(tools, index), "function");
}

static const char *name_at(const Json *tools, size_t index)
{
    const char *name = json_object_get_string(json_member(function_at(tools, index), "name"));
    return name ? name : "";
}

static bool is_strict(const Json *function)
{
    return json_object_get_boolean(json_member(function, "strict"));
}

bool tools_have_strict(const Json *tools)
{
    bool found = false;
    for (size_t i = 0; i < length_of(tools); i++) {
        found = found || is_strict(function_at(tools, i));
    }
    return found;
}

static bool list_tools(GrammarBuilder *builder, const CallWish *wish, PartList *tools, Error *error)
{
    for (size_t i = 0; i < length_of(wish->tools); i++) {
        const Json *function = function_at(wish->tools, i);
        const char *name = name_at(wish->tools, i);
        Tool tool = {builder, wish, function, json_member(function, "parameters"),
                     .is_lax = wish->only_strict && !is_strict(function)};
        bool is_wanted = !wish->name || strcmp(name, wish->name) == 0;
        Error cause = {0};
        if (is_wanted && !add_tool(&tool, name, tools, &cause)) {
            return error_field(error, "tools", "%.60s: %s", name, cause.message);
        }
    }
    return tools->count > 0 || error_field(error, "tools", "there is no function to call");
}

/* `opening` is what comes before a tool's name. */
static bool build_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart opening,
                        GrammarPart *part, Error *error)
{
    const CallFormat *format = wish->format;
    PartList tools = {0};
    if (!list_tools(builder, wish, &tools, error)) {
        free(tools.items);
        return false;
    }
    GrammarPart any_tool = join(builder, &tools, grammar_choice);
    if (format->is_harmony) {
        *part = any_tool;
        return true;
    }
    const GrammarPart of_call[] = {
        opening,
        any_tool,
        grammar_markup(builder, wish->tokenizer, format->call_close),
    };
    GrammarPart call = grammar_sequence(builder, of_call, COUNT_OF(of_call));
    GrammarPart next = both(builder, literal(builder, format->between_calls), call);
    /* DeepSeek's models write the gap before a block even where no content comes first. */
    GrammarPart gap = *format->block_open
                          ? grammar_repeat(builder, literal(builder, format->after_content), 0, 1)
                          : literal(builder, "");
    const GrammarPart of_block[] = {
        gap,
        grammar_markup(builder, wish->tokenizer, format->block_open),
        call,
        wish->only_one ? literal(builder, "") : grammar_repeat(builder, next, 0, GRAMMAR_UNBOUNDED),
        grammar_markup(builder, wish->tokenizer, format->block_close),
    };
    *part = grammar_sequence(builder, of_block, COUNT_OF(of_block));
    return true;
}

bool grammar_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart *part, Error *error)
{
    GrammarPart opening = grammar_markup(builder, wish->tokenizer, wish->format->call_open);
    return build_calls(builder, wish, opening, part, error);
}

/* ---- Text or calls ---- */

#define GAP "[ \\t\\r\\n]{0,40}"
#define TYPE_MEMBER(gap) "(\"type\"" gap ":" gap "\"function\"" gap "," gap ")"

/* Where no tag commits the model to a call, one that begins in another way than the canonical must
 * be able to go on. Otherwise the masks would bend it into content. */
static GrammarPart any_bare_opening(GrammarBuilder *builder, const CallWish *wish)
{
    static const char HEAD[] = GAP "\\{" GAP TYPE_MEMBER(GAP) "?\"name\"" GAP ":" GAP "\"";
    GrammarPart prelude = both(builder, grammar_regex(builder, GAP, strlen(GAP)),
                               grammar_markup(builder, wish->tokenizer, wish->format->prelude));
    return both(builder, grammar_repeat(builder, prelude, 0, 1),
                grammar_regex(builder, HEAD, strlen(HEAD)));
}

static void append_escaped(Buffer *pattern, const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        buffer_printf(pattern, *at >= 0x80 || isalnum(*at) ? "%c" : "\\x%02x", *at);
    }
}

/* Text in which the parser finds no call. An object that names no tool is such text. */
static GrammarPart no_bare_call(GrammarBuilder *builder, const CallWish *wish)
{
    Buffer pattern = {0};
    buffer_append_text(&pattern, "(?!\\s*(");
    append_escaped(&pattern, wish->format->prelude);
    buffer_append_text(&pattern, "\\s*)?\\{\\s*" TYPE_MEMBER("\\s*"));
    buffer_append_text(&pattern, "*\"(parameters|arguments|name\"\\s*:\\s*\"(");
    for (size_t i = 0; i < length_of(wish->tools); i++) {
        buffer_append_text(&pattern, i > 0 ? "|" : "");
        append_escaped(&pattern, name_at(wish->tools, i));
    }
    buffer_append_text(&pattern, "))\")[\\s\\S]*");
    GrammarPart text = grammar_regex(builder, pattern.data, pattern.size);
    buffer_free(&pattern);
    return text;
}

static bool text_or_bare_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart *part,
                               Error *error)
{
    GrammarPart ways[] = {no_bare_call(builder, wish), 0};
    if (!build_calls(builder, wish, any_bare_opening(builder, wish), &ways[1], error)) {
        return false;
    }
    *part = grammar_choice(builder, ways, COUNT_OF(ways));
    return true;
}

bool grammar_text_or_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart *part,
                           Error *error)
{
    const CallFormat *format = wish->format;
    if (call_format_is_bare(format)) {
        return text_or_bare_calls(builder, wish, part, error);
    }
    GrammarPart calls = 0;
    if (!grammar_calls(builder, wish, &calls, error)) {
        return false;
    }
    /* The text must not hold what would make the parser look for a call. */
    const char *opening = *format->block_open ? format->block_open : format->call_open;
    size_t size = MIN(strcspn(opening, BLANKS), strcspn(opening, ">") + 1);
    *part = both(builder, grammar_text_before(builder, opening, size),
                 grammar_repeat(builder, calls, 0, 1));
    return true;
}
