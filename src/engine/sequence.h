/* A request inside the scheduler: its tokens so far, and how far the device has got with them.
 * Everything that it will ever need is allocated at once, so that the step loop allocates nothing.
 *
 * The token at position p is the input of the row at p, and is sampled by the row at p - 1. Rows
 * from prompt_length on are generated rows. Those before are prompt rows, but for earlier responses
 * in the checkpoint that it first resumed from. A row keeps its type however often it is computed.
 */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "base/buffer.h"
#include "cache/tiers.h"
#include "engine/drafts.h"
#include "engine/request.h"
#include "engine/sequence_images.h"

enum {
    SEQUENCE_NO_SLOT = -1,
    SEQUENCE_MAX_BIASES = REQUEST_MAX_BIASES + REQUEST_MAX_STOP_TOKENS + RULES_MAX_END_TOKENS,
};

typedef struct {
    StepBias *items; /* no token twice */
    int count;
} BiasList;

typedef struct Sequence {
    /* What was asked. */
    int prompt_length;
    int min_length; /* like max_length, counting the prompt */
    int max_length;
    int prompt_logprobs;
    StepSample sample; /* for a token of the answer, but for its row and biases */
    SequenceImages images;
    Tokens stop_tokens;
    BiasList biases;
    BiasList early_biases; /* before min_length: the same, and the stop tokens banned */
    Guide *guide;          /* or NULL */
    int boundaries[BOUNDARY_COUNT];
    int64_t priority;
    Listener listener;

    /* What outlives a preemption. */
    int32_t *tokens; /* [max_length] */
    int length;      /* tokens known to the host */
    int pending;     /* tokens after those, that steps in flight are sampling */
    int next_score;  /* the first prompt row whose score no step has been asked for */
    Chain chain;
    Drafts drafts;
    uint64_t answered_after; /* the latest arrival when it first had a generated row; or 0 */

    /* For engine/checkpoints.h. These outlive a preemption too. */
    uint64_t number;        /* in order of arrival; never 0 */
    uint64_t previous_turn; /* as in CheckpointLabel */
    CheckpointKind *wanted; /* [i] says why to save a snapshot after i pages of the prompt */
    bool has_started;       /* its row types are settled, and so is the next field */
    int cached_tokens;
    CacheKey awaited; /* what it would have resumed from when it joined the queue */
    Claim claim;
    bool awaits_replica; /* another one's checkpoints, which are on their way to RAM */
    /* A checkpoint that waits for room in the pool, while the sequence stands still. */
    CheckpointKind deferred_kind;
    int deferred_rows;
    double deferred_at;
    bool has_ended; /* it keeps its slot and pages for that alone */

    /* Only for telling. Other threads read the state. */
    _Atomic RequestState state;
    double started_at;
    double restored_at;

    /* What a preemption takes away. */
    int slot;    /* SEQUENCE_NO_SLOT while it waits */
    int planned; /* rows in its pages, once the steps in flight are done; drafts do not count */
    PageTable table;

    uint64_t turn; /* when it started, or last had prompt rows */
    int steps_in_flight;
    TAILQ_ENTRY(Sequence) link;
} Sequence;

typedef TAILQ_HEAD(SequenceList, Sequence) SequenceList;

/* The request has passed request_check(). */
Sequence *sequence_new(const Request *request, const RequestRules *rules, Listener listener);

/* These two are slow for a long prompt, so they are for the thread that submits. */
void sequence_hash_prompt(Sequence *sequence, Digest identity, const char *salt);
void sequence_prepare_drafts(Sequence *sequence, const Speculation *speculation);

void sequence_free(Sequence *sequence);

static inline void sequence_set_state(Sequence *sequence, RequestState state)
{
    atomic_store_explicit(&sequence->state, state, memory_order_relaxed);
}

/* The order of the queue, and of all that run. */
static inline bool sequence_precedes(const Sequence *a, const Sequence *b)
{
    return a->priority != b->priority ? a->priority < b->priority : a->number < b->number;
}

/* It has its slot and its pages, but their bytes are still on their way from RAM. */
static inline bool sequence_is_restoring(const Sequence *sequence)
{
    return sequence->slot != SEQUENCE_NO_SLOT && sequence->claim.courier;
}

/* It runs, and can have no rows just now. */
static inline bool sequence_is_paused(const Sequence *sequence)
{
    return sequence_is_restoring(sequence) || sequence->deferred_kind != CHECKPOINT_NONE;
}

/* The most rows that it can ever have. The answer's last token is never read. */
static inline int sequence_max_rows(const Sequence *sequence)
{
    return MAX(sequence->prompt_length, sequence->max_length - 1);
}

/* The rows that it has an input token for, on the host or in its slot. */
static inline int sequence_ready_rows(const Sequence *sequence)
{
    return MIN(sequence->length + sequence->pending, sequence_max_rows(sequence));
}

/* For sampling the token at `position`. */
static inline const BiasList *sequence_biases(const Sequence *sequence, int position)
{
    return position < sequence->min_length ? &sequence->early_biases : &sequence->biases;
}

/* Appends a sampled token, and says whether the answer ends with it. */
FinishReason sequence_append(Sequence *sequence, int32_t token);

/* To its listener. */
void sequence_send(const Sequence *sequence, Event event, double now);
