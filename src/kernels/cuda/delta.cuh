/* What the delta rule's kernels share: the layout of a head's state, and its small formulas. */
#pragma once

#include "kernels/cuda/ring.cuh"

enum {
    DELTA_WIDTH = 128, /* of keys and of values */
    DELTA_TAPS = 4,
};

/* The matrix is kept transposed, so that one value's row is contiguous. */
struct DeltaState {
    DeltaHeader header;
    float matrix[DELTA_WIDTH][DELTA_WIDTH]; /* [value][key] */
    float keys[STEP_MAX_GENERATED_RUN][DELTA_WIDTH];
    float corrections[STEP_MAX_GENERATED_RUN][DELTA_WIDTH];
};

struct DeltaChannelState : DeltaState {
    float decays[STEP_MAX_GENERATED_RUN][DELTA_WIDTH];
};

void delta_prompt(CudaDevice *gpu, const DeltaOp &op);

__device__ inline DeltaState *delta_state(const DeltaOp &op, int slot, int head, bool by_channel)
{
    char *heads = slot_state_at(op.state, slot);
    if (by_channel) {
        return reinterpret_cast<DeltaChannelState *>(heads) + head;
    }
    return reinterpret_cast<DeltaState *>(heads) + head;
}

/* Of a pending row, if they are by channel. */
__device__ inline float *pending_decays(const DeltaState *state, int row)
{
    return static_cast<DeltaChannelState *>(const_cast<DeltaState *>(state))->decays[row];
}

/* How many of its pending rows a run that starts at `position` keeps. */
__device__ inline int rows_kept(const DeltaState *state, int position)
{
    return position == 0 ? 0 : position - state->header.position;
}

/* One element of the matrix, one position on. Every kernel that applies a generated row uses this,
 * so the bits do not depend on which of them does. */
__device__ inline float advance(float element, float decay, float key, float correction)
{
    return fmaf(key, correction, element * decay);
}

static inline History delta_history(const DeltaOp &op)
{
    return {op.qkv, delta_channels(op.shape), DELTA_TAPS - 1, op.ring};
}

enum DeltaPart {
    DELTA_QUERY,
    DELTA_KEY,
    DELTA_VALUE,
};

/* Where a value head's query, key or value starts in a row of qkv. */
__device__ inline int first_channel(const DeltaShape &shape, int part, int head)
{
    int index = part == DELTA_VALUE ? head : head / (shape.value_heads / shape.key_heads);
    return (part * shape.key_heads + index) * DELTA_WIDTH;
}

/* Sixteen neighbouring lanes hold a head's query, key or value, which they convolve and scale. */
struct Convolver {
    Octet taps[DELTA_TAPS];
    Octet window[DELTA_TAPS - 1]; /* oldest first */
    int part;

    __device__ Convolver(const DeltaOp &op, const Lookback &first, int of_part, int channel)
        : part(of_part)
    {
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++) {
            taps[tap] = load_octet(op.convolution + tap * first.history.width + channel);
        }
#pragma unroll
        for (int i = 0; i < DELTA_TAPS - 1; i++) {
            window[i] = first.load(DELTA_TAPS - 1 - i, channel);
        }
    }

    /* Every lane of the warp must call this. */
    __device__ Octet next(const Octet &input)
    {
        Octet sum = {};
#pragma unroll
        for (int i = 0; i < DELTA_TAPS - 1; i++) {
            add_products(sum, taps[i], window[i]);
            window[i] = i + 2 < DELTA_TAPS ? window[(i + 1) % (DELTA_TAPS - 1)] : input;
        }
        add_products(sum, taps[DELTA_TAPS - 1], input);
        sum = map_octet(sum, silu);

        float scale = rsqrtf(reduce_lanes<16>(add_squares(0.0F, sum), Add()) + 1e-6F);
        if (part != DELTA_KEY) {
            scale = part == DELTA_QUERY ? scale * rsqrtf(DELTA_WIDTH) : 1.0F;
        }
        return map_octet(sum, [&](float value) { return value * scale; });
    }
};

__device__ inline float free_log_decay(float rate, float time)
{
    return rate * (fmaxf(time, 0.0F) + log1pf(expf(-fabsf(time))));
}

__device__ inline float floored_log_decay(float floor, float rate, float time)
{
    return floor * sigmoid(-rate * time);
}

/* Of a head that has one decay. */
__device__ inline float log_decay(const DeltaOp &op, int row, int head)
{
    float time = __bfloat162float(row_at(op.decay, row)[head]) + op.decay_bias[head];
    float rate = op.decay_rate[head];
    return op.decay_floor < 0.0F ? floored_log_decay(op.decay_floor, rate, time)
                                 : free_log_decay(rate, time);
}

/* The decays of eight channels of a head. */
struct ChannelDecays {
    Octet bias;
    float rate;

    __device__ static ChannelDecays load(const DeltaOp &op, int head, int column)
    {
        return {load_octet(op.decay_bias + head * DELTA_WIDTH + column), op.decay_rate[head]};
    }

    __device__ Octet of(const DeltaOp &op, Octet times) const
    {
        add_scaled(times, bias, 1.0F);
        Octet logs;
        if (op.decay_floor < 0.0F) {
            logs = map_octet(
                times, [&](float time) { return floored_log_decay(op.decay_floor, rate, time); });
        } else {
            logs = map_octet(times, [&](float time) { return free_log_decay(rate, time); });
        }
        return map_octet(logs,
                         [](float log) { return fast_exp2(log * static_cast<float>(M_LOG2E)); });
    }
};

__device__ inline float write_strength(const DeltaOp &op, int row, int head)
{
    return sigmoid(__bfloat162float(row_at(op.beta, row)[head]));
}

/* The norm and the gate of a head's output, which sixteen neighbouring lanes hold. */
__device__ inline Octet gate_output(const DeltaOp &op, const Octet &output, const Octet &weight,
                                    const Octet &gate)
{
    float squares = reduce_lanes<16>(add_squares(0.0F, output), Add());
    Octet normed = multiply_octets(output, weight, rsqrtf(squares / DELTA_WIDTH + op.norm.epsilon));
    return multiply_octets(normed, map_octet(gate, [&](float value) {
                               return op.gate_kind == GATE_SILU ? silu(value) : sigmoid(value);
                           }));
}
