/* A group whose ranks are processes. All go through the same start. Then rank 0, which has the
 * engine, sends the others an order for each step and each move, and they obey.
 *
 * The engine's and the storage's jobs take turns on rank 0 in any order. So each job that trades
 * begins with an order, and leaves the others waiting for the next. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/group/group_internal.h"

#define LEAVING_SECONDS 2.0

enum {
    MOVES_IN_JOB = 16, /* steps wait meanwhile */
};

typedef enum {
    ORDER_STEP,  /* followed by the step, and its masks */
    ORDER_AWAIT, /* the step's end: moves may be ordered in between */
    ORDER_FETCH,
    ORDER_SPILL,
    ORDER_END,
} OrderKind;

typedef struct {
    int32_t kind;
    int32_t block; /* this and the offset are a move's, in the rank's own part */
    uint64_t offset;
    uint64_t bytes;
} Order;

/* Bytes between rank 0 and each of the others. */
typedef struct {
    void *data;
    size_t bytes;
    size_t stride; /* on rank 0, from one rank's bytes to the next's; 0 if all get the same */
    bool to_first; /* they flow to rank 0 */
} Flow;

static bool pass(const Group *group, Flow flow, Error *error)
{
    Peers *peers = first_rank(group)->peers;
    bool is_first = peers->rank == 0;
    Trade trades[MAX_RANKS] = {0};
    for (int rank = is_first; rank < (is_first ? peers->count : 1); rank++) {
        char *data = (char *)flow.data + rank * flow.stride;
        trades[rank] = is_first == flow.to_first
                           ? (Trade){.received = data, .received_bytes = flow.bytes}
                           : (Trade){.sent = data, .sent_bytes = flow.bytes};
    }
    return group_trade(peers, trades, error);
}

static bool pass_order(const Group *group, Order *order, Error *error)
{
    return pass(group, (Flow){.data = order, .bytes = sizeof *order}, error);
}

static bool pass_step(Group *group, size_t bytes, Error *error)
{
    if (!pass(group, (Flow){.data = group->step, .bytes = bytes}, error)) {
        return false;
    }
    size_t words = (size_t)group->step->counts.masks * group->device.mask_words;
    return pass(group, (Flow){.data = group->device.masks, .bytes = words * sizeof(uint32_t)},
                error);
}

/* ---- Rank 0 ---- */

bool order_step(Group *group, Error *error)
{
    Order order = {.kind = ORDER_STEP, .bytes = group->step->bytes};
    return pass_order(group, &order, error) && pass_step(group, order.bytes, error);
}

bool order_await(Group *group, Error *error)
{
    return pass_order(group, &(Order){.kind = ORDER_AWAIT}, error);
}

typedef struct {
    Group *group;
    const Move *moves;
    int count;
} Moving;

static bool order_move(Group *group, Move move, Error *error)
{
    const Block *target = group_find_block(group, move.to);
    const Block *block = target ? target : group_find_block(group, move.from);
    const char *name = target ? move.to : move.from;
    Order order = {
        .kind = target ? ORDER_FETCH : ORDER_SPILL,
        .block = (int32_t)(block - group->blocks),
        .offset = (size_t)(name - block->name) / group->device.ranks,
        .bytes = move.bytes / group->device.ranks,
    };
    Flow flow = {target ? (void *)move.from : move.to, order.bytes, order.bytes, !target};
    return pass_order(group, &order, error) && pass(group, flow, error);
}

static bool order_some_moves(const void *arguments, int rank, Error *error)
{
    (void)rank;
    const Moving *job = arguments;
    bool ok = true;
    for (int i = 0; ok && i < job->count; i++) {
        ok = order_move(job->group, job->moves[i], error);
    }
    return ok;
}

bool order_moves(Group *group, const Move *moves, int count, Error *error)
{
    bool ok = true;
    for (int first = 0; ok && first < count; first += MOVES_IN_JOB) {
        Moving job = {group, moves + first, MIN(MOVES_IN_JOB, count - first)};
        ok = crew_run(group->crew, JOB("moving a checkpoint", order_some_moves, job), error);
    }
    return ok;
}

static bool order_end(const void *arguments, int rank, Error *error)
{
    (void)rank;
    return pass_order(group_of_job(arguments), &(Order){.kind = ORDER_END}, error);
}

/* ---- The others ---- */

static bool obey_step(Group *group, Order order, Error *error)
{
    Device *device = first_rank(group);
    if (!pass_step(group, order.bytes, error)) {
        return false;
    }
    if (group->step->counts.masks > 0) {
        device->methods->post_masks(device);
    }
    return device->methods->submit(device, group->step, error);
}

static bool obey_await(Group *group, Order order, Error *error)
{
    (void)order;
    return group_await_rank(group, group->local.first, group->step->counts.samples, error);
}

static bool obey_move(Group *group, Order order, Error *error)
{
    Device *device = first_rank(group);
    char *part = group->blocks[order.block].parts[group->local.first] + order.offset;
    group->staging = memory_grow(group->staging, &group->staging_bytes, order.bytes, 1);
    Flow flow = {group->staging, order.bytes, .to_first = order.kind == ORDER_SPILL};
    if (flow.to_first) {
        return device->methods->transfer(device, &(Move){flow.data, part, flow.bytes}, 1, error) &&
               pass(group, flow, error);
    }
    return pass(group, flow, error) &&
           device->methods->transfer(device, &(Move){part, flow.data, flow.bytes}, 1, error);
}

static bool obey(const void *arguments, int rank, Error *error)
{
    static bool (*const DEEDS[])(Group *, Order, Error *) = {
        [ORDER_STEP] = obey_step,
        [ORDER_AWAIT] = obey_await,
        [ORDER_FETCH] = obey_move,
        [ORDER_SPILL] = obey_move,
    };
    Group *group = group_of_job(arguments);
    Peers *peers = group->ranks[rank]->peers;
    for (;;) {
        Order order = {0};
        crew_set_idle(peers, true);
        bool has_order = pass_order(group, &order, error);
        crew_set_idle(peers, false);
        if (has_order && order.kind == ORDER_END) {
            return true;
        }
        if (!has_order || !DEEDS[order.kind](group, order, error)) {
            return false;
        }
    }
}

bool group_follow(Device *device, Error *error)
{
    Group *group = group_of(device);
    assert(group->local.first > 0 && group->is_prepared);
    return crew_run(group->crew, JOB("following rank 0", obey, group), error);
}

/* ---- All ---- */

static bool leave(const void *arguments, int rank, Error *error)
{
    const Group *group = group_of_job(arguments);
    char all_here[MAX_RANKS];
    if (!group_gather(group->ranks[rank], "", all_here, 1, error)) {
        return false;
    }
    group->launcher->leave();
    return true;
}

/* All work is done, so a failure here loses nothing, and is not worth a long wait. */
void group_disband(Group *group)
{
    Error kept;
    if (group->local.first == 0) {
        crew_run(group->crew, JOB("ending", order_end, group), &kept);
    }
    Job leaving = JOB("leaving", leave, group);
    leaving.timeout = LEAVING_SECONDS;
    crew_run(group->crew, leaving, &kept);
}
