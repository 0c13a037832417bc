/* The instructions that CUDA C has no name for, and small helpers on BF16 pairs and warps. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/backend.cuh"

using Bf16 = __nv_bfloat16;

constexpr unsigned ALL_LANES = 0xFFFFFFFFU;

/* Lets the next kernel start, once every block has called this or ended. A kernel that calls it
 * before its own wait runs beside the one before it. It must still wait, if only as it ends, so
 * that waiting for it means waiting for both. */
__device__ inline void release_next()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Waits until the kernel before this one is done, then lets the next one start. Until this call, a
 * kernel may write no global memory, and may read only what that kernel does not write: weights,
 * the step, older results. That is when it fetches its weights. */
__device__ inline void wait_for_input()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    release_next();
}

/* Keeps the compiler from putting off a value's computation until after wait_for_input(). */
__device__ inline void compute_now(float &value)
{
    asm volatile("" : "+f"(value));
}

__device__ inline void compute_now(int &value)
{
    asm volatile("" : "+r"(value));
}

__device__ inline int lane_index()
{
    return threadIdx.x % WARP;
}

__device__ inline int warp_index()
{
    return threadIdx.x / WARP;
}

/* An MMA fragment is spread over eight quads of four lanes. */
__device__ inline int quad_index()
{
    return lane_index() / 4;
}

__device__ inline int quad_lane()
{
    return threadIdx.x % 4;
}

/* sum (16 x 8) += a (16 x 16) * b (16 x 8). With q the quad and l the lane in it, a lane holds
 *   sum: rows q, q, q + 8, q + 8 at columns 2l, 2l + 1, 2l, 2l + 1
 *   a:   rows q, q + 8, q, q + 8 at the pairs of columns from 2l, 2l, 2l + 8, 2l + 8
 *   b:   column q at the pairs of rows from 2l and 2l + 8 */
#define MMA_OF(type)                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <Format FORMAT = FORMAT_BF16>
__device__ inline void mma(float (&sum)[4], const uint4 &a, uint32_t b0, uint32_t b1)
{
    if constexpr (FORMAT == FORMAT_F16) {
        MMA_OF("f16");
    } else {
        MMA_OF("bf16");
    }
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Four 8 x 8 matrices from shared memory. Lane i names row i % 8 of matrix i / 8. */
__device__ inline uint4 load_fragments(const void *row)
{
    uint4 value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(shared_address(row))
                 : "memory");
    return value;
}

__device__ inline uint4 load_fragments_transposed(const void *row)
{
    uint4 value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(shared_address(row))
                 : "memory");
    return value;
}

/* The first two of those matrices. */
__device__ inline uint2 load_two_fragments(const void *row)
{
    uint2 value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "r"(shared_address(row))
                 : "memory");
    return value;
}

__device__ inline uint2 load_two_fragments_transposed(const void *row)
{
    uint2 value;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "r"(shared_address(row))
                 : "memory");
    return value;
}

/* An 8 x 8 matrix, of which lane l of quad q holds columns 2l and 2l + 1 of row q. */
__device__ inline uint32_t transpose_fragment(uint32_t pair)
{
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Starts copying 16 bytes to shared memory. If not `present`, they become zeros. */
__device__ inline void copy_async(void *shared, const void *global, bool present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(present ? 16 : 0)
                 : "memory");
}

__device__ inline void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until this thread's copies are in, but for its newest PENDING groups. */
template <int PENDING>
__device__ inline void await_own_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* The same for the whole block's. */
template <int PENDING>
__device__ inline void await_copies()
{
    await_own_copies<PENDING>();
    __syncthreads();
}

/* Weights are read once, so they stay out of L1. They are not marked read-only, as the assembler
 * would then be free to move their loads from where we put them, early, to their first use. */
__device__ inline uint4 load_weights(const void *pointer)
{
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(pointer)
                 : "memory");
    return value;
}

__device__ inline uint2 load_weight_pair(const void *pointer)
{
    uint2 value;
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "l"(pointer)
                 : "memory");
    return value;
}

__device__ inline uint32_t load_weight_scales(const void *pointer)
{
    uint32_t value;
    asm volatile("ld.global.L1::no_allocate.u16 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
    return value;
}

/* A warp asks for bytes to be brought into L2. Both arguments are multiples of 16. */
__device__ inline void prefetch(const void *start, int bytes)
{
#if __CUDA_ARCH__ >= 900
    if (lane_index() == 0) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
    }
#else
    for (int offset = 64 * lane_index(); offset < bytes; offset += 64 * WARP) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char *>(start) + offset));
    }
#endif
}

/* For memory that another card writes or polls. Each of the two words arrives whole. */
__device__ inline ulonglong2 load_volatile(const ulonglong2 *from)
{
    ulonglong2 words;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(from));
    return words;
}

__device__ inline void store_volatile(ulonglong2 *to, ulonglong2 words)
{
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(words.x), "l"(words.y));
}

__device__ inline float fast_exp2(float value)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

__device__ inline float sigmoid(float value)
{
    float divisor = 1.0F + fast_exp2(value * static_cast<float>(-M_LOG2E));
    float result; /* __fdividef() would first look for a divisor that cannot come */
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(divisor));
    return result;
}

__device__ inline float silu(float value)
{
    return value * sigmoid(value);
}

/* A value too large for F16 becomes its largest. */
template <Format FORMAT = FORMAT_BF16>
__device__ inline uint32_t pack_pair(float low, float high)
{
    uint32_t pair;
    if constexpr (FORMAT == FORMAT_F16) {
        asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

template <Format FORMAT = FORMAT_BF16>
__device__ inline float2 unpack_pair(uint32_t pair)
{
    if constexpr (FORMAT == FORMAT_F16) {
        return __half22float2(*reinterpret_cast<const __half2 *>(&pair));
    } else {
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U));
    }
}

/* Subnormal inputs count in these two, which the widening of weights relies on. */
__device__ inline uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b)
{
#if __CUDA_ARCH__ >= 900
    uint32_t product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
#else
    return multiply_add_pairs(a, b, 0x80008000U);
#endif
}

/* Eight 16-bit values, the 16 bytes that one thread moves at a time. */
struct Octet {
    float values[8];
};

template <Format FORMAT = FORMAT_BF16>
__device__ inline Octet unpack_octet(uint4 bits)
{
    float2 x = unpack_pair<FORMAT>(bits.x);
    float2 y = unpack_pair<FORMAT>(bits.y);
    float2 z = unpack_pair<FORMAT>(bits.z);
    float2 w = unpack_pair<FORMAT>(bits.w);
    return {{x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y}};
}

template <Format FORMAT = FORMAT_BF16>
__device__ inline uint4 pack_octet(const Octet &octet)
{
    const float *values = octet.values;
    return make_uint4(
        pack_pair<FORMAT>(values[0], values[1]), pack_pair<FORMAT>(values[2], values[3]),
        pack_pair<FORMAT>(values[4], values[5]), pack_pair<FORMAT>(values[6], values[7]));
}

__device__ inline Octet load_octet(const float *values)
{
    float4 low = reinterpret_cast<const float4 *>(values)[0];
    float4 high = reinterpret_cast<const float4 *>(values)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline Octet load_octet(const Bf16 *values)
{
    return unpack_octet(*reinterpret_cast<const uint4 *>(values));
}

__device__ inline void store_octet(Bf16 *to, const Octet &octet)
{
    *reinterpret_cast<uint4 *>(to) = pack_octet(octet);
}

__device__ inline void store_octet(float *to, const Octet &octet)
{
    const float *values = octet.values;
    reinterpret_cast<float4 *>(to)[0] = make_float4(values[0], values[1], values[2], values[3]);
    reinterpret_cast<float4 *>(to)[1] = make_float4(values[4], values[5], values[6], values[7]);
}

__device__ inline void add_scaled(Octet &sum, const Octet &octet, float weight)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        sum.values[i] = fmaf(weight, octet.values[i], sum.values[i]);
    }
}

/* Element by element. */
__device__ inline Octet multiply_octets(Octet a, const Octet &b, float scale = 1.0F)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        a.values[i] = a.values[i] * scale * b.values[i];
    }
    return a;
}

__device__ inline void add_products(Octet &sum, const Octet &a, const Octet &b)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        sum.values[i] = fmaf(a.values[i], b.values[i], sum.values[i]);
    }
}

template <typename Function>
__device__ inline Octet map_octet(Octet octet, Function function)
{
#pragma unroll
    for (float &value : octet.values) {
        value = function(value);
    }
    return octet;
}

template <typename T>
__host__ __device__ inline T *row_at(const Rows &rows, int row)
{
    return static_cast<T *>(rows.data) + static_cast<size_t>(row) * rows.width;
}

__device__ inline Bf16 *row_at(const Columns &columns, int row)
{
    return static_cast<Bf16 *>(columns.data) + static_cast<size_t>(row) * columns.stride;
}

__device__ inline float add_squares(float sum, const Octet &octet)
{
#pragma unroll
    for (float value : octet.values) {
        sum = fmaf(value, value, sum);
    }
    return sum;
}

struct Add {
    template <typename T>
    __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct Larger {
    template <typename T>
    __device__ T operator()(T a, T b) const
    {
        return max(a, b);
    }
};

/* Over each group of LANES neighbours, in a fixed order. Every lane gets the result. */
template <int LANES = WARP, typename T, typename Combine>
__device__ inline T reduce_lanes(T value, Combine combine)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

/* Over a block of THREADS, a power of two. Every thread gets the result. */
template <int THREADS, typename T, typename Combine>
__device__ inline T reduce_block(T value, Combine combine)
{
    constexpr int WARPS = THREADS / WARP;
    __shared__ T of_warp[WARPS];
    value = reduce_lanes(value, combine);
    if (lane_index() == 0) {
        of_warp[warp_index()] = value;
    }
    __syncthreads();
    value = of_warp[lane_index() % WARPS];
    __syncthreads();
    return reduce_lanes<WARPS>(value, combine);
}

/* In a block of 1,024: the sum of `value` over the threads before this one, and over all. */
__device__ inline int sum_before(int value, int *total)
{
    __shared__ int of_warp[WARP];
    int through = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane_index() >= distance ? earlier : 0;
    }
    if (lane_index() == WARP - 1) {
        of_warp[warp_index()] = through;
    }
    __syncthreads();
    int other = of_warp[lane_index()];
    __syncthreads();
    *total = __reduce_add_sync(ALL_LANES, other);
    return through - value + __reduce_add_sync(ALL_LANES, lane_index() < warp_index() ? other : 0);
}
