/* Hyper-connections. */
#include "kernels/reference/reference.h"

static float *mixing_of(const HyperOp *op, int row, int from)
{
    return op->mixing + (size_t)row * HYPER_MIXING_WIDTH + from * STREAMS_MAX_COUNT;
}

static void fold_row(const HyperOp *op, int row)
{
    const Streams *streams = &op->streams;
    int width = streams->update.width;
    for (int column = 0; streams->fold != FOLD_NOTHING && column < width; column++) {
        float *values = reference_row(streams->values, row) + column;
        double update = reference_row(streams->update, row)[column];
        double folded[STREAMS_MAX_COUNT] = {0};
        for (int to = 0; to < streams->count; to++) {
            folded[to] = update;
            if (streams->fold == FOLD_UPDATE) {
                folded[to] *= streams->gates[row * STREAMS_MAX_COUNT + to];
                for (int from = 0; from < streams->count; from++) {
                    folded[to] += (double)mixing_of(op, row, from)[to] * values[from * width];
                }
            }
        }
        for (int to = 0; to < streams->count; to++) {
            values[to * width] = (float)folded[to];
        }
    }
}

/* Divides each line by its sum. Lines are `apart` from each other, and their numbers `along`. */
static void balance(double *numbers, int count, int apart, int along, double epsilon)
{
    for (int line = 0; line < count; line++) {
        double sum = epsilon;
        for (int i = 0; i < count; i++) {
            sum += numbers[line * apart + i * along];
        }
        for (int i = 0; i < count; i++) {
            numbers[line * apart + i * along] /= sum;
        }
    }
}

static void set_mixing(const HyperOp *op, int row, double *mix)
{
    int count = op->streams.count;
    for (int i = 0; i < count * count; i++) {
        mix[i] = exp(mix[i]);
    }
    balance(mix, count, count, 1, 0.0);
    for (int i = 0; i < count * count; i++) {
        mix[i] += op->epsilon;
    }
    for (int round = 0; round < op->rounds; round++) {
        if (round > 0) {
            balance(mix, count, count, 1, op->epsilon);
        }
        balance(mix, count, 1, count, op->epsilon);
    }
    for (int i = 0; i < count * count; i++) {
        mixing_of(op, row, i / count)[i % count] = (float)mix[i];
    }
}

/* Gives each stream's share of the output. */
static void weigh_streams(const HyperOp *op, int row, double *shares)
{
    int count = op->streams.count;
    int width = op->streams.values.width;
    const float *values = reference_row(op->streams.values, row);
    double size = sqrt(reference_dot(values, values, width) / width + op->norm.epsilon);
    int rows = matrix_rows(&op->projection->shape);
    double logits[2 * STREAMS_MAX_COUNT + HYPER_MIXING_WIDTH] = {0};
    for (int i = 0; i < rows; i++) {
        double product = reference_dot(reference_weights(op->projection, 0, i), values, width);
        logits[i] = op->scales[MIN(i / count, 2)] * product / size + op->bias[i];
    }
    for (int i = 0; i < count; i++) {
        shares[i] = reference_sigmoid(logits[i]) + op->epsilon;
    }
    if (rows == count) {
        return;
    }
    for (int i = 0; i < count; i++) {
        op->streams.gates[row * STREAMS_MAX_COUNT + i] =
            (float)(2.0 * reference_sigmoid(logits[count + i]));
    }
    set_mixing(op, row, logits + 2 * count);
}

void reference_hyper(Device *device, const HyperOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    int count = op->streams.count;
    int width = op->output.width;
    for (int row = 0; row < host->counts.rows; row++) {
        fold_row(op, row);
        double shares[STREAMS_MAX_COUNT] = {0};
        for (int i = 0; i < count; i++) {
            shares[i] = 1.0 / count;
        }
        if (op->projection) {
            weigh_streams(op, row, shares);
        }
        float *output = reference_row(op->output, row);
        for (int column = 0; column < width; column++) {
            double sum = 0.0;
            for (int i = 0; i < count; i++) {
                sum += shares[i] * reference_row(op->streams.values, row)[i * width + column];
            }
            output[column] = (float)sum;
        }
        reference_norm(output, output, width, op->norm);
    }
}
