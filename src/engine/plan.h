/* The host's record of one step: which rows of which sequences it holds. The scheduler chooses the
 * runs, this turns them into a Step, and the record later says whom each outcome belongs to. */
#pragma once

#include "engine/encoder.h"
#include "kernels/device.h"

/* Consecutive rows of one sequence. Among the outcomes its scores come first, then its token, and
 * then one for each draft. */
typedef struct {
    Sequence *sequence; /* NULL once it has ended: the run's outcomes are then dropped */
    int position;
    int row_count; /* without drafts */
    bool generated;
    int first_score; /* the position of the first row that scores the prompt's next token */
    int score_count;
    bool samples_token;
    int mask; /* as in StepSample; each draft has the next */

    /* Only generated rows that sample a token have these. */
    int checked_drafts; /* further rows, from the sequence's `drafts` */
    int masked_drafts;  /* of those, the ones whose sample has the right mask, or needs none */
    int wanted_drafts;  /* as in StepSequence */
} Run;

typedef struct {
    Run *runs; /* [counts.sequences] */
    StepCounts counts;
    int64_t context_tokens; /* as in StepReport */
    int checked_drafts;     /* these two are sums over the runs */
    int wanted_drafts;
    PlannedPiece tower; /* its pixels last until the step is written */

    /* For the pacer. */
    double planned_at;
    double load;             /* how much of a contended step its prompt rows fill, up to 1 */
    double prompt_positions; /* the sum over those rows */
    int excused_rows;
    bool is_full;
    bool withholds;
} Plan;

/* What the sequence's next `row_count` rows would do. */
Run run_describe(Sequence *sequence, int row_count);

static inline int run_sample_count(const Run *run)
{
    return run->score_count + run->samples_token + run->checked_drafts;
}

/* The positions that its pages must hold. */
static inline int run_reach(const Run *run)
{
    int for_drafter = run->wanted_drafts > 0 ? run->wanted_drafts + 1 : 0;
    return run->position + run->row_count + run->checked_drafts + for_drafter;
}

/* How many of its drafts are right, by the run's own outcomes. Its sequence has not ended. */
int run_accepted_drafts(const Run *run, const StepOutcome *outcomes);

/* Then nothing can be planned until its result is in. */
static inline bool plan_speculates(const Plan *plan)
{
    return plan->checked_drafts + plan->wanted_drafts > 0;
}

/* Empties the plan, and keeps its array. */
void plan_clear(Plan *plan);

/* Generated runs must be added before prompt runs. Moves the sequence on past the run. */
void plan_add(Plan *plan, Run run);

bool plan_holds(const Plan *plan, const Sequence *sequence);

/* Has the guides write the step's masks, and says whether it has any. They must have seen the
 * tokens of all earlier steps. */
bool plan_write_masks(Plan *plan, const Device *device);

/* `step` has room for step_layout(plan->counts).bytes. `features` is as in an Encoder. */
void plan_write(const Plan *plan, const StepCopy *copies, int features, Step *step);
