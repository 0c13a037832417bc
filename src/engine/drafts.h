/* One sequence's drafts: guesses at its next tokens, which a step reads as further generated rows.
 * Each of those rows is sampled just as it would be alone, and is kept if the row before it sampled
 * its token. So drafts change only how many tokens a step gives. docs/speculation.md has the rest.
 */
#pragma once

#include "engine/odds.h"
#include "engine/repeats.h"

typedef enum {
    DRAFTS_NONE,
    DRAFTS_FROM_REPEATS, /* the host looks them up */
    DRAFTS_FROM_DEVICE,  /* a step makes the next step's */
} DraftSource;

/* A zeroed one is off. */
typedef struct {
    DraftSource source;
    int most;               /* drafts of a sequence in a step, up to STEP_MAX_DRAFTS */
    bool is_pinned;         /* to that many, whatever their odds */
    int gram;               /* as in Repeats */
    bool has_costly_probes; /* even one draft takes much of a step's time */
} Speculation;

typedef struct {
    StepDrafts next;
    /* A long repeat goes on more often than a short one. A device's drafts are all of one kind. */
    Acceptance acceptance[2];
    Acceptance promised; /* for the same drafts, by a drafter that rates them */
    int kind;            /* of `next` */
    int idle_steps;      /* since the last multiple of the probes' period before a wrong draft */
    Repeats repeats;
} Drafts;

/* How many of `next` a step should check, for a sequence that has so many tokens. */
int drafts_worth_checking(const Drafts *drafts, const Speculation *speculation, int length,
                          double power);

/* How many a step should make. */
int drafts_worth_making(const Drafts *drafts, const Speculation *speculation, double power);

/* What a step has brought. */
typedef struct {
    const int32_t *tokens;
    int length;             /* now */
    int sampled;            /* of those; all but the last were drafts */
    const StepDrafts *made; /* or NULL */
    uint64_t step;          /* counts the scheduler's */
} DraftNews;

void drafts_renew(Drafts *drafts, const Speculation *speculation, const DraftNews *news);
