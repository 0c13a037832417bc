/* Runs the errands of one replica's tiers. Each kind of errand has a thread of its own, so a
 * stalled disk holds up no copy, and a long read no look-up. */
#pragma once

#include "cache/backing.h"

typedef struct Storage Storage;

typedef struct {
    Device *device;
    Places places;    /* but for those in RAM */
    Backing *backing; /* borrowed */
    int max_blocks;   /* of one checkpoint */
    /* Called on any thread when an errand has finished. It must not call the storage. */
    void (*wake)(void *context);
    void *context;
} StorageOptions;

Storage *storage_open(const StorageOptions *options, Error *error);

/* Takes NULL. Errands that have not begun never do. Returns false if the disk has still not ended
 * one after this many seconds: that errand, the backing and the disk must then never be freed. */
bool storage_close(Storage *storage, double seconds);

void storage_start(Storage *storage, Errand *errand);

/* Gives a finished errand, or NULL. Returns false once the device has failed. */
bool storage_collect(Storage *storage, Errand **errand, Error *error);
