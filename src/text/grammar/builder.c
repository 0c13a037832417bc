/* Adds parts to a grammar. */
#include "text/grammar/parts.h"
#include "text/grammar/regex.h"
#include "text/grammar/vocabulary.h"

bool builder_expect(GrammarBuilder *builder, size_t parts, size_t table_bytes)
{
    const Grammar *grammar = builder->grammar;
    if (grammar->parts.count + parts > GRAMMAR_MAX_PARTS ||
        grammar->arena.total + table_bytes > GRAMMAR_MAX_BYTES) {
        workspace_fail(&builder->workspace, "the grammar is too large; simplify it");
    }
    size_t bytes = grammar->arena.total + LIST_BYTES(grammar->parts) +
                   interner_bytes(&builder->literals) + LIST_BYTES(builder->literal_parts);
    return workspace_hold(&builder->workspace, &builder->counted, bytes);
}

static GrammarPart add_part(GrammarBuilder *builder, Part part, const GrammarPart *children)
{
    Grammar *grammar = builder->grammar;
    if (!builder_expect(builder, 1, 0) ||
        !workspace_spend(&builder->workspace, 20 + 10 * (size_t)part.count)) {
        return PART_NOTHING;
    }
    for (int32_t i = 0; i < part.count; i++) {
        assert(children[i] >= 0 && (size_t)children[i] < grammar->parts.count);
    }
    part.children = arena_copy(&grammar->arena, children, (size_t)part.count * sizeof *children);
    LIST_PUSH(grammar->parts, part);
    return (GrammarPart)grammar->parts.count - 1;
}

GrammarBuilder *grammar_builder_create(const GrammarVocabulary *vocabulary)
{
    GrammarBuilder *builder = memory_new(1, sizeof *builder);
    builder->grammar = memory_new(1, sizeof *builder->grammar);
    builder->grammar->vocabulary = vocabulary;
    LIST_PUSH(builder->grammar->parts, (Part){.kind = PART_CHOICE});
    LIST_PUSH(builder->grammar->parts, (Part){.kind = PART_SEQUENCE});
    return builder;
}

void grammar_builder_free(GrammarBuilder *builder)
{
    if (builder) {
        grammar_free(builder->grammar);
        arena_free(&builder->workspace.arena);
        interner_free(&builder->literals);
        free(builder->literal_parts.items);
        free(builder);
    }
}

bool grammar_builder_check(const GrammarBuilder *builder, Error *error)
{
    if (builder->workspace.failed) {
        *error = builder->workspace.error;
    }
    return !builder->workspace.failed;
}

GrammarPart builder_lexeme(GrammarBuilder *builder, const Language *language)
{
    const Lexeme *lexeme = lexeme_create(&builder->workspace, &builder->grammar->arena, language);
    if (!lexeme) {
        builder_expect(builder, 0, 0); /* an empty language has taken its tables too */
        return PART_NOTHING;
    }
    return add_part(builder, (Part){.kind = PART_LEXEME, .lexeme = lexeme}, NULL);
}

GrammarPart builder_text(GrammarBuilder *builder, const Dfa *dfa)
{
    return builder_lexeme(builder, &(Language){dfa, 0, LENGTH_UNBOUNDED, SPELLING_UTF8});
}

GrammarPart grammar_literal(GrammarBuilder *builder, const char *bytes, size_t size)
{
    if (builder->workspace.failed) {
        return PART_NOTHING;
    }
    int32_t id = intern(&builder->literals, bytes, size);
    if ((size_t)id == builder->literal_parts.count) {
        DfaDraft draft = {0};
        for (size_t i = 0; i < size && draft_has_room(&builder->workspace, &draft); i++) {
            draft_add_state(&draft, false);
            draft_add_edge(&draft, (Edge){(uint8_t)bytes[i], (uint8_t)bytes[i], (int32_t)i + 1});
        }
        draft_add_state(&draft, true);
        const Dfa *dfa = draft_finish(&builder->workspace, &draft);
        GrammarPart part =
            builder_lexeme(builder, &(Language){dfa, 0, LENGTH_UNBOUNDED, SPELLING_BYTES});
        LIST_PUSH(builder->literal_parts, part);
    }
    return builder->literal_parts.items[id];
}

GrammarPart grammar_token(GrammarBuilder *builder, int32_t id)
{
    if (id < 0 || id >= builder->grammar->vocabulary->size) {
        workspace_fail(&builder->workspace, "the model has no token %d", id);
    }
    return add_part(builder, (Part){.kind = PART_TOKEN, .token = id}, NULL);
}

GrammarPart grammar_sequence(GrammarBuilder *builder, const GrammarPart *parts, size_t count)
{
    Part part = {.kind = PART_SEQUENCE, .count = (int32_t)count};
    return count == 1 ? parts[0] : add_part(builder, part, parts);
}

GrammarPart grammar_choice(GrammarBuilder *builder, const GrammarPart *parts, size_t count)
{
    Parts possible = {0};
    for (size_t i = 0; i < count; i++) {
        if (parts[i] != PART_NOTHING) {
            LIST_PUSH(possible, parts[i]);
        }
    }
    GrammarPart choice = possible.count == 1 ? possible.items[0] : PART_NOTHING;
    if (possible.count > 1) {
        Part part = {.kind = PART_CHOICE, .count = (int32_t)possible.count};
        choice = add_part(builder, part, possible.items);
    }
    free(possible.items);
    return choice;
}

GrammarPart builder_group(GrammarBuilder *builder, PartKind kind, Parts *parts)
{
    GrammarPart group = kind == PART_CHOICE ? grammar_choice(builder, parts->items, parts->count)
                                            : grammar_sequence(builder, parts->items, parts->count);
    free(parts->items);
    return group;
}

GrammarPart grammar_repeat(GrammarBuilder *builder, GrammarPart part, int min, int max)
{
    assert(min >= 0 && (max == GRAMMAR_UNBOUNDED || max >= min));
    Part repeat = {.kind = PART_REPEAT, .count = 1, .min = min, .max = max};
    return add_part(builder, repeat, &part);
}

GrammarPart builder_reserve(GrammarBuilder *builder)
{
    return add_part(builder, (Part){.kind = PART_CHOICE}, NULL);
}

void builder_define(GrammarBuilder *builder, GrammarPart reserved, GrammarPart meaning)
{
    if (!builder->workspace.failed) {
        Part *part = &builder->grammar->parts.items[reserved];
        part->count = 1;
        part->children = arena_copy(&builder->grammar->arena, &meaning, sizeof meaning);
    }
}

GrammarPart grammar_regex(GrammarBuilder *builder, const char *pattern, size_t size)
{
    Workspace *workspace = &builder->workspace;
    if (workspace->failed) {
        return PART_NOTHING;
    }
    GrammarPart part = builder_text(builder, regex_compile(workspace, pattern, size, REGEX_WHOLE));
    if (workspace->failed) {
        error_prefix(&workspace->error, "regex");
    }
    return part;
}
