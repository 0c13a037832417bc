/* Pins the RAM tier's memory from its start, as far as it is used. Pinning all of it at once would
 * take seconds at the start. Any thread may call these.
 *
 * Device.pin() may wait for the steps in flight, and keep the replicas' threads out of the driver
 * meanwhile. So it must never meet a step that still waits for one of them. */
#pragma once

#include "base/log.h"
#include "kernels/device.h"

typedef struct Pinner Pinner;

typedef struct {
    Device *device;
    char *memory;
    size_t bytes;
    size_t block_bytes; /* no block is pinned in two parts */
    Log log;
} PinnerOptions;

Pinner *pinner_new(const PinnerOptions *options);

/* Unpins all. Takes NULL. */
void pinner_free(Pinner *pinner);

/* Returns when so many bytes are pinned, or no more can be. */
void pinner_cover(Pinner *pinner, size_t bytes);

/* Nothing is pinned from the return of the first until the second. Pausing waits for one span at
 * most, and so for the pauses of other threads. One thread's pauses do not nest. */
void pinner_pause(Pinner *pinner);
void pinner_resume(Pinner *pinner);
