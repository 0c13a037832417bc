/* A sequence's latest rows, for the ops that look a few positions back. Those of the run in hand
 * are read from the step's own rows, and earlier ones from the ring in the sequence's slot. Rows
 * are only moved, so those that are not convolved may hold any bytes. */
#pragma once

#include "kernels/cpu/cpu.h"

typedef struct {
    const CpuDevice *cpu;
    Columns rows;
    SlotState ring;
    int width;
    int length; /* the most positions that a row looks back */
} History;

/* The row `back` positions before a row of the step, which must not be before position 0. */
const float *history_row(const History *history, int row, int back);

/* The SiLU of a causal depthwise convolution. The taps are spread evenly over the history's length,
 * and the last is the row's own. The width is a multiple of PANEL_ROWS. */
void history_convolve(const History *history, int row, const float *weights, int taps,
                      float *output);

/* Puts the end of each run in its ring. A long run overwrites what its first rows look back to, so
 * this comes after all the reading. */
void history_save(const History *history);
