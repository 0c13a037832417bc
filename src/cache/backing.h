/* What lies behind the pools of all replicas: the memory of the RAM tier, and the disk. */
#pragma once

#include <pthread.h>

#include "cache/disk/disk.h"
#include "cache/errand.h"
#include "cache/pinner.h"

typedef struct {
    Device *device; /* any of them, for pinning */
    size_t page_bytes;
    int ram_pages;
    Disk *disk; /* borrowed, or NULL */
    Log log;
} BackingOptions;

typedef struct {
    char *ram;
    size_t ram_bytes;
    size_t ram_stride; /* from one block to the next */
    Pinner *pinner;
    Disk *disk;
    /* The disk takes one errand of each kind at a time, so the replicas' threads take turns. */
    pthread_mutex_t turns[ERRAND_KINDS];
} Backing;

/* What a block takes in RAM. */
size_t backing_block_bytes(size_t page_bytes);

/* RAM is taken from the system only as it is used. */
Backing *backing_open(const BackingOptions *options, Error *error);

/* Takes NULL. If a thread is stuck in the disk, this only unpins, and the rest is never freed. */
void backing_close(Backing *backing, bool has_stuck_thread);
