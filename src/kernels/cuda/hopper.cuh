/* What Hopper's prompt kernels are made of: wgmma, and a ring of stages in shared memory.
 *
 * A block is three warpgroups. The first only copies, and gives most of its registers away. The
 * other two multiply. They never wait for each other, so one's MMAs run while the other widens
 * weights or takes a softmax.
 *
 * Only sm_90a has these instructions. Elsewhere the kernels are compiled empty, and never run. */
#pragma once

#include "kernels/cuda/barrier.cuh"

enum {
    WARPGROUP = 4 * WARP,
    CONSUMERS = 2,
    HOPPER_THREADS = (1 + CONSUMERS) * WARPGROUP,
    HOPPER_REGISTERS = 168, /* that a thread starts with */
    USUAL_PRODUCER_REGISTERS = 72,
    PANEL_ALIGNMENT = 1024, /* eight rows of 128 bytes, over which the shuffle of chunks repeats */
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define HOPPER_ONLY(...) __VA_ARGS__
#else
#define HOPPER_ONLY(...) __trap()
#pragma nv_diag_suppress declared_but_not_referenced
#endif

/* -1 in the producer. The shuffle tells the compiler that a warp agrees on it. */
__device__ inline int consumer_index()
{
    return __shfl_sync(ALL_LANES, static_cast<int>(threadIdx.x / WARPGROUP), 0) - 1;
}

template <int PRODUCER_REGISTERS = USUAL_PRODUCER_REGISTERS>
__device__ inline void become_producer()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
}

template <int PRODUCER_REGISTERS = USUAL_PRODUCER_REGISTERS>
__device__ inline void become_consumer()
{
    constexpr int REGISTERS = ((1 + CONSUMERS) * HOPPER_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS;
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

__device__ inline void arrive(uint64_t *barrier)
{
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

/* The n-th filling goes to stage n % STAGES. A barrier's phase flips each time it completes. */
template <int STAGES>
struct Ring {
    /* In this order, a producer finds the second by adding to the address of the first. Racecheck
     * misses a fill() whose offset is negative, and then reports races that are not there. */
    uint64_t empty[STAGES];
    uint64_t full[STAGES];

    /* The whole block calls this. A filling has `bulk_copiers` calls of fill_in_bulk(). */
    __device__ void open(int bulk_copiers)
    {
        if (threadIdx.x < STAGES) {
            open_barrier(&full[threadIdx.x], WARPGROUP + bulk_copiers);
            open_barrier(&empty[threadIdx.x], CONSUMERS * WARPGROUP);
        }
        __syncthreads();
    }

    __device__ void await_empty(unsigned n)
    {
        await_barrier(&empty[n % STAGES], (n / STAGES + 1) % 2);
    }

    /* Each producing thread calls this, and arrives when its copy_async() calls are done. */
    __device__ void fill(unsigned n)
    {
        arrive_after_copies(&full[n % STAGES]);
    }

    /* Or this, if it has stored its part itself. */
    __device__ void fill_now(unsigned n)
    {
        arrive(&full[n % STAGES]);
    }

    __device__ void fill_in_bulk(unsigned n, void *to, const void *from, int bytes)
    {
        copy_bulk(to, from, bytes, &full[n % STAGES], read_often());
    }

    __device__ void await_full(unsigned n)
    {
        await_barrier(&full[n % STAGES], n / STAGES % 2);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); /* wgmma reads it next */
    }

    /* Each consuming thread calls this. */
    __device__ void release(unsigned n)
    {
        arrive(&empty[n % STAGES]);
    }
};

/* A producer must not end before its copies have arrived. */
__device__ inline void finish_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Stores to global memory. Given an `if`, the compiler would branch around the value's arithmetic.
 */
#define IF_WANTED(instruction) \
    "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %0, 0;\n@wanted " instruction ";\n}"

__device__ inline void store_if(uint32_t wanted, Bf16 *to, Bf16 value)
{
    asm volatile(IF_WANTED("st.global.b16 [%1], %2")::"r"(wanted), "l"(to),
                 "h"(__bfloat16_as_ushort(value)));
}

__device__ inline void store_if(uint32_t wanted, Bf16 *to, uint32_t pair)
{
    asm volatile(IF_WANTED("st.global.b32 [%1], %2")::"r"(wanted), "l"(to), "r"(pair));
}

__device__ inline void store_if(uint32_t wanted, float *to, float2 pair)
{
    asm volatile(IF_WANTED("st.global.v2.f32 [%1], {%2, %3}")::"r"(wanted), "l"(to), "f"(pair.x),
                 "f"(pair.y));
}

__device__ inline void add_if(uint32_t wanted, float *to, float2 pair)
{
    asm volatile(IF_WANTED("red.global.add.v2.f32 [%1], {%2, %3}")::"r"(wanted), "l"(to),
                 "f"(pair.x), "f"(pair.y));
}

/* An operand in shared memory: rows of 128 bytes, whose chunk c lies at c ^ (row % 8). `start` is
 * where the operand's first chunk would be without that shuffle. */
__device__ inline uint64_t describe_panel(const void *start)
{
    constexpr uint64_t EIGHT_ROWS = PANEL_ALIGNMENT / 16;
    constexpr uint64_t SHUFFLED_128 = 1;
    return SHUFFLED_128 << 62 | EIGHT_ROWS << 32 | EIGHT_ROWS << 16 |
           (shared_address(start) / 16 & 0x3FFF);
}

/* The names of an instruction's sums, by its width. Every width takes the operands of the widest,
 * and the compiler drops those that are not named. */
#define WGMMA_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA_32 WGMMA_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_48 WGMMA_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_64 WGMMA_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_80 WGMMA_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_96 WGMMA_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_112 WGMMA_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_128 WGMMA_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(width) \
    "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 {" WGMMA_##width "}, "
#define WGMMA_E4M3(width) \
    "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3.e4m3 {" WGMMA_##width "}, "

#define WGMMA_FOUR(sum) "+f"((sum)[0]), "+f"((sum)[1]), "+f"((sum)[2]), "+f"((sum)[3])
#define WGMMA_SUMS(sums)                                                                        \
    WGMMA_FOUR((sums)[0]), WGMMA_FOUR((sums)[1]), WGMMA_FOUR((sums)[2]), WGMMA_FOUR((sums)[3]), \
        WGMMA_FOUR((sums)[4]), WGMMA_FOUR((sums)[5]), WGMMA_FOUR((sums)[6]), WGMMA_FOUR((sums)[7])

/* Starts sums (64 x 64) += a (64 x 16) * b (16 x 64), or = unless ADD. Each warp has 16 rows of
 * `sums` and of `a`, laid out as for eight calls of mma(). The panel's rows are b's columns, or
 * with BY_ROWS its rows. */
template <bool BY_ROWS, bool ADD = true>
__device__ inline void wgmma(float (*sums)[4], const uint4 &a, uint64_t b)
{
    asm volatile(WGMMA(64) "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                 : WGMMA_SUMS(sums)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(ADD)),
                   "n"(int(BY_ROWS)));
}

template <bool BY_ROWS, bool ADD = true>
__device__ inline void wgmma(float (*sums)[4], uint64_t a, uint64_t b)
{
    asm volatile(WGMMA(64) "%32, %33, %34, 1, 1, 0, %35;"
                 : WGMMA_SUMS(sums)
                 : "l"(a), "l"(b), "n"(int(ADD)), "n"(int(BY_ROWS)));
}

#define WGMMA_WIDE(instruction, options)                               \
    asm volatile(instruction "{%64, %65, %66, %67}, %68, " options ";" \
                 : WGMMA_SUMS(sums), WGMMA_SUMS(sums + 8)              \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

#define WGMMA_IF_WIDTH(width)                       \
    if constexpr (WIDTH == (width) && BITS == 16) { \
        WGMMA_WIDE(WGMMA(width), "1, 1, 1, 0");     \
    } else if constexpr (WIDTH == (width)) {        \
        WGMMA_WIDE(WGMMA_E4M3(width), "1, 1, 1");   \
    }

/* The first form again, for the first WIDTH of 128 columns. With 8 BITS, both operands are E4M3,
 * and twice as deep. */
template <int WIDTH, int BITS = 16>
__device__ inline void wgmma_wide(float (&sums)[16][4], const uint4 &a, uint64_t b)
{
    WGMMA_IF_WIDTH(16)
    WGMMA_IF_WIDTH(32)
    WGMMA_IF_WIDTH(48)
    WGMMA_IF_WIDTH(64)
    WGMMA_IF_WIDTH(80)
    WGMMA_IF_WIDTH(96)
    WGMMA_IF_WIDTH(112)
    WGMMA_IF_WIDTH(128)
}

/* The compiler does not know that wgmma goes on using its registers. This keeps other uses of them
 * on their own side of the calls below. */
template <int COUNT>
__device__ inline void pin_registers(float (&sums)[COUNT][4])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        asm volatile("" : WGMMA_FOUR(sums[i])::"memory");
    }
}

template <int COUNT>
__device__ inline void pin_registers(uint4 (&fragments)[COUNT])
{
#pragma unroll
    for (uint4 &a : fragments) {
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
    }
}

__device__ inline void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the newest PENDING commits. */
template <int PENDING>
__device__ inline void wgmma_await()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
