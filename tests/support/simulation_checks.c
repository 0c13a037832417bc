/* What the simulator holds the scheduler to. */
#include "engine/scheduler_internal.h"
#include "support/cache_audit.h"
#include "support/simulation.h"

/* No page or slot has two owners, and none is lost. */
void simulation_check_ownership(const Simulation *simulation)
{
    const PageTable *tables[MAX_SLOTS];
    bool slot_owned[MAX_SLOTS] = {0};
    EngineStatistics counted = {0};
    for (int i = 0; i < simulation->client_count; i++) {
        const Sequence *sequence = simulation->clients[i].sequence;
        if (sequence && is_running(sequence)) {
            assert(!slot_owned[sequence->slot]);
            slot_owned[sequence->slot] = true;
            tables[counted.running++] = &sequence->table;
        } else if (sequence) {
            assert(sequence->table.count == 0);
            counted.waiting++;
        }
    }
    const Sequence *ended = NULL;
    TAILQ_FOREACH (ended, &simulation->engine.scheduler->running, link) {
        if (ended->has_ended) {
            assert(ended->deferred_kind != CHECKPOINT_NONE && !slot_owned[ended->slot]);
            simulation->campaign->seen[SEEN_ENDED_BEFORE_ITS_CHECKPOINT]++;
            tables[counted.running++] = &ended->table;
        }
    }
    EngineStatistics statistics = scheduler_statistics(simulation->engine.scheduler);
    assert(statistics.running == counted.running && statistics.waiting == counted.waiting);
    cache_audit(scheduler_tiers(simulation->engine.scheduler), tables, counted.running);
}

/* How many tokens one client could take from another. */
static int common_tokens(const Client *a, const Client *b)
{
    int most = a->request.cache_salt == b->request.cache_salt ? MIN(a->length, b->length) : 0;
    most = MIN(most, simulation_images_agree(a, b));
    int count = 0;
    while (count < most && a->tokens[count] == b->tokens[count]) {
        count++;
    }
    return count;
}

static bool took_types_from(const Client *client, const Client *earlier, int rows)
{
    FinishReason finish = earlier->answer.finish;
    return (finish == FINISH_STOP || finish == FINISH_LENGTH) && earlier->length - 1 == rows &&
           common_tokens(client, earlier) >= rows &&
           memcmp(client->generated, earlier->generated, rows * sizeof(bool)) == 0;
}

static const Tiers *tiers_of(const Simulation *simulation)
{
    return scheduler_tiers(simulation->engine.scheduler);
}

/* While RAM has never been full, no conversation is computed twice. */
static void check_nothing_is_lost(Simulation *simulation, const Client *client)
{
    const Tiers *tiers = tiers_of(simulation);
    if (!tiers_have_ram(tiers) || tiers->ram->pool.page_count != AMPLE_RAM ||
        tiers->ram->pool.first_untouched == AMPLE_RAM || tiers->statistics.dropped > 0 ||
        client->request.prompt_logprobs != STEP_NO_LOGPROBS) {
        return;
    }
    for (int i = simulation->first_since_restart; i < simulation->client_count; i++) {
        const Client *earlier = &simulation->clients[i];
        int rows = earlier->length - 1;
        if (earlier->has_checkpoint && earlier->ended_among <= client - simulation->clients &&
            rows < client->length && common_tokens(client, earlier) >= rows) {
            assert(client->sequence->cached_tokens >= rows);
            see(simulation, SEEN_TURN_THAT_MUST_RESUME, true);
        }
    }
}

/* A request's row types are those of a fresh prompt, or those of one that came to its own end. They
 * settle which answer it must get. */
static void check_first_start(Simulation *simulation, Client *client)
{
    int cached = client->sequence->cached_tokens;
    int response_end = 0;
    for (int i = 0; i < client->length; i++) {
        client->generated[i] = chain_is_generated(&client->sequence->chain, i);
        response_end = client->generated[i] ? i + 1 : response_end;
    }
    int most = 0;
    const Client *source = NULL;
    for (int i = 0; i < simulation->client_count; i++) {
        const Client *other = &simulation->clients[i];
        most = other == client ? most : MAX(most, common_tokens(client, other));
        source = took_types_from(client, other, response_end) ? other : source;
    }
    assert(cached <= most && cached < client->length && response_end <= cached);
    assert(response_end == 0 || source);
    assert(cached == response_end || cached % PAGE_TOKENS == 0);
    assert(cached == 0 || client->request.prompt_logprobs == STEP_NO_LOGPROBS);
    bool after_response = cached > 0 && cached == response_end;
    see(simulation, SEEN_RESUMED_IN_PROMPT, cached > response_end);
    see(simulation, SEEN_RESUMED_AFTER_RESPONSE, after_response);
    see(simulation, SEEN_RESUMED_AFTER_RESPONSE_THAT_RAN_ON, after_response && source->ran_on);
    see(simulation, SEEN_RESUMED_AFTER_RESPONSE_AT_PAGE_END,
        after_response && cached % PAGE_TOKENS == 0);
    see(simulation, SEEN_RESTORED_AFTER_RESTART,
        source && source < simulation->clients + simulation->first_since_restart);
    client->answer =
        fake_answer_with_types(&client->request, &simulation->rules, client->generated);
}

/* Preemption cannot thrash: its victim has had a good run, and starts again only after another
 * request has ended, or the cache has found pages that requests can share. */
static void check_preemption(Simulation *simulation, Client *client)
{
    const Sequence *before = &client->before;
    bool is_back = client->preempted && is_running(client->sequence);
    assert(!is_back || simulation->workload->chats);
    client->preempted = client->preempted && !is_back;
    if (!is_running(before) && is_running(client->sequence)) {
        bool restores = sequence_is_restoring(client->sequence);
        client->admitted_at = simulation->step_count;
        see(simulation, SEEN_RESTORED, restores);
        see(simulation, SEEN_RESTORED_AFTER_PREEMPTION, restores && before->has_started);
        see(simulation, SEEN_RESTORED_BESIDE_SHARED_PAGES,
            restores && client->sequence->table.shared > 0);
    }
    if (is_running(before) && !is_running(client->sequence)) {
        int steps = simulation->step_count - client->admitted_at;
        assert(steps * (1 + simulation->options.speculation.most) >= PAGE_TOKENS);
        client->preempted = true;
        bool scoring = before->prompt_logprobs != STEP_NO_LOGPROBS && before->next_score > 0;
        see(simulation, SEEN_PREEMPTED_IN_PROMPT, is_in_prompt(before));
        see(simulation, SEEN_PREEMPTED_WHILE_SCORING, is_in_prompt(before) && scoring);
        see(simulation, SEEN_PREEMPTED_WITH_TOKEN_IN_FLIGHT, before->pending > 0);
        see(simulation, SEEN_PREEMPTED_IN_REPLAY,
            !is_in_prompt(before) && before->planned < before->length - 1);
    }
}

/* The sequence's run in the step, or NULL. */
static const StepSequence *run_of(const Step *step, const Sequence *sequence)
{
    for (int i = 0; i < step->counts.sequences; i++) {
        if (step_sequences(step)[i].slot == sequence->slot) {
            return &step_sequences(step)[i];
        }
    }
    return NULL;
}

static void check_run(Simulation *simulation, const Client *client, const Step *step)
{
    const Sequence *sequence = client->sequence;
    const StepSequence *run = run_of(step, sequence);
    bool generated = run->first_row < step->counts.generated_rows;
    int first = step_rows(step)[run->first_row].position;
    int end = first + run->row_count;
    for (int position = first; position < end; position++) {
        assert(generated == (position >= client->length || client->generated[position]));
    }
    assert(generated || end % PAGE_TOKENS == 0 || !is_at_prompt_row(sequence));
    assert(!generated || !simulation->holding);
    assert(first / PAGE_TOKENS >= client->before.table.shared);
    bool has_drafts = end > sequence->planned;
    see(simulation, SEEN_DRAFTS_AFTER_REPLAY, has_drafts && sequence->planned > first + 1);
    see(simulation, SEEN_DRAFTS_ACROSS_PAGES,
        has_drafts && first / PAGE_TOKENS < (end - 1) / PAGE_TOKENS);
    see(simulation, SEEN_DRAFTS_BESIDE_PROMPT,
        has_drafts && step->counts.rows > step->counts.generated_rows);
    see(simulation, SEEN_LONG_GENERATED_RUN, generated && run->row_count == STEP_MAX_GENERATED_RUN);
    see(simulation, SEEN_REPLAY_OF_EARLIER_RESPONSE, generated && first < sequence->prompt_length);
    see(simulation, SEEN_RESUMED_AFTER_PREEMPTION,
        first > 0 && client->before.has_started && !is_running(&client->before));
}

/* Another request has whole pages of its prompt yet to share with this one. */
static bool waits_for_prefix(const Simulation *simulation, const Client *client)
{
    for (int i = 0; i < simulation->client_count; i++) {
        const Client *other = &simulation->clients[i];
        if (other == client || !other->sequence || !is_running(other->sequence)) {
            continue;
        }
        int pages =
            MIN(common_tokens(client, other), (int)other->request.prompt_length) / PAGE_TOKENS;
        if (pages > other->before.table.shared) {
            return !simulation->options.cache.disabled;
        }
    }
    return false;
}

/* ---- A sequence that had rows to compute and got none must have a reason ---- */

/* The fewest that may have been there for the taking while the step was planned. */
static int free_pages(const Simulation *simulation, StepCounts step)
{
    const CacheOptions *cache = &simulation->options.cache;
    const Tiers *tiers = tiers_of(simulation);
    /* Copies, and pages that turned out to be cached already, were let go after the planning. */
    int let_go = step.copies + DIVIDE_UP(step.rows - step.generated_rows, PAGE_TOKENS) * 2 *
                                   simulation->workload->chats;
    int kept = tiers_have_ram(tiers) ? 2 * cache->snapshot_pages : 0;
    bool has_work = step.rows + step.copies > 0 || simulation->tower_took_turn;
    return simulation->tiers_held_pool && has_work
               ? 0
               : cache_available_pages(&tiers->device) - let_go - kept;
}

/* RAM could take it at once, by evicting what the disk has not got yet. */
static bool offer_waits_for_disk(const Tiers *tiers)
{
    if (tiers->offer_count == 0 || tiers_spills_pending(tiers) > tiers->offer_count) {
        return false;
    }
    int pages = DIVIDE_UP(tiers->offers[tiers->first_offer].checkpoint->end, PAGE_TOKENS);
    return pages + tiers->ram->options.snapshot_pages <= cache_available_pages(tiers->ram);
}

static void check_stream_excuse(Simulation *simulation, const Client *client, StepCounts step)
{
    bool no_rows =
        simulation->holding || step.generated_rows == simulation->options.limits.generated_rows;
    /* A start draws a new turn, also one that follows a preemption in the same planning. */
    bool has_just_resumed = client->sequence->turn != client->before.turn && step.rows > 0;
    assert(no_rows || has_just_resumed || free_pages(simulation, step) <= 0);
    assert(no_rows || has_just_resumed || !offer_waits_for_disk(tiers_of(simulation)));
    see(simulation, SEEN_YOUNGEST_WAITS_FOR_PAGE, !no_rows && !has_just_resumed);
}

static bool is_full(const Simulation *simulation, StepCounts step)
{
    StepCounts limits = simulation->options.limits;
    return simulation->tower_took_turn ||
           MIN(limits.rows - step.rows, limits.samples - step.samples) < PAGE_TOKENS;
}

static bool waits_for_tiers(Simulation *simulation, const Claim *claim)
{
    int couriers[ERRAND_KINDS] = {0};
    const Tiers *tiers = tiers_of(simulation);
    for (int i = 0; i < tiers->courier_count; i++) {
        couriers[tiers->couriers[i].errand.kind] += tiers->couriers[i].state != COURIER_IDLE;
    }
    bool wants_to_read = claim->found.rows > 0;
    see(simulation, SEEN_WAITS_FOR_RAM, wants_to_read && couriers[ERRAND_READ] == 0);
    see(simulation, SEEN_DISK_ASKED_AGAIN, claim->courier && claim->attempts > 1);
    return claim->courier || wants_to_read || couriers[ERRAND_FETCH] > 0 ||
           couriers[ERRAND_FIND] == TIERS_MAX_FINDS;
}

/* For the head of the queue. */
static void check_queue_excuse(Simulation *simulation, const Client *client, StepCounts step,
                               int prompts)
{
    const Sequence *sequence = client->sequence;
    int running = scheduler_statistics(simulation->engine.scheduler).running;
    int pages_needed = DIVIDE_UP(sequence->length, PAGE_TOKENS) + 2 +
                       simulation->options.cache.snapshot_pages + 2 * running;
    bool pool_is_used =
        running + step.copies + step.rows > 0 || tiers_hold_pool(tiers_of(simulation));
    bool no_room = pool_is_used && free_pages(simulation, step) < pages_needed;
    bool no_lane = prompts > 0 && (is_full(simulation, step) || step.generated_rows > 0);
    if (!no_room && !no_lane && running < simulation->options.limits.sequences &&
        sequence->pending == 0 && !waits_for_tiers(simulation, &sequence->claim)) {
        assert(waits_for_prefix(simulation, client));
        see(simulation, SEEN_WAITS_FOR_PREFIX, true);
    }
}

/* Beside streams, prompts wait only until the steps that they last had are paid for. */
static void check_prompts_get_their_turn(Simulation *simulation, StepCounts step, int prompts)
{
    double now = simulation->engine.now;
    if (prompts == 0 || step.rows > step.generated_rows || is_full(simulation, step)) {
        simulation->withheld_since = now;
        return;
    }
    double share = simulation->options.fairness.prefill_share;
    assert(step.generated_rows > 0);
    assert(now - simulation->withheld_since <=
           4 * simulation->longest_step / (share ? share : 0.4));
    see(simulation, SEEN_PROMPTS_WITHHELD, true);
}

static void check_running(Simulation *simulation, Client *client, const Step *step)
{
    const Sequence *sequence = client->sequence;
    if (run_of(step, sequence)) {
        assert(!sequence_is_restoring(sequence));
        check_run(simulation, client, step);
    } else if (sequence_is_paused(sequence)) {
        assert(simulation->options.cache.ram_pages > 0);
    } else if (is_at_prompt_row(sequence)) {
        assert(scheduler_awaits_image(simulation->engine.scheduler, sequence) ||
               is_full(simulation, step->counts) || step->counts.generated_rows > 0);
        see(simulation, SEEN_PROMPT_PASSED,
            step->counts.rows > step->counts.generated_rows && client == simulation->clients);
    } else if (sequence->planned < sequence_ready_rows(sequence)) {
        check_stream_excuse(simulation, client, step->counts);
    }
}

void simulation_check_plan(Simulation *simulation, const Step *step)
{
    see(simulation, SEEN_STEP_OF_COPIES_ALONE, step->counts.copies > 0 && step->counts.rows == 0);
    const Client *head = NULL;
    int prompts = step->counts.rows > step->counts.generated_rows || step->piece.stages > 0;
    for (int i = 0; i < simulation->client_count; i++) {
        Client *client = &simulation->clients[i];
        const Sequence *sequence = client->sequence;
        if (!sequence) {
            continue;
        }
        if (sequence->has_started && !client->before.has_started) {
            check_first_start(simulation, client);
            check_nothing_is_lost(simulation, client);
            see(simulation, SEEN_QUEUE_PASSED, head && !simulation->has_priorities);
        }
        check_preemption(simulation, client);
        if (is_running(sequence)) {
            check_running(simulation, client, step);
            prompts += is_at_prompt_row(sequence) && !sequence_is_paused(sequence) &&
                       !run_of(step, sequence) &&
                       !scheduler_awaits_image(simulation->engine.scheduler, sequence);
        } else if (!head || sequence_precedes(sequence, head->sequence)) {
            head = client;
        }
    }
    if (head) {
        check_queue_excuse(simulation, head, step->counts, prompts);
    }
    check_prompts_get_their_turn(simulation, step->counts, prompts);
}
