/* The grammar of tool calls, in a model's own format (formats.h). */
#pragma once

#include "text/chat/formats.h"
#include "text/grammar/grammar.h"

typedef struct {
    const Tokenizer *tokenizer;
    const CallFormat *format;
    const Json *tools; /* as in Conversation */
    const char *name;  /* the tool to call, or NULL for any */
    bool only_one;
    bool only_strict; /* a tool without a true `strict` takes any arguments */
} CallWish;

/* One call or more (in Harmony, one), whose arguments fit their tool's schema once the reply parser
 * has read them. An error has the field "tools", and begins with the tool's name. */
bool grammar_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart *part, Error *error);

/* Whether any of the tools, which may be NULL, has a true `strict`. */
bool tools_have_strict(const Json *tools);

/* Free text, which such calls may follow. Not for Harmony. */
bool grammar_text_or_calls(GrammarBuilder *builder, const CallWish *wish, GrammarPart *part,
                           Error *error);

/* A format's own text, in which a special token's spelling stands for that token. */
GrammarPart grammar_markup(GrammarBuilder *builder, const Tokenizer *tokenizer, const char *text);
