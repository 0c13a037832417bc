/* What crew.c shares with the ways of trading. */
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "kernels/group/bell.h"
#include "kernels/group/crew.h"

enum {
    AWAITS_NOBODY = -1,
    AWAITS_ANYBODY = -2,
};

typedef struct {
    Peers peers;
    Crew *crew;
    pthread_t thread;
    bool is_started;
    Bell bell;

    atomic_bool has_job;
    atomic_uint beats;  /* it is getting on while this changes */
    atomic_int awaited; /* a rank that it is waiting for */
    /* By the rank that they come from. The taker sets one back to NULL when it has its copy. */
    _Atomic(const void *) offers[MAX_RANKS];

    /* Its own, with a launcher. */
    bool has_joined;
    bool is_idle;
    double last_told;

    /* The watcher's own. */
    unsigned beats_seen;
    double stale_seconds;
} Member;

struct Crew {
    CrewOptions options;
    Member members[MAX_RANKS];
    Job job;
    alignas(max_align_t) char arguments[CREW_ARGUMENT_BYTES];
    Bell finished;
    atomic_bool is_broken;
    atomic_bool is_closing;
    bool is_stuck;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t turn_ended;
    unsigned tickets;
    unsigned turn;
    Error failure;
};

static inline Member *member_of(Peers *peers)
{
    return (Member *)peers;
}

static inline bool member_go_on(Member *member)
{
    atomic_fetch_add_explicit(&member->beats, 1, memory_order_relaxed);
    return !member->crew->is_broken;
}

/* The first failure stands: the later ones are ranks that gave up because of it. */
void crew_break(Crew *crew, const Error *error);

/* Hears what other processes have told, without waiting. */
void listen_to_processes(Member *member);

/* For Peers. */
bool trade_with_mirror(Peers *peers, const Trade trades[MAX_RANKS]);
bool trade_between_threads(Peers *peers, const Trade trades[MAX_RANKS]);
bool trade_between_processes(Peers *peers, const Trade trades[MAX_RANKS]);
bool go_on_among_processes(Peers *peers);
