#include "kernels/narrow.h"

#include <math.h>

static float largest_of(const float *values, int count)
{
    float largest = 0;
    for (int i = 0; i < count; i++) {
        largest = MAX(fabsf(values[i]), largest);
    }
    return largest;
}

static void round_to_e4m3(float *values, int count)
{
    float factor = narrow_row_factor(largest_of(values, count));
    for (int i = 0; i < count; i++) {
        values[i] = signed_e4m3_to_float(e4m3_from_float(values[i] * factor)) / factor;
    }
}

static void round_block(float *values, float input_scale)
{
    uint8_t scale = narrow_block_scale(largest_of(values, NARROW_BLOCK), input_scale);
    float step = e4m3_to_float(scale) * input_scale;
    for (int i = 0; i < NARROW_BLOCK; i++) {
        values[i] = e2m1_to_float(narrow_code(values[i], step)) * step;
    }
}

void narrow_row(float *values, int count, int bits, float input_scale)
{
    assert(count % NARROW_BLOCK == 0 && (bits == 8 || (bits == 4 && input_scale > 0)));
    for (int i = 0; i < count; i++) {
        values[i] = bf16_to_float(bf16_from_float(values[i]));
    }
    if (bits == 8) {
        round_to_e4m3(values, count);
        return;
    }
    for (int first = 0; first < count; first += NARROW_BLOCK) {
        round_block(values + first, input_scale);
    }
}

uint8_t narrow_largest_scale(const StoredRows *stored)
{
    size_t count = stored_scale_bytes(stored);
    uint8_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = MAX(largest, stored->scales[i]);
    }
    return largest;
}
