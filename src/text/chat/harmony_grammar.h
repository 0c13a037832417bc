/* The grammar of an answer in Harmony (harmony.h), from those of its arguments and its content. */
#pragma once

#include "text/chat/formats.h"
#include "text/grammar/grammar.h"

/* The header of a call of this tool, in each of the ways that models write it. */
GrammarPart grammar_harmony_header(GrammarBuilder *builder, const Tokenizer *tokenizer,
                                   const char *name);

/* An answer has reasoning, and then one of a call and a content. At least one of these is given. */
typedef struct {
    const Tokenizer *tokenizer;
    ReasoningState reasoning;
    const GrammarPart *call;    /* or NULL; with its header */
    const GrammarPart *content; /* or NULL */
    bool content_is_free;       /* in the place of `content`; preambles may then come too */
} HarmonyWish;

/* It ends before the token that ends the answer. */
GrammarPart grammar_harmony_answer(GrammarBuilder *builder, const HarmonyWish *wish);
