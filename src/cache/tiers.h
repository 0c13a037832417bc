/* The three places where checkpoints live, and their ways between them. docs/cache.md gives the
 * rules.
 *
 *     the pool  --spill-->  RAM  --write-->  disk
 *               <--fetch--       <--read---
 *
 * RAM is a second Cache. The disk only ever deals with RAM, so none of its errands holds a page of
 * the pool. Several Tiers may share RAM, as all that one needs of it from call to call is pinned or
 * reserved. Their owners then take turns, but for tiers_offer() and what looks only at the pool.
 *
 * This is a state machine for one thread: it does no I/O, reads no clock, and allocates nothing
 * after tiers_init(). Whatever takes time is an errand, which its owner has someone run. */
#pragma once

#include "cache/errand.h"

typedef struct {
    uint64_t restores;        /* from RAM to the device */
    uint64_t restored_blocks; /* that those copied */
    double restore_seconds;   /* that the copying took */
    uint64_t disk_reads;      /* of checkpoints, into RAM */
    uint64_t disk_writes;
    uint64_t disk_timeouts; /* requests that went on without waiting for the disk */
    uint64_t dropped;       /* checkpoints that found no room on their way to RAM */
} TierStatistics;

/* How long a request waits for a look-up; for its turn to read, and again for the reading. */
#define TIERS_FIND_SECONDS 2.0
#define TIERS_READ_SECONDS 30.0
/* How long anything waits for room in RAM, before unwritten checkpoints or it itself are lost. */
#define TIERS_ROOM_SECONDS 2.0

enum {
    TIERS_MAX_FINDS = 16, /* at once */
    TIERS_MAX_ATTEMPTS = 4,
};

typedef struct Courier Courier;

/* A request's dealings with the tiers. A zeroed one has had none. */
typedef struct {
    Courier *courier; /* that is out for it */
    int attempts;     /* at the disk */
    int promised;     /* the rows that the last attempt counted on */
    Manifest found;   /* on the disk, and yet to be read, unless it has no rows */
    double found_at;
    uint64_t next_write; /* the number of the first after its last reminder; 0 before any */
} Claim;

typedef enum {
    COURIER_IDLE,
    COURIER_LOADED, /* its errand waits for steps that use the same pages */
    COURIER_OUT,
} CourierState;

/* Runs errands of one kind, one at a time. */
struct Courier {
    Errand errand; /* first, so that an errand leads to its courier */
    CourierState state;
    uint64_t after_step;
    double since;
    double due_at;      /* spill: as in its offer */
    CachedPage *source; /* pinned for the errand, or NULL */
    Claim *claim;       /* NULL if nobody waits for it */
    Chain chain;        /* find: a copy of the request's */
    int32_t *tokens;
};

/* A checkpoint that is pinned in the pool until RAM has it. */
typedef struct {
    CachedPage *checkpoint;
    uint64_t after_step;
    double since;
    double due_at; /* when it was to be saved, before any wait for room in the pool */
} Offer;

typedef struct {
    Cache device;
    Cache *ram; /* borrowed; disabled if there is no such tier */

    /* Their owner keeps these up to date. */
    double now;
    uint64_t steps_planned;
    uint64_t steps_done;
    bool stream_waits; /* for a page of the pool, so nothing that holds one may wait for the disk */

    Courier *couriers;
    int courier_count;
    Offer *offers; /* a ring */
    int offer_capacity;
    int first_offer;
    int offer_count;
    bool wants_write; /* room in RAM waits for it */
    bool is_flushing;
    TierStatistics statistics;
} Tiers;

/* The RAM tier that goes with a pool's options. cache_free() it after the Tiers that use it. */
void tiers_init_ram(Cache *ram, const CacheOptions *options);

/* They cannot be moved. */
void tiers_init(Tiers *tiers, const CacheOptions *options, Cache *ram, StepCounts limits);

/* Errands that have not been handed back are given up. Nobody may still be running one. */
void tiers_free(Tiers *tiers);

static inline bool tiers_have_ram(const Tiers *tiers)
{
    return !tiers->ram->options.disabled;
}

/* ---- Errands (tiers.c) ---- */

/* One that may start now, or NULL. */
Errand *tiers_next_errand(Tiers *tiers);

/* Takes it back, with its outcome. */
void tiers_finish(Tiers *tiers, Errand *errand);

/* The checkpoints that are pinned in the pool until RAM has them. */
int tiers_spills_pending(const Tiers *tiers);

/* Whether errands hold pages of the pool. They end soon, whatever the disk does. */
bool tiers_hold_pool(const Tiers *tiers);

/* Whether there is anything that the disk should have, and has not got yet. */
bool tiers_owe_disk(const Tiers *tiers);

/* ---- Down (spill.c) ---- */

/* Has a checkpoint copied to RAM that has just been saved in the pool. */
void tiers_offer(Tiers *tiers, CachedPage *checkpoint, double due_at);

/* The earliest `due_at` of those that are still on their way; INFINITY if there is none. */
double tiers_unspilled_since(const Tiers *tiers);

/* Has all written now that the disk lacks. What it has failed to take gets one more try. */
void tiers_flush(Tiers *tiers);

/* Loads the errands for what has been offered, and for what the disk should get. */
void tiers_send_down(Tiers *tiers);

/* ---- Up (restore.c) ---- */

void claim_init(Claim *claim, int max_rows);
void claim_free(Claim *claim);

/* Stops waiting for its errand, if it has one, and forgets what it has tried. */
void claim_reset(Claim *claim);

/* For a request that could start now, from `query->beyond` rows. Brings to RAM anything better that
 * the disk has, and returns false while that is worth waiting for. */
bool tiers_consult_disk(Tiers *tiers, Claim *claim, const CacheQuery *query);

/* For a request that cannot start yet: a look-up that nobody waits for. To the disk it is a use of
 * the entry, which then outlasts the others. It is sent again only after a write. */
bool tiers_can_remind_disk(const Tiers *tiers);
void tiers_remind_disk(Tiers *tiers, Claim *claim, const CacheQuery *query);

bool tiers_can_fetch(const Tiers *tiers);

/* As cache_resume_cost() and cache_resume(), for a checkpoint in RAM. The sequence must not run
 * while its claim has a courier. */
int tiers_fetch_cost(const Tiers *tiers, const CachedPage *checkpoint);
void tiers_fetch(Tiers *tiers, Claim *claim, CacheClient client, CachedPage *checkpoint);
