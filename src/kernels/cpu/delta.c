/* The gated delta rule, one position after another.
 *
 * A head's matrix S is stored as panels, [value_width / 16][key_width][16]. Its columns never mix,
 * so a panel stays in the L1 cache while a few rows pass over it.
 *
 * A row needs S twice: to find its correction, and then to add it. The second waits for the next
 * row, so that each row makes one sweep over S. The sweep applies the row before, and multiplies
 * the result by this row's key and query:
 *
 *     correction = beta * (value - decay * S^T key)
 *     output = decay * S^T query + (key . query) * correction
 *
 * Decays by channel cannot wait until after the sweep, so they scale its key and query instead.
 *
 * A run's last row is always left pending (state.h), a prompt's too. Generated rows are all left
 * pending: after the first, they sweep a copy of the panel. Every row makes the same sweep whatever
 * its type and wherever its run began, and gets the same bits. */
#include "kernels/cpu/floats.h"
#include "kernels/cpu/history.h"

enum {
    BLOCK_ROWS = STEP_MAX_GENERATED_RUN,
};

#define UNIT_LENGTH_EPSILON 1e-6F
#define LOWEST_LOG_DECAY (-60.0F) /* a smaller decay counts as 0, since subnormals are slow */

typedef struct {
    CpuDevice *cpu;
    const DeltaOp *op;
    History history;
    Rows convolved; /* queries, keys and values, as the rule takes them */
    Rows copies;    /* a panel for each thread */
    Rows faded;     /* for each thread and row of a block: decays, a query and a key */
} Delta;

/* What one head takes from one row. */
typedef struct {
    const float *key;
    const float *value;
    float *output;
    const float *decays;
    const float *swept_query; /* these two, times `decay`, give what the decayed matrix would */
    const float *swept_key;
    float decay;
    float beta;
    float overlap; /* key . query */
} HeadRow;

/* A few rows of one head. A run of generated rows is one block. */
typedef struct {
    DeltaHeadState state;
    HeadRow rows[BLOCK_ROWS];
    int row_count;
    int kept; /* of the rows that are pending when the block starts */
    bool generated;
    float *copy;
} Block;

static void convolve_row(void *context, int row, int thread)
{
    (void)thread;
    const Delta *delta = context;
    DeltaShape shape = delta->op->shape;
    float *convolved = row_at(delta->convolved, row);
    history_convolve(&delta->history, row, delta->op->convolution, shape.taps, convolved);
    for (int head = 0; head < 2 * shape.key_heads; head++) {
        float *vector = convolved + head * shape.key_width;
        float squares = dot_floats(vector, vector, shape.key_width) + UNIT_LENGTH_EPSILON;
        bool is_query = head < shape.key_heads;
        scale_floats(vector, shape.key_width,
                     1.0F / sqrtf(is_query ? squares * (float)shape.key_width : squares));
    }
}

static float decay_of(const DeltaOp *op, int row, int head, int column)
{
    float time = columns_at(op->decay, row)[column] + op->decay_bias[column];
    float rate = op->decay_rate[head];
    float log_decay =
        op->decay_floor < 0 ? op->decay_floor * sigmoid(-rate * time) : rate * softplus(time);
    return log_decay < LOWEST_LOG_DECAY ? 0.0F : expf(log_decay);
}

/* `room` is one of the `faded` rows. */
static HeadRow head_row(const Delta *delta, int row, int head, float *room)
{
    const DeltaOp *op = delta->op;
    DeltaShape shape = op->shape;
    const float *convolved = row_at(delta->convolved, row);
    int key_channels = shape.key_heads * shape.key_width;
    const float *query = convolved + head / (shape.value_heads / shape.key_heads) * shape.key_width;
    const float *key = query + key_channels;
    int decays = delta_decay_count(shape);
    for (int i = 0; i < decays; i++) {
        room[i] = decay_of(op, row, head, head * decays + i);
    }
    HeadRow taken = {
        .key = key,
        .value = convolved + 2 * key_channels + head * shape.value_width,
        .output = row_at(op->output, row) + head * shape.value_width,
        .decays = room,
        .swept_query = query,
        .swept_key = key,
        .decay = room[0],
        .beta = sigmoid(columns_at(op->beta, row)[head]),
        .overlap = dot_floats(query, key, shape.key_width),
    };
    if (shape.decays_by_channel) {
        float *faded = memset(room + decays, 0, 2 * decays * sizeof *faded);
        add_products(faded, room, query, decays);
        add_products(faded + decays, room, key, decays);
        taken.swept_query = faded;
        taken.swept_key = faded + decays;
        taken.decay = 1.0F;
    }
    return taken;
}

/* Where a row of the block waits. Of a prompt's rows only the last does. */
static int pending_place(const Block *block, int row)
{
    return block->generated ? row : 0;
}

/* Takes the block's rows through the panel whose first column is `column`. */
static void advance_panel(const Delta *delta, const Block *block, int column)
{
    static const float no_correction[PANEL_ROWS] = {0};
    static const float no_decay = 1.0F;
    const Routines *routines = delta->cpu->routines;
    DeltaShape shape = delta->op->shape;
    DeltaHeadState state = block->state;
    float *panel = state.matrix + column * shape.key_width;
    DeltaSweep sweep = {
        .from = panel,
        .to = panel,
        .key_width = shape.key_width,
        .update = {&no_decay, 0, block->rows[0].key, no_correction},
        .key = block->rows[0].swept_key,
        .query = block->rows[0].swept_query,
    };
    for (int i = 0; i < block->kept; i++) {
        if (i > 0) {
            routines->sweep_delta(&sweep);
        }
        sweep.update = (DeltaUpdate){state.decays + i * delta_decay_count(shape),
                                     shape.decays_by_channel, state.keys + i * shape.key_width,
                                     state.corrections + i * shape.value_width + column};
    }
    for (int i = 0; i < block->row_count; i++) {
        HeadRow row = block->rows[i];
        sweep.key = row.swept_key;
        sweep.query = row.swept_query;
        routines->sweep_delta(&sweep);

        float correction[PANEL_ROWS];
        float output[PANEL_ROWS];
        for (int j = 0; j < PANEL_ROWS; j++) {
            correction[j] = row.beta * (row.value[column + j] - row.decay * sweep.by_key[j]);
            output[j] = row.decay * sweep.by_query[j] + row.overlap * correction[j];
        }
        float *pending = state.corrections + pending_place(block, i) * shape.value_width + column;
        memcpy(pending, correction, sizeof correction);
        memcpy(row.output + column, output, sizeof output);
        sweep.update = (DeltaUpdate){row.decays, shape.decays_by_channel, row.key, pending};
        sweep.from = sweep.to;
        sweep.to = block->generated ? block->copy : panel;
    }
}

static void advance_block(const Delta *delta, Block *block, int position)
{
    DeltaShape shape = delta->op->shape;
    DeltaHeadState state = block->state;
    if (position == 0) {
        state.header->position = 0;
        memset(state.matrix, 0, sizeof(float) * shape.key_width * shape.value_width);
    }
    block->kept = position - state.header->position;
    assert(block->kept >= 0 && block->kept <= STEP_MAX_GENERATED_RUN);
    for (int column = 0; column < shape.value_width; column += PANEL_ROWS) {
        advance_panel(delta, block, column);
    }
    assert(block->row_count > 0);
    int first_pending = block->generated ? 0 : block->row_count - 1;
    state.header->position = position + first_pending;
    for (int i = first_pending; i < block->row_count; i++) {
        int place = pending_place(block, i);
        int decays = delta_decay_count(shape);
        memcpy(state.decays + place * decays, block->rows[i].decays, decays * sizeof(float));
        memcpy(state.keys + place * shape.key_width, block->rows[i].key,
               shape.key_width * sizeof(float));
    }
}

static void norm_and_gate(const Delta *delta, int row, int head)
{
    const Routines *routines = delta->cpu->routines;
    const DeltaOp *op = delta->op;
    int width = op->shape.value_width;
    float *output = row_at(op->output, row) + head * width;
    const float *gates = columns_at(op->gate, row) + head * width;
    routines->normalize(output, output, width, op->norm);
    routines->sigmoid_gate(output, gates, width);
    for (int i = 0; op->gate_kind == GATE_SILU && i < width; i++) {
        output[i] *= gates[i];
    }
}

static void run_head(void *context, int index, int thread)
{
    const Delta *delta = context;
    const Step *step = delta->cpu->host.step;
    int heads = delta->op->shape.value_heads;
    int head = index % heads;
    /* Prompts come last in a step and take longest, so they go first. */
    const StepSequence *run = &step_sequences(step)[step->counts.sequences - 1 - index / heads];
    Block block = {
        .state =
            delta_head_state(delta->op->shape, slot_state_at(delta->op->state, run->slot), head),
        .generated = run->first_row < step->counts.generated_rows,
        .copy = row_at(delta->copies, thread),
    };
    assert(!block.generated || run->row_count <= BLOCK_ROWS);
    int end = run->first_row + run->row_count;
    for (int first = run->first_row; first < end; first += BLOCK_ROWS) {
        block.row_count = MIN(BLOCK_ROWS, end - first);
        for (int i = 0; i < block.row_count; i++) {
            block.rows[i] =
                head_row(delta, first + i, head, row_at(delta->faded, thread * BLOCK_ROWS + i));
        }
        advance_block(delta, &block, step_rows(step)[first].position);
        for (int i = 0; i < block.row_count; i++) {
            norm_and_gate(delta, first + i, head);
        }
    }
}

void cpu_delta(Device *device, const DeltaOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    HostDevice *host = &cpu->host;
    DeltaShape shape = op->shape;
    if (shape.key_width % PANEL_ROWS != 0 || shape.value_width % PANEL_ROWS != 0) {
        host_refuse(host,
                    "linear_key_head_dim is %d and linear_value_head_dim is %d, and the CPU "
                    "kernels take multiples of %d",
                    shape.key_width, shape.value_width, PANEL_ROWS);
    }
    Delta delta = {
        .cpu = cpu,
        .op = op,
        .history = {cpu, op->qkv, op->ring, delta_channels(shape), shape.taps - 1},
        /* Padded, so that the rows of a block do not share cache sets. */
        .convolved = take_rows(host, host->counts.rows, delta_channels(shape) + shape.key_width),
    };
    delta.copies = take_rows(host, cpu->threads, shape.key_width * PANEL_ROWS);
    delta.faded = take_rows(host, cpu->threads * BLOCK_ROWS, 3 * shape.key_width);
    if (!host_begin(host)) {
        return;
    }
    thread_pool_run(cpu->pool, host->counts.rows, convolve_row, &delta);
    history_save(&delta.history);
    thread_pool_run(cpu->pool, host->counts.sequences * shape.value_heads, run_head, &delta);
}
