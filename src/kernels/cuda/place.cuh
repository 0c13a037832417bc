/* One block puts one row somewhere else, with its norm, in FP32 or BF16. A thread takes eight
 * columns at a time. */
#pragma once

#include "kernels/cuda/norm.cuh"

__device__ inline Octet load_in_format(Rows rows, int row, int column)
{
    return rows.format == FORMAT_F32 ? load_octet(row_at<float>(rows, row) + column)
                                     : load_octet(row_at<Bf16>(rows, row) + column);
}

__device__ inline void store_in_format(Rows rows, int row, int column, const Octet &values)
{
    if (rows.format == FORMAT_F32) {
        store_octet(row_at<float>(rows, row) + column, values);
    } else {
        store_octet(row_at<Bf16>(rows, row) + column, values);
    }
}

/* load(column) gives eight values, and store(column, values) takes them, normed if there is one. */
template <typename Load, typename Store>
__device__ void place_row(const RowNorm &norm, Load load, Store store)
{
    if (norm.norm.weight) {
        norm.run(load,
                 [&](int column, const Octet &, const Octet &normed) { store(column, normed); });
        return;
    }
    for (int column = 8 * threadIdx.x; column < norm.width; column += 8 * blockDim.x) {
        store(column, load(column));
    }
}
