/* A replica's thread: it takes news, plans steps, and passes on what they bring. */
#include "base/clock.h"
#include "engine/engine_internal.h"

#define POLL_SECONDS 0.05 /* while something waits that has a deadline */
/* While a request that has moved here waits for its checkpoint to reach RAM, and for how long. */
#define MOVE_POLL_SECONDS 0.002
#define MOVE_SECONDS 10.0

/* Also tells the scheduler the time. */
static void begin_activity(Replica *replica, const char *what)
{
    double now = clock_seconds();
    scheduler_set_time(replica->scheduler, now);
    atomic_store_explicit(&replica->active_since, now, memory_order_relaxed);
    atomic_store_explicit(&replica->activity, what, memory_order_release);
}

/* ---- What replicas share ---- */

static void lock_ram(Replica *replica)
{
    if (replica->engine->shares_ram) {
        pthread_mutex_lock(&replica->engine->ram_lock);
    }
}

static void unlock_ram(Replica *replica)
{
    Engine *engine = replica->engine;
    if (engine->backing) {
        int filled = engine->ram.pool.used_count + engine->ram.pool.idle_count;
        atomic_store_explicit(&engine->ram_pages, filled, memory_order_relaxed);
    }
    if (engine->shares_ram) {
        pthread_mutex_unlock(&engine->ram_lock);
    }
}

static void resume_pinning(Replica *replica)
{
    if (replica->has_paused_pinner) {
        pinner_resume(replica->engine->backing->pinner);
        replica->has_paused_pinner = false;
    }
}

/* The next turn may be sent before its checkpoint is even saved, so this comes before any event. */
static void warn_of_spills(Replica *replica)
{
    if (replica->engine->shares_ram) {
        double now = scheduler_tiers(replica->scheduler)->now;
        replica->unspilled_since = MIN(scheduler_unspilled_since(replica->scheduler), now);
    }
}

static void tell_of_spills(Replica *replica)
{
    if (replica->engine->shares_ram) {
        replica->unspilled_since = scheduler_unspilled_since(replica->scheduler);
    }
}

static bool is_handed_over(const Engine *engine, Handover handover)
{
    for (int i = 0; i < engine->replica_count; i++) {
        if ((handover.replicas >> i & 1) && engine->replicas[i].unspilled_since <= handover.since) {
            return false;
        }
    }
    return true;
}

/* With the lock held. */
static void check_movers(Replica *replica)
{
    double now = scheduler_tiers(replica->scheduler)->now;
    replica->has_movers = false;
    for (int i = 0; i < replica->ticket_count; i++) {
        Ticket *ticket = &replica->tickets[i];
        if (ticket->id != 0 && ticket->handover.replicas != 0) {
            bool waits = now < ticket->handover.since + MOVE_SECONDS &&
                         !is_handed_over(replica->engine, ticket->handover);
            ticket->sequence->awaits_replica = waits;
            ticket->handover = waits ? ticket->handover : (Handover){0};
            replica->has_movers = replica->has_movers || waits;
        }
    }
}

/* ---- News ---- */

/* With the lock held. */
static void collect_news(Replica *replica)
{
    while (!STAILQ_EMPTY(&replica->arrivals)) {
        lock_ram(replica);
        scheduler_add(replica->scheduler, STAILQ_FIRST(&replica->arrivals)->sequence);
        unlock_ram(replica);
        STAILQ_REMOVE_HEAD(&replica->arrivals, link);
    }
    if (replica->has_movers) {
        check_movers(replica);
    }
    bool end_all = replica->state != ENGINE_RUNNING;
    if (replica->has_cancels || end_all) {
        for (int i = 0; i < replica->ticket_count; i++) {
            const Ticket *ticket = &replica->tickets[i];
            if (ticket->id != 0 && (ticket->cancelled || end_all)) {
                replica->ending[replica->ending_count++] = ticket->sequence;
            }
        }
    }
    scheduler_hold_decoding(replica->scheduler, replica->hold_decoding);
    replica->has_cancels = false;
    replica->has_news = false;
}

static void end_collected(Replica *replica, FinishReason reason, const Error *error)
{
    for (int i = 0; i < replica->ending_count; i++) {
        scheduler_end(replica->scheduler, replica->ending[i], reason, error);
    }
    replica->ending_count = 0;
}

/* With the lock held, when the thread has nothing to do. */
static void note_if_idle(Replica *replica)
{
    replica->statistics = scheduler_statistics(replica->scheduler);
    bool has_work = replica->statistics.running + replica->statistics.waiting > 0 ||
                    tiers_hold_pool(scheduler_tiers(replica->scheduler));
    if (!has_work || replica->state == ENGINE_FAILED) {
        replica->idle = true;
        pthread_cond_broadcast(&replica->became_idle);
    }
}

/* With the lock held. An errand that is late brings no news, nor does room that another replica
 * makes in RAM, nor an image that another has decoded. So the scheduler is asked again. */
static void await_news(Replica *replica)
{
    note_if_idle(replica);
    begin_activity(replica, NULL);
    bool polls = replica->storage || replica->cutter;
    if (polls && (!replica->idle || replica->state == ENGINE_CLOSING)) {
        double seconds = replica->has_movers ? MOVE_POLL_SECONDS : POLL_SECONDS;
        struct timespec deadline = clock_deadline(CLOCK_MONOTONIC, seconds);
        pthread_cond_clockwait(&replica->wake, &replica->lock, CLOCK_MONOTONIC, &deadline);
    } else {
        pthread_cond_wait(&replica->wake, &replica->lock);
    }
}

/* Unless it returns ENGINE_RUNNING, every request has ended. */
static EngineState take_news(Replica *replica, bool wait)
{
    pthread_mutex_lock(&replica->lock);
    if (wait && !replica->has_news) {
        await_news(replica);
    }
    begin_activity(replica, "planning a step");
    collect_news(replica);
    replica->statistics = scheduler_statistics(replica->scheduler);
    EngineState state = replica->state;
    pthread_mutex_unlock(&replica->lock);
    if (state == ENGINE_FAILED) {
        end_collected(replica, FINISH_ERROR, &replica->failure);
    } else {
        end_collected(replica, FINISH_CANCELLED, NULL);
    }
    return state;
}

/* ---- Steps and errands ---- */

/* For a step that has just become the oldest in flight. */
static void post_masks(Replica *replica)
{
    Device *device = replica->options.device;
    begin_activity(replica, "computing the masks of grammars");
    if (scheduler_write_masks(replica->scheduler, device)) {
        device->methods->post_masks(device);
        resume_pinning(replica);
    }
}

static bool start_step(Replica *replica, const Step *step, Error *error)
{
    if (scheduler_steps_in_flight(replica->scheduler) == 1) {
        post_masks(replica);
    } else if (step->counts.masks > 0 && replica->storage) {
        begin_activity(replica, "waiting for RAM to be pinned");
        pinner_pause(replica->engine->backing->pinner); /* until they are posted */
        replica->has_paused_pinner = true;
    }
    begin_activity(replica, "having the device run a step");
    return replica->options.device->methods->submit(replica->options.device, step, error);
}

static bool finish_step(Replica *replica, Error *error)
{
    Device *device = replica->options.device;
    StepResult result;
    begin_activity(replica, "waiting for the device to finish a step");
    if (!device->methods->wait(device, &result, error)) {
        return false;
    }
    begin_activity(replica, "passing on a step's tokens");
    const EngineObserver *observer = &replica->options.observer;
    if (observer->step) {
        StepReport report = scheduler_report(replica->scheduler, &result);
        report.replica = replica->index;
        observer->step(observer->context, &report);
    }
    warn_of_spills(replica);
    scheduler_commit(replica->scheduler, &result);
    if (scheduler_steps_in_flight(replica->scheduler) > 0) {
        post_masks(replica);
    }
    return true;
}

static bool finish_errands(Replica *replica, Error *error)
{
    Errand *errand = NULL;
    while (replica->storage) {
        if (!storage_collect(replica->storage, &errand, error)) {
            return false;
        }
        if (!errand) {
            break;
        }
        lock_ram(replica);
        scheduler_finish_errand(replica->scheduler, errand);
        unlock_ram(replica);
    }
    return true;
}

static void end_undecodable(Replica *replica)
{
    Error error;
    PromptImage *failed = replica->cutter ? cutter_take_failure(replica->cutter, &error) : NULL;
    if (failed) {
        scheduler_fail_image(replica->scheduler, failed, &error);
        prompt_image_release(failed);
    }
}

/* Keeps the device as far ahead as it can go, and waits for a result only when no further step can
 * be planned. Returns false if the device fails. */
static bool take_turn(Replica *replica, bool *nothing_to_do, Error *error)
{
    Scheduler *scheduler = replica->scheduler;
    if (!finish_errands(replica, error)) {
        return false;
    }
    end_undecodable(replica);
    lock_ram(replica);
    const Step *step = scheduler_plan(scheduler);
    unlock_ram(replica);
    PromptImage *needed = scheduler_image_to_cut(scheduler);
    if (needed) {
        cutter_offer(replica->cutter, needed);
    }
    tell_of_spills(replica);
    for (Errand *errand = NULL; (errand = scheduler_next_errand(scheduler));) {
        storage_start(replica->storage, errand);
    }
    warnings_update(&replica->warnings, scheduler_statistics(scheduler), &replica->options.log);
    *nothing_to_do = scheduler_steps_in_flight(scheduler) == 0;
    return step ? start_step(replica, step, error) : *nothing_to_do || finish_step(replica, error);
}

/* ---- The end ---- */

static bool owes_disk(Replica *replica)
{
    lock_ram(replica);
    bool owes = tiers_owe_disk(scheduler_tiers(replica->scheduler));
    unlock_ram(replica);
    return owes;
}

static bool wind_down(Replica *replica, Error *error)
{
    double deadline = clock_seconds() + ENGINE_FLUSH_SECONDS;
    lock_ram(replica);
    scheduler_flush(replica->scheduler);
    unlock_ram(replica);
    bool nothing_to_do = false;
    bool owes = false;
    /* The first turn saves what was waiting for room, which the tiers know nothing of yet. */
    do {
        take_news(replica, nothing_to_do);
        if (!take_turn(replica, &nothing_to_do, error)) {
            return false;
        }
        owes = owes_disk(replica);
    } while (scheduler_steps_in_flight(replica->scheduler) > 0 ||
             (owes && clock_seconds() < deadline));
    if (owes) {
        log_line(&replica->options.log, LOG_WARNING,
                 "some checkpoints are lost, as --cache-dir did not take them within %d s",
                 ENGINE_FLUSH_SECONDS);
    }
    return true;
}

/* Returns false if the device fails; true on closing, or when another replica's has failed. */
static bool run_steps(Replica *replica, Error *error)
{
    bool nothing_to_do = true;
    EngineState state = ENGINE_RUNNING;
    while ((state = take_news(replica, nothing_to_do)) == ENGINE_RUNNING) {
        if (!take_turn(replica, &nothing_to_do, error)) {
            return false;
        }
    }
    return state == ENGINE_FAILED || wind_down(replica, error);
}

static void fail(Replica *replica, Error *error)
{
    error->kind = ERROR_SYSTEM;
    error->field[0] = '\0';
    error_prefix(error, "the engine has failed");
    Engine *engine = replica->engine;
    for (int i = 0; i < engine->replica_count; i++) {
        replica_stop(&engine->replicas[i], ENGINE_FAILED, error);
    }
    pthread_mutex_lock(&replica->lock);
    replica->state = ENGINE_FAILED; /* even if it was closing */
    replica->failure = *error;
    collect_news(replica);
    pthread_mutex_unlock(&replica->lock);

    log_line(&replica->options.log, LOG_ERROR, "%s", error->message);
    end_collected(replica, FINISH_ERROR, error);
}

void *replica_main(void *context)
{
    Replica *replica = context;
    pthread_setname_np(pthread_self(), "nybble-engine");
    Error error = {0};
    if (!run_steps(replica, &error)) {
        fail(replica, &error);
    }
    resume_pinning(replica); /* a failure may leave it paused, and other threads waiting */
    const EngineObserver *observer = &replica->options.observer;
    bool is_last = --replica->engine->threads_left == 0;
    if (is_last && observer->failed && !engine_healthy(replica->engine, &error)) {
        observer->failed(observer->context, &error);
    }
    pthread_mutex_lock(&replica->lock);
    note_if_idle(replica);
    pthread_mutex_unlock(&replica->lock);
    return NULL;
}
