/* What a Grammar is made of: a graph of parts, which may have cycles, with lexemes and tokens for
 * leaves. builder.c adds parts, compile.c finishes them, and earley.c runs them as they are. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/grammar/intern.h"
#include "text/grammar/lexeme.h"

enum {
    GRAMMAR_MAX_PARTS = 500 * 1000,
    GRAMMAR_MAX_BYTES = 64 * 1024 * 1024,
    /* Every builder starts with these. */
    PART_NOTHING = 0, /* matches no text; also what is returned after an error */
    PART_EMPTY = 1,   /* matches the empty text */
};

typedef enum {
    PART_CHOICE,
    PART_SEQUENCE,
    PART_REPEAT,
    PART_LEXEME,
    PART_TOKEN,
} PartKind;

typedef struct {
    PartKind kind;
    int32_t count; /* of children */
    const GrammarPart *children;
    const Lexeme *lexeme;
    int32_t token;
    int32_t min;
    int32_t max;
    bool productive; /* some text matches it */
    bool nullable;   /* the empty text does */
} Part;

struct Grammar {
    const GrammarVocabulary *vocabulary;
    Arena arena;
    LIST_OF(Part) parts;
    GrammarPart start; /* a sequence */
};

typedef LIST_OF(GrammarPart) Parts;

struct GrammarBuilder {
    Grammar *grammar;
    Workspace workspace;
    Interner literals;
    Parts literal_parts; /* by the id in `literals` */
    size_t counted;      /* for workspace_hold() */
    /* The first place where a schema allowed nothing. It is told if the whole allows nothing. */
    const char *contradiction;
};

#define PARTS(...) \
    (const GrammarPart[]){__VA_ARGS__}, sizeof((GrammarPart[]){__VA_ARGS__}) / sizeof(GrammarPart)

/* Fails now, and not after the work, if parts and tables that are sure to come cannot fit. Returns
 * whether the compilation may go on. */
bool builder_expect(GrammarBuilder *builder, size_t parts, size_t table_bytes);

/* PART_NOTHING if the language is empty. */
GrammarPart builder_lexeme(GrammarBuilder *builder, const Language *language);

/* Unquoted text of any length. */
GrammarPart builder_text(GrammarBuilder *builder, const Dfa *dfa);

/* A choice or a sequence. Releases the list. */
GrammarPart builder_group(GrammarBuilder *builder, PartKind kind, Parts *parts);

/* For recursion: a part that can be used now, and be given its meaning later. */
GrammarPart builder_reserve(GrammarBuilder *builder);
void builder_define(GrammarBuilder *builder, GrammarPart reserved, GrammarPart meaning);

/* The texts that have the delimiter's first occurrence right after them. */
const Dfa *dfa_before_delimiter(Workspace *workspace, const char *delimiter, size_t size);
