#include "cache/pinner.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/memory.h"

enum {
    SPAN_BYTES = 32 << 20,
};

typedef enum {
    SPAN_NONE,
    SPAN_FAULTING,
    SPAN_DUE, /* it goes before the next pause, or pauses in a row would starve it */
} SpanState;

struct Pinner {
    PinnerOptions options;
    size_t span_bytes;

    pthread_mutex_t lock; /* guards the rest, and is never held for long */
    pthread_cond_t changed;
    size_t pinned_bytes;
    SpanState next_span;
    bool has_failed;
    int pauses;
};

Pinner *pinner_new(const PinnerOptions *options)
{
    Pinner *pinner = memory_new(1, sizeof *pinner);
    pinner->options = *options;
    pinner->span_bytes = DIVIDE_UP(SPAN_BYTES, options->block_bytes) * options->block_bytes;
    pthread_mutex_init(&pinner->lock, NULL);
    pthread_cond_init(&pinner->changed, NULL);
    return pinner;
}

void pinner_free(Pinner *pinner)
{
    if (!pinner) {
        return;
    }
    Device *device = pinner->options.device;
    for (size_t start = 0; start < pinner->pinned_bytes; start += pinner->span_bytes) {
        device->methods->unpin(device, pinner->options.memory + start);
    }
    pthread_cond_destroy(&pinner->changed);
    pthread_mutex_destroy(&pinner->lock);
    free(pinner);
}

/* With the lock held. It lets go of it for the slow parts. */
static void pin_next_span(Pinner *pinner)
{
    const PinnerOptions *options = &pinner->options;
    char *span = options->memory + pinner->pinned_bytes;
    size_t bytes = MIN(pinner->span_bytes, options->bytes - pinner->pinned_bytes);
    pinner->next_span = SPAN_FAULTING;
    pthread_mutex_unlock(&pinner->lock);
    /* The driver would otherwise fault the pages in while steps wait for its lock. */
    (void)madvise(span, bytes, MADV_POPULATE_WRITE);

    pthread_mutex_lock(&pinner->lock);
    pinner->next_span = SPAN_DUE;
    while (pinner->pauses > 0) {
        pthread_cond_wait(&pinner->changed, &pinner->lock);
    }
    pthread_mutex_unlock(&pinner->lock);
    bool is_pinned = options->device->methods->pin(options->device, span, bytes);
    if (!is_pinned) {
        log_line(&options->log, LOG_WARNING,
                 "no more of --cache-ram can be pinned, so restoring from it will be slower");
    }

    pthread_mutex_lock(&pinner->lock);
    pinner->pinned_bytes += is_pinned ? bytes : 0;
    pinner->has_failed = !is_pinned;
    pinner->next_span = SPAN_NONE;
    pthread_cond_broadcast(&pinner->changed);
}

void pinner_cover(Pinner *pinner, size_t bytes)
{
    assert(bytes <= pinner->options.bytes);
    pthread_mutex_lock(&pinner->lock);
    while (pinner->pinned_bytes < bytes && !pinner->has_failed) {
        if (pinner->next_span == SPAN_NONE) {
            pin_next_span(pinner);
        } else {
            pthread_cond_wait(&pinner->changed, &pinner->lock);
        }
    }
    pthread_mutex_unlock(&pinner->lock);
}

void pinner_pause(Pinner *pinner)
{
    pthread_mutex_lock(&pinner->lock);
    while (pinner->next_span == SPAN_DUE) {
        pthread_cond_wait(&pinner->changed, &pinner->lock);
    }
    pinner->pauses++;
    pthread_mutex_unlock(&pinner->lock);
}

void pinner_resume(Pinner *pinner)
{
    pthread_mutex_lock(&pinner->lock);
    assert(pinner->pauses > 0);
    pinner->pauses--;
    pthread_cond_broadcast(&pinner->changed);
    pthread_mutex_unlock(&pinner->lock);
}
