/* A prompt's tokens, with what lets a later prompt go on from this one's state. Where the text
 * holds an earlier answer, the tokens are those that were sampled (text/chat/answers.h). */
#pragma once

#include "text/chat/answers.h"
#include "text/chat/formats.h"

typedef struct {
    const Tokenizer *tokenizer;
    AnswerMemory *answers; /* or NULL: the tokens are then a function of the text alone */
    const char *salt;      /* or NULL */
    /* If not 0, a text with several times this many tokens is refused before all of it is read. */
    size_t context;
    /* If not 0, the rows of the model's embedding table. A tokenizer may have more tokens. */
    int32_t vocabulary;
    int32_t image_token; /* that the template writes once for an image */
} PromptOptions;

typedef struct {
    size_t position; /* of its first token */
    size_t number;   /* its MessageImage's */
} PlacedImage;

/* A zeroed one is empty. */
typedef struct {
    Tokens tokens;
    AnswerPlace place;        /* for answer_remember() */
    ReasoningState reasoning; /* where its answer begins */

    /* In a chat, how many tokens lie before these places; 0 for one that it does not have. */
    size_t instructions_end; /* after the opening system messages and tools */
    size_t last_user_end;    /* after the last message that the user wrote */
    size_t last_message_end; /* before the generation prompt */

    PlacedImage *images; /* all of the conversation's, in the order of the tokens */
    size_t image_count;
} Prompt;

/* Fills an empty prompt from a text as it is, control tokens and all. Errors are ERROR_INVALID on
 * the field "prompt". For a conversation, see text/chat/chat.h. */
bool text_prompt(const PromptOptions *options, const char *text, size_t size,
                 bool add_special_tokens, Prompt *prompt, Error *error);

/* Refuses a token that the model has no row for, by its spelling, with an error on the field. */
bool prompt_check_tokens(const PromptOptions *options, const Tokens *tokens, const char *field,
                         Error *error);

/* Leaves it empty. */
void prompt_free(Prompt *prompt);
