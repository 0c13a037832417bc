/* One turn of a chat, in no dialect's terms: what a dialect has read of a body, and the one way
 * from there to a prompt and a job. */
#pragma once

#include "server/constraints.h"
#include "text/chat/conversation.h"

typedef enum {
    THINKING_UNSAID,
    THINKING_ON,
    THINKING_OFF,
} Thinking;

typedef struct {
    const Service *service;
    Attachments attachments;   /* the conversation's images */
    Conversation conversation; /* its continue_final_message is the default for the body's */
    Demands demands;           /* but for the tools, which are the conversation's */
    const char *effort;        /* or NULL */
    Thinking thinking;
    bool limit_gives_way; /* to the end of the context, where it would otherwise be refused */

    /* The dialect's names, for errors. */
    const char *messages_field;
    const char *limit_field;
} Turn;

Turn turn_new(const Service *service, const Json *body, const char *messages_field,
              const char *limit_field);

void turn_free(Turn *turn);

/* Fills an empty prompt. It first reads the template's fields that vLLM adds to every dialect, such
 * as chat_template_kwargs. `job` is as for prompt_options(). It fails while downloads are due. */
bool turn_make_prompt(const Service *service, const Json *body, Turn *turn, const Job *job,
                      Prompt *prompt, Error *error);

/* Completes and checks a job whose settings have been read. The job takes over the images. */
bool turn_make_job(const Service *service, const Json *body, Turn *turn, Job *job, Error *error);

/* The length of the prompt, as "input_tokens" in an object of the given kind, which may be NULL. */
bool turn_count_tokens(const Service *service, const Json *body, Turn *turn, const char *object,
                       Buffer *json, Error *error);
