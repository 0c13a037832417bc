#include "cache/storage.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

typedef STAILQ_HEAD(ErrandList, Errand) ErrandList;

typedef struct {
    Storage *storage;
    pthread_t thread;
    bool is_started;
    pthread_cond_t wake;
    ErrandList errands;
    Move *moves;
    void **blocks;
} Runner;

struct Storage {
    StorageOptions options;

    pthread_mutex_t lock; /* guards the rest, and the runners' lists */
    Runner runners[ERRAND_KINDS];
    ErrandList finished;
    Error failure;
    bool is_closing;
};

/* ---- Running errands ---- */

/* The tier hands out fresh blocks in rising order, so little is pinned ahead of its use. */
static void pin_for(Storage *storage, const Parcel *parcel)
{
    size_t end = 0;
    for (int block = parcel->first; block < parcel->count; block++) {
        end = MAX(end, (parcel->blocks[block] + (size_t)1) * storage->options.places.ram_stride);
    }
    pinner_cover(storage->options.backing->pinner, end);
}

static bool copy_blocks(Runner *runner, const Errand *errand, Error *error)
{
    const StorageOptions *options = &runner->storage->options;
    pin_for(runner->storage, &errand->parcel);
    int count = errand_list_moves(errand, &options->places, runner->moves);
    return options->device->methods->transfer(options->device, runner->moves, count, error);
}

static bool use_disk(Runner *runner, Errand *errand)
{
    const StorageOptions *options = &runner->storage->options;
    Disk *disk = options->backing->disk;
    Manifest *manifest = &errand->parcel.manifest;
    if (errand->kind == ERRAND_FIND) {
        return disk_find(disk, &errand->query, manifest);
    }
    errand_list_blocks(errand, &options->places, runner->blocks);
    return (errand->kind == ERRAND_READ ? disk_read : disk_write)(disk, manifest, runner->blocks);
}

static bool run_errand(Runner *runner, Errand *errand, Error *device_error)
{
    if (errand->kind == ERRAND_SPILL || errand->kind == ERRAND_FETCH) {
        return copy_blocks(runner, errand, device_error);
    }
    pthread_mutex_t *turn = &runner->storage->options.backing->turns[errand->kind];
    pthread_mutex_lock(turn);
    bool ok = use_disk(runner, errand);
    pthread_mutex_unlock(turn);
    return ok;
}

/* NULL when the storage closes. */
static Errand *await_errand(Runner *runner)
{
    Storage *storage = runner->storage;
    pthread_mutex_lock(&storage->lock);
    while (!storage->is_closing && STAILQ_EMPTY(&runner->errands)) {
        pthread_cond_wait(&runner->wake, &storage->lock);
    }
    Errand *errand = storage->is_closing ? NULL : STAILQ_FIRST(&runner->errands);
    if (errand) {
        STAILQ_REMOVE_HEAD(&runner->errands, link);
    }
    pthread_mutex_unlock(&storage->lock);
    return errand;
}

static void *runner_main(void *context)
{
    Runner *runner = context;
    Storage *storage = runner->storage;
    pthread_setname_np(pthread_self(), "nybble-storage");
    for (Errand *errand = NULL; (errand = await_errand(runner));) {
        Error error = {0};
        double began = clock_seconds();
        errand->ok = run_errand(runner, errand, &error);
        errand->seconds = clock_seconds() - began;

        pthread_mutex_lock(&storage->lock);
        STAILQ_INSERT_TAIL(&storage->finished, errand, link);
        if (error.kind != ERROR_NONE) {
            storage->failure = error;
        }
        if (!storage->is_closing) {
            storage->options.wake(storage->options.context);
        }
        pthread_mutex_unlock(&storage->lock);
    }
    return NULL;
}

void storage_start(Storage *storage, Errand *errand)
{
    Runner *runner = &storage->runners[errand->kind];
    pthread_mutex_lock(&storage->lock);
    STAILQ_INSERT_TAIL(&runner->errands, errand, link);
    pthread_cond_signal(&runner->wake);
    pthread_mutex_unlock(&storage->lock);
}

bool storage_collect(Storage *storage, Errand **errand, Error *error)
{
    pthread_mutex_lock(&storage->lock);
    bool is_sound = storage->failure.kind == ERROR_NONE;
    *errand = is_sound ? STAILQ_FIRST(&storage->finished) : NULL;
    if (*errand) {
        STAILQ_REMOVE_HEAD(&storage->finished, link);
    }
    if (!is_sound) {
        *error = storage->failure;
    }
    pthread_mutex_unlock(&storage->lock);
    return is_sound;
}

/* ---- Opening and closing ---- */

static bool start_runner(Storage *storage, Runner *runner, Error *error)
{
    runner->storage = storage;
    runner->moves = memory_new(storage->options.max_blocks, sizeof *runner->moves);
    runner->blocks = memory_new(storage->options.max_blocks, sizeof *runner->blocks);
    errno = pthread_create(&runner->thread, NULL, runner_main, runner);
    runner->is_started = errno == 0;
    return runner->is_started || error_errno(error, "cannot start a thread for the cache");
}

Storage *storage_open(const StorageOptions *options, Error *error)
{
    Storage *storage = memory_new(1, sizeof *storage);
    storage->options = *options;
    storage->options.places.ram = options->backing->ram;
    storage->options.places.ram_stride = options->backing->ram_stride;
    pthread_mutex_init(&storage->lock, NULL);
    STAILQ_INIT(&storage->finished);
    bool ok = true;
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        Runner *runner = &storage->runners[kind];
        pthread_cond_init(&runner->wake, NULL);
        STAILQ_INIT(&runner->errands);
        ok = ok && start_runner(storage, runner, error);
    }
    if (!ok) {
        storage_close(storage, 1);
        return NULL;
    }
    return storage;
}

/* A copy uses the device, which is about to go, so it is always waited for. */
static bool join_runners(Storage *storage, double seconds)
{
    struct timespec deadline = clock_deadline(CLOCK_REALTIME, seconds);
    bool all_ended = true;
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        const Runner *runner = &storage->runners[kind];
        if (!runner->is_started) {
            continue;
        }
        if (kind == ERRAND_SPILL || kind == ERRAND_FETCH) {
            pthread_join(runner->thread, NULL);
        } else if (pthread_timedjoin_np(runner->thread, NULL, &deadline) != 0) {
            pthread_detach(runner->thread);
            all_ended = false;
        }
    }
    return all_ended;
}

bool storage_close(Storage *storage, double seconds)
{
    if (!storage) {
        return true;
    }
    pthread_mutex_lock(&storage->lock);
    storage->is_closing = true;
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        pthread_cond_signal(&storage->runners[kind].wake);
    }
    pthread_mutex_unlock(&storage->lock);
    if (!join_runners(storage, seconds)) {
        return false;
    }
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        pthread_cond_destroy(&storage->runners[kind].wake);
        free(storage->runners[kind].moves);
        free(storage->runners[kind].blocks);
    }
    pthread_mutex_destroy(&storage->lock);
    free(storage);
    return true;
}
