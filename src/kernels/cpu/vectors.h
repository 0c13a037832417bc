/* What the matrix products share, whatever the width of their vectors. */
#pragma once

#include "kernels/cpu/routines.h"

#ifdef __x86_64__

#include <immintrin.h>

/* For a function whose callers pass constants, so that its loops unroll into registers. */
#define SPECIALIZED static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 24")
#endif

/* Never faults, so it may reach past the end of an array. */
SPECIALIZED void prefetch(const void *address, ptrdiff_t ahead)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): C has no pointers past an array's end. */
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

#endif
