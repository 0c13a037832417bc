/* Saved state is only reused by the arithmetic that made it. */
#pragma once

enum {
    /* Raise it with any change to the bits that a kernel gives, or to how it lays out a page or a
     * slot, and give the new number to the devices below that the change touches. */
    ARITHMETIC_VERSION = 3,

    /* The version that last changed each kind of device: part of its cache keys. */
    CPU_ARITHMETIC = 2,
    CUDA_ARITHMETIC = 3,
};
