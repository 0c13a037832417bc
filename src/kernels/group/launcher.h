/* Ranks as processes that mpirun has started. All that is MPI's lies in a module, mpi/module.c,
 * which is opened only then: MPI brings many libraries, and its makers do not agree on an ABI. */
#pragma once

#include "base/error.h"
#include "kernels/peers.h"

#define LAUNCHER_MODULE "nybble-mpi.so"
/* Its number goes up with any change to this header. */
#define LAUNCHER_SYMBOL "nybble_launcher_2"

typedef struct {
    int rank;
    int ranks;      /* 0 if no launcher has started several */
    int neighbours; /* ranks on this host, this one included; known once it has joined */
} Launch;

/* Asked now and then during a wait, with a rank that is awaited. False gives the wait up. */
typedef struct {
    bool (*lasts)(void *context, int awaited, bool others_get_on);
    void *context;
} Patience;

/* One thread calls them all. */
typedef struct {
    bool (*join)(Launch *launch, Error *error); /* a second call fails */
    /* As in Peers. It fails with another rank's error, if one tells of any. With no
     * bytes for others, it only listens, and asks `patience` once. */
    bool (*trade)(const Trade trades[MAX_RANKS], Patience patience, Error *error);
    /* Tells all others, without waiting, of an error, or with NULL that this rank gets on. */
    void (*tell)(const Error *error);
    void (*leave)(void); /* right after a trade among all */
} Launcher;

/* What the launcher's environment says. It opens nothing. */
Launch launch_find(void);

/* The module stays loaded. */
const Launcher *launcher_open(Error *error);
