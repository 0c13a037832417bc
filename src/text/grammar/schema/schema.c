/* Splits a conjunction into its alternatives, and gives each one a part. A part is reserved first
 * and filled in from a work list, so a schema may be recursive, and deep, at no cost in stack. */
#include "text/grammar/schema/schema.h"

#include <string.h>

#include "text/grammar/regex.h"

enum {
    MAX_WHITE_SPACE = 40, /* in one run */
};

GrammarPart schema_literal(SchemaCompiler *compiler, const char *text)
{
    return grammar_literal(compiler->builder, text, strlen(text));
}

/* For a conjunction with no split left. */
static GrammarPart compile_value(SchemaCompiler *compiler, const Conjunction *conjunction)
{
    Type types = conjunction_types(conjunction) & (compiler->raw ? TYPE_STRING : TYPE_ANY);
    GrammarPart options[7] = {PART_NOTHING};
    size_t count = 0;
    if (types & TYPE_STRING) {
        options[count++] = schema_string(compiler, conjunction);
    }
    Constants constants = {0};
    if (!compiler->raw && conjunction_constants(compiler, conjunction, &constants)) {
        options[count++] = schema_constants(compiler, conjunction, &constants);
        types = 0;
    }
    free(constants.items);
    if (types & TYPE_NULL) {
        options[count++] = schema_literal(compiler, "null");
    }
    if (types & TYPE_BOOLEAN) {
        options[count++] = schema_literal(compiler, "true");
        options[count++] = schema_literal(compiler, "false");
    }
    if (types & TYPE_NUMBER) {
        options[count++] = schema_number(compiler, conjunction, !(types & TYPE_FRACTION));
    }
    if (types & TYPE_ARRAY) {
        options[count++] = schema_array(compiler, conjunction);
    }
    if (types & TYPE_OBJECT) {
        options[count++] = schema_object(compiler, conjunction);
    }
    GrammarPart value = grammar_choice(compiler->builder, options, count);
    if (value == PART_NOTHING) {
        note_contradiction(compiler, conjunction);
    }
    return value;
}

/* The part for a conjunction with no split left, shared by all that have the same binding terms. */
static GrammarPart reserve_value(SchemaCompiler *compiler, const Conjunction *conjunction)
{
    Conjunction binding = {0};
    LIST_OF(uintptr_t) key = {0};
    for (size_t i = 0; i < conjunction->terms.count; i++) {
        const Term *term = &conjunction->terms.items[i];
        if (term->binds) {
            LIST_PUSH(binding.terms, *term);
            LIST_PUSH(key, (uintptr_t)term->schema | term->is_tag);
        }
    }
    int32_t id = intern(&compiler->seen, key.items, LIST_BYTES(key));
    free(key.items);
    if ((size_t)id == compiler->values.count) {
        PendingValue value = {binding, builder_reserve(compiler->builder)};
        value.conjunction.terms.items =
            arena_copy(&compiler->workspace->arena, binding.terms.items, LIST_BYTES(binding.terms));
        LIST_PUSH(compiler->values, value);
        workspace_hold(compiler->workspace, &compiler->counted,
                       interner_bytes(&compiler->seen) + LIST_BYTES(compiler->values));
    }
    conjunction_free(&binding);
    return compiler->values.items[id].part;
}

/* Pydantic leaves a tag that has a default out of `required`, yet needs it to pick the branch. */
static void require_tag(Conjunction *conjunction, int term)
{
    const Term *owner = &conjunction->terms.items[term];
    const Json *discriminator = json_member(owner->schema, "discriminator");
    if (json_object_is_type(json_member(discriminator, "propertyName"), json_type_string)) {
        Term tag = {.schema = discriminator,
                    .path = owner->path,
                    .parent = term,
                    .binds = TYPE_OBJECT,
                    .is_tag = true};
        LIST_PUSH(conjunction->terms, tag);
    }
}

static GrammarPart split_value(SchemaCompiler *compiler, Conjunction *conjunction, int depth)
{
    if (conjunction->impossible || compiler->workspace->failed) {
        return PART_NOTHING;
    }
    Keyword split;
    int term = conjunction_next_split(conjunction, &split);
    if (term == NO_TERM) {
        return reserve_value(compiler, conjunction);
    }
    if (depth > COMPILE_MAX_DEPTH) {
        keyword_refuse(compiler, &split, "is nested too deeply");
    }
    if (strcmp(split.name, "oneOf") == 0) {
        require_tag(conjunction, term);
        check_disjoint(compiler, conjunction, term, &split);
    }
    Parts branches = {0};
    for (size_t i = 0; i < json_object_array_length(split.value) && !compiler->workspace->failed;
         i++) {
        Conjunction branch = conjunction_copy(compiler, conjunction);
        conjunction_add_branch(compiler, &branch, term, &split, i);
        GrammarPart part = split_value(compiler, &branch, depth + 1);
        LIST_PUSH(branches, part);
        conjunction_free(&branch);
    }
    return builder_group(compiler->builder, PART_CHOICE, &branches);
}

GrammarPart schema_value(SchemaCompiler *compiler, Conjunction *conjunction)
{
    GrammarPart part = split_value(compiler, conjunction, 0);
    conjunction_free(conjunction);
    return part;
}

static GrammarPart compile_schema(GrammarBuilder *builder, const Subschema *subschema,
                                  const Dfa *raw)
{
    Workspace *workspace = &builder->workspace;
    SchemaCompiler compiler = {
        .builder = builder, .workspace = workspace, .root = subschema->root, .raw = raw};
    compiler.any_text = dfa_any_text(workspace);
    const Dfa *space = regex_whole(workspace, "[ \\t\\r\\n]*");
    compiler.space = builder_lexeme(builder, &(Language){space, 0, MAX_WHITE_SPACE, SPELLING_UTF8});

    Conjunction top = {0};
    const Json *const schemas[] = {subschema->schema, subschema->extra};
    for (size_t i = 0; i < COUNT_OF(schemas); i++) {
        Term term = {.schema = schemas[i], .path = subschema->path, .parent = NO_TERM};
        if (term.schema) {
            conjunction_add(&compiler, &top, term);
        }
    }
    GrammarPart part = schema_value(&compiler, &top);
    for (size_t i = 0; i < compiler.values.count; i++) {
        PendingValue value = compiler.values.items[i];
        if (workspace_spend(workspace, 200 * value.conjunction.terms.count)) {
            builder_define(builder, value.part, compile_value(&compiler, &value.conjunction));
        }
    }
    free(compiler.values.items);
    interner_free(&compiler.seen);
    workspace_hold(workspace, &compiler.counted, 0);
    return part;
}

GrammarPart grammar_json_within(GrammarBuilder *builder, const Subschema *subschema)
{
    return compile_schema(builder, subschema, NULL);
}

GrammarPart grammar_json(GrammarBuilder *builder, const Json *schema)
{
    return grammar_json_within(builder, &(Subschema){schema, schema, .path = "#"});
}

GrammarPart grammar_json_object(GrammarBuilder *builder)
{
    Json *schema = json_object_new_object();
    json_object_object_add(schema, "type", json_object_new_string("object"));
    GrammarPart part = grammar_json(builder, schema);
    json_object_put(schema);
    return part;
}

GrammarPart grammar_string_before(GrammarBuilder *builder, const Subschema *subschema,
                                  const char *delimiter, size_t size)
{
    const Dfa *raw = dfa_before_delimiter(&builder->workspace, delimiter, size);
    return compile_schema(builder, subschema, raw);
}
