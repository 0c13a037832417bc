/* What the two kernels of hyper-connections share.
 *
 * The first takes the streams a slice of columns at a time. It folds them, and leaves for each row
 * and slice HYPER_SUMS partial sums: the projection's rows, then the streams' squares. The second
 * adds a row's slices in order. Slices lie at fixed columns, so the batch changes no bit. */
#pragma once

#include "kernels/cuda/streams.cuh"
#include "kernels/cuda/tiles.cuh"

enum {
    HYPER_SLICE = 128, /* columns, of every stream */
    HYPER_SUMS = WARP,
    HYPER_SQUARES = 2 * STREAMS_MAX_COUNT + HYPER_MIXING_WIDTH, /* which of the sums they are */
};

struct HyperWork {
    HyperOp op;
    const Step *step;
    Weights projection; /* in BF16; it has no bands if the op has none */
    int slices;
    float *sums; /* [row][slice][HYPER_SUMS] */
};

/* hyper_fold.cu */
void hyper_fold(CudaDevice *gpu, const HyperWork &work);

__device__ inline float *hyper_sums(const HyperWork &work, int row, int slice)
{
    return work.sums + (static_cast<size_t>(row) * work.slices + slice) * HYPER_SUMS;
}
