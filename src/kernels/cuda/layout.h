/* The layouts that a GPU keeps matrices in, and their sizes. tiles.cuh and csf.cuh say what the
 * bytes mean. This is C, so that a plan can count them with no GPU.
 *
 * A matrix is [expert][band][tile]: a band is 16 rows, and a tile is 64 columns of a band. */
#pragma once

#include "kernels/matrix.h"

#ifdef __CUDACC__
#define LAYOUT_INLINE __host__ __device__ constexpr
#else
#define LAYOUT_INLINE static inline
#endif

typedef enum {
    LAYOUT_BF16,
    LAYOUT_NVFP4,
    LAYOUT_MXFP4,
    LAYOUT_MXFP8,
    LAYOUT_FP8,
    LAYOUT_NVFP4_CSF, /* these two only for routed experts */
    LAYOUT_MXFP4_CSF,
} Layout;

enum {
    BAND_ROWS = 16,
    TILE_COLUMNS = 64,
    TILE_ELEMENTS = BAND_ROWS * TILE_COLUMNS,
    TILE_CODE_BYTES = TILE_ELEMENTS / 2, /* of FP4 */
    FP8_TILE_SCALE_BYTES = 16,

    RUN_TILES = 4, /* whose compressed scales lie together */
    RECORD_BYTES = 16,
    RECORD_EXCEPTIONS = 6, /* in one that leads to another */
    MAX_RECORDS = 1 << 24,
};

LAYOUT_INLINE bool is_compressed(Layout layout)
{
    return layout == LAYOUT_NVFP4_CSF || layout == LAYOUT_MXFP4_CSF;
}

LAYOUT_INLINE bool holds_nvfp4(Layout layout)
{
    return layout == LAYOUT_NVFP4 || layout == LAYOUT_NVFP4_CSF;
}

LAYOUT_INLINE bool holds_fp4(Layout layout)
{
    return layout == LAYOUT_NVFP4 || layout == LAYOUT_MXFP4 || is_compressed(layout);
}

LAYOUT_INLINE int tile_bytes(Layout layout)
{
    switch (layout) {
    case LAYOUT_BF16:
        return 2 * TILE_ELEMENTS;
    case LAYOUT_NVFP4:
        return TILE_CODE_BYTES + TILE_ELEMENTS / 16;
    case LAYOUT_MXFP4:
        return TILE_CODE_BYTES + TILE_ELEMENTS / 32;
    case LAYOUT_MXFP8:
        return TILE_ELEMENTS + TILE_ELEMENTS / 32;
    case LAYOUT_FP8:
        return TILE_ELEMENTS + FP8_TILE_SCALE_BYTES;
    default:
        return TILE_CODE_BYTES;
    }
}

/* What stands before each run of tiles. */
LAYOUT_INLINE int header_bytes(Layout layout)
{
    int offset_bits = RUN_TILES * (holds_nvfp4(layout) ? TILE_ELEMENTS / 4 : TILE_ELEMENTS / 32);
    return is_compressed(layout) ? RECORD_BYTES + offset_bits / 8 : 0;
}

/* Of a band's first tiles, with their headers. */
LAYOUT_INLINE int tiles_bytes(Layout layout, int tiles)
{
    return tiles * tile_bytes(layout) + DIVIDE_UP(tiles, RUN_TILES) * header_bytes(layout);
}

/* From the start of its band. */
LAYOUT_INLINE int tile_offset(Layout layout, int tile)
{
    return tile * tile_bytes(layout) + (tile / RUN_TILES + 1) * header_bytes(layout);
}

LAYOUT_INLINE int band_bytes(Layout layout, int tiles)
{
    return tiles_bytes(layout, tiles) + (is_compressed(layout) ? BAND_ROWS : 0);
}

/* A matrix's memory holds its bands, its spare records of exceptions, its factors, and in FP4 each
 * expert's largest block scale. */
typedef struct {
    Layout layout;
    int bands; /* of one expert */
    int band_tiles;
    int factors_an_expert;
    size_t bands_bytes;
    size_t records;
    size_t bytes;
} MatrixPlan;

static inline MatrixPlan plan_matrix_as(const MatrixShape *shape, Layout layout)
{
    size_t experts = shape->experts;
    MatrixPlan plan = {
        .layout = layout,
        .bands = DIVIDE_UP(matrix_rows(shape), BAND_ROWS),
        .band_tiles = shape->columns / TILE_COLUMNS,
    };
    plan.factors_an_expert = layout == LAYOUT_FP8 ? plan.bands * BAND_ROWS : MATRIX_MAX_PARTS;
    plan.bands_bytes = experts * plan.bands * band_bytes(layout, plan.band_tiles);
    if (is_compressed(layout)) {
        plan.records = 1 + DIVIDE_UP(shape->scale_exceptions, RECORD_EXCEPTIONS);
    }
    plan.bytes = plan.bands_bytes + plan.records * RECORD_BYTES +
                 experts * (plan.factors_an_expert + holds_fp4(layout)) * sizeof(float);
    return plan;
}

/* F16 and F32 become BF16. Scales stay compressed wherever that is smaller. */
static inline MatrixPlan plan_matrix(const MatrixShape *shape)
{
    if (format_is_fp8(shape->format)) {
        return plan_matrix_as(shape, shape->format == FORMAT_FP8 ? LAYOUT_FP8 : LAYOUT_MXFP8);
    }
    if (!format_is_fp4(shape->format)) {
        return plan_matrix_as(shape, LAYOUT_BF16);
    }
    bool is_nvfp4 = shape->format == FORMAT_NVFP4;
    MatrixPlan plain = plan_matrix_as(shape, is_nvfp4 ? LAYOUT_NVFP4 : LAYOUT_MXFP4);
    MatrixPlan small = plan_matrix_as(shape, is_nvfp4 ? LAYOUT_NVFP4_CSF : LAYOUT_MXFP4_CSF);
    bool pays = small.bytes < plain.bytes && small.records <= MAX_RECORDS;
    return shape->has_bases && shape->experts > 1 && pays ? small : plain;
}
