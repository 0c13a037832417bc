#include "server/downloads.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

bool downloads_are_due(const Downloads *downloads)
{
    return downloads->count > 0 && !downloads->were_tried;
}

static bool has_url(const Download *download, const char *url, size_t size)
{
    return download->url.size == size && memcmp(buffer_text(&download->url), url, size) == 0;
}

bool downloads_find(Downloads *downloads, const char *url, size_t size, const Buffer **bytes,
                    Error *error)
{
    size_t index = 0;
    while (index < downloads->count && !has_url(&downloads->items[index], url, size)) {
        index++;
    }
    *bytes = index < downloads->fetched ? &downloads->items[index].bytes : NULL;
    if (downloads->were_tried) {
        return *bytes || error_set(error, ERROR_INVALID, "%s", downloads->error.message);
    }
    if (index == downloads->count) {
        downloads->items = memory_grow(downloads->items, &downloads->capacity, index + 1,
                                       sizeof *downloads->items);
        downloads->items[downloads->count++] = (Download){0};
        buffer_append(&downloads->items[index].url, url, size);
    }
    return true;
}

void downloads_fetch(Downloads *downloads, const ImageFetcher *fetcher, size_t max_bytes,
                     const atomic_bool *cancelled)
{
    double deadline = clock_seconds() + DOWNLOADS_SECONDS;
    downloads->were_tried = true;
    for (; downloads->fetched < downloads->count; downloads->fetched++) {
        Download *next = &downloads->items[downloads->fetched];
        if (clock_seconds() > deadline || downloads->bytes > max_bytes) {
            error_set(&downloads->error, ERROR_INVALID,
                      "a request's remote images may take %d s and %zu bytes in all",
                      DOWNLOADS_SECONDS, max_bytes);
            return;
        }
        if (!image_fetch(fetcher, buffer_text(&next->url), next->url.size, cancelled, &next->bytes,
                         &downloads->error)) {
            buffer_free(&next->bytes);
            return;
        }
        downloads->bytes += next->bytes.size;
    }
}

void downloads_free(Downloads *downloads)
{
    for (size_t i = 0; i < downloads->count; i++) {
        buffer_free(&downloads->items[i].url);
        buffer_free(&downloads->items[i].bytes);
    }
    free(downloads->items);
    *downloads = (Downloads){0};
}
