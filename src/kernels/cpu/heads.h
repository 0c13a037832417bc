/* What attention and its indexer both do to one head: norm it, rotate it, and put it in a cache. */
#pragma once

#include "kernels/cpu/cpu.h"

enum {
    MOST_HEAD_WIDTH = 1024,
};

/* RoPE at one position. */
typedef struct {
    const Rope *rope;
    const float *values; /* the cosines, then the sines */
} Turns;

/* `values` has room for rope->width floats. */
Turns rope_turns(const Rope *rope, RopePlace place, float *values);

void head_norm_and_rotate(const CpuDevice *cpu, float *head, int width, Norm norm, Turns turns);

/* By the opposite angles. */
void head_rotate_back(float *head, int width, Turns turns);

/* Elements of a cache, `stride` apart from element `first` on. */
typedef struct {
    Format format;
    char *base;
    int first;
    int stride;
} CacheLane;

void cache_store(const CpuDevice *cpu, CacheLane lane, const float *values, int count);
