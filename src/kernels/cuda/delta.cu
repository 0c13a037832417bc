/* The delta rule for generated rows, in one pass over the state.
 *
 * A block takes one value head of one sequence, and keeps its matrix in registers: eight lanes
 * share four rows, so a product with a key or a query ends in three shuffles. The state is old, so
 * the block loads it and applies the pending rows that were kept before its input is ready. That
 * is the matrix which it stores. It then goes on through the step's rows, which stay pending.
 * Decays by channel lie like a key, so a thread has those of its own columns. */
#include "kernels/cuda/delta.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int RUN = STEP_MAX_GENERATED_RUN;
constexpr int ROW_LANES = 8;
constexpr int ROWS = DELTA_WIDTH * ROW_LANES / THREADS; /* of the matrix, a thread */
constexpr int OCTETS = DELTA_WIDTH / 8 / ROW_LANES;     /* of a row, a thread */
constexpr int HEAD_LANES = DELTA_WIDTH / 8;
constexpr int CONVOLVING_THREADS = 2 * WARP;

template <bool BY_CHANNEL>
struct Shared {
    alignas(16) float inputs[RUN][3][DELTA_WIDTH]; /* by DeltaPart */
    float outputs[RUN][DELTA_WIDTH];
    alignas(16) float decays[RUN][BY_CHANNEL ? DELTA_WIDTH : 1];
    float strengths[RUN];
};

/* A thread's share of a key, of a query, or of one row of the matrix. */
struct Share {
    Octet octets[OCTETS];

    __device__ static int column(int i)
    {
        return 8 * (i * ROW_LANES + threadIdx.x % ROW_LANES);
    }

    __device__ void load(const float *vector)
    {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            octets[i] = load_octet(vector + column(i));
        }
    }

    __device__ void store(float *vector) const
    {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            store_octet(vector + column(i), octets[i]);
        }
    }

    __device__ float dot(const Share &other) const
    {
        float sum = 0.0F;
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++) {
            sum = fmaf(octets[i / 8].values[i % 8], other.octets[i / 8].values[i % 8], sum);
        }
        return reduce_lanes<ROW_LANES>(sum, Add());
    }

    __device__ void update(float decay, const Share &key, float correction)
    {
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++) {
            float &element = octets[i / 8].values[i % 8];
            element = advance(element, decay, key.octets[i / 8].values[i % 8], correction);
        }
    }

    /* With an update() whose decay is 1 after it, each element gets the bits of advance(). */
    __device__ void fade(const Share &decays)
    {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            octets[i] = multiply_octets(octets[i], decays.octets[i]);
        }
    }
};

__device__ void fade_channels(Share (&matrix)[ROWS], const float *channel_decays)
{
    Share decays;
    decays.load(channel_decays);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        matrix[row].fade(decays);
    }
}

__device__ int value_of(int row)
{
    return threadIdx.x / ROW_LANES * ROWS + row;
}

template <bool BY_CHANNEL>
__device__ void load_matrix(Share (&matrix)[ROWS], const DeltaState *state, int position)
{
    if (position > 0) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            matrix[row].load(state->matrix[value_of(row)]);
        }
    }
    for (int i = 0; i < rows_kept(state, position); i++) {
        Share key;
        key.load(state->keys[i]);
        if constexpr (BY_CHANNEL) {
            fade_channels(matrix, pending_decays(state, i));
        }
        float decay = BY_CHANNEL ? 1.0F : state->header.decays[i];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            matrix[row].update(decay, key, state->corrections[i][value_of(row)]);
        }
    }
}

__device__ void store_matrix(const Share (&matrix)[ROWS], DeltaState *state)
{
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        matrix[row].store(state->matrix[value_of(row)]);
    }
}

/* Each of these is read only after another load has come back, and is far from L2. */
template <bool BY_CHANNEL>
__device__ void prefetch_constants(const DeltaOp &op, const Lookback &first, int head,
                                   const DeltaState *state)
{
    int part = threadIdx.x / WARP % 4;
    if (part <= DELTA_VALUE) {
        int channel = first_channel(op.shape, part, head);
        bool of_ring = threadIdx.x >= 4 * WARP;
        for (int tap = of_ring; tap < DELTA_TAPS; tap++) {
            if (of_ring) {
                prefetch(first.in_ring(max(first.position - tap, 0)) + channel, 2 * DELTA_WIDTH);
            } else {
                prefetch(op.convolution + tap * first.history.width + channel, 4 * DELTA_WIDTH);
            }
        }
    } else if (threadIdx.x < 4 * WARP) {
        prefetch(state->keys[0], sizeof state->keys[0]);
        prefetch(state->corrections[0], sizeof state->corrections[0]);
        if constexpr (BY_CHANNEL) {
            prefetch(pending_decays(state, 0), 4 * DELTA_WIDTH);
        }
    } else {
        prefetch(op.norm.weight, 4 * DELTA_WIDTH);
        prefetch(op.decay_rate + head / 4 * 4, 16);
        if constexpr (BY_CHANNEL) {
            prefetch(op.decay_bias + head * DELTA_WIDTH, 4 * DELTA_WIDTH);
        } else {
            prefetch(op.decay_bias + head / 4 * 4, 16);
        }
    }
}

/* Two warps make the head's queries, keys and values, sixteen lanes for each and sixteen
 * to spare. A run's rows have places of their own in the ring, so they go there at once. */
template <bool BY_CHANNEL>
__device__ void convolve_rows(const DeltaOp &op, const Lookback &first, int head,
                              Shared<BY_CHANNEL> &shared)
{
    int place = threadIdx.x % CONVOLVING_THREADS / HEAD_LANES;
    bool spare = place > DELTA_VALUE;
    int part = min(place, DELTA_VALUE);
    int column = threadIdx.x % HEAD_LANES * 8;
    int channel = first_channel(op.shape, part, head) + column;
    bool owns = part == DELTA_VALUE || head % (op.shape.value_heads / op.shape.key_heads) == 0;
    Convolver convolver(op, first, part, channel);
    wait_for_input();
    for (int i = 0; i < first.sequence.row_count; i++) {
        Octet input = load_octet(row_at(op.qkv, first.row + i) + channel);
        Octet result = convolver.next(input);
        if (!spare) {
            store_octet(&shared.inputs[i][part][column], result);
        }
        if (!spare && owns) {
            store_octet(first.in_ring(first.position + i) + channel, input);
        }
    }
}

/* A lane takes one row. */
template <bool BY_CHANNEL>
__device__ void weigh_row(const DeltaOp &op, int row, int head, Shared<BY_CHANNEL> &shared)
{
    if constexpr (!BY_CHANNEL) {
        shared.decays[lane_index()][0] = expf(log_decay(op, row, head));
    }
    shared.strengths[lane_index()] = write_strength(op, row, head);
}

/* A thread takes eight channels of one row. */
__device__ Octet decay_channels(const DeltaOp &op, int row, int head, int column)
{
    Octet times = load_octet(row_at(op.decay, row) + head * DELTA_WIDTH + column);
    return ChannelDecays::load(op, head, column).of(op, times);
}

template <bool BY_CHANNEL>
__device__ void run_row(Share (&matrix)[ROWS], DeltaState *state, Shared<BY_CHANNEL> &shared, int i)
{
    if constexpr (BY_CHANNEL) {
        fade_channels(matrix, shared.decays[i]);
    }
    Share key;
    Share query;
    key.load(shared.inputs[i][DELTA_KEY]);
    query.load(shared.inputs[i][DELTA_QUERY]);
    float decay = BY_CHANNEL ? 1.0F : shared.decays[i][0];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        float value = shared.inputs[i][DELTA_VALUE][value_of(row)];
        float correction = shared.strengths[i] * fmaf(-decay, matrix[row].dot(key), value);
        matrix[row].update(decay, key, correction);
        float output = matrix[row].dot(query);
        if (threadIdx.x % ROW_LANES == 0) {
            state->corrections[i][value_of(row)] = correction;
            shared.outputs[i][value_of(row)] = output;
        }
    }
    if (threadIdx.x < ROW_LANES) {
        key.store(state->keys[i]);
    }
    if constexpr (BY_CHANNEL) {
        if (threadIdx.x < DELTA_WIDTH) {
            pending_decays(state, i)[threadIdx.x] = shared.decays[i][threadIdx.x];
        }
    } else if (threadIdx.x == 0) {
        state->header.decays[i] = decay;
    }
}

/* The grid is (value heads, rows). The block of a run's first row does the whole run. With FEW
 * blocks, one at a time is resident on a multiprocessor. Its convolving warps are then two more,
 * which hold nothing of the matrix, and so need not wait for it. */
template <bool BY_CHANNEL, bool FEW>
__global__ void __launch_bounds__(THREADS + (FEW ? CONVOLVING_THREADS : 0), FEW ? 1 : 2)
    delta_kernel(const __grid_constant__ DeltaOp op, const __grid_constant__ History history,
                 const Step *step)
{
    __shared__ Shared<BY_CHANNEL> shared;
    int head = blockIdx.x;
    bool present = blockIdx.y < step->counts.generated_rows;
    Lookback first(history, step, present ? blockIdx.y : 0);
    if (!present || first.row != first.sequence.first_row) {
        wait_for_input();
        return;
    }
    int count = first.sequence.row_count;
    DeltaState *state = delta_state(op, first.sequence.slot, head, BY_CHANNEL);
    bool holds_matrix = !FEW || threadIdx.x < THREADS;
    Share matrix[ROWS] = {};
    if (holds_matrix) {
        prefetch_constants<BY_CHANNEL>(op, first, head, state);
        load_matrix<BY_CHANNEL>(matrix, state, first.position);
    }

    /* The last four warps that hold it finish the rows, sixteen lanes each. */
    int finished = threadIdx.x / HEAD_LANES - (THREADS / HEAD_LANES - RUN);
    int finished_row = first.row + min(finished, count - 1);
    int column = threadIdx.x % HEAD_LANES * 8;
    Octet gate = {};
    if (FEW ? !holds_matrix : threadIdx.x < CONVOLVING_THREADS) {
        convolve_rows(op, first, head, shared);
    } else {
        wait_for_input();
        if (finished >= 0) {
            gate = load_octet(row_at(op.gate, finished_row) + head * DELTA_WIDTH + column);
            if constexpr (BY_CHANNEL) {
                store_octet(&shared.decays[finished][column],
                            decay_channels(op, finished_row, head, column));
            }
        }
        if (warp_index() == 2 && lane_index() < count) {
            weigh_row(op, first.row + lane_index(), head, shared);
        }
    }
    if (holds_matrix) {
        store_matrix(matrix, state);
    }
    __syncthreads();
    if (!holds_matrix) {
        return;
    }

    for (int i = 0; i < count; i++) {
        run_row(matrix, state, shared, i);
    }
    Octet weight = load_octet(op.norm.weight + column);
    __syncthreads();
    if (finished >= 0) {
        Octet output = load_octet(&shared.outputs[finished_row - first.row][column]);
        output = gate_output(op, output, weight, gate);
        if (finished < count) {
            store_octet(row_at<Bf16>(op.output, finished_row) + head * DELTA_WIDTH + column,
                        output);
        }
    }
    if (threadIdx.x == 0) {
        state->header.position = first.position;
    }
}

template <bool BY_CHANNEL>
void delta_generated(CudaDevice *gpu, const DeltaOp &op)
{
    assert(delta_head_bytes(op.shape) ==
           (BY_CHANNEL ? sizeof(DeltaChannelState) : sizeof(DeltaState)));
    int rows = gpu->pass.generated.capacity;
    bool few = op.shape.value_heads * rows <= 2 * gpu->multiprocessors;
    Grid grid = {dim3(op.shape.value_heads, rows), THREADS + (few ? CONVOLVING_THREADS : 0), 0};
    launch(gpu, few ? delta_kernel<BY_CHANNEL, true> : delta_kernel<BY_CHANNEL, false>, grid, op,
           delta_history(op), gpu->pass.step);
}

bool check_shape(const DeltaShape &shape, Error *error)
{
    if (shape.key_width != DELTA_WIDTH || shape.value_width != DELTA_WIDTH ||
        shape.taps != DELTA_TAPS) {
        return error_set(
            error, ERROR_INVALID,
            "the GPU takes linear attention with heads of %d by %d and a convolution of %d, "
            "and this model has %d by %d and %d: use --device cpu",
            DELTA_WIDTH, DELTA_WIDTH, DELTA_TAPS, shape.key_width, shape.value_width, shape.taps);
    }
    return !shape.decays_by_channel || shape.key_heads == shape.value_heads ||
           error_set(error, ERROR_INVALID,
                     "the GPU takes decays by channel only with a key head for each value head, "
                     "and this model has %d for %d: use --device cpu",
                     shape.key_heads, shape.value_heads);
}

} // namespace

void cuda_delta(Device *device, const DeltaOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    if (!check_shape(op->shape, &gpu->failure)) {
        return;
    }
    if (gpu->pass.generated.capacity > 0) {
        (op->shape.decays_by_channel ? delta_generated<true> : delta_generated<false>)(gpu, *op);
    }
    if (gpu->pass.prompt.capacity > 0) {
        delta_prompt(gpu, *op);
    }
}
