/* How a model is divided among ranks. A block asks for its rank's share of a width or of some
 * heads, and declares its tensors with the cuts that follow.
 *
 * Where a block does not divide evenly, the ranks change seats from one layer to the next, so that
 * all hold about the same bytes. A rank may be left with nothing of a small block. */
#pragma once

#include "kernels/spread.h"

enum {
    SPLIT_VERSION = 1, /* raise it when any rank's share may differ: cache keys go by it */
    CUT_MAX_RUNS = 3,
};

typedef enum {
    SPLIT_ATTENTION,
    SPLIT_WINDOW, /* attention whose state is too small to spread */
    SPLIT_DELTA,
    SPLIT_FFN,
    SPLIT_KINDS,
} SplitKind;

typedef struct {
    int rank;
    int ranks;
    int team; /* how many neighbours share out one attention cache; it divides `ranks` */
    int blocks[SPLIT_KINDS]; /* that have been declared */
} Split;

/* A place among those who share a block. The first places get what is left over. */
typedef struct {
    int number;
    int count;
} Seat;

/* For the next block of this kind. */
Seat split_next_seat(Split *split, SplitKind kind);

/* Of the columns of a matrix. A seat beyond the count gets none. */
Extent split_columns(int width, Seat seat);

Extent split_vocabulary(int vocabulary, int ranks, int rank);

/* Heads in groups that each read one shared head: queries and their KV head, or the delta rule's
 * values and their key head. */
typedef struct {
    int heads;
    int shared_heads;
    int output_width; /* of one head */
} HeadCounts;

typedef struct {
    Extent heads;
    Extent shared_heads;
} HeadShare;

/* Whole groups, if there are enough. Otherwise several seats each hold a copy of a shared head, and
 * a part of its group. */
HeadShare split_heads(HeadCounts counts, Seat seat);

typedef struct {
    HeadShare of_team;
    Extent own_heads; /* whose queries and output are this rank's */
    Spread spread;
} AttentionShare;

/* For the next block of SPLIT_ATTENTION or SPLIT_WINDOW. Teams take seats as ranks do elsewhere. */
AttentionShare split_attention(Split *split, SplitKind kind, HeadCounts counts);

/* The runs of a stored tensor's rows, columns or channels that a rank holds, in order. A zeroed one
 * is all of them. */
typedef struct {
    int count;
    Extent runs[CUT_MAX_RUNS];
} Cut;

static inline Cut cut_of(Extent run)
{
    return (Cut){.count = 1, .runs = {run}};
}

static inline Cut cut_all_or_none(bool all)
{
    return all ? (Cut){0} : cut_of((Extent){0});
}

/* The same cut of `whole` things, in as few runs as can be: a count of 0 then means none. */
Cut cut_resolve(Cut cut, int whole);

int cut_size(Cut cut, int whole);

/* Moves what the cut holds of each of `lines` lines of `whole` values to the front. */
void cut_values(Cut cut, float *values, int lines, int whole);
