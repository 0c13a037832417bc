#include "kernels/host_spread.h"

#include <limits.h>
#include <math.h>

static int own_member(const Teamwork *work)
{
    return work->host->device.peers->rank - work->op.spread.team.first;
}

static Extent own_heads(const Teamwork *work)
{
    return work->op.spread.heads[own_member(work)];
}

/* `trades` is by member. */
static bool trade_in_team(const Teamwork *work, const Trade *trades)
{
    Extent team = work->op.spread.team;
    Trade by_rank[MAX_RANKS] = {0};
    memcpy(by_rank + team.first, trades, team.count * sizeof *trades);
    Peers *peers = work->host->device.peers;
    return peers->trade(peers, by_rank);
}

static size_t partial_bytes(const Teamwork *work)
{
    return sizeof(Partial) + attention_output_width(work->op.shape) * sizeof(float);
}

/* In a row of `qkv`. */
static int width_after_queries(AttentionShape shape)
{
    return attention_is_latent(shape) ? 0 : attention_cached_width(shape);
}

Teamwork teamwork_plan(HostDevice *host, const AttentionOp *op)
{
    AttentionShape shape = op->shape;
    size_t rows = host->counts.rows;
    size_t members = op->spread.team.count;
    Teamwork work = {.host = host, .own = op, .op = *op};
    work.op.gated = false;
    work.op.sinks = NULL;
    work.op.output = (Rows){0};
    work.op.qkv.width = shape.heads * shape.head_width + width_after_queries(shape);
    work.op.qkv.data = host_take(host, rows * work.op.qkv.width, sizeof(float));
    work.queries = host_take(host, rows * shape.heads * shape.head_width, sizeof(float));
    work.partials = host_take(host, rows * shape.heads, partial_bytes(&work));
    work.received = host_take(host, members * rows * own_heads(&work).count, partial_bytes(&work));
    work.nominees = host_take(host, members * rows * op->indexer.budget, sizeof *work.nominees);
    return work;
}

/* ---- Queries ---- */

/* Counted through the rank's own queries, each with its gates; the keys come after them. */
static const float *own_query(const Teamwork *work, int row, int head)
{
    const AttentionOp *op = work->own;
    return (const float *)op->qkv.data + (size_t)row * op->qkv.width +
           head * op->shape.head_width * (op->gated ? 2 : 1);
}

static float *member_queries(const Teamwork *work, Extent heads, int row)
{
    size_t before = (size_t)work->host->counts.rows * heads.first + (size_t)row * heads.count;
    return work->queries + before * work->op.shape.head_width;
}

bool teamwork_gather(const Teamwork *work)
{
    const AttentionOp *op = &work->op;
    int rows = work->host->counts.rows;
    int width = op->shape.head_width;
    size_t head_bytes = width * sizeof(float);
    Extent own = own_heads(work);
    for (int row = 0; row < rows; row++) {
        for (int head = 0; head < own.count; head++) {
            memcpy(member_queries(work, own, row) + head * width, own_query(work, row, head),
                   head_bytes);
        }
    }
    Trade trades[MAX_RANKS] = {0};
    for (int member = 0; member < op->spread.team.count; member++) {
        Extent theirs = op->spread.heads[member];
        if (member != own_member(work)) {
            trades[member] =
                (Trade){member_queries(work, own, 0), head_bytes * rows * own.count,
                        member_queries(work, theirs, 0), head_bytes * rows * theirs.count};
        }
    }
    if (!trade_in_team(work, trades)) {
        return false;
    }
    for (int row = 0; row < rows; row++) {
        float *qkv = (float *)op->qkv.data + (size_t)row * op->qkv.width;
        for (int member = 0; member < op->spread.team.count; member++) {
            Extent theirs = op->spread.heads[member];
            memcpy(qkv + theirs.first * width, member_queries(work, theirs, row),
                   theirs.count * head_bytes);
        }
        memcpy(qkv + op->shape.heads * width, own_query(work, row, own.count),
               width_after_queries(op->shape) * sizeof *qkv);
    }
    return true;
}

/* ---- The choice of groups ---- */

static uint64_t *nominees_of(const Teamwork *work, int member, int row)
{
    size_t before = (size_t)member * work->host->counts.rows + row;
    return work->nominees + before * work->op.indexer.budget;
}

uint64_t *teamwork_nominees(const Teamwork *work, int row)
{
    uint64_t *keys = nominees_of(work, own_member(work), row);
    return memset(keys, 0, work->op.indexer.budget * sizeof *keys);
}

bool teamwork_elect(const Teamwork *work)
{
    size_t bytes = (size_t)work->host->counts.rows * work->op.indexer.budget * sizeof(uint64_t);
    Trade trades[MAX_RANKS] = {0};
    for (int member = 0; member < work->op.spread.team.count; member++) {
        if (member != own_member(work)) {
            trades[member] = (Trade){nominees_of(work, own_member(work), 0), bytes,
                                     nominees_of(work, member, 0), bytes};
        }
    }
    return trade_in_team(work, trades);
}

/* The lowest key that the budget reaches, or 0 if it has room to spare. This settles a byte at a
 * time. */
static uint64_t find_last_elected(const Teamwork *work, int row)
{
    int budget = work->op.indexer.budget;
    int left = budget;
    uint64_t last = 0;
    uint64_t settled = 0;
    for (int shift = 7 * CHAR_BIT; shift >= 0; shift -= CHAR_BIT) {
        int tally[UINT8_MAX + 1] = {0};
        for (int member = 0; member < work->op.spread.team.count; member++) {
            const uint64_t *keys = nominees_of(work, member, row);
            for (int i = 0; i < budget; i++) {
                tally[(keys[i] >> shift) & UINT8_MAX] += (keys[i] & settled) == last;
            }
        }
        uint64_t byte = UINT8_MAX;
        for (; tally[byte] < left; byte--) {
            left -= tally[byte];
        }
        last |= byte << shift;
        settled |= (uint64_t)UINT8_MAX << shift;
    }
    return last;
}

int teamwork_chosen(const Teamwork *work, int row, int32_t *groups)
{
    uint64_t last = find_last_elected(work, row);
    const uint64_t *keys = nominees_of(work, own_member(work), row);
    int count = 0;
    for (int i = 0; i < work->op.indexer.budget && keys[i] != 0; i++) {
        if (keys[i] >= last) {
            groups[count++] = sampling_key_token(keys[i]);
        }
    }
    return count;
}

/* ---- Softmaxes ---- */

static Partial *partial_in(const Teamwork *work, char *partials, int head, int row)
{
    size_t before = (size_t)head * work->host->counts.rows + row;
    return (Partial *)(partials + before * partial_bytes(work));
}

Partial *teamwork_partial(const Teamwork *work, int row, int head)
{
    return partial_in(work, work->partials, head, row);
}

/* Some member holds the row's own position, so the total is never 0. */
static void merge_head(const Teamwork *work, int row, int head)
{
    const AttentionOp *op = work->own;
    int width = attention_output_width(op->shape);
    const Partial *partials[MAX_RANKS];
    float sink = op->sinks ? op->sinks[head] : -INFINITY;
    float largest = sink;
    for (int member = 0; member < op->spread.team.count; member++) {
        partials[member] =
            partial_in(work, work->received, member * own_heads(work).count + head, row);
        largest = MAX(largest, partials[member]->largest);
    }
    float *output = (float *)op->output.data + (size_t)row * op->output.width + head * width;
    memset(output, 0, width * sizeof *output);
    float total = expf(sink - largest);
    for (int member = 0; member < op->spread.team.count; member++) {
        float weight = expf(partials[member]->largest - largest);
        total += weight * partials[member]->total;
        for (int i = 0; i < width; i++) {
            output[i] += weight * partials[member]->sums[i];
        }
    }
    const float *gates = own_query(work, row, head) + width;
    for (int i = 0; i < width; i++) {
        output[i] /= op->gated ? total * (1 + expf(-gates[i])) : total;
    }
}

void teamwork_merge(const Teamwork *work)
{
    int rows = work->host->counts.rows;
    size_t head_bytes = rows * partial_bytes(work);
    Extent own = own_heads(work);
    Trade trades[MAX_RANKS] = {0};
    for (int member = 0; member < work->op.spread.team.count; member++) {
        Extent theirs = work->op.spread.heads[member];
        trades[member] = (Trade){teamwork_partial(work, 0, theirs.first), theirs.count * head_bytes,
                                 partial_in(work, work->received, member * own.count, 0),
                                 own.count * head_bytes};
    }
    if (!trade_in_team(work, trades)) {
        return;
    }
    for (int row = 0; row < rows; row++) {
        for (int head = 0; head < own.count; head++) {
            merge_head(work, row, head);
        }
    }
}
