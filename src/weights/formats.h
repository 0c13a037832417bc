/* The number formats of weights and activations, as checkpoints store them. Everything here is
 * exact, and is shared by the host and the GPU. */
#pragma once

#include <string.h>

#include "base/common.h"

typedef enum {
    FORMAT_F32,
    FORMAT_BF16,
    FORMAT_F16,
    FORMAT_NVFP4, /* E2M1 codes, an E4M3 scale for each 16, and one FP32 scale for the tensor */
    FORMAT_MXFP4, /* E2M1 codes, and an E8M0 scale for each 32 */
    FORMAT_MXFP8, /* E4M3 values, and an E8M0 scale for each 32 */
    FORMAT_FP8,   /* E4M3 values, times an FP32 scale for their tile and one for their row */
    FORMAT_E4M3,  /* for the attention cache; no matrix has it */
} Format;

#define FORMAT_COUNT (FORMAT_FP8 + 1) /* of those that a matrix may have */

/* A tile of FORMAT_FP8 divides every checkpoint's block, and holds whole tiles of an MMA. */
enum {
    FP8_TILE_ROWS = 16,
    FP8_TILE_COLUMNS = 32,
};

/* Whole rows of a matrix in host memory: row-major, with no padding and no alignment promised.
 * Byte j of an FP4 row holds element 2j in its low nibble, and element 2j + 1 in its high one. */
typedef struct {
    Format format;
    int rows;
    int columns;
    const void *values;
    /* Never negative or NaN. A byte for each of [rows][columns / group]; or in FORMAT_FP8 a float
     * for each tile, row-major, where the last tiles may lack rows. */
    const uint8_t *scales;
    float global_scale;      /* multiplies every element; 1 unless the format is NVFP4 */
    const float *row_scales; /* FORMAT_FP8 only */
    const uint8_t *bases;    /* of each row, if the scales were compressed (see csf.h); or NULL */
} StoredRows;

/* In lower case, as flags spell it. For the host only. */
const char *format_name(Format format);

SHARED_INLINE bool format_is_fp4(Format format)
{
    return format == FORMAT_NVFP4 || format == FORMAT_MXFP4;
}

SHARED_INLINE bool format_is_fp8(Format format)
{
    return format == FORMAT_MXFP8 || format == FORMAT_FP8;
}

SHARED_INLINE bool format_is_quantized(Format format)
{
    return format_is_fp4(format) || format_is_fp8(format);
}

/* How many elements of a quantized row share a scale. */
SHARED_INLINE int format_group(Format format)
{
    return format == FORMAT_NVFP4 ? 16 : 32;
}

SHARED_INLINE size_t format_value_bytes(Format format, size_t elements)
{
    if (format_is_fp4(format)) {
        return elements / 2;
    }
    if (format == FORMAT_E4M3 || format_is_fp8(format)) {
        return elements;
    }
    return elements * (format == FORMAT_F32 ? 4 : 2);
}

/* In FORMAT_FP8, of whole tiles, and without the rows' scales. */
SHARED_INLINE size_t format_scale_bytes(Format format, size_t elements)
{
    if (format == FORMAT_FP8) {
        return elements / FP8_TILE_ROWS / FP8_TILE_COLUMNS * sizeof(float);
    }
    return format_is_quantized(format) ? elements / (size_t)format_group(format) : 0;
}

SHARED_INLINE size_t stored_scale_bytes(const StoredRows *stored)
{
    int rows = stored->format == FORMAT_FP8 ? ROUND_UP(stored->rows, FP8_TILE_ROWS) : stored->rows;
    return format_scale_bytes(stored->format, (size_t)rows * (size_t)stored->columns);
}

/* Some of the rows. In FORMAT_FP8 they start a tile, or else end within the first. */
SHARED_INLINE StoredRows stored_rows_slice(const StoredRows *stored, int first, int count)
{
    Format format = stored->format;
    size_t columns = (size_t)stored->columns;
    int scaled_alike = format == FORMAT_FP8 ? first % FP8_TILE_ROWS : 0;
    StoredRows slice = *stored;
    slice.rows = count;
    slice.values = (const char *)stored->values + format_value_bytes(format, first * columns);
    if (stored->scales) {
        slice.scales += format_scale_bytes(format, (first - scaled_alike) * columns);
    }
    slice.row_scales = stored->row_scales ? stored->row_scales + first : NULL;
    slice.bases = stored->bases ? stored->bases + first : NULL;
    return slice;
}

SHARED_INLINE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SHARED_INLINE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARED_INLINE float bf16_to_float(uint16_t bits)
{
    return float_from_bits((uint32_t)bits << 16);
}

/* To nearest, ties to even. */
SHARED_INLINE uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) {
        return 0x7FC0;
    }
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

SHARED_INLINE float f16_to_float(uint16_t bits)
{
    uint32_t rest = bits & 0x7FFFU;
    float magnitude = float_from_bits((rest << 13) + (112U << 23));
    if (rest < 0x0400) {
        magnitude = (float)rest * 0x1p-24F;
    } else if (rest >= 0x7C00) {
        magnitude = float_from_bits((rest << 13) | 0x7F800000U);
    }
    return bits & 0x8000 ? -magnitude : magnitude;
}

/* Twice the value, which is a whole number: 0, 1, 2, 3, 4, 6, 8 or 12, with the sign of bit 3. */
SHARED_INLINE int e2m1_doubled(unsigned code)
{
    int magnitude = (int)((0xC8643210U >> (4 * (code & 7))) & 15);
    return code & 8 ? -magnitude : magnitude;
}

SHARED_INLINE float e2m1_to_float(unsigned code)
{
    return 0.5F * (float)e2m1_doubled(code);
}

/* For a scale: the byte is from 0 to 0x7E. */
SHARED_INLINE float e4m3_to_float(uint8_t byte)
{
    if (byte < 8) {
        return (float)byte * 0x1p-9F;
    }
    return float_from_bits(((uint32_t)byte << 20) + (120U << 23));
}

/* For any byte but the two NaNs, 0x7F and 0xFF. */
SHARED_INLINE float signed_e4m3_to_float(uint8_t byte)
{
    float magnitude = e4m3_to_float(byte & 0x7F);
    return byte & 0x80 ? -magnitude : magnitude;
}

/* To nearest, ties to even. What is beyond 448, or NaN, becomes 448. */
SHARED_INLINE uint8_t e4m3_from_float(float value)
{
    uint32_t sign = float_to_bits(value) >> 24 & 0x80;
    uint32_t bits = float_to_bits(value) & 0x7FFFFFFF;
    if (bits >= float_to_bits(448.0F)) {
        return (uint8_t)(sign | 0x7E);
    }
    if (bits < float_to_bits(0x1p-6F)) {
        /* Beside 2^14, a float's last bit is worth 2^-9, as a subnormal's is. */
        return (uint8_t)(sign | (float_to_bits(float_from_bits(bits) + 0x1p14F) & 0xF));
    }
    return (uint8_t)(sign | (((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120U << 3)));
}

SHARED_INLINE float e8m0_to_float(uint8_t byte)
{
    return float_from_bits(byte == 0 ? 0x00400000U : (uint32_t)byte << 23);
}

/* The code of one FP4 element, counted from the start of `values`. */
SHARED_INLINE unsigned fp4_code_at(const void *values, size_t index)
{
    return (((const uint8_t *)values)[index / 2] >> (4 * (index % 2))) & 15U;
}

/* Of the tile of FORMAT_FP8 that holds an element. */
SHARED_INLINE float fp8_tile_scale(const StoredRows *stored, int row, int column)
{
    size_t across = (size_t)(stored->columns / FP8_TILE_COLUMNS);
    size_t tile = (size_t)(row / FP8_TILE_ROWS) * across + (size_t)(column / FP8_TILE_COLUMNS);
    float scale;
    memcpy(&scale, stored->scales + tile * sizeof scale, sizeof scale);
    return scale;
}

/* All that multiplies one element of either FP8 format. */
SHARED_INLINE float fp8_scale_at(const StoredRows *stored, int row, int column)
{
    if (stored->format == FORMAT_MXFP8) {
        size_t index = (size_t)row * (size_t)stored->columns + (size_t)column;
        return e8m0_to_float(stored->scales[index / FP8_TILE_COLUMNS]);
    }
    return fp8_tile_scale(stored, row, column) * stored->row_scales[row];
}

/* One element, with every scale applied. */
SHARED_INLINE float stored_element(const StoredRows *stored, int row, int column)
{
    size_t index = (size_t)row * (size_t)stored->columns + (size_t)column;
    if (format_is_fp4(stored->format)) {
        uint8_t byte = stored->scales[index / (size_t)format_group(stored->format)];
        float scale = stored->format == FORMAT_NVFP4 ? e4m3_to_float(byte) : e8m0_to_float(byte);
        return e2m1_to_float(fp4_code_at(stored->values, index)) * scale * stored->global_scale;
    }
    const char *element = (const char *)stored->values + format_value_bytes(stored->format, index);
    if (format_is_fp8(stored->format)) {
        return signed_e4m3_to_float((uint8_t)*element) * fp8_scale_at(stored, row, column);
    }
    if (stored->format == FORMAT_F32) {
        float value;
        memcpy(&value, element, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, element, sizeof bits);
    return stored->format == FORMAT_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}
