/* The two formats of attention's cache. A layer's share of a page is
 * [kv head][keys, values][64 positions][chunks of 16 bytes], and a row of a window's ring is
 * [keys, values][kv head][chunks].
 *
 * In BF16, a chunk is an octet of channels. In E4M3 it is two octets, one in its even bytes and the
 * next in its odd bytes. ldmatrix then gives a lane just the codes that its operands of an MMA are
 * made of, whether it transposes them or not. Codes are widened exactly, and their scales are left
 * to the softmax and to the output. */
#pragma once

#include <type_traits>

#include "kernels/cuda/vectors.cuh"

enum CacheSide {
    KEYS,
    VALUES,
};

__device__ inline uint8_t nearest_code(float value)
{
#if __CUDA_ARCH__ >= 890
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(codes) : "f"(value));
    return codes & 0xFF;
#else
    return e4m3_from_float(value);
#endif
}

/* A word's even E4M3 codes, or its odd ones, as a pair of BF16 numbers. */
__device__ inline uint32_t widen_codes(uint32_t codes, int odd)
{
    constexpr uint32_t TWO_TO_THE_120 = 0x7B807B80; /* between the formats' exponent biases */
    uint32_t extended;                              /* each code, under eight copies of its sign */
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(odd ? 0xB391 : 0xA280));
    return multiply_pairs(extended << 4 & 0x87F087F0, TWO_TO_THE_120);
}

/* Vectors of E4M3 codes in shared memory, widened on their way into an MMA. The two operands are
 * those of Vectors<WIDTH, ROWS>, so they count in octets. */
template <int WIDTH, int ROWS>
struct CodeVectors : Vectors<WIDTH / 2, ROWS> {
    __device__ uint4 as_right(int row, int octet)
    {
        uint2 codes = load_two_fragments(this->at(row + lane_index() % 16, octet / 2));
        return {widen_codes(codes.x, 0), widen_codes(codes.x, 1), widen_codes(codes.y, 0),
                widen_codes(codes.y, 1)};
    }

    __device__ uint4 as_columns(int row, int octet)
    {
        uint2 codes = load_two_fragments_transposed(this->at(row + lane_index() % 16, octet / 2));
        return {widen_codes(codes.x, 0), widen_codes(codes.y, 0), widen_codes(codes.x, 1),
                widen_codes(codes.y, 1)};
    }
};

template <int OF_KEYS, int OF_VALUES, Format FORMAT>
struct KvCache {
    static constexpr int WIDTH = OF_KEYS; /* and of queries */
    static constexpr int VALUE_WIDTH = OF_VALUES;
    static constexpr bool IS_FP8 = FORMAT == FORMAT_E4M3;
    static constexpr int CHUNK_OCTETS = IS_FP8 ? 2 : 1;
    static constexpr int KEY_CHUNKS = WIDTH / 8 / CHUNK_OCTETS;
    static constexpr int VALUE_CHUNKS = VALUE_WIDTH / 8 / CHUNK_OCTETS;

    /* Vectors in shared memory, as the cache has them. */
    template <int CHANNELS, int ROWS>
    using Stored = std::conditional_t<IS_FP8, CodeVectors<CHANNELS, ROWS>, Vectors<CHANNELS, ROWS>>;

    __device__ static int octets(int side)
    {
        return (side == KEYS ? WIDTH : VALUE_WIDTH) / 8;
    }

    __device__ static int chunks(int side)
    {
        return side == KEYS ? KEY_CHUNKS : VALUE_CHUNKS;
    }

    __device__ static uint4 *vectors(const AttentionOp &op, int page, int kv_head, int side)
    {
        return reinterpret_cast<uint4 *>(paged_log_page(op.cache, page)) +
               (kv_head * (KEY_CHUNKS + VALUE_CHUNKS) + side * KEY_CHUNKS) * PAGE_TOKENS;
    }

    /* The vector at a place of a page's share, which a spread makes shorter. */
    __device__ static uint4 *held_vector(const AttentionOp &op, int page, int place, int kv_head,
                                         int side)
    {
        int held = spread_page_groups(&op.spread) * INDEX_GROUP;
        return reinterpret_cast<uint4 *>(paged_log_page(op.cache, page)) +
               ((kv_head * (KEY_CHUNKS + VALUE_CHUNKS) + side * KEY_CHUNKS) * held +
                place * chunks(side));
    }

    /* A vector's first chunk in a row of a window. */
    __device__ static int in_row(const AttentionOp &op, int kv_head, int side)
    {
        return side * op.shape.kv_heads * KEY_CHUNKS + kv_head * chunks(side);
    }

    __device__ static float scale(const AttentionOp &op, int side)
    {
        if constexpr (IS_FP8) {
            return side == KEYS ? op.cache_scales.key : op.cache_scales.value;
        } else {
            return 1.0F;
        }
    }

    __device__ static float softmax_scale(const AttentionOp &op)
    {
        return op.softmax_scale * scale(op, KEYS);
    }

    /* Values are cached without their value_scale: see cuda_attention(). */
    __device__ static float output_scale(const AttentionOp &op)
    {
        return op.value_scale * scale(op, VALUES);
    }

    /* Puts a vector's octet number `octet`, given in BF16, into the chunk that holds it. */
    __device__ static void store(uint4 *chunk, int octet, uint4 bits, float scale)
    {
        if constexpr (IS_FP8) {
            Octet wide = unpack_octet(bits);
            float inverse = 1.0F / scale;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                /* The quotient that a division gives, without the branch that each one has. */
                float rough = wide.values[i] * inverse;
                float quotient = fmaf(fmaf(-rough, scale, wide.values[i]), inverse, rough);
                reinterpret_cast<uint8_t *>(chunk)[2 * i + octet % 2] = nearest_code(quotient);
            }
        } else {
            *chunk = bits;
        }
    }
};

/* For prompts, where many warps use each key: four warps copy a page's codes to shared memory, and
 * widen them there once. A thread widens the chunks that it has copied, so it waits for no other.
 * They land in the places of their own octets, so a page can be widened where it lies. Codes fill
 * only one `half` of those places, and another page's may land in the other. */
template <int WIDTH>
struct Landing {
    using Page = Vectors<WIDTH, PAGE_TOKENS>;
    static constexpr int CHUNKS = WIDTH / 16;
    static constexpr int STRIP = CHUNKS & -CHUNKS; /* as in Vectors */
    static constexpr int STRIPS = CHUNKS / STRIP;
    static constexpr int ROWS_A_PASS = VECTOR_THREADS / STRIP;
    static constexpr int PIECES = PAGE_TOKENS / ROWS_A_PASS * STRIPS; /* a thread's chunks */

    Page &room;
    int half;

    __device__ static unsigned first_row()
    {
        return threadIdx.x % VECTOR_THREADS / STRIP;
    }

    /* Which of its two octets a thread takes `turn`-th, so that eight threads share no bank. */
    __device__ static int odd_in(int piece, int turn)
    {
        return (piece % STRIPS * STRIP + threadIdx.x % STRIP) / 4 % 2 ^ turn;
    }

    __device__ static uint4 *place(Page &page, int piece, int turn)
    {
        return page.at(first_row(), 2 * (threadIdx.x % STRIP) + odd_in(piece, turn)) +
               Page::offset(piece / STRIPS * ROWS_A_PASS, 2 * (piece % STRIPS) * STRIP);
    }

    /* These two are as in Vectors. */
    template <typename Locate>
    __device__ void gather(int count, Locate locate) const
    {
#pragma unroll
        for (int rows = 0; rows < PAGE_TOKENS; rows += ROWS_A_PASS) {
            const uint4 *from = locate(size_t{first_row()} + rows) + threadIdx.x % STRIP;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                copy_async(place(room, rows / ROWS_A_PASS * STRIPS + strip, half),
                           from + strip * STRIP, static_cast<int>(first_row()) < count - rows);
            }
        }
    }

    __device__ void fetch(const uint4 *from, size_t stride, int count) const
    {
        gather(count, [&](size_t row) { return from + row * stride; });
    }

    /* Waits for this thread's copies, but for its newest PENDING groups, and widens them. */
    template <int PENDING>
    __device__ void widen(Page &to) const
    {
        uint4 codes[PIECES];
        await_own_copies<PENDING>();
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            codes[piece] = *place(room, piece, half);
        }
#pragma unroll
        for (int i = 0; i < 2 * PIECES; i++) {
            uint4 chunk = codes[i / 2];
            int odd = odd_in(i / 2, i % 2);
            *place(to, i / 2, i % 2) = {widen_codes(chunk.x, odd), widen_codes(chunk.y, odd),
                                        widen_codes(chunk.z, odd), widen_codes(chunk.w, odd)};
        }
    }
};
