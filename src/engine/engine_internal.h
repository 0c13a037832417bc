/* What the engine's files share. engine.c is the front that other threads call, replica.c takes
 * their requests for one replica, and engine_thread.c is that replica's thread.
 *
 * Other threads leave their wishes under a replica's lock, and its thread collects them between
 * steps. Its scheduler and its device are that thread's alone, but all schedulers keep their books
 * of the RAM tier in one Cache, under one more lock.
 *
 * Locks are taken in this order: the router's, a replica's, the RAM tier's. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/random.h"
#include "engine/cutter.h"
#include "engine/router.h"
#include "engine/scheduler.h"
#include "engine/warnings.h"

typedef struct Replica Replica;

/* What a request that has moved waits for: that all is in RAM which some replicas had saved by
 * then. A zeroed one is no wait. */
typedef struct {
    uint64_t replicas; /* a bit for each */
    double since;
} Handover;

/* A request's place in a replica, from engine_submit() until its EVENT_END. */
typedef struct Ticket {
    Replica *replica;
    RequestId id; /* 0 while the ticket is free; otherwise it leads to the replica and the ticket */
    Sequence *sequence;
    Listener listener;
    bool cancelled;
    bool is_load; /* counted in open_requests and open_pages */
    Handover handover;
    STAILQ_ENTRY(Ticket) link;
} Ticket;

typedef STAILQ_HEAD(TicketList, Ticket) TicketList;

typedef enum {
    ENGINE_RUNNING,
    ENGINE_CLOSING,
    ENGINE_FAILED,
} EngineState;

struct Replica {
    Engine *engine;
    int index;
    EngineOptions options;
    pthread_t thread;
    bool has_thread;
    int ticket_count;

    /* Its thread's own. */
    Scheduler *scheduler;
    Sequence **ending; /* [ticket_count] collected under the lock, to be ended outside it */
    int ending_count;
    Storage *storage; /* or NULL */
    Cutter *cutter;   /* NULL without a tower */
    bool has_paused_pinner;
    Warnings warnings;
    /* Which it alone writes. */
    _Atomic(const char *) activity;
    _Atomic double active_since;
    _Atomic double unspilled_since; /* as tiers_unspilled_since(), or earlier */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake;
    pthread_cond_t became_idle;
    EngineState state;
    Error failure;
    Ticket *tickets;
    TicketList free_tickets;
    TicketList arrivals;
    uint64_t submitted;
    int open_requests;
    int64_t open_pages; /* of their prompts */
    Random seeds;
    bool has_news; /* since its thread last looked */
    bool has_cancels;
    bool has_movers; /* tickets that wait for a handover */
    bool hold_decoding;
    bool idle;
    EngineStatistics statistics;
};

struct Engine {
    Replica *replicas;
    int replica_count;
    atomic_int threads_left;

    pthread_mutex_t routing; /* held until the request is in its replica, and so counts as load */
    Router *router;          /* NULL with one replica */

    Backing *backing; /* NULL without a RAM tier */
    bool shares_ram;  /* among several replicas; only then is the lock taken */
    pthread_mutex_t ram_lock;
    Cache ram;
    atomic_int ram_pages; /* that are filled */
};

/* ---- replica.c ---- */

/* It has its engine, its index and its options. Free it even if this fails. */
bool replica_open(Replica *replica, Error *error);

/* Its thread has ended. Returns as engine_close(). */
bool replica_free(Replica *replica);

/* With the lock held: has its thread look for news. */
void replica_announce(Replica *replica);

/* Does nothing unless it is running. `failure` goes with ENGINE_FAILED. */
void replica_stop(Replica *replica, EngineState state, const Error *failure);

ReplicaLoad replica_load(Replica *replica, const Sequence *newcomer);

/* With the lock held. A request stops being load once it is known to end, as its client may send
 * the next turn before the EVENT_END. */
void replica_unload(Ticket *ticket);

/* What those of its requests wait for that begin with the same so many pages. */
Handover replica_handover(Replica *replica, const Chain *chain, int pages);

/* Takes over the sequence, unless it returns 0. */
RequestId replica_submit(Replica *replica, Sequence *sequence, bool has_seed, Handover handover,
                         Error *error);

/* The one that the request has, or had. */
Ticket *replica_ticket(const Replica *replica, RequestId id);

/* ---- engine_thread.c ---- */

/* Runs until the engine closes or fails. Its context is the replica. */
void *replica_main(void *context);
