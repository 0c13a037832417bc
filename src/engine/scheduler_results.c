/* What comes back to the scheduler: steps, and errands. */
#include "engine/scheduler_internal.h"

/* ---- Steps ---- */

int scheduler_steps_in_flight(const Scheduler *scheduler)
{
    return scheduler->plan_count;
}

bool scheduler_write_masks(Scheduler *scheduler, const Device *device)
{
    assert(scheduler->plan_count > 0);
    return plan_write_masks(&scheduler->plans[scheduler->oldest_plan], device);
}

static int count_accepted_drafts(const Plan *plan, const StepOutcome *outcomes)
{
    int count = 0;
    for (int i = 0; plan->checked_drafts > 0 && i < plan->counts.sequences; i++) {
        const Run *run = &plan->runs[i];
        count += run->sequence ? run_accepted_drafts(run, outcomes) : 0;
        outcomes += run_sample_count(run);
    }
    return count;
}

StepReport scheduler_report(const Scheduler *scheduler, const StepResult *result)
{
    assert(scheduler->plan_count > 0);
    const Plan *plan = &scheduler->plans[scheduler->oldest_plan];
    return (StepReport){
        .generated_rows = plan->counts.generated_rows,
        .prompt_rows = plan->counts.rows - plan->counts.generated_rows,
        .drafts = plan->checked_drafts,
        .accepted_drafts = count_accepted_drafts(plan, result->outcomes),
        .context_tokens = plan->context_tokens,
        .routed_experts = result->routed_experts,
    };
}

static void send_scores(const Run *run, const StepOutcome *outcomes, double now)
{
    for (int i = 0; i < run->score_count; i++) {
        int position = run->first_score + i + 1;
        Event score = {
            .kind = EVENT_SCORE,
            .token = run->sequence->tokens[position],
            .position = position,
            .logprobs = &outcomes[i],
        };
        sequence_send(run->sequence, score, now);
    }
}

static FinishReason send_token(Sequence *sequence, const StepOutcome *outcome, double now)
{
    FinishReason finish = sequence_append(sequence, outcome->chosen.token);
    Event token = {
        .kind = EVENT_TOKEN,
        .finish = finish,
        .token = outcome->chosen.token,
        .position = sequence->length - 1,
        .logprobs = sequence->sample.top_logprobs == STEP_NO_LOGPROBS ? NULL : outcome,
    };
    sequence_send(sequence, token, now);
    return finish;
}

/* The run's token, and one more for each right draft, for as long as the answer goes on. */
static FinishReason send_tokens(Scheduler *scheduler, const Run *run, const StepOutcome *outcomes,
                                const StepDrafts *made)
{
    Sequence *sequence = run->sequence;
    EngineStatistics *statistics = &scheduler->statistics;
    statistics->drafted_runs += run->checked_drafts > 0;
    statistics->drafts += run->checked_drafts;

    int accepted = run_accepted_drafts(run, outcomes);
    FinishReason finish = send_token(sequence, outcomes, scheduler->tiers.now);
    for (int i = 0; i < accepted && finish == FINISH_NONE; i++) {
        statistics->accepted_drafts[i]++;
        sequence->planned++;
        sequence->pending++;
        finish = send_token(sequence, &outcomes[1 + i], scheduler->tiers.now);
    }
    if (finish == FINISH_NONE && scheduler->speculation.source != DRAFTS_NONE) {
        DraftNews news = {sequence->tokens, sequence->length, 1 + accepted, made,
                          statistics->steps};
        drafts_renew(&sequence->drafts, &scheduler->speculation, &news);
    }
    return finish;
}

static void commit_run(Scheduler *scheduler, const Run *run, const StepOutcome *outcomes,
                       const StepDrafts *made)
{
    Sequence *sequence = run->sequence;
    sequence->steps_in_flight--;
    send_scores(run, outcomes, scheduler->tiers.now);
    FinishReason finish = FINISH_NONE;
    if (run->samples_token) {
        finish = send_tokens(scheduler, run, &outcomes[run->score_count], made);
    } else if (run->position + run->row_count == sequence->max_length) {
        finish = FINISH_LENGTH; /* it wanted no answer */
    }
    if (finish != FINISH_NONE) {
        int spare = scheduler_spare_pages(scheduler) + scheduler_pages_wanted(sequence);
        checkpoints_save_response(&scheduler->tiers, sequence, spare);
        scheduler_end(scheduler, sequence, finish, NULL);
    }
}

/* A step that was planned ahead began when the one before it ended. */
static void time_step(Scheduler *scheduler, const Plan *plan, const StepReport *report)
{
    double now = scheduler->tiers.now;
    StepTiming timing = {
        .seconds = now - MAX(plan->planned_at, scheduler->committed_at),
        .generated_rows = report->generated_rows,
        .prompt_rows = report->prompt_rows,
        .excused_rows = plan->excused_rows,
        .prompt_position = plan->prompt_positions / MAX(report->prompt_rows, 1),
        .tower_work = plan->tower.work,
        .is_full = plan->is_full,
        .withholds = plan->withholds,
    };
    scheduler->committed_at = now;
    pacer_note(&scheduler->pacer, &timing);
    bool serves_prompts = timing.prompt_rows > 0 || timing.tower_work > 0;
    if (!serves_prompts && timing.generated_rows > 0) {
        /* A draft's cost is that of making it and of checking it, which may fall in two steps. */
        bool are_made = scheduler->speculation.source == DRAFTS_FROM_DEVICE;
        double unchecked = are_made ? plan->wanted_drafts - plan->checked_drafts : 0;
        row_costs_note(&scheduler->row_costs, timing.generated_rows + unchecked / 2,
                       timing.seconds);
    }
    if (serves_prompts && timing.generated_rows > 0) {
        scheduler->statistics.contended_prefill_seconds += step_contended_seconds(&timing);
    } else if (timing.withholds) {
        scheduler->statistics.contended_decode_seconds += timing.seconds;
    }
}

void scheduler_commit(Scheduler *scheduler, const StepResult *result)
{
    StepReport report = scheduler_report(scheduler, result);
    scheduler->statistics.steps++;
    scheduler->statistics.generated_rows += report.generated_rows;
    scheduler->statistics.prompt_rows += report.prompt_rows;

    const Plan *plan = scheduler_plan_at(scheduler, 0);
    time_step(scheduler, plan, &report);
    scheduler->tiers.steps_done++;
    scheduler->oldest_plan = (scheduler->oldest_plan + 1) % scheduler->plan_capacity;
    scheduler->plan_count--;
    const StepOutcome *outcomes = result->outcomes;
    for (int i = 0; i < plan->counts.sequences; i++) {
        const Run *run = &plan->runs[i];
        if (run->sequence) {
            commit_run(scheduler, run, outcomes, run->wanted_drafts ? &result->drafts[i] : NULL);
        }
        outcomes += run_sample_count(run);
    }
}

/* ---- Errands ---- */

Errand *scheduler_next_errand(Scheduler *scheduler)
{
    return tiers_next_errand(&scheduler->tiers);
}

static Sequence *running_in(const Scheduler *scheduler, int slot)
{
    Sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence && sequence->slot != slot) {
        sequence = TAILQ_NEXT(sequence, link);
    }
    return sequence;
}

void scheduler_finish_errand(Scheduler *scheduler, Errand *errand)
{
    tiers_finish(&scheduler->tiers, errand);
    if (errand->kind != ERRAND_FETCH) {
        return;
    }
    Sequence *sequence = running_in(scheduler, errand->slot);
    if (sequence) {
        bool is_first = sequence->planned == sequence->cached_tokens &&
                        sequence->restored_at == 0 && sequence->length == sequence->prompt_length;
        sequence->restored_at = is_first ? scheduler->tiers.now : sequence->restored_at;
        sequence_set_state(sequence, STATE_PREFILLING);
        cache_share(&scheduler->tiers.device, &sequence->chain, &sequence->table,
                    sequence->planned);
    } else {
        scheduler->free_slots[scheduler->free_slot_count++] = errand->slot;
    }
}

void scheduler_flush(Scheduler *scheduler)
{
    tiers_flush(&scheduler->tiers);
}
