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
    return format_value_bytes(format,
                              PAGE_TOKENS * (shape.head_width + attention_output_width(shape)));
}

size_t head_row_bytes(const HeadCache *cache)
{
    return cache_bytes(cache, cache->op->shape.head_width + cache->op->shape.value_width);
}

static char *page_start(const HeadCache *cache, int index)
{
    return paged_log_page(cache->op->cache, cache->pages[index]) +
           cache->kv_head *
               spread_page_bytes(&cache->op->spread, PAGE_TOKENS * head_row_bytes(cache));
}

static char *group_start(const HeadCache *cache, int group)
{
    int position = group * INDEX_GROUP;
    return page_start(cache, position / PAGE_TOKENS) +
           spread_place(&cache->op->spread, position) * head_row_bytes(cache);
}

static HeadPage panels_at(const HeadCache *cache, char *start)
{
    AttentionShape shape = cache->op->shape;
    HeadPage page = {.narrow_values = start};
    page.keys =
        start + cache_bytes(cache, PAGE_TOKENS * (attention_output_width(shape) % PANEL_ROWS));
    page.values = page.keys + cache_bytes(cache, PAGE_TOKENS * shape.head_width);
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

void head_row_store(const HeadCache *cache, char *row, const float *key, const float *value)
{
    AttentionShape shape = cache->op->shape;
    store_values(cache, row, 0, key, shape.head_width);
    store_values(cache, row, shape.head_width, value, shape.value_width);
}

void head_cache_append(const HeadCache *cache, int position, const float *key, const float *value)
{
    int key_width = cache->op->shape.head_width;
    int width = cache->op->shape.value_width;
    if (head_cache_is_in_groups(cache->op)) {
        char *group = group_start(cache, position / INDEX_GROUP);
        int member = position % INDEX_GROUP;
        if (attention_is_latent(cache->op->shape)) {
            head_row_store(cache, group + member * head_row_bytes(cache), key, value);
            return;
        }
        store_key(cache, group, member, INDEX_GROUP, key);
        store_values(cache, group, INDEX_GROUP * key_width + member * width, value, width);
        return;
    }
    HeadPage page = head_cache_page(cache, position / PAGE_TOKENS);
    int token = position % PAGE_TOKENS;
    int lane = token % PANEL_ROWS;
    store_key(cache, page.keys + cache_bytes(cache, (token - lane) * key_width), lane, PANEL_ROWS,
              key);
    int narrow = width % PANEL_ROWS;
    for (int channel = 0; channel < width - narrow; channel += PANEL_ROWS) {
        store_values(cache, page.values, channel * PAGE_TOKENS + token * PANEL_ROWS,
                     value + channel, PANEL_ROWS);
    }
    store_values(cache, page.narrow_values, token * narrow, value + width - narrow, narrow);
}

/* Some neighbouring tokens on their way into a page. */
typedef struct {
    size_t first_token;
    const char *keys;   /* [head_width][tokens] */
    const char *values; /* [tokens][value_width] */
} Piece;

/* `tokens` and `element`, which is a size in bytes, are constants once inlined. */
static inline __attribute__((always_inline)) void
gather_elements(AttentionShape shape, HeadPage page, Piece piece, size_t tokens, size_t element)
{
    size_t key_width = shape.head_width;
    size_t lane = piece.first_token % PANEL_ROWS;
    char *keys = page.keys + ((piece.first_token - lane) * key_width + lane) * element;
#pragma GCC unroll 8
    for (size_t channel = 0; channel < key_width; channel++) {
        memcpy(keys + channel * PANEL_ROWS * element, piece.keys + channel * tokens * element,
               tokens * element);
    }
    size_t width = attention_output_width(shape);
    size_t narrow = width % PANEL_ROWS;
    for (size_t channel = 0; channel < width - narrow; channel += PANEL_ROWS) {
        for (size_t i = 0; i < tokens; i++) {
            size_t at = channel * PAGE_TOKENS + (piece.first_token + i) * PANEL_ROWS;
            memcpy(page.values + at * element, piece.values + (i * width + channel) * element,
                   PANEL_ROWS * element);
        }
    }
    for (size_t i = 0; narrow > 0 && i < tokens; i++) {
        memcpy(page.narrow_values + (piece.first_token + i) * narrow * element,
               piece.values + ((i + 1) * width - narrow) * element, narrow * element);
    }
}

static inline __attribute__((always_inline)) void gather(const HeadCache *cache, HeadPage page,
                                                         Piece piece, size_t tokens)
{
    if (cache->format == FORMAT_F32) {
        gather_elements(cache->op->shape, page, piece, tokens, sizeof(float));
    } else if (cache->format == FORMAT_E4M3) {
        gather_elements(cache->op->shape, page, piece, tokens, sizeof(uint8_t));
    } else {
        gather_elements(cache->op->shape, page, piece, tokens, sizeof(uint16_t));
    }
}

static void prefetch(const char *start, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES) {
        __builtin_prefetch(start + at);
    }
}

HeadPage head_page_of_rows(const HeadCache *cache, const char *const *rows, Extent tokens,
                           char *room)
{
    AttentionShape shape = cache->op->shape;
    size_t value_at = attention_is_latent(shape) ? 0 : cache_bytes(cache, shape.head_width);
    HeadPage page = panels_at(cache, room);
    for (int token = tokens.first; token < extent_end(tokens); token++) {
        prefetch(rows[MIN(token + 1, extent_end(tokens) - 1)], head_row_bytes(cache));
        gather(cache, page, (Piece){token, rows[token], rows[token] + value_at}, 1);
    }
    return page;
}

HeadPage head_cache_gather(const HeadCache *cache, const int32_t *groups, int count, char *room)
{
    if (attention_is_latent(cache->op->shape)) {
        const char *rows[PAGE_TOKENS];
        for (int i = 0; i < count * INDEX_GROUP; i++) {
            rows[i] = group_start(cache, groups[i / INDEX_GROUP]) +
                      i % INDEX_GROUP * head_row_bytes(cache);
        }
        return head_page_of_rows(cache, rows, (Extent){0, count * INDEX_GROUP}, room);
    }
    size_t key_bytes = cache_bytes(cache, INDEX_GROUP * cache->op->shape.head_width);
    HeadPage page = panels_at(cache, room);
    for (int i = 0; i < count; i++) {
        prefetch(group_start(cache, groups[MIN(i + 1, count - 1)]),
                 INDEX_GROUP * head_row_bytes(cache));
        const char *group = group_start(cache, groups[i]);
        gather(cache, page, (Piece){i * INDEX_GROUP, group, group + key_bytes}, INDEX_GROUP);
    }
    return page;
}
