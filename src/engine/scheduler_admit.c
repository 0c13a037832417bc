/* Which waiting request starts next, and from where. */
#include "engine/scheduler_internal.h"

enum {
    /* Requests that wait for something other than room, and that later ones may pass. */
    MAX_PASSED = TIERS_MAX_FINDS,
    KEPT_SNAPSHOTS = 2,
};

int scheduler_pages_wanted(const Sequence *sequence)
{
    int rows = MIN(sequence_ready_rows(sequence) + PAGE_TOKENS, sequence_max_rows(sequence));
    return sequence->has_ended ? 0 : pages_for(rows) - sequence->table.count;
}

int scheduler_spare_pages(const Scheduler *scheduler)
{
    int spare = cache_available_pages(&scheduler->tiers.device);
    const Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        spare -= scheduler_pages_wanted(sequence);
    }
    return spare;
}

int scheduler_kept_pages(const Scheduler *scheduler, int running)
{
    const Tiers *tiers = &scheduler->tiers;
    bool keeps = tiers_have_ram(tiers) && running > 1;
    return keeps ? KEPT_SNAPSHOTS * tiers->device.options.snapshot_pages : 0;
}

static bool is_computed_by_another(const Scheduler *scheduler, const Sequence *sequence,
                                   Origin origin)
{
    const Sequence *reader = NULL;
    TAILQ_FOREACH (reader, &scheduler->running, link) {
        if (checkpoints_worth_waiting(&scheduler->tiers, sequence, origin, reader)) {
            return true;
        }
    }
    return false;
}

static bool hold(Sequence *sequence, RequestState reason)
{
    sequence_set_state(sequence, reason);
    return false;
}

static bool is_ready(Scheduler *scheduler, Sequence *sequence, Origin origin)
{
    /* A token that is pending was sampled into its old slot, and must reach the host first. */
    if (sequence->pending > 0) {
        return false;
    }
    if (sequence->awaits_replica || is_computed_by_another(scheduler, sequence, origin)) {
        return hold(sequence, STATE_AWAITS_PREFIX);
    }
    if (sequence->claim.found.rows > 0) { /* reading it will evict from RAM */
        checkpoints_keep_awaited(&scheduler->tiers, &scheduler->waiting);
    }
    if (!checkpoints_consult_disk(&scheduler->tiers, sequence, origin)) {
        return hold(sequence, STATE_AWAITS_DISK);
    }
    sequence_set_state(sequence, STATE_QUEUED);
    return !origin.is_in_ram || tiers_can_fetch(&scheduler->tiers);
}

static int pages_needed(const Scheduler *scheduler, const Sequence *sequence, Origin origin)
{
    return scheduler_pages_wanted(sequence) + checkpoints_origin_cost(&scheduler->tiers, origin);
}

/* A sequence starts only if all of its tokens fit, and it and the others have room to grow.
 * Otherwise the pool would be full again at once, and its prompt would be read for nothing.
 *
 * One that fits but is not ready may be passed, by those that leave it its slot and its pages. */
Sequence *scheduler_next_to_admit(Scheduler *scheduler, Origin *origin)
{
    Sequence *sequence = TAILQ_FIRST(&scheduler->waiting);
    if (!sequence) {
        return NULL;
    }
    if (scheduler->free_slot_count == 0) {
        hold(sequence, STATE_AWAITS_SLOT);
        return NULL;
    }
    const Tiers *tiers = &scheduler->tiers;
    int spare = scheduler_spare_pages(scheduler);
    int most_passed = MIN(scheduler->free_slot_count - 1, MAX_PASSED);
    for (int passed = 0; sequence && passed <= most_passed; passed++) {
        int kept = scheduler_kept_pages(scheduler, scheduler->statistics.running + passed + 1);
        *origin = checkpoints_find(tiers, sequence, true);
        if (pages_needed(scheduler, sequence, *origin) > spare - kept) {
            if (passed > 0 || tiers->device.pool.used_count > 0) {
                hold(sequence, STATE_AWAITS_PAGES);
                return NULL;
            }
            /* The whole pool cannot hold it beside the checkpoint, so it does without that one. */
            *origin = checkpoints_find(tiers, sequence, false);
        }
        spare -= pages_needed(scheduler, sequence, *origin);
        if (is_ready(scheduler, sequence, *origin)) {
            return sequence;
        }
        sequence = TAILQ_NEXT(sequence, link);
    }
    return NULL;
}
