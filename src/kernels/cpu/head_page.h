/* One KV head's share of a page of the attention cache. It holds these panels (routines.h):
 *
 *     narrow values   [64 tokens][value_width % 16]             the last channels; usually none
 *     keys            [64 tokens / 16][head_width][16 tokens]
 *     values          [value_width / 16][64 tokens][16 channels]
 *
 * So scores = keys * queries and output += values * weights are both multiply_float(), and read
 * straight through memory. Reading the narrow panel runs a little past its end, so it comes first.
 *
 * Sparse attention reads a group of 4 tokens at a time, so its cache keeps each group in one piece:
 *
 *     keys            [head_width][4 tokens]
 *     values          [4 tokens][value_width]
 *
 * It gathers the groups that a row has chosen into panels, and multiplies those. A cache that is
 * spread over ranks is kept and read in the same way, as a rank has only some groups of a page.
 *
 * Latents, pooled rows and windows are plain rows, a key and then its value, and are gathered too.
 */
#pragma once

#include "kernels/cpu/cpu.h"

typedef struct {
    char *narrow_values;
    char *keys;
    char *values;
    const char *next_keys; /* of the page that is read after this one, to prefetch */
} HeadPage;

/* One KV head of one sequence. */
typedef struct {
    const CpuDevice *cpu;
    const AttentionOp *op;
    Format format;
    const int32_t *pages;
    int kv_head;
} HeadCache;

/* Of a page in panels. */
size_t head_page_bytes(Format format, AttentionShape shape);

size_t head_row_bytes(const HeadCache *cache);

static inline bool head_cache_is_in_groups(const AttentionOp *op)
{
    return op->indexer.heads > 0 || is_spread(&op->spread) || attention_is_latent(op->shape);
}

/* A latent has no `value`. */
void head_row_store(const HeadCache *cache, char *row, const float *key, const float *value);

void head_cache_append(const HeadCache *cache, int position, const float *key, const float *value);

/* A page of a cache that is not in groups, counted from the sequence's start. */
HeadPage head_cache_page(const HeadCache *cache, int index);

/* Makes a page in `room`, of head_page_bytes(), from up to 16 groups of a cache in groups. */
HeadPage head_cache_gather(const HeadCache *cache, const int32_t *groups, int count, char *room);

/* Likewise from plain rows: rows[i] becomes token i, for each of these tokens. */
HeadPage head_page_of_rows(const HeadCache *cache, const char *const *rows, Extent tokens,
                           char *room);
