/* What is asked of the engine, in tokens, and the events that answer it. Text is not its business:
 * a caller that finds a stop string cancels, and one that wants n choices makes n requests. */
#pragma once

#include "base/digest.h"
#include "base/error.h"
#include "kernels/step.h"

enum {
    REQUEST_NO_MAX_TOKENS = -1, /* as many as RequestRules allow */
    REQUEST_MAX_STOP_TOKENS = 256,
    REQUEST_MAX_BIASES = 1024,
    REQUEST_MAX_IMAGES = 4096,
    RULES_MAX_END_TOKENS = 64,
};

/* kernels/sampling.h has the rules. */
typedef struct {
    float temperature; /* 0 is greedy */
    int top_k;         /* 0 and -1 keep all */
    float top_p;
    float min_p;
    float repetition_penalty;
    float frequency_penalty;
    float presence_penalty;
} Sampling;

#define SAMPLING_NEUTRAL \
    ((Sampling){.temperature = 1.0F, .top_p = 1.0F, .repetition_penalty = 1.0F})

/* Places in a chat's prompt from which later prompts are likely to go on differently. */
typedef enum {
    BOUNDARY_INSTRUCTIONS, /* the end of the opening system messages and tools */
    BOUNDARY_LAST_USER,    /* the end of the last message that the user wrote */
    BOUNDARY_LAST_MESSAGE, /* before the generation prompt */
    BOUNDARY_COUNT,
} Boundary;

/* Says which tokens may come next. The engine's thread calls it, for each token of the answer in
 * turn, while the step that samples that token runs. */
typedef struct Guide Guide;
struct Guide {
    /* Writes a whole mask (kernels/step.h) for the model's vocabulary. */
    void (*write_mask)(Guide *guide, uint32_t *mask);
    /* False ends the answer with FINISH_LENGTH. */
    bool (*accept)(Guide *guide, int32_t token);
    /* After write_mask(): writes, back to back, the mask that would follow each of these drafts,
     * and stays where it is. It may stop early, and returns how many it wrote. The drafts that it
     * passed may then be accepted with no write_mask() between. If it is NULL, no draft is checked.
     */
    int (*foresee)(Guide *guide, const int32_t *drafts, int count, uint32_t *masks);
};

typedef struct PromptImage PromptImage;

/* From `position` on, the prompt has the model's image token once for each of the image's. */
typedef struct {
    size_t position;
    PromptImage *image; /* has passed sight_vet(); the engine takes a reference of its own */
} RequestImage;

/* Start from request_new(), as a zeroed Request is not valid. The arrays are borrowed. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_length;
    const RequestImage *images; /* in the prompt's order */
    size_t image_count;
    int max_tokens;  /* or REQUEST_NO_MAX_TOKENS; 0 only reads the prompt, for scoring */
    int min_tokens;  /* tokens that would stop the answer are banned until it has this many */
    bool ignore_eos; /* the model's end tokens do not stop the answer; stop_token_ids still do */
    const int32_t *stop_token_ids;
    size_t stop_token_count;
    Sampling sampling;
    const StepBias *logit_bias; /* clamped to ±100; those of a repeated token add up */
    size_t logit_bias_count;
    Guide *guide;  /* or NULL; it is borrowed until EVENT_END, and is for one request alone */
    bool has_seed; /* if not, the engine draws one */
    uint64_t seed;
    /* How many of the likeliest tokens to list beside each one's own log-probability, from 0; or
     * STEP_NO_LOGPROBS. The first is for the answer; the second asks for EVENT_SCOREs. */
    int top_logprobs;
    int prompt_logprobs;
    int64_t priority;       /* the lower goes first */
    const char *cache_salt; /* only requests with equal salts share state; NULL is "" */
    /* How many of the prompt's tokens lie before each; 0 where there is none. They only say where
     * to save checkpoints (docs/cache.md). */
    size_t boundaries[BOUNDARY_COUNT];
} Request;

/* Zeroed if an engine takes no images. */
typedef struct {
    int max_tokens; /* of one */
    int32_t token;
    int merge_size;  /* a token's side, in patches */
    int token_bytes; /* of its patches' pixels */
    int stages;      /* as in StepPiece */
    Digest identity; /* the tower's */
} ImageRules;

/* What an engine accepts, and what its model prefers. */
typedef struct {
    int vocabulary;
    int max_model_len; /* prompt and answer together */
    int32_t end_tokens[RULES_MAX_END_TOKENS];
    int end_token_count;
    Sampling sampling;      /* the defaults */
    int default_max_tokens; /* 0 lets an answer run to the end of the context */
    ImageRules images;
} RequestRules;

/* The defaults, with no prompt yet. */
Request request_new(const RequestRules *rules);

/* An error's `field` is spelled as in Request, or in Sampling. Also refuses a prompt and max_tokens
 * that together pass max_model_len. */
bool request_check(const Request *request, const RequestRules *rules, Error *error);

/* Where a request is, for people who wonder why it does not move. */
typedef enum {
    STATE_QUEUED,
    STATE_AWAITS_SLOT,
    STATE_AWAITS_PAGES,
    STATE_AWAITS_PREFIX,
    STATE_AWAITS_DISK,
    STATE_RESTORING,
    STATE_PREFILLING,
    STATE_DECODING,
    STATE_AWAITS_PAGE,
    REQUEST_STATE_COUNT,
} RequestState;

/* A request's events come in this order, and each position comes once. */
typedef enum {
    EVENT_SCORE, /* for each token of the prompt but the first, if prompt_logprobs asks */
    EVENT_TOKEN, /* for each token of the answer, the stop token included */
    EVENT_END,   /* always exactly one */
} EventKind;

typedef enum {
    FINISH_NONE,
    FINISH_STOP,   /* the last token is an end token, or one of stop_token_ids */
    FINISH_LENGTH, /* max_tokens, the end of the context, or a guide that cannot go on */
    FINISH_CANCELLED,
    FINISH_ERROR, /* the engine failed, or an image would not decode again */
} FinishReason;

/* Its pointers are valid during the call only. */
typedef struct {
    EventKind kind;
    /* Why the request ends. Already set on its last EVENT_TOKEN, so that a stop token can be told
     * from text; EVENT_END then follows at once. */
    FinishReason finish;
    int32_t token;               /* for EVENT_END: the stop token with FINISH_STOP, otherwise -1 */
    int position;                /* of the token, counted from the start of the prompt */
    int cached_tokens;           /* of the prompt, that were found and not computed */
    const StepOutcome *logprobs; /* NULL unless asked for */
    const Error *error;          /* with FINISH_ERROR */
    /* By clock_seconds(). The last two are 0 if that has not happened. */
    double at;
    double started_at;  /* it first left the queue */
    double restored_at; /* its cached tokens arrived from RAM */
} Event;

/* Called on the engine's thread, with no lock held. Every request waits while it runs, so it should
 * only hand the event on. It may call engine_cancel() and engine_submit(). */
typedef struct {
    void (*event)(void *context, const Event *event);
    void *context; /* never used again after EVENT_END */
} Listener;
