/* The disk tier: checkpoints in a folder, which outlive the process. Several servers, of any
 * models, may share the folder. docs/disk-format.md describes the files.
 *
 * These calls block. disk_find(), disk_read() and disk_write() each have one thread, and none waits
 * while another reads or writes blocks. Trouble with the disk is logged, and is a miss. */
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "cache/manifest.h"

typedef struct Disk Disk;

typedef struct {
    const char *folder; /* made if it is missing */
    size_t max_bytes;   /* for the whole folder; 0 picks a size that suits the file system */
    Digest identity;    /* as in CacheOptions */
    int arithmetic;     /* the device's; what builds before that version wrote is deleted */
    size_t page_bytes;
    size_t snapshot_bytes; /* cut into parts of page_bytes, of which the last may be short */
    Log log;
} DiskOptions;

/* Fails only for a folder that cannot be ours. Whatever is damaged in it is replaced. */
Disk *disk_open(const DiskOptions *options, Error *error);

/* Takes NULL. No other call may be under way. */
void disk_close(Disk *disk);

/* By the rules of cache_find(). `found->pages` has room for the query's rows. */
bool disk_find(Disk *disk, const CacheQuery *query, Manifest *found);

/* Fills the checkpoint's blocks; those that are NULL are not wanted. After a failure they may hold
 * anything. Only a block that is missing or damaged delists the checkpoints that need it. */
bool disk_read(Disk *disk, const Manifest *manifest, void *const *blocks);

/* Stores the blocks that the disk lacks, evicting to make room, and then lists the checkpoint. */
bool disk_write(Disk *disk, const Manifest *manifest, void *const *blocks);

typedef struct {
    size_t bytes; /* of checkpoints, as of the last write here */
    size_t max_bytes;
} DiskUsage;

/* Any thread may call it, and it never waits. */
DiskUsage disk_usage(const Disk *disk);

/* ---- Notes ---- */

/* Keeps a few bytes for later runs with the same identity. Any thread may call it, and it never
 * waits for the disk. The oldest notes make room for new ones. */
void disk_add_note(Disk *disk, const void *note, size_t size);

typedef void NoteReader(void *context, const void *note, size_t size);

/* Gives the newest notes that fit in `max_bytes`, the oldest of them first. */
void disk_read_notes(Disk *disk, size_t max_bytes, NoteReader *reader, void *context);
