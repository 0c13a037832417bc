/* Finishes a grammar: finds which parts match any text at all, and which match the empty one. The
 * parser enters only the first kind, which is why it never comes to a dead end. */
#include "text/grammar/parts.h"

typedef enum {
    PROPERTY_PRODUCTIVE,
    PROPERTY_NULLABLE,
} Property;

/* A use of a part by another. */
typedef struct {
    GrammarPart parent;
    uint32_t next; /* one more than the index of another use of the same part, or 0 */
} Use;

/* How many of its children must have the property for the part to have it. */
static int32_t children_needed(const Part *part, Property property)
{
    switch (part->kind) {
    case PART_SEQUENCE:
        return part->count;
    case PART_REPEAT:
        return part->min > 0;
    case PART_LEXEME:
        return property == PROPERTY_NULLABLE && !cursor_is_complete(part->lexeme, &(Cursor){0});
    case PART_TOKEN:
        return property == PROPERTY_NULLABLE;
    default:
        return 1;
    }
}

static void propagate(Grammar *grammar, Property property)
{
    size_t count = grammar->parts.count;
    int32_t *needed = memory_new(count, sizeof *needed);
    uint32_t *first_use = memory_new(count, sizeof *first_use);
    LIST_OF(Use) uses = {0};
    Parts found = {0};
    for (GrammarPart id = 0; (size_t)id < count; id++) {
        const Part *part = &grammar->parts.items[id];
        for (int32_t i = 0; i < part->count; i++) {
            LIST_PUSH(uses, ((Use){id, first_use[part->children[i]]}));
            first_use[part->children[i]] = (uint32_t)uses.count;
        }
        needed[id] = children_needed(part, property);
        if (needed[id] == 0) {
            LIST_PUSH(found, id);
        }
    }
    while (found.count > 0) {
        GrammarPart id = found.items[--found.count];
        Part *part = &grammar->parts.items[id];
        *(property == PROPERTY_NULLABLE ? &part->nullable : &part->productive) = true;
        for (size_t link = first_use[id]; link && uses.items; link = uses.items[link - 1].next) {
            GrammarPart parent = uses.items[link - 1].parent;
            if (--needed[parent] == 0) {
                LIST_PUSH(found, parent);
            }
        }
    }
    free(needed);
    free(first_use);
    free(uses.items);
    free(found.items);
}

static size_t bytes_to_propagate(const Grammar *grammar)
{
    size_t bytes = 0;
    for (size_t id = 0; id < grammar->parts.count; id++) {
        bytes += 3 * sizeof(int32_t) + (size_t)grammar->parts.items[id].count * sizeof(Use);
    }
    return bytes;
}

Grammar *grammar_compile(GrammarBuilder *builder, GrammarPart start, Error *error)
{
    Grammar *grammar = builder->grammar;
    grammar->start = grammar_sequence(builder, PARTS(start, PART_EMPTY));
    if (workspace_fits(&builder->workspace, bytes_to_propagate(grammar))) {
        propagate(grammar, PROPERTY_PRODUCTIVE);
        propagate(grammar, PROPERTY_NULLABLE);
    }
    if (!grammar->parts.items[grammar->start].productive) {
        workspace_fail(&builder->workspace, "no text can satisfy the constraint: %s",
                       builder->contradiction ? builder->contradiction
                                              : "it matches nothing, or recurses without end");
    }
    if (builder->workspace.failed) {
        *error = builder->workspace.error;
        grammar = NULL;
    } else {
        builder->grammar = NULL;
    }
    grammar_builder_free(builder);
    return grammar;
}

void grammar_free(Grammar *grammar)
{
    if (grammar) {
        arena_free(&grammar->arena);
        free(grammar->parts.items);
        free(grammar);
    }
}

size_t grammar_size(const Grammar *grammar)
{
    return sizeof *grammar + grammar->arena.total + grammar->parts.capacity * sizeof(Part);
}
