/* Decides what each step computes: continuous batching, chunked prefill and its share of the time,
 * checkpoints, and preemption when the pool is full. docs/scheduling.md gives the rules.
 *
 * It is a state machine for one thread. It does no I/O, reads no clock and allocates nothing after
 * scheduler_new(), so a simulator can drive it just as the engine does:
 *
 *     step = scheduler_plan()      up to steps_in_flight times ahead
 *     ...the device runs it...
 *     scheduler_commit(result)     in the same order; sends the events
 *
 * After planning, the errands from scheduler_next_errand() are started. They may end in any order.
 */
#pragma once

#include "engine/engine.h"
#include "engine/sequence.h"

enum {
    SCHEDULER_MIN_BATCHED_TOKENS = PAGE_TOKENS,
    SCHEDULER_MAX_STEPS_IN_FLIGHT = 2,
};

typedef struct Scheduler Scheduler;

/* The largest step that a scheduler with these settings makes. The pool's size need not be known.
 */
StepCounts scheduler_limits(int max_num_seqs, int max_num_batched_tokens, int max_model_len,
                            const CacheOptions *cache);

/* Such limits, with room for so many drafts of a sequence. */
StepCounts scheduler_limits_with_drafts(StepCounts limits, int drafts);

/* Likewise, with room for a tower's work. */
StepCounts scheduler_limits_with_images(StepCounts limits, const ImageRules *rules);

typedef struct {
    StepCounts limits;
    CacheOptions cache;
    /* From tiers_init_ram(), and borrowed. Where schedulers share it, they take turns in
     * scheduler_add(), scheduler_plan(), scheduler_finish_errand() and scheduler_free(), of which
     * none sends an event. */
    Cache *ram;
    Fairness fairness;
    Speculation speculation;
    ImageRules images;
    int steps_in_flight;
    int least_prompt_rows; /* as in the Pacer */
    uint64_t last_request; /* requests are numbered on from here */
} SchedulerOptions;

Scheduler *scheduler_new(const SchedulerOptions *options);

/* Every sequence must have ended, and nobody may still be running an errand. */
void scheduler_free(Scheduler *scheduler);

/* In seconds, and never going back. It is set before planning and before committing. */
void scheduler_set_time(Scheduler *scheduler, double now);

/* Takes over the sequence, which must fit in the pool by itself, and frees it after its EVENT_END.
 * Its drafts are prepared, and its prompt is hashed unless the cache is disabled. Its listener must
 * not call the scheduler. */
void scheduler_add(Scheduler *scheduler, Sequence *sequence);

/* Ends a sequence now, even if steps in flight hold rows of it. `error` goes with FINISH_ERROR. */
void scheduler_end(Scheduler *scheduler, Sequence *sequence, FinishReason reason,
                   const Error *error);

/* While held, steps have no generated rows. */
void scheduler_hold_decoding(Scheduler *scheduler, bool hold);

/* The next step, valid until the next call. NULL if steps_in_flight steps are in flight already, if
 * drafts depend on one that is, or if nothing can run until one of the other calls here is made, be
 * it only to set the time. A step may hold copies or a piece of an image, and no rows. */
const Step *scheduler_plan(Scheduler *scheduler);

int scheduler_steps_in_flight(const Scheduler *scheduler);

/* For the oldest step in flight, once: writes its masks, and says whether it has any. */
bool scheduler_write_masks(Scheduler *scheduler, const Device *device);

/* These two take the result of the oldest step in flight. The second retires that step. */
StepReport scheduler_report(const Scheduler *scheduler, const StepResult *result);
void scheduler_commit(Scheduler *scheduler, const StepResult *result);

/* As tiers_next_errand() and tiers_finish(). */
Errand *scheduler_next_errand(Scheduler *scheduler);
void scheduler_finish_errand(Scheduler *scheduler, Errand *errand);

/* NULL, or an image that will soon be encoded and has no patches yet. Another thread is to cut it.
 * If that fails, the second ends the requests that have it. */
PromptImage *scheduler_image_to_cut(const Scheduler *scheduler);
void scheduler_fail_image(Scheduler *scheduler, const PromptImage *image, const Error *error);

/* From now on, all that is only in RAM is written to the disk. */
void scheduler_flush(Scheduler *scheduler);

/* As tiers_unspilled_since(), counting the checkpoints that still wait for room in the pool. */
double scheduler_unspilled_since(const Scheduler *scheduler);

/* But for ram_pages. */
EngineStatistics scheduler_statistics(const Scheduler *scheduler);

const Tiers *scheduler_tiers(const Scheduler *scheduler);
