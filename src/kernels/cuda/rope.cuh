/* The norm and the rotation that queries and keys get before they meet. */
#pragma once

#include "kernels/cuda/ptx.cuh"

/* The cosine and sine of one position's angle for one pair of channels. */
__device__ inline float2 rope_turn(const Rope &rope, int position, int pair)
{
    float2 turn;
    sincosf(static_cast<float>(position) * rope.frequencies[pair], &turn.y, &turn.x);
    return make_float2(turn.x * rope.scale, turn.y * rope.scale);
}

__device__ inline float2 rope_turn(const Rope &rope, RopePlace place, int pair)
{
    return rope_turn(rope, rope_position(&rope, place, pair), pair);
}

/* Norms and rotates heads. LANES neighbouring lanes share a head, a chunk each. Any that are left
 * over must bring zeros. */
template <int WIDTH>
struct HeadRotator {
    static constexpr int CHUNKS = WIDTH / 8;
    static constexpr int LANES = CHUNKS > 16 ? WARP : CHUNKS;
    Norm query_norm;
    Norm key_norm;
    int rope_width;
    Octet query_weight;
    Octet key_weight;

    __device__ HeadRotator(Norm of_queries, Norm of_keys, const Rope &rope)
        : query_norm(of_queries), key_norm(of_keys), rope_width(rope.width)
    {
        int first = threadIdx.x % LANES % CHUNKS * 8;
        query_weight = query_norm.weight ? load_octet(query_norm.weight + first) : Octet{};
        key_weight = key_norm.weight ? load_octet(key_norm.weight + first) : Octet{};
    }

    /* Every lane of the warp must call this. `turns` is rope_turn() of the head's position. */
    __device__ uint4 apply(uint4 raw, bool is_key, const float2 *turns) const
    {
        Octet head = unpack_octet(raw);
        float squares = reduce_lanes<LANES>(add_squares(0.0F, head), Add());
        Norm norm = is_key ? key_norm : query_norm;
        float scale = rsqrtf(squares / WIDTH + norm.epsilon);

        int chunk = threadIdx.x % LANES;
        int half = rope_width / 16; /* in chunks */
        bool first_half = chunk < half;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float weight = is_key ? key_weight.values[i] : query_weight.values[i];
            float value = norm.weight ? head.values[i] * scale * weight : head.values[i];
            float other =
                __shfl_sync(ALL_LANES, value, first_half ? chunk + half : chunk - half, LANES);
            if (chunk < 2 * half) {
                float2 turn = turns[(first_half ? chunk : chunk - half) * 8 + i];
                value = fmaf(value, turn.x, (first_half ? -other : other) * turn.y);
            }
            head.values[i] = value;
        }
        return pack_octet(head);
    }
};
