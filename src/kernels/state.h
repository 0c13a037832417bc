/* The three kinds of state that a sequence keeps, and how many bytes each takes: paged logs, rings
 * by position, and recurrent matrices. Within its share, an op arranges the bytes as it likes.
 *
 * Pages and slots are reused without being cleared. Bytes that a sequence has not written may hold
 * anything, NaN too. */
#pragma once

#include "kernels/step.h"
#include "weights/formats.h"

/* One layer's share of every page in the pool. */
typedef struct {
    char *base;
    size_t page_stride;
} PagedLog;

/* One layer's share of every slot, aligned to 256 bytes. Nothing in it depends on which slot it is,
 * so its bytes are a snapshot. */
typedef struct {
    char *base;
    size_t slot_stride;
} SlotState;

SHARED_INLINE char *paged_log_page(PagedLog log, int32_t page)
{
    return log.base + (size_t)page * log.page_stride;
}

SHARED_INLINE char *slot_state_at(SlotState state, int32_t slot)
{
    return state.base + (size_t)slot * state.slot_stride;
}

/* Where the token log keeps one position of the sequence whose page table is `pages`. */
SHARED_INLINE int32_t *token_log_entry(PagedLog log, const int32_t *pages, int position)
{
    return (int32_t *)paged_log_page(log, pages[position / PAGE_TOKENS]) + position % PAGE_TOKENS;
}

typedef struct {
    int heads;
    int kv_heads;
    int head_width;  /* of a query and of a key */
    int value_width; /* 0 if there is one KV head, whose key is its value too: a latent */
} AttentionShape;

SHARED_INLINE bool attention_is_latent(AttentionShape shape)
{
    return shape.value_width == 0;
}

/* Of one head. */
SHARED_INLINE int attention_output_width(AttentionShape shape)
{
    return attention_is_latent(shape) ? shape.head_width : shape.value_width;
}

/* All the keys and values of one position. */
SHARED_INLINE int attention_cached_width(AttentionShape shape)
{
    return shape.kv_heads * (shape.head_width + shape.value_width);
}

SHARED_INLINE size_t attention_page_bytes(AttentionShape shape, Format cache_format)
{
    return format_value_bytes(cache_format, (size_t)PAGE_TOKENS * attention_cached_width(shape));
}

enum {
    INDEX_GROUP = 4, /* positions that sparse attention chooses together */
};

/* A ring keeps position p in row p % ring_rows(). Its spare rows hold a whole run of generated
 * rows, so a row that is not kept has overwritten nothing that is still needed. */
SHARED_INLINE int ring_rows(int history)
{
    return history + STEP_MAX_GENERATED_RUN;
}

SHARED_INLINE size_t ring_bytes(int history, int width, Format format)
{
    return format_value_bytes(format, (size_t)ring_rows(history) * width);
}

SHARED_INLINE size_t window_bytes(AttentionShape shape, int window, Format cache_format)
{
    return ring_bytes(window - 1, attention_cached_width(shape), cache_format);
}

typedef struct {
    int ratio; /* positions in a group: a power of two, or 0 if nothing is pooled */
    int width;
    bool gated;
    bool overlaps; /* a row also takes in the group before its own */
} PoolShape;

/* Of a position's values, and of its gates. */
SHARED_INLINE int pool_source_width(PoolShape shape)
{
    return shape.overlaps ? 2 * shape.width : shape.width;
}

SHARED_INLINE int pool_ring_width(PoolShape shape)
{
    return (shape.gated ? 2 : 1) * pool_source_width(shape);
}

SHARED_INLINE int pool_history(PoolShape shape)
{
    return (shape.overlaps ? 2 * shape.ratio : shape.ratio) - 1;
}

/* A group's row is in the page of its last position, so a long group leaves some pages' unused. */
SHARED_INLINE size_t pool_page_bytes(PoolShape shape, Format format)
{
    return format_value_bytes(format, (size_t)DIVIDE_UP(PAGE_TOKENS, shape.ratio) * shape.width);
}

SHARED_INLINE size_t pool_ring_bytes(PoolShape shape, Format activation_format)
{
    return ring_bytes(pool_history(shape), pool_ring_width(shape), activation_format);
}

typedef struct {
    int key_heads;
    int value_heads; /* a multiple of key_heads */
    int key_width;
    int value_width;
    int taps;               /* of the convolution */
    bool decays_by_channel; /* of a key; otherwise a head has one decay */
} DeltaShape;

/* Of one head. */
SHARED_INLINE int delta_decay_count(DeltaShape shape)
{
    return shape.decays_by_channel ? shape.key_width : 1;
}

SHARED_INLINE int delta_channels(DeltaShape shape)
{
    return 2 * shape.key_heads * shape.key_width + shape.value_heads * shape.value_width;
}

/* One value head's state is this header, its matrix, then the pending rows' keys and corrections,
 * all FP32. Generated rows are not put into the stored matrix, since they may not be kept. They
 * stay pending, and the next run first applies those before its own position:
 * S = decay * S + key * correction^T. Decays by channel come last, in place of the header's. */
typedef struct {
    int32_t position; /* the matrix holds every position before this */
    int32_t unused[7];
    float decays[STEP_MAX_GENERATED_RUN];
} DeltaHeader;

SHARED_INLINE size_t delta_head_bytes(DeltaShape shape)
{
    size_t matrix = (size_t)shape.key_width * shape.value_width;
    size_t row = shape.key_width + shape.value_width;
    row += shape.decays_by_channel ? shape.key_width : 0;
    return sizeof(DeltaHeader) + sizeof(float) * (matrix + STEP_MAX_GENERATED_RUN * row);
}

typedef struct {
    DeltaHeader *header;
    float *matrix;
    float *keys;        /* [pending row][key_width] */
    float *corrections; /* [pending row][value_width] */
    float *decays;      /* [pending row][delta_decay_count()] */
} DeltaHeadState;

SHARED_INLINE DeltaHeadState delta_head_state(DeltaShape shape, char *state, int head)
{
    DeltaHeadState parts;
    parts.header = (DeltaHeader *)(state + head * delta_head_bytes(shape));
    parts.matrix = (float *)(parts.header + 1);
    parts.keys = parts.matrix + shape.key_width * shape.value_width;
    parts.corrections = parts.keys + STEP_MAX_GENERATED_RUN * shape.key_width;
    parts.decays = shape.decays_by_channel
                       ? parts.corrections + STEP_MAX_GENERATED_RUN * shape.value_width
                       : parts.header->decays;
    return parts;
}

SHARED_INLINE size_t delta_state_bytes(DeltaShape shape)
{
    return shape.value_heads * delta_head_bytes(shape);
}
