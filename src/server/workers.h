/* A few threads for work that would hold up the event loop. Tasks start in the order given, but
 * the large ones never have all the threads. */
#pragma once

#include <sys/queue.h>

#include "base/error.h"

typedef struct Workers Workers;

/* The caller's memory, which the workers do not touch once `run` has begun. */
typedef struct Task {
    void (*run)(void *context);
    void *context;
    bool is_large;
    TAILQ_ENTRY(Task) link;
} Task;

Workers *workers_open(int thread_count, Error *error);

void workers_add(Workers *workers, Task *task);

/* Waits for the tasks that have begun, and drops the others. Takes NULL. */
void workers_close(Workers *workers);
