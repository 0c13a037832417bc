/* Where an image's bytes come from: base64, a data URL, or a host that the operator allows. A media
 * type is never believed; image_probe() looks at the bytes.
 *
 * Each reader fills an empty buffer, which the caller frees, after a failure too. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "base/error.h"

/* Either alphabet, with or without padding, white space and percent escapes. */
bool image_read_base64(const char *text, size_t size, Buffer *bytes, Error *error);

bool image_is_data_url(const char *url, size_t size);
bool image_read_data_url(const char *url, size_t size, Buffer *bytes, Error *error);

typedef struct {
    const char *const *hosts; /* each a whole name or address, with ":PORT" to allow only that */
    size_t host_count;
    double seconds; /* for one image, with all of its redirects */
    size_t max_bytes;
} FetchRules;

typedef struct ImageFetcher ImageFetcher;

/* Copies the rules. It needs libcurl only if they name a host. Open it before threads use it. */
ImageFetcher *image_fetcher_open(const FetchRules *rules, Error *error);
void image_fetcher_close(ImageFetcher *fetcher);

/* Gets an http or https URL, directly and with no credentials. It blocks, and many threads may call
 * it at once. Setting `cancelled`, which may be NULL, ends it within about 20 ms. Whatever is wrong
 * with the URL or its host is ERROR_INVALID. */
bool image_fetch(const ImageFetcher *fetcher, const char *url, size_t size,
                 const atomic_bool *cancelled, Buffer *bytes, Error *error);
