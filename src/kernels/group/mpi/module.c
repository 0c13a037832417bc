/* The Launcher, on MPI. This is a module of its own, and uses nothing of the program's but headers.
 *
 * MPI only moves bytes, and never adds them. After joining, no call here blocks: a wait polls, so
 * that it can hear of failures and be given up. */
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "kernels/group/launcher.h"

#define SPIN_SECONDS 1e-3
#define LONGEST_NAP_SECONDS 2e-3
#define PARTING_SECONDS 0.1

enum {
    TAG_DATA,
    TAG_NEWS, /* an error's message; or with no bytes, that the sender gets on */
};

enum {
    MOST_BYTES = 1 << 30, /* of one message, whose size is an int */
};

/* An exception to the rule against globals, as MPI is one itself. */
static struct {
    int rank;
    int ranks;
    bool has_tried; /* to join */
    Error told;     /* it is on its way for as long as the process lives */
} world;

static bool check(int code, Error *error)
{
    if (code == MPI_SUCCESS) {
        return true;
    }
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, text, &length);
    *error = (Error){.kind = ERROR_SYSTEM};
    snprintf(error->message, sizeof error->message, "MPI has failed: %.900s", text);
    return false;
}

static bool join(Launch *launch, Error *error)
{
    int provided = 0;
    MPI_Comm host;
    if (world.has_tried) {
        *error = (Error){.kind = ERROR_INVALID, .message = "a process can join MPI only once"};
        return false;
    }
    world.has_tried = true;
    bool ok =
        check(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided), error) &&
        check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), error) &&
        check(MPI_Comm_rank(MPI_COMM_WORLD, &launch->rank), error) &&
        check(MPI_Comm_size(MPI_COMM_WORLD, &launch->ranks), error) &&
        check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
              error) &&
        check(MPI_Comm_size(host, &launch->neighbours), error) &&
        check(MPI_Comm_free(&host), error);
    world.rank = launch->rank;
    world.ranks = launch->ranks;
    return ok;
}

static void nap(double seconds)
{
    nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * seconds)}, NULL);
}

/* MPICH over UCX's TCP hangs if a rank that is still in a trade answers another's farewell: that
 * one then stops listening, before this one has said its own. So first all get out of the trade. */
static void leave(void)
{
    nap(PARTING_SECONDS);
    MPI_Finalize();
}

/* ---- News ---- */

/* The analyzer takes a request that is never waited for as a mistake. */
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)
static void tell(const Error *error)
{
    if (error) {
        world.told = *error;
    }
    int bytes = error ? (int)strlen(world.told.message) + 1 : 0;
    for (int rank = 0; rank < world.ranks; rank++) {
        MPI_Request request;
        if (rank != world.rank && MPI_Isend(world.told.message, bytes, MPI_BYTE, rank, TAG_NEWS,
                                            MPI_COMM_WORLD, &request) == MPI_SUCCESS) {
            MPI_Request_free(&request);
        }
    }
}

/* False, with its error, if another rank has failed. */
static bool hear_news(bool *others_get_on, Error *error)
{
    for (;;) {
        int has_come = 0;
        MPI_Status status;
        Error heard = {.kind = ERROR_SYSTEM};
        if (!check(MPI_Iprobe(MPI_ANY_SOURCE, TAG_NEWS, MPI_COMM_WORLD, &has_come, &status),
                   error)) {
            return false;
        }
        if (!has_come) {
            return true;
        }
        if (!check(MPI_Recv(heard.message, sizeof heard.message, MPI_BYTE, status.MPI_SOURCE,
                            TAG_NEWS, MPI_COMM_WORLD, &status),
                   error)) {
            return false;
        }
        if (heard.message[0]) {
            *error = heard;
            return false;
        }
        *others_get_on = true;
    }
}

/* ---- Trading ---- */

typedef struct {
    MPI_Request requests[2 * MAX_RANKS];
    int ranks[2 * MAX_RANKS]; /* at the other end of each */
    int count;
} Round;

static MPI_Request *add_request(Round *round, int rank)
{
    round->ranks[round->count] = rank;
    return &round->requests[round->count++];
}

/* Starts the messages for each trade's bytes from `done` on. */
static bool start_round(const Trade *trades, size_t done, Round *round, Error *error)
{
    bool ok = true;
    for (int rank = 0; ok && rank < world.ranks; rank++) {
        const Trade *trade = &trades[rank];
        if (rank != world.rank && trade->received_bytes > done) {
            int bytes = (int)MIN(trade->received_bytes - done, MOST_BYTES);
            ok = check(MPI_Irecv((char *)trade->received + done, bytes, MPI_BYTE, rank, TAG_DATA,
                                 MPI_COMM_WORLD, add_request(round, rank)),
                       error);
        }
        if (ok && rank != world.rank && trade->sent_bytes > done) {
            int bytes = (int)MIN(trade->sent_bytes - done, MOST_BYTES);
            ok = check(MPI_Isend((const char *)trade->sent + done, bytes, MPI_BYTE, rank, TAG_DATA,
                                 MPI_COMM_WORLD, add_request(round, rank)),
                       error);
        }
    }
    return ok;
}

/* The longer a wait has been, the less a nap adds to it. An idle server takes little CPU. */
static void rest(double waited)
{
    if (waited < SPIN_SECONDS) {
        sched_yield();
    } else {
        nap(MIN(waited / 16, LONGEST_NAP_SECONDS));
    }
}

static bool finish_round(Round *round, Patience patience, Error *error)
{
    double began = clock_seconds();
    for (int next = 0; next < round->count;) {
        int is_done = 0;
        bool others_get_on = false;
        if (!check(MPI_Test(&round->requests[next], &is_done, MPI_STATUS_IGNORE), error)) {
            return false;
        }
        if (is_done) {
            next++;
        } else if (hear_news(&others_get_on, error) &&
                   patience.lasts(patience.context, round->ranks[next], others_get_on)) {
            rest(clock_seconds() - began);
        } else {
            return false;
        }
    }
    return true;
}

static bool listen_once(Patience patience, Error *error)
{
    bool others_get_on = false;
    return hear_news(&others_get_on, error) &&
           patience.lasts(patience.context, world.rank, others_get_on);
}

static bool trade(const Trade trades[MAX_RANKS], Patience patience, Error *error)
{
    const Trade *own = &trades[world.rank];
    if (own->received_bytes > 0) {
        memcpy(own->received, own->sent, own->received_bytes);
    }
    for (size_t done = 0;; done += MOST_BYTES) {
        Round round = {0};
        if (!start_round(trades, done, &round, error) || !finish_round(&round, patience, error)) {
            return false;
        }
        if (round.count == 0) {
            return done > 0 || listen_once(patience, error);
        }
    }
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

const Launcher LAUNCHER __asm__(LAUNCHER_SYMBOL) = {join, trade, tell, leave};
