/* The exchange op of the back ends in host memory.
 *
 * A sum of a few rows is one shot: every rank gets every term. With more rows each rank sums its
 * part of them, and then all gather the results, which moves 2 / ranks as many bytes. The terms are
 * added in the same order either way, so the size of a step changes no bit. */
#include "kernels/host_ops.h"

enum {
    ONE_SHOT_ROWS = MAX_RANKS,
    RUN = 16, /* a fixed count, which the compiler vectorizes */
};

static float *rows_from(Rows rows, int first)
{
    return (float *)rows.data + (size_t)first * rows.width;
}

static size_t bytes_of(Rows rows, int count)
{
    return (size_t)count * rows.width * sizeof(float);
}

/* `terms` has `count` rows from each rank in turn. */
static void add_terms(Output output, Extent rows, const float *terms, int ranks)
{
    size_t elements = (size_t)rows.count * output.rows.width;
    float *results = rows_from(output.rows, rows.first);
    for (size_t first = 0; first < elements; first += RUN) {
        float sums[RUN];
        memcpy(sums, terms + first, sizeof sums);
        for (int rank = 1; rank < ranks; rank++) {
            for (int i = 0; i < RUN; i++) {
                sums[i] += terms[rank * elements + first + i];
            }
        }
        for (int i = 0; output.add && i < RUN; i++) {
            sums[i] += results[first + i];
        }
        memcpy(results + first, sums, sizeof sums);
    }
}

static Extent rows_to_sum(int rows, int ranks, int rank)
{
    return rows <= ONE_SHOT_ROWS ? (Extent){0, rows} : extent_deal(rows, ranks, rank);
}

static void gather_sums(Peers *peers, Rows sums, int rows)
{
    Extent own = rows_to_sum(rows, peers->count, peers->rank);
    Trade trades[MAX_RANKS] = {0};
    for (int rank = 0; rank < peers->count; rank++) {
        Extent theirs = rows_to_sum(rows, peers->count, rank);
        if (rank != peers->rank) {
            trades[rank] = (Trade){rows_from(sums, own.first), bytes_of(sums, own.count),
                                   rows_from(sums, theirs.first), bytes_of(sums, theirs.count)};
        }
    }
    peers->trade(peers, trades);
}

static void sum(HostDevice *host, const ExchangeOp *op, int rows)
{
    Peers *peers = host->device.peers;
    Rows terms = op->own;
    assert(terms.width == op->output.rows.width && terms.width % RUN == 0);
    int most_rows = MAX(ONE_SHOT_ROWS, DIVIDE_UP(rows, peers->count));
    terms.data = host_take(host, peers->count, bytes_of(terms, most_rows));
    if (!host_begin(host)) {
        return;
    }
    if (op->has_no_term) {
        memset(op->own.data, 0, bytes_of(op->own, rows));
    }
    Extent own = rows_to_sum(rows, peers->count, peers->rank);
    Trade trades[MAX_RANKS] = {0};
    for (int rank = 0; rank < peers->count; rank++) {
        Extent theirs = rows_to_sum(rows, peers->count, rank);
        trades[rank] = (Trade){rows_from(op->own, theirs.first), bytes_of(terms, theirs.count),
                               rows_from(terms, rank * own.count), bytes_of(terms, own.count)};
    }
    if (!peers->trade(peers, trades)) {
        return;
    }
    add_terms(op->output, own, terms.data, peers->count);
    if (rows > ONE_SHOT_ROWS) {
        gather_sums(peers, op->output.rows, rows);
    }
}

static void join(HostDevice *host, const ExchangeOp *op, int rows)
{
    Peers *peers = host->device.peers;
    assert(!op->output.add && op->own.width == op->columns[peers->rank].count);
    float *room = host_take(host, 1, bytes_of(op->output.rows, rows));
    if (!host_begin(host)) {
        return;
    }
    Rows parts[MAX_RANKS];
    Trade trades[MAX_RANKS] = {0};
    for (int rank = 0; rank < peers->count; rank++) {
        Extent columns = op->columns[rank];
        parts[rank] = (Rows){room + (size_t)rows * columns.first, columns.count, FORMAT_F32};
        trades[rank] = (Trade){op->own.data, bytes_of(op->own, rows), parts[rank].data,
                               bytes_of(parts[rank], rows)};
    }
    if (!peers->trade(peers, trades)) {
        return;
    }
    for (int rank = 0; rank < peers->count; rank++) {
        for (int row = 0; row < rows; row++) {
            memcpy(rows_from(op->output.rows, row) + op->columns[rank].first,
                   rows_from(parts[rank], row), bytes_of(parts[rank], 1));
        }
    }
}

void host_exchange(Device *device, const ExchangeOp *op)
{
    HostDevice *host = host_device(device);
    int rows = op->samples_only ? host->counts.samples : host->counts.rows;
    (op->kind == EXCHANGE_SUM ? sum : join)(host, op, rows);
}
