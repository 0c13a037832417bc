/* The index of a folder, which all its servers share. docs/disk-format.md describes the tables.
 *
 * Blocks form a tree: a page's parent is the page before it, and a snapshot's parts hang from its
 * last page in a row. A block stays while it has a child, or is the last of a checkpoint or of a
 * write in progress. It gets its row before its file, and its file is deleted only from the trash,
 * in a transaction that sees no such row. So servers need no lock while they read and write blocks.
 *
 * Unless it says otherwise, a function here works within the caller's transaction. */
#pragma once

#include "cache/disk/block.h"
#include "cache/disk/database.h"

Database index_database(Folder *folder, double patience);

/* Of all blocks, those being written included. */
int64_t index_bytes(Database *index);

/* The label of the checkpoint that ends with this page; its kind is NONE if there is none. */
CheckpointLabel index_label(Database *index, const Digest *page);

/* What checkpoints are filed under that have this many whole pages, the last with this key. */
Digest index_stem(const BlockLayout *layout, int pages, const Digest *tokens);

/* Makes the checkpoint that ends with this page the last to go. */
void index_refresh(Database *index, const BlockLayout *layout, const Digest *page);

/* ---- Writing (index.c) ---- */

typedef struct {
    int64_t number; /* of the lock that its writer holds */
    const BlockLayout *layout;
    const Manifest *manifest;
    const Block *blocks;
    int count;
} Write;

/* Gives the blocks their rows, and keeps them from eviction. Returns how many of the first ones are
 * listed already. */
int index_begin_write(Database *index, const Write *write);

/* Once the files are in place. False if a block has been found damaged meanwhile. */
bool index_finish_write(Database *index, const Write *write, int listed);

/* Applies what the checkpoint tells of its conversation to the order of eviction. */
void index_continue_conversation(Database *index, const Write *write);

/* ---- Looking up (lookup.c) ---- */

/* As disk_find(). */
bool index_find(Database *index, const BlockLayout *layout, const CacheQuery *query,
                Manifest *found);

/* ---- Removing (evict.c) ---- */

/* False if writes in progress alone take more than this. */
bool index_evict_down_to(Database *index, int64_t bytes);

/* Those that builds before that ARITHMETIC_VERSION wrote. */
void index_evict_older_arithmetic(Database *index, int version);

void index_abandon_write(Database *index, int64_t number);

/* Removes a listed block with all that needs it. */
void index_drop_block(Database *index, const BlockLayout *layout, const Digest *name);

/* Its file will be deleted, unless it has a row by then. */
void index_trash(Database *index, const Digest *name);

/* Runs transactions of its own. */
void index_empty_trash(Database *index);
