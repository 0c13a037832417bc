/* The scales of an FP8 attention cache: the checkpoint's, where it has them, and otherwise 1. */
#include <stdlib.h>

#include "base/memory.h"
#include "model/reader.h"

/* Below a layer's attention, in the order of preference. */
static const char *const KEY_NAMES[] = {"k_proj.k_scale", "k_scale", "kv_scale", NULL};
static const char *const VALUE_NAMES[] = {"v_proj.v_scale", "v_scale", "kv_scale", NULL};

/* ModelOpt's affine cache subtracts these before it rounds. */
static const char *const OFFSET_NAMES[] = {"k_proj.k_bias", "v_proj.v_bias", NULL};

/* Far from where a product with it could overflow. */
#define MOST_SCALE 1e12F

void load_choose_cache(const Load *load)
{
    if (!load->options->fp8_cache) {
        return;
    }
    buffer_append_text(load->sources, "fp8 cache\n");
    for (LayerCache *cache = load->blueprint->parameters.caches; cache; cache = cache->next) {
        cache->scales = (CacheScales){.key = 1, .value = 1};
    }
}

/* The first that the checkpoint has, or NULL. */
static const char *find_name(const Reader *reader, const char *scope, const char *const *names)
{
    for (; *names; names++) {
        char *tensor = string_format("%s.%s", scope, *names);
        bool is_there = checkpoint_has(reader->checkpoint, tensor);
        free(tensor);
        if (is_there) {
            break;
        }
    }
    return *names;
}

static bool refuse_offsets(const Reader *reader, Error *error)
{
    for (const LayerCache *cache = reader->load->blueprint->parameters.caches; cache;
         cache = cache->next) {
        const char *name = find_name(reader, cache->scope, OFFSET_NAMES);
        if (name) {
            return error_set(
                error, ERROR_INVALID,
                "tensor %s.%s belongs to ModelOpt's affine KV cache, which is not supported: use "
                "an export with its plain FP8 cache (FP8_KV_CFG), or with an unquantized one",
                cache->scope, name);
        }
    }
    return true;
}

/* Leaves `*scale` as it is if there is none. */
static bool read_scale(const Reader *reader, const char *scope, const char *const *names,
                       float *scale, int *found, Error *error)
{
    const char *name = find_name(reader, scope, names);
    if (!name) {
        return true;
    }
    ++*found;
    return checkpoint_read_scale(reader->checkpoint, scope, name, scale, error) &&
           ((*scale >= 1 / MOST_SCALE && *scale <= MOST_SCALE) ||
            error_set(error, ERROR_INVALID,
                      "tensor %s.%s is %g, which cannot scale a cache: leave --kv-cache-dtype out",
                      scope, name, *scale));
}

bool reader_find_cache_scales(const Reader *reader, Error *error)
{
    if (!refuse_offsets(reader, error)) {
        return false;
    }
    if (!reader->load->options->fp8_cache) {
        return true;
    }
    int found = 0;
    int layers = 0;
    for (LayerCache *cache = reader->load->blueprint->parameters.caches; cache;
         cache = cache->next) {
        if (!read_scale(reader, cache->scope, KEY_NAMES, &cache->scales.key, &found, error) ||
            !read_scale(reader, cache->scope, VALUE_NAMES, &cache->scales.value, &found, error)) {
            return false;
        }
        layers++;
    }
    log_line(&reader->load->options->log, LOG_INFO,
             "keys and values in FP8: the checkpoint has %d of %d scales, and any other is 1",
             found, 2 * layers);
    return true;
}
