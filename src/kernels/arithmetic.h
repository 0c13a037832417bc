/* Saved state is only reused by the arithmetic that made it. */
#pragma once

enum {
    /* Part of every cache key. Raise it with any change to the bits that a kernel gives, or to how
     * it lays out a page or a slot. */
    ARITHMETIC_VERSION = 3,
};
