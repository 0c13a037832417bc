/* enum and const. Recursion here follows a JSON value, whose depth its parser has limited. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "text/grammar/schema/schema.h"

static Type type_of(const Json *value)
{
    static const Type TYPES[] = {
        [json_type_null] = TYPE_NULL,       [json_type_boolean] = TYPE_BOOLEAN,
        [json_type_double] = TYPE_FRACTION, [json_type_int] = TYPE_INTEGER,
        [json_type_object] = TYPE_OBJECT,   [json_type_array] = TYPE_ARRAY,
        [json_type_string] = TYPE_STRING};
    Type type = TYPES[json_object_get_type(value)];
    bool whole = type == TYPE_FRACTION && number_value(value) == floorl(number_value(value));
    return whole ? TYPE_INTEGER : type;
}

/* As JSON Schema has it: 1 equals 1.0. */
static bool equal(Workspace *workspace, const Json *a, const Json *b)
{
    Type type = type_of(a);
    if (!workspace_spend(workspace, 4 + (size_t)json_object_get_string_len(a) / 32) ||
        type != type_of(b)) {
        return false;
    }
    if (type == TYPE_ARRAY) {
        bool same = json_object_array_length(a) == json_object_array_length(b);
        for (size_t i = 0; same && i < json_object_array_length(a); i++) {
            same =
                equal(workspace, json_object_array_get_idx(a, i), json_object_array_get_idx(b, i));
        }
        return same;
    }
    if (type == TYPE_OBJECT) {
        json_object_iter member;
        json_object_object_foreachC(a, member)
        {
            Json *other = NULL;
            if (!json_object_object_get_ex(b, member.key, &other) ||
                !equal(workspace, member.val, other)) {
                return false;
            }
        }
        return json_object_object_length(a) == json_object_object_length(b);
    }
    return type & TYPE_NUMBER ? number_value(a) == number_value(b)
                              : json_object_equal((Json *)a, (Json *)b);
}

/* `source` is an enum that is known to have the value, or NULL. */
static bool is_allowed(Workspace *workspace, const Conjunction *conjunction, const Json *value,
                       const Json *source)
{
    bool allowed = workspace_spend(workspace, 20 * conjunction->terms.count);
    Keyword keyword;
    for (size_t next = 0; allowed && next_keyword(conjunction, "const", &next, &keyword);) {
        allowed = equal(workspace, value, keyword.value);
    }
    for (size_t next = 0; allowed && next_keyword(conjunction, "enum", &next, &keyword);) {
        allowed = keyword.value == source;
        for (size_t i = 0; !allowed && i < json_object_array_length(keyword.value); i++) {
            allowed = equal(workspace, value, json_object_array_get_idx(keyword.value, i));
        }
    }
    return allowed;
}

static bool find_source(const Conjunction *conjunction, Keyword *source)
{
    return next_keyword(conjunction, "const", &(size_t){0}, source) ||
           next_keyword(conjunction, "enum", &(size_t){0}, source);
}

bool conjunction_constants(SchemaCompiler *compiler, const Conjunction *conjunction,
                           Constants *constants)
{
    Keyword source;
    if (!find_source(conjunction, &source)) {
        return false;
    }
    const Json *list = strcmp(source.name, "enum") == 0 ? source.value : NULL;
    Type types = conjunction_types(conjunction);
    size_t count = list ? json_object_array_length(list) : 1;
    for (size_t i = 0; i < count && workspace_spend(compiler->workspace, 10); i++) {
        const Json *value = list ? json_object_array_get_idx(list, i) : source.value;
        if (type_of(value) & TYPE_NUMBER &&
            (isnan(number_value(value)) || number_is_clamped(value))) {
            keyword_refuse(compiler, &source, "has a number that is too large");
        }
        if (type_of(value) & types && is_allowed(compiler->workspace, conjunction, value, list)) {
            LIST_PUSH(*constants, value);
        }
    }
    return true;
}

/* The shortest spelling that reads back the same; a whole number may be 3 or 3.0. */
static GrammarPart spell_number(SchemaCompiler *compiler, const Json *number)
{
    long double value = number_value(number);
    char text[40];
    if (isnan(value) || number_is_clamped(number)) {
        workspace_fail(compiler->workspace, "a number is too large");
        return PART_NOTHING;
    }
    if (json_object_is_type(number, json_type_int) ||
        (value == floorl(value) && fabsl(value) < 1e16)) {
        snprintf(text, sizeof text, "%.0Lf", value);
        GrammarPart whole = schema_literal(compiler, text);
        if (json_object_is_type(number, json_type_int)) {
            return whole;
        }
        snprintf(text, sizeof text, "%.1Lf", value);
        return grammar_choice(compiler->builder, PARTS(whole, schema_literal(compiler, text)));
    }
    for (int digits = 1; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if (strtod(text, NULL) == value) {
            break;
        }
    }
    return schema_literal(compiler, text);
}

static GrammarPart spell_string(SchemaCompiler *compiler, const char *text, size_t size)
{
    const Dfa *word = dfa_of_word(compiler, text, size);
    return builder_lexeme(compiler->builder,
                          &(Language){word, 0, LENGTH_UNBOUNDED, SPELLING_JSON_WORD});
}

static void push_spaced(SchemaCompiler *compiler, Parts *parts, GrammarPart part)
{
    LIST_PUSH(*parts, part);
    LIST_PUSH(*parts, compiler->space);
}

static GrammarPart spell(SchemaCompiler *compiler, const Json *value)
{
    if (compiler->workspace->failed) {
        return PART_NOTHING;
    }
    Type type = type_of(value);
    if (type & TYPE_NUMBER) {
        return spell_number(compiler, value);
    }
    if (type == TYPE_STRING) {
        return spell_string(compiler, json_object_get_string((Json *)value),
                            (size_t)json_object_get_string_len(value));
    }
    if (type == TYPE_NULL || type == TYPE_BOOLEAN) {
        const char *truth = json_object_get_boolean(value) ? "true" : "false";
        return schema_literal(compiler, type == TYPE_NULL ? "null" : truth);
    }
    Parts parts = {0};
    push_spaced(compiler, &parts, schema_literal(compiler, type == TYPE_ARRAY ? "[" : "{"));
    for (size_t i = 0; type == TYPE_ARRAY && i < json_object_array_length(value); i++) {
        if (i > 0) {
            push_spaced(compiler, &parts, schema_literal(compiler, ","));
        }
        push_spaced(compiler, &parts, spell(compiler, json_object_array_get_idx(value, i)));
    }
    if (type == TYPE_OBJECT) {
        json_object_iter member;
        json_object_object_foreachC(value, member)
        {
            if (parts.count > 2) {
                push_spaced(compiler, &parts, schema_literal(compiler, ","));
            }
            push_spaced(compiler, &parts, spell_string(compiler, member.key, strlen(member.key)));
            push_spaced(compiler, &parts, schema_literal(compiler, ":"));
            push_spaced(compiler, &parts, spell(compiler, member.val));
        }
    }
    GrammarPart close = schema_literal(compiler, type == TYPE_ARRAY ? "]" : "}");
    LIST_PUSH(parts, close);
    return builder_group(compiler->builder, PART_SEQUENCE, &parts);
}

/* Each different number has a literal of its own, and counting them is far quicker than spelling
 * them. */
static void expect_numbers(SchemaCompiler *compiler, const Conjunction *conjunction,
                           const Constants *constants)
{
    if (constants->count < GRAMMAR_MAX_PARTS) {
        return;
    }
    Interner numbers = {0};
    for (size_t i = 0; i < constants->count && interner_count(&numbers) < GRAMMAR_MAX_PARTS &&
                       workspace_fits(compiler->workspace, interner_bytes(&numbers));
         i++) {
        const Json *value = constants->items[i];
        if (type_of(value) & TYPE_NUMBER && number_fits(conjunction, number_value(value))) {
            intern(&numbers, &(double){(double)number_value(value)}, sizeof(double));
        }
    }
    int32_t added = interner_count(&numbers) - interner_count(&compiler->builder->literals);
    builder_expect(compiler->builder, (size_t)MAX(added, 0), 0);
    interner_free(&numbers);
}

GrammarPart schema_constants(SchemaCompiler *compiler, const Conjunction *conjunction,
                             const Constants *constants)
{
    Keyword source;
    find_source(conjunction, &source);
    size_t counted = 0;
    if (workspace_hold(compiler->workspace, &counted, LIST_BYTES(*constants))) {
        expect_numbers(compiler, conjunction, constants);
        keyword_blame(compiler, &source);
    }
    Parts options = {0};
    for (size_t i = 0; i < constants->count && !compiler->workspace->failed; i++) {
        const Json *value = constants->items[i];
        Type type = type_of(value);
        if (type == TYPE_STRING ||
            (type & TYPE_NUMBER && !number_fits(conjunction, number_value(value)))) {
            continue;
        }
        for (size_t term = 0; term < conjunction->terms.count; term++) {
            if (conjunction->terms.items[term].binds & type & (TYPE_ARRAY | TYPE_OBJECT)) {
                workspace_fail(compiler->workspace, "other keywords bind its arrays or objects");
            }
        }
        GrammarPart option = spell(compiler, value);
        LIST_PUSH(options, option);
        keyword_blame(compiler, &source);
    }
    workspace_hold(compiler->workspace, &counted, 0);
    return builder_group(compiler->builder, PART_CHOICE, &options);
}
