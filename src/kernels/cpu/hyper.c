/* Hyper-connections: a product with all the streams, between two loops whose tasks take a row. */
#include "kernels/cpu/floats.h"
#include "kernels/cpu/product.h"

typedef struct {
    const Routines *routines;
    const HyperOp *op;
    Product projection;
} Hyper;

typedef float Mixing[STREAMS_MAX_COUNT];

static Mixing *row_mixing(const HyperOp *op, int row)
{
    return (Mixing *)(op->mixing + (size_t)row * HYPER_MIXING_WIDTH);
}

static void fold_row(void *context, int row, int thread)
{
    (void)thread;
    const HyperOp *op = ((const Hyper *)context)->op;
    const Streams *streams = &op->streams;
    int width = streams->update.width;
    float *values = row_at(streams->values, row);
    const float *update = row_at(streams->update, row);
    for (int to = 0; streams->fold == FOLD_START && to < streams->count; to++) {
        memcpy(values + to * width, update, width * sizeof *values);
    }
    for (int first = 0; streams->fold == FOLD_UPDATE && first < width; first += PANEL_ROWS) {
        float folded[STREAMS_MAX_COUNT][PANEL_ROWS] = {0};
        for (int to = 0; to < streams->count; to++) {
            float gate = streams->gates[(size_t)row * STREAMS_MAX_COUNT + to];
            add_scaled(folded[to], update + first, PANEL_ROWS, gate);
            for (int from = 0; from < streams->count; from++) {
                add_scaled(folded[to], values + from * width + first, PANEL_ROWS,
                           row_mixing(op, row)[from][to]);
            }
        }
        for (int to = 0; to < streams->count; to++) {
            memcpy(values + to * width + first, folded[to], sizeof folded[to]);
        }
    }
}

/* Makes each row sum to about 1, or with `columns` each column. */
static void balance(Mixing *mixing, int count, bool columns, float epsilon)
{
    for (int line = 0; line < count; line++) {
        float sum = epsilon;
        for (int i = 0; i < count; i++) {
            sum += columns ? mixing[i][line] : mixing[line][i];
        }
        for (int i = 0; i < count; i++) {
            *(columns ? &mixing[i][line] : &mixing[line][i]) /= sum;
        }
    }
}

static void set_mixing(const Hyper *hyper, int row, const float *logits)
{
    const HyperOp *op = hyper->op;
    int count = op->streams.count;
    Mixing *mixing = row_mixing(op, row);
    for (int from = 0; from < count; from++, logits += count) {
        float total = hyper->routines->exponentiate(mixing[from], logits, count,
                                                    hyper->routines->maximum(logits, count));
        for (int to = 0; to < count; to++) {
            mixing[from][to] = mixing[from][to] / total + op->epsilon;
        }
    }
    for (int turn = 1; turn < 2 * op->rounds; turn++) {
        balance(mixing, count, turn % 2 == 1, op->epsilon);
    }
}

/* Gives each stream's share of the output. */
static void weigh_streams(const Hyper *hyper, int row, float *shares)
{
    const HyperOp *op = hyper->op;
    int count = op->streams.count;
    int width = op->streams.values.width;
    const float *values = row_at(op->streams.values, row);
    float size = sqrtf(dot_floats(values, values, width) / (float)width + op->norm.epsilon);
    Rows projected = hyper->projection.output.rows;
    float *logits = row_at(projected, row);
    for (int i = 0; i < projected.width; i++) {
        logits[i] = op->scales[MIN(i / count, 2)] * logits[i] / size + op->bias[i];
    }
    for (int i = 0; i < count; i++) {
        shares[i] = sigmoid(logits[i]) + op->epsilon;
    }
    if (projected.width == count) {
        return;
    }
    for (int i = 0; i < count; i++) {
        op->streams.gates[(size_t)row * STREAMS_MAX_COUNT + i] = 2.0F * sigmoid(logits[count + i]);
    }
    set_mixing(hyper, row, logits + 2 * count);
}

static void read_row(void *context, int row, int thread)
{
    (void)thread;
    const Hyper *hyper = context;
    const HyperOp *op = hyper->op;
    float shares[STREAMS_MAX_COUNT] = {0};
    for (int i = 0; i < op->streams.count; i++) {
        shares[i] = 1.0F / (float)op->streams.count;
    }
    if (op->projection) {
        weigh_streams(hyper, row, shares);
    }
    int width = op->output.width;
    float *output = memset(row_at(op->output, row), 0, width * sizeof *output);
    for (int i = 0; i < op->streams.count; i++) {
        add_scaled(output, row_at(op->streams.values, row) + i * width, width, shares[i]);
    }
    if (op->norm.weight) {
        hyper->routines->normalize(output, output, width, op->norm);
    }
}

void cpu_hyper(Device *device, const HyperOp *op)
{
    assert(op->output.width % PANEL_ROWS == 0);
    CpuDevice *cpu = cpu_device(device);
    int rows = cpu->host.counts.rows;
    Hyper hyper = {.routines = cpu->routines, .op = op};
    if (op->projection) {
        hyper.projection = (Product){
            .matrix = op->projection,
            .input = {.rows = op->streams.values},
            .output = {.rows = take_rows(&cpu->host, rows, matrix_rows(&op->projection->shape))},
        };
        product_plan(&hyper.projection, cpu, rows);
    }
    if (!host_begin(&cpu->host)) {
        return;
    }
    thread_pool_run(cpu->pool, rows, fold_row, &hyper);
    if (op->projection) {
        product_run(&hyper.projection, rows);
    }
    thread_pool_run(cpu->pool, rows, read_row, &hyper);
}
