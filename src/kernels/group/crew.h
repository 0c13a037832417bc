/* A thread for each of a process's ranks, and the watch over them.
 *
 * The caller gives all of them one job and waits, for as long as each shows that it is getting on.
 * The first failure or hang breaks the crew for good: that call and all later ones return its error
 * at once, and the other ranks are asked to give up. */
#pragma once

#include "base/extent.h"
#include "kernels/group/launcher.h"

enum {
    CREW_ARGUMENT_BYTES = 256,
};

typedef struct Crew Crew;

typedef struct {
    int ranks;
    Extent local; /* all of them; or one, with a launcher or to be timed alone */
    const Launcher *launcher;
    double timeout; /* in seconds: a rank that gets nowhere for so long is hung */
} CrewOptions;

/* A rank may still be at its job when crew_run() has failed. So the arguments are copied, and what
 * they point to must not be freed unless crew_settle() allows it. */
typedef struct {
    const char *what; /* for errors: "loading the weights" */
    bool (*run)(const void *arguments, int rank, Error *error);
    const void *arguments;
    size_t argument_bytes;
    double timeout; /* 0 is the crew's */
} Job;

/* `arguments` is a variable. */
#define JOB(what, run, arguments) ((Job){(what), (run), &(arguments), sizeof(arguments), 0})

Crew *crew_open(const CrewOptions *options, Error *error);

/* Takes NULL. Only for a crew that has settled. */
void crew_close(Crew *crew);

/* For the rank's own thread to use. */
Peers *crew_peers(Crew *crew, int rank);

/* Any thread may call it, and they take turns in the order of their coming. */
bool crew_run(Crew *crew, Job job, Error *error);

/* Whether every rank has left its job. After a failure it waits a moment for that, once. */
bool crew_settle(Crew *crew);

/* ---- With a launcher, on the rank's thread ---- */

/* Waits for the other processes. It comes before all trades. */
bool crew_join(Crew *crew, Launch *launch, Error *error);

/* While it is idle, a rank may wait for others without end. */
void crew_set_idle(Peers *peers, bool is_idle);

/* ---- With a launcher, for a process that has failed and is about to _exit() ---- */

/* If it has not joined yet, it does so just to tell the others, who would wait for it until their
 * deadline: MPICH's mpirun overlooks the end of a process that never began to join. */
void crew_call_off(Launch launch, const Error *cause);
