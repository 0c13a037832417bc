#include "cache/disk/janitor.h"

#include <stdlib.h>

#include "base/memory.h"

/* ---- Hits ---- */

void janitor_note_hit(Janitor *janitor, const Digest *page)
{
    pthread_mutex_lock(&janitor->worker.lock);
    if (janitor->hit_count < JANITOR_HITS) {
        janitor->hits[janitor->hit_count++] = *page;
    }
    pthread_mutex_unlock(&janitor->worker.lock);
    worker_wake(&janitor->worker);
}

static bool has_hits(Janitor *janitor)
{
    pthread_mutex_lock(&janitor->worker.lock);
    bool any = janitor->hit_count > 0;
    pthread_mutex_unlock(&janitor->worker.lock);
    return any;
}

void janitor_refresh_hits(Janitor *janitor, Database *index)
{
    pthread_mutex_lock(&janitor->worker.lock);
    int count = janitor->hit_count;
    Digest *hits = memory_copy(janitor->hits, count * sizeof *hits);
    janitor->hit_count = 0;
    pthread_mutex_unlock(&janitor->worker.lock);

    for (int i = 0; i < count; i++) {
        index_refresh(index, janitor->layout, &hits[i]);
    }
    free(hits);
}

/* ---- What killed servers leave ---- */

/* The number of a write whose writer is gone, or 0. */
static int64_t find_dead_write(Database *index)
{
    int64_t dead = 0;
    database_begin_reading(index);
    Query writes = SQL_QUERY(index, "SELECT number FROM writing");
    while (dead == 0 && query_next(writes)) {
        int64_t number = query_number(writes, 0);
        dead = folder_is_unlocked(index->options.folder, number) ? number : 0;
    }
    return database_commit(index) ? dead : 0;
}

static void abandon_dead_write(Database *index)
{
    int64_t number = find_dead_write(index);
    if (number != 0) {
        blocks_delete_unfinished(index->options.folder);
        database_begin_writing(index);
        index_abandon_write(index, number);
        database_commit(index);
    }
}

/* ---- Once for each index ---- */

/* Damage that makes no statement fail would otherwise cost hits or space for good. */
static bool check_index(Database *index)
{
    database_begin_reading(index);
    bool is_sound =
        query_single(
            SQL_QUERY(index, "SELECT integrity_check = 'ok' FROM pragma_integrity_check(1)")) &&
        query_single(
            SQL_QUERY(index, "SELECT total(bytes) = (SELECT bytes FROM total) FROM block"));
    if (!is_sound) {
        database_condemn(index);
    }
    return database_commit(index);
}

static bool evict_at_start(Janitor *janitor)
{
    Database *index = &janitor->index;
    database_begin_writing(index);
    index_evict_older_arithmetic(index, janitor->arithmetic);
    janitor_refresh_hits(janitor, index);
    index_evict_down_to(index, janitor->max_bytes);
    return database_commit(index);
}

/* Files without a row are left by an index that was replaced, or lost its last transactions. */
static bool trash_orphans(Database *index, int folder_number)
{
    size_t count = 0;
    Digest *names = blocks_in_folder(index->options.folder, folder_number, &count);
    if (count == 0) {
        return true;
    }
    size_t orphans = 0;
    database_begin_reading(index);
    for (size_t i = 0; i < count; i++) {
        if (!query_single(
                SQL_QUERY(index, "SELECT 1 FROM block WHERE name = ?", SQL_DIGEST(&names[i])))) {
            names[orphans++] = names[i];
        }
    }
    bool ok = database_commit(index);
    if (ok && orphans > 0) {
        database_begin_writing(index);
        for (size_t i = 0; i < orphans; i++) {
            index_trash(index, &names[i]);
        }
        ok = database_commit(index);
        index_empty_trash(index);
    }
    free(names);
    return ok;
}

static bool inspect(Janitor *janitor)
{
    blocks_delete_unfinished(janitor->index.options.folder);
    bool ok = check_index(&janitor->index) && evict_at_start(janitor);
    for (int number = 0; ok && number < BLOCK_FOLDERS; number++) {
        ok = !janitor->worker.is_stopping && trash_orphans(&janitor->index, number);
    }
    return ok;
}

/* ---- The thread ---- */

static void tidy_up(void *context)
{
    Janitor *janitor = context;
    Database *index = &janitor->index;
    if (has_hits(janitor)) {
        database_begin_writing(index);
        janitor_refresh_hits(janitor, index);
        database_commit(index);
    }
    if (janitor->worker.is_stopping) {
        return;
    }
    abandon_dead_write(index);
    unsigned connection = index->connections;
    if (janitor->inspected != connection && inspect(janitor)) {
        janitor->inspected = connection;
    }
    index_empty_trash(index);
}

bool janitor_start(Janitor *janitor, Error *error)
{
    janitor->index.options.given_up = &janitor->worker.is_stopping;
    return worker_start(&janitor->worker, tidy_up, janitor, error);
}

bool janitor_stop(Janitor *janitor, int seconds)
{
    if (!worker_stop(&janitor->worker, seconds)) {
        return false;
    }
    database_close(&janitor->index);
    return true;
}
