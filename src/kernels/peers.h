/* How one rank of a model that is split reaches the others, from its own host thread. Ranks in host
 * memory move all their data this way. */
#pragma once

#include "base/common.h"

enum {
    MAX_RANKS = 8,
};

/* What passes between a rank and one other, in host memory. Either way may have no bytes. Both
 * ranks must name the same sizes. */
typedef struct {
    const void *sent;
    size_t sent_bytes;
    void *received;
    size_t received_bytes;
} Trade;

typedef struct Peers Peers;
struct Peers {
    int rank;
    int count;
    /* Makes a trade with each rank, itself included, and returns when all are done. False means
     * that some rank has failed, and what was to be received may be anything. */
    bool (*trade)(Peers *peers, const Trade trades[MAX_RANKS]);
    /* Says that this rank is not hung. False asks it to give up, as another has failed. */
    bool (*go_on)(Peers *peers);
    /* Says whether this rank is now waiting for its device, and so perhaps for another rank. Unlike
     * go_on(), it is no sign of progress. False means the same. */
    bool (*await_device)(Peers *peers, bool is_waiting);
};

/* Takes NULL, for a device that is alone. */
static inline bool peers_go_on(Peers *peers)
{
    return !peers || peers->go_on(peers);
}
