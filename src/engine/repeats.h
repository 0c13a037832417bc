/* Drafts by look-up: where a sequence's last tokens stood before, what followed them there is
 * likely to follow again. Nothing here allocates but repeats_init(). */
#pragma once

#include "base/common.h"

enum {
    REPEATS_MAX_GRAM = 16,
};

/* A hash table of all runs of `gram` tokens. A run goes by its end: the position after it. */
typedef struct {
    const int32_t *tokens; /* borrowed */
    int gram;              /* the fewest tokens that must match */
    int32_t *latest;       /* [buckets] an end, or 0 */
    int32_t *earlier;      /* [end] the one before it in its bucket, or 0 */
    uint32_t buckets;      /* a power of two */
    int indexed;           /* the ends before this */
    int distance;          /* back to the last match, or 0 */
} Repeats;

/* Slow for a long prompt, so it is for the thread that submits. */
void repeats_init(Repeats *repeats, const int32_t *tokens, int length, int max_length, int gram);

/* Takes a zeroed one. */
void repeats_free(Repeats *repeats);

/* Writes `count` tokens that may follow the first `length`. Returns how many tokens matched, or 0
 * if it wrote none. The length may only grow from call to call. */
int repeats_guess(Repeats *repeats, int length, int32_t *guesses, int count);
