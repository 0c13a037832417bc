/* From a conversation to a prompt's tokens, through the model's chat template.
 *
 * The tokens are those of transformers' apply_chat_template, with two exceptions: a control token
 * spelled in a message, a tool or a template argument stays text (render.c has the rule), and an
 * answer that is remembered keeps its sampled tokens. An image's token is repeated, as by
 * transformers' processors. A loaded ChatTemplate never changes, so any number of threads may use
 * it at once. */
#pragma once

#include "text/chat/conversation.h"
#include "text/chat/prompt.h"

typedef struct ChatTemplate ChatTemplate;

/* Reads the template and the special tokens' names from a model's folder. `override` is NULL, or
 * the value of --chat-template: a file's path or a template's text. A few families have a built-in
 * one. A model without any still loads, since it can complete text; chat_prompt() then says what to
 * do. */
ChatTemplate *chat_template_load(const char *folder, const char *override, Error *error);

/* The values of three flags; each may be NULL. */
typedef struct {
    const char *tool_call_parser;
    const char *reasoning_parser;
    const char *default_kwargs; /* a JSON object; a conversation's own variables win */
} ChatSettings;

/* These two refuse what would be wrong for any model. `override` may be NULL. */
bool chat_template_check(const char *override, Error *error);
bool chat_settings_check(const ChatSettings *settings, Error *error);

/* Finds the model's formats. Call it once, before the template is shared. */
bool chat_template_configure(ChatTemplate *chat, const ChatSettings *settings, Error *error);

/* Each is NULL for a model that has none that we know. */
const CallFormat *chat_template_call_format(const ChatTemplate *chat);
const ThinkTags *chat_template_think_tags(const ChatTemplate *chat);

void chat_template_free(ChatTemplate *chat);

/* Appends the tokens that end an answer even when generation_config.json does not list them: the
 * tokenizer's end token, and those of the model's format. */
void chat_template_find_end_tokens(const ChatTemplate *chat, const Tokenizer *tokenizer,
                                   Tokens *tokens);

/* Fills an empty prompt. Every failure is ERROR_INVALID on a field of the request. */
bool chat_prompt(const ChatTemplate *chat, const PromptOptions *options,
                 const Conversation *conversation, Prompt *prompt, Error *error);
