/* One replica's life, and its tickets. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/memory.h"
#include "engine/engine_internal.h"
#include "engine/pacer.h"

void replica_announce(Replica *replica)
{
    replica->has_news = true;
    pthread_cond_signal(&replica->wake);
}

/* ---- Opening and closing ---- */

static void on_errand_finished(void *context)
{
    Replica *replica = context;
    pthread_mutex_lock(&replica->lock);
    replica_announce(replica);
    pthread_mutex_unlock(&replica->lock);
}

static bool open_storage(Replica *replica, Error *error)
{
    const EngineOptions *options = &replica->options;
    if (!replica->engine->backing) {
        return true;
    }
    StorageOptions storage = {
        .device = options->device,
        .places = options->places,
        .backing = replica->engine->backing,
        .max_blocks =
            DIVIDE_UP(options->limits.positions, PAGE_TOKENS) + options->cache.snapshot_pages,
        .wake = on_errand_finished,
        .context = replica,
    };
    replica->storage = storage_open(&storage, error);
    return replica->storage != NULL;
}

static bool open_cutter(Replica *replica, Error *error)
{
    if (replica->options.rules.images.max_tokens == 0) {
        return true;
    }
    replica->cutter = cutter_open(on_errand_finished, replica, error);
    return replica->cutter != NULL;
}

static bool start_thread(Replica *replica, Error *error)
{
    errno = pthread_create(&replica->thread, NULL, replica_main, replica);
    replica->has_thread = errno == 0;
    return replica->has_thread || error_errno(error, "cannot start the engine's thread");
}

static void make_tickets(Replica *replica)
{
    replica->ticket_count = replica->options.limits.sequences + ENGINE_MAX_WAITING;
    replica->tickets = memory_new(replica->ticket_count, sizeof *replica->tickets);
    replica->ending = memory_new(replica->ticket_count, sizeof *replica->ending);
    STAILQ_INIT(&replica->arrivals);
    STAILQ_INIT(&replica->free_tickets);
    for (int i = 0; i < replica->ticket_count; i++) {
        replica->tickets[i].replica = replica;
        STAILQ_INSERT_TAIL(&replica->free_tickets, &replica->tickets[i], link);
    }
}

bool replica_open(Replica *replica, Error *error)
{
    const EngineOptions *options = &replica->options;
    assert((int64_t)options->cache.page_count * PAGE_TOKENS >= options->rules.max_model_len);
    pthread_mutex_init(&replica->lock, NULL);
    pthread_cond_init(&replica->wake, NULL);
    pthread_cond_init(&replica->became_idle, NULL);
    replica->idle = true;
    replica->unspilled_since = INFINITY;
    make_tickets(replica);
    uint64_t *seed = &replica->seeds.seed;
    if (getrandom(seed, sizeof *seed, 0) != sizeof *seed) {
        return error_errno(error, "cannot get a random seed");
    }
    replica->scheduler = scheduler_new(&(SchedulerOptions){
        .limits = options->limits,
        .cache = options->cache,
        .ram = &replica->engine->ram,
        .fairness = options->fairness,
        .speculation = options->speculation,
        .images = options->rules.images,
        .steps_in_flight = options->device->steps_in_flight,
        .least_prompt_rows = options->device->kind == DEVICE_CUDA ? PACER_GPU_ROWS : 0,
        .last_request = random_next(&replica->seeds) >> 2,
    });
    return open_storage(replica, error) && open_cutter(replica, error) &&
           start_thread(replica, error);
}

void replica_stop(Replica *replica, EngineState state, const Error *failure)
{
    pthread_mutex_lock(&replica->lock);
    if (replica->state == ENGINE_RUNNING) {
        replica->state = state;
        replica->failure = failure ? *failure : (Error){0};
        replica_announce(replica);
    }
    pthread_mutex_unlock(&replica->lock);
}

/* The errand of a thread that is stuck belongs to the scheduler. */
bool replica_free(Replica *replica)
{
    cutter_close(replica->cutter);
    bool has_ended = storage_close(replica->storage, 1);
    if (has_ended && replica->scheduler) {
        scheduler_free(replica->scheduler);
    }
    pthread_cond_destroy(&replica->became_idle);
    pthread_cond_destroy(&replica->wake);
    pthread_mutex_destroy(&replica->lock);
    free(replica->ending);
    free(replica->tickets);
    return has_ended;
}

/* ---- Tickets ---- */

static int prompt_pages(const Sequence *sequence)
{
    return DIVIDE_UP(sequence->prompt_length, PAGE_TOKENS);
}

ReplicaLoad replica_load(Replica *replica, const Sequence *newcomer)
{
    const EngineOptions *options = &replica->options;
    pthread_mutex_lock(&replica->lock);
    ReplicaLoad load = {.requests = replica->open_requests};
    int64_t pages = replica->open_pages + prompt_pages(newcomer);
    bool is_full = STAILQ_EMPTY(&replica->free_tickets);
    pthread_mutex_unlock(&replica->lock);
    if (is_full) {
        load.welcome = WELCOME_REFUSED;
    } else if (load.requests >= options->limits.sequences || pages > options->cache.page_count) {
        load.welcome = WELCOME_QUEUES;
    }
    return load;
}

void replica_unload(Ticket *ticket)
{
    if (ticket->is_load) {
        ticket->is_load = false;
        ticket->replica->open_requests--;
        ticket->replica->open_pages -= prompt_pages(ticket->sequence);
    }
}

/* A sequence that waits for a handover has not started, so its keys stand still. */
Handover replica_handover(Replica *replica, const Chain *chain, int pages)
{
    Handover all = {0};
    pthread_mutex_lock(&replica->lock);
    for (int i = 0; replica->has_movers && i < replica->ticket_count; i++) {
        const Ticket *ticket = &replica->tickets[i];
        if (ticket->id != 0 && ticket->handover.replicas != 0 &&
            chain_common_pages(chain, &ticket->sequence->chain) >= pages) {
            all.replicas |= ticket->handover.replicas;
            all.since = MAX(all.since, ticket->handover.since);
        }
    }
    pthread_mutex_unlock(&replica->lock);
    return all;
}

/* With the lock held. The router comes to a full replica only if all are full. */
static bool has_room(const Replica *replica, Error *error)
{
    if (replica->state == ENGINE_FAILED) {
        *error = replica->failure;
        return false;
    }
    if (replica->state == ENGINE_CLOSING) {
        return error_set(error, ERROR_SYSTEM, "the engine is shutting down");
    }
    if (STAILQ_EMPTY(&replica->free_tickets)) {
        int all = 0;
        for (int i = 0; i < replica->engine->replica_count; i++) {
            all += replica->engine->replicas[i].ticket_count;
        }
        return error_set(error, ERROR_BUSY, "the queue is full with %d requests; try again later",
                         all);
    }
    return true;
}

/* On the replica's thread. */
static void forward_event(void *context, const Event *event)
{
    Ticket *ticket = context;
    Listener listener = ticket->listener;
    if (event->finish != FINISH_NONE) {
        /* Done first, so that a listener finds room for the request that follows this one. */
        Replica *replica = ticket->replica;
        pthread_mutex_lock(&replica->lock);
        replica_unload(ticket);
        if (event->kind == EVENT_END) {
            ticket->id = 0;
            STAILQ_INSERT_HEAD(&replica->free_tickets, ticket, link);
        }
        pthread_mutex_unlock(&replica->lock);
    }
    listener.event(listener.context, event);
}

Ticket *replica_ticket(const Replica *replica, RequestId id)
{
    return &replica->tickets[id / replica->engine->replica_count % replica->ticket_count];
}

/* With the lock held. */
static RequestId issue_ticket(Replica *replica, Sequence *sequence, Handover handover)
{
    Ticket *ticket = STAILQ_FIRST(&replica->free_tickets);
    STAILQ_REMOVE_HEAD(&replica->free_tickets, link);
    uint64_t number = ++replica->submitted * replica->ticket_count + (ticket - replica->tickets);
    *ticket = (Ticket){
        .replica = replica,
        .id = number * replica->engine->replica_count + replica->index,
        .sequence = sequence,
        .listener = sequence->listener,
        .is_load = true,
        .handover = handover,
    };
    sequence->listener = (Listener){forward_event, ticket};
    STAILQ_INSERT_TAIL(&replica->arrivals, ticket, link);
    replica->open_requests++;
    replica->open_pages += prompt_pages(sequence);
    replica->has_movers = replica->has_movers || handover.replicas != 0;
    replica->idle = false;
    replica_announce(replica);
    return ticket->id;
}

RequestId replica_submit(Replica *replica, Sequence *sequence, bool has_seed, Handover handover,
                         Error *error)
{
    pthread_mutex_lock(&replica->lock);
    if (!has_seed) {
        sequence->sample.seed = random_next(&replica->seeds);
    }
    RequestId id = has_room(replica, error) ? issue_ticket(replica, sequence, handover) : 0;
    pthread_mutex_unlock(&replica->lock);
    return id;
}
