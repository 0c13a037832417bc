#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "kernels/group/crew_internal.h"

#define TICK_SECONDS 0.05
#define SETTLE_SECONDS 0.3

/* ---- Failing ---- */

void crew_break(Crew *crew, const Error *error)
{
    pthread_mutex_lock(&crew->lock);
    if (!crew->is_broken) {
        crew->failure = *error;
        crew->is_broken = true;
    }
    pthread_mutex_unlock(&crew->lock);
    for (int rank = 0; rank < crew->options.ranks; rank++) {
        bell_ring(&crew->members[rank].bell);
    }
    bell_ring(&crew->finished);
}

/* ---- A rank's thread ---- */

static bool go_on(Peers *peers)
{
    return member_go_on(member_of(peers));
}

static bool await_device(Peers *peers, bool is_waiting)
{
    Member *member = member_of(peers);
    if (member->crew->options.launcher && is_waiting) {
        listen_to_processes(member);
    }
    member->awaited = is_waiting ? AWAITS_ANYBODY : AWAITS_NOBODY;
    return !member->crew->is_broken;
}

static void do_job(Member *member)
{
    Crew *crew = member->crew;
    Error error = {0};
    if (!crew->job.run(crew->arguments, member->peers.rank, &error)) {
        /* Bad input is no fault of the rank that finds it, unless that has files of its own. */
        if (error.kind == ERROR_SYSTEM || crew->options.launcher) {
            error_prefix(&error, "rank %d", member->peers.rank);
        }
        if (crew->options.launcher && member->has_joined && !crew->is_broken) {
            crew->options.launcher->tell(&error);
        }
        crew_break(crew, &error);
    }
    member->has_job = false;
    bell_ring(&crew->finished);
}

static void *member_main(void *context)
{
    Member *member = context;
    char name[16];
    snprintf(name, sizeof name, "nybble-rank-%d", member->peers.rank);
    pthread_setname_np(pthread_self(), name);
    while (!member->crew->is_closing) {
        if (member->has_job) {
            do_job(member);
        } else {
            bell_wait(&member->bell, 0);
        }
    }
    return NULL;
}

/* ---- Watching ---- */

static bool is_at_work(const Crew *crew)
{
    for (int rank = 0; rank < crew->options.ranks; rank++) {
        if (crew->members[rank].has_job) {
            return true;
        }
    }
    return false;
}

/* A rank that waits for another is hung only if none gets on, and then the other is to blame. */
static int find_hung_rank(Crew *crew, double seconds)
{
    int awaited = AWAITS_NOBODY;
    bool any_gets_on = false;
    for (int rank = 0; rank < crew->options.ranks; rank++) {
        Member *member = &crew->members[rank];
        if (!member->has_job) {
            continue;
        }
        int its_awaited = member->awaited;
        unsigned beats = member->beats;
        member->stale_seconds = beats == member->beats_seen ? member->stale_seconds + seconds : 0;
        member->beats_seen = beats;
        if (member->stale_seconds < crew->job.timeout) {
            any_gets_on = true;
        } else if (its_awaited == AWAITS_NOBODY) {
            return rank;
        } else if (awaited < 0) {
            awaited = its_awaited;
        }
    }
    return any_gets_on ? AWAITS_NOBODY : awaited;
}

static void report_hang(Crew *crew, int rank)
{
    char who[32] = "some rank";
    if (rank != AWAITS_ANYBODY) {
        snprintf(who, sizeof who, "rank %d", rank);
    }
    Error error;
    error_set(&error, ERROR_SYSTEM,
              "%s hangs: it has got nowhere for %g s while %s; if it is only slow, raise "
              "--distributed-timeout-seconds",
              who, crew->job.timeout, crew->job.what);
    crew_break(crew, &error);
}

static void watch(Crew *crew)
{
    double last_look = clock_seconds();
    while (!crew->is_broken && is_at_work(crew)) {
        bell_wait(&crew->finished, TICK_SECONDS);
        double seconds = clock_seconds() - last_look;
        if (seconds < TICK_SECONDS) {
            continue;
        }
        last_look += seconds;
        /* If this thread stood still for long, so did the whole process. */
        int hung = find_hung_rank(crew, MIN(seconds, 2 * TICK_SECONDS));
        if (hung != AWAITS_NOBODY) {
            report_hang(crew, hung);
        }
    }
}

/* ---- Jobs ---- */

static void hand_out(Crew *crew, Job job)
{
    assert(job.argument_bytes <= sizeof crew->arguments);
    crew->job = job;
    crew->job.timeout = job.timeout > 0 ? job.timeout : crew->options.timeout;
    memcpy(crew->arguments, job.arguments, job.argument_bytes);
    for (int rank = crew->options.local.first; rank < extent_end(crew->options.local); rank++) {
        Member *member = &crew->members[rank];
        member->beats_seen = member->beats;
        member->stale_seconds = 0;
        member->has_job = true;
        bell_ring(&member->bell);
    }
}

bool crew_run(Crew *crew, Job job, Error *error)
{
    pthread_mutex_lock(&crew->lock);
    for (unsigned ticket = crew->tickets++; crew->turn != ticket;) {
        pthread_cond_wait(&crew->turn_ended, &crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);

    if (!crew->is_broken) {
        hand_out(crew, job);
        watch(crew);
    }

    pthread_mutex_lock(&crew->lock);
    bool is_sound = !crew->is_broken;
    if (!is_sound) {
        *error = crew->failure;
    }
    crew->turn++;
    pthread_cond_broadcast(&crew->turn_ended);
    pthread_mutex_unlock(&crew->lock);
    return is_sound;
}

bool crew_settle(Crew *crew)
{
    double deadline = clock_seconds() + SETTLE_SECONDS;
    while (!crew->is_stuck && is_at_work(crew)) {
        bell_wait(&crew->finished, TICK_SECONDS);
        crew->is_stuck = clock_seconds() > deadline;
    }
    return !crew->is_stuck;
}

Peers *crew_peers(Crew *crew, int rank)
{
    return &crew->members[rank].peers;
}

/* ---- Opening and closing ---- */

/* Returns an errno value. The threads block all signals, which are the program's to handle. */
static int start_threads(Crew *crew)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    Extent local = crew->options.local;
    for (int rank = local.first; !failure && rank < extent_end(local); rank++) {
        Member *member = &crew->members[rank];
        failure = pthread_create(&member->thread, NULL, member_main, member);
        member->is_started = !failure;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

Crew *crew_open(const CrewOptions *options, Error *error)
{
    assert(options->ranks <= MAX_RANKS && options->timeout > 0);
    Crew *crew = memory_new(1, sizeof *crew);
    crew->options = *options;
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->turn_ended, NULL);
    bell_init(&crew->finished);
    for (int rank = 0; rank < options->ranks; rank++) {
        Member *member = &crew->members[rank];
        member->peers = (Peers){rank, options->ranks, trade_between_threads, go_on, await_device};
        if (options->launcher) {
            member->peers.trade = trade_between_processes;
            member->peers.go_on = go_on_among_processes;
        } else if (options->local.count < options->ranks) {
            member->peers.trade = trade_with_mirror;
        }
        member->crew = crew;
        member->awaited = AWAITS_NOBODY;
        bell_init(&member->bell);
    }
    int failure = start_threads(crew);
    if (failure) {
        crew_close(crew);
        errno = failure;
        error_errno(error, "cannot start a thread for each rank");
        return NULL;
    }
    return crew;
}

void crew_close(Crew *crew)
{
    if (!crew) {
        return;
    }
    crew->is_closing = true;
    for (int rank = 0; rank < crew->options.ranks; rank++) {
        Member *member = &crew->members[rank];
        bell_ring(&member->bell);
        if (member->is_started) {
            pthread_join(member->thread, NULL);
        }
    }
    for (int rank = 0; rank < crew->options.ranks; rank++) {
        bell_finish(&crew->members[rank].bell);
    }
    bell_finish(&crew->finished);
    pthread_cond_destroy(&crew->turn_ended);
    pthread_mutex_destroy(&crew->lock);
    free(crew);
}
