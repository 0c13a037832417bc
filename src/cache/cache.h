/* The pool's pages, and the checkpoints kept in those that no sequence needs. docs/cache.md gives
 * the rules.
 *
 * A checkpoint is the pages up to a position, and a snapshot of a slot there. It goes by the name
 * of its last page. Where snapshots are empty, every cached page is a checkpoint.
 *
 * This is bookkeeping for one thread, and allocates nothing after cache_init(). Bytes move by the
 * copies that it lists for the next step. Steps run in order, so what a planned step will write
 * counts as written for every step after it. */
#pragma once

#include "cache/page_pool.h"
#include "cache/tree.h"

typedef struct {
    int page_count;
    /* With more idle pages than this, it evicts rather than touch new memory. 0 is no limit. */
    int max_idle_pages;
    int snapshot_pages; /* that hold a slot's bytes */
    bool disabled;      /* it only hands out pages */
    Digest identity;    /* for chain_seed() */

    /* For tiers.h. */
    int ram_pages; /* 0 is no RAM tier, and then no disk either */
    bool has_disk;
    bool writes_on_evict;
} CacheOptions;

/* One sequence's pages, in the order of its positions. Its owner provides the array. */
typedef struct {
    int32_t *pages;
    int count;
    int capacity;
    int shared; /* the first pages, which are in the tree and are never written again */
} PageTable;

typedef struct {
    CacheOptions options;
    PagePool pool;
    Tree tree;
    int32_t *next_part;       /* by page: what follows it in its snapshot */
    EvictionQueue superseded; /* these go first */
    EvictionQueue current;    /* the least recently used first */
    EvictionQueue unsent;     /* by their other link, the oldest first */
    StepCopy *copies;         /* for the next step; they are users of the cached pages they name */
    int copy_count;
    int copy_capacity;
    uint64_t blocks_taken_in; /* for parcels, ever */
} Cache;

/* The most that a step needs: each slot may be saved, then restored for another sequence. */
static inline int cache_max_copies(const CacheOptions *options, int slots)
{
    return options->disabled ? 0 : slots * (2 * options->snapshot_pages + 1);
}

/* A cache cannot be moved. */
void cache_init(Cache *cache, const CacheOptions *options, int slots);

/* Every table has been released. */
void cache_free(Cache *cache);

/* ---- Pages ---- */

/* Those that are free, or could be freed by evicting. */
static inline int cache_available_pages(const Cache *cache)
{
    return cache->pool.page_count - cache->pool.used_count;
}

/* Grows the table to at least `count` pages. False, with nothing done, if too few are available. */
bool cache_extend(Cache *cache, PageTable *table, int count);

/* Takes back all of the table's pages. */
void cache_release(Cache *cache, PageTable *table);

/* Once the listed copies are in a step. */
void cache_clear_copies(Cache *cache);

/* ---- Saving ---- */

/* Puts the whole pages among the first `rows` into the tree. Earlier steps than the next one have
 * written them. Where the tree has their like, the table gets that page in place of its own. */
void cache_share(Cache *cache, Chain *chain, PageTable *table, int rows);

/* A sequence, as the cache sees it. */
typedef struct {
    Chain *chain;
    PageTable *table;
    int slot;
} CacheClient;

/* Makes a checkpoint of the first `rows`, from which the slot can go on. There must be pages
 * available for a snapshot. If the rows end inside a page, the table must be released next. */
CachedPage *cache_save(Cache *cache, CacheClient client, int rows, CheckpointLabel label);

/* ---- Resuming ---- */

/* The longest checkpoint within the chain's first `rows`, or NULL. It is valid until pages are
 * taken or released. */
CachedPage *cache_find(const Cache *cache, const Chain *chain, int rows, Match match);

/* The checkpoint with this very key, or NULL. */
CachedPage *cache_find_key(const Cache *cache, const CacheKey *key);

/* How many of those rows, in whole pages, an earlier prompt is known to have had too. */
int cache_known_rows(const Cache *cache, const Chain *chain, int rows);

/* How many more available pages a sequence takes if it resumes there than if it starts afresh. It
 * is negative where others use the same pages. */
int cache_resume_cost(const Cache *cache, const CachedPage *checkpoint);

/* Gives an empty table the checkpoint's pages, the chain its row types and the slot its snapshot.
 * Nothing may be saved from then until cache_clear_copies(). */
void cache_resume(Cache *cache, CacheClient client, CachedPage *checkpoint);

/* ---- The order of eviction ---- */

/* Makes it the last to go. */
void cache_touch(Cache *cache, CachedPage *checkpoint);

/* Likewise, and gives it the label, unless that would lower its kind. */
void cache_label(Cache *cache, CachedPage *checkpoint, CheckpointLabel label);

/* For a request with `last_user` that continues a turn. Makes the snapshots of the turn before that
 * the first to go, but for those that serve many, and a possible fork. */
void cache_supersede(Cache *cache, CheckpointLabel turn, int last_user);

static inline bool cache_is_superseded(const Cache *cache, const CachedPage *checkpoint)
{
    return checkpoint->queue == &cache->superseded;
}

/* ---- Between tiers (parcel.c) ---- */

/* A checkpoint with the numbers of its blocks in one cache. Its owner provides the arrays. */
typedef struct {
    Manifest manifest;
    int32_t *blocks;
    int first; /* the blocks before this need no copying */
    int count;
} Parcel;

/* A pin uses all of a checkpoint's blocks. */
void cache_pin(Cache *cache, CachedPage *checkpoint);
void cache_unpin(Cache *cache, CachedPage *checkpoint);

void cache_describe(const Cache *cache, const CachedPage *checkpoint, Manifest *manifest,
                    int32_t *blocks);

/* Becomes a user of as many of the manifest's first `most` pages as are cached, and lists them. */
int cache_hold_known(Cache *cache, const Manifest *manifest, int most, int32_t *pages);

typedef enum {
    ROOM_MADE,
    ROOM_UNSENT,   /* the first of the unsent checkpoints would have to go */
    ROOM_IN_USE,   /* too many pages are */
    ROOM_NOT_SOON, /* likewise, after waiting; only the tiers say this */
    ROOM_NEVER,    /* the cache is too small */
} Room;

/* Gives the parcel, which has its manifest, blocks to be filled. Nobody else sees them until
 * cache_publish(). */
Room cache_reserve(Cache *cache, Parcel *parcel, bool spares_unsent);

/* One of these two follows ROOM_MADE. */
CachedPage *cache_publish(Cache *cache, Parcel *parcel);
void cache_abandon(Cache *cache, Parcel *parcel);

void cache_set_unsent(Cache *cache, CachedPage *checkpoint, bool is_unsent);

/* The oldest that is not superseded, or NULL. */
CachedPage *cache_first_unsent(const Cache *cache);
