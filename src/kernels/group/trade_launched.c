/* A rank that is a process of its own. Its watcher cannot see the others, so they tell each other
 * of failures, and of long work that gets on. */
#include "base/clock.h"
#include "kernels/group/crew_internal.h"

#define CALL_OFF_SECONDS 0.5

enum {
    TELLINGS_IN_TIMEOUT = 4,
};

static bool patience_lasts(void *context, int awaited, bool others_get_on)
{
    Member *member = context;
    member->awaited = awaited;
    return others_get_on || member->is_idle ? member_go_on(member) : !member->crew->is_broken;
}

bool trade_between_processes(Peers *peers, const Trade trades[MAX_RANKS])
{
    Member *member = member_of(peers);
    Crew *crew = member->crew;
    Error error = {0};
    bool is_done = member_go_on(member) && crew->options.launcher->trade(
                                               trades, (Patience){patience_lasts, member}, &error);
    if (error.kind != ERROR_NONE) {
        crew_break(crew, &error);
    }
    member->last_told = clock_seconds();
    is_done = member_go_on(member) && is_done;
    member->awaited = AWAITS_NOBODY;
    return is_done;
}

static bool note_news(void *context, int awaited, bool others_get_on)
{
    (void)awaited;
    return !others_get_on || member_go_on(context);
}

void listen_to_processes(Member *member)
{
    const Trade nothing[MAX_RANKS] = {0};
    Error error = {0};
    member->crew->options.launcher->trade(nothing, (Patience){note_news, member}, &error);
    if (error.kind != ERROR_NONE) {
        crew_break(member->crew, &error);
    }
}

bool go_on_among_processes(Peers *peers)
{
    Member *member = member_of(peers);
    const CrewOptions *options = &member->crew->options;
    if (pthread_equal(pthread_self(), member->thread) &&
        clock_seconds() - member->last_told > options->timeout / TELLINGS_IN_TIMEOUT) {
        options->launcher->tell(NULL);
        member->last_told = clock_seconds();
    }
    return member_go_on(member);
}

bool crew_join(Crew *crew, Launch *launch, Error *error)
{
    Member *member = &crew->members[crew->options.local.first];
    member->awaited = AWAITS_ANYBODY;
    bool has_joined = crew->options.launcher->join(launch, error);
    member_go_on(member);
    member->awaited = AWAITS_NOBODY;
    if (has_joined &&
        (launch->rank != member->peers.rank || launch->ranks != member->peers.count)) {
        return error_set(error, ERROR_INVALID,
                         LAUNCHER_MODULE " was built for another MPI than this mpirun's: use that "
                                         "one's mpirun, or build again");
    }
    member->has_joined = has_joined;
    return has_joined;
}

void crew_set_idle(Peers *peers, bool is_idle)
{
    member_of(peers)->is_idle = is_idle;
}

typedef struct {
    Crew *crew;
    const Error *cause;
} Apology;

/* The failure of a job is told to all. */
static bool join_and_fail(const void *arguments, int rank, Error *error)
{
    (void)rank;
    const Apology *job = arguments;
    if (crew_join(job->crew, &(Launch){0}, error)) {
        *error = *job->cause;
    }
    return false;
}

void crew_call_off(Launch launch, const Error *cause)
{
    Error kept;
    CrewOptions options = {launch.ranks, {launch.rank, 1}, launcher_open(&kept), CALL_OFF_SECONDS};
    bool can_join = options.launcher && launch.ranks <= MAX_RANKS;
    Apology job = {can_join ? crew_open(&options, &kept) : NULL, cause};
    if (job.crew) {
        crew_run(job.crew, JOB("calling the start off", join_and_fail, job), &kept);
    }
}
