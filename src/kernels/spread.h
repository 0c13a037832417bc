/* A cache that is spread over ranks. The members of a team have the same KV heads, and each holds
 * only some of every page's positions. So pages stay what they are to everyone else, and which rank
 * has a position never depends on which page it is in.
 *
 * Each member brings the queries of its own heads, and all attend with all of them to what they
 * hold. A head's owner then merges the members' softmaxes, in rank order. In sparse attention each
 * member first nominates its best groups, and the best of all nominees are the row's choice. */
#pragma once

#include "base/extent.h"
#include "kernels/peers.h"
#include "kernels/state.h"

enum {
    GROUPS_IN_PAGE = PAGE_TOKENS / INDEX_GROUP,
};

/* A zeroed one spreads nothing. */
typedef struct {
    Extent team;             /* of ranks */
    Extent heads[MAX_RANKS]; /* by member: its own query heads, among the team's */
    Extent groups;           /* that this rank holds of each page's GROUPS_IN_PAGE */
} Spread;

SHARED_INLINE bool is_spread(const Spread *spread)
{
    return spread->team.count > 1;
}

SHARED_INLINE int spread_page_groups(const Spread *spread)
{
    return is_spread(spread) ? spread->groups.count : GROUPS_IN_PAGE;
}

/* Of a share of a page that takes so many bytes when it is not spread. */
SHARED_INLINE size_t spread_page_bytes(const Spread *spread, size_t bytes)
{
    return bytes / GROUPS_IN_PAGE * spread_page_groups(spread);
}

/* A position's place among those that this rank holds of its page, if it does. */
SHARED_INLINE int spread_place(const Spread *spread, int position)
{
    return position % PAGE_TOKENS - spread->groups.first * INDEX_GROUP;
}

SHARED_INLINE bool spread_holds(const Spread *spread, int position)
{
    int place = spread_place(spread, position);
    return place >= 0 && place < spread_page_groups(spread) * INDEX_GROUP;
}

/* How many of a sequence's first positions this rank holds. */
SHARED_INLINE int spread_count_held(const Spread *spread, int positions)
{
    int of_page = spread_page_groups(spread) * INDEX_GROUP;
    return positions / PAGE_TOKENS * of_page +
           MIN(MAX(spread_place(spread, positions), 0), of_page);
}

/* The sequence's group that is at this index among those that this rank holds. */
SHARED_INLINE int spread_group_at(const Spread *spread, int index)
{
    int of_page = spread_page_groups(spread);
    return index / of_page * GROUPS_IN_PAGE + spread->groups.first + index % of_page;
}

/* A window is not spread. One member attends to all of it. */
SHARED_INLINE bool spread_holds_window(const Spread *spread)
{
    return spread->groups.first == 0;
}
