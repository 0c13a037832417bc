#include "engine/cutter.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"

struct Cutter {
    void (*wake)(void *context);
    void *context;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    PromptImage *image;
    bool has_failed;
    Error error;
    bool is_closing;
};

/* NULL on closing. */
static PromptImage *await_image(Cutter *cutter)
{
    pthread_mutex_lock(&cutter->lock);
    while (!cutter->is_closing && (!cutter->image || cutter->has_failed)) {
        pthread_cond_wait(&cutter->changed, &cutter->lock);
    }
    PromptImage *image = cutter->is_closing ? NULL : cutter->image;
    pthread_mutex_unlock(&cutter->lock);
    return image;
}

static void *cutter_main(void *context)
{
    Cutter *cutter = context;
    pthread_setname_np(pthread_self(), "nybble-images");
    for (PromptImage *image = NULL; (image = await_image(cutter));) {
        Error error = {0};
        bool is_cut = prompt_image_cut(image, &error);
        pthread_mutex_lock(&cutter->lock);
        cutter->image = is_cut ? NULL : image;
        cutter->has_failed = !is_cut;
        cutter->error = error;
        pthread_mutex_unlock(&cutter->lock);
        prompt_image_release(is_cut ? image : NULL);
        cutter->wake(cutter->context);
    }
    return NULL;
}

static void cutter_free(Cutter *cutter)
{
    prompt_image_release(cutter->image);
    pthread_cond_destroy(&cutter->changed);
    pthread_mutex_destroy(&cutter->lock);
    free(cutter);
}

Cutter *cutter_open(void (*wake)(void *context), void *context, Error *error)
{
    Cutter *cutter = memory_new(1, sizeof *cutter);
    cutter->wake = wake;
    cutter->context = context;
    pthread_mutex_init(&cutter->lock, NULL);
    pthread_cond_init(&cutter->changed, NULL);
    errno = pthread_create(&cutter->thread, NULL, cutter_main, cutter);
    if (errno != 0) {
        error_errno(error, "cannot start a thread to decode images");
        cutter_free(cutter);
        return NULL;
    }
    return cutter;
}

void cutter_close(Cutter *cutter)
{
    if (!cutter) {
        return;
    }
    pthread_mutex_lock(&cutter->lock);
    cutter->is_closing = true;
    pthread_cond_signal(&cutter->changed);
    pthread_mutex_unlock(&cutter->lock);
    pthread_join(cutter->thread, NULL);
    cutter_free(cutter);
}

void cutter_offer(Cutter *cutter, PromptImage *image)
{
    pthread_mutex_lock(&cutter->lock);
    if (!cutter->image) {
        cutter->image = prompt_image_retain(image);
        pthread_cond_signal(&cutter->changed);
    }
    pthread_mutex_unlock(&cutter->lock);
}

PromptImage *cutter_take_failure(Cutter *cutter, Error *error)
{
    pthread_mutex_lock(&cutter->lock);
    PromptImage *image = cutter->has_failed ? cutter->image : NULL;
    if (image) {
        *error = cutter->error;
        cutter->image = NULL;
        cutter->has_failed = false;
    }
    pthread_mutex_unlock(&cutter->lock);
    return image;
}
