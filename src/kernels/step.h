/* One step of the engine: the rows to compute and the tokens to sample, and what comes back.
 *
 * A Step is a flat value with no pointers: a header, then arrays found by their offsets. So it can
 * be copied to a device for a graph replay, sent to another host, or handed to a fake model.
 *
 * Rows come in two types, and a back end may choose its arithmetic by type, never by batch. All the
 * generated rows come first, then all the prompt rows. A sequence has one run of rows in a step, of
 * one type, at consecutive positions; sequences are listed in the order of their rows.
 *
 * A sequence's state is in its pages and its slot. A run at position 0 starts afresh, whatever the
 * slot holds. After a run of prompt rows, the sequence goes on at the run's end. After a run of
 * generated rows it may go on at any position from the run's start to its end: the next run's
 * position says how many of the rows are kept, and the others leave no trace. A copy of the slot
 * offers the same choice. A run of prompt rows may start anywhere, but another follows it only at a
 * multiple of PAGE_TOKENS.
 *
 * Where several rows of a run are sampled, all but the first of them read *drafts*. A draft is
 * right if the row before it samples that very token, and all earlier drafts were right.
 *
 * Before its rows, a step may have a vision tower do a piece of an image. The tower leaves a
 * *feature* for each of the image's tokens, which a later step's row takes as its embedding. */
#pragma once

#include "base/common.h"

enum {
    PAGE_TOKENS = 64,
    STEP_MAX_GENERATED_RUN = 8, /* generated rows of one sequence in one step */
    STEP_MAX_DRAFTS = STEP_MAX_GENERATED_RUN - 1,
    STEP_MAX_TOP_LOGPROBS = 20,
    STEP_TOKEN_IN_SLOT = -1, /* the token that an earlier step sampled into the sequence's slot */
    STEP_NO_LOGPROBS = -1,
    STEP_NO_TARGET = -1,
};

/* RoPE with axes turns by a row's position plus one of these. They are 0 before the first image,
 * and equal in text. All rows of a generated run have the same. */
typedef struct {
    int32_t time;
    int32_t down;
    int32_t across;
} Drift;

typedef struct {
    int32_t token; /* or STEP_TOKEN_IN_SLOT, in a sequence's first row only */
    int32_t position;
    int32_t sequence; /* index into the step's sequences */
    int32_t feature;  /* of a prompt row in an image: which one, from 1; otherwise 0 */
    Drift drift;
} StepRow;

typedef struct {
    int32_t slot; /* the sequence's own place on the device, from one step to the next */
    int32_t first_row;
    int32_t row_count;
    int32_t first_page; /* its page table, in the step's pages, reaches its last row's position */
    Drift group_drift;  /* where the first row's INDEX_GROUP starts, if that is before the run */
    /* The rest is for a model with a drafter. */
    int32_t next_token; /* that follows the last row, unless that row has a sample */
    /* To make for the next step; only after sampled generated rows. If there are any, the page
     * table reaches so many positions further, and one more. */
    int32_t drafts;
} StepSequence;

/* Added to one token's logit; -INFINITY bans the token. No token stands twice for one sample. */
typedef struct {
    int32_t token;
    float bias;
} StepBias;

/* A row whose logits are wanted, and what to do with them. kernels/sampling.h has the rules. */
typedef struct {
    uint64_t seed;
    int32_t row;
    /* A token to score. Nothing is then sampled, and the slot keeps its token. STEP_NO_TARGET
     * samples one, and is for a sequence's last rows. It goes into the slot, which holds nothing of
     * use after a run that reads or makes drafts. */
    int32_t target;
    int32_t top_logprobs;  /* how many of the likeliest tokens to list, or STEP_NO_LOGPROBS */
    int32_t prompt_length; /* tokens from this position on are output, for the penalties */
    int32_t first_bias;
    int32_t bias_count;
    int32_t mask;      /* which of the step's masks says what may be drawn, from 1; or 0 */
    int32_t top_k;     /* 0 keeps all */
    float temperature; /* 0 is greedy; otherwise at least SAMPLING_MIN_TEMPERATURE */
    float top_p;
    float min_p;
    float repetition_penalty;
    float frequency_penalty;
    float presence_penalty;
    int32_t lead; /* a drafter's row predicts as the model's row so many positions on would */
} StepSample;

/* A mask has a bit for each token, which is set if the token may be drawn. At least one is. */
SHARED_INLINE bool mask_allows(const uint32_t *mask, int32_t token)
{
    return (mask[token / 32] >> token % 32) & 1;
}

typedef enum {
    COPY_SAVE,    /* part of a slot into a page */
    COPY_RESTORE, /* a page into part of a slot */
    COPY_PAGE,    /* the page `source` into a page */
} CopyKind;

/* A snapshot is a slot's bytes, cut into parts the size of a page and kept in the pool. Copies come
 * before a step's rows, of which there may be none. All the saves are listed first and made first;
 * the other copies do not depend on one another. */
typedef struct {
    int32_t kind; /* a CopyKind */
    int32_t page;
    int32_t slot;   /* saves and restores */
    int32_t part;   /* saves and restores */
    int32_t source; /* COPY_PAGE */
} StepCopy;

/* A tower takes an image through its stages, and all tokens pass one stage before any starts the
 * next. A piece is some tokens of one stage, or all tokens of several. It holds one image at a
 * time. The first stage reads the step's pixels, which are the piece's own, as image_cut() orders
 * them. */
typedef struct {
    int32_t rows; /* of the image's patches */
    int32_t columns;
    int32_t first_stage;
    int32_t stages; /* 0 if the step has no piece */
    int32_t first_token;
    int32_t tokens;
    int32_t patches;       /* in those tokens */
    int32_t first_feature; /* where the last stage puts the first of them, from 0 */
} StepPiece;

/* The size of a step, or the most that a device must be ready for. */
typedef struct {
    int32_t rows;           /* of both types */
    int32_t generated_rows; /* the first rows */
    int32_t sequences;      /* as a limit, also the number of slots */
    int32_t samples;
    int32_t pages;
    int32_t biases;
    int32_t masks; /* they come later than the step: see post_masks() in device.h */
    int32_t copies;
    int32_t positions; /* as a limit only: the length of the longest sequence */
    int32_t pixel_bytes;
    int32_t piece_tokens; /* these two are limits only, and 0 without a tower */
    int32_t image_tokens;
} StepCounts;

/* How many features a tower keeps. A page may hold the end of one image and the start of another.
 */
SHARED_INLINE int step_most_features(StepCounts limits)
{
    return limits.image_tokens + PAGE_TOKENS;
}

typedef struct {
    StepCounts counts;
    StepPiece piece;
    uint32_t bytes; /* of the whole value; like the offsets, from the start of this header */
    uint32_t rows_at;
    uint32_t sequences_at;
    uint32_t samples_at;
    uint32_t pages_at;
    uint32_t biases_at;
    uint32_t copies_at;
    uint32_t pixels_at;
} Step;

/* The header for a step of this size. Given the limits, its `bytes` is room for any step. */
SHARED_INLINE Step step_layout(StepCounts counts)
{
    Step step = {.counts = counts};
    step.samples_at = ROUND_UP(sizeof step, 16);
    step.sequences_at = step.samples_at + counts.samples * sizeof(StepSample);
    step.rows_at = step.sequences_at + counts.sequences * sizeof(StepSequence);
    step.biases_at = step.rows_at + counts.rows * sizeof(StepRow);
    step.copies_at = step.biases_at + counts.biases * sizeof(StepBias);
    step.pages_at = step.copies_at + counts.copies * sizeof(StepCopy);
    step.pixels_at = ROUND_UP(step.pages_at + counts.pages * sizeof(int32_t), 16);
    step.bytes = ROUND_UP(step.pixels_at + counts.pixel_bytes, 16);
    return step;
}

/* Like strchr, these drop the const, so that whoever builds a step can use them too. */
SHARED_INLINE StepRow *step_rows(const Step *step)
{
    return (StepRow *)((char *)step + step->rows_at);
}

SHARED_INLINE StepSequence *step_sequences(const Step *step)
{
    return (StepSequence *)((char *)step + step->sequences_at);
}

SHARED_INLINE StepSample *step_samples(const Step *step)
{
    return (StepSample *)((char *)step + step->samples_at);
}

SHARED_INLINE StepBias *step_biases(const Step *step)
{
    return (StepBias *)((char *)step + step->biases_at);
}

SHARED_INLINE StepCopy *step_copies(const Step *step)
{
    return (StepCopy *)((char *)step + step->copies_at);
}

SHARED_INLINE int32_t *step_pages(const Step *step)
{
    return (int32_t *)((char *)step + step->pages_at);
}

SHARED_INLINE uint8_t *step_pixels(const Step *step)
{
    return (uint8_t *)step + step->pixels_at;
}

SHARED_INLINE const StepSequence *step_row_sequence(const Step *step, int row)
{
    return &step_sequences(step)[step_rows(step)[row].sequence];
}

SHARED_INLINE bool step_row_is_last(const Step *step, int row)
{
    const StepSequence *sequence = step_row_sequence(step, row);
    return row == sequence->first_row + sequence->row_count - 1;
}

/* The page table of the sequence that a row belongs to. */
SHARED_INLINE const int32_t *step_row_pages(const Step *step, int row)
{
    return step_pages(step) + step_row_sequence(step, row)->first_page;
}

typedef struct {
    int32_t token;
    float logprob; /* of the model's own distribution: before biases, penalties and temperature */
} TokenLogprob;

/* With STEP_NO_LOGPROBS, only chosen.token is set. */
typedef struct {
    TokenLogprob chosen; /* the sampled token, or the target */
    int32_t rank;        /* of the chosen token, from 1 */
    int32_t top_count;
    TokenLogprob top[STEP_MAX_TOP_LOGPROBS]; /* likeliest first */
} StepOutcome;

/* Guesses at the tokens that follow the last right one that a sequence has sampled. */
typedef struct {
    int32_t position; /* of the first */
    int32_t count;
    int32_t tokens[STEP_MAX_DRAFTS];
    bool is_rated;
    float confidences[STEP_MAX_DRAFTS]; /* that each is right, if those before it are */
} StepDrafts;

typedef struct {
    const StepOutcome *outcomes; /* one for each of the step's samples */
    const StepDrafts *drafts;    /* one for each of its sequences; set where any were asked for */
    int32_t routed_experts;      /* distinct experts that generated rows used, summed over layers */
} StepResult;
