/* Rows of 8 or 4 bits times a tile, with mma.sync. narrow.cuh has the layouts. */
#pragma once

#include "kernels/cuda/narrow.cuh"

/* As mma(), with 32 columns of E4M3: a lane has four neighbours wherever it had a pair. */
__device__ inline void mma_e4m3(float (&sum)[4], const uint4 &a, uint32_t b0, uint32_t b1)
{
#if HAS_E4M3
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

/* The A operand of mma_nvfp4(). */
struct Nvfp4Fragment {
    uint4 codes;
    uint32_t scales; /* even lanes have those of row q, and odd lanes those of row q + 8 */
};

/* One output of mma_nvfp4(), for a card that lacks the instruction. It is there so that the rest of
 * the kernel can be checked on such a card, and is far too slow to serve. */
static __device__ __attribute__((noinline)) float emulate_nvfp4(Nvfp4Fragment a, uint4 b,
                                                                int output)
{
    int row_lanes = 4 * quad_index();
    int column_lanes = 4 * (2 * quad_lane() + output % 2);
    bool is_lower = output >= 2;
    uint32_t a_scales = __shfl_sync(ALL_LANES, a.scales, row_lanes + is_lower);
    uint32_t b_scales = __shfl_sync(ALL_LANES, b.z, column_lanes);
    uint2 mine = is_lower ? make_uint2(a.codes.y, a.codes.w) : make_uint2(a.codes.x, a.codes.z);
    float sum = 0;
#pragma unroll 1
    for (int octet = 0; octet < 8; octet++) {
        uint32_t left = __shfl_sync(ALL_LANES, octet < 4 ? mine.x : mine.y, row_lanes + octet % 4);
        uint32_t right = __shfl_sync(ALL_LANES, octet < 4 ? b.x : b.y, column_lanes + octet % 4);
        int dot = 0;
        for (int shift = 0; shift < 32; shift += 4) {
            dot += e2m1_doubled(left >> shift & 15) * e2m1_doubled(right >> shift & 15);
        }
        int block = octet / 2 * 8;
        sum += 0.25F * dot * e4m3_to_float(a_scales >> block) * e4m3_to_float(b_scales >> block);
    }
    return sum;
}

/* As mma(), with 64 columns of E2M1: a lane has eight neighbours wherever it had a pair. Byte i of
 * the scales is for columns 16i to 16i + 15. `b` is two words of codes, then its column's scales.
 */
__device__ inline void mma_nvfp4(float (&sum)[4], const Nvfp4Fragment &a, const uint4 &b)
{
#if __CUDA_ARCH__ / 100 == 12
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
        ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, "
        "%10, {0, 0}, %11, {0, 0};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.codes.x), "r"(a.codes.y), "r"(a.codes.z), "r"(a.codes.w), "r"(b.x), "r"(b.y),
          "r"(a.scales), "r"(b.z));
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        sum[i] += emulate_nvfp4(a, b, i);
    }
#endif
}

/* The checkpoint's scales of the row that this lane answers for, in the MMA's order of blocks. */
template <Layout LAYOUT>
__device__ inline uint32_t gather_scales(const Tile<LAYOUT> &tile)
{
    constexpr uint32_t TWO_TO_MINUS_119 = 0x04000400U;
    uint32_t mine = __byte_perm(tile.scales, 0, 0x4140); /* a half for each row */
    if (!is_compressed(LAYOUT)) {
        uint32_t pair = mine * 16 + 0x70007000U;
        mine = multiply_pairs(multiply_pairs(pair, TWO_TO_MINUS_119), TWO_TO_MINUS_119) >> 4;
    }
    uint32_t two =
        __byte_perm(mine, __shfl_xor_sync(ALL_LANES, mine, 1), quad_lane() % 2 == 0 ? 0x40 : 0x26);
    return __byte_perm(two, __shfl_xor_sync(ALL_LANES, two, 2), quad_lane() < 2 ? 0x5140 : 0x1504);
}

template <Layout LAYOUT>
__device__ inline Nvfp4Fragment nvfp4_fragment(const Tile<LAYOUT> &tile)
{
    auto trade = [](uint32_t first, uint32_t second) {
        bool is_odd = quad_lane() % 2;
        uint32_t other = __shfl_xor_sync(ALL_LANES, is_odd ? first : second, 1);
        return make_uint2(gather_codes(is_odd ? other : first),
                          gather_codes(is_odd ? second : other));
    };
    uint2 even = trade(tile.codes.x, tile.codes.y);
    uint2 odd = trade(tile.codes.z, tile.codes.w);
    return {make_uint4(even.x, odd.x, even.y, odd.y), gather_scales(tile)};
}

/* These two are as multiply_tile(). inputs(column) gives the lane's 16 bytes of the tile. */
template <int MOST, Layout LAYOUT, int BANDS, int COLUMNS, typename Inputs>
__device__ inline void multiply_e4m3(float (&sums)[BANDS][COLUMNS][4],
                                     const Tile<LAYOUT> (&weights)[BANDS],
                                     const E4m3Widener<LAYOUT> &widener, Inputs inputs)
{
    uint4 fragments[BANDS][2];
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        widener.widen(weights[band], fragments[band]);
    }
#pragma unroll
    for (int column = 0; column < MOST; column++) {
        uint4 value = inputs(column);
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            mma_e4m3(sums[band][column], fragments[band][0], value.x, value.y);
        }
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            mma_e4m3(sums[band][column], fragments[band][1], value.z, value.w);
        }
    }
}

template <int MOST, Layout LAYOUT, int BANDS, int COLUMNS, typename Inputs>
__device__ inline void multiply_nvfp4(float (&sums)[BANDS][COLUMNS][4],
                                      const Tile<LAYOUT> (&weights)[BANDS], Inputs inputs)
{
    Nvfp4Fragment fragments[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        fragments[band] = nvfp4_fragment(weights[band]);
    }
#pragma unroll
    for (int column = 0; column < MOST; column++) {
        uint4 value = inputs(column);
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            mma_nvfp4(sums[band][column], fragments[band], value);
        }
    }
}
