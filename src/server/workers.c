#include "server/workers.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

/* A shorter task cannot have touched much memory. */
#define TRIM_AFTER_SECONDS 0.025

struct Workers {
    pthread_t *threads;
    int max_large_running;
    int thread_count;
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    TAILQ_HEAD(, Task) waiting;
    int large_running;
    bool closing;
};

/* The first that may start, or NULL. It needs the lock. */
static Task *next_task(const Workers *workers)
{
    Task *task = TAILQ_FIRST(&workers->waiting);
    while (task && task->is_large && workers->large_running == workers->max_large_running) {
        task = TAILQ_NEXT(task, link);
    }
    return task;
}

/* NULL when it is time to stop. */
static Task *take(Workers *workers, bool ended_large)
{
    pthread_mutex_lock(&workers->lock);
    workers->large_running -= ended_large;
    while (!next_task(workers) && !workers->closing) {
        pthread_cond_wait(&workers->changed, &workers->lock);
    }
    Task *task = workers->closing ? NULL : next_task(workers);
    if (task) {
        TAILQ_REMOVE(&workers->waiting, task, link);
        workers->large_running += task->is_large;
    }
    pthread_mutex_unlock(&workers->lock);
    return task;
}

static void *work(void *workers)
{
    bool is_large = false;
    for (Task *task = take(workers, false); task; task = take(workers, is_large)) {
        is_large = task->is_large;
        double began = clock_seconds();
        task->run(task->context);
        if (clock_seconds() - began > TRIM_AFTER_SECONDS) {
            memory_give_back();
        }
    }
    return NULL;
}

Workers *workers_open(int thread_count, Error *error)
{
    Workers *workers = memory_new(1, sizeof *workers);
    workers->threads = memory_new((size_t)thread_count, sizeof *workers->threads);
    workers->max_large_running = thread_count - 1;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    TAILQ_INIT(&workers->waiting);
    for (; workers->thread_count < thread_count; workers->thread_count++) {
        int status = pthread_create(&workers->threads[workers->thread_count], NULL, work, workers);
        if (status != 0) {
            errno = status;
            error_errno(error, "cannot start the server's threads");
            workers_close(workers);
            return NULL;
        }
    }
    return workers;
}

void workers_add(Workers *workers, Task *task)
{
    pthread_mutex_lock(&workers->lock);
    TAILQ_INSERT_TAIL(&workers->waiting, task, link);
    pthread_cond_signal(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
}

void workers_close(Workers *workers)
{
    if (!workers) {
        return;
    }
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->thread_count; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    free(workers->threads);
    free(workers);
}
