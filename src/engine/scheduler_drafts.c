/* Which drafts a step checks, and which it makes. */
#include "engine/scheduler_internal.h"

static int drafts_to_check(const Scheduler *scheduler, const Sequence *sequence)
{
    if (sequence->guide && !sequence->guide->foresee) {
        return 0;
    }
    return drafts_worth_checking(&sequence->drafts, &scheduler->speculation, sequence->length,
                                 row_costs_power(&scheduler->row_costs));
}

void scheduler_add_drafts(const Scheduler *scheduler, Run *run, DraftRoom room)
{
    const Sequence *sequence = run->sequence;
    int end = run->position + run->row_count;
    int reach =
        MIN((sequence->table.count + room.pages) * PAGE_TOKENS, sequence_max_rows(sequence));

    int most = MIN(MIN(room.rows, reach - end), STEP_MAX_GENERATED_RUN - run->row_count);
    if (end < sequence->min_length) {
        most = MIN(most, sequence->min_length - 1 - end); /* all its samples have the same biases */
    }
    if (sequence->pending == 0) {
        run->checked_drafts = MIN(drafts_to_check(scheduler, sequence), most);
    }

    int wanted = drafts_worth_making(&sequence->drafts, &scheduler->speculation,
                                     row_costs_power(&scheduler->row_costs));
    most = MIN(room.rows, reach - end - run->checked_drafts - 1);
    run->wanted_drafts = MAX(MIN(wanted, most), 0);
}

/* A step that is planned ahead can have no drafts that the host looks up, as they follow from the
 * token that is being sampled. It is worth the wait while a sequence is repeating itself. */
static bool expects_repeats(const Scheduler *scheduler)
{
    const Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (sequence->pending > 0 && drafts_to_check(scheduler, sequence) > 0) {
            return true;
        }
    }
    return false;
}

bool scheduler_awaits_drafts(Scheduler *scheduler)
{
    if (scheduler->plan_count == 0) {
        return false;
    }
    return plan_speculates(scheduler_plan_at(scheduler, scheduler->plan_count - 1)) ||
           (scheduler->speculation.source == DRAFTS_FROM_REPEATS && expects_repeats(scheduler));
}
