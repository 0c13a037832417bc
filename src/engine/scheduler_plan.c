/* Chooses a step's rows: one for each stream, then replays and drafts, then prompts if it is their
 * turn. */
#include "engine/scheduler_internal.h"

/* ---- Generated rows ---- */

static bool can_decode(const Sequence *sequence)
{
    return !sequence_is_paused(sequence) && sequence->planned < sequence_ready_rows(sequence) &&
           chain_is_generated(&sequence->chain, sequence->planned);
}

/* Snapshots that are on their way to RAM lie in the room that is kept for them. */
static int pages_for_streams(const Scheduler *scheduler)
{
    const Tiers *tiers = &scheduler->tiers;
    int kept = scheduler_kept_pages(scheduler, scheduler->statistics.running);
    int on_their_way = tiers_spills_pending(tiers) * tiers->device.options.snapshot_pages;
    return cache_available_pages(&tiers->device) - MAX(kept - on_their_way, 0);
}

/* Evicts checkpoints, and then preempts later sequences, until there are pages for `rows`. The last
 * has nobody to take them from. It keeps what it has and sits the step out, as an earlier one may
 * end soon. So does any sequence while a copy is about to let pages go. */
static bool make_room(Scheduler *scheduler, Sequence *sequence, int rows)
{
    Cache *cache = &scheduler->tiers.device;
    int lacking = pages_for(rows) - sequence->table.count;
    while (lacking > 0 && lacking > pages_for_streams(scheduler)) {
        Sequence *last = TAILQ_LAST(&scheduler->running, SequenceList);
        if (last == sequence || cache->copy_count > 0 || tiers_hold_pool(&scheduler->tiers)) {
            scheduler->tiers.stream_waits = true;
            sequence_set_state(sequence, STATE_AWAITS_PAGE);
            return false;
        }
        scheduler_preempt(scheduler, last);
    }
    return cache_extend(cache, &sequence->table, pages_for(rows));
}

/* Drafts take only pages that are there for the taking. */
static Run describe_stream(Scheduler *scheduler, Sequence *sequence, int row_count, int spare_rows)
{
    Run run = run_describe(sequence, row_count);
    if (scheduler->speculation.source != DRAFTS_NONE && run.samples_token) {
        DraftRoom room = {spare_rows, MAX(pages_for_streams(scheduler), 0)};
        scheduler_add_drafts(scheduler, &run, room);
        bool fits =
            cache_extend(&scheduler->tiers.device, &sequence->table, pages_for(run_reach(&run)));
        assert(fits);
    }
    return run;
}

static void plan_generated_rows(Scheduler *scheduler, Plan *plan)
{
    if (scheduler->hold_decoding) {
        return;
    }
    /* Each stream has one row set aside. Replays and drafts may use the others. */
    int limit = scheduler->limits.generated_rows;
    int streams = 0;
    bool has_prompts = !TAILQ_EMPTY(&scheduler->waiting);
    Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        streams += can_decode(sequence);
        has_prompts = has_prompts || sequence->planned < sequence->prompt_length;
    }
    int spare = MAX(limit - streams, 0);
    int kept_for_prompts = has_prompts ? MAX(limit + PAGE_TOKENS - scheduler->limits.rows, 0) : 0;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (!can_decode(sequence) || plan->counts.rows == limit) {
            continue;
        }
        int first = sequence->planned;
        int most = MIN(STEP_MAX_GENERATED_RUN, 1 + spare);
        int end = chain_type_end(&sequence->chain, first,
                                 MIN(first + most, sequence_ready_rows(sequence)));
        if (make_room(scheduler, sequence, end)) {
            spare -= end - first - 1;
            int share = DIVIDE_UP(MAX(spare - kept_for_prompts, 0), MAX(streams, 1));
            Run run = describe_stream(scheduler, sequence, end - first, share);
            plan_add(plan, run);
            spare -= MAX(run.checked_drafts, run.wanted_drafts);
            streams--;
            if (sequence->answered_after == 0) {
                sequence->answered_after = scheduler->arrivals;
            }
        }
    }
}

/* ---- Prompt rows ---- */

static bool is_at_prompt_row(const Scheduler *scheduler, const Sequence *sequence)
{
    return !sequence_is_paused(sequence) &&
           !chain_is_generated(&sequence->chain, sequence->planned) &&
           !scheduler_awaits_image(scheduler, sequence);
}

static int page_start(int position)
{
    return position / PAGE_TOKENS * PAGE_TOKENS;
}

/* How many more prompt rows near this position the step can take. */
static int rows_left(const Scheduler *scheduler, const Plan *plan, int position)
{
    int rows = scheduler->limits.rows - plan->counts.rows;
    if (plan->counts.generated_rows == 0) {
        return rows;
    }
    return MIN(rows, (int)((1 - plan->load) * pacer_prompt_rows(&scheduler->pacer, position)));
}

/* In a burst of requests, the first to be read are streaming while the rest still wait. Were those
 * to yield to them, all would end later. So a prompt that one whole step could have read owes no
 * time if most of the streams only began while it waited. */
static bool is_excused(const Scheduler *scheduler, const Plan *plan, const Sequence *prompt)
{
    int majority = 0;
    for (int i = 0; i < plan->counts.sequences && plan->runs[i].generated; i++) {
        const Sequence *stream = plan->runs[i].sequence;
        bool came_with = stream->answered_after >= prompt->number;
        majority += came_with && stream->priority >= prompt->priority ? 1 : -1;
    }
    return majority > 0 && prompt->prompt_length - prompt->cached_tokens <= scheduler->limits.rows;
}

/* Adds the sequence's prompt rows up to its next checkpoint, generated row or image, or whole pages
 * of them, or none. Returns false if the step had no room for them all. */
static bool add_prompt_run(Scheduler *scheduler, Plan *plan, Sequence *sequence)
{
    int first = sequence->planned;
    int reach = first + rows_left(scheduler, plan, first);
    int samples_left = scheduler->limits.samples - plan->counts.samples;
    int limit = encoder_row_limit(&scheduler->encoder, sequence);
    int goal = checkpoints_next_cut(sequence, MIN(limit, reach + 1));
    goal = chain_type_end(&sequence->chain, first, goal);
    for (int end = goal <= reach ? goal : page_start(reach); end > first;
         end = page_start(end - 1)) {
        Run run = run_describe(sequence, end - first);
        if (run_sample_count(&run) <= samples_left) {
            plan_add(plan, run);
            plan->excused_rows += is_excused(scheduler, plan, sequence) ? run.row_count : 0;
            plan->load += (double)run.row_count / pacer_prompt_rows(&scheduler->pacer, first);
            sequence->turn = ++scheduler->turns;
            return end == goal;
        }
    }
    return false;
}

/* The first prompts that run have the lanes. This counts those that come before a sequence. */
static int lanes_taken(const Scheduler *scheduler, const Sequence *before)
{
    int count = 0;
    const Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        count += is_at_prompt_row(scheduler, sequence) && sequence->priority <= before->priority;
    }
    return count;
}

/* Only a request that starts takes a lane, so the queue cannot fill them with those that can't. */
static void fill_lanes(Scheduler *scheduler)
{
    const Sequence *first = NULL;
    while ((first = TAILQ_FIRST(&scheduler->waiting)) &&
           lanes_taken(scheduler, first) < scheduler->lanes) {
        Origin origin;
        Sequence *sequence = scheduler_next_to_admit(scheduler, &origin);
        if (!sequence || lanes_taken(scheduler, sequence) >= scheduler->lanes) {
            return;
        }
        scheduler_admit(scheduler, sequence, origin);
    }
}

/* Lanes of equal priority take turns. A prompt that ends in this step frees its lane. */
static Sequence *next_prompt(const Scheduler *scheduler, const Plan *plan)
{
    Sequence *next = NULL;
    int lanes = 0;
    Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (!is_at_prompt_row(scheduler, sequence)) {
            continue;
        }
        bool has_lane = lanes++ < scheduler->lanes;
        if (next && (!has_lane || sequence->priority != next->priority)) {
            break;
        }
        if (!plan_holds(plan, sequence) && (!next || sequence->turn < next->turn)) {
            next = sequence;
        }
    }
    return next;
}

static bool has_room_for(const Scheduler *scheduler, const Plan *plan, const Sequence *sequence,
                         int first)
{
    int rows = MIN(page_start(first) + PAGE_TOKENS, sequence->prompt_length) - first;
    int samples = sequence->prompt_logprobs == STEP_NO_LOGPROBS ? 1 : rows;
    return rows <= rows_left(scheduler, plan, first) &&
           plan->counts.samples + samples <= scheduler->limits.samples;
}

/* What the lanes leave of a step goes to others. Those are not started before it has room for their
 * next page of rows: until then they can still gain from what is saved. */
static void plan_prompt_rows(Scheduler *scheduler, Plan *plan)
{
    while (!plan->is_full) {
        Sequence *sequence = next_prompt(scheduler, plan);
        if (sequence && scheduler_encodes_next(scheduler, sequence)) {
            if (plan->counts.rows == plan->counts.generated_rows) {
                scheduler_add_piece(scheduler, plan, sequence);
            }
            return;
        }
        if (sequence) {
            plan->is_full = !add_prompt_run(scheduler, plan, sequence);
            continue;
        }
        Origin origin;
        sequence = scheduler_next_to_admit(scheduler, &origin);
        if (!sequence) {
            return;
        }
        plan->is_full = !has_room_for(scheduler, plan, sequence, origin_rows(origin));
        if (!plan->is_full) {
            scheduler_admit(scheduler, sequence, origin);
        }
    }
}

/* ---- The step ---- */

/* No sequence may read what another writes in the same step, so this comes after the planning. */
static void save_prompts(Scheduler *scheduler, const Plan *plan)
{
    for (int i = 0; i < plan->counts.sequences; i++) {
        const Run *run = &plan->runs[i];
        if (!run->generated) {
            checkpoints_save_prompt(&scheduler->tiers, run->sequence,
                                    scheduler_spare_pages(scheduler));
        }
    }
}

/* Streams come first in every step, and take what pages they need whoever's turn it is. */
static void choose_rows(Scheduler *scheduler, Plan *plan)
{
    plan_generated_rows(scheduler, plan);
    fill_lanes(scheduler);
    if (plan->counts.rows == 0 || pacer_allows_prompts(&scheduler->pacer)) {
        plan_prompt_rows(scheduler, plan);
    } else {
        plan->withholds = next_prompt(scheduler, plan) != NULL;
    }
    if (plan->counts.rows == 0) {
        plan_generated_rows(scheduler, plan); /* for one that has just resumed in its answer */
    }
}

static const Step *plan_step(Scheduler *scheduler)
{
    Plan *plan = scheduler_plan_at(scheduler, scheduler->plan_count);
    plan_clear(plan);
    plan->planned_at = scheduler->tiers.now;
    scheduler->tiers.stream_waits = false;
    scheduler_save_deferred(scheduler);
    choose_rows(scheduler, plan);
    Cache *cache = &scheduler->tiers.device;
    plan->counts.copies = cache->copy_count;
    if (plan->counts.rows == 0 && plan->counts.copies == 0 && plan->tower.piece.stages == 0) {
        return NULL;
    }
    scheduler->plan_count++;
    scheduler->tiers.steps_planned++;
    plan_write(plan, cache->copies, scheduler->encoder.features, scheduler->step);
    cache_clear_copies(cache);
    save_prompts(scheduler, plan);
    return scheduler->step;
}

static void send_down(Scheduler *scheduler)
{
    if (scheduler->tiers.offer_count > 0) {
        checkpoints_keep_awaited(&scheduler->tiers, &scheduler->waiting);
    }
    checkpoints_remind_disk(&scheduler->tiers, &scheduler->waiting);
    tiers_send_down(&scheduler->tiers);
}

const Step *scheduler_plan(Scheduler *scheduler)
{
    if (scheduler->plan_count == scheduler->plan_capacity || scheduler_awaits_drafts(scheduler)) {
        return NULL;
    }
    const Step *step = plan_step(scheduler);
    int used_pages = scheduler->tiers.device.pool.used_count;
    send_down(scheduler);
    /* An offer that needed no errand has let its pages go, and nothing else would tell. */
    bool has_more_room = scheduler->tiers.device.pool.used_count < used_pages;
    return step || !has_more_room ? step : scheduler_plan(scheduler);
}
