/* 16-bit vectors in shared memory, as operands of MMAs, for a block of four warps. A vector is
 * WIDTH / 8 chunks of 16 bytes, in panels of eight, and shuffled by its row so that ldmatrix meets
 * no bank conflict. That is the layout that wgmma reads, too. */
#pragma once

#include "kernels/cuda/ptx.cuh"

enum {
    VECTOR_WARPS = 4,
    VECTOR_THREADS = VECTOR_WARPS * WARP,
};

template <int WIDTH, int ROWS>
struct Vectors {
    static constexpr int CHUNKS = WIDTH / 8;
    static constexpr int STRIP = CHUNKS & -CHUNKS; /* the chunks that neighbouring threads copy */
    static constexpr int ROWS_A_PASS = VECTOR_THREADS / STRIP;
    static constexpr int PANEL = MIN(STRIP, 8); /* with fewer, rows share the banks' width */
    uint4 chunks[ROWS * CHUNKS];

    __host__ __device__ static constexpr int offset(unsigned row, unsigned chunk)
    {
        return (chunk / PANEL * ROWS + row) * PANEL + (chunk % PANEL ^ row % 8 / (8 / PANEL));
    }

    __device__ uint4 *at(int row, int chunk)
    {
        return &chunks[offset(row, chunk)];
    }

    /* Four warps start copying `count` vectors from locate(row), whose answers past those are not
     * used. The other rows become zeros: a stale NaN would survive its weight of 0. */
    template <typename Locate>
    __device__ void gather(int count, Locate locate)
    {
        unsigned chunk = threadIdx.x % STRIP;
        unsigned first = threadIdx.x % VECTOR_THREADS / STRIP;
#pragma unroll
        for (int rows = 0; rows < ROWS; rows += ROWS_A_PASS) {
            const uint4 *from = locate(size_t{first} + rows) + chunk;
#pragma unroll
            for (int strip = 0; strip < CHUNKS; strip += STRIP) {
                uint4 *to = at(first + rows % 8, chunk) + offset(rows / 8 * 8, strip);
                copy_async(to, from + strip, static_cast<int>(first) < count - rows);
            }
        }
    }

    /* The same for vectors that lie `stride` chunks apart. */
    __device__ void fetch(const void *from, size_t stride, int count)
    {
        gather(count, [&](size_t row) { return static_cast<const uint4 *>(from) + row * stride; });
    }

    /* Each of these takes 16 vectors and two chunks. Here the vectors are the rows of A. */
    __device__ uint4 as_left(int row, int chunk)
    {
        return load_fragments(at(row + lane_index() % 16, chunk + lane_index() / 16));
    }

    /* Two B operands, (x, y) and (z, w), for dot products with the first and the last 8 vectors. */
    __device__ uint4 as_right(int row, int chunk)
    {
        int lane = lane_index();
        return load_fragments(at(row + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
    }

    /* Two B operands, for weighted sums of the vectors' first and second chunk. */
    __device__ uint4 as_columns(int row, int chunk)
    {
        return load_fragments_transposed(at(row + lane_index() % 16, chunk + lane_index() / 16));
    }
};

/* The sums of two neighbouring MMAs, as the A operand of another. */
template <Format FORMAT = FORMAT_BF16>
__device__ inline uint4 sums_as_operand(const float (&low)[4], const float (&high)[4])
{
    return make_uint4(pack_pair<FORMAT>(low[0], low[1]), pack_pair<FORMAT>(low[2], low[3]),
                      pack_pair<FORMAT>(high[0], high[1]), pack_pair<FORMAT>(high[2], high[3]));
}

/* One warp's dot products of TILES * 16 left vectors with EIGHTS * 8 right ones. */
template <Format FORMAT = FORMAT_BF16, int TILES, int EIGHTS, typename Left, typename Right>
__device__ inline void dot_vectors(float (&dots)[TILES][EIGHTS][4], Left &left, int first_left,
                                   Right &right, int first_right)
{
#pragma unroll
    for (int i = 0; i < TILES * EIGHTS * 4; i++) {
        dots[i / 4 / EIGHTS][i / 4 % EIGHTS][i % 4] = 0.0F;
    }
#pragma unroll
    for (int chunk = 0; chunk < Left::CHUNKS; chunk += 2) {
        uint4 a[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            a[tile] = left.as_left(first_left + 16 * tile, chunk);
        }
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight += 2) {
            uint4 b = right.as_right(first_right + 8 * eight, chunk);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                mma<FORMAT>(dots[tile][eight], a[tile], b.x, b.y);
                mma<FORMAT>(dots[tile][eight + 1], a[tile], b.z, b.w);
            }
        }
    }
}
