/* Copies to shared memory that report to a barrier there, and copies of weights. */
#pragma once

#include "kernels/cuda/ptx.cuh"

/* The block must synchronize before any other thread uses it. */
__device__ inline void open_barrier(uint64_t *barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); /* for the copy engine */
#endif
}

#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "mbarrier.try_wait" /* which sleeps a while */
#else
#define BARRIER_TEST "mbarrier.test_wait"
#endif

/* A barrier's phase starts as 0, and flips each time it completes. */
__device__ inline void await_barrier(uint64_t *barrier, unsigned phase)
{
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again:\n" BARRIER_TEST ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(shared_address(barrier)),
                 "r"(phase)
                 : "memory");
}

/* This thread arrives when its copy_async() calls are done. */
__device__ inline void arrive_after_copies(uint64_t *barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

/* For bytes that L2 should drop before anything that will be read again. */
__device__ inline uint64_t read_once()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ inline uint64_t read_often()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

/* From sm_90 on: one thread has the copy engine move contiguous bytes, and arrives when it has. */
__device__ inline void copy_bulk(void *to, const void *from, int bytes, uint64_t *barrier,
                                 uint64_t policy)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
    asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
                 : "memory");
#endif
}

/* As copy_async(), for bytes that are read once. With the condition outside, the compiler would
 * work out both addresses anew under each. */
__device__ inline void copy_once(void *shared, const void *global, bool wanted = true)
{
    asm volatile("{\n"
                 ".reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %3, 0;\n"
                 "@wanted cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;\n"
                 "}" ::"r"(shared_address(shared)),
                 "l"(global), "l"(read_once()), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

/* A warp starts copying weights. None if `bytes` is negative. */
__device__ inline void copy_weights(char *to, const char *from, int bytes)
{
#pragma unroll 1
    for (int offset = 16 * lane_index(); offset < bytes; offset += 16 * WARP) {
        copy_once(to + offset, from + offset);
    }
}

enum {
    LINE_BYTES = 128, /* of the caches */
};

/* The same, for bytes that start `skew` bytes into `lines`, and go as far into `to`, which has
 * ROOM. Each instruction then moves whole lines; it is slower if it does not. */
template <int ROOM>
__device__ inline void copy_lines(char *to, const char *lines, int skew, int bytes)
{
    int mine = 16 * lane_index();
    int left = skew + bytes - mine;
    to += mine;
    lines += mine;
    asm("" : "+l"(lines), "+r"(left)); /* so that each copy only adds a constant */
#pragma unroll
    for (int first = 0; first < ROOM; first += 16 * WARP) {
        copy_once(to + first, lines + first, first < left && (first > 0 || mine >= skew));
    }
}
