/* What the mixes of one generated row and of a few share. Both cut their matrices by streams (see
 * mix_single.cu), and give the bits of mix.cu. */
#pragma once

#include "kernels/cuda/row_product.cuh"
#include "kernels/cuda/streams.cuh"

/* Both are false, with nothing launched, if the op's sizes do not suit their kernels. The second is
 * for up to MMA_ROWS rows, which have been folded and normed. */
bool mix_single(CudaDevice *gpu, const MixOp &op);
bool mix_few(Scratch *scratch, const MixOp &op, Rows normed, Rows low);

struct Mix {
    Streams streams;
    Norm norm;
    Product down;
    Product up;
    Pieces down_pieces; /* one band over one stream */
    Pieces up_pieces;   /* one band for each stream */
    float2 *partials;   /* [row][MAX_SPLITS][pair of rows of the matrix down] */
    float *folded;      /* the streams' new values, while blocks still read the old */
    Bf16 *normed;
    Bf16 *output;
};

__host__ __device__ inline int down_pairs(const Mix &mix)
{
    return mix.down.weights.bands * BAND_ROWS / 2;
}

static inline bool cut_mix(const CudaDevice *gpu, const MixOp &op, Mix *mix)
{
    *mix = {op.streams, op.norm, {matrix_weights(op.down)}, {matrix_weights(op.up)}};
    int width = stream_width(op.streams);
    int rank = op.up->shape.columns;
    mix->down_pieces = plan_pieces(gpu, mix->down.weights, 1, width / TILE_COLUMNS);
    mix->up_pieces = plan_pieces(gpu, mix->up.weights, op.streams.count, rank / TILE_COLUMNS);
    mix->output = static_cast<Bf16 *>(op.output.data);
    return width % (mix->down_pieces.split_tiles * TILE_COLUMNS) == 0 &&
           pieces_fit(mix->down_pieces, width) && pieces_fit(mix->up_pieces, rank) &&
           count_tasks(mix->up_pieces) <= MAX_SPLITS;
}

/* Finishes a row's product down, into `low` and, unless they are NULL, the gates. */
__device__ inline void activate(const Mix &mix, int row, Bf16 *low, float *gates)
{
    constexpr int QUADS = WARP / 4;
    const Weights &weights = mix.down.weights;
    int rank = mix.up.weights.band_tiles * TILE_COLUMNS;
    int splits = mix.down_pieces.splits * mix.streams.count;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < down_pairs(mix); pair += blockDim.x) {
        float2 factors = load_factors(weights, 0, pair / QUADS, pair % QUADS);
        float2 partials[MAX_SPLITS];
#pragma unroll
        for (int i = 0; i < MAX_SPLITS; i++) {
            partials[i] = i < splits ? mix.partials[(row * MAX_SPLITS + i) * down_pairs(mix) + pair]
                                     : float2{};
        }
        float2 sum = {};
#pragma unroll
        for (float2 partial : partials) {
            sum = make_float2(sum.x + partial.x, sum.y + partial.y);
        }
        const float values[] = {fmaf(sum.x, factors.x, 0.0F), fmaf(sum.y, factors.y, 0.0F)};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = 2 * pair + i;
            if (column < rank) {
                low[column] = __float2bfloat16(activate_low(mix.streams, values[i]));
            } else if (gates && column - rank < mix.streams.count) {
                gates[column - rank] = activate_gate(mix.streams, values[i]);
            }
        }
    }
}
