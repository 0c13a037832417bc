#include "tools/check/pool.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    GUARD_BYTES = 256, /* which is also how shares are aligned */
};

Pool pool_layout(const char *noun, const size_t sizes[TRIAL_MAX_SHARES])
{
    Pool pool = {.noun = noun};
    for (int i = 0; i < TRIAL_MAX_SHARES; i++) {
        if (sizes[i] == 0) {
            continue;
        }
        pool.sizes[i] = sizes[i];
        pool.starts[i] = MAX(pool.stride, GUARD_BYTES);
        pool.stride = pool.starts[i] + ROUND_UP(sizes[i], GUARD_BYTES) + GUARD_BYTES;
    }
    return pool;
}

bool pool_allocate(Pool *pool, Device *device, int count, Error *error)
{
    if (pool->stride == 0) {
        return true;
    }
    size_t bytes = pool->stride * count;
    pool->count = count;
    pool->memory = device->methods->allocate(device, bytes, error);
    char *poison = memset(memory_new(bytes, 1), TRIAL_POISON, bytes);
    bool ok = pool->memory && device->methods->upload(device, pool->memory, poison, bytes, error);
    free(poison);
    return ok;
}

char *pool_download(const Pool *pool, Device *device, Error *error)
{
    size_t bytes = pool->stride * pool->count;
    char *copy = memory_resize(NULL, bytes, 1);
    if (!device->methods->download(device, copy, pool->memory, bytes, error)) {
        free(copy);
        return NULL;
    }
    return copy;
}

/* Wipes out what the op may have written, and looks at the rest. */
static bool is_intact(const Pool *pool, char *bytes, Use use)
{
    for (int i = 0; use == USE_STATE && i < TRIAL_MAX_SHARES; i++) {
        memset(bytes + pool->starts[i], TRIAL_POISON, pool->sizes[i]);
    }
    return use == USE_SNAPSHOT ||
           ((uint8_t)bytes[0] == TRIAL_POISON && memcmp(bytes, bytes + 1, pool->stride - 1) == 0);
}

bool pool_verify(const Pool *pool, Device *device, const Use *uses, Error *error)
{
    if (pool->stride == 0) {
        return true;
    }
    char *copy = pool_download(pool, device, error);
    bool ok = copy != NULL;
    for (int i = 0; ok && i < pool->count; i++) {
        if (!is_intact(pool, copy + i * pool->stride, uses[i])) {
            ok = error_set(error, ERROR_SYSTEM, "%s %d was overwritten where it is not this op's",
                           pool->noun, i);
        }
    }
    free(copy);
    return ok;
}
