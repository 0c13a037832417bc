/* The delta rule for prompt rows, a tile of up to 64 at a time, on the tensor cores.
 *
 * With g the running sum of a tile's log decays, b its write strengths, and S the state before it:
 *
 *     D[i][j] = exp(g[i] - g[j]) for j <= i
 *     T = inverse(I + b D (K K^T) below the diagonal) b
 *     P = D (Q K^T)
 *     corrections = T (V - exp(g) K S)
 *     output = exp(g) Q S + P corrections
 *     S = exp(g[last]) S + K^T (exp(g[last] - g) corrections)
 *
 * T and P do not depend on S, so all tiles make theirs at once, after the convolution. Then a warp
 * for every 16 values of a head walks the tiles in order. It works on the transposes, so S stays in
 * its accumulators and each result is the next product's A operand. A last kernel gates the output.
 * Tiles lie at fixed positions, and S stays FP32 between them, so cutting a prompt changes no bit.
 *
 * With decays by channel, g is a vector, and each exponential moves onto the channels of the K or Q
 * beside it. The kernel that makes T and P then also leaves the walk those three faded operands. */
#pragma once

#include "kernels/cuda/delta.cuh"
#include "kernels/cuda/vectors.cuh"

constexpr int TILE = PAGE_TOKENS;
constexpr int EIGHTS = TILE / 8;

/* Where keys are alike, the corrections nearly cancel, and BF16's eight bits leave errors of a
 * tenth of the output. Nothing here needs its range: keys and queries have length 1 at most. */
constexpr Format OPERANDS = FORMAT_F16;

using HeadTile = Vectors<DELTA_WIDTH, TILE>;

/* exp(g[i]), exp(g[last] - g[i]) and exp(g[last]). */
struct alignas(16) Fades {
    float from_start;
    float to_end;
    float whole;
};

struct DeltaWork {
    DeltaOp op;
    History history;
    const Step *step;
    Columns convolved; /* in OPERANDS, like `solved` */
    uint16_t *solved;  /* [row][head][the row of T, the row of P] */
    Fades *fades;      /* [row][head], if a head has one decay */
    /* With decays by channel, exp(g) Q and exp(g) K take the place of Q and K in `convolved`. */
    Columns ending_keys; /* exp(g[last] - g) K */
    float *tile_decays;  /* exp(g[last]): [tile_place()][head][channel] */
};

/* Each is in the file of its name. */
void delta_solve(CudaDevice *gpu, const DeltaWork &work);
void delta_solve_channels(CudaDevice *gpu, const DeltaWork &work);
void delta_walk(CudaDevice *gpu, const DeltaWork &work);

enum Solved {
    SOLVED_T,
    SOLVED_P,
};

__device__ inline uint16_t *solved_row(const DeltaWork &work, int row, int head, Solved which)
{
    return work.solved +
           ((static_cast<size_t>(row) * work.op.shape.value_heads + head) * 2 + which) * TILE;
}

__device__ inline Fades *fades_of(const DeltaWork &work, int row, int head)
{
    return work.fades + static_cast<size_t>(row) * work.op.shape.value_heads + head;
}

/* No two tiles of a step have the same. Only a sequence's first can start within a page, and its
 * others are TILE rows apart. */
__device__ inline int tile_place(PromptTile tile)
{
    return tile.first_row / TILE + 2 * tile.sequence + (tile.position % TILE == 0);
}

static inline size_t count_tile_places(const CudaDevice *gpu)
{
    return gpu->pass.all.capacity / TILE + 2 * gpu->plan.limits.sequences;
}

__device__ inline float *tile_decays_of(const DeltaWork &work, PromptTile tile, int head)
{
    size_t place = tile_place(tile);
    return work.tile_decays + (place * work.op.shape.value_heads + head) * DELTA_WIDTH;
}

template <typename To>
__device__ void fetch_part(const DeltaWork &work, To &to, PromptTile tile, int channel)
{
    to.fetch(row_at(work.convolved, tile.first_row) + channel, work.convolved.stride / 8,
             tile.count);
}

/* Each of a block's first TILE threads finds one column of T by forward substitution. `lower` is
 * b D (K K^T), of which only what lies below the diagonal is read. */
__device__ inline void substitute(const DeltaWork &work, PromptTile tile, int head,
                                  const float (&lower)[TILE][TILE], const float (&strengths)[TILE])
{
    if (threadIdx.x >= TILE) {
        return;
    }
    float column[TILE];
#pragma unroll
    for (int i = 0; i < TILE; i++) {
        column[i] = i == threadIdx.x ? strengths[i] : 0.0F;
#pragma unroll
        for (int j = 0; j < i; j++) {
            column[i] = fmaf(-lower[i][j], column[j], column[i]);
        }
        if (i < tile.count) {
            solved_row(work, tile.first_row + i, head, SOLVED_T)[threadIdx.x] =
                pack_pair<OPERANDS>(column[i], 0.0F);
        }
    }
}
