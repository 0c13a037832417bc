/* A file mapped read-only, whose pages can be read ahead of their use and given back after it. */
#pragma once

#include <time.h>

#include "base/error.h"

typedef struct {
    const uint8_t *bytes; /* NULL for an empty file */
    size_t size;
    uint64_t inode;
    struct timespec modified;
    struct timespec changed; /* which no program can set back */
} Mapping;

bool mapping_open(const char *path, Mapping *mapping, Error *error);
void mapping_close(Mapping *mapping);

/* Maps the file of `original` again, so that touching a byte reads no more than its page. */
bool mapping_open_for_lookups(const char *path, const Mapping *original, Mapping *mapping,
                              Error *error);

/* Starts to read a small range of some mapping from disk, and does not wait for it. */
void mapping_request(const uint8_t *start, size_t size);

bool mapping_holds(const Mapping *mapping, const void *address);

/* Reads a range in, so that a failing disk is an error here and not a SIGBUS later. Sets errno. */
bool mapping_fetch(const Mapping *mapping, const void *start, size_t size);

/* Takes a range out of the process's resident memory. It can still be read. */
void mapping_release(const Mapping *mapping, const void *start, size_t size);
