/* The tuned CPU back end, as its own files see it. The engine knows only cpu_open().
 *
 * Activations are FP32 between ops. An op is a few parallel loops, whose tasks call the inner loops
 * of routines.h. No sum is ever split between tasks, so the number of threads changes no bit. */
#pragma once

#include "base/thread_pool.h"
#include "kernels/cpu/routines.h"
#include "kernels/host_device.h"
#include "kernels/host_tower.h"

typedef struct WeightBlock WeightBlock;

typedef struct {
    HostDevice host;
    const Routines *routines;
    ThreadPool *pool;
    int threads;
    bool float32;            /* FP4 weights are widened to FP32, and no activation is quantized */
    WeightBlock *open_block; /* where the next small matrix goes */
} CpuDevice;

static inline CpuDevice *cpu_device(Device *device)
{
    return (CpuDevice *)device;
}

/* host_take() of FP32 rows. */
static inline Rows take_rows(HostDevice *host, int count, int width)
{
    return (Rows){host_take(host, (size_t)count * width, sizeof(float)), width, FORMAT_F32};
}

/* For `nybble check`: a device that picked AVX-512 goes on in AVX2, which must change no bit. */
void cpu_forgo_avx512(Device *device);

void cpu_copy(Device *device, const CopyOp *op);
void cpu_embed(Device *device, const EmbedOp *op);
void cpu_lookup(Device *device, const LookupOp *op);
void cpu_linear(Device *device, const LinearOp *op);
void cpu_attention(Device *device, const AttentionOp *op);
void cpu_delta(Device *device, const DeltaOp *op);
void cpu_mix(Device *device, const MixOp *op);
void cpu_hyper(Device *device, const HyperOp *op);
void cpu_inject(Device *device, const InjectOp *op);
void cpu_moe(Device *device, const MoeOp *op);
void cpu_sample(Device *device, const SampleOp *op);
void cpu_survey(Device *device, const SurveyOp *op);

/* The sampling_key() of the `wanted` highest values, best first. For a few out of many. */
void rank_best(const float *values, int count, uint64_t *keys, int wanted);
