/* How blocks leave the index, and their files the disk. */
#include <unistd.h>

#include "cache/disk/index.h"

enum {
    /* Other writers wait while this many files are deleted, and get their turn in the pause. */
    TRASH_BATCH = 64,
    TRASH_PAUSE_MICROSECONDS = 2000,
};

#define EVERYTHING INT64_MAX

/* A row that was just seen must go, or a damaged index could keep a loop here going for ever. */
static void expect_one(Database *index, int changes)
{
    if (changes != 1) {
        database_condemn(index);
    }
}

void index_trash(Database *index, const Digest *name)
{
    SQL_RUN(index, "INSERT OR IGNORE INTO trash VALUES (?)", SQL_DIGEST(name));
}

static void remove_block(Database *index, const Digest *name, int64_t bytes)
{
    expect_one(index, SQL_RUN(index, "DELETE FROM block WHERE name = ?", SQL_DIGEST(name)));
    SQL_RUN(index, "UPDATE total SET bytes = bytes - ?", SQL_NUMBER(bytes));
    index_trash(index, name);
}

/* Removes the block and its ancestors, as far as nothing keeps them. True if it stops sooner, at
 * `*name`, having freed the wanted bytes. */
static bool prune(Database *index, Digest *name, int64_t wanted)
{
    for (;;) {
        Query unused = SQL_QUERY(index,
                                 "SELECT parent, bytes FROM block WHERE name = ?1"
                                 " AND NOT EXISTS (SELECT 1 FROM block WHERE parent = ?1)"
                                 " AND NOT EXISTS (SELECT 1 FROM checkpoint WHERE last_block = ?1)"
                                 " AND NOT EXISTS (SELECT 1 FROM writing WHERE last_block = ?1)",
                                 SQL_DIGEST(name));
        if (!query_next(unused)) {
            return false;
        }
        if (wanted <= 0) {
            return true;
        }
        Digest parent = query_digest(unused, 0);
        int64_t bytes = query_number(unused, 1);
        remove_block(index, name, bytes);
        wanted -= MAX(bytes, 0);
        *name = parent;
    }
}

/* ---- Checkpoints ---- */

/* `row` is at the checkpoint's page, last_block, arithmetic and used. One without a snapshot
 * shrinks from its end, and keeps its place in the order. */
static void evict(Database *index, Query row, int64_t wanted)
{
    Digest page = query_digest(row, 0);
    Digest block = query_digest(row, 1);
    SqlValue arithmetic = SQL_NUMBER(query_number(row, 2));
    SqlValue used = SQL_NUMBER(query_number(row, 3));
    expect_one(index, SQL_RUN(index, "DELETE FROM checkpoint WHERE page = ?", SQL_DIGEST(&page)));
    if (prune(index, &block, digest_equal(&page, &block) ? wanted : EVERYTHING)) {
        SQL_RUN(index,
                "INSERT INTO checkpoint (page, last_block, arithmetic, is_current, used)"
                " VALUES (?1, ?1, ?2, 1, ?3)",
                SQL_DIGEST(&block), arithmetic, used);
    }
}

bool index_evict_down_to(Database *index, int64_t bytes)
{
    for (int64_t held = index_bytes(index); held > bytes; held = index_bytes(index)) {
        Query first = SQL_QUERY(index, "SELECT page, last_block, arithmetic, used FROM checkpoint"
                                       " ORDER BY is_current, used LIMIT 1");
        if (!query_next(first)) {
            return false;
        }
        evict(index, first, held - bytes);
    }
    return true;
}

void index_evict_older_arithmetic(Database *index, int version)
{
    Query older = SQL_QUERY(
        index, "SELECT page, last_block, arithmetic, used FROM checkpoint WHERE arithmetic < ?",
        SQL_NUMBER(version));
    while (query_next(older)) {
        evict(index, older, EVERYTHING);
    }
}

void index_abandon_write(Database *index, int64_t number)
{
    Query row =
        SQL_QUERY(index, "SELECT last_block FROM writing WHERE number = ?", SQL_NUMBER(number));
    if (query_next(row)) {
        Digest block = query_digest(row, 0);
        expect_one(index,
                   SQL_RUN(index, "DELETE FROM writing WHERE number = ?", SQL_NUMBER(number)));
        prune(index, &block, EVERYTHING);
    }
}

/* ---- Damage ---- */

void index_drop_block(Database *index, const BlockLayout *layout, const Digest *name)
{
    Query row =
        SQL_QUERY(index, "SELECT parent FROM block WHERE name = ? AND listed", SQL_DIGEST(name));
    if (!query_next(row)) {
        return;
    }
    Digest parent = query_digest(row, 0);
    /* The ORDER BY has it collect all rows before the first is deleted. */
    Query below = SQL_QUERY(index,
                            "WITH RECURSIVE below (name) AS (VALUES (?) UNION"
                            " SELECT block.name FROM block JOIN below ON parent = below.name)"
                            " SELECT name, bytes FROM below JOIN block USING (name) ORDER BY bytes",
                            SQL_DIGEST(name));
    while (query_next(below)) {
        Digest block = query_digest(below, 0);
        remove_block(index, &block, query_number(below, 1));
        SQL_RUN(index, "DELETE FROM checkpoint WHERE last_block = ?", SQL_DIGEST(&block));
        SQL_RUN(index, "DELETE FROM writing WHERE last_block = ?", SQL_DIGEST(&block));
    }
    /* Without snapshots, the pages before it are still a checkpoint. */
    if (layout->snapshot_bytes == 0) {
        index_refresh(index, layout, &parent);
    }
    prune(index, &parent, EVERYTHING);
}

/* ---- Files ---- */

/* Returns how many names it took out. */
static int delete_batch(Database *index)
{
    int count = 0;
    for (; count < TRASH_BATCH; count++) {
        Query first =
            SQL_QUERY(index, "SELECT name, name IN (SELECT name FROM block) FROM trash LIMIT 1");
        if (!query_next(first)) {
            break;
        }
        Digest name = query_digest(first, 0);
        if (!query_number(first, 1)) {
            block_delete(index->options.folder, &name);
        }
        expect_one(index, SQL_RUN(index, "DELETE FROM trash WHERE name = ?", SQL_DIGEST(&name)));
    }
    return count;
}

void index_empty_trash(Database *index)
{
    database_begin_reading(index);
    bool has_more = query_single(SQL_QUERY(index, "SELECT 1 FROM trash LIMIT 1"));
    while (database_commit(index) && has_more && !database_has_given_up(index)) {
        usleep(TRASH_PAUSE_MICROSECONDS);
        database_begin_writing(index);
        has_more = delete_batch(index) == TRASH_BATCH;
    }
}
