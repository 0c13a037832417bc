/* Trades between the ranks of one process. A rank offers each other one a pointer, and that one
 * copies from it. Only ranks that have bytes for each other wait for each other. */
#include <string.h>

#include "kernels/group/crew_internal.h"

static void take_offer(Member *taker, int giver, Trade *trade)
{
    const void *offer = trade->received_bytes > 0 ? taker->offers[giver] : NULL;
    if (offer) {
        memcpy(trade->received, offer, trade->received_bytes);
        trade->received_bytes = 0;
        taker->offers[giver] = NULL;
        bell_ring(&taker->crew->members[giver].bell);
    }
}

/* Returns a rank whose trade is still open. */
static int advance(Member *member, Trade *open)
{
    const Peers *peers = &member->peers;
    int awaited = AWAITS_NOBODY;
    for (int rank = 0; rank < peers->count; rank++) {
        take_offer(member, rank, &open[rank]);
        bool is_untaken = member->crew->members[rank].offers[peers->rank] != NULL;
        if (open[rank].received_bytes > 0 || is_untaken) {
            awaited = rank;
        }
    }
    return awaited;
}

bool trade_between_threads(Peers *peers, const Trade trades[MAX_RANKS])
{
    Member *member = member_of(peers);
    Crew *crew = member->crew;
    if (!member_go_on(member)) {
        return false;
    }
    Trade open[MAX_RANKS] = {0};
    for (int rank = 0; rank < peers->count; rank++) {
        open[rank] = trades[rank];
        if (trades[rank].sent_bytes > 0) {
            crew->members[rank].offers[peers->rank] = trades[rank].sent;
            bell_ring(&crew->members[rank].bell);
        }
    }
    while (!crew->is_broken) {
        int awaited = advance(member, open);
        if (awaited == AWAITS_NOBODY) {
            break;
        }
        member->awaited = awaited;
        bell_wait(&member->bell, 0);
    }
    bool is_done = member_go_on(member);
    member->awaited = AWAITS_NOBODY;
    return is_done;
}

/* For a rank that is timed alone: each other rank seems to send what this one does. */
bool trade_with_mirror(Peers *peers, const Trade trades[MAX_RANKS])
{
    for (int rank = 0; rank < peers->count; rank++) {
        const Trade *trade = &trades[rank];
        size_t bytes = MIN(trade->sent_bytes, trade->received_bytes);
        if (bytes > 0) {
            memcpy(trade->received, trade->sent, bytes);
        }
    }
    return member_go_on(member_of(peers));
}
