/* The arithmetic of a Narrowing (see ops.h), which the host and the GPU share. A row is first
 * rounded to BF16, which is how a GPU holds it.
 *
 *   8 bits   The row's largest magnitude becomes 448, and every element is rounded to E4M3. So is
 *            each weight's code times its block's scale, after a shift that is the same for the
 *            whole matrix of one expert. That leaves MXFP4 exact, down to scales 13 octaves below
 *            the largest.
 *   4 bits   The row becomes NVFP4, with a calibrated scale as its global one. The weights stay. */
#pragma once

#include "weights/formats.h"

enum {
    NARROW_BLOCK = 16,       /* at 4 bits, the elements that share a scale */
    NARROW_TOP_EXPONENT = 5, /* of a matrix's largest scale, once shifted: 6 * 2^6 is below 448 */
};

#define NARROW_LEAST 0x1p-100F /* keeps quotients finite; what is smaller counts for nothing */

SHARED_INLINE float fp4_scale_to_float(Format format, uint8_t byte)
{
    return format == FORMAT_NVFP4 ? e4m3_to_float(byte) : e8m0_to_float(byte);
}

/* At 8 bits: what a row with this largest magnitude is multiplied by. Sums are divided by it. */
SHARED_INLINE float narrow_row_factor(float largest)
{
    return 448.0F / MAX(largest, NARROW_LEAST);
}

/* At 8 bits: the power of two that weights are multiplied by. */
SHARED_INLINE float narrow_weight_factor(float largest_scale)
{
    uint32_t exponent = float_to_bits(MAX(largest_scale, NARROW_LEAST)) >> 23;
    return float_from_bits((2 * 127 + NARROW_TOP_EXPONENT - exponent) << 23);
}

/* At 4 bits: the scale of a block with this largest magnitude. */
SHARED_INLINE uint8_t narrow_block_scale(float largest, float input_scale)
{
    return e4m3_from_float(largest / (6.0F * input_scale));
}

/* At 4 bits: the nearest E2M1 code, and the even one at a tie. `step` is the block's scale times
 * the input scale. Zero has no sign. */
SHARED_INLINE unsigned narrow_code(float value, float step)
{
    float size = value < 0 ? -value : value;
    unsigned code = (size > 0.25F * step) + (size >= 0.75F * step) + (size > 1.25F * step) +
                    (size >= 1.75F * step) + (size > 2.5F * step) + (size >= 3.5F * step) +
                    (size > 5.0F * step);
    if (step == 0 || code == 0) {
        return 0;
    }
    return value < 0 ? code | 8 : code;
}

/* The rest is for the host alone. */

/* Replaces each value with what its narrow form stands for. `count` is a multiple of NARROW_BLOCK,
 * and `bits` is 8 or 4. */
void narrow_row(float *values, int count, int bits, float input_scale);

/* Likewise at 8 bits, for a weight without its global scale. */
static inline float narrow_weight(float weight, float factor)
{
    return signed_e4m3_to_float(e4m3_from_float(weight * factor)) / factor;
}

/* Of FP4 rows: the byte of their largest block scale. */
uint8_t narrow_largest_scale(const StoredRows *stored);
