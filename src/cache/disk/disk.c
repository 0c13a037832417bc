#include "cache/disk/disk.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/memory.h"
#include "cache/disk/janitor.h"
#include "cache/disk/notes.h"

#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)
#define DEFAULT_MAX_BYTES (256 * GIB)

enum {
    /* Notes get this part of the size limit, up to a size. */
    NOTES_DIVISOR = 16,
    NOTES_MAX_BYTES = 256 << 20,
    READ_AHEAD_BYTES = 32 << 20,
    FIND_PATIENCE_SECONDS = 1,
    PATIENCE_SECONDS = 10,
    CLOSE_SECONDS = 5,
};

struct Disk {
    Folder folder;
    BlockLayout layout;
    int64_t max_bytes; /* of blocks */
    _Atomic int64_t held_bytes;
    /* The index, for each calling thread. */
    Database finder;
    Database reader;
    Database writer;
    Janitor janitor;
    Notes notes;
};

/* ---- Opening ---- */

static int64_t held_bytes(Database *index)
{
    database_begin_reading(index);
    int64_t bytes = index_bytes(index);
    return database_commit(index) ? bytes : 0;
}

static int64_t choose_limit(Disk *disk, size_t asked)
{
    int64_t held = held_bytes(&disk->finder);
    disk->held_bytes = held;
    int64_t free_bytes = folder_free_bytes(&disk->folder);
    int64_t suitable = MIN(DEFAULT_MAX_BYTES, (MAX(free_bytes, 0) + held) / 2);
    int64_t limit = asked > 0 ? (int64_t)MIN(asked, (size_t)INT64_MAX / 4) : suitable;
    log_line(&disk->folder.log, LOG_INFO, "disk cache: %s holds %.2f GiB of at most %.2f GiB",
             disk->folder.path, (double)held / GIB, (double)limit / GIB);
    return limit;
}

Disk *disk_open(const DiskOptions *options, Error *error)
{
    assert(options->page_bytes > 0);
    Disk *disk = memory_new(1, sizeof *disk);
    Folder *folder = &disk->folder;
    if (!folder_init(folder, options->folder, options->log, error)) {
        disk_close(disk);
        return NULL;
    }
    disk->layout = block_layout(options->identity, options->page_bytes, options->snapshot_bytes);
    disk->finder = index_database(folder, FIND_PATIENCE_SECONDS);
    disk->reader = index_database(folder, PATIENCE_SECONDS);
    disk->writer = index_database(folder, PATIENCE_SECONDS);

    int64_t limit = choose_limit(disk, options->max_bytes);
    int64_t note_bytes = MIN(limit / NOTES_DIVISOR, NOTES_MAX_BYTES);
    disk->max_bytes = limit - note_bytes;
    disk->janitor.index = index_database(folder, PATIENCE_SECONDS);
    disk->janitor.layout = &disk->layout;
    disk->janitor.max_bytes = disk->max_bytes;
    disk->janitor.arithmetic = options->arithmetic;
    if (!janitor_start(&disk->janitor, error) ||
        !notes_start(&disk->notes, folder, options->identity, note_bytes, error)) {
        disk_close(disk);
        return NULL;
    }
    return disk;
}

void disk_close(Disk *disk)
{
    if (!disk) {
        return;
    }
    bool notes_stopped = notes_stop(&disk->notes, CLOSE_SECONDS);
    bool janitor_stopped = janitor_stop(&disk->janitor, CLOSE_SECONDS);
    if (!notes_stopped || !janitor_stopped) {
        log_line(&disk->folder.log, LOG_WARNING, "disk cache: %s does not answer: leaving it",
                 disk->folder.path);
        disk->folder.is_muted = true;
        return;
    }
    database_close(&disk->finder);
    database_close(&disk->reader);
    database_close(&disk->writer);
    folder_free(&disk->folder);
    free(disk);
}

DiskUsage disk_usage(const Disk *disk)
{
    int64_t held = disk->held_bytes;
    return (DiskUsage){(size_t)MAX(held, 0), (size_t)disk->max_bytes};
}

/* ---- Finding and reading ---- */

bool disk_find(Disk *disk, const CacheQuery *query, Manifest *found)
{
    database_begin_reading(&disk->finder);
    bool is_found = index_find(&disk->finder, &disk->layout, query, found);
    if (!database_commit(&disk->finder) || !is_found) {
        return false;
    }
    Digest page = block_page_name(&disk->layout, &found->pages[manifest_page_count(found) - 1].key);
    janitor_note_hit(&disk->janitor, &page);
    return true;
}

static void delist(Disk *disk, const Block *block)
{
    database_begin_writing(&disk->reader);
    /* It may have been evicted, and stored again since. */
    if (!block_is_present(&disk->folder, block)) {
        index_drop_block(&disk->reader, &disk->layout, &block->name);
    }
    database_commit(&disk->reader);
    worker_wake(&disk->janitor.worker);
}

bool disk_read(Disk *disk, const Manifest *manifest, void *const *data)
{
    int count = 0;
    Block *blocks = blocks_of(&disk->layout, manifest, &count);
    /* The disk fetches the next files while this one is copied and checked. */
    int window = (int)DIVIDE_UP(READ_AHEAD_BYTES, disk->layout.page_bytes);
    int ahead = 0;
    BlockState state = BLOCK_INTACT;
    for (int i = 0; i < count && state == BLOCK_INTACT; i++) {
        for (; ahead < count && ahead <= i + window; ahead++) {
            if (data[ahead]) {
                block_read_ahead(&disk->folder, &blocks[ahead]);
            }
        }
        state = data[i] ? block_read(&disk->folder, &blocks[i], data[i]) : BLOCK_INTACT;
        if (state == BLOCK_LOST) {
            delist(disk, &blocks[i]);
        }
    }
    free(blocks);
    return state == BLOCK_INTACT;
}

/* ---- Writing ---- */

/* Gives the write a number that no other has had, and returns the lock on it or -1. */
static int lock_write(Disk *disk, Write *write)
{
    uint64_t bits = 0;
    int lock = -1;
    Error error;
    if (!folder_make(&disk->folder, &error)) {
        folder_complain(&disk->folder, TROUBLE_WRITING, "%s", error.message);
        return -1;
    }
    if (getrandom(&bits, sizeof bits, 0) == sizeof bits) {
        write->number = (int64_t)(bits >> 2) + 1;
        lock = folder_lock(&disk->folder, write->number, 0);
    }
    if (lock < 0) {
        folder_complain(&disk->folder, TROUBLE_WRITING, "cannot write in %s: %s", disk->folder.path,
                        strerror(errno));
    }
    return lock;
}

static int64_t bytes_of(const Write *write)
{
    int64_t bytes = 0;
    for (int i = 0; i < write->count; i++) {
        bytes += block_disk_bytes(&write->blocks[i]);
    }
    return bytes;
}

/* If there is no room to be made, nothing is evicted. */
static bool reserve(Disk *disk, const Write *write, int *listed)
{
    Database *index = &disk->writer;
    database_begin_writing(index);
    janitor_refresh_hits(&disk->janitor, index);
    /* Others may have filled the file system since the limit was chosen. */
    int64_t within_reach = index_bytes(index) + folder_free_bytes(&disk->folder);
    int64_t limit = MIN(disk->max_bytes, within_reach);
    *listed = index_begin_write(index, write);
    index_continue_conversation(index, write);
    int64_t bytes = bytes_of(write);
    bool fits = *listed == write->count || (bytes <= limit && index_evict_down_to(index, limit));
    if (!fits && database_is_well(index)) {
        folder_complain(&disk->folder, TROUBLE_NO_ROOM,
                        "no room for a checkpoint of %d tokens (%.1f MiB): %s",
                        write->manifest->rows, (double)bytes / MIB,
                        limit < disk->max_bytes ? "the disk is full" : "raise --cache-disk");
        database_cancel(index);
    }
    return database_commit(index);
}

/* A file that is not listed is not trusted: it may be one that went with a damaged ancestor. */
static bool write_blocks(Disk *disk, const Write *write, int listed, void *const *data)
{
    for (int i = 0; i < write->count; i++) {
        const Block *block = &write->blocks[i];
        if (i < listed && block_is_present(&disk->folder, block)) {
            continue;
        }
        if (!data[i] || !block_write(&disk->folder, block, data[i], write->number)) {
            return false;
        }
    }
    return true;
}

static bool finish(Disk *disk, const Write *write, int listed)
{
    database_begin_writing(&disk->writer);
    bool is_listed = index_finish_write(&disk->writer, write, listed);
    disk->held_bytes = index_bytes(&disk->writer);
    return database_commit(&disk->writer) && is_listed;
}

static void abandon(Disk *disk, const Write *write)
{
    Database *index = &disk->writer;
    database_begin_writing(index);
    index_abandon_write(index, write->number);
    /* Their rows may have gone while they were written. */
    for (int i = 0; i < write->count; i++) {
        index_trash(index, &write->blocks[i].name);
    }
    database_commit(index);
    index_empty_trash(index);
}

static bool store(Disk *disk, const Write *write, void *const *data)
{
    int listed = 0;
    if (!reserve(disk, write, &listed)) {
        return false;
    }
    index_empty_trash(&disk->writer);
    if (write_blocks(disk, write, listed, data) && finish(disk, write, listed)) {
        return true;
    }
    abandon(disk, write);
    return false;
}

bool disk_write(Disk *disk, const Manifest *manifest, void *const *data)
{
    Write write = {.layout = &disk->layout, .manifest = manifest};
    int lock = lock_write(disk, &write);
    if (lock < 0) {
        return false;
    }
    Block *blocks = blocks_of(&disk->layout, manifest, &write.count);
    write.blocks = blocks;
    bool is_stored = store(disk, &write, data);
    free(blocks);
    close(lock);
    return is_stored;
}

/* ---- Notes ---- */

void disk_add_note(Disk *disk, const void *note, size_t size)
{
    notes_add(&disk->notes, note, size);
}

void disk_read_notes(Disk *disk, size_t max_bytes, NoteReader *reader, void *context)
{
    notes_read(&disk->notes, max_bytes, reader, context);
}
