/* The vectors of AVX-512, under the names that multiply_tiles.h knows. */
#pragma once

#include "kernels/cpu/vectors.h"

#ifdef __x86_64__

typedef __m512 Floats;
typedef __m512i Integers;

enum {
    REGISTERS = 32,
    LANES = 16,
};

SPECIALIZED Floats load_floats(const float *from)
{
    return _mm512_loadu_ps(from);
}

SPECIALIZED void store_floats(float *to, Floats floats)
{
    _mm512_storeu_ps(to, floats);
}

SPECIALIZED Floats broadcast(float value)
{
    return _mm512_set1_ps(value);
}

SPECIALIZED Floats multiply_add(Floats left, Floats right, Floats addend)
{
    return _mm512_fmadd_ps(left, right, addend);
}

#endif
