#include "kernels/host_tower.h"

#include "kernels/host_device.h"

TowerWork host_tower_work(Device *device)
{
    const HostDevice *host = host_device(device);
    return host->step ? (TowerWork){host->step->piece, step_pixels(host->step)}
                      : tower_largest_work(host->limits);
}

void host_tower_enter(Device *device, int rows_a_token)
{
    int tokens = host_tower_work(device).piece.tokens;
    assert(tokens <= host_device(device)->limits.piece_tokens);
    host_device(device)->counts = (StepCounts){.rows = tokens * rows_a_token};
}

void host_tower_leave(Device *device)
{
    HostDevice *host = host_device(device);
    host->counts = host->step ? host->step->counts : host->limits;
}

static void for_each_row(Device *device, ThreadTask task, const void *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    if (host->pool) {
        thread_pool_run(host->pool, host->counts.rows, task, (void *)op);
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        task((void *)op, row, 0);
    }
}

static void locate_row(void *context, int row, int thread)
{
    (void)thread;
    const LocateOp *op = context;
    tower_locate(op, row);
}

void host_locate(Device *device, const LocateOp *op)
{
    for_each_row(device, locate_row, op);
}

static void unpack_row(void *context, int row, int thread)
{
    (void)thread;
    const UnpackOp *op = context;
    for (int column = 0; column < op->output.width; column++) {
        host_row(op->output, row)[column] = tower_unpack(op, row, column);
    }
}

void host_unpack(Device *device, const UnpackOp *op)
{
    for_each_row(device, unpack_row, op);
}

static void position_row(void *context, int row, int thread)
{
    (void)thread;
    const PositionOp *op = context;
    float *values = host_row(op->output, row);
    for (int index = 0; index < TOWER_CORNERS; index++) {
        TowerCorner corner = tower_corner(op, row, index);
        for (int i = 0; i < op->output.width; i++) {
            values[i] += corner.weight * corner.entry[i];
        }
    }
}

void host_position(Device *device, const PositionOp *op)
{
    for_each_row(device, position_row, op);
}

static void norm_row(void *context, int row, int thread)
{
    (void)thread;
    const NormOp *op = context;
    int width = op->input.width;
    const float *input = host_row(op->input, row);
    float *output = host_row(op->output, row);
    double sum = 0;
    for (int i = 0; op->norm.bias && i < width; i++) {
        sum += input[i];
    }
    float mean = (float)(sum / width);
    for (int i = 0; i < width; i++) {
        output[i] = input[i] - mean;
    }
    host_norm(output, width, op->norm.norm);
    for (int i = 0; op->norm.bias && i < width; i++) {
        output[i] += op->norm.bias[i];
    }
}

void host_tower_norm(Device *device, const NormOp *op)
{
    for_each_row(device, norm_row, op);
}

static void gelu_row(void *context, int row, int thread)
{
    (void)thread;
    const GeluOp *op = context;
    float *values = host_row(op->rows, row);
    for (int i = 0; i < op->rows.width; i++) {
        values[i] = tower_gelu(values[i], op->uses_tanh);
    }
}

void host_gelu(Device *device, const GeluOp *op)
{
    for_each_row(device, gelu_row, op);
}

static void rotate_row(void *context, int row, int thread)
{
    (void)thread;
    const RotateOp *op = context;
    int width = tower_head_width(op->qkv, op->heads);
    float *heads = host_row(op->qkv, row);
    for (int head = 0; head < 2 * op->heads; head++) {
        host_norm(heads + head * width, width, head < op->heads ? op->query_norm : op->key_norm);
    }
    for (int pair = 0; pair < width / 2; pair++) {
        float cosine = cosf(tower_angle(op, row, pair));
        float sine = sinf(tower_angle(op, row, pair));
        for (int head = 0; head < 2 * op->heads; head++) {
            float *channels = heads + head * width + pair;
            float first = channels[0];
            float second = channels[width / 2];
            channels[0] = first * cosine - second * sine;
            channels[width / 2] = second * cosine + first * sine;
        }
    }
}

void host_rotate(Device *device, const RotateOp *op)
{
    for_each_row(device, rotate_row, op);
}

void host_splice(Device *device, const SpliceOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    for (int row = host->counts.generated_rows; row < host->counts.rows; row++) {
        int feature = step_rows(host->step)[row].feature;
        if (feature > 0) {
            memcpy(host_row(op->output, row), host_row(op->features, feature - 1),
                   op->output.width * sizeof(float));
        }
    }
}
