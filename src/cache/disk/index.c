/* The tables, and how a checkpoint gets into them. */
#include "cache/disk/index.h"

#include <xxhash.h>

#include "kernels/arithmetic.h"

enum {
    MAX_FORK_CHECKPOINTS = 4, /* a turn ends in two, and may have been handed others */
};

static const char SCHEMA[] =
    "CREATE TABLE block (name BLOB PRIMARY KEY, parent BLOB, prefix BLOB, types INTEGER,"
    "  bytes INTEGER, listed INTEGER) WITHOUT ROWID;"
    "CREATE INDEX block_by_parent ON block (parent);"
    "CREATE INDEX block_by_prefix ON block (prefix, listed);"
    "CREATE TABLE checkpoint (page BLOB PRIMARY KEY, last_block BLOB, arithmetic INTEGER,"
    "  is_current INTEGER, used INTEGER, stem BLOB, row_count INTEGER, kind INTEGER,"
    "  request INTEGER, previous_turn INTEGER, last_user INTEGER, checksum INTEGER) WITHOUT ROWID;"
    "CREATE INDEX checkpoint_by_last_block ON checkpoint (last_block);"
    "CREATE INDEX checkpoint_by_use ON checkpoint (is_current, used);"
    "CREATE INDEX checkpoint_by_stem ON checkpoint (stem, row_count);"
    "CREATE INDEX checkpoint_by_request ON checkpoint (request);"
    "CREATE TABLE writing (number INTEGER PRIMARY KEY, last_block BLOB);"
    "CREATE TABLE trash (name BLOB PRIMARY KEY) WITHOUT ROWID;"
    "CREATE TABLE total (bytes INTEGER);"
    "INSERT INTO total VALUES (0);";

Database index_database(Folder *folder, double patience)
{
    return (Database){.options = {folder, "index.sqlite", SCHEMA, patience, NULL}};
}

int64_t index_bytes(Database *index)
{
    int64_t bytes = query_single(SQL_QUERY(index, "SELECT bytes FROM total"));
    if (bytes < 0 || bytes > INT64_MAX / 4) {
        database_condemn(index);
        return 0;
    }
    return bytes;
}

/* A manifest does not hold the key that the salt gives, so all short checkpoints share a stem. */
Digest index_stem(const BlockLayout *layout, int pages, const Digest *tokens)
{
    return pages > 0 ? block_prefix(layout, tokens) : layout->seed;
}

/* ---- Labels ---- */

/* SQLite has no checksums, and the kind decides whether a request may take over row types. */
static uint64_t label_checksum(const Digest *page, const CheckpointLabel *label)
{
    const struct {
        Digest page;
        uint64_t label[4];
    } covered = {*page, {label->kind, label->request, label->previous_turn, label->last_user}};
    return XXH3_64bits(&covered, sizeof covered);
}

CheckpointLabel index_label(Database *index, const Digest *page)
{
    Query row = SQL_QUERY(index,
                          "SELECT kind, request, previous_turn, last_user, checksum"
                          " FROM checkpoint WHERE page = ? AND kind != 0",
                          SQL_DIGEST(page));
    if (!query_next(row)) {
        return (CheckpointLabel){0};
    }
    CheckpointLabel label = {
        .kind = (CheckpointKind)query_number(row, 0),
        .request = query_number(row, 1),
        .previous_turn = query_number(row, 2),
        .last_user = (int)query_number(row, 3),
    };
    if (label_checksum(page, &label) != (uint64_t)query_number(row, 4)) {
        database_condemn(index);
        return (CheckpointLabel){0};
    }
    return label;
}

static void set_label(Database *index, const Digest *page, const CheckpointLabel *label)
{
    SQL_RUN(index,
            "UPDATE checkpoint SET kind = ?, request = ?, previous_turn = ?, last_user = ?,"
            " checksum = ? WHERE page = ?",
            SQL_NUMBER(label->kind), SQL_NUMBER(label->request), SQL_NUMBER(label->previous_turn),
            SQL_NUMBER(label->last_user), SQL_NUMBER(label_checksum(page, label)),
            SQL_DIGEST(page));
}

/* ---- The order of eviction ---- */

void index_refresh(Database *index, const BlockLayout *layout, const Digest *page)
{
    /* Any page is a checkpoint then, and needs a row to outlast what lies beyond it. */
    if (layout->snapshot_bytes == 0) {
        SQL_RUN(index,
                "INSERT OR IGNORE INTO checkpoint (page, last_block, arithmetic)"
                " SELECT name, name, ? FROM block WHERE name = ? AND listed",
                SQL_NUMBER(ARITHMETIC_VERSION), SQL_DIGEST(page));
    }
    SQL_RUN(index,
            "UPDATE checkpoint SET is_current = 1,"
            " used = 1 + (SELECT ifnull(max(used), 0) FROM checkpoint WHERE is_current = 1)"
            " WHERE page = ?",
            SQL_DIGEST(page));
}

/* Picks the checkpoints of the turn before ?2 that can be superseded. */
#define OF_TURN_BEFORE                                  \
    " WHERE kind < ?1 AND request != ?2 AND request IN" \
    " (SELECT previous_turn FROM checkpoint WHERE request = ?2)"

/* Hands a possible fork on to the turn that was continued, so that the next one decides again. */
static void keep_fork(Database *index, const Write *write)
{
    const CheckpointLabel *own = &write->manifest->label;
    int turns_last_user = (int)query_single(
        SQL_QUERY(index, "SELECT max(last_user) FROM checkpoint WHERE request = ?",
                  SQL_NUMBER(own->previous_turn)));
    Query row = SQL_QUERY(index,
                          "SELECT page FROM checkpoint" OF_TURN_BEFORE
                          " AND is_current AND last_user < ?3 ORDER BY row_count DESC",
                          SQL_NUMBER(CHECKPOINT_BRANCH), SQL_NUMBER(own->previous_turn),
                          SQL_NUMBER(own->last_user));
    Digest pages[MAX_FORK_CHECKPOINTS];
    int count = 0;
    while (count < MAX_FORK_CHECKPOINTS && query_next(row)) {
        pages[count++] = query_digest(row, 0);
    }
    for (int i = 0; i < count; i++) {
        CheckpointLabel label = index_label(index, &pages[i]);
        if (checkpoint_may_be_a_fork(&label, turns_last_user, own->last_user)) {
            label.request = own->previous_turn;
            set_label(index, &pages[i], &label);
            index_refresh(index, write->layout, &pages[i]);
        }
    }
}

/* The turn that was continued keeps what it saved, as this may be a side question. */
static void supersede_turn_before(Database *index, const Write *write)
{
    keep_fork(index, write);
    SQL_RUN(index, "UPDATE checkpoint SET is_current = 0" OF_TURN_BEFORE,
            SQL_NUMBER(CHECKPOINT_BRANCH), SQL_NUMBER(write->manifest->label.previous_turn));
}

void index_continue_conversation(Database *index, const Write *write)
{
    const Manifest *manifest = write->manifest;
    const CheckpointLabel *own = &manifest->label;
    /* Without snapshots, a conversation's earlier checkpoints are pages of its later ones. */
    if (write->layout->snapshot_bytes == 0) {
        return;
    }
    if (own->previous_turn != 0) {
        supersede_turn_before(index, write);
    }
    bool seeks_last_user = manifest->rows > own->last_user;
    for (int i = manifest_page_count(manifest) - 2; i >= 0; i--) {
        const Digest *page = &write->blocks[i].name;
        CheckpointLabel label = index_label(index, page);
        bool is_last_user = seeks_last_user && label.kind != CHECKPOINT_NONE &&
                            manifest_page_end(manifest, i) <= own->last_user;
        if (is_last_user && own->previous_turn != 0 && label.request != own->request) {
            label.request = own->previous_turn; /* so that a later turn decides again */
            set_label(index, page, &label);
        }
        if (is_last_user || label.kind >= CHECKPOINT_BRANCH) {
            index_refresh(index, write->layout, page);
        }
        seeks_last_user = seeks_last_user && !is_last_user;
    }
}

/* ---- Writing ---- */

/* Returns the bytes that it adds: none if another write has given it a row. */
static int64_t add_block(Database *index, const Write *write, int number)
{
    const Block *block = &write->blocks[number];
    bool is_page = number < manifest_page_count(write->manifest);
    const PageName *page = is_page ? &write->manifest->pages[number] : NULL;
    Digest prefix = page ? block_prefix(write->layout, &page->key.tokens) : (Digest){0};
    int added = SQL_RUN(
        index, "INSERT OR IGNORE INTO block VALUES (?, ?, ?, ?, ?, 0)", SQL_DIGEST(&block->name),
        number > 0 ? SQL_DIGEST(&write->blocks[number - 1].name) : SQL_NULL,
        page ? SQL_DIGEST(&prefix) : SQL_NULL, page ? SQL_NUMBER(page->types) : SQL_NULL,
        SQL_NUMBER(block_disk_bytes(block)));
    return added * block_disk_bytes(block);
}

static bool is_listed(Database *index, const Digest *name)
{
    return query_single(
        SQL_QUERY(index, "SELECT listed FROM block WHERE name = ?", SQL_DIGEST(name)));
}

int index_begin_write(Database *index, const Write *write)
{
    /* A listed block's ancestors are listed. */
    int listed = write->count;
    while (listed > 0 && !is_listed(index, &write->blocks[listed - 1].name)) {
        listed--;
    }
    int64_t bytes = 0;
    for (int i = listed; i < write->count; i++) {
        bytes += add_block(index, write, i);
    }
    SQL_RUN(index, "UPDATE total SET bytes = bytes + ?", SQL_NUMBER(bytes));
    SQL_RUN(index, "INSERT INTO writing VALUES (?, ?)", SQL_NUMBER(write->number),
            SQL_DIGEST(&write->blocks[write->count - 1].name));
    return listed;
}

bool index_finish_write(Database *index, const Write *write, int listed)
{
    if (!SQL_RUN(index, "DELETE FROM writing WHERE number = ?", SQL_NUMBER(write->number))) {
        return false;
    }
    for (int i = listed; i < write->count; i++) {
        SQL_RUN(index, "UPDATE block SET listed = 1 WHERE name = ?",
                SQL_DIGEST(&write->blocks[i].name));
    }
    const Manifest *manifest = write->manifest;
    const Digest *page = &write->blocks[manifest_page_count(manifest) - 1].name;
    CheckpointLabel older = index_label(index, page);
    CheckpointLabel label = manifest->label.kind == CHECKPOINT_NONE ? older : manifest->label;
    label.kind = MAX(label.kind, older.kind);

    int whole = manifest->rows / PAGE_TOKENS;
    Digest stem = index_stem(write->layout, whole, &manifest->pages[MAX(whole - 1, 0)].key.tokens);
    SQL_RUN(index,
            "REPLACE INTO checkpoint (page, last_block, arithmetic, stem, row_count)"
            " VALUES (?, ?, ?, ?, ?)",
            SQL_DIGEST(page), SQL_DIGEST(&write->blocks[write->count - 1].name),
            SQL_NUMBER(ARITHMETIC_VERSION), SQL_DIGEST(&stem), SQL_NUMBER(manifest->rows));
    set_label(index, page, &label);
    index_refresh(index, write->layout, page);
    return true;
}
