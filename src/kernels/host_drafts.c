#include "kernels/host_drafts.h"

#include "kernels/host_device.h"
#include "kernels/sampling.h"

void host_norm(float *values, int width, Norm norm)
{
    if (!norm.weight) {
        return;
    }
    double squares = 0;
    for (int i = 0; i < width; i++) {
        squares += (double)values[i] * values[i];
    }
    float scale = (float)(1 / sqrt(squares / width + norm.epsilon));
    for (int i = 0; i < width; i++) {
        values[i] *= scale * norm.weight[i];
    }
}

static void add_row(float *sums, const float *values, int width, float factor)
{
    for (int i = 0; i < width; i++) {
        sums[i] += factor * values[i];
    }
}

void host_place(Device *device, const PlaceOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    int width = op->piece.count;
    for (int row = 0; row < host->counts.rows; row++) {
        const float *input = host_row(op->input.rows, row) + op->piece.first;
        float *output = host_row(op->output, row) + op->first_column;
        memset(output, 0, width * sizeof *output);
        for (int piece = 0; piece < op->pieces; piece++) {
            add_row(output, input + piece * width, width, 1.0F / (float)op->pieces);
        }
        host_norm(output, width, op->input.norm);
        if (op->plus.data) {
            add_row(output, host_row(op->plus, row), width, 1);
        }
    }
}

void host_mask(Device *device, const MaskOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        if (row > step_row_sequence(host->step, row)->first_row) {
            memcpy(host_row(op->rows, row), op->vector, op->rows.width * sizeof *op->vector);
        }
    }
}

void host_convolve(Device *device, const ConvolveOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    int width = op->input.width;
    for (int row = 0; row < host->counts.rows; row++) {
        float *output = host_row(op->output.rows, row);
        if (!op->output.add) {
            memset(output, 0, width * sizeof *output);
        }
        int taps = MIN(op->taps, row - step_row_sequence(host->step, row)->first_row + 1);
        for (int tap = 0; tap < taps; tap++) {
            const float *base = op->base + tap * width;
            const float *offsets =
                host_row(op->offsets, row) + op->first_offset + tap * (width / op->group);
            const float *input = host_row(op->input, row - tap);
            for (int i = 0; i < width; i++) {
                output[i] += (base[i] + offsets[i / op->group]) * input[i];
            }
        }
    }
}

/* `best` gets their sampling keys, the highest first. */
static void find_best(const float *logits, int vocabulary, uint64_t *best, int count)
{
    memset(best, 0, count * sizeof *best);
    for (int token = 0; token < vocabulary; token++) {
        uint64_t key = sampling_key(logits[token], token);
        if (key < best[count - 1]) {
            continue;
        }
        int place = count - 1;
        for (; place > 0 && best[place - 1] < key; place--) {
            best[place] = best[place - 1];
        }
        best[place] = key;
    }
}

void host_select(Device *device, const SelectOp *op, RowReader *read_row)
{
    HostDevice *host = host_device(device);
    int rank = op->codes.width;
    float *successor = host_take(host, rank, sizeof *successor);
    if (!host_begin(host)) {
        return;
    }
    int count = MIN(op->candidates, op->logits.width);
    for (int row = 0; row < host->counts.rows; row++) {
        float *logits = host_row(op->logits, row);
        uint64_t best[SELECT_MAX_CANDIDATES];
        find_best(logits, op->logits.width, best, count);
        for (int token = 0; token < op->logits.width; token++) {
            logits[token] = -INFINITY;
        }
        for (int i = 0; i < count; i++) {
            int32_t token = sampling_key_token(best[i]);
            read_row(op->successors, token, successor);
            logits[token] = sampling_key_value(best[i]);
            for (int r = 0; r < rank; r++) {
                logits[token] +=
                    host_row(op->codes, row)[r] * host_row(op->gates, row)[r] * successor[r];
            }
        }
    }
}
