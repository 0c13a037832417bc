/* Order is by priority, and then by age. Sequences are admitted in that order, and the last that
 * runs is the one preempted. So the first that runs can take any page that it needs, and ends.
 *
 * Steps run in order on the device. So a page or a slot may pass to a new owner while a step in
 * flight still uses it for the old one. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/scheduler_internal.h"

enum {
    /* Even with few sequences, a replay gets long runs. */
    MIN_GENERATED_ROWS = 4 * STEP_MAX_GENERATED_RUN,
    LANES = 4,
    /* With more rows than these, arithmetic takes a step's time, and drafts no longer pay. */
    MAX_DRAFTING_ROWS = 256,
};

StepCounts scheduler_limits(int max_num_seqs, int max_num_batched_tokens, int max_model_len,
                            const CacheOptions *cache)
{
    assert(max_num_seqs > 0 && max_num_batched_tokens >= SCHEDULER_MIN_BATCHED_TOKENS);
    return (StepCounts){
        .rows = max_num_batched_tokens,
        .generated_rows = MIN(MAX(max_num_seqs, MIN_GENERATED_ROWS), max_num_batched_tokens),
        .sequences = max_num_seqs,
        /* A sample needs a whole row of logits, so a prompt is scored a few pages at a time. */
        .samples = MIN(max_num_seqs + PAGE_TOKENS, max_num_batched_tokens),
        .pages = max_num_seqs * pages_for(max_model_len),
        .biases = max_num_seqs * SEQUENCE_MAX_BIASES,
        .masks = max_num_seqs,
        .copies = cache_max_copies(cache, max_num_seqs),
        .positions = max_model_len,
    };
}

StepCounts scheduler_limits_with_drafts(StepCounts limits, int drafts)
{
    if (drafts == 0) {
        return limits;
    }
    int rows = MIN(MIN(limits.sequences * (1 + drafts), MAX_DRAFTING_ROWS), limits.rows);
    limits.generated_rows = MAX(limits.generated_rows, rows);
    limits.samples = MIN(MAX(limits.sequences, limits.generated_rows) + PAGE_TOKENS, limits.rows);
    limits.masks = limits.samples;
    return limits;
}

Scheduler *scheduler_new(const SchedulerOptions *options)
{
    StepCounts limits = options->limits;
    const Fairness *fairness = &options->fairness;
    int steps_in_flight = options->steps_in_flight;
    assert(steps_in_flight >= 1 && steps_in_flight <= SCHEDULER_MAX_STEPS_IN_FLIGHT);
    Scheduler *scheduler = memory_new(1, sizeof *scheduler);
    scheduler->limits = limits;
    scheduler->speculation = options->speculation;
    scheduler->encoder = encoder_new(&options->images, limits);
    scheduler->arrivals = options->last_request;
    scheduler->pacer.share =
        fairness->prefill_share ? fairness->prefill_share : DEFAULT_PREFILL_SHARE;
    scheduler->pacer.max_rows = fairness->max_prefill_rows;
    scheduler->pacer.least_rows = MAX(options->least_prompt_rows, PAGE_TOKENS);
    scheduler->lanes = fairness->lanes ? fairness->lanes : LANES;
    tiers_init(&scheduler->tiers, &options->cache, options->ram, limits);
    scheduler->free_slots = memory_new(limits.sequences, sizeof *scheduler->free_slots);
    for (int slot = limits.sequences - 1; slot >= 0; slot--) {
        scheduler->free_slots[scheduler->free_slot_count++] = slot;
    }
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    scheduler->plan_capacity = steps_in_flight;
    for (int i = 0; i < steps_in_flight; i++) {
        scheduler->plans[i].runs = memory_new(limits.sequences, sizeof(Run));
    }
    scheduler->step = memory_new(1, step_layout(limits).bytes);
    return scheduler;
}

void scheduler_set_time(Scheduler *scheduler, double now)
{
    scheduler->tiers.now = now;
}

/* ---- Waiting, running, and ending ---- */

static void insert_in_order(SequenceList *list, Sequence *sequence)
{
    Sequence *before = TAILQ_LAST(list, SequenceList);
    while (before && sequence_precedes(sequence, before)) {
        before = TAILQ_PREV(before, SequenceList, link);
    }
    if (before) {
        TAILQ_INSERT_AFTER(list, before, sequence, link);
    } else {
        TAILQ_INSERT_HEAD(list, sequence, link);
    }
}

static void start_waiting(Scheduler *scheduler, Sequence *sequence)
{
    const CachedPage *checkpoint = checkpoints_find(&scheduler->tiers, sequence, true).checkpoint;
    sequence->awaited = checkpoint ? checkpoint->key : (CacheKey){0};
    sequence_set_state(sequence, STATE_QUEUED);
    insert_in_order(&scheduler->waiting, sequence);
    scheduler->statistics.waiting++;
}

static void stop_waiting(Scheduler *scheduler, Sequence *sequence)
{
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    scheduler->statistics.waiting--;
}

void scheduler_add(Scheduler *scheduler, Sequence *sequence)
{
    assert(sequence->table.capacity <= scheduler->tiers.device.pool.page_count);
    sequence->number = ++scheduler->arrivals;
    checkpoints_note_arrival(&scheduler->tiers, sequence, &scheduler->running, &scheduler->waiting);
    start_waiting(scheduler, sequence);
}

void scheduler_admit(Scheduler *scheduler, Sequence *sequence, Origin origin)
{
    stop_waiting(scheduler, sequence);
    checkpoints_keep_awaited(&scheduler->tiers, &scheduler->waiting);
    sequence->slot = scheduler->free_slots[--scheduler->free_slot_count];
    sequence->turn = ++scheduler->turns;
    sequence->started_at = sequence->has_started ? sequence->started_at : scheduler->tiers.now;
    sequence_set_state(sequence, origin.is_in_ram ? STATE_RESTORING : STATE_PREFILLING);
    checkpoints_start(&scheduler->tiers, sequence, origin);
    bool fits = cache_extend(&scheduler->tiers.device, &sequence->table,
                             pages_for(sequence_ready_rows(sequence)));
    assert(fits);
    insert_in_order(&scheduler->running, sequence);
    scheduler->statistics.running++;
}

/* A slot that a fetch is still writing to is free only once that has ended. */
static void stop_running(Scheduler *scheduler, Sequence *sequence)
{
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    scheduler->statistics.running--;
    encoder_forget(&scheduler->encoder, sequence);
    cache_release(&scheduler->tiers.device, &sequence->table);
    if (!sequence_is_restoring(sequence)) {
        scheduler->free_slots[scheduler->free_slot_count++] = sequence->slot;
    }
    sequence->slot = SEQUENCE_NO_SLOT;
    sequence->planned = 0;
}

void scheduler_preempt(Scheduler *scheduler, Sequence *sequence)
{
    assert(!sequence_is_paused(sequence));
    checkpoints_save_progress(&scheduler->tiers, sequence);
    stop_running(scheduler, sequence);
    start_waiting(scheduler, sequence);
    scheduler->statistics.preemptions++;
}

static void drop_runs_in_flight(Scheduler *scheduler, const Sequence *sequence)
{
    for (int i = 0; i < scheduler->plan_count; i++) {
        Plan *plan = scheduler_plan_at(scheduler, i);
        for (int j = 0; j < plan->counts.sequences; j++) {
            if (plan->runs[j].sequence == sequence) {
                plan->runs[j].sequence = NULL;
            }
        }
    }
}

static void discard(Scheduler *scheduler, Sequence *sequence)
{
    if (sequence->slot == SEQUENCE_NO_SLOT) {
        stop_waiting(scheduler, sequence);
    } else {
        stop_running(scheduler, sequence);
    }
    claim_reset(&sequence->claim);
    sequence_free(sequence);
}

void scheduler_end(Scheduler *scheduler, Sequence *sequence, FinishReason reason,
                   const Error *error)
{
    if (sequence->steps_in_flight > 0) {
        drop_runs_in_flight(scheduler, sequence);
    }
    int last = sequence->length - 1;
    Event end = {
        .kind = EVENT_END,
        .finish = reason,
        .token = reason == FINISH_STOP ? sequence->tokens[last] : -1,
        .position = last,
        .error = error,
    };
    sequence_send(sequence, end, scheduler->tiers.now);
    sequence->has_ended = true;
    if (sequence->deferred_kind == CHECKPOINT_NONE) {
        discard(scheduler, sequence);
    }
}

void scheduler_save_deferred(Scheduler *scheduler)
{
    Sequence *next = NULL;
    for (Sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (sequence->deferred_kind == CHECKPOINT_NONE) {
            continue;
        }
        int spare = scheduler_spare_pages(scheduler);
        if (!checkpoints_save_deferred(&scheduler->tiers, sequence, spare)) {
            return; /* the others are as large */
        }
        if (sequence->has_ended) {
            discard(scheduler, sequence);
        }
    }
}

void scheduler_hold_decoding(Scheduler *scheduler, bool hold)
{
    scheduler->hold_decoding = hold;
}

void scheduler_free(Scheduler *scheduler)
{
    assert(TAILQ_EMPTY(&scheduler->waiting));
    Sequence *next = NULL;
    for (Sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        assert(sequence->has_ended);
        discard(scheduler, sequence);
    }
    for (int i = 0; i < scheduler->plan_capacity; i++) {
        free(scheduler->plans[i].runs);
    }
    free(scheduler->step);
    free(scheduler->free_slots);
    tiers_free(&scheduler->tiers);
    free(scheduler);
}

/* ---- Looking in ---- */

double scheduler_unspilled_since(const Scheduler *scheduler)
{
    double since = tiers_unspilled_since(&scheduler->tiers);
    const Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (sequence->deferred_kind != CHECKPOINT_NONE) {
            since = MIN(since, sequence->deferred_at);
        }
    }
    return since;
}

EngineStatistics scheduler_statistics(const Scheduler *scheduler)
{
    EngineStatistics statistics = scheduler->statistics;
    statistics.used_pages = scheduler->tiers.device.pool.used_count;
    statistics.idle_pages = scheduler->tiers.device.pool.idle_count;
    statistics.tiers = scheduler->tiers.statistics;
    return statistics;
}

const Tiers *scheduler_tiers(const Scheduler *scheduler)
{
    return &scheduler->tiers;
}
