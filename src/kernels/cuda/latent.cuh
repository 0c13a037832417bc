/* Attention over a latent. One kernel stores what the step brings, the indexer chooses, and each
 * row then attends to a list of latents: its window's, pooled ones, or its pages'.
 *
 * Wherever it is stored, a latent is 512 numbers in a row. In E4M3 the middle two of every four
 * codes have changed places, so that widen_codes() gives pairs of neighbours. */
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/pooling.cuh"

enum {
    LATENT_WIDTH = 512,
};

__host__ __device__ inline bool latents_are_fp8(const AttentionOp &op)
{
    return op.cache_scales.key > 0;
}

__device__ inline int latent_bytes(const AttentionOp &op)
{
    return latents_are_fp8(op) ? LATENT_WIDTH : LATENT_WIDTH * sizeof(Bf16);
}

/* What stored latents are multiplied by, as keys and as values. */
__device__ inline float latent_scale(const AttentionOp &op)
{
    return factor_or_one(op.cache_scales.key);
}

struct LatentHistories {
    History window;
    PoolHistories pooled;
    PoolHistories index_keys;
};

/* latent_store.cu. Rotates all queries in place, and stores the rows' latents and the groups that
 * they finish. Generated rows also enter their rings, but prompt rows do not. */
void store_latents(CudaDevice *gpu, const AttentionOp &op, const LatentHistories &histories);
