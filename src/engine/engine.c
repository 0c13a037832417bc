/* Opening and closing an engine, and what other threads ask of it. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/engine_internal.h"

static_assert((int)ENGINE_MAX_REPLICAS <= (int)ROUTER_MAX_REPLICAS, "a mark names any replica");
static_assert(ENGINE_MAX_REPLICAS <= 64, "a Handover has a bit for each");

/* ---- Opening and closing ---- */

static bool open_ram(Engine *engine, const EngineOptions *options, Error *error)
{
    pthread_mutex_init(&engine->ram_lock, NULL);
    tiers_init_ram(&engine->ram, &options->cache);
    if (engine->ram.options.disabled) {
        return true;
    }
    BackingOptions backing = {
        .device = options->device,
        .page_bytes = options->places.page_bytes,
        .ram_pages = options->cache.ram_pages,
        .disk = options->disk,
        .log = options->log,
    };
    engine->backing = backing_open(&backing, error);
    return engine->backing != NULL;
}

static Router *make_router(const Engine *engine, const EngineOptions *options, int count)
{
    RouterOptions router = {.replicas = count, .shares_ram = engine->shares_ram};
    for (int i = 0; !options->cache.disabled && i < count; i++) {
        router.pages += options[i].cache.page_count;
    }
    return router_new(&router);
}

Engine *engine_open_replicas(const EngineOptions *options, int count, Error *error)
{
    assert(count >= 1 && count <= ENGINE_MAX_REPLICAS);
    Engine *engine = memory_new(1, sizeof *engine);
    engine->replicas = memory_new(count, sizeof *engine->replicas);
    engine->threads_left = count;
    pthread_mutex_init(&engine->routing, NULL);
    bool ok = open_ram(engine, options, error);
    engine->shares_ram = engine->backing && count > 1;
    engine->router = count > 1 ? make_router(engine, options, count) : NULL;
    for (int i = 0; ok && i < count; i++) {
        assert(digest_equal(&options[i].cache.identity, &options->cache.identity) &&
               options[i].rules.max_model_len == options->rules.max_model_len);
        Replica *replica = &engine->replicas[engine->replica_count++];
        replica->engine = engine;
        replica->index = i;
        replica->options = options[i];
        ok = replica_open(replica, error);
    }
    if (!ok) {
        engine_close(engine);
        return NULL;
    }
    return engine;
}

Engine *engine_open(const EngineOptions *options, Error *error)
{
    return engine_open_replicas(options, 1, error);
}

/* They write to the disk side by side, so that one deadline serves all. */
static void end_threads(Engine *engine)
{
    for (int i = 0; i < engine->replica_count; i++) {
        replica_stop(&engine->replicas[i], ENGINE_CLOSING, NULL);
    }
    for (int i = 0; i < engine->replica_count; i++) {
        if (engine->replicas[i].has_thread) {
            pthread_join(engine->replicas[i].thread, NULL);
        }
    }
}

bool engine_close(Engine *engine)
{
    if (!engine) {
        return true;
    }
    end_threads(engine);
    bool has_ended = true;
    for (int i = 0; i < engine->replica_count; i++) {
        has_ended = replica_free(&engine->replicas[i]) && has_ended;
    }
    backing_close(engine->backing, !has_ended);
    if (has_ended) {
        cache_free(&engine->ram);
    }
    router_free(engine->router);
    pthread_mutex_destroy(&engine->ram_lock);
    pthread_mutex_destroy(&engine->routing);
    free(engine->replicas);
    free(engine);
    return has_ended;
}

const RequestRules *engine_rules(const Engine *engine)
{
    return &engine->replicas->options.rules;
}

int engine_replica_count(const Engine *engine)
{
    return engine->replica_count;
}

/* ---- Requests ---- */

/* Its prefix may have moved just before it, as with the choices of one call, and not yet be where
 * the router has it. */
static Handover handover_for(Engine *engine, const Sequence *sequence, Placement placement)
{
    if (!engine->shares_ram || placement.home == ROUTER_NO_REPLICA) {
        return (Handover){0};
    }
    Replica *home = &engine->replicas[placement.home];
    Handover handover = replica_handover(home, &sequence->chain, placement.pages);
    if (placement.replica != placement.home) {
        handover.replicas |= (uint64_t)1 << placement.home;
        handover.since = clock_seconds();
    }
    return handover;
}

static RequestId route(Engine *engine, Sequence *sequence, bool has_seed, Error *error)
{
    RoutedPrompt prompt = {&sequence->chain, sequence->prompt_length,
                           sequence->boundaries[BOUNDARY_INSTRUCTIONS]};
    ReplicaLoad loads[ENGINE_MAX_REPLICAS];
    pthread_mutex_lock(&engine->routing);
    for (int i = 0; i < engine->replica_count; i++) {
        loads[i] = replica_load(&engine->replicas[i], sequence);
    }
    Placement placement = router_place(engine->router, prompt, loads);
    Handover handover = handover_for(engine, sequence, placement);
    Replica *replica = &engine->replicas[placement.replica];
    RequestId id = replica_submit(replica, sequence, has_seed, handover, error);
    pthread_mutex_unlock(&engine->routing);
    return id;
}

RequestId engine_submit(Engine *engine, const Request *request, Listener listener, Error *error)
{
    Replica *first = engine->replicas;
    if (!request_check(request, &first->options.rules, error)) {
        return 0;
    }
    Sequence *sequence = sequence_new(request, &first->options.rules, listener);
    if (!first->options.cache.disabled) {
        sequence_hash_prompt(sequence, first->options.cache.identity, request->cache_salt);
    }
    sequence_prepare_drafts(sequence, &first->options.speculation);
    RequestId id = engine->router
                       ? route(engine, sequence, request->has_seed, error)
                       : replica_submit(first, sequence, request->has_seed, (Handover){0}, error);
    if (id == 0) {
        sequence_free(sequence);
    }
    return id;
}

int engine_replica_of(const Engine *engine, RequestId id)
{
    return (int)(id % engine->replica_count);
}

void engine_cancel(Engine *engine, RequestId id)
{
    Replica *replica = &engine->replicas[engine_replica_of(engine, id)];
    Ticket *ticket = replica_ticket(replica, id);
    pthread_mutex_lock(&replica->lock);
    if (id != 0 && ticket->id == id) {
        ticket->cancelled = true;
        replica_unload(ticket);
        replica->has_cancels = true;
        replica_announce(replica);
    }
    pthread_mutex_unlock(&replica->lock);
}

bool engine_request_state(Engine *engine, RequestId id, RequestState *state)
{
    Replica *replica = &engine->replicas[engine_replica_of(engine, id)];
    const Ticket *ticket = replica_ticket(replica, id);
    pthread_mutex_lock(&replica->lock);
    bool is_alive = id != 0 && ticket->id == id;
    if (is_alive) {
        *state = ticket->sequence->state;
    }
    pthread_mutex_unlock(&replica->lock);
    return is_alive;
}

/* ---- Looking in ---- */

bool engine_healthy(Engine *engine, Error *error)
{
    bool healthy = true;
    for (int i = 0; healthy && i < engine->replica_count; i++) {
        Replica *replica = &engine->replicas[i];
        pthread_mutex_lock(&replica->lock);
        healthy = replica->state != ENGINE_FAILED;
        if (!healthy) {
            *error = replica->failure;
        }
        pthread_mutex_unlock(&replica->lock);
    }
    return healthy;
}

EngineStatistics engine_replica_statistics(Engine *engine, int index)
{
    Replica *replica = &engine->replicas[index];
    pthread_mutex_lock(&replica->lock);
    EngineStatistics statistics = replica->statistics;
    pthread_mutex_unlock(&replica->lock);
    statistics.ram_pages = engine->ram_pages;
    return statistics;
}

static void add_statistics(EngineStatistics *sum, EngineStatistics more)
{
    sum->steps += more.steps;
    sum->generated_rows += more.generated_rows;
    sum->prompt_rows += more.prompt_rows;
    sum->preemptions += more.preemptions;
    sum->encoded_images += more.encoded_images;
    sum->drafted_runs += more.drafted_runs;
    sum->drafts += more.drafts;
    for (int i = 0; i < STEP_MAX_DRAFTS; i++) {
        sum->accepted_drafts[i] += more.accepted_drafts[i];
    }
    sum->running += more.running;
    sum->waiting += more.waiting;
    sum->used_pages += more.used_pages;
    sum->idle_pages += more.idle_pages;
    sum->contended_prefill_seconds += more.contended_prefill_seconds;
    sum->contended_decode_seconds += more.contended_decode_seconds;
    sum->tiers.restores += more.tiers.restores;
    sum->tiers.restored_blocks += more.tiers.restored_blocks;
    sum->tiers.restore_seconds += more.tiers.restore_seconds;
    sum->tiers.disk_reads += more.tiers.disk_reads;
    sum->tiers.disk_writes += more.tiers.disk_writes;
    sum->tiers.disk_timeouts += more.tiers.disk_timeouts;
    sum->tiers.dropped += more.tiers.dropped;
}

EngineStatistics engine_statistics(Engine *engine)
{
    EngineStatistics sum = engine_replica_statistics(engine, 0);
    for (int i = 1; i < engine->replica_count; i++) {
        add_statistics(&sum, engine_replica_statistics(engine, i));
    }
    return sum;
}

void engine_count_states(Engine *engine, int index, int counts[REQUEST_STATE_COUNT])
{
    Replica *replica = &engine->replicas[index];
    memset(counts, 0, REQUEST_STATE_COUNT * sizeof *counts);
    pthread_mutex_lock(&replica->lock);
    for (int i = 0; i < replica->ticket_count; i++) {
        if (replica->tickets[i].id != 0) {
            counts[replica->tickets[i].sequence->state]++;
        }
    }
    pthread_mutex_unlock(&replica->lock);
}

EngineActivity engine_activity(Engine *engine)
{
    EngineActivity longest = {0};
    for (int i = 0; i < engine->replica_count; i++) {
        const char *what = engine->replicas[i].activity;
        double since = engine->replicas[i].active_since;
        if (what && (!longest.what || since < longest.since)) {
            longest = (EngineActivity){what, since, i};
        }
    }
    return longest;
}

/* ---- For benchmarks ---- */

void engine_hold_decoding(Engine *engine, bool hold)
{
    for (int i = 0; i < engine->replica_count; i++) {
        Replica *replica = &engine->replicas[i];
        pthread_mutex_lock(&replica->lock);
        replica->hold_decoding = hold;
        replica_announce(replica);
        pthread_mutex_unlock(&replica->lock);
    }
}

/* Returns how many requests they have ever had. */
static uint64_t await_each_idle(Engine *engine)
{
    uint64_t submitted = 0;
    for (int i = 0; i < engine->replica_count; i++) {
        Replica *replica = &engine->replicas[i];
        pthread_mutex_lock(&replica->lock);
        while (!replica->idle) {
            pthread_cond_wait(&replica->became_idle, &replica->lock);
        }
        submitted += replica->submitted;
        pthread_mutex_unlock(&replica->lock);
    }
    return submitted;
}

/* One replica's listener may submit to another that was idle a moment ago. */
void engine_wait_idle(Engine *engine)
{
    uint64_t before = 0;
    uint64_t submitted = await_each_idle(engine);
    while (submitted != before) {
        before = submitted;
        submitted = await_each_idle(engine);
    }
}
