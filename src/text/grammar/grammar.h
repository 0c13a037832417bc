/* Constrained decoding: which tokens may come next, so that an answer fits a JSON schema, a regular
 * expression or an EBNF grammar.
 *
 * A GrammarVocabulary is made once for a model, a Grammar once for a constraint, and a Matcher for
 * each sequence. The first two never change, so any number of threads may share them. A Matcher is
 * used by one thread at a time. docs/structured-output.md lists what is taken, and the limits. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

typedef struct GrammarVocabulary GrammarVocabulary;
typedef struct GrammarBuilder GrammarBuilder;
typedef struct Grammar Grammar;
typedef struct Matcher Matcher;

/* Indexes the ids below `size`, the model's number of logits. It keeps no pointer to the tokenizer.
 * Special tokens and ids with no bytes never match text. An added token that is not special, such
 * as Qwen's <tool_call>, matches the text that it spells. */
GrammarVocabulary *grammar_vocabulary_create(const Tokenizer *tokenizer, int32_t size);

/* Takes NULL. Its grammars and their matchers must be freed first. */
void grammar_vocabulary_free(GrammarVocabulary *vocabulary);

/* The length of a mask: DIVIDE_UP(size, 32). */
size_t grammar_mask_words(const GrammarVocabulary *vocabulary);

/* Names a piece of a grammar within its builder. It may be used any number of times. */
typedef int32_t GrammarPart;

enum {
    GRAMMAR_UNBOUNDED = -1,
};

/* The functions that make parts borrow their arguments only for the call. They cannot fail: the
 * builder keeps the first error, ignores what follows, and grammar_compile() reports it. */
GrammarBuilder *grammar_builder_create(const GrammarVocabulary *vocabulary);

/* For a builder that is not compiled. Takes NULL. */
void grammar_builder_free(GrammarBuilder *builder);

/* These bytes, however they are cut into tokens. With a size of 0, the empty text. */
GrammarPart grammar_literal(GrammarBuilder *builder, const char *bytes, size_t size);

/* This one token, of any kind. */
GrammarPart grammar_token(GrammarBuilder *builder, int32_t id);

GrammarPart grammar_sequence(GrammarBuilder *builder, const GrammarPart *parts, size_t count);

/* Any one of the parts. */
GrammarPart grammar_choice(GrammarBuilder *builder, const GrammarPart *parts, size_t count);

/* `max` may be GRAMMAR_UNBOUNDED. */
GrammarPart grammar_repeat(GrammarBuilder *builder, GrammarPart part, int min, int max);

/* Whether no part has failed so far. It lets a caller say which of its inputs an error is about. */
bool grammar_builder_check(const GrammarBuilder *builder, Error *error);

/* A JSON value that the schema accepts, with no white space around it. A NULL schema takes any
 * value. */
GrammarPart grammar_json(GrammarBuilder *builder, const Json *schema);

/* A schema within a document. */
typedef struct {
    const Json *schema; /* may be NULL */
    const Json *root;   /* in which $ref is looked up */
    const char *path;   /* for errors, as "#/properties/name" */
    const Json *extra;  /* NULL, or the caller's own schema, which the value must fit as well */
} Subschema;

GrammarPart grammar_json_within(GrammarBuilder *builder, const Subschema *subschema);

/* Whether it is a keyword that is enforced or refused. Any other is an annotation. */
bool schema_keyword_counts(const char *name);

/* NULL unless the value of a $ref is a JSON pointer to something in the root. */
const Json *schema_resolve(const Json *root, const char *reference);

/* Any JSON object. */
GrammarPart grammar_json_object(GrammarBuilder *builder);

/* Text that the regular expression matches as a whole. */
GrammarPart grammar_regex(GrammarBuilder *builder, const char *pattern, size_t size);

/* Text that the rule `root` of a grammar in GBNF derives. */
GrammarPart grammar_ebnf(GrammarBuilder *builder, const char *text, size_t size);

/* Any UTF-8 text that may stand before the first occurrence of the delimiter, which is not empty.
 */
GrammarPart grammar_text_before(GrammarBuilder *builder, const char *delimiter, size_t size);

/* Those such texts that a schema accepts as strings, written raw: no quotes and no escapes. */
GrammarPart grammar_string_before(GrammarBuilder *builder, const Subschema *subschema,
                                  const char *delimiter, size_t size);

/* Frees the builder, whatever the result. An error is ERROR_INVALID; for a schema it names the
 * keyword and its JSON path. A grammar that no text fits is an error too. */
Grammar *grammar_compile(GrammarBuilder *builder, GrammarPart start, Error *error);

/* Takes NULL. Its matchers must be freed first. */
void grammar_free(Grammar *grammar);

/* The memory that it holds, in bytes. */
size_t grammar_size(const Grammar *grammar);

Matcher *matcher_create(const Grammar *grammar);

/* Takes NULL. */
void matcher_free(Matcher *matcher);

/* Writes all grammar_mask_words() words: bit i % 32 of word i / 32 is set if token i may come next.
 * End tokens are the caller's to add, where matcher_may_end(). The mask depends only on the grammar
 * and the tokens accepted.
 *
 * Returns whether any bit is set. If none is, and the text may not end either, the sequence must
 * fail: the matcher has passed a limit on its work, or the vocabulary lacks a byte. */
bool matcher_fill_mask(Matcher *matcher, uint32_t *mask);

/* Returns false, and changes nothing, for a token that the mask would not allow. */
bool matcher_accept(Matcher *matcher, int32_t token);

/* The same for bytes that are no token of their own. */
bool matcher_accept_text(Matcher *matcher, const char *text, size_t size);

/* The tokens that are accepted between these two calls are forgotten again, even if they took the
 * matcher past a limit. */
void matcher_mark(Matcher *matcher);
void matcher_rewind(Matcher *matcher);

/* Whether the tokens accepted so far are a whole text of the grammar. */
bool matcher_may_end(const Matcher *matcher);
