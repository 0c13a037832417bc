/* Attention over a spread cache (spread.h), as far as it is the same for the back ends in host
 * memory: all that passes between a team's members.
 *
 *     teamwork_plan()        before host_begin()
 *     teamwork_gather()      the back end then runs `op`, and appends only what the rank holds
 *       teamwork_nominees() for each row, teamwork_elect(), and teamwork_chosen() for each row
 *       teamwork_partial() for each row and head
 *     teamwork_merge()
 *
 * Those that return false do so because a rank has failed, and the op must then end. */
#pragma once

#include "kernels/host_device.h"
#include "kernels/sampling.h"

/* One head's softmax over the positions that one member holds. */
typedef struct {
    float largest; /* score; -INFINITY with no position */
    float total;   /* of exp(score - largest) */
    float sums[];  /* of the values, with those weights */
} Partial;

typedef struct {
    const HostDevice *host;
    const AttentionOp *own;
    AttentionOp op;     /* with the whole team's queries, no gates, no sinks and no output */
    float *queries;     /* [member][row][its heads][width] */
    char *partials;     /* [head][row] */
    char *received;     /* [member][own head][row] */
    uint64_t *nominees; /* [member][row][budget] */
} Teamwork;

Teamwork teamwork_plan(HostDevice *host, const AttentionOp *op);

bool teamwork_gather(const Teamwork *work);

/* To be filled with the sampling_key() of the rank's best finished groups, up to the budget, in the
 * order of their positions. It comes zeroed. */
uint64_t *teamwork_nominees(const Teamwork *work, int row);

bool teamwork_elect(const Teamwork *work);

/* Lists those of the rank's nominees that the row attends to, and returns how many there are. */
int teamwork_chosen(const Teamwork *work, int row, int32_t *groups);

Partial *teamwork_partial(const Teamwork *work, int row, int head);

/* Writes the output of the rank's own heads. */
void teamwork_merge(const Teamwork *work);
