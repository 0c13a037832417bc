/* Waiting inside a step for what only the host can make. */
#pragma once

#include "kernels/cuda/ptx.cuh"

__device__ inline uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* The block waits until the host has set a word of pinned memory. Past the deadline the kernel
 * traps, which fails the step. A rank's wait also ends once it has given up. */
__device__ inline void await_host(const volatile uint32_t *word, uint32_t value,
                                  const volatile uint32_t *has_given_up = nullptr)
{
    constexpr uint64_t DEADLINE = STEP_DEADLINE_SECONDS / 2 * 1000000000ULL;
    if (threadIdx.x == 0) {
        uint64_t start = nanoseconds();
        while (*word != value && !(has_given_up && *has_given_up)) {
            if (nanoseconds() - start > DEADLINE) {
                __trap();
            }
        }
        __threadfence_system();
    }
    __syncthreads();
}
