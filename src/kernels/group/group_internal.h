/* What the group's own files share. */
#pragma once

#include <pthread.h>

#include "kernels/group/group.h"

enum {
    GROUP_MAX_BLOCKS = 8, /* the pool, the slots, and a few for benchmarks */
};

/* One allocation. A free entry has no name. */
typedef struct {
    char *name; /* addresses that are reserved, so that they are no other memory's */
    size_t bytes;
    char *parts[MAX_RANKS];
} Block;

typedef struct {
    Device device;
    Crew *crew;
    Extent local;
    const Launcher *launcher; /* NULL if the ranks are threads */
    double timeout;
    bool is_prepared;
    char *staging; /* for a follower's moves */
    size_t staging_bytes;
    Device *ranks[MAX_RANKS];
    DeviceMemory memory;
    Step *step; /* a copy, since a rank may outlast a submit() that fails */

    /* Where jobs leave what they find, by rank. */
    DeviceMemory memories[MAX_RANKS];
    StepResult results[MAX_RANKS];
    double bandwidths[MAX_RANKS];

    StepCounts in_flight[2]; /* the oldest first */
    int steps;               /* of those */

    pthread_mutex_t lock; /* guards the blocks' names and sizes */
    Block blocks[GROUP_MAX_BLOCKS];
} Group;

static inline Group *group_of(const Device *device)
{
    assert(device->ranks > 1);
    return (Group *)device;
}

static inline Device *first_rank(const Group *group)
{
    return group->ranks[group->local.first];
}

/* Of a job whose argument is just the group. */
static inline Group *group_of_job(const void *arguments)
{
    return *(Group *const *)arguments;
}

bool group_trade(Peers *peers, const Trade trades[MAX_RANKS], Error *error);

/* For a job: waits for the rank's oldest step, which has so many samples. */
bool group_await_rank(Group *group, int rank, int samples, Error *error);

/* ---- orders.c: under a launcher ---- */

/* For rank 0's jobs. */
bool order_step(Group *group, Error *error);
bool order_await(Group *group, Error *error);

/* The other ranks' parts of the moves. */
bool order_moves(Group *group, const Move *moves, int count, Error *error);

/* For every process, as it closes. Rank 0's call ends the others' group_follow(). */
void group_disband(Group *group);

/* ---- memory.c ---- */

/* NULL for host memory. */
Block *group_find_block(Group *group, const void *address);

/* These go around the submitting of a step. */
bool group_hold_pinning(const Group *group, Error *error);
void group_allow_pinning(const Group *group);

/* For the table of DeviceMethods. */
DeviceMemory group_memory(Device *device);
void *group_allocate(Device *device, size_t bytes, Error *error);
void group_release(Device *device, void *memory);
bool group_transfer(Device *device, const Move *moves, int count, Error *error);
bool group_pin(Device *device, void *memory, size_t bytes);
void group_unpin(Device *device, void *memory);
