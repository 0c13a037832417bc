/* How a matrix lies on the GPU, and how it is widened in registers.
 *
 * The weights are the MMA's A operand. A tile (see layout.h) is the work of four MMAs. In it, lane
 * l of quad q owns rows 2q and 2q + 1 at columns 16l to 16l + 15. An MMA does not mind which row or
 * column it is told is which, as long as both operands agree, and this choice gives a lane
 *   - one scale for each of its rows,
 *   - 32 contiguous bytes of a token's activations to multiply with,
 *   - two neighbouring outputs. A gated matrix alternates gate and up rows, so they are a pair.
 * MMA j takes the lane's columns 4j to 4j + 3.
 *
 *   BF16 tile   4 x [lane] x 16 bytes, each the A fragment of one MMA
 *   FP4 tile    [lane] x 16 bytes of codes, two words for each row; then the scales, as a byte for
 *               each row: [lane] x 2 bytes for NVFP4, and [lane / 2] x 2 for MXFP4. If they are
 *               compressed, csf.cuh has them instead.
 *   FP8 tile    2 x [lane] x 16 bytes, likewise; then MXFP8's scales as MXFP4's, or for FORMAT_FP8
 *               [32 columns][even rows, odd rows] x a scale as the sum of two BF16 numbers
 *
 * An E2M1 code becomes a BF16 number 2^126 times too small if its sign goes to bit 15 and its
 * magnitude to bits 8 to 6. A word holds four pairs of codes, placed so that few shifts and masks
 * bring them there. Scales are stored 2^118 times too large, which leaves every product exact and
 * 2^8 times too small. The factor that the sums are multiplied by makes up for that. For E4M3 it is
 * bits 10 to 4, 2^120 and 2^112, and a product with an FP32 scale is rounded to BF16. */
#pragma once

#include "kernels/cuda/csf.cuh"

enum {
    LANE_COLUMNS = 16,
    SCALE_EXPONENT = 118,
    FP8_SCALE_EXPONENT = 112,
};

constexpr float WIDENED_FACTOR = 0x1p8F;

/* A matrix as kernels see it. */
struct Weights {
    char *tiles;
    Record *spares;
    /* [expert][factors_an_expert]: each part's global scale, or in LAYOUT_FP8 each row's. */
    float *factors;
    float *largest_scales; /* [expert], only in FP4 */
    int factors_an_expert;
    Layout layout;
    int bands;
    int band_tiles;
    int band_bytes;
    int part_ends[MATRIX_MAX_PARTS - 1]; /* in bands; of no use if gated */
    int output_width;
    bool gated;
    bool gates_plainly;    /* as silu(gate) * up */
    Activation activation; /* with no zeros that stand for something else */
};

struct CudaMatrix {
    Matrix base;
    Weights weights;
};

static inline const Weights &matrix_weights(const Matrix *matrix)
{
    return reinterpret_cast<const CudaMatrix *>(matrix)->weights;
}

template <Layout FIRST, Layout... OTHERS>
struct Layouts {
    /* Calls `run` with the layout, which is one of these, as a compile-time constant. */
#pragma nv_exec_check_disable
    template <typename Run>
    __host__ __device__ static auto with(Layout layout, Run run)
    {
        if constexpr (sizeof...(OTHERS) > 0) {
            if (layout != FIRST) {
                return Layouts<OTHERS...>::with(layout, run);
            }
        }
        return run(std::integral_constant<Layout, FIRST>());
    }
};

using DenseLayouts = Layouts<LAYOUT_NVFP4, LAYOUT_BF16, LAYOUT_MXFP4, LAYOUT_MXFP8, LAYOUT_FP8>;
using AllLayouts = Layouts<LAYOUT_NVFP4, LAYOUT_NVFP4_CSF, LAYOUT_MXFP4, LAYOUT_MXFP4_CSF,
                           LAYOUT_BF16, LAYOUT_MXFP8, LAYOUT_FP8>;

__device__ inline char *band_at(const Weights &weights, int expert, int band)
{
    size_t index = static_cast<size_t>(expert) * weights.bands + band;
    return weights.tiles + index * weights.band_bytes;
}

/* The factors of a quad's two rows. */
__device__ inline float2 load_factors(const Weights &weights, int expert, int band, int quad)
{
    int part = (band >= weights.part_ends[0]) + (band >= weights.part_ends[1]) +
               (band >= weights.part_ends[2]);
    int2 places = weights.gated ? make_int2(0, 1) : make_int2(part, part);
    if (weights.layout == LAYOUT_FP8) {
        int row = min(band, weights.bands - 1) * BAND_ROWS + 2 * quad;
        places = make_int2(row, row + 1);
    }
    /* Two loads even of one factor: copying it would wait for it here. */
    const float *factors = weights.factors + expert * weights.factors_an_expert;
    return make_float2(factors[places.x], factors[places.y]);
}

__device__ inline int lane_owning(int row, int column)
{
    return row % BAND_ROWS / 2 * 4 + column % TILE_COLUMNS / LANE_COLUMNS;
}

/* Where a BF16 matrix keeps an even column and the one after it. */
__device__ inline uint32_t *bf16_pair_at(const Weights &weights, int expert, int row, int column)
{
    char *tile =
        band_at(weights, expert, row / BAND_ROWS) + tile_offset(LAYOUT_BF16, column / TILE_COLUMNS);
    int which_mma = column % LANE_COLUMNS / 4;
    int which_register = column % 4 + row % 2;
    return reinterpret_cast<uint32_t *>(tile) + (which_mma * WARP + lane_owning(row, column)) * 4 +
           which_register;
}

/* Where a tile keeps the scales of a lane's two rows. */
__device__ inline int scale_offset(Layout layout, int lane)
{
    if (layout == LAYOUT_FP8) {
        return TILE_ELEMENTS + lane % 4 / 2 * 8;
    }
    int start = layout == LAYOUT_MXFP8 ? TILE_ELEMENTS : TILE_CODE_BYTES;
    return start + (layout == LAYOUT_NVFP4 ? lane : lane / 2) * 2;
}

/* One code's bits in half a word, as member of the word's pair 0, 1, 2 or 3. */
__device__ inline uint32_t place_code(uint32_t code, int pair)
{
    uint32_t sign = code >> 3;
    uint32_t magnitude = code & 7;
    if (pair < 3) {
        return (sign << 15 | magnitude << 6) >> (3 * pair);
    }
    return sign << 11 | (magnitude >> 1) << 13 | (magnitude & 1) << 10; /* the bits left over */
}

/* The four pairs of a word, times the scale. */
__device__ inline uint4 widen_codes(uint32_t word, uint32_t scale)
{
    constexpr uint32_t IN_PLACE = 0x81C081C0U;
    uint32_t last =
        ((word << 4) & 0x80008000U) | ((word >> 6) & 0x01800180U) | ((word >> 4) & 0x00400040U);
    return make_uint4(multiply_pairs(word & IN_PLACE, scale),
                      multiply_pairs((word << 3) & IN_PLACE, scale),
                      multiply_pairs((word << 6) & IN_PLACE, scale), multiply_pairs(last, scale));
}

/* One E4M3 value's bits in half a word, as member of the word's pair 0 or 1. */
__device__ inline uint32_t place_e4m3(uint32_t byte, int pair)
{
    uint32_t sign = byte >> 7;
    uint32_t magnitude = byte & 0x7F;
    return pair == 0 ? sign << 15 | magnitude << 4
                     : (magnitude >> 4) << 12 | sign << 11 | (magnitude & 15);
}

/* The two pairs of a word. */
__device__ inline uint2 widen_e4m3(uint32_t word)
{
    return make_uint2(word & 0x87F087F0U,
                      ((word << 4) & 0x80F080F0U) | ((word >> 4) & 0x07000700U));
}

/* One half of a pair, twice. A multiplication takes this for free. */
__device__ inline uint32_t half_twice(uint32_t pair, int half)
{
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

/* Of a lane's two scale bytes, one row's in both halves of a word. */
__device__ inline uint32_t scale_twice(uint32_t scales, int row)
{
    return __byte_perm(scales, 0, row == 0 ? 0x4040 : 0x4141);
}

/* A lane's share of one tile. With compressed scales, a BandScales must complete it. */
template <Layout LAYOUT, bool = holds_fp4(LAYOUT)>
struct Tile {
    uint4 codes;
    uint32_t scales; /* in the low half */

    __device__ void load(const char *tile)
    {
        codes = load_weights(tile + 16 * lane_index());
        if (!is_compressed(LAYOUT)) {
            scales = load_weight_scales(tile + scale_offset(LAYOUT, lane_index()));
        }
    }

    __device__ void load_shared(const char *tile)
    {
        codes = reinterpret_cast<const uint4 *>(tile)[lane_index()];
        if (!is_compressed(LAYOUT)) {
            scales = *reinterpret_cast<const uint16_t *>(tile + scale_offset(LAYOUT, lane_index()));
        }
    }

    /* A row's scale as a BF16 pair. A plain MXFP4 byte is the exponent. A plain NVFP4 byte is the
     * low five bits of the exponent, whose high three are always set, and three bits of mantissa.
     * Compressed ones are the checkpoint's own bytes, as their offsets count in those. */
    __device__ uint32_t scale(int row) const
    {
        constexpr uint32_t TWO_TO_119 = 0x7B007B00U;
        uint32_t twice = scale_twice(scales, row);
        uint32_t side_by_side = __byte_perm(scales, 0, 0x4140);
        switch (LAYOUT) {
        case LAYOUT_NVFP4:
            return twice * 16 + 0x70007000U;
        case LAYOUT_NVFP4_CSF:
            return half_twice(
                multiply_pairs(multiply_pairs(side_by_side * 16, TWO_TO_119), TWO_TO_119), row);
        case LAYOUT_MXFP4_CSF:
            return (twice + SCALE_EXPONENT * 0x10001U) << 7;
        default:
            return twice << 7;
        }
    }

    /* The A fragments of MMAs 2 * half and 2 * half + 1. */
    __device__ void widen(int half, uint4 (&fragments)[2]) const
    {
        uint4 even = widen_codes(half == 0 ? codes.x : codes.y, scale(0));
        uint4 odd = widen_codes(half == 0 ? codes.z : codes.w, scale(1));
        fragments[0] = make_uint4(even.x, odd.x, even.y, odd.y);
        fragments[1] = make_uint4(even.z, odd.z, even.w, odd.w);
    }
};

/* Either FP8 layout. */
template <Layout LAYOUT>
struct Tile<LAYOUT, false> {
    uint4 values[2];
    uint2 scales;

    __device__ void load(const char *tile)
    {
        values[0] = load_weights(tile + 16 * lane_index());
        values[1] = load_weights(tile + 16 * (WARP + lane_index()));
        const char *mine = tile + scale_offset(LAYOUT, lane_index());
        scales = LAYOUT == LAYOUT_FP8 ? load_weight_pair(mine) : uint2{load_weight_scales(mine)};
    }

    __device__ void load_shared(const char *tile)
    {
        values[0] = reinterpret_cast<const uint4 *>(tile)[lane_index()];
        values[1] = reinterpret_cast<const uint4 *>(tile)[WARP + lane_index()];
        const char *mine = tile + scale_offset(LAYOUT, lane_index());
        scales = LAYOUT == LAYOUT_FP8 ? *reinterpret_cast<const uint2 *>(mine)
                                      : uint2{*reinterpret_cast<const uint16_t *>(mine)};
    }

    __device__ uint32_t scaled(uint32_t pair, int row) const
    {
        if (LAYOUT == LAYOUT_MXFP8) {
            return multiply_pairs(pair, scale_twice(scales.x, row) << 7);
        }
        uint32_t terms = row == 0 ? scales.x : scales.y;
        return multiply_add_pairs(pair, half_twice(terms, 0),
                                  multiply_pairs(pair, half_twice(terms, 1)));
    }

    __device__ void widen(int half, uint4 (&fragments)[2]) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint2 even = widen_e4m3(i == 0 ? values[half].x : values[half].y);
            uint2 odd = widen_e4m3(i == 0 ? values[half].z : values[half].w);
            fragments[i] = make_uint4(scaled(even.x, 0), scaled(odd.x, 1), scaled(even.y, 0),
                                      scaled(odd.y, 1));
        }
    }
};

template <>
struct Tile<LAYOUT_BF16> {
    uint4 values[4];

    __device__ void load(const char *tile)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = load_weights(tile + 16 * (i * WARP + lane_index()));
        }
    }

    __device__ void load_shared(const char *tile)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = reinterpret_cast<const uint4 *>(tile)[i * WARP + lane_index()];
        }
    }

    __device__ void widen(int half, uint4 (&fragments)[2]) const
    {
        fragments[0] = values[2 * half];
        fragments[1] = values[2 * half + 1];
    }
};

/* Adds one tile of each band times COLUMNS * 8 rows, or the first MOST * 8 of them. inputs(column,
 * half) gives eight of the lane's 16 activations in its quad's row. */
template <int MOST = INT_MAX, Layout LAYOUT, int BANDS, int COLUMNS, typename Inputs>
__device__ inline void multiply_tile(float (&sums)[BANDS][COLUMNS][4],
                                     const Tile<LAYOUT> (&weights)[BANDS], Inputs &&inputs)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint4 fragments[BANDS][2];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            weights[band].widen(half, fragments[band]);
        }
#pragma unroll
        for (int column = 0; column < MIN(COLUMNS, MOST); column++) {
            uint4 value = inputs(column, half);
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                mma(sums[band][column], fragments[band][0], value.x, value.y);
            }
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                mma(sums[band][column], fragments[band][1], value.z, value.w);
            }
        }
    }
}
