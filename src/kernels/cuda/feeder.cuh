/* A group's activations in shared memory, for a block of four warps that all need them: for each
 * tile of columns, [row][8 chunks of 16 bytes]. */
#pragma once

#include "kernels/cuda/product.cuh"

enum {
    FED_WARPS = 4,
    FED_THREADS = FED_WARPS * WARP,
    TILE_CHUNKS = TILE_COLUMNS / 8,
};

template <int ROWS>
struct InputTile {
    uint4 chunks[ROWS][TILE_CHUNKS];

    /* The eight lanes that load together want every second chunk of two rows. Swapping the chunks
     * of odd rows in twos puts them in different banks. */
    __device__ uint4 &at(int row, int chunk)
    {
        return chunks[row][chunk ^ (row % 2)];
    }

    /* For multiply_tile(). */
    __device__ uint4 operator()(int column, int half)
    {
        return at(column * MMA_ROWS + quad_index(), 2 * quad_lane() + half);
    }
};

/* Lists a group's output rows in shared memory, and returns how many it has. */
template <int ROWS>
__device__ inline int list_rows(const Product &product, int group, int (&rows)[ROWS])
{
    int row = threadIdx.x < ROWS ? group_row(product, group, ROWS, threadIdx.x) : NO_ROW;
    if (threadIdx.x < ROWS) {
        rows[threadIdx.x] = row;
    }
    return __syncthreads_count(row != NO_ROW);
}

/* One thread's part in copying a group's first ROWS members: the same chunk of several. A member
 * with no row gets zeros, and its sums are never stored. */
template <int ROWS, int BITS = 16>
struct Feeder {
    static constexpr int ROWS_A_PASS = FED_THREADS / TILE_CHUNKS;
    static constexpr int PASSES = DIVIDE_UP(ROWS, ROWS_A_PASS);
    const Bf16 *inputs[PASSES];
    bool present[PASSES];

    __device__ static int member(int pass)
    {
        return pass * ROWS_A_PASS + threadIdx.x / TILE_CHUNKS;
    }

    __device__ Feeder(const Product &product, const int *rows)
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int row = rows[min(member(pass), ROWS - 1)];
            present[pass] = row != NO_ROW;
            inputs[pass] = input_row<BITS>(product, max(row, 0)) + threadIdx.x % TILE_CHUNKS * 8;
        }
    }

    template <typename To>
    __device__ void fetch(To &to, int tile) const
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (ROWS % ROWS_A_PASS == 0 || member(pass) < ROWS) {
                copy_async(&to.at(member(pass), threadIdx.x % TILE_CHUNKS),
                           inputs[pass] + tile * TILE_COLUMNS, present[pass]);
            }
        }
    }
};

/* Stores a warp's sums for its bands. */
template <int BANDS, int COLUMNS>
__device__ inline void store_bands(const Product &product, const Finish (&finishes)[BANDS],
                                   const int *rows, const float (&sums)[BANDS][COLUMNS][4])
{
    int my_rows[2 * COLUMNS];
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; i++) {
        my_rows[i] = rows[summed_member(i)];
    }
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        store_band(product, finishes[band], my_rows, sums[band]);
    }
}
