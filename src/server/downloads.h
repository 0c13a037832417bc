/* The remote images of one request. A worker must not wait for another host, so it reads such a
 * body twice. The first reading lists the URLs, a thread of another pool fetches them, and the
 * second finds them here. */
#pragma once

#include "image/source.h"

enum {
    DOWNLOAD_SECONDS = 10,  /* for one image */
    DOWNLOADS_SECONDS = 60, /* after which a request's next one is not begun */
};

typedef struct {
    Buffer url;
    Buffer bytes;
} Download;

/* A zeroed one is empty. */
typedef struct Downloads {
    Download *items; /* each URL once */
    size_t count;
    size_t capacity;
    bool were_tried;
    size_t fetched; /* the first so many have their bytes */
    size_t bytes;   /* of those */
    Error error;    /* why the next one has none */
} Downloads;

/* Whether URLs are listed that have yet to be fetched. */
bool downloads_are_due(const Downloads *downloads);

/* Lists the URL and sets `*bytes` to NULL, or after downloads_fetch() lends its bytes. */
bool downloads_find(Downloads *downloads, const char *url, size_t size, const Buffer **bytes,
                    Error *error);

/* Blocks. It stops at the first failure, and once it has over `max_bytes`. */
void downloads_fetch(Downloads *downloads, const ImageFetcher *fetcher, size_t max_bytes,
                     const atomic_bool *cancelled);

/* Leaves it empty. */
void downloads_free(Downloads *downloads);
