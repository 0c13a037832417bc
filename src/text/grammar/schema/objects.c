/* Objects: the declared properties in the schema's order, then those that are only required, then
 * any others, whose keys differ from all of those however they are escaped. */
#include <string.h>

#include "text/grammar/regex.h"
#include "text/grammar/schema/schema.h"

typedef struct {
    const char *name;
    bool required;
    GrammarPart contents;
    GrammarPart member;
} Property;

typedef struct {
    SchemaCompiler *compiler;
    const Conjunction *conjunction;
    Interner names;
    LIST_OF(Property) properties; /* by the id in `names` */
    int32_t required_count;
    Language keys;     /* what propertyNames allows */
    GrammarPart other; /* a member that is not declared */
    Range counts;
    size_t counted; /* for workspace_hold() */
} Object;

void required_names(const Conjunction *object, Names *names)
{
    for (size_t i = 0; i < object->terms.count; i++) {
        const Term *term = &object->terms.items[i];
        Keyword list;
        if (term->is_tag) {
            LIST_PUSH(*names, json_object_get_string(json_member(term->schema, "propertyName")));
        } else if (term_keyword(term, "required", &list)) {
            for (size_t j = 0; j < json_object_array_length(list.value); j++) {
                LIST_PUSH(*names, json_object_get_string(json_object_array_get_idx(list.value, j)));
            }
        }
    }
}

/* A NULL name stands for any that is not declared. */
Conjunction property_conjunction(SchemaCompiler *compiler, const Conjunction *object,
                                 const char *name)
{
    Conjunction property = {0};
    workspace_spend(compiler->workspace, 30 * object->terms.count);
    for (size_t i = 0; i < object->terms.count; i++) {
        const Term *term = &object->terms.items[i];
        Keyword keyword;
        Json *schema = NULL;
        if (name && term_keyword(term, "properties", &keyword) &&
            json_object_object_get_ex(keyword.value, name, &schema)) {
            const char *path = workspace_format(compiler->workspace, "%s/properties", term->path);
            conjunction_add_keyword(compiler, &property, &(Keyword){name, schema, path});
        } else if (!term_keyword(term, "patternProperties", &keyword) &&
                   term_keyword(term, "additionalProperties", &keyword)) {
            conjunction_add_keyword(compiler, &property, &keyword);
        }
    }
    return property;
}

static Property *declare(Object *object, const char *name)
{
    size_t size = strlen(name);
    workspace_spend(object->compiler->workspace, 20 + size / 8);
    int32_t id = intern(&object->names, name, size);
    if ((size_t)id == object->properties.count) {
        LIST_PUSH(object->properties, (Property){.name = name});
        workspace_hold(object->compiler->workspace, &object->counted,
                       interner_bytes(&object->names) + LIST_BYTES(object->properties));
    }
    return &object->properties.items[id];
}

static void declare_properties(Object *object)
{
    Keyword keyword;
    for (size_t next = 0; next_keyword(object->conjunction, "properties", &next, &keyword);) {
        json_object_iter member;
        json_object_object_foreachC(keyword.value, member)
        {
            if (object->compiler->workspace->failed) {
                return;
            }
            declare(object, member.key);
        }
    }
    Names required = {0};
    required_names(object->conjunction, &required);
    for (size_t i = 0; i < required.count && !object->compiler->workspace->failed; i++) {
        Property *property = declare(object, required.items[i]);
        object->required_count += !property->required;
        property->required = true;
    }
    free(required.items);
}

static void read_property_names(Object *object)
{
    SchemaCompiler *compiler = object->compiler;
    Conjunction names = {0};
    Keyword keyword;
    for (size_t next = 0; next_keyword(object->conjunction, "propertyNames", &next, &keyword);) {
        conjunction_add_keyword(compiler, &names, &keyword);
    }
    if (conjunction_next_split(&names, &keyword) != NO_TERM) {
        keyword_refuse(compiler, &keyword, "cannot be enforced on the names of properties");
    }
    object->keys = string_language(compiler, &names);
    if (!(conjunction_types(&names) & TYPE_STRING)) {
        object->keys.max_length = -1;
    }
    conjunction_free(&names);
}

static GrammarPart make_member(SchemaCompiler *compiler, const Language *keys, GrammarPart contents)
{
    GrammarPart key = contents ? builder_lexeme(compiler->builder, keys) : PART_NOTHING;
    if (key == PART_NOTHING) {
        return PART_NOTHING;
    }
    GrammarPart colon = schema_literal(compiler, ":");
    GrammarPart space = compiler->space;
    return grammar_sequence(compiler->builder, PARTS(key, space, colon, space, contents, space));
}

static GrammarPart make_declared_member(const Object *object, const Property *property)
{
    SchemaCompiler *compiler = object->compiler;
    Language key = object->keys;
    key.spelling = SPELLING_JSON_WORD;
    key.dfa = dfa_of_word(compiler, property->name, strlen(property->name));
    if (object->keys.dfa != compiler->any_text) {
        key.dfa = dfa_intersect(compiler->workspace, key.dfa, object->keys.dfa);
    }
    return make_member(compiler, &key, property->contents);
}

/* The keys are most of the work, so this adds up the least that the members will take: a key and a
 * sequence for each that is possible, and two sequences in the chain for each of all. */
static void expect_members(const Object *object)
{
    size_t parts = 0;
    size_t bytes = 0;
    for (size_t i = 0; i < object->properties.count; i++) {
        const Property *property = &object->properties.items[i];
        parts += 2;
        if (property->contents != PART_NOTHING) {
            size_t characters = count_characters(property->name, strlen(property->name));
            parts += 2;
            bytes += lexeme_bytes(characters + 1, characters);
        }
    }
    builder_expect(object->compiler->builder, parts, bytes);
}

/* Returns false if a required one is impossible. Where propertyNames may rule a key out, each is
 * made at once, to learn that. */
static bool make_declared_members(Object *object)
{
    SchemaCompiler *compiler = object->compiler;
    const Workspace *workspace = compiler->workspace;
    bool takes_any_key = object->keys.dfa == compiler->any_text && object->keys.min_length == 0 &&
                         object->keys.max_length == LENGTH_UNBOUNDED;
    for (size_t i = 0; i < object->properties.count && !workspace->failed; i++) {
        Property *property = &object->properties.items[i];
        Conjunction value = property_conjunction(compiler, object->conjunction, property->name);
        property->contents = schema_value(compiler, &value);
        if (!takes_any_key) {
            property->member = make_declared_member(object, property);
        }
        if (property->required && !(takes_any_key ? property->contents : property->member)) {
            return false;
        }
    }
    if (takes_any_key) {
        expect_members(object);
        for (size_t i = 0; i < object->properties.count && !workspace->failed; i++) {
            Property *property = &object->properties.items[i];
            property->member = make_declared_member(object, property);
        }
    }
    return !workspace->failed;
}

/* Pydantic's form of a map whose keys have a pattern. We allow only keys that match. */
static void apply_key_pattern(Object *object, const Keyword *keyword, Language *keys,
                              Conjunction *value)
{
    SchemaCompiler *compiler = object->compiler;
    Workspace *workspace = compiler->workspace;
    if (object->properties.count > 0 || json_object_object_length(keyword->value) != 1) {
        keyword_refuse(compiler, keyword,
                       "can be enforced only with one pattern and no named properties");
    }
    if (workspace->failed) {
        return;
    }
    struct json_object_iterator only = json_object_iter_begin((Json *)keyword->value);
    const char *pattern = json_object_iter_peek_name(&only);
    const Dfa *matching = regex_compile(workspace, pattern, strlen(pattern), REGEX_SEARCH);
    keys->dfa = dfa_intersect(workspace, keys->dfa, matching);
    keyword_blame(compiler, keyword);
    const char *path = workspace_format(workspace, "%s/%s", keyword->path, keyword->name);
    conjunction_add_keyword(compiler, value,
                            &(Keyword){pattern, json_object_iter_peek_value(&only), path});
}

static void make_other_member(Object *object)
{
    SchemaCompiler *compiler = object->compiler;
    Workspace *workspace = compiler->workspace;
    Conjunction value = property_conjunction(compiler, object->conjunction, NULL);
    Language keys = object->keys;
    Keyword keyword;
    for (size_t next = 0;
         next_keyword(object->conjunction, "patternProperties", &next, &keyword);) {
        apply_key_pattern(object, &keyword, &keys, &value);
    }
    if (!value.impossible && object->properties.count > 0) {
        Expressions names = {0};
        for (size_t i = 0; i < object->properties.count && !workspace->failed; i++) {
            const char *name = object->properties.items[i].name;
            LIST_PUSH(names, expression_text(workspace, name, strlen(name)));
        }
        Expression *declared = expression_group(workspace, EXPRESSION_CHOICE, &names);
        keys.dfa =
            dfa_subtract(workspace, keys.dfa, dfa_from_expression(workspace, declared, false));
    }
    object->other = make_member(compiler, &keys, schema_value(compiler, &value));
    /* Two keys of the model's choosing may be the same, and then count as one. */
    if (object->other != PART_NOTHING && object->counts.low > object->required_count + 1 &&
        next_keyword(object->conjunction, "minProperties", &(size_t){0}, &keyword)) {
        keyword_refuse(compiler, &keyword,
                       "cannot be enforced beyond one more than the required properties");
    }
}

/* One or more other members and the closing brace, after `count` members. */
static GrammarPart other_members(const Object *object, int32_t count)
{
    SchemaCompiler *compiler = object->compiler;
    Range counts = object->counts;
    if (object->other == PART_NOTHING || count >= counts.high || count + 1 < counts.low) {
        return PART_NOTHING;
    }
    GrammarPart comma = schema_literal(compiler, ",");
    GrammarPart more =
        grammar_sequence(compiler->builder, PARTS(comma, compiler->space, object->other));
    int max = counts.high == LENGTH_UNBOUNDED ? GRAMMAR_UNBOUNDED : counts.high - count - 1;
    more = grammar_repeat(compiler->builder, more, 0, max);
    return grammar_sequence(compiler->builder,
                            PARTS(object->other, more, schema_literal(compiler, "}")));
}

/* Works back from the last property. rests[count] is all that follows when `count` members are
 * written and the next key is that of this property or a later one. */
static GrammarPart chain_members(const Object *object)
{
    SchemaCompiler *compiler = object->compiler;
    GrammarBuilder *builder = compiler->builder;
    Range counts = object->counts;
    int32_t declared = (int32_t)object->properties.count;
    int32_t top = MIN(declared, counts.high < LENGTH_UNBOUNDED ? counts.high : counts.low);
    GrammarPart *rests = memory_new((size_t)top + 1, sizeof *rests);
    for (int32_t count = 0; count <= top; count++) {
        rests[count] = other_members(object, count);
    }
    GrammarPart comma = schema_literal(compiler, ",");
    GrammarPart close = schema_literal(compiler, "}");
    for (int32_t index = declared; index-- > 0 && !compiler->workspace->failed;) {
        const Property *property = &object->properties.items[index];
        for (int32_t count = 0; count <= MIN(top, index); count++) {
            GrammarPart next = rests[MIN(count + 1, top)];
            next = grammar_sequence(builder, PARTS(comma, compiler->space, next));
            next = grammar_choice(builder,
                                  PARTS(next, count + 1 >= counts.low ? close : PART_NOTHING));
            GrammarPart member = count < counts.high ? property->member : PART_NOTHING;
            GrammarPart taken = grammar_sequence(builder, PARTS(member, next));
            rests[count] =
                property->required ? taken : grammar_choice(builder, PARTS(taken, rests[count]));
        }
        close = property->required ? PART_NOTHING : close;
    }
    GrammarPart body = grammar_choice(builder, PARTS(rests[0], counts.low ? PART_NOTHING : close));
    free(rests);
    return grammar_sequence(builder, PARTS(schema_literal(compiler, "{"), compiler->space, body));
}

GrammarPart schema_object(SchemaCompiler *compiler, const Conjunction *conjunction)
{
    Object object = {.compiler = compiler,
                     .conjunction = conjunction,
                     .counts = conjunction_counts(conjunction, "minProperties", "maxProperties")};
    declare_properties(&object);
    read_property_names(&object);
    GrammarPart part = PART_NOTHING;
    if (MAX(object.counts.low, object.required_count) <= object.counts.high &&
        make_declared_members(&object)) {
        make_other_member(&object);
        part = chain_members(&object);
    }
    interner_free(&object.names);
    free(object.properties.items);
    workspace_hold(compiler->workspace, &object.counted, 0);
    return part;
}
