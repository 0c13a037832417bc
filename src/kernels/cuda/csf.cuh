/* Compressed scales on the GPU, which the products decode in registers.
 *
 * As in a checkpoint (see weights/csf.h), a scale is its row's base plus a small offset, or else an
 * exception. But a checkpoint lists the exceptions apart, and a product would have to wait for one
 * load to learn where the next is. Here they lie among the codes, and arrive with them:
 *
 *   band     its runs, then a base for each row
 *   run      a record, the offsets, then the codes of four tiles, or of those that are left
 *   offsets  A lane has eight scales in a run: scale i is that of tile i / 2 and row i % 2. In
 *            NVFP4 they are a word, with scale i in the low nibble of byte i and scale i + 4 in its
 *            high one. In MXFP4 two lanes share them, as the bits of a byte.
 *   record   Eight exceptions of 16 bits. The low byte is what to XOR the scale with, and the high
 *            byte is i + 8 * the place of its offsets. Those that are not used are zero.
 *
 * Few runs have more than eight. There the record's last word is a zero byte, and above it the
 * index of a spare record that goes on. */
#pragma once

#include <type_traits>

#include "kernels/cuda/ptx.cuh"

struct __align__(RECORD_BYTES) Record
{
    static constexpr int WORDS = RECORD_BYTES / 4;
    uint32_t words[WORDS];
};

__device__ inline bool is_link(uint32_t word)
{
    return word != 0 && word % 256 == 0;
}

/* Where a lane finds its offsets, counted in their own size. */
__device__ inline int offsets_place(Layout layout)
{
    return holds_nvfp4(layout) ? lane_index() : lane_index() / 2;
}

/* A lane's share of what stands before a run. */
template <Layout LAYOUT>
struct RunHeader {
    uint32_t word; /* of the record; a quad has them all */
    uint32_t offsets;

    /* From shared memory or global. */
    __device__ void load(const char *header)
    {
        using Offsets = std::conditional_t<holds_nvfp4(LAYOUT), uint32_t, uint8_t>;
        word = reinterpret_cast<const Record *>(header)->words[quad_lane()];
        offsets = reinterpret_cast<const Offsets *>(header + RECORD_BYTES)[offsets_place(LAYOUT)];
    }

    /* A byte for each. */
    __device__ uint2 spread_offsets() const
    {
        if (holds_nvfp4(LAYOUT)) {
            return make_uint2(offsets & 0x0F0F0F0FU, (offsets >> 4) & 0x0F0F0F0FU);
        }
        constexpr uint32_t EACH_BIT_TO_A_BYTE = 0x00204081U;
        return make_uint2((offsets % 16 * EACH_BIT_TO_A_BYTE) & 0x01010101U,
                          (offsets / 16 * EACH_BIT_TO_A_BYTE) & 0x01010101U);
    }

    /* Every lane does this, with no branch: another lane's exception is shifted out of sight. */
    __device__ static void mend(uint2 &scales, uint32_t two_exceptions)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t change = __byte_perm(two_exceptions, 0, 0x4440 + 2 * i);
            uint32_t position = __byte_perm(two_exceptions, 0, 0x4441 + 2 * i);
            uint32_t shift = 8 * position - 64 * offsets_place(LAYOUT);
            scales.x ^= __funnelshift_lc(0, change, shift);
            scales.y ^= __funnelshift_lc(0, change, shift - 32);
        }
    }

    /* With the record's words from `next` on, and the spare records that it leads to. */
    __device__ void mend_rest(uint2 &scales, int next, const Record *spares) const
    {
        uint32_t mine = word;
#pragma unroll 1
        for (uint32_t two; next < Record::WORDS && (two = __shfl_sync(ALL_LANES, mine, next));) {
            if (is_link(two)) {
                mine = spares[two / 256].words[quad_lane()];
                next = 0;
            } else {
                mend(scales, two);
                next++;
            }
        }
    }

    /* The lane's eight scales, as the checkpoint has them. `bases` is those of its two rows.
     *
     * Most runs of NVFP4 have an exception or two, and most of MXFP4 have none, so more take a
     * branch. But a kernel for one row lasts as long as its slowest run, and is therefore EAGER. */
    template <bool EAGER = false>
    __device__ uint2 decode(uint32_t bases, const Record *spares) const
    {
        constexpr int USUAL_WORDS =
            holds_nvfp4(LAYOUT) ? (EAGER ? Record::WORDS : 1) : (EAGER ? 2 : 0);
        bool leads_on = USUAL_WORDS == Record::WORDS && is_link(word);
        uint2 scales = spread_offsets();
        scales = make_uint2(scales.x + bases * 0x10001U, scales.y + bases * 0x10001U);
#pragma unroll
        for (int i = 0; i < USUAL_WORDS; i++) {
            mend(scales, __shfl_sync(ALL_LANES, leads_on ? 0 : word, i));
        }
        bool has_more = leads_on || (word != 0 && quad_lane() >= USUAL_WORDS);
        if (__builtin_expect(__any_sync(ALL_LANES, has_more), 0)) {
            mend_rest(scales, MIN(USUAL_WORDS, Record::WORDS - 1), spares);
        }
        return scales;
    }
};

/* Gives the tiles of one band their scales. Other layouts need nothing of the kind. */
template <Layout LAYOUT, bool = is_compressed(LAYOUT)>
struct BandScales {
    __device__ void open(const char *, const Record *)
    {
    }
    __device__ void load(const char *, int)
    {
    }
    template <bool EAGER = false, typename Tile>
    __device__ void give(Tile &, int)
    {
    }
    __device__ void resume(const char *, int)
    {
    }
};

/* Tiles come in order, and `place` is a tile's index in its run. */
template <Layout LAYOUT>
struct BandScales<LAYOUT, true> {
    const Record *spares;
    uint32_t bases;
    RunHeader<LAYOUT> header;
    uint2 scales = {};

    __device__ void open(const char *band_end, const Record *spare_records)
    {
        spares = spare_records;
        bases = reinterpret_cast<const uint16_t *>(band_end - BAND_ROWS)[quad_index()];
    }

    /* Beside the load of each tile. It may be one tile ahead of give(). */
    __device__ void load(const char *tile, int place)
    {
        if (place == 0) {
            header.load(tile - header_bytes(LAYOUT));
        }
    }

    template <bool EAGER = false, typename Tile>
    __device__ void give(Tile &tile, int place)
    {
        if (place == 0) {
            scales = header.template decode<EAGER>(bases, spares);
        }
        tile.scales = (place < 2 ? scales.x : scales.y) >> (place % 2 * 16);
    }

    /* To start at any tile. */
    __device__ void resume(const char *tile, int place)
    {
        if (place > 0) {
            load(tile - place * TILE_CODE_BYTES, 0);
            scales = header.decode(bases, spares);
        }
    }
};
