/* From JSON Schema to parts, shared by the files of this folder.
 *
 * What is compiled is a *conjunction*: all the schemas that one value must satisfy. $ref and allOf
 * add terms to it, and anyOf and oneOf split it. Each kind of value then reads its keywords from
 * every term, so schemas are never merged. Where a choice is forced we accept less, never more. */
#pragma once

#include "text/grammar/parts.h"

typedef enum {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 7) - 1,
} Type;

enum {
    CONJUNCTION_MAX_TERMS = 500,
    NO_TERM = -1,
};

typedef struct {
    const Json *schema; /* an object */
    const char *path;
    int parent;      /* the term whose $ref, allOf, anyOf or oneOf brought this one, or NO_TERM */
    int splits_done; /* 1 once its anyOf is dealt with, and 2 once its oneOf is too */
    Type binds;      /* what its keywords are about, leaving aside $ref and the like */
    bool is_tag;     /* `schema` is a discriminator, whose property we require */
} Term;

typedef struct {
    LIST_OF(Term) terms;
    bool impossible;
} Conjunction;

typedef struct {
    Conjunction conjunction; /* its terms are in the workspace's arena */
    GrammarPart part;
} PendingValue;

typedef struct {
    GrammarBuilder *builder;
    Workspace *workspace;
    const Json *root;
    const Dfa *raw; /* for grammar_string_before(): only these strings, with no quotes */
    const Dfa *any_text;
    GrammarPart space;
    GrammarPart plain_string; /* these three are made on first use */
    GrammarPart plain_integer;
    GrammarPart plain_number;
    Interner seen;                /* the terms of each conjunction that has a part */
    LIST_OF(PendingValue) values; /* by the id in `seen` */
    size_t counted;               /* for workspace_hold() */
} SchemaCompiler;

/* A keyword, as one term gives it. */
typedef struct {
    const char *name;
    const Json *value; /* NULL for null */
    const char *path;  /* of the term */
} Keyword;

/* conjunction.c */

/* Adds a schema, with those that its $ref and allOf name. */
void conjunction_add(SchemaCompiler *compiler, Conjunction *conjunction, Term term);
Conjunction conjunction_copy(SchemaCompiler *compiler, const Conjunction *conjunction);
void conjunction_free(Conjunction *conjunction);

/* Finds an anyOf or a oneOf that is not dealt with, and marks it as done. Returns its term. */
int conjunction_next_split(Conjunction *conjunction, Keyword *split);
void conjunction_add_branch(SchemaCompiler *compiler, Conjunction *conjunction, int term,
                            const Keyword *split, size_t branch);

/* Adds the schema that is the keyword's value. */
void conjunction_add_keyword(SchemaCompiler *compiler, Conjunction *conjunction,
                             const Keyword *keyword);

/* keywords.c */

/* Fails on a keyword that we cannot enforce, or whose value is of the wrong kind. The other files
 * rely on it. Sets the term's `binds`. */
bool keywords_check(SchemaCompiler *compiler, Term *term);

bool term_keyword(const Term *term, const char *name, Keyword *keyword);

/* Steps through the terms that have the keyword. Start with `*next` at 0. */
bool next_keyword(const Conjunction *conjunction, const char *name, size_t *next, Keyword *keyword);

/* Returns false. */
bool keyword_refuse(SchemaCompiler *compiler, const Keyword *keyword, const char *reason);

/* Blames the keyword for the error, if work begun with no error has ended in one. */
void keyword_blame(SchemaCompiler *compiler, const Keyword *keyword);

Type conjunction_types(const Conjunction *conjunction);

/* The tightest of a pair such as minItems and maxItems; 0 and LENGTH_UNBOUNDED if absent. */
Range conjunction_counts(const Conjunction *conjunction, const char *min, const char *max);

/* Notes that the conjunction allows no value, for the error in case nothing else does. */
void note_contradiction(SchemaCompiler *compiler, const Conjunction *conjunction);

/* schema.c */

/* Releases the conjunction. */
GrammarPart schema_value(SchemaCompiler *compiler, Conjunction *conjunction);

GrammarPart schema_literal(SchemaCompiler *compiler, const char *text);

/* constants.c */

typedef LIST_OF(const Json *) Constants;

/* If a term has enum or const, lists the values that all of those and all types allow. */
bool conjunction_constants(SchemaCompiler *compiler, const Conjunction *conjunction,
                           Constants *constants);

/* Those of them that are not strings. */
GrammarPart schema_constants(SchemaCompiler *compiler, const Conjunction *conjunction,
                             const Constants *constants);

/* strings.c */

Language string_language(SchemaCompiler *compiler, const Conjunction *conjunction);
GrammarPart schema_string(SchemaCompiler *compiler, const Conjunction *conjunction);
const Dfa *dfa_of_word(SchemaCompiler *compiler, const char *text, size_t size);

/* numbers.c */

GrammarPart schema_number(SchemaCompiler *compiler, const Conjunction *conjunction, bool whole);

/* NaN for what is not a finite number. */
long double number_value(const Json *number);

/* Whether it is a value to which json-c cuts down larger integers. */
bool number_is_clamped(const Json *number);

bool number_fits(const Conjunction *conjunction, long double value);
bool number_bounds_cross(const Conjunction *conjunction);

/* arrays.c and objects.c */

GrammarPart schema_array(SchemaCompiler *compiler, const Conjunction *conjunction);
GrammarPart schema_object(SchemaCompiler *compiler, const Conjunction *conjunction);

/* What binds the element at `index`. */
Conjunction element_conjunction(SchemaCompiler *compiler, const Conjunction *array, size_t index);

/* What binds the property, leaving aside any term that has patternProperties. */
Conjunction property_conjunction(SchemaCompiler *compiler, const Conjunction *object,
                                 const char *name);

typedef LIST_OF(const char *) Names;

void required_names(const Conjunction *object, Names *names);

/* disjoint.c */

/* Fails unless it can prove that no value of the conjunction fits two of the oneOf's branches. */
void check_disjoint(SchemaCompiler *compiler, const Conjunction *conjunction, int term,
                    const Keyword *split);
