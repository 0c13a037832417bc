/* The server's workers. */
#include <semaphore.h>

#include "server/workers.h"
#include "support/testing.h"

enum {
    LARGE_TASKS = 8,
};

typedef struct {
    sem_t gate;
    sem_t done;
} Signals;

static void finish(void *context)
{
    Signals *signals = context;
    sem_post(&signals->done);
}

static void wait_and_finish(void *context)
{
    Signals *signals = context;
    sem_wait(&signals->gate);
    finish(signals);
}

static void test_a_small_task_passes_large_ones(void **state)
{
    (void)state;
    Signals signals;
    sem_init(&signals.gate, 0, 0);
    sem_init(&signals.done, 0, 0);
    Error error = {0};
    Workers *workers = workers_open(4, &error);
    assert_non_null(workers);
    Task large[LARGE_TASKS];
    for (int i = 0; i < LARGE_TASKS; i++) {
        large[i] = (Task){wait_and_finish, &signals, .is_large = true};
        workers_add(workers, &large[i]);
    }
    Task small = {.run = finish, .context = &signals};
    workers_add(workers, &small);
    sem_wait(&signals.done);
    for (int i = 0; i < LARGE_TASKS; i++) {
        sem_post(&signals.gate);
        sem_wait(&signals.done);
    }
    workers_close(workers);
    sem_destroy(&signals.gate);
    sem_destroy(&signals.done);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_small_task_passes_large_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
