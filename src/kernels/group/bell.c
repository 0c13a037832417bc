#include "kernels/group/bell.h"

#include <sched.h>

#include "base/clock.h"

/* Ranks with equal shares come to an exchange about this close together. */
#define SPIN_SECONDS 100e-6

void bell_init(Bell *bell)
{
    sem_init(&bell->rings, 0, 0);
}

void bell_finish(Bell *bell)
{
    sem_destroy(&bell->rings);
}

void bell_ring(Bell *bell)
{
    sem_post(&bell->rings);
}

static int take_rings(Bell *bell)
{
    int count = 0;
    while (sem_trywait(&bell->rings) == 0) {
        count++;
    }
    return count;
}

/* It yields as it spins, since the thread that will ring may need this very core. */
void bell_wait(Bell *bell, double seconds)
{
    for (double end = clock_seconds() + SPIN_SECONDS; clock_seconds() < end; sched_yield()) {
        if (take_rings(bell) > 0) {
            return;
        }
    }
    if (seconds > 0) {
        struct timespec deadline = clock_deadline(CLOCK_MONOTONIC, seconds);
        sem_clockwait(&bell->rings, CLOCK_MONOTONIC, &deadline);
    } else {
        sem_wait(&bell->rings);
    }
}
