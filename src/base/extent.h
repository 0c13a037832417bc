/* Consecutive things of one kind: rows, columns, heads or ranks. */
#pragma once

#include "base/common.h"

typedef struct {
    int first;
    int count;
} Extent;

SHARED_INLINE int extent_end(Extent extent)
{
    return extent.first + extent.count;
}

SHARED_INLINE bool extent_holds(Extent extent, int index)
{
    return index >= extent.first && index < extent_end(extent);
}

SHARED_INLINE bool extents_meet(Extent left, Extent right)
{
    return MAX(left.first, right.first) < MIN(extent_end(left), extent_end(right));
}

/* The same things, counted in parts of which each has `parts`. */
SHARED_INLINE Extent extent_times(Extent extent, int parts)
{
    Extent scaled = {extent.first * parts, extent.count * parts};
    return scaled;
}

/* Deals things out in order, as evenly as can be. The first takers get the ones left over. */
SHARED_INLINE Extent extent_deal(int things, int takers, int taker)
{
    int each = things / takers;
    int over = things % takers;
    Extent dealt = {taker * each + MIN(taker, over), each + (taker < over)};
    return dealt;
}
