/* The upkeep that nobody should wait for: noting hits in the index, checking it, and reclaiming
 * what killed servers, lost indexes and older builds have left. */
#pragma once

#include "cache/disk/index.h"
#include "cache/disk/worker.h"

enum {
    JANITOR_HITS = 1024,
};

typedef struct {
    Worker worker;
    Database index;
    const BlockLayout *layout;
    int64_t max_bytes;
    int arithmetic;
    unsigned inspected; /* the connection to the index */

    Digest hits[JANITOR_HITS]; /* last pages; under the worker's lock */
    int hit_count;
} Janitor;

/* It has its index, layout, max_bytes and arithmetic. */
bool janitor_start(Janitor *janitor, Error *error);

/* As worker_stop(). */
bool janitor_stop(Janitor *janitor, int seconds);

void janitor_note_hit(Janitor *janitor, const Digest *page);

/* Within the caller's transaction. A write does this itself, so as not to evict what was just hit.
 */
void janitor_refresh_hits(Janitor *janitor, Database *index);
