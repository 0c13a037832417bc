#include "kernels/cpu/head_page.h"

#include "kernels/cpu/heads.h"

enum {
    CACHE_LINE_BYTES = 64,
};

static size_t cache_bytes(const HeadCache *cache, size_t elements)
{
    return format_value_bytes(cache->format, elements);
}

size_t head_page_bytes(Format format, AttentionShape shape)
{
    return format_value_bytes(format, 2 * PAGE_TOKENS * shape.head_width);
}

static char *page_start(const HeadCache *cache, int index)
{
    return paged_log_page(cache->op->cache, cache->pages[index]) +
           cache->kv_head * spread_page_bytes(&cache->op->spread,
                                              head_page_bytes(cache->format, cache->op->shape));
}

static char *group_start(const HeadCache *cache, int group)
{
    int position = group * INDEX_GROUP;
    return page_start(cache, position / PAGE_TOKENS) +
           cache_bytes(cache, spread_place(&cache->op->spread, position) * 2 *
                                  cache->op->shape.head_width);
}

static HeadPage panels_at(const HeadCache *cache, char *start)
{
    int width = cache->op->shape.head_width;
    HeadPage page = {.narrow_values = start};
    page.keys = start + cache_bytes(cache, PAGE_TOKENS * (width % PANEL_ROWS));
    page.values = page.keys + cache_bytes(cache, PAGE_TOKENS * width);
    page.next_keys = page.values;
    return page;
}

HeadPage head_cache_page(const HeadCache *cache, int index)
{
    return panels_at(cache, page_start(cache, index));
}

/* Writes a lane of [width][lanes]. */
static void store_key(const HeadCache *cache, char *keys, int lane, int lanes, const float *key)
{
    int width = cache->op->shape.head_width;
    if (lane == 0) {
        /* The other lanes are multiplied too, and old bytes may be slow subnormals. */
        memset(keys, 0, cache_bytes(cache, lanes * width));
    }
    cache_store(cache->cpu, (CacheLane){cache->format, keys, lane, lanes}, key, width);
}

static void store_values(const HeadCache *cache, char *base, int first, const float *values,
                         int count)
{
    cache_store(cache->cpu, (CacheLane){cache->format, base, first, 1}, values, count);
}

void head_cache_append(const HeadCache *cache, int position, const float *key, const float *value)
{
    int width = cache->op->shape.head_width;
    if (cache->op->indexer.heads > 0 || is_spread(&cache->op->spread)) {
        char *group = group_start(cache, position / INDEX_GROUP);
        store_key(cache, group, position % INDEX_GROUP, INDEX_GROUP, key);
        store_values(cache, group, (INDEX_GROUP + position % INDEX_GROUP) * width, value, width);
        return;
    }
    HeadPage page = head_cache_page(cache, position / PAGE_TOKENS);
    int token = position % PAGE_TOKENS;
    int lane = token % PANEL_ROWS;
    store_key(cache, page.keys + cache_bytes(cache, (token - lane) * width), lane, PANEL_ROWS, key);
    int narrow = width % PANEL_ROWS;
    for (int channel = 0; channel < width - narrow; channel += PANEL_ROWS) {
        store_values(cache, page.values, channel * PAGE_TOKENS + token * PANEL_ROWS,
                     value + channel, PANEL_ROWS);
    }
    store_values(cache, page.narrow_values, token * narrow, value + width - narrow, narrow);
}

/* `element` is a size in bytes, and a constant once inlined. */
static inline __attribute__((always_inline)) void
gather_group(HeadPage page, size_t first_token, const char *group, size_t width, size_t element)
{
    size_t lane = first_token % PANEL_ROWS;
    char *keys = page.keys + ((first_token - lane) * width + lane) * element;
#pragma GCC unroll 8
    for (size_t channel = 0; channel < width; channel++) {
        memcpy(keys + channel * PANEL_ROWS * element, group + channel * INDEX_GROUP * element,
               INDEX_GROUP * element);
    }
    const char *values = group + INDEX_GROUP * width * element;
    size_t narrow = width % PANEL_ROWS;
    for (size_t channel = 0; channel < width - narrow; channel += PANEL_ROWS) {
        for (size_t i = 0; i < INDEX_GROUP; i++) {
            memcpy(page.values + (channel * PAGE_TOKENS + (first_token + i) * PANEL_ROWS) * element,
                   values + (i * width + channel) * element, PANEL_ROWS * element);
        }
    }
    for (size_t i = 0; narrow > 0 && i < INDEX_GROUP; i++) {
        memcpy(page.narrow_values + (first_token + i) * narrow * element,
               values + ((i + 1) * width - narrow) * element, narrow * element);
    }
}

HeadPage head_cache_gather(const HeadCache *cache, const int32_t *groups, int count, char *room)
{
    int width = cache->op->shape.head_width;
    size_t group_bytes = cache_bytes(cache, 2 * INDEX_GROUP * width);
    HeadPage page = panels_at(cache, room);
    for (int i = 0; i < count; i++) {
        const char *next = group_start(cache, groups[MIN(i + 1, count - 1)]);
        for (size_t at = 0; at < group_bytes; at += CACHE_LINE_BYTES) {
            __builtin_prefetch(next + at);
        }
        const char *group = group_start(cache, groups[i]);
        if (cache->format == FORMAT_F32) {
            gather_group(page, i * INDEX_GROUP, group, width, sizeof(float));
        } else if (cache->format == FORMAT_E4M3) {
            gather_group(page, i * INDEX_GROUP, group, width, sizeof(uint8_t));
        } else {
            gather_group(page, i * INDEX_GROUP, group, width, sizeof(uint16_t));
        }
    }
    return page;
}
