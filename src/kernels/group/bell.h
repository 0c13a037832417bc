/* Wakes one thread, which then looks for itself at what has changed. A ring is never lost, but a
 * wait may end for an old one. */
#pragma once

#include <semaphore.h>

typedef struct {
    sem_t rings;
} Bell;

void bell_init(Bell *bell);
void bell_finish(Bell *bell);
void bell_ring(Bell *bell);

/* For at most so many seconds; with 0, until it rings. */
void bell_wait(Bell *bell, double seconds);
