/* Vectors that one warp holds in FP32, for latents, pooled rows and their queries. A vector is a
 * few parts of 128 channels, and a lane has four neighbours of each. RoPE is trailing, and lies
 * within the last part, so both channels of a pair are with one lane. */
#pragma once

#include "kernels/cuda/rope.cuh"

enum {
    PART_WIDTH = 4 * WARP,
};

struct Quartet {
    float values[4];
};

__device__ inline Quartet load_quartet(const float *values)
{
    float4 four = *reinterpret_cast<const float4 *>(values);
    return {{four.x, four.y, four.z, four.w}};
}

__device__ inline Quartet load_quartet(const Bf16 *values)
{
    uint2 bits = *reinterpret_cast<const uint2 *>(values);
    float2 low = unpack_pair(bits.x);
    float2 high = unpack_pair(bits.y);
    return {{low.x, low.y, high.x, high.y}};
}

__device__ inline void store_quartet(float *to, const Quartet &quartet)
{
    const float *values = quartet.values;
    *reinterpret_cast<float4 *>(to) = make_float4(values[0], values[1], values[2], values[3]);
}

__device__ inline void store_quartet(Bf16 *to, const Quartet &quartet)
{
    const float *values = quartet.values;
    *reinterpret_cast<uint2 *>(to) = {pack_pair(values[0], values[1]),
                                      pack_pair(values[2], values[3])};
}

/* Of the pair at this column of a vector's last part. A pair that RoPE leaves alone gets no turn.
 */
__device__ inline float2 trailing_turn(const Rope &rope, int position, int column)
{
    int turned = column - (PART_WIDTH - rope.width);
    return turned >= 0 ? rope_turn(rope, position, turned / 2) : make_float2(1.0F, 0.0F);
}

__device__ inline void turn_pair(float *pair, float2 turn)
{
    float first = fmaf(pair[0], turn.x, -pair[1] * turn.y);
    pair[1] = fmaf(pair[1], turn.x, pair[0] * turn.y);
    pair[0] = first;
}

/* For a lane's quartet of the last part. */
struct QuartetTurns {
    float2 low;
    float2 high;

    __device__ QuartetTurns(const Rope &rope, int position)
        : low(trailing_turn(rope, position, 4 * lane_index())),
          high(trailing_turn(rope, position, 4 * lane_index() + 2))
    {
    }

    __device__ void apply(Quartet &quartet) const
    {
        turn_pair(&quartet.values[0], low);
        turn_pair(&quartet.values[2], high);
    }
};

template <int WIDTH>
struct WarpVector {
    static constexpr int PARTS = WIDTH / PART_WIDTH;
    Quartet parts[PARTS];

    __device__ static int column(int part)
    {
        return part * PART_WIDTH + 4 * lane_index();
    }

    template <typename T>
    __device__ static WarpVector load(const T *from)
    {
        WarpVector vector;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            vector.parts[part] = load_quartet(from + column(part));
        }
        return vector;
    }

    __device__ void store(Bf16 *to) const
    {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            store_quartet(to + column(part), parts[part]);
        }
    }

    __device__ void turn(const QuartetTurns &turns)
    {
        turns.apply(parts[PARTS - 1]);
    }
};

/* Making one loads its weights, which is best done before the input is ready. */
template <int WIDTH>
struct WarpNorm {
    using Vector = WarpVector<WIDTH>;
    Norm norm;
    Vector weights;

    __device__ explicit WarpNorm(Norm described)
        : norm(described), weights(norm.weight ? Vector::load(norm.weight) : Vector{})
    {
    }

    __device__ void apply(Vector &vector) const
    {
        if (!norm.weight) {
            return;
        }
        float squares = 0.0F;
#pragma unroll
        for (int i = 0; i < 4 * Vector::PARTS; i++) {
            float value = vector.parts[i / 4].values[i % 4];
            squares = fmaf(value, value, squares);
        }
        float scale = rsqrtf(reduce_lanes(squares, Add()) / WIDTH + norm.epsilon);
#pragma unroll
        for (int i = 0; i < 4 * Vector::PARTS; i++) {
            vector.parts[i / 4].values[i % 4] *= scale * weights.parts[i / 4].values[i % 4];
        }
    }
};
