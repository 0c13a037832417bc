/* A set-associative table of keys. Each bucket has its most recently used key first. */
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "image/formats.h"

enum {
    BUCKETS = 4096,
    BUCKET_KEYS = 8,
};

struct SoundImages {
    pthread_mutex_t lock;
    Digest keys[BUCKETS][BUCKET_KEYS];
};

SoundImages *sound_images_new(void)
{
    SoundImages *set = memory_new(1, sizeof *set);
    pthread_mutex_init(&set->lock, NULL);
    return set;
}

void sound_images_free(SoundImages *set)
{
    if (set) {
        pthread_mutex_destroy(&set->lock);
        free(set);
    }
}

/* Returns whether the key was there. */
static bool bring_forward(SoundImages *set, const Digest *key, bool add)
{
    Digest *bucket = set->keys[big_endian(key->bytes, 4) % BUCKETS];
    pthread_mutex_lock(&set->lock);
    size_t place = 0;
    while (place < BUCKET_KEYS - 1 && !digest_equal(&bucket[place], key)) {
        place++;
    }
    bool found = digest_equal(&bucket[place], key);
    if (found || add) {
        memmove(bucket + 1, bucket, place * sizeof *bucket);
        bucket[0] = *key;
    }
    pthread_mutex_unlock(&set->lock);
    return found;
}

bool sound_images_contain(SoundImages *set, const Digest *key)
{
    return bring_forward(set, key, false);
}

void sound_images_add(SoundImages *set, const Digest *key)
{
    bring_forward(set, key, true);
}
