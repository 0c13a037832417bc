/* A group's memory: every block and every move is its ranks' in equal parts. */
#include <sys/mman.h>

#include "base/clock.h"
#include "kernels/group/group_internal.h"

enum {
    MOVES_AT_ONCE = 512,
};

typedef struct {
    Group *group;
    Block *block;
} BlockJob;

static bool measure_rank(const void *arguments, int rank, Error *error)
{
    Group *group = ((const BlockJob *)arguments)->group;
    Device *device = group->ranks[rank];
    DeviceMemory own = {0};
    DeviceMemory all[MAX_RANKS];
    /* Ranks that share a GPU see each other's memory, and measuring first gives some back. */
    for (int look = 0; look < 2; look++) {
        own = device->methods->memory(device);
        if (!group_gather(device, &own, all, sizeof own, error)) {
            return false;
        }
    }
    for (int other = 0; other < group->device.ranks; other++) {
        own.total = MIN(own.total, all[other].total);
        own.available = MIN(own.available, all[other].available);
    }
    group->memories[rank] = own;
    return true;
}

/* The fullest rank decides, since each gets the same part. A group that fails here gives its last
 * figures again, and its next call says what went wrong. */
DeviceMemory group_memory(Device *device)
{
    Group *group = group_of(device);
    BlockJob job = {.group = group};
    Error kept;
    if (crew_run(group->crew, JOB("measuring its memory", measure_rank, job), &kept)) {
        DeviceMemory least = group->memories[group->local.first];
        group->memory =
            (DeviceMemory){least.total * device->ranks, least.available * device->ranks};
    }
    return group->memory;
}

static bool allocate_part(const void *arguments, int rank, Error *error)
{
    const BlockJob *job = arguments;
    Device *device = job->group->ranks[rank];
    size_t bytes = DIVIDE_UP(job->block->bytes, job->group->device.ranks);
    if (!group_agree(device, &bytes, sizeof bytes, "the size of the cache", error)) {
        return false;
    }
    job->block->parts[rank] = device->methods->allocate(device, bytes, error);
    return job->block->parts[rank] != NULL;
}

void *group_allocate(Device *device, size_t bytes, Error *error)
{
    Group *group = group_of(device);
    void *name = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (name == MAP_FAILED) {
        error_errno(error, "cannot reserve addresses for %zu bytes", bytes);
        return NULL;
    }
    pthread_mutex_lock(&group->lock);
    BlockJob job = {group, group->blocks};
    while (job.block->name) {
        job.block++;
        assert(job.block < group->blocks + GROUP_MAX_BLOCKS);
    }
    *job.block = (Block){.name = name, .bytes = bytes};
    pthread_mutex_unlock(&group->lock);

    if (!crew_run(group->crew, JOB("allocating memory", allocate_part, job), error)) {
        group_release(device, name);
        return NULL;
    }
    return name;
}

Block *group_find_block(Group *group, const void *address)
{
    Block *found = NULL;
    pthread_mutex_lock(&group->lock);
    for (Block *block = group->blocks; block < group->blocks + GROUP_MAX_BLOCKS; block++) {
        if ((uintptr_t)address - (uintptr_t)block->name < block->bytes) {
            found = block;
        }
    }
    pthread_mutex_unlock(&group->lock);
    return found;
}

void group_release(Device *device, void *memory)
{
    Group *group = group_of(device);
    if (!memory || !crew_settle(group->crew)) {
        return;
    }
    Block *block = group_find_block(group, memory);
    for (int rank = group->local.first; rank < extent_end(group->local); rank++) {
        group->ranks[rank]->methods->release(group->ranks[rank], block->parts[rank]);
    }
    pthread_mutex_lock(&group->lock);
    munmap(block->name, block->bytes);
    *block = (Block){0};
    pthread_mutex_unlock(&group->lock);
}

void *group_part(Device *device, const void *memory, int rank)
{
    const Block *block = group_find_block(group_of(device), memory);
    return block ? block->parts[rank] + ((const char *)memory - block->name) / device->ranks : NULL;
}

static Move part_of_move(Device *device, Move move, int rank)
{
    size_t bytes = move.bytes / device->ranks;
    void *to = group_part(device, move.to, rank);
    if (to) {
        return (Move){to, (const char *)move.from + rank * bytes, bytes};
    }
    return (Move){(char *)move.to + rank * bytes, group_part(device, move.from, rank), bytes};
}

/* On the caller's thread, as the ranks' own may be in a step. */
bool group_transfer(Device *device, const Move *moves, int count, Error *error)
{
    Group *group = group_of(device);
    Move parts[MOVES_AT_ONCE];
    for (int first = 0; first < count; first += MOVES_AT_ONCE) {
        int taken = MIN(MOVES_AT_ONCE, count - first);
        for (int rank = group->local.first; rank < extent_end(group->local); rank++) {
            for (int i = 0; i < taken; i++) {
                parts[i] = part_of_move(device, moves[first + i], rank);
            }
            if (!group->ranks[rank]->methods->transfer(group->ranks[rank], parts, taken, error)) {
                return error_prefix(error, "rank %d", rank);
            }
        }
    }
    return !group->launcher || order_moves(group, moves, count, error);
}

/* Pinning waits for the steps in flight on all GPUs, and holds up launches meanwhile. So it must
 * not begin while only some ranks have a step, which then waits for the others. This is an
 * exception to the rule against globals, as the driver serves the groups of all replicas. */
static pthread_rwlock_t submitting = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static bool pinning_waits_for_steps(const Group *group)
{
    return group->device.kind == DEVICE_CUDA;
}

bool group_hold_pinning(const Group *group, Error *error)
{
    struct timespec deadline = clock_deadline(CLOCK_MONOTONIC, group->timeout);
    return !pinning_waits_for_steps(group) ||
           pthread_rwlock_clockrdlock(&submitting, CLOCK_MONOTONIC, &deadline) == 0 ||
           error_set(error, ERROR_SYSTEM,
                     "pinning RAM has held a step up for %g s; if it is only slow, raise "
                     "--distributed-timeout-seconds",
                     group->timeout);
}

void group_allow_pinning(const Group *group)
{
    if (pinning_waits_for_steps(group)) {
        pthread_rwlock_unlock(&submitting);
    }
}

/* Pinning serves every device of a kind. */
bool group_pin(Device *device, void *memory, size_t bytes)
{
    const Group *group = group_of(device);
    Device *first = first_rank(group);
    if (pinning_waits_for_steps(group)) {
        pthread_rwlock_wrlock(&submitting);
    }
    bool is_pinned = first->methods->pin(first, memory, bytes);
    group_allow_pinning(group);
    return is_pinned;
}

void group_unpin(Device *device, void *memory)
{
    Device *first = first_rank(group_of(device));
    first->methods->unpin(first, memory);
}
