#include "base/thread_pool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/memory.h"

/* Longer than the gap between two loops of a step, and far shorter than a time slice. */
#define SPIN_SECONDS 200e-6

enum {
    CACHE_LINE = 64,
    SPINS_BETWEEN_CLOCK_READS = 32,
    MAX_SYSTEM_CORES = 8192,
};

/* A number that threads wait on until it changes. */
typedef struct {
    atomic_uint value;
    atomic_int sleepers;
} Signal;

typedef struct {
    ThreadPool *pool;
    int number;
    pthread_t thread;
} Worker;

/* Three cache lines, so that threads that spin do not disturb those that work. */
struct ThreadPool {
    /* Only a thread that has claimed a task reads these three: the loop cannot end before that task
     * does, so they are its loop's, however late the thread came. */
    alignas(CACHE_LINE) ThreadTask task;
    void *context;
    int count;
    atomic_int unclaimed;
    atomic_int unfinished;

    alignas(CACHE_LINE) Signal started;
    atomic_bool closing;

    alignas(CACHE_LINE) Signal finished;
    int size;
    Worker *workers; /* [size]; the first stands for the caller, and has no thread */
};

static void relax_core(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void signal_wait(Signal *signal, unsigned seen)
{
    double deadline = clock_seconds() + SPIN_SECONDS;
    do {
        for (int spin = 0; spin < SPINS_BETWEEN_CLOCK_READS; spin++) {
            if (atomic_load(&signal->value) != seen) {
                return;
            }
            relax_core();
        }
    } while (clock_seconds() < deadline);

    atomic_fetch_add(&signal->sleepers, 1);
    while (atomic_load(&signal->value) == seen) {
        syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    }
    atomic_fetch_sub(&signal->sleepers, 1);
}

static void signal_raise(Signal *signal, int most_to_wake)
{
    atomic_fetch_add(&signal->value, 1);
    if (atomic_load(&signal->sleepers) > 0) {
        syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, most_to_wake, NULL, NULL, 0);
    }
}

/* All the threads fight over one cache line here, so each task touches it only once. */
static void run_tasks(ThreadPool *pool, int thread)
{
    int left = atomic_load(&pool->unclaimed) > 0 ? atomic_fetch_sub(&pool->unclaimed, 1) : 0;
    if (left <= 0) {
        return;
    }
    ThreadTask task = pool->task;
    void *context = pool->context;
    int count = pool->count;
    int done = 0;
    for (; left > 0; left = atomic_fetch_sub(&pool->unclaimed, 1)) {
        task(context, count - left, thread);
        done++;
    }
    if (atomic_fetch_sub(&pool->unfinished, done) == done) {
        signal_raise(&pool->finished, 1);
    }
}

static void *run_worker(void *argument)
{
    const Worker *worker = argument;
    ThreadPool *pool = worker->pool;
    for (;;) {
        unsigned seen = atomic_load(&pool->started.value);
        if (atomic_load(&pool->closing)) {
            return NULL;
        }
        run_tasks(pool, worker->number);
        signal_wait(&pool->started, seen);
    }
}

void thread_pool_run(ThreadPool *pool, int count, ThreadTask task, void *context)
{
    if (pool->size == 1 || count <= 1) {
        for (int index = 0; index < count; index++) {
            task(context, index, 0);
        }
        return;
    }
    unsigned seen = atomic_load(&pool->finished.value);
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    signal_raise(&pool->started, count - 1);
    run_tasks(pool, 0);
    signal_wait(&pool->finished, seen);
}

int thread_pool_usable_cores(void)
{
    cpu_set_t mask[MAX_SYSTEM_CORES / CPU_SETSIZE];
    int cores = sched_getaffinity(0, sizeof mask, mask) == 0 ? CPU_COUNT_S(sizeof mask, mask) : 1;
    int quota = cgroup_core_quota("");
    return MIN(MIN(cores, quota), THREAD_POOL_MAX_THREADS);
}

/* Returns an errno value. Workers block all signals, which are the program's to handle. */
static int start_workers(ThreadPool *pool, int threads)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    while (!failure && pool->size < threads) {
        Worker *worker = &pool->workers[pool->size];
        *worker = (Worker){.pool = pool, .number = pool->size};
        failure = pthread_create(&worker->thread, NULL, run_worker, worker);
        if (!failure) {
            pool->size++;
        }
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

ThreadPool *thread_pool_create(int threads, Error *error)
{
    if (threads < 0 || threads > THREAD_POOL_MAX_THREADS) {
        error_field(error, "threads", "--threads is %d: give 1 to %d, or 0 for every core", threads,
                    THREAD_POOL_MAX_THREADS);
        return NULL;
    }
    if (threads == 0) {
        threads = thread_pool_usable_cores();
    }
    ThreadPool *pool = aligned_alloc(alignof(ThreadPool), sizeof *pool);
    if (!pool) {
        error_errno(error, "cannot allocate a thread pool");
        return NULL;
    }
    *pool = (ThreadPool){.size = 1, .workers = memory_new(threads, sizeof(Worker))};
    int failure = start_workers(pool, threads);
    if (failure) {
        thread_pool_destroy(pool);
        errno = failure;
        error_errno(error, "cannot start %d threads (try a lower --threads)", threads);
        return NULL;
    }
    return pool;
}

void thread_pool_destroy(ThreadPool *pool)
{
    if (!pool) {
        return;
    }
    atomic_store(&pool->closing, true);
    signal_raise(&pool->started, INT_MAX);
    for (int number = 1; number < pool->size; number++) {
        pthread_join(pool->workers[number].thread, NULL);
    }
    free(pool->workers);
    free(pool);
}

int thread_pool_size(const ThreadPool *pool)
{
    return pool->size;
}
