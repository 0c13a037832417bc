/* Strings: lengths, patterns, formats, and the strings of an enum. */
#include <string.h>

#include "text/grammar/regex.h"
#include "text/grammar/schema/schema.h"

#define LEAP "(0[48]|[2468][048]|[13579][26])"
#define YEAR "(000[1-9]|00[1-9]\\d|0[1-9]\\d\\d|[1-9]\\d{3})"
#define DATE                                              \
    "(" YEAR "-((0[13578]|1[02])-(0[1-9]|[12]\\d|3[01])|" \
    "(0[469]|11)-(0[1-9]|[12]\\d|30)|02-(0[1-9]|1\\d|2[0-8]))|(\\d\\d" LEAP "|" LEAP "00)-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define SPAN "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define MORE_GROUPS "(:" GROUP ")"
#define IPV6                                                                         \
    "((" GROUP ":){7}(" GROUP "|:)|::ffff:" IPV4 "|::(" GROUP MORE_GROUPS "{0,6})?|" \
    "(" GROUP ":){1}" MORE_GROUPS "{1,6}|(" GROUP ":){2}" MORE_GROUPS "{1,5}|"       \
    "(" GROUP ":){3}" MORE_GROUPS "{1,4}|(" GROUP ":){4}" MORE_GROUPS "{1,3}|"       \
    "(" GROUP ":){5}" MORE_GROUPS "{1,2}|(" GROUP ":){6}" MORE_GROUPS "|(" GROUP ":){1,6}:)"
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define SHORT_LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define ATOM "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
#define URI_CHARACTER(more) "([a-zA-Z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define SEGMENTS "(/" URI_CHARACTER(":@") "*)*"
#define AUTHORITY "//(" URI_CHARACTER(":") "*@)?" URI_CHARACTER("") "*(:\\d*)?"
#define QUERY "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define PLACE(first) "(" AUTHORITY SEGMENTS "|/?(" URI_CHARACTER(first) "+" SEGMENTS ")?)" QUERY
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:" PLACE(":@")
#define RELATIVE_URI PLACE("@")

typedef struct {
    const char *name;
    const char *pattern; /* NULL if any string will do */
    int32_t max_length;  /* or 0 */
} Format;

static const Format FORMATS[] = {
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"date-time", DATE "T" TIME, 0},
    {"duration", "P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" SPAN ")?|" SPAN "|\\d+W)", 64},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+", 254},
    {"hostname", SHORT_LABEL "(\\." SHORT_LABEL ")*", 253},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"ipvanyaddress", IPV4 "|" IPV6, 0},
    {"uri", URI, 0},
    {"url", URI, 0},
    {"uri-reference", URI "|" RELATIVE_URI, 0},
    {"uuid", UUID(HEX, HEX), 0},
    {"uuid1", UUID("1", "[89abAB]"), 0},
    {"uuid3", UUID("3", "[89abAB]"), 0},
    {"uuid4", UUID("4", "[89abAB]"), 0},
    {"uuid5", UUID("5", "[89abAB]"), 0},
    {"uuid7", UUID("7", "[89abAB]"), 0},
    {"json-pointer", "(/([^/~]|~[01])*)*", 0},
    {"base64", "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", 0},
    {"password", NULL, 0},
    {"binary", NULL, 0},
    {"path", NULL, 0},
    {"file-path", NULL, 0},
    {"directory-path", NULL, 0},
    {"int32", NULL, 0}, /* these four are about numbers */
    {"int64", NULL, 0},
    {"float", NULL, 0},
    {"double", NULL, 0},
};

static void narrow(SchemaCompiler *compiler, Language *language, const Dfa *dfa)
{
    bool first = language->dfa == compiler->any_text;
    language->dfa = first ? dfa : dfa_intersect(compiler->workspace, language->dfa, dfa);
}

static void apply_format(SchemaCompiler *compiler, const Term *term, Language *language)
{
    Keyword keyword;
    if (compiler->workspace->failed || !term_keyword(term, "format", &keyword)) {
        return;
    }
    const char *name = json_object_get_string((Json *)keyword.value);
    for (const Format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++) {
        if (strcmp(format->name, name) != 0) {
            continue;
        }
        if (format->pattern) {
            narrow(compiler, language, regex_whole(compiler->workspace, format->pattern));
            keyword_blame(compiler, &keyword);
        }
        if (format->max_length) {
            language->max_length = MIN(language->max_length, format->max_length);
        }
        return;
    }
    /* Zod gives each format of its own a pattern that spells it out. */
    if (!json_member(term->schema, "pattern")) {
        keyword_refuse(compiler, &keyword,
                       workspace_format(compiler->workspace,
                                        "is \"%.60s\", which we do not know; add a pattern", name));
    }
}

static void apply_pattern(SchemaCompiler *compiler, const Term *term, Language *language)
{
    Keyword keyword;
    if (!compiler->workspace->failed && term_keyword(term, "pattern", &keyword)) {
        const char *pattern = json_object_get_string((Json *)keyword.value);
        size_t size = (size_t)json_object_get_string_len(keyword.value);
        narrow(compiler, language, regex_compile(compiler->workspace, pattern, size, REGEX_SEARCH));
        keyword_blame(compiler, &keyword);
    }
}

static bool expect_strings(Workspace *workspace, const Constants *constants)
{
    size_t words = 0;
    size_t characters = 0;
    for (size_t i = 0; i < constants->count; i++) {
        Json *value = (Json *)constants->items[i];
        if (json_object_is_type(value, json_type_string)) {
            words++;
            characters += count_characters(json_object_get_string(value),
                                           (size_t)json_object_get_string_len(value));
        }
    }
    return dfa_expect_words(workspace, words, characters);
}

static void apply_constants(SchemaCompiler *compiler, const Conjunction *conjunction,
                            Language *language)
{
    Workspace *workspace = compiler->workspace;
    Constants constants = {0};
    if (conjunction_constants(compiler, conjunction, &constants) && !workspace->failed) {
        Expressions words = {0};
        bool fits = expect_strings(workspace, &constants);
        for (size_t i = 0; fits && i < constants.count; i++) {
            Json *value = (Json *)constants.items[i];
            if (json_object_is_type(value, json_type_string)) {
                size_t size = (size_t)json_object_get_string_len(value);
                LIST_PUSH(words, expression_text(workspace, json_object_get_string(value), size));
            }
        }
        Expression *choice = expression_group(workspace, EXPRESSION_CHOICE, &words);
        narrow(compiler, language, dfa_from_expression(workspace, choice, false));
        language->spelling = SPELLING_JSON_WORD;
        keyword_blame(compiler, &(Keyword){"enum", NULL, conjunction->terms.items[0].path});
    }
    free(constants.items);
}

Language string_language(SchemaCompiler *compiler, const Conjunction *conjunction)
{
    Range lengths = conjunction_counts(conjunction, "minLength", "maxLength");
    Language language = {compiler->any_text, lengths.low, lengths.high, SPELLING_JSON};
    apply_constants(compiler, conjunction, &language);
    for (size_t i = 0; i < conjunction->terms.count; i++) {
        apply_pattern(compiler, &conjunction->terms.items[i], &language);
        apply_format(compiler, &conjunction->terms.items[i], &language);
    }
    return language;
}

GrammarPart schema_string(SchemaCompiler *compiler, const Conjunction *conjunction)
{
    Language language = string_language(compiler, conjunction);
    if (compiler->raw) {
        narrow(compiler, &language, compiler->raw);
        language.spelling = SPELLING_UTF8;
    }
    if (compiler->workspace->failed) {
        return PART_NOTHING;
    }
    bool plain = language.dfa == compiler->any_text && language.min_length == 0 &&
                 language.max_length == LENGTH_UNBOUNDED;
    if (plain && compiler->plain_string) {
        return compiler->plain_string;
    }
    GrammarPart part = builder_lexeme(compiler->builder, &language);
    Keyword keyword;
    if (next_keyword(conjunction, "minLength", &(size_t){0}, &keyword)) {
        keyword_blame(compiler, &keyword);
    }
    compiler->plain_string = plain ? part : compiler->plain_string;
    return part;
}

const Dfa *dfa_of_word(SchemaCompiler *compiler, const char *text, size_t size)
{
    Workspace *workspace = compiler->workspace;
    return dfa_from_expression(workspace, expression_text(workspace, text, size), false);
}
