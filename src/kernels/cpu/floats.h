/* Loops over a row of floats that take too little of a step to earn a place in routines.h. `count`
 * is a multiple of PANEL_ROWS: the inner loops have a fixed length, which the compiler turns into
 * whatever vectors every processor has. */
#pragma once

#include <math.h>

#include "kernels/cpu/routines.h"

static inline float *row_at(Rows rows, int row)
{
    return (float *)rows.data + (size_t)row * rows.width;
}

static inline const float *columns_at(Columns columns, int row)
{
    return (const float *)columns.data + (size_t)row * columns.stride;
}

static inline float sigmoid(float value)
{
    return 1.0F / (1.0F + expf(-value));
}

static inline float softplus(float value)
{
    const float linear_from = 20.0F; /* from here on, log(1 + exp(x)) rounds to x */
    return value > linear_from ? value : log1pf(expf(value));
}

static inline void scale_floats(float *values, int count, float factor)
{
    for (int first = 0; first < count; first += PANEL_ROWS) {
        for (int i = 0; i < PANEL_ROWS; i++) {
            values[first + i] *= factor;
        }
    }
}

static inline void add_scaled(float *restrict sums, const float *restrict values, int count,
                              float factor)
{
    for (int first = 0; first < count; first += PANEL_ROWS) {
        for (int i = 0; i < PANEL_ROWS; i++) {
            sums[first + i] += values[first + i] * factor;
        }
    }
}

static inline void add_products(float *restrict sums, const float *restrict left,
                                const float *restrict right, int count)
{
    for (int first = 0; first < count; first += PANEL_ROWS) {
        for (int i = 0; i < PANEL_ROWS; i++) {
            sums[first + i] += left[first + i] * right[first + i];
        }
    }
}

static inline float dot_floats(const float *left, const float *right, int count)
{
    float lanes[PANEL_ROWS] = {0};
    for (int first = 0; first < count; first += PANEL_ROWS) {
        add_products(lanes, left + first, right + first, PANEL_ROWS);
    }
    float sum = 0.0F;
    for (int i = 0; i < PANEL_ROWS; i++) {
        sum += lanes[i];
    }
    return sum;
}
