/* The vectors of AVX2, under the names that multiply_tiles.h knows. */
#pragma once

#include "kernels/cpu/vectors.h"

#ifdef __x86_64__

typedef __m256 Floats;
typedef __m256i Integers;

enum {
    REGISTERS = 16,
    LANES = 8,
    HALVES = PANEL_ROWS / LANES,
};

SPECIALIZED Floats load_floats(const float *from)
{
    return _mm256_loadu_ps(from);
}

SPECIALIZED void store_floats(float *to, Floats floats)
{
    _mm256_storeu_ps(to, floats);
}

SPECIALIZED Floats broadcast(float value)
{
    return _mm256_set1_ps(value);
}

SPECIALIZED Floats multiply_add(Floats left, Floats right, Floats addend)
{
    return _mm256_fmadd_ps(left, right, addend);
}

#endif
