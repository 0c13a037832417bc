/* The gated delta rule, one position at a time. A head's matrix is [key channel][value channel]. */
#include "kernels/reference/reference.h"

#define LENGTH_EPSILON 1e-6

typedef struct {
    const DeltaOp *op;
    const Step *step;
    float *convolved;  /* [row of the step][channel] */
    float *matrix;     /* in place of the stored one, for generated rows */
    float *correction; /* [value_width] */
    float *decays;     /* [delta_decay_count()] */
    float *faded_key;  /* [key_width] */
} Work;

static void set_length(float *head, int width, double length)
{
    double scale = length / sqrt(reference_dot(head, head, width) + LENGTH_EPSILON);
    for (int i = 0; i < width; i++) {
        head[i] = (float)(head[i] * scale);
    }
}

static void convolve_row(const Work *work, int row)
{
    const DeltaOp *op = work->op;
    DeltaShape shape = op->shape;
    int channels = delta_channels(shape);
    int position = step_rows(work->step)[row].position;
    Ring ring = reference_ring(op->ring, work->step, row, shape.taps - 1, channels);
    memcpy(ring_row(ring, position), reference_columns(op->qkv, row), channels * sizeof(float));

    float *convolved = work->convolved + (size_t)row * channels;
    reference_convolve(convolved, ring, position, (Convolution){op->convolution, shape.taps, 1});
    for (int head = 0; head < 2 * shape.key_heads; head++) {
        double length = head < shape.key_heads ? 1.0 / sqrt(shape.key_width) : 1.0;
        set_length(convolved + head * shape.key_width, shape.key_width, length);
    }
}

/* product = matrix^T vector */
static void read_matrix(float *product, const float *matrix, const float *vector, DeltaShape shape)
{
    for (int column = 0; column < shape.value_width; column++) {
        double sum = 0.0;
        for (int i = 0; i < shape.key_width; i++) {
            sum += (double)matrix[i * shape.value_width + column] * vector[i];
        }
        product[column] = (float)sum;
    }
}

/* matrix = decay * matrix + key * correction^T */
typedef struct {
    const float *decays;
    const float *key;
    const float *correction;
} Change;

static void apply_change(float *matrix, Change change, DeltaShape shape)
{
    for (int i = 0; i < shape.key_width; i++) {
        float *row = matrix + i * shape.value_width;
        double decay = change.decays[i % delta_decay_count(shape)];
        for (int column = 0; column < shape.value_width; column++) {
            row[column] =
                (float)(decay * row[column] + (double)change.key[i] * change.correction[column]);
        }
    }
}

static void set_decays(const Work *work, int row, int head)
{
    const DeltaOp *op = work->op;
    int count = delta_decay_count(op->shape);
    double rate = op->decay_rate[head];
    for (int i = 0; i < count; i++) {
        int column = head * count + i;
        double time = (double)reference_columns(op->decay, row)[column] + op->decay_bias[column];
        work->decays[i] =
            (float)exp(op->decay_floor < 0 ? op->decay_floor * reference_sigmoid(-rate * time)
                                           : rate * reference_softplus(time));
    }
}

/* Moves the matrix on by one row, and writes that row's output. */
static Change advance(const Work *work, float *matrix, int row, int head)
{
    const DeltaOp *op = work->op;
    DeltaShape shape = op->shape;
    int keys_at = shape.key_heads * shape.key_width;
    const float *convolved = work->convolved + (size_t)row * delta_channels(shape);
    const float *query = convolved + head / (shape.value_heads / shape.key_heads) * shape.key_width;
    const float *value = convolved + 2 * keys_at + head * shape.value_width;
    double beta = reference_sigmoid(reference_columns(op->beta, row)[head]);

    float *correction = work->correction;
    Change change = {work->decays, query + keys_at, correction};
    set_decays(work, row, head);
    for (int i = 0; i < shape.key_width; i++) {
        work->faded_key[i] = change.key[i] * change.decays[i % delta_decay_count(shape)];
    }
    read_matrix(correction, matrix, work->faded_key, shape);
    for (int i = 0; i < shape.value_width; i++) {
        correction[i] = (float)(beta * ((double)value[i] - correction[i]));
    }
    apply_change(matrix, change, shape);

    float *output = reference_row(op->output, row) + head * shape.value_width;
    const float *gate = reference_columns(op->gate, row) + head * shape.value_width;
    read_matrix(output, matrix, query, shape);
    reference_norm(output, output, shape.value_width, op->norm);
    for (int i = 0; i < shape.value_width; i++) {
        output[i] *= (float)(op->gate_kind == GATE_SILU ? reference_silu(gate[i])
                                                        : reference_sigmoid(gate[i]));
    }
    return change;
}

/* Makes the stored matrix hold every position before this one. */
static void catch_up(DeltaHeadState state, int position, DeltaShape shape)
{
    if (position == 0) {
        memset(state.matrix, 0, sizeof(float) * shape.key_width * shape.value_width);
        state.header->position = 0;
    }
    int kept = position - state.header->position;
    assert(kept >= 0 && kept <= STEP_MAX_GENERATED_RUN);
    for (int i = 0; i < kept; i++) {
        Change change = {state.decays + i * delta_decay_count(shape),
                         state.keys + i * shape.key_width,
                         state.corrections + i * shape.value_width};
        apply_change(state.matrix, change, shape);
    }
    state.header->position = position;
}

static void run_head(const Work *work, StepSequence sequence, int head)
{
    DeltaShape shape = work->op->shape;
    DeltaHeadState state =
        delta_head_state(shape, slot_state_at(work->op->state, sequence.slot), head);
    int decays = delta_decay_count(shape);
    catch_up(state, step_rows(work->step)[sequence.first_row].position, shape);
    if (sequence.first_row >= work->step->counts.generated_rows) {
        for (int i = 0; i < sequence.row_count; i++) {
            advance(work, state.matrix, sequence.first_row + i, head);
        }
        state.header->position += sequence.row_count;
        return;
    }
    memcpy(work->matrix, state.matrix, sizeof(float) * shape.key_width * shape.value_width);
    for (int i = 0; i < sequence.row_count; i++) {
        Change change = advance(work, work->matrix, sequence.first_row + i, head);
        memcpy(state.decays + i * decays, change.decays, sizeof(float) * decays);
        memcpy(state.keys + i * shape.key_width, change.key, sizeof(float) * shape.key_width);
        memcpy(state.corrections + i * shape.value_width, change.correction,
               sizeof(float) * shape.value_width);
    }
}

void reference_delta(Device *device, const DeltaOp *op)
{
    HostDevice *host = host_device(device);
    DeltaShape shape = op->shape;
    Work work = {.op = op, .step = host->step};
    work.convolved =
        host_take(host, (size_t)host->counts.rows * delta_channels(shape), sizeof(float));
    work.matrix = host_take(host, (size_t)shape.key_width * shape.value_width, sizeof(float));
    work.correction = host_take(host, shape.value_width, sizeof(float));
    work.decays = host_take(host, delta_decay_count(shape), sizeof(float));
    work.faded_key = host_take(host, shape.key_width, sizeof(float));
    if (!host_begin(host)) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        convolve_row(&work, row);
    }
    for (int i = 0; i < host->counts.sequences; i++) {
        for (int head = 0; head < shape.value_heads; head++) {
            run_head(&work, step_sequences(host->step)[i], head);
        }
    }
}
