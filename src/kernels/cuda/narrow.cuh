/* What the prompt products need for rows of 8 or 4 bits (see kernels/narrow.h).
 *
 * narrow.cu leaves a row as stages of 128 bytes, as many as a tile of BF16 has, so the products
 * copy both alike. A stage holds two tiles, in the order that the MMAs want; a last one that is not
 * there is zeros. Each row has a factor, which its sums are multiplied by.
 *
 * The weights stay as tiles.cuh has them. With the fewest shifts, the eight columns of a word come
 * out in the order 4 2 0 6 5 3 1 7, so that is the rows' order too.
 *
 *   8 bits   A code's magnitude selects one of eight bytes, which a table gives for its scale. The
 *            first MMA of a tile takes the first four of each word, and the second the others.
 *   4 bits   One MMA takes the tile. It wants a block of 16 columns in two neighbouring lanes, so
 *            those trade a word, which leaves the blocks in the order 0 2 1 3. */
#pragma once

#include "kernels/cuda/product.cuh"

extern "C" {
#include "kernels/narrow.h"
}

#if __CUDA_ARCH__ >= 890 || !defined(__CUDA_ARCH__)
#define HAS_E4M3 1
#else
#define HAS_E4M3 0
#endif

/* Calls run(layout, bits) with both as compile-time constants. */
template <bool TAKES_FOUR, typename Run>
void with_operands(const Product &product, Run run)
{
    using Nvfp4Layouts = Layouts<LAYOUT_NVFP4, LAYOUT_NVFP4_CSF>;
    using Fp4Layouts = Layouts<LAYOUT_NVFP4, LAYOUT_NVFP4_CSF, LAYOUT_MXFP4, LAYOUT_MXFP4_CSF>;
    Layout given = product.weights.layout;
    if (product.bits == 0) {
        AllLayouts::with(given,
                         [&](auto layout) { run(layout, std::integral_constant<int, 16>()); });
    } else if (product.bits == 8) {
        Fp4Layouts::with(given,
                         [&](auto layout) { run(layout, std::integral_constant<int, 8>()); });
    } else if constexpr (TAKES_FOUR) {
        Nvfp4Layouts::with(given,
                           [&](auto layout) { run(layout, std::integral_constant<int, 4>()); });
    }
}

/* Four bytes, the first lowest. */
__device__ inline uint32_t pack_four_e4m3(float a, float b, float c, float d)
{
#if HAS_E4M3
    uint16_t low;
    uint16_t high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
    return __byte_perm(low, high, 0x5410);
#else
    __trap();
    return 0;
#endif
}

/* A word's eight codes without their signs, a nibble for each. */
__device__ inline uint32_t gather_magnitudes(uint32_t word)
{
    /* Three instructions, where the compiler would spend four. */
    auto merge = [](uint32_t into, uint32_t from, uint32_t mask) {
        asm("lop3.b32 %0, %0, %1, %2, 0xD8;" : "+r"(into) : "r"(from), "r"(mask));
        return into;
    };
    return merge(merge(word, word << 1, 0x00700070U), word << 2, 0x17001700U) & 0x77777777U;
}

/* The same with their signs: E2M1 as the MMA takes it. */
__device__ inline uint32_t gather_codes(uint32_t word)
{
    return gather_magnitudes(word) | (word >> 6 & 0x00080008U) | (word >> 5 & 0x00800080U) |
           (word >> 4 & 0x08000800U) | (word << 4 & 0x80008000U);
}

/* A word's eight codes as E4M3. `entry` has the eight magnitudes. Dot products stand for shifts
 * here, as they run on the multiplier, and the logic unit is the busier one. */
__device__ inline uint2 look_up_codes(uint32_t word, uint2 entry)
{
    constexpr uint32_t SIGNS_TO_BYTES = 1U << 6 | 1U << 11 | 1U << 16 | 1U << 28;
    auto look_up = [&](uint32_t selector, uint32_t signs) {
        uint32_t bytes; /* __byte_perm() would mask the selector again */
        asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(entry.x), "r"(entry.y), "r"(selector));
        return bytes | (signs * SIGNS_TO_BYTES & 0x80808080U);
    };
    uint32_t magnitudes = gather_magnitudes(word);
    uint32_t signs = word & 0x9A009A00U;
    return make_uint2(look_up(magnitudes, __dp4a(signs, 1U << 8, 0U)),
                      look_up(__dp2a_lo(magnitudes, 1U << 8, 0U), __dp4a(signs, 1U << 24, 0U)));
}

/* In shared memory. Entry i is for a scale that lies i steps below the top of the octave of its
 * expert's largest. A step is an octave in MXFP4, and an eighth of one in NVFP4. */
struct MagnitudeTable {
    static constexpr int SIZE = 256;
    uint2 entries[SIZE];

    /* The one that a byte of `steps` names. */
    __device__ uint2 entry(uint32_t steps, int byte) const
    {
        uint32_t offset = __dp4a(steps, uint32_t{sizeof(uint2)} << 8 * byte, 0U);
        return *reinterpret_cast<const uint2 *>(reinterpret_cast<const char *>(entries) + offset);
    }

    /* The whole block calls this, and must then synchronize. */
    __device__ void fill(Layout layout)
    {
        for (int i = threadIdx.x; i < SIZE; i += blockDim.x) {
            int octaves = min(holds_nvfp4(layout) ? i / 8 : i, 127);
            int mantissa = holds_nvfp4(layout) ? 7 - i % 8 : 0;
            float scale =
                __int_as_float((127 + NARROW_TOP_EXPONENT - octaves) << 23 | mantissa << 20);
            entries[i] = make_uint2(pack_four_e4m3(0, 0.5F * scale, scale, 1.5F * scale),
                                    pack_four_e4m3(2 * scale, 3 * scale, 4 * scale, 6 * scale));
        }
    }
};

/* Makes the A operands of 8-bit MMAs from one expert's tiles. */
template <Layout LAYOUT>
struct E4m3Widener {
    const MagnitudeTable *table;
    float largest_scale;

    __device__ void open(const Weights &weights, int expert)
    {
        largest_scale = weights.largest_scales[expert];
    }

    /* What sums are multiplied by, beside their Finish and their row's factor. */
    __device__ float factor() const
    {
        return __fdividef(1 / WIDENED_FACTOR, narrow_weight_factor(largest_scale));
    }

    /* The byte of the scale that has entry 0. */
    __device__ uint32_t top() const
    {
        int exponent = __float_as_int(fmaxf(largest_scale, NARROW_LEAST)) >> 23;
        if (holds_nvfp4(LAYOUT)) {
            return (exponent + SCALE_EXPONENT) % 32 * 8 + 7;
        }
        return is_compressed(LAYOUT) ? exponent : exponent + SCALE_EXPONENT;
    }

    /* A tile of any bytes at all gives finite numbers. */
    __device__ void widen(const Tile<LAYOUT> &tile, uint4 (&fragments)[2]) const
    {
        uint32_t scales = tile.scales;
        if (LAYOUT == LAYOUT_NVFP4_CSF) { /* whose subnormals are not in steps */
            scales = __byte_perm(tile.scale(0) >> 4, tile.scale(1) >> 4, 0x40);
        }
        uint32_t steps = top() * 0x101U - scales;
        uint2 even = table->entry(steps, 0);
        uint2 odd = table->entry(steps, 1);
        uint2 x = look_up_codes(tile.codes.x, even);
        uint2 y = look_up_codes(tile.codes.y, even);
        uint2 z = look_up_codes(tile.codes.z, odd);
        uint2 w = look_up_codes(tile.codes.w, odd);
        fragments[0] = make_uint4(x.x, z.x, y.x, w.x);
        fragments[1] = make_uint4(x.y, z.y, y.y, w.y);
    }
};

/* Multiplies a lane's sums by their rows' factors. */
template <int BANDS, int COLUMNS, typename Factor>
__device__ inline void scale_sums(float (&sums)[BANDS][COLUMNS][4], Factor factor_of_member)
{
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; i++) {
        float factor = factor_of_member(summed_member(i));
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            sums[band][i / 2][i % 2] *= factor;
            sums[band][i / 2][2 + i % 2] *= factor;
        }
    }
}
