/* What making a matrix takes, from a checkpoint's rows or from random ones: numbers as a tile holds
 * them (see tiles.cuh), and the writing of compressed scales (see csf.cuh). */
#pragma once

#include "kernels/cuda/tiles.cuh"

/* Eight codes in the checkpoint's order, as one word of a tile. */
__device__ inline uint32_t pack_codes(uint32_t stored)
{
    uint32_t word = 0;
    for (int i = 0; i < 8; i++) {
        word |= place_code((stored >> (4 * i)) & 15, i / 2) << (i % 2 * 16);
    }
    return word;
}

/* Likewise four E4M3 values. */
__device__ inline uint32_t pack_e4m3(uint32_t stored)
{
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) {
        word |= place_e4m3((stored >> (8 * i)) & 255, i / 2) << (i % 2 * 16);
    }
    return word;
}

__device__ inline uint8_t pack_scale(Layout layout, uint8_t stored)
{
    if (layout == LAYOUT_NVFP4) {
        return bf16_from_float(ldexpf(e4m3_to_float(stored), SCALE_EXPONENT)) >> 4;
    }
    return stored + (layout == LAYOUT_MXFP4 ? SCALE_EXPONENT : FP8_SCALE_EXPONENT);
}

/* The second term is what rounding left out of the first. */
__device__ inline uint32_t pack_fp8_scale(float stored)
{
    float scale = ldexpf(stored, FP8_SCALE_EXPONENT);
    return pack_pair(scale, scale - bf16_to_float(bf16_from_float(scale)));
}

/* The first spare record says how many of the others are taken, and how many there are. */
__device__ inline uint32_t take_spare(Record *spares)
{
    uint32_t index = atomicAdd(&spares->words[0], 1) + 1;
    if (index > spares->words[1]) {
        __trap(); /* the shape understated its exceptions */
    }
    return index;
}

__device__ inline void add_exception(Record *record, uint32_t exception, Record *spares)
{
    constexpr int LAST = Record::WORDS - 1;
    while (is_link(record->words[LAST])) {
        record = &spares[record->words[LAST] / 256];
    }
    for (uint32_t &word : record->words) {
        if (word >> 16 == 0) {
            word |= word == 0 ? exception : exception << 16;
            return;
        }
    }
    uint32_t index = take_spare(spares);
    spares[index] = {{record->words[LAST], exception}};
    record->words[LAST] = index * 256;
}

/* A warp adds the source's rows to a header, which may hold those of the band's other part. */
template <typename Source>
__device__ void compress_run(const Weights &weights, const Source &source, int band, int run)
{
    bool is_nvfp4 = holds_nvfp4(weights.layout);
    bool owns_scales = is_nvfp4 || lane_index() % 2 == 0;
    int place = offsets_place(weights.layout);
    char *header = band_at(weights, 0, band) + tiles_bytes(weights.layout, run * RUN_TILES);
    uint32_t offsets = 0;
    for (int i = 0; i < 2 * RUN_TILES; i++) {
        int row = band * BAND_ROWS + 2 * quad_index() + i % 2;
        int tile = run * RUN_TILES + i / 2;
        uint32_t change = 0;
        if (owns_scales && tile < weights.band_tiles && source.has(row)) {
            uint32_t base = source.base(row);
            uint32_t scale = source.scale(row, tile * TILE_COLUMNS + quad_lane() * LANE_COLUMNS);
            if (scale - base < (is_nvfp4 ? 16 : 2)) {
                offsets |= (scale - base) << (is_nvfp4 ? i % 4 * 8 + i / 4 * 4 : i);
            } else {
                change = scale ^ base;
            }
        }
        for (unsigned left = __ballot_sync(ALL_LANES, change != 0); left; left &= left - 1) {
            if (lane_index() == __ffs(left) - 1) {
                add_exception(reinterpret_cast<Record *>(header), (8 * place + i) << 8 | change,
                              weights.spares);
            }
            __syncwarp();
        }
    }
    if (is_nvfp4) {
        reinterpret_cast<uint32_t *>(header + RECORD_BYTES)[place] |= offsets;
    } else if (owns_scales) {
        header[RECORD_BYTES + place] |= offsets;
    }
}

constexpr int COMPRESSING_WARPS = 8;

/* A block takes one band. Rows and bands count on from one expert to the next. A source says which
 * rows it has(), and gives their base() and the scale() of any column as a checkpoint would. */
template <typename Source>
__global__ void compress_kernel(Weights weights, Source source, int first_band)
{
    int band = first_band + blockIdx.x;
    int row = band * BAND_ROWS + threadIdx.x;
    if (threadIdx.x < BAND_ROWS && source.has(row)) {
        (band_at(weights, 0, band + 1) - BAND_ROWS)[threadIdx.x] = source.base(row);
    }
    for (int run = warp_index(); run * RUN_TILES < weights.band_tiles; run += COMPRESSING_WARPS) {
        compress_run(weights, source, band, run);
    }
}
