/* Harmony, gpt-oss's format. An answer is not text with tags in it, but a run of messages, each a
 * header and a body. The prompt ends with the first one's "<|start|>assistant":
 *
 *     <|channel|>analysis<|message|>REASONING<|end|>
 *     <|start|>assistant<|channel|>commentary<|message|>PREAMBLE<|end|>
 *     <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}
 *
 * or, in the last one's place, <|start|>assistant<|channel|>final<|message|>CONTENT. The markers
 * are special tokens. <|call|> ends an answer after its one call, and <|return|> after its content.
 *
 * parser_harmony.c reads answers, harmony_grammar.c binds them, and harmony_history.c prepares a
 * conversation for the published template. */
#pragma once

#include "base/error.h"
#include "text/chat/conversation.h"

#define HARMONY_START "<|start|>"
#define HARMONY_ROLE "assistant"
#define HARMONY_RECIPIENT "to="
#define HARMONY_FUNCTIONS "functions."
#define HARMONY_CHANNEL "<|channel|>"
#define HARMONY_CONSTRAIN "<|constrain|>"
#define HARMONY_MESSAGE "<|message|>"
#define HARMONY_END "<|end|>"
#define HARMONY_CALL "<|call|>"
#define HARMONY_RETURN "<|return|>"

#define HARMONY_ANALYSIS "analysis"
#define HARMONY_COMMENTARY "commentary"
#define HARMONY_FINAL "final"

/* The template has room for one text before a call. Appends that: the reasoning and the preamble,
 * each without the white space round it. */
void harmony_join(const Buffer *reasoning, const Buffer *preamble, Buffer *text);

/* Fills an empty conversation with one that says the same, and of which the template neither
 * refuses nor drops a part. */
void harmony_fit_conversation(const Conversation *given, Conversation *fitted);

/* Makes "reasoning_effort" one of the three that the model knows. */
bool harmony_fit_effort(Json *variables, Error *error);
