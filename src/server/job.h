/* What one HTTP request wants generated, in no dialect's terms. A dialect fills it in. */
#pragma once

#include "engine/request.h"
#include "server/attachments.h"
#include "text/chat/parser.h"
#include "text/chat/prompt.h"
#include "text/grammar/shelf.h"

enum {
    JOB_MAX_N = 128,
    JOB_MAX_CHOICES = 2048,                   /* prompts times n */
    JOB_MAX_PROMPT_TOKENS = 16 * 1024 * 1024, /* over all choices */
    JOB_MAX_STOPS = 256,
    JOB_MAX_STOP_BYTES = 4096, /* of one stop string */
    /* Over all choices, as each prepares its own search, in nine bytes for each of these. */
    JOB_MAX_ALL_STOP_BYTES = 4 * 1024 * 1024,
    JOB_MAX_SALT_BYTES = 1024,
};

/* What job_constrain() has made of a request's demands. A zeroed one binds nothing. */
typedef struct {
    GrammarLoan *grammar; /* of the whole answer; or NULL */
    Tokens end_tokens;    /* which may come only where the grammar may end */
    bool is_form;         /* the grammar binds all of the answer, and not only its calls */

    /* Or NULL: the grammar from inside the reasoning, for when the model has opened that. */
    GrammarLoan *once_opened;

    const ThinkTags *tags; /* NULL unless the reasoning is followed, for that or for a budget */
    int budget;
    Tokens closing;   /* the closing tag; empty if there is no budget */
    Tokens reopening; /* with a budget in Harmony: those that may begin the reasoning's channel */
} Constraint;

/* It owns its arrays. */
typedef struct {
    Prompt *prompts;
    Buffer *echoes; /* with `echo`, the text of each prompt */
    size_t prompt_count;
    int n;                   /* choices for each prompt */
    Attachments attachments; /* of a chat's one prompt, until the engine has them */

    Request request;        /* what all choices share; job_request() completes it */
    int default_max_tokens; /* for when `request` names none; 0 leaves it to the engine */
    char *cache_salt;       /* or NULL */
    Tokens stop_tokens;
    StepBias *biases;
    size_t bias_count;

    Buffer *stops;
    size_t stop_count;
    bool include_stop; /* the text of what stopped the answer, string or token, is part of it */
    bool skip_special_tokens;
    bool echo; /* each choice begins with its prompt */

    bool parsed;          /* see job_parse_answers(), which sets these three */
    ParserOptions parser; /* with the job's own copy of the tools */
    Tokens marker_tokens; /* special, and yet never skipped */
    bool hide_reasoning;  /* spans leave those parts out */

    bool carry_reasoning; /* the reply holds it in an opaque string, for the client to send back */
    void *dialect_state;  /* or NULL: what else the dialect keeps for writing the reply */
    void (*free_dialect_state)(void *state);

    Constraint constraint;

    bool stream;
    bool final_usage; /* in a stream */
    bool continuous_usage;
    bool show_token_ids;
    bool spell_tokens_as_ids; /* in log-probabilities */
} Job;

/* One choice a prompt and the model's defaults, with no prompt yet. */
Job job_new(const RequestRules *rules);

void job_free(Job *job);

/* A prompt's choices are next to each other. */
size_t job_choice_count(const Job *job);
const Prompt *job_prompt(const Job *job, size_t choice);

/* It borrows from the job. The first choice of a prompt is what n = 1 would give. */
Request job_request(const Job *job, size_t choice, const RequestRules *rules);

/* Refuses what the engine would, and a job that is too large as a whole. */
bool job_check(const Job *job, const RequestRules *rules, Error *error);
