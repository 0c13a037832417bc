/* What the parts of the scheduler share: scheduler.c follows requests from their arrival to their
 * end, scheduler_admit.c says which starts next, scheduler_plan.c chooses each step's rows,
 * scheduler_drafts.c adds drafts to them, scheduler_images.c has the tower's turns, and
 * scheduler_results.c takes what comes back. */
#pragma once

#include "engine/checkpoints.h"
#include "engine/pacer.h"
#include "engine/plan.h"
#include "engine/scheduler.h"

struct Scheduler {
    StepCounts limits;
    Tiers tiers;
    int *free_slots; /* a stack */
    int free_slot_count;
    SequenceList running; /* both in the order of sequence_precedes() */
    SequenceList waiting;
    uint64_t arrivals;
    bool hold_decoding;

    Pacer pacer;
    int lanes;
    uint64_t turns;
    double committed_at;

    Speculation speculation;
    RowCosts row_costs;
    Encoder encoder;

    Plan plans[SCHEDULER_MAX_STEPS_IN_FLIGHT]; /* a ring: the steps in flight */
    int plan_capacity;
    int oldest_plan;
    int plan_count;
    Step *step;

    EngineStatistics statistics;
};

static inline int pages_for(int rows)
{
    return DIVIDE_UP(rows, PAGE_TOKENS);
}

/* Counted from the oldest in flight. */
static inline Plan *scheduler_plan_at(Scheduler *scheduler, int index)
{
    return &scheduler->plans[(scheduler->oldest_plan + index) % scheduler->plan_capacity];
}

/* The pages that a sequence lacks to go a page's worth of tokens further. */
int scheduler_pages_wanted(const Sequence *sequence);

/* The available pages that are left if every running sequence gets those. May be negative. */
int scheduler_spare_pages(const Scheduler *scheduler);

/* The pages that so many sequences must leave, since a snapshot reaches RAM by way of the pool. */
int scheduler_kept_pages(const Scheduler *scheduler, int running);

/* The first waiting sequence that can start now, or NULL. Sends to the disk for those before it. */
Sequence *scheduler_next_to_admit(Scheduler *scheduler, Origin *origin);

/* With what scheduler_next_to_admit() has just found. */
void scheduler_admit(Scheduler *scheduler, Sequence *sequence, Origin origin);

/* What steps in flight are computing for it still counts. */
void scheduler_preempt(Scheduler *scheduler, Sequence *sequence);

/* What a run's drafts may take of a step. */
typedef struct {
    int rows;  /* in the model's pass, and in each of its drafter's */
    int pages; /* more than the sequence has */
} DraftRoom;

/* Has a run of generated rows check drafts, and make the next, as far as that pays. */
void scheduler_add_drafts(const Scheduler *scheduler, Run *run, DraftRoom room);

/* Whether the next step is better planned once those in flight are done. */
bool scheduler_awaits_drafts(Scheduler *scheduler);

/* Whether a prompt stands at an image that is still being decoded, or for which the tower is taken.
 */
bool scheduler_awaits_image(const Scheduler *scheduler, const Sequence *sequence);

/* Whether its next turn goes to the tower. The second gives it that, in a step with no prompt rows.
 */
bool scheduler_encodes_next(const Scheduler *scheduler, const Sequence *sequence);
void scheduler_add_piece(Scheduler *scheduler, Plan *plan, Sequence *sequence);

/* Before a step is planned: lets those go on, or go, whose checkpoints were waiting for room. */
void scheduler_save_deferred(Scheduler *scheduler);
